"""Describes tensors to the C library. Every step runs this, so it is kept cheap."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from .._options import Options, draws_omega
from . import abi
from .forms import FORMS, INDEX_NAMES, LOGITS, Form, Indices
from .library import call as call

_DTYPES = {
    torch.float32: abi.F32,
    torch.float16: abi.F16,
    torch.bfloat16: abi.BF16,
    torch.float64: abi.F64,
    torch.int32: abi.I32,
    torch.int64: abi.I64,
}
_MAX_CACHED_SHAPES = 1024


def _offsets(struct: type[ctypes.Structure], names: Sequence[str]) -> list[int]:
    return [getattr(struct, name).offset for name in names]


_INPUT_OFFSETS = {form: _offsets(abi.Problem, form.names) for form in FORMS}
_GRADIENT_OFFSETS = {form: _offsets(abi.Gradients, form.names) for form in FORMS}
_INDEX_OFFSETS = _offsets(abi.Problem, INDEX_NAMES)
_REPORT_OFFSETS = _offsets(abi.Problem, ("report_cells", "report_computed", "report_error_bound"))
_LABEL_OFFSETS = _offsets(abi.Problem, ("label_durations", "label_log_probs"))
_NO_GRADIENTS = bytes(abi.Gradients(size=ctypes.sizeof(abi.Gradients)))
_address, _contiguous = Tensor.data_ptr, Tensor.contiguous
_PACK_TENSOR = [tensor_format.pack_into for tensor_format in abi.TENSOR_FORMATS]


def _refusal(struct: ctypes.Structure, offset: int, t: Tensor) -> RuntimeError:
    (name,) = (field[0] for field in struct._fields_ if getattr(type(struct), field[0]).offset == offset)
    if t.dtype in _DTYPES:
        return RuntimeError(f"{name} has {t.dim()} dimensions, shape {tuple(t.shape)}; the limit is 4")
    allowed = "int32 or int64" if name in INDEX_NAMES else "float32, float16, bfloat16 or float64"
    return RuntimeError(f"{name} has type {t.dtype}, but must be {allowed}")


def _set_tensors(struct: ctypes.Structure, offsets: list[int], tensors: Sequence[Tensor | None]) -> None:
    """Writes an rnnt_tensor at each offset. The caller keeps the tensors alive."""
    for i, t in enumerate(tensors):
        if t is not None:
            shape = t.shape
            rank = len(shape)
            try:
                _PACK_TENSOR[rank](struct, offsets[i], t.data_ptr(), _DTYPES[t.dtype], rank, *shape)
            except LookupError:
                raise _refusal(struct, offsets[i], t) from None


def readable(form: Form, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The inputs as the library can read them: contiguous, except that rows of logits may lie anywhere."""
    if form is LOGITS and (inputs[0].is_contiguous() or inputs[0].stride(-1) == 1):
        return inputs
    return list(map(_contiguous, inputs))


def _set_inputs(struct: abi.Problem, form: Form, inputs: Sequence[Tensor]) -> None:
    _set_tensors(struct, _INPUT_OFFSETS[form], inputs)
    if not inputs[0].is_contiguous():
        struct.logit_strides = inputs[0].stride()


def tensor(t: Tensor) -> bytes:
    """The rnnt_tensor of an output or an upstream gradient, whose type and rank are known to be good."""
    shape = t.shape
    return abi.TENSOR_FORMATS[len(shape)].pack(t.data_ptr(), _DTYPES[t.dtype], len(shape), *shape)


def gradients(form: Form, grads: Sequence[Tensor | None]) -> object:
    struct = abi.Gradients.from_buffer_copy(_NO_GRADIENTS)
    _set_tensors(struct, _GRADIENT_OFFSETS[form], grads)
    return ctypes.byref(struct)


def scratch_workspace(scratch: Tensor) -> bytes:
    return abi.WORKSPACE_FORMAT.pack(0, 0, scratch.data_ptr(), scratch.nbytes)


def workspace(state: Tensor, scratch: Tensor | None) -> bytes:
    if scratch is None:
        return abi.WORKSPACE_FORMAT.pack(state.data_ptr(), state.nbytes, 0, 0)
    return abi.WORKSPACE_FORMAT.pack(state.data_ptr(), state.nbytes, scratch.data_ptr(), scratch.nbytes)


def workspace_size(problem: abi.Problem) -> tuple[int, int]:
    """The bytes of the state and of the scratch. This also checks the problem's shapes and options."""
    sizes = abi.Workspace()
    call("rnnt_workspace_size", problem, ctypes.byref(sizes))
    return sizes.state_bytes, sizes.scratch_bytes


def _place(t: Tensor) -> tuple[int, int, int, int]:
    """The device's type and index, the stream and the threads."""
    if t.is_cuda:
        index = t.get_device()
        # A ROCm build of PyTorch calls its devices cuda too.
        return abi.ROCM if torch.version.hip else abi.CUDA, index, _stream(index), 0
    if t.is_cpu:
        return abi.CPU, 0, 0, torch.get_num_threads()
    raise RuntimeError(f"the loss runs on the CPU and on NVIDIA and AMD GPUs, not on {t.device}")


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)  # the same, ten times faster


def stream(t: Tensor) -> int:
    """The current stream of t's device."""
    return _place(t)[2]


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # From PyTorch 2.9, reading the old setting raises once the new one has been used.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def to_device(t: Tensor, device: torch.device) -> Tensor:
    """A copy of the values that t has now, which does not wait for a GPU that it goes to."""
    # The GPU reads pinned memory only when the stream gets there, and by then the caller may have
    # refilled it. A captured graph is meant to read it anew at each replay.
    if device.type == "cuda" and t.is_pinned() and not torch.cuda.is_current_stream_capturing():
        # CUDA copies up to 64 KiB of pageable memory without waiting for the stream.
        t = torch.empty(t.shape, dtype=t.dtype, device="cpu", pin_memory=t.nbytes > 64 << 10).copy_(t)
    return t.to(device, non_blocking=device.type != "cpu")


class Problem:
    """An rnnt_problem that forward and backward share, with the indices and lists that it points to.

    It does not hold the inputs, which are autograd's to keep, move or free.
    """

    __slots__ = "_addresses", "_sizes", "form", "indices", "inplace", "options", "struct", "template"

    def __init__(self, form: Form, inputs: Sequence[Tensor], indices: Indices, o: Options) -> None:
        self.form = form
        self.options = o
        self.inplace = False  # whether backward may write over the logits
        self.template = template = abi.template(o)
        self.struct = struct = abi.Problem.from_buffer_copy(template.problem)
        self._addresses: list[int] | None = None
        self._sizes: tuple[int, int] | None = None
        first = inputs[0]
        device = first.device
        if form is not LOGITS:
            struct.tf32 = form.is_joiner and first.dtype is torch.float32 and first.is_cuda and _allows_tf32()
            for i, other in enumerate(inputs):
                if other.device != device:
                    raise RuntimeError(
                        f"{form.names[i]} is on {other.device}, but {form.names[0]} is on {device}"
                    )
        struct.device_type, struct.device_index, struct.stream, struct.threads = _place(first)
        self.indices: Indices = [
            t if t is None else (t if t.device == device else to_device(t, device)).contiguous()
            for t in indices
        ]
        _set_tensors(struct, _INDEX_OFFSETS, self.indices)

    def set_inputs(self, inputs: Sequence[Tensor]) -> abi.Problem:
        """The caller keeps them alive through the call. They are from :func:`readable`."""
        _set_inputs(self.struct, self.form, inputs)
        if inputs[0].is_contiguous():
            self._addresses = list(map(_address, inputs))
        return self.struct

    def set_report(self, report: Sequence[Tensor]) -> None:
        _set_tensors(self.struct, _REPORT_OFFSETS, report)

    def set_label_outputs(self, outputs: Sequence[Tensor]) -> None:
        _set_tensors(self.struct, _LABEL_OFFSETS, outputs)

    def for_backward(self, inputs: Sequence[Tensor]) -> abi.Problem:
        """Forward's struct, or a copy if the stream is another or the inputs may have moved."""
        struct, stream = self.struct, _place(inputs[0])[2]
        moved = self._addresses != list(map(_address, inputs)) or not inputs[0].is_contiguous()
        if moved or stream != (struct.stream or 0):
            struct = abi.Problem.from_buffer_copy(struct)  # threads may run backward at once
            struct.logit_strides, struct.stream = (), stream
            _set_inputs(struct, self.form, inputs)
        return struct

    def workspace_size(self, struct: abi.Problem, inputs: Sequence[Tensor]) -> tuple[int, int]:
        """As the function of this name, but it enters the library only for shapes that are new."""
        if self._sizes is None:
            known = self.template.workspace_sizes
            key = (
                (struct.device_type, struct.device_index, struct.threads, struct.tf32, inputs[0].dtype),
                (struct.targets.shape[1], struct.windows.dtype, struct.report_cells.dtype),
                struct.ranges.shape[2],
                struct.seed if draws_omega(self.options) else 0,
                *[t.shape for t in inputs],
            )
            if (sizes := known.get(key)) is None:
                if len(known) >= _MAX_CACHED_SHAPES:
                    known.clear()
                sizes = known[key] = workspace_size(struct)
            self._sizes = sizes
        return self._sizes

"""Chooses between the custom operators and a direct call, which costs the host much less."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._binding import abi, native, steps
from .._binding.forms import JOINER, LOGIT_LENGTHS, RANGES, TARGETS, WINDOWS, Form, Indices, check_tensors
from .._options import Options, check_choices, needs_seed
from . import operators

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PLAIN_TYPES = Tensor, torch.nn.Parameter
_SEED_LIMIT = 2**62

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
jit_is_tracing = getattr(torch._C, "_is_tracing", lambda: False)
_in_func_transform = torch._C._are_functorch_transforms_active
# Checkpointing works through these hooks. An older PyTorch cannot say whether there are any.
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)


def outside_compiler(function: _Function) -> _Function:
    """torch.compiler.disable, without the second that importing the compiler takes."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def _is_traced() -> bool:
    """Whether a compiler, a tracer, a transform or a dispatch mode must see the call as an operator."""
    if _is_compiling() or _dispatch_modes() or jit_is_tracing() or _in_func_transform():
        return True
    # A tracer that works before dispatch has a stack of its own, and comes with a function mode.
    return bool(_function_modes() and torch._ops._len_torch_dispatch_stack_pre_dispatch())  # type: ignore[no-untyped-call]


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether each is a tensor whose memory holds its value. PyTorch's dispatcher resolves the others."""
    try:
        for t in tensors:
            # Meta and zero tensors have no address.
            if type(t) not in _PLAIN_TYPES or t.is_neg() or t.is_nested or not t.data_ptr():
                return False
    except RuntimeError:  # sparse and batched tensors have no storage to ask
        return False
    return True


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether a call on these tensors can do without its operator."""
    return not _is_traced() and _are_plain([t for t in tensors if t is not None])


def _tracks_versions() -> bool:
    """Whether autograd would notice that a saved tensor has changed. Under saved-tensor hooks it does not."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


def may_be_checkpointed() -> bool:
    """Whether forward may run again, under other dispatch modes, and must then save the same tensors."""
    return bool(_saved_tensor_hooks(False)) and not _tracks_versions()


class _SeedBuffer(threading.local):
    """Draws the number that torch.randint would, with no tensor to allocate or read."""

    def __init__(self) -> None:
        self.number = ctypes.c_int64()
        self.tensor: Tensor | None = None

    def draw(self) -> int:
        if self.tensor is None:
            with torch.inference_mode(False):
                self.tensor = torch.frombuffer(self.number, dtype=torch.int64)
        self.tensor.random_(_SEED_LIMIT)
        return self.number.value


_seeds = _SeedBuffer()


def seed_tensor(o: Options) -> Tensor | None:
    """The operators' seed, if the call needs one."""
    return torch.randint(_SEED_LIMIT, (), device="cpu") if needs_seed(o) else None


def _backward(
    ctx: Any, upstream: Tensor, state: Tensor, inputs: Sequence[Tensor], inplace: bool = False
) -> list[Tensor | None]:
    problem, wanted = ctx.problem, ctx.needs_input_grad[1:]
    # A tracer may have begun since forward, and a hook may unpack a saved tensor as any other kind.
    if not _is_traced() and _are_plain((upstream, state, *inputs)):
        if inplace:
            torch.autograd.graph.increment_version(inputs[0])
        return steps.backward(problem, inputs, state, upstream, wanted, inplace)
    refuse_func_transforms()
    o = problem.options
    seed = torch.tensor(problem.struct.seed, device="cpu") if needs_seed(o) else None
    operator, rest = operators.backward_operator(problem.form, o), operators.pack(problem.indices, seed, o)
    return operators.gradients(operator, upstream, state, wanted, inputs, *rest)


class _Gradient(torch.autograd.Function):
    """Backward under create_graph. once_differentiable would let a gradient penalty pass as a constant."""

    @staticmethod
    def forward(ctx: Any, loss_ctx: Any, upstream: Tensor, state: Tensor, *inputs: Tensor) -> Any:
        return tuple(_backward(loss_ctx, upstream, state, inputs))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        operators.refuse_second_derivative()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: native.Problem, *inputs: Tensor) -> Tensor:
        seed = None
        if problem.template.needs_seed:
            problem.struct.seed = _seeds.draw()
            if _saved_tensor_hooks(False):
                seed = torch.tensor(problem.struct.seed, device="cpu")
        costs, state = steps.forward(problem, inputs)
        ctx.save_for_backward(state, seed, *inputs)  # as the operators do
        ctx.problem = problem
        return costs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        state, seed, *inputs = ctx.saved_tensors
        if seed is not None and int(seed) != ctx.problem.struct.seed:
            operators.refuse_other_seed()
        if torch.is_grad_enabled():
            return None, *_Gradient.apply(ctx, upstream, state, *inputs)  # type: ignore[no-untyped-call]
        return None, *_backward(ctx, upstream, state, inputs, ctx.problem.inplace)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError("the transducer loss has no forward-mode derivative: use backward")


# Function.apply adds only what torch.func's transforms need, and those are refused.
_apply_loss: Callable[..., Tensor] = super(torch.autograd.Function, _Loss).apply


def checked_indices(form: Form, inputs: Sequence[Tensor], indices: Indices, o: Options) -> Indices:
    """Checks what an operator's schema would refuse less clearly, and brings the indices to the GPU."""
    check_tensors(form, inputs, indices)
    check_choices(o)
    first = inputs[0]
    if not first.is_cuda:
        return indices
    # The copy is an operator of its own, so that the loss can be in a CUDA graph without it.
    return [operators.to_device_of(first.detach(), t) if t is not None and t.is_cpu else t for t in indices]


def call_operator(
    operator: Callable[..., Sequence[Tensor]],
    form: Form,
    inputs: Sequence[Tensor],
    indices: Indices,
    o: Options,
) -> Sequence[Tensor]:
    indices = checked_indices(form, inputs, indices, o)
    try:
        return operator(list(inputs), *operators.pack(indices, seed_tensor(o), o))
    except (RuntimeError, TypeError):
        refuse_func_transforms()
        abi.template(o)  # if an option has the wrong type, this names it
        raise


def decode(
    operator: Callable[..., Sequence[Tensor]],
    form: Form,
    inputs: Sequence[Tensor],
    indices: Indices,
    o: Options,
) -> Sequence[Tensor]:
    """Calls an operator that has no gradient."""
    check_tensors(form, inputs, indices)
    return call_operator(operator, form, [t.detach() for t in inputs], indices, o)


def _loss_operator(form: Form, o: Options, with_report: bool) -> Any:
    if form.is_joiner:
        return operators.joint_loss_and_report if with_report else operators.joint_loss
    if form.is_scores:
        return operators.lattice_loss
    return operators.loss if o.omega in (0, 1) else operators.seeded_loss


def refuse_func_transforms() -> None:
    if not _is_compiling() and _in_func_transform():
        raise RuntimeError(
            "the transducer loss does not work under torch.func's transforms, such as grad and vmap: use "
            'torch.autograd.grad, with reduction="none" for the cost of each utterance'
        )


def refuse_tangents(inputs: Sequence[Tensor]) -> None:
    """An operator would drop them in silence."""
    for t in () if _is_compiling() else inputs:
        if isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None:  # type: ignore[no-untyped-call]
            _Loss.jvp(None)


def loss(
    form: Form,
    inputs: Sequence[Tensor],
    indices: Indices,
    o: Options,
    with_report: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Sequence[Tensor]]:
    """The costs, and the report's tensors if they are wanted."""
    tensors = [*inputs, *indices[LOGIT_LENGTHS if form.is_scores else TARGETS : WINDOWS]]
    if indices[WINDOWS] is not None:
        tensors.append(indices[WINDOWS])
    if indices[RANGES] is not None:
        tensors.append(indices[RANGES])
    if not _is_traced() and _are_plain(tensors):
        problem = native.Problem(form, inputs, indices, o)
        if inplace:
            problem.inplace = _tracks_versions()
        if not with_report:
            return _apply_loss(problem, *inputs), ()
        problem.set_report(report := steps.empty_report(inputs))
        return _apply_loss(problem, *inputs), report
    refuse_func_transforms()
    refuse_tangents(inputs)
    outputs = call_operator(_loss_operator(form, o, with_report), form, inputs, indices, o)
    return outputs[0], outputs[2:]


def joiner_inputs(
    encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None
) -> list[Tensor]:
    """Under autocast they are cast as torch.nn.functional.linear casts."""
    inputs = (
        [encoder_out, predictor_out, weight] if bias is None else [encoder_out, predictor_out, weight, bias]
    )
    if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
        return inputs
    check_tensors(JOINER, inputs, ())
    dtype = autocast_dtype(encoder_out)
    if dtype is None:
        return inputs
    return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in inputs]


def autocast_dtype(t: Tensor) -> torch.dtype | None:
    """The type of autocast on t's device, if it is on."""
    kind = t.device.type
    return (
        torch.get_autocast_dtype(kind)
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        else None
    )

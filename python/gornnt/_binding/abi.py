"""The structs of rnnt.h, and how options are written into them. A test compares them with the header."""

import ctypes
import functools
import numbers
import struct
from ctypes import c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from .._options import CHOICES, Options, check_choices, needs_seed

CPU, CUDA, ROCM = range(3)
OUT_OF_MEMORY, INTERRUPTED = 3, 6
F32, F16, BF16, F64, I32, I64 = range(1, 7)


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Tensor(ctypes.Structure):
    _fields_ = _fields(data=c_void_p, dtype=c_int32, rank=c_int32, shape=c_int64 * 4)


class Problem(ctypes.Structure):
    _fields_ = _fields(
        size=c_size_t,
        device_type=c_int32,
        device_index=c_int32,
        stream=c_void_p,
        threads=c_int64,
        seed=c_uint64,
        logits=Tensor,
        encoder_out=Tensor,
        predictor_out=Tensor,
        weight=Tensor,
        bias=Tensor,
        targets=Tensor,
        logit_lengths=Tensor,
        target_lengths=Tensor,
        windows=Tensor,
        durations=ctypes.POINTER(c_int64),
        duration_count=c_size_t,
        big_blank_durations=ctypes.POINTER(c_int64),
        big_blank_count=c_size_t,
        blank=c_int64,
        clamp=c_double,
        fastemit_lambda=c_double,
        delay_penalty=c_double,
        sigma=c_double,
        omega=c_double,
        reduction=c_int32,
        rnnt_type=c_int32,
        log_probs=c_int32,
        hat=c_int32,
        zero_infinity=c_int32,
        skip_validation=c_int32,
        dropout=c_double,
        skip_threshold=c_double,
        memory_budget=c_int64,
        has_skip_threshold=c_int32,
        activation=c_int32,
        tf32=c_int64,
        negative_slope=c_double,
        report_cells=Tensor,
        report_computed=Tensor,
        report_error_bound=Tensor,
        logit_strides=c_int64 * 4,
        ranges=Tensor,
        blank_scores=Tensor,
        label_scores=Tensor,
        adapter_dropout=c_double,
        label_durations=Tensor,
        label_log_probs=Tensor,
    )


class Workspace(ctypes.Structure):
    _fields_ = _fields(state=c_void_p, state_bytes=c_size_t, scratch=c_void_p, scratch_bytes=c_size_t)


class Gradients(ctypes.Structure):
    _fields_ = _fields(
        size=c_size_t,
        logits=Tensor,
        encoder_out=Tensor,
        predictor_out=Tensor,
        weight=Tensor,
        bias=Tensor,
        blank_scores=Tensor,
        label_scores=Tensor,
    )


class DivergenceOptions(ctypes.Structure):
    _fields_ = _fields(size=c_size_t, temperature=c_double, weights=c_int32, symmetric=c_int32)


# Tensor by its rank, and Workspace. Packing these is several times faster than setting their fields.
TENSOR_FORMATS = [struct.Struct(f"Pii{rank}q{8 * (4 - rank)}x") for rank in range(5)]
WORKSPACE_FORMAT = struct.Struct("PNPN")


def _field_values(o: Options) -> dict[str, Any]:
    """The options as Problem's fields. Most have the same name and value in both."""
    values: dict[str, Any] = o._asdict()
    if o.activation == "leaky_relu" and o.negative_slope == 0:
        values["activation"] = "relu"  # in C a slope of 0 stands for the default
    for name, choices in CHOICES.items():
        values[name] = choices.index(values[name])
    values["log_probs"] = not values.pop("fused_log_softmax")
    values["skip_validation"] = not values.pop("validate")
    values["has_skip_threshold"] = o.skip_threshold is not None
    values["skip_threshold"] = o.skip_threshold or 0.0
    values["duration_count"], values["big_blank_count"] = len(o.durations), len(o.big_blank_durations)
    return values


def _checked(name: str, value: Any) -> Any:
    """A field's value. ctypes itself would wrap an integer that is too large, and name no field."""
    default = Options._field_defaults.get(name)
    if isinstance(default, bool):
        return bool(value)
    try:
        if isinstance(default, tuple):
            kind = "a list of 64-bit integers"
            return (c_int64 * len(value)).from_buffer_copy(struct.pack(f"{len(value)}q", *value))
        kind, code = ("a number", "d") if _FIELD_TYPES[name] is c_double else ("a 64-bit integer", "q")
        return struct.unpack(code, struct.pack(code, value))[0]
    except struct.error:
        raise TypeError(f"{name} is {value!r}, but must be {kind}") from None


_FIELD_TYPES = {field[0]: field[1] for field in Problem._fields_}


class Template:
    """A Problem with only its options set, which each call copies. It owns the lists that it points to."""

    __slots__ = "needs_seed", "problem", "workspace_sizes"

    def __init__(self, o: Options) -> None:
        check_choices(o)
        fields = {name: _checked(name, value) for name, value in _field_values(o).items()}
        self.problem = Problem(size=ctypes.sizeof(Problem), **fields)
        self.needs_seed = needs_seed(o)
        self.workspace_sizes: dict[tuple[object, ...], tuple[int, int]] = {}


@functools.lru_cache(maxsize=32, typed=True)
def _cached_template(*values: Any) -> Template:
    # A tensor is hashed by its identity, so the cache would miss a change of its value.
    if not all(isinstance(v, numbers.Number | str | tuple | None) for v in values):
        raise TypeError("an option is mutable")
    return Template(Options(*values))


def template(o: Options) -> Template:
    """Raises ValueError for an unknown choice, and TypeError for an option of the wrong type."""
    try:
        return _cached_template(*o)
    except TypeError:
        pass
    return Template(o)

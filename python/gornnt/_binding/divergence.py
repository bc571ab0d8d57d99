"""The C library's divergence between two joiners, on tensors. One call gives the costs and any gradients."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._options import DIVERGENCE_CHOICES, Options
from . import abi, gemm, native
from .forms import JOINER, Indices


class Joiner(NamedTuple):
    """The student or the teacher."""

    inputs: Sequence[Tensor]
    indices: Indices
    seed: Tensor | None
    options: Options


class Divergence(NamedTuple):
    """The options that belong to neither joiner."""

    weights: str
    symmetric: bool
    temperature: float
    reduction: str


def options_struct(d: Divergence) -> abi.DivergenceOptions:
    """Raises TypeError for a temperature that is not a number, and RuntimeError for one out of range."""
    try:
        temperature = ctypes.c_double(d.temperature).value
    except TypeError:
        raise TypeError(f"temperature is {d.temperature!r}, but must be a number") from None
    if not 0 < temperature < math.inf:  # in C, 0 would stand for 1
        raise RuntimeError(f"temperature is {temperature}, but must be positive and finite")
    weights = DIVERGENCE_CHOICES["weights"][d.weights]
    return abi.DivergenceOptions(ctypes.sizeof(abi.DivergenceOptions), temperature, weights, d.symmetric)


def _precise_type(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def empty_results(student: Joiner, teacher: Joiner, d: Divergence) -> list[Tensor]:
    """The costs, and the three tensors of the report."""
    first = student.inputs[0]
    batch, dtype = first.shape[:1], _precise_type(first, teacher.inputs[0])
    costs = first.new_empty(batch if d.reduction == "none" else (), dtype=dtype)
    return [costs, *(first.new_empty(batch, dtype=kind) for kind in (torch.int64, torch.int64, dtype))]


def empty_precise_gradient(t: Tensor) -> Tensor:
    """In float32 or better, so that it can still be scaled before it is rounded to 16 bits."""
    return t.new_empty(t.shape, dtype=_precise_type(t))


def compute(
    student: Joiner, teacher: Joiner, d: Divergence, upstream: Tensor | None, grads: Sequence[Tensor | None]
) -> list[Tensor]:
    """The costs and the report. `grads` has a place for each input, with the student's first."""
    inputs = [native.readable(JOINER, joiner.inputs) for joiner in (student, teacher)]
    problems = []
    for joiner, readable in zip((student, teacher), inputs, strict=True):
        problem = native.Problem(JOINER, readable, joiner.indices, joiner.options)
        problem.set_inputs(readable).seed = 0 if joiner.seed is None else int(joiner.seed)
        problems.append(problem)
    results = empty_results(student, teacher, d)
    problems[0].set_report(results[1:])
    struct = problems[0].struct
    struct.reduction = DIVERGENCE_CHOICES["reduction"][d.reduction]
    others, sizes = (ctypes.byref(problems[1].struct), ctypes.byref(options_struct(d))), abi.Workspace()
    native.call("rnnt_divergence_workspace_size", struct, *others, ctypes.byref(sizes))

    scratch = results[0].new_empty(sizes.scratch_bytes, dtype=torch.uint8)
    upstream = None if upstream is None else upstream.contiguous()
    count = len(student.inputs)
    gradients = [
        native.gradients(JOINER, part) if any(g is not None for g in part) else None
        for part in (grads[:count], grads[count:])
    ]
    tensors = native.tensor(results[0]), None if upstream is None else native.tensor(upstream)
    native.call("rnnt_divergence", struct, *others, native.scratch_workspace(scratch), *tensors, *gradients)
    gemm.check(struct)
    return results

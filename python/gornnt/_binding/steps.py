"""Each function of the C library on tensors: this allocates its outputs, and nothing is computed here.

The `empty_*` functions also serve the operators' fake forms.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._options import Options
from . import gemm, native
from .forms import LOGIT_LENGTHS, RANGES, TARGETS, Form, Indices, cell_shape
from .native import Problem, readable


def empty_costs(inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    first = inputs[0]
    return first.new_empty(shape, dtype=torch.float64 if first.dtype == torch.float64 else torch.float32)


def empty_loss(inputs: Sequence[Tensor], indices: Indices, o: Options) -> Tensor:
    return empty_costs(inputs, indices[LOGIT_LENGTHS].shape[:1] if o.reduction == "none" else ())


def empty_report(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    batch = inputs[0].shape[:1]
    cells = inputs[0].new_empty(batch, dtype=torch.int64)
    return cells, torch.empty_like(cells), empty_costs(inputs, batch)


def empty_gradient(t: Tensor) -> Tensor:
    return torch.empty_like(t, memory_format=torch.contiguous_format)


def empty_alignment(form: Form, inputs: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, ...]:
    """The frames, the scores, the labels' durations and log-probabilities, and a joiner's report."""
    frames = inputs[0].new_empty(targets.shape, dtype=torch.int32)
    scores, log_probs = empty_costs(inputs, targets.shape[:1]), empty_costs(inputs, targets.shape)
    return (
        frames,
        scores,
        torch.empty_like(frames),
        log_probs,
        *(empty_report(inputs) if form.is_joiner else ()),
    )


def empty_posteriors(form: Form, inputs: Sequence[Tensor], indices: Indices) -> tuple[Tensor, Tensor]:
    shape = cell_shape(form, inputs, indices)
    return empty_costs(inputs, shape), empty_costs(inputs, shape)


def state_bytes(form: Form, inputs: Sequence[Tensor], indices: Indices, o: Options) -> int:
    """backend.StateLayout.Bytes as a formula, which leaves the shapes symbolic under torch.compile."""
    shape = cell_shape(form, inputs, indices)
    planes = max(2 + len(o.big_blank_durations), 2 * len(o.durations))
    cell, row = 8 * (planes + 2), 16 if inputs[0].dtype == torch.float64 else 8
    if len(shape) == 1:
        targets: Tensor = indices[TARGETS]
        return 64 + targets.shape[0] * (36 + 4 * targets.shape[1]) + shape[0] * (cell + row)
    batch, frames, columns = shape
    ranges = indices[RANGES]
    rows = 0 if form.is_scores else columns if ranges is None else ranges.shape[-1]
    frame = columns * cell + rows * row + (8 if form.is_joiner or ranges is not None else 0)
    lattice = frames * frame
    reach = max([1, *o.durations, *o.big_blank_durations])
    if form.is_joiner and o.skip_threshold != 0 and reach <= 16:
        # A long lattice is kept in sections. A branch on the shapes would tie a compiled graph to one side.
        smaller: Callable[[int, int], int] = torch.sym_min
        shared = 2 if o.rnnt_type == "constrained" else 1
        cuts = frames // (256 - reach) * reach * columns + columns // (256 - shared) * shared * frames
        band = smaller(columns, 1024) if ranges is None else rows
        in_sections = 16 * cuts + frames * (2 * row * band + 16)
        is_long = smaller(frames * columns // 2**24, 1)
        lattice = is_long * in_sections + (1 - is_long) * lattice
    return 64 + batch * (32 + 4 * columns + lattice)


def _new_workspace(problem: Problem, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Points the problem to the inputs, which are readable, and allocates its state and scratch."""
    struct, first, o = problem.set_inputs(inputs), inputs[0], problem.options
    if problem.form.is_joiner:
        state, scratch = problem.workspace_size(struct, inputs)
        return first.new_empty(state, dtype=torch.uint8), first.new_empty(scratch, dtype=torch.uint8)
    # Asking the library takes longer, but refuses the shapes and lists for which the formula is absurd.
    form, indices, shape = problem.form, problem.indices, first.shape
    if form.is_scores:
        is_sound = len(shape) == 3
    else:
        is_sound = len(shape) in (2, 4) and shape[-1] > len(o.durations) + len(o.big_blank_durations)
    if is_sound and (form.is_scores or indices[TARGETS].dim() == 2):
        state = state_bytes(form, inputs, indices, o)
    else:
        state = native.workspace_size(struct)[0]
    return first.new_empty(state, dtype=torch.uint8), None


def forward(problem: Problem, inputs: Sequence[Tensor], zero_state: bool = False) -> tuple[Tensor, Tensor]:
    """The costs, and the state that backward needs. The library leaves the state's padding unwritten."""
    inputs = readable(problem.form, inputs)
    state, scratch = _new_workspace(problem, inputs)
    if zero_state:
        state.zero_()
    costs = empty_loss(inputs, problem.indices, problem.options)
    native.call("rnnt_forward", problem.struct, native.workspace(state, scratch), native.tensor(costs))
    if scratch is not None:
        gemm.check(problem.struct)
    return costs, state


def backward(
    problem: Problem,
    inputs: Sequence[Tensor],
    state: Tensor,
    upstream: Tensor,
    wanted: Sequence[bool],
    inplace: bool = False,
) -> list[Tensor | None]:
    inputs = readable(problem.form, inputs)
    new_gradient = Tensor.detach if inplace else empty_gradient
    grads = [new_gradient(t) if wanted[i] else None for i, t in enumerate(inputs)]
    backward_into(problem, inputs, state, upstream, grads)
    return grads


def backward_into(
    problem: Problem,
    inputs: Sequence[Tensor],
    state: Tensor,
    upstream: Tensor,
    grads: Sequence[Tensor | None],
) -> None:
    """The inputs are readable."""
    struct, scratch, upstream = problem.for_backward(inputs), None, upstream.contiguous()
    if problem.form.is_joiner:
        scratch = state.new_empty(problem.workspace_size(struct, inputs)[1])
    workspace, gradients = native.workspace(state, scratch), native.gradients(problem.form, grads)
    native.call("rnnt_backward", struct, workspace, native.tensor(upstream), gradients)
    if scratch is not None:
        gemm.check(struct)


def align(problem: Problem, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    inputs = readable(problem.form, inputs)
    memory = _new_workspace(problem, inputs)
    outputs = empty_alignment(problem.form, inputs, problem.indices[TARGETS])
    problem.set_label_outputs(outputs[2:4])
    problem.set_report(outputs[4:])
    native.call("rnnt_align", problem.struct, native.workspace(*memory), *map(native.tensor, outputs[:2]))
    if problem.form.is_joiner:
        gemm.check(problem.struct)
    return outputs


def posteriors(problem: Problem, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    inputs = readable(problem.form, inputs)
    memory, outputs = _new_workspace(problem, inputs), empty_posteriors(problem.form, inputs, problem.indices)
    native.call("rnnt_posteriors", problem.struct, native.workspace(*memory), *map(native.tensor, outputs))
    if problem.form.is_joiner:
        gemm.check(problem.struct)
    return outputs


def prune_ranges(problem: Problem, occupancies: Sequence[Tensor], width: int) -> Tensor:
    """The ranges (B, T, width), from the occupancies of blanks and labels, which are shaped as scores are."""
    inputs = readable(problem.form, occupancies)
    ranges = inputs[0].new_empty((*inputs[0].shape[:2], width), dtype=torch.int64)
    native.call("rnnt_prune_ranges", problem.set_inputs(inputs), native.tensor(ranges))
    return ranges

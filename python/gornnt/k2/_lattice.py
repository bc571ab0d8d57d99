"""The core's lattice on given scores, with its occupancies, and what is only a step away from it.

The core's scores are (B, T, U+1) and (B, T, U). k2's are their transposes, py and px.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from .._binding import steps
from .._binding.forms import SCORES
from .._binding.native import Problem
from .._ops import operators
from .._options import Options
from . import _boundary
from ._boundary import Boundary

# The state is several times the size of the scores, so a batch with more cells than this goes in pieces.
_MAX_CELLS = 3 * 2**23

known_columns = _boundary.Memo()
"""For ranges that were chosen here, the number of columns that they keep within."""

# The values of s_range that have had their warning. Its text names a batch, so Python would repeat it.
_widened: set[int] = set()


def _solve(o: Options, frames: Tensor, labels: Tensor, *arcs: Tensor) -> Tensor:
    """`arcs` is the two scores, then the two occupancies that this writes."""
    scores = arcs[:2]
    problem = Problem(SCORES, scores, (None, frames, labels, None, None), o)
    costs, state = steps.forward(problem, scores)
    steps.backward_into(problem, scores, state, torch.full_like(costs, -1), arcs[2:])
    return costs


def solve(blank: Tensor, label: Tensor, b: Boundary, o: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The costs, and the occupancies of blanks and labels. The scores are contiguous."""
    if b.starts is not None:
        blank, label = (_boundary.shift(x, *b.starts, 0) for x in (blank, label))
    scores, (blank, label) = (blank, label), (torch.empty_like(blank), torch.empty_like(label))
    tensors = b.frames, b.labels, *scores, blank, label
    if (pieces := -(-blank.numel() // _MAX_CELLS)) <= 1:
        costs = _solve(o, *tensors)
    else:
        chunks = zip(*(t.chunk(pieces) for t in tensors), strict=True)
        costs = torch.cat([_solve(o, *chunk) for chunk in chunks])
    if b.starts is not None:
        blank, label = (_boundary.shift(x, -b.starts[0], -b.starts[1], 0) for x in (blank, label))
    return _boundary.add_missed_penalty(costs, b, o.delay_penalty), blank, label


def _recursion(px: Tensor, py: Tensor, boundary: Tensor | None, validate: bool) -> tuple[Tensor, ...]:
    """k2's paths end in a cell, and the core's with a blank. So this adds a frame, whose blank is free."""
    (batch, labels, px_frames), frames = px.shape, py.shape[2]
    b = _boundary.read(boundary, px.device, (batch, frames, labels), validate, min_frames=0)
    last = b.frames if b.starts is None else b.frames + b.starts[0]
    is_last = (torch.arange(frames + 1, device=px.device) == last[:, None])[..., None]

    blank, label = (steps.empty_costs([px], (batch, frames + 1, n)) for n in (labels + 1, labels))
    blank[:, :frames], label[:, :px_frames] = py.mT, px.mT
    blank.masked_fill_(is_last, 0)
    if px_frames == frames:
        label.masked_fill_(is_last, -torch.inf)
    o = Options(rnnt_type="modified" if px_frames == frames else "regular", validate=False)
    costs, blank, label = solve(blank, label, b._replace(frames=b.frames + 1), o)
    blank.masked_fill_(is_last, 0)
    return costs.neg_(), label[:, :px_frames].mT.contiguous(), blank[:, :frames].mT.contiguous()


def _fake_recursion(px: Tensor, py: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(steps.empty_costs([px], shape) for shape in (px.shape[:1], px.shape, py.shape))


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(g.clone() for g in grads)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        operators.refuse_second_derivative()


def final(grads: Sequence[Tensor], output: Tensor) -> Sequence[Tensor]:
    """Under create_graph, keeps the gradients of an output from passing as constants."""
    return _Final.apply(output, *grads) if torch.is_grad_enabled() else grads  # type: ignore[no-untyped-call]


def _save_outputs(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_recursion(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    totals, *occupancies = ctx.saved_tensors
    return *final([x * upstream[..., None, None] for x in occupancies], totals), None, None


recursion = operators.define(
    "k2_recursion",
    "(Tensor px, Tensor py, Tensor? boundary, bool validate) -> (Tensor, Tensor, Tensor)",
    _recursion,
    _fake_recursion,
    host=True,
)
torch.library.register_autograd("gornnt::k2_recursion", _differentiate_recursion, setup_context=_save_outputs)


def _joint_recursion(px: Tensor, py: Tensor, boundary: Tensor | None, validate: bool) -> tuple[Tensor, ...]:
    """The scores' terms are stacked. Each gets its expected sum along a path, and the first the rest."""
    dtype = steps.empty_costs([px], (0,)).dtype
    totals, px_grad, py_grad = _recursion(px.sum(0, dtype=dtype), py.sum(0, dtype=dtype), boundary, validate)
    # An arc that no path takes may score -inf, or be padding.
    shares = (px * px_grad).masked_fill_(px_grad == 0, 0).sum((2, 3))
    shares += (py * py_grad).masked_fill_(py_grad == 0, 0).sum((2, 3))
    shares[0] = totals - shares[1:].sum(0)
    return shares, px_grad, py_grad


joint_recursion = operators.define(
    "k2_joint_recursion",
    "(Tensor px, Tensor py, Tensor? boundary, bool validate) -> (Tensor, Tensor, Tensor)",
    _joint_recursion,
    lambda px, py, *_: (steps.empty_costs([px], px.shape[:2]), *_fake_recursion(px[0], py[0])[1:]),
    host=True,
)
torch.library.register_autograd(
    "gornnt::k2_joint_recursion", _differentiate_recursion, setup_context=_save_outputs
)


def prune_ranges(
    px_grad: Tensor,
    py_grad: Tensor,
    boundary: Tensor | None,
    width: int,
    validate: bool,
    direct: bool = False,
) -> Tensor:
    """`direct` is false in the operator, whose output has a fixed shape and is the compiler's to reuse."""
    (batch, labels, px_frames), frames = px_grad.shape, py_grad.shape[2]
    regular = px_frames != frames
    b = _boundary.read(
        boundary, py_grad.device, (batch, frames, labels), validate, not regular, recall=direct
    )
    step = width - 1  # a frame's range must reach the next one's
    if regular and validate and b.rows and [row for row in b.rows if row[2] > step * row[3]]:
        needed, worst = max(((s - 1) // t + 2, i) for i, (_, _, s, t) in enumerate(b.rows))
        message = (
            f"s_range is {width}, but no path of boundary[{worst}], {b.rows[worst]}, fits under {needed}"
        )
        if not direct:
            raise RuntimeError(f"{message}, and a traced call cannot widen it")
        if width not in _widened:
            warnings.warn(f"{message}: widening it, as for any later batch that needs it", stacklevel=3)
            _widened.add(width)
        width = needed
    ends = (b.frames, b.labels) if b.starts is None else (b.frames + b.starts[0], b.labels + b.starts[1])
    o = Options(rnnt_type="regular" if regular else "modified", validate=False)
    occupancies = [py_grad.mT, px_grad.mT.narrow(1, 0, frames)]
    if py_grad.itemsize < 4:
        occupancies = [t.float() for t in occupancies]
    ranges = steps.prune_ranges(
        Problem(SCORES, occupancies, (None, *ends, None, None), o), occupancies, width
    )
    if direct:
        known_columns.set(ranges, labels + 1)
    return ranges


prune_ranges_operator = operators.define(
    "k2_prune_ranges",
    "(Tensor px_grad, Tensor py_grad, Tensor? boundary, SymInt width, bool validate) -> Tensor",
    prune_ranges,
    lambda px, py, boundary, width, _: py.new_empty((py.shape[0], py.shape[2], width), dtype=torch.int64),
    host=True,
)


def as_px(label: Tensor, regular: bool) -> Tensor:
    """k2's regular px has one more frame, in which nothing is emitted."""
    if not regular:
        return label.mT
    batch, frames, labels = label.shape
    # PyTorch 2.4 cannot pad a tensor that is empty.
    return (functional.pad(label, (0, 0, 0, 1)) if labels else label.new_empty(batch, frames + 1, 0)).mT

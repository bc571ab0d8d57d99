"""The losses of logits, whole or pruned, under k2's boundary, and the rows of lm that ranges choose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._binding import steps
from .._binding.forms import LOGITS
from .._binding.native import Problem
from .._ops import dispatch, operators
from .._options import Options
from . import _boundary, _lattice
from ._boundary import Boundary

_OPTIONS = "blank", "rnnt_type", "delay_penalty", "hat", "validate"


@contextmanager
def _in_k2s_words() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.args = (str(error).replace("targets", "symbols"),)
        raise


def _read(
    logits: Tensor, symbols: Tensor, boundary: Tensor | None, o: Options, recall: bool = False
) -> Boundary:
    shape = logits.shape[0], logits.shape[1], symbols.shape[1]
    return _boundary.read(boundary, logits.device, shape, o.validate, o.rnnt_type != "regular", recall=recall)


def loss(
    logits: Tensor, symbols: Tensor, ranges: Tensor | None, boundary: Tensor | None, o: Options
) -> Tensor:
    if dispatch.is_direct(logits, ranges, boundary) and not dispatch.may_be_checkpointed():
        in_recipe = ranges is not None and _lattice.known_columns.get(ranges) is not None
        b = _read(logits, symbols, boundary, o, recall=in_recipe)
        if b.starts is None:
            with _in_k2s_words():
                return dispatch.loss(LOGITS, (logits,), (symbols, b.frames, b.labels, None, ranges), o)[0]
    costs = _operator(
        logits, symbols, ranges, boundary, o.blank, o.rnnt_type, o.delay_penalty, o.hat, o.validate
    )[0]
    return reduce(costs, o.reduction)


def reduce(costs: Tensor, reduction: str) -> Tensor:
    return costs if reduction == "none" else costs.sum() if reduction == "sum" else costs.mean()


def _options(values: Sequence[Any]) -> Options:
    return Options(**dict(zip(_OPTIONS, values, strict=True)))


class _Moved:
    """A call whose utterances begin at (0, 0). Where they did not, its logits are a copy."""

    def __init__(self, logits: Tensor, symbols: Tensor, ranges: Tensor | None, *rest: Any) -> None:
        o = _options(rest[1:])
        self.boundary = b = _read(logits, symbols, rest[0], o)
        if b.starts is not None:
            first_frames, first_labels = b.starts
            unmoved, self.row_shifts = torch.zeros_like(first_frames), first_labels
            symbols = _boundary.on_device(symbols, logits.device)
            symbols = _boundary.shift(symbols[:, None], unmoved, first_labels, 0)[:, 0]
            if ranges is not None:
                # A range that begins before the first label loses rows. Rows with no arcs fill it up.
                ranges = _boundary.on_device(ranges, logits.device)
                begins = ranges[..., :1]
                lowered = begins.clamp(min=0).minimum(first_labels[:, None, None])
                self.row_shifts = first_labels[:, None, None] - lowered
                ranges = _boundary.shift(ranges - lowered, first_frames, unmoved, 0)
            logits = _boundary.shift(logits, unmoved, self.row_shifts, -torch.inf)
            logits = _boundary.shift(logits, first_frames, unmoved, 0)
        self.inputs = (logits,)
        self.problem = Problem(LOGITS, self.inputs, (symbols, b.frames, b.labels, None, ranges), o)

    def move_back(self, grad: Tensor) -> Tensor:
        starts = self.boundary.starts
        if starts is None:
            return grad
        # The rows' shifts are those of the frames as they were, which is where they arrive.
        return _boundary.shift(grad, -starts[0], -self.row_shifts, 0)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _Moved(*arguments)
    with _in_k2s_words():
        costs, state = steps.forward(call.problem, call.inputs, zero_state=True)
    return _boundary.add_missed_penalty(costs, call.boundary, call.problem.options.delay_penalty), state


def _fake_forward(
    logits: Tensor, symbols: Tensor, ranges: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    size = steps.state_bytes(LOGITS, [logits], (symbols, None, None, None, ranges), _options(rest[1:]))
    return steps.empty_costs([logits], logits.shape[:1]), logits.new_empty(size, dtype=torch.uint8)


def _backward(upstream: Tensor, state: Tensor, *arguments: Any) -> Tensor:
    call = _Moved(*arguments)
    (grad,) = steps.backward(call.problem, call.inputs, state, upstream, (True,))
    assert grad is not None
    return call.move_back(grad)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return _backward_operator(upstream, *ctx.saved_tensors, *ctx.options), *[None] * (3 + len(_OPTIONS))


_ARGUMENTS = (
    "Tensor logits, Tensor symbols, Tensor? ranges, Tensor? boundary, int blank, str rnnt_type, "
    "float delay_penalty, bool hat, bool validate"
)
_operator = operators.define(
    "k2_loss", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _fake_forward, host=True
)
_backward_operator = operators.define(
    "k2_loss_backward",
    f"(Tensor upstream, Tensor state, {_ARGUMENTS}) -> Tensor",
    _backward,
    lambda upstream, state, logits, *_: steps.empty_gradient(logits),
    host=True,
)
torch.library.register_autograd("gornnt::k2_loss", _differentiate, setup_context=_save)
torch.library.register_autograd("gornnt::k2_loss_backward", operators.refuse_second_derivative)


def _occupancies(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _Moved(*arguments)
    blank, label = steps.posteriors(call.problem, call.inputs)
    if starts := call.boundary.starts:
        blank, label = (_boundary.shift(x, -starts[0], -starts[1], 0) for x in (blank, label))
    px = _lattice.as_px(label[..., :-1], call.problem.options.rnnt_type == "regular")
    return px.contiguous(), blank.mT.contiguous()


def _fake_occupancies(logits: Tensor, symbols: Tensor, ranges: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    (batch, labels), frames = symbols.shape, logits.shape[1]
    px_frames = frames + 1 if _options(rest[1:]).rnnt_type == "regular" else frames
    px = steps.empty_costs([logits], (batch, labels, px_frames))
    return px, px.new_empty(batch, labels + 1, frames)


_occupancies_operator = operators.define(
    "k2_occupancies", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _occupancies, _fake_occupancies, host=True
)


def occupancies(
    logits: Tensor, symbols: Tensor, ranges: Tensor | None, boundary: Tensor | None, o: Options
) -> tuple[Tensor, Tensor]:
    """px_grad and py_grad."""
    px_grad, py_grad = _occupancies_operator(
        logits.detach(), symbols, ranges, boundary, o.blank, o.rnnt_type, o.delay_penalty, o.hat, o.validate
    )
    return px_grad, py_grad


def lm_rows(lm: Tensor, ranges: Tensor, validate: bool) -> Tensor:
    """The ranges as rows of lm, once its first two dimensions are joined."""
    batch, columns, _ = lm.shape
    rows = _boundary.on_device(ranges, lm.device)
    if _lattice.known_columns.get(ranges) != columns:
        rows = rows.clamp(0, columns - 1)
        if validate and _boundary.may_wait(ranges, validate) and not torch.equal(rows.to(ranges), ranges):
            place = (rows.to(ranges) != ranges).nonzero()[0].tolist()
            raise RuntimeError(
                f"ranges{place} is {int(ranges[tuple(place)])}, but lm has the columns 0 to {columns - 1}"
            )
    return (rows + torch.arange(0, batch * columns, columns, device=lm.device).view(-1, 1, 1)).contiguous()


lm_rows_operator = operators.define(
    "k2_lm_rows",
    "(Tensor lm, Tensor ranges, bool validate) -> Tensor",
    lm_rows,
    lambda lm, ranges, _: lm.new_empty(ranges.shape, dtype=torch.int64),
    host=True,
)

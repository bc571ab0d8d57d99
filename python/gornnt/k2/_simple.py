"""The simple and smoothed losses: the lattice on the scores of a joiner that is a sum.

Forward computes each cost's gradient, and backward only scales it. That keeps half as much memory through the
rest of the step as the softmaxes, their sums and the occupancies would, and no loss scale meets a sum's
reciprocal.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import operators
from .._options import Options
from . import _additive, _lattice
from ._additive import Factors, Settings, result_type
from ._boundary import Boundary


def _scale(upstream: Tensor, gradients: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """The gradients of lm and am, from what :func:`_additive.gradients` gave for the occupancies."""
    upstream = upstream.reshape(-1, 1, 1)
    lm_grad, am_grad, *of_unigram = gradients
    am_grad = torch.mul(am_grad, upstream, out=torch.empty_like(am_grad, dtype=dtypes[1]))
    if not of_unigram:
        return [torch.mul(lm_grad, upstream, out=torch.empty_like(lm_grad, dtype=dtypes[0])), am_grad]
    log_grad, shares, lm = of_unigram
    rows = shares * (log_grad * upstream[:, 0]).sum(0)
    rows.addcmul_(lm, rows.sum(2, keepdim=True), value=-1).addcmul_(lm_grad, upstream)
    return [rows.to(dtypes[0]), am_grad]


def _forward(lm: Tensor, am: Tensor, symbols: Tensor, boundary: Tensor | None, s: Settings) -> list[Tensor]:
    """The costs, px_grad, py_grad, and the gradients if they are wanted."""
    regular = s.rnnt_type == "regular"
    o = Options(rnnt_type="regular" if regular else "modified", delay_penalty=s.delay_penalty, validate=False)

    def finish(scores: list[Tensor], symbols: Tensor, b: Boundary, f: Factors) -> list[Tensor]:
        costs, blank, label = _lattice.solve(scores[0], scores[1], b, o)
        scores.clear()
        gradients = _additive.gradients(blank, label, symbols, f, s) if s.with_gradient else []
        return [costs, _lattice.as_px(label, regular), blank.mT, *gradients]

    return _additive.compute(lm, am, symbols, boundary, s, finish)


def _fake_forward(lm: Tensor, am: Tensor, symbols: Tensor, boundary: Any, *rest: Any) -> list[Tensor]:
    (batch, frames, vocab), columns, s = am.shape, lm.shape[1], Settings(*rest)
    shapes = [
        (batch,),
        (batch, frames + 1 if s.rnnt_type == "regular" else frames, columns - 1),
        (batch, frames, columns),
    ]
    if s.with_gradient:
        shapes += [lm.shape, am.shape] + ([(batch, vocab), lm.shape, lm.shape] if s.am_only_scale else [])
    costs, px_grad, py_grad, *gradients = (am.new_empty(n, dtype=result_type(lm, am)) for n in shapes)
    return [costs, px_grad.mT, py_grad.mT, *gradients]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[0], *output[3:])  # a saved output is what a second derivative reaches
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.dtypes = inputs[0].dtype, inputs[1].dtype


def _differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    costs, *gradients = ctx.saved_tensors
    with torch.no_grad():
        grads = _scale(upstream, gradients, ctx.dtypes)
    return *_lattice.final(grads, costs), *[None] * (len(ctx.needs_input_grad) - 2)


class _Loss(torch.autograd.Function):
    """The direct call, which costs the host less than the operator."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        _save(ctx, arguments, results)
        return tuple(results)

    backward = staticmethod(_differentiate)


apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Loss).apply

operator = operators.define(
    "k2_simple_loss",
    "(Tensor lm, Tensor am, Tensor symbols, Tensor? boundary, int blank, float lm_only_scale, "
    "float am_only_scale, str rnnt_type, float delay_penalty, bool validate, bool with_gradient) -> Tensor[]",
    lambda lm, am, symbols, boundary, *rest: _forward(lm, am, symbols, boundary, Settings(*rest)),
    _fake_forward,
    host=True,
)
torch.library.register_autograd(
    "gornnt::k2_simple_loss", lambda ctx, grads: _differentiate(ctx, *grads), setup_context=_save
)

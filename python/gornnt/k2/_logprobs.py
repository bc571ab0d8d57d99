"""The scores of a joiner that is a sum, as k2's px and py. Backward computes their factors again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import operators
from . import _additive, _lattice
from ._additive import Factors, Settings, result_type
from ._boundary import Boundary


def _settings(blank: int, rnnt_type: str, validate: bool) -> Settings:
    return Settings(blank, 0.0, 0.0, rnnt_type, 0.0, validate, with_gradient=False)


def _bad_utterances(b: Boundary, frames: int, labels: int) -> Tensor:
    """(B, 1, 1). No lattice follows that would check the ends which the host has not seen."""
    return ((b.frames < 1) | (b.frames > frames) | (b.labels < 0) | (b.labels > labels))[:, None, None]


def _past_the_end(b: Boundary, frames: int) -> Tensor:
    """(B, 1, T+1): the frames of a regular px in which nothing may be emitted."""
    ends = b.frames if b.starts is None else b.frames + b.starts[0]
    t = torch.arange(frames + 1, device=ends.device)
    return (t == ends[:, None, None]) | (t == frames)


def _forward(
    lm: Tensor, am: Tensor, symbols: Tensor, boundary: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    s, frames = _settings(*rest), am.shape[1]

    def finish(scores: list[Tensor], symbols: Tensor, b: Boundary, _: Factors) -> list[Tensor]:
        px, py = _lattice.as_px(scores[1], s.rnnt_type == "regular"), scores[0].mT
        if s.rnnt_type == "regular":
            px.masked_fill_(_past_the_end(b, frames), -torch.inf)
        bad = _bad_utterances(b, frames, symbols.shape[1])
        return [t.contiguous().masked_fill_(bad, torch.nan) for t in (px, py)]

    return tuple(_additive.compute(lm, am, symbols, boundary, s, finish))


def _fake_forward(
    lm: Tensor, am: Tensor, symbols: Tensor, boundary: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    (batch, labels), frames = symbols.shape, am.shape[1]
    px_frames = frames + 1 if _settings(*rest).rnnt_type == "regular" else frames
    px = am.new_empty((batch, labels, px_frames), dtype=result_type(lm, am))
    return px, px.new_empty(batch, labels + 1, frames)


def _backward(
    px_grad: Tensor, py_grad: Tensor, lm: Tensor, am: Tensor, symbols: Tensor, boundary: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    s, frames = _settings(*rest), am.shape[1]

    def finish(scores: list[Tensor], symbols: Tensor, b: Boundary, f: Factors) -> list[Tensor]:
        scores.clear()
        bad = _bad_utterances(b, frames, symbols.shape[1])
        blank, label = (t.to(f.am.dtype).neg().masked_fill_(bad, 0) for t in (py_grad, px_grad))
        if s.rnnt_type == "regular":
            label.masked_fill_(_past_the_end(b, frames), 0)
        return _additive.gradients(blank.mT, label.mT[:, :frames], symbols, f, s)

    lm_grad, am_grad = _additive.compute(lm, am, symbols, boundary, s, finish)
    return lm_grad.to(lm.dtype).contiguous(), am_grad.to(am.dtype).contiguous()


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, px_grad: Tensor, py_grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = _backward_operator(px_grad, py_grad, *ctx.saved_tensors, *ctx.options)
    return *grads, *[None] * (2 + len(ctx.options))


_ARGUMENTS = "Tensor lm, Tensor am, Tensor symbols, Tensor? boundary, int blank, str rnnt_type, bool validate"
operator = operators.define(
    "k2_logprobs", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _fake_forward, host=True
)
_backward_operator = operators.define(
    "k2_logprobs_backward",
    f"(Tensor px_grad, Tensor py_grad, {_ARGUMENTS}) -> (Tensor, Tensor)",
    _backward,
    lambda px_grad, py_grad, lm, am, *_: (lm.new_empty(lm.shape), am.new_empty(am.shape)),
    host=True,
)
torch.library.register_autograd("gornnt::k2_logprobs", _differentiate, setup_context=_save)
torch.library.register_autograd("gornnt::k2_logprobs_backward", operators.refuse_second_derivative)

"""k2's transducer losses, with its names, arguments and results: ``from gornnt import k2``.

B is the batch, T the frames, S the symbols and C the vocabulary. These arguments are common:

- ``symbols``: (B, S), in int32 or int64. What its padding holds never matters.
- ``termination_symbol``: the blank.
- ``boundary``: (B, 4), each utterance's [begin_symbol, begin_frame, end_symbol, end_frame]. None stands for
  [0, 0, S, T].
- ``rnnt_type``: "regular", "modified" or "constrained", as in :func:`gornnt.rnnt_loss`.
- ``delay_penalty``: if positive, a symbol at frame t gains this times ((end_frame - 1) / 2 - t).
- ``reduction``: "none", "sum" or "mean". Costs are float32, or float64 for such input.
- ``return_grad``: return ``(loss, (px_grad, py_grad))``, the probabilities that a path takes each symbol and
  each blank. They are shaped as :func:`mutual_information_recursion`'s px and py. The two losses of logits
  have it as fast-rnnt's do, at the price of a second forward pass.
- ``validate``, which k2 lacks: if false, the host never waits for the GPU. A bad boundary, symbol or range
  then gives its utterance a NaN cost and zero gradient, and so does a boundary on a GPU that does not
  begin at (0, 0). On a GPU, so do an ``am`` and an ``lm`` that are more than 660 nats apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._ops import dispatch
from .._options import Options, check_choices
from . import _additive, _lattice, _logits, _logprobs, _simple
from ._ragged import RaggedTensor

__all__ = [
    "RaggedTensor",
    "do_rnnt_pruning",
    "get_rnnt_logprobs",
    "get_rnnt_prune_ranges",
    "joint_mutual_information_recursion",
    "mutual_information_recursion",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
]

_FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
_INTEGERS = torch.int64, torch.int32


def _check(name: str, t: Tensor, dtypes: tuple[torch.dtype, ...], *shape: int | str) -> None:
    """A name in `shape` stands for any size."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} is of type {type(t).__name__}, but must be a tensor")
    if t.dtype not in dtypes:
        raise RuntimeError(f"{name} has type {t.dtype}, but must have one of {dtypes}")
    if t.dim() == len(shape):
        for want, size in zip(shape, t.shape, strict=True):
            if not isinstance(want, str) and want != size:
                break
        else:
            return
    raise RuntimeError(f"{name} has shape {tuple(t.shape)}, but must be ({', '.join(map(str, shape))})")


def _check_number(name: str, value: Any, kind: type) -> None:
    """NumPy's scalars and tensors of no dimensions pass, as they do in k2."""
    if isinstance(value, (int, kind)):
        return
    if getattr(value, "ndim", 0) or not hasattr(value, "__index__" if kind is int else "__float__"):
        wanted = "an integer" if kind is int else "a number"
        raise TypeError(f"{name} is of type {type(value).__name__}, but must be {wanted}")


def _check_boundary(boundary: Tensor | None, batch: Tensor) -> None:
    if boundary is not None:
        _check("boundary", boundary, _INTEGERS, batch.shape[0], 4)


def _check_pair(names: tuple[str, str], first: Tensor, second: Tensor, boundary: Tensor | None) -> None:
    if first.device != second.device:
        raise RuntimeError(f"{names[0]} is on {first.device}, but {names[1]} is on {second.device}")
    _check_boundary(boundary, first)


def _check_px_py(names: tuple[str, str], px: Tensor, py: Tensor, boundary: Tensor | None) -> None:
    _check(names[1], py, _FLOATS, "B", "S+1", "T")
    batch, columns, frames = py.shape
    _check(names[0], px, (py.dtype,), batch, columns - 1, "T or T+1")
    if px.shape[2] != frames:
        _check(names[0], px, (py.dtype,), batch, columns - 1, frames + 1)
    _check_pair(names, px, py, boundary)


def _check_lm_am(lm: Tensor, am: Tensor, symbols: Tensor, boundary: Tensor | None) -> None:
    _check("am", am, _FLOATS, "B", "T", "C")
    _check("lm", lm, _FLOATS, am.shape[0], "S+1", am.shape[2])
    _check("symbols", symbols, _INTEGERS, am.shape[0], lm.shape[1] - 1)
    _check_pair(("lm", "am"), lm, am, boundary)
    if am.numel() == 0:
        raise RuntimeError(f"am has shape {tuple(am.shape)}, but must not be empty")


def _options(
    blank: int, vocab: int, rnnt_type: str, delay_penalty: float, reduction: Any, **others: Any
) -> Options:
    dispatch.refuse_func_transforms()
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is {reduction!r}, but should be one of none, sum, mean")
    _check_number("termination_symbol", blank, int)
    _check_number("delay_penalty", delay_penalty, float)
    if not -vocab <= blank < vocab:
        raise RuntimeError(f"termination_symbol is {blank}, which is outside the vocabulary of {vocab}")
    penalty = max(delay_penalty, 0.0)
    o = Options(blank=blank, rnnt_type=rnnt_type, delay_penalty=penalty, reduction=reduction, **others)
    check_choices(o)
    return o


def rnnt_loss(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    *,
    return_grad: bool = False,
    validate: bool = True,
) -> Any:
    """The loss of whole logits, (B, T, S+1, C)."""
    _check("logits", logits, _FLOATS, "B", "T", "S+1", "C")
    _check("symbols", symbols, _INTEGERS, logits.shape[0], logits.shape[2] - 1)
    _check_boundary(boundary, logits)
    o = _options(termination_symbol, logits.shape[3], rnnt_type, delay_penalty, reduction, validate=validate)
    loss = _logits.loss(logits, symbols, None, boundary, o)
    return (loss, _logits.occupancies(logits, symbols, None, boundary, o)) if return_grad else loss


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    use_hat_loss: bool = False,
    *,
    return_grad: bool = False,
    validate: bool = True,
) -> Any:
    """The loss over the paths that keep within ``ranges``.

    Args:
        logits: (B, T, s_range, C), the joiner's output on what :func:`do_rnnt_pruning` returns.
        ranges: (B, T, s_range), from :func:`get_rnnt_prune_ranges`.
        use_hat_loss: Scores the blank with a sigmoid, and the symbols with a softmax that leaves it out.
    """
    _check("logits", logits, _FLOATS, "B", "T", "s_range", "C")
    _check("symbols", symbols, _INTEGERS, logits.shape[0], "S")
    _check("ranges", ranges, _INTEGERS, *logits.shape[:3])
    _check_boundary(boundary, logits)
    o = _options(
        termination_symbol,
        logits.shape[3],
        rnnt_type,
        delay_penalty,
        reduction,
        hat=use_hat_loss,
        validate=validate,
    )
    loss = _logits.loss(logits, symbols, ranges, boundary, o)
    return (loss, _logits.occupancies(logits, symbols, ranges, boundary, o)) if return_grad else loss


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
    *,
    validate: bool = True,
) -> Any:
    """The loss of the logits ``am[:, :, None] + lm[:, None]``, which are never formed.

    Args:
        lm: (B, S+1, C).
        am: (B, T, C).
    """
    rest = boundary, rnnt_type, delay_penalty, reduction, return_grad
    return rnnt_loss_smoothed(lm, am, symbols, termination_symbol, 0.0, 0.0, *rest, validate=validate)


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
    *,
    validate: bool = True,
) -> Any:
    """:func:`rnnt_loss_simple`, with two more log-probabilities mixed into the score of each arc.

    Args:
        lm_only_scale: The weight of lm's own.
        am_only_scale: The weight of am's under a unigram, which is the mean softmax of all lm's rows. As in
            k2, that includes the padding.
    """
    _check_lm_am(lm, am, symbols, boundary)
    _check_number("lm_only_scale", lm_only_scale, float)
    _check_number("am_only_scale", am_only_scale, float)
    o = _options(termination_symbol, am.shape[2], rnnt_type, delay_penalty, reduction)
    with_gradient = torch.is_grad_enabled() and (lm.requires_grad or am.requires_grad)
    settings = o.blank, lm_only_scale, am_only_scale, rnnt_type, o.delay_penalty, validate, with_gradient
    if dispatch.is_direct(lm, am, symbols, boundary):
        costs, px_grad, py_grad, *_ = _simple.apply(lm, am, symbols, boundary, _additive.Settings(*settings))
    else:
        costs, px_grad, py_grad, *_ = _simple.operator(lm, am, symbols, boundary, *settings)
    # Backward keeps the costs, and the caller may change its own in place.
    loss = costs.clone() if o.reduction == "none" else _logits.reduce(costs, o.reduction)
    return (loss, (px_grad, py_grad)) if return_grad else loss


def get_rnnt_logprobs(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
    *,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """The scores of :func:`rnnt_loss_simple`'s arcs, as :func:`mutual_information_recursion` takes them.

    Returns:
        ``(px, py)``, which are differentiable. A regular px is -inf at each utterance's end_frame, and at T.
        Without ``validate``, all the scores of a bad utterance are NaN.
    """
    _check_lm_am(lm, am, symbols, boundary)
    o = _options(termination_symbol, am.shape[2], rnnt_type, 0.0, "none")
    px, py = _logprobs.operator(lm, am, symbols, boundary, o.blank, rnnt_type, validate)
    return px, py


def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor | None, s_range: int, *, validate: bool = True
) -> Tensor:
    """The ``s_range`` consecutive columns of each frame that hold most of the paths: (B, T, s_range), int64.

    ``px_grad`` and ``py_grad`` are from ``return_grad``. ``s_range`` is cut to S+1. If an utterance has too
    many symbols for its frames, it is widened, which needs ``validate`` and an eager call. The first time,
    there is a warning.
    """
    _check_px_py(("px_grad", "py_grad"), px_grad, py_grad, boundary)
    _check_number("s_range", s_range, int)
    if s_range < 1:
        raise ValueError(f"s_range is {s_range}, but must be at least 1")
    width = min(s_range, py_grad.shape[1])
    if dispatch.is_direct(px_grad, py_grad, boundary):
        return _lattice.prune_ranges(px_grad, py_grad, boundary, width, validate, direct=True)
    ranges: Tensor = _lattice.prune_ranges_operator(
        px_grad.detach(), py_grad.detach(), boundary, width, validate
    )
    return ranges


def do_rnnt_pruning(
    am: Tensor, lm: Tensor, ranges: Tensor, *, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """The joiner's inputs for the cells of ``ranges``, each (B, T, s_range, its own width).

    Args:
        am: (B, T, any width). Its result is a view.
        lm: (B, S+1, any width).
        validate: If false, a column outside lm stands for the nearest one.
    """
    _check("am", am, _FLOATS, "B", "T", "C")
    _check("lm", lm, _FLOATS, am.shape[0], "S+1", "C")
    _check("ranges", ranges, _INTEGERS, am.shape[0], am.shape[1], "s_range")
    if dispatch.is_direct(lm, ranges):
        rows = _logits.lm_rows(lm, ranges, validate)
    else:
        rows = _logits.lm_rows_operator(lm.detach(), ranges, validate)
    # Unlike gather's backward, embedding's sums in a fixed order, and in float32.
    return am.unsqueeze(2).expand(-1, -1, ranges.shape[2], -1), functional.embedding(rows, lm.flatten(0, 1))


def mutual_information_recursion(
    px: Tensor,
    py: Tensor,
    boundary: Tensor | None = None,
    return_grad: bool = False,
    *,
    validate: bool = True,
) -> Any:
    """The log of the sum over paths from each boundary's beginning to its end, (B). It is not negated.

    Args:
        px: (B, S, T+1), the score of a step from (s, t) to (s+1, t); or (B, S, T), of one to (s+1, t+1).
        py: (B, S+1, T), the score of a step from (s, t) to (s, t+1).
        return_grad: Return ``(totals, (px_grad, py_grad))``, with the gradients of each total.
    """
    _check_px_py(("px", "py"), px, py, boundary)
    dispatch.refuse_func_transforms()
    totals, px_grad, py_grad = _lattice.recursion(px, py, boundary, validate)
    totals = totals.clone()  # the caller's to change in place
    return (totals, (px_grad, py_grad)) if return_grad else totals


def joint_mutual_information_recursion(
    px: Sequence[Tensor], py: Sequence[Tensor], boundary: Tensor | None = None, *, validate: bool = True
) -> Tensor:
    """:func:`mutual_information_recursion` on sums of N terms, with each term's share of the total: (N, B).

    A term's share is its expected sum along a path. The first also gets the entropy of the paths, so that the
    shares add up to the total. As in k2, a share's gradient is the total's, and reaches its own term alone.

    Args:
        px, py: N tensors each, all of one type, and shaped as in :func:`mutual_information_recursion`.
    """
    if len(px) != len(py) or len(px) == 0:
        raise ValueError(f"px has {len(px)} terms and py has {len(py)}, but they must have as many, and some")
    _check_px_py(("px[0]", "py[0]"), px[0], py[0], boundary)
    for name, terms in ("px", px), ("py", py):
        for i in range(1, len(terms)):
            _check(f"{name}[{i}]", terms[i], (terms[0].dtype,), *terms[0].shape)
    dispatch.refuse_func_transforms()
    shares: Tensor = _lattice.joint_recursion(
        torch.stack(list(px)), torch.stack(list(py)), boundary, validate
    )[0]
    return shares.clone()  # the caller's to change in place

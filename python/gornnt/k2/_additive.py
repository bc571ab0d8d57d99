"""The scores of a joiner that is a sum, and their gradient: the logits of cell (t, u) are am[t] + lm[u].

With a and l the softmaxes of am[t] and lm[u], the cell's softmax is a l / Z, and the sums Z of all cells are
one GEMM. Smoothing mixes in the log-probabilities of l alone, and of a q / N, q being the batch's mean l.
Section 3 of Kuang et al., "Pruned RNN-T for fast, memory-efficient ASR training", Interspeech 2022.

Z underflows where am and lm each rule out what the other expects. So a call tries float32, looks at the
smallest Z, and if need be starts again in float64, where it forms the logits of any cell that still
underflows. A call that may not look starts in float64, and gives up on an utterance that has such a cell.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import _boundary
from ._boundary import Boundary
from ._far_cells import FarCells

# Lower sums lose terms that matter, and their reciprocals come close to overflow.
_MIN_FLOAT32_SUM = 1e-26
_MIN_FLOAT64_SUM = 1e-290


class Settings(NamedTuple):
    """The simple loss's operator's last arguments."""

    blank: int
    lm_only_scale: float
    am_only_scale: float
    rnnt_type: str
    delay_penalty: float
    validate: bool
    with_gradient: bool

    @property
    def scales(self) -> tuple[float, float, float]:
        """The weights of log Z, log a and log l in a score. The last two keep -inf from turning into NaN."""
        am, lm = 1 - self.lm_only_scale, 1 - self.am_only_scale
        return am - self.am_only_scale, am or 1e-20, lm or 1e-20


class _Sums(NamedTuple):
    """Z, (B, T, U+1), or N, (B, T, 1)."""

    values: Tensor
    underflows: Tensor | None = None
    """In float64, if the host may not look, the cells whose values are only a stand-in."""
    far: FarCells | None = None

    def log(self) -> Tensor:
        logs = self.values.log()
        if self.far is not None:
            self.far.correct(logs)
        return logs

    def divide(self, weights: Tensor) -> Tensor | None:
        """Divides the weights by the sums, in place. Those of far cells become 0, and are returned."""
        far_weights = None if self.far is None else self.far.take(weights)
        weights.div_(self.values)
        return far_weights

    def add_far_softmaxes(
        self, weights: Tensor | None, scale: float, am_grad: Tensor, lm_grad: Tensor
    ) -> None:
        if self.far is not None and weights is not None:
            self.far.add_softmaxes(weights * scale, am_grad, lm_grad)


class _Unigram(NamedTuple):
    probs: Tensor  # q: (V)
    logs: Tensor
    sums: _Sums  # N
    shares: Tensor | None  # of q, that each row of l has. In float32 they are left until they are needed.


class Factors(NamedTuple):
    """What the scores and their gradient both need."""

    am: Tensor  # a: (B, T, V)
    lm: Tensor  # l: (B, U+1, V)
    sums: _Sums  # Z
    unigram: _Unigram | None


def _product(a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """A scaled bmm, which autocast leaves alone."""
    return a.new_empty(a.shape[0], a.shape[1], b.shape[2]).baddbmm_(a, b, beta=0, alpha=scale)


def _checked_symbols(symbols: Tensor, vocab: int, b: Boundary, validate: bool) -> tuple[Tensor, Boundary]:
    """Symbols that are all safe to gather with, and a boundary that marks an utterance with a bad one."""
    readable, device = _boundary.may_wait(symbols, validate), b.frames.device
    if readable:
        low, high = map(int, symbols.cpu().aminmax()) if symbols.numel() else (0, 0)
        if 0 <= low and high < vocab:
            return _boundary.on_device(symbols, device), b
    symbols = _boundary.on_device(symbols, device)
    safe = symbols.clamp(0, vocab - 1)
    bad = (safe != symbols) & _boundary.within(b.labels, b.starts and b.starts[1], symbols.shape[1])
    if validate and _boundary.may_wait(bad, validate) and bad.any():
        i, u = bad.nonzero()[0].tolist()
        raise RuntimeError(
            f"symbols[{i}, {u}] is {int(symbols[i, u])}: a label of utterance {i} is outside the vocabulary "
            f"of {vocab}, 0 to {vocab - 1}"
        )
    return safe, b._replace(frames=b.frames.masked_fill(bad.any(1), _boundary.BAD_FRAME_COUNT))


def _careful_log_softmax(x: Tensor, counts: Tensor, starts: Tensor | None) -> Tensor:
    """In float64. A row of -inf stays so, and padding that is not finite becomes one."""
    peak = x.amax(2)
    empty = (peak == -torch.inf) | ~(peak.isfinite() | _boundary.within(counts, starts, x.shape[1]))
    return x.log_softmax(2, torch.float64).masked_fill_(empty[..., None], -torch.inf)


def _log_softmaxes(lm: Tensor, am: Tensor, b: Boundary, careful: bool) -> tuple[Tensor, Tensor]:
    if not careful:
        return lm.log_softmax(2, torch.float32), am.log_softmax(2, torch.float32)
    first_frames, first_labels = b.starts or (None, None)
    return _careful_log_softmax(lm, b.labels + 1, first_labels), _careful_log_softmax(
        am, b.frames, first_frames
    )


def _sums(am: Tensor, lm: Tensor, logs: tuple[Tensor, Tensor] | None) -> _Sums:
    """`logs` are those of am and lm, if the host may look for the cells that underflow."""
    values = _product(am, lm.mT)
    if values.dtype != torch.float64:
        return _Sums(values)
    # A row of -inf has no arcs, whatever its cells' sums are.
    underflows = (values < _MIN_FLOAT64_SUM) & am.any(2)[:, :, None] & lm.any(2)[:, None]
    values.clamp_(min=_MIN_FLOAT64_SUM)
    if logs is None:
        return _Sums(values, underflows)
    places = underflows.nonzero()
    return _Sums(values, far=FarCells(places, *logs) if len(places) else None)


def _unigram(am: Tensor, lm: Tensor, log_am: Tensor | None, log_lm: Tensor) -> _Unigram:
    """`log_am` is given if the host may look for an N that underflows. Only float64 reads `log_lm`."""
    if lm.dtype == torch.float64:
        totals = log_lm.logsumexp((0, 1)).clamp_(min=torch.finfo(torch.float64).min)
        logs, shares = totals - math.log(lm.shape[0] * lm.shape[1]), (log_lm - totals).exp_()
        probs = logs.exp()
    else:
        probs = lm.mean((0, 1)).clamp_(min=torch.finfo(torch.float32).tiny)
        logs, shares = probs.log(), None
    rows = len(am), 1, -1
    sums = _sums(am, probs.expand(rows), None if log_am is None else (log_am, logs.expand(rows)))
    sums.values.clamp_(min=torch.finfo(lm.dtype).tiny)
    return _Unigram(probs, logs, sums, shares)


def _factors(log_lm: Tensor, log_am: Tensor, s: Settings) -> Factors:
    """May overwrite the log-probabilities."""
    careful = log_am.dtype == torch.float64
    looks = careful and _boundary.may_wait(log_am, s.validate)
    lm, am = log_lm.exp() if careful else log_lm.exp_(), log_am.exp() if looks else log_am.exp_()
    sums = _sums(am, lm, (log_am, log_lm) if looks else None)
    unigram = _unigram(am, lm, log_am if looks else None, log_lm) if s.am_only_scale else None
    return Factors(am, lm, sums, unigram)


def _without_underflows(b: Boundary, f: Factors) -> Boundary:
    """Marks as bad each utterance that has a cell whose sums are only a stand-in."""
    if (cells := f.sums.underflows) is None:
        return b
    if f.unigram is not None and f.unigram.sums.underflows is not None:
        cells = cells | f.unigram.sums.underflows
    first_frames, first_labels = b.starts or (None, None)
    frames = (cells & _boundary.within(b.labels + 1, first_labels, cells.shape[2])[:, None]).any(2)
    bad = (frames & _boundary.within(b.frames, first_frames, cells.shape[1])).any(1)
    return b._replace(frames=b.frames.masked_fill(bad, _boundary.BAD_FRAME_COUNT))


def _smallest_divisor(f: Factors, symbols: Tensor, blank: int) -> Callable[[], float]:
    """A function that waits for this number alone. It is NaN if an input is unfit for the float32 attempt."""
    smallest = f.sums.values.min()
    if f.unigram is not None:
        probs = f.unigram.probs
        smallest = torch.cat([smallest[None], probs[symbols.flatten()], probs[None, blank]]).min()
    if not smallest.is_cuda:
        return smallest.item
    on_host = smallest.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(smallest.device).record_event()
    return lambda: copied.synchronize() or on_host.item()


def _scores(log_lm: Tensor, log_am: Tensor, symbols: Tensor, s: Settings) -> tuple[Tensor, Tensor, Factors]:
    """The scores of blanks and labels. May overwrite the log-probabilities."""
    (joint_scale, am_scale, lm_scale), labels = s.scales, symbols.shape[1]
    label = log_am.gather(2, symbols.unsqueeze(1).expand(-1, log_am.shape[1], -1))
    label_lm = log_lm.gather(2, symbols.unsqueeze(2)).mT
    if lm_scale != 1:
        label_lm.mul_(lm_scale)
    blank_am, blank_lm = log_am.narrow(2, s.blank, 1) * am_scale, log_lm.narrow(2, s.blank, 1).mT * lm_scale
    f = _factors(log_lm, log_am, s)

    blank = f.sums.log()
    torch.add(label_lm, label, alpha=am_scale, out=label).sub_(blank.narrow(2, 0, labels), alpha=joint_scale)
    torch.sub(blank_am, blank, alpha=joint_scale, out=blank).add_(blank_lm)
    if f.unigram is not None:
        log_unigram, log_sums = f.unigram.logs, f.unigram.sums.log()
        label.add_(log_unigram[symbols][:, None] - log_sums, alpha=s.am_only_scale)
        blank.add_(log_unigram[s.blank] - log_sums, alpha=s.am_only_scale)
    if s.rnnt_type == "constrained":  # k2's py_grad leaves out this blank, which the core's would count
        label.add_(blank[..., 1:])
    return blank, label, f


def _balance(grad: Tensor, blank: int) -> Tensor:
    """Sets the blank's entry so that each row sums to 0, as the gradient of a softmax's input does.

    Its own formula is, for a trained model, a small difference of large sums.
    """
    grad.select(-1, blank).zero_().sub_(grad.sum(-1))
    return grad


def gradients(blank: Tensor, label: Tensor, symbols: Tensor, f: Factors, s: Settings) -> list[Tensor]:
    """The gradients in lm and am of minus the sum of the scores, which `blank` and `label` weigh.

    Each is a multiple of its softmax, less the arcs' weights. The unigram ties the utterances together, so if
    it is used, there follow each utterance's gradient in log q, the share of q that each row of l has, and l.
    """
    (joint_scale, am_scale, lm_scale), labels = s.scales, symbols.shape[1]
    weights = blank.clone(memory_format=torch.contiguous_format)
    if s.rnnt_type == "constrained":
        weights[..., 1:].add_(label)
    weights.narrow(2, 0, labels).add_(label)
    column_visits, column_labels = weights.sum(1, keepdim=True).mT, label.sum(1)
    frame_visits = None if f.unigram is None else weights.sum(2, keepdim=True)
    far_weights = f.sums.divide(weights)

    lm_grad = torch.empty_like(f.lm)
    torch.baddbmm(column_visits, weights.mT, f.am, beta=s.lm_only_scale, alpha=joint_scale, out=lm_grad)
    lm_grad.mul_(f.lm).scatter_add_(2, symbols.unsqueeze(2), column_labels.unsqueeze(2) * -lm_scale)
    am_grad, of_unigram = _product(weights, f.lm, joint_scale), []
    del weights
    if f.unigram is None or frame_visits is None:
        am_grad.mul_(f.am)
    else:
        q = f.unigram
        far_frames = q.sums.divide(frame_visits.mul_(s.am_only_scale))
        am_grad.addcmul_(frame_visits, q.probs).mul_(f.am)
        log_grad = _product(frame_visits.mT, f.am).mul_(q.probs)
        q.sums.add_far_softmaxes(far_frames, 1, am_grad, log_grad)
        log_grad = log_grad[:, 0].scatter_add_(1, symbols, column_labels * -s.am_only_scale)
        shares = f.lm / (q.probs * (f.lm.shape[0] * f.lm.shape[1])) if q.shares is None else q.shares
        of_unigram = [_balance(log_grad, s.blank), shares, f.lm]
    f.sums.add_far_softmaxes(far_weights, joint_scale, am_grad, lm_grad)
    am_grad.scatter_add_(2, symbols.unsqueeze(1).expand_as(label), label * -am_scale)
    return [_balance(lm_grad, s.blank), _balance(am_grad, s.blank), *of_unigram]


def result_type(lm: Tensor, am: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (lm.dtype, am.dtype) else torch.float32


def compute(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    boundary: Tensor | None,
    s: Settings,
    finish: Callable[[list[Tensor], Tensor, Boundary, Factors], list[Tensor]],
) -> list[Tensor]:
    """What ``finish(scores, symbols, boundary, factors)`` returns, in the least precision that suffices.

    `scores` holds those of the blanks, (B, T, U+1), and of the labels, (B, T, U). `finish` may empty it, to
    free their memory.
    """
    shape = am.shape[0], am.shape[1], symbols.shape[1]
    b = _boundary.read(boundary, am.device, shape, s.validate, monotonic=s.rnnt_type != "regular")
    symbols, b = _checked_symbols(symbols, am.shape[2], b, s.validate)

    if result_type(lm, am) == torch.float32 and _boundary.may_wait(am, s.validate):
        *arcs, f = _scores(*_log_softmaxes(lm, am, b, careful=False), symbols, s)
        smallest = _smallest_divisor(f, symbols, s.blank)
        results = finish(arcs, symbols, b, f)
        if smallest() >= _MIN_FLOAT32_SUM:  # last, when the device has all its work
            return results
        del results, f
    *arcs, f = _scores(*_log_softmaxes(lm, am, b, careful=True), symbols, s)
    return [t.to(result_type(lm, am)) for t in finish(arcs, symbols, _without_underflows(b, f), f)]

"""The simple and smoothed losses, whose joiner is a sum: the logits of cell (t, u) are am[t] + lm[u].

With a and l the softmaxes of am[t] and lm[u], the cell's softmax is a l / Z, and the sums Z of all cells are
one GEMM. Smoothing mixes in the log-probabilities of l alone, and of a q / N, q being the batch's mean l.
Section 3 of Kuang et al., "Pruned RNN-T for fast, memory-efficient ASR training", Interspeech 2022.

Z underflows where am and lm each rule out what the other expects. So a call tries float32, looks at the
smallest Z, and if need be starts again in float64. A call that may not look starts there.

Forward computes each cost's gradient, and backward only scales it. That keeps half as much memory through
the rest of the step as a, l, Z and the occupancies would, and no loss scale meets 1 / Z.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import operators
from .._options import Options
from . import _boundary, _lattice
from ._boundary import Boundary

# Lower sums lose terms that matter, and their reciprocals come close to overflow.
_MIN_FLOAT32_SUM = 1e-26
_MIN_FLOAT64_SUM = 1e-290


class Settings(NamedTuple):
    """The operator's last arguments."""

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


class _Factors(NamedTuple):
    """What the scores and their gradient both need."""

    am: Tensor  # a: (B, T, V)
    lm: Tensor  # l: (B, U+1, V)
    sums: Tensor  # Z: (B, T, U+1)
    unigram: Tensor | None  # q: (V)
    am_sums: Tensor | None  # N: (B, T, 1)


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


def _factors(log_lm: Tensor, log_am: Tensor, s: Settings) -> _Factors:
    """Overwrites the log-probabilities."""
    lm, am, careful = log_lm.exp_(), log_am.exp_(), log_am.dtype == torch.float64
    sums, unigram, am_sums = _product(am, lm.mT), None, None
    if careful:
        sums.clamp_(min=_MIN_FLOAT64_SUM)
    if s.am_only_scale:
        floor = _MIN_FLOAT64_SUM if careful else torch.finfo(torch.float32).tiny
        unigram = lm.mean((0, 1)).clamp_(min=floor)
        am_sums = _product(am, unigram[:, None].expand(len(am), -1, 1)).clamp_(min=floor)
    return _Factors(am, lm, sums, unigram, am_sums)


def _smallest_divisor(f: _Factors, symbols: Tensor, blank: int) -> Callable[[], float]:
    """A function that waits for this number alone. It is NaN if an input is unfit for the float32 attempt."""
    smallest = f.sums.min()
    if f.unigram is not None:
        smallest = torch.cat([smallest[None], f.unigram[symbols.flatten()], f.unigram[None, blank]]).min()
    if not smallest.is_cuda:
        return smallest.item
    on_host = smallest.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(smallest.device).record_event()
    return lambda: copied.synchronize() or on_host.item()


def _scores(log_lm: Tensor, log_am: Tensor, symbols: Tensor, s: Settings) -> tuple[Tensor, Tensor, _Factors]:
    """The scores of blanks and labels. Overwrites the log-probabilities."""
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
    if f.unigram is not None and f.am_sums is not None:
        log_unigram, log_sums = f.unigram.log(), f.am_sums.log()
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


def _gradients(blank: Tensor, label: Tensor, symbols: Tensor, f: _Factors, s: Settings) -> list[Tensor]:
    """What :func:`_scale` takes. Each gradient is a multiple of its softmax, less the arcs' occupancies."""
    (joint_scale, am_scale, lm_scale), labels = s.scales, symbols.shape[1]
    weights = blank.clone()
    if s.rnnt_type == "constrained":
        weights[..., 1:].add_(label)
    weights.narrow(2, 0, labels).add_(label)
    column_visits, column_labels = weights.sum(1, keepdim=True).mT, label.sum(1)
    am_weights = None if f.am_sums is None else weights.sum(2, keepdim=True).div_(f.am_sums)
    weights.div_(f.sums)

    lm_grad = torch.empty_like(f.lm)
    torch.baddbmm(column_visits, weights.mT, f.am, beta=s.lm_only_scale, alpha=joint_scale, out=lm_grad)
    lm_grad.mul_(f.lm).scatter_add_(2, symbols.unsqueeze(2), column_labels.unsqueeze(2) * -lm_scale)
    am_grad, of_unigram = _product(weights, f.lm, joint_scale), []
    del weights
    if f.unigram is not None and am_weights is not None:
        am_grad.addcmul_(am_weights, f.unigram, value=s.am_only_scale)
        log_grad = _product(am_weights.mT, f.am)[:, 0].mul_(f.unigram)
        log_grad.scatter_add_(1, symbols, -column_labels).mul_(s.am_only_scale)
        shares = f.lm / (f.unigram * (f.lm.shape[0] * f.lm.shape[1]))
        of_unigram = [_balance(log_grad, s.blank), shares, f.lm]
    am_grad.mul_(f.am).scatter_add_(2, symbols.unsqueeze(1).expand_as(label), label * -am_scale)
    return [_balance(lm_grad, s.blank), _balance(am_grad, s.blank), *of_unigram]


def _scale(upstream: Tensor, gradients: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """The gradients of lm and am.

    `gradients` begins with those of each utterance's own cost. The unigram ties the utterances together, so
    if it is used, there follow each cost's gradient in log q, the share of q that each row of l has, and l.
    """
    upstream = upstream.reshape(-1, 1, 1)
    lm_grad, am_grad, *of_unigram = gradients
    am_grad = torch.mul(am_grad, upstream, out=torch.empty_like(am_grad, dtype=dtypes[1]))
    if not of_unigram:
        return [torch.mul(lm_grad, upstream, out=torch.empty_like(lm_grad, dtype=dtypes[0])), am_grad]
    log_grad, shares, lm = of_unigram
    rows = shares * (log_grad * upstream[:, 0]).sum(0)
    rows.addcmul_(lm, rows.sum(2, keepdim=True), value=-1).addcmul_(lm_grad, upstream)
    return [rows.to(dtypes[0]), am_grad]


def _result_type(lm: Tensor, am: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (lm.dtype, am.dtype) else torch.float32


def _attempt(
    lm: Tensor, am: Tensor, symbols: Tensor, b: Boundary, s: Settings, careful: bool
) -> list[Tensor]:
    """As :func:`_forward`, but empty if float32 does not suffice."""
    regular = s.rnnt_type == "regular"
    o = Options(rnnt_type="regular" if regular else "modified", delay_penalty=s.delay_penalty, validate=False)
    blank, label, f = _scores(*_log_softmaxes(lm, am, b, careful), symbols, s)
    smallest = None if careful else _smallest_divisor(f, symbols, s.blank)
    costs, blank, label = _lattice.solve(blank, label, b, o)
    gradients = _gradients(blank, label, symbols, f, s) if s.with_gradient else []
    results = [costs, _lattice.as_px(label, regular), blank.mT, *gradients]
    if smallest is None:
        return [t.to(_result_type(lm, am)) for t in results]
    return results if smallest() >= _MIN_FLOAT32_SUM else []  # last, when the device has all its work


def _forward(lm: Tensor, am: Tensor, symbols: Tensor, boundary: Tensor | None, s: Settings) -> list[Tensor]:
    """The costs, px_grad, py_grad, and the gradients if they are wanted."""
    shape = am.shape[0], am.shape[1], symbols.shape[1]
    b = _boundary.read(boundary, am.device, shape, s.validate, monotonic=s.rnnt_type != "regular")
    symbols, b = _checked_symbols(symbols, am.shape[2], b, s.validate)
    if _result_type(lm, am) == torch.float32 and _boundary.may_wait(am, s.validate):
        if results := _attempt(lm, am, symbols, b, s, careful=False):
            return results
    return _attempt(lm, am, symbols, b, s, careful=True)


def _fake_forward(lm: Tensor, am: Tensor, symbols: Tensor, boundary: Any, *rest: Any) -> list[Tensor]:
    (batch, frames, vocab), columns, s = am.shape, lm.shape[1], Settings(*rest)
    shapes = [
        (batch,),
        (batch, frames + 1 if s.rnnt_type == "regular" else frames, columns - 1),
        (batch, frames, columns),
    ]
    if s.with_gradient:
        shapes += [lm.shape, am.shape] + ([(batch, vocab), lm.shape, lm.shape] if s.am_only_scale else [])
    costs, px_grad, py_grad, *gradients = (am.new_empty(n, dtype=_result_type(lm, am)) for n in shapes)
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

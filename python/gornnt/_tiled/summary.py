"""A row of logits reduced to the few entries that the loss can tell apart, and the way back for gradients.

A summary is [the label, the logsumexp of the other labels, the big blanks, the blank, the durations]. As
logits of a small vocabulary it gives every arc the score that the whole row gives it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._options import Options

LABEL, OTHERS, BLANKS = range(3)


class Vocabulary(NamedTuple):
    """Where the entries of a whole row are."""

    tokens: int
    """The entries before the durations."""
    first_blank: int
    blank: int
    hat: bool

    @staticmethod
    def of(width: int, o: Options) -> "Vocabulary":
        tokens = width - len(o.durations)
        blank = o.blank + tokens if o.blank < 0 else o.blank
        return Vocabulary(tokens, blank - len(o.big_blank_durations), blank, bool(o.hat))

    @property
    def blanks(self) -> slice:
        return slice(self.first_blank, self.blank + 1)

    @property
    def summary_tokens(self) -> int:
        return BLANKS + self.blank + 1 - self.first_blank


def _other_labels(logits: Tensor, labels: Tensor, v: Vocabulary) -> Tensor:
    """A wide copy of the tokens' logits, with -inf for the label and the blanks."""
    others = logits[:, : v.tokens].to(torch.promote_types(logits.dtype, torch.float32), copy=True)
    others[:, v.blanks] = -torch.inf
    return others.scatter_(1, labels[:, None], -torch.inf)


def summarise(logits: Tensor, labels: Tensor, v: Vocabulary) -> Tensor:
    """The summaries of logits (N, V). `labels` is (N), and holds the blank for a cell with no label."""
    others = _other_labels(logits, labels, v)
    label = (
        logits.gather(1, labels[:, None])
        .to(others.dtype)
        .masked_fill_(labels[:, None] == v.blank, -torch.inf)
    )
    blanks = logits[:, v.blanks].to(others.dtype)
    # The softmax ignores a shift, and after this one the logsumexp rounds finely however large the logits.
    peak = logits[:, : v.tokens].amax(1, keepdim=True).to(others.dtype)
    if v.hat:  # whose blank is outside the softmax
        peak = torch.maximum(others.amax(1, keepdim=True), label)
    peak.masked_fill_(peak == -torch.inf, 0)
    rest = others.sub_(peak).logsumexp(1, keepdim=True)
    return torch.cat(
        [label - peak, rest, blanks if v.hat else blanks - peak, logits[:, v.tokens :].to(rest.dtype)], 1
    )


def expand_gradient(grad: Tensor, logits: Tensor, labels: Tensor, v: Vocabulary, clamp: float) -> Tensor:
    """The gradient of whole rows, in the wide type, from that of their summaries."""
    # A row with no other label has a softmax of NaN. A NaN that matters is in the summary's gradient too.
    tokens = _other_labels(logits, labels, v).softmax(1).nan_to_num_(0).mul_(grad[:, OTHERS, None])
    tokens.scatter_(1, labels[:, None], grad[:, LABEL, None])
    tokens[:, v.blanks] = grad[:, BLANKS : v.summary_tokens]
    if clamp > 0:
        tokens.clamp_(-clamp, clamp)
    return torch.cat([tokens, grad[:, v.summary_tokens :]], 1) if v.tokens < logits.shape[1] else tokens

"""The probabilities of single cells' arcs, for the few cells that are looked at again after the best path.

A model that writes capitals is sure of "London", and gives "london" next to nothing. That says nothing of
what was said. So a label's probability here includes the tokens that differ from it only in case, or in the
space before them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._joint_batch import JointBatch
from .._joints.route import hidden_activations
from .._results import Alignment
from .spelling import WORD_START

_SURE = math.log(0.99)  # the other spellings of such a label can add nothing that matters
_LOGITS = 1 << 22  # that are held at a time


class Arcs(NamedTuple):
    """Probabilities in float32, with a row for each cell."""

    label: Tensor
    """(N, 1)."""
    blanks: Tensor
    """Any big blanks, and then the blank."""
    durations: Tensor
    """TDT's, and otherwise no column."""


class Scorer:
    def __init__(self, vocabulary: dict[str, int]) -> None:
        first_alike: dict[str, int] = {}
        self._groups = torch.arange(max(vocabulary.values()) + 1)
        self._groups[list(vocabulary.values())] = torch.tensor(
            [
                first_alike.setdefault(token.removeprefix(WORD_START).casefold(), label)
                for token, label in vocabulary.items()
            ]
        )

    def arcs(self, batch: JointBatch, cells: Tensor) -> Arcs:
        """`cells` is (N, 3): an utterance, a frame and a column. In a last column the label means nothing."""
        parts = [self._arcs(batch, part) for part in torch.split(cells, max(_LOGITS // len(batch.weight), 1))]
        return Arcs(*map(torch.cat, zip(*parts, strict=True)))

    def confidences(self, batch: JointBatch, path: Alignment) -> Tensor:
        """Each label's probability in the cell where the path emits it, as (B, U)."""
        probabilities = path.log_probs.exp().float()
        b, u = (path.log_probs < _SURE).nonzero().T
        probabilities[b, u] = self.arcs(batch, torch.stack([b, path.frames[b, u], u], 1)).label[:, 0]
        return probabilities

    def _arcs(self, batch: JointBatch, cells: Tensor) -> Arcs:
        b, t, u = cells.T
        tokens, durations = probabilities_of(batch, batch.encoder_out[b, t], batch.predictor_out[b, u])
        groups = self._groups[: tokens.shape[1]].to(tokens.device)
        labels = batch.targets[b, u.clamp(max=batch.target_lengths[b] - 1)]
        label = (tokens[:, : len(groups)] * (groups == groups[labels, None])).sum(1, keepdim=True)
        return Arcs(label.clamp(max=1), tokens[:, blanks_of(batch)], durations)


def blanks_of(batch: JointBatch) -> list[int]:
    """The tokens that are blanks: any big ones, and then the plain one."""
    blank = batch.blank % (len(batch.weight) - len(batch.durations or ()))
    return list(range(blank - len(batch.big_blank_durations or ()), blank + 1))


def probabilities_of(batch: JointBatch, encoder_out: Tensor, predictor_out: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the tokens and of TDT's durations, for each pair of rows, from the batch's joiner."""
    form = {"activation": batch.activation, "negative_slope": batch.negative_slope}
    hidden = hidden_activations(encoder_out, predictor_out, form)
    logits = torch.nn.functional.linear(hidden, batch.weight, batch.bias).float()
    count, blank = logits.shape[1] - len(batch.durations or ()), blanks_of(batch)[-1]
    if batch.hat:
        # With this logit for the blank, the softmax gives it the sigmoid of its own.
        own = logits[:, blank].clone()
        logits[:, blank] = -math.inf
        logits[:, blank] = own + logits[:, :count].logsumexp(1)
    return logits[:, :count].softmax(1), logits[:, count:].softmax(1)

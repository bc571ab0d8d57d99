"""How likely the model finds each label, in the cell where the best path emits it.

A model that writes capitals is sure of "London", and gives "london" next to nothing. That says nothing of
what was said. So a label's probability here includes the tokens that differ from it only in case, or in the
space before them.
"""

import collections
import math

import torch
from torch import Tensor

from .._joint_batch import JointBatch
from .._results import Alignment
from .models import Transducer
from .spelling import WORD_START

_SURE = math.log(0.99)  # the other spellings of such a label can add nothing that matters
_CELLS = 4096  # that are scored at a time


class Confidence:
    def __init__(self, model: Transducer) -> None:
        alike = collections.defaultdict(list)
        for token, label in model.vocabulary.items():
            alike[token.removeprefix(WORD_START).casefold()].append(label)
        self._others = {label: sorted(set(group) - {label}) for group in alike.values() for label in group}

    def of_labels(self, batch: JointBatch, path: Alignment) -> Tensor:
        """The probabilities, as (B, U)."""
        unsure = (path.log_probs < _SURE).nonzero()
        labels = batch.targets[unsure[:, 0], unsure[:, 1]].tolist()
        queries = [
            (b, u, other)
            for (b, u), label in zip(unsure.tolist(), labels, strict=True)
            for other in self._others[label]
        ]
        probabilities = path.log_probs.exp()
        for first in range(0, len(queries), _CELLS):
            b, u, others = torch.tensor(queries[first : first + _CELLS], device=unsure.device).T
            scores = _log_probs(
                batch, batch.encoder_out[b, path.frames[b, u]], batch.predictor_out[b, u], others
            )
            probabilities.index_put_((b, u), scores.exp(), accumulate=True)
        return probabilities.clamp(max=1)


def _log_probs(batch: JointBatch, encoder_out: Tensor, predictor_out: Tensor, labels: Tensor) -> Tensor:
    """Has the core score each label in its cell, as an utterance of one frame and one label."""
    tokens = len(batch.weight) - len(batch.durations or ())
    ones = torch.ones_like(labels)
    cells = JointBatch(
        encoder_out[:, None],
        predictor_out[:, None].expand(-1, 2, -1),
        batch.weight[:tokens],
        None if batch.bias is None else batch.bias[:tokens],
        labels[:, None],
        ones,
        ones,
        activation=batch.activation,
        blank=batch.blank,
        hat=batch.hat,
    )
    return cells.align(skip_threshold=0).log_probs[:, 0]

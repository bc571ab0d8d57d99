"""Aligns the stretches around words that were not said once more, with TDT's durations left out.

TDT expects each label to take some frames, and charges heavily for one that takes none. A passage that was
not said therefore spreads over the frames of the words beside it, and pushes them away. With all durations
equally likely, it collapses into a frame or two. The rest of the path is kept, because its
durations give words' ends.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._joint_batch import JointBatch
from .._results import Alignment

_FEWEST = 3  # the suspect labels that make a passage
_MARGIN = 8  # the labels on either side that may move


def collapse(batch: JointBatch, path: Alignment, suspect: Tensor) -> bool:
    """Changes the path in place around the labels that `suspect`, of (B, U), marks. Says whether it did."""
    if 0 not in (batch.durations or ()):
        return False
    stretches = [
        (b, first, end)
        for b, (row, labels) in enumerate(zip(suspect.cpu(), batch.target_lengths.tolist(), strict=True))
        for first, end in _stretches(row.nonzero()[:, 0].tolist(), labels)
    ]
    if not stretches:
        return False
    weight, bias = batch.weight.clone(), None if batch.bias is None else batch.bias.clone()
    for parameter in (weight,) if bias is None else (weight, bias):
        parameter[-len(batch.durations) :] = 0
    for b, first, end in stretches:
        start = int(path.frames[b, first]) if first else 0
        stop = int(path.frames[b, end] + 1 if end < batch.target_lengths[b] else batch.logit_lengths[b])
        part = JointBatch(
            batch.encoder_out[b, None, start:stop],
            batch.predictor_out[b, None, first : end + 1],
            weight,
            bias,
            batch.targets[b, None, first:end],
            *torch.tensor([[stop - start], [end - first]], device=weight.device),
            activation=batch.activation,
            blank=batch.blank,
            hat=batch.hat,
            durations=batch.durations,
        ).align()
        if part.scores.isfinite().all():
            frames = start + part.frames[0]
            # These durations mean little, so a label that has stayed where it was keeps its own.
            moved = frames != path.frames[b, first:end]
            path.durations[b, first:end][moved] = part.durations[0, moved]
            path.frames[b, first:end], path.log_probs[b, first:end] = frames, part.log_probs[0]
    return True


def _stretches(suspects: list[int], labels: int) -> Iterator[tuple[int, int]]:
    """Ranges of labels that do not touch, each with a margin around a group of suspects."""
    group: list[int] = []
    for u in [*suspects, labels + 3 * _MARGIN]:
        if group and u - group[-1] > 2 * _MARGIN + 1:
            if len(group) >= _FEWEST:
                yield max(group[0] - _MARGIN, 0), min(group[-1] + 1 + _MARGIN, labels)
            group = []
        group.append(u)

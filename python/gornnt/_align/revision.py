"""Finds the path again around each suspect label, allowing for errors in the text.

The best path takes the text as true. A word that was not said, or speech that the text lacks, then costs tens
of nats, and the path moves right words by seconds to save a few of them. Here each arc's probability gets a
floor, which is the chance of such an error. An error then costs much the same wherever it lies, so the right
words stay where they are heard, and a wrong word takes the speech that is left between them.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._decoding import align
from .._joint_batch import JointBatch
from .._results import Alignment
from .cells import Arcs, Scorer
from .words import SUSPECT_BELOW

# These were chosen on AN4's test set, where a factor of three in either floor changes little.
_WRONG = 0.01  # the floor of a label, for a word that is not what was said
_SLOPE = 0.25  # that floor falls with this power of the label's probability, so a faint match counts
_MISSING = 0.03  # the floor of a blank, for speech that the text lacks
_PASSAGE = 8  # this many labels in one frame were probably not said
_SKIPPED = 0.05  # what such a label's arc of no duration gets, in any frame
_MARGIN = 4  # the labels on either side of the suspects that may move
_MOST_CELLS = 1 << 18  # a larger stretch has lost touch with the audio, and is left as it is


def revise(
    scorer: Scorer, batch: JointBatch, path: Alignment, confidences: Tensor, cuts: Sequence[list[int]]
) -> None:
    """Changes the path's frames and durations, and the labels' confidences, in place.

    The labels at `cuts` are looked at again too, since a rough decoding chose their frames.
    """
    lengths = zip(batch.logit_lengths.tolist(), batch.target_lengths.tolist(), strict=True)
    for b, (frames, labels) in enumerate(lengths):
        emitted = path.frames[b, :labels]
        squeezed = emitted.bincount()[emitted] >= _PASSAGE
        doubtful = squeezed | (confidences[b, :labels] < SUSPECT_BELOW)
        suspects = sorted({*doubtful.nonzero()[:, 0].tolist(), *cuts[b]})
        for first, end in _stretches(suspects, labels):
            start = int(path.frames[b, first]) if first else 0
            stop = int(path.frames[b, end]) + 1 if end < labels else frames
            if (stop - start) * (end + 1 - first) > _MOST_CELLS:
                continue
            ranges = (b, b + 1), (start, stop), (first, end + 1)
            cells = torch.cartesian_prod(*(torch.arange(*r, device=confidences.device) for r in ranges))
            arcs = scorer.arcs(batch, cells)
            scores = _with_floors(batch, arcs, squeezed[cells[:, 2].clamp(max=labels - 1)])
            if end < labels:
                scores[-1] = 0  # the path goes on with a label here, so its last blank is free
            part = _best_path(batch, scores.view(stop - start, end + 1 - first, -1))
            if part.scores.isfinite().all():
                path.frames[b, first:end] = start + part.frames[0]
                path.durations[b, first:end] = part.durations[0]
                heard = arcs.label.view(stop - start, -1)[:, :-1]
                confidences[b, first:end] = heard.gather(0, part.frames)[0]


def _stretches(suspects: list[int], labels: int) -> Iterator[tuple[int, int]]:
    """Ranges of labels, each with a margin around a group of suspects. The margins may overlap."""
    first = 0
    for i, u in enumerate(suspects, 1):
        if i == len(suspects) or suspects[i] - u > _MARGIN:
            yield max(suspects[first] - _MARGIN, 0), min(u + 1 + _MARGIN, labels)
            first = i


def _with_floors(batch: JointBatch, arcs: Arcs, squeezed: Tensor) -> Tensor:
    """A row of log-probabilities for each cell: the label, the blanks, and any durations."""
    floor = _WRONG * (arcs.label + 1e-20) ** _SLOPE
    label, durations = arcs.label + floor, arcs.durations.clone()
    if 0 in (batch.durations or ()):
        # TDT expects a label to take some frames, but one that was not said needs none.
        none = batch.durations.index(0)
        instant = label[:, 0] * durations[:, none] + floor[:, 0]
        # The least difference between frames would add up over a passage, and draw it away from its place.
        durations[:, none] = instant.masked_fill(squeezed, _SKIPPED) / label[:, 0]
    return torch.cat([label, arcs.blanks + _MISSING, durations], 1).log()


def _best_path(batch: JointBatch, scores: Tensor) -> Alignment:
    frames, columns, _ = scores.shape
    return align(
        scores[None],
        scores.new_zeros(1, columns - 1, dtype=torch.int64),
        *torch.tensor([[frames], [columns - 1]], device=scores.device),
        fused_log_softmax=False,
        durations=batch.durations,
        big_blank_durations=batch.big_blank_durations,
        sigma=batch.sigma,
    )

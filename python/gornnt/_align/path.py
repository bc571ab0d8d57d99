"""Asks the core for the best path through the anchors.

A lattice's time grows with the square of its length. So it is cut at an anchor about once a minute, and each
part has a best path of its own.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from .._joint_batch import JointBatch
from .._results import Alignment, alignment
from .anchors import Anchor, Landmarks
from .files import InputError

_SLACK_SECONDS = 1  # by which a label may miss its anchor
_PART_SECONDS = 60


def best(
    batch: JointBatch, landmarks: Sequence[Landmarks], frame: float
) -> tuple[Alignment, list[list[int]]]:
    """The path, and each utterance's labels at which it was cut. A frame lasts `frame` seconds."""
    anchors = [own.anchors for own in landmarks]
    cuts = [sorted(_cuts(own.anchors, _PART_SECONDS / frame) + own.guesses) for own in landmarks]
    if any(anchors) or any(cuts):
        path = _through(batch, anchors, cuts, round(_SLACK_SECONDS / frame))
        # Where each label needs a frame, a passage that was not said may not fit between two anchors.
        if path.scores.isfinite().all():
            return path, [[cut.label for cut in own] for own in cuts]
    path = _align(batch)
    if path.scores.isnan().any():
        raise InputError("the model's output has NaN")
    if path.scores.isinf().any():
        raise InputError("there is more text than the audio can hold, with this model's frames")
    return path, [[] for _ in anchors]


def costs(batch: JointBatch, landmarks: Sequence[Landmarks]) -> list[float]:
    """Each utterance's loss. If it has a long stretch that does not match, that is the sum over its parts."""
    with _refusing_wide_paths():
        if any(own.guesses for own in landmarks):
            sums = [
                sum(part.loss("sum", omega=0.0).item() for _, part in _parts(batch, b, own.guesses))
                for b, own in enumerate(landmarks)
            ]
            if all(map(math.isfinite, sums)):
                return sums
        return batch.loss("none", omega=0.0).tolist()


def _cuts(anchors: Sequence[Anchor], frames: float) -> list[Anchor]:
    cuts = [Anchor(0, 0)]
    for anchor in anchors:
        if anchor.frame >= cuts[-1].frame + frames and anchor.label > cuts[-1].label:
            cuts.append(anchor)
    return cuts[1:]


def _through(
    batch: JointBatch, anchors: Sequence[Sequence[Anchor]], cuts: Sequence[Sequence[Anchor]], slack: int
) -> Alignment:
    device = batch.encoder_out.device
    frames, durations = torch.full((2, *batch.targets.shape), -1, device=device)
    scores, log_probs = torch.zeros(len(frames), device=device), torch.zeros(frames.shape, device=device)
    for b, (length, labels) in enumerate(zip(batch.logit_lengths, batch.target_lengths, strict=True)):
        windows = torch.tensor([0, int(length)]).repeat(int(labels), 1)
        if anchors[b]:
            held, centres = torch.tensor(anchors[b]).T
            windows[held] = centres[:, None] + torch.tensor([-slack, slack])
        for (first, start), part in _parts(batch, b, cuts[b]):
            end = first + part.targets.shape[1]
            path = _align(part, (windows[None, first:end] - start).to(device))
            frames[b, first:end], durations[b, first:end] = start + path.frames[0], path.durations[0]
            log_probs[b, first:end] = path.log_probs[0]
            scores[b] += path.scores[0]
    return alignment([frames, scores, durations, log_probs])


def _parts(batch: JointBatch, b: int, cuts: Sequence[Anchor]) -> Iterator[tuple[Anchor, JointBatch]]:
    """Where each part of utterance `b` starts, and a batch of that part alone."""
    # A path ends with a blank, so a part also has the first frame of the next.
    edges = [Anchor(0, 0), *cuts, Anchor(int(batch.target_lengths[b]), int(batch.logit_lengths[b]) - 1)]
    for (first, start), (end, last) in itertools.pairwise(edges):
        part = copy.copy(batch)
        part.encoder_out = batch.encoder_out[b, None, start : last + 1]
        part.predictor_out = batch.predictor_out[b, None, first : end + 1]
        part.targets = batch.targets[b, None, first:end]
        lengths = torch.tensor([[last + 1 - start], [end - first]], device=batch.encoder_out.device)
        part.logit_lengths, part.target_lengths = lengths
        yield Anchor(first, start), part


def _align(batch: JointBatch, windows: torch.Tensor | None = None) -> Alignment:
    with _refusing_wide_paths():
        return batch.align(windows=windows)


@contextlib.contextmanager
def _refusing_wide_paths() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "spread over more than" not in str(error):
            raise
        raise InputError("much of the text does not match the recording: cut both into parts") from error

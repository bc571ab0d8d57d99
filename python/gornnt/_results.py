"""What the functions return besides a loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Report(NamedTuple):
    """What a joiner's forward pass computed. Each tensor is (B)."""

    cells: Tensor
    """The valid cells, in int64."""
    computed: Tensor
    """Those whose whole row of logits was computed."""
    error_bound: Tensor
    """The proven bound on how far leaving out the others has lowered the cost, or a divergence's weights."""


class _Path(NamedTuple):
    frames: Tensor
    """(B, U) in int64: the frame at which each label is emitted, and -1 in padding or with no path."""
    scores: Tensor
    """(B): the path's log-probability."""


class Alignment(_Path):
    """Each utterance's best path. It unpacks as ``frames, scores``, and has the rest as attributes."""

    durations: Tensor
    """(B, U) in int64: the frames that each label's arc advances, and -1 in padding or with no path."""
    log_probs: Tensor
    """(B, U): the log-probability of each label's token in the cell where the path emits it, with no
    penalty or duration term. It is 0 in padding."""
    report: Report | None = None
    """What a joiner computed, or None for logits."""


class Posteriors(NamedTuple):
    blank: Tensor
    """(B, T, U+1), or (N) for packed logits: the probability that a path leaves each cell by any blank."""
    label: Tensor
    """The same for the cell's label."""


# Pickles, and torch.load's list of safe classes, go by these names.
Report.__module__ = "gornnt._losses"
Alignment.__module__ = Posteriors.__module__ = "gornnt._decoding"

# torch.compile cannot make a subclass of a named tuple in PyTorch 2.4, and can in 2.11.
_COMPILER_MAKES_SUBCLASSES = torch.__version__ >= "2.11"


def alignment(outputs: Sequence[Tensor]) -> Alignment:
    """From an operator's frames, scores, durations and log-probabilities, and a joiner's report."""
    frames, scores = outputs[0].long(), outputs[1]
    if torch.compiler.is_compiling() and not _COMPILER_MAKES_SUBCLASSES:
        return _Path(frames, scores)  # type: ignore[return-value]
    result = Alignment(frames, scores)
    result.durations, result.log_probs = outputs[2].long(), outputs[3]
    if len(outputs) > 4:
        result.report = Report(*outputs[4:])
    return result

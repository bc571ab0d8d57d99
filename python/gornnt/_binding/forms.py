"""The forms in which a call gives its arcs' scores: as logits, as a joiner's inputs, or as they are.

Throughout the package, `inputs` is a form's floating-point tensors, and `indices` is the tensors of
INDEX_NAMES. Windows and ranges may be None, and scores have no targets.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Indices = Sequence[Any]
INDEX_NAMES = "targets", "logit_lengths", "target_lengths", "windows", "ranges"
TARGETS, LOGIT_LENGTHS, TARGET_LENGTHS, WINDOWS, RANGES = range(5)


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    names: tuple[str, ...]
    """The inputs' fields in rnnt.h. The last ones may be optional."""
    ranks: tuple[int, ...]
    is_joiner: bool = False
    is_scores: bool = False


LOGITS = Form(("logits",), (4,))
JOINER = Form(("encoder_out", "predictor_out", "weight", "bias"), (3, 3, 2, 1), is_joiner=True)
SCORES = Form(("blank_scores", "label_scores"), (3, 3), is_scores=True)
FORMS = LOGITS, JOINER, SCORES


def indices_of(
    targets: Tensor | None, logit_lengths: Tensor, target_lengths: Tensor, options: Mapping[str, Any]
) -> Indices:
    return targets, logit_lengths, target_lengths, options.get("windows"), options.get("ranges")


def for_each_transcript(t: Tensor, predictor_out: Tensor) -> Tensor:
    """Repeats an encoder's output or its length, if one serves all the transcripts. It refuses nothing."""
    try:
        if t.shape[0] == 1 and predictor_out.shape[0] > 1:
            return t.expand(predictor_out.shape[0], *t.shape[1:])
    except (AttributeError, IndexError, RuntimeError):  # not a dense tensor with a batch dimension
        pass
    return t


def cell_shape(form: Form, inputs: Sequence[Tensor], indices: Indices) -> tuple[int, ...]:
    """(B, T, U+1), or (N) for packed logits."""
    shape = inputs[0].shape
    if len(shape) == 2:
        return (shape[0],)
    if form.is_joiner:
        return shape[0], shape[1], inputs[1].shape[1]
    return shape[0], shape[1], shape[2] if indices[RANGES] is None else indices[TARGETS].shape[1] + 1


def check_tensors(form: Form, inputs: Sequence[Tensor], indices: Indices) -> None:
    """Names the argument that is not a dense tensor."""
    optional = ("windows", "ranges", "targets") if form.is_scores else ("windows", "ranges")
    for names, values in ((form.names, inputs), (INDEX_NAMES, indices)):
        for i, value in enumerate(values):
            if not isinstance(value, Tensor) and (names[i] not in optional or value is not None):
                raise TypeError(
                    f"{names[i]} is of type {type(value).__name__}, but the inputs, targets, lengths, "
                    "windows and ranges must be tensors: convert it with torch.as_tensor"
                )
            if value is not None and (value.is_nested or value.layout != torch.strided):
                kind = "nested" if value.is_nested else value.layout
                raise RuntimeError(f"{names[i]} is a {kind} tensor, but must be a dense one")


def check_ranks(form: Form, inputs: Sequence[Tensor], indices: Indices = ()) -> None:
    """Checks what the shapes of the outputs are taken from."""
    for name, t, rank in zip(form.names, inputs, form.ranks, strict=False):
        if t.dim() != rank and (name, t.dim()) != ("logits", 2):
            raise RuntimeError(f"{name} has {t.dim()} dimension(s), but must have {rank}")
    if indices and not form.is_scores and indices[TARGETS].dim() != 2:
        raise RuntimeError(f"targets has {indices[TARGETS].dim()} dimension(s), but must have 2")

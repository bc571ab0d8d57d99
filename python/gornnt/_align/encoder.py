"""Runs the encoder on recordings of any length, in overlapping pieces.

Attention costs the square of a piece's length, and models are trained on less than a minute. Each piece has
some context on either side, whose frames are dropped. A piece starts on a multiple of the encoder's stride,
so the frames that are kept are those of one grid, and no time shifts at a seam.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .models import Samples, Transducer, evaluating

KEPT_SECONDS = 20
CONTEXT_SECONDS = 2

Item = TypeVar("Item")


class _Piece(NamedTuple):
    recording: int
    samples: Samples
    kept: slice
    """The frames that are not context."""
    seconds: float
    """Their length."""


def batch_seconds(device: torch.device) -> float:
    """The audio in one batch, with its padding. A CPU gains nothing from more than one whole piece."""
    return 400 if device.type == "cuda" else KEPT_SECONDS + 2 * CONTEXT_SECONDS


def batches(items: Sequence[Item], length: Callable[[Item], float], budget: float) -> Iterator[list[Item]]:
    """Groups items in order. Padded to its longest, a group is within the budget or has one item."""
    batch: list[Item] = []
    longest = 0.0
    for item in items:
        if batch and max(longest, length(item)) * (len(batch) + 1) > budget:
            yield batch
            batch, longest = [], 0.0
        batch.append(item)
        longest = max(longest, length(item))
    if batch:
        yield batch


def encode(
    model: Transducer, recordings: Sequence[Samples], advance: Callable[[float], object]
) -> list[Tensor]:
    """Each recording's (frames, features). `advance` is told the seconds that each step has finished."""
    pieces = [piece for i, samples in enumerate(recordings) for piece in _pieces(model, i, samples)]
    outputs: list[list[Tensor]] = [[] for _ in recordings]
    for batch in batches(pieces, lambda piece: len(piece.samples) / model.rate, batch_seconds(model.device)):
        with evaluating(model.module):
            encoded = model.encode([piece.samples for piece in batch])
        for piece, output in zip(batch, encoded, strict=True):
            # Padding in the encoder's convolutions adds or takes a few frames at the end.
            if abs(len(output) - len(piece.samples) / model.stride) > 4:
                raise TypeError(
                    f"the encoder does not make a frame of every {model.stride} samples, as it claims"
                )
            outputs[piece.recording].append(output[piece.kept])
            advance(piece.seconds)
    return [torch.cat(parts) for parts in outputs]


def _pieces(model: Transducer, recording: int, samples: Samples) -> Iterator[_Piece]:
    kept, context = (
        round(seconds * model.rate / model.stride) for seconds in (KEPT_SECONDS, CONTEXT_SECONDS)
    )
    frames, first = -(-len(samples) // model.stride), 0
    while first + kept + 2 * context < frames:
        start, end = max(first - context, 0), first + kept + context
        piece = samples[start * model.stride : end * model.stride]
        yield _Piece(
            recording, piece, slice(first - start, first - start + kept), kept * model.stride / model.rate
        )
        first += kept
    start, seconds = max(first - context, 0), (len(samples) - first * model.stride) / model.rate
    yield _Piece(recording, samples[start * model.stride :], slice(first - start, None), seconds)

"""Compares a long text with a rough greedy decoding of its recording, before the lattice is computed.

A passage that was not said costs less in some frames than in others, and a long one would draw minutes of
right words along to the cheapest. So a label is held near its frame where the model plainly hears the text.

The text of another recording has no likely path, so the core can leave out no cell, and an hour would take a
CPU most of a day. It is refused.
"""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from rapidfuzz.distance import LCSseq
from torch import Tensor

from .._joint_batch import JointBatch
from .cells import blanks_of, probabilities_of
from .files import InputError
from .models import Transducer

_SHORTEST_SECONDS = 30  # a shorter recording is left to the lattice alone
_PIECE = 64  # the frames of each piece, all of which are decoded side by side
_CONTEXT = 3  # the labels that the predictor is given

_ANCHOR = 20  # the characters that must match, in one place only

_REFUSED_FROM = 1 << 22  # cells, or about four minutes of speech; a smaller lattice is aligned with any text
_MATCH, _PHRASE = 6, 100  # in characters
_ABOVE_CHANCE = 1.5
_ENOUGH = 1 / 3  # of the shorter side, whatever chance gives: a text that repeats matches in any order


class Anchor(NamedTuple):
    """A label of the text that the model plainly hears."""

    label: int
    """Its position in the transcript."""
    frame: int


class _Letters(NamedTuple):
    """The letters and digits of some labels, without case."""

    text: str
    places: list[int]
    """That of each one's label: a frame, or a position in the transcript."""

    def runs(self, length: int) -> list[str]:
        return [self.text[i : i + length] for i in range(len(self.text) - length + 1)]


def find(model: Transducer, batch: JointBatch, b: int, encoded: Tensor) -> list[Anchor]:
    """Those of utterance `b`, in order. The batch has made that utterance from `encoded`."""
    if len(encoded) * model.stride < _SHORTEST_SECONDS * model.rate:
        return []
    labels = batch.targets[b, : batch.target_lengths[b]].tolist()
    heard = _letters(model, _decode(model, batch, b, encoded))
    written = _letters(model, list(enumerate(labels)))
    if len(encoded) * len(labels) >= _REFUSED_FROM:
        _check_match(heard.runs(_MATCH), written.runs(_MATCH))
    return sorted(itertools.starmap(Anchor, dict(_matches(heard, written)).items()))


def _decode(model: Transducer, batch: JointBatch, b: int, encoded: Tensor) -> list[tuple[int, int]]:
    """Frames with their labels, in order. A frame has at most one."""
    frames, blanks = batch.encoder_out[b, : len(encoded)], blanks_of(batch)
    pieces: list[list[int]] = [[] for _ in range(0, len(frames), _PIECE)]
    states, emitted = batch.predictor_out[b, 0].repeat(len(pieces), 1), []
    for t in range(_PIECE):
        rows = frames[t::_PIECE]
        best = probabilities_of(batch, rows, states[: len(rows)])[0].argmax(1).tolist()
        if emitting := [i for i, label in enumerate(best) if label not in blanks]:
            for i in emitting:
                pieces[i].append(best[i])
                emitted.append((i * _PIECE + t, best[i]))
            step = model.joint_batch([encoded[:1]] * len(emitting), [pieces[i][-_CONTEXT:] for i in emitting])
            states[emitting] = step.predictor_out[torch.arange(len(emitting)), step.target_lengths]
    return sorted(emitted)


def _letters(model: Transducer, labels: Sequence[tuple[int, int]]) -> _Letters:
    tokens = {label: token.casefold() for token, label in model.vocabulary.items()}
    pairs = [(c, place) for place, label in labels for c in tokens.get(label, "") if c.isalnum()]
    return _Letters("".join(c for c, _ in pairs), [place for _, place in pairs])


def _check_match(heard: list[str], written: list[str]) -> None:
    """With the phrases last to first, the two sides share only what their vocabulary gives by chance."""
    backwards = [run for i in reversed(range(0, len(heard), _PHRASE)) for run in heard[i : i + _PHRASE]]
    matched, chance = (LCSseq.similarity(runs, written) for runs in (heard, backwards))
    if matched <= min(_ABOVE_CHANCE * chance, _ENOUGH * min(len(heard), len(written))):
        raise InputError(
            "the text does not match the recording: the model hears hardly more of it, in order, than by "
            "chance. Is it the right file, and a model for that language?"
        )


def _matches(heard: _Letters, written: _Letters) -> Iterator[tuple[int, int]]:
    """The middle label and frame of each run that both sides have once, as far as those are in order."""
    in_audio, in_text = _once(heard.runs(_ANCHOR)), _once(written.runs(_ANCHOR))
    matches = [(i, in_audio[run]) for run, i in in_text.items() if run in in_audio]
    for k in _longest_increasing([j for _, j in matches]):
        i, j = matches[k]
        yield written.places[i + _ANCHOR // 2], heard.places[j + _ANCHOR // 2]


def _once(runs: list[str]) -> dict[str, int]:
    counts = collections.Counter(runs)
    return {run: i for i, run in enumerate(runs) if counts[run] == 1}


def _longest_increasing(values: list[int]) -> Iterator[int]:
    """The indices of a longest increasing subsequence, from last to first."""
    ends: list[int] = []  # for each length, the index of the lowest value that ends such a subsequence
    before = []
    for k, value in enumerate(values):
        length = bisect.bisect_left(ends, value, key=values.__getitem__)
        before.append(ends[length - 1] if length else -1)
        ends[length : length + 1] = [k]
    k = ends[-1] if ends else -1
    while k >= 0:
        yield k
        k = before[k]

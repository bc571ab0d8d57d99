"""Compares a long text with a rough greedy decoding of its recording, before the lattice is computed.

A passage that was not said costs less in some frames than in others, and a long one would draw minutes of
right words along to the cheapest. So a label is held near its frame where the model plainly hears the text.

The text of another recording has no likely path, so the core can leave out no cell, and an hour would take a
CPU most of a day. It is refused. Where only a stretch of the text is wrong, that stretch is cut into small
parts at even steps, since its words get low confidences wherever they lie.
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

_CUT_FROM = 1 << 20  # cells between the ends below: a stretch of about three minutes
_EDGE_LABELS, _EDGE_FRAMES = 64, 256  # are left whole at either end, where right words may lack an anchor
_LUCK = 30  # the runs that a stretch must match beyond the limit for a whole text, as its counts are small
_STEP = 16  # the shorter side of each part


class Anchor(NamedTuple):
    """A label of the text that the model plainly hears."""

    label: int
    """Its position in the transcript."""
    frame: int


class Landmarks(NamedTuple):
    """Those of one utterance, each in order."""

    anchors: list[Anchor]
    guesses: list[Anchor]
    """Where to cut the long stretches that do not match."""


class _Letters(NamedTuple):
    """The letters and digits of some labels, without case."""

    text: str
    places: list[int]
    """That of each one's label: a frame, or a position in the transcript."""

    def runs(self, length: int) -> list[str]:
        return [self.text[i : i + length] for i in range(len(self.text) - length + 1)]

    def between(self, after: int, before: int) -> "_Letters":
        kept = slice(bisect.bisect_right(self.places, after), bisect.bisect_left(self.places, before))
        return _Letters(self.text[kept], self.places[kept])


def find(model: Transducer, batch: JointBatch, b: int, encoded: Tensor) -> Landmarks:
    """Those of utterance `b`. The batch has made that utterance from `encoded`."""
    if len(encoded) * model.stride < _SHORTEST_SECONDS * model.rate:
        return Landmarks([], [])
    labels = batch.targets[b, : batch.target_lengths[b]].tolist()
    heard = _letters(model, _decode(model, batch, b, encoded))
    written = _letters(model, list(enumerate(labels)))
    if len(encoded) * len(labels) >= _REFUSED_FROM and _surplus(heard, written) <= 0:
        raise InputError(
            "the text does not match the recording: the model hears hardly more of it, in order, than by "
            "chance. Is it the right file, and a model for that language?"
        )
    anchors = _anchors(heard, written)
    edges = [Anchor(0, 0), *anchors, Anchor(len(labels), len(encoded))]
    return Landmarks(anchors, list(_guesses(heard, written, edges)))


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


def _surplus(heard: _Letters, written: _Letters) -> float:
    """The runs that both sides have in order, less those that it takes to call them a match.

    With the phrases last to first, the two sides share only what their vocabulary gives by chance.
    """
    audio, text = heard.runs(_MATCH), written.runs(_MATCH)
    backwards = [run for i in reversed(range(0, len(audio), _PHRASE)) for run in audio[i : i + _PHRASE]]
    matched, chance = (LCSseq.similarity(runs, text) for runs in (audio, backwards))
    return matched - min(_ABOVE_CHANCE * chance, _ENOUGH * min(len(audio), len(text)))


def _guesses(heard: _Letters, written: _Letters, edges: Sequence[Anchor]) -> Iterator[Anchor]:
    """Evenly spaced points in each long stretch between two edges that does not match."""
    for start, end in itertools.pairwise(edges):
        label, frame = start.label + _EDGE_LABELS, start.frame + _EDGE_FRAMES
        labels, frames = end.label - _EDGE_LABELS - label, end.frame - _EDGE_FRAMES - frame
        if labels <= 0 or labels * frames < _CUT_FROM:
            continue
        sides = heard.between(frame, frame + frames), written.between(label, label + labels)
        # A refrain has no anchor in the whole recording, but may occur only once in this stretch.
        if inner := _anchors(*sides):
            yield from _guesses(heard, written, [start, *inner, end])
        elif _surplus(*sides) <= _LUCK:
            parts = max(min(labels, frames) // _STEP, 1)
            for i in range(parts + 1):
                yield Anchor(label + labels * i // parts, frame + frames * i // parts)


def _anchors(heard: _Letters, written: _Letters) -> list[Anchor]:
    return sorted(itertools.starmap(Anchor, dict(_matches(heard, written)).items()))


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

"""Aligns recordings with their transcripts, through the model and the core's best path."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._joint_batch import JointBatch
from . import anchors, confidence, encoder, memory, path, revision, spelling, timing
from .cells import Scorer
from .files import InputError
from .models import Samples, Transducer, evaluating
from .progress import Progress
from .silence import Loudness
from .words import Word

# Fast speech has about 20. The lattice sets no limit, since a transducer may emit many labels in one frame.
MOST_CHARACTERS_PER_SECOND = 50
_LONG_SECONDS = 60  # from here on, it pays to look for a refusal before the encoder runs
_CUDNN_STEPS = 65535  # the longest sequence that cuDNN's LSTM takes


class Utterance(NamedTuple):
    samples: Samples
    transcript: spelling.Transcript

    def unknown_words(self) -> list[str]:
        return [word.text for word in self.transcript.words if not word.known]


class Aligned(NamedTuple):
    words: list[Word]
    cost_per_label: float
    """The transducer loss over the number of labels, if it was asked for, and otherwise NaN."""


class Aligner:
    def __init__(self, model: Transducer) -> None:
        self.model = model
        self._speller, self._scorer = spelling.Speller(model.tokens), Scorer(model.vocabulary)

    @functools.cached_property
    def sample_batch(self) -> JointBatch:
        """That of a moment of silence. It raises TypeError if the model's joint cannot be fused."""
        encoded = encoder.encode(self.model, [np.zeros(self.model.rate // 4, np.float32)], lambda _: None)
        with evaluating(self.model.module):
            return self.model.joint_batch(encoded, [[0]])

    def words(self, samples: Samples, text: str, show_progress: bool) -> list[Word]:
        """The whole job, for one recording."""
        utterance = self.utterance(samples, text)
        warn_of_unknown(utterance.unknown_words())
        with Progress(len(samples) / self.model.rate, show_progress) as progress:
            encoded = encoder.encode(self.model, [samples], progress.advance)
            progress.announce("finding the best path")
            return self.align([utterance], encoded)[0].words

    def utterance(self, samples: Samples, text: str) -> Utterance:
        check_amount(text, len(samples) / self.model.rate)
        transcript = self._speller.transcript(text)
        if not any(word.spoken for word in transcript.words):
            raise InputError("the model cannot spell any word of the text: is it a model for that language?")
        if len(samples) > _LONG_SECONDS * self.model.rate:
            memory.check_fits(self.sample_batch, len(samples) // self.model.stride, len(transcript.labels))
        return Utterance(samples, transcript)

    def align(
        self, utterances: Sequence[Utterance], encoded: Sequence[Tensor], with_costs: bool = False
    ) -> list[Aligned]:
        labels = [utterance.transcript.labels for utterance in utterances]
        too_long = max(map(len, labels)) >= _CUDNN_STEPS
        with evaluating(self.model.module):
            with torch.backends.cudnn.flags(enabled=False) if too_long else contextlib.nullcontext():
                batch = self.model.joint_batch(encoded, labels)
            landmarks = [anchors.find(self.model, batch, b, frames) for b, frames in enumerate(encoded)]
            best, cuts = path.best(batch, landmarks, self.model.stride / self.model.rate)
            probabilities = self._scorer.confidences(batch, best)
            revision.revise(self._scorer, batch, best, probabilities, cuts)
            costs = path.costs(batch, landmarks) if with_costs else [math.nan] * len(labels)
        rows = best.frames.tolist(), best.durations.tolist(), probabilities.tolist(), costs
        return [
            Aligned(self._words(utterance, *row), cost / len(utterance.transcript.labels))
            for utterance, *row, cost in zip(utterances, *rows, strict=True)
        ]

    def _words(
        self, utterance: Utterance, frames: list[int], durations: list[int], probabilities: list[float]
    ) -> list[Word]:
        spellings, rate = utterance.transcript.words, self.model.rate
        ticks = timing.TICKS_PER_SECOND
        frame, length = ticks * self.model.stride / rate, ticks * len(utterance.samples) // rate
        confidences = confidence.of_words(spellings, frames, probabilities)
        spans = timing.word_times(spellings, confidences, frames, durations, frame, length)
        times = itertools.starmap(Loudness(utterance.samples, rate).trim, spans)
        return [
            Word(word.text, start / ticks, end / ticks, float(f"{value:.4g}"))
            for word, (start, end), value in zip(spellings, times, confidences, strict=True)
        ]


def check_amount(text: str, seconds: float) -> None:
    characters = sum(map(len, spelling.split(text)))
    if not characters:
        raise InputError("the text is empty")
    if characters > MOST_CHARACTERS_PER_SECOND * seconds:
        raise InputError(
            f"there is more text than the audio can hold: {characters:,} characters in {seconds:.1f} s, "
            f"where the limit is {MOST_CHARACTERS_PER_SECOND} a second"
        )


def warn_of_unknown(words: Sequence[str]) -> None:
    if distinct := list(dict.fromkeys(words)):
        named = ", ".join(repr(word[:30]) for word in distinct[:10])
        more = f" and {len(distinct) - 10} more" * (len(distinct) > 10)
        warnings.warn(f"the model cannot spell {named}{more}: such words get a confidence of 0", stacklevel=4)

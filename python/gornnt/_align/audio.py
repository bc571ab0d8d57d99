"""Audio as a model takes it: one channel of float32, at the model's sampling rate."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile  # type: ignore[import-untyped]
import soxr  # type: ignore[import-untyped]
import torch

from .files import InputError
from .models import Samples

SHORTEST = 0.1  # seconds; an encoder cannot normalise the features of less
_BLOCK = 1 << 20  # samples of each channel that are decoded at a time


class _ForwardFile(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read of a seekable file, which costs an MP3 decoder its bit reservoir."""

    def seekable(self) -> bool:
        return False


class Recording(NamedTuple):
    """An audio file, or `duration` seconds of it from `offset` on."""

    path: Path
    offset: float = 0.0
    duration: float | None = None

    def seconds(self) -> float:
        """The length, from the file's header."""
        with self._open() as file:
            return float(self._span(file)[1] / file.samplerate)

    def samples(self, rate: int) -> Samples:
        """Works block by block, so that hours of stereo at 48 kHz are never in memory."""
        with self._open() as file:
            start, left = self._span(file)
            if start:
                file.seek(start)
            resampler, blocks = soxr.ResampleStream(file.samplerate, rate, 1), []
            while len(block := file.read(min(left, _BLOCK), dtype="float32", always_2d=True)):
                blocks.append(resampler.resample_chunk(block.mean(1)))
                left -= len(block)
            blocks.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
        return _checked(np.concatenate(blocks), rate, self.path)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            self.path.open("rb").close()  # libsndfile would only say "System error"
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.path}: {getattr(error, 'strerror', error)}") from error
        try:
            with _ForwardFile(bytes(self.path)) as file:
                yield file
        except (soundfile.SoundFileError, TypeError) as error:  # a .raw file is a TypeError
            raise InputError(f"{self.path} is not audio in WAV, FLAC, MP3 or Ogg, or is damaged") from error

    def _span(self, file: Any) -> tuple[int, int]:
        """The first sample and the number of samples, rounded as NeMo rounds them."""
        start = int(min(self.offset * file.samplerate, file.frames))
        count = file.frames - start
        if self.duration is not None:
            count = int(min(self.duration * file.samplerate, count))
        if count < SHORTEST * file.samplerate:
            where = f" from {self.offset:g} s on" if self.offset else ""
            raise InputError(f"{self.path} has under {SHORTEST} s of audio{where}")
        return start, count


def from_array(audio: Any, given_rate: float, rate: int) -> Samples:
    """Takes floats or integer PCM. Of two axes, the shorter is the channels."""
    if isinstance(audio, torch.Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    array = np.asarray(audio)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu" or not array.size:
        raise InputError(
            f"audio must be a path, or samples on one or two axes, not {array.dtype} {array.shape}"
        )
    if not 0 < given_rate < np.inf:
        raise InputError(f"sampling_rate is {given_rate}, but must be positive")
    samples = array.astype(np.float32, copy=False)
    if array.dtype.kind != "f":
        samples = samples / 2 ** (8 * array.itemsize - 1) - (array.dtype.kind == "u")
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape)))
    return _checked(soxr.resample(samples, given_rate, rate), rate, "the recording")


def _checked(samples: Samples, rate: int, name: object) -> Samples:
    if len(samples) < SHORTEST * rate - 1:
        raise InputError(f"{name} has under {SHORTEST} s of audio")
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are NaN or infinite")
    return samples

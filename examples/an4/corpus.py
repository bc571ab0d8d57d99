"""Reads the AN4 corpus, and makes batches of it."""

import functools
import lzma
import re
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile  # type: ignore[import-untyped]
import torch
import torchaudio  # type: ignore[import-untyped]
from torch import Tensor

MELS = 48
BATCH_SIZE = 32


class CorpusError(Exception):
    pass


class Utterance(NamedTuple):
    features: Tensor  # (frames of 10 ms, MELS)
    words: list[str]


class Batch(NamedTuple):
    features: Tensor
    targets: Tensor
    feature_lengths: Tensor
    target_lengths: Tensor


def load(path: Path) -> tuple[list[Utterance], list[Utterance]]:
    """The training and test sets in the corpus folder, its parent, or a tar archive of either."""
    try:
        if not path.is_file():
            return _read_folder(path, given=path)
        with tempfile.TemporaryDirectory() as folder, tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
            return _read_folder(Path(folder), given=path)
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise CorpusError(f"{path} is neither a folder nor a whole tar archive") from error
    except (OSError, soundfile.SoundFileError) as error:
        raise CorpusError(error) from error


def _read_folder(folder: Path, given: Path) -> tuple[list[Utterance], list[Utterance]]:
    for root in folder, folder / "an4":
        if (root / "etc/an4_train.fileids").exists():
            return _read_set(root, "train"), _read_set(root, "test")
    raise CorpusError(f"{given} has no etc/an4_train.fileids: give a clone of github.com/cmusphinx/an4")


def _read_set(root: Path, name: str) -> list[Utterance]:
    names = (root / f"etc/an4_{name}.fileids").read_text(errors="replace").split()
    transcription = root / f"etc/an4_{name}.transcription"
    # A line is "<s> WORD WORD </s> (name)", and the markers are optional.
    lines = re.findall(r"(.*)\((\S+)\)", re.sub("</?s>", "", transcription.read_text(errors="replace")))
    words = {key: text.split() for text, key in lines}
    if not names:
        raise CorpusError(f"etc/an4_{name}.fileids is empty")
    if missing := [n for n in names if not words.get(Path(n).name)]:
        raise CorpusError(f"{transcription} has no words for {missing[0]}")
    return [Utterance(_features(root / f"wav/{n}.wav"), words[Path(n).name]) for n in names]


@functools.cache
def _mel_spectrogram(rate: int) -> torch.nn.Module:
    # Stopping at 4 kHz gives the same features for the corpus at 8 and at 16 kHz.
    transform: torch.nn.Module = torchaudio.transforms.MelSpectrogram(
        rate, n_fft=rate * 32 // 1000, hop_length=rate // 100, f_min=60, f_max=4000, n_mels=MELS
    )
    return transform


def _features(path: Path) -> Tensor:
    if not path.is_file():
        raise CorpusError(f"{path} is missing")
    samples, rate = soundfile.read(path, dtype="float32")
    if samples.ndim != 1 or rate < 8000 or len(samples) < rate // 10:
        raise CorpusError(f"{path} must be mono, at 8 kHz or more, and at least 0.1 s long")
    power: Tensor = _mel_spectrogram(rate)(torch.from_numpy(samples))
    log_mel = (power.T / (power.mean() + 1e-10) + 1e-5).log()
    return (log_mel - log_mel.mean(0)) / (log_mel.std(0) + 1e-5)


def collate(utterances: list[Utterance], vocabulary: list[str]) -> Batch:
    """Pads with zeros. A word outside the vocabulary becomes entry 1."""
    feature_lengths = [len(u.features) for u in utterances]
    target_lengths = [len(u.words) for u in utterances]
    # Rounding up leaves few shapes, and cuDNN plans its convolutions anew for each one.
    features = torch.zeros(len(utterances), -(-max(feature_lengths) // 64) * 64, MELS)
    targets = torch.zeros(len(utterances), max(target_lengths), dtype=torch.int32)
    entries = {word: i for i, word in enumerate(vocabulary)}
    for i, u in enumerate(utterances):
        features[i, : len(u.features)] = u.features
        targets[i, : len(u.words)] = torch.tensor([entries.get(word, 1) for word in u.words])
    return Batch(features, targets, torch.tensor(feature_lengths).int(), torch.tensor(target_lengths).int())


def _stretch(utterance: Utterance, random: np.random.Generator) -> Utterance:
    frames = np.arange(0, len(utterance.features) - 0.5, random.uniform(0.8, 1.2)).astype(int)
    return Utterance(torch.from_numpy(utterance.features.numpy()[frames]), utterance.words)


def _distort(utterance: Utterance, random: np.random.Generator) -> Utterance:
    """Stretches frequency, then masks two bands of time and two of frequency, as SpecAugment does."""
    mels = (np.arange(MELS) * random.uniform(0.92, 1.08) + random.uniform(-0.5, 1.5)).astype(int)
    features = utterance.features.numpy()[:, mels.clip(0, MELS - 1)]
    for view, widest in 2 * [(features, 6), (features.T, 6)]:
        start = random.integers(len(view))
        view[start : start + random.integers(widest + 1)] = 0
    return Utterance(torch.from_numpy(features), utterance.words)


class TrainingBatches(torch.utils.data.Dataset[Batch]):
    """Item i is the batch of step i. It depends on i, the rank and the seed alone, whichever worker makes it.

    With two views, the second half of a batch has the utterances of the first, distorted in another way. Both
    are stretched alike in time, so that their frames correspond.
    """

    def __init__(
        self, utterances: list[Utterance], vocabulary: list[str], rank: int, seed: int, views: int
    ) -> None:
        self.utterances, self.vocabulary = utterances, vocabulary
        self.rank, self.seed, self.views = rank, seed, views

    def __getitem__(self, step: int) -> Batch:
        random = np.random.default_rng([step, self.rank, self.seed])
        views: list[list[Utterance]] = [[] for _ in range(self.views)]
        for i in random.permutation(len(self.utterances))[:BATCH_SIZE]:
            stretched = _stretch(self.utterances[i], random)
            for view in views:
                view.append(_distort(stretched, random))
        return collate([utterance for view in views for utterance in view], self.vocabulary)

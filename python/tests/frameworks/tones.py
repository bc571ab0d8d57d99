"""A language of tones, and a transducer that knows it, so that tests know each word's true time."""

import numpy as np
import torch
from tools import module

soundfile = module("soundfile")
for name in "soxr", "regex", "pysubs2", "praatio", "rapidfuzz":
    module(name)

import gornnt  # noqa: E402
from gornnt._align.spelling import Token  # noqa: E402

LETTERS = "abcdefg"
TOKENS = [space + c for space in ("", "▁") for c in LETTERS + LETTERS.upper() + ".,'"]
FRAME = 0.08
PITCHES = 400 + 300 * np.arange(len(LETTERS))


def say(text, rate=16000):
    """A frame of tone for each letter, and of silence for anything else. It ends in silence."""
    time = np.arange(round(FRAME * rate)) / rate
    frames = [
        np.sin(2 * np.pi * time * (PITCHES[LETTERS.index(c)] if c in LETTERS else 0)) for c in text + "  "
    ]
    return (np.concatenate(frames) / 2).astype(np.float32)


def record(path, text, rate=16000, channels=1):
    """The speech is in the last channel alone."""
    samples = say(text, rate)
    soundfile.write(path, np.stack([0 * samples] * (channels - 1) + [samples], 1), rate)
    return path


class Listener:
    """Hears the letter of each frame. Its predictor is silent, and it hardly expects a capital."""

    rate, stride = 16000, 1280
    module, device = torch.nn.Identity(), torch.device("cpu")
    vocabulary = {token: label for label, token in enumerate(TOKENS)}

    def __init__(self, durations=(0, 1), duration_lead=5):
        self.durations, self.duration_lead, self.batches = durations, duration_lead, []

    def tokens(self, word):
        pieces = ["▁" + word[0], *word[1:]]
        if all(piece in self.vocabulary for piece in pieces):
            return [Token(self.vocabulary[piece], piece) for piece in pieces]
        return None

    def encode(self, pieces):
        self.batches.append([len(piece) / self.rate for piece in pieces])
        return [self._hear(torch.from_numpy(piece)) for piece in pieces]

    def _hear(self, samples):
        frames = torch.nn.functional.pad(samples, (0, -len(samples) % self.stride)).view(-1, self.stride)
        levels = torch.fft.rfft(frames).abs()[:, (PITCHES * FRAME).round().astype(int)]
        heard = torch.cat([levels, torch.full((len(frames), 1), 20.0)], 1).argmax(1)
        return torch.nn.functional.one_hot(heard, len(LETTERS) + 1).float()

    def joint_batch(self, encoded, labels):
        weight = torch.zeros(len(self.vocabulary) + 1 + len(self.durations), len(LETTERS) + 1)
        for label, token in enumerate(self.vocabulary):
            if token[-1].lower() in LETTERS:
                weight[label, LETTERS.index(token[-1].lower())] = 12 if token.islower() else 3
        weight[len(self.vocabulary), -1] = 12
        weight[len(weight) - 1] += self.duration_lead * bool(
            self.durations
        )  # the longest duration is the likely one
        pad = torch.nn.utils.rnn.pad_sequence
        targets = pad([torch.tensor(row) for row in labels], batch_first=True)
        return gornnt.JointBatch(
            pad(list(encoded), batch_first=True),
            torch.zeros(len(labels), targets.shape[1] + 1, len(LETTERS) + 1),
            weight,
            None,
            targets,
            *(torch.tensor([len(row) for row in rows]) for rows in (encoded, labels)),
            activation="relu",
            blank=len(self.vocabulary),
            durations=self.durations,
        )

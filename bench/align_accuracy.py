"""Measures word alignment on AN4's recordings joined end to end, beside torchaudio's CTC aligner.

Each word's own recording is known, and so is each error planted in the text. The words' edges are not.
"""

import argparse
import itertools
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile  # type: ignore[import-untyped]
import torch
import torchaudio  # type: ignore[import-untyped]
import transformers  # type: ignore[import-not-found]

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from gornnt import Word
from gornnt._align import encoder, loading, models
from gornnt._align.aligner import Aligner
from gornnt._align.audio import Recording
from gornnt._align.models import Samples
from gornnt._align.progress import Progress
from gornnt._align.words import SUSPECT_BELOW

Align = Callable[[list[str]], list[Word]]


class Spoken(NamedTuple):
    words: list[str]
    start: float
    end: float


class Truth(NamedTuple):
    text: str
    said: bool
    recording: Spoken | None
    """None for a word of a passage that is not in the audio."""
    place: int = -1
    """Its number among the recordings' words, if it is one of them."""


class Errors(NamedTuple):
    """Shares of the words, and of the recordings."""

    wrong: float = 0
    extra: float = 0
    left_out: float = 0
    unspoken: float = 0
    lower_case: bool = False
    intruders: int = 0
    """The words of one long passage that is not said, halfway through."""


CASES = {
    "as it is": Errors(),
    "with errors": Errors(wrong=0.1, extra=0.02, left_out=0.05),
    "likewise, in lower case": Errors(wrong=0.1, extra=0.02, left_out=0.05, lower_case=True),
    "with recordings left out": Errors(left_out=0.05),
    "with passages that are not said": Errors(unspoken=0.05),
    "with one long passage that is not said": Errors(intruders=300),
}
MOVED_SECONDS = 0.2


def join(an4: Path, minutes: float, path: Path) -> list[Spoken]:
    """Writes the training set's recordings to one file, in order and with no gaps, as often as it takes."""
    names = (an4 / "etc/an4_train.fileids").read_text().split()
    lines = re.sub(r"</?s>|\(.*\)", "", (an4 / "etc/an4_train.transcription").read_text()).splitlines()
    parts, recordings, seconds = [], [], 0.0
    for name, line in itertools.cycle(zip(names, lines, strict=True)):
        samples, rate = soundfile.read(an4 / f"wav/{name}.wav", dtype="int16")
        parts.append(samples)
        recordings.append(Spoken(line.split(), seconds, seconds := seconds + len(samples) / rate))
        if seconds >= 60 * minutes:
            break
    soundfile.write(path, np.concatenate(parts), rate)
    return recordings


def transcript(recordings: Sequence[Spoken], errors: Errors) -> list[Truth]:
    """Wrong and extra words are drawn from the corpus's vocabulary, which is mostly letters and numbers."""
    draw, words = random.Random(0), []
    vocabulary = sorted({word for recording in recordings for word in recording.words})
    firsts = itertools.accumulate((len(recording.words) for recording in recordings), initial=0)
    for recording, first in zip(recordings, firsts, strict=False):
        if draw.random() < errors.unspoken:
            words += [Truth(word, False, None) for word in draw.choice(recordings).words]
        if recording is recordings[len(recordings) // 2]:
            words += [Truth(word, False, None) for word in draw.choices(vocabulary, k=errors.intruders)]
        if draw.random() < errors.left_out:
            continue
        for place, word in enumerate(recording.words, first):
            wrong = draw.random() < errors.wrong
            text = draw.choice([other for other in vocabulary if other != word]) if wrong else word
            words.append(Truth(text, not wrong, recording, place))
            if draw.random() < errors.extra:
                words.append(Truth(draw.choice(vocabulary), False, recording))
    return [word._replace(text=word.text.lower()) for word in words] if errors.lower_case else words


def ours(name: str, audio: Path, device: torch.device) -> Align:
    """What align_words does, with one run of the encoder for all the texts."""
    aligner = Aligner(models.adapt(loading.load(name, device)))
    samples = Recording(audio).samples(aligner.model.rate)
    encoded = _encode(aligner.model, samples)
    return lambda words: aligner.align([aligner.utterance(samples, " ".join(words))], encoded)[0].words


def _encode(model: Any, samples: Samples) -> list[torch.Tensor]:
    with Progress(len(samples) / model.rate) as progress:
        return encoder.encode(model, [samples], progress.advance)


class Ctc:
    """wav2vec 2.0, with what our encoder module needs to run it on the same pieces."""

    rate, stride = 16000, 320

    def __init__(self, name: str, device: torch.device) -> None:
        self.processor, self.device = transformers.AutoProcessor.from_pretrained(name), device
        self.module = transformers.AutoModelForCTC.from_pretrained(name).to(device)

    def encode(self, pieces: Sequence[Samples]) -> list[torch.Tensor]:
        inputs = (self.processor(piece, sampling_rate=self.rate, return_tensors="pt") for piece in pieces)
        return [self.module(**one.to(self.device)).logits[0].log_softmax(-1) for one in inputs]


def peer(name: str, audio: Path, device: torch.device) -> Align:
    """As in torchaudio's tutorial, a word's confidence is the mean probability of its letters' frames."""
    model = Ctc(name, device)
    (emission,) = _encode(model, Recording(audio).samples(model.rate))
    labels, frame = model.processor.tokenizer.get_vocab(), model.stride / model.rate

    def align(words: list[str]) -> list[Word]:
        targets = torch.tensor([[labels[letter] for letter in "|".join(words).upper()]], device=device)
        path, scores = torchaudio.functional.forced_align(emission[None], targets, blank=labels["<pad>"])
        spans = iter(torchaudio.functional.merge_tokens(path[0], scores[0].exp(), blank=labels["<pad>"]))
        result = []
        for word in words:
            own = list(itertools.islice(spans, len(word) + 1))[: len(word)]
            confidence = sum(span.score * len(span) for span in own) / sum(map(len, own))
            result.append(Word(word, own[0].start * frame, own[-1].end * frame, confidence))
        return result

    return align


def figures(truths: Sequence[Truth], words: Sequence[Word], threshold: float | None) -> list[str]:
    """With no threshold, takes the best one that there is: that which flags 5% of the right words."""
    pairs = [(t.recording, word) for t, word in zip(truths, words, strict=True) if t.recording]
    middles = np.mean([own.start <= (word.start + word.end) / 2 <= own.end for own, word in pairs])
    whole = np.mean([own.start <= word.start and word.end <= own.end for own, word in pairs])
    confidences, said = (
        np.array([word.confidence for word in words]),
        np.array([truth.said for truth in truths]),
    )
    if threshold is None:
        threshold = float(np.quantile(confidences[said], 0.05))
    flagged = confidences < threshold
    caught = "" if said.all() else f"{flagged[~said].mean():.1%} of {(~said).sum()}"
    return [
        f"{middles:.1%} of {len(pairs)}",
        f"{whole:.1%}",
        f"{threshold:.2g}",
        caught,
        f"{flagged[said].mean():.1%}",
    ]


def moved(truths: Sequence[Truth], words: Sequence[Word], clean: Sequence[Word]) -> str:
    """The share of the right words with an edge far from where it is when the text has no errors."""
    pairs = [(word, clean[truth.place]) for truth, word in zip(truths, words, strict=True) if truth.said]
    distances = np.array([max(abs(a.start - b.start), abs(a.end - b.end)) for a, b in pairs])
    return f"{(distances > MOVED_SECONDS).mean():.1%} of {len(pairs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("an4", type=Path, help="the corpus's folder, which has etc and wav")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--model", default=loading.DEFAULT_MODEL)
    parser.add_argument("--peer", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--only", choices=["gornnt", "torchaudio"])
    parser.add_argument(
        "--save", type=Path, help="only write the joined audio to this file, and its text beside it"
    )
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        audio = arguments.save or Path(folder, "joined.wav")
        recordings = join(arguments.an4, arguments.minutes, audio)
        print(f"{len(recordings)} recordings, {recordings[-1].end / 60:.1f} minutes\n")
        if arguments.save:
            audio.with_suffix(".txt").write_text("".join(" ".join(r.words) + "\n" for r in recordings))
            return
        print(
            "| aligner | text | middle inside | all inside | threshold | wrong flagged | right flagged "
            "| right moved | s |"
        )
        print("|---" * 9 + "|")
        contenders = {
            "gornnt": (ours, arguments.model, SUSPECT_BELOW),
            "torchaudio": (peer, arguments.peer, None),
        }
        for name in [arguments.only] if arguments.only else contenders:
            prepare, model, threshold = contenders[name]
            align = prepare(model, audio, loading.choose_device(None))
            clean: list[Word] = []
            for case, errors in CASES.items():
                truths, start = transcript(recordings, errors), time.process_time()
                words = align([truth.text for truth in truths])
                clean = clean or words
                row = [*figures(truths, words, threshold), moved(truths, words, clean)]
                print(
                    "|", " | ".join([name, case, *row, f"{time.process_time() - start:.0f}"]), "|", flush=True
                )


if __name__ == "__main__":
    main()

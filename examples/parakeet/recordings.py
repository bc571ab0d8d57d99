"""Reads a folder or a manifest of recordings, and finds what is wrong with them before training starts."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

# The readers of gornnt-align, so that a corpus which it has checked is read here in the same way.
from gornnt._align import manifest
from gornnt._align.audio import Recording
from gornnt._align.files import InputError, read_text

SUFFIXES = ".flac", ".mp3", ".ogg", ".opus", ".wav"


class Utterance(NamedTuple):
    recording: Recording
    text: str


def read(path: Path) -> list[Utterance]:
    """Raises a ValueError that names the first fault."""
    if not path.is_dir():
        return [_read_line(line) for line in manifest.read(path)]
    paths = sorted(p for p in path.rglob("[!.]*") if p.suffix.lower() in SUFFIXES)
    if not paths:
        raise InputError(f"{path} has no recordings ({', '.join(SUFFIXES)})")
    return [_checked(Recording(audio), read_text(audio.with_suffix(".txt"))) for audio in paths]


def _read_line(line: manifest.Line) -> Utterance:
    try:
        return _checked(*line.utterance())
    except InputError as error:
        raise InputError(f"line {line.number} of {line.manifest}: {error}") from error


def _checked(recording: Recording, text: str) -> Utterance:
    if not text.split():
        raise InputError(f"the transcript of {recording.path} is empty")
    recording.seconds()  # refuses what is not audio, or is too short
    # With composed accents, as the model writes them.
    return Utterance(recording, " ".join(unicodedata.normalize("NFC", text).split()))

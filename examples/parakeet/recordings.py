"""Reads a folder or a manifest of recordings, and finds what is wrong with them before training starts."""

import contextlib
import json
import math
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import librosa  # type: ignore[import-not-found]
import soundfile  # type: ignore[import-untyped]

SUFFIXES = ".flac", ".mp3", ".ogg", ".opus", ".wav"


class RecordingsError(Exception):
    pass


@dataclass
class Utterance:
    path: Path
    text: str
    offset: float = 0.0  # seconds
    duration: float | None = None

    def samples(self, rate: int) -> Any:
        """In mono, at the given rate."""
        return librosa.load(self.path, sr=rate, offset=self.offset, duration=self.duration)[0]


def read(path: Path) -> list[Utterance]:
    utterances = _read_folder(path) if path.is_dir() else _read_manifest(path)
    if not utterances:
        raise RecordingsError(f"{path} has no recordings ({', '.join(SUFFIXES)})")
    for utterance in utterances:
        _check(utterance)
    return utterances


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RecordingsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise RecordingsError(f"{path} is not text in UTF-8") from error


def _transcript(text: str) -> str:
    """With composed accents, as the model writes them."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _read_folder(folder: Path) -> list[Utterance]:
    paths = sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in SUFFIXES)
    return [Utterance(path, _transcript(_text(path.with_suffix(".txt")))) for path in paths]


def _read_manifest(manifest: Path) -> list[Utterance]:
    """NeMo's format. Paths start from the manifest's folder. An offset and a duration select a part."""
    utterances = []
    for number, line in enumerate(_text(manifest).split("\n"), 1):
        if not line.strip():
            continue
        try:
            utterances.append(_read_entry(json.loads(line), manifest.parent))
        except (ValueError, RecursionError) as error:
            fault = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            example = '{"audio_filepath": "talk.wav", "text": "what was said"}'
            raise RecordingsError(f"line {number} of {manifest} is not like {example}: {fault}") from error
    return utterances


def _read_entry(entry: Any, folder: Path) -> Utterance:
    if not isinstance(entry, dict):
        raise ValueError("each line must be one JSON object")
    for key in "audio_filepath", "text":
        if not isinstance(entry.get(key), str):
            raise ValueError(f'"{key}" is missing, or is not a string')
    utterance = Utterance(folder / entry["audio_filepath"], _transcript(entry["text"]))
    if entry.get("offset") is not None:
        utterance.offset = _seconds(entry, "offset")
    # As in NeMo, a duration counts with or without an offset, and one that is not positive means the rest.
    if entry.get("duration") is not None and (duration := _seconds(entry, "duration")) > 0:
        utterance.duration = duration
    return utterance


def _seconds(entry: dict[str, Any], key: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(seconds := float(str(entry[key]))):
            return seconds
    raise ValueError(f'"{key}" is {json.dumps(entry[key])}, which is not a number of seconds')


def _check(utterance: Utterance) -> None:
    if not utterance.text:
        raise RecordingsError(f"the transcript of {utterance.path} is empty")
    try:
        with utterance.path.open("rb") as file:
            seconds = soundfile.info(file).duration - utterance.offset
    except OSError as error:
        raise RecordingsError(f"cannot read {utterance.path}: {error.strerror}") from error
    except (ValueError, soundfile.SoundFileError) as error:
        raise RecordingsError(f"{utterance.path} is not audio that libsndfile reads") from error
    if not (
        utterance.offset >= 0 and seconds >= 0.1 and (utterance.duration is None or utterance.duration >= 0.1)
    ):
        raise RecordingsError(f"{utterance.path} has under 0.1 s of audio from {utterance.offset:g} s on")

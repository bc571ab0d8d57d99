"""Writes aligned words in the format that a file's ending names."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from praatio import textgrid  # type: ignore[import-untyped]

from . import subtitles
from .words import Word


class Result(NamedTuple):
    name: str
    """The recording's file name, without its ending."""
    seconds: float
    transcript: str
    words: Sequence[Word]


def as_json(words: Sequence[Word]) -> str:
    """With a line for each word."""
    rows = ",\n".join("  " + json.dumps(word._asdict(), ensure_ascii=False) for word in words)
    return '{"words": [\n' + rows + "\n]}\n"


def _write_json(path: Path, result: Result) -> None:
    path.write_text(as_json(result.words), encoding="utf-8")


def _write_subtitles(path: Path, result: Result) -> None:
    subtitles.write(path, result.words, result.transcript, result.seconds)


def _write_ctm(path: Path, result: Result) -> None:
    name = re.sub(r"[\s;]", "_", result.name)  # white space parts the fields, and ";;" starts a comment
    rows = (
        f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.text} {w.confidence:.4f}\n" for w in result.words
    )
    path.write_text("".join(rows), encoding="utf-8", errors="replace")


def _write_textgrid(path: Path, result: Result) -> None:
    grid = textgrid.Textgrid(0, result.seconds)
    tiers = {
        "words": [(word.start, word.end, word.text) for word in result.words],
        "confidence": [(word.start, word.end, f"{word.confidence:.4f}") for word in result.words],
    }
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, result.seconds))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)


WRITERS: dict[str, Callable[[Path, Result], None]] = {
    ".json": _write_json,
    ".srt": _write_subtitles,
    ".vtt": _write_subtitles,
    ".ctm": _write_ctm,
    ".textgrid": _write_textgrid,
}

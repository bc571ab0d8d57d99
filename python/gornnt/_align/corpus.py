"""Aligns every line of a manifest, and finds the transcripts that are most likely to be wrong."""

import contextlib
import datetime
import heapq
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import encoder, manifest
from .aligner import Aligner, check_amount, warn_of_unknown
from .audio import Recording
from .files import InputError, replacing
from .journal import Journal, key_of
from .progress import Progress
from .words import SUSPECT_BELOW

LISTED = 10  # the suspect lines, and the suspect words, that the summary names
_ADDED_FIELDS = "words", "min_confidence", "cost_per_label", "alignment_error"


class _Job(NamedTuple):
    key: str
    recording: Recording
    text: str
    seconds: float


def align(source: Path, output: Path, model: str, load: Callable[[], Aligner]) -> int:
    """Does this rank's share. Rank 0 then writes the output and a summary, and counts the bad lines."""
    lines = manifest.read(source)
    keys = [_key(line, model) for line in lines]
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    journal = Journal(output, rank)
    with _all_ranks(ranks):
        # A rank's share does not depend on what is done, which the ranks may see differently.
        share = dict(zip(keys[rank::ranks], lines[rank::ranks], strict=True))
        left = {key: line for key, line in share.items() if key not in journal or "words" not in journal[key]}
        if len(left) < len(share):
            print(
                f"going on from {journal.folder}: {len(left)} of {len(share)} lines are left", file=sys.stderr
            )
        _align_lines(left, load, journal, show_progress=rank == 0)
    if rank:
        return 0
    journal.refresh()
    if not all(key in journal for key in keys):
        raise InputError(
            f"{journal.folder} lacks some ranks' results: they must all see the same folder and files"
        )
    summary = _Summary(source)
    with replacing(output) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for line, key in zip(lines, keys, strict=True):
            result = journal[key]
            summary.add(line.number, result)
            print(json.dumps(_written_back(line, result), ensure_ascii=False), file=file)
    journal.remove()
    summary.print(output)
    return summary.bad


def _key(line: manifest.Line, model: str) -> str:
    try:
        status = line.utterance()[0].path.stat()
    except (ValueError, OSError):
        return key_of(line.data)
    return key_of(line.data, model, status.st_size, status.st_mtime_ns)


@contextlib.contextmanager
def _all_ranks(ranks: int) -> Iterator[None]:
    """Ends when every rank has reached the end."""
    if ranks > 1:
        torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(days=7))
    yield
    if ranks > 1:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def _align_lines(
    lines: dict[str, manifest.Line], load: Callable[[], Aligner], journal: Journal, show_progress: bool
) -> None:
    jobs = []
    for key, line in lines.items():
        try:
            recording, text = line.utterance()
            seconds = recording.seconds()
            check_amount(text, seconds)
            jobs.append(_Job(key, recording, text, seconds))
        except InputError as error:
            journal.add({key: {"alignment_error": str(error)}})
    if not jobs:
        return
    aligner = load()
    jobs.sort(key=lambda job: -job.seconds)
    with Progress(sum(job.seconds for job in jobs), show_progress) as progress:
        for batch in encoder.batches(
            jobs, lambda job: job.seconds, encoder.batch_seconds(aligner.model.device)
        ):
            journal.add(_align_batch(aligner, batch, progress.advance))


def _align_batch(
    aligner: Aligner, jobs: Sequence[_Job], advance: Callable[[float], object]
) -> dict[str, Any]:
    """A batch that fails is tried again line by line, so that only the line at fault is lost."""
    try:
        utterances = [aligner.utterance(job.recording.samples(aligner.model.rate), job.text) for job in jobs]
        encoded = encoder.encode(aligner.model, [utterance.samples for utterance in utterances], advance)
        results = aligner.align(utterances, encoded, with_costs=True)
    except (InputError, MemoryError, torch.cuda.OutOfMemoryError) as error:
        if len(jobs) == 1:
            return {jobs[0].key: {"alignment_error": str(error) or "out of memory"}}
    else:
        return {
            job.key: {
                "words": [word._asdict() for word in words],
                "min_confidence": min(word.confidence for word in words),
                "cost_per_label": round(cost, 4),
                "unknown": utterance.unknown_words(),
            }
            for job, utterance, (words, cost) in zip(jobs, utterances, results, strict=True)
        }
    return {key: result for job in jobs for key, result in _align_batch(aligner, [job], advance).items()}


def _written_back(line: manifest.Line, result: dict[str, Any]) -> dict[str, Any]:
    try:
        fields = {name: value for name, value in line.fields().items() if name not in _ADDED_FIELDS}
    except InputError:
        fields = {"line": line.data.decode(errors="replace")}
    return fields | {name: result[name] for name in _ADDED_FIELDS if name in result}


class _Summary:
    """Reports each bad line, and keeps the worst of the others and of their words."""

    def __init__(self, source: Path) -> None:
        self.source, self.aligned, self.bad, self.suspect = source, 0, 0, 0
        self.lines: list[tuple[float, float, int, str]] = []
        self.words: list[tuple[float, int, float, str]] = []
        self.unknown: dict[str, None] = {}

    def add(self, number: int, result: dict[str, Any]) -> None:
        if "words" not in result:
            self.bad += 1
            print(
                f"gornnt-align: line {number} of {self.source}: {result['alignment_error']}", file=sys.stderr
            )
            return
        low = [(w["confidence"], number, w["start"], w["text"]) for w in result["words"]]
        low = [word for word in low if word[0] < SUSPECT_BELOW]
        text = " ".join(word["text"] for word in result["words"][:60])
        self.aligned += 1
        self.suspect += bool(low)
        self.lines = heapq.nlargest(
            LISTED, [*self.lines, (result["cost_per_label"], result["min_confidence"], number, text)]
        )
        self.words = heapq.nsmallest(LISTED, self.words + low)
        self.unknown |= dict.fromkeys(result["unknown"])

    def print(self, output: Path) -> None:
        warn_of_unknown(list(self.unknown))
        print(
            f"{output}: {self.aligned} lines aligned, {self.suspect} of them with a confidence below "
            f"{SUSPECT_BELOW:g}, and {self.bad} not aligned"
        )
        if self.lines:
            print("\nThe most suspect lines:\n    line  cost per label  lowest confidence  text")
        for cost, confidence, number, text in self.lines:
            print(f"{number:8}  {cost:14.2f}  {confidence:17.2g}  {_shown(text)}")
        if self.words:
            print("\nThe most suspect words:\n    line     start  confidence  word")
        for confidence, number, start, text in self.words:
            print(f"{number:8}  {start:8.2f}  {confidence:10.2g}  {_shown(text)}")


def _shown(text: str) -> str:
    """Short, and without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else "?" for c in text[:60]) + "…" * (len(text) > 60)

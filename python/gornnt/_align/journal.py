"""Keeps the finished lines of a corpus on disk, so that an interrupted run goes on where it stopped.

Each rank appends to a file of its own, in a folder beside the output. A record is a key and a JSON object.
The key covers what the result depends on, so the manifest and the number of ranks may change between runs.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

_RECORD = re.compile(rb"([0-9a-f]{32}) (\{.*\}) end\n")


def key_of(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


class Journal:
    def __init__(self, output: Path, rank: int) -> None:
        self.folder = output.with_name(output.name + ".progress")
        self._own = self.folder / f"rank-{rank}"
        # A corpus may have millions of lines, so only the place of each record stays in memory.
        self._places: dict[str, tuple[Path, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Finds the records of every rank and every earlier run, except one that a crash has cut short."""
        for path in self.folder.glob("rank-*"):
            with path.open("rb") as file:
                position = 0
                for row in file:
                    if record := _RECORD.fullmatch(row):
                        self._places[record[1].decode()] = path, position + record.start(2)
                    position += len(row)

    def add(self, results: dict[str, dict[str, Any]]) -> None:
        self.folder.mkdir(exist_ok=True)
        with self._own.open("a", encoding="ascii") as file:
            # The first line end closes a record that was cut short.
            file.write("\n" + "".join(f"{key} {json.dumps(result)} end\n" for key, result in results.items()))

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def __getitem__(self, key: str) -> dict[str, Any]:
        path, position = self._places[key]
        with path.open("rb") as file:
            file.seek(position)
            result: dict[str, Any] = json.loads(file.readline().removesuffix(b" end\n"))
        return result

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

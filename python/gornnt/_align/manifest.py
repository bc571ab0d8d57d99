"""NeMo's manifests: each line is a JSON object with audio_filepath, text, and maybe offset and duration."""

import codecs
import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from .audio import Recording
from .files import InputError, decode, read_bytes

_EXAMPLE = '{"audio_filepath": "talk.wav", "text": "what was said"}'


class Line(NamedTuple):
    """A line of a manifest. It is parsed by itself, so that a bad one spoils no other."""

    manifest: Path
    number: int
    data: bytes

    def fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(decode(self.data, "it"))
        except json.JSONDecodeError as error:
            raise InputError(f"it is not like {_EXAMPLE}: {error.msg} at column {error.colno}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(str(error)) from error
        if not isinstance(fields, dict):
            raise InputError(f"each line must be one JSON object, like {_EXAMPLE}")
        return fields

    def utterance(self) -> tuple[Recording, str]:
        """The audio that the line selects, and its text."""
        fields = self.fields()
        for key in "audio_filepath", "text":
            if not isinstance(fields.get(key), str):
                raise InputError(f'"{key}" is missing, or is not a string')
        offset, duration = _seconds(fields, "offset"), _seconds(fields, "duration")
        if offset < 0:
            raise InputError(f'"offset" is {offset:g}, which is before the start')
        # As in NeMo, a duration counts with or without an offset, and 0 or less means the rest.
        recording = Recording(
            self._find(fields["audio_filepath"]), offset, duration if duration > 0 else None
        )
        return recording, fields["text"]

    def _find(self, name: str) -> Path:
        """NeMo looks beside the manifest first, and then from the working folder."""
        beside, elsewhere = (
            self.manifest.parent / name,
            os.path.expanduser(name) if name.isprintable() else name,
        )
        return Path(elsewhere) if not os.path.isfile(beside) and os.path.isfile(elsewhere) else beside


def read(manifest: Path) -> list[Line]:
    """The lines that are not empty."""
    data = read_bytes(manifest)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{manifest} is not text in UTF-8: save it with that encoding")
    rows = data.removeprefix(codecs.BOM_UTF8).splitlines()
    lines = [Line(manifest, number, row) for number, row in enumerate(rows, 1) if row.strip()]
    if not lines:
        raise InputError(f"{manifest} has no recordings")
    return lines


def _seconds(fields: dict[str, Any], key: str) -> float:
    if fields.get(key) is None:
        return 0.0
    with contextlib.suppress(ValueError):
        if math.isfinite(seconds := float(str(fields[key]))):
            return seconds
    raise InputError(f'"{key}" is {json.dumps(fields[key])}, which is not a number of seconds')

"""Reading text and writing results, with errors that name the file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


class InputError(ValueError):
    """Something is wrong with what the user gave. The message names it."""


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def decode(data: bytes, name: object) -> str:
    """Text in UTF-8, with or without a byte-order mark."""
    # UTF-16 without a mark is often valid UTF-8, in which every other character is NUL.
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    raise InputError(f"{name} is not text in UTF-8: save it with that encoding")


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def check_writable(path: Path, *inputs: Path) -> None:
    """Finds out before the work, and not an hour later, that its result cannot be saved."""
    if any(path.resolve() == given.resolve() for given in inputs):
        raise InputError(f"{path} is an input, and would be overwritten: choose another name")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch file of the same name, which takes the place of `path` once it is whole."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".gornnt-", dir=target.parent) as folder:
            yield Path(folder, path.name)
            os.replace(Path(folder, path.name), target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error

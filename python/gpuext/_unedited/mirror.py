"""Copies a project, since setuptools writes into the folder that it builds, and so do many setup scripts."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

# A file of more bytes is linked and not copied. It is data, which a build may read and does not write.
_LARGE = 8 << 20


def copy(project: Path, scratch: Path) -> Path:
    """Returns the project's copy, and makes it if this run has not.

    It lies at the project's own path under `scratch`/tree. The folders above it link to everything else
    that the real ones hold, so that a path such as ../csrc still leads somewhere.
    """
    project = project.resolve()
    place, real = scratch / "tree", Path(project.anchor)
    for name in project.parts[1:]:
        if place.is_symlink():  # made for another project of this run
            place.unlink()
        if not place.exists():
            place.mkdir()
            for entry in os.listdir(real) if os.access(real, os.R_OK) else ():
                (place / entry).symlink_to(real / entry)
        place, real = place / name, real / name
    if not (marker := scratch / f"copied-{project.stat().st_ino}").exists():
        _copy_folder(project, place, scratch.resolve())
        marker.touch()
    return place


def _copy_folder(source: Path, target: Path, scratch: Path) -> None:
    if target.is_symlink():
        target.unlink()
    target.mkdir(exist_ok=True)
    for entry in source.iterdir():
        to = target / entry.name
        if entry == scratch or _is_old_build(entry):
            continue
        if to.is_symlink():
            to.unlink()
        if entry.is_symlink():
            to.symlink_to(os.readlink(entry))
        elif (
            entry.is_dir()
            and entry.name != ".git"
            and not _is_environment(entry)
            and os.access(entry, os.R_OK)
        ):
            _copy_folder(entry, to, scratch)
        elif entry.is_file() and entry.stat().st_size <= _LARGE and os.access(entry, os.R_OK):
            shutil.copy2(entry, to)
            to.chmod(to.stat().st_mode | 0o200)
        else:
            to.symlink_to(entry)


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _is_old_build(path: Path) -> bool:
    """What setuptools has built there, perhaps for another vendor, would go into the wheel."""
    return path.name == "build" and any(any(path.glob(f"{kind}.*-*")) for kind in ("lib", "temp", "bdist"))

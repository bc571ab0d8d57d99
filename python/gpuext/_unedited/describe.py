"""Finds out which extensions a setup script would build for AMD, by running it up to its call of `setup`."""

from __future__ import annotations

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import setuptools

from .._setuptools import BuildExtension, _is_ours, has_device_code
from . import guises


class ScriptError(Exception):
    """A setup script fails under every guise."""


def for_rocm(script: Path, scratch: Path) -> tuple[str | None, list[dict[str, Any]]]:
    """Returns the first guise under which the script builds device code, or None, and its extensions."""
    without_kernels, failures = None, []
    for guise in guises.GUISES:
        answer = scratch / "answer.json"
        answer.unlink(missing_ok=True)
        command = [sys.executable, "-m", __package__, str(scratch), "describe", guise, str(script)]
        run = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if not answer.exists():
            failures.append(run.stderr.strip() or run.stdout.strip() or "it ends without calling setup()")
            continue
        found = json.loads(answer.read_text())
        if found["has_device_code"]:
            return guise, found["extensions"]
        if without_kernels is None:
            without_kernels = found["extensions"]
    if without_kernels is None:
        raise ScriptError(f"{script.name} fails:\n{failures[0]}")
    return None, without_kernels


def main(scratch: Path, guise: str, script: str) -> None:
    """Runs the script in this process, and writes its extensions to answer.json."""

    class Describe(BuildExtension):
        def build_extensions(self) -> None:
            write([self._describe(ext) for ext in self.extensions if _is_ours(ext)], self.extensions)

    def write(described: list[dict[str, Any]], extensions: list[setuptools.Extension]) -> None:
        on_device = any(has_device_code(ext) for ext in extensions)
        (scratch / "answer.json").write_text(
            json.dumps({"extensions": described, "has_device_code": on_device})
        )
        raise SystemExit

    def run_commands(distribution: setuptools.Distribution) -> None:
        # The project's own command is passed over, since it may download or build anything.
        distribution.cmdclass["build_ext"], distribution.libraries = Describe, None
        distribution.run_command("build_ext")
        write([], [])

    guises.replace_builder()
    guises.assume(guise, scratch)
    setuptools.Distribution.run_commands = run_commands  # type: ignore[method-assign,assignment]
    os.chdir(os.path.dirname(script))
    sys.argv, sys.path[0] = [script, "build_ext"], os.getcwd()
    runpy.run_path(script, run_name="__main__")

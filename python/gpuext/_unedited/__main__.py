"""python -m gpuext._unedited SCRATCH (pip ARGUMENT... | check SETUP_PY | describe GUISE SETUP_PY)"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from . import describe, mirror


def run_pip(scratch: Path, command: str, *arguments: str) -> None:
    """Becomes pip. Each Python that it starts imports site/sitecustomize.py, and so finds gpuext."""
    path = [str(Path(__file__).parent / "site"), os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "GPUEXT_SCRATCH": str(scratch),
        "PIP_USE_PEP517": "1",  # or an older pip runs setup.py itself, in the project's own folder
    }
    # An extension must be built against the PyTorch that will load it, and not one that pip fetches.
    os.execve(
        sys.executable,
        [sys.executable, "-m", "pip", command, "--no-build-isolation", *arguments],
        environment,
    )


def check(scratch: Path, script: str) -> None:
    folder = mirror.copy(Path(script).absolute().parent, scratch)
    _, extensions = describe.for_rocm(folder / Path(script).name, scratch)
    (scratch / "extensions.json").write_text(json.dumps({"dir": str(folder), "extensions": extensions}))


if __name__ == "__main__":
    scratch_folder, action, *rest = sys.argv[1:]
    actions: dict[str, Callable[..., None]] = {"pip": run_pip, "check": check, "describe": describe.main}
    try:
        actions[action](Path(scratch_folder), *rest)
    except describe.ScriptError as error:
        raise SystemExit(str(error)) from None

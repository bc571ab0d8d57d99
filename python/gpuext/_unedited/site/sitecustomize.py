"""Python imports this as it starts.

In a process that builds for pip, it moves to a copy of the project and brings in gpuext.
"""

import importlib.machinery
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

HERE = Path(__file__).parent


class AfterTorch:
    """Waits for the project to import PyTorch, so that one which does not is built as ever."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.script = scratch, Path("setup.py").absolute()

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                self.adapt(module)

            spec.loader.exec_module = load_and_adapt  # type: ignore[method-assign]
        return spec

    def adapt(self, torch: ModuleType) -> None:
        from gpuext._unedited import describe, guises

        guises.replace_builder()
        if not torch.version.hip or not self.script.exists():
            return
        chosen = self.scratch / f"guise-{self.script.stat().st_ino}"  # pip runs the script several times
        if not chosen.exists():
            try:
                guise, _ = describe.for_rocm(self.script, self.scratch)
            except describe.ScriptError:  # pip is about to show the failure
                guise = None
            chosen.write_text(guise or "")
            note = {
                "cuda": "builds its kernels only for CUDA, so it was told that this machine has CUDA",
                None: "names no .cu or .hip source for ROCm or CUDA; see whether it has a switch for them",
            }.get(guise)
            with open(self.scratch / "notes", "a") as notes:
                notes.write(f"note: the setup.py of {self.script.parent.name} {note}\n" if note else "")
        if guise := chosen.read_text():
            guises.assume(guise, self.scratch)


def enter_copy(scratch: Path) -> None:
    # Importing the gpuext package would import setuptools, which the build must find as it would otherwise.
    project, copy = os.getcwd(), runpy.run_path(str(HERE.parent / "mirror.py"))["copy"](Path.cwd(), scratch)
    os.chdir(copy)
    os.environ["PWD"], os.environ["GIT_OPTIONAL_LOCKS"] = str(copy), "0"
    for name in "_PYPROJECT_HOOKS_BACKEND_PATH", "PEP517_BACKEND_PATH":  # of a backend in the project itself
        if name in os.environ:
            os.environ[name] = os.environ[name].replace(project, str(copy))


def main() -> None:
    # pip calls each hook of a build backend as "_in_process.py HOOK FOLDER", in the project's folder.
    if os.path.basename(sys.argv[0]) == "_in_process.py":
        scratch = Path(os.environ["GPUEXT_SCRATCH"])
        if not sys.argv[1].endswith(
            "_editable"
        ):  # to install a project in place is to ask for its tree to change
            enter_copy(scratch)
        sys.meta_path.insert(0, AfterTorch(scratch))
    # This file hides the environment's own, if it has one.
    others = [folder for folder in sys.path if Path(folder) != HERE]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:
    main()
except OSError as error:  # Python would pass over it, and the build would go on in the project's own folder
    print(f"gpuext could not copy the project: {error}", file=sys.stderr, flush=True)
    os._exit(1)

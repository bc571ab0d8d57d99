"""Makes the GPU headers of PyTorch's ROCm build from those of another build: rocm_headers.py TORCH OUT

That build makes them by running PyTorch's own hipify over its source tree, and so does this.
PyTorch is not imported.
"""

import contextlib
import importlib
import importlib.util
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

GPU_FOLDERS = ["c10/cuda", "ATen/cuda", "ATen/native/cuda", "THC"]
# That build translates the headers here in place. Those of the stable ABI are among them.
IN_PLACE = "torch/csrc"


def load_hipify(torch: Path) -> ModuleType:
    folder = torch / "utils" / "hipify"
    spec = importlib.util.spec_from_file_location(
        "hipify", folder / "__init__.py", submodule_search_locations=[str(folder)]
    )
    if spec is None or spec.loader is None:
        raise SystemExit(f"no hipify in {torch}")
    sys.modules["hipify"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["hipify"])
    return importlib.import_module("hipify.hipify_python")


def make_headers(torch: Path, out: Path) -> None:
    present = [folder for folder in GPU_FOLDERS if (torch / "include" / folder).is_dir()]
    with tempfile.TemporaryDirectory() as name:
        tree = Path(name).resolve()

        def home(folder: str) -> Path:
            return tree / ("" if folder.startswith("c10") else "aten/src") / folder

        for folder in present:
            shutil.copytree(torch / "include" / folder, home(folder), copy_function=shutil.copyfile)
        originals = {}
        for header in (torch / "include" / IN_PLACE).rglob("*.h"):
            if re.search(rb"USE_CUDA|cuda[A-Z_/]|/cuda", text := header.read_bytes()):
                copy = tree / header.relative_to(torch / "include")
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
                originals[copy] = text
        config = home("ATen/cuda") / "CUDAConfig.h"
        if config.exists():
            config.write_text(re.sub(r"(AT_ROCM_ENABLED\(\)) 0", r"\1 1", config.read_text()))
        with contextlib.redirect_stdout(io.StringIO()):
            load_hipify(torch).hipify(str(tree), output_directory=str(tree), hip_clang_launch=True)
        for folder in present:
            translated = folder.replace("cuda", "hip").replace("THC", "THH")
            shutil.copytree(home(translated), out / translated, dirs_exist_ok=True)
        for copy, text in originals.items():
            if copy.read_bytes() != text:
                target = out / copy.relative_to(tree)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, target)


if __name__ == "__main__":
    make_headers(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())

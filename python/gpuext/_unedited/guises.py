"""Puts gpuext in the place of PyTorch's builder, and shows a setup script the machine that it looks for.

Scripts choose their sources by asking PyTorch what it was built for and whether there is a card. Some have
a case for ROCm. Others build their kernels only if they find CUDA, though those are the sources to translate.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .._setuptools import BuildExtension, TorchExtension

# In the order in which they are tried.
GUISES = ("rocm", "cuda")
_ROCM_VERSION, _CUDA_VERSION = "6.4.0", "12.8"


def replace_builder() -> None:
    import torch
    from torch.utils import cpp_extension

    libraries = ["torch", "torch_hip" if torch.version.hip else "torch_cuda"]

    def cuda_extension(name: str, sources: Any, *args: Any, **kwargs: Any) -> TorchExtension:
        extension = TorchExtension(name, [os.fspath(source) for source in sources], *args, **kwargs)
        extension.libraries = [*extension.libraries, *libraries]
        return extension

    vars(cpp_extension).update(BuildExtension=BuildExtension, CUDAExtension=cuda_extension)


def assume(guise: str, scratch: Path) -> None:
    """Makes PyTorch answer, in this process alone, as on a machine with that vendor's card and toolkit."""
    import torch
    from torch.utils import cpp_extension

    if guise == "cuda":
        home = _toolkit(
            scratch, "nvcc", f"Cuda compilation tools, release {_CUDA_VERSION}, V{_CUDA_VERSION}.0"
        )
        os.environ.update(CUDA_HOME=home, PATH=os.pathsep.join([f"{home}/bin", *os.get_exec_path()]))
        vars(torch.version).update(cuda=_CUDA_VERSION, hip=None)
        vars(cpp_extension).update(CUDA_HOME=home, ROCM_HOME=None, IS_HIP_EXTENSION=False)
    elif not (torch.version.hip and cpp_extension.ROCM_HOME):
        version = torch.version.hip or _ROCM_VERSION
        home = _toolkit(scratch, "hipcc", f"HIP version: {version}")
        vars(torch.version).update(cuda=None, hip=version)
        vars(cpp_extension).update(CUDA_HOME=None, ROCM_HOME=home, HIP_HOME=home, IS_HIP_EXTENSION=True)
        vars(cpp_extension).update(ROCM_VERSION=tuple(int(part) for part in version.split(".")[:2]))
    elif torch.cuda.is_available():
        return
    arch = os.environ.get("PYTORCH_ROCM_ARCH", "gfx942").replace(";", " ").replace(",", " ").split() or [
        "gfx942"
    ]
    card = SimpleNamespace(name="GPU", major=8, minor=0, gcnArchName=arch[0], warp_size=32)
    if guise == "rocm" and arch[0].startswith("gfx9"):
        card.warp_size = 64
    vars(sys.modules["torch.backends.cuda"]).update(is_built=lambda: True)
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_arch_list=lambda: arch if guise == "rocm" else ["sm_80"],
        get_device_name=lambda device=None: card.name,
        get_device_capability=lambda device=None: (card.major, card.minor),
        get_device_properties=lambda device=None: card,
    )


def _toolkit(scratch: Path, compiler: str, version: str) -> str:
    """Returns a toolkit's folder whose compiler only says its version, which is what scripts ask of it."""
    program = scratch / compiler / "bin" / compiler
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f'#!/bin/sh\ncase "$1" in -V | --version) echo "{version}" ;; *) exit 1 ;; esac\n')
    program.chmod(0o755)
    return str(scratch / compiler)

"""A `build_ext` command that turns each `Extension` into one run of `gpuext build`."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from ._program import each, find_program
from ._settings import Settings

# What PyTorch's CUDAExtension adds, and the backend that each implies. gpuext adds them itself.
_GPU_LIBRARIES = {"c10_cuda": "cuda", "torch_cuda": "cuda", "c10_hip": "rocm", "torch_hip": "rocm"}
_TORCH_LIBRARIES = {"c10", "torch", "torch_cpu", "torch_python", "cudart", "amdhip64", *_GPU_LIBRARIES}
# On ROCm, CUDAExtension(dlink=True) leaves this among the link flags for PyTorch's own command to take out.
_TORCH_DLINK_MARKER = "--torch-rocm-dlink"


class GPUExtension(Extension):
    """An `Extension` with settings of gpuext's. It takes every argument of PyTorch's `CUDAExtension` too.

    Args:
        cuda, rocm, cpu: What to add for that backend alone, under the keys of gpuext.toml, such as
            `rocm={"sources": ["mfma.hip"], "device_flags": ["-munsafe-fp-atomics"]}`.
        map: Your own translations: the path of a map, or the pairs themselves.
        allow: The rules whose findings do not fail the build.
        native_warps: Lets code that names `warpSize` follow the wave's width, in place of 32 lanes.
        dlink: Links device code across sources.
        dlink_libraries: Static libraries of device code to link it with. They imply `dlink`.
    """

    def __init__(
        self,
        name: str,
        sources: Iterable[str | os.PathLike[str]],
        *args: Any,
        cuda: Mapping[str, Any] | None = None,
        rocm: Mapping[str, Any] | None = None,
        cpu: Mapping[str, Any] | None = None,
        map: str | os.PathLike[str] | Mapping[str, str] | None = None,
        allow: Iterable[str] = (),
        native_warps: bool = False,
        dlink: bool = False,
        dlink_libraries: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(name, sources, *args, **kwargs)
        self._settings = Settings.of(cuda, rocm, cpu, map, allow, native_warps)
        self._dlink_libraries = list(dlink_libraries)
        self._dlink = bool(dlink or self._dlink_libraries)


class TorchExtension(GPUExtension):
    """A `GPUExtension` that is built against PyTorch, for the GPU vendor that PyTorch was built for.

    It stands in for `CppExtension` and `CUDAExtension`. Unlike them, it does not import PyTorch,
    and it does not run PyTorch's translator over the source tree.
    """


class BuildExtension(build_ext):
    """Builds PyTorch extensions and those with .cu or .hip sources. Others are left to setuptools.

    The variable GPUEXT_BACKEND chooses cuda, rocm or cpu, and GPUEXT names the `gpuext` program.
    """

    no_python_abi_suffix = False
    use_ninja = True  # subclasses that were written for PyTorch's command read it

    def __init__(self, dist: Any, **options: Any) -> None:
        """Takes the options of PyTorch's command, which its subclasses pass this way."""
        super().__init__(dist)
        self.no_python_abi_suffix = options.get("no_python_abi_suffix", self.no_python_abi_suffix)

    @classmethod
    def with_options(
        cls, *, no_python_abi_suffix: bool = False, use_ninja: bool = True, **others: Any
    ) -> type[BuildExtension]:
        """Takes the options of PyTorch's command. Only `no_python_abi_suffix` has an effect."""
        return type(cls.__name__, (cls,), {"no_python_abi_suffix": no_python_abi_suffix})

    def get_ext_filename(self, fullname: str) -> str:
        filename: str = super().get_ext_filename(fullname)  # type: ignore[no-untyped-call]
        if not self.no_python_abi_suffix:
            return filename
        folder, name = os.path.split(filename)
        return os.path.join(folder, name.split(".")[0] + ".so")

    def get_source_files(self) -> list[str]:
        """Puts the sources of every backend, and the maps, in a source distribution."""
        files: list[str] = super().get_source_files()
        return files + [file for ext in self.extensions for file in _settings_of(ext).files()]

    def build_extension(self, ext: Extension) -> None:
        if not _is_ours(ext):
            super().build_extension(ext)
            return
        work = Path(self.build_temp, "gpuext", ext.name)
        if self.force:
            shutil.rmtree(work, ignore_errors=True)
        # As setuptools does, give host code the flags that Python was built with, and then the user's.
        inherited = [sysconfig.get_config_var("CFLAGS"), os.environ.get("CFLAGS"), os.environ.get("CXXFLAGS")]
        command = [
            find_program(),
            "build",
            f"--python={sys.executable}",
            f"--module={ext.name}",
            f"--output={self.get_ext_fullpath(ext.name)}",
            f"--build-dir={work}",
            "--config=-",
            *self._options(ext),
            *each("--host-flag", shlex.split(" ".join(filter(None, inherited)))),
            *self._compile_options(ext),
            *self._link_options(ext),
            *_device_link_options(ext),
            "--",
            *_sources(ext),
            *map(str, [*ext.extra_objects, *self.compiler.objects]),
        ]
        settings = _settings_of(ext).as_toml(Path(f"{work}.map"))
        sys.stdout.flush()
        if subprocess.run(command, input=settings, check=False).returncode != 0:
            raise CompileError(f"gpuext could not build {ext.name}: see its messages above")

    def _describe(self, ext: Extension) -> dict[str, Any]:
        """Returns the arguments that compile an extension, and its settings, for `gpuext check`."""
        torch = ["--torch"] if _uses_torch(ext) else []
        return {
            "arguments": [f"--module={ext.name}", *torch, *self._compile_options(ext), "--", *_sources(ext)],
            "settings": _settings_of(ext)
            .as_toml(Path(self.build_temp, "gpuext", f"{ext.name}.map"))
            .decode(),
        }

    def _options(self, ext: Extension) -> list[str]:
        options = ["--torch"] if _uses_torch(ext) else []
        implied = next((_GPU_LIBRARIES[name] for name in ext.libraries if name in _GPU_LIBRARIES), None)
        if backend := os.environ.get("GPUEXT_BACKEND") or implied:
            options.append(f"--backend={backend}")
        if self.parallel and self.parallel is not True:
            options.append(f"--jobs={self.parallel}")
        if getattr(self, "dry_run", False):
            options.append("--dry-run")
        return options

    def _compile_options(self, ext: Extension) -> list[str]:
        given: Any = ext.extra_compile_args
        host, device = (
            (given.get("cxx", []), given.get("nvcc", [])) if isinstance(given, dict) else (given, given)
        )
        macros: list[tuple[str | None, ...]] = [
            *self.compiler.macros,
            *ext.define_macros,
            *((name,) for name in ext.undef_macros),
        ]
        if ext.py_limited_api and _uses_torch(ext) and all(macro[0] != "Py_LIMITED_API" for macro in macros):
            macros.append(
                ("Py_LIMITED_API", "0x030A0000")
            )  # Python 3.10, the oldest that PyTorch's headers allow
        defines = [m[0] if m[1] is None else f"{m[0]}={m[1]}" for m in macros if len(m) > 1]
        both = [f"-U{m[0]}" for m in macros if len(m) == 1] + (["-g"] if self.debug else [])
        return [
            *each("--include-dir", [*ext.include_dirs, *_folders(self.compiler.include_dirs)]),
            *each("--define", defines),
            *each("--host-flag", [*both, *host]),
            *each("--device-flag", [*both, *device]),
        ]

    def _link_options(self, ext: Extension) -> list[str]:
        libraries = [*ext.libraries, *self.compiler.libraries]
        if _uses_torch(ext):
            libraries = [name for name in libraries if name not in _TORCH_LIBRARIES]
        flags = [flag for flag in ext.extra_link_args if flag != _TORCH_DLINK_MARKER]
        for folder in [*ext.runtime_library_dirs, *self.compiler.runtime_library_dirs]:
            flags += ["-Xlinker", f"-rpath={folder}"]
        return [
            *each("--library-dir", _folders([*ext.library_dirs, *self.compiler.library_dirs])),
            *each("--library", libraries),
            *each("--link-flag", flags),
        ]


def has_device_code(ext: Extension) -> bool:
    return any(Path(source).suffix in (".cu", ".hip") for source in ext.sources)


def _is_ours(ext: Extension) -> bool:
    return has_device_code(ext) or _uses_torch(ext) or isinstance(ext, GPUExtension)


def _sources(ext: Extension) -> list[str]:
    return [str(source) for source in ext.sources if Path(source).suffix not in (".cuh", ".h", ".hpp")]


def _settings_of(ext: Extension) -> Settings:
    return ext._settings if isinstance(ext, GPUExtension) else Settings()


def _device_link_options(ext: Extension) -> list[str]:
    """Reads `dlink` as our extensions keep it, and as `CUDAExtension` does, under "nvcc_dlink"."""
    given: Any = ext.extra_compile_args
    flags: list[str] = list(given.get("nvcc_dlink", [])) if isinstance(given, dict) else []
    if isinstance(ext, GPUExtension) and ext._dlink:
        flags += ["-dlink", "-dlto", *(f"-l{name}" for name in ext._dlink_libraries)]
    options = ["--device-flag=-rdc=true"] if flags else []
    # CUDAExtension always asks for link-time optimization, though only objects compiled for it gain.
    compiled_for_lto = isinstance(given, dict) and any("lto" in flag for flag in given.get("nvcc", []))
    for flag in flags:
        if flag.startswith("-L"):
            options += each("--library-dir", _folders([flag[2:]]))
        elif flag.startswith("-l") and flag not in ("-lineinfo", "-lto"):
            options.append(f"--library={flag[2:]}")
        elif flag != "-dlink" and (flag != "-dlto" or compiled_for_lto):
            options.append(f"--device-link-flag={flag}")
    return options


def _uses_torch(ext: Extension) -> bool:
    return isinstance(ext, TorchExtension) or "torch" in ext.libraries


def _folders(paths: Iterable[str]) -> list[str]:
    """Leaves out the folders that setuptools and PyTorch name on the chance that they exist."""
    return [path for path in paths if os.path.isdir(path)]

package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

func TestSetupScriptChoosesByBackend(t *testing.T) {
	activateTorch(t)
	t.Setenv("ROCM_HOME", filepath.Dir(filepath.Dir(et.Program(t, "hipcc"))))
	t.Setenv("GPUEXT_BACKEND", "rocm")
	dir := t.TempDir()
	et.WriteFiles(t, dir, "m.cpp", et.Extension("m", "int amd(); int mapped() { return 2; }", "amd() + unmapped()"),
		"amd/k.cu", "__global__ void k(int *x) {\n#if __CUDA_ARCH__ >= 800\nasm(\"exit;\");\n#endif\n}\nint amd() { return FOR_AMD; }", "nvidia.cu", "#error not for AMD",
		"setup.py", `
import os
from gpuext import BuildExtension, GPUExtension
from setuptools import setup
setup(name="x", py_modules=[], cmdclass={"build_ext": BuildExtension}, ext_modules=[GPUExtension(
    "m", ["m.cpp"], map={"unmapped": "mapped"}, allow=os.environ.get("ALLOW", ()), cuda={"sources": ["nvidia.cu"]},
    extra_link_args=["--torch-rocm-dlink"],  # as CUDAExtension leaves it
    rocm={"sources": ["amd/*.cu"], "arch": ["gfx90a"], "device_flags": ["-DFOR_AMD=40"]})])`)
	wantPhrases(t, et.Run(t, dir, "sh", "-c", "! python setup.py build_ext -i"), "amd/k.cu:2:5:", "GPUEXT_ALLOW=arch-guard")
	t.Setenv("ALLOW", "arch-guard")
	et.Run(t, dir, "python", "setup.py", "build_ext", "-i", "egg_info")
	wantPhrases(t, et.Run(t, dir, "python", "-c", "import m; print('answer', m.answer)"), "answer 42")
	wantPhrases(t, string(et.Read(t, dir+"/x.egg-info/SOURCES.txt")), "amd/k.cu", "nvidia.cu")
}

func TestDeviceLinkFromSetupScript(t *testing.T) {
	activateTorch(t)
	t.Setenv("TORCH_CUDA_ARCH_LIST", "9.0")
	dir := t.TempDir()
	et.WriteFiles(t, dir, "other.cu", "__device__ int other() { return 1; }", "k.cu", "__device__ int other(); __global__ void k(int *x) { *x = other(); }",
		"setup.py", `
from gpuext import BuildExtension, TorchExtension
from setuptools import setup
from torch.utils.cpp_extension import CUDAExtension
setup(name="x", py_modules=[], cmdclass={"build_ext": BuildExtension}, ext_modules=[
    kind(kind.__name__, ["k.cu"], dlink=True, dlink_libraries=["other"], library_dirs=["."], extra_compile_args={"cxx": [], "nvcc": []})
    for kind in (TorchExtension, CUDAExtension)])`)
	et.Run(t, dir, os.Getenv("CUDA_HOME")+"/bin/nvcc", "-arch=sm_90", "-rdc=true", "-Xcompiler=-fPIC", "-lib", "other.cu", "-o", "libother.a")
	if out := et.Run(t, dir, "python", "setup.py", "build_ext"); strings.Count(out, "link device code") != 2 {
		t.Error(out)
	}
}

// The sources here leave out PyTorch's headers, which take many seconds to compile.
func TestLoad(t *testing.T) {
	activateTorch(t)
	dir := t.TempDir()
	t.Setenv("TORCH_EXTENSIONS_DIR", dir+"/built")
	t.Setenv("TORCH_CUDA_ARCH_LIST", "9.0")
	t.Setenv("CXX", dir+"/c++")
	et.WriteFiles(t, dir, "m.cpp", et.Extension("m", `#include "value.h"`, "VALUE + MORE"), "include/value.h", "#define VALUE 40",
		"c++", "#!/bin/sh\necho \"$@\" >>"+dir+"/log\nexec g++ \"$@\"\n", "test.py", `
import inspect, multiprocessing, os, pathlib, torch, gpuext
from torch.utils import cpp_extension

for name in "load", "load_inline":
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (gpuext, cpp_extension))
    assert [(p.name, p.default) for p in ours][: len(theirs)] == [(p.name, p.default) for p in theirs], name

def load(more=2):
    return gpuext.load("m", "m.cpp", [f"-O0 -DMORE='({more} + 0)'"], extra_include_paths=["include"])

def answer(more):
    return load(more).answer

with multiprocessing.get_context("fork").Pool(6) as pool:
    assert pool.map(answer, [2, 2, 2, 2, 3, 3], 1) == [42, 42, 42, 42, 43, 43]
assert pathlib.Path("log").read_text().count(os.getcwd() + "/m.cpp") == 2, "once for each set of flags"
assert load() is load()
pathlib.Path("include/value.h").write_text("#define VALUE 50")
assert answer(2) == 52

try:
    load("oops")
    raise SystemExit("a source with an error was loaded")
except RuntimeError as error:
    assert "Error building extension 'm'" in str(error) and "oops" in str(error), error

binding = ["#include <pybind11/pybind11.h>", "int twice(int);"]
kernel = "__global__ void k() {}\nint twice(int x) { return %d * x; }"
for factor in 2, 3:
    doc = 'a "doc" \\ é\n'
    module = gpuext.load_inline("inline", binding, kernel % factor, functions={"twice": doc}, extra_cflags=["-O0"],
                                with_pytorch_error_handling=False, no_implicit_headers=True)
    assert module.twice(4) == 4 * factor and doc in module.twice.__doc__
assert len(binding) == 2 and sorted(os.listdir()) == ["built", "c++", "include", "log", "m.cpp", "test.py"]
print("all hold")`)
	wantPhrases(t, et.Run(t, dir, "python", "test.py"), "all hold")
}

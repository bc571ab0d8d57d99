package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

func TestKilledBuild(t *testing.T) {
	gpuext := putOnPath(t)
	t.Run("ninja", func(t *testing.T) { testBuildKilled(t, gpuext, filepath.Dir(et.Program(t, "venv/bin/ninja"))) })
	t.Run("plain", func(t *testing.T) { testBuildKilled(t, gpuext, "") })
}

// The compiler here leaves a broken object and then hangs, until there is a file named go.
func testBuildKilled(t *testing.T, gpuext, path string) {
	dir := t.TempDir()
	et.WriteFiles(t, dir, "a.c", "int a;", "cc", `#!/bin/sh
		PATH=/usr/bin:/bin
		[ -e go ] && exec cc "$@"
		for last; do :; done
		echo broken >"$last"
		exec 2>/dev/null
		trap 'touch stopped; exit 1' TERM
		touch started
		for i in $(seq 600); do sleep 0.05; done`, "c++", "#!/bin/sh\nPATH=/usr/bin:/bin exec c++ \"$@\"")
	start := func() *exec.Cmd {
		cmd := exec.Command(gpuext, "build", "a.c", "-o", "a.so")
		cmd.Dir, cmd.Env = dir, []string{"PATH=" + path, "CC=./cc", "CXX=./c++"}
		return cmd
	}
	await := func(name string) {
		for deadline := time.Now().Add(20 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
				return
			}
		}
		t.Fatalf("the compiler never %s", name)
	}
	first := start()
	if err := first.Start(); err != nil {
		t.Fatal(err)
	}
	await("started")
	if err := first.Process.Kill(); err != nil || first.Wait() == nil {
		t.Fatalf("the build was not killed: %v", err)
	}
	await("stopped")
	et.WriteFiles(t, dir, "go", "")
	if out, err := start().CombinedOutput(); err != nil || strings.Contains(string(out), "waiting") || !strings.Contains(string(out), "compile a.c") {
		t.Errorf("the next build: %v\n%s", err, out)
	}
}

// An existing setup.py changes only its command. This one has PyTorch's CUDAExtension beside a plain C module.
func TestSetuptoolsWithTorchsExtensions(t *testing.T) {
	activateTorch(t)
	dir := t.TempDir()
	t.Setenv("TORCH_CUDA_ARCH_LIST", "9.0")
	const module = "#include <Python.h>\nstatic PyModuleDef def = {PyModuleDef_HEAD_INIT, \"m\", DOC};\nPyMODINIT_FUNC PyInit_m(void) { return PyModule_Create(&def); }\n"
	et.WriteFiles(t, dir, "plain/m.c", module, "gpu/m.cu", module+`
		#include <c10/cuda/CUDAFunctions.h>
		#ifdef GONE
		#error undef_macros was ignored
		#endif
		__global__ void kernel() {}
		int launch() { kernel<<<FOR_NVCC, 1>>>(); return c10::cuda::device_count(); }`,
		"setup.py", `
from gpuext import BuildExtension
from setuptools import Extension, setup
from torch.utils.cpp_extension import CUDAExtension
setup(name="x", packages=["plain", "gpu"], cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)}, ext_modules=[
    Extension("plain.m", ["plain/m.c"], define_macros=[("DOC", '"c"')]),
    CUDAExtension("gpu.m", ["gpu/m.cu"], define_macros=[("DOC", '"a, $b"'), ("GONE", None)], undef_macros=["GONE"],
                  extra_compile_args={"cxx": ["-not-for-nvcc"], "nvcc": ["-DFOR_NVCC=1"]}),
])
import gpu.m, plain.m
print("docs:", gpu.m.__doc__, plain.m.__doc__, gpu.m.__file__.endswith("/m.so"))`)
	if out := et.Run(t, dir, "python", "setup.py", "build_ext", "--inplace"); !strings.Contains(out, "docs: a, $b c True") {
		t.Error(out)
	}
}

func TestCMakeExample(t *testing.T) {
	putOnPath(t)
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	t.Run("make", func(t *testing.T) { testBuildCMakeExample(t, "Unix Makefiles", et.Program(t, "make")) })
	t.Run("ninja", func(t *testing.T) { testBuildCMakeExample(t, "Ninja", et.Program(t, "venv/bin/ninja")) })
}

func testBuildCMakeExample(t *testing.T, generator, program string) {
	cmake, dir := et.Program(t, "cmake"), copyFolder(t, "examples/extension-cmake", "an example")
	t.Setenv("ROCM_HOME", filepath.Dir(filepath.Dir(et.Program(t, "hipcc"))))
	t.Setenv("PYTORCH_ROCM_ARCH", "gfx90a; ")
	et.Run(t, dir, cmake, "-B", "build", "-G", generator, "-DCMAKE_MAKE_PROGRAM="+program, "-DWITH_ROCM=ON")
	build := func() string {
		et.Run(t, dir, cmake, "--build", "build")
		out, _ := exec.Command(dir + "/build/demo").Output()
		return string(out)
	}
	// With no card, the demo gets as far as the HIP runtime's refusal.
	if out := build(); !strings.HasPrefix(out, "no sums: ") && out != "sums: 6 15\n" {
		t.Errorf("the demo printed %q", out)
	}
	if library, _ := os.ReadFile(dir + "/build/librowsum.so"); !strings.Contains(string(library), "amdgcn-amd-amdhsa--gfx90a") {
		t.Error("the library has no code for gfx90a")
	}
	if out := et.Run(t, dir, cmake, "--build", "build"); strings.Contains(out, "Building") || strings.Contains(out, "Linking") {
		t.Errorf("a build with nothing to do:\n%s", out)
	}
	et.WriteFiles(t, dir, "include/rowsum.h", `
		extern "C" const char* rowsum(const float*, int, int, float*);
		#ifdef USE_ROCM
		#include <cuda_runtime.h>
		#define hipMalloc(...) hipErrorInvalidValue
		#define hipGetErrorString(status) "the header changed"
		#endif`)
	if out := build(); out != "no sums: the header changed\n" {
		t.Errorf("after a header changed, the demo printed %q", out)
	}
}

func TestCMakeStopsAtWrongResults(t *testing.T) {
	putOnPath(t)
	t.Setenv("ROCM_HOME", filepath.Dir(filepath.Dir(et.Program(t, "hipcc"))))
	t.Setenv("GPUEXT_ALLOW", "")
	dir := t.TempDir()
	et.WriteFiles(t, dir, "GpuExt.cmake", et.Run(t, dir, "gpuext", "env", "--cmake"),
		"k.cu", "__global__ void k(int *x) {\n#if __CUDA_ARCH__ >= 800\nasm(\"exit;\");\n#endif\n}\n__global__ void wide(int *x) { *x = warpSize; }",
		"CMakeLists.txt", "cmake_minimum_required(VERSION 3.20)\nproject(p CXX)\ninclude(GpuExt.cmake)\nadd_library(k SHARED k.cu)\ngpuext_hipify(k ARCH gfx90a ${MORE})")
	wantPhrases(t, et.Run(t, dir, "sh", "-c", "! { cmake -B build && cmake --build build; }"), "k.cu:2:5:", "[arch-guard]")
	wantPhrases(t, et.Run(t, dir, "sh", "-c", "cmake -B build '-DMORE=NATIVE_WARPS;ALLOW;arch-guard' && cmake --build build"), "wide follows the wave's width")
	wantPhrases(t, string(et.Read(t, dir+"/build/libk.so")), "amdhsa--gfx90a")
}

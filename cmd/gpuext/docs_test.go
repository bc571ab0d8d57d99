package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

var codeBlock = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")

// snippets returns the code blocks of a page under docs/gpuext that are marked with a language, or with none.
func snippets(t *testing.T, page, language string) (blocks []string) {
	t.Helper()
	for _, match := range codeBlock.FindAllStringSubmatch(string(et.Read(t, "../../docs/gpuext/"+page)), -1) {
		if match[1] == language {
			blocks = append(blocks, match[2])
		}
	}
	if len(blocks) == 0 {
		t.Fatalf("%s has no %q block", page, language)
	}
	return blocks
}

// follow runs a page's commands in one shell, and returns what they print.
func follow(t *testing.T, page, dir string) string {
	t.Helper()
	return et.Run(t, dir, "bash", "-euc", strings.Join(snippets(t, page, "sh"), ""))
}

func wantPhrases(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("no %q in\n%.4000s", phrase, text)
		}
	}
}

func TestPortingPage(t *testing.T) {
	activateTorch(t)
	t.Setenv("CXXFLAGS", "-O0 -g0") // PyTorch's headers are slow enough
	t.Setenv("PIP_NO_INDEX", "1")
	dir := copyFolder(t, "examples/extension", "a clone/examples/extension")
	printed := follow(t, "porting.md", dir+"/../..")
	wantPhrases(t, printed, "0 findings", "cpu: 24 cases match", "no faults", "used torch/lib/libgomp.so.1", "wrote wheelhouse/rmsnorm-")
	if strings.Contains(printed, "so pin it") {
		t.Errorf("the example does not pin PyTorch:\n%s", printed)
	}

	wheels, _ := filepath.Glob(dir + "/wheelhouse/rmsnorm-*-manylinux_*.whl")
	if len(wheels) != 1 {
		t.Fatalf("wheels: %q", wheels)
	}
	bin := installBesideTorch(t, wheels[0])
	code := string(et.Read(t, dir+"/check.py")) + et.PrintOpenMPRuntimes
	out, _ := et.Try(bin+"/python", code, et.WithoutOpenMP(t))
	wantPhrases(t, out, "cpu: 24 cases match", "['lib/libgomp.so.1']")
}

const docsKernel = `extern "C" __global__ void k(float* x) { x[threadIdx.x] = __shfl_sync(~0u, x[0], 0); }` + "\n"

func TestHipifyPage(t *testing.T) {
	putOnPath(t)
	dir := t.TempDir()
	et.WriteFiles(t, dir, "kernel.cu", docsKernel, "csrc/op.cu", "#include <op_cuda.h>\n", "csrc/include/op_cuda.h", "cudaStream_t s;\n")
	wantPhrases(t, follow(t, "hipify.md", dir), "2 written to csrc-hip", "2 files checked, 0 findings")
	wantPhrases(t, string(et.Read(t, dir+"/kernel.hip")), "gpuext_warp_shfl_sync(~0u, x[0], 0)")
	wantPhrases(t, string(et.Read(t, dir+"/csrc-hip/op.hip")), "<op_hip.h>")

	blocks := snippets(t, "hipify.md", "")
	finding, names := blocks[0], blocks[1]
	et.WriteFiles(t, dir, "names", names, "op.cu", "#include <mma.h>\n__nanosleep(1); cudaFree(p);\n\n\n\n\n  asm(\"exit;\");\n")
	wantPhrases(t, et.Run(t, dir, "gpuext", "hipify", "op.cu", "--map", "names"), finding, "<rocwmma/rocwmma.hpp>\nmy::sleep(1); cudaFree(p);")
}

func TestCheckPage(t *testing.T) {
	commands, finding := snippets(t, "check.md", "sh")[0], snippets(t, "check.md", "")[0]
	install, texture := snippets(t, "check.md", "text")[0], string(et.Read(t, "../../"+openCases+"/tex.cu"))
	withoutROCm(t, t.TempDir())
	et.Write(t, "csrc/op.cu", docsKernel)
	wantPhrases(t, et.Run(t, ".", "bash", "-euc", commands), "1 of 1 source for gfx942", "for gfx90a and gfx1100", `"version": "2.1.0"`)
	et.Write(t, "csrc/op.cu", texture)
	buildSays(t, "check csrc", exitFound, finding)

	host := toolchain.Host{Env: map[string]string{"HOME": "~"}}
	wantPhrases(t, strings.Join(strings.Fields(strings.ReplaceAll(install, `\`, "")), " "), strings.Join(host.HeadersCommand(), " "))
}

func TestBuildPage(t *testing.T) {
	activateTorch(t)
	et.Program(t, "clang++-22")
	t.Setenv("ROCM_HOME", filepath.Dir(filepath.Dir(et.Program(t, "hipcc"))))
	t.Setenv("TORCH_CUDA_ARCH_LIST", "9.0")
	dir := t.TempDir()
	et.WriteFiles(t, dir, "kernel.cu", docsKernel, "ops.cpp", et.Extension("ops", "", "42"))
	follow(t, "build.md", dir)
	for file, mark := range map[string]string{
		"ops.so": "PyInit_ops", "libkernel.so": "amdhsa--gfx90a", "kernel.hipfb": "amdhsa--gfx1201", "kernel.fatbin": "\x50\xed\x55\xba",
	} {
		if !strings.Contains(string(et.Read(t, filepath.Join(dir, file))), mark) {
			t.Errorf("no %q in %s", mark, file)
		}
	}

	et.WriteFiles(t, dir, "gpuext.toml", snippets(t, "build.md", "toml")[0], "csrc/a.cpp", "", "csrc/gpu/b.cu", "")
	wantPhrases(t, et.Run(t, dir, "gpuext", "build", "-n"), "csrc/a.cpp", "csrc/gpu/b.cu", "--use_fast_math", "code=compute_90", "ops/_C.so")

	et.WriteFiles(t, dir, "CMakeLists.txt", "cmake_minimum_required(VERSION 3.20)\nproject(p CXX)\nadd_library(mylibrary SHARED kernel.cu)\n"+
		snippets(t, "build.md", "cmake")[0])
	et.Run(t, dir, "cmake", "-B", "cmake", "-DCMAKE_HIP_ARCHITECTURES=gfx90a")
	et.Run(t, dir, "cmake", "--build", "cmake")
	wantPhrases(t, string(et.Read(t, dir+"/cmake/libmylibrary.so")), "amdhsa--gfx90a")

	et.WriteFiles(t, dir, "setup.py", "from setuptools import Extension, setup\nextensions = [Extension('ops', ['ops.cpp', 'kernel.cu'])]\n"+
		snippets(t, "build.md", "python")[0], "setup.cfg", "[options]\npy_modules =\n")
	wantPhrases(t, et.Run(t, dir, "python", "setup.py", "build_ext"), "for cuda")
}

func TestWheelPage(t *testing.T) {
	putOnPath(t)
	dir := t.TempDir()
	et.Must(t, os.Symlink(et.Installed(t, "venv"), dir+"/.venv"))
	et.WriteFiles(t, dir, "k.cu", docsKernel)
	et.Run(t, dir, "gpuext", "build", "k.cu", "--device-only", "--arch", "gfx942", "--compiler", et.Program(t, "clang++-22"), "-o", "amd")
	et.Run(t, dir, "gpuext", "build", "k.cu", "--device-only", "--arch", "9.0", "--compiler", et.Program(t, "cuda/bin/nvcc"), "-o", "nvidia")
	et.Compile(t, dir, "gcc", "w/demo.so", et.Extension("demo", `asm(".section .rodata\n.incbin \"amd\"\n.incbin \"nvidia\"\n.text");`, "42"), "-shared")
	const name = "demo-1.0-cp39-abi3-linux_x86_64.whl"
	et.Write(t, dir+"/dist/"+name, string(et.Read(t, et.Pack(t, name, et.Files(t, dir+"/w")))))
	et.Compile(t, dir, "gcc", "libomp.so", "", "-shared")
	et.Compile(t, dir, "gcc", "libfoo.so", "", "-shared libomp.so")

	wantPhrases(t, follow(t, "wheel.md", dir), "sm_90, gfx942", "wrote wheelhouse/demo-")
	wantPhrases(t, et.Run(t, dir, "gpuext", "elf", "libfoo.so"), "libfoo-1.so", "libomp.so.5", "$ORIGIN/../lib:$ORIGIN")
}

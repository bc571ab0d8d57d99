package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
	"github.com/gornnt/rnnt/internal/gpuext/hipify"
)

const openCases = "internal/gpuext/hipify/testdata/cases/open"

// withoutROCm enters a folder on a machine that has clang and the CUDA build of PyTorch.
func withoutROCm(t *testing.T, dir string) {
	et.Program(t, "clang++-22")
	activateTorch(t)
	for _, name := range []string{"ROCM_HOME", "ROCM_PATH", "PYTORCH_ROCM_ARCH", "GPUEXT_ALLOW"} {
		t.Setenv(name, "")
	}
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	t.Chdir(dir)
}

// installHeaders puts ROCm 6.0's headers where the command that the check prints would.
func installHeaders(t *testing.T) {
	target := os.Getenv("XDG_CACHE_HOME") + "/gpuext/rocm"
	et.Must(t, os.MkdirAll(target, 0o777))
	et.Must(t, os.Symlink(et.Installed(t, "hipify/rocm6/tensorflow"), target+"/tensorflow"))
}

func TestCheckOpenCases(t *testing.T) {
	withoutROCm(t, copyFolder(t, openCases, "a $folder"))
	installHeaders(t)
	buildSays(t, "check include_order fragment dead_arm.cu unused_reduce.cu own_syncwarp.cu guarded_scan.cu", exitOK, "compiled 6 of 6 sources for gfx942, 0 findings")
	buildSays(t, "check fast_paths.cu", exitFound, "fast_paths.cu compiles", "1 finding")
	buildSays(t, "check func_attr.cu", exitFound, "func_attr.cu compiles", "has 65536 on gfx942")
	buildSays(t, "check two_errors.cu tex.cu ptx.cu", exitFound, "0 of 3 sources",
		"two_errors.cu:4:13: redefinition of 'ok' [compile-error]", "tex.cu:2:66: 'tex2D", "ptx.cu does not compile", "ptx.cu:1:49: invalid instruction")
}

func TestCheckReportsAtTheOriginalsPlaces(t *testing.T) {
	withoutROCm(t, t.TempDir())
	et.WriteFiles(t, ".", "src/k.cu", "#include <lib/é.cuh>\n__global__ void k(float *x) {\n  x[0] = __shfl_sync(~0u, x[1], warpSize) /* é */ + unknown;\n"+
		"  struct Empty {} e; __reduce_add_sync(~0u, 1); __stcs(x, e);\n}\n", "include/lib/é.cuh", "\n\ncudaStream_t s = nothing;\n")
	var findings []hipify.Finding
	et.Must(t, json.Unmarshal([]byte(buildSays(t, "check . --format json", exitFound, "0 of 1 source")), &findings))
	var got []string
	for _, f := range findings {
		f.Message = strings.Fields(f.Message)[0]
		got = append(got, f.Severity+" "+f.String())
	}
	// The last is inside a function of the prelude.
	want := "error include/lib/é.cuh:3:18: use [compile-error]\nerror src/k.cu:3:53: use [compile-error]\nerror src/k.cu:4:49: assigning [compile-error]"
	if strings.Join(got, "\n") != want {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), want)
	}
	if left, _ := filepath.Glob("*"); len(left) != 2 {
		t.Errorf("the check left %q", left)
	}
}

func TestCheckHasTheIncludePathOfABuild(t *testing.T) {
	withoutROCm(t, t.TempDir())
	et.WriteFiles(t, ".", "src/a.cpp", "#include <lib/a.h>", "include/lib/a.h", "")
	buildSays(t, "check src include", exitOK, "a build needs -I include")
	buildSays(t, "check src include -I src", exitFound, "'lib/a.h' file not found")
	buildSays(t, "check src -I include", exitOK)
}

func TestCheckAdvisesOnMissingHeaders(t *testing.T) {
	withoutROCm(t, t.TempDir())
	et.WriteFiles(t, ".", "a.cpp", "#include <mine.h>", "b.cpp", "#include <cudnn.h>")
	buildSays(t, "check .", exitFound, "'mine.h' file not found; name its folder with -I", "'cudnn.h' file not found [compile-error]", "MIOpen")
}

func TestCheckWithACUDABuildOfPyTorch(t *testing.T) {
	withoutROCm(t, t.TempDir())
	et.WriteFiles(t, ".", "gpuext.toml", "sources = ['*.cu']\narch = ['8.0']\ndefines = ['POWER=1']\n[rocm]\narch = ['gfx90a']",
		"k.cu", "#include <c10/cuda/CUDAMathCompat.h>\n#include <c10/util/Half.h>\n#include <cublas_v2.h>\n"+
			"__global__ void k(c10::Half *x) { *x = c10::cuda::compat::exp(float(POWER)); }")
	if _, err := os.Stat("/opt/rocm"); err != nil {
		buildSays(t, "check", exitError, "the check needs ROCm's hip/hip_fp16.h", "pip install --no-deps", os.Getenv("XDG_CACHE_HOME")+"/gpuext/rocm tensorflow-rocm==")
	}
	installHeaders(t)
	buildSays(t, "check", exitOK, "k.cu compiles with HIP", "for gfx90a")

	// PyTorch's own build translates the headers of its stable ABI in place.
	et.Write(t, "stable.cpp", "#include <cuda_runtime_api.h>\n#include <torch/csrc/stable/macros.h>\n"+
		"void f(void **stream) { aoti_torch_get_current_cuda_stream(0, stream); STD_CUDA_KERNEL_LAUNCH_CHECK(); }")
	buildSays(t, "check stable.cpp", exitOK, "stable.cpp compiles")
}

func TestCheckRefusals(t *testing.T) {
	withoutROCm(t, t.TempDir())
	et.WriteFiles(t, ".", "k.cu", "", "headers/a.h", "")
	for line, phrase := range map[string]string{
		"check":                            "no sources named",
		"check missing.cu":                 "missing.cu",
		"check headers":                    "only headers",
		"check k.cu --arch 8.0":            "no AMD architecture",
		"check k.cu --arch gfx999":         "install clang",
		"check k.cu --hip-headers headers": "headers has no hip/hip_version.h",
		"check k.cu --compiler true++":     "no program true++",
		"check k.cu --allow compile-error": "no rule",
		"check k.cu -I nowhere":            "no such folder",
		"check k.cu --cuda-arch 750":       "no compute capability",
		"check setup.py":                   "setup.py: no such file",
		"check setup.py k.cu":              "no other path",
		"check k.cu --format xml":          "text, json or sarif",
	} {
		buildSays(t, line, exitError, phrase)
	}
}

func TestWrongResultsFailTheBuild(t *testing.T) {
	withoutROCm(t, copyFolder(t, openCases, "p"))
	const line = "build empty_kernel.cu --device-only --arch gfx942 --compiler clang++-22 -o image"
	for range 2 {
		buildSays(t, line, exitFound, "empty_kernel.cu:2:5:", "--allow arch-guard", "GPUEXT_ALLOW=arch-guard")
	}
	if _, err := os.Stat("image"); err == nil {
		t.Error("the empty kernel was built")
	}
	buildSays(t, line+" --allow arch-guard", exitOK, "[arch-guard]", "built image")
	t.Setenv("GPUEXT_ALLOW", "mixed-warp-width,arch-guard")
	buildSays(t, line, exitOK, "up to date")
	t.Setenv("GPUEXT_ALLOW", "")
	twice := strings.Replace(line, "empty_kernel", "zero_fallback", 1)
	buildSays(t, twice+" --allow warp-edge", exitOK, "compute capability 9.0", "built image")
	buildSays(t, twice+" --cuda-arch 5.0", exitFound, "as for compute capability 5.0")
	buildSays(t, strings.Replace(line, "empty_kernel", "warp_lock", 1), exitOK, "[warp-spin]", "built image")
	buildSays(t, strings.Replace(line, "empty_kernel", "no_fuse", 1), exitOK, "built image")
	et.Write(t, "k.cu", "__global__ void k(int *x) { *x = warpSize; }")
	buildSays(t, strings.Replace(line, "empty_kernel", "k", 1)+" --native-warps", exitOK, "k.cu:1: note: k follows the wave's width")
	et.Write(t, "k.cu", "__global__ void k(int *x) { *x = __shfl_xor_sync(~0u, *x, WARP_SIZE / 2); }")
	buildSays(t, strings.Replace(line, "empty_kernel", "k", 1)+" -D WARP_SIZE=64", exitOK, "because of WARP_SIZE")
}

package hipify

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

const waveMain = `
#include <cstdio>
#include "lanes.hip"
#include "primitives.hip"
#include "native.hip"

// What a translator gets by widening the masks.
namespace widened {
#define __shfl_sync(mask, ...) __shfl(__VA_ARGS__)
#define __shfl_down_sync(mask, ...) __shfl_down(__VA_ARGS__)
#define __ballot_sync(mask, ...) __ballot(__VA_ARGS__)
#include "lanes.cu"
}

int main() {
  for (auto kernel : {sums, widened::sums}) {
    float x[64], sum[2], first[2];
    unsigned votes[2];
    for (int i = 0; i < 64; i++) x[i] = i;
    wave::launch(64, [&] { kernel(x, sum, first, votes); });
    printf("sum %g %g first %g %g votes %x %x\n", sum[0], sum[1], first[0], first[1], votes[0], votes[1]);
  }
  unsigned failed[112] = {}, any = 0;
  wave::launch(112, [&] { primitives(failed); });
  for (unsigned f : failed) any |= f;
  printf("failed %x\n", any);
  int sum[2] = {}, count[2] = {}, whole[2] = {};
  wave::launch(64, [&] { native(sum, count, whole); });
  printf("sum %d %d odd %d %d whole %d %d\n", sum[0], sum[1], count[0], count[1], whole[0], whole[1]);
}
`

func translateKernels(t *testing.T) string {
	files := map[string]string{"main.cpp": waveMain, "lanes.cu": readFile(t, "testdata/cases/lanes.cu")}
	for _, name := range []string{"cases/lanes", "wave/primitives", "wave/native"} {
		out := translate(t, name+".cu", readFile(t, "testdata", name+".cu"), Options{NativeWarps: name == "wave/native"})
		equal(t, name, brief(out.Findings), "")
		files[filepath.Base(name)+".hip"] = string(out.Text)
	}
	return writeFiles(t, t.TempDir(), files)
}

func TestKernelsRunAtBothWidths(t *testing.T) {
	const right = "sum 496 1520 first 0 32 votes 0 ffffff00"
	for lanes, want := range map[int][]string{
		32: {right, right, "failed 0", "sum 496 1520 odd 16 16 whole 496 1520"},
		64: {right, "sum 496 1520 first 0 0 votes 0 0", "failed 0", "sum 2016 0 odd 32 0 whole 2016 0"},
	} {
		t.Run(fmt.Sprint(lanes), func(t *testing.T) {
			t.Parallel()
			dir := translateKernels(t)
			binary := filepath.Join(dir, "run")
			mustRun(t, et.Program(t, "g++"), "-std=c++17", "-Wall", "-Werror", "-Itestdata/wave", fmt.Sprint("-DWAVE=", lanes), dir+"/main.cpp", "-o", binary)
			equal(t, "results", mustRun(t, binary), strings.Join(want, "\n")+"\n")
		})
	}
}

// hipcc compiles for a card with 64 lanes and one with 32.
func hipcc(t *testing.T, source string, flags ...string) {
	mustRun(t, et.Program(t, "hipcc"), append(flags, "-std=c++17", "--offload-arch=gfx90a", "--offload-arch=gfx1030", "-c", source, "-o", os.DevNull)...)
}

func TestKernelsCompileForAMD(t *testing.T) {
	t.Parallel()
	dir := translateKernels(t)
	const overloads = `#define T 1
#define F 2
#include <cuda_fp16.h>
struct Half { __half h; __device__ Half(__half h) : h(h) {} };
__device__ Half __shfl_up_sync(const unsigned mask, const Half v, const unsigned n) { return __shfl_up_sync(mask, v.h, n); }
__device__ Half __shfl_sync(const unsigned mask, const Half v, const int lane) { return __shfl_sync(mask, v.h, lane); }
__global__ void halves(Half *x, __half2 *y) { *x = __shfl_up_sync(~0u, *x, 1), *y = __shfl_xor_sync(~0u, *y, 1); }
`
	writeFiles(t, dir, map[string]string{
		"audio-cuda.h":  "",
		"includes.hip":  string(translate(t, "includes.cu", readFile(t, "testdata/cases/includes.cu")+"\nstatic_assert(__LINE__ == 6, \"\");", Options{}).Text),
		"launches.hip":  string(translate(t, "launches.cu", readFile(t, "testdata/cases/launches.cu")+"\nstatic_assert(__LINE__ == 10, \"\");", Options{}).Text),
		"overloads.cuh": string(translate(t, "overloads.cuh", overloads[strings.Index(overloads, "#include"):], Options{}).Text),
		"all.hip": `#include "launches.hip"
#include "includes.hip"
` + overloads[:strings.Index(overloads, "#include")] + `#include "overloads.cuh"
#include "lanes.hip"
#include "primitives.hip"
#include "native.hip"
`})
	hipcc(t, dir+"/all.hip", "-Werror")
}

// The newest headers to be had, whose own _sync functions refuse 32-bit masks and whose warpSize is no constant.
func TestKernelsCompileWithHIP7(t *testing.T) {
	t.Parallel()
	dir := writeFiles(t, translateKernels(t), map[string]string{"all.hip": "#include \"lanes.hip\"\n#include \"primitives.hip\"\n#include \"native.hip\"\n"})
	args := clangHIP(t, et.Installed(t, "venv/lib/python3*/site-packages/triton/backends/amd/include"))
	mustRun(t, args[0], append(args[1:], "--offload-arch=gfx942", "--offload-arch=gfx1201", "-Wall", "-Werror", "-fsyntax-only", dir+"/all.hip")...)
}

// clangHIP returns a command that compiles device code against the HIP headers in a folder.
func clangHIP(t *testing.T, headers string) []string {
	clang := et.Program(t, "clang++-22")
	wrappers := filepath.Join(strings.TrimSpace(mustRun(t, clang, "-print-resource-dir")), "include", "cuda_wrappers")
	return []string{clang, "-x", "hip", "-std=c++17", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-D__HIP_PLATFORM_AMD__",
		"-isystem", wrappers, "-isystem", headers, "-include", "__clang_hip_runtime_wrapper.h"}
}

func TestLibrariesCompileWithROCm6(t *testing.T) {
	t.Parallel()
	out := translate(t, "libraries.cu", readFile(t, "testdata/libraries.cu"), Options{})
	equal(t, "findings", brief(out.Findings), "")
	dir := writeFiles(t, t.TempDir(), map[string]string{"libraries.hip": string(out.Text)})
	args := clangHIP(t, et.Installed(t, "hipify/rocm6/include"))
	mustRun(t, args[0], append(args[1:], "--offload-arch=gfx90a", "-D__AMDGCN_WAVEFRONT_SIZE=64", "-DHIPBLAS_V2", "-fsyntax-only", dir+"/libraries.hip")...)
}

func TestTheLossPassesCheck(t *testing.T) {
	const kernels = "../../gpu/kernels"
	if found, _ := filepath.Glob(kernels + "/*.cu"); len(found) == 0 {
		t.Skip("no kernels in " + kernels)
	}
	for _, finding := range tree(t, Options{KeepROCmArms: true}, kernels).Findings {
		t.Error(finding)
	}
}

package hipify

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

const openCases = "testdata/cases/open"

func severities(findings []Finding) string {
	var parts []string
	for _, f := range findings {
		parts = append(parts, fmt.Sprintf("%d:%s:%s", f.Line, f.Rule, f.Severity))
	}
	return strings.Join(parts, " ")
}

func TestFindingsOfOpenCases(t *testing.T) {
	want := map[string]string{
		"barrier_per_warp.cu": "4:warp-barrier:warning 5:warp-barrier:warning",
		"fast_paths.cu":       "15:version-guard:warning",
		"ptx.cu":              "1:inline-ptx:warning",
		"empty_kernel.cu":     "2:arch-guard:error",
		"warp_lock.cu":        "4:warp-spin:warning",
		"capability.cu":       "5:compute-capability:warning 5:compute-capability:warning",
		"dlopen.cpp":          "3:loaded-name:warning 3:loaded-name:warning",
		"func_attr.cu":        "3:shared-memory:warning",
		"tex.cu":              "2:texture:warning",
	}
	for _, keepArms := range []bool{false, true} {
		plan := tree(t, Options{KeepNames: true, KeepROCmArms: keepArms}, openCases)
		equal(t, "files", len(plan.Files), 31)
		for _, file := range plan.Files {
			equal(t, file.Name, severities(file.Findings), want[file.Name])
		}
		equal(t, "the project's own __stcg", output(t, plan, "fragment/body.cuh"), readFile(t, openCases, "fragment/body.cuh"))
	}
	for arch, want := range map[string]string{"gfx90a": "3:shared-memory", "gfx942": "3:shared-memory 2:texture", "gfx950": "2:texture", "gfx1153": "3:shared-memory", "gfx1250": "2:texture"} {
		equal(t, arch, brief(tree(t, Options{Archs: []string{arch}}, openCases+"/func_attr.cu", openCases+"/tex.cu").Findings), want)
	}
}

func TestOpenCasesRunAtBothWidths(t *testing.T) {
	t.Parallel()
	files := map[string]string{"supplied.hip": string(translate(t, "supplied.cu", readFile(t, "testdata/wave/supplied.cu"), Options{}).Text), "main.cpp": `
#include <cstdio>
#include "shadowed.hip"
#include "block32_warpsize.hip"
#include "scan_last.hip"
#include "lane_bit.hip"
#include "supplied.hip"
int main() {
  float x[64], ones[128], sum = 0, row = 0;
  int keep[64], rank[64], total = 0, failed = 0;
  for (int i = 0; i < 128; i++) x[i / 2] = i / 2, ones[i] = keep[i / 2] = 1;
  wave::launch(64, [&] { sums2(x, &sum); });
  wave::launch(32, [&] { row_sum(ones, &row, 128); });
  wave::launch(64, [&] { totals(keep, &total); });
  wave::launch(64, [&] { rank_of(keep, rank); });
  wave::launch(64, [&] { failed |= reductions(); });
  printf("%g %g %d %d %x %x\n", sum, row, total, rank[40], failed, accesses());
}`}
	for _, name := range []string{"shadowed", "block32_warpsize", "scan_last", "lane_bit"} {
		text, _, _ := strings.Cut(string(translate(t, name+".cu", readFile(t, openCases, name+".cu"), Options{}).Text), "void run(")
		files[name+".hip"] = text
	}
	dir := writeFiles(t, t.TempDir(), files)
	for _, lanes := range []string{"32", "64"} {
		mustRun(t, et.Program(t, "g++"), "-std=c++17", "-fsanitize=shift", "-fno-sanitize-recover", "-Itestdata/wave", "-DWAVE="+lanes, dir+"/main.cpp", "-o", dir+"/run")
		equal(t, lanes, mustRun(t, dir+"/run"), "2016 128 64 8 0 0\n")
	}
}

// Each of these once built into other results than CUDA's, or was refused though it is right.
func TestGuardedAndPortedCasesGiveCUDAsResults(t *testing.T) {
	t.Parallel()
	const main = `#include <cstdio>
%s
int main() {
  float x[64], y[64] = {};
  int in[64], any[2];
  unsigned out[2];
  for (int i = 0; i < 64; i++) x[i] = i, in[i] = i >= 60;
  wave::launch(64, [&] { %s; });
  printf("%%g %%g", (double)%s);
}`
	for name, c := range map[string]struct{ call, shown, want string }{
		"emptied_by_macro": {"twice(x)", "x[1], x[63]", "2 126"},
		"zero_fallback":    {"twice(x, y)", "y[1], y[63]", "2 126"},
		"fast_paths":       {"copy(x, y)", "y[1], y[63]", "1 63"},
		"mbcnt_lane":       {"k(x, y)", "y[0], y[1]", "496 1520"},
		"hand_arm":         {"first_of_warp(x)", "x[31], x[63]", "0 32"},
		"cub_votes":        {"votes(in, out, any)", "(out[0] + any[0]), (double)(out[1] >> 28) + any[1]", "0 16"},
		"guarded_scan":     {"scan(x)", "x[31], x[63]", "496 1520"},
	} {
		text := string(translate(t, name+".cu", readFile(t, openCases, name+".cu"), Options{}).Text)
		text = regexp.MustCompile(`(?s)(void run|int allocate)\(.*|#include <hipcub[^>]*>`).ReplaceAllString(text, "")
		// The model has blocks of one dimension.
		text = strings.NewReplacer("(blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + ", "", "d <= threadIdx.x", "d <= threadIdx.x % 32").Replace(text)
		dir := writeFiles(t, t.TempDir(), map[string]string{"main.cpp": fmt.Sprintf(main, text, c.call, c.shown)})
		mustRun(t, et.Program(t, "g++"), "-std=c++17", "-Itestdata/wave", "-DWAVE=64", "-DUSE_ROCM", "-D__HIP_DEVICE_COMPILE__", dir+"/main.cpp", "-o", dir+"/run")
		equal(t, name, mustRun(t, dir+"/run"), c.want)
	}
}

// Two lanes share each word, and every sum is compared with the rounded sum of floats.
func TestAtomicAddOfHalves(t *testing.T) {
	t.Parallel()
	dir := writeFiles(t, t.TempDir(), map[string]string{"main.cpp": string(translate(t, "main.cu", `
#include <cstdio>
struct __half { _Float16 x; };
struct alignas(4) __half2 { _Float16 x, y; };
struct __nv_bfloat16 { unsigned short x; };
int main() {
  alignas(4) __half h[3] = {{1}, {2}, {3}};
  __half2 pair = {1, 2};
  alignas(4) __nv_bfloat16 b[2] = {{0x3f80}, {0x3f81}};
  float before = atomicAdd(h + 1, {0.5}).x;
  atomicAdd(h, {4}), atomicAdd(&pair, {10, 20});
  atomicAdd(b, {0x3b80}), atomicAdd(b + 1, {0x3b80});  // half of the last place, so both round to even
  printf("%g %g %g %g %g %g %x %x", before, (float)h[0].x, (float)h[1].x, (float)h[2].x, (float)pair.x, (float)pair.y, b[0].x, b[1].x);
}`, Options{}).Text)})
	mustRun(t, et.Program(t, "clang++-22"), "-std=c++17", "-w", "-Itestdata/wave", "-DWAVE=64", dir+"/main.cpp", "-o", dir+"/run")
	equal(t, "sums", mustRun(t, dir+"/run"), "2 5 2.5 3 11 22 3f80 3f82")
}

// The roots go through float64. Every significand is tried, for an even and an odd exponent.
func TestRootsAreRoundedCorrectly(t *testing.T) {
	t.Parallel()
	dir := writeFiles(t, t.TempDir(), map[string]string{"main.cpp": string(translate(t, "main.cu", `
#include <cstdio>
int main() {
  int wrong = 0;
  for (float x = 1; x < 4; x = nextafterf(x, 4))
    wrong += __fsqrt_rn(x) != (float)sqrtl(x) || __frsqrt_rn(x) != (float)(1 / sqrtl(x)) || __frcp_rn(x) != 1 / x || __fdiv_rn(3, x) != 3 / x;
  printf("%d", wrong);
}`, Options{}).Text)})
	mustRun(t, et.Program(t, "g++"), "-std=c++17", "-O1", "-Itestdata/wave", "-DWAVE=64", dir+"/main.cpp", "-o", dir+"/run")
	equal(t, "wrongly rounded", mustRun(t, dir+"/run"), "0")
}

// Even flags that allow everything leave two roundings, and a root that is refined in float64.
func TestRoundedIntrinsicsAreNotFused(t *testing.T) {
	t.Parallel()
	src := readFile(t, openCases, "no_fuse.cu")
	dir := writeFiles(t, t.TempDir(), map[string]string{
		"ours.hip": string(translate(t, "no_fuse.cu", src, Options{}).Text), "plain.hip": "#include <hip/hip_runtime.h>\n" + src,
	})
	for name, want := range map[string]string{"ours": "v_mul_f32 v_add_f32 v_rsq_f64", "plain": "v_fmac_f32 v_sqrt_f32"} {
		assembly := mustRun(t, et.Program(t, "hipcc"), "-std=c++17", "-O3", "-ffp-contract=fast", "-fno-hip-fp32-correctly-rounded-divide-sqrt",
			"--offload-arch=gfx90a", "--cuda-device-only", "-S", "-o", "-", filepath.Join(dir, name+".hip"))
		equal(t, name, strings.Join(regexp.MustCompile(`v_(mul|add|fma|fmac|sqrt)_f32|v_rsq_f64`).FindAllString(assembly, -1), " "), want)
	}
}

func TestSuppliesCompileWithROCm6(t *testing.T) {
	t.Parallel()
	out := translate(t, "a.cu", `#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;
template <class T, int N> __global__ void k(T *x, __half2 *h, float4 *v) {
  auto tile = cg::tiled_partition<N>(cg::this_thread_block());
  cg::thread_block_tile<32> warp = cg::tiled_partition<32>(cg::this_thread_block());
  x[0] = cg::reduce(tile, x[0], cg::plus<T>()) + reduce(warp, x[1], cg::greater<T>()) + cg::reduce(cg::coalesced_threads(), x[2], [](T a, T b) { return a * b; });
  __stcg(h, ::__hadd2_rn(__ldcv(h), __ldcs(h)));
  atomicAdd(h, h[1]), atomicAdd((__half *)h, __float2half(1));
  __stwt(v, __ldcg(v + 1));
  __stcs(x, __dmul_rn(__ldlu(x), 2));
}
__global__ void b(nv_bfloat16 *x, nv_bfloat162 *y, float *f) {
  x[0] = __ldg(x + 1), x[2] = __ldcg(x + 3), atomicAdd(x, x[1]), atomicAdd(y, y[1]), atomicAdd(f, 1);
  y[0] = __ldg(y + 1), y[2] = __floats2bfloat162_rn(__ldg(f), 2), y[3] = __float2bfloat162_rn(f[1]);
}
int run(cudaFuncAttributes *a, int n) {
  cudaFuncSetAttribute(k<float, 16>, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 16);
  cudaFuncSetAttribute(n < 2 ? k<float, 8> : k<float, 4>, cudaFuncAttributeMaxDynamicSharedMemorySize, n);
  cudaFuncGetAttributes(a, &k<double, 32>);
  return cudaDeviceGetAttribute(&n, cudaDevAttrWarpSize, 0);
}`, Options{})
	equal(t, "findings", brief(out.Findings), "")
	dir := writeFiles(t, t.TempDir(), map[string]string{"a.hip": string(out.Text)})
	args := clangHIP(t, et.Installed(t, "hipify/rocm6/include"))
	assembly := mustRun(t, args[0], append(args[1:], "--offload-arch=gfx90a", "-D__AMDGCN_WAVEFRONT_SIZE=64", "-O1", "-S", "-o", "-", dir+"/a.hip")...)
	if !regexp.MustCompile(`load_dwordx4 .* glc`).MatchString(assembly) {
		t.Error("__ldcg of a float4 is not one load that passes the cache")
	}
}

var suppliedSamples = map[string]sample{
	"loads":                 {text: "«__stcg|gpuext_stcg»(p, «__ldcs|gpuext_ldcs»(q) + __ldg(q));"},
	"ported":                {text: "#ifdef USE_ROCM\n__device__ float __ldcs(const float *p);\n#endif\nx = __ldcs(p);"},
	"qualifier macro":       {text: "#ifdef «__CUDA_ARCH__|__HIPCC__»\n#define BOTH __host__ __device__\n#else\n#define BOTH\n#endif"},
	"qualifier":             {text: "#if defined(«__CUDA_ARCH__|__HIPCC__»)\n__host__ __device__\n#endif\nint f();"},
	"more than a qualifier": {text: "#ifdef «__CUDA_ARCH__|__HIP_DEVICE_COMPILE__»\n#define BOTH __device__\n#define FAST 1\n#endif"},
	"reduce":                {text: "#include <«cooperative_groups/reduce.h|hip/hip_cooperative_groups.h»>"},
	"casts": {text: "«cudaFuncSetCacheConfig|hipFuncSetCacheConfig»(«|(const void *)»k<A, B>, c); «cudaFuncSetAttribute|hipFuncSetAttribute»((void *)k, a, 1);\n" +
		"«cudaFuncGetAttributes|hipFuncGetAttributes»(&a, «|(const void *)»&k);\n" +
		"«cudaLaunchKernel|hipLaunchKernel»(n < 2 ? «|(const void *)»k<1, 2> : n < 4 ? «|(const void *)»k<3, 4> : «|(const void *)»k<5, 6>, g, b, a, 0, s);"},
}

func TestOwnLoadTemplateIsNotRivalled(t *testing.T) {
	for own, want := range map[string]bool{"": true, "template <class T> __device__ T __ldg(const T *p);": false} {
		out := translate(t, "a.cu", own+"nv_bfloat16 x = __ldg(p);", Options{})
		equal(t, own, strings.Contains(string(out.Text), "gpuext_bfloat<"), want)
	}
}

func TestMinThatAMacroNamesKeepsItsType(t *testing.T) {
	equal(t, "supplied", strings.Contains(string(translate(t, "a.cu", "#define LEAST min\n", Options{}).Text), "GPUEXT_HOST_MIN_MAX"), true)
}

func TestSupplies(t *testing.T) { checkSamples(t, Options{}, suppliedSamples) }

var runtimeSamples = map[string]sample{
	"lock of each thread": {text: "__global__ void k() { while (atomicCAS(lock, 0, 1) != 0); }", findings: "1:warp-spin"},
	"lock of each warp":   {text: "__global__ void k() { if (threadIdx.x % " + is32 + " == 0) { do {} while (atomicExch(lock, 1)); } }", findings: "1:warp-spin"},
	"second warp":         {text: "__global__ void k() { if (threadIdx.x < 32) *flag = 1; else while (!*flag) __threadfence(); }", findings: "1:warp-spin"},
	"lock of each block":  {text: "__global__ void k() { if (threadIdx.x == 0) while (atomicCAS(lock, 0, 1)) {} }"},
	"earlier block":       {text: "__global__ void k() { if (threadIdx.x / 32) f(); if (blockIdx.x) do {} while (atomicAdd(lock, 0) < n); }"},
	"work in a loop":      {text: "__global__ void k() { if (threadIdx.x / 32) { do { old = atomicCAS(p, old, f(old)); } while (old != seen); while (*p++); } }"},
	"capability":          {text: "auto *d = at::cuda::getCurrentDeviceProperties();\nf(d->major);\nf(version.major);", findings: "2:compute-capability"},
	"strings":             {text: "puts(\"no libcuda.so here\"); puts(\"cuInit\");\nconst char *name = \"/usr/lib/libnvrtc.so.12\";", findings: "2:loaded-name"},
	"shared memory": {text: "#define KB 1024\nconst int big = (3 << 5) * KB, small = 64 * KB;\n" + strings.NewReplacer("F(", "f(«cudaFuncAttributeMaxDynamicSharedMemorySize|hipFuncAttributeMaxDynamicSharedMemorySize», ").
		Replace("F(big);\nF(small);\nF(unknown * big);\nF(4 + 16 * KB * sizeof(float));"), findings: "3:shared-memory 6:shared-memory"},
	"own syncwarp":       {text: "#ifdef __HIP__\n__device__ void «__syncwarp|gpuext_replaced_syncwarp»() {}\n__device__ void f() { «__syncwarp|gpuext_warp_syncwarp»(); }\n#endif"},
	"barrier of a block": {text: "__global__ void k() { if (threadIdx.x / 32) f(); __syncthreads(); if (blockIdx.x) __syncthreads(); }"},
}

func TestRuntimeFindings(t *testing.T) { checkSamples(t, Options{}, runtimeSamples) }

func TestPreludeOfAFragmentGoesToItsIncluder(t *testing.T) {
	dir := writeFiles(t, t.TempDir(), map[string]string{"k.cu": "__global__ void k() {\n#include \"body.inc\"\n}\n", "body.inc": "x = __ldcs(p);\n"})
	plan := tree(t, Options{KeepNames: true}, dir)
	equal(t, "fragment", output(t, plan, "body.inc"), "x = gpuext_ldcs(p);\n")
	equal(t, "definitions in the includer", strings.Count(output(t, plan, "k.cu"), "gpuext_ldcs("), 1)
}

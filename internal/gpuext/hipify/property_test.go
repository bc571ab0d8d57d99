package hipify

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

// A kernelMaker writes small kernels from the common idioms of warps. All are right on NVIDIA, however they spell 32.
type kernelMaker struct {
	*rand.Rand
	sizes  []string // the spellings of a warp's size that this kernel mixes
	byHand bool     // its warp functions have an arm for ROCm, which drops _sync and the mask
}

func (m kernelMaker) pick(choices ...string) string { return choices[m.IntN(len(choices))] }

// sized picks one of the spellings with W for a name of the size, or one of the literal ones if the kernel has those.
func (m kernelMaker) sized(named []string, literal ...string) string {
	size := m.pick(m.sizes...)
	if size == "32" && len(literal) > 0 && m.IntN(4) > 0 {
		return m.pick(literal...)
	}
	return strings.ReplaceAll(m.pick(named...), "W", size)
}

// call spells a statement in which @ is a warp function.
func (m kernelMaker) call(statement, function, arguments string) string {
	cuda := strings.ReplaceAll(statement, "@", fmt.Sprintf("__%s_sync(%s, %s)", function, m.pick("0xffffffff", "~0u", "-1"), arguments))
	if !m.byHand {
		return cuda
	}
	return fmt.Sprintf("\n#ifdef USE_ROCM\n%s\n#else\n%s\n#endif\n", strings.ReplaceAll(statement, "@", "__"+function+"("+arguments+")"), cuda)
}

// step returns statements that update v, in which every lane's value matters.
func (m kernelMaker) step() string {
	last := m.sized([]string{"W - 1"}, "31")
	switch m.IntN(9) {
	case 0:
		loop := m.sized([]string{"int d = W / 2; d > 0; d /= 2) {", "int d = W >> 1; d; d >>= 1) {", "int d = 1; d < W; d *= 2) {"},
			"int d = 16; d > 0; d >>= 1) {", "int i = 0; i < 5; i++) { int d = 1 << i;", "int i = 4; i >= 0; i--) { int d = 1 << i;", "int d = 1; d <= 16; d <<= 1) {")
		return "for (" + loop + m.call("v += @;", m.pick("shfl_xor", "shfl_down"), "v, d") + "}"
	case 1:
		loop := m.sized([]string{"int d = 1; d < W; d *= 2) {"}, "int i = 0; i < 5; i++) { int d = 1 << i;")
		return "for (" + loop + m.call("int u = @;", "shfl_up", "v, d") + "if (me >= d) v += u; }"
	case 2:
		return m.call("v += @;", "shfl", "v, "+m.pick("0", last))
	case 3:
		return "if (me == " + last + ") v += 1000;"
	case 4:
		return "{" + m.call(m.pick("unsigned", "auto")+" votes = @;", "ballot", "v & 1") + m.pick("v += __popc(votes);", "v += __popcll(votes & ((1u << me) - 1));", "v += __ffs(votes);") + "}"
	case 5:
		return m.call("v += @;", m.pick("any", "all"), "v % 40 != 1")
	case 6:
		return m.call("v += @ == 0xffffffff;", "ballot", "v >= 0")
	case 7:
		return "{ unsigned votes[1];" + m.call("votes[0] = @;", "ballot", "v & 2") + "v += votes[0] % 1000; }"
	}
	return "for (int i = me; i < 100; i += " + m.sized([]string{"W"}) + ") v += i;"
}

func (m kernelMaker) kernel() string {
	lane := "int me = " + m.sized([]string{"threadIdx.x % W", "threadIdx.x & (W - 1)"}, "threadIdx.x & 31", "threadIdx.x & 0x1f") + ";\n"
	if m.byHand && m.IntN(3) == 0 {
		number := m.pick("__lane_id()", "__builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0))")
		lane = "\n#ifdef USE_ROCM\nint me = " + number + ";\n#else\nint me = threadIdx.x % warpSize;\n#endif\n"
	}
	helper := "__device__ int helper(int v) {\n" + lane + m.step() + "\nreturn v + me;\n}\n"
	return helper + "__global__ void kernel(int *out) {\n" + lane + "int v = threadIdx.x * 7 % 13;\n" + m.step() + "\n" + m.pick("v = helper(v);", m.step()) +
		"\nout[threadIdx.x] = v + me + " + m.sized([]string{"threadIdx.x / W"}, "(threadIdx.x >> 5)") + ";\n}\n" +
		m.pick("", "inline int warps(int threads, int warpSize) { return threads / warpSize; }\n")
}

// TestGeneratedKernels runs each original as CUDA would, and its translation on waves of 64 lanes.
// The two must agree, or the translation must have an error. The exception is a kernel with a portable constant or
// a ROCm arm and no 32 in it: its answer is meant to follow the wave, and it must be listed as doing so.
func TestGeneratedKernels(t *testing.T) {
	t.Parallel()
	count := 240
	if et.Slow() {
		count = 2400
	}
	const asCUDA = `#include <hip/hip_runtime.h>
#define __shfl_sync(mask, ...) __shfl(__VA_ARGS__)
#define __shfl_up_sync(mask, ...) __shfl_up(__VA_ARGS__)
#define __shfl_down_sync(mask, ...) __shfl_down(__VA_ARGS__)
#define __shfl_xor_sync(mask, ...) __shfl_xor(__VA_ARGS__)
#define __ballot_sync(mask, p) (unsigned)__ballot(p)
#define __any_sync(mask, p) __any(p)
#define __all_sync(mask, p) __all(p)
`
	const common = `#include <hip/hip_runtime.h>
#include <cstdio>
#define C10_WARP_SIZE WAVE
inline int __any(int p) { return __ballot(p) != 0; }
inline int __all(int p) { return __ballot(!p) == 0; }
void run(void (*kernel)(int *)) {
  int out[64];
  wave::launch(64, [&] { kernel(out); });
  for (int v : out) printf("%d ", v);
  puts("");
}
`
	random := rand.New(rand.NewPCG(18, 64))
	var originals, translations, preludes, calls string
	var outputs []Output
	for n := range count {
		sizes := [][]string{{"warpSize"}, {"warpSize", "32"}, {"warpSize", "32", "kLanes"}, {"32"}, {"C10_WARP_SIZE", "32"}, {"C10_WARP_SIZE", "warpSize", "kLanes"}}[n%6]
		src := "constexpr int kLanes = 32;\n" + kernelMaker{random, sizes, n%5 == 0}.kernel()
		out := translate(t, "k.cu", src, Options{})
		outputs = append(outputs, out)
		if plain := n%6 < 4 && n%5 != 0; plain && (len(out.Findings) > 0 || len(out.Native) > 0) {
			t.Errorf("plain CUDA has findings %v or notes %v:\n%s", out.Findings, out.Native, src)
		}
		if errs := errorsOf(out.Findings); len(errs) > 0 && !strings.Contains(src, "__ballot(") {
			t.Errorf("shuffles and C10_WARP_SIZE can be kept to 32 lanes, but there are errors %v:\n%s", errs, src)
		}
		preludes += strings.TrimSuffix(string(out.Text), body(out))
		originals += fmt.Sprintf("namespace k%d {\n%s}\n", n, src)
		translations += fmt.Sprintf("namespace k%d {\n%s}\n", n, body(out))
		calls += fmt.Sprintf("run(k%d::kernel);\n", n)
	}
	main := "int main() {\n" + calls + "}\n"
	want := runOnWaves(t, common+asCUDA+originals+main, "-DWAVE=32")
	got := runOnWaves(t, common+preludes+translations+main, "-DWAVE=64", "-DUSE_ROCM")
	narrow := runOnWaves(t, common+preludes+translations+main, "-DWAVE=32", "-DUSE_ROCM")
	kinds := map[string]int{}
	for n, out := range outputs {
		switch {
		case narrow[n] != want[n]:
			t.Errorf("wrong on waves of 32 lanes:\n%s\n got %s\nwant %s", out.Original, narrow[n], want[n])
		case got[n] == want[n]:
			kinds["the same"]++
		case len(errorsOf(out.Findings)) > 0:
			kinds["an error"]++
		case len(out.Native) > 0 && !countsOn32(string(out.Original), out.Native):
			kinds["portable"]++
		default:
			t.Errorf("wrong in silence:\n%s\n got %s\nwant %s", out.Original, got[n], want[n])
		}
	}
	t.Log(kinds)
}

// runOnWaves compiles a program against the model of HIP's waves, and returns the lines that it prints.
func runOnWaves(t *testing.T, text string, flags ...string) []string {
	dir := writeFiles(t, t.TempDir(), map[string]string{"main.cpp": text})
	mustRun(t, et.Program(t, "g++"), append(flags, "-std=c++17", "-w", "-Itestdata/wave", dir+"/main.cpp", "-o", dir+"/run")...)
	return strings.Split(mustRun(t, dir+"/run"), "\n")
}

// countsOn32 reports, by the generator's own words, whether the code that the kernel runs has 32 built into it.
func countsOn32(src string, native []NativeFunction) bool {
	start := "__device__"
	if !strings.Contains(src, "= helper(") {
		start = "__global__"
	}
	code := src[strings.Index(src, start):]
	hasKernel := slices.ContainsFunc(native, func(f NativeFunction) bool { return f.Name == "kernel" })
	return !hasKernel || slices.ContainsFunc([]string{"32", "31", "0x1f", "16", " 5", "= 4", "kLanes", "unsigned votes", "__popc(", "__ffs(", "1u <<", "== 0xf"},
		func(word string) bool { return strings.Contains(code, word) })
}

package hipify

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

func errorsOf(findings []Finding) (errs []Finding) {
	for _, f := range findings {
		if f.Severity == Error {
			errs = append(errs, f)
		}
	}
	return errs
}

// In these, "|" is a line break, ARCH is __CUDA_ARCH__, and PTX is a statement that only NVIDIA compiles.
func TestChoiceOfCard(t *testing.T) {
	const lowered = "#if ARCH >= 800|PTX|#else|*y = *x;|#endif|"
	spell := strings.NewReplacer("||", "||", "|", "\n", "_ARCH_", "_ARCH_", "_ARCH|", "_ARCH\n", "ARCH", "__CUDA_ARCH__", "PTX", `asm("ld.f32 %0, [%1];" : "=f"(*y) : "l"(x));`)
	for _, c := range []struct{ before, body, want string }{
		{"", "#if ARCH >= 700|*y = *x;|#else|assert(0);|#endif", "900"},
		{"", "#if ARCH >= 800 && ARCH < 900|*y = *x;|#endif", "800"},
		{"", "#if ARCH / 100 >= 10|*y = *x;|#endif", "1200"},
		{"", lowered, "750"},
		{"", "#if ARCH >= 610|*y = __dp4a(*x, 1, 0);|#else|*y = *x;|#endif", "600"},
		{"", "#if ARCH >= 200|PTX|#else|*y = *x;|#endif", "0"},
		{"#if ARCH >= 900|#include <cuda/barrier>|#endif|", "", "800"},
		{"#if ARCH > 860|#error too new|#endif|", "", "800"},
		{"#if defined(ARCH) && (ARCH < 600 || CUDA_VERSION < 8000)|double atomicAdd(double *, double);|#endif|", "", "0"},
		{"", "#if defined(USE_ROCM) || ARCH < 700|slow(x);|#else|PTX|#endif|#if ARCH >= 700|a(x);|#else|b(x);|#endif", "0"},
		{"__device__ inline void fast(float *x, float *y) { PTX }|", "#if ARCH >= 800|fast(x, y);|#else|*y = *x;|#endif", "750"},
		{"__device__ inline void fast(float *x, float *y) {|#if ARCH >= 800|PTX|#endif|}|", "#if ARCH >= 800|fast(x, y);|#else|*y = *x;|#endif", "750"},

		// A fast path, and then the code for every card.
		{"", "#if ARCH >= 800|if (aligned(x)) { PTX return; }|#endif|*y = *x;", "750"},
		{"", "#if ARCH >= 800|if (aligned(x)) { PTX } else|#endif|{ *y = *x; }", "750"},
		{"", "bool done = false;|#if ARCH >= 800|PTX done = true;|#endif|if (!done) *y = *x;", "750"},
		{"", "int status = 1;|#if ARCH >= 800|PTX status = fast(x);|#endif|if (status != 0) { status = slow(x, y); }", "750"},
		{"", "int i = 0;|#if ARCH >= 800|for (; i < n - 3; i += 4) { PTX }|#endif|for (; i < n; i++) y[i] = x[i];", "750"},
		{"", "#if ARCH >= 700|__nanosleep(8);|#endif|*y = *x;", "600"},
		{"", lowered + "#if ARCH >= 800|const int tile = kLarge;|#else|const int tile = 64;|#endif", "750"},
		{"", "#if CUDA_VERSION >= 11000|k<<<1, 1>>>(x);|#else|TORCH_CHECK(false, \"needs CUDA 11\");|#endif", "0"},
		{"", "#if ARCH % 100 == 0 && (ARCH >> 2 ^ 1) > 1|PTX|#else|*y = *x;|#endif", "750"},
		{"", lowered + "#if ARCH >= 800|asm(\"cp.async.commit_group;\"); asm volatile(\"cp.async.wait_group 0;\");|#endif", "750"},
		{"", lowered + "#if ARCH >= 800|__pipeline_commit(); __pipeline_wait_prior(0);|#endif", "750"},
		{"", "switch (n) {|#if CUDA_VERSION >= 6000|case __nanosleep: return \"b\";|#endif|}", "0"},
		{"#define BELOW(n) (ARCH < n * 10)|", lowered + "#if BELOW(80)|*y += *x;|#endif", "750"},

		// Work is left out.
		{"", "int status = 0;|#if ARCH >= 800|PTX status = fast(x);|#endif|if (status != 0) report(x);", "750 3:arch-guard"},
		{"", "bool ok = true;|#if ARCH >= 800|PTX ok = fast(x);|#endif|if (!ok) report(x);", "750 3:arch-guard"},
		{"", "float sum = 1;|#if ARCH >= 800|PTX sum = fast(x);|#endif|if (sum != 0) *y = *x / sum;", "750 3:arch-guard"},
		{"", "#if ARCH >= 800|PTX|#else|*y = static_cast<scalar>(0);|#endif", "750 2:arch-guard"},
		{"", "#if ARCH >= 800|PTX|#else|memset(y, 0, n);|#endif", "750 2:arch-guard"},
		{"", "#if ARCH >= 800|PTX return *y;|#else|float r = 0; return r;|#endif", "750 2:arch-guard"},
		{"#define NEW|#if ARCH < 800|#undef NEW|#endif|", "#ifdef NEW|PTX|#endif", "750 6:arch-guard"},
		{"#define FROM(a, b) (CUDA_VERSION >= a * 1000 + b * 10)|", "#if FROM(11, 2)|PTX|#endif", "0 3:version-guard"},
		{"", "#if defined(__NVCC__) || defined(__CUDA__)|*y = *x;|#endif", "0 2:version-guard"},
		{"", "#if ARCH >= 800|PTX|#else|UNUSED(x); (void)y;|#endif", "750 2:arch-guard"},
		{"", "#if ARCH >= 800|PTX|#else|int i = threadIdx.x; if (i < n) y[i] = 0.f;|#endif", "750 2:arch-guard"},
		{"#define NEW (CUDA_VERSION >= 11000)|", "#if NEW|PTX|#endif", "0 3:version-guard"},
		{"", "#if ARCH >= 800|PTX|#endif", "750 2:arch-guard"},
		{"", "#if ARCH >= 800|PTX|#else|MY_UNSUPPORTED_ARCH|#endif", "750 2:arch-guard"},
		{"", "#if ARCH >= 800|PTX|#else|*y = __float2half(0.f);|#endif", "750 2:arch-guard"},
		{"", "#if ARCH >= 800|PTX return;|#endif|assert(false);", "750 2:arch-guard"},
		{"", "#if ARCH >= 800|PTX|#endif|*y += 1;", "750 2:arch-guard"},
		{"", lowered + "#if ARCH < 800|return;|#endif|*y += *x;", "750 7:arch-guard"},
		{"", lowered + "#if AT_LEAST(ARCH, 800)|*y += *x;|#endif", "750 7:arch-guard"},
		{"#if ARCH < 800|void k() {}|#else|void k() { PTX }|#endif|", "", "750 1:arch-guard"},
		{"#if ARCH >= 800|#define NEW(...) __VA_ARGS__|#else|#define NEW(...)|#endif|", lowered + "NEW(*y += *x;)", "750 12:arch-guard"},
		{"#if ARCH >= 800|#define NEW|#endif|", "#ifdef NEW|PTX|#endif", "750 5:arch-guard"},
		{"#ifdef ARCH|constexpr int arch = ARCH;|#else|constexpr int arch = 0;|#endif|", "if constexpr (arch >= 800) { PTX }", "750 7:arch-guard"},
		{"", "#ifdef __CUDA_ARCH_FEAT_SM90_ALL|PTX|#endif", "0 2:arch-guard"},
		{"", "#ifdef ARCH|PTX|#endif", "0 2:arch-guard"},
		{"", "#if CUDA_VERSION >= 11000|__nv_fp8_e4m3 v; k<<<1, 1>>>(v);|#endif", "0 2:version-guard"},
		{"", "#if defined(CUDA_VERSION) && CUDA_VERSION >= 11000|PTX|#else|*y = 0;|#endif", "0 2:version-guard"},
	} {
		out := translate(t, "a.cu", spell.Replace(c.before+"__global__ void f(float *x, float *y) {|"+c.body+"|}"), Options{})
		equal(t, c.before+c.body, strings.TrimSpace(fmt.Sprint(out.CUDAArch, " ", brief(errorsOf(out.Findings)))), c.want)
	}
}

func TestEachSourceHasItsOwnCard(t *testing.T) {
	dir := writeFiles(t, t.TempDir(), map[string]string{
		"new.h":  "#if __CUDA_ARCH__ >= 800\n#define NEW\n#endif\n",
		"ptx.h":  "__device__ void g() { asm(\"exit;\"); }\n",
		"one.cu": "#include \"new.h\"\n#ifdef NEW\n#include \"ptx.h\"\n#endif\n",
		"two.cu": "#include \"new.h\"\n__global__ void k(int *x) {\n#ifdef NEW\n++*x;\n#endif\n}\n",
	})
	plan := tree(t, Options{KeepNames: true}, dir)
	equal(t, "findings", brief(plan.Findings), "")
	for name, want := range map[string]string{"one.cu": "750", "two.cu": "900"} {
		equal(t, name, strings.Contains(output(t, plan, name), "#define "+archMacro+" "+want), true)
	}
	equal(t, "with a card named", severities(tree(t, Options{CUDAArch: 700}, dir).Findings), "3:arch-guard:error")
}

func TestToolkitIsAssumedInEveryFileOrNone(t *testing.T) {
	const layout = "#if CUDART_VERSION >= 11000\nint more;\n#endif\n"
	dir := writeFiles(t, t.TempDir(), map[string]string{"host.cpp": layout, "k.cu": "void run() {\n#if CUDA_VERSION >= 11000\nk<<<1, 1>>>();\n#endif\n}\n"})
	plan := tree(t, Options{KeepNames: true}, dir)
	equal(t, "findings", brief(plan.Findings), "")
	equal(t, "assumptions", fmt.Sprint(plan.Assumptions), "["+assumptions[hasToolkit]+"]")
	for _, name := range []string{"host.cpp", "k.cu"} {
		text := output(t, plan, name)
		equal(t, name, strings.Contains(text, "#define GPUEXT_CUDA_VERSION 12090") && strings.Contains(text, "#if GPUEXT_CUDA_VERSION >= 11000"), true)
	}
	equal(t, "where the rule is allowed", output(t, tree(t, Options{KeepNames: true, Allow: []string{ruleVersionGuard}}, dir), "host.cpp"), layout)
	equal(t, "where no work is left out", output(t, tree(t, Options{KeepNames: true}, dir+"/host.cpp"), "host.cpp"), layout)
}

// A guardMaker writes kernels whose steps stand behind tests of NVIDIA's architecture and version.
type guardMaker struct {
	kernelMaker
	head       string // what comes before the kernel
	names      int
	needsPTX   bool // some arm has what ROCm lacks
	incomplete bool // some step is left out on old cards
}

// step returns statements that add a multiple of v to v on a recent card.
func (m *guardMaker) step() string {
	m.names++
	name, n := fmt.Sprint("NAME", m.names), 2+m.IntN(5)
	arch := m.pick("530", "700", "750", "800", "900")
	test := m.pick("__CUDA_ARCH__ >= "+arch, "defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= "+arch, "!defined(__CUDA_ARCH__) || !(__CUDA_ARCH__ < "+arch+")", "CUDART_VERSION >= 11020")
	plain, fast := fmt.Sprintf("v * %d + 1", n), fmt.Sprintf("1 + %d * v", n)
	if m.IntN(3) == 0 {
		fast, m.needsPTX = fmt.Sprintf("__dp4a(v, %d, 1)", n), true
	}
	slow := plain
	if m.IntN(3) == 0 {
		slow, m.incomplete = m.pick("", "0", "int(0)"), true
	}
	statement := func(format, value string) string {
		if value == "" {
			return ""
		}
		return fmt.Sprintf(format, value)
	}
	guard := func(then, otherwise string) string {
		return m.pick("\n#if "+test+"\n"+then+"\n#else\n"+otherwise+"\n#endif\n", "\n#if !("+test+")\n"+otherwise+"\n#else\n"+then+"\n#endif\n")
	}
	then, otherwise := statement("v = %s;", fast), statement("v = %s;", slow)
	switch m.IntN(6) {
	case 0:
		m.head += guard("#define "+name+"(v) "+then, "#define "+name+"(v) "+otherwise)
		return name + "(v)\n"
	case 1:
		m.head += guard("#define "+name, "")
		return "\n#ifdef " + name + "\n" + then + "\n#else\n" + otherwise + "\n#endif\n"
	case 2:
		m.head += guard("constexpr bool "+name+" = true;", "constexpr bool "+name+" = false;")
		return "if (" + name + ") {" + then + "} else {" + otherwise + "}\n"
	case 3:
		last := m.pick("assert(false); return 0;", "return {};")
		if slow != "" {
			last = statement("return %s;", slow)
		}
		m.head += "__device__ inline int " + name + "(int v) {\n#if " + test + "\n" + m.pick("", "if (v >= 0) ") + statement("return %s;", fast) + "\n#endif\n" + last + "\n}\n"
		return "v = " + name + "(v);\n"
	}
	return guard(then, otherwise)
}

// TestGeneratedGuards runs each original as a recent NVIDIA card would, and its translation on waves of 64 lanes.
// They must agree unless there is an error, and there may be one only if no card's arms do all the work on ROCm.
func TestGeneratedGuards(t *testing.T) {
	t.Parallel()
	count := 200
	if et.Slow() {
		count = 2000
	}
	const common = `#include <hip/hip_runtime.h>
#include <cstdio>
#define assert(x)
bool lacking;
void run(void (*kernel)(int *)) {
  int out[4];
  lacking = false;
  wave::launch(4, [&] { kernel(out); });
  lacking ? puts("lacking") : printf("%d %d\n", out[0], out[3]);
}
`
	m := guardMaker{kernelMaker: kernelMaker{Rand: rand.New(rand.NewPCG(27, 800))}}
	var originals, translations, calls string
	var outputs []Output
	var portable []bool
	for n := range count {
		m = guardMaker{kernelMaker: m.kernelMaker, names: m.names}
		steps := m.step() + m.step() + m.step()
		src := m.head + "__global__ void kernel(int *out) {\nint v = threadIdx.x + 1;\n" + steps + "out[threadIdx.x] = v;\n}\n"
		out := translate(t, "k.cu", src, Options{})
		outputs, portable = append(outputs, out), append(portable, !m.incomplete || !m.needsPTX)
		originals += fmt.Sprintf("namespace k%d {\n%s}\n", n, src)
		translations += fmt.Sprintf("%snamespace k%d {\n%s}\n#undef GPUEXT_CARD\n#undef %s\n#undef GPUEXT_TOOLKIT\n#undef %s\n", strings.TrimSuffix(string(out.Text), body(out)), n, body(out), archMacro, toolkitMacro)
		calls += fmt.Sprintf("run(k%d::kernel);\n", n)
	}
	main := "int main() {\n" + calls + "}\n"
	want := runOnWaves(t, common+originals+main, "-DWAVE=32", "-D__CUDA_ARCH__=900", "-DCUDART_VERSION=12090", "-D__dp4a(a,b,c)=a*b+c")
	got := runOnWaves(t, common+translations+main, "-DWAVE=64", "-D__HIP_DEVICE_COMPILE__", "-D__dp4a(a,b,c)=(lacking=true)")
	refused := 0
	for n, out := range outputs {
		// A compiler would refuse a kernel that calls __dp4a.
		if len(errorsOf(out.Findings)) > 0 || got[n] == "lacking" && strings.Contains(brief(out.Findings), ruleNoCounterpart) {
			if refused++; portable[n] {
				t.Errorf("refused, with %v:\n%s", out.Findings, out.Original)
			}
		} else if got[n] != want[n] {
			t.Errorf("wrong in silence, as %d:\n%s\n got %s\nwant %s", out.CUDAArch, out.Original, got[n], want[n])
		}
	}
	t.Logf("%d of %d are refused", refused, count)
}

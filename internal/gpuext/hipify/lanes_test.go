package hipify

import (
	"path/filepath"
	"strings"
	"testing"
)

const (
	warpShuffle = "«__shfl_down_sync|gpuext_warp_shfl_down_sync»"
	waveShuffle = "«__shfl_down_sync|gpuext_wave_shfl_down_sync»"
)

func reduction(bound, shuffle string) string {
	return "__device__ int sum(int v) { for (int s = " + bound + "; s; s /= 2) v += " + shuffle + "(~0u, v, s); return v; }\n"
}

// forEach puts a line for each vendor behind a guard, which makes five lines.
func forEach(rocm, cuda string) string {
	return "#ifdef USE_ROCM\n" + rocm + "\n#else\n" + cuda + "\n#endif\n"
}

// laneSamples are translated with NativeWarps, under which warpSize is a portable name like C10_WARP_SIZE.
var laneSamples = map[string]sample{
	"literal":                 {text: reduction("16", warpShuffle)},
	"own 32":                  {text: "#define WARP_SIZE 32\n" + reduction("WARP_SIZE / 2", warpShuffle)},
	"own warpSize":            {text: "constexpr int warpSize = 32;\nint a[warpSize];\n" + reduction("warpSize / 2", warpShuffle)},
	"warpSize":                {text: reduction("warpSize / 2", waveShuffle)},
	"PyTorch's":               {text: "constexpr int kHalf = C10_WARP_SIZE / 2;\n" + reduction("kHalf", waveShuffle)},
	"own 64":                  {text: "#ifdef USE_ROCM\n#define W 64\n#else\n#define W 32\n#endif\n" + reduction("W / 2", waveShuffle)},
	"default 32":              {text: "#ifdef __HIP__\n#define WARP (64)\n#endif\n#ifndef WARP\n#define WARP 32\n#endif\n" + reduction("WARP / 2", waveShuffle)},
	"by card":                 {text: "#if defined(__gfx90a__)\nconstexpr int N = 64;\n#else\nconstexpr int N = 32;\n#endif\n" + reduction("N / 2", waveShuffle)},
	"function":                {text: "constexpr int warp_size() {\n#ifdef USE_ROCM\nreturn 64;\n#else\nreturn 32;\n#endif\n}\n" + reduction("warp_size() / 2", waveShuffle)},
	"in braces":               {text: forEach("constexpr int kWarpSize{64};", "constexpr int kWarpSize{32};") + reduction("kWarpSize / 2", waveShuffle)},
	"in parentheses":          {text: forEach("constexpr int W = (64);", "constexpr int W = 32;") + reduction("W / 2", waveShuffle)},
	"last lane":               {text: forEach("#define LANE_MASK 63", "#define LANE_MASK 31") + reduction("(LANE_MASK + 1) / 2", waveShuffle)},
	"logarithm":               {text: forEach("constexpr int kLogWarp = 6;", "constexpr int kLogWarp = 5;") + reduction("1 << (kLogWarp - 1)", waveShuffle)},
	"another 6":               {text: forEach("constexpr int kWarps = 6;", "constexpr int kWarps = 8;") + reduction("kWarps", warpShuffle)},
	"from a flag":             {text: "#ifdef USE_ROCM\nconstexpr int hw_warp_size = GIVEN;\n#else\nconstexpr int hw_warp_size = 32;\n#endif\n" + reduction("hw_warp_size / 2", waveShuffle)},
	"from a library":          {text: "#ifdef USE_ROCM\nconstexpr int kWarpSize = lib::lanes();\n#endif\n" + reduction("kWarpSize / 2", waveShuffle)},
	"32 on ROCm too":          {text: "#define N 32\n#ifdef USE_ROCM\n#define WARP_SIZE N\n#endif\n" + reduction("WARP_SIZE / 2", warpShuffle)},
	"another 64":              {text: "#ifdef USE_ROCM\n#define BLOCK 64\n#else\n#define BLOCK 128\n#endif\nint f() { return BLOCK; }\n" + reduction("16", warpShuffle)},
	"unused":                  {text: "#define LANES warpSize\nint f() { return prop.warpSize; }\n" + reduction("16", warpShuffle)},
	"macro":                   {text: "#define DOWN " + waveShuffle + "\n" + reduction("warpSize / 2", "DOWN")},
	"old names":               {text: "int f() { return «__shfl|gpuext_warp_shfl»(v, 0) + «__any|gpuext_warp_any»(p) + __all + tile.__ballot(1); }"},
	"HIP's names":             {text: "#include <hip/hip_runtime.h>\nint f() { return __shfl(v, 0) + __ballot(p); }"},
	"CUB":                     {text: "«cub|hipcub»::WarpReduce<Pair<int, int>«|, 32»> a; «cub|hipcub»::WarpScan<int, 8> b;"},
	"CUB at the wave's width": {text: "void k() { «cub|hipcub»::WarpReduce<int> a(t[threadIdx.x / warpSize]); }"},
	"CUB's other classes": {text: "«cub|hipcub»::WarpMergeSort<int, (N > 4)«|, 32»> a; «cub|hipcub»::WarpExchange<int, 4, 16> b;\n" +
		"«cub|hipcub»::WarpLoad<int, 4«|, hipcub::WARP_LOAD_DIRECT, 32»> c; «cub|hipcub»::WarpStore<int, 4, How«|, 32»> d;"},
	"CUB by an alias":   {text: "namespace c = «cub|hipcub»;\nvoid k() { c::WarpReduce<int> a(t[threadIdx.x / 32]); }", findings: "2:mixed-warp-width"},
	"hipCUB as CUB":     {text: "#ifdef USE_ROCM\nnamespace cub = hipcub;\n#endif\nvoid k() { cub::WarpReduce<int> a(t[threadIdx.x / 32]); }", findings: "4:mixed-warp-width"},
	"hipCUB opened":     {text: "#ifdef USE_ROCM\nusing namespace ::hipcub;\n#endif\nvoid k() { WarpReduce<int> a(t[threadIdx.x / 32]); }", findings: "4:mixed-warp-width"},
	"CUB's lane":        {text: "void k() { if («cub|hipcub»::LaneId() == 0)\nout[threadIdx.x / 32] = v; }", findings: "2:mixed-warp-width"},
	"CUB opened":        {text: "using namespace «cub|hipcub»;\nvoid k() { WarpReduce<int> a(t[threadIdx.x / 32]); }", findings: "2:mixed-warp-width"},
	"CUB with a width":  {text: "using namespace «cub|hipcub»;\nvoid k() { WarpReduce<int, 32> a(t[threadIdx.x / 32]); }"},
	"not CUB's":         {text: "void k() { WarpReduce<int> a(t[threadIdx.x / 32], LaneId(), WARP_BALLOT(p)); }"},
	"PyTorch's shuffle": {text: "void k(at::Half v) { out[threadIdx.x / 32] = WARP_SHFL(v, 0«|, 32»); }"},
	"PyTorch's ballot":  {text: "void k(at::Half v) { out[threadIdx.x / 32] = WARP_BALLOT(v); }", findings: "1:mixed-warp-width"},
	"PyTorch's at 32":   {text: "void k(at::Half v) { out[threadIdx.x / 32] = WARP_SHFL(v, 0, 32) + WARP_SHFL_XOR(v, 1); }"},
	"mask narrowed later": {text: "void k() { const auto m = «__ballot_sync|gpuext_wave_ballot_sync»(~0u, p[warpSize]);\nn = __popc(x);\nn = __popc(m & x); }",
		findings: "3:mixed-warp-width"},
	"mixed in a function": {text: "__global__ void k() {\nint lane = threadIdx.x & 0x1f;\nfor (int s = warpSize / 2; s; s /= 2) v += " + waveShuffle + "(~0u, v, s);\n}",
		findings: "2:mixed-warp-width"},
	"mixed by a call": {text: reduction("16", warpShuffle) + "__global__ void k() {\nif (threadIdx.x % warpSize == 0) out = sum(v);\n}", findings: "3:mixed-warp-width"},
	"apart in a file": {text: reduction("warpSize / 2", waveShuffle) + "__global__ void k() { v += " + warpShuffle + "(~0u, v, 16); }"},
	"mixed by a parameter": {text: "template <class T, int N = 32>\n" + reduction("N / 2", warpShuffle) + "__global__ void k() { out[threadIdx.x / warpSize] = sum<int>(v); }",
		findings: "3:mixed-warp-width"},
	"narrow mask":       {text: "void k() { int lane = threadIdx.x % warpSize;\nunsigned m = «__ballot_sync|gpuext_wave_ballot_sync»(~0u, p); }", findings: "2:mixed-warp-width"},
	"unrolled for both": {text: "void k() { if (warpSize == 64) v += " + waveShuffle + "(~0u, v, 32); v += " + waveShuffle + "(~0u, v, 16); }"},
}

const (
	is32       = "«warpSize|32»"
	portable   = "__global__ void wide() { out[threadIdx.x / C10_WARP_SIZE] = v; }\n"
	shuffleArm = "#ifdef USE_ROCM\n#define DOWN(v, n) __shfl_down(v, n)\n#define FIRST(v) __shfl(v, 0)\n#endif\n"
)

// keptTo32 is shuffleArm, with one of its shuffles given 32 lanes.
func keptTo32(name string) string {
	return strings.Replace(shuffleArm, "__"+name+"(", "«__"+name+"|gpuext_warp_"+name+"»(", 1)
}

var warpSizeSamples = map[string]sample{
	"with the shuffles": {text: reduction(is32+" / 2", warpShuffle)},
	"through a macro":   {text: "#define W " + is32 + "\n" + reduction("W / 2", warpShuffle)},
	"global scope":      {text: "int f() { return«::| »" + is32 + " + my::warpSize; }"},
	"properties": {text: "int f(«cudaDeviceProp|hipDeviceProp_t» *p) { if (n) «|((void)»p[i]«.warpSize|, 32)»; return n / «|((void)»at::cuda::getCurrentDeviceProperties()«->warpSize|, 32)»; }\n" +
		"void g() { f(«|((void)»(*p)«.warpSize|, 32)»); p.warpSize = 1; }"},
	"attribute": {text: "void f() { «cudaDeviceGetAttribute|gpuext_warp_attribute»(&n, «cudaDevAttrWarpSize|hipDeviceAttributeWarpSize», 0);\n" +
		"«cudaDeviceGetAttribute|hipDeviceGetAttribute»(&n, «cudaDevAttrClockRate|hipDeviceAttributeClockRate», 0); }"},

	"parameter": {text: "int a(int warpSize); int b() { return " + is32 + "; } int c(const int &warpSize) { return warpSize; } int d() { return " + is32 + "; }"},
	"block":     {text: "void f() { x = " + is32 + "; { int n, warpSize; g(warpSize); } for (int warpSize = 1; warpSize < 4;) g(warpSize); y = " + is32 + "; }"},
	"template":  {text: "template <int warpSize> int f() { return warpSize; } int g() { return " + is32 + "; }\n#define F(warpSize) warpSize"},
	"member": {text: "struct S { int f() { return warpSize; } int warpSize; }; int S::g() { return warpSize; }\n" +
		"int h(S s, «cudaDeviceProp|hipDeviceProp_t» p) { return s.warpSize + «|((void)»p«.warpSize|, 32)» + " + is32 + "; }"},
	"namespace": {text: "namespace a { constexpr int warpSize = 32; } int f() { return " + is32 + "; }"},
	"namespace's own": {text: "namespace a::b { const int warpSize = 16; int f() { return warpSize; } } extern \"C\" { int g() { return " + is32 + " + a::b::warpSize; } }\n" +
		"namespace a { namespace b { int h() { return warpSize; } } int i() { return " + is32 + "; } } int a::b::j() { return warpSize; }\n" +
		"int k() { using b::warpSize; return warpSize; }"},
	"attribute passed on": {text: "int f() { return ask(«cudaDevAttrWarpSize|hipDeviceAttributeWarpSize»); }", findings: "1:mixed-warp-width"},
	"local width":         {text: "int f() { const int W = C10_WARP_SIZE; return W; }\n__global__ void k(int W) { x[threadIdx.x % 32] = " + warpShuffle + "(~0u, W, 1); }"},
	"hidden width":        {text: "constexpr int W = C10_WARP_SIZE;\n__global__ void k(int W) { x[threadIdx.x % 32] = " + warpShuffle + "(~0u, W, 1); }"},
	"hidden missing":      {text: "void f() { int __nanosleep = 1; }\nvoid g() { __nanosleep(1); }", findings: "1:no-counterpart 2:no-counterpart"},

	"beside a portable kernel": {text: portable + "__global__ void k() { out[threadIdx.x / " + is32 + "] = " + warpShuffle + "(~0u, v, 1); }"},
	"called by one":            {text: reduction("warpSize / 2", waveShuffle) + "__global__ void k() { out[threadIdx.x / C10_WARP_SIZE] = sum(v); }"},
	"launching one":            {text: portable + "void run() { wide<<<1, 4 * prop.warpSize>>>(); }"},
	"launching one by a macro": {text: portable + "#define GO wide<<<1, n>>>()\nvoid run() { int n = prop.warpSize; GO; }"},
	"launched at the wave's":   {text: "__global__ void k() { i += warpSize; }\nvoid run() { k<<<1, at::cuda::warp_size()>>>(); }"},
	"launched beside one":      {text: portable + "__global__ void k() { i += " + is32 + "; }\nvoid run() { wide<<<1, 256>>>(); k<<<1, 32>>>(); }"},
	"host far from its kernel": {text: portable + "int threads() { return prop.warpSize; }"},
	"host between two kinds": {text: portable + "__global__ void k() { i += " + is32 + "; }\nint threads() { return «|((void)»prop«.warpSize|, 32)»; }",
		findings: "3:mixed-warp-width"},
	"launched with a portable class": {text: "struct Scan { int a[C10_WARP_SIZE]; };\n__global__ void k() { if (threadIdx.x % 32) f(); }\nvoid run() { k<<<1, 64, sizeof(Scan)>>>(); }"},
	"functor of a portable kernel":   {text: "struct Op { __device__ int f(int v) { return " + waveShuffle + "(~0u, v, 1); } };\ntemplate <class T> " + portable + "void run() { wide<Op><<<1, 256>>>(); }"},
	"member outside its class":       {text: "__device__ int S::down(int v, int s) { return " + waveShuffle + "(~0u, v, s); }\n__global__ void k(S s) { v = s.down(v, C10_WARP_SIZE / 2); }"},
	"typedef":                        {text: "typedef «cub|hipcub»::WarpReduce<int> Reduce;\n__global__ void k() { Reduce(t[threadIdx.x / C10_WARP_SIZE]).Sum(v); }"},
	"coalesced group":                {text: "__global__ void k() { n[threadIdx.x / 32] = cg::coalesced_threads().size(); }", findings: "1:mixed-warp-width"},
	"any coalesced group":            {text: "__global__ void k() { atomicAdd(n, cg::coalesced_threads().size()); }"},
	"in a string":                    {text: "auto a = R\"(v += __shfl_down_sync(~0u, v, 16);)\";\nauto b = \"threadIdx.x % warpSize\";\nauto c = \"warpSize: %d; use __shfl_sync() instead\";", findings: "1:mixed-warp-width 2:mixed-warp-width"},
	"narrow launch":                  {text: portable + "void run() { dim3 block(32, 4);\nwide<<<f(1, 2), block>>>(); }", findings: "3:mixed-warp-width"},
	"PyTorch's reduction":            {text: "__global__ void k() { out[threadIdx.x / warpSize] = at::native::cuda_utils::WarpReduceSum(v); }"},
	"PyTorch's shift":                {text: "__global__ void k(at::Half v) { out[threadIdx.x / " + is32 + "] = WARP_SHFL_DOWN(v, 1«|, 32»); }"},

	"guarded":                {text: "__global__ void k() {\n#ifdef USE_ROCM\nf();\n#endif\nx[warpSize] = " + waveShuffle + "(~0u, v, 1); }"},
	"guarded, but for 32":    {text: "__global__ void k() {\n#ifdef USE_ROCM\nf();\n#endif\nif (threadIdx.x == 31) x[" + is32 + "] = 1; }"},
	"guard elsewhere":        {text: "#ifdef USE_ROCM\nint f();\n#endif\n__global__ void k() { x[" + is32 + "] = 1; }"},
	"written for HIP":        {text: "#include <hip/hip_runtime.h>\n__global__ void k() { x[warpSize] = 1; }"},
	"arm at the wave's":      {text: shuffleArm + "__global__ void k() { for (int s = warpSize / 2; s; s /= 2) v += DOWN(v, s); }"},
	"arm's shift":            {text: keptTo32("shfl_down") + "__global__ void k() { for (int s = 16; s; s /= 2) v += DOWN(v, s); }"},
	"arm's broadcast":        {text: keptTo32("shfl") + "__global__ void k() { x[threadIdx.x / 32] = FIRST(v); }"},
	"arm in a narrow block":  {text: keptTo32("shfl") + "__global__ void k() { x[" + is32 + "] = FIRST(v); }\nvoid run() { k<<<1, dim3(32, 2)>>>(); }"},
	"arm shared with 32":     {text: keptTo32("shfl") + "__global__ void a() { x[" + is32 + "] = FIRST(v); }\n__global__ void b() { x[threadIdx.x / 32] = FIRST(v); }"},
	"arm shared with 64":     {text: shuffleArm + "__global__ void a() { x[C10_WARP_SIZE] = DOWN(v, 1); }\n__global__ void b() { x[threadIdx.x / 32] = DOWN(v, 1); }", findings: "2:mixed-warp-width"},
	"arm with a step of 32":  {text: "__global__ void k() {\n#ifdef USE_ROCM\nv += __shfl_down(v, 32);\n#endif\nx[threadIdx.x / 32] = v; }", findings: "5:mixed-warp-width"},
	"arm's half by its lane": {text: "__global__ void k() {\n#ifdef USE_ROCM\nint lane = __lane_id(), h = lane / 32;\n#endif\nx[threadIdx.x / 32] = h; }", findings: "3:mixed-warp-width"},
	"arm's count of lanes":   {text: "__global__ void k() {\n#ifdef USE_ROCM\nn = __builtin_amdgcn_mbcnt_hi(hi, __builtin_amdgcn_mbcnt_lo(lo, 0));\n#endif\nx[threadIdx.x / 32] = n; }", findings: "5:mixed-warp-width"},
	"CUB's vote by an alias": {text: "namespace c = «cub|hipcub»;\n__global__ void k() { x[threadIdx.x / 32] = c::WARP_ANY(p, ~0u); }", findings: "2:mixed-warp-width"},
	"arm's ballot":           {text: "__device__ void f() {\n#ifdef USE_ROCM\nunsigned m = __ballot(p);\n#endif\n}", findings: "3:mixed-warp-width"},
	"arm's own half":         {text: "__device__ void f() {\n#ifdef USE_ROCM\nunsigned m = __ballot(p) >> (threadIdx.x & 32);\n#endif\nx[threadIdx.x / 32] = m; }"},
	"arm's lane":             {text: "__global__ void k() {\n#ifdef USE_ROCM\nint lane = «__lane_id()|(__lane_id() & 31)»;\n#endif\nx[threadIdx.x >> 5] = lane; }"},
	"arm's lane of 64":       {text: "__global__ void k() {\n" + forEach("int lane = threadIdx.x & 63;", "int lane = threadIdx.x & 31;") + "x[lane] = " + waveShuffle + "(~0u, v, 1); }"},
	"arm's warp of 64":       {text: "__global__ void k() {\n" + forEach("int warp = threadIdx.x >> 6;", "int warp = threadIdx.x >> 5;") + "x[warp] = " + waveShuffle + "(~0u, v, 1); }"},
	"arm's tile of 64":       {text: "__global__ void k() {\n" + forEach("int row = threadIdx.x / 64;", "int row = threadIdx.x / 16;") + "x[row] = " + warpShuffle + "(~0u, v, 1); }"},
	"arm with a width":       {text: "__global__ void k() {\n#ifdef USE_ROCM\nv = __shfl(v, 0, 32) + __shfl_xor(v, 1);\n#endif\nx[threadIdx.x / 32] = v; }"},
	"shim":                   {text: "#ifdef USE_ROCM\n#define __shfl_sync(m, v, n) «__shfl|gpuext_warp_shfl»(v, n)\n#endif\n__global__ void k() { x[threadIdx.x % 32] = __shfl_sync(~0u, v, 0); }"},
}

// asWritten keeps the errors that taking C10_WARP_SIZE to be 32 would remove.
var asWritten = Options{Allow: []string{ruleMixedWidth}}

func TestLanes(t *testing.T)    { checkSamples(t, Options{NativeWarps: true}, laneSamples) }
func TestWarpSize(t *testing.T) { checkSamples(t, asWritten, warpSizeSamples) }

func TestPortableWidthIsAssumedToBe32(t *testing.T) {
	const (
		size  = "«C10_WARP_SIZE|32»"
		split = "__global__ void k() { x[threadIdx.x / 32] = SIZE; }\n"
		sum   = "__global__ void sum(at::Half *s) { v = at::native::cuda_utils::BlockReduceSum(v, s); x[threadIdx.x % 32] = v; }\n"
	)
	kept, held := strings.Replace(split, "SIZE", "C10_WARP_SIZE", 1), strings.Replace(split, "SIZE", size, 1)
	checkSamples(t, Options{}, map[string]sample{
		"rows of 32 threads": {text: "__global__ void k() { for (int d = 1; d < " + size + "; d *= 2) { int u = «__shfl_up_sync|gpuext_warp_shfl_up_sync»(~0u, v, d); if (d <= threadIdx.x) v += u; } }\n" +
			"void run() { k<<<1, dim3(32, 2)>>>(); }"},
		"on the host too":         {text: held + "int threads() { return 4 * «at::cuda::warp_size(|int(32»); }"},
		"through a constant":      {text: "constexpr int W = " + size + ";\n" + strings.Replace(split, "SIZE", "W", 1)},
		"copied into a ROCm arm":  {text: held + "__global__ void c() {\n#ifdef USE_ROCM\nf(v, " + size + " - 1);\n#else\ng(v, C10_WARP_SIZE - 1);\n#endif\n}"},
		"no sign of 32":           {text: portable},
		"beside the wave's":       {text: kept + "__global__ void b(at::Half p) { *y = WARP_BALLOT(p); }", findings: "1:mixed-warp-width"},
		"compared in an #if":      {text: kept + "#if C10_WARP_SIZE == 64\n#define STEPS 6\n#endif", findings: "1:mixed-warp-width"},
		"beside PyTorch's scan":   {text: kept + "#include <ATen/«cuda|hip»/ScanUtils.cuh>", findings: "1:mixed-warp-width"},
		"beside a macro for ROCm": {text: kept + "#ifdef USE_ROCM\n#define ROWS (256 / C10_WARP_SIZE)\n#endif", findings: "1:mixed-warp-width"},

		// PyTorch's block reductions give 0 in a block that is smaller than a wave.
		"block of four warps": {text: sum + "void run() { sum<<<1, 128>>>(); }"},
		"block of one warp":   {text: sum + "void run() { sum<<<1, 32>>>(); }", findings: "2:mixed-warp-width"},
		"block of the width":  {text: sum + "void run() { sum<<<1, C10_WARP_SIZE>>>(); }", findings: "2:mixed-warp-width"},
	})
}

func TestTorchsReductionsNeedNoQualifier(t *testing.T) {
	const head = "#include <ATen/native/cuda/block_reduce.cuh>\nusing namespace at::native::cuda_utils;\n"
	for call, want := range map[string]string{
		"WarpReduceSum(v)": "3:mixed-warp-width", "WarpReduceMax<float>(v)": "3:mixed-warp-width", "WarpReduce(v, op)": "3:mixed-warp-width",
		"BlockReduceSum(v, s)": "4:mixed-warp-width", "BlockReduce(storage).Sum(v)": "",
	} {
		src := head + "__global__ void k() { x[threadIdx.x / 32] = " + call + "; }\nvoid run() { k<<<1, " + map[bool]string{true: "32", false: "64"}[call[0] == 'B'] + ">>>(); }"
		equal(t, call, brief(translate(t, "a.cu", src, Options{}).Findings), want)
	}
}

func TestWidthFromADefine(t *testing.T) {
	const fallback = "#ifndef WARP_SIZE\n#define WARP_SIZE 32\n#endif\n"
	for define, shuffle := range map[string]string{"WARP_SIZE=64": waveShuffle, "WARP_SIZE=32": warpShuffle, "BLOCK=64": warpShuffle} {
		text := reduction("WARP_SIZE / 2", shuffle)
		checkSamples(t, Options{Defines: []string{define}}, map[string]sample{define: {text: text}, define + " over a default": {text: fallback + text}})
	}
}

func TestLauncherOfTwoWidths(t *testing.T) {
	for value, want := range map[string]string{"v": "warning", "__shfl_sync(~0u, v, 0)": "error"} {
		src := "__global__ void k() { x[threadIdx.x / 32] = " + value + "; }\nvoid run() { k<<<1, 4 * C10_WARP_SIZE>>>(); }"
		equal(t, value, severities(translate(t, "a.cu", src, asWritten).Findings), "2:mixed-warp-width:"+want)
	}
}

func TestTileOf32IsNoWarp(t *testing.T) {
	for value, want := range map[string]string{"v": "warning", "__shfl_sync(~0u, v, 0)": "error"} {
		src := "#define PER_PIXEL 32\n__global__ void k() { x[threadIdx.x / PER_PIXEL + c * C10_WARP_SIZE] = " + value + "; }"
		equal(t, value, severities(translate(t, "a.cu", src, asWritten).Findings), "2:mixed-warp-width:"+want)
	}
}

func TestSignsOf32Lanes(t *testing.T) {
	const steps = "{ v += __shfl_xor_sync(~0u, v, s); s /= 2; }"
	for code, mixed := range map[string]bool{
		"n = (blockDim.x + 31) / 32;": true, "n = (threadIdx.x + base) % 32;": true, "n = threadIdx.x & ~31;": true, "n = (bits + 31) / 32;": false,
		"int s; s = 16; while (s) " + steps: true, "int s; s = 16; do " + steps + " while (s);": true, "int s; s = 16; for (; s;) " + steps: true,
		"n = __ballot_sync(~0u, p) == ALL;": true, "n = __ballot_sync(~0u, p) != ~0u;": true, "auto m = __ballot_sync(~0u, p); n = m == 0xffffffff;": true,
		"n = __ballot_sync(~0u, p) == ~0ull;": false, "n = __ballot_sync(~0u, p) == 0;": false,
	} {
		src := "#define ALL (0xFFFFFFFFu)\n__global__ void k() { x[C10_WARP_SIZE] = 0; " + code + " }"
		equal(t, code, brief(translate(t, "a.cu", src, asWritten).Findings), map[bool]string{true: "2:mixed-warp-width"}[mixed])
	}
}

func TestMaskOf64LanesShowsTheWave(t *testing.T) {
	const use = "__device__ bool all(int p) { return «__ballot_sync|gpuext_wave_ballot_sync»(FULL, p) == FULL; }"
	checkSamples(t, Options{}, map[string]sample{
		"macro":    {text: forEach("#define FULL 0xffffffffffffffffULL", "#define FULL 0xffffffff") + use},
		"constant": {text: forEach("constexpr auto FULL = ~0ull;", "constexpr auto FULL = ~0u;") + use},
	})
}

func TestMasksCutTo32Bits(t *testing.T) {
	const helpers = "#define VOTE(p) (__ballot_sync(~0u, p))\n__device__ auto vote(int p) { return VOTE(p); }\n"
	for _, ballot := range []string{"__ballot_sync(~0u, p)", "VOTE(p)", "vote(p)", "WARP_BALLOT(p)"} {
		for use, cut := range map[string]bool{
			"uint32_t m; m = @;": true, "narrow[w] |= @;": true, "*narrow = @ & wide[0];": true, "f((unsigned)@);": true,
			"f(static_cast<uint32_t>(@));": true, "f(__ffs(~@));": true, "return @;": true, "auto m = @; f(__popc(m));": true,
			"uint64_t m; m = @;": false, "wide[w] = @;": false, "unsigned long long int m = @;": false, "int n = __popcll(@);": false,
			"int any = @ != 0;": false, "int n = @ ? 1 : 2;": false, "unsigned high = @ >> 32;": false, "auto m = @; f(__popc(m >> 32));": false,
		} {
			src := helpers + "__device__ unsigned k(at::Half p, unsigned *__restrict__ narrow, uint64_t *wide) { int w = threadIdx.x / C10_WARP_SIZE; " + strings.ReplaceAll(use, "@", ballot) + " }"
			equal(t, src, brief(translate(t, "a.cu", src, asWritten).Findings), map[bool]string{true: "3:mixed-warp-width"}[cut])
		}
	}
}

func TestNativeFunctionsAreListed(t *testing.T) {
	var got []string
	for _, name := range []string{"called by one", "guarded", "with the shuffles"} {
		for _, f := range translate(t, "a.cu", warpSizeSamples[name].source(), Options{}).Native {
			got = append(got, f.String())
		}
	}
	equal(t, "notes", strings.Join(got, "\n"), `a.cu:1: note: sum follows the wave's width, because of the code that it works with
a.cu:2: note: k follows the wave's width, because of C10_WARP_SIZE on line 2
a.cu:1: note: k follows the wave's width, because of the ROCm arm on line 3`)
}

func TestWidthsCrossIncludes(t *testing.T) {
	const (
		config  = "#ifdef USE_ROCM\n#define WARP_SIZE 64\n#else\n#define WARP_SIZE 32\n#endif\n"
		helper  = "__device__ int down(int v, int s) { return __shfl_down_sync(~0u, v, s); }\n"
		native  = "#include \"h.cuh\"\n__global__ void k() { for (int s = C10_WARP_SIZE / 2; s; s /= 2) v += down(v, s); }\n"
		literal = "#include \"h.cuh\"\n__global__ void k() { for (int s = 16; s; s /= 2) v += down(v, s); }\n"
	)
	sized := reduction("WARP_SIZE / 2", "__shfl_down_sync")
	for name, c := range map[string]struct {
		files            map[string]string
		prefix, findings string
	}{
		"defined in a header":  {map[string]string{"inc/b.h": config, "a.h": "#include <b.h>\n", "h.cuh": "#include \"a.h\"\n" + sized}, "wave", ""},
		"defined by includer":  {map[string]string{"a.cu": config + "#include \"h.cuh\"\n", "h.cuh": sized}, "wave", ""},
		"defined elsewhere":    {map[string]string{"a.cu": config, "h.cuh": "#define WARP_SIZE 32\n" + sized}, "warp", ""},
		"used at native width": {map[string]string{"a.cu": native, "h.cuh": "#include \"h.cuh\"\n" + helper}, "wave", ""},
		"used at 32":           {map[string]string{"a.cu": literal, "h.cuh": helper}, "warp", ""},
		"used at both":         {map[string]string{"a.cu": literal, "b.cu": native, "h.cuh": helper}, "warp", "1:mixed-warp-width"},
		"used by a fragment":   {map[string]string{"a.cu": "#include \"h.cuh\"\n#include \"b.cuh\"\n", "b.cuh": native[strings.Index(native, "__global__"):], "h.cuh": helper}, "wave", ""},
		"included, not used":   {map[string]string{"a.cu": strings.Replace(native, "down", "up", 1), "h.cuh": helper}, "warp", ""},
	} {
		dir := writeFiles(t, t.TempDir(), c.files)
		plan := tree(t, Options{IncludeDirs: []string{filepath.Join(dir, "inc")}, Allow: asWritten.Allow}, dir)
		equal(t, name, brief(plan.Findings), c.findings)
		if text := output(t, plan, "h_hip.cuh"); !strings.Contains(withoutPrelude(text), "gpuext_"+c.prefix+"_shfl_down_sync") {
			t.Errorf("%s: want %s in\n%s", name, c.prefix, text)
		}
	}
}

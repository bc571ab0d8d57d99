package hipify

import (
	"bytes"
	"math/rand/v2"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// In a sample, «old|new» marks what must change, and all else must stay.
var change = regexp.MustCompile(`«([^|»]*)\|([^»]*)»`)

type sample struct{ text, findings string }

func (s sample) source() string { return change.ReplaceAllString(s.text, "$1") }

func checkSamples(t *testing.T, opt Options, samples map[string]sample) {
	for name, s := range samples {
		t.Run(name, func(t *testing.T) {
			out := translate(t, "a.cu", s.source(), opt)
			equal(t, "text", body(out), change.ReplaceAllString(s.text, "$2"))
			equal(t, "findings", brief(out.Findings), s.findings)
		})
	}
}

func TestCases(t *testing.T) {
	for name, want := range map[string]struct {
		replace  []string
		findings string
		prelude  bool
	}{
		"launches.cu": {replace: []string{"<< <", "<<<", ">> >", ">>>"}, prelude: true},
		"includes.cu": {replace: []string{"cuda_runtime.h", runtimeHeader, "device_launch_parameters.h", runtimeHeader}},
		"text.cu":     {replace: []string{"cudaError_t", "hipError_t"}},
		"windows.cu":  {replace: []string{"cudaStream_t", "hipStream_t"}},
		"lanes.cu":    {replace: []string{"__shfl", "gpuext_warp_shfl", "__ballot", "gpuext_warp_ballot"}, prelude: true},
		"guarded.cu":  {},
		"hazards.cu":  {replace: []string{"warpSize", "32", "__CUDA_ARCH__", archMacro}, findings: "1:pasted-name 2:version-guard 6:arch-guard 11:no-counterpart", prelude: true},
	} {
		src := readFile(t, "testdata/cases", name)
		out := translate(t, name, src, Options{KeepROCmArms: true})
		equal(t, name, body(out), strings.NewReplacer(want.replace...).Replace(src))
		equal(t, name, brief(out.Findings), want.findings)
		equal(t, name+" has a prelude", body(out) != string(out.Text), want.prelude)
	}
}

var nameSamples = map[string]sample{
	"runtime":   {text: "«cudaError_t|hipError_t» e = «cudaMalloc|hipMalloc»(&p, 4); api->«cuLaunchKernel|hipModuleLaunchKernel»();"},
	"own names": {text: "int cudaTileCount, my_cudaMalloc, cudaMalloc2, cub, cuda; CUDA_CHECK(x); thrust::sort(); ncclAllReduce();"},
	"text":      {text: "/* cudaFree */ \"cudaFree\" R\"x()\" cudaFree)x\" '\"' «cudaFree|hipFree» 1'0 «cudaFree|hipFree» // a\\\ncudaFree\n#error cudaFree isn't\n"},
	"variables named like a type": {text: "#define CHECK() if (cudaError && cudaError != «cudaSuccess|hipSuccess») std::cerr << cudaError, f(cudaError)\n" +
		"«cudaError_t|hipError_t» cudaError = s.cudaError, *p = &cudaError; void f(«cudaDataType_t|hipDataType» cudaDataType, «cudaDataType_t|hipDataType»);\n" +
		"«cudaError|hipError_t» a = («cudaError|hipError_t»)n, b = static_cast<«cudaError|hipError_t»>(n); void g(«cudaError|hipError_t» *out);"},
	"no such variable": {text: "typedef int «cudaError|hipError_t»; void f(«cudaError|hipError_t»);"},
	"scoped atomics":   {text: "atomicAdd_system(p, 1);\natomicAdd_block(p, 1);", findings: "2:no-counterpart"},
	"splices":          {text: "«cuda\\\r\nFr\\\nee|hipFree\\\r\n\\\n»(p);"},
	"cub": {text: "#include <«cub/cub.cuh|hipcub/hipcub.hpp»>\nusing namespace «cub|hipcub»; namespace c = «cub|hipcub»;\n" +
		"return ::«cub|hipcub» :: Sum(); at::cuda::cub::sort(); cub::DeviceTransform t;", findings: "3:no-counterpart"},
	"thrust":   {text: "thrust::«cuda|hip»::par; thrust /**/ ::system::«cuda|hip»::vector<int> v; mine::cuda::par;"},
	"compiler": {text: "#ifdef «__CUDACC__|__HIPCC__»\n«cudaFree|hipFree»(p);\n#endif\n"},
	"headers": {text: "#include \"«cuda_fp16.h|hip/hip_fp16.h»\"\n#include \"my/cuda_fp16.h\"\n#include <mma.h>\n#include <cuda/atomic>\n" +
		"#if __has_include(<«nccl.h|rccl/rccl.h»>) || __has_include(<cudnn.h>)\n#endif", findings: "3:no-counterpart 4:no-counterpart"},
	"launches": {text: "k<<<1, 2«>> >|>>>»(); k<T<int>>«< < <|<<<»f(a >> 1), b<c>«> > >|>>>»(); k«<<\n<|<<<\n»1, 2>>>();\n" +
		"friend S &operator<< <>(S &, A<B<C<int> > >); a < b; x = y << 1 >> 2;"},
	"missing":     {text: "__nanosleep(1);\n__nv_fp8_e4m3 x;\nnvcuda::wmma::fragment f;\nreturn «CUDART_VERSION|HIP_VERSION»;", findings: "1:no-counterpart 2:no-counterpart 3:no-counterpart 4:version-guard"},
	"own version": {text: "#define __nanosleep(n)\n__device__ int __dp4a(int, int, int);\nvoid f() { __nanosleep(1); return __dp4a(1, 2, 3); }"},
	"pasting": {text: "#define A(x) cublas##x\n#define B(x) cuda_##x my_##cudaFree nccl##x\n#define C(cu) cu##_t\n#define D(x) CUBLAS_OP_ ## x cudaMemcpy##x\n",
		findings: "1:pasted-name 4:pasted-name 4:pasted-name"},
	"assembly": {text: `asm volatile("" ::: "memory"); int f() __asm__("name"); __asm__("mov %eax, %ebx; fence.i; add.w r0, r1");` + "\n" +
		`asm("v_add_f32 %0, %1, %2");` + "\n" + `asm("{\n\t" "ld.global.nc.f32 %0, [%1];");` + "\n" + `__asm__ __volatile__("trap;");` + "\n" +
		`asm(CODE : "=r"(x));` + "\n" + `asm("ex2.approx.ftz.f32 %0, %1;");` + "\n" + `asm(R"(bar.sync 0;)");`,
		findings: "3:inline-ptx 4:inline-ptx 5:inline-ptx 6:inline-ptx 7:inline-ptx"},
	"silence": {text: "__nanosleep(1); // gpuext: ignore\n__nanosleep(1);\n/* gpuext: ignore-next-line */\n__nanosleep(1);\n" +
		"__nanosleep(1); // gpuext: ignore[inline-ptx]\n__nanosleep(1); // gpuext: ignore[inline-ptx, no-counterpart] why\n__nanosleep(\"gpuext: ignore\");",
		findings: "2:no-counterpart 5:no-counterpart 7:no-counterpart"},
}

var guardSamples = map[string]sample{
	"negated": {text: "#ifndef USE_ROCM\ncudaFree(p); __nanosleep(1);\n#else\nhipFree(p);\n#endif\n«cudaFree|hipFree»(p);"},
	"nested":  {text: "#if !defined(__HIP_PLATFORM_AMD__)\n#if CUDA_VERSION > 1\ncudaFree(p);\n#else\ncudaFree(p);\n#endif\n#endif\n«cudaFree|hipFree»(p);"},
	"later arm": {text: "#if defined(__CUDACC__)\ncudaFree(p);\n#elif __HIP__\nhipFree(p);\n#else\n__shfl_sync(0, 0, 0);\n#endif\n" +
		"#if __CUDA_ARCH__ >= 800\nasm(\"trap;\");\n#elif MYLIB_USE_HIP\n#endif"},
	"either":      {text: "#if defined(__CUDACC__) || defined(__HIPCC__)\n«cudaFree|hipFree»(p);\n#else\n«cudaFree|hipFree»(p);\n#endif"},
	"partly":      {text: "#if defined(USE_ROCM) && (ROCM_VERSION + 1 >= 60000)\nhipFree(p);\n#else\n«cudaFree|hipFree»(p);\n#endif"},
	"or":          {text: "#if defined USE_ROCM || CUDA_VERSION < 11000\n«cudaFree|hipFree»(p);\n#else\ncudaFree(p);\n#endif"},
	"compared":    {text: "#if USE_ROCM == 0\ncudaFree(p);\n#endif"},
	"own switch":  {text: "#ifdef __HIP__\n#define AMD 1\n#else\n#define AMD 0\n#define PTX\n#endif\n#if !AMD\ncudaFree(p);\n#endif\n#ifdef PTX\nasm(\"trap;\");\n#endif"},
	"not a guard": {text: "#ifndef MY_HIP_H\n#define MY_HIP_H\n«cudaFree|hipFree»(p);\n#endif"},
	"shims": {text: "#ifdef USE_ROCM\n#define cudaFree myFree\nusing cudaStream_t = hipStream_t;\n#define __shfl_sync(m, v, n) __shfl(v, n)\n#endif\n" +
		"cudaFree(p); cudaStream_t s; __shfl_sync(m, v, 0); «cudaMalloc|hipMalloc»(p);"},
	"unguarded shim":              {text: "#define cudaFree hipFree\ncudaFree(p);"},
	"left in an arm":              {text: "#ifdef USE_ROCM\n#include <cuda_fp16.h>\ncudaFree(p);\n#endif", findings: "2:guarded-name 3:guarded-name"},
	"disabled":                    {text: "#if 0\n«cudaFree|hipFree»(p); __nanosleep(1); it's\n#else\n__nanosleep(1);\n#endif", findings: "4:no-counterpart"},
	"device pass":                 {text: "#ifndef «__CUDA_ARCH__|__HIP_DEVICE_COMPILE__»\n«cudaFree|hipFree»(p);\n#endif\n#if defined(«__CUDA_ARCH__|__HIP_DEVICE_COMPILE__») && A\n#endif\n__dp4a();", findings: "6:no-counterpart"},
	"device pass with a fallback": {text: "#ifdef __CUDA_ARCH__\nasm(\"bfe.u32 %0, %1;\");\n#else\nreturn x >> n;\n#endif", findings: "1:arch-guard"},
	"architectures": {text: "#if defined(«__CUDA_ARCH__|GPUEXT_CUDA_ARCH») && «__CUDA_ARCH__|GPUEXT_CUDA_ARCH» < 600\n#elif __CUDACC_VER_MAJOR__ > 9\n#endif\nint a = «__CUDA_ARCH__|GPUEXT_CUDA_ARCH»;\n#ifdef __NVCC__\n#endif",
		findings: "2:version-guard 5:version-guard"},
	"device pass after a version": {text: "#if defined(__NVCC__) || defined(«__CUDA_ARCH__|__HIP_DEVICE_COMPILE__»)\n#endif", findings: "1:version-guard"},
	"unbalanced":                  {text: "#endif\n#else\n«cudaFree|hipFree»(p);\n#if (\n#if\n#define\n#include\n#"},
}

func TestNames(t *testing.T)  { checkSamples(t, Options{}, nameSamples) }
func TestGuards(t *testing.T) { checkSamples(t, Options{KeepROCmArms: true}, guardSamples) }

func TestROCmArmsOnRequest(t *testing.T) {
	checkSamples(t, Options{}, map[string]sample{
		"uses":  {text: "#ifdef USE_ROCM\n«cudaFree|hipFree»(p); __shfl(v, 0); __shfl_sync(~0ull, v, 0);\n#else\ncudaFree(p);\n#endif"},
		"shims": guardSamples["shims"],
	})
}

func TestTorch(t *testing.T) {
	const text = `#include <«ATen/cuda/CUDAContext.h|ATen/hip/HIPContext.h»>
#include <«c10/cuda/CUDAGuard.h|GUARD»>
#include <«THC/THCAtomics.cuh|THH/THHAtomics.cuh»>
#include <torch/cuda.h>
#ifdef «USE_CUDA|USE_ROCM»
#endif
at::cuda::getCurrentDeviceProperties(); at::kCUDA; AT_CUDA_CHECK(x); mine::CUDAStream s; x.is_cuda();
`
	const renamed = `at::«cuda::CUDAGuard|hip::HIPGuardMasqueradingAsCUDA» g; «C10_CUDA_CHECK|C10_HIP_CHECK»(x);
return c10::«cuda::getCurrentCUDAStream|hip::getCurrentHIPStreamMasqueradingAsCUDA»(); c10::«cuda|hip»::current_device();
using namespace c10::«cuda|hip»; «CUDAStream|HIPStreamMasqueradingAsCUDA» s;
c10::«cuda::CUDACachingAllocator|hip::HIPCachingAllocator»::emptyCache();
c10::«cuda::CUDACachingAllocator|hip::HIPCachingAllocatorMasqueradingAsCUDA»::get();
at::«cuda::CUDACachingAllocator|hip::HIPCachingAllocatorMasqueradingAsCUDA»::get();`
	unrelated := sample{text: "#ifdef USE_CUDA\nCUDAStream s;\n#endif"}
	checkSamples(t, Options{Torch: TorchV1.itself}, map[string]sample{
		"v1":        {text: strings.Replace(text, "GUARD", "ATen/hip/impl/HIPGuardImplMasqueradingAsCUDA.h", 1) + renamed},
		"own class": {text: "#include <torch/extension.h>\nclass CUDAStream {}; CUDAStream a; at::«cuda::CUDAStream|hip::HIPStreamMasqueradingAsCUDA» b;"},
		"no torch":  unrelated,
	})
	checkSamples(t, Options{}, map[string]sample{
		"v2": {text: strings.Replace(text, "GUARD", "c10/hip/HIPGuard.h", 1) + sample{text: renamed}.source()},
	})
	checkSamples(t, Options{Torch: func() Convention { panic("looked for PyTorch in vain") }}, map[string]sample{"lazy": unrelated})
	for version, want := range map[string]Convention{"1.13.1": TorchV1, "2.9.1+rocm6.4": TorchV1, "2.10.0": TorchV1, "2.11.0a0": TorchV2, "3.0": TorchV2, "": TorchV2} {
		equal(t, version, ConventionOf(version), want)
	}
}

func TestUserMap(t *testing.T) {
	want := map[string]string{"cudaFree": "cudaFree", "__nanosleep": "my::sleep", "a::b::c": "d", "mma.h": "rocwmma/rocwmma.hpp"}
	for _, text := range []string{
		"cudaFree cudaFree\n__nanosleep\tmy::sleep # why\n\na::b::c  d\nmma.h rocwmma/rocwmma.hpp",
		"\ufeffcudaFree = cudaFree\r\n__nanosleep -> my::sleep\r\na::b::c,d\r\n<mma.h>: \"rocwmma/rocwmma.hpp\"\r\n",
		`{"cudaFree": "cudaFree", "__nanosleep": "my::sleep", "a::b::c": "d", "mma.h": "rocwmma/rocwmma.hpp"}`,
		`{"custom_map": {"cudaFree": "cudaFree", "__nanosleep": "my::sleep", "a::b::c": "d", "mma.h": "rocwmma/rocwmma.hpp"}}`,
	} {
		pairs, err := ParseMap([]byte(text))
		if err != nil || len(pairs) != len(want) {
			t.Fatalf("%q: %v, %v", text, pairs, err)
		}
		checkSamples(t, Options{Map: pairs}, map[string]sample{
			"applied": {text: "#include <«mma.h|rocwmma/rocwmma.hpp»>\ncudaFree(p); «__nanosleep|my::sleep»(1); «a::b::c|d»; a::b; \"__nanosleep\";"},
		})
	}
	for text, message := range map[string]string{
		"a b\nc": "line 2", "a b\na c": "already mapped", "a b\nb c": "itself mapped", "a b()": "neither", "a b.h": "neither", `{"a": 1}`: "JSON", `{"a": "b\nc"}`: "neither",
		`{"a": "b", "a": "c"}`: "already mapped", "{\n\"a\": \"b\",\n}": "line 3", `{"custom_map": {"a": null}}`: `"a" is not a string`, "{": "line 1",
	} {
		if _, err := ParseMap([]byte(text)); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("%q: got %v, want %q", text, err, message)
		}
	}
}

func FuzzParseMap(f *testing.F) {
	f.Add("a b\nc::d = e # f\n<g.h> -> i/j.h")
	f.Add(`{"custom_map": {"a": "b"}}`)
	f.Fuzz(func(t *testing.T, text string) {
		pairs, err := ParseMap([]byte(text))
		for from, to := range pairs {
			if err == nil && (from == "" || to == "" || strings.ContainsAny(from+to, "\r\n\"<> ")) {
				t.Errorf("accepted %q %q", from, to)
			}
		}
	})
}

func TestEncodings(t *testing.T) {
	const src = "\ufeff// é\r\nint é = __ballot_sync(~0u, 1), n = __dp4a();\r\n"
	plain := translate(t, "a.cu", src, Options{})
	if text := string(plain.Text); !strings.HasPrefix(text, "\ufeff"+preludeStart) || strings.Count(text, "\n") != strings.Count(text, "\r\n") {
		t.Errorf("the prelude must follow the mark and end its lines as the file does: %q", text)
	}
	equal(t, "position", [2]int{plain.Findings[0].Line, plain.Findings[0].Column}, [2]int{2, 36})
	equal(t, "CR alone", brief(translate(t, "a.cu", "// a\r#define A\r__dp4a();", Options{}).Findings), "3:no-counterpart")

	for _, order := range byteOrders {
		wide := source{utf16: unicode.UTF16(order, unicode.IgnoreBOM)}
		plan, err := File("a.cu", wide.encode([]byte(src)), Options{})
		if err != nil || !bytes.Equal(plan.Files[0].Text, wide.encode(plain.Text)) {
			t.Errorf("%v: %v", order, err)
		}
	}
	for _, bad := range []string{"\xff\xfea", "c\x00u\x00d\x00a\x00", "\xff\xfe\x00\x00c\x00\x00\x00u\x00\x00\x00d\x00\x00\x00"} {
		if _, err := File("a.cu", []byte(bad), Options{}); err == nil || !strings.Contains(err.Error(), "UTF-8") {
			t.Errorf("%q: %v", bad, err)
		}
	}
}

func TestRuntimeHeaderIsAddedOnlyWhereNeeded(t *testing.T) {
	const kernel = "\n__global__ void k() {}"
	for src, want := range map[[2]string]bool{
		{"a.cu", kernel}: true,
		{"a.cu", "#include <cuda_runtime_api.h>" + kernel}:                         true,
		{"a.cu", "#include <cuda_runtime.h>" + kernel}:                             false,
		{"a.cu", "#ifndef __CUDACC__\n#include <cuda_runtime.h>\n#endif" + kernel}: true,
		{"a.cuh", kernel}: false,
		{"a.cu", "#ifdef __HIP__\nint id() { return __builtin_amdgcn_workitem_id_x(); }\n#endif" + kernel}: false,
	} {
		equal(t, src[1], bytes.HasPrefix(translate(t, src[0], src[1], Options{}).Text, []byte(preludeStart)), want)
	}
}

// FuzzFile checks that a second pass changes nothing, and that lines, comments and strings stay.
func FuzzFile(f *testing.F) {
	for _, samples := range []map[string]sample{nameSamples, guardSamples, laneSamples, warpSizeSamples, suppliedSamples, runtimeSamples} {
		for _, s := range samples {
			f.Add(s.source(), true)
		}
	}
	f.Add("at::cuda::CUDAGuard g; c10::cuda::CUDACachingAllocator::get();", false)
	name := filepath.Join(f.TempDir(), "a.cu")
	f.Fuzz(func(t *testing.T, src string, keep bool) {
		probe := source{original: []byte(src)}
		if probe.decode() != nil || probe.utf16 != nil || strings.Contains(src, "..") || strings.Count(src, "\x00") > 2 {
			return
		}
		checkInvariants(t, name, src, keep)
	})
}

func checkInvariants(t *testing.T, name, src string, keep bool) {
	prose := func(src string) (texts []string) {
		tokens, comments := cpp.Lex(src)
		for _, t := range slices.Concat(comments, tokens) {
			if t.Kind == cpp.Comment || t.Kind == cpp.Literal {
				texts = append(texts, t.Text(src))
			}
		}
		return texts
	}
	out := translate(t, name, src, Options{Torch: TorchV1.itself, KeepROCmArms: keep})
	if got, want := prose(body(out)), prose(withoutPrelude(src)); !slices.Equal(got, want) {
		t.Errorf("comments and strings %q became %q", want, got)
	}
}

// Random runs of meaningful pieces reach states that mutating bytes seldom does.
func TestInvariantsOnRandomCode(t *testing.T) {
	pieces := strings.Fields(`cudaFree cuda\~Free __dp4a cub WarpReduce thrust cuda c10 at CUDAGuard CUDACachingAllocator get USE_CUDA
		__shfl_sync __ballot __any warpSize warpSize prop . -> C10_WARP_SIZE __fmul_rn cudaFuncSetAttribute min __lane_id __shfl_up WARP_ANY else return while if W 32 64 16 threadIdx.x % __global__ __device__ struct namespace using const int f asm "trap;"
		:: :: ## < << > >> ( ) { } [ ] = ; , /*~*/ //~ ' \~ ~ ~#define ~#define ~#if ~#ifdef ~#ifndef ~#elif ~#else~ ~#endif~ defined ! || &&
		USE_ROCM __CUDACC__ __CUDA_ARCH__ CUDA_VERSION 0 ~#include <cuda.h>~ <cub/cub.cuh>~ <hip/hip_runtime.h>~ <c10/cuda/CUDAGuard.h>~`)
	random := rand.New(rand.NewPCG(1, 2))
	for n := range 10000 {
		var src strings.Builder
		for range 1 + random.IntN(30) {
			src.WriteString(strings.ReplaceAll(pieces[random.IntN(len(pieces))], "~", "\n") + " ")
		}
		checkInvariants(t, []string{"a.cu", "a.h"}[n%2], src.String(), n%3 == 0)
	}
}

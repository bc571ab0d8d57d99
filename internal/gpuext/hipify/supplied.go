package hipify

import (
	"fmt"
	"strings"
)

const reduceHeader = "cooperative_groups/reduce.h"

// groupReduce is found through a using-directive, so whatever a later HIP declares in cooperative_groups comes first.
const groupReduce = `namespace gpuext_cg {
template <class T> struct plus { __device__ T operator()(T a, T b) const { return a + b; } };
template <class T> struct less { __device__ T operator()(T a, T b) const { return b < a ? b : a; } };
template <class T> struct greater { __device__ T operator()(T a, T b) const { return a < b ? b : a; } };
template <class T> struct bit_and { __device__ T operator()(T a, T b) const { return a & b; } };
template <class T> struct bit_or { __device__ T operator()(T a, T b) const { return a | b; } };
template <class T> struct bit_xor { __device__ T operator()(T a, T b) const { return a ^ b; } };
template <template <unsigned, class> class G, unsigned N, class P, class T, class F>
__device__ inline auto reduce(const G<N, P> &, T v, F op) -> decltype(op(v, v)) {
  for (unsigned d = N / 2; d > 0; d /= 2) v = op(v, gpuext_warp_words(v, [=](int x) { return __shfl_xor(x, d, N); }));
  return v;
}
template <class G, class T, class F> __device__ inline auto reduce(const G &group, T v, F op) -> decltype(op(v, v)) {
  const unsigned rank = group.thread_rank(), size = group.size();
  for (unsigned d = 1; d < size; d *= 2) {
    T other = gpuext_warp_words(v, [&](int x) { return group.shfl(x, rank + d < size ? rank + d : rank); });
    if (rank + d < size) v = op(v, other);
  }
  return gpuext_warp_words(v, [&](int x) { return group.shfl(x, 0); });
}
}
namespace cooperative_groups { using namespace gpuext_cg; }`

// rounded hides a value from the optimizer, which then cannot fuse it or compute it less exactly, whatever its flags.
const rounded = `template <class T> __device__ inline T gpuext_rounded(T v) {
#ifdef __HIP_DEVICE_COMPILE__
  v = gpuext_warp_words(v, [](int x) { __asm__("" : "+v"(x)); return x; });
#endif
  return v;
}`

// bfloatLoad is a template, so an overload that a later HIP or the project declares comes first.
const bfloatLoad = `struct __hip_bfloat16;
struct __hip_bfloat162;
template <class T> struct gpuext_bfloat {};
template <> struct gpuext_bfloat<__hip_bfloat16> { typedef __hip_bfloat16 type; };
template <> struct gpuext_bfloat<__hip_bfloat162> { typedef __hip_bfloat162 type; };
template <class T> __device__ inline typename gpuext_bfloat<T>::type __ldg(const T *p) { return *p; }`

// halfAtomic is a template for the same reason. It swaps the 32-bit word that holds the value, and
// computes on the bits, since the headers of these types come later.
const halfAtomic = `struct __half;
struct __half2;
struct __hip_bfloat16;
struct __hip_bfloat162;
template <class T> struct gpuext_half {};
template <> struct gpuext_half<__half> { typedef __half type; enum { isBF16 = 0 }; };
template <> struct gpuext_half<__half2> { typedef __half2 type; enum { isBF16 = 0 }; };
template <> struct gpuext_half<__hip_bfloat16> { typedef __hip_bfloat16 type; enum { isBF16 = 1 }; };
template <> struct gpuext_half<__hip_bfloat162> { typedef __hip_bfloat162 type; enum { isBF16 = 1 }; };
__device__ inline unsigned short gpuext_add16(unsigned short a, unsigned short b, bool isBF16) {
  if (!isBF16) return __builtin_bit_cast(unsigned short, (_Float16)(__builtin_bit_cast(_Float16, a) + __builtin_bit_cast(_Float16, b)));
  const unsigned sum = __builtin_bit_cast(unsigned, __builtin_bit_cast(float, (unsigned)a << 16) + __builtin_bit_cast(float, (unsigned)b << 16));
  return (sum & 0x7fffffff) > 0x7f800000 ? 0x7fff : (sum + 0x7fff + (sum >> 16 & 1)) >> 16;
}
template <class T> __device__ inline T atomicAdd(T *p, typename gpuext_half<T>::type v) {
  const unsigned first = (unsigned long long)p / 2 % 2;
  unsigned *word = (unsigned *)((char *)p - 2 * first), seen = *(volatile unsigned *)word, expected, sum;
  unsigned short terms[2], parts[2];
  __builtin_memcpy(terms, (const void *)&v, sizeof(T));
  do {
    expected = seen;
    __builtin_memcpy(parts, &expected, 4);
    for (unsigned i = 0; i < sizeof(T) / 2; i++) parts[first + i] = gpuext_add16(parts[first + i], terms[i], gpuext_half<T>::isBF16);
    __builtin_memcpy(&sum, parts, 4);
  } while ((seen = atomicCAS(word, expected, sum)) != expected);
  seen >>= 16 * first;
  __builtin_memcpy((void *)&v, &seen, sizeof(T));
  return v;
}`

// hostMinMax gives host code what nvcc does. HIP has only the forms for int, to which other numbers are converted in silence.
// As fmin and fmax do, these pass over a NaN.
const hostMinMax = `#ifdef __clang__
template <class T, class U, char (*)[__is_arithmetic(T) && __is_arithmetic(U) ? 1 : -1] = nullptr>
inline auto min(T a, U b) -> decltype(a + b) { const decltype(a + b) x = a, y = b; return y < x || x != x ? y : x; }
template <class T, class U, char (*)[__is_arithmetic(T) && __is_arithmetic(U) ? 1 : -1] = nullptr>
inline auto max(T a, U b) -> decltype(a + b) { const decltype(a + b) x = a, y = b; return y > x || x != x ? y : x; }
#endif`

// memoryWord is a type of N bytes that one instruction moves.
const memoryWord = `template <int N> struct gpuext_word { typedef unsigned type __attribute__((vector_size(N), may_alias)); };
template <> struct gpuext_word<2> { typedef unsigned short type __attribute__((may_alias)); };
template <> struct gpuext_word<1> { typedef unsigned char type; };`

// otherSupplies returns those that are no warp functions, each after what it needs.
func otherSupplies() []supply {
	list := []supply{
		{name: "toolkit", internal: true, forHost: true, code: fmt.Sprint("#define ", toolkitMacro, " ", toolkitVersion)},
		{name: "warp_attribute", internal: true, forHost: true, code: `#include <hip/hip_runtime_api.h>
static inline hipError_t gpuext_warp_attribute(int *value, hipDeviceAttribute_t attribute, int device) {
  hipError_t status = hipDeviceGetAttribute(value, attribute, device);
  if (status == hipSuccess && attribute == hipDeviceAttributeWarpSize) *value = 32;
  return status;
}`},
		{name: "cg_reduce", internal: true, code: groupReduce},
		{name: "rounded", internal: true, code: rounded},
		{name: "word", internal: true, code: memoryWord},
		{name: "bfloat_ldg", internal: true, code: bfloatLoad},
		{name: "half_atomic", internal: true, code: halfAtomic},
		{name: "host_min_max", internal: true, code: hostMinMax},
		{name: "floats2bfloat162_rn", forHost: true, code: "#define gpuext_floats2bfloat162_rn(...) __float22bfloat162_rn(make_float2(__VA_ARGS__))"},
		{name: "float2bfloat162_rn", code: "#define gpuext_float2bfloat162_rn(...) __bfloat162bfloat162(__float2bfloat16(__VA_ARGS__))"},
	}
	// In these texts $ is the function's name, and @ is gpuext_rounded.
	add := func(names, format string, args ...any) {
		for name := range strings.FieldsSeq(names) {
			code := strings.NewReplacer("$", "gpuext_"+name, "@", "gpuext_rounded").Replace(fmt.Sprintf(format, args...))
			list = append(list, supply{name: name, code: code})
		}
	}
	// HIP defines these as plain operators, which are then fused into multiply-adds.
	for _, op := range [][2]string{{"add", "+"}, {"sub", "-"}, {"mul", "*"}} {
		const exact = "__device__ inline %s $(%[1]s a, %[1]s b) { return @(@(a) %s @(b)); }"
		add("f"+op[0]+"_rn", exact, "float", op[1])
		add("d"+op[0]+"_rn", exact, "double", op[1])
		for _, half := range []string{"h" + op[0], "h" + op[0] + "2"} { // macros, since the header of halves comes later
			add(half+"_rn", "#define $ ([](auto a, auto b) { return @(__%s(@(a), @(b))); })", half)
		}
	}
	// HIP's roots are approximate, and so is its division under fast math. Rounding float64's result gives the exact one.
	add("fdiv_rn", "__device__ inline float $(float a, float b) { return (float)@((double)a / @((double)b)); }")
	add("frcp_rn", "__device__ inline float $(float a) { return (float)@(1 / @((double)a)); }")
	add("fsqrt_rn", "__device__ inline float $(float a) { return (float)@(sqrt(@((double)a))); }")
	add("frsqrt_rn", "__device__ inline float $(float a) { return (float)@(1 / @(sqrt(@((double)a)))); }")

	// Most hints change only speed. Those that pass the first cache are used to see other blocks' writes, as volatile does.
	add("ldca ldcs ldlu", "template <class T> __device__ inline T $(const T *p) { return *p; }")
	add("stwb stcs", "template <class T, class U> __device__ inline void $(T *p, U v) { *p = v; }")
	add("ldcg ldcv", `template <class T> __device__ inline T $(const T *p) {
  auto word = *(const volatile typename gpuext_word<sizeof(T)>::type *)p;
  T v;
  __builtin_memcpy((void *)&v, &word, sizeof(T));
  return v;
}`)
	add("stcg stwt", `template <class T, class U> __device__ inline void $(T *p, U value) {
  const T v = value;
  typename gpuext_word<sizeof(T)>::type word;
  __builtin_memcpy(&word, (const void *)&v, sizeof(T));
  *(volatile typename gpuext_word<sizeof(T)>::type *)p = word;
}`)
	return list
}

// supplied returns what stands for a function of CUDA's, or nil.
func supplied(name string) *supply {
	if rest, ok := strings.CutPrefix(name, "__"); ok && supplyNamed(rest) != nil && !supplyNamed(rest).internal {
		return supplyNamed(rest)
	}
	return nil
}

// overloads names the supplies that add 16-bit types to a function of HIP's.
var overloads = map[string]string{"__ldg": "bfloat_ldg", "atomicAdd": "half_atomic"}

// learnOverloads records whether the name at i is a 16-bit type, since a template may be used with one that only another file names.
// It also records the project's own templates that would rival the overloads, and its own warp functions for ROCm.
func (p *project) learnOverloads(s *source, i int, name string, where arm, in *scope) {
	p.usesHalves = p.usesHalves || s.is(i, "__nv_bfloat16", "__nv_bfloat162", "nv_bfloat16", "nv_bfloat162", "__half", "__half2", "half", "half2")
	rivals := overloads[name] != "" && s.at(in.start) == "template" || where == rocmOnly && isPrimitive(name) && !isOldPrimitive(name)
	if rivals && s.declares(i) && s.at(i+1) == "(" {
		p.ownFunctions[name] = true
	}
}

func (r *rewriter) supplyOverloads(i int, name string) {
	if r.project.usesHalves && overloads[name] != "" && !r.project.ownFunctions[name] && r.arms[i].live() && !r.handsOff(i) && !r.inCondition() && !r.isOutput {
		r.supply(overloads[name])
	}
}

package hipify

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

const (
	preludeStart = "// Added by gpuext hipify."
	preludeEnd   = "#line 1"
)

// A supply is something of CUDA's that HIP lacks, or has with another meaning. The prelude defines it as gpuext_ and its name,
// after the other supplies that its code names.
type supply struct {
	name, code string
	internal   bool // CUDA has no function of this name
	forHost    bool
}

// words lets a shuffle move any type, as CUDA's overloads for half and bfloat16 do.
const words = `template <class T, class F> __device__ inline T $words(T v, F move) {
  int w[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(w, (const void *)&v, sizeof(T));
  for (int &x : w) x = move(x);
  __builtin_memcpy((void *)&v, w, sizeof(T));
  return v;
}`

// primitives are CUDA's warp functions, rebuilt from what every release of HIP has, for either meaning of "warp".
// In their code, $ is the prefix of a name, WIDTH the lanes of a warp, and MASK and BITS the types that take and return a set of lanes.
var primitives = func() [][2]string {
	list := [][2]string{
		{"words", words},
		{"ballot_sync", `__device__ inline BITS $ballot_sync(MASK mask, int p) VOTE`},
		{"any_sync", `__device__ inline int $any_sync(MASK mask, int p) { return $ballot_sync(mask, p) != 0; }`},
		{"all_sync", `__device__ inline int $all_sync(MASK mask, int p) { return $ballot_sync(mask, !p) == 0; }`},
		{"uni_sync", `__device__ inline int $uni_sync(MASK mask, int p) { return !$ballot_sync(mask, p) || !$ballot_sync(mask, !p); }`},
		{"activemask", `__device__ inline BITS $activemask() { return $ballot_sync(~0u, 1); }`},
		{"ballot", `__device__ inline BITS $ballot(int p) { return $ballot_sync(~0u, p); }`},
		{"any", `__device__ inline int $any(int p) { return $any_sync(~0u, p); }`},
		{"all", `__device__ inline int $all(int p) { return $all_sync(~0u, p); }`},
		// CUB's votes take the mask last.
		{"WARP_BALLOT", `__device__ inline BITS $WARP_BALLOT(int p, MASK mask) { return $ballot_sync(mask, p); }`},
		{"WARP_ANY", `__device__ inline int $WARP_ANY(int p, MASK mask) { return $any_sync(mask, p); }`},
		{"WARP_ALL", `__device__ inline int $WARP_ALL(int p, MASK mask) { return $all_sync(mask, p); }`},
		// A wave's lanes run in step, so all that is left to do is to order their memory accesses.
		{"syncwarp", `__device__ inline void $syncwarp(unsigned long long = 0) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}`},
	}
	for _, name := range []string{"shfl", "shfl_up", "shfl_down", "shfl_xor"} {
		// CUDA takes a source lane modulo the width, and a distance modulo the warp. HIP 5 does neither.
		limit := "WIDTH"
		if name == "shfl" {
			limit = "width"
		}
		body := fmt.Sprintf("T v, N n, int width = WIDTH) {\n  return $words(v, [=](int x) { return __%s(x, (unsigned)n & (%s - 1), width); });\n}", name, limit)
		// Every type is deduced, so that an overload of the user's own is never a better match for the mask or the lane alone.
		list = append(list,
			[2]string{name, "template <class T, class N> __device__ inline T $" + name + "(" + body},
			[2]string{name + "_sync", "template <class M, class T, class N> __device__ inline T $" + name + "_sync(M, " + body})
	}
	list = append(list,
		[2]string{"match_any_sync", `template <class T> __device__ inline BITS $match_any_sync(MASK mask, T v) {
  BITS same = $ballot_sync(mask, 1);
  $words(v, [&](int x) {
    for (int i = 0; i < WIDTH; i++) if (__shfl(x, i, WIDTH) != x) same &= ~((BITS)1 << i);
    return x;
  });
  return same;
}`},
		[2]string{"match_all_sync", `template <class T> __device__ inline BITS $match_all_sync(MASK mask, T v, int *all) {
  BITS lanes = $ballot_sync(mask, 1);
  *all = $match_any_sync(mask, v) == lanes;
  return *all ? lanes : 0;
}`})
	for _, op := range [][2]string{{"add", "r + x"}, {"min", "x < r ? x : r"}, {"max", "x > r ? x : r"}, {"and", "r & x"}, {"or", "r | x"}, {"xor", "r ^ x"}} {
		list = append(list, [2]string{"reduce_" + op[0] + "_sync", fmt.Sprintf(
			`template <class T> __device__ inline auto $reduce_%s_sync(MASK mask, T v) -> decltype(+v) {
  BITS others = $ballot_sync(mask, 1) & ~((BITS)1 << (__lane_id() & (WIDTH - 1)));
  auto r = +v;
  for (int i = 0; i < WIDTH; i++) {
    auto x = __shfl(+v, i, WIDTH);
    if (others >> i & 1) r = %s;
  }
  return r;
}`, op[0], op[1])})
	}
	return list
}()

// laneModels are the two meanings of "warp", by the prefix of their functions.
var laneModels = map[string]*strings.Replacer{
	// Each half of a 64-lane wave is a warp of its own.
	"warp_": strings.NewReplacer("$", "gpuext_warp_", "WIDTH", "32", "MASK", "unsigned", "BITS", "unsigned",
		"VOTE", "{\n  return (unsigned)(__ballot(p) >> (__lane_id() & 32)) & mask;\n}"),
	// The warp is the wave.
	"wave_": strings.NewReplacer("$", "gpuext_wave_", "WIDTH", "warpSize", "MASK", "gpuext_wave_mask", "BITS", "unsigned long long",
		"VOTE", "{ return __ballot(p) & mask.bits; }"),
}

// waveMask lets CUDA's 0xffffffff still mean every lane.
const waveMask = `struct gpuext_wave_mask {
  unsigned long long bits;
  template <class T> __device__ gpuext_wave_mask(T m) : bits(sizeof(T) > 4 ? m : ~(unsigned)m ? (unsigned)m : ~0ull) {}
};`

// supplies returns all that a prelude may define, in order and by name.
var supplies = sync.OnceValues(func() ([]supply, map[string]*supply) {
	list := []supply{{name: "card", internal: true}, {name: "wave_mask", internal: true, code: waveMask}}
	for _, prefix := range []string{"warp_", "wave_"} {
		for _, p := range primitives {
			list = append(list, supply{name: prefix + p[0], internal: true, code: laneModels[prefix].Replace(p[1])})
		}
	}
	list = append(list, otherSupplies()...)
	byName := map[string]*supply{}
	for i := range list {
		byName[list[i].name] = &list[i]
	}
	return list, byName
})

func supplyNamed(name string) *supply {
	_, byName := supplies()
	return byName[name]
}

// typeParameter matches names that a project may have taken for macros, and that the prelude spells as reserved ones.
var typeParameter = regexp.MustCompile(`\b[TFGMNPU]\b`)

// isPrimitive reports whether a name is that of a warp function. The supplies warp_words and warp_attribute stand for none.
func isPrimitive(name string) bool {
	return strings.HasPrefix(name, "__") && name != "__words" && name != "__attribute" && supplyNamed("warp_"+name[2:]) != nil
}

// isOldPrimitive reports whether a primitive has one of CUDA's old names, without _sync, which are HIP's present ones.
func isOldPrimitive(name string) bool {
	return !strings.HasSuffix(name, "_sync") && name != "__syncwarp" && name != "__activemask"
}

// isCUDAPrimitive reports whether token i names a warp function of CUDA's.
func (s *source) isCUDAPrimitive(i int) bool {
	name := s.at(i)
	if !isPrimitive(name) || s.symbols[name].own || s.is(i-1, ".", "->", "##") || s.at(i+1) == "##" {
		return false
	}
	// The standard library has variables with the old names.
	return !isOldPrimitive(name) || s.traits&writtenForHIP == 0 && s.arms[i] != rocmOnly && (s.at(i+1) == "(" || s.kind(i+1) == cpp.End)
}

// supplyPrimitive supplies a primitive with the width of the code at token i.
func (s *source) supplyPrimitive(name string, i int) string {
	if s.isNative(i) {
		return s.supply("wave_" + name)
	}
	return s.supply("warp_" + name)
}

var suppliedName = regexp.MustCompile(`gpuext_(\w+)`)

// supply has the prelude define something and what that needs, and returns its name there.
func (s *source) supply(name string) string {
	if d := supplyNamed(name); d != nil && !slices.Contains(s.needs, name) {
		s.needs = append(s.needs, name)
		for _, other := range suppliedName.FindAllStringSubmatch(d.code, -1) {
			s.supply(other[1])
		}
	}
	return "gpuext_" + name
}

// hoistPreludes gives the prelude of a file that is included inside braces to its includers.
func (p *project) hoistPreludes() {
	for _, s := range p.order {
		for _, inc := range s.includes {
			if inc.header != nil && inc.header.nested {
				for _, name := range inc.header.needs {
					s.supply(name)
				}
			}
		}
	}
}

func (s *source) needsPrelude() bool { return !s.nested && (len(s.needs) > 0 || s.needsHeader) }

// prelude returns what goes before the first line. Each function has its own guard, since every file brings only those that it uses.
func (s *source) prelude() string {
	if !s.needsPrelude() {
		return ""
	}
	var host, device strings.Builder
	all, _ := supplies()
	for _, d := range all {
		to := &device
		if d.forHost {
			to = &host
		} else if d.name == "card" {
			d.code = s.archPrelude()
		}
		if slices.Contains(s.needs, d.name) {
			fmt.Fprintf(to, "#ifndef GPUEXT_%s\n#define GPUEXT_%[1]s\n%s\n#endif\n", strings.ToUpper(d.name), typeParameter.ReplaceAllString(d.code, "_${0}p"))
		}
	}
	body := "#include <" + runtimeHeader + ">\n" + device.String()
	if s.extension() != ".cu" { // a host compiler may read it too, perhaps inside extern "C"
		body = "#ifdef __HIPCC__\nextern \"C++\" {\n" + body + "}\n#endif\n"
	}
	return preludeStart + "\n" + body + host.String() + preludeEnd + "\n"
}

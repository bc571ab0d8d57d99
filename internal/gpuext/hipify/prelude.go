package hipify

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

const (
	preludeStart = "// Added by gpuext hipify."
	preludeEnd   = "#line 1"
)

// A primitive is one of CUDA's warp functions, rebuilt from what every release of HIP has.
// In its code, $ is the prefix of its name, WIDTH the lanes of a warp, and MASK and BITS the
// types that take and return a set of lanes.
type primitive struct {
	name  string
	needs []string
	code  string
}

// words lets a shuffle move any type, as CUDA's overloads for half and bfloat16 do.
const words = `template <class T, class F> __device__ inline T $words(T v, F move) {
  int w[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(w, (const void *)&v, sizeof(T));
  for (int &x : w) x = move(x);
  __builtin_memcpy((void *)&v, w, sizeof(T));
  return v;
}`

// primitives are in the order of their needs.
var primitives = func() []primitive {
	list := []primitive{
		{"words", nil, words},
		{"mask", nil, ""},
		{"ballot_sync", []string{"mask"}, ""},
		{"any_sync", []string{"ballot_sync"}, `__device__ inline int $any_sync(MASK mask, int p) { return $ballot_sync(mask, p) != 0; }`},
		{"all_sync", []string{"ballot_sync"}, `__device__ inline int $all_sync(MASK mask, int p) { return $ballot_sync(mask, !p) == 0; }`},
		{"uni_sync", []string{"ballot_sync"}, `__device__ inline int $uni_sync(MASK mask, int p) { return !$ballot_sync(mask, p) || !$ballot_sync(mask, !p); }`},
		{"activemask", []string{"ballot_sync"}, `__device__ inline BITS $activemask() { return $ballot_sync(~0u, 1); }`},
		{"ballot", []string{"ballot_sync"}, `__device__ inline BITS $ballot(int p) { return $ballot_sync(~0u, p); }`},
		{"any", []string{"any_sync"}, `__device__ inline int $any(int p) { return $any_sync(~0u, p); }`},
		{"all", []string{"all_sync"}, `__device__ inline int $all(int p) { return $all_sync(~0u, p); }`},
		// CUB's votes take the mask last.
		{"WARP_BALLOT", []string{"ballot_sync"}, `__device__ inline BITS $WARP_BALLOT(int p, MASK mask) { return $ballot_sync(mask, p); }`},
		{"WARP_ANY", []string{"any_sync"}, `__device__ inline int $WARP_ANY(int p, MASK mask) { return $any_sync(mask, p); }`},
		{"WARP_ALL", []string{"all_sync"}, `__device__ inline int $WARP_ALL(int p, MASK mask) { return $all_sync(mask, p); }`},
		// A wave's lanes run in step, so all that is left to do is to order their memory accesses.
		{"syncwarp", nil, `__device__ inline void $syncwarp(unsigned long long = 0) {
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
			primitive{name, []string{"words"}, "template <class T, class N> __device__ inline T $" + name + "(" + body},
			primitive{name + "_sync", []string{"words"}, "template <class M, class T, class N> __device__ inline T $" + name + "_sync(M, " + body})
	}
	list = append(list,
		primitive{"match_any_sync", []string{"words", "ballot_sync"}, `template <class T> __device__ inline BITS $match_any_sync(MASK mask, T v) {
  BITS same = $ballot_sync(mask, 1);
  $words(v, [&](int x) {
    for (int i = 0; i < WIDTH; i++) if (__shfl(x, i, WIDTH) != x) same &= ~((BITS)1 << i);
    return x;
  });
  return same;
}`},
		primitive{"match_all_sync", []string{"match_any_sync"}, `template <class T> __device__ inline BITS $match_all_sync(MASK mask, T v, int *all) {
  BITS lanes = $ballot_sync(mask, 1);
  *all = $match_any_sync(mask, v) == lanes;
  return *all ? lanes : 0;
}`})
	for _, op := range [][2]string{{"add", "r + x"}, {"min", "x < r ? x : r"}, {"max", "x > r ? x : r"}, {"and", "r & x"}, {"or", "r | x"}, {"xor", "r ^ x"}} {
		list = append(list, primitive{"reduce_" + op[0] + "_sync", []string{"ballot_sync"}, fmt.Sprintf(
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

// A laneModel is one meaning of "warp". It supplies the primitives that have no code of their own.
type laneModel struct {
	prefix  string
	replace *strings.Replacer
	code    map[string]string
}

func newLaneModel(prefix, width, mask, bits string, code map[string]string) *laneModel {
	return &laneModel{prefix, strings.NewReplacer("$", prefix, "WIDTH", width, "MASK", mask, "BITS", bits), code}
}

var (
	// In warpModel each half of a 64-lane wave is a warp of its own.
	warpModel = newLaneModel("gpuext_warp_", "32", "unsigned", "unsigned", map[string]string{
		"ballot_sync": `__device__ inline unsigned $ballot_sync(unsigned mask, int p) {
  return (unsigned)(__ballot(p) >> (__lane_id() & 32)) & mask;
}`})
	// In waveModel the warp is the wave, and CUDA's 0xffffffff still means all of it.
	waveModel = newLaneModel("gpuext_wave_", "warpSize", "gpuext_wave_mask", "unsigned long long", map[string]string{
		"mask": `struct $mask {
  BITS bits;
  template <class T> __device__ $mask(T m) : bits(sizeof(T) > 4 ? m : ~(unsigned)m ? (unsigned)m : ~0ull) {}
};`,
		"ballot_sync": `__device__ inline BITS $ballot_sync(MASK mask, int p) { return __ballot(p) & mask.bits; }`})
)

// typeParameter matches names that a project may have taken for macros, and that the prelude spells as reserved ones.
var typeParameter = regexp.MustCompile(`\b[TFGMNPU]\b`)

var primitiveByName = func() map[string]*primitive {
	byName := map[string]*primitive{}
	for i, p := range primitives {
		byName[p.name] = &primitives[i]
	}
	return byName
}()

func isPrimitive(name string) bool {
	rest, ok := strings.CutPrefix(name, "__")
	return ok && rest != "words" && rest != "mask" && primitiveByName[rest] != nil
}

// isOldPrimitive reports whether a primitive has one of CUDA's old names, without _sync, which are HIP's present ones.
func isOldPrimitive(name string) bool {
	return !strings.HasSuffix(name, "_sync") && name != "__syncwarp" && name != "__activemask"
}

// primitive returns the warp function of CUDA that token i names, or nil.
func (s *source) primitive(i int) *primitive {
	name := s.at(i)
	if !isPrimitive(name) || s.symbols[name].own || s.is(i-1, ".", "->", "##") || s.at(i+1) == "##" {
		return nil
	}
	// The standard library has variables with the old names.
	if isOldPrimitive(name) && (s.traits&writtenForHIP != 0 || s.arms[i] == rocmOnly || s.at(i+1) != "(" && s.kind(i+1) != cpp.End) {
		return nil
	}
	return primitiveByName[name[2:]]
}

// need has the prelude define a primitive for one of the two widths, and returns its name there.
func (s *source) need(p *primitive, native bool) string {
	name := warpModel.prefix + p.name
	if native {
		name = waveModel.prefix + p.name
	}
	s.define(name)
	for _, other := range p.needs {
		s.need(primitiveByName[other], native)
	}
	return name
}

func (s *source) define(name string) {
	if s.needs == nil {
		s.needs = map[string]bool{}
	}
	s.needs[name] = true
}

// hoistPreludes gives the prelude of a file that is included inside braces to its includers.
func (p *project) hoistPreludes() {
	for _, s := range p.order {
		for _, inc := range s.includes {
			if inc.header != nil && inc.header.nested {
				for name := range inc.header.needs {
					s.define(name)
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
	write := func(to *strings.Builder, name, code string) {
		fmt.Fprintf(to, "#ifndef %s\n#define %[1]s\n%s\n#endif\n", strings.ToUpper(name), typeParameter.ReplaceAllString(code, "_${0}p"))
	}
	if s.needs["gpuext_card"] {
		write(&device, "gpuext_card", s.archPrelude())
	}
	for _, model := range []*laneModel{warpModel, waveModel} {
		for _, p := range primitives {
			if code := p.code + model.code[p.name]; code != "" && s.needs[model.prefix+p.name] {
				write(&device, model.prefix+p.name, model.replace.Replace(code))
			}
		}
	}
	for _, f := range supplies {
		if name := "gpuext_" + f.name; s.needs[name] && f.forHost {
			write(&host, name, f.code)
		} else if s.needs[name] {
			write(&device, name, f.code)
		}
	}
	body := "#include <" + runtimeHeader + ">\n" + device.String()
	if s.extension() != ".cu" { // a host compiler may read it too, perhaps inside extern "C"
		body = "#ifdef __HIPCC__\nextern \"C++\" {\n" + body + "}\n#endif\n"
	}
	return preludeStart + "\n" + body + host.String() + preludeEnd + "\n"
}

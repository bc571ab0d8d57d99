package hipify

import (
	"regexp"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// symbols holds what a file and its headers declare that bears on translation.
type symbols map[string]symbol

type symbol struct {
	// states is set for a macro that is defined for one vendor only, and so can guard code itself.
	states   [2]macroState
	shared   bool // it is also defined where both vendors compile
	own      bool // a name in the table that the project declares for itself
	isGlobal bool // a warpSize that it declares outside any namespace

	inherited bool // a header has it from its includer, and does not pass it on to others

	is64OnROCm, is32    bool
	isNarrow            bool // the shape of a block that is an odd number of warps wide
	isFunction, isClass bool
	isMember            bool      // a function that is defined outside its class
	isCUB               bool      // an alias of CUB's namespace or hipCUB's
	allLanes            laneFlags // a mask of every lane has the width of its bits
	givesMask           bool      // its value is a set of lanes, as a ballot's is
	launches            bool      // a kernel, or host code that only launches some
	lanes               laneFlags
	helper              *helper // set if translation chooses its width
}

func (sym symbol) isSwitch() bool { return !sym.shared && sym.states[rocm] != sym.states[cuda] }

func (all symbols) merge(other symbols) {
	for name, b := range other {
		a, ok := all[name]
		if b.inherited {
			continue
		}
		if !ok || a.inherited {
			all[name] = b
			continue
		}
		for v, state := range b.states {
			if a.states[v] == undefined {
				a.states[v] = state
			}
		}
		a.shared, a.own, a.isGlobal = a.shared || b.shared, a.own || b.own, a.isGlobal || b.isGlobal
		a.is64OnROCm, a.is32 = a.is64OnROCm || b.is64OnROCm, a.is32 || b.is32
		a.isFunction, a.launches = a.isFunction || b.isFunction, a.launches || b.launches
		a.isClass, a.givesMask = a.isClass || b.isClass, a.givesMask || b.givesMask
		a.isMember, a.isCUB = a.isMember || b.isMember, a.isCUB || b.isCUB
		a.allLanes = max(a.allLanes, b.allLanes)
		a.lanes |= b.lanes
		a.helper = a.helper.join(b.helper)
		all[name] = a
	}
}

// inherit gives a header what is declared before its #include, since it need not include that itself.
func (all symbols) inherit(other symbols) {
	for name, sym := range other {
		if old, ok := all[name]; !ok || old.inherited && !sym.inherited {
			sym.inherited = true
			all[name] = sym
		}
	}
}

// traits are facts about a file together with the headers that it includes.
type traits uint16

const (
	usesTorch     traits = 1 << iota
	hasDeviceCode        // so it needs the runtime's header, which nvcc includes unasked and hipcc does not
	hasRuntime           // it includes that header, or does without it by using the compiler's builtins
	writtenForHIP        // it includes that header outside any guard, or is a translation already
	hasCode              // it is more than directives
	lateRuntime          // some of that code comes before the runtime's header
	opensCUB             // it has "using namespace cub" or "using cub::name"
	callsMinMax          // it calls min or max without a namespace
	testsNVIDIA          // it names a macro that gives NVIDIA's architecture or version
	comparesArch         // it uses the value of __CUDA_ARCH__
	hasTorchWaves        // it includes kernels of PyTorch's own, or compares C10_WARP_SIZE in an #if; both follow the wave whatever is assumed
)

var widthName = regexp.MustCompile(`(?i)(warp|wave|wavefront|simd|subgroup)_?(size|sz|width|threads|lanes)|(threads|lanes)_?per_?(warp|wave)|^k?_?(warp|wave|lanes)$`)

var (
	laneName = regexp.MustCompile(`(?i)warp|wave|lane`)
	logName  = regexp.MustCompile(`(?i)log|lg2|shift|bits`)
)

// derivesFrom64 reports whether a constant of this name and value is the last lane of 64, or the logarithm of their number.
func derivesFrom64(name string, n int64) bool {
	return (n == 63 || n == 6 && logName.MatchString(name)) && laneName.MatchString(name)
}

func namesAWidth(name string) bool {
	return widthName.MatchString(name) && !strings.Contains(strings.ToLower(name), "max")
}

// definedWidths returns the symbols of the defines, such as WARP_SIZE=64, by which a build gives its sources the wave's width.
func definedWidths(defines []string) symbols {
	all := symbols{}
	for _, define := range defines {
		if name, value, _ := strings.Cut(define, "="); namesAWidth(name) && (value == "64" || value == "warpSize" || nativeWidths[value]) {
			all[name] = symbol{is64OnROCm: true, lanes: widthNative}
		}
	}
	return all
}

// learnMacro records the #define whose name is token i. It is certain if its vendor always sees it.
func (s *source) learnMacro(i int, where arm, certain bool) {
	name, end := s.at(i), s.directiveEnd(i)
	sym, known := s.symbols[name]
	if sym.inherited { // only what the file itself says counts
		sym, known = symbol{}, false
	}
	before := sym

	state := opaque
	if v := s.valueOf(i+1, end, noMacros); !certain {
		state = unknown
	} else if v.exact && (v.n == 0 || v.n == 1) {
		state = zero + macroState(v.n)
	}
	switch {
	case where == rocmOnly:
		sym.states[rocm] = state
	case where == cudaOnly:
		sym.states[cuda] = state
	case known:
		sym.shared = true
	}
	// "#define cudaMalloc hipMalloc" is a port by hand, guarded or not.
	if name == "warpSize" || s.inTable(name) && (where == rocmOnly || hasAnyPrefix(strings.ToLower(s.at(i+1)), "hip", "roc", "__hip") ||
		where == shared && builtin().names.entries[name] == none) {
		sym.own, sym.isGlobal = true, true
	}
	if sym != before {
		s.symbols[name] = sym
	}
	if !s.hasParameters(i) {
		s.learnWidth(name, i+1, end, where)
	}
}

func (s *source) inTable(name string) bool {
	return builtin().names.has(name) || builtin().torchV1.has(name) || isPrimitive(name) || supplied(name) != nil
}

// learnWidth records a macro or constant whose value, tokens [i, end), could be a wave's width.
func (s *source) learnWidth(name string, i, end int, where arm) {
	// A header's "#ifndef WARP_SIZE" gives way to its includer, so what is inherited counts too.
	before := s.symbols[name]
	if sym := s.widthOf(before, name, i, end, where); sym != before {
		sym.inherited = false
		s.symbols[name] = sym
	}
}

// widthOf adds to a symbol what its value, tokens [i, end), says of widths.
func (s *source) widthOf(sym symbol, name string, i, end int, where arm) symbol {
	v := s.valueOf(i, end, noMacros)
	n, isNumber := v.n, v.exact
	native := end-i == 1 && where != cudaOnly && !s.symbols[s.at(i)].own &&
		(nativeWidths[s.at(i)] && (where == rocmOnly || !s.holdsTo32(i)) || s.at(i) == "warpSize" && s.meansWave(where))
	// A width that ROCm gets from elsewhere, such as a compiler's flag, is the wave's.
	if other := s.symbols[s.at(i)]; where == rocmOnly && !isNumber && i < end && (!other.is32 || other.lanes&widthNative != 0) {
		native = native || namesAWidth(name)
	}
	if where != cudaOnly && end-i <= 4 {
		sym.allLanes = max(sym.allLanes, s.widthOfAllLanes(i))
	}
	if native = native || where == rocmOnly && derivesFrom64(name, n); !native && n != 32 && (n != 64 || where != rocmOnly) {
		return sym
	}
	sym.is32 = sym.is32 || n == 32
	sym.is64OnROCm = sym.is64OnROCm || n == 64
	named := namesAWidth(name)
	switch {
	case native || sym.is64OnROCm && (sym.is32 || named):
		sym.lanes = sym.lanes&^width32 | widthNative
	case named && sym.lanes&widthNative == 0:
		sym.lanes |= width32
	}
	return sym
}

// notTypes can come before a name that is used, not declared.
var notTypes = []string{"return", "else", "case", "do", "throw", "sizeof", "new", "delete", "struct", "class", "enum",
	"union", "typename", "const", "typedef", "namespace", "define", "ifdef", "ifndef", "if", "elif", "defined", "undef",
	"co_return", "and", "or", "not", "goto", "operator"}

// declares reports whether token i is the name in a declaration of a variable, function or alias.
func (s *source) declares(i int) bool {
	return s.kind(i-1) == cpp.Ident && !s.is(i-1, notTypes...) && !s.isMacroName(i-1)
}

// givesConstant reports whether the name at i is declared as a constant of one token.
func (s *source) givesConstant(i int) bool {
	return s.punct(i+1) == '=' && s.kind(i+2) != cpp.Punct && s.is(i+3, ";", ",", "}", ">") && s.declaresConstant(i)
}

// learnName records what the identifier at i shows. Local names are left to examine.
func (s *source) learnName(i int, name string, where arm, in *scope) {
	// Outside its class or namespace, such a warpSize hides nothing. Inside, 32 is as good as its name.
	if name == "warpSize" && (in.level() == classLevel || in.level() == namespaceLevel && where == shared && s.spell(i+1, i+3) == "=32;") {
		return
	}
	if s.givesConstant(i) && !in.isLocal(s) {
		s.learnWidth(name, i+2, i+3, where)
	} else if where == rocmOnly && (s.isWritten(i) || s.punct(i+1) == '{') && s.declaresConstant(i) && !in.isLocal(s) {
		s.learnWidth(name, i+2, max(i+2, s.next(i+2, ";", ",", "}")), where)
	}
	if where == cudaOnly {
		return
	}
	own := false
	switch name {
	case "__global__", "threadIdx", "blockIdx", "blockDim", "__syncthreads":
		s.traits |= hasDeviceCode
	case "__builtin_amdgcn_workitem_id_x":
		s.traits |= hasRuntime
	case "at", "c10", "torch":
		if s.at(i+1) == "::" {
			s.traits |= usesTorch
		}
	case "min", "max":
		if s.is(i+1, "(", "") && !s.is(i-1, ".", "->") && (s.at(i-1) != "::" || !s.is(i-2, "std", ">")) {
			s.traits |= callsMinMax
		}
	case "cub":
		own = s.at(i-1) == "namespace" && s.at(i+1) == "="
		s.learnCUB(i)
	case "hipcub":
		s.learnCUB(i)
	case "warpSize":
		own = s.declares(i) && !in.isLocal(s)
	default:
		switch t := builtin(); {
		case supplied(name) != nil:
			own = s.declares(i) && s.at(i+1) == "(" && where == rocmOnly
		case t.names.has(name):
			own = s.declares(i) && s.is(i+1, "(", "=", ";") && (where == rocmOnly || t.names.entries[name] == none)
		case t.torchV1.has(name):
			own = s.is(i-1, "class", "struct") && s.is(i+1, "{", ":", "final") || s.declares(i) && s.is(i+1, "(", "=")
		}
	}
	if own && (!in.isLocal(s) || s.at(i+1) == "(" || name == "cub" || where == rocmOnly) {
		sym := s.symbols[name]
		if home := in.inner().namespace; home == nil {
			sym.isGlobal = true
		} else if name == "warpSize" {
			s.project.homes[home.name] = true
		}
		sym.own, sym.inherited = true, false
		s.symbols[name] = sym
	}
}

// declaresConstant reports whether the name at i, which is given a value, is a constant, an enumerator or a template's parameter.
func (s *source) declaresConstant(i int) bool {
	return s.at(i-1) == "int" && (s.at(i+3) == ">" || s.at(i-2) == "<") || s.mentions(i-4, i, "const", "constexpr", "enum")
}

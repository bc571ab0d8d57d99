package hipify

import (
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// An item is a macro, or a declaration outside any function or class. Each has one width of warp.
type item struct {
	file       *source
	start, end int // tokens
	name       string
	nameAt     int
	namespace  *namespace

	isValue                       bool // a constant or a macro without parameters: naming a width is not yet using it
	isMacro, isFunction, isKernel bool
	onDevice                      bool

	reading
	helper  *helper
	callers laneFlags // the widths of the code that uses it
}

// A namespace is one that is open around an item. The global one is nil.
type namespace struct {
	name  string // as written, such as a::b
	outer *namespace
}

// sees reports whether the names of the given namespace are in reach of the item without a qualifier.
func (it *item) sees(name string) bool {
	const deepest = 32
	for n, depth := it.namespace, 0; n != nil && depth < deepest; n, depth = n.outer, depth+1 {
		if slices.Contains(strings.Split(n.name, "::"), name) {
			return true
		}
	}
	return it.file.at(it.nameAt-1) == "::" && it.file.at(it.nameAt-2) == name
}

// A reading is what examine learns of an item.
type reading struct {
	flags     laneFlags
	evidence  [bothWidths]int // the first token that shows each width
	givesMask bool            // its value is a set of lanes
	first     int             // the first token whose meaning depends on the width
	ported    int             // the first token that brings prefersWave
	coalesced int             // its last call of coalesced_threads, or 0
	uses      []*helper
	launches  []launch
	widths    []int // the tokens that ask for a warp's size, and whose answer translation chooses
	spanning  []int // those that bring spansUnlessFixed themselves
	spins     []int // the loops in which one warp may wait for another
	barriers  []int // the calls of __syncthreads that only some warps reach
}

// A launch is a mention of a kernel, or of host code that does nothing with widths but launch one.
type launch struct {
	token  int
	kernel symbol
	narrow int // the token that makes its blocks 32 threads wide, or 0
}

// mayDivide holds the first characters of the tokens that split looks at.
var mayDivide = [256]bool{'(': true, ')': true, '=': true, '{': true, '}': true, ';': true, 's': true, 'c': true, '_': true}

// split divides the code that ROCm compiles into items.
func (s *source) split() []*item {
	const longestName = 16 // tokens
	var items []*item
	var open *item
	var within *namespace
	braces, parens := 0, 0
	for i := 0; i < len(s.tokens); i++ {
		if s.tokens[i].Kind == cpp.Directive {
			end := s.directiveEnd(i)
			if s.arms[i].live() && s.isMacroName(i+2) && i+2 < end {
				items = append(items, &item{file: s, start: i + 3, end: end, name: s.at(i + 2), nameAt: i + 2, namespace: within, isMacro: true, isValue: !s.hasParameters(i + 2)})
			}
			i = end
			continue
		}
		if !s.arms[i].live() {
			continue
		}
		if open == nil {
			open = &item{file: s, start: i, end: len(s.tokens), nameAt: i, namespace: within}
			items = append(items, open)
		}
		if t := &s.tokens[i]; !mayDivide[s.text[t.Pos]] {
			continue
		}
		text, closes := s.at(i), false
		outermost := braces == 0 && parens == 0
		switch text {
		case "(":
			if outermost && open.name == "" && s.kind(i-1) == cpp.Ident && !takesNoParameters(s.at(i-1)) {
				open.name, open.nameAt, open.isFunction = s.at(i-1), i-1, true
			}
			parens++
		case ")":
			parens = max(0, parens-1)
		case "=":
			if outermost && open.name == "" && s.kind(i-1) == cpp.Ident && s.at(open.start) != "template" {
				open.name, open.nameAt, open.isValue = s.at(i-1), i-1, true
			}
		case "struct", "class":
			if outermost && open.name == "" && s.is(i+2, "{", ":", "<", "final") {
				open.name, open.nameAt = s.at(i+1), i+1
			}
		case "__device__":
			open.onDevice = true
		case "__global__":
			open.onDevice, open.isKernel = true, open.isKernel || outermost
		case "{":
			closes = braces == 0 && (s.is(open.start, "namespace") || s.is(open.start+1, "namespace") || s.at(i-2) == "extern")
			if closes {
				within = &namespace{strings.TrimPrefix(s.spell(max(open.start+1, i-longestName), i-1), "namespace"), within}
			} else {
				braces++
			}
		case "}":
			if braces == 0 && within != nil {
				within = within.outer
			}
			braces = max(0, braces-1)
			closes = braces == 0
		case ";":
			closes = braces == 0
			if closes && open.name == "" && s.at(open.start) == "typedef" {
				open.name, open.nameAt, open.isValue = s.at(i-1), i-1, true
			}
		}
		if closes {
			open.end, open, parens = i+1, nil, 0
		}
	}
	return items
}

func (it *item) show(flags laneFlags, i int) {
	for _, width := range []laneFlags{width32, widthNative} {
		if flags&width != 0 && it.flags&width == 0 {
			it.evidence[width] = i
		}
	}
	if flags&flexible != 0 && it.flags&flexible == 0 {
		it.first = i
	}
	if flags&prefersWave != 0 && it.flags&prefersWave == 0 {
		it.ported = i
	}
	it.flags |= flags
}

// publish lets later code see the item's flags under its name.
func (it *item) publish(names *laneNames) {
	sym := it.file.symbols[it.name]
	flags := it.flags
	if flags&bothWidths == bothWidths {
		flags &^= width32 // reported here, and not again at each use
	}
	if !it.isValue {
		flags &^= isWarpSize
	}
	var helpers []*helper
	switch {
	case it.name == "" || it.name == "operator" || it.name == "warpSize" || isPrimitive(it.name) && !sym.own:
		return
	case it.isKernel:
		sym.launches = true
	case len(it.launches) > 0 && flags != 0 && it.isFunction:
		return // it settles the width of its launches, which is no concern of its callers
	case len(it.launches) > 0 && flags == 0:
		sym.launches = true
		for _, l := range it.launches {
			flags |= l.kernel.lanes
			if l.kernel.helper != nil {
				helpers = append(helpers, l.kernel.helper)
			}
		}
	}
	if flags == 0 {
		return
	}
	sym.lanes |= flags
	sym.givesMask = sym.givesMask || it.givesMask
	sym.isFunction, sym.isClass, sym.inherited = it.isFunction, !it.isFunction && !it.isValue && !it.isMacro, false
	sym.isMember = sym.isMember || it.isFunction && it.file.at(it.nameAt-1) == "::"
	if it.isValue && sym.lanes&widthNative != 0 {
		sym.lanes &^= width32
	}
	if flags&flexible != 0 && it.helper == nil {
		it.helper = &helper{items: []*item{it}}
		sym.helper = it.helper.join(sym.helper)
	}
	if it.helper != nil {
		it.helper.others = helpers
	}
	it.file.symbols[it.name] = sym
	names.all.add(it.name, it.name)
}

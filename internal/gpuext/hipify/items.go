package hipify

import (
	"math/bits"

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

// seesOwnWarpSize reports whether the item is in a namespace that declares a warpSize.
func (it *item) seesOwnWarpSize() bool {
	const deepest = 32
	s := it.file
	for n, depth := it.namespace, 0; n != nil && depth < deepest; n, depth = n.outer, depth+1 {
		if s.project.homes[n.name] {
			return true
		}
	}
	return s.at(it.nameAt-1) == "::" && s.project.homes[s.at(it.nameAt-2)]
}

// A reading is what examine learns of an item.
type reading struct {
	flags     laneFlags
	shownAt   [16]int // by bit: the first token that brings each flag
	givesMask bool    // its value is a set of lanes
	coalesced int     // its last call of coalesced_threads, or 0
	uses      []*helper
	launches  []launch
	widths    []int  // the tokens that ask for a warp's size, and whose answer translation chooses
	spanning  []int  // those that bring spansUnlessFixed themselves
	hazards   []note // what to warn of if two warps share a wave
}

// A launch is a mention of a kernel, or of host code that does nothing with widths but launch one.
type launch struct {
	token  int
	kernel symbol
	narrow int // the token that makes its blocks 32 threads wide, or 0
}

// mayDivide holds the first characters of the tokens that split looks at.
var mayDivide = [256]bool{'(': true, '=': true, '{': true, '}': true, ';': true, 's': true, 'c': true, '_': true}

// split divides the code that ROCm compiles into items.
func (s *source) split() []*item {
	var items []*item
	var open *item
	var in scope
	for i := 0; i < len(s.tokens); i++ {
		if s.tokens[i].Kind == cpp.Directive {
			end := s.directiveEnd(i)
			if s.arms[i].live() && s.isMacroName(i+2) && i+2 < end {
				items = append(items, &item{file: s, start: i + 3, end: end, name: s.at(i + 2), nameAt: i + 2, namespace: in.inner().namespace, isMacro: true, isValue: !s.hasParameters(i + 2)})
			}
			i = end
			continue
		}
		if !s.arms[i].live() {
			continue
		}
		if open == nil {
			open = &item{file: s, start: i, end: len(s.tokens), nameAt: i, namespace: in.inner().namespace}
			items = append(items, open)
		}
		outermost := in.parens == 0 && in.level() <= namespaceLevel
		if in.see(s, i); !mayDivide[s.text[s.tokens[i].Pos]] {
			continue
		}
		switch text, unnamed := s.at(i), outermost && open.name == ""; {
		case text == "__device__" || text == "__global__":
			open.onDevice, open.isKernel = true, open.isKernel || outermost && text == "__global__"
		case unnamed && text == "(" && s.kind(i-1) == cpp.Ident && !takesNoParameters(s.at(i-1)):
			open.name, open.nameAt, open.isFunction = s.at(i-1), i-1, true
		case unnamed && (text == "=" && s.kind(i-1) == cpp.Ident && s.at(open.start) != "template" || text == ";" && s.at(open.start) == "typedef"):
			open.name, open.nameAt, open.isValue = s.at(i-1), i-1, true
		case unnamed && (text == "struct" || text == "class") && s.is(i+2, "{", ":", "<", "final"):
			open.name, open.nameAt = s.at(i+1), i+1
		}
		if c := s.punct(i); (c == '{' || c == '}' || c == ';') && in.level() <= namespaceLevel {
			open.end, open, in.parens, in.started = i+1, nil, 0, false
		}
	}
	return items
}

// show gives the item the flags that token i brings.
func (it *item) show(flags laneFlags, i int) {
	for fresh := uint(flags &^ it.flags); fresh != 0; fresh &= fresh - 1 {
		it.shownAt[bits.TrailingZeros(fresh)] = i
	}
	it.flags |= flags
}

// evidence returns the first token that brought a flag.
func (it *item) evidence(flag laneFlags) int { return it.shownAt[bits.TrailingZeros(uint(flag))] }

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

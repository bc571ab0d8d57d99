package hipify

import (
	"fmt"
	"maps"
	"slices"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// Code that has run only on NVIDIA mixes warpSize freely with 31, 32 and 32-bit masks, so naming it shows nothing.
// Such code gets 32 lanes throughout, which is always right. The wave's width is for code that translation cannot
// hold to 32, such as C10_WARP_SIZE and ballots ported by hand, and for what that code calls.
// Code that shows no width takes that of the code which it calls, is called by, launches or is launched by.

// laneFlags say how code depends on the width of a wave.
type laneFlags uint16

const (
	width32          laneFlags = 1 << iota // it counts on 32 lanes
	widthNative                            // it sizes itself by the hardware's width
	flexible                               // it uses a warp function or warpSize, whose width translation chooses
	namesWidth                             // it uses warpSize
	isWarpSize                             // it is a macro for warpSize
	byHand                                 // it uses HIP's own warp functions behind a ROCm guard
	spansHalves                            // one of them mixes the two halves of a wave
	spansUnlessFixed                       // it uses a shuffle or vote that spans the wave, unless translation gives that a width
	numbersLanes                           // it uses a lane's place in the wave, likewise
	prefersWave                            // it was ported for the wave's width, which it gets unless something shows 32 lanes
	shown32                                // among an item's callers: one has 32 lanes for a reason, and not only by default
	isUsed                                 // among a helper's marks: some item uses it
	fillsWaves                             // it is right only in blocks that are a whole number of waves

	bothWidths = width32 | widthNative
)

// nativeWidths are the portable names of the hardware's width.
var nativeWidths = map[string]bool{
	"C10_WARP_SIZE": true, "CUB_PTX_WARP_THREADS": true, "HIPCUB_WARP_THREADS": true, "HIPCUB_DEVICE_WARP_THREADS": true,
	"__AMDGCN_WAVEFRONT_SIZE": true, "__AMDGCN_WAVEFRONT_SIZE__": true, "__builtin_amdgcn_wavefrontsize": true,
}

// meansWave reports whether warpSize, in the given arm of this file, was written for the hardware's width.
func (s *source) meansWave(where arm) bool {
	return where == rocmOnly || s.project.opt.NativeWarps || s.traits&writtenForHIP != 0
}

// A helper gathers the items of one name, so that one which shows no width can take that of its users.
type helper struct {
	items  []*item
	others []*helper // of the same name from other files, or the kernels that it launches
	marked laneFlags
}

func (h *helper) join(other *helper) *helper {
	switch {
	case h == nil:
		return other
	case other == nil || other == h || slices.Contains(h.others, other):
		return h
	}
	return &helper{others: []*helper{h, other}}
}

func (h *helper) mark(widths laneFlags) {
	if h.marked&widths == widths {
		return
	}
	h.marked |= widths
	for _, other := range h.others {
		other.mark(widths)
	}
	for _, it := range h.items {
		if it.flags&bothWidths == 0 {
			it.assume(widths &^ isUsed)
		}
	}
}

func (it *item) assume(widths laneFlags) {
	it.callers |= widths
	for _, h := range it.uses {
		h.mark(widths)
	}
}

// native reports whether the item's warp is the whole wave.
func (it *item) native() bool {
	if it.flags&bothWidths != 0 {
		return it.flags&widthNative != 0
	}
	return it.callers == widthNative
}

// followsWave reports whether anything in the file, or of PyTorch's that it includes, has the wave's width.
func (s *source) followsWave() bool {
	return s.traits&hasTorchWaves != 0 || slices.ContainsFunc(s.items, func(it *item) bool { return it.native() || it.flags&fillsWaves != 0 })
}

// laneNames is what all files together say of names.
type laneNames struct {
	all    *dictionary          // every name that may bear on lanes
	widths map[string]laneFlags // for a header that uses a width which only its includer defines
	owners map[string]bool      // the classes that have a warpSize of their own
	locals map[string]variable  // room for examine to work in
}

func (p *project) laneNames() *laneNames {
	names := &laneNames{newDictionary(0), map[string]laneFlags{}, map[string]bool{}, map[string]variable{}}
	for _, name := range slices.Concat([]string{"warpSize", "warp_size", "coalesced_threads"}, attributeGetters, warpAttributes,
		cubLaneFunctions, torchLaneFunctions, torchReductions, torchBlockReductions, torchShuffles, hipLaneFunctions,
		slices.Collect(maps.Keys(warpClasses)), slices.Collect(maps.Keys(nativeWidths))) {
		names.all.add(name, name)
	}
	for _, p := range primitives {
		names.all.add("__"+p[0], p[0])
	}
	for _, s := range p.order {
		for name, sym := range s.symbols {
			if sym.lanes != 0 || sym.is32 {
				names.all.add(name, name)
			}
			if names.widths[name]|sym.lanes != names.widths[name] && widthName.MatchString(name) {
				names.widths[name] |= sym.lanes
			}
		}
	}
	return names
}

// decideWidths gives every item its width: the one that it shows, else that of its users, else 32.
func (p *project) decideWidths() {
	names := p.laneNames()
	var items, unsettled []*item
	for _, s := range p.order {
		s.findItems(names)
		items = append(items, s.items...)
	}
	for _, it := range items {
		for _, l := range it.launches {
			if l.narrow != 0 && l.kernel.helper != nil {
				l.kernel.helper.mark(width32 | shown32)
			}
		}
		switch {
		case it.flags&widthNative != 0:
			it.assume(widthNative)
		case it.flags&width32 != 0:
			it.assume(width32 | shown32)
		case it.flags != 0 && (it.helper == nil || it.helper.marked&isUsed == 0):
			unsettled = append(unsettled, it)
		}
	}
	p.settlePorts(items)
	var hosts []*item
	for _, it := range unsettled {
		switch isRoot := it.isKernel || it.helper == nil || len(it.launches) > 0; {
		case it.callers != 0:
		case it.isFunction && !it.onDevice && len(it.launches) == 0 && it.flags&namesWidth != 0:
			hosts = append(hosts, it)
		// A header's callers may be in a file that was not given.
		case it.file.widths == widthNative && (!isRoot && !IsUnit(it.file.path) || p.opt.NativeWarps):
			it.assume(widthNative)
		case isRoot && it.flags&namesWidth != 0:
			it.assume(width32 | shown32)
		case isRoot:
			it.assume(width32)
		}
	}
	decideHosts(hosts, items)
	for _, it := range items {
		it.reportWidths()
		it.assignRoles()
	}
}

// assignRoles tells rewrite the item's width. A macro may be defined inside a function, and comes after it.
func (it *item) assignRoles() {
	roles := it.file.roles
	for i := it.start; i < it.end; i++ {
		if roles[i] &^= followsWave; it.native() {
			roles[i] |= followsWave
		}
	}
	if it.native() {
		return
	}
	for _, i := range it.widths {
		roles[i] |= choosesWidth
	}
	for _, i := range it.spanning {
		if (it.flags&(width32|namesWidth) != 0 || it.callers&(shown32|widthNative) == shown32) && !it.file.isOutput {
			roles[i] |= needsWidth
		}
	}
}

// settlePorts gives the wave's width to the code that prefers it, unless that shares a function with code for 32 lanes,
// or all code is assumed to have 32.
func (p *project) settlePorts(items []*item) {
	open := slices.DeleteFunc(slices.Clone(items), func(it *item) bool { return it.flags&(bothWidths|prefersWave) != prefersWave })
	for again := true; again; {
		again = false
		for _, it := range open {
			if it.callers == 0 && (p.opt.assumed&has32Lanes != 0 || slices.ContainsFunc(it.uses, func(h *helper) bool { return h.marked&shown32 != 0 })) {
				it.assume(width32 | shown32)
				again = true
			}
		}
	}
	for _, it := range open {
		if it.callers == 0 {
			it.assume(widthNative)
		}
	}
}

// decideHosts gives a width to host functions that ask the device for it and launch nothing in sight: that of all kernels.
func decideHosts(hosts, items []*item) {
	var native, fixed *item
	for _, it := range items {
		if it.isKernel && it.native() {
			native = it
		} else if it.isKernel && it.flags != 0 {
			fixed = it
		}
	}
	for _, it := range hosts {
		if native != nil && fixed == nil {
			it.assume(widthNative)
			continue
		}
		it.assume(width32)
		if native != nil {
			it.file.report(it.evidence(flexible), ruleMixedWidth, fmt.Sprintf("this gives 32, which suits the kernel %s but not %s", fixed.name, native.name),
				"if it sizes the second, use at::cuda::warp_size() or ask for it behind a ROCm guard")
		}
	}
}

func (s *source) findItems(names *laneNames) {
	for _, inc := range s.includes {
		if inc.header != nil && inc.header != s && s.arms[inc.token].live() {
			s.symbols.merge(inc.header.symbols)
		}
	}
	if !s.mayUseLanes(names, 0, len(s.tokens)) {
		return
	}
	if s.includer != nil { // it may call what was included before it
		for _, inc := range s.includer.includes {
			if inc.header == s {
				break
			} else if inc.header != nil {
				s.symbols.inherit(inc.header.symbols)
			}
		}
	}
	items := s.split()
	examine := func() {
		for _, it := range items {
			if s.mayUseLanes(names, it.start, it.end) {
				it.examine(names)
				it.publish(names)
			}
		}
	}
	// A macro or a class can use names that are declared after it, so what was learnt takes a second round.
	if examine(); slices.ContainsFunc(items, func(it *item) bool { return it.flags != 0 }) {
		examine()
	}
	for _, it := range items {
		if it.flags != 0 || len(it.launches)+len(it.hazards) > 0 {
			s.items = append(s.items, it)
		}
		if !it.isValue {
			s.widths |= it.flags & bothWidths
		}
	}
}

// mayUseLanes spares most files the work of being split into items, and most items that of being examined.
func (s *source) mayUseLanes(names *laneNames, start, end int) bool {
	for i := start; i < end; i++ {
		switch t := &s.tokens[i]; {
		case t.Kind == cpp.Ident && (names.all.has(s.at(i)) || s.at(i) == "while" && s.isSpin(i)):
			return true
		case t.Kind == cpp.Number && s.at(i) != "0":
			n, _ := integer(s.at(i))
			if n == 31 || n == 32 || n == 5 && s.at(i-1) == ">" || (n == 64 || n == 63 || n == 6) && s.arms[i] == rocmOnly || n == 1 && s.punct(i+2) == '<' {
				return true
			}
		}
	}
	return false
}

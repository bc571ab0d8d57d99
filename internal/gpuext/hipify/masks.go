package hipify

import (
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// A ballot has a bit for each lane, so code that keeps one in 32 bits counts on 32 lanes.

var types32 = []string{"unsigned", "int", "uint32_t", "int32_t", "uint"}

func (s *source) returnsMask(i int) bool {
	return hasAnyPrefix(s.at(i), "__ballot", "__activemask", "__match_", "WARP_BALLOT", "WARP_ACTIVE_MASK", "MatchAny")
}

// follows32BitType reports whether an integer type of 32 bits, or a pointer to one, comes before token i.
func (s *source) follows32BitType(i int) bool {
	const mostQualifiers = 4
	for n := 0; n < mostQualifiers && s.is(i-1, "*", "&", "const", "__restrict__", "__restrict"); n++ {
		i--
	}
	return s.is(i-1, types32...) && s.at(i-2) != "long"
}

// countsBits32 reports whether token i starts the argument of a function that takes 32 bits of it.
func (s *source) countsBits32(i int) bool {
	if s.at(i-1) == "~" {
		i--
	}
	return s.at(i-1) == "(" && s.is(i-2, "__popc", "__ffs", "__clz", "__brev")
}

// assigned returns the name that is given the value from token i, perhaps through an index or a pointer, or -1.
func (s *source) assigned(i int) int {
	if s.at(i-1) != "=" || s.is(i-2, "=", "!", "<", ">") {
		return -1
	}
	if i -= 2; s.is(i, "|", "&", "^") {
		i--
	}
	for n := 0; n < 3 && s.at(i) == "]"; n++ {
		i = s.opener(i) - 1
	}
	if s.kind(i) != cpp.Ident || s.is(i-1, ".", "->") {
		return -1
	}
	return i
}

// widthOfAllLanes returns the width for which the operand from token i is the mask of every lane, or 0 if it is none.
func (s *source) widthOfAllLanes(i int) laneFlags {
	if s.punct(i) == '(' {
		i++
	}
	text := s.at(i)
	switch {
	case s.kind(i) == cpp.Ident:
		return s.symbols[text].allLanes
	case text == "~" && s.is(i+1, "0u", "0U"), strings.EqualFold(strings.TrimRight(text, "uU"), "0xffffffff"):
		return width32
	case text == "~" && hasAnyPrefix(strings.ToLower(s.at(i+1)), "0ul"), strings.EqualFold(strings.TrimRight(text, "uUlL"), "0xffffffffffffffff"):
		return widthNative
	}
	return 0
}

// compareMask reports whether the mask in tokens i to end is compared for equality. To ask if it has every lane shows a width.
func (e *examiner) compareMask(i, end int) bool {
	if !e.is(end+1, "=", "!") || e.at(end+2) != "=" {
		return false
	}
	e.it.show(e.widthOfAllLanes(end+3), i)
	return true
}

// followMask takes in the call at i, which gives a set of lanes, and sees where that goes.
func (e *examiner) followMask(i int) {
	end := i
	if e.at(i+1) == "(" {
		end = e.closer(i)
	}
	if e.spell(end+1, end+2) == ">>" {
		return
	}
	cast := e.at(i-1) == ")" && e.follows32BitType(i-1) || e.spell(i-2, i-1) == ">(" && e.follows32BitType(i-2)
	narrow := cast || e.countsBits32(i)
	if !e.compareMask(i, end) && e.is(end+1, ";", ",", ")", "&", "|", "^", "") { // and so not a condition
		for e.at(i-1) == "(" && e.kind(i-2) != cpp.Ident && e.at(end+1) == ")" {
			i, end = i-1, end+1
		}
		narrow = e.storesIn32Bits(i) || narrow
	}
	if narrow {
		e.it.show(width32, i)
	}
}

// storesIn32Bits reports whether the mask from token i is assigned to, or returned as, a 32-bit integer.
// It notes the variables, functions and macros that pass a mask on whole.
func (e *examiner) storesIn32Bits(i int) bool {
	it := e.it
	switch to := e.assigned(i); {
	case to >= 0:
		v, local := e.byName[e.at(to)]
		if v.isMask = e.at(to-1) == "auto"; v.isMask && local {
			e.byName[e.at(to)] = v
		}
		return v.has32Bits || e.follows32BitType(to)
	case e.at(i-1) == "return" && it.isFunction:
		it.givesMask = true
		return e.follows32BitType(it.nameAt)
	case it.isMacro && i == e.firstCode:
		it.givesMask = true
	}
	return false
}

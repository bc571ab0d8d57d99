package hipify

import (
	"fmt"
	"slices"
)

// reportWidths reports what cannot be right at the width that the item has got.
func (it *item) reportWidths() {
	s := it.file
	if s.extension() == ".hip" {
		return
	}
	fixed, native := it.evidence[width32], it.evidence[widthNative]
	switch {
	case it.flags&bothWidths == bothWidths && !it.isValue:
		// An arm for ROCm has its own uses for 32, such as cards with 32 lanes.
		if s.author(fixed) == shared || it.flags&(spansHalves|spansUnlessFixed) != 0 {
			s.reportMix(fixed, native)
			// A kernel whose lanes exchange nothing may split its threads by 32 for reasons of its own.
			isTile := it.flags&(flexible|byHand|spansHalves) == 0 && s.symbols[s.at(fixed)].is32 && !laneName.MatchString(s.at(fixed))
			if isTile || slices.ContainsFunc(it.launches, func(l launch) bool { return l.token == fixed && l.kernel.lanes&(flexible|byHand) == 0 }) {
				s.notes[len(s.notes)-1].wrong = false
			}
		}
	case it.flags&bothWidths == 0 && it.flags&flexible != 0 && it.callers&bothWidths == bothWidths:
		s.reportWrong(it.first, ruleMixedWidth, it.name+" is used both by code that counts on 32 lanes and by code that follows the wave's width",
			"give it a width parameter, or use one width throughout")
	}
	if it.coalesced != 0 && it.flags&(width32|namesWidth) != 0 && !it.native() && s.arms[it.coalesced] == shared {
		s.report(it.coalesced, ruleMixedWidth, "this group may span the wave, and so hold two of the 32-lane warps that the function counts on",
			"use tiled_partition<32>, unless any group will do")
	}
	for _, l := range it.launches {
		if l.narrow != 0 && l.kernel.lanes&widthNative != 0 && s.arms[l.narrow] == shared {
			s.reportMix(l.narrow, l.token)
		}
	}
	for _, i := range it.barriers {
		if !it.native() && s.arms[i] == shared {
			s.report(i, ruleWarpBarrier, "only some warps reach this barrier, which CUDA leaves undefined; the two warps of a 64-lane wave do not wait for each other at it",
				"move it out of the branch")
		}
	}
	for _, i := range it.spins {
		if !it.native() && s.arms[i] == shared {
			s.report(i, ruleWarpSpin, "two warps run in step in a 64-lane wave, so this loop never ends if it waits for the other one",
				"wait with __syncthreads(), or do the work that ends the wait inside the loop")
		}
	}
}

func (s *source) reportMix(fixed, native int) {
	s.reportWrong(fixed, ruleMixedWidth, fmt.Sprintf("this counts on 32 lanes, but %s follows the wave, which has 64 on some AMD cards", s.reason(native, "\x00")),
		"use 32 throughout, or the wave's width throughout with 64-bit masks")
	s.notes[len(s.notes)-1].other = native
}

// reason names token i, on the given line, as the cause of the wave's width.
func (s *source) reason(i int, line string) string {
	if name := s.at(i); s.arms[i] != rocmOnly || isPrimitive(name) || nativeWidths[name] || name == "warpSize" {
		return name + " on line " + line
	}
	return "the ROCm arm on line " + line
}

// nativeFunctions lists the functions and classes of the file that have got the wave's width.
func (s *source) nativeFunctions() []NativeFunction {
	var list []NativeFunction
	var lines lineIndex
	for _, it := range s.items {
		if !it.native() || it.flags == 0 || it.isMacro || it.isValue || it.name == "" || s.extension() == ".hip" {
			continue
		}
		if lines == nil {
			lines = indexLines(s.text)
		}
		why := "the code that it works with"
		if i := it.evidence[widthNative]; it.flags&widthNative != 0 {
			why = s.reason(i, fmt.Sprint(lines.line(s.tokens[i].Pos)))
		} else if it.flags&prefersWave != 0 {
			why = s.reason(it.ported, fmt.Sprint(lines.line(s.tokens[it.ported].Pos)))
		}
		list = append(list, NativeFunction{s.shown, lines.line(s.tokens[it.nameAt].Pos), it.name, why})
	}
	return list
}

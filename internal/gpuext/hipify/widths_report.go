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
	fixed, native := it.evidence(width32), it.evidence(widthNative)
	switch {
	case it.flags&bothWidths == bothWidths && !it.isValue:
		// An arm for ROCm has its own uses for 32, such as cards with 32 lanes.
		if s.author(fixed) == shared || it.flags&(spansHalves|spansUnlessFixed) != 0 {
			// A kernel whose lanes exchange nothing may split its threads by 32 for reasons of its own.
			isTile := it.flags&(flexible|byHand|spansHalves) == 0 && s.symbols[s.at(fixed)].is32 && !laneName.MatchString(s.at(fixed))
			launchesTile := slices.ContainsFunc(it.launches, func(l launch) bool { return l.token == fixed && l.kernel.lanes&(flexible|byHand) == 0 })
			s.reportMix(severityOf(!isTile && !launchesTile), fixed, native)
		}
	case it.flags&bothWidths == 0 && it.flags&flexible != 0 && it.callers&bothWidths == bothWidths:
		s.reportAs(Error, it.evidence(flexible), ruleMixedWidth, it.name+" is used both by code that counts on 32 lanes and by code that follows the wave's width",
			"give it a width parameter, or use one width throughout")
	}
	if it.coalesced != 0 && it.flags&(width32|namesWidth) != 0 && !it.native() && s.arms[it.coalesced] == shared {
		s.report(it.coalesced, ruleMixedWidth, "this group may span the wave, and so hold two of the 32-lane warps that the function counts on",
			"use tiled_partition<32>, unless any group will do")
	}
	for _, l := range it.launches {
		if l.narrow != 0 && l.kernel.lanes&(widthNative|fillsWaves) != 0 && s.arms[l.narrow] == shared {
			s.reportMix(Error, l.narrow, l.token)
		}
	}
	for _, n := range it.hazards {
		if !it.native() && s.arms[n.token] == shared {
			s.report(n.token, n.Rule, n.Message, n.Advice)
		}
	}
}

func (s *source) reportMix(severity string, fixed, native int) {
	s.reportAs(severity, fixed, ruleMixedWidth, fmt.Sprintf("this counts on 32 lanes, but %s follows the wave, which has 64 on some AMD cards", s.reason(native)),
		"use 32 throughout, or the wave's width throughout with 64-bit masks")
}

// reason names token i as the cause of the wave's width.
func (s *source) reason(i int) string {
	if name := s.at(i); s.arms[i] != rocmOnly || isPrimitive(name) || nativeWidths[name] || name == "warpSize" {
		return fmt.Sprint(name, " on line ", s.line(i))
	}
	return fmt.Sprint("the ROCm arm on line ", s.line(i))
}

// nativeFunctions lists the functions and classes of the file that have got the wave's width.
func (s *source) nativeFunctions() []NativeFunction {
	var list []NativeFunction
	for _, it := range s.items {
		if !it.native() || it.flags == 0 || it.isMacro || it.isValue || it.name == "" || s.extension() == ".hip" {
			continue
		}
		why := "the code that it works with"
		if it.flags&widthNative != 0 {
			why = s.reason(it.evidence(widthNative))
		} else if it.flags&prefersWave != 0 {
			why = s.reason(it.evidence(prefersWave))
		}
		list = append(list, NativeFunction{s.shown, s.line(it.nameAt), it.name, why})
	}
	return list
}

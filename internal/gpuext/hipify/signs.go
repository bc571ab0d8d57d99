package hipify

import (
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// The signs that code counts on 32 lanes. They matter only where it also follows the wave's width,
// since all other code gets 32 lanes anyway. They are read from tokens and local variables, so a 32 that arrives
// as an argument is not seen.

// isThreadIndex reports whether the operand that ends at token i differs between threads, by its value or its name.
func (e *examiner) isThreadIndex(i int) bool {
	if e.at(i) == ")" {
		open := e.opener(i)
		return open >= 0 && e.first(open, i, func(j int) bool { return e.kind(j) == cpp.Ident && e.isThreadIndex(j) }) >= 0
	}
	if e.at(i-1) == "." {
		return e.is(i-2, "threadIdx", "blockDim")
	}
	name := strings.ToLower(e.at(i))
	return e.byName[e.at(i)].perThread || name == "tx" || strings.Contains(name, "tid") || strings.Contains(name, "thread") || strings.Contains(name, "lane")
}

// isLane reports whether the operand that ends at token i is a thread's place in its block or its warp, or a warp's number.
func (e *examiner) isLane(i int) bool {
	if e.at(i-1) == "." {
		return e.at(i-2) == "threadIdx"
	}
	name := strings.ToLower(e.at(i))
	return e.byName[e.at(i)].perWarp || name == "tid" || name == "lane" || hasAnyPrefix(name, "lane_i", "lanei")
}

// splitsThreadIndex reports whether token i, of value n, takes a lane or a warp out of a thread's index:
// threadIdx.x % 32, tid / 32, tid & 31, tid & ~31 or tid >> 5.
func (e *examiner) splitsThreadIndex(i int, n int64) bool {
	switch {
	case n == 32 && e.is(i-1, "%", "/"), n == 31 && e.at(i-1) == "&":
		return e.isThreadIndex(i - 2)
	case n == 32 && e.spell(i-2, i-1) == "&(" && e.spell(i+1, i+2) == "-1", n == 5 && e.spell(i-2, i-1) == ">>", n == 31 && e.spell(i-2, i-1) == "&~":
		return e.isThreadIndex(i - 3)
	}
	return false
}

// splitsBy64 reports whether token i, of value n, ends a statement that does the same for 64 lanes.
func (e *examiner) splitsBy64(i int, n int64) bool {
	return e.at(i+1) == ";" && (n == 64 || n == 63 || n == 6) && e.splitsThreadIndex(i, map[int64]int64{64: 32, 63: 31, 6: 5}[n])
}

// countsTo32 reports whether token i, of value n, is otherwise the size of a warp:
// lane == 31, tid < 32, i += 32, warp * 32, 31 - lane, or the 32-bit 1 of 1u << lane.
func (e *examiner) countsTo32(i int, n int64) bool {
	if n == 1 {
		return e.punct(i+1) == '<' && e.punct(i+2) == '<' && !strings.ContainsAny(e.at(i), "lL") && e.at(i-1) != ")" && e.isLane(i+3)
	}
	if n != 31 && n != 32 {
		return false
	}
	switch before := e.spell(i-2, i-1); {
	case before == "+=":
		return n == 32 && e.byName[e.at(i-3)].perThread
	case before == "==" || before == "!=" || before == "<=" || before == ">=":
		return e.isLane(i - 3)
	case e.is(i-1, "<", ">", "*") && e.isLane(i-2):
		return true
	}
	return e.is(i+1, "-", "*") && e.isLane(i+2)
}

// narrowShape returns the token of a block's shape, from i, that makes it an odd number of warps wide, or 0.
func (e *examiner) narrowShape(i int) int {
	if e.at(i) == "dim3" {
		i += 2
	}
	if !e.is(i+1, ",", ")", ">", "}", ";") {
		return 0
	}
	v, local := e.byName[e.at(i)]
	if !local {
		v.symbol = e.symbols[e.at(i)]
	}
	if n, _ := integer(e.at(i)); n%64 == 32 || v.isNarrow || v.is32 && v.lanes&widthNative == 0 {
		return i
	}
	return 0
}

// narrowLaunch returns the narrowShape of the blocks, if the kernel at i is launched there.
func (e *examiner) narrowLaunch(i int) int {
	chevrons := e.first(i, i+reach, func(j int) bool { return e.is(j, ";", "") || e.punct(j) == '<' && e.spell(j, j+2) == "<<<" })
	if comma := e.next(chevrons, ",", ";"); e.at(chevrons) == "<" && e.at(comma) == "," {
		return e.narrowShape(comma + 1)
	}
	return 0
}

// boundsWarpLoop reports whether token i, of value n, makes a loop run over the steps of a 32-lane reduction or scan.
func (s *source) boundsWarpLoop(i int, n int64) bool {
	if n == 32 && s.at(i-1) == "=" && (s.spell(i+1, i+3) == "/2;" || s.spell(i+1, i+4) == ">>1;") {
		return true
	}
	if s.at(i+1) != ";" {
		return false
	}
	// The steps are counted as distances, or as five shifts.
	return (n == 32 || n == 5) && s.at(i-1) == "<" && s.at(i-3) == ";" ||
		n == 4 && (s.spell(i-2, i-1) == "<=" || s.at(i-1) == "=" && s.spell(i+3, i+5) == ">=0") ||
		n == 16 && s.at(i-1) == "=" && (s.at(i-2) == "<" || s.is(i+2, "while", "do") || s.spell(i+2, i+4) == "for(;" || s.at(i-3) == "(" || s.at(i-4) == "(" || s.at(i-5) == "(")
}

// hasWidthArgument reports whether token i calls a shuffle with its optional width.
func (s *source) hasWidthArgument(i int) bool {
	return strings.HasPrefix(s.at(i), "__shfl") && len(s.arguments(i)) == 3+strings.Count(s.at(i), "_sync")
}

// isShuffleWidth reports whether token i is that width.
func (s *source) isShuffleWidth(i int) bool {
	return s.at(i+1) == ")" && s.hasWidthArgument(s.opener(i+1)-1)
}

// shuffleStep returns the constant lane or distance of the call at i, if it is a shuffle without a width.
func (s *source) shuffleStep(i int) (token int, n int64) {
	if !strings.HasPrefix(s.at(i), "__shfl") || len(s.arguments(i)) != 2+strings.Count(s.at(i), "_sync") {
		return 0, 0
	}
	end := s.closer(i)
	if size := s.symbols[s.at(end-3)]; s.at(end-2) == "," {
		n, _ = integer(s.at(end - 1))
	} else if s.spell(end-2, end-1) == "-1" && s.at(end-4) == "," && (s.at(end-3) == "32" || size.is32 && size.lanes&widthNative == 0) {
		n = 31
	}
	return end - 1, n
}

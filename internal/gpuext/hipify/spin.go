package hipify

import (
	"slices"
	"strings"
)

// NVIDIA's warps make progress on their own. The two halves of a 64-lane wave do not: while one spins, the other stands.

// waits follows the if statements of an item, to find loops that only some of a wave's lanes spin in,
// and barriers that only some of them reach.
type waits struct {
	open   []branch // the if statements that the examiner is in
	closed branch   // the last one to end, which an else continues
}

type branch struct {
	depth              int // of braces around it
	conditionEnd       int
	perThread, perWarp bool // what its condition depends on
}

func (w *waits) inCondition(e *examiner) bool {
	return len(w.open) > 0 && e.position < w.open[len(w.open)-1].conditionEnd
}

// dependsOn notes that the expression being read differs between threads, or between warps.
func (w *waits) dependsOn(e *examiner, perWarp bool) {
	if w.inCondition(e) {
		b := &w.open[len(w.open)-1]
		b.perThread, b.perWarp = true, b.perWarp || perWarp
	}
}

func (w *waits) endStatement(depth int) {
	for n := len(w.open) - 1; n >= 0 && w.open[n].depth >= depth; n-- {
		w.closed, w.open = w.open[n], w.open[:n]
	}
}

// keyword takes in the if, else, while or __syncthreads at i.
func (w *waits) keyword(e *examiner, i int) {
	const deepest = 64
	inWarp := slices.ContainsFunc(w.open, func(b branch) bool { return b.perWarp })
	inThread := slices.ContainsFunc(w.open, func(b branch) bool { return b.perThread })
	switch e.at(i) {
	case "if":
		w.open = append(w.open[max(0, len(w.open)-deepest):], branch{depth: len(e.braces), conditionEnd: e.closer(i)})
	case "else":
		w.open = append(w.open, branch{depth: len(e.braces), perThread: w.closed.perThread, perWarp: w.closed.perWarp})
	case "__syncthreads":
		if inWarp {
			e.it.hazards = append(e.it.hazards, note{i, Finding{Rule: ruleWarpBarrier, Advice: "move it out of the branch",
				Message: "only some warps reach this barrier, which CUDA leaves undefined; the two warps of a 64-lane wave do not wait for each other at it"}})
		}
	case "while":
		// A lock that every thread of a kernel asks for is held by one lane while its neighbours spin.
		if e.isSpin(i) && (inWarp || e.it.isKernel && !inThread && e.mentions(i, e.closer(i), "atomicCAS", "atomicExch", "atomicCAS_system", "atomicExch_system")) {
			e.it.hazards = append(e.it.hazards, note{i, Finding{Rule: ruleWarpSpin, Advice: "wait with __syncthreads(), or do the work that ends the wait inside the loop",
				Message: "two warps run in step in a 64-lane wave, so this loop never ends if it waits for the other one"}})
		}
	}
}

// isSpin reports whether the while at i does nothing but wait.
func (s *source) isSpin(i int) bool {
	end := s.closer(i)
	if end < 0 || strings.Contains(s.spell(i, end), "++") || strings.Contains(s.spell(i, end), "--") {
		return false
	}
	if s.at(i-1) == "}" && s.at(end+1) == ";" { // it ends a do, or else follows a block
		open := s.opener(i - 1)
		return open >= 0 && (s.at(open-1) != "do" || s.idles(open+1))
	}
	if s.at(end+1) == "{" {
		end++
	}
	return s.idles(end + 1)
}

// idles reports whether the body of a loop, from token i, is empty or only pauses.
func (s *source) idles(i int) bool {
	return s.is(i, ";", "}", "continue") || hasAnyPrefix(s.at(i), "__nanosleep", "__threadfence")
}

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
	switch e.at(i) {
	case "if":
		end := e.closer(i)
		w.open = append(w.open[max(0, len(w.open)-deepest):], branch{depth: len(e.braces), conditionEnd: end})
	case "else":
		w.open = append(w.open, branch{depth: len(e.braces), perThread: w.closed.perThread, perWarp: w.closed.perWarp})
	case "__syncthreads":
		if slices.ContainsFunc(w.open, func(b branch) bool { return b.perWarp }) {
			e.it.barriers = append(e.it.barriers, i)
		}
	case "while":
		var around branch
		for _, b := range w.open {
			around.perThread, around.perWarp = around.perThread || b.perThread, around.perWarp || b.perWarp
		}
		// A lock that every thread of a kernel asks for is held by one lane while its neighbours spin.
		if e.isSpin(i) && (around.perWarp || e.it.isKernel && !around.perThread && e.takesLock(i)) {
			e.it.spins = append(e.it.spins, i)
		}
	}
}

// isSpin reports whether the while at i does nothing but wait.
func (s *source) isSpin(i int) bool {
	if s.at(i+1) != "(" {
		return false
	}
	end := s.closer(i)
	if end == 0 || strings.Contains(s.spell(i, end), "++") || strings.Contains(s.spell(i, end), "--") {
		return false
	}
	if s.at(i-1) == "}" && s.at(end+1) == ";" { // it ends a do, or else follows a block
		const reach = 40
		for j := i - 2; j > i-reach && s.at(j) != "}"; j-- {
			if s.at(j) == "{" {
				return s.at(j-1) != "do" || s.idles(j+1)
			}
		}
		return false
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

func (s *source) takesLock(i int) bool {
	end := s.closer(i)
	condition := s.spell(i, end)
	return strings.Contains(condition, "atomicCAS") || strings.Contains(condition, "atomicExch")
}

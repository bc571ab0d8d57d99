package cpu

import (
	"math"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// A joiner's forward pass bounds, then refines. Every cell gets cheap upper bounds on its
// arcs' scores. Each round then runs the lattice pass, and computes the whole row of the cells
// that still have bounds and that paths are likely to visit, until there are none. Every
// decision is made for one utterance from its own numbers, so threads and tiles change nothing.

const (
	// An utterance gets all its remaining cells once a round would take maxShare of them, or after maxRounds.
	// A lattice pass is cheap beside the rows, so a round takes no cell that is below the threshold.
	maxShare, maxRounds = 0.9, 16
	// With fewer tokens than minTokens, the bounds and rounds cost half as much as the rows.
	minTokens = 64
)

// A stage says which cells of an utterance get their whole rows next.
type stage int32

const (
	allCells    stage = iota
	cornerCells       // the first and the last, which show whether bounds would be of use
	noCells           // the lattice pass must first run on the bounds
	likelyCells
	settled // no cell, and alpha and beta are final
)

// A span is the columns [from, to) of a frame.
type span struct{ from, to int32 }

func (s span) len() int { return int(s.to - s.from) }

// hull returns the smallest span that holds both.
func (s span) hull(other span) span {
	switch {
	case other.len() == 0:
		return s
	case s.len() == 0:
		return other
	}
	return span{min(s.from, other.from), max(s.to, other.to)}
}

// without returns the parts of s on either side of a span that it holds.
func (s span) without(inner span) [2]span {
	if inner.len() == 0 {
		return [2]span{s}
	}
	return [2]span{{s.from, inner.from}, {inner.to, s.to}}
}

func (l *lattice) allColumns() span { return span{0, int32(l.width)} }

// bounded returns the cells of frame t whose rows have not been computed.
func (l *lattice) bounded(t int) [2]span { return l.allColumns().without(l.computed[t]) }

// likely returns the hull of the cells of frame t whose weight is at least exp(minWeight).
func (l *lattice) likely(t int, minWeight float64) span {
	frame := run{t, 0, l.width}
	from := l.skip(frame, minWeight, 0, forwards)
	if from == l.width {
		return span{}
	}
	return span{int32(from), int32(l.skip(frame, minWeight, l.width-1, backwards) + 1)}
}

// solve runs the first two passes.
func (j *joiner[T]) solve() {
	if j.Layout == backend.Ranged {
		j.scoreRows(func(l *lattice, t int, add func(span)) { add(l.computed[t]) })
		j.sweepAll()
		return
	}
	if j.RefineAbove > 0 && j.Tokens >= minTokens {
		j.eachLattice(func(_ *worker, l *lattice) { l.stage = cornerCells })
		j.refine()
		j.boundTheRest()
	}
	for round := 1; !j.stopped(); round++ {
		j.refine()
		j.sweepAll()
		j.eachLattice(func(_ *worker, l *lattice) { l.stage = j.nextStage(l, round) })
		if !j.anyStage(func(s stage) bool { return s != settled }) {
			return
		}
	}
}

// refine computes the rows that each utterance's stage asks for, and that it does not have yet.
func (j *joiner[T]) refine() {
	minWeight := j.minWeight()
	j.scoreRows(func(l *lattice, t int, add func(span)) {
		old, wanted := l.computed[t], span{}
		switch l.stage {
		case allCells:
			wanted = l.allColumns()
		case cornerCells:
			if t == 0 {
				wanted = span{0, 1}
			}
			if t == l.frames-1 {
				wanted = wanted.hull(span{int32(l.width - 1), int32(l.width)})
			}
		case likelyCells:
			wanted = l.likely(t, minWeight)
		case noCells, settled:
		}
		l.computed[t] = old.hull(wanted)
		for _, s := range l.computed[t].without(old) {
			add(s)
		}
	})
}

// scoreRows computes and scores the whole rows of the cells that list adds.
func (j *joiner[T]) scoreRows(list func(l *lattice, t int, add func(span))) {
	j.eachTile(list, func(w *worker, block []cell, row int) {
		z := j.project(w, block, j.privateRows(w, row))
		w.runs(block, func(l *lattice, r run, i int) { w.score(l, r, z.From(i, 0), w.wholeRows(l, r)) })
	}, func() {})
}

// minWeight returns the log of the weight from which a cell must be computed. In Viterbi a weight is the best
// path through the cell over the best of all, so only a weight of 1 matters, and the rest is room for rounding.
func (j *job) minWeight() float64 {
	if j.viterbi {
		return math.Log(0.5)
	}
	return math.Log(j.Joiner.RefineAbove)
}

// nextStage follows a lattice pass.
func (j *job) nextStage(l *lattice, round int) stage {
	if l.status != sound || l.stage == allCells || l.stage == settled {
		return settled
	}
	if l.posteriorStatus() != sound { // its occupancies say nothing
		return allCells
	}
	minWeight, wanted, left := j.minWeight(), 0, 0
	for t, old := range l.computed {
		wanted += old.hull(l.likely(t, minWeight)).len() - old.len()
		left += l.width - old.len()
	}
	switch {
	case wanted == 0:
		return settled
	case round > maxRounds || float64(wanted) >= maxShare*float64(left):
		return allCells
	}
	return likelyCells
}

// removeBounds removes the arcs that have only upper bounds for scores, and runs the lattice pass again.
// Posteriors that counted paths through those arcs could be many times too high.
func (j *job) removeBounds() {
	j.eachLattice(func(_ *worker, l *lattice) {
		for t := range l.frames {
			for _, s := range l.bounded(t) {
				for k := 0; s.len() > 0 && k < len(j.Arcs); k++ {
					fill(l.scores(k)[t*l.width:][s.from:s.to], negInf)
					l.stage = allCells
				}
			}
		}
	})
	j.sweepAll()
}

func (j *job) writeReport(r backend.Report) {
	j.eachLattice(func(_ *worker, l *lattice) {
		cells, computed := l.frames*l.width, 0
		for _, s := range l.computed {
			computed += s.len()
		}
		if j.Layout == backend.Ranged {
			cells = computed
		}
		if !r.Cells.Absent() {
			backend.Slice[int64](r.Cells, j.Batch)[l.index] = int64(cells)
		}
		if !r.Computed.Absent() {
			backend.Slice[int64](r.Computed, j.Batch)[l.index] = int64(computed)
		}
		if !r.ErrorBound.Absent() {
			bound := 0.0
			if l.status == sound && !j.viterbi && computed < cells {
				bound = l.errorBound()
			}
			simd.Matrix(r.ErrorBound.Host, j.DType.Wide(), 1).From(l.index, 0).Scatter([]float64{bound}, nil)
		}
	})
}

// errorBound is -log(1 - d), d being the summed weight of the cells that have bounds. The lattice's total is
// at least the true one, and the paths that avoid those cells, which are exact, carry 1 - d of it or more.
func (l *lattice) errorBound() float64 {
	d := 0.0
	for t := range l.frames {
		for _, s := range l.bounded(t) {
			for u := int(s.from); u < int(s.to); u++ {
				d += math.Exp(l.occupancy(t, u)) + math.Exp(l.borrowed(t, u))
			}
		}
	}
	return -math.Log1p(-min(d, 1))
}

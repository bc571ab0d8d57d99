package cpu

import (
	"math"
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
	"github.com/gornnt/rnnt/internal/refine"
)

// This file has the steps of package refine. Those that make bounds are in bounds.go and tangents.go.

// A lattice pass is cheap beside the rows, so a round takes no cell below the threshold.
var hardware = refine.Hardware{BoundTokens: 50, Margin: 0}

// A stage says what an utterance's scores are.
type stage uint8

const (
	complete stage = iota // every cell that has arcs has its exact scores
	unscored              // a joiner's has no bounds, and waits for all its rows
	bounded               // some cells have upper bounds for scores
	settled               // alpha and beta are final
)

// solve runs the first two passes.
func (j *joiner[T]) solve() {
	if j.Sectioned() && j.Layout == backend.Ranged {
		j.solveRanges()
		return
	}
	if refine.Applies(j.Problem) {
		policy := refine.Policy{Problem: j.Problem, Hardware: hardware, Testing: backend.TestingOf(j.ctx), Viterbi: j.viterbi}
		var steps refine.Steps = &refinement[T]{joiner: j, surveys: make([]refine.Survey, j.Batch)}
		if j.Sectioned() {
			steps = j.newSections()
		}
		if err := policy.Run(steps); err != nil {
			j.fail(err)
		}
		j.eachLattice(func(_ *worker, l *lattice) { l.notePathless() })
		return
	}
	j.scoreRows(func(l *lattice, t int, add func(span)) {
		if j.Layout != backend.Ranged {
			l.computed[t] = l.allColumns()
		}
		add(l.computed[t])
	})
	j.sweepAll()
}

// scoreRows computes and scores the whole rows of the cells that list adds.
func (j *joiner[T]) scoreRows(list func(l *lattice, t int, add func(span))) {
	j.eachTile(list, func(w *worker, block []cell, row int) {
		z := j.project(w, block, j.privateRows(w, row))
		w.runs(block, func(l *lattice, r run, i int) { w.score(l, r, z.From(i, 0), w.wholeRows(l, r)) })
	}, func() {})
}

// A refinement implements [refine.Steps].
type refinement[T simd.Float] struct {
	*joiner[T]
	thresholds refine.Thresholds // of the latest survey
	surveys    []refine.Survey
}

func (j *refinement[T]) Sweep() { j.sweepAll() }

func (j *refinement[T]) Survey(thresholds refine.Thresholds) []refine.Survey {
	j.thresholds = thresholds
	j.sweepAll()
	j.eachLattice(func(_ *worker, l *lattice) { j.surveys[l.index] = l.survey(thresholds) })
	if j.stopped() {
		return nil
	}
	return j.surveys
}

func (l *lattice) survey(thresholds refine.Thresholds) refine.Survey {
	s := refine.Survey{Frames: int32(l.frames), Columns: int32(l.width), Computed: int32(l.computedCells())}
	switch {
	case l.status != sound || l.stage == complete || l.stage == settled:
	case l.stage == unscored || l.posteriorStatus() != sound:
		s.Need = refine.EveryRow
	default:
		for t, old := range l.computed {
			wanted := old.hull(l.likely(t, thresholds.Wanted))
			s.Wanted += int32(wanted.len() - old.len())
			if s.Need == refine.Nothing && wanted != old && old.hull(l.likely(t, thresholds.Required)) != old {
				s.Need = refine.SomeRows
			}
		}
	}
	return s
}

func (j *refinement[T]) Apply(actions []refine.Action, _ []refine.Survey) {
	j.scoreRows(func(l *lattice, t int, add func(span)) {
		old := l.computed[t]
		switch actions[l.index] {
		case refine.Widen:
			l.computed[t] = old.hull(l.likely(t, j.thresholds.Wanted))
		case refine.ComputeAll:
			l.computed[t], l.stage = l.allColumns(), complete
		case refine.Settle:
			l.stage = settled
		case refine.Tighten, refine.SweepExactly:
		}
		for _, s := range l.computed[t].without(old) {
			add(s)
		}
	})
	if slices.Contains(actions, refine.Tighten) {
		j.tighten(func(l *lattice) bool { return actions[l.index] == refine.Tighten })
	}
}

func (l *lattice) computedCells() (cells int) {
	for t := range l.computed {
		cells += l.computedIn(t).len()
	}
	return cells
}

// removeBounds removes the chosen utterances' arcs that have only upper bounds for scores, and runs their lattice pass again.
func (j *job) removeBounds(chosen func(*lattice) bool) {
	j.eachLattice(func(_ *worker, l *lattice) {
		for t := 0; t < l.frames && chosen(l); t++ {
			l.removeBounds(t)
		}
	})
	j.sweepSome(chosen)
}

func (l *lattice) removeBounds(t int) {
	for _, s := range l.bounded(t) {
		for k := range l.problem.Arcs {
			fill(l.scores(k)[t*l.width:][s.from:s.to], negInf)
		}
	}
}

func (j *job) writeReport(r backend.Report) {
	j.eachLattice(func(_ *worker, l *lattice) {
		cells, computed := l.frames*l.width, l.computedCells()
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
			switch {
			case l.status != sound || j.viterbi || computed == cells:
			case j.Sectioned():
				bound = refine.ErrorBound(float64(l.leftOutShare))
			default:
				bound = refine.ErrorBound(l.leftOut())
			}
			store(r.ErrorBound, j.DType.Wide(), l.index, bound)
		}
	})
}

// leftOut sums the weights of l's own cells that have only bounds.
func (l *lattice) leftOut() (sum float64) {
	for t := int(l.own[0].from); t < int(l.own[0].to); t++ {
		for _, s := range l.bounded(t) {
			s = s.within(l.own[1])
			for u := int(s.from); u < int(s.to); u++ {
				sum += math.Exp(l.occupancy(t, u)) + math.Exp(l.borrowed(t, u))
			}
		}
	}
	return sum
}

package cpu

import (
	"github.com/gornnt/rnnt/internal/backend"
)

// A direction is the step in a plane from one cell of a sweep to the next.
type direction int

const (
	forwards  direction = 1  // alpha
	backwards direction = -1 // beta
)

// sweepAll is the second pass, over the utterances that have scores and are not settled.
func (j *job) sweepAll() {
	j.sweepSome(func(l *lattice) bool { return l.stage == complete || l.stage == bounded })
}

func (j *job) sweepSome(chosen func(*lattice) bool) {
	j.parallel(2*j.Batch, func(w *worker, task int) {
		w.view = j.lattice(task / 2)
		switch l := &w.view; {
		case l.status != sound || !chosen(l):
		case task%2 == 0:
			w.sweep(l, backwards)
		case !j.viterbi || l.stage != complete: // Viterbi needs alpha only to choose cells
			w.sweep(l, forwards)
		}
	})
	for b, l := 0, &j.pool.workers[0].view; b < j.Batch && j.err == nil; b++ {
		if *l = j.lattice(b); l.status != sound || !chosen(l) {
			continue
		}
		l.total = l.beta()[0]
		l.notePathless()
	}
}

func (l *lattice) notePathless() {
	if l.status == sound && l.total < -backend.MaxCost {
		l.status, l.total = pathless, negInf
	}
}

func keepLarger(x, y []float64) {
	for i, v := range y[:len(x)] {
		x[i] = max(x[i], v)
	}
}

// sweep fills alpha or beta. Cells on an anti-diagonal are independent, so combine takes
// them as vectors. Going through a band of frames at a time keeps a diagonal in the L1 cache.
//
// Here t and u count from the corner at which the sweep starts, so that in either
// direction an arc joins (t, u) to the finished cell (t - Frames, u - Labels).
func (w *worker) sweep(l *lattice, dir direction) {
	combine := w.kernels.LogAdd
	if w.viterbi {
		combine = keepLarger
	}
	values, corner, given := l.alpha(), 0, l.given[0]
	if dir == backwards {
		values, corner, given = l.beta(), l.frames*l.width-1, l.given[1]
	}
	step := int(dir) * (l.width - 1)
	for band := given.frames; band < l.frames; band += runLength {
		bandEnd := min(band+runLength, l.frames)
		for diagonal := band + given.columns; diagonal < bandEnd+l.width-1; diagonal++ {
			if diagonal%1024 == 0 && w.stopped() {
				return
			}
			first, end := max(band, diagonal-l.width+1), min(bandEnd, diagonal-given.columns+1) // values of t
			origin := corner + int(dir)*diagonal                                                // frame t has its cell at origin + t*step
			sum := w.temp[0][:end-first]
			for k := range w.Arcs {
				arc, scores, terms := &w.Arcs[k], l.scores(k), w.temp[min(k, 1)][:end-first]
				frames, labels := int(arc.Frames), int(arc.Labels)
				back := int(dir) * (frames*l.width + labels)
				from := min(max(first, frames), end)
				to := max(min(end, diagonal-labels+1), from)
				fill(terms[:from-first], negInf)
				fill(terms[to-first:], negInf)
				cell, inner := origin+from*step, terms[from-first:to-first]
				source := cell
				if dir == forwards {
					source -= back
				}
				addStrided(inner, values, scores, cell-back, source, step)
				if w.Constrained && labels != 0 {
					accumulateStrided(inner, l.scores(0), source+1, step)
				}
				if t := frames - 1; dir == backwards && arc.Closes != 0 && l.ends() && diagonal == t+labels && first <= t && t < end {
					terms[t-first] = l.arcScore(k, origin+t*step)
				}
				if k > 0 {
					combine(sum, terms)
				}
			}
			if diagonal == 0 && dir == forwards {
				sum[0] = 0
			}
			storeStrided(values, sum, origin+first*step, step)
		}
	}
}

// These three are not inlined so that their loops get registers of their own.

//go:noinline
func addStrided(dst, x, y []float64, xAt, yAt, step int) {
	for i := range dst {
		dst[i] = x[xAt] + y[yAt]
		xAt, yAt = xAt+step, yAt+step
	}
}

//go:noinline
func accumulateStrided(dst, x []float64, at, step int) {
	for i := range dst {
		dst[i] += x[at]
		at += step
	}
}

//go:noinline
func storeStrided(dst, src []float64, at, step int) {
	for _, x := range src {
		dst[at] = x
		at += step
	}
}

// arcScore returns the score of an arc that exists. A constrained label's plane lacks the next
// cell's blank, which is added at each use, since a joiner may refine that cell in a later round.
func (l *lattice) arcScore(k, cell int) float64 {
	if l.problem.Constrained && k == 1 {
		return l.scores(1)[cell] + l.scores(0)[cell+1]
	}
	return l.scores(k)[cell]
}

// onward returns the score of an arc out of (t, u) plus beta where it lands, or -Inf if it does not exist.
func (l *lattice) onward(k, t, u int) float64 {
	arc, cell := &l.problem.Arcs[k], t*l.width+u
	t, u = t+int(arc.Frames), u+int(arc.Labels)
	switch {
	case t < l.frames && u < l.width:
		return l.arcScore(k, cell) + l.beta()[t*l.width+u]
	case t == l.frames && u == l.width-1 && arc.Closes != 0 && l.ends():
		return l.arcScore(k, cell)
	}
	return negInf
}

// A cell's weight in the gradient is its occupancy plus the borrowed probability. These return their logs.

// occupancy is the probability that a path visits (t, u).
func (l *lattice) occupancy(t, u int) float64 {
	return l.alpha()[t*l.width+u] + l.beta()[t*l.width+u] - l.total
}

// borrowed is the probability of the constrained label that pays for the blank of (t, u).
func (l *lattice) borrowed(t, u int) float64 {
	if !l.problem.Constrained || u == 0 {
		return negInf
	}
	return l.alpha()[t*l.width+u-1] + l.onward(1, t, u-1) - l.total
}

// arcPosteriors writes the probability that a path takes arc k out of each cell of a run.
func (w *worker) arcPosteriors(dst []float64, l *lattice, r run, k int) {
	arc, first, total := &w.Arcs[k], l.cell(r), l.total
	alpha, inner := l.alpha()[first:][:len(dst)], 0 // the cells whose arc lands on a cell
	if r.t+int(arc.Frames) < l.frames {
		inner = min(r.n, l.width-r.u-int(arc.Labels))
		scores := l.scores(k)[first:][:inner]
		if w.Constrained && arc.Labels != 0 {
			scores = dst[:copy(dst, scores)]
			accumulate(scores, l.scores(0)[first+1:])
		}
		for i, beta := range l.beta()[first+int(arc.Frames)*l.width+int(arc.Labels):][:inner] {
			dst[i] = capped(alpha[i] + (scores[i] + beta) - total)
		}
	}
	for i := inner; i < len(dst); i++ {
		dst[i] = capped(alpha[i] + l.onward(k, r.t, r.u+i) - total)
	}
	w.kernels.Exp(dst)
}

// capped limits a log-posterior to 0, which rounding can exceed.
func capped(x float64) float64 {
	if x > 0 {
		return 0
	}
	return x
}

// token returns the column of the token that an arc emits.
func (w *worker) token(arc backend.Arc) *column {
	if arc.Labels != 0 {
		return &w.label
	}
	return &w.blanks[w.Blank-int(arc.Token)]
}

// posteriors sums the posteriors of a run's arcs by token, in w.blanks and w.label, and by duration.
func (w *worker) posteriors(l *lattice, r run) {
	if w.Durations == 0 {
		for k, arc := range w.Arcs {
			w.arcPosteriors(w.token(arc)[:r.n], l, r, k)
		}
		return
	}
	clear(w.blanks[0][:r.n])
	clear(w.label[:r.n])
	for d := range w.Durations {
		clear(w.durations[d][:r.n])
	}
	for k, arc := range w.Arcs {
		posterior := w.temp[0][:r.n]
		w.arcPosteriors(posterior, l, r, k)
		accumulate(w.token(arc)[:r.n], posterior)
		accumulate(w.durations[int(arc.Duration)-w.Tokens][:r.n], posterior)
	}
}

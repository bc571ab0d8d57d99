package cpu

import (
	"math"
	"slices"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// boundTheRest follows the corner cells. It gives an utterance's other cells upper
// bounds or, where those would be useless or unsafe, asks for all its rows.
func (j *joiner[T]) boundTheRest() {
	j.eachLattice(func(w *worker, l *lattice) {
		if l.stage = allCells; l.status == sound && l.looksTrained() && j.moderateUnits(w, l) {
			l.stage = noCells
		}
	})
	if j.anyStage(func(s stage) bool { return s == noCells }) && !j.moderateLayer(j.pool.workers[0]) {
		j.eachLattice(func(_ *worker, l *lattice) { l.stage = allCells })
	}
	j.eachTile(func(l *lattice, t int, add func(span)) {
		if l.stage == noCells {
			for _, s := range l.bounded(t) {
				add(s)
			}
		}
	}, j.bound, func() {})
}

// looksTrained reports whether an arc out of either corner is far more probable than a guess. If none
// is, the bounds are loose, and refining would reach every cell. A wrong answer costs only time.
func (l *lattice) looksTrained() bool {
	best := negInf
	for k := range l.problem.Arcs {
		scores := l.scores(k)
		best = max(best, scores[0], scores[len(scores)-1])
	}
	return best > -math.Log(float64(l.problem.Tokens))/2
}

// A row that is left out must hide no NaN or +Inf. By the Cauchy-Schwarz inequality, no logit can
// overflow float32 if the norms of the weight and of the units, and the bias, are below maxNorm.
const maxNorm = 1e18

func (j *joiner[T]) moderateLayer(w *worker) bool {
	return j.norm(w, j.Weight, 0, j.Vocab) < maxNorm && slices.Max(j.bias) < maxNorm
}

// moderateUnits relies on |f(x)| <= 1 + max(1, |NegativeSlope|) |x| for every activation f.
func (j *joiner[T]) moderateUnits(w *worker, l *lattice) bool {
	inputs := j.norm(w, j.Encoder, l.index*j.Frames, l.frames) + j.norm(w, j.Predictor, l.index*j.Columns, l.width)
	return (math.Sqrt(float64(j.Hidden))+inputs)*max(1, math.Abs(j.NegativeSlope))*max(1, j.Dropout.Scale)*max(1, j.Dropout.Adapter.Scale) < maxNorm
}

// norm is the Euclidean norm of some rows of an input. It is not finite if an entry is not.
func (j *joiner[T]) norm(w *worker, input backend.Mem, first, rows int) float64 {
	sum := 0.0
	for at, end := first*j.Hidden, (first+rows)*j.Hidden; at < end; at += chunkLength {
		x := j.view(j.chunk(w, 0, end-at), input, at)
		sum += float64(j.layer.Dot(x, x))
	}
	return math.Sqrt(sum)
}

// bound scores a block's cells from short rows, which hold only the label, the blanks and the durations.
// A softmax over fewer tokens gives each a higher probability, so these scores are upper bounds.
func (j *joiner[T]) bound(w *worker, block []cell, row int) {
	row = j.privateRows(w, row)
	units, weights := j.hidden.row(row, j.Hidden), j.hidden.row(row+1, j.Hidden) // a block has at least PanelRows rows
	logit := func(v int) float64 {
		return float64(j.layer.Dot(units, j.view(weights, j.Weight, v*j.Hidden)) + j.bias[v])
	}

	format := rowFormat{tokens: 2 + j.BigBlanks, blank: 1 + j.BigBlanks}
	width := format.tokens + j.Durations
	w.runs(block, func(l *lattice, r run, _ int) {
		encoder := j.view(j.inputs.row(row, j.Hidden), j.Encoder, (l.index*j.Frames+r.t)*j.Hidden)
		for i := range r.n {
			j.activate(units, encoder, l, r, i)
			short := w.shortRows[i*width:][:width]
			if short[0] = negInf; r.u+i < len(l.labels) {
				short[0] = logit(int(l.labels[r.u+i]))
			}
			for k := range 1 + j.BigBlanks {
				short[format.blank-k] = logit(j.Blank - k)
			}
			for d := range j.Durations {
				short[format.tokens+d] = logit(j.Tokens + d)
			}
		}
		w.score(l, r, simd.Matrix(unsafe.Pointer(&w.shortRows), backend.F64, width), format)
	})
}

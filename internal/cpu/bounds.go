package cpu

import (
	"math"
	"slices"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// Bound implements [refine.Steps].
func (j *refinement[T]) Bound(probe bool) {
	j.checkInputs(probe)
	j.boundCells(func(l *lattice) bool { return l.stage == bounded })
}

// checkInputs decides which utterances get bounds.
func (j *joiner[T]) checkInputs(probe bool) {
	j.eachLattice(func(w *worker, l *lattice) {
		if l.stage = unscored; l.status == sound && (!probe || j.looksTrained(w, l)) && j.moderateActivations(w, l) {
			l.stage = bounded
		}
	})
	isBounded := func(r record) bool { return r.stage == bounded }
	if slices.ContainsFunc(j.records(), isBounded) && !j.moderateLayer(j.pool.workers[0]) {
		j.eachLattice(func(_ *worker, l *lattice) { l.stage = unscored })
	}
}

// A row that is left out must hide no NaN or +Inf. By the Cauchy-Schwarz inequality, no logit can
// overflow float32 if the norms of the weight and of the hidden activations, and the bias, are below maxNorm.
const maxNorm = 1e18

func (j *joiner[T]) moderateLayer(w *worker) bool {
	return j.norm(w, j.Weight, 0, j.Vocab) < maxNorm && slices.Max(j.bias) < maxNorm
}

// moderateActivations relies on |f(x)| <= 1 + max(1, |NegativeSlope|) |x| for every activation f.
func (j *joiner[T]) moderateActivations(w *worker, l *lattice) bool {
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

// boundCells gives upper bounds to the chosen utterances' cells that have no rows.
func (j *joiner[T]) boundCells(chosen func(*lattice) bool) {
	j.eachTile(func(l *lattice, t int, add func(span)) {
		if chosen(l) {
			for _, s := range l.bounded(t) {
				add(s)
			}
		}
	}, j.boundBlock, func() {})
}

func (j *joiner[T]) boundBlock(w *worker, block []cell, row int) {
	row = j.privateRows(w, row)
	w.runs(block, func(l *lattice, r run, _ int) { j.bound(w, l, r, row) })
}

// bound scores a run from short rows. These hold the label, a lower bound on all the other tokens together, the blanks
// and the durations. A softmax with a smaller sum gives each token a higher probability, so the scores are upper bounds.
// In a section, a computed cell has the other tokens' true sum, and so gets its exact scores. It works in the tile's rows from row on.
func (j *joiner[T]) bound(w *worker, l *lattice, r run, row int) {
	hidden, weights := j.hidden.row(row, j.Hidden), j.hidden.row(row+1, j.Hidden) // a block has at least PanelRows rows
	encoder := j.view(j.inputs.row(row, j.Hidden), j.Encoder, l.frame(r.t)*j.Hidden)
	format := rowFormat{tokens: 3 + j.BigBlanks, blank: 2 + j.BigBlanks}
	width, computed := format.tokens+j.Durations, l.computedIn(r.t).shifted(-r.u).within(span{0, int32(r.n)})
	// The factors of a cell's dot products are the rows that all cells share, then its frame's and its column's plane of each set, then its label's weights.
	// They and the products are in the worker, where they do not escape to the heap.
	factors, products := (*[maxFactors]*T)(unsafe.Pointer(&w.factors)), (*[maxFactors]T)(unsafe.Pointer(&w.products))
	shared, sets := width-2, int(l.planeSets)
	labelAt := shared + 2*sets
	for k := range shared {
		factors[k] = j.shared.at(k, 0)
	}
	framePlane := j.framePlane(l, r.t)
	for set := range sets {
		factors[shared+2*set] = j.planes.at(j.planeSet(set)+framePlane, 0)
	}
	for i := range r.n {
		j.activate(hidden, encoder, l, r, i)
		label, hasLabel := j.Blank, r.u+i < len(l.labels)
		if hasLabel {
			label = int(l.labels[r.u+i])
		}
		columnPlane := j.columnPlane(l, r.u+i)
		for set := range sets {
			factors[shared+2*set+1] = j.planes.at(j.planeSet(set)+columnPlane, 0)
		}
		labelWeights := &j.view(weights, j.Weight, label*j.Hidden)[0]
		for k := labelAt; k <= labelAt || k%simd.DotRows != 0; k++ {
			factors[k] = labelWeights
		}
		for k := 0; k <= labelAt; k += simd.DotRows {
			j.layer.Dots(hidden, (*[simd.DotRows]*T)(factors[k:]), (*[simd.DotRows]T)(products[k:]))
		}

		short := w.shortRows[i*width:][:width]
		if short[0], short[1] = negInf, negInf; hasLabel {
			short[0] = float64(products[labelAt] + j.bias[label])
		}
		if computed.has(i) {
			short[1] = float64(j.summary(l, r.t, r.u+i).others)
		} else if sets > 0 {
			ofFrame, ofColumn := negInf, negInf
			for set := range sets {
				ofFrame = max(ofFrame, float64(products[shared+2*set]+j.offsets[j.planeSet(set)+framePlane]))
				ofColumn = max(ofColumn, float64(products[shared+2*set+1]+j.offsets[j.planeSet(set)+columnPlane]))
			}
			short[1] = boundOthers(ofFrame, ofColumn, short[0])
		}
		for k := range shared {
			short[2+k] = float64(products[k] + j.bias[j.sharedEntry(k)])
		}
	}
	clear(factors[:]) // an idle worker must not keep the caller's memory alive
	for k := 0; j.keepsLower && k < len(j.Arcs); k++ {
		copy(w.oldScores[k][:r.n], l.scores(k)[l.cell(r):])
	}
	w.score(l, r, simd.Matrix(unsafe.Pointer(&w.shortRows), backend.F64, width), format)
	for k := 0; j.keepsLower && k < len(j.Arcs); k++ {
		scores := l.scores(k)[l.cell(r):]
		for i, old := range w.oldScores[k][:r.n] {
			scores[i] = min(scores[i], old)
		}
	}
	for i := int(computed.from); i < int(computed.to) && !j.viterbi; i++ { // the gradient needs the whole row's own
		s, cell := j.summary(l, r.t, r.u+i), l.cell(r)+i
		*(*T)(l.peak.From(cell, 0).Start), *(*T)(l.excess.From(cell, 0).Start) = s.peak, s.excess
	}
}

// sharedEntry returns the k-th entry of a row that every cell's arcs use: the big blanks, the blank, and then the durations.
func (j *job) sharedEntry(k int) int {
	if k <= j.BigBlanks {
		return j.Blank - j.BigBlanks + k
	}
	return j.Tokens + k - 1 - j.BigBlanks
}

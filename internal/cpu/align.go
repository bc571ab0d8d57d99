package cpu

import (
	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// A place is the cell of its utterance that a path has reached.
type place struct{ t, u int }

// followPath follows the best arcs, given the beta of Viterbi, for as long as they leave l's own cells.
func (w *worker) followPath(l *lattice, at *place, out backend.Alignment) {
	for l.status == sound && at.u < int(l.labelCount) {
		t, u := at.t-l.firstT, at.u-l.firstU
		if !l.own[0].has(t) || !l.own[1].has(u) {
			return
		}
		arc := &w.Arcs[l.bestArc(t, u)]
		if arc.Labels != 0 {
			w.writeLabel(out, l.index*w.TargetWidth+at.u, int32(at.t), arc.Frames, w.labelLogProb(l, run{t, u, 1}))
		}
		*at = place{at.t + int(arc.Frames), at.u + int(arc.Labels)}
	}
}

// finishAlignment writes an utterance's score, and the labels that its path has not emitted.
func (w *worker) finishAlignment(l *lattice, at place, out backend.Alignment) {
	w.storeWide(out.Scores, l.index, l.logProbability())
	for u := at.u; u < w.TargetWidth; u++ {
		logProb := 0.0
		if u < len(l.labels) {
			logProb = l.logProbability()
		}
		w.writeLabel(out, l.index*w.TargetWidth+u, -1, -1, logProb)
	}
}

func (w *worker) writeLabel(out backend.Alignment, i int, frame, duration int32, logProb float64) {
	backend.Slice[int32](out.Frames, i+1)[i] = frame
	if !out.Durations.Absent() {
		backend.Slice[int32](out.Durations, i+1)[i] = duration
	}
	if !out.LogProbs.Absent() {
		w.storeWide(out.LogProbs, i, logProb)
	}
}

func (w *worker) storeWide(array backend.Mem, i int, value float64) {
	w.temp[0][0] = value
	simd.Matrix(array.Host, w.DType.Wide(), 1).From(i, 0).Scatter(w.temp[0][:1], nil)
}

// bestArc returns the arc by which the best path leaves (t, u). Ties go to the earlier arc.
func (l *lattice) bestArc(t, u int) (best int) {
	bestScore := negInf
	for k := range l.problem.Arcs {
		if score := l.onward(k, t, u); score > bestScore {
			best, bestScore = k, score
		}
	}
	return best
}

// labelLogProb returns the log-probability of the label of a run's first cell, which the first pass left in place of the peak.
func (w *worker) labelLogProb(l *lattice, r run) float64 {
	if w.Layout == backend.Scores {
		simd.Matrix(w.LabelScores.Host, w.DType, 1).From(l.labelIndex(r), 0).Gather(w.label[:1], nil)
	} else {
		l.peak.From(l.row(r), 0).Gather(w.label[:1], nil)
	}
	return w.label[0]
}

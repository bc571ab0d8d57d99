package cpu

import (
	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// writeAlignment follows an utterance's best arcs, given the beta of Viterbi.
func (w *worker) writeAlignment(l *lattice, out backend.Alignment) {
	store := func(array backend.Mem, i int, value float64) {
		w.temp[0][0] = value
		simd.Matrix(array.Host, w.DType.Wide(), 1).From(i, 0).Scatter(w.temp[0][:1], nil)
	}
	t, u := 0, 0
	emit := func(frame, duration int32, logProb float64) {
		i := l.index*w.TargetWidth + u
		backend.Slice[int32](out.Frames, i+1)[i] = frame
		if !out.Durations.Absent() {
			backend.Slice[int32](out.Durations, i+1)[i] = duration
		}
		if !out.LogProbs.Absent() {
			store(out.LogProbs, i, logProb)
		}
		u++
	}
	store(out.Scores, l.index, l.logProbability())
	for l.status == sound && t < l.frames && u < len(l.labels) {
		arc := &w.Arcs[l.bestArc(t, u)]
		if arc.Labels != 0 {
			emit(int32(t), arc.Frames, w.labelLogProb(l, run{t, u, 1}))
		}
		t += int(arc.Frames)
	}
	for u < len(l.labels) {
		emit(-1, -1, l.logProbability())
	}
	for u < w.TargetWidth {
		emit(-1, -1, 0)
	}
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

package cpu

import (
	"math"
	"sync/atomic"

	"github.com/gornnt/rnnt/internal/cpu/simd"
)

var negInf = math.Inf(-1)

// A rowFormat says what the entries of a run's rows are. The durations follow the tokens, and the big blanks precede the blank.
type rowFormat struct {
	tokens, blank int
	labels        []int32 // each row's entry for its label; nil for entry 0
}

func (j *job) wholeRows(l *lattice, r run) rowFormat {
	return rowFormat{j.Tokens, j.Blank, l.labelsOf(r)}
}

// score is the first pass. It reads a run's rows z, and stores the scores of its arcs.
func (w *worker) score(l *lattice, r run, z simd.Rows, format rowFormat) {
	finite := w.tokenStats(z, r.n, format)
	peak, logSum, first := w.peak[:r.n], w.sum[:r.n], l.cell(r)
	l.peak.From(l.row(r), 0).Scatter(peak, nil)
	for i, sum := range w.sum[:r.n] {
		w.temp[0][i] = sum - 1
	}
	l.excess.From(l.row(r), 0).Scatter(w.temp[0][:r.n], nil)
	w.kernels.Log(logSum)

	label := w.label[:len(l.labelsOf(r))]
	z.Gather(label, format.labels)
	normalize(label, peak, logSum)
	fill(w.label[len(label):r.n], negInf)
	if w.HAT {
		blank, other := w.blanks[0][:r.n], w.temp[0][:r.n]
		finite = w.logSigmoids(z.From(0, format.blank), blank, other) && finite
		accumulate(label, other)
	} else {
		for i := range 1 + w.BigBlanks {
			z.From(0, format.blank-i).Gather(w.blanks[i][:r.n], nil)
			normalize(w.blanks[i][:r.n], peak, logSum)
		}
	}
	if w.viterbi { // an alignment has no gradient, and so no use for the peak
		l.peak.From(l.row(r), 0).Scatter(label, nil)
	}
	w.restrictLabels(l, r, label)
	if w.Durations > 0 {
		finite = w.scoreDurations(z.From(0, format.tokens), r.n) && finite
	}
	if !finite {
		atomic.StoreInt32(&l.status, poisoned)
	}

	sigma := w.Sigma
	for k, arc := range w.Arcs {
		scores := l.scores(k)[first:][:r.n]
		for i, token := range w.token(arc)[:r.n] {
			scores[i] = token - sigma
		}
		if arc.Duration >= 0 {
			accumulate(scores, w.durationScores[int(arc.Duration)-w.Tokens][:])
		}
	}
}

// normalize subtracts the peak first, so that a small logSum is not lost beside it.
func normalize(z, peak, logSum []float64) {
	peak, logSum = peak[:len(z)], logSum[:len(z)]
	for i := range z {
		z[i] = z[i] - peak[i] - logSum[i]
	}
}

// segmentLength bounds the terms that a kernel adds up in float32, and keeps its second read in cache.
const segmentLength = 8192

// tokenStats finds the peak and sum of the tokens' softmax, and reports whether no row has NaN or +Inf.
func (w *worker) tokenStats(z simd.Rows, n int, format rowFormat) bool {
	peak, sum, started := w.peak[:n], w.sum[:n], false
	include := func(from, to int) {
		for ; from < to; from += segmentLength {
			stats, start, length := w.kernels.Row[z.Type].Stats, z.From(0, from).Start, min(to-from, segmentLength)
			if started {
				stats(start, z.Stride, length, w.temp[0][:n], w.temp[1][:n])
				w.mergeStats(w.temp[0][:n], w.temp[1][:n])
			} else {
				stats(start, z.Stride, length, peak, sum)
			}
			started = true
		}
	}
	if w.HAT {
		include(0, format.blank)
		include(format.blank+1, format.tokens)
	} else {
		include(0, format.tokens)
	}
	if !started {
		clear(sum)
	}
	return w.settleStats(peak, sum)
}

// mergeStats adds the statistics of another segment, which it overwrites, to w.peak and w.sum.
func (w *worker) mergeStats(peak, sum []float64) {
	gap := w.temp[2][:len(peak)]
	for i := range peak {
		if peak[i] > w.peak[i] {
			peak[i], w.peak[i], sum[i], w.sum[i] = w.peak[i], peak[i], w.sum[i], sum[i]
		}
		gap[i] = peak[i] - w.peak[i]
	}
	w.kernels.Exp(gap)
	for i := range gap {
		w.sum[i] += sum[i] * gap[i]
	}
}

// settleStats gives a peak of 0 and a sum of 1 to the rows that have no softmax: log-probabilities,
// rows that are all -Inf, and rows with NaN or +Inf. It reports whether no row has NaN or +Inf.
func (w *worker) settleStats(peak, sum []float64) bool {
	finite, logProbs := true, w.LogProbs
	for i, s := range sum {
		if !(s > 0) || logProbs {
			peak[i], sum[i], finite = 0, 1, finite && !math.IsNaN(s)
		}
	}
	return finite
}

// logSigmoids finds HAT's log-probabilities of the blank and of any other token, from the blank's
// logits z, and reports whether no blank is NaN or +Inf.
func (w *worker) logSigmoids(z simd.Rows, blank, other []float64) bool {
	finite, zero := true, w.temp[2][:len(blank)]
	z.Gather(other, nil)
	for i, x := range other {
		blank[i], zero[i], finite = -x, 0, finite && x <= math.MaxFloat64
	}
	w.kernels.LogAdd(blank, zero)
	w.kernels.LogAdd(other, zero)
	for i := range blank {
		blank[i], other[i] = -blank[i], -other[i]
	}
	return finite
}

// restrictLabels applies the delay penalty and the windows.
func (w *worker) restrictLabels(l *lattice, r run, label []float64) {
	if w.DelayPenalty != 0 {
		bonus := w.DelayPenalty * (float64(l.frameCount-1)/2 - float64(l.firstT+r.t))
		for i := range label {
			label[i] += bonus
		}
	}
	if !w.Windows.Absent() {
		for i := range label {
			window := 2 * (l.index*w.TargetWidth + l.firstU + r.u + i)
			if t := int64(l.firstT + r.t); t < w.Windows.At(window) || t > w.Windows.At(window+1) {
				label[i] = negInf
			}
		}
	}
}

// scoreDurations puts the log-softmax of TDT's duration logits z in w.durationScores, and reports whether
// it met no NaN or +Inf. State has no room for its statistics, so the gradient calls it again.
func (w *worker) scoreDurations(z simd.Rows, n int) bool {
	peak, sum, term := w.temp[0][:n], w.temp[1][:n], w.temp[2][:n]
	fill(peak, -math.MaxFloat64)
	clear(sum)
	for d := range w.Durations {
		scores := w.durationScores[d][:n]
		z.From(0, d).Gather(scores, nil)
		keepLarger(peak, scores)
	}
	for d := range w.Durations {
		for i, x := range w.durationScores[d][:n] {
			term[i] = x - peak[i]
		}
		w.kernels.Exp(term)
		accumulate(sum, term)
	}
	finite := w.settleStats(peak, sum)
	w.kernels.Log(sum)
	for d := range w.Durations {
		normalize(w.durationScores[d][:n], peak, sum)
	}
	return finite
}

// Package reference is the textbook transducer loss in float64, one utterance
// at a time. It is slow and obvious, shares no code with the backends, and is
// what they are tested against.
package reference

import (
	"math"
	"slices"
)

// An Utterance has no padding.
type Utterance struct {
	Rows    [][][]float64 // indexed by frame, labels emitted so far, and entry
	Labels  []int
	Windows [][2]int // optional
	// Ranges is optional: the first and last column of each frame. Other cells have no arcs, whatever their rows hold.
	Ranges [][2]int
}

// Options are named as in package rnnt. Blank is not negative.
type Options struct {
	Blank                 int
	Clamp                 float64
	LogProbs, HAT         bool
	Modified, Constrained bool
	FastEmit              float64
	DelayPenalty, Sigma   float64
	Durations, BigBlanks  []int
}

// Result is all that can be asked of an utterance.
type Result struct {
	Cost         float64
	Grad         [][][]float64 // with nil rows outside the ranges
	Blank, Label [][]float64   // posteriors
	BestScore    float64
}

const maxCost = 1 << 32

// Solve runs the forward-backward algorithm. A row with NaN or +Inf makes Cost NaN, and leaves the rest zero.
// A cost above 2^32 counts as no path.
func Solve(x Utterance, o Options) Result {
	frames, columns := len(x.Rows), len(x.Labels)+1
	r := Result{Grad: zerosLike(x.Rows), Blank: matrix(frames, columns), Label: matrix(frames, columns)}
	defer x.dropOutsideRanges(r.Grad)
	x.Rows = x.pruned()
	for _, rows := range x.Rows {
		for _, row := range rows {
			if !(slices.Max(row) < math.Inf(1)) {
				r.Cost, r.BestScore = math.NaN(), math.NaN()
				return r
			}
		}
	}
	logProbs := normalize(x.Rows, o)
	edges := lattice(x, logProbs, o)
	alpha := sweep(edges, frames, columns, logAdd)
	r.Cost = -alpha[frames][columns-1]
	r.BestScore = sweep(edges, frames, columns, math.Max)[frames][columns-1]
	if -r.BestScore > maxCost {
		r.BestScore = math.Inf(-1)
	}
	if r.Cost > maxCost {
		r.Cost = math.Inf(1)
		return r
	}

	beta := impossible(frames+1, columns)
	beta[frames][columns-1] = 0
	for _, e := range slices.Backward(edges) {
		rest := e.score + beta[e.to.t][e.to.u]
		beta[e.from.t][e.from.u] = logAdd(beta[e.from.t][e.from.u], rest)
		posterior := math.Exp(alpha[e.from.t][e.from.u] + rest + r.Cost)
		weight := posterior
		if e.to.u > e.from.u {
			r.Label[e.from.t][e.from.u] += posterior
			weight *= 1 + o.FastEmit
		} else {
			r.Blank[e.from.t][e.from.u] += posterior
		}
		r.Grad[e.from.t][e.from.u][e.token] -= weight
		if e.extra.entry >= 0 {
			r.Grad[e.from.t][e.extra.u][e.extra.entry] -= posterior
		}
	}
	for t := range frames {
		for u := range columns {
			toLogits(r.Grad[t][u], x.Rows[t][u], logProbs[t][u], o)
		}
	}
	return r
}

// AlignedScore is the highest score of a path that emits each label at the given frame, with the given duration.
func AlignedScore(x Utterance, o Options, frames, durations []int) float64 {
	edges := slices.DeleteFunc(lattice(x, normalize(x.pruned(), o), o), func(e edge) bool {
		return e.to.u > e.from.u && (frames[e.from.u] != e.from.t || durations[e.from.u] != e.to.t-e.from.t)
	})
	return sweep(edges, len(x.Rows), len(x.Labels)+1, math.Max)[len(x.Rows)][len(x.Labels)]
}

// LabelLogProbs returns the log-probability of each label's token at the given frame.
func LabelLogProbs(x Utterance, o Options, frames []int) (logProbs []float64) {
	rows := normalize(x.pruned(), o)
	for u, t := range frames {
		logProbs = append(logProbs, rows[t][u][x.Labels[u]])
	}
	return logProbs
}

// sweep combines the scores of the paths from (0, 0) to each node.
func sweep(edges []edge, frames, columns int, combine func(a, b float64) float64) [][]float64 {
	alpha := impossible(frames+1, columns)
	alpha[0][0] = 0
	for _, e := range edges {
		alpha[e.to.t][e.to.u] = combine(alpha[e.to.t][e.to.u], alpha[e.from.t][e.from.u]+e.score)
	}
	return alpha
}

func logAdd(a, b float64) float64 {
	a, b = max(a, b), min(a, b)
	if math.IsInf(b, -1) {
		return a
	}
	return a + math.Log1p(math.Exp(b-a))
}

func matrix(rows, columns int) [][]float64 {
	m := make([][]float64, rows)
	for i := range m {
		m[i] = make([]float64, columns)
	}
	return m
}

func impossible(rows, columns int) [][]float64 {
	m := make([][]float64, rows)
	for i := range m {
		m[i] = slices.Repeat([]float64{math.Inf(-1)}, columns)
	}
	return m
}

func zerosLike(rows [][][]float64) [][][]float64 {
	out := make([][][]float64, len(rows))
	for t := range rows {
		out[t] = matrix(len(rows[t]), len(rows[t][0]))
	}
	return out
}

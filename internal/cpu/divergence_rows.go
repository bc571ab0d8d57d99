package cpu

import (
	"math"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// A rowPair is the student's and the teacher's logits of one cell, over the temperature. Each is of F32 or F64.
type rowPair [2]simd.Rows

// entries returns the pair from an entry on, as columns that Gather and Scatter can take.
func (z rowPair) entries(first int) (columns rowPair) {
	for side, row := range z {
		columns[side] = simd.Matrix(row.From(0, first).Start, row.Type, 1)
	}
	return columns
}

// compareRows returns a cell's cost, and replaces its logits by their gradients times gradScale.
// weights are those of the directions in which the student, and the teacher, is the reference.
func (w *worker) compareRows(z rowPair, weights [2]float64, gradScale float64) (cost float64) {
	tokenWeights, blank, finite := weights, z.entries(w.Blank), true
	add := func(z rowPair, n int, weights [2]float64) {
		part, ok := w.compareSoftmax(z, n, weights, gradScale)
		cost, finite = cost+part, finite && ok
	}
	// HAT's sigmoid is a softmax over the blank's logit and 0. The labels count by the probability that it leaves them.
	gates := &w.gates
	if w.HAT {
		var pair rowPair
		for side := range z {
			gates[side] = [2]float64{}
			blank[side].Gather(gates[side][:1], nil)
			blank[side].Scatter([]float64{negInf}, nil)
			tokenWeights[side] /= 1 + math.Exp(gates[side][0])
			pair[side] = simd.Matrix(unsafe.Pointer(&gates[side]), backend.F64, 1)
		}
		add(pair, 2, weights)
	}
	add(z.entries(0), w.Tokens, tokenWeights)
	if w.Durations > 0 {
		add(z.entries(w.Tokens), w.Durations, weights)
	}
	for side := range z {
		if !finite {
			z.entries(0)[side].Poison(0, w.Vocab)
		} else if w.HAT {
			blank[side].Scatter(gates[side][:1], nil)
		}
	}
	return cost
}

// compareSoftmax is compareRows for the n entries of one softmax. It reports whether they are free of NaN and +Inf.
func (w *worker) compareSoftmax(z rowPair, n int, weights [2]float64, gradScale float64) (cost float64, finite bool) {
	var peaks, logSums, sums [2]float64
	for side := range z {
		peak, rest := w.normalizer(z[side], n)
		switch {
		case math.IsNaN(rest):
			return rest, false
		case rest < 0: // every entry is masked, so this side has nothing to teach
			weights[side], rest = 0, 0
		}
		peaks[side], logSums[side] = peak, math.Log1p(rest)
	}
	const piece = chunkLength / 2
	for first := 0; first < n; first += piece {
		var logProbs, probs [2][]float64
		for side := range z {
			length := min(n-first, piece)
			logProbs[side], probs[side] = w.chunks[side][:length], w.chunks[side][piece:][:length]
			z[side].From(first, 0).Gather(logProbs[side], nil)
			for v, logit := range logProbs[side] {
				logProbs[side][v] = logit - peaks[side] - logSums[side]
			}
			copy(probs[side], logProbs[side])
			w.kernels.Exp(probs[side])
		}
		for v, q := range probs[0] {
			difference, ofStudent, ofTeacher := compareEntry(q, probs[1][v], logProbs[0][v]-logProbs[1][v])
			sums[0], sums[1] = sums[0]+ofStudent, sums[1]+ofTeacher
			probs[0][v], probs[1][v] = difference*(weights[1]*gradScale), -difference*(weights[0]*gradScale)
		}
		for side := range z {
			z[side].From(first, 0).Scatter(probs[side], nil)
		}
	}
	for side, weight := range weights {
		if weight != 0 { // the divergence may be infinite
			cost += weight * sums[side]
		}
	}
	return cost, true
}

// compareEntry takes the student's probability q, the teacher's p, and r = log(q / p). It returns q - p, and the entry's terms of
// KL(q || p) and KL(p || q). The second is p (e^r - 1 - r). Unlike -p r, which has the same sum, it is never negative, so no digits
// cancel between entries. Where r is small a series keeps them from cancelling within it. kernels/divergence.cuh has its twin.
func compareEntry(q, p, r float64) (difference, ofStudent, ofTeacher float64) {
	if math.Abs(r) < 0x1p-5 {
		ofTeacher = p * r * r * (1.0/2 + r*(1.0/6+r*(1.0/24+r*(1.0/120+r*(1.0/720+r*(1.0/5040+r*(1.0/40320)))))))
		difference = ofTeacher + p*r
		return difference, difference*r - ofTeacher, ofTeacher
	}
	difference, ofStudent, ofTeacher = q-p, p-q, q-p
	if q > 0 {
		ofStudent += q * r
	}
	if p > 0 {
		ofTeacher -= p * r
	}
	return difference, ofStudent, ofTeacher
}

// normalizer returns the softmax's denominator for n entries, as exp(peak) (1 + rest). rest is -1 if every entry is masked, and NaN
// if one is NaN or +Inf. It is summed in float64 and apart from the 1, since two confident models differ in little else.
func (w *worker) normalizer(z simd.Rows, n int) (peak, rest float64) {
	peak = -math.MaxFloat64
	for first := 0; first < n; first += segmentLength {
		w.kernels.Row[z.Type].Stats(z.From(first, 0).Start, 0, min(n-first, segmentLength), w.peak[:1], w.sum[:1])
		if peak = max(peak, w.peak[0]); math.IsNaN(w.sum[0]) {
			return peak, math.NaN()
		}
	}
	ties := -1.0
	for first := 0; first < n; first += chunkLength {
		terms := w.chunks[0][:min(n-first, chunkLength)]
		z.From(first, 0).Gather(terms, nil)
		for v, logit := range terms {
			if terms[v] = logit - peak; logit == peak {
				terms[v], ties = negInf, ties+1
			}
		}
		w.kernels.Exp(terms)
		for _, term := range terms {
			rest += term
		}
	}
	return peak, rest + ties
}

package cpu

import (
	"math"

	"github.com/gornnt/rnnt/internal/backend"
)

// looksTrained reports whether the blank or the label outweighs all other tokens in any of a few cells along the
// diagonal, judging by a sample of those tokens. If not, the bounds from two logits are far too high everywhere.
// A wrong answer costs only time. kernels/probe.cuh of package gpu asks the same.
func (j *joiner[T]) looksTrained(w *worker, l *lattice) bool {
	const places, tokens = backend.ProbeCells, backend.ProbeTokens
	for place := range places {
		t, u := (l.frames-1)*place/(places-1), (l.width-1)*place/(places-1)
		sample := [tokens]int{j.Blank, j.Blank}
		if u < len(l.labels) {
			sample[1] = int(l.labels[u])
		}
		for k := 2; k < tokens; k++ {
			sample[k] = backend.ProbeToken(place, k, j.Tokens)
		}
		var logits [tokens]float64
		for h := 0; h < j.Hidden; h += chunkLength {
			hidden := j.chunk(w, 0, j.Hidden-h)
			j.widen(hidden, j.Predictor, (l.index*j.Columns+u)*j.Hidden+h)
			encoder := j.view(j.chunk(w, 1, len(hidden)), j.Encoder, (l.index*j.Frames+t)*j.Hidden+h)
			j.layer.Activations[j.Activation].Apply(hidden, encoder, T(j.NegativeSlope))
			for k, v := range sample {
				logits[k] += float64(j.layer.Dot(hidden, j.view(j.chunk(w, 1, len(hidden)), j.Weight, v*j.Hidden+h)))
			}
		}
		blank, top, others := logits[0]+float64(j.bias[j.Blank]), logits[1]+float64(j.bias[sample[1]]), 0.0
		if !j.HAT {
			top = max(top, blank)
		}
		for k, v := range sample {
			if v != sample[0] && v != sample[1] {
				others += math.Exp(logits[k] + float64(j.bias[v]) - top)
			}
		}
		// HAT's blank is exact, so where it is likely the label's bound hardly counts.
		if others*float64(j.Tokens) < tokens || j.HAT && blank > 0 {
			return true
		}
	}
	return false
}

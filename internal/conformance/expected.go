package conformance

import (
	"cmp"
	"math"
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/reference"
)

// An outcome is the costs and, by name, the gradients of a call.
type outcome struct {
	costs []float64
	grads map[string][]float64
	report
}

// A solved utterance is the reference's input and output. A faulty one has only a NaN cost and score.
type solved struct {
	reference.Utterance
	reference.Result
	joiner reference.Joiner
}

// lacksPosteriors reports whether the posteriors and the gradient must be NaN.
func (s solved) lacksPosteriors() bool { return !(s.Cost >= -0x1p40) }

func (p *problem) referenceOptions() reference.Options {
	o := p.options
	if p.tokensOnly {
		o.Durations, o.Sigma = nil, 0
	}
	return reference.Options{
		Blank: p.blank(), Clamp: o.Clamp, LogProbs: o.LogProbs || p.scores, HAT: o.HAT,
		Modified: o.Topology == rnnt.Modified, Constrained: o.Topology == rnnt.Constrained,
		FastEmit: o.FastEmit, DelayPenalty: o.DelayPenalty, Sigma: o.Sigma,
		Durations: o.Durations, BigBlanks: o.BigBlankDurations,
	}
}

// rows cuts n rows of the given size out of values, as the problem's type holds them.
func (p *problem) rows(values []float64, first, n, size int) [][]float64 {
	return slices.Collect(slices.Chunk(stored(p.dtype, values[first*size:][:n*size]), size))
}

// solve keeps its results, so a problem must not change after its first check.
func (p *problem) solve(b int) (s solved) {
	if known, ok := p.solutions[b]; ok {
		return known
	}
	defer func() { p.solutions[b] = s }()
	if p.faulty[b] {
		s.Cost, s.BestScore = nan, nan
		return s
	}
	s.Labels = p.targets[b*p.width:][:p.labels[b]]
	for u := 0; p.windows != nil && u < p.labels[b]; u++ {
		s.Windows = append(s.Windows, [2]int(p.windows[2*(b*p.width+u):]))
	}
	if p.joiner != nil {
		s.joiner = p.referenceJoiner(b)
		s.Rows = s.joiner.Logits()
	}
	for t := range p.frames[b] {
		if p.ranges != nil {
			s.Ranges = append(s.Ranges, [2]int{p.rangeAt(b, t)[0], p.rangeAt(b, t)[p.rangeWidth-1]})
		}
		if p.joiner == nil {
			s.Rows = append(s.Rows, p.rows(p.logits, p.cell(b, t, 0), p.labels[b]+1, p.vocab))
		}
		for u := 0; p.tokensOnly && u <= p.labels[b]; u++ {
			s.Rows[t][u] = s.Rows[t][u][:p.tokens()]
		}
	}
	s.Result = reference.Solve(s.Utterance, p.referenceOptions())
	return s
}

func (p *problem) referenceJoiner(b int) reference.Joiner {
	j := p.joiner
	dropout := backend.NewDropout(j.Dropout, j.AdapterDropout, j.hidden, p.options.Seed)
	return reference.Joiner{
		Encoder:       p.rows(j.encoder, b*p.maxFrames, p.frames[b], j.hidden),
		Predictor:     p.rows(j.predictor, b*p.columns, p.labels[b]+1, j.hidden),
		Weight:        p.rows(j.weight, 0, p.vocab, j.hidden),
		Bias:          stored(p.dtype, j.bias),
		Activation:    backend.ActivationNames[j.Activation],
		NegativeSlope: j.negativeSlope(),
		Mask: func(t, u, h int) float64 {
			factor := func(m backend.Mask, h int) float64 {
				if m.Keeps(dropout.Row(p.cell(b, t, u)), h) {
					return m.Scale
				}
				return 0
			}
			if half := j.hidden / 2; j.AdapterDropout > 0 && h >= half {
				return factor(dropout.Mask, h-half) * factor(dropout.Adapter, h)
			}
			return factor(dropout.Mask, h)
		},
	}
}

func (j *joiner) negativeSlope() float64 { return cmp.Or(j.NegativeSlope, 0.01) }

// divisor is what the reduction divides by.
func (p *problem) divisor() float64 {
	labels := 0
	for b, n := range p.labels {
		if !p.faulty[b] {
			labels += n
		}
	}
	switch p.options.Reduction {
	case rnnt.Mean:
		return float64(p.batch())
	case rnnt.MeanVolume:
		return float64(max(labels, 1))
	}
	return 1
}

// weight multiplies the gradient of utterance b.
func (p *problem) weight(b int) float64 {
	if p.upstream == nil {
		return 1 / p.divisor()
	}
	return stored(costType(p.dtype), p.upstream)[b%len(p.upstream)] / p.divisor()
}

func (p *problem) zeroGradients() map[string][]float64 {
	j := p.joiner
	if j == nil {
		return map[string][]float64{"logits": make([]float64, len(p.logits))}
	}
	grads := map[string][]float64{}
	for name, n := range map[string]int{"encoder": len(j.encoder), "predictor": len(j.predictor), "weight": len(j.weight), "bias": p.vocab} {
		grads[name] = make([]float64, n)
	}
	return grads
}

func (p *problem) expected() outcome {
	want := outcome{grads: p.zeroGradients()}
	total := 0.0
	for b := range p.batch() {
		s := p.solve(b)
		if s.Cost == inf && p.options.ZeroInfinity {
			s.Cost = 0
		}
		want.costs, total = append(want.costs, s.Cost), total+s.Cost
		if !p.faulty[b] {
			p.addGradient(want, b, s)
		}
	}
	if p.options.Reduction != rnnt.None {
		want.costs = []float64{total / p.divisor()}
	}
	return want
}

func (p *problem) addGradient(want outcome, b int, s solved) {
	weight := p.weight(b)
	if s.lacksPosteriors() || math.IsInf(weight, 0) {
		weight = nan
	}
	p.addWeightedGradient(want, b, s, weight)
}

func (p *problem) addWeightedGradient(want outcome, b int, s solved, weight float64) {
	add := func(name string, first, size int, rows [][]float64) {
		for i, row := range rows {
			for k, g := range row {
				want.grads[name][(first+i)*size+k] += weight * g
			}
		}
	}
	if p.joiner == nil {
		for t, rows := range s.Grad {
			add("logits", p.cell(b, t, 0), p.vocab, rows)
		}
		return
	}
	g, hidden := s.joiner.Backward(s.Grad), p.joiner.hidden
	add("encoder", b*p.maxFrames, hidden, g.Encoder)
	add("predictor", b*p.columns, hidden, g.Predictor)
	add("weight", 0, hidden, g.Weight)
	add("bias", 0, p.vocab, [][]float64{g.Bias})
}

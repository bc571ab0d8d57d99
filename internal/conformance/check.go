package conformance

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/gornnt/rnnt"
)

// run calls Forward, then Backward the given number of times, and returns what was written.
func (p *problem) run(d *rnnt.Device, backwards int) (outcome, error) {
	a, ctx := &arena{device: d}, p.context()
	batch, n := p.upload(a), 1
	if p.options.Reduction == rnnt.None {
		n = p.batch()
	}
	w, costs := a.workspace(batch, p.options), a.output("costs", costType(p.dtype), 0, n)
	var upstream rnnt.Tensor
	if p.upstream != nil {
		upstream = a.input("upstream", costType(p.dtype), encode(costType(p.dtype), p.upstream), 0, n)
	}
	readReport := p.askForReport(a, batch)
	a.note(rnnt.Forward(ctx, w, batch, p.options, costs))
	got := outcome{costs: a.read(costs), grads: map[string][]float64{}, report: readReport()}
	for range backwards {
		grads, named := p.gradients(a, batch)
		if a.err == nil {
			a.note(rnnt.Backward(ctx, w, batch, p.options, upstream, grads))
		}
		for name, t := range named {
			if name == "logits" {
				got.grads[name] = p.readLogitsGradient(a, t)
			} else {
				got.grads[name] = a.read(t)
			}
		}
	}
	return got, a.close()
}

func (p *problem) gradients(a *arena, b rnnt.Batch) (g rnnt.Gradients, named map[string]rnnt.Tensor) {
	named = map[string]rnnt.Tensor{}
	like := func(name string, t rnnt.Tensor, unwanted bool) rnnt.Tensor {
		if !unwanted {
			named[name] = a.output("the gradient of "+name, p.dtype, p.gradShift, t.Shape()...)
		}
		return named[name]
	}
	switch j := p.joiner; {
	case j != nil:
		g.Encoder = like("encoder", b.Joiner.Encoder, j.unwanted[0])
		g.Predictor = like("predictor", b.Joiner.Predictor, j.unwanted[1])
		g.Weight = like("weight", b.Joiner.Weight, j.unwanted[2])
		g.Bias = like("bias", b.Joiner.Bias, j.unwanted[3] || j.bias == nil)
	case p.scores:
		g.BlankScores = like(scoreNames[0], b.BlankScores, p.unwantedScores[0])
		g.LabelScores = like(scoreNames[1], b.LabelScores, p.unwantedScores[1])
	case p.inPlace:
		g.Logits, named["logits"] = b.Logits, b.Logits
	default:
		g.Logits = like("logits", b.Logits, false)
	}
	return g, named
}

func (p *problem) costTolerance() tolerance {
	t := costTolerance(p.dtype)
	if p.joiner != nil {
		t.relative += p.joinerError() / 4
	}
	return t
}

func (p *problem) joinerError() float64 { return p.logitScale * joinerError(p.dtype) }

// checkLoss compares the costs and gradients with the reference.
func (p *problem) checkLoss(d *rnnt.Device) error {
	got, err := p.run(d, 1)
	if err != nil {
		return err
	}
	want := p.expected()
	if err := compare("costs", got.costs, want.costs, p.costTolerance()); err != nil {
		return err
	}
	if o := p.referenceOptions(); slices.Min(got.costs) < 0 && !o.LogProbs && o.DelayPenalty == 0 {
		return fmt.Errorf("a cost is negative: %v", got.costs)
	}
	if p.scores {
		return p.compareScoreGradients(got, want.grads["logits"])
	}
	if p.joiner == nil {
		return p.compareLogitGradients(got.grads["logits"], want.grads["logits"])
	}
	if err := p.compareJoinerGradients(got, want); err != nil {
		return err
	}
	return p.checkReport(got.report, false)
}

func (p *problem) compareJoinerGradients(got, want outcome) error {
	for _, name := range slices.Sorted(maps.Keys(got.grads)) {
		if err := compareNorm("the gradient of "+name, got.grads[name], want.grads[name], p.joinerError()); err != nil {
			return err
		}
	}
	return p.checkJoinerPadding(got)
}

func (p *problem) gradientTolerance(b int) tolerance {
	allowed := entryTolerance(p.dtype)
	allowed.absolute *= math.Abs(p.weight(b))
	return allowed
}

func (p *problem) compareLogitGradients(got, want []float64) error {
	for cell := range len(got) / p.vocab {
		b, t, u := cell/p.columns/p.maxFrames, cell/p.columns%p.maxFrames, cell%p.columns
		var allowed tolerance
		if !p.faulty[b] && t < p.frames[b] && u <= p.labels[b] {
			allowed = p.gradientTolerance(b)
		}
		for v := range p.vocab {
			if i := cell*p.vocab + v; !allowed.allows(got[i], want[i]) {
				return fmt.Errorf("the gradient at (%d, %d, %d, %d) is %v, want %v", b, t, u, v, got[i], want[i])
			}
		}
	}
	return nil
}

func (p *problem) checkJoinerPadding(got outcome) error {
	for b := range p.batch() {
		for name, used := range map[string]int{"encoder": p.frames[b], "predictor": p.labels[b] + 1} {
			size := len(got.grads[name]) / p.batch()
			if p.faulty[b] || size == 0 {
				used = 0
			}
			if slices.ContainsFunc(got.grads[name][b*size:][used*p.joiner.hidden:size], func(g float64) bool { return g != 0 }) {
				return fmt.Errorf("the gradient of %s is not zero in the padding of utterance %d", name, b)
			}
		}
	}
	return nil
}

// checkRepeatable wants the same bits from a second run, and from a second Backward if there can be one.
func (p *problem) checkRepeatable(d *rnnt.Device) error {
	first, err := p.run(d, 1)
	if err != nil {
		return err
	}
	backwards := 2
	if p.inPlace {
		backwards = 1
	}
	second, err := p.run(d, backwards)
	for name := range first.grads {
		if err == nil {
			err = compare("the repeated gradient of "+name, second.grads[name], first.grads[name], tolerance{})
		}
	}
	if err != nil {
		return err
	}
	return compare("the repeated costs and report", slices.Concat(second.costs, second.computed, second.errorBound),
		slices.Concat(first.costs, first.computed, first.errorBound), tolerance{})
}

func compare(what string, got, want []float64, allowed tolerance) error {
	for i := range want {
		if !allowed.allows(got[i], want[i]) {
			return fmt.Errorf("element %d of %s is %v, want %v", i, what, got[i], want[i])
		}
	}
	return nil
}

// compareNorm limits the relative L2 error, and wants NaN in the same places.
func compareNorm(what string, got, want []float64, limit float64) error {
	var distance, norm float64
	for i, w := range want {
		if math.IsNaN(w) != math.IsNaN(got[i]) {
			return fmt.Errorf("element %d of %s is %v, want %v", i, what, got[i], w)
		} else if !math.IsNaN(w) {
			distance, norm = distance+(got[i]-w)*(got[i]-w), norm+w*w
		}
	}
	if !(distance <= limit*limit*norm) {
		return fmt.Errorf("%s has a relative error of %.3g; the limit is %.3g", what, math.Sqrt(distance/norm), limit)
	}
	return nil
}

package conformance

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/reference"
)

// A pair is the input of rnnt.Divergence. The student has the reduction, the upstream gradient and the faulty utterances.
type pair struct {
	student, teacher *problem
	rnnt.DivergenceOptions
	wideGradients bool
	conditioning  float64 // multiplies the error that float32 and float64 are allowed, where the models nearly agree
}

// A design is what may differ between the student and the teacher.
type design struct {
	dtype  rnnt.DType
	hidden int
	joiner rnnt.Joiner
}

// newPair draws two unrelated joiners for one batch.
func newPair(s shape, o rnnt.Options, student, teacher design, options rnnt.DivergenceOptions) *pair {
	draw := func(d design, seed uint64) *problem {
		p := generate(91, d.dtype, s, o)
		p.frames, p.labels = slices.Clone(p.frames), slices.Clone(p.labels)
		p.rng, p.options.Seed = rand.New(rand.NewPCG(seed, 0)), seed
		return p.withJoiner(d.hidden, d.joiner)
	}
	return &pair{student: draw(student, 92), teacher: draw(teacher, 93), DivergenceOptions: options}
}

func (c *pair) with(edit func(*pair)) *pair {
	edit(c)
	return c
}

func (c *pair) sides() []*problem { return []*problem{c.student, c.teacher} }

func (c *pair) costType() rnnt.DType {
	return max(costType(c.student.dtype), costType(c.teacher.dtype))
}

// sideNames start the names of each side's gradients.
var sideNames = [2]string{"the student's ", "the teacher's "}

// run calls Divergence, with or without gradients, and returns what was written.
func (c *pair) run(d *rnnt.Device, gradients bool) (outcome, error) {
	a, p, n := &arena{device: d}, c.student, 1
	if p.options.Reduction == rnnt.None {
		n = p.batch()
	}
	var models [2]rnnt.Model
	named := map[string]rnnt.Tensor{}
	for i, side := range c.sides() {
		models[i] = rnnt.Model{Batch: side.upload(a), Options: side.options}
		if typed := *side; gradients && (side == p || c.Symmetric) {
			if c.wideGradients {
				typed.dtype = costType(side.dtype)
			}
			var own map[string]rnnt.Tensor
			models[i].Gradients, own = typed.gradients(a, models[i].Batch)
			for name, t := range own {
				named[sideNames[i]+name] = t
			}
		}
	}
	reporter := problem{frames: p.frames, dtype: c.costType(), reports: true}
	readReport, costs := reporter.askForReport(a, models[0].Batch), a.output("costs", c.costType(), 0, n)
	var upstream rnnt.Tensor
	if p.upstream != nil {
		upstream = a.input("upstream", c.costType(), encode(c.costType(), p.upstream), 0, n)
	}
	scratch, err := rnnt.DivergenceWorkspaceSize(models[0], models[1], c.DivergenceOptions)
	if a.note(err); a.err == nil {
		w := rnnt.WorkspaceIn(rnnt.Tensor{}, a.output("the scratch", rnnt.U8, 8, scratch))
		a.note(rnnt.Divergence(p.context(), w, models[0], models[1], c.DivergenceOptions, costs, upstream))
	}
	got := outcome{costs: a.read(costs), grads: map[string][]float64{}, report: readReport()}
	for name, t := range named {
		got.grads[name] = a.read(t)
	}
	return got, a.close()
}

// references lists, by their place in sides, those that some direction takes for its teacher.
func (c *pair) references() []int {
	if c.Symmetric {
		return []int{0, 1}
	}
	return []int{1}
}

// weights are those of an utterance's cells in the direction of which side is the reference, times that direction's share.
func (c *pair) weights(side, b int) (weights [][]float64) {
	s := c.sides()[side].solve(b)
	for t := range s.Blank {
		weights = append(weights, nil)
		for u := range s.Blank[t] {
			weight := s.Blank[t][u] + s.Label[t][u]
			if c.Weights == rnnt.Uniform {
				weight = 1
			} else if s.lacksPosteriors() {
				weight = nan
			}
			weights[t] = append(weights[t], weight/float64(len(c.references())))
		}
	}
	return weights
}

// expected computes the reference's results from every cell.
func (c *pair) expected() outcome {
	p, sides := c.student, c.sides()
	want := outcome{costs: make([]float64, p.batch()), grads: map[string][]float64{}}
	divisor := p.divisor()
	if p.options.Reduction == rnnt.MeanCell {
		divisor = 0
		for b := range p.batch() {
			for _, side := range c.references() {
				if !p.faulty[b] {
					divisor += sum(slices.Concat(c.weights(side, b)...))
				}
			}
		}
		divisor = cmp.Or(divisor, 1)
	}
	for _, side := range c.references() {
		learner := sides[1-side]
		own := outcome{grads: learner.zeroGradients()}
		for b := range p.batch() {
			if p.faulty[b] {
				want.costs[b] = nan
				continue
			}
			s, upstream := learner.solve(b), 1.0
			s.Cost, s.Grad = reference.Divergence(s.Rows, sides[side].solve(b).Rows, c.weights(side, b), cmp.Or(c.Temperature, 1), p.referenceOptions())
			if want.costs[b] += s.Cost; p.upstream != nil {
				upstream = stored(c.costType(), p.upstream)[b%len(p.upstream)]
			}
			learner.addWeightedGradient(own, b, s, (upstream+0*upstream)/divisor)
		}
		for name, g := range own.grads {
			want.grads[sideNames[1-side]+name] = g
		}
	}
	if p.options.Reduction != rnnt.None {
		want.costs = []float64{sum(want.costs) / divisor}
	}
	return want
}

func sum(values []float64) (total float64) {
	for _, v := range values {
		total += v
	}
	return total
}

// allowedError is relative, however small the cost.
func (c *pair) allowedError() (allowed float64) {
	for _, p := range c.sides() {
		if allowed = max(allowed, p.joinerError()); p.dtype == costType(p.dtype) {
			allowed = max(allowed, c.conditioning*p.joinerError())
		}
	}
	return allowed
}

// check compares the costs, with gradients and without, and the gradients with the reference.
func (c *pair) check(d *rnnt.Device) error {
	got, err := c.run(d, true)
	if err != nil {
		return err
	}
	want := c.expected()
	if err := compare("costs", got.costs, want.costs, tolerance{relative: c.allowedError()}); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(got.grads)) {
		if err := compareNorm("the gradient of "+name, got.grads[name], want.grads[name], c.allowedError()); err != nil {
			return err
		}
	}
	for i, side := range c.sides() {
		own := outcome{grads: map[string][]float64{"encoder": got.grads[sideNames[i]+"encoder"], "predictor": got.grads[sideNames[i]+"predictor"]}}
		padded := *side
		padded.faulty = c.student.faulty
		if err := padded.checkJoinerPadding(own); err != nil {
			return err
		}
	}
	return c.checkReport(got.report)
}

// checkReport tests what must hold whichever cells a device chose.
func (c *pair) checkReport(r report) error {
	p := c.student
	for b := range p.batch() {
		cells, threshold := float64(p.frames[b]*(p.labels[b]+1)), 0.0
		if p.faulty[b] {
			cells = 0
		}
		var weights []float64
		for _, side := range c.references() {
			chosen := cmp.Or(c.sides()[side].joiner.SkipThreshold, new(c.sides()[side].refineThreshold()))
			if threshold = max(threshold, *chosen); cells > 0 {
				weights = append(weights, slices.Concat(c.weights(side, b)...)...)
			}
		}
		slices.Sort(weights)
		left, bound, problem := cells-r.computed[b], r.errorBound[b], ""
		switch {
		case r.cells[b] != cells || r.computed[b] < 0 || left < 0:
			problem = fmt.Sprintf("it has %v cells", cells)
		case (c.Weights == rnnt.Uniform || threshold == 0) && left > 0:
			problem = "uniform weights, or a threshold of 0, must compare every cell"
		case c.teacher.sparse && r.computed[b] > cells/2:
			problem = "a sharp teacher must leave most cells out"
		case !(0 <= bound && bound <= 3*left*threshold+2*cells*c.teacher.refineThreshold()*min(left, 1)):
			problem = "the cells that are left must each be below the threshold"
		case c.teacher.dtype == costType(c.teacher.dtype) && sum(weights[:int(left)*len(c.references())]) > 1.01*bound+1e-37:
			problem = fmt.Sprint("even the least likely cells weigh ", sum(weights[:int(left)*len(c.references())]))
		}
		if problem != "" {
			return fmt.Errorf("utterance %d reports %v of %v cells compared and %v left out, but %s", b, r.computed[b], r.cells[b], bound, problem)
		}
	}
	return nil
}

// checkRepeatable wants the same bits from a second run, and the same costs from one without gradients.
func (c *pair) checkRepeatable(d *rnnt.Device) error {
	first, err := c.run(d, true)
	for _, gradients := range []bool{true, false} {
		var again outcome
		if err == nil {
			again, err = c.run(d, gradients)
		}
		if err != nil {
			return err
		}
		err = compare("the repeated costs and report", slices.Concat(again.costs, again.computed, again.errorBound),
			slices.Concat(first.costs, first.computed, first.errorBound), tolerance{})
		for name := range again.grads {
			err = cmp.Or(err, compare("the repeated gradient of "+name, again.grads[name], first.grads[name], tolerance{}))
		}
	}
	return err
}

// checkZero wants exact zeros for the costs and all gradients.
func (c *pair) checkZero(d *rnnt.Device) error {
	got, err := c.run(d, true)
	got.grads["costs"] = got.costs
	for name, values := range got.grads {
		if i := slices.IndexFunc(values, func(x float64) bool { return x != 0 }); err == nil && i >= 0 {
			return fmt.Errorf("element %d of %s is %v, want 0", i, name, values[i])
		}
	}
	return err
}

// checkLeftOut wants a threshold that is high enough to matter, and an error bound that is the weight of the cells below it.
// Each frame's weights must have one peak.
func (c *pair) checkLeftOut(d *rnnt.Device) error {
	got, err := c.run(d, false)
	if err != nil {
		return err
	}
	want := c.expected()
	for b, cost := range got.costs {
		leftOut, kept := 0.0, 0.0
		for _, weight := range slices.Concat(c.weights(1, b)...) {
			if weight < *c.teacher.joiner.SkipThreshold {
				leftOut += weight
			} else {
				kept++
			}
		}
		if got.computed[b] != kept || !(math.Abs(got.errorBound[b]/leftOut-1) < 1e-3) || !(cost < want.costs[b]) {
			return fmt.Errorf("utterance %d costs %v from %v cells and leaves out %v, want less than %v from %v cells, and %v",
				b, cost, got.computed[b], got.errorBound[b], want.costs[b], kept, leftOut)
		}
	}
	return nil
}

package rnnt

import (
	"cmp"
	"context"
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
)

// Weighting says how much each cell counts in [Divergence].
type Weighting int

// The weightings.
const (
	Occupancy Weighting = iota // the probability that the teacher's paths visit the cell, at a temperature of 1
	Uniform                    // 1
)

// DivergenceOptions choose the divergence. The zero value weighs by occupancy,
// in one direction, at a temperature of 1. Name the fields: more may be added.
type DivergenceOptions struct {
	Weights Weighting
	// Symmetric takes the mean of both directions. In each, the side that plays the teacher is a constant.
	Symmetric bool
	// Temperature divides both joiners' logits, and 0 stands for 1. The cost is not multiplied by its square.
	Temperature float64
}

// A Model is the student or the teacher in [Divergence]. Name the fields: more may be added.
type Model struct {
	// Batch has a Joiner, and no Ranges.
	Batch   Batch
	Options Options
	// Gradients receives those of the joiner that are wanted, if any. A 16-bit joiner's may all be F32 instead.
	Gradients Gradients
}

// Divergence writes to costs, for each utterance, the sum over its cells of
//
//	weight · KL(the teacher's softmax || the student's softmax)
//
// With TDT that of the durations is added to that of the tokens. costs is (B), or one element if the student's options
// reduce. It is F64 if either joiner is, and otherwise F32. The same pass over the logits writes the gradients
// that are wanted, weighted by upstream, which is like costs and if left out stands for ones. The teacher has a
// gradient only if o is symmetric. Only w's scratch memory is used, so w still serves a [Backward] afterwards.
//
// The models agree in B, T, U+1, V, the lengths, the labels, Blank, HAT, Durations and BigBlankDurations. Each has
// its own hidden size, type, activation, dropout and Seed, and its own lattice and SkipThreshold for its occupancy.
// Reduction, SkipValidation, Threads, Stream and the [Report] are the student's. The report's Computed counts the
// cells that were compared, and its ErrorBound limits the weight of the others. Clamp, FastEmit, Omega and ZeroInfinity are ignored.
//
// A token that both models mask with -Inf adds nothing, and one that only the student masks costs +Inf. If the teacher
// has no path, every occupancy is 0. NaN or +Inf in a row that is compared gives a NaN cost and gradient.
func Divergence(ctx context.Context, w *Workspace, student, teacher Model, o DivergenceOptions, costs, upstream Tensor) error {
	c, t, d := newDivergence(&student, &teacher, o, false)
	if c.err != nil {
		return c.err
	}
	costType := DType(d.CostType())
	if !upstream.absent() {
		upstream, layout, n := c.costShape(upstream)
		d.Upstream = c.input("the upstream gradient", upstream, []DType{costType}, layout, n)
	}
	costs, layout, n := c.costShape(costs)
	d.Costs, d.Report = c.output("costs", costs, costType, layout, n), c.report(&student.Batch.Joiner.Report, costType)
	c.sideGradients(&student.Gradients, &d.Student)
	if !o.Symmetric && teacher.Gradients != (Gradients{}) {
		c.fail("the teacher's gradient is wanted, but it has one only if the divergence is symmetric")
	}
	t.seen = c.seen
	t.sideGradients(&teacher.Gradients, &d.Teacher)
	if c.seen = t.seen; c.err == nil && t.err != nil {
		return backend.OfTeacher(t.err)
	}

	if err := w.acquire(ctx, c); err != nil {
		return err
	}
	defer w.busy.Store(false)
	if d.Scratch = w.reserve(c, "the workspace's scratch", &w.scratch, backend.DivergenceScratchBytes(c.device.backend, d)); c.err != nil {
		return c.err
	}
	return backend.RunDivergence(ctx, c.device.backend, d)
}

// DivergenceWorkspaceSize is [WorkspaceSize] for [Divergence], which needs no state. It does not depend on the gradients.
func DivergenceWorkspaceSize(student, teacher Model, o DivergenceOptions) (scratch int, err error) {
	c, _, d := newDivergence(&student, &teacher, o, true)
	if c.err != nil {
		return 0, c.err
	}
	return backend.DivergenceScratchBytes(c.device.backend, d), nil
}

// newDivergence checks the inputs. The student's call, c, has any error, and has seen the tensors of both.
func newDivergence(student, teacher *Model, o DivergenceOptions, sizing bool) (c, t *call, d backend.Divergence) {
	c, t = newModelCall(student, student.Options, sizing), newModelCall(teacher, student.Options, sizing)
	if c.err == nil && t.err != nil {
		c.err = backend.OfTeacher(t.err)
	}
	switch r := student.Options.Reduction; {
	case r < None || r > MeanCell || r == MeanVolume:
		c.fail("reduction is %d, which is not none, sum, mean or mean_cell", r)
	case o.Weights != Occupancy && o.Weights != Uniform:
		c.fail("weights is %d, which is not occupancy or uniform", o.Weights)
	case o.Temperature != 0 && !(0x1p-20 <= o.Temperature && o.Temperature <= 0x1p20):
		c.fail("temperature is %v: it must be from 2^-20 to 2^20", o.Temperature)
	}
	if c.err != nil {
		return c, t, d
	}
	c.matchModels(t, &student.Options, &teacher.Options)
	if c.Cells() > backend.MaxCells {
		c.fail("the batch has %d padded cells, and the divergence is limited to %d: split the batch, or the recording", c.Cells(), backend.MaxCells)
	}
	for _, a := range t.seen {
		c.seen = append(c.seen, argument{"the teacher's " + a.name, a.Tensor})
	}
	c.Reduction = backend.Reduction(student.Options.Reduction)
	return c, t, backend.Divergence{
		Student: c.side(student.Batch.Joiner), Teacher: t.side(teacher.Batch.Joiner),
		Temperature: cmp.Or(o.Temperature, 1), Uniform: o.Weights == Uniform, Symmetric: o.Symmetric,
	}
}

// newModelCall checks one model, with the options of the whole call taken from shared.
func newModelCall(m *Model, shared Options, sizing bool) *call {
	c, o := &call{sizing: sizing}, m.Options
	o.SkipValidation, o.Threads, o.Stream = shared.SkipValidation, shared.Threads, shared.Stream
	o.Reduction, o.Omega, o.Clamp, o.FastEmit = None, 0, 0, 0
	switch {
	case m.Batch.Joiner == nil || !m.Batch.BlankScores.absent() || !m.Batch.LabelScores.absent():
		c.fail("the divergence compares two joiners, and takes no logits or scores")
	case !m.Batch.Ranges.absent():
		c.fail("the divergence takes no ranges: weighted by occupancy, it finds the cells that matter by itself")
	default:
		c.check(&m.Batch, &o)
	}
	return c
}

// matchModels refuses a teacher whose cells, or whose rows' entries, are not the student's.
func (c *call) matchModels(t *call, own, other *Options) {
	same := func(what string, equal bool, student, teacher any) {
		if !equal {
			c.fail("the student and the teacher differ in %s: %v and %v", what, student, teacher)
		}
	}
	same("their device", c.device == t.device, c.device, t.device)
	same("the batch size B", c.Batch == t.Batch, c.Batch, t.Batch)
	same("the frames T of encoder_out", c.Frames == t.Frames, c.Frames, t.Frames)
	same("the columns U+1 of predictor_out", c.Columns == t.Columns, c.Columns, t.Columns)
	same("durations", slices.Equal(own.Durations, other.Durations), own.Durations, other.Durations)
	same("big_blank_durations", slices.Equal(own.BigBlankDurations, other.BigBlankDurations), own.BigBlankDurations, other.BigBlankDurations)
	same("the vocabulary V of weight", c.Vocab == t.Vocab, c.Vocab, t.Vocab)
	same("blank", c.Blank == t.Blank, c.Blank, t.Blank)
	same("hat", c.HAT == t.HAT, c.HAT, t.HAT)
}

// side describes a checked model. The cost depends on the cells that are left out, so the default threshold is Forward's.
func (c *call) side(j *Joiner) backend.Side {
	s := backend.Side{Problem: c.Problem, GradientType: c.DType, SkipBelow: c.Joiner.RefineAbove}
	if j.SkipThreshold != nil {
		s.SkipBelow = *j.SkipThreshold
	}
	return s
}

// sideGradients checks a model's gradients. The first that is wanted says whether they have the wide type.
func (c *call) sideGradients(g *Gradients, s *backend.Side) {
	if *g == (Gradients{}) {
		return
	}
	if cmp.Or(g.Encoder, g.Predictor, g.Weight, g.Bias).dtype == c.costType() {
		s.GradientType = c.DType.Wide()
	}
	s.Gradients = c.gradients(g, DType(s.GradientType))
}

package rnnt

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/backend"
)

// A call checks a function's arguments one by one and keeps the first error.
type call struct {
	backend.Problem
	device *Device
	first  string // the argument that chose the device
	sizing bool   // no memory will be read, so a tensor need have none yet
	seen   []argument
	err    error

	givenLogits Tensor
}

type argument struct {
	name string
	Tensor
}

const anySize = -1

var (
	floatTypes = []DType{F32, F16, BF16, F64}
	intTypes   = []DType{I32, I64}
)

func (c *call) fail(format string, args ...any) {
	if c.err == nil {
		c.err = invalidf(format, args...)
	}
}

// input checks a tensor's device, type and shape. layout names the dimensions, for the message.
func (c *call) input(name string, t Tensor, types []DType, layout string, shape ...int) backend.Mem {
	if c.sizing && t.flaw == nullAddress {
		t.flaw = ""
	}
	if c.err == nil {
		c.err = t.usable(name)
	}
	if c.device == nil {
		c.device, c.first = t.device, name
	}
	switch {
	case c.err != nil:
	case t.device != c.device:
		c.fail("%s is on %s, but %s is on %s", name, t.device, c.first, c.device)
	case !slices.Contains(types, t.dtype):
		c.fail("%s has type %s, but must be %s", name, t.dtype, alternatives(types))
	case t.rank != len(shape):
		c.fail("%s has %d dimension(s), shape %s, but must have %d: %s", name, t.rank, formatShape(t.Shape()), len(shape), layout)
	}
	for i, n := range shape {
		if c.err == nil && n != anySize && n != t.dims[i] {
			c.fail("%s has shape %s, but must be %s with size %d in dimension %d%s", name, formatShape(t.Shape()), layout, n, i, batchHint(layout, i))
		}
	}
	c.seen = append(c.seen, argument{name, t})
	return t.mem
}

// alternatives lists values as "a, b or c".
func alternatives[T any](values []T) string {
	var text strings.Builder
	for i, v := range values {
		if i > 0 && i == len(values)-1 {
			text.WriteString(" or ")
		} else if i > 0 {
			text.WriteString(", ")
		}
		fmt.Fprint(&text, v)
	}
	return text.String()
}

func batchHint(layout string, dimension int) string {
	if dimension == 0 && layout[1] == 'B' {
		return ", the batch size"
	}
	return ""
}

func (c *call) ints(name string, t Tensor, layout string, shape ...int) backend.Ints {
	return backend.Ints{Mem: c.input(name, t, intTypes, layout, shape...), Wide: t.dtype == I64}
}

// output is input for a tensor that is written, and so may share no memory with another.
func (c *call) output(name string, t Tensor, dtype DType, layout string, shape ...int) backend.Mem {
	c.apart(name, t, c.seen)
	return c.input(name, t, []DType{dtype}, layout, shape...)
}

func (c *call) apart(name string, t Tensor, others []argument) {
	for _, other := range others {
		if t.flaw == "" && t.device == other.device && t.overlaps(other.Tensor) {
			c.fail("%s overlaps %s in memory", name, other.name)
		}
	}
}

// optionalOutput is output for a tensor that may be left out.
func (c *call) optionalOutput(name string, t Tensor, dtype DType, layout string, shape ...int) backend.Mem {
	if t.absent() {
		return backend.Mem{}
	}
	return c.output(name, t, dtype, layout, shape...)
}

// costShape returns t with a scalar as one element, and the shape that costs must have.
func (c *call) costShape(t Tensor) (Tensor, string, int) {
	if c.Reduction == backend.None {
		return t, "(B)", c.Batch
	}
	if t.rank == 0 {
		t.rank, t.dims[0] = 1, 1
	}
	return t, "(1), as the costs are reduced,", 1
}

func (c *call) costs(t Tensor) backend.Mem {
	t, layout, n := c.costShape(t)
	return c.output("costs", t, c.costType(), layout, n)
}

func (c *call) costType() DType { return DType(c.DType.Wide()) }

func newCall(b *Batch, o *Options) *call { return new(call).check(b, o) }

// newForwardCall is newCall for the functions that write a joiner's Report.
func newForwardCall(b *Batch, o *Options) *call {
	c := newCall(b, o)
	if c.Joiner != nil {
		c.Joiner.Report = c.report(&b.Joiner.Report, c.costType())
	}
	return c
}

func (c *call) report(r *Report, costType DType) backend.Report {
	return backend.Report{
		Cells:      c.optionalOutput("report_cells", r.Cells, I64, "(B)", c.Batch),
		Computed:   c.optionalOutput("report_computed", r.Computed, I64, "(B)", c.Batch),
		ErrorBound: c.optionalOutput("report_error_bound", r.ErrorBound, costType, "(B)", c.Batch),
	}
}

// check checks what every function takes.
func (c *call) check(b *Batch, o *Options) *call {
	c.seen = make([]argument, 0, 16)
	c.rows(b, o)
	c.LogitLengths = c.ints("logit_lengths", b.LogitLengths, "(B)", c.Batch)
	c.TargetLengths = c.ints("target_lengths", b.TargetLengths, "(B)", c.Batch)
	if !b.Windows.absent() {
		c.Windows = c.ints("windows", b.Windows, "(B, U, 2)", c.Batch, c.TargetWidth, 2)
	}
	if c.err == nil {
		c.err = o.describeLattice(&c.Problem)
	}
	c.Reduction, c.ZeroInfinity, c.Validate = backend.Reduction(o.Reduction), o.ZeroInfinity, !o.SkipValidation
	c.Threads, c.Stream = o.Threads, o.Stream
	return c
}

func (c *call) joiner(j *Joiner, o *Options) {
	out := &backend.Joiner{Activation: backend.Activation(j.Activation), Budget: j.MemoryBudget, TF32: j.TF32}
	c.Joiner = out
	same := []DType{j.Encoder.dtype}
	out.Encoder = c.input("encoder_out", j.Encoder, floatTypes, "(B, T, H)", anySize, anySize, anySize)
	c.Batch, c.Frames, out.Hidden, c.DType = j.Encoder.dims[0], j.Encoder.dims[1], j.Encoder.dims[2], backend.DType(j.Encoder.dtype)
	out.Predictor, c.Columns = c.input("predictor_out", j.Predictor, same, "(B, U+1, H)", c.Batch, anySize, out.Hidden), j.Predictor.dims[1]
	out.Weight, c.Vocab = c.input("weight", j.Weight, same, "(V, H)", anySize, out.Hidden), j.Weight.dims[0]
	if !j.Bias.absent() {
		out.Bias = c.input("bias", j.Bias, same, "(V)", c.Vocab)
	}
	out.SkipBelow, out.RefineAbove = c.thresholds(j.SkipThreshold)
	if j.Activation == LeakyReLU {
		out.NegativeSlope = cmp.Or(j.NegativeSlope, 0.01)
	}
	switch {
	case out.Hidden < 1 || out.Hidden > backend.MaxVocab:
		c.fail("encoder_out has H = %d: it must be from 1 to %d", out.Hidden, backend.MaxVocab)
	case j.Activation < 0 || int(j.Activation) >= len(backend.ActivationNames):
		c.fail("activation is %d, which is not %s", j.Activation, alternatives(backend.ActivationNames[:]))
	case !finite(j.NegativeSlope):
		c.fail("negative_slope is %v: it must be finite", j.NegativeSlope)
	case !probability(j.Dropout):
		c.fail("dropout is %v: it must be from 0 to 1", j.Dropout)
	case !probability(j.AdapterDropout):
		c.fail("adapter_dropout is %v: it must be from 0 to 1", j.AdapterDropout)
	case j.AdapterDropout > 0 && out.Hidden%2 != 0:
		c.fail("encoder_out has H = %d: with adapter_dropout it must be even, since its second half is the adapter's", out.Hidden)
	case !probability(out.SkipBelow):
		c.fail("skip_threshold is %v: it must be from 0 to 1", out.SkipBelow)
	case j.MemoryBudget < 0:
		c.fail("memory_budget is %d: it must be a number of bytes, or 0 for the default", j.MemoryBudget)
	case o.LogProbs:
		c.fail("a joiner needs fused_log_softmax: its output is logits, not log-probabilities")
	default:
		out.Dropout = backend.NewDropout(j.Dropout, j.AdapterDropout, out.Hidden, o.Seed)
	}
}

// thresholds returns the occupancies below which Backward and Forward may leave a cell out.
// Forward's is never above the rounding of the costs' type, shared among a frame's cells.
func (c *call) thresholds(chosen *float64) (backward, forward float64) {
	columns := float64(max(c.Columns, 1))
	backward, forward = 0x1p-24/columns, 0x1p-24/columns
	if c.DType == backend.F64 {
		forward = 0x1p-53 / columns
	}
	if chosen != nil {
		backward = *chosen
	}
	return backward, min(forward, backward)
}

// gradients checks the outputs of Backward, which must have that type.
func (c *call) gradients(g *Gradients, dtype DType) (out backend.Gradients) {
	j := c.Joiner
	has := "logits"
	if j != nil {
		has = "a joiner"
	} else if c.Layout == backend.Scores {
		has = "scores"
	}
	ofJoiner := !g.Encoder.absent() || !g.Predictor.absent() || !g.Weight.absent() || !g.Bias.absent()
	ofScores := !g.BlankScores.absent() || !g.LabelScores.absent()
	switch {
	case ofJoiner && j == nil:
		c.fail("a joiner's gradient is wanted, but the batch has %s", has)
	case ofScores && c.Layout != backend.Scores:
		c.fail("the gradient of scores is wanted, but the batch has %s", has)
	case j == nil && c.Layout != backend.Scores:
		out.Logits = c.logitsGradient(g.Logits)
	case !g.Logits.absent():
		c.fail("the gradient of logits is wanted, but the batch has %s", has)
	case ofScores:
		out.BlankScores = c.optionalOutput("the gradient of blank_scores", g.BlankScores, dtype, "(B, T, U+1)", c.Batch, c.Frames, c.Columns)
		out.LabelScores = c.optionalOutput("the gradient of label_scores", g.LabelScores, dtype, "(B, T, U)", c.Batch, c.Frames, c.TargetWidth)
	case !ofJoiner:
		c.fail("no gradient is wanted: give at least one")
	case !g.Bias.absent() && j.Bias.Absent():
		c.fail("the gradient of bias is wanted, but the joiner has no bias")
	default:
		out.Encoder = c.optionalOutput("the gradient of encoder_out", g.Encoder, dtype, "(B, T, H)", c.Batch, c.Frames, j.Hidden)
		out.Predictor = c.optionalOutput("the gradient of predictor_out", g.Predictor, dtype, "(B, U+1, H)", c.Batch, c.Columns, j.Hidden)
		out.Weight = c.optionalOutput("the gradient of weight", g.Weight, dtype, "(V, H)", c.Vocab, j.Hidden)
		out.Bias = c.optionalOutput("the gradient of bias", g.Bias, dtype, "(V)", c.Vocab)
	}
	return out
}

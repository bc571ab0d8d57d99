package conformance

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/gornnt/rnnt"
)

// faults are bad values in utterance 1 of ragged(9), which only the device can find.
var faults = []struct {
	name    string
	options rnnt.Options
	spoil   func(*problem)
	message string
}{
	{"no frames", regular, func(p *problem) { p.frames[1] = 0 }, "logit_lengths[1] is 0: utterance 1 must have from 1 to 7 frames"},
	{"too many frames", regular, func(p *problem) { p.frames[1] = 8 }, "logit_lengths[1] is 8"},
	{"frames beyond int32", regular, func(p *problem) { p.indexType, p.frames[1] = rnnt.I64, 1<<32+4 }, "logit_lengths[1] is 4294967300"},
	{"a negative label count", regular, func(p *problem) { p.labels[1] = -1 }, "target_lengths[1] is -1: utterance 1 must have from 0 to 4 labels"},
	{"more labels than columns", regular, func(p *problem) { p.withWidth(9).labels[1] = 5 }, "target_lengths[1] is 5"},
	{"more labels than targets", regular, func(p *problem) { p.labels[1] = 3; p.withWidth(3).labels[1] = 4 }, "from 0 to 3 labels"},
	{"a negative label", regular, func(p *problem) { p.targets[6], p.targets[7] = -1, -2 }, "targets[1, 2] is -1"},
	{"a label past the vocabulary", regular, func(p *problem) { p.targets[7] = 9 }, "targets[1, 3] is 9: a label of utterance 1 is outside the vocabulary of 9"},
	{"a label beyond int32", regular, func(p *problem) { p.indexType, p.targets[4] = rnnt.I64, 1<<32+1 }, "targets[1, 0] is 4294967297"},
	{"a blank label", regular, func(p *problem) { p.targets[4] = 8 }, "equals the blank, 8"},
	{"a big blank label", multiBlank, func(p *problem) { p.targets[4] = 6 }, "one of the big blanks, 6 to 7"},
	{"a duration as a label", tdt, func(p *problem) { p.targets[4] = 10 }, "outside the vocabulary of 9"},
	{"a reversed window", regular, func(p *problem) { p.withWindows(9).windows[10] = 50 }, "windows[1, 1] is (50, 10)"},
}

// A request is the arguments of Forward.
type request struct {
	device *rnnt.Device
	rnnt.Batch
	rnnt.Options
	costs rnnt.Tensor
}

func (r *request) retype(t *rnnt.Tensor, dtype rnnt.DType, shape ...int) {
	*t = r.device.Wrap(t.Addr(), dtype, shape...)
}

type misuse struct {
	spoil   func(*request)
	message string
}

// misuses are bad shapes, types and options for ragged(9), whose logits are (3, 7, 5, 9).
var misuses = []misuse{
	{func(r *request) { r.Logits = rnnt.Tensor{} }, "logits is missing"},
	{func(r *request) { r.retype(&r.Logits, rnnt.F32, 21, 5, 9) }, "logits has 3 dimension(s)"},
	{func(r *request) { r.retype(&r.Logits, rnnt.I32, 3, 7, 5, 9) }, "logits has type int32"},
	{func(r *request) { r.retype(&r.Logits, rnnt.F32, 3, 0, 5, 9) }, "at least 1"},
	{func(r *request) { r.retype(&r.Logits, rnnt.F32, 3, -7, 5, 9) }, "negative size"},
	{func(r *request) { r.retype(&r.Logits, rnnt.F32, 3, 1<<31, 1<<31, 1<<31) }, "overflows the limit of 2^48"},
	{func(r *request) { r.retype(&r.Logits, rnnt.F32, 3, 1<<20, 1<<20, 2) }, "overflows the limit of 2147418112 cells"},
	{func(r *request) { r.Logits = r.device.Wrap(0, rnnt.F32, 3, 7, 5, 9) }, "logits has a null address"},
	{func(r *request) { r.Logits = r.device.Wrap(r.Logits.Addr()+1, rnnt.F32, 3, 7, 5, 9) }, "not aligned"},
	{func(r *request) { r.retype(&r.Targets, rnnt.I32, 12) }, "targets has 1 dimension(s)"},
	{func(r *request) { r.retype(&r.Targets, rnnt.F32, 3, 4) }, "targets has type float32"},
	{func(r *request) { r.retype(&r.Targets, rnnt.I32, 2, 4) }, "targets has shape (2, 4)"},
	{func(r *request) { r.retype(&r.LogitLengths, rnnt.I32, 2) }, "logit_lengths has shape (2)"},
	{func(r *request) { r.retype(&r.TargetLengths, rnnt.I32, 3, 1) }, "target_lengths has 2 dimension(s)"},
	{func(r *request) { r.Windows = r.device.Wrap(r.Targets.Addr(), rnnt.I32, 3, 2, 2) }, "windows has shape (3, 2, 2)"},
	{func(r *request) { r.retype(&r.costs, rnnt.F32, 2) }, "costs has shape (2)"},
	{func(r *request) { r.costs = r.device.Wrap(r.Logits.Addr()+8, rnnt.F32, 3) }, "costs overlaps logits"},
	{func(r *request) { r.Blank = 9 }, "blank is 9, outside the vocabulary of 9"},
	{func(r *request) { r.Blank = -10 }, "blank is -10"},
	{func(r *request) { r.Clamp = nan }, "clamp is NaN"},
	{func(r *request) { r.Reduction = 4 }, "reduction is 4"},
	{func(r *request) { r.Topology = 3 }, "rnnt_type is 3"},
	{func(r *request) { r.FastEmit = -1 }, "fastemit_lambda is -1"},
	{func(r *request) { r.DelayPenalty = inf }, "delay_penalty is +Inf"},
	{func(r *request) { r.Sigma = 0.1 }, "sigma needs durations"},
	{func(r *request) { r.Omega = 0.1 }, "omega needs durations"},
	{func(r *request) { r.Durations, r.Omega = []int{1}, 2 }, "omega is 2"},
	{func(r *request) { r.HAT, r.LogProbs = true, true }, "hat needs fused_log_softmax"},
	{func(r *request) { r.HAT, r.BigBlankDurations = true, []int{2} }, "hat and big_blank_durations"},
	{func(r *request) { r.Durations = []int{0} }, "a blank needs a duration above 0"},
	{func(r *request) { r.Durations = []int{1, -1} }, "durations[1] is -1"},
	{func(r *request) { r.Durations = []int{1, 2, 1} }, "repeats 1"},
	{func(r *request) { r.Durations = []int{0, 1, 2, 3, 4, 5, 6, 7, 8} }, "leaves no token"},
	{func(r *request) { r.Durations = slices.Repeat([]int{1}, 17) }, "the limit is 16"},
	{func(r *request) { r.Durations, r.Topology = []int{1}, rnnt.Modified }, "need rnnt_type regular"},
	{func(r *request) { r.Durations, r.BigBlankDurations = []int{1}, []int{2} }, "a TDT blank already has durations"},
	{func(r *request) { r.BigBlankDurations = []int{1} }, "big_blank_durations[0] is 1"},
	{func(r *request) { r.BigBlankDurations, r.Blank = []int{2, 3}, 1 }, "needs 2 entries before the blank"},
}

func refusalCases() (cases []Case) {
	for i, f := range faults {
		cases = append(cases, Case{Name: "refusals/" + f.name, Quick: i == 0, Run: func(d *rnnt.Device) error {
			return generate(36, rnnt.F32, ragged(9), f.options).with(f.spoil).checkFault(d, f.message, map[int]bool{1: true})
		}})
	}
	return append(cases,
		Case{Name: "refusals/arguments", Run: checkMisuses},
		Case{Name: "refusals/the state of another call", Run: checkStaleState},
		Case{Name: "refusals/a second gradient in place", Run: checkSecondBackwardInPlace},
	)
}

// checkFault wants an error with the message, and without validation NaN costs and zero gradients for the faulty utterances.
func (p *problem) checkFault(d *rnnt.Device, message string, faulty map[int]bool) error {
	if _, err := p.run(d, 1); refused(err, message) != nil {
		return refused(err, message)
	}
	p.options.SkipValidation, p.faulty = true, faulty
	return forEach(d, one(p), (*problem).checkLoss, (*problem).checkAlign, (*problem).checkPosteriors)
}

func refused(err error, message string) error {
	if !errors.Is(err, rnnt.ErrInvalid) || !strings.Contains(err.Error(), message) {
		return fmt.Errorf("the error is %v, want an ErrInvalid with %q", err, message)
	}
	return nil
}

func checkMisuses(d *rnnt.Device) error {
	a, ctx := &arena{device: d}, context.Background()
	good := request{d, generate(37, rnnt.F32, ragged(9), regular).upload(a), regular, a.output("costs", rnnt.F32, 0, 3)}
	w := a.workspace(good.Batch, good.Options)
	for _, m := range slices.Concat(misuses, layoutMisuses) {
		r := good
		m.spoil(&r)
		a.note(refused(rnnt.Forward(ctx, w, r.Batch, r.Options, r.costs), m.message))
	}
	small := rnnt.WorkspaceIn(a.output("the state", rnnt.U8, 0, 64), rnnt.Tensor{})
	a.note(refused(rnnt.Forward(ctx, small, good.Batch, good.Options, good.costs), "has 64 bytes"))
	a.note(rnnt.Forward(ctx, w, good.Batch, good.Options, good.costs))
	shifted := rnnt.Gradients{Logits: d.Wrap(good.Logits.Addr()+4, rnnt.F32, good.Logits.Shape()...)}
	a.note(refused(rnnt.Backward(ctx, w, good.Batch, good.Options, rnnt.Tensor{}, shifted), "overlaps logits"))
	return a.close()
}

// checkSecondBackwardInPlace wants an error, or NaN from a device that does not wait, in the caller's own workspace.
func checkSecondBackwardInPlace(d *rnnt.Device) error {
	a, ctx := &arena{device: d}, context.Background()
	batch := generate(38, rnnt.F32, ragged(9), regular).overwritten().upload(a)
	w, grads := a.workspace(batch, regular), rnnt.Gradients{Logits: batch.Logits}
	a.note(rnnt.Forward(ctx, w, batch, regular, a.output("costs", rnnt.F32, 0, 3)))
	a.note(rnnt.Backward(ctx, w, batch, regular, rnnt.Tensor{}, grads))
	if err := rnnt.Backward(ctx, w, batch, regular, rnnt.Tensor{}, grads); err != nil {
		a.note(refused(err, "wrote the gradient over the logits"))
	} else if slices.ContainsFunc(a.read(batch.Logits), func(g float64) bool { return !math.IsNaN(g) }) {
		a.note(errors.New("a second Backward took the first one's gradient for logits"))
	}
	return a.close()
}

// checkStaleState wants an error, or NaN from a device that does not wait, when Backward follows no Forward.
func checkStaleState(d *rnnt.Device) error {
	plain := generate(38, rnnt.F32, ragged(9), regular)
	joined := func(dtype rnnt.DType) *problem {
		return generate(38, dtype, ragged(9), regular).withJoiner(4, rnnt.Joiner{})
	}
	for _, p := range []*problem{plain, joined(rnnt.F32), joined(rnnt.F32).asSmall(), joined(rnnt.BF16).asSmall()} {
		a := &arena{device: d}
		batch := p.upload(a)
		grads, named := p.gradients(a, batch)
		if err := rnnt.Backward(p.context(), a.workspace(batch, regular), batch, regular, rnnt.Tensor{}, grads); err != nil {
			a.note(refused(err, "does not hold the forward step"))
			clear(named)
		}
		for name, t := range named {
			if slices.ContainsFunc(a.read(t), func(g float64) bool { return !math.IsNaN(g) }) {
				a.note(errors.New("a gradient of " + name + " came from a workspace that no Forward had filled"))
			}
		}
		if err := a.close(); err != nil {
			return err
		}
	}
	return nil
}

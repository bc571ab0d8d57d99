package main

// #include "rnnt.h"
import "C"

import (
	"strconv"
	"unsafe"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// A converter turns rnnt.h's structs into package rnnt's, which checks
// their values. It refuses only what it cannot read safely.
type converter struct {
	device *rnnt.Device
	err    error
}

func (c *converter) fail(format string, args ...any) {
	if c.err == nil {
		c.err = backend.Invalidf(format, args...)
	}
}

func newConverter(p *C.rnnt_problem) (converter, error) {
	kinds := [...]string{C.RNNT_CPU: "cpu", C.RNNT_CUDA: "cuda", C.RNNT_ROCM: "rocm"}
	if p.device_type < 0 || int(p.device_type) >= len(kinds) {
		return converter{}, backend.Invalidf("device_type is %d, which is not RNNT_CPU, RNNT_CUDA or RNNT_ROCM", p.device_type)
	}
	if p.device_index < 0 || p.device_type == C.RNNT_CPU && p.device_index != 0 {
		return converter{}, backend.Invalidf("device_index is %d: it must be at least 0, and 0 for the CPU", p.device_index)
	}
	device, err := rnnt.Open(kinds[p.device_type] + ":" + strconv.Itoa(int(p.device_index)))
	return converter{device: device}, err
}

// address reads a pointer as a number, since Go must not hold one to a GPU's memory.
func address(p *unsafe.Pointer) uintptr { return *(*uintptr)(unsafe.Pointer(p)) }

func (c *converter) tensor(name string, t *C.rnnt_tensor) rnnt.Tensor {
	if t.dtype == 0 {
		if address(&t.data) != 0 {
			c.fail("%s has data but no dtype: set that, or zero the tensor to leave it out", name)
		}
		return rnnt.Tensor{}
	}
	var shape [len(t.shape)]int
	if t.rank < 0 || int(t.rank) > len(shape) {
		c.fail("%s has rank %d: it must be from 0 to %d", name, t.rank, len(shape))
		return rnnt.Tensor{}
	}
	for i, n := range t.shape {
		shape[i] = int(n)
	}
	return c.device.Wrap(address(&t.data), rnnt.DType(t.dtype), shape[:t.rank]...)
}

// logits is tensor for one that has the problem's logit_strides.
func (c *converter) logits(name string, t *C.rnnt_tensor, p *C.rnnt_problem) rnnt.Tensor {
	contiguous := c.tensor(name, t)
	if p.logit_strides == [len(p.logit_strides)]C.int64_t{} || contiguous == (rnnt.Tensor{}) {
		return contiguous
	}
	shape, extent := contiguous.Shape(), 1.0
	strides := make([]int, len(shape))
	for i, n := range shape {
		strides[i] = int(p.logit_strides[i])
		extent += float64(max(n, 1)-1) * float64(max(strides[i], 0))
	}
	if extent > 1<<45 {
		c.fail("%s has shape %v and strides %v, which overflow the limit of 2^45 elements", name, shape, strides)
		return rnnt.Tensor{}
	}
	return c.device.Wrap(address(&t.data), contiguous.DType(), int(extent)).AsStrided(shape, strides, 0)
}

func (c *converter) batch(p *C.rnnt_problem) rnnt.Batch {
	b := rnnt.Batch{
		Logits: c.logits("logits", &p.logits, p), Targets: c.tensor("targets", &p.targets), Windows: c.tensor("windows", &p.windows),
		LogitLengths: c.tensor("logit_lengths", &p.logit_lengths), TargetLengths: c.tensor("target_lengths", &p.target_lengths),
		Ranges:      c.tensor("ranges", &p.ranges),
		BlankScores: c.tensor("blank_scores", &p.blank_scores), LabelScores: c.tensor("label_scores", &p.label_scores),
	}
	encoder, predictor := c.tensor("encoder_out", &p.encoder_out), c.tensor("predictor_out", &p.predictor_out)
	weight, bias := c.tensor("weight", &p.weight), c.tensor("bias", &p.bias)
	report := rnnt.Report{
		Cells: c.tensor("report_cells", &p.report_cells), Computed: c.tensor("report_computed", &p.report_computed),
		ErrorBound: c.tensor("report_error_bound", &p.report_error_bound),
	}
	if p.encoder_out.dtype|p.predictor_out.dtype|p.weight.dtype|p.bias.dtype == 0 {
		if report != (rnnt.Report{}) {
			c.fail("a report needs a joiner: with logits, every cell is computed")
		}
		return b
	}
	b.Joiner = &rnnt.Joiner{
		Encoder: encoder, Predictor: predictor, Weight: weight, Bias: bias,
		Activation: rnnt.Activation(p.activation), Dropout: float64(p.dropout), MemoryBudget: int(p.memory_budget), TF32: p.tf32 != 0,
		NegativeSlope: float64(p.negative_slope), AdapterDropout: float64(p.adapter_dropout), Report: report,
	}
	if p.has_skip_threshold != 0 {
		b.Joiner.SkipThreshold = new(float64(p.skip_threshold))
	}
	return b
}

func (c *converter) options(p *C.rnnt_problem) rnnt.Options {
	return rnnt.Options{
		Blank: int(p.blank), Clamp: float64(p.clamp), Reduction: rnnt.Reduction(p.reduction),
		LogProbs: p.log_probs != 0, ZeroInfinity: p.zero_infinity != 0, SkipValidation: p.skip_validation != 0,
		FastEmit: float64(p.fastemit_lambda), DelayPenalty: float64(p.delay_penalty), Topology: rnnt.Topology(p.rnnt_type), HAT: p.hat != 0,
		Durations:         c.durations("durations", p.durations, p.duration_count),
		BigBlankDurations: c.durations("big_blank_durations", p.big_blank_durations, p.big_blank_count),
		Sigma:             float64(p.sigma), Omega: float64(p.omega), Seed: uint64(p.seed),
		Threads: int(p.threads), Stream: address(&p.stream),
	}
}

func (c *converter) durations(name string, values *C.int64_t, count C.size_t) (out []int) {
	switch {
	case count > backend.MaxDurations:
		c.fail("%s has %d entries; the limit is %d", name, count, backend.MaxDurations)
	case count > 0 && values == nil:
		c.fail("%s is NULL, but its count is %d", name, count)
	default:
		for _, d := range unsafe.Slice(values, count) {
			out = append(out, int(d))
		}
	}
	return out
}

func (c *converter) alignment(p *C.rnnt_problem, frames, scores rnnt.Tensor) rnnt.Alignment {
	return rnnt.Alignment{
		Frames: frames, Scores: scores,
		Durations: c.tensor("label_durations", &p.label_durations), LogProbs: c.tensor("label_log_probs", &p.label_log_probs),
	}
}

func (c *converter) workspace(w *C.rnnt_workspace) *rnnt.Workspace {
	return rnnt.WorkspaceIn(c.device.Wrap(address(&w.state), rnnt.U8, int(w.state_bytes)),
		c.device.Wrap(address(&w.scratch), rnnt.U8, int(w.scratch_bytes)))
}

func (c *converter) gradients(g *C.rnnt_gradients, p *C.rnnt_problem) rnnt.Gradients {
	out := rnnt.Gradients{
		Logits:    c.tensor("the gradient of logits", &g.logits),
		Encoder:   c.tensor("the gradient of encoder_out", &g.encoder_out),
		Predictor: c.tensor("the gradient of predictor_out", &g.predictor_out),
		Weight:    c.tensor("the gradient of weight", &g.weight),
		Bias:      c.tensor("the gradient of bias", &g.bias),

		BlankScores: c.tensor("the gradient of blank_scores", &g.blank_scores),
		LabelScores: c.tensor("the gradient of label_scores", &g.label_scores),
	}
	if address(&g.logits.data) == address(&p.logits.data) {
		out.Logits = c.logits("the gradient of logits", &g.logits, p)
	}
	return out
}

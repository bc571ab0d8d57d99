package main

// #include "shim.h"
import "C"

import (
	"context"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// dispatchDivergence serves rnnt_divergence and rnnt_divergence_workspace_size. The call's problem is the student.
func dispatchDivergence(ctx context.Context, c *converter, call *C.shim_call) error {
	student, w := c.model(&call.problem, &call.gradients), c.workspace(&call.workspace)
	costs, upstream := c.tensor("costs", &call.first), c.tensor("the upstream gradient", &call.second)
	if c.err != nil {
		return c.err
	}
	if p, t := &call.problem, &call.teacher; p.device_type != t.device_type || p.device_index != t.device_index {
		return backend.Invalidf("the student and the teacher differ in their device: device_type %d and %d, device_index %d and %d",
			p.device_type, t.device_type, p.device_index, t.device_index)
	}
	teacher := c.model(&call.teacher, &call.teacher_gradients)
	if c.err != nil {
		return backend.OfTeacher(c.err)
	}
	o := rnnt.DivergenceOptions{
		Weights: rnnt.Weighting(call.divergence.weights), Symmetric: call.divergence.symmetric != 0, Temperature: float64(call.divergence.temperature),
	}
	if call.function == C.SHIM_DIVERGENCE {
		return rnnt.Divergence(ctx, w, student, teacher, o, costs, upstream)
	}
	scratch, err := rnnt.DivergenceWorkspaceSize(student, teacher, o)
	call.workspace.scratch_bytes = C.size_t(scratch)
	return err
}

func (c *converter) model(p *C.rnnt_problem, g *C.rnnt_gradients) rnnt.Model {
	return rnnt.Model{Batch: c.batch(p), Options: c.options(p), Gradients: c.gradients(g, p)}
}

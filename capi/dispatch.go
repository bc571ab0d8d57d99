package main

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/gornnt/rnnt"
	_ "github.com/gornnt/rnnt/gpu"
	"github.com/gornnt/rnnt/internal/backend"
)

var errInterrupted = errors.New("the call was interrupted")

//export shim_dispatch
func shim_dispatch(call *C.shim_call) C.rnnt_status {
	var err error
	if isInterruptible(call) {
		err = runInterruptibly(call)
	} else {
		err = dispatch(context.Background(), call)
	}
	if err == nil {
		return C.RNNT_OK
	}
	message := unsafe.Slice((*byte)(unsafe.Pointer(call.message)), call.message_size)
	message[copy(message[:len(message)-1], err.Error())] = 0
	switch {
	case errors.Is(err, rnnt.ErrInvalid):
		return C.RNNT_INVALID
	case errors.Is(err, rnnt.ErrUnavailable):
		return C.RNNT_UNAVAILABLE
	case errors.Is(err, rnnt.ErrOutOfMemory):
		return C.RNNT_OUT_OF_MEMORY
	case errors.Is(err, errInterrupted):
		return C.RNNT_INTERRUPTED
	default:
		return C.RNNT_FAILED
	}
}

// parameters names the tensors that each function takes beside the problem.
var parameters = [...][2]string{
	C.SHIM_FORWARD:      {"costs"},
	C.SHIM_BACKWARD:     {"the upstream gradient"},
	C.SHIM_ALIGN:        {"frames", "scores"},
	C.SHIM_POSTERIORS:   {"blank", "label"},
	C.SHIM_PRUNE_RANGES: {"ranges"},
}

func dispatch(ctx context.Context, call *C.shim_call) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("internal error, please report it: %v", r)
		}
	}()
	c, err := newConverter(&call.problem)
	if err != nil {
		return err
	}
	if call.function == C.SHIM_CHECK_GEMM {
		return checkGEMM(c.device)
	}
	if call.function == C.SHIM_DIVERGENCE || call.function == C.SHIM_DIVERGENCE_SIZE {
		return dispatchDivergence(ctx, &c, call)
	}
	batch, options, w := c.batch(&call.problem), c.options(&call.problem), c.workspace(&call.workspace)
	names := parameters[call.function]
	first, second, grads := c.tensor(names[0], &call.first), c.tensor(names[1], &call.second), c.gradients(&call.gradients, &call.problem)
	alignment := c.alignment(&call.problem, first, second)
	if c.err != nil {
		return c.err
	}
	switch call.function {
	case C.SHIM_FORWARD:
		return rnnt.Forward(ctx, w, batch, options, first)
	case C.SHIM_BACKWARD:
		return rnnt.Backward(ctx, w, batch, options, first, grads)
	case C.SHIM_ALIGN:
		return rnnt.AlignLabels(ctx, w, batch, options, alignment)
	case C.SHIM_POSTERIORS:
		return rnnt.Posteriors(ctx, w, batch, options, first, second)
	case C.SHIM_PRUNE_RANGES:
		return rnnt.PruneRanges(ctx, batch, options, first)
	}
	state, scratch, err := rnnt.WorkspaceSize(batch, options)
	call.workspace.state_bytes, call.workspace.scratch_bytes = C.size_t(state), C.size_t(scratch)
	return err
}

func checkGEMM(d *rnnt.Device) error {
	switch gemm := d.GEMM(); {
	case gemm.Slow:
		return backend.Unavailablef("the fused joiner on %s multiplies without matrix instructions, and may be slower than an unfused one, because %s", d, gemm.Reason)
	case gemm.Faulty:
		return backend.Unavailablef("the fused joiner on %s avoids a faulty library, which other code in this process may use, because %s", d, gemm.Reason)
	}
	return nil
}

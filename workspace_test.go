package rnnt_test

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/gornnt/rnnt"
)

const stale = "does not hold the forward step"

func wantResultsOfLoss(t *testing.T, s *sample) {
	t.Helper()
	costs, grad := slices.Clone(s.costs), slices.Clone(s.grad)
	clear(s.costs)
	clear(s.grad)
	if err := s.loss(t); err != nil || !(costs[0] > 0) || !slices.Equal(costs, s.costs) || !slices.Equal(grad, s.grad) {
		t.Errorf("the results differ from those of Loss: %v, with costs %v and %v", err, costs, s.costs)
	}
}

func borrowed(t *testing.T, b rnnt.Batch) *rnnt.Workspace {
	state, scratch, err := rnnt.WorkspaceSize(b, rnnt.Options{})
	must(t, err)
	return rnnt.WorkspaceIn(alloc(t, rnnt.U8, state), alloc(t, rnnt.U8, scratch))
}

func TestAWorkspaceServesBatchesOfAnySize(t *testing.T) {
	var w rnnt.Workspace
	for i, frames := range []int{3, 40, 2, 41, 5} {
		s := newSample(uint64(i), 3, frames, 4)
		must(t, s.forward(t, &w))
		must(t, s.backward(t, &w))
		wantResultsOfLoss(t, s)
		if i == 3 {
			must(t, w.Free())
			must(t, w.Free())
		}
	}
}

func TestAWorkspaceIsReused(t *testing.T) {
	large, small := newSample(1, 4, 200, 50), newSample(2, 4, 150, 50)
	var w rnnt.Workspace
	must(t, large.forward(t, &w))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	must(t, small.forward(t, &w))
	must(t, large.forward(t, &w))
	runtime.ReadMemStats(&after)
	state, _, err := rnnt.WorkspaceSize(small.Batch, rnnt.Options{})
	must(t, err)
	if taken := int(after.TotalAlloc - before.TotalAlloc); taken > state/2 {
		t.Errorf("two calls allocated %d bytes, and the smaller state is %d", taken, state)
	}
}

func TestBackwardNeedsItsForward(t *testing.T) {
	s, other := newSample(1, 2, 5, 3), newSample(1, 2, 4, 3)
	ctx, none := t.Context(), rnnt.Options{}
	for name, spoil := range map[string]func(*rnnt.Workspace) error{
		"another shape": func(w *rnnt.Workspace) error { return other.forward(t, w) },
		"other options": func(w *rnnt.Workspace) error {
			return rnnt.Forward(ctx, w, s.Batch, rnnt.Options{HAT: true}, rnnt.Host(s.costs))
		},
		"Align": func(w *rnnt.Workspace) error {
			return rnnt.Align(ctx, w, s.Batch, none, alloc(t, rnnt.I32, 2, 3), rnnt.Host(s.costs))
		},
		"Posteriors": func(w *rnnt.Workspace) error {
			return rnnt.Posteriors(ctx, w, s.Batch, none, alloc(t, rnnt.F32, 2, 5, 4), alloc(t, rnnt.F32, 2, 5, 4))
		},
		"a bad label": func(w *rnnt.Workspace) error {
			bad := *s
			bad.Targets = rnnt.Host(make([]int32, 6), 2, 3)
			wantError(t, bad.forward(t, w), rnnt.ErrInvalid, "equals the blank")
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			for _, w := range []*rnnt.Workspace{new(rnnt.Workspace), borrowed(t, s.Batch)} {
				wantError(t, s.backward(t, w), rnnt.ErrInvalid, stale)
				must(t, s.forward(t, w))
				must(t, s.backward(t, w))
				must(t, spoil(w))
				wantError(t, s.backward(t, w), rnnt.ErrInvalid, stale)
			}
		})
	}
}

func TestFreeLeavesBorrowedMemory(t *testing.T) {
	s := newSample(1, 2, 5, 3)
	own, lent := new(rnnt.Workspace), borrowed(t, s.Batch)
	for _, w := range []*rnnt.Workspace{own, lent} {
		must(t, s.forward(t, w))
		must(t, w.Free())
	}
	wantError(t, s.backward(t, own), rnnt.ErrInvalid, stale)
	must(t, s.backward(t, lent))
	wantResultsOfLoss(t, s)
}

func TestANilWorkspace(t *testing.T) {
	var w *rnnt.Workspace
	wantError(t, newSample(1, 1, 1, 1).forward(t, w), rnnt.ErrInvalid, "the workspace is nil")
	must(t, w.Free())
}

func TestBorrowedMemoryIsChecked(t *testing.T) {
	s := newSample(1, 2, 5, 3)
	s.Logits, s.Joiner = rnnt.Tensor{}, &rnnt.Joiner{
		Encoder: rnnt.Host(s.logits[:40], 2, 5, 4), Predictor: rnnt.Host(s.logits[:32], 2, 4, 4), Weight: rnnt.Host(s.logits[:24], 6, 4),
	}
	stateBytes, scratchBytes, err := rnnt.WorkspaceSize(s.Batch, rnnt.Options{})
	must(t, err)
	state, scratch, freed := alloc(t, rnnt.U8, stateBytes), alloc(t, rnnt.U8, scratchBytes), alloc(t, rnnt.U8, stateBytes)
	must(t, freed.Free())
	for want, pair := range map[string][2]rnnt.Tensor{
		"state is missing":           {{}, scratch},
		"scratch is missing":         {state, {}},
		"state has been freed":       {freed, scratch},
		"state has type float32":     {alloc(t, rnnt.F32, stateBytes), scratch},
		"state has 2 dimension(s)":   {alloc(t, rnnt.U8, 1, stateBytes), scratch},
		"bytes, but this batch need": {alloc(t, rnnt.U8, stateBytes-1), scratch},
		"scratch has 8 bytes":        {state, alloc(t, rnnt.U8, 8)},
		"not aligned to 8 bytes":     {rnnt.Host(make([]byte, stateBytes+4)[4:]), scratch},
		"state overlaps encoder_out": {cpu(t).Wrap(s.Joiner.Encoder.Addr(), rnnt.U8, 8), scratch},

		"scratch overlaps the workspace's state": {scratch, scratch},
	} {
		wantError(t, s.forward(t, rnnt.WorkspaceIn(pair[0], pair[1])), rnnt.ErrInvalid, want)
	}
	must(t, s.forward(t, rnnt.WorkspaceIn(state, scratch)))
}

func TestWorkspaceSizeNeedsNoMemory(t *testing.T) {
	s := newSample(1, 2, 5, 3)
	want, _, err := rnnt.WorkspaceSize(s.Batch, rnnt.Options{})
	must(t, err)
	for _, tensor := range []*rnnt.Tensor{&s.Logits, &s.Targets, &s.LogitLengths, &s.TargetLengths} {
		*tensor = cpu(t).Wrap(0, tensor.DType(), tensor.Shape()...)
	}
	if got, scratch, err := rnnt.WorkspaceSize(s.Batch, rnnt.Options{}); got != want || scratch != 0 || err != nil {
		t.Errorf("got %d, %d and %v, want %d", got, scratch, err, want)
	}
	_, _, err = rnnt.WorkspaceSize(s.Batch, rnnt.Options{Blank: 6})
	wantError(t, err, rnnt.ErrInvalid, "blank is 6")
}

// A spyContext runs a function in the midst of a call, whenever that asks whether to stop.
type spyContext struct {
	context.Context
	asked func()
}

func (c spyContext) Err() error {
	c.asked()
	return c.Context.Err()
}

func TestABusyWorkspaceIsRefused(t *testing.T) {
	s, intruder := newSample(1, 2, 5, 3), newSample(2, 2, 5, 3)
	var w rnnt.Workspace
	var forwardErr, backwardErr, freeErr error
	ctx := spyContext{t.Context(), sync.OnceFunc(func() {
		forwardErr, backwardErr, freeErr = intruder.forward(t, &w), intruder.backward(t, &w), w.Free()
	})}
	must(t, rnnt.Forward(ctx, &w, s.Batch, rnnt.Options{}, rnnt.Host(s.costs)))
	for _, err := range []error{forwardErr, backwardErr, freeErr} {
		wantError(t, err, rnnt.ErrInvalid, "in use by another call")
	}
	must(t, s.backward(t, &w))
	wantResultsOfLoss(t, s)
}

func TestLongLatticesTakeLittleStateUpToALimit(t *testing.T) {
	size := func(frames, labels int, threshold *float64) (int, error) {
		wrap := func(dtype rnnt.DType, shape ...int) rnnt.Tensor { return cpu(t).Wrap(0, dtype, shape...) }
		state, _, err := rnnt.WorkspaceSize(rnnt.Batch{
			Joiner: &rnnt.Joiner{
				Encoder: wrap(rnnt.F32, 1, frames, 8), Predictor: wrap(rnnt.F32, 1, labels+1, 8), Weight: wrap(rnnt.F32, 30, 8), SkipThreshold: threshold,
			},
			Targets: wrap(rnnt.I32, 1, labels), LogitLengths: wrap(rnnt.I32, 1), TargetLengths: wrap(rnnt.I32, 1),
		}, rnnt.Options{})
		return state, err
	}
	if state, err := size(130_000, 51_000, nil); err != nil || state > 3<<30 {
		t.Errorf("three hours take %d bytes, %v", state, err)
	}
	_, err := size(130_000, 51_000, new(0.0))
	wantError(t, err, rnnt.ErrInvalid, "overflows the limit of 2147418112 cells")
	_, err = size(600_000, 240_000, nil)
	wantError(t, err, rnnt.ErrInvalid, "overflows the limit of 137438953472 cells")
	_, err = size(1<<21, 2000, nil)
	wantError(t, err, rnnt.ErrInvalid, "limited to 2097088 frames")
}

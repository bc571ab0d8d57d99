package rnnt_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/gornnt/rnnt"
)

func TestLossChecksEveryArgumentBeforeItWrites(t *testing.T) {
	s := newSample(1, 2, 5, 3)
	costs := rnnt.Host(s.grad[:2])
	for want, grads := range map[string]rnnt.Gradients{
		"the gradient of logits overlaps costs": s.gradients(),
		"the gradient of logits has shape":      {Logits: alloc(t, rnnt.F32, 2, 5, 4, 7)},
		"a joiner's gradient is wanted":         {Weight: alloc(t, rnnt.F32, 6, 4)},
	} {
		wantError(t, rnnt.Loss(t.Context(), s.Batch, rnnt.Options{}, costs, grads), rnnt.ErrInvalid, want)
		if s.grad[0] != 0 {
			t.Fatal("a refused call wrote a cost")
		}
	}
}

func TestANilContextIsAnError(t *testing.T) {
	var none context.Context
	s := newSample(1, 2, 5, 3)
	wantError(t, rnnt.Loss(none, s.Batch, rnnt.Options{}, rnnt.Host(s.costs), s.gradients()), rnnt.ErrInvalid, "the context is nil")
}

func TestOutputsMayNotOverlap(t *testing.T) {
	s, w, none := newSample(1, 2, 5, 3), new(rnnt.Workspace), rnnt.Options{}
	blank, label := rnnt.Host(s.grad[:40], 2, 5, 4), rnnt.Host(s.grad[39:79], 2, 5, 4)
	wantError(t, rnnt.Posteriors(t.Context(), w, s.Batch, none, blank, label), rnnt.ErrInvalid, "label overlaps blank")
	must(t, rnnt.Posteriors(t.Context(), w, s.Batch, none, blank, rnnt.Host(s.grad[40:80], 2, 5, 4)))
	wantError(t, rnnt.Align(t.Context(), w, s.Batch, none, s.Targets, rnnt.Host(s.costs)), rnnt.ErrInvalid, "frames overlaps targets")
	wantError(t, rnnt.Backward(t.Context(), w, s.Batch, none, rnnt.Host(s.grad[:2]), s.gradients()), rnnt.ErrInvalid, "overlaps the upstream gradient")
}

func TestAReducedCostIsAScalarOrOneElement(t *testing.T) {
	s, sum := newSample(1, 2, 5, 3), rnnt.Options{Reduction: rnnt.Sum}
	must(t, s.loss(t))
	for _, shape := range [][]int{nil, {1}} {
		cost, got := alloc(t, rnnt.F32, shape...), []float32{0}
		must(t, rnnt.Loss(t.Context(), s.Batch, sum, cost, rnnt.Gradients{}))
		must(t, rnnt.Copy(rnnt.Host(got), cost))
		if miss := got[0]/(s.costs[0]+s.costs[1]) - 1; !(miss*miss < 1e-12) {
			t.Errorf("the sum of %v is %v", s.costs, got)
		}
	}
	wantError(t, rnnt.Loss(t.Context(), s.Batch, sum, rnnt.Host(s.costs), rnnt.Gradients{}), rnnt.ErrInvalid, "as the costs are reduced")
}

func TestAJoinerIsChecked(t *testing.T) {
	type request struct {
		rnnt.Batch
		rnnt.Options
		grads rnnt.Gradients
	}
	f32 := func(shape ...int) rnnt.Tensor { return alloc(t, rnnt.F32, shape...) }
	for want, spoil := range map[string]func(*request){
		"both logits and a joiner":      func(r *request) { r.Logits = f32(2, 5, 4, 6) },
		"encoder_out is missing":        func(r *request) { *r.Joiner = rnnt.Joiner{} },
		"predictor_out has shape":       func(r *request) { r.Joiner.Predictor = f32(2, 4, 9) },
		"weight has type float64":       func(r *request) { r.Joiner.Weight = alloc(t, rnnt.F64, 6, 8) },
		"bias has shape (5)":            func(r *request) { r.Joiner.Bias = f32(5) },
		"every size must be at least 1": func(r *request) { r.Joiner.Weight = f32(0, 8) },
		"activation is 8, which is not tanh, relu, sigmoid, gelu, gelu_tanh, silu, leaky_relu or identity": func(r *request) { r.Joiner.Activation = 8 },
		"negative_slope is NaN":          func(r *request) { r.Joiner.NegativeSlope = math.NaN() },
		"report_cells has type int32":    func(r *request) { r.Joiner.Report.Cells = rnnt.Host(make([]int32, 2)) },
		"adapter_dropout is -1":          func(r *request) { r.Joiner.AdapterDropout = -1 },
		"dropout is 1.5":                 func(r *request) { r.Joiner.Dropout = 1.5 },
		"skip_threshold is -1":           func(r *request) { r.Joiner.SkipThreshold = new(-1.0) },
		"memory_budget is -1":            func(r *request) { r.Joiner.MemoryBudget = -1 },
		"needs fused_log_softmax":        func(r *request) { r.LogProbs = true },
		"threads is -1":                  func(r *request) { r.Threads = -1 },
		"the joiner has no bias":         func(r *request) { r.grads.Bias = f32(6) },
		"the batch has a joiner":         func(r *request) { r.grads.Logits = f32(2, 5, 4, 6) },
		"the gradient of weight has sha": func(r *request) { r.grads.Weight = f32(8, 6) },
	} {
		r := request{Batch: newSample(1, 2, 5, 3).Batch}
		r.Logits, r.Joiner = rnnt.Tensor{}, &rnnt.Joiner{Encoder: f32(2, 5, 8), Predictor: f32(2, 4, 8), Weight: f32(6, 8)}
		spoil(&r)
		wantError(t, rnnt.Loss(t.Context(), r.Batch, r.Options, f32(2), r.grads), rnnt.ErrInvalid, want)
	}
}

// TestCancelAtEveryPoint cancels a training step at each time in turn that it looks at its context.
func TestCancelAtEveryPoint(t *testing.T) {
	s, o := newSample(1, 3, 70, 20), rnnt.Options{Threads: 1}
	var w rnnt.Workspace
	for point := 1; ; point++ {
		inner, cancel := context.WithCancel(t.Context())
		looks := 0
		ctx := spyContext{inner, func() {
			if looks++; looks == point {
				cancel()
			}
		}}
		err := rnnt.Forward(ctx, &w, s.Batch, o, rnnt.Host(s.costs))
		if err != nil {
			wantError(t, s.backward(t, &w), rnnt.ErrInvalid, stale)
		} else if err = rnnt.Backward(ctx, &w, s.Batch, o, rnnt.Tensor{}, s.gradients()); err != nil {
			must(t, s.backward(t, &w))
			wantResultsOfLoss(t, s)
		}
		cancel()
		if looks < point {
			must(t, err)
			if looks < 5 {
				t.Errorf("a step looks at its context only %d times", looks)
			}
			return
		}
		if !errors.Is(err, context.Canceled) {
			t.Fatalf("cancelled at look %d, the step returned %v", point, err)
		}
	}
}

func TestConcurrentCallsShareTheirInputs(t *testing.T) {
	want := newSample(1, 4, 60, 20)
	must(t, want.loss(t))
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() {
			s, w := newSample(2, 4, 60, 20), new(rnnt.Workspace)
			s.Batch = want.Batch
			for range 5 {
				err := errors.Join(s.forward(t, w), s.backward(t, w))
				if err != nil || !slices.Equal(s.costs, want.costs) || !slices.Equal(s.grad, want.grad) {
					t.Errorf("the results differ from those of a lone call: %v", err)
				}
			}
		})
	}
	group.Wait()
}

func TestConcurrentCallsOnOneWorkspaceAreRightOrRefused(t *testing.T) {
	var w rnnt.Workspace
	var group sync.WaitGroup
	for i := range 8 {
		group.Go(func() {
			s := newSample(uint64(i), 2, 20+10*i, 10)
			for range 20 {
				if err := s.forward(t, &w); err != nil {
					wantError(t, err, rnnt.ErrInvalid, "in use by another call")
					continue
				}
				got := slices.Clone(s.costs)
				if err := s.loss(t); err != nil || !slices.Equal(got, s.costs) {
					t.Errorf("got %v, want %v (%v)", got, s.costs, err)
				}
			}
		})
	}
	group.Wait()
}

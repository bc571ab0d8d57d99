package rnnt_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/gornnt/rnnt"
	_ "github.com/gornnt/rnnt/gpu"
)

// What a program written against a release may use. This file stops compiling if any of it goes or
// changes its type. The API may grow, so lines are added here after a release, and none is changed.

func has[T any](...T) {}

func isComparable[T comparable]() {}

func hostOf[T rnnt.Element]() { has[func([]T, ...int) rnnt.Tensor](rnnt.Host[T]) }

// Release 0.1.0.
func _(b rnnt.Batch, j rnnt.Joiner, o rnnt.Options, g rnnt.Gradients, t rnnt.Tensor, d *rnnt.Device, w *rnnt.Workspace) {
	type (
		ctx       = context.Context
		tensor    = rnnt.Tensor
		workspace = *rnnt.Workspace
	)
	has[func(ctx, rnnt.Batch, rnnt.Options, tensor, rnnt.Gradients) error](rnnt.Loss)
	has[func(ctx, workspace, rnnt.Batch, rnnt.Options, tensor) error](rnnt.Forward)
	has[func(ctx, workspace, rnnt.Batch, rnnt.Options, tensor, rnnt.Gradients) error](rnnt.Backward)
	has[func(ctx, workspace, rnnt.Batch, rnnt.Options, tensor, tensor) error](rnnt.Align, rnnt.Posteriors)
	has[func(rnnt.Batch, rnnt.Options) (int, int, error)](rnnt.WorkspaceSize)
	has[func(tensor, tensor) workspace](rnnt.WorkspaceIn)
	has[func(tensor, tensor) error](rnnt.Copy)
	has[func() []*rnnt.Device](rnnt.Devices)
	has[func(string) (*rnnt.Device, error)](rnnt.Open)
	has(hostOf[float32], hostOf[float64], hostOf[rnnt.Float16], hostOf[rnnt.BFloat16], hostOf[int32], hostOf[int64], hostOf[uint8])
	has[*error](&rnnt.ErrInvalid, &rnnt.ErrUnavailable, &rnnt.ErrOutOfMemory)

	has[func(rnnt.DType, ...int) (tensor, error)](d.Alloc)
	has[func(tensor) (tensor, error)](d.Upload)
	has[func(uintptr, rnnt.DType, ...int) tensor](d.Wrap)
	has[func() string](d.Model, d.String, rnnt.F32.String)
	has[func() error](d.Synchronize, t.Free, w.Free)
	has[func() uintptr](t.Addr)
	has[func() rnnt.DType](t.DType)
	has[func() []int](t.Shape)

	has[tensor](b.Logits, b.Targets, b.LogitLengths, b.TargetLengths, b.Windows)
	has[tensor](j.Encoder, j.Predictor, j.Weight, j.Bias)
	has[tensor](g.Logits, g.Encoder, g.Predictor, g.Weight, g.Bias)
	has[*rnnt.Joiner](b.Joiner)
	has[rnnt.Activation](j.Activation, rnnt.Tanh, rnnt.ReLU, rnnt.Sigmoid)
	has[rnnt.Reduction](o.Reduction, rnnt.None, rnnt.Sum, rnnt.Mean, rnnt.MeanVolume)
	has[rnnt.Topology](o.Topology, rnnt.Regular, rnnt.Modified, rnnt.Constrained)
	has[rnnt.DType](rnnt.F32, rnnt.F16, rnnt.BF16, rnnt.F64, rnnt.I32, rnnt.I64, rnnt.U8)
	has[*float64](j.SkipThreshold)
	has[float64](j.Dropout, o.Clamp, o.FastEmit, o.DelayPenalty, o.Sigma, o.Omega)
	has[int](j.MemoryBudget, o.Blank, o.Threads)
	has[bool](j.TF32, o.LogProbs, o.ZeroInfinity, o.SkipValidation, o.HAT)
	has[[]int](o.Durations, o.BigBlankDurations)
	has[uint64](o.Seed)
	has[uintptr](o.Stream)
	has[*uint16]((*uint16)(new(rnnt.Float16)), (*uint16)(new(rnnt.BFloat16)))
	has(isComparable[rnnt.Batch], isComparable[rnnt.Joiner], isComparable[rnnt.Gradients], isComparable[tensor])
}

// Release 0.2.0.
func _(b rnnt.Batch, j rnnt.Joiner, g rnnt.Gradients, r rnnt.Report, gemm rnnt.GEMM, t rnnt.Tensor, d *rnnt.Device) {
	has[func(context.Context, rnnt.Batch, rnnt.Options, rnnt.Tensor) error](rnnt.PruneRanges)
	has[func([]int, []int, int) rnnt.Tensor](t.AsStrided)
	has[func() rnnt.GEMM](d.GEMM)

	has[rnnt.Tensor](b.Ranges, b.BlankScores, b.LabelScores, g.BlankScores, g.LabelScores, r.Cells, r.Computed, r.ErrorBound)
	has[rnnt.Activation](rnnt.GELU, rnnt.GELUTanh, rnnt.SiLU, rnnt.LeakyReLU, rnnt.Identity)
	has[rnnt.Report](j.Report)
	has[float64](j.NegativeSlope)
	has[string](gemm.Name, gemm.Reason)
	has[bool](gemm.Slow)
	has(isComparable[rnnt.Report], isComparable[rnnt.GEMM])
}

func TestTheReleasedConstantsKeepTheirValues(t *testing.T) {
	got := fmt.Sprintf("%d", []any{
		[]rnnt.Activation{rnnt.Tanh, rnnt.ReLU, rnnt.Sigmoid, rnnt.GELU, rnnt.GELUTanh, rnnt.SiLU, rnnt.LeakyReLU, rnnt.Identity},
		[]rnnt.Reduction{rnnt.None, rnnt.Sum, rnnt.Mean, rnnt.MeanVolume},
		[]rnnt.Topology{rnnt.Regular, rnnt.Modified, rnnt.Constrained},
		[]rnnt.DType{rnnt.F32, rnnt.F16, rnnt.BF16, rnnt.F64, rnnt.I32, rnnt.I64, rnnt.U8},
	})
	if want := "[[0 1 2 3 4 5 6 7] [0 1 2 3] [0 1 2] [1 2 3 4 5 6 7]]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

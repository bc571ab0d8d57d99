//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// A trial is a tiny batch on one device, with room for its results.
type trial struct {
	rnnt.Batch
	rnnt.Options
	w                                   rnnt.Workspace
	costs, frames, scores, blank, label rnnt.Tensor
	grads                               rnnt.Gradients

	testing backend.Testing
	t       *testing.T
	device  *rnnt.Device
	tensors []rnnt.Tensor
}

func newTrial(t *testing.T, d *rnnt.Device, joiner bool) *trial {
	const B, T, U, V, H = 2, 3, 2, 5, 4
	r := &trial{t: t, device: d}
	if joiner {
		r.Joiner = &rnnt.Joiner{Encoder: r.floats(B, T, H), Predictor: r.floats(B, U+1, H), Weight: r.floats(V, H), Bias: r.floats(V)}
		r.grads = rnnt.Gradients{Encoder: r.floats(B, T, H), Weight: r.floats(V, H)}
	} else {
		r.Logits, r.grads.Logits = r.floats(B, T, U+1, V), r.floats(B, T, U+1, V)
	}
	r.Targets, r.frames = r.upload(rnnt.Host([]int32{1, 2, 1, 0}, B, U)), r.upload(rnnt.Host(make([]int32, B*U), B, U))
	r.LogitLengths, r.TargetLengths = r.upload(rnnt.Host([]int32{3, 2})), r.upload(rnnt.Host([]int32{2, 1}))
	r.costs, r.scores, r.blank, r.label = r.floats(B), r.floats(B), r.floats(B, T, U+1), r.floats(B, T, U+1)
	return r
}

func elements(shape []int) int {
	n := 1
	for _, size := range shape {
		n *= size
	}
	return n
}

func (r *trial) floats(shape ...int) rnnt.Tensor {
	data := make([]float32, elements(shape))
	for i := range data {
		data[i] = float32(math.Sin(float64(i + 100*len(r.tensors))))
	}
	return r.upload(rnnt.Host(data, shape...))
}

func (r *trial) upload(host rnnt.Tensor) rnnt.Tensor {
	t, err := r.device.Upload(host)
	must(r.t, err)
	r.tensors = append(r.tensors, t)
	return t
}

func (r *trial) context() context.Context {
	return backend.WithTesting(context.Background(), r.testing)
}

func (r *trial) forward() error {
	return rnnt.Forward(r.context(), &r.w, r.Batch, r.Options, r.costs)
}

func (r *trial) backward() error {
	return rnnt.Backward(r.context(), &r.w, r.Batch, r.Options, rnnt.Tensor{}, r.grads)
}

func (r *trial) align() error {
	return rnnt.Align(r.context(), &r.w, r.Batch, r.Options, r.frames, r.scores)
}

func (r *trial) posteriors() error {
	return rnnt.Posteriors(r.context(), &r.w, r.Batch, r.Options, r.blank, r.label)
}

// contents returns the bytes of every tensor.
func (r *trial) contents() string {
	var all []byte
	for _, t := range r.tensors {
		data := make([]byte, 4*elements(t.Shape()))
		if err := rnnt.Copy(rnnt.Host(data), r.device.Wrap(t.Addr(), rnnt.U8, len(data))); err != nil {
			r.t.Error(err)
		}
		all = append(all, data...)
	}
	return string(all)
}

func (r *trial) free() {
	for _, t := range r.tensors {
		must(r.t, t.Free())
	}
	must(r.t, r.w.Free())
}

func wantError(t *testing.T, err, kind error, parts ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want %v", err, kind)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q lacks %q", err, part)
		}
	}
}

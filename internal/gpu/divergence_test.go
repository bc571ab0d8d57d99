//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"errors"
	"testing"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// divergence compares the trial's joiner with one that has another seed, and so with dropout another mask.
func (r *trial) divergence() error {
	student, teacher := rnnt.Model{Batch: r.Batch, Options: r.Options, Gradients: r.grads}, rnnt.Model{Batch: r.Batch, Options: r.Options}
	teacher.Options.Seed++
	return rnnt.Divergence(r.context(), &r.w, student, teacher, rnnt.DivergenceOptions{}, r.costs, rnnt.Tensor{})
}

// The stand-in runs a launch as it is captured, so a capture stands for its first replay.
func TestASmallDivergenceCanBeCaptured(t *testing.T) {
	lib, driver := cudaVendor.standIn(t, 32)
	r := newTrial(t, open(t, driver), true)
	r.Joiner.Dropout = 0.5
	eager, replayed := make([]float32, 2), make([]float32, 2)
	must(t, errors.Join(r.divergence(), rnnt.Copy(rnnt.Host(eager), r.costs)))
	r.Stream = standin.CapturingStream
	must(t, r.divergence()) // allocates the counters of replays
	if n := during(lib, func() { must(t, r.divergence()) }, blocking...); n != 0 {
		t.Errorf("the host waited %d times", n)
	}
	must(t, rnnt.Copy(rnnt.Host(replayed), r.costs))
	if !(eager[0] > 0 && replayed[0] > 0) || eager[0] == replayed[0] {
		t.Errorf("the costs are %v, and %v in a graph, whose masks should be its own", eager, replayed)
	}
}

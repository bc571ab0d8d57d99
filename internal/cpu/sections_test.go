package cpu_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// A random joiner with large weights is sure of the wrong things. Its bounds are loose by hundreds of nats, and by
// different amounts in each region, so sweeps leave sections out, prune them and bring them back in every order.
func TestSectionsAgreeWithEveryCell(t *testing.T) {
	const frames, labels, vocab, hidden = 60, 40, 24, 6
	variants := []rnnt.Options{{}, {Durations: []int{0, 1, 2}}, {Topology: rnnt.Constrained}, {Topology: rnnt.Modified}}
	for seed := range uint64(120) {
		rng := rand.New(rand.NewPCG(seed, 0))
		normal := func(scale float64, shape ...int) rnnt.Tensor {
			x := make([]float64, shape[0]*shape[1]*slices.Max(append(shape[2:], 1)))
			for i := range x {
				x[i] = scale * rng.NormFloat64()
			}
			return rnnt.Host(x, shape...)
		}
		options, targets := variants[seed%4], make([]int32, 2*labels)
		for i := range targets {
			targets[i] = 1 + rng.Int32N(vocab-4)
		}
		errorBounds, computed := make([]float64, 2), make([]int64, 2)
		joiner := rnnt.Joiner{
			Encoder: normal(1, 2, frames, hidden), Predictor: normal(1, 2, labels+1, hidden), Weight: normal(3+40*rng.Float64(), vocab, hidden),
			Report: rnnt.Report{ErrorBound: rnnt.Host(errorBounds), Computed: rnnt.Host(computed)},
		}
		costs := func(joiner rnnt.Joiner, testing backend.Testing) []float64 {
			costs := make([]float64, 2)
			batch := rnnt.Batch{
				Joiner: &joiner, Targets: rnnt.Host(targets, 2, labels),
				LogitLengths: rnnt.Host([]int32{frames, 37}), TargetLengths: rnnt.Host([]int32{labels, 19}),
			}
			must(t, rnnt.Loss(backend.WithTesting(t.Context(), testing), batch, options, rnnt.Host(costs), rnnt.Gradients{}))
			return costs
		}
		everyCell := joiner
		everyCell.SkipThreshold = new(0.0)
		want := costs(everyCell, backend.Testing{})
		backend.ForceSections(&joiner, 4+4*rng.IntN(2), labels+1)
		got := costs(joiner, backend.Testing{ForceExactSweeps: seed%5 == 0})
		for b := range got {
			if !(math.Abs(got[b]-want[b]) <= errorBounds[b]+1e-12*want[b] && errorBounds[b] < 1e-12) {
				t.Errorf("seed %d, utterance %d: the cost is %v within %v, but every cell gives %v", seed, b, got[b], errorBounds[b], want[b])
			}
		}
		if computed[0] == frames*(labels+1) {
			t.Errorf("seed %d: every cell was computed", seed)
		}
	}
}

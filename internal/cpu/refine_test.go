package cpu_test

import (
	"bytes"
	"slices"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/conformance"
	"github.com/gornnt/rnnt/internal/cpu"
	"github.com/gornnt/rnnt/internal/cpu/simd"
	"github.com/gornnt/rnnt/internal/workload"
)

// A reported step has a float32 joiner, and its report.
type reported struct {
	*step
	computed []int64
}

// newReported makes a random joiner. With a high bias for the blank, its bounds are of use, but take several rounds.
func newReported(t *testing.T, options rnnt.Options, blankBias float32) reported {
	const vocab = 80
	s := reported{newStep(t, rnnt.F32, []workload.Lengths{{Frames: 90, Labels: 30}, {Frames: 60, Labels: 25}}, vocab, 40), make([]int64, 2)}
	bias := make([]float32, vocab)
	bias[0], s.options = blankBias, options
	s.batch.Joiner.Bias, s.batch.Joiner.Report.Computed = rnnt.Host(bias), rnnt.Host(s.computed)
	return s
}

var narrowBands = []rnnt.Options{{DelayPenalty: 0.1}, {DelayPenalty: 0.1, Topology: rnnt.Constrained}, {DelayPenalty: 0.1, Durations: []int{0, 1, 2}}}

// countRows counts the whole rows and the short rows that the first pass reads.
func countRows(t *testing.T) (whole, short *atomic.Int64) {
	k := *simd.Levels()[0]
	count := func(dtype backend.DType) *atomic.Int64 {
		rows, stats := new(atomic.Int64), k.Row[dtype].Stats
		k.Row[dtype].Stats = func(z unsafe.Pointer, stride, n int, peak, sum []float64) {
			rows.Add(int64(len(peak)))
			stats(z, stride, n, peak, sum)
		}
		return rows
	}
	whole, short = count(backend.F32), count(backend.F64)
	cpu.Use(t, &k)
	return whole, short
}

func TestNoRowIsComputedTwice(t *testing.T) {
	for _, options := range narrowBands {
		s := newReported(t, options, 6)
		whole, _ := countRows(t)
		must(t, s.forward(t.Context()))
		if cells := s.computed[0] + s.computed[1]; whole.Load() != cells || cells >= int64(s.cells) {
			t.Errorf("%+v: %d rows were computed for %d of %d cells", options, whole.Load(), cells, s.cells)
		}
	}
}

func TestAnUntrainedJoinerGetsNoBounds(t *testing.T) {
	s := newReported(t, rnnt.Options{}, 0)
	whole, short := countRows(t)
	must(t, s.forward(t.Context()))
	if whole.Load() != int64(s.cells) || short.Load() != 0 {
		t.Errorf("%d cells took %d rows and %d bounds", s.cells, whole.Load(), short.Load())
	}
}

func TestThreadsAndTilesChangeNoChoiceOfCells(t *testing.T) {
	withProcessors(t, 16)
	for _, options := range narrowBands {
		s := newReported(t, options, 6)
		s.options.Threads, s.batch.Joiner.Dropout = 1, 0.1
		want, costs, computed := s.rerun(t), slices.Clone(s.outputs[0]), slices.Clone(s.computed)
		for _, budget := range []int{0, 1, 50_000} {
			s.options.Threads, s.batch.Joiner.MemoryBudget = 5, budget
			got := s.rerun(t)
			if !slices.Equal(s.computed, computed) || !bytes.Equal(s.outputs[0], costs) || budget == 0 && !bytes.Equal(got, want) {
				t.Errorf("%+v with a budget of %d differs from one thread", s.options, budget)
			}
		}
	}
}

// A plane that is too high by half a nat is a lower bound no longer.
func TestConformanceCatchesAFalsePlane(t *testing.T) {
	k := *simd.Levels()[0]
	stats := k.Row[backend.F64].Stats // unless the input is float64, only short rows come here
	k.Row[backend.F64].Stats = func(z unsafe.Pointer, stride, n int, peak, sum []float64) {
		for row := range peak {
			*(*float64)(unsafe.Add(z, row*stride+8)) += 0.5
		}
		stats(z, stride, n, peak, sum)
	}
	cpu.Use(t, &k)
	cases := conformance.Cases()
	for _, dtype := range []string{"float32", "float16", "bfloat16"} {
		i := slices.IndexFunc(cases, func(c conformance.Case) bool { return c.Name == "joiner/bounds/planes/unsure/"+dtype })
		if err := cases[i].Run(device(t)); err == nil {
			t.Errorf("%s passed", cases[i].Name)
		}
	}
}

// Each planted fault lowers a score of the short rows, so that it is an upper bound no longer.
func TestConformanceCatchesAFalseBound(t *testing.T) {
	cases := conformance.Cases()
	for _, fault := range []struct {
		entry    int // 0 is the label, and 2 the blank
		nats     float64
		caughtBy []string
	}{
		{0, 1, []string{"sharpness/float32", "variants/tdt"}},
		{2, 1, []string{"sharpness/float32", "variants/tdt"}},
		{0, 60, []string{"sharpness/bfloat16", "two distant alignments"}},
		{2, 60, []string{"sharpness/bfloat16", "two distant alignments"}},
	} {
		k := *simd.Levels()[0]
		stats := k.Row[backend.F64].Stats // unless the input is float64, only short rows come here
		k.Row[backend.F64].Stats = func(z unsafe.Pointer, stride, n int, peak, sum []float64) {
			stats(z, stride, n, peak, sum)
			for row := range peak {
				*(*float64)(unsafe.Add(z, row*stride+8*fault.entry)) -= fault.nats
			}
		}
		cpu.Use(t, &k)
		for _, name := range fault.caughtBy {
			i := slices.IndexFunc(cases, func(c conformance.Case) bool { return c.Name == "joiner/bounds/"+name })
			if err := cases[i].Run(device(t)); err == nil {
				t.Errorf("%s passed with entry %d lowered by %v", name, fault.entry, fault.nats)
			} else {
				t.Log(err)
			}
		}
	}
}

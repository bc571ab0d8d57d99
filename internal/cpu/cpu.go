// Package cpu computes the losses with goroutines over the kernels of package simd.
//
// There are three passes, each in its own file: score, lattice and gradient. The
// first and last take a run of neighbouring cells at a time, from the caller's
// logits or from a tile of the joiner, and treat it as short columns of float64.
// layout.go finds each cell's row. A joiner computes only the rows that matter: see refine.go.
package cpu

import (
	"context"
	"math"
	"os"
	"sync"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

var chosen = sync.OnceValues(func() (*simd.Kernels, error) { return simd.Choose(os.Getenv("RNNT_CPU")) })

// Level names the instruction set in use: "avx512", "avx2" or "go". If the
// environment variable RNNT_CPU asks for one that cannot be had, it is "none",
// and every call returns an error that says why.
func Level() string {
	k, err := chosen()
	if err != nil {
		return "none"
	}
	return k.Name
}

// Backend implements [backend.Backend].
type Backend struct{}

// ScratchBytes is 0 unless there is a joiner.
func (Backend) ScratchBytes(p *backend.Problem) int {
	if p.Joiner == nil {
		return 0
	}
	return joinerBytes(p, ownTileRows(p))
}

// Forward implements [backend.Backend].
func (Backend) Forward(ctx context.Context, p *backend.Problem, costs backend.Mem) error {
	return perform(ctx, p, func(j *job) {
		j.solve()
		j.writeCosts(simd.Matrix(costs.Host, p.DType.Wide(), 1))
		if j.err == nil {
			*j.fingerprint() = p.Fingerprint()
		}
	})
}

// overwritten is added to the state's fingerprint once the gradient has replaced the logits.
const overwritten = 2

// Backward implements [backend.Backend].
func (Backend) Backward(ctx context.Context, p *backend.Problem, upstream backend.Mem, grads backend.Gradients) error {
	return perform(ctx, p, func(j *job) {
		switch *j.fingerprint() - p.Fingerprint() {
		case 0:
		case overwritten:
			j.err = backend.ErrLogitsOverwritten
			return
		default:
			j.err = backend.ErrStaleState
			return
		}
		j.upstream, j.divisor = upstream, j.reductionDivisor()
		switch {
		case p.Joiner != nil:
			j.joiner().backward(grads)
		case p.Layout == backend.Scores:
			j.scoresGradient(grads.BlankScores, grads.LabelScores)
		default:
			if grads.Logits == p.Logits { // another Backward would take the gradient for logits
				*j.fingerprint() = p.Fingerprint() + overwritten
			}
			j.logitsGradient(grads.Logits)
		}
	})
}

// Align implements [backend.Backend].
func (Backend) Align(ctx context.Context, p *backend.Problem, out backend.Alignment) error {
	return perform(ctx, p, func(j *job) {
		j.viterbi = true
		j.solve()
		if p.Sectioned() {
			j.joiner().alignSections(out)
			return
		}
		j.eachLattice(func(w *worker, l *lattice) {
			var at place
			w.followPath(l, &at, out)
			w.finishAlignment(l, at, out)
		})
	})
}

// Posteriors implements [backend.Backend].
func (Backend) Posteriors(ctx context.Context, p *backend.Problem, blank, label backend.Mem) error {
	return perform(ctx, p, func(j *job) {
		j.solve()
		if p.Joiner != nil && p.Layout != backend.Ranged && !p.Sectioned() && !p.Joiner.CountsBounds {
			// Posteriors that counted paths through bounds could be many times too high.
			j.removeBounds(func(l *lattice) bool { return l.computedCells() < l.frames*l.width })
		}
		j.writePosteriors(simd.Matrix(blank.Host, p.DType.Wide(), 1), simd.Matrix(label.Host, p.DType.Wide(), 1))
	})
}

// solve starts a new State, and runs the first two passes.
func (j *job) solve() {
	j.resetState()
	if j.Layout == backend.Ranged && !j.Sectioned() {
		j.removeArcs()
	}
	switch {
	case j.Joiner != nil:
		j.joiner().solve()
		j.writeReport(j.Joiner.Report)
		return
	case j.Layout == backend.Scores:
		j.copyScores()
	default:
		logits := j.rowArray(j.Logits, j.Strides)
		j.eachRun(overRows, func(w *worker, l *lattice, r run, row int) { w.score(l, r, logits.from(row), w.wholeRows(l, r)) }, nil)
	}
	j.sweepAll()
}

func (j *job) logitsGradient(grad backend.Mem) {
	logits, bytes := j.rowArray(j.Logits, j.Strides), j.RowCount()*j.Vocab*j.DType.Size()
	out := logits
	if grad != j.Logits {
		out = j.rowArray(grad, j.ContiguousStrides())
		adviseHugePages(grad.Host, bytes)
	}
	j.streaming, j.gaps = bytes >= streamBytes, out.first.Stride != j.Vocab*j.DType.Size()
	j.eachRun(overRows, func(w *worker, l *lattice, r run, row int) {
		switch gradScale, status := j.gradScale(l); status {
		case poisoned:
			j.poison(out.from(row), r.n)
		case sound:
			w.gradient(l, r, gradScale, out.from(row), logits.from(row))
		default:
			j.zero(out.from(row), 0, r.n)
		}
	}, func(row, n int) {
		for end := row + n; row < end; row += n {
			n = min(end-row, out.evenlySpaced(row))
			j.zero(out.from(row), 0, n)
		}
	})
}

func (j *job) writePosteriors(blank, label simd.Rows) {
	zero := func(first, n int) {
		blank.Zero(first, n)
		label.Zero(first, n)
	}
	j.eachRun(overCells, func(w *worker, l *lattice, r run, first int) {
		switch status := l.posteriorStatus(); {
		case status == poisoned:
			blank.Poison(first, r.n)
			label.Poison(first, r.n)
		case status == sound && !j.Sectioned():
			w.writeRunPosteriors(l, r, blank, label, first)
		default:
			zero(first, r.n)
		}
	}, zero)
	if j.Sectioned() {
		j.joiner().sectionPosteriors(blank, label)
	}
}

func (w *worker) writeRunPosteriors(l *lattice, r run, blank, label simd.Rows, first int) {
	w.posteriors(l, r)
	for i := range w.BigBlanks {
		accumulate(w.blanks[0][:r.n], w.blanks[1+i][:r.n])
	}
	blank.From(first, 0).Scatter(w.blanks[0][:r.n], nil)
	label.From(first, 0).Scatter(w.label[:r.n], nil)
}

func (j *job) writeCosts(costs simd.Rows) {
	if j.err != nil {
		return
	}
	sum := 0.0
	for b := range j.Batch {
		l := j.lattice(b)
		cost := 0 - l.logProbability() // never -0
		if l.status == pathless && j.ZeroInfinity {
			cost = 0
		}
		if sum += cost; j.Reduction == backend.None {
			costs.From(b, 0).Scatter([]float64{cost}, nil)
		}
	}
	if j.Reduction != backend.None {
		costs.Scatter([]float64{sum / j.reductionDivisor()}, nil)
	}
}

func (j *job) reductionDivisor() float64 {
	switch j.Reduction {
	case backend.Mean:
		return float64(j.Batch)
	case backend.MeanVolume:
		labels := 0
		for _, r := range j.records() {
			labels += int(r.labelCount)
		}
		return float64(max(labels, 1))
	}
	return 1
}

// gradScale returns what multiplies an utterance's gradient, and its status given the upstream gradient.
func (j *job) gradScale(l *lattice) (float64, status) {
	upstream := [1]float64{1}
	if !j.upstream.Absent() {
		all := simd.Matrix(j.upstream.Host, j.DType.Wide(), 1)
		if j.Reduction == backend.None {
			all = all.From(l.index, 0)
		}
		all.Gather(upstream[:], nil)
	}
	if l.status != faulty && !(math.Abs(upstream[0]) <= math.MaxFloat64) {
		return 0, poisoned
	}
	return upstream[0] / j.divisor, l.posteriorStatus()
}

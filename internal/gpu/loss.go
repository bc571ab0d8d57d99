package gpu

import (
	"context"

	"github.com/gornnt/rnnt/internal/backend"
)

// A goal is what the first two passes are run for.
type goal int

const (
	forCosts goal = iota // and a state for Backward
	forAlignment
	forPosteriors
)

// solve queues the check and the first two passes.
func (q *queue) solve(goal goal, costs uintptr) {
	q.block.viterbi = flag(goal == forAlignment)
	q.check()
	if q.p.Joiner != nil {
		q.clearOutsideRanges()
		q.solveJoiner(goal)
	} else {
		q.post()
		q.clearOutsideRanges()
		if q.p.Layout == backend.Scores {
			q.launchOnGivenScores(loadScoresKernel, q.p.BlankScores, q.p.LabelScores, backend.Mem{})
		} else {
			q.score(q.logits())
		}
		q.lattice(!q.viterbi())
	}
	finishKernel.launch(q, grid{blocks: 1}, finishArgs{costs})
	q.collect()
}

func (q *queue) viterbi() bool { return q.block.viterbi != 0 }

var errCapture = backend.Invalidf("a joiner this large cannot be captured in a graph: it leaves cells out, and waits to learn which. " +
	"With a skip_threshold of 0 it computes every cell, and can be captured")

// check queues the kernel that checks the batch and starts a new state.
func (q *queue) check() {
	var args checkArgs
	if q.checkCapture(); !q.captured && q.p.Validate {
		if box := q.mailbox(); box != nil {
			args.faults, q.faults = uintptr(box.memory), true
		}
	}
	if j := q.p.Joiner; j != nil {
		args.untrained = flag(!q.p.Sectioned() && (!q.usesBounds() || q.policy().Probes()))
		switch {
		case !q.captured || q.err != nil:
		case q.usesBounds() || q.p.Sectioned():
			q.err = errCapture
		case j.Dropout.Active():
			args.replays, q.err = q.newReplayCounter()
		}
	}
	checkKernel.launch(q, grid{blocks: q.p.Batch}, args)
}

// score is pass 1.
func (q *queue) score(r rows) {
	args := planScore(q.p, r, q.info)
	scoreKernel.launch(q, grid{blocks: int(args.blocks)}, args)
}

// lattice is pass 2: beta, and alpha if it is wanted.
func (q *queue) lattice(alpha bool) {
	if q.p.Constrained {
		constrainKernel.launch(q, constrainKernel.each(q.p.Cells()), noArgs{})
	}
	k, threads := planLattice(q.p, q.info.Lanes, q.viterbi())
	args := latticeArgs{threads: int32(threads), directions: 1 + flag(alpha)}
	k.launch(q, grid{blocks: int(args.directions) * q.p.Batch, threads: threads}, args)
}

func (g *gpuBackend) Forward(ctx context.Context, p *backend.Problem, costs backend.Mem) error {
	return g.run(ctx, p, func(q *queue) { q.solve(forCosts, costs.Device) })
}

func (g *gpuBackend) Backward(ctx context.Context, p *backend.Problem, upstream backend.Mem, grads backend.Gradients) error {
	return g.run(ctx, p, func(q *queue) {
		if p.Joiner != nil {
			q.joinerGradients(upstream.Device, grads)
			return
		}
		if p.Layout == backend.Scores {
			q.launchOnGivenScores(scoreGradsKernel, grads.BlankScores, grads.LabelScores, upstream)
			return
		}
		args := planGradient(p, q.logits())
		args.upstream, args.out = upstream.Device, grads.Logits.Device
		gradientKernel.launch(q, grid{blocks: ceilDiv(int(args.rows.count), int(args.rowsPerBlock)), rows: int(args.rowsPerBlock)}, args)
		if grads.Logits == p.Logits { // another Backward would take the gradient for logits, so erase the fingerprint
			q.zero(q.block.header, q.block.header+8)
		}
	})
}

func (g *gpuBackend) Align(ctx context.Context, p *backend.Problem, out backend.Alignment) error {
	return g.run(ctx, p, func(q *queue) {
		q.solve(forAlignment, 0)
		trace := func(first, last bool) {
			traceKernel.launch(q, traceKernel.each(p.Batch), traceArgs{
				frames: out.Frames.Device, scores: out.Scores.Device, durations: out.Durations.Device, logProbs: out.LogProbs.Device,
				givenLabels: p.LabelScores.Device, places: q.scratch.pathPlaces, continues: flag(!first), isLast: flag(last),
			})
		}
		if p.Sectioned() {
			q.sections(true).AlongPaths(trace)
		} else {
			trace(true, true)
		}
	})
}

func (g *gpuBackend) Posteriors(ctx context.Context, p *backend.Problem, blank, label backend.Mem) error {
	return g.run(ctx, p, func(q *queue) {
		q.solve(forPosteriors, 0)
		k := posteriorsFloatKernel
		if p.DType == backend.F64 {
			k = posteriorsDoubleKernel
		}
		write := func(first bool) {
			k.launch(q, k.each(p.Cells()), posteriorsArgs{blank: blank.Device, label: label.Device, cells: int32(p.Cells()), continues: flag(!first)})
		}
		if !p.Sectioned() {
			write(true)
			return
		}
		sections := q.sections(true)
		sections.SweepComputed()
		sections.EachComputed(write)
	})
}

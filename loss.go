package rnnt

import (
	"cmp"
	"context"

	"github.com/gornnt/rnnt/internal/backend"
)

// Loss is [Forward] and, if any gradient is wanted, [Backward] with an upstream
// gradient of ones, in a Workspace that it allocates and frees. On a GPU it
// therefore waits for the device, and cannot be captured in a graph.
func Loss(ctx context.Context, b Batch, o Options, costs Tensor, grads Gradients) error {
	c := newForwardCall(&b, &o)
	out, wanted := c.costs(costs), grads != (Gradients{})
	var g backend.Gradients
	if wanted {
		g = c.gradients(&grads, DType(c.DType))
	}
	var w Workspace
	err := w.run(ctx, c, produce, func(d backend.Backend, p *backend.Problem) error {
		if err := d.Forward(ctx, p, out); err != nil || !wanted {
			return err
		}
		return d.Backward(ctx, p, backend.Mem{}, g)
	})
	return cmp.Or(err, w.Free())
}

// Forward writes minus the log-probability of each transcript to costs, which is
// (B), or one element if the options reduce. Costs are F32, or F64 for F64 input.
//
// An utterance with no path costs +Inf, and a cost above 2^32 counts as no path.
// One with NaN or +Inf in a row of its lattice costs NaN.
func Forward(ctx context.Context, w *Workspace, b Batch, o Options, costs Tensor) error {
	c := newForwardCall(&b, &o)
	out := c.costs(costs)
	return w.run(ctx, c, produce, func(d backend.Backend, p *backend.Problem) error { return d.Forward(ctx, p, out) })
}

// Backward writes the gradient of the costs, weighted by upstream, for the batch
// and options that w last saw in [Forward]. upstream is shaped and typed as the
// costs are; left out, it stands for ones. Backward may be called more than once,
// unless it has written the gradient over the logits.
//
// Other shapes than Forward's are refused, and so are other options that change the lattice,
// its scores or the reduction. Clamp, FastEmit and the skip threshold act on the gradient, and may
// differ, but a cell that Forward left out stays out. Other values in the tensors cannot be
// noticed, and give a wrong gradient.
//
// Padding, and an utterance with no path, get zeros. An utterance whose cost is
// NaN or below -2^40, or whose upstream gradient is not finite, gets NaN.
func Backward(ctx context.Context, w *Workspace, b Batch, o Options, upstream Tensor, grads Gradients) error {
	c := newCall(&b, &o)
	var up backend.Mem
	if !upstream.absent() {
		upstream, layout, n := c.costShape(upstream)
		up = c.input("the upstream gradient", upstream, []DType{c.costType()}, layout, n)
	}
	out, s := c.gradients(&grads, DType(c.DType)), consume
	if !out.Logits.Absent() && out.Logits == c.Logits {
		s = exhaust
	}
	return w.run(ctx, c, s, func(d backend.Backend, p *backend.Problem) error { return d.Backward(ctx, p, up, out) })
}

// Align finds each utterance's best (Viterbi) path. frames, which is I32 and shaped as the
// targets, receives the frame at which each label is emitted, and -1 in padding.
// scores, which is (B) and typed as costs are, receives the path's log-probability.
// With no path the score is -Inf, with a bad row it is NaN, and every frame is -1.
func Align(ctx context.Context, w *Workspace, b Batch, o Options, frames, scores Tensor) error {
	return AlignLabels(ctx, w, b, o, Alignment{Frames: frames, Scores: scores})
}

// AlignLabels is [Align], and can also write each label's duration and log-probability.
func AlignLabels(ctx context.Context, w *Workspace, b Batch, o Options, a Alignment) error {
	c := newForwardCall(&b, &o)
	out := backend.Alignment{
		Frames:    c.output("frames", a.Frames, I32, "(B, U)", c.Batch, c.TargetWidth),
		Scores:    c.output("scores", a.Scores, c.costType(), "(B)", c.Batch),
		Durations: c.optionalOutput("label_durations", a.Durations, I32, "(B, U)", c.Batch, c.TargetWidth),
		LogProbs:  c.optionalOutput("label_log_probs", a.LogProbs, c.costType(), "(B, U)", c.Batch, c.TargetWidth),
	}
	return w.run(ctx, c, overwrite, func(d backend.Backend, p *backend.Problem) error { return d.Align(ctx, p, out) })
}

// Posteriors writes the probability that a path leaves each cell by a blank, and by
// a label, of any duration. Both are (B, T, U+1), or (N) for packed logits, and typed as costs are.
// Padding, and an utterance with no path, get zeros. The cells of one with a bad row get NaN.
// With a Joiner they count the paths through computed cells, so a cell that was left out gets 0.
func Posteriors(ctx context.Context, w *Workspace, b Batch, o Options, blank, label Tensor) error {
	c := newForwardCall(&b, &o)
	bl, la := c.cellOutput("blank", blank), c.cellOutput("label", label)
	return w.run(ctx, c, overwrite, func(d backend.Backend, p *backend.Problem) error {
		if p.Joiner != nil {
			p.Joiner.CountsBounds = backend.TestingOf(ctx).ShowBounds
		}
		return d.Posteriors(ctx, p, bl, la)
	})
}

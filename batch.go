package rnnt

import "github.com/gornnt/rnnt/internal/backend"

// A Batch is B utterances, padded to T frames and U labels, on one device.
// What the padding holds never matters. Name the fields: more may be added.
type Batch struct {
	// Logits is (B, T, U+1, V), of F32, F16, BF16 or F64. Packed, it is (N, V): each utterance's
	// T (U+1) valid cells, frame by frame. With Ranges it is (B, T, S, V). It may have gaps (see
	// [Tensor.AsStrided]), and is modified only if it is given as its own gradient.
	Logits Tensor
	// Joiner, in place of Logits, has them computed piece by piece and never stored.
	Joiner *Joiner

	// Targets is (B, U), though any width that holds the labels will do.
	// It and the tensors below are I32 or I64.
	Targets Tensor
	// LogitLengths and TargetLengths are (B): each utterance's frames and labels.
	LogitLengths, TargetLengths Tensor
	// Windows is optional, and shaped as Targets with a last dimension of 2:
	// the first and last frame at which each label may be emitted.
	Windows Tensor
	// Ranges is optional, and (B, T, S): the consecutive columns of each frame that Logits has rows for,
	// or that Joiner computes, as from [PruneRanges]. Other cells have no arcs. A range starts from
	// 0 to U, and its columns beyond the utterance's last are padding.
	Ranges Tensor

	// BlankScores (B, T, U+1) and LabelScores (B, T, U), in place of Logits and Targets, score the arcs
	// that leave each cell. They have one floating-point type, and may hold any real number or -Inf.
	BlankScores, LabelScores Tensor
}

// Activation is a [Joiner]'s nonlinearity.
type Activation int

// The activations, as PyTorch defines them.
const (
	Tanh      = Activation(backend.Tanh)
	ReLU      = Activation(backend.ReLU)
	Sigmoid   = Activation(backend.Sigmoid)
	GELU      = Activation(backend.GELU)
	GELUTanh  = Activation(backend.GELUTanh) // GELU's approximation by tanh
	SiLU      = Activation(backend.SiLU)
	LeakyReLU = Activation(backend.LeakyReLU) // see [Joiner.NegativeSlope]
	Identity  = Activation(backend.Identity)
)

// A Joiner stands for the logits
//
//	Weight · dropout(activation(Encoder[b, t] + Predictor[b, u])) + Bias
//
// Its tensors have one floating-point type. Name the fields: more may be added.
type Joiner struct {
	Encoder    Tensor // (B, T, H)
	Predictor  Tensor // (B, U+1, H)
	Weight     Tensor // (V, H)
	Bias       Tensor // (V), optional
	Activation Activation
	// Dropout is the probability that a unit is zeroed, decided by [Options.Seed].
	Dropout float64
	// AdapterDropout fuses a LoRA adapter that has dropout. If it is above 0, H must be even, and the second
	// half of the hidden units is the adapter's copy of the first: unit H/2 + h has the Dropout mask of unit h,
	// and is also zeroed, independently, with this probability. For the logits W h + BA (m * h), give
	// Encoder and Predictor each joined with itself, and the Weight [W, BA].
	AdapterDropout float64
	// SkipThreshold lets Backward leave out the cells that paths visit with a lower
	// probability. If nil it is 2^-24 / (U+1), so that a frame loses less probability
	// than float32 can resolve beside 1. Forward leaves out cells that are proven to be
	// below both this and that default (2^-53 / (U+1) for F64). 0 computes every cell.
	SkipThreshold *float64
	// MemoryBudget is the bytes that the pieces may take at a time; 0 chooses by the batch's size.
	MemoryBudget int
	// TF32 lets an NVIDIA GPU round F32 factors to 10 bits of mantissa, which is faster.
	TF32 bool
	// NegativeSlope is LeakyReLU's slope below 0, and 0 stands for 0.01. For a slope of 0, use ReLU.
	NegativeSlope float64
	// Report is written by [Loss], [Forward], [Align], [AlignLabels], [Posteriors] and [Divergence]. [Backward] ignores it.
	Report Report

	forced backend.Sectioning // see backend.ForceSections
}

// A Report says how much of each utterance's lattice a [Joiner] had to compute.
// Each tensor is (B), and optional. Name the fields: more may be added.
type Report struct {
	// Cells, which is I64, receives the number of valid cells, within [Batch.Ranges] if there are any:
	// 0 if the utterance's lengths or labels are bad.
	Cells Tensor
	// Computed, which is I64, receives the number of cells whose whole row of logits was computed.
	Computed Tensor
	// ErrorBound, which is typed as costs are, receives a proven bound on how far leaving out the
	// other cells lowered the cost. It is 0 for a cost that is not finite, and in [Align], which is exact.
	ErrorBound Tensor
}

// An Alignment receives the results of [AlignLabels]. Name the fields: more may be added.
type Alignment struct {
	// Frames and Scores are those of [Align].
	Frames, Scores Tensor
	// Durations is optional, I32 and shaped as the targets. It receives the number of frames
	// that each label's arc advances, and -1 wherever Frames does.
	Durations Tensor
	// LogProbs is optional, shaped as the targets and typed as costs are. It receives each label's
	// log-probability in the cell where the path emits it: that of the token alone, with no delay penalty,
	// sigma, duration or constrained blank. With HAT it includes log(1 - p(blank)). Padding gets 0.
	// The labels of an utterance with no path get -Inf, and those of one with a bad row NaN.
	LogProbs Tensor
}

// Gradients receives the results of [Backward], each shaped and typed as its input:
// Logits, or whichever of a [Joiner]'s or of the scores' are wanted. Name the fields.
type Gradients struct {
	// Logits is contiguous, or else is [Batch.Logits] itself, which the gradient then replaces.
	Logits                           Tensor
	Encoder, Predictor, Weight, Bias Tensor
	BlankScores, LabelScores         Tensor
}

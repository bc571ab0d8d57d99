package backend

import "math"

// Limits on a call.
const (
	MaxCells     = 1<<31 - 1<<16 // in the padded batch; leaves a kernel's 32-bit indices room to overshoot
	MaxVocab     = 1 << 24       // also the limit on a joiner's hidden size
	MaxDurations = 16
	MaxDuration  = 1 << 12
	MaxArcs      = 2 * MaxDurations
)

// Where alpha and beta are very large, float64 loses their differences, which are the posteriors.
const (
	// MaxCost is the largest cost that an utterance may have. One above it counts as
	// having no path, as when a label is masked with -1e20.
	MaxCost = 1 << 32
	// MaxTotal is the largest log-probability of all paths, which only unnormalized scores can reach, at which
	// an utterance has posteriors. Above it the cost is still right, and the posteriors and the gradient are NaN.
	MaxTotal = 1 << 40
)

// Reduction says how costs are combined. The values are those of rnnt.h.
type Reduction int32

// The reductions. MeanVolume divides by the summed label counts, or by 1 if that is 0.
// MeanCell is for a Divergence, and divides by the cells' summed weights in the same way.
const (
	None Reduction = iota
	Sum
	Mean
	MeanVolume
	MeanCell
)

// An Arc is one way to leave every cell (t, u). A path runs from (0, 0) to
// (T, U), T and U being the utterance's lengths; cells have t < T and u <= U.
// An arc exists where it lands on a cell, or on (T, U) if it Closes.
type Arc struct {
	Frames   int32 // added to t
	Labels   int32 // added to u: 1 for an arc that emits the cell's label, else 0
	Token    int32 // the entry of the row that scores an arc with Labels == 0
	Duration int32 // the entry of the second softmax that also scores it, or -1
	Closes   int32 // 1 if it may be a path's last
}

// Problem describes one call.
//
// An arc scores log p(token) + log p(duration) - Sigma. A label arc at frame t
// also gains DelayPenalty * ((T-1)/2 - t), and does not exist outside its window.
// A row whose tokens (or durations) are all -inf has no arcs.
type Problem struct {
	Layout Layout
	// The lattice is (Batch, Frames, Columns), with Columns = U+1, and a row has Vocab entries.
	Batch, Frames, Columns, Vocab int
	DType                         DType
	Logits                        Mem     // absent if there is a Joiner
	Joiner                        *Joiner // nil if there are Logits
	// Strides are the elements between the Logits' utterances, frames and rows, each at least 0.
	// A row is contiguous. Packed uses only the last.
	Strides [3]int

	Rows                     int  // Packed
	Ranges                   Ints // Ranged: (Batch, Frames, RangeWidth)
	RangeWidth               int
	BlankScores, LabelScores Mem // Scores: (Batch, Frames, Columns) and (Batch, Frames, Columns-1), of DType

	TargetWidth                 int  // may differ from Columns-1, either way
	Targets                     Ints // (Batch, TargetWidth)
	Windows                     Ints // (Batch, TargetWidth, 2), or absent
	LogitLengths, TargetLengths Ints

	// Entries [0, Tokens) of a row are the first softmax, and the next Durations
	// entries the second. Any others are unused, and have zero gradient.
	Tokens, Durations int
	// Entries [Blank-BigBlanks, Blank] are blanks, which no label may be.
	Blank, BigBlanks int
	// Arcs[0] is the plain blank and Arcs[1] the label, unless Durations > 0.
	Arcs []Arc
	// Planes is the number of arcs that State has room for: at least len(Arcs).
	Planes int
	// Sectioning is set for a Joiner whose lattices are too long to be stored.
	Sectioning Sectioning
	// NoLattice is set for a Joiner that only supplies rows of logits. Its State has no planes or normalizers.
	NoLattice bool

	LogProbs    bool // rows are log-probabilities already; they are still searched for NaN and +inf
	HAT         bool // the blank is a sigmoid, outside the first softmax
	Constrained bool // Arcs[1] out of (t, u) also gains the score of Arcs[0] out of (t, u+1)

	Scalars

	Reduction    Reduction
	ZeroInfinity bool
	// Validate makes a Fault an error. Otherwise its utterance gets a NaN cost and zero gradient.
	Validate bool
	// Random is set if the call depends on a draw, which a captured graph would freeze.
	Random bool

	Threads int     // on the CPU; 0 for all
	Stream  uintptr // on a GPU

	// State has a StateLayout, is aligned to 8, and carries Forward's results to Backward.
	// Scratch is aligned to 8, and carries nothing between calls. Both arrive holding anything.
	State, Scratch Mem
}

// Scalars are the options that are real numbers. The kernels' problem block has them in this same layout.
type Scalars struct {
	Sigma, DelayPenalty float64
	FastEmit            float64 // the label token's posterior counts 1 + FastEmit times in the tokens' gradient
	Clamp               float64 // limits the tokens' gradient, before the upstream; +Inf for no limit
}

// MaxLabels is the most labels that an utterance may have.
func (p *Problem) MaxLabels() int { return min(p.Columns-1, p.TargetWidth) }

// Normalized reports whether the paths' probabilities sum to at most 1,
// so that a cost below 0 is a rounding error and is reported as 0.
func (p *Problem) Normalized() bool {
	return p.Layout != Scores && !p.LogProbs && p.DelayPenalty == 0 && p.Sigma >= 0
}

// Fingerprint is a hash of all that Forward and Backward must agree on. Forward
// leaves it in State, so that Backward never trusts the State of another call.
func (p *Problem) Fingerprint() uint64 {
	var h uint64
	add := func(values ...int) {
		for _, v := range values {
			h = Mix(h + uint64(v))
		}
	}
	add(p.Batch, p.Frames, p.Columns, p.Vocab, int(p.DType), p.Tokens, p.Blank, p.Planes, int(p.Reduction), int(p.Layout), p.RangeWidth, p.Sectioning.Size)
	for i, flag := range [...]bool{p.LogProbs, p.HAT, p.Constrained, p.Joiner != nil} {
		if flag {
			add(i)
		}
	}
	for _, a := range p.Arcs {
		add(int(a.Frames), int(a.Labels), int(a.Duration))
	}
	h = Mix(h + math.Float64bits(p.Sigma))
	h = Mix(h + math.Float64bits(p.DelayPenalty))
	if j := p.Joiner; j != nil {
		add(j.Hidden, int(j.Activation), int(j.Dropout.Below), int(j.Dropout.Adapter.Below), j.Dropout.AdapterFrom)
		h = Mix(h + j.Dropout.Key)
		h = Mix(h + math.Float64bits(j.NegativeSlope))
	}
	return h
}

// ErrStaleState is what Backward returns for a State with the wrong Fingerprint.
// A GPU, which does not wait to find out, fills the gradient with NaN instead.
var ErrStaleState = Invalidf("the workspace does not hold the forward step of this batch and these options")

// ErrLogitsOverwritten is what Backward returns after one that wrote the gradient in place. On a GPU it may be NaN too.
var ErrLogitsOverwritten = Invalidf("an earlier Backward wrote the gradient over the logits: compute them again, and call Forward")

// Mix is the output function of the SplitMix64 generator.
func Mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

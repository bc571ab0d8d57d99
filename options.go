package rnnt

import (
	"math"
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
)

// Reduction says how the utterances' costs are combined.
type Reduction int

// The reductions.
const (
	None       = Reduction(backend.None)       // a cost for each utterance
	Sum        = Reduction(backend.Sum)        // their sum
	Mean       = Reduction(backend.Mean)       // their sum over the batch size
	MeanVolume = Reduction(backend.MeanVolume) // their sum over the summed label counts, or over 1 if that is 0
	MeanCell   = Reduction(backend.MeanCell)   // in [Divergence], in place of MeanVolume: likewise over the cells' summed weights
)

// Topology says where a label leads in the lattice.
type Topology int

// The topologies.
const (
	Regular     Topology = iota // from (t, u) to (t, u+1)
	Modified                    // to (t+1, u+1): one label a frame at most
	Constrained                 // as Modified, and the label also pays for the blank at (t, u+1)
)

// Options choose the loss. The zero value is the regular loss, with the blank
// at entry 0 and a cost for each utterance. Name the fields: more may be added.
type Options struct {
	// Blank is the blank's entry among the tokens. A negative one counts from the end.
	Blank int
	// Clamp, if positive, limits each entry of the tokens' gradient to [-Clamp, Clamp],
	// before the upstream gradient and the reduction are applied.
	Clamp     float64
	Reduction Reduction
	// LogProbs takes the input as log-probabilities, normalised or not, and applies no softmax.
	LogProbs bool
	// ZeroInfinity makes the cost of an utterance with no path 0 instead of +Inf.
	ZeroInfinity bool
	// SkipValidation gives an utterance with a bad length, label, window or range a NaN cost and
	// zero gradient instead of an error. A GPU then need not wait for the check.
	// Lengths that do not account for the rows of packed logits make every utterance bad.
	SkipValidation bool

	// FastEmit scales the label's term of the gradient by 1 + FastEmit. The cost is unchanged.
	FastEmit float64
	// DelayPenalty adds DelayPenalty * ((T-1)/2 - t) to each label emitted at frame t of T.
	DelayPenalty float64
	Topology     Topology
	// HAT scores the blank with a sigmoid, and the labels with a softmax that leaves it out.
	HAT bool

	// Durations selects the token-and-duration (TDT) loss: the last len(Durations)
	// entries of a row are a second softmax, over how many frames a token advances.
	Durations []int
	// BigBlankDurations selects the multi-blank loss: entry Blank-1-i is a blank
	// that advances BigBlankDurations[i] frames.
	BigBlankDurations []int
	// Sigma is subtracted from each arc of a TDT or multi-blank lattice.
	Sigma float64
	// Omega is the probability that a TDT call computes the regular loss of the tokens instead.
	Omega float64
	// Seed decides the draw for Omega and a joiner's dropout. Change it for each step,
	// and keep it between Forward and Backward.
	Seed uint64

	// Threads is the most goroutines that work on a call on the CPU; 0 means GOMAXPROCS.
	Threads int
	// Stream is the CUstream or hipStream_t that a call on a GPU is queued on; 0 is the default stream.
	Stream uintptr
}

func (o *Options) scalars() backend.Scalars {
	s := backend.Scalars{Sigma: o.Sigma, DelayPenalty: o.DelayPenalty, FastEmit: o.FastEmit, Clamp: o.Clamp}
	if o.Clamp <= 0 {
		s.Clamp = math.Inf(1)
	}
	return s
}

// check refuses the values and combinations that are wrong for any batch.
func (o *Options) check() error {
	tdt, multiBlank := len(o.Durations) > 0, len(o.BigBlankDurations) > 0
	switch {
	case o.Reduction < None || o.Reduction > MeanVolume:
		return invalidf("reduction is %d, which is not none, sum, mean or mean_volume", o.Reduction)
	case o.Topology < Regular || o.Topology > Constrained:
		return invalidf("rnnt_type is %d, which is not regular, modified or constrained", o.Topology)
	case math.IsNaN(o.Clamp):
		return invalidf("clamp is NaN: it must be a positive limit, or at most 0 for none")
	case !finite(o.FastEmit) || o.FastEmit < 0:
		return invalidf("fastemit_lambda is %v: it must be finite and at least 0", o.FastEmit)
	case !finite(o.DelayPenalty):
		return invalidf("delay_penalty is %v: it must be finite", o.DelayPenalty)
	case !finite(o.Sigma):
		return invalidf("sigma is %v: it must be finite", o.Sigma)
	case !probability(o.Omega):
		return invalidf("omega is %v: it must be from 0 to 1", o.Omega)
	case o.Threads < 0:
		return invalidf("threads is %d: it must be at least 0", o.Threads)
	case o.Sigma != 0 && !tdt && !multiBlank:
		return invalidf("sigma needs durations or big_blank_durations: in any other lattice it favours no path")
	case o.Omega != 0 && !tdt:
		return invalidf("omega needs durations: it chooses between the TDT loss and the regular one")
	case tdt && multiBlank:
		return invalidf("durations and big_blank_durations cannot be combined: a TDT blank already has durations")
	case tdt && o.Topology != Regular:
		return invalidf("durations need rnnt_type regular, since they decide where a label leads: for one label a frame at most, leave 0 out of them")
	case o.HAT && multiBlank:
		return invalidf("hat and big_blank_durations cannot be combined: hat's sigmoid scores a single blank")
	case o.HAT && o.LogProbs:
		return invalidf("hat needs fused_log_softmax: it normalises logits, and the input is log-probabilities")
	case tdt && slices.Max(o.Durations) == 0:
		return invalidf("durations is %v: a blank needs a duration above 0", o.Durations)
	}
	if err := checkDurations("durations", o.Durations, 0); err != nil {
		return err
	}
	return checkDurations("big_blank_durations", o.BigBlankDurations, 2)
}

func checkDurations(name string, durations []int, minimum int) error {
	if len(durations) > backend.MaxDurations {
		return invalidf("%s has %d entries; the limit is %d", name, len(durations), backend.MaxDurations)
	}
	for i, d := range durations {
		if d < minimum || d > backend.MaxDuration {
			return invalidf("%s[%d] is %d: it must be from %d to %d", name, i, d, minimum, backend.MaxDuration)
		}
		if slices.Contains(durations[:i], d) {
			return invalidf("%s is %v, which repeats %d", name, durations, d)
		}
	}
	return nil
}

func finite(x float64) bool      { return math.Abs(x) <= math.MaxFloat64 }
func probability(x float64) bool { return 0 <= x && x <= 1 }

package backend

import "math"

// Activation is a joiner's nonlinearity. The values are those of rnnt.h.
type Activation int32

// The activations, as PyTorch defines them.
const (
	Tanh Activation = iota
	ReLU
	Sigmoid
	GELU
	GELUTanh
	SiLU
	LeakyReLU
	Identity
)

// ActivationNames has each Activation's name in Python and in messages.
var ActivationNames = [...]string{
	Tanh: "tanh", ReLU: "relu", Sigmoid: "sigmoid", GELU: "gelu", GELUTanh: "gelu_tanh",
	SiLU: "silu", LeakyReLU: "leaky_relu", Identity: "identity",
}

// A Joiner stands for the logits
//
//	Weight · dropout(activation(Encoder[b, t] + Predictor[b, u])) + Bias
//
// with every array in the Problem's DType.
type Joiner struct {
	Hidden     int
	Encoder    Mem // (Batch, Frames, Hidden)
	Predictor  Mem // (Batch, Columns, Hidden)
	Weight     Mem // (Vocab, Hidden)
	Bias       Mem // (Vocab), or absent
	Activation Activation
	// NegativeSlope is LeakyReLU's slope below 0. It is 0 for any other activation.
	NegativeSlope float64
	Dropout       Dropout
	// RefineAbove is the occupancy from which the forward pass must compute a cell's whole row.
	// It may leave any other cell with upper bounds for scores. 0 computes every cell.
	RefineAbove float64
	// SkipBelow is the occupancy under which Backward may leave a cell out; 0 keeps all.
	SkipBelow float64
	// CountsBounds has the Posteriors of a stored lattice count the paths through cells that have only bounds, as Backward does.
	CountsBounds bool
	// Budget is the bytes that tiles may take, or 0 for the backend's choice.
	// A backend takes more only if its smallest tile does not fit.
	Budget int
	TF32   bool
	Report Report
}

// A Report is what Forward, Align and Posteriors write about the cells that they left with bounds.
// Each array is (Batch), and may be absent.
type Report struct {
	Cells    Mem // int64: the valid cells, within Ranges if there are any, or 0 with a Fault
	Computed Mem // int64: those whose whole row was computed
	// ErrorBound has the costs' type. It is -log(1 - d), d being the summed occupancy of the other
	// cells. It is 0 in Align, and for an utterance with no path, a Fault or a NaN cost.
	ErrorBound Mem
}

// Dropout is a mask that is a function of the position, so that it is never
// stored and is the same on every device. kernels/activations.cuh has its twin.
type Dropout struct {
	Key uint64
	// Mask applies to every hidden unit. Unit AdapterFrom + h shares the random bits of unit h.
	Mask
	// Adapter also applies to the units from AdapterFrom on, each with random bits of its own.
	Adapter Mask
	// AdapterFrom is half the hidden size if the second half is an adapter's copy of the first, and otherwise all of it.
	AdapterFrom int
}

// A Mask drops hidden activations with one probability.
type Mask struct {
	Below uint32  // an activation is dropped if its 16 random bits are less; 0 keeps all
	Scale float64 // multiplies the activations that are kept
}

// newMask rounds the probability p to a multiple of 2^-16.
func newMask(p float64) Mask {
	m := Mask{Below: uint32(math.Round(p * (1 << 16)))}
	if m.Below < 1<<16 {
		m.Scale = 1 / (1 - float64(m.Below)/(1<<16))
	}
	return m
}

// NewDropout describes the dropout of a joiner with the given hidden size, which is even if adapter is above 0.
func NewDropout(p, adapter float64, hidden int, seed uint64) Dropout {
	d := Dropout{Mask: newMask(p), Adapter: newMask(adapter), AdapterFrom: hidden}
	if adapter > 0 {
		d.AdapterFrom = hidden / 2
	}
	if d.Active() {
		d.Key = Mix(seed)
	}
	return d
}

// Active reports whether any activation can be dropped.
func (d Dropout) Active() bool { return d.Below > 0 || d.Adapter.Below > 0 }

// Row is the key of a cell, given by its index in the padded (Batch, Frames, Columns).
func (d Dropout) Row(cell int) uint32 {
	return mix32(mix32(uint32(cell)+uint32(d.Key)) ^ uint32(d.Key>>32))
}

// Keeps reports whether the random bits of unit h of a row let it survive. Two neighbours share one hash.
func (m Mask) Keeps(row uint32, h int) bool {
	return mix32(RowFrom(row, h&^1))>>(16*(h&1))&0xffff >= m.Below
}

// RowFrom returns the key under which unit 0 has the random bits of a row's unit h, which is even.
func RowFrom(row uint32, h int) uint32 { return row + uint32(h>>1)*0x9e3779b9 }

// mix32 is the finaliser of MurmurHash3.
func mix32(x uint32) uint32 {
	x = (x ^ x>>16) * 0x85ebca6b
	x = (x ^ x>>13) * 0xc2b2ae35
	return x ^ x>>16
}

// Before it makes bounds, a backend probes ProbeCells cells of an utterance, each with ProbeTokens logits.
const ProbeCells, ProbeTokens = 8, 16

// ProbeToken is the k-th of the tokens that are sampled in a probed cell.
func ProbeToken(cell, k, tokens int) int {
	return int(mix32(uint32(cell*ProbeTokens+k)) % uint32(tokens))
}

package conformance

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// A problem is the input of a call, in plain numbers that a case may edit.
type problem struct {
	dtype, indexType          rnnt.DType
	maxFrames, columns, vocab int
	frames, labels            []int
	width                     int // of targets
	targets, windows          []int
	logits                    []float64
	joiner                    *joiner
	options                   rnnt.Options
	upstream                  []float64 // nil for ones
	layout

	shift, gradShift  int             // misalignment, in elements
	faulty            map[int]bool    // utterances that validation would refuse
	tokensOnly        bool            // omega chooses the regular loss
	reports           bool            // a joiner's report is asked for
	sparse            bool            // at most half the cells may be computed
	testing           backend.Testing // how a joiner treats the batch
	sectionSize, band int             // if above 0, a joiner's lattices are cut into sections
	logitScale        float64         // of a joiner's logits, whose rounding errors grow with them
	solutions         map[int]solved
	rng               *rand.Rand
}

type joiner struct {
	rnnt.Joiner                      // its options; not its tensors
	hidden                           int
	encoder, predictor, weight, bias []float64
	unwanted                         [4]bool // gradients, in the order above
}

// A shape gives each utterance's lengths, and how far the tensors are padded beyond the longest.
type shape struct {
	frames, labels []int
	vocab, pad     int
}

// ragged is a small batch with every kind of padding.
func ragged(vocab int) shape {
	return shape{frames: []int{7, 4, 6}, labels: []int{2, 4, 0}, vocab: vocab}
}

// tiny is the smallest batch that has two utterances, padding, and a choice of paths.
func tiny(vocab int) shape { return shape{frames: []int{3, 5}, labels: []int{2, 1}, vocab: vocab} }

// generate draws normal logits and uniform labels. Padding holds NaN and -100.
func generate(seed uint64, dtype rnnt.DType, s shape, o rnnt.Options) *problem {
	p := &problem{
		dtype: dtype, indexType: rnnt.I32, options: o, rng: rand.New(rand.NewPCG(seed, 0)),
		solutions: map[int]solved{}, testing: backend.Testing{ForceBounds: true},
		frames: s.frames, labels: s.labels,
		maxFrames: slices.Max(s.frames) + s.pad, columns: slices.Max(s.labels) + 1 + s.pad, vocab: s.vocab + len(o.Durations),
	}
	p.width = p.columns - 1
	p.targets = slices.Repeat([]int{-100}, p.batch()*p.width)
	for b, n := range p.labels {
		for u := range n {
			y := p.rng.IntN(s.vocab - 1 - len(o.BigBlankDurations))
			if y >= p.blank()-len(o.BigBlankDurations) {
				y += 1 + len(o.BigBlankDurations)
			}
			p.targets[b*p.width+u] = y
		}
	}
	p.logits = slices.Repeat([]float64{nan}, p.batch()*p.maxFrames*p.columns*p.vocab)
	p.eachRow(func(_, _, _ int, row []float64) { p.fill(row, 1) })
	return p
}

func (p *problem) fill(values []float64, scale float64) {
	for i := range values {
		values[i] = scale * p.rng.NormFloat64()
	}
}

func (p *problem) context() context.Context {
	return backend.WithTesting(context.Background(), p.testing)
}

func (p *problem) batch() int  { return len(p.frames) }
func (p *problem) tokens() int { return p.vocab - len(p.options.Durations) }
func (p *problem) blank() int  { return (p.options.Blank + p.tokens()) % p.tokens() }

func (p *problem) cell(b, t, u int) int { return (b*p.maxFrames+t)*p.columns + u }

func (p *problem) row(b, t, u int) []float64 { return p.logits[p.cell(b, t, u)*p.vocab:][:p.vocab] }

func (p *problem) eachRow(visit func(b, t, u int, row []float64)) {
	for b := range p.batch() {
		for t := range p.frames[b] {
			for u := range p.labels[b] + 1 {
				visit(b, t, u, p.row(b, t, u))
			}
		}
	}
}

// with edits p and returns it.
func (p *problem) with(edit func(*problem)) *problem {
	edit(p)
	return p
}

// withWidth gives targets another width.
func (p *problem) withWidth(width int) *problem {
	targets := slices.Repeat([]int{-100}, p.batch()*width)
	for b, n := range p.labels {
		copy(targets[b*width:], p.targets[b*p.width:][:n])
	}
	p.targets, p.width = targets, width
	return p
}

// withWindows lets each label be emitted within slack frames of an even pace. Padding holds bad windows.
func (p *problem) withWindows(slack int) *problem {
	p.windows = slices.Repeat([]int{1, -1}, len(p.targets))
	for b, n := range p.labels {
		for u := range n {
			centre := u * p.frames[b] / n
			copy(p.windows[2*(b*p.width+u):], []int{centre - slack, centre + slack})
		}
	}
	return p
}

// withJoiner replaces the logits.
func (p *problem) withJoiner(hidden int, options rnnt.Joiner) *problem {
	j := &joiner{Joiner: options, hidden: hidden, weight: make([]float64, p.vocab*hidden), bias: make([]float64, p.vocab)}
	j.encoder = slices.Repeat([]float64{nan}, p.batch()*p.maxFrames*hidden)
	j.predictor = slices.Repeat([]float64{nan}, p.batch()*p.columns*hidden)
	for b := range p.batch() {
		p.fill(j.encoder[b*p.maxFrames*hidden:][:p.frames[b]*hidden], 0.7)
		p.fill(j.predictor[b*p.columns*hidden:][:(p.labels[b]+1)*hidden], 0.7)
	}
	p.fill(j.weight, 1/(1+float64(hidden)/8))
	p.fill(j.bias, 0.3)
	if p.dtype == rnnt.F64 && j.SkipThreshold == nil {
		j.SkipThreshold = new(0.0)
	}
	p.joiner, p.logits, p.logitScale = j, nil, 1
	return p
}

// upload puts the inputs on the arena's device.
func (p *problem) upload(a *arena) rnnt.Batch {
	ints := func(name string, values []int, shape ...int) rnnt.Tensor {
		return a.input(name, p.indexType, encode(p.indexType, values), p.shift, shape...)
	}
	floats := func(name string, values []float64, shape ...int) rnnt.Tensor {
		return a.input(name, p.dtype, encode(p.dtype, values), p.shift, shape...)
	}
	b := rnnt.Batch{
		LogitLengths:  ints("logit_lengths", p.frames, p.batch()),
		TargetLengths: ints("target_lengths", p.labels, p.batch()),
	}
	if p.windows != nil {
		b.Windows = ints("windows", p.windows, p.batch(), p.width, 2)
	}
	if p.scores {
		b.BlankScores, b.LabelScores = p.uploadScores(a, 0), p.uploadScores(a, 1)
		return b
	}
	b.Targets = ints("targets", p.targets, p.batch(), p.width)
	if p.ranges != nil {
		b.Ranges = ints("ranges", p.ranges, p.batch(), p.maxFrames, p.rangeWidth)
	}
	j := p.joiner
	if j == nil {
		b.Logits = p.uploadLogits(a)
		return b
	}
	b.Joiner = new(j.Joiner)
	backend.ForceSections(b.Joiner, p.sectionSize, p.band)
	b.Joiner.Encoder = floats("encoder_out", j.encoder, p.batch(), p.maxFrames, j.hidden)
	b.Joiner.Predictor = floats("predictor_out", j.predictor, p.batch(), p.columns, j.hidden)
	b.Joiner.Weight = floats("weight", j.weight, p.vocab, j.hidden)
	if j.bias != nil {
		b.Joiner.Bias = floats("bias", j.bias, p.vocab)
	}
	return b
}

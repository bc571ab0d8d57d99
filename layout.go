package rnnt

import (
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
)

// The dimensions of the logits in each layout, for messages.
var logitDimensions = [...]string{backend.Padded: "(B, T, U+1, V)", backend.Packed: "(N, V)", backend.Ranged: "(B, T, S, V)"}

// rows checks the tensors that the lattice's scores come from, and the targets. They decide its shape.
func (c *call) rows(b *Batch, o *Options) {
	if !b.BlankScores.absent() || !b.LabelScores.absent() {
		c.scores(b)
		return
	}
	if !b.Ranges.absent() {
		c.Layout = backend.Ranged
	} else if b.Logits.rank == 2 {
		c.Layout = backend.Packed
	}
	switch {
	case b.Joiner == nil:
		c.logits(b.Logits)
	case b.Logits.absent():
		c.joiner(b.Joiner, o)
		c.chooseSections(b.Joiner, o)
		c.limit("the logits' shape", logitDimensions[backend.Padded], c.Batch, c.Frames, c.Columns, c.Vocab)
	default:
		c.fail("the batch has both logits and a joiner: give one")
	}

	c.Targets, c.TargetWidth = c.ints("targets", b.Targets, "(B, U)", c.Batch, anySize), b.Targets.dims[1]
	if c.TargetWidth > backend.MaxCells {
		c.fail("targets has %d columns; the limit is %d", c.TargetWidth, backend.MaxCells)
	}
	switch c.Layout {
	case backend.Packed:
		c.Batch, c.Columns = b.Targets.dims[0], c.TargetWidth+1
		c.limit("the lattice's shape", "(B, U+1)", c.Batch, c.Columns)
	case backend.Ranged:
		c.ranges(b)
	}
}

func init() {
	backend.ForceSections = func(joiner any, size, band int) { joiner.(*Joiner).forced = backend.Sectioning{Size: size, Band: band} }
}

// chooseSections decides whether a joiner's lattices are too long to be stored. Sections hold only the cells that matter,
// so they are not for a call that wants every cell.
func (c *call) chooseSections(j *Joiner, o *Options) {
	s := j.forced
	if float64(c.Frames)*float64(c.Columns) >= backend.MinSectionedCells {
		s = backend.Sectioning{Size: backend.SectionSize, Band: backend.MaxBand}
	}
	s.Band, s.OverlapColumns = min(s.Band, c.Columns), 1
	s.OverlapFrames = slices.Max(slices.Concat([]int{1}, o.Durations, o.BigBlankDurations))
	if o.Topology == Constrained {
		s.OverlapColumns = 2
	}
	if s.OverlapFrames <= min(backend.MaxSectionedReach, s.Size/2) && c.Joiner.RefineAbove > 0 {
		c.Sectioning = s
	}
}

func (c *call) logits(t Tensor) {
	dimensions, shape := logitDimensions[c.Layout], []int{anySize, anySize, anySize, anySize}
	switch c.Layout {
	case backend.Packed:
		c.Batch, c.Rows, c.Frames, c.Vocab, shape = anySize, t.dims[0], t.dims[0], t.dims[1], shape[:2]
	case backend.Ranged:
		c.Batch, c.Frames, c.RangeWidth, c.Vocab = t.dims[0], t.dims[1], t.dims[2], t.dims[3]
	default:
		c.Batch, c.Frames, c.Columns, c.Vocab = t.dims[0], t.dims[1], t.dims[2], t.dims[3]
	}
	c.givenLogits, c.DType, c.Strides = t, backend.DType(t.dtype), c.ContiguousStrides()
	strided := t.strided
	t.strided = false // this argument alone may be
	c.Logits = c.input("logits", t, floatTypes, dimensions, shape...)
	c.limit("the logits' shape", dimensions, t.dims[:len(shape)]...)
	if strided {
		copy(c.Strides[4-len(shape):], t.strides[:len(shape)-1])
	}
}

func (c *call) ranges(b *Batch) {
	if c.Joiner == nil {
		c.Columns = c.TargetWidth + 1
		c.limit("the lattice's shape", "(B, T, U+1)", c.Batch, c.Frames, c.Columns)
	} else {
		c.RangeWidth, c.Joiner.RefineAbove = b.Ranges.dims[2], 0
		if c.Sectioned() {
			c.Sectioning.Band = c.RangeWidth
		}
	}
	c.Ranges = c.ints("ranges", b.Ranges, "(B, T, S)", c.Batch, c.Frames, c.RangeWidth)
	c.limit("the ranges' shape", "(B, T, S)", c.Batch, c.Frames, c.RangeWidth)
}

func (c *call) scores(b *Batch) {
	if !b.Logits.absent() || b.Joiner != nil || !b.Targets.absent() || !b.Ranges.absent() {
		c.fail("the batch has scores, so it takes no logits, joiner, targets or ranges")
	}
	t := b.BlankScores
	c.Layout, c.DType = backend.Scores, backend.DType(t.dtype)
	c.Batch, c.Frames, c.Columns, c.TargetWidth = t.dims[0], t.dims[1], t.dims[2], t.dims[2]-1
	c.BlankScores = c.input("blank_scores", t, floatTypes, "(B, T, U+1)", anySize, anySize, anySize)
	c.limit("blank_scores' shape", "(B, T, U+1)", c.Batch, c.Frames, c.Columns)
	c.LabelScores = c.input("label_scores", b.LabelScores, []DType{t.dtype}, "(B, T, U)", c.Batch, c.Frames, c.TargetWidth)
}

// limit refuses a shape that is empty or too large. If dimensions ends in V, that size is the vocabulary's.
func (c *call) limit(name, dimensions string, shape ...int) {
	cells, sizes, most := 1.0, shape, backend.MaxCells
	if c.Sectioned() {
		most = backend.MaxSectionedCells
	}
	if dimensions[len(dimensions)-2] == 'V' {
		sizes = shape[:len(shape)-1]
	}
	for _, n := range sizes {
		cells *= float64(n)
	}
	switch {
	case c.err != nil:
	case slices.Min(shape) < 1:
		c.fail("%s %s is %s: every size must be at least 1", name, dimensions, formatShape(shape))
	case cells > float64(most):
		c.fail("%s %s is %s, which overflows the limit of %d cells", name, dimensions, formatShape(shape), most)
	case c.Sectioned() && (c.RowCount() > backend.MaxCells || c.Batch*c.Columns > backend.MaxCells/backend.MaxBand):
		c.fail("%s %s is %s: lattices this long are limited to %d frames, and as many labels, in a batch",
			name, dimensions, formatShape(shape), backend.MaxCells/backend.MaxBand)
	case c.Vocab > backend.MaxVocab:
		c.fail("%s is %s: V is over the limit of %d", name, formatShape(shape), backend.MaxVocab)
	}
}

// logitsGradient checks the gradient of the logits, which may be the logits themselves.
func (c *call) logitsGradient(t Tensor) backend.Mem {
	const name = "the gradient of logits"
	if c.err != nil || t.flaw != "" || !t.sameView(c.givenLogits) {
		return c.output(name, t, DType(c.DType), logitDimensions[c.Layout], c.givenLogits.dims[:c.givenLogits.rank]...)
	}
	if !rowsApart(c.RowShape(), c.Strides, c.Vocab) {
		c.fail("logits has shape %s and strides %s, so its rows may overlap: the gradient cannot be written in place",
			formatShape(t.Shape()), formatShape(t.strides[:t.rank]))
	}
	c.apart(name, t, c.seen[1:]) // the first is the logits
	return c.Logits
}

// cellOutput checks an output that has a number for each cell.
func (c *call) cellOutput(name string, t Tensor) backend.Mem {
	if c.Layout == backend.Packed {
		return c.output(name, t, c.costType(), "(N)", c.Rows)
	}
	if c.err == nil && c.Cells() > backend.MaxCells {
		c.fail("the posteriors of %d cells are over the limit of %d", c.Cells(), backend.MaxCells)
	}
	return c.output(name, t, c.costType(), "(B, T, U+1)", c.Batch, c.Frames, c.Columns)
}

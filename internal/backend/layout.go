package backend

// Layout says which cell of the lattice each row of the input belongs to.
type Layout int32

const (
	// Padded has a row for every cell: logits (Batch, Frames, Columns, Vocab), or a Joiner.
	Padded Layout = iota
	// Packed has a row for every valid cell, utterance by utterance and frame by frame: logits (Rows, Vocab).
	// Columns is TargetWidth+1. Frames is Rows, a mere limit, so the host need not know the longest utterance.
	Packed
	// Ranged has a row for each column that Ranges lists: logits (Batch, Frames, RangeWidth, Vocab), with
	// Columns = TargetWidth+1, or a Joiner, which computes them all. Other cells have no arcs.
	Ranged
	// Scores has no rows, targets or vocabulary. BlankScores and LabelScores score Arcs[0] and Arcs[1].
	Scores
)

// Cells counts the cells of the padded batch, or of packed logits. A plane of State has room for them, unless it is in sections.
func (p *Problem) Cells() int {
	if p.Layout == Packed {
		return p.Rows
	}
	return p.Batch * p.Frames * p.Columns
}

// RowShape is the logits' shape without the vocabulary, in the dimensions that Strides describes.
func (p *Problem) RowShape() [3]int {
	switch p.Layout {
	case Packed:
		return [3]int{1, 1, p.Rows}
	case Ranged:
		return [3]int{p.Batch, p.Frames, p.RangeWidth}
	}
	if p.Sectioned() {
		return [3]int{p.Batch, p.Frames, p.Sectioning.Band}
	}
	return [3]int{p.Batch, p.Frames, p.Columns}
}

// RowCount counts the rows of the logits, padding included, or the most that a joiner could compute.
func (p *Problem) RowCount() int {
	if p.Layout == Scores {
		return 0
	}
	shape := p.RowShape()
	return shape[0] * shape[1] * shape[2]
}

// ContiguousStrides are the Strides of logits that have no gaps, and of a gradient that is not in place.
func (p *Problem) ContiguousStrides() [3]int {
	shape := p.RowShape()
	return [3]int{shape[1] * shape[2] * p.Vocab, shape[2] * p.Vocab, p.Vocab}
}

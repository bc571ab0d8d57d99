package backend

// FaultKind is what is wrong with an utterance.
type FaultKind int32

// The kinds of fault, in the order in which they are looked for, except that BadRowCount comes before BadLabel.
const (
	NoFault FaultKind = iota
	BadFrameCount
	BadLabelCount
	BadLabel
	BadWindow
	// BadRowCount is Packed utterance 0's, if every length is in range but the cells, whose count is Value, are
	// not Rows. Without validation, that or any bad length makes every utterance faulty.
	BadRowCount
	// BadRange is a valid frame whose columns are not consecutive, or do not start from 0 to Columns-1.
	BadRange
	// The others are where a Divergence's teacher is not as the student. Value is the student's, and Last the teacher's.
	// Lengths that differ come before any other fault.
	OtherFrameCount
	OtherLabelCount
	FewerTargets // the teacher's targets are too narrow for the labels
	OtherLabel
	TeachersWindow // a BadWindow
)

// A Fault is the first bad value among an utterance's lengths, labels,
// windows and ranges. The check kernel writes this same layout.
type Fault struct {
	Kind     FaultKind
	Position int32 // of the label, or a range's frame
	Value    int64
	Last     int64 // a window's last frame; Value is its first. Or the place of the column Value in its range
}

// Check finds the Fault of utterance b in host memory.
func (p *Problem) Check(b int) Fault {
	f := p.checkLengths(b)
	if p.Layout == Packed && b == 0 {
		if cells, known := p.ValidCells(); known && cells != int64(p.Rows) {
			return Fault{Kind: BadRowCount, Value: cells}
		}
	}
	if f.Kind == NoFault {
		f = p.checkLabels(b)
	}
	if f.Kind == NoFault && p.Layout == Ranged {
		f = p.checkRanges(b)
	}
	return f
}

// ValidCells sums T (U+1) over the lengths in host memory. It is not known if one is out of range.
func (p *Problem) ValidCells() (cells int64, known bool) {
	for b := range p.Batch {
		if p.checkLengths(b).Kind != NoFault {
			return 0, false
		}
		cells += p.LogitLengths.At(b) * (p.TargetLengths.At(b) + 1)
	}
	return cells, true
}

func (p *Problem) checkLengths(b int) Fault {
	if n := p.LogitLengths.At(b); n < 1 || n > int64(p.Frames) {
		return Fault{Kind: BadFrameCount, Value: n}
	}
	labels := p.TargetLengths.At(b)
	if labels < 0 || labels > int64(p.MaxLabels()) {
		return Fault{Kind: BadLabelCount, Value: labels}
	}
	return Fault{}
}

func (p *Problem) checkLabels(b int) Fault {
	for u := range int(p.TargetLengths.At(b)) {
		i := b*p.TargetWidth + u
		if p.Layout != Scores {
			if y := p.Targets.At(i); y < 0 || y >= int64(p.Tokens) || p.isBlank(y) {
				return Fault{Kind: BadLabel, Position: int32(u), Value: y}
			}
		}
		if p.Windows.Absent() {
			continue
		}
		if first, last := p.Windows.At(2*i), p.Windows.At(2*i+1); first > last {
			return Fault{Kind: BadWindow, Position: int32(u), Value: first, Last: last}
		}
	}
	return Fault{}
}

func (p *Problem) checkRanges(b int) Fault {
	for t := range int(p.LogitLengths.At(b)) {
		first := (b*p.Frames + t) * p.RangeWidth
		start := p.Ranges.At(first)
		for s := range p.RangeWidth {
			if u := p.Ranges.At(first + s); start < 0 || start >= int64(p.Columns) || u != start+int64(s) {
				return Fault{Kind: BadRange, Position: int32(t), Value: u, Last: int64(s)}
			}
		}
	}
	return Fault{}
}

func (p *Problem) isBlank(y int64) bool {
	return int64(p.Blank-p.BigBlanks) <= y && y <= int64(p.Blank)
}

// Explain words a Fault of utterance b, and returns nil for NoFault.
func (p *Problem) Explain(b int, f Fault) error {
	switch {
	case f.Kind == NoFault:
		return nil
	case f.Kind == OtherFrameCount:
		return Invalidf("the student and the teacher differ in logit_lengths[%d]: %d and %d", b, f.Value, f.Last)
	case f.Kind == OtherLabelCount:
		return Invalidf("the student and the teacher differ in target_lengths[%d]: %d and %d", b, f.Value, f.Last)
	case f.Kind == FewerTargets:
		return Invalidf("target_lengths[%d] is %d, but the teacher's targets has %d columns", b, f.Value, f.Last)
	case f.Kind == OtherLabel:
		return Invalidf("the student and the teacher differ in targets[%d, %d]: %d and %d", b, f.Position, f.Value, f.Last)
	case f.Kind == TeachersWindow:
		f.Kind = BadWindow
		return OfTeacher(p.Explain(b, f))
	case f.Kind == BadFrameCount:
		return Invalidf("logit_lengths[%d] is %d: utterance %[1]d must have from 1 to %[3]d frames", b, f.Value, p.Frames)
	case f.Kind == BadRowCount:
		return Invalidf("logits has %d rows, but packed logits must have %d: the sum of logit_lengths x (target_lengths + 1)", p.Rows, f.Value)
	case f.Kind == BadRange && f.Last == 0:
		return Invalidf("ranges[%d, %d, 0] is %d: a range of utterance %[1]d must start at a column from 0 to %[4]d", b, f.Position, f.Value, p.Columns-1)
	case f.Kind == BadRange:
		return Invalidf("ranges[%d, %d, %d] is %d: a range of utterance %[1]d must have consecutive columns", b, f.Position, f.Last, f.Value)
	case f.Kind == BadLabelCount && p.Layout == Scores:
		return Invalidf("target_lengths[%d] is %d: utterance %[1]d must have from 0 to %[3]d labels, the width of label_scores", b, f.Value, p.MaxLabels())
	case f.Kind == BadLabelCount:
		return Invalidf("target_lengths[%d] is %d: utterance %[1]d must have from 0 to %[3]d labels (the lattice has U+1 = %d columns, and targets has %d)",
			b, f.Value, p.MaxLabels(), p.Columns, p.TargetWidth)
	case f.Kind == BadWindow:
		return Invalidf("windows[%d, %d] is (%d, %d): a window of utterance %[1]d ends before it starts", b, f.Position, f.Value, f.Last)
	case f.Value == int64(p.Blank):
		return Invalidf("targets[%d, %d] is %d: a label of utterance %[1]d equals the blank, %[3]d", b, f.Position, f.Value)
	case p.isBlank(f.Value):
		return Invalidf("targets[%d, %d] is %d: a label of utterance %[1]d is one of the big blanks, %[4]d to %d",
			b, f.Position, f.Value, p.Blank-p.BigBlanks, p.Blank-1)
	}
	return Invalidf("targets[%d, %d] is %d: a label of utterance %[1]d is outside the vocabulary of %[4]d, 0 to %d",
		b, f.Position, f.Value, p.Tokens, p.Tokens-1)
}

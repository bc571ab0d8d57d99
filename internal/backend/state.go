package backend

// The bytes that State gives its header, and each utterance's record.
const (
	HeaderBytes    = 64
	UtteranceBytes = 32
)

// StateLayout is where each part of State starts, in bytes, on every device. A plane has room for
// a value for each cell of the padded batch, utterance by utterance; if Packed, an utterance's part
// starts at its first row. The order of an utterance's cells,
// and what the header and the records hold, are each backend's own.
//
// Lattices in sections have no planes. Alpha and Beta then hold each utterance's CutCells, and
// Normalizers has four numbers for each row, from which the backend can score its cell again.
type StateLayout struct {
	Header, Utterances int
	Scores             int // Planes planes of float64, one for each arc
	Alpha, Beta        int // a plane of float64 each
	Normalizers        int // two of the wide type for each of RowCount rows: its maximum and sum
	Computed           int // with a Joiner or Ranges, two int32 a frame: the columns whose whole rows Forward computed
	Places             int // in sections, two int32 a frame: its run of rows in Normalizers
	Labels             int // (Batch, Columns) of int32

	// Bytes is the size of State. python/gornnt repeats it as a formula, which torch.compile needs.
	Bytes int
}

// StateLayout lays out p's State. Every part but the last is aligned to 8 bytes.
func (p *Problem) StateLayout() (l StateLayout) {
	take := func(bytes int) int {
		l.Bytes += bytes
		return l.Bytes - bytes
	}
	l.Header, l.Utterances = take(HeaderBytes), take(UtteranceBytes*p.Batch)
	if p.Sectioned() {
		_, cuts := p.CutCells()
		l.Alpha, l.Beta = take(8*p.Batch*cuts), take(8*p.Batch*cuts)
		l.Normalizers, l.Places = take(4*p.DType.Wide().Size()*p.RowCount()), take(8*p.Batch*p.Frames)
	} else if !p.NoLattice {
		l.Scores, l.Alpha, l.Beta = take(8*p.Planes*p.Cells()), take(8*p.Cells()), take(8*p.Cells())
		l.Normalizers = take(2 * p.DType.Wide().Size() * p.RowCount())
	}
	if p.Joiner != nil || p.Layout == Ranged {
		l.Computed = take(8 * p.Batch * p.Frames)
	}
	l.Labels = take(4 * p.Batch * p.Columns)
	return l
}

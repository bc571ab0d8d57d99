package backend

import "math"

// A joiner's long lattices are not stored. They are cut into square sections, which overlap by as much as an arc spans,
// and State keeps alpha and beta only in those overlaps, the cuts. From the cuts along its edges, any section
// can be computed again by itself. kernels/sections.cuh has the twin of this geometry.
//
//	         column 0   1   2
//	        +-------+-+-----+-+---+
//	row 0   |       | |     | |   |     alpha is given where a section overlaps those before it,
//	        +-------+-+-----+-+---+     and beta where it overlaps those after it
//	        +-------+-+-----+-+---+
//	row 1   |       | |     | |   |
//	        +-------+-+-----+-+---+

// Limits on lattices in sections. python/gornnt repeats the first four in its formula for the size of State.
const (
	// MinSectionedCells is the padded size from which an utterance's lattice is cut into sections.
	MinSectionedCells = 1 << 24
	// SectionSize is the frames and the columns of a section.
	SectionSize = 256
	// MaxBand is the most cells that can have their rows computed, in an average frame of the padded lattice.
	MaxBand = 1024
	// MaxSectionedReach is the most frames that an arc may advance. With longer arcs the whole lattice is stored.
	MaxSectionedReach = 16
	// MaxSectionedCells limits the padded batch.
	MaxSectionedCells = 1 << 37
)

// Sectioning says how lattices are cut. The zero value stands for lattices that are stored whole.
type Sectioning struct {
	Size int // a power of two
	// State has room for this many computed cells a frame. Each frame has a run of those places, in which column u is at u modulo
	// the run's length. If a frame outgrows its run, the utterance's room is shared out anew, and its rows are computed again.
	Band int
	// The overlaps. A constrained label also pays for the next column's blank, so that lattice needs two columns.
	OverlapFrames, OverlapColumns int
}

// Sectioned reports whether p's lattices are cut into sections.
func (p *Problem) Sectioned() bool { return p.Sectioning.Size > 0 }

// ForceSections makes an *rnnt.Joiner cut its lattices into sections of that size, however short they are, with room for
// band computed cells a frame. It is for the conformance suite. Package rnnt sets it.
var ForceSections func(joiner any, size, band int)

// A Section names one square of an utterance's lattice. The kernels have it in this same layout.
type Section struct {
	Utterance, Row, Column int32
	Directions             Directions // those that the lattice pass computes in it
}

// Directions is a set of the two passes over a lattice.
type Directions int32

// The directions.
const (
	Alpha Directions = 1 << iota
	Beta
)

// An Axis is one dimension of an utterance's lattice, as it is cut.
type Axis struct{ Length, Size, Overlap int }

// FrameAxis describes that many frames.
func (s Sectioning) FrameAxis(frames int) Axis { return Axis{frames, s.Size, s.OverlapFrames} }

// ColumnAxis describes that many columns.
func (s Sectioning) ColumnAxis(columns int) Axis { return Axis{columns, s.Size, s.OverlapColumns} }

// Count is the number of sections along the axis. The last is longer than the overlap, unless it is the only one.
func (a Axis) Count() int { return max(a.Length-a.Overlap-1, 0)/(a.Size-a.Overlap) + 1 }

// Extent returns where section i starts and ends.
func (a Axis) Extent(i int) (first, end int) {
	first = i * (a.Size - a.Overlap)
	return first, min(first+a.Size, a.Length)
}

// cutLines is at least the number of frames or columns that lie in the cuts.
func (a Axis) cutLines() int { return a.Length / (a.Size - a.Overlap) * a.Overlap }

// CutCells is the room that State has for one utterance's alpha, and again for its beta. First come the
// frames in the cuts between rows, each of Columns cells, and then the columns in the other cuts, each of Frames cells.
func (p *Problem) CutCells() (betweenRows, all int) {
	betweenRows = p.Sectioning.FrameAxis(p.Frames).cutLines() * p.Columns
	return betweenRows, betweenRows + p.Sectioning.ColumnAxis(p.Columns).cutLines()*p.Frames
}

// SectionGrid returns the rows and columns of sections of a padded utterance.
func (p *Problem) SectionGrid() (rows, columns int) {
	return p.Sectioning.FrameAxis(p.Frames).Count(), p.Sectioning.ColumnAxis(p.Columns).Count()
}

// LogVisits limits, as a logarithm, the summed occupancy of a section's cells over that of the most occupied cell on the
// edges by which paths enter. Those edges have few cells, and a path visits fewer than twice Size.
func (s Sectioning) LogVisits() float64 {
	return math.Log(float64((s.OverlapFrames + s.OverlapColumns) * s.Size * 2 * s.Size))
}

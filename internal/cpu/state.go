package cpu

import (
	"math"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// status says whether an utterance has a cost, and if not, why.
type status = int32

const (
	sound    status = iota
	faulty          // bad lengths, labels, windows or ranges; it has no cells
	poisoned        // NaN or +Inf in a row
	pathless
)

// A record takes backend.UtteranceBytes.
type record struct {
	frameCount, labelCount int32
	status                 status
	stage                  stage
	planeSets              uint8   // how many sets of tangent planes its bounds use
	first                  int32   // where its part of a plane starts
	leftOutShare           float32 // in sections, the summed occupancy of the cells that have only bounds
	total                  float64 // the log of the sum over paths
}

// A lattice is one utterance's part of State, or a loaded section of it. A plane has a number for each of its cells, frame by frame.
type lattice struct {
	*record
	problem       *backend.Problem
	index         int // of the utterance
	frames, width int // T and U+1
	labels        []int32
	planes        unsafe.Pointer // its part of the first plane of scores
	planeCells    int            // from one plane of scores to the next
	alphas, betas []float64
	peak, excess  simd.Rows // the maximum of the tokens' softmax, and its sum less 1, which keeps a small one's digits
	computed      []span    // with a joiner or ranges, the utterance's columns in each frame whose whole rows have been scored

	slot           int                              // its number in a list of cells
	firstT, firstU int                              // where a section starts in its utterance
	given          [2]struct{ frames, columns int } // those in which a section's alpha, and its beta, come from the cuts
	own            [2]span                          // the frames and the columns whose results are this section's, and no neighbour's
}

func (j *job) inState(offset int) unsafe.Pointer { return unsafe.Add(j.State.Host, offset) }

func (j *job) fingerprint() *uint64 { return (*uint64)(j.inState(j.layout.Header)) }

func (j *job) records() []record {
	return unsafe.Slice((*record)(j.inState(j.layout.Utterances)), j.Batch)
}

func (j *job) lattice(b int) lattice {
	r, wide := &j.records()[b], j.DType.Wide()
	l := lattice{record: r, problem: j.Problem, index: b, frames: int(r.frameCount), width: int(r.labelCount) + 1}
	first, cells := int(r.first), l.frames*l.width
	l.labels = unsafe.Slice((*int32)(j.inState(j.layout.Labels+4*b*j.Columns)), r.labelCount)
	l.slot, l.own = b, [2]span{{0, int32(l.frames)}, {0, int32(l.width)}}
	if j.Joiner != nil || j.Layout == backend.Ranged {
		l.computed = unsafe.Slice((*span)(j.inState(j.layout.Computed+8*b*j.Frames)), l.frames)
	}
	if j.Sectioned() || j.NoLattice {
		return l
	}
	l.planeCells = j.Cells()
	l.planes = j.inState(j.layout.Scores + 8*first)
	l.alphas = unsafe.Slice((*float64)(j.inState(j.layout.Alpha+8*first)), cells)
	l.betas = unsafe.Slice((*float64)(j.inState(j.layout.Beta+8*first)), cells)
	if j.Layout != backend.Scores {
		firstRow, rows := first, cells
		if j.Layout == backend.Ranged {
			firstRow, rows = b*j.Frames*j.RangeWidth, l.frames*j.RangeWidth
		}
		l.peak = simd.Matrix(j.inState(j.layout.Normalizers+2*wide.Size()*firstRow), wide, 1)
		l.excess = l.peak.From(rows, 0)
	}
	return l
}

// listed returns the lattice that a list of cells names by a number.
func (j *job) listed(slot int) lattice {
	if j.viewsSections {
		return j.section(slot)
	}
	return j.lattice(slot)
}

// resetState checks the lengths, labels and ranges, and copies them to State.
func (j *job) resetState() {
	adviseHugePages(j.State.Host, j.StateLayout().Bytes)
	*j.fingerprint() = ^j.Fingerprint()
	first, placed := 0, true // whether it is known where each utterance's rows are
	if j.Layout == backend.Packed {
		cells, known := j.ValidCells()
		placed = known && cells == int64(j.Rows)
	}
	for b := range j.Batch {
		fault, r := j.Check(b), &j.records()[b]
		if fault.Kind != backend.NoFault && j.Validate {
			j.fail(j.Explain(b, fault))
			return
		}
		*r = record{status: faulty, first: int32(first)}
		frames, labels := int(j.LogitLengths.At(b)), int(j.TargetLengths.At(b))
		if j.Layout != backend.Packed {
			first += j.Frames * j.Columns
		} else if placed {
			first += frames * (labels + 1)
		}
		if fault.Kind == backend.NoFault && placed {
			r.status, r.frameCount, r.labelCount = sound, int32(frames), int32(labels)
			j.copyIndices(j.lattice(b))
		}
	}
}

func (j *job) copyIndices(l lattice) {
	if j.Layout != backend.Scores {
		for u := range l.labels {
			l.labels[u] = int32(j.Targets.At(l.index*j.TargetWidth + u))
		}
	}
	if clear(l.computed); j.Sectioned() {
		j.sharePlaces(&l, l.computed)
	}
	if j.Layout == backend.Ranged {
		for t := range l.computed {
			start := int(j.Ranges.At((l.index*j.Frames + t) * j.RangeWidth))
			l.computed[t] = span{int32(min(start, l.width)), int32(min(start+j.RangeWidth, l.width))}
		}
	}
}

func (l *lattice) alpha() []float64 { return l.alphas }
func (l *lattice) beta() []float64  { return l.betas }

func (l *lattice) scores(arc int) []float64 {
	return unsafe.Slice((*float64)(unsafe.Add(l.planes, 8*arc*l.planeCells)), len(l.alphas))
}

// cell is the index of a run's first cell in a plane, and padded its index in the padded batch.
func (l *lattice) cell(r run) int   { return r.t*l.width + r.u }
func (l *lattice) padded(r run) int { return l.frame(r.t)*l.problem.Columns + l.firstU + r.u }

// frame and column are the rows of the encoder and of the predictor.
func (l *lattice) frame(t int) int  { return l.index*l.problem.Frames + l.firstT + t }
func (l *lattice) column(u int) int { return l.index*l.problem.Columns + l.firstU + u }

// ends reports whether the paths end in l, as they do in no section but the last.
func (l *lattice) ends() bool { return l.given[1].frames+l.given[1].columns == 0 }

// row is the index of a run's first row in peak and excess.
func (l *lattice) row(r run) int {
	if l.problem.Layout == backend.Ranged && !l.problem.Sectioned() {
		return r.t*l.problem.RangeWidth + r.u - int(l.computed[r.t].from)
	}
	return l.cell(r)
}

// labelsOf returns the labels of a run's cells. The last cell of a frame has none.
func (l *lattice) labelsOf(r run) []int32 { return l.labels[r.u:min(r.u+r.n, len(l.labels))] }

// posteriorStatus is the status of an utterance's posteriors, which can be lost where its cost is not.
func (l *lattice) posteriorStatus() status {
	if l.status == sound && !(l.total <= backend.MaxTotal) {
		return poisoned
	}
	return l.status
}

// logProbability is minus the cost.
func (l *lattice) logProbability() float64 {
	switch {
	case l.status == pathless:
		return math.Inf(-1)
	case l.status != sound:
		return math.NaN()
	case l.problem.Normalized():
		return min(l.total, 0)
	}
	return l.total
}

package gpu

import (
	"cmp"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/refine"
)

const (
	scratchAlign = 256 // what a BLAS's fastest kernels ask for
	tileRowUnit  = 128 // the rows of a BLAS's block

	// The sizes of the kernels' Span, Interval and FrameSurvey.
	spanBytes, intervalBytes, frameSurveyBytes = 20, 8, 16
)

// tileRowBytes is the size of the kernels' TileRow.
func tileRowBytes(dtype backend.DType) int { return 4 * dtype.Wide().Size() }

// listedCellBytes is the size of an entry of the list of cells: see the kernels' ListedCell.
func listedCellBytes(p *backend.Problem) int {
	if p.Sectioned() {
		return 8
	}
	return 4
}

// scratch is where a joiner's buffers lie in Problem.Scratch.
type scratch struct {
	vocabPitch, hiddenPitch int  // V and H, padded
	fused                   bool // see fused.go
	tileRows                int
	columnGroups, biasParts int // the blocks of tile_gradient: across a tile, and at most down it

	// The list of cells.
	spans, utteranceRows, starts, columnFrames, cells uintptr
	labelScores, gradScale                            uintptr
	// Forward has no use for the accumulators, so these lie in their place.
	frameSurveys           uintptr
	planes                 [refine.MaxPlaneSets]planes
	anchorWeights, surveys uintptr
	// For lattices in sections: their list and planes, and the cell that each Viterbi path has reached.
	loaded, sectionPlanes, pathPlaces  uintptr
	loadedNormalizers, loadedArcLogits uintptr // if every loaded cell gets its row
	others                             uintptr // otherwise, in their place: see the kernels' BoundsArgs
	// The inputs as the kernels read them.
	encoder, predictor, weight, bias, panels uintptr
	// The accumulators. Those before weightAccumulators lie together, to be zeroed at once.
	encoderAccumulators, predictorAccumulators, biasAccumulators, weightAccumulators uintptr
	blas                                                                             uintptr
	blasBytes                                                                        int
	// A tile. In backward, the gradients of its logits and then of its activations take their places.
	activations, logits, rowScales, blankErrors, keptLogits uintptr
	end                                                     uintptr
}

func (g *gpuBackend) planScratch(p *backend.Problem, base uintptr) scratch {
	return g.planTiles(p, base, 0, p.DType.Size())
}

// planTiles is planScratch for tiles of that many rows, or 0 to choose by the budget, with logitBytes for each logit.
func (g *gpuBackend) planTiles(p *backend.Problem, base uintptr, rows, logitBytes int) scratch {
	size, wide := p.DType.Size(), p.DType.Wide().Size()
	s := scratch{vocabPitch: roundUp(p.Vocab, 64), hiddenPitch: roundUp(p.Joiner.Hidden, vecBytes/size), fused: g.canFuse(p)}
	keptBytes := 0
	if s.fused {
		s.hiddenPitch, keptBytes = roundUp(s.hiddenPitch, kKBlockDepth), keptRowBytes(p)
	}

	// Inputs that are not aligned get copies, in the place of up to half the tile. The size
	// of the scratch cannot depend on their addresses, which a caller may not have yet.
	rowBytes := s.hiddenPitch*size + s.vocabPitch*logitBytes + tileRowBytes(p.DType) + wide + keptBytes
	encoderBytes, predictorBytes := p.Batch*p.Frames*s.hiddenPitch*size, p.Batch*p.Columns*s.hiddenPitch*size
	s.tileRows = cmp.Or(rows, g.tileRows(p, s.vocabPitch*size, rowBytes))
	tileBytes := max(s.tileRows*rowBytes, roundUp(s.tileRows/2, tileRowUnit)*rowBytes+encoderBytes+predictorBytes)
	s.columnGroups = ceilDiv(s.vocabPitch*size/vecBytes, kGroupVectors)
	s.biasParts = min(max(8*g.info.SMs/s.columnGroups, 1), 2*g.info.SMs, s.tileRows/(kGroupRows*kLoadsInFlight))
	// Room to split the weight gradient's long sum, into parts of a few thousand rows or more.
	s.blasBytes = min(min(max(s.tileRows/2048, 4), 32)*s.vocabPitch*s.hiddenPitch*wide, 32<<20)

	l, anchors := layout{next: base, align: scratchAlign}, p.Batch*(p.Frames+p.Columns)
	listed := 0
	if p.Sectioned() {
		anchors = p.Batch * anchorStride(p)
		s.loaded, s.pathPlaces = l.take(int(unsafe.Sizeof(loadSectionsArgs{}))), l.take(8*p.Batch)
		s.sectionPlanes = l.take(8 * (p.Planes + 2) * planeCells(p))
		s.loadedNormalizers, s.loadedArcLogits = l.take(2*wide*planeCells(p)), l.take(2*wide*planeCells(p))
		s.others, listed = s.loadedNormalizers, planeCells(p)
	}
	s.spans, s.utteranceRows, s.starts = l.take(spanBytes*p.Batch*p.Frames), l.take(4*p.Batch), l.take(4*p.Batch+4)
	s.columnFrames, s.cells = l.take(intervalBytes*p.Batch*p.Columns), l.take(8+listedCellBytes(p)*max(p.RowCount(), anchors, listed))+8
	if p.Constrained {
		s.labelScores = l.take(8 * planeCells(p))
	}
	s.gradScale, s.weight, s.bias = l.take(8), l.take(s.vocabPitch*s.hiddenPitch*size), l.take(s.vocabPitch*size)
	if s.fused {
		s.panels = l.take(s.vocabPitch * s.hiddenPitch * size)
	}
	forward := l
	s.encoderAccumulators = l.take(p.Batch * p.Frames * s.hiddenPitch * wide)
	s.predictorAccumulators = l.take(p.Batch * p.Columns * s.hiddenPitch * wide)
	s.biasAccumulators, s.weightAccumulators = l.take(s.biasParts*s.vocabPitch*wide), l.take(s.vocabPitch*s.hiddenPitch*wide)
	if refine.Applies(p) {
		s.frameSurveys = forward.take(frameSurveyBytes * p.Batch * p.Frames)
		starts := forward.take(4 * p.Batch)
		for set := range refine.PlaneSets(p) {
			s.planes[set] = planes{normals: forward.take(roundUp(anchors, tileRowUnit) * s.hiddenPitch * wide), terms: forward.take(anchors * 2 * wide), starts: starts}
		}
		s.anchorWeights, s.surveys = forward.take(4*anchors), forward.take(p.Batch*int(unsafe.Sizeof(refine.Survey{})))
		l.next = max(l.next, forward.next)
	}
	s.blas = l.take(s.blasBytes)
	s.end = l.next + uintptr(tileBytes) + 7*scratchAlign

	j := p.Joiner
	s.encoder, s.predictor = j.Encoder.Device, j.Predictor.Device
	if j.Hidden != s.hiddenPitch || (s.encoder|s.predictor)%vecBytes != 0 {
		s.encoder, s.predictor = l.take(encoderBytes), l.take(predictorBytes)
		s.tileRows = min(s.tileRows, (tileBytes-encoderBytes-predictorBytes)/rowBytes/tileRowUnit*tileRowUnit)
	}
	s.activations, s.logits = l.take(s.tileRows*s.hiddenPitch*size), l.take(s.tileRows*s.vocabPitch*logitBytes)
	if s.fused {
		s.keptLogits = l.take(s.tileRows * keptBytes) // forward takes the logits' place too
	}
	s.rowScales, s.blankErrors = l.take(s.tileRows*tileRowBytes(p.DType)), l.take(s.tileRows*wide)
	return s
}

// tileRows is the most rows in a tile, of which each takes rowBytes, and logitBytes of that for its logits.
func (g *gpuBackend) tileRows(p *backend.Problem, logitBytes, rowBytes int) int {
	// Larger tiles waste less of each kernel's last wave, which is worth memory only to a large batch:
	// one whose logits would be ten times as large, or whose lattice alone is larger.
	budget := p.Joiner.Budget
	if budget == 0 && p.Layout == backend.Ranged {
		budget = min(max(p.RowCount()*rowBytes/4, 40<<20), 544<<20) // so that it is well below the pruned logits
	} else if budget == 0 && p.Sectioned() {
		budget = 128 << 20 // the time goes to the bounds, so larger tiles would gain little
	} else if budget == 0 {
		budget = max(min(planeCells(p)*logitBytes/10, 544<<20), min(24*planeCells(p), 960<<20), 240<<20)
	}
	rows := max(budget/rowBytes/tileRowUnit, 1) * tileRowUnit
	if wave := tileRowUnit * g.info.SMs; rows > 2*wave {
		rows -= rows % wave
	}
	return min(rows, roundUp(p.RowCount(), tileRowUnit))
}

func (g *gpuBackend) ScratchBytes(p *backend.Problem) int {
	if p.Joiner == nil {
		return 0
	}
	return int(g.planScratch(p, 0).end) + scratchAlign
}

// A layout hands out consecutive, aligned parts of a buffer.
type layout struct{ next, align uintptr }

func (l *layout) take(bytes int) uintptr {
	start := (l.next + l.align - 1) / l.align * l.align
	l.next = start + uintptr(bytes)
	return start
}

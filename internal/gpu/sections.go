package gpu

import (
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/refine"
)

// loadedSections is how many sections the planes have room for: those of the two widest waves, if they are few.
func loadedSections(p *backend.Problem) int {
	rows, columns := p.SectionGrid()
	return min(max(2*p.Batch*min(rows, columns), 4), kLoadedSections)
}

// planeCells is the size of a plane of scores, alpha or beta.
func planeCells(p *backend.Problem) int {
	if p.Sectioned() {
		return loadedSections(p) * p.Sectioning.Size * p.Sectioning.Size
	}
	return p.Cells()
}

// sectionSteps implements [refine.SectionSteps].
type sectionSteps struct {
	*queue
	ownsState bool // this call has filled it, so it cannot be stale
	hasPlanes bool // some utterance has tangent planes
}

func (q *queue) sections(ownsState bool) *refine.Sections {
	return refine.NewSections(q.p, &sectionSteps{queue: q, ownsState: ownsState}, loadedSections(q.p))
}

func (q *sectionSteps) Prepare() { q.padInputs(true) }

func (q *sectionSteps) ClearCuts(evenSettled bool) {
	_, cells := q.p.CutCells()
	blocks := ceilDiv(cells, kClearedCuts)
	clearCutsKernel.launch(q.queue, grid{blocks: q.p.Batch * blocks}, clearCutsArgs{blocks: int32(blocks), evenSettled: flag(evenSettled)})
}

func (q *sectionSteps) Load(sections []backend.Section, how refine.Loading) {
	var list loadSectionsArgs
	q.block.sectioning.loadedCount = int32(copy(list.sections[:], sections))
	loadSectionsKernel.launch(q.queue, grid{blocks: 1}, list)

	family, size := boundsKernels, q.p.Sectioning.Size
	if how.Exactly {
		defer func(usual problemBlock) { q.block = usual }(q.block)
		q.summarizeLoaded(len(sections) * size * size)
	} else if q.hasPlanes && !how.OnlyComputed {
		family = tangentsKernels
	}
	bounds, args := planBounds(q.p, family, size, size)
	args.planes, args.onlyComputed = q.scratch.planes, flag(how.OnlyComputed)
	bounds.launch(q.queue, grid{blocks: len(sections) * int(args.framePatches*args.columnPatches)}, args)
	if q.p.Constrained {
		constrainKernel.launch(q.queue, constrainKernel.each(len(sections)*size*size), noArgs{})
	}

	lattice := section9Kernel
	switch {
	case q.viterbi() && len(q.p.Arcs) <= 2:
		lattice = sectionViterbi2Kernel
	case q.viterbi():
		lattice = sectionViterbi9Kernel
	case q.p.DType == backend.F64:
		lattice = sectionDoubleKernel
	case len(q.p.Arcs) <= 2:
		lattice = section2Kernel
	}
	lattice.launch(q.queue, grid{blocks: 2 * len(sections), threads: roundUp(size, q.info.Lanes)}, sectionLatticeArgs{flag(how.WritesCuts)})
}

// summarizeLoaded computes the row of every loaded cell, and points the problem block to their summaries. Scores
// are then made from those as from any computed cell's, so that a later load of the computed cells agrees with the cuts.
func (q *sectionSteps) summarizeLoaded(cells int) {
	s := &q.scratch
	q.block.normalizers, q.block.sectioning.arcLogits, q.block.sectioning.hasEveryRow = s.loadedNormalizers, s.loadedArcLogits, 1
	listLoadedKernel.launch(q.queue, listLoadedKernel.each(cells), listLoadedArgs{s.cells})
	q.scoreList(cellList{rows: cells})
}

func (q *sectionSteps) Weigh() []refine.Weight {
	box := q.mailbox()
	if box == nil {
		return nil
	}
	rows, columns := q.p.SectionGrid()
	weights := results[refine.Weight](box, q.p.Batch*rows*columns)
	weighSectionsKernel.launch(q.queue, grid{blocks: len(weights)}, weighSectionsArgs{
		weights: address(weights), rows: int32(rows), columns: int32(columns), trustsState: flag(q.ownsState),
	})
	if q.post(); !q.collect() {
		return nil
	}
	return slices.Clone(weights)
}

func (q *sectionSteps) SurveyLoaded(thresholds refine.Thresholds, first bool) {
	q.surveyFrames(thresholds, first)
}

func (q *sectionSteps) SumSurveys(leftOut []float32) []refine.Survey { return q.sumSurveys(leftOut) }

func (q *sectionSteps) ComputeRows(actions []refine.Action, surveys []refine.Survey) {
	q.computeRows(actions, surveys)
}

// anchorStride keeps each utterance's planes apart, and clear of the padding rows of another's GEMM.
func anchorStride(p *backend.Problem) int { return roundUp(p.Frames+p.Columns, tileRowUnit) }

func (q *sectionSteps) FindAnchors(first bool) { q.chooseAnchors(anchorStride(q.p), first) }

func (q *sectionSteps) MakePlanes(actions []refine.Action, surveys []refine.Survey) {
	q.hasPlanes = true
	for b, s := range surveys {
		if actions[b] == refine.Tighten {
			q.makePlanes(cellList{first: b * anchorStride(q.p), rows: int(s.Frames + s.Columns)})
		}
	}
}

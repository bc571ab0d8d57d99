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
	ownsState bool  // this call has filled it, so it cannot be stale
	planeSets []int // how many sets of tangent planes each utterance has
}

func (q *queue) sections(ownsState bool) *refine.Sections {
	return refine.NewSections(q.p, &sectionSteps{queue: q, ownsState: ownsState, planeSets: make([]int, q.p.Batch)}, loadedSections(q.p))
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

	size, sets := q.p.Sectioning.Size, 0
	if how.Exactly {
		defer func(usual problemBlock) { q.block = usual }(q.block)
		q.summarizeLoaded(len(sections) * size * size)
	} else if !how.OnlyComputed {
		sets = slices.Max(q.planeSets)
	}
	q.boundLoaded(len(sections), sets, how.OnlyComputed)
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

// boundLoaded scores the loaded sections, with that many sets of planes.
func (q *sectionSteps) boundLoaded(sections, sets int, onlyComputed bool) {
	launch := func(family boundsFamily, set, extras int) {
		k, args := planBounds(q.p, family, extras, q.p.Sectioning.Size, q.p.Sectioning.Size)
		args.planes, args.others, args.onlyComputed = q.scratch.planes[set], q.scratch.others, flag(onlyComputed)
		args.set, args.passesOn = int32(set), flag(set < sets-1)
		k.launch(q.queue, grid{blocks: sections * int(args.framePatches*args.columnPatches)}, args)
	}
	for set := range sets - 1 {
		launch(tangentsKernels, set, 0)
	}
	if extras := q.p.Durations + q.p.BigBlanks; sets > 0 {
		launch(tangentsKernels, sets-1, extras)
	} else {
		launch(boundsKernels, 0, extras)
	}
}

// summarizeLoaded computes the row of every loaded cell, and points the problem block to their summaries. Scores
// are then made from those as from any computed cell's, so that a later load of the computed cells agrees with the cuts.
func (q *sectionSteps) summarizeLoaded(cells int) {
	s := &q.scratch
	q.block.normalizers, q.block.sectioning.arcLogits, q.block.sectioning.hasEveryRow = s.loadedNormalizers, s.loadedArcLogits, 1
	listLoadedKernel.launch(q.queue, listLoadedKernel.each(cells), listLoadedArgs{s.cells})
	q.scoreList(cellList{rows: cells})
}

func (q *sectionSteps) Weigh(sections []backend.Section) []refine.Weight {
	box := q.mailbox()
	if box == nil || len(sections) == 0 {
		return nil
	}
	weights := results[refine.Weight](box, len(sections))
	for i, x := range sections {
		weights[i].Section = x
	}
	weighSectionsKernel.launch(q.queue, grid{blocks: len(weights)}, weighSectionsArgs{weights: address(weights), trustsState: flag(q.ownsState)})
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
	for b, s := range surveys {
		if actions[b] == refine.Tighten {
			q.makePlanes(cellList{first: b * anchorStride(q.p), rows: int(s.Frames + s.Columns)}, q.planeSets[b])
			q.planeSets[b]++
		}
	}
}

package gpu

import (
	"slices"
	"unsafe"

	"github.com/gornnt/rnnt/internal/refine"
)

// minWork is about the 16-bit multiplications that an SM does in the time of a lattice pass and a wait.
const minWork = 1 << 28

// takesLessThanAWait reports whether all the rows are quicker than learning which of them are needed.
// overhead is what a row costs beside its logits, as a number of tokens.
func (q *queue) takesLessThanAWait(overhead int) bool {
	p, s := q.p, &q.scratch
	work := float64(p.RowCount()) * float64(s.vocabPitch+overhead) * float64(s.hiddenPitch)
	if p.DType.Size() > 2 {
		work *= 8
	}
	return work < minWork*float64(q.info.SMs) && !q.testing.ForceBounds && !p.Sectioned()
}

// usesBounds reports whether leaving cells out can pay.
func (q *queue) usesBounds() bool { return refine.Applies(q.p) && !q.takesLessThanAWait(0) }

// waitsForList reports whether the host waits to learn how many cells are listed. If not, it launches for the padded batch.
func (q *queue) waitsForList() bool {
	const memoryTraffic = 384
	return !q.captured && !q.takesLessThanAWait(memoryTraffic)
}

func (q *queue) policy() refine.Policy {
	hardware := refine.Hardware{BoundTokens: 50, Margin: 3.5}
	if q.p.DType.Size() == 2 { // matrix instructions make a row cheap beside its bound
		hardware.BoundTokens = 200
	}
	// The margin is about where the rows that it adds cost as much as the lattice pass and the wait that it saves.
	if len(q.p.Arcs) > 2 {
		hardware.Margin = 5.5
	}
	return refine.Policy{Problem: q.p, Hardware: hardware, Testing: q.testing, Viterbi: q.viterbi()}
}

// solveJoiner is passes 1 and 2 for a joiner.
func (q *queue) solveJoiner(goal goal) {
	if !q.usesBounds() {
		q.computeEveryRow()
		return
	}
	if q.p.Sectioned() {
		q.fail(q.policy().Run(q.sections(true)))
		return
	}
	q.fail(q.policy().Run(&refinement{queue: q}))
	if goal == forPosteriors && !q.p.Joiner.CountsBounds {
		// Posteriors that counted paths through bounds could be many times too high.
		removeBoundsKernel.launch(q, removeBoundsKernel.each(q.p.Cells()), removeBoundsArgs{})
		q.lattice(true)
	}
}

func (q *queue) computeEveryRow() {
	if !q.waitsForList() {
		q.post() // the check's faults, which the host reads when all else is queued
	}
	q.applyActions(slices.Repeat([]refine.Action{refine.ComputeAll}, q.p.Batch), applyActionsArgs{hostRows: q.hostRows()})
	q.postList()
	q.listCells(0)
	q.padInputs(false)
	if q.p.Sectioned() { // with ranges
		q.scoreList(q.awaitList())
		q.sections(true).SweepComputed()
		return
	}
	if q.block.joiner.roundsLogits != 0 {
		q.bounds(boundsKernels)
	}
	q.scoreList(q.awaitList())
	q.lattice(!q.viterbi())
}

func (q *queue) report() report {
	r := q.p.Joiner.Report
	return report{r.Cells.Device, r.Computed.Device, r.ErrorBound.Device}
}

// applyActions passes the actions in the kernel's arguments, so that no memory of the host must outlive the call.
func (q *queue) applyActions(actions []refine.Action, args applyActionsArgs) {
	const perWord = 32 / kActionBits
	args.choice, args.report, args.frames = q.choice(), q.report(), q.scratch.frameSurveys
	for some := range slices.Chunk(actions, perWord*kActionWords) {
		clear(args.actions[:])
		for i, action := range some {
			args.actions[i/perWord] |= uint32(action) << (kActionBits * (i % perWord))
		}
		applyActionsKernel.launch(q, grid{blocks: len(some)}, args)
		args.firstUtterance += int32(len(some))
	}
}

func (q *queue) bounds(family boundsFamily) {
	k, args := planBounds(q.p, family, q.p.Durations+q.p.BigBlanks, q.p.Frames, q.p.Columns)
	args.planes = q.scratch.planes[0]
	k.launch(q, grid{blocks: q.p.Batch * int(args.framePatches*args.columnPatches)}, args)
}

// A refinement implements [refine.Steps] for lattices that are stored whole.
type refinement struct{ *queue }

func (q *refinement) Bound(probe bool) {
	q.padInputs(true)
	if probe {
		probeKernel.launch(q.queue, grid{blocks: q.p.Batch * kProbes}, noArgs{})
	}
	q.bounds(boundsKernels)
}

func (q *refinement) Sweep() { q.lattice(!q.viterbi()) }

func (q *refinement) Survey(thresholds refine.Thresholds) []refine.Survey {
	q.lattice(true)
	q.surveyFrames(thresholds, true)
	return q.sumSurveys(nil)
}

func (q *refinement) Apply(actions []refine.Action, surveys []refine.Survey) {
	q.computeRows(actions, surveys)
	anchors, anyComputed := 0, false
	for b, s := range surveys {
		if actions[b] == refine.Tighten {
			anchors, anyComputed = anchors+int(s.Frames+s.Columns), anyComputed || s.Computed > 0
		}
	}
	if anyComputed { // where the paths have escaped from the computed cells, those cells are the better guide to the first anchors
		removeBoundsKernel.launch(q.queue, removeBoundsKernel.each(q.p.Cells()), removeBoundsArgs{forAnchors: 1})
		q.lattice(true)
	}
	if anchors > 0 {
		q.chooseAnchors(0, true)
		q.makePlanes(cellList{rows: anchors}, 0)
		q.bounds(tangentsKernels)
	}
}

// CanRunUnattended implements [refine.Unattended]. Only Hopper's kernel can size its own work.
func (q *refinement) CanRunUnattended(rows int) bool {
	// A round launches for the most rows that it could have, and a launch past the list's end still takes microseconds.
	const maxLaunches = 4
	normalizers, room := q.forwardRoom()
	return q.scratch.fused && rows <= maxLaunches*room && q.info.SMs*kFusedRows <= normalizers
}

func (q *refinement) RunUnattended(thresholds refine.Thresholds, action refine.Action, rows int) {
	s := &q.scratch
	q.lattice(true)
	q.surveyFrames(thresholds, true)
	sumSurveysKernel.launch(q.queue, grid{blocks: q.p.Batch}, surveyArgs{frames: s.frameSurveys, surveys: s.surveys, report: q.report()})
	q.applyActions(slices.Repeat([]refine.Action{action}, q.p.Batch), applyActionsArgs{surveys: s.surveys})
	q.listCells(0)
	q.fusedScoreWithDeviceCount(rows)
}

// surveyFrames surveys the cells that the planes hold. Unless it is the first, it adds to the survey of others.
func (q *queue) surveyFrames(thresholds refine.Thresholds, first bool) {
	groups := ceilDiv(q.p.Frames, kSurveyFrames)
	surveyFramesKernel.launch(q, grid{blocks: q.p.Batch * groups}, surveyArgs{
		frames: q.scratch.frameSurveys, logRequired: float32(thresholds.Required), logWanted: float32(thresholds.Wanted),
		groups: int32(groups), continues: flag(!first),
	})
}

// sumSurveys waits for each utterance's survey. leftOut may be nil.
func (q *queue) sumSurveys(leftOut []float32) []refine.Survey {
	box := q.mailbox()
	if box == nil {
		return nil
	}
	surveys := results[refine.Survey](box, q.p.Batch)
	args := surveyArgs{frames: q.scratch.frameSurveys, surveys: address(surveys), report: q.report()}
	if leftOut != nil {
		after := results[float32](box, mailboxHalf(q.p)/4)[int(unsafe.Sizeof(surveys[0]))/4*len(surveys):]
		copy(after, leftOut)
		args.leftOut = address(after)
	}
	sumSurveysKernel.launch(q, grid{blocks: q.p.Batch}, args)
	if q.post(); !q.collect() {
		return nil
	}
	return surveys
}

// computeRows takes the actions, but only notes which utterances are to be tightened.
func (q *queue) computeRows(actions []refine.Action, surveys []refine.Survey) {
	rows := 0
	for b, s := range surveys {
		if actions[b] == refine.Widen {
			rows += int(s.Wanted)
		} else if actions[b] == refine.ComputeAll && !q.p.Sectioned() {
			rows += int(s.Frames*s.Columns - s.Computed)
		}
	}
	q.applyActions(actions, applyActionsArgs{})
	if rows > 0 {
		q.listCells(0)
		q.scoreList(cellList{rows: rows})
	}
}

func (q *queue) chooseAnchors(stride int, first bool) {
	frameGroups, columnGroups := ceilDiv(q.p.Frames, kThreads), ceilDiv(q.p.Columns, kThreads)
	chooseAnchorsKernel.launch(q, grid{blocks: q.p.Batch * (frameGroups + columnGroups)}, chooseAnchorsArgs{
		planes: q.scratch.planes[0], cells: q.scratch.cells, best: q.scratch.anchorWeights,
		frameGroups: int32(frameGroups), columnGroups: int32(columnGroups), stride: int32(stride), continues: flag(!first),
	})
}

// makePlanes makes a set of tangent planes at the listed anchors.
func (q *queue) makePlanes(anchors cellList, set int) {
	s, planes := &q.scratch, q.scratch.planes[set]
	v, h := int32(s.vocabPitch), int32(s.hiddenPitch)
	q.eachTile(anchors, s.tileRows, func(t tile) {
		q.computeLogits(t)
		anchorSoftmaxKernel.launch(q, grid{blocks: int(t.count)}, anchorSoftmaxArgs{planes: planes, tile: t.logits, cells: t.cells, first: int32(t.first), set: int32(set)})
		normals := planes.normals + uintptr(t.first*s.hiddenPitch*q.p.DType.Wide().Size())
		q.gemm(GEMM{A: t.logits, AM: v, AK: 1, B: s.weight, BN: 1, BK: h, C: normals, M: t.paddedRows, N: h, K: v, Output: StoreWide})
	})
}

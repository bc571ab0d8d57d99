package gpu

import (
	"math"
	"math/bits"
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
)

// joinerGradients is pass 3 for a joiner, and the joiner's own backward step.
func (q *queue) joinerGradients(upstream uintptr, grads backend.Gradients) {
	s := &q.scratch
	prepare := func() {
		q.padInputs(false)
		q.zero(s.encoderAccumulators, s.weightAccumulators)
	}
	weightOutput := StoreWide
	addList := func() { weightOutput = q.addGradients(q.awaitList(), upstream, grads, weightOutput) }
	switch q.checkCapture(); {
	case !q.p.Sectioned():
		q.listForBackward(upstream, grads)
		prepare() // while the host waits for the list
		addList()
	case q.captured:
		q.fail(errCapture)
	default:
		prepare()
		q.sections(false).EachComputed(func(bool) {
			q.listForBackward(upstream, grads)
			addList()
		})
	}
	if weightOutput == StoreWide { // no cell has a gradient
		q.zero(s.weightAccumulators, s.blas)
	}
	q.roundGradients(grads)
}

// listForBackward lists the computed cells that reach the threshold, of those that the planes hold.
func (q *queue) listForBackward(upstream uintptr, grads backend.Gradients) {
	chooseBackwardKernel.launch(q, grid{blocks: q.p.Batch + 1}, chooseBackwardArgs{
		choice: q.choice(), upstream: upstream, gradScale: q.scratch.gradScale, hostRows: q.hostRows(),
		logThreshold: float32(math.Log(q.p.Joiner.SkipBelow)),
	})
	q.postList()
	q.listCells(ifWanted(grads.Predictor, q.scratch.columnFrames))
}

// addGradients adds the listed cells to the accumulators. The weight's are not zeroed, so their first GEMM stores and the
// others add. It takes and returns what the next one does.
func (q *queue) addGradients(list cellList, upstream uintptr, grads backend.Gradients, weightOutput GEMMOutput) GEMMOutput {
	q.eachTile(list, q.scratch.tileRows, func(t tile) {
		q.tileGradient(t, upstream, ifWanted(grads.Bias, q.scratch.biasAccumulators))
		q.addTile(list, t, grads, weightOutput)
		weightOutput = AddWide
	})
	return weightOutput
}

// addTile takes a tile, which holds its activations and the gradient of its logits, to the accumulators of the weight and the inputs.
func (q *queue) addTile(list cellList, t tile, grads backend.Gradients, weightOutput GEMMOutput) {
	s := &q.scratch
	v, h := int32(s.vocabPitch), int32(s.hiddenPitch)
	if !grads.Weight.Absent() {
		q.gemm(GEMM{A: t.logits, AM: 1, AK: v, B: s.activations, BN: 1, BK: h, C: s.weightAccumulators, M: v, N: h, K: t.paddedRows, Output: weightOutput})
	}
	if !grads.Encoder.Absent() || !grads.Predictor.Absent() {
		q.gemm(GEMM{A: t.logits, AM: v, AK: 1, B: s.weight, BN: 1, BK: h, C: s.activations, M: t.paddedRows, N: h, K: v})
		q.fold(list, t, grads)
	}
}

func ifWanted(grad backend.Mem, buffer uintptr) uintptr {
	if grad.Absent() {
		return 0
	}
	return buffer
}

// tileGradient fills a tile with its activations and the gradient of its logits, and adds that one's columns to biasAccumulators.
func (q *queue) tileGradient(t tile, upstream, biasAccumulators uintptr) {
	s, rows := &q.scratch, int(t.paddedRows)
	arcRows := tileRowUnit // of a block, which has threads to spare for any arcs beyond two
	if len(q.p.Arcs) > 2 {
		arcRows /= 2
	}
	arcGradients := func(onlyScales bool) {
		arcGradientsKernel.launch(q, grid{blocks: rows / arcRows, rows: arcRows}, arcGradientsArgs{
			rows: t.rows, upstream: upstream, gradScale: s.gradScale, tileRows: s.rowScales, blankErrors: s.blankErrors,
			keptLogits: s.keptLogits, onlyScales: flag(onlyScales), rowsPerBlock: int32(arcRows),
		})
	}
	if s.fused {
		arcGradients(true)
		q.fusedGradient(t)
	} else {
		q.computeLogits(t)
	}
	arcGradients(false)
	if !s.fused || biasAccumulators != 0 {
		q.passOverColumns(t, biasAccumulators, s.fused)
	}
}

// passOverColumns adds the columns of a tile's gradient to biasAccumulators. Unless onlySums is set, it first makes that gradient from the logits.
func (q *queue) passOverColumns(t tile, biasAccumulators uintptr, onlySums bool) {
	s, rows := &q.scratch, int(t.paddedRows)
	rowsPerBlock := roundUp(ceilDiv(rows, s.biasParts), kGroupRows*kLoadsInFlight)
	parts := ceilDiv(rows, rowsPerBlock)
	tileGradientKernel.launch(q, grid{blocks: parts * s.columnGroups}, tileGradientArgs{
		tile: t.logits, tileRows: s.rowScales, blankErrors: s.blankErrors, biasAccumulators: biasAccumulators,
		rows: t.paddedRows, rowsPerBlock: int32(rowsPerBlock), columnGroups: int32(s.columnGroups), parts: int32(parts), onlySums: flag(onlySums),
	})
}

// fold launches fold over the utterances that have rows in the tile.
func (q *queue) fold(list cellList, t tile, grads backend.Gradients) {
	from, to := 1, q.p.Batch
	if list.starts != nil {
		from, _ = slices.BinarySearch(list.starts, t.first+1)
		to, _ = slices.BinarySearch(list.starts, t.first+int(t.count))
	}
	s := &q.scratch
	// A line is shared among enough threads that each takes about this many of its rows.
	const rowsPerThread = 40
	const groups = kThreads / kRowLanes
	plan := func(grad backend.Mem, lines, unevenness int) foldLines {
		log2Parts := bits.Len(uint(min(unevenness*list.rows/(q.p.Batch*lines*rowsPerThread), groups-1)))
		return foldLines{blocks: flag(!grad.Absent()) * int32(ceilDiv(lines, groups>>log2Parts)), log2Parts: int32(log2Parts)}
	}
	// Ranges give all frames the same rows, but linger on some columns.
	unevenness := 1 + 7*int(flag(q.p.Layout == backend.Ranged))
	args := foldArgs{
		activationGrads: s.activations, encoderAccumulators: s.encoderAccumulators, predictorAccumulators: s.predictorAccumulators,
		spans: s.spans, starts: s.starts, columnFrames: s.columnFrames,
		firstRow: int32(t.first), rows: t.count, firstUtterance: int32(from - 1),
		columnGroups: int32(ceilDiv(s.hiddenPitch*q.p.DType.Size()/vecBytes, kRowLanes)),
		columns:      plan(grads.Predictor, q.p.Columns, unevenness), frames: plan(grads.Encoder, q.p.Frames, 1),
	}
	k := foldKernel
	if j := q.p.Joiner; j.Dropout.AdapterFrom < j.Hidden {
		k = foldAdapterKernel
	}
	k.launch(q, grid{blocks: (to - from + 1) * int(args.columnGroups) * int(args.columns.blocks+args.frames.blocks)}, args)
}

// roundGradients writes the gradients that are wanted. The bias's comes first, since its few blocks take the longest.
func (q *queue) roundGradients(grads backend.Gradients) {
	p, s, hidden, blocks := q.p, &q.scratch, q.p.Joiner.Hidden, 0
	of := func(grad backend.Mem, sums uintptr, rows, columns, pitch, parts int) accumulators {
		own := int(flag(!grad.Absent())) * ceilDiv(rows, kRoundRows) * ceilDiv(columns, kRoundColumns)
		blocks += own
		return accumulators{
			sums: sums, out: grad.Device,
			rows: int32(rows), columns: int32(columns), pitch: int32(pitch), parts: int32(parts), blocks: int32(own),
		}
	}
	args := roundGradientsArgs{s.gradScale, [4]accumulators{
		of(grads.Bias, s.biasAccumulators, 1, p.Vocab, s.vocabPitch, s.biasParts),
		of(grads.Weight, s.weightAccumulators, p.Vocab, hidden, s.hiddenPitch, 1),
		of(grads.Encoder, s.encoderAccumulators, p.Batch*p.Frames, hidden, s.hiddenPitch, 1),
		of(grads.Predictor, s.predictorAccumulators, p.Batch*p.Columns, hidden, s.hiddenPitch, 1),
	}}
	roundGradientsKernel.launch(q, grid{blocks: blocks}, args)
}

package gpu

import "github.com/gornnt/rnnt/internal/backend"

// On sm_90, kernels/fused.cuh goes from a 16-bit joiner's inputs to its normalizers or its logits' gradient in one
// kernel. Elsewhere a kernel makes a tile's activations, a BLAS its logits, and another kernel reads those.

const (
	fusedBarrierBytes = 512
	fusedSharedBytes  = 227<<10 - fusedBarrierBytes
	normalizerBytes   = 8
	// With fewer stages of the weight beside the activations, the products would wait for memory. That allows H up to 704.
	minStages = 3
)

func isHopper(arch string) bool { return arch == "sm_90" }

func activationBytes(hidden int) int { return kFusedRows * roundUp(hidden, kKBlockDepth) * 2 }
func stagesFor(hidden int) int {
	return min((fusedSharedBytes-activationBytes(hidden))/kStageBytes, kMaxStages)
}

// keptRowBytes is at least the size of a row of the kernels' KeptLogits.
func keptRowBytes(p *backend.Problem) int { return 32 * (3 + ceilDiv(p.Durations+p.BigBlanks, 8)) }

func (g *gpuBackend) canFuse(p *backend.Problem) bool {
	return isHopper(g.info.Arch) && g.info.Lanes == 32 && p.DType.Size() == 2 && stagesFor(p.Joiner.Hidden) >= minStages
}

// forwardRoom is how many normalizers and rows a launch of forward may have. A row
// takes a few bytes of the tile's buffers, so they hold many times their usual rows.
func (q *queue) forwardRoom() (normalizers, rows int) {
	s := &q.scratch
	normalizers = s.tileRows * s.hiddenPitch * 2 / normalizerBytes
	rows = min(normalizers, s.tileRows+s.tileRows*s.vocabPitch*2/keptRowBytes(q.p))
	return normalizers, rows - rows%kFusedRows
}

// fusedScore is pass 1.
func (q *queue) fusedScore(l cellList) {
	normalizers, rows := q.forwardRoom()
	q.eachTile(l, rows, func(t tile) {
		q.launchFusedScore(q.planFused(t, normalizers/int(t.paddedRows)), scoreFusedKernel.each(int(t.count)))
	})
}

// fusedScoreWithDeviceCount is pass 1 for a list of at most maxRows, whose length the host does not know.
func (q *queue) fusedScoreWithDeviceCount(maxRows int) {
	_, room := q.forwardRoom()
	q.eachTile(cellList{rows: maxRows, end: q.listEnd()}, room, func(t tile) {
		q.launchFusedScore(fusedArgs{cells: t.cells, listEnd: t.listEnd, rows: t.count, blocks: int32(q.info.SMs)}, grid{blocks: q.info.SMs})
	})
}

func (q *queue) launchFusedScore(args fusedArgs, rows grid) {
	args.normalizers, args.keptLogits = q.scratch.activations, q.scratch.logits
	q.launchFused(fusedForwardKernel, args)
	scoreFusedKernel.launch(q, rows, args)
}

func (q *queue) launchFused(k kernel[fusedArgs], args fusedArgs) {
	hidden := q.scratch.hiddenPitch
	args.panels, args.stages = q.scratch.panels, int32(stagesFor(hidden))
	k.launch(q, grid{blocks: int(args.blocks), shared: activationBytes(hidden) + int(args.stages)*kStageBytes}, args)
}

// fusedGradient writes a tile's activations, and its rows' multiples of the softmax.
func (q *queue) fusedGradient(t tile) {
	s := &q.scratch
	args := q.planFused(t, q.info.SMs)
	args.tileRows, args.keptLogits, args.activations, args.gradient = s.rowScales, s.keptLogits, s.activations, s.logits
	q.launchFused(fusedBackwardKernel, args)
}

// planFused cuts the panels into the number of parts with which the busiest SM is done soonest.
func (q *queue) planFused(t tile, maxParts int) fusedArgs {
	s, rowBlocks := &q.scratch, int(t.paddedRows)/kFusedRows
	panels := s.vocabPitch/kWidePanel + s.vocabPitch%kWidePanel/kNarrowPanel
	// A job costs about half a panel more than its panels.
	cost := func(parts int) int { return ceilDiv(rowBlocks*parts, q.info.SMs) * (2*ceilDiv(panels, parts) + 1) }
	parts := 1
	for n := 2; n <= min(panels, maxParts, q.info.SMs); n++ {
		if cost(n) < cost(parts) {
			parts = n
		}
	}
	return fusedArgs{cells: t.cells, listEnd: t.listEnd, rows: t.count, parts: int32(parts), blocks: int32(min(rowBlocks*parts, q.info.SMs))}
}

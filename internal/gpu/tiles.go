package gpu

import (
	"github.com/gornnt/rnnt/internal/backend"
)

// A cellList is what the host knows of the list of cells that a joiner visits.
type cellList struct {
	rows  int
	first int // the row at which it starts, if that is not 0
	// If the host has not waited for the list, rows is the most that it can have, and the kernels read its end at this address.
	end    uintptr
	starts []int // if it has, each utterance's first row, and the end
}

// choice returns the buffers for the selected cells.
func (q *queue) choice() choice { return choice{spans: q.scratch.spans, rows: q.scratch.utteranceRows} }

// hostRows returns the pinned memory to which a kernel writes each utterance's count, or 0 if the host does not wait for those.
func (q *queue) hostRows() uintptr {
	if !q.waitsForList() || q.mailbox() == nil {
		return 0
	}
	return address(results[int32](q.box, q.p.Batch))
}

// postList follows the kernel that writes to hostRows.
func (q *queue) postList() {
	if q.waitsForList() {
		q.post()
	}
}

// listCells lists the selected cells. It finds each column's frames too if columnFrames is not 0.
func (q *queue) listCells(columnFrames uintptr) {
	s, groups := &q.scratch, ceilDiv(q.p.Frames, kListFrames)
	listCellsKernel.launch(q, grid{blocks: q.p.Batch * groups}, listCellsArgs{
		spans: s.spans, rows: s.utteranceRows, cells: s.cells, starts: s.starts, columnFrames: columnFrames, groups: int32(groups),
	})
}

// listEnd is where listCells writes the list's length.
func (q *queue) listEnd() uintptr { return q.scratch.starts + 4*uintptr(q.p.Batch) }

// awaitList may wait to learn the list's length, so work that does not depend on it should be queued first.
func (q *queue) awaitList() cellList {
	if !q.waitsForList() {
		return cellList{rows: q.p.RowCount(), end: q.listEnd()}
	}
	if !q.collect() {
		return cellList{}
	}
	l := cellList{starts: make([]int, q.p.Batch+1)}
	for b, rows := range results[int32](q.box, q.p.Batch) {
		if rows < 0 {
			q.err = backend.ErrStaleState
			return cellList{}
		}
		l.rows += int(rows)
		l.starts[b+1] = l.rows
	}
	return l
}

// padInputs makes the copies that the kernels read. With check, it also looks for weights that rule out bounds.
func (q *queue) padInputs(check bool) {
	p, j, s := q.p, q.p.Joiner, &q.scratch
	pad := func(args padRowsArgs) {
		if args.out != args.source {
			padRowsKernel.launch(q, padRowsKernel.each(int(args.paddedRows)*kRowLanes), args)
		}
	}
	frames, columns := int32(p.Batch*p.Frames), int32(p.Batch*p.Columns)
	pad(padRowsArgs{source: j.Encoder.Device, out: s.encoder, rows: frames, paddedRows: frames})
	pad(padRowsArgs{source: j.Predictor.Device, out: s.predictor, rows: columns, paddedRows: columns})
	pad(padRowsArgs{
		source: j.Weight.Device, sourceBias: j.Bias.Device, out: s.weight, outBias: s.bias, outPanels: s.panels,
		rows: int32(p.Vocab), paddedRows: int32(s.vocabPitch), check: flag(check),
	})
}

// A tile is a stretch of the list, with its logits.
type tile struct {
	rows
	first int // its place in the list
	// Rows of zero activations pad it to a multiple of tileRowUnit, so that a BLAS sees few shapes, and no ragged sums.
	paddedRows int32
}

// eachTile cuts the list into tiles of about equal size, and at most maxRows.
func (q *queue) eachTile(l cellList, maxRows int, visit func(tile)) {
	if l.rows == 0 {
		return
	}
	s := &q.scratch
	size := roundUp(ceilDiv(l.rows, ceilDiv(l.rows, maxRows)), tileRowUnit)
	if wave := tileRowUnit * q.info.SMs; size > wave {
		size = min(roundUp(size, wave), maxRows)
	}
	for first, end := l.first, l.first+l.rows; q.err == nil && first < end; first += size {
		count := min(size, end-first)
		visit(tile{
			rows:  rows{logits: s.logits, cells: s.cells + uintptr(listedCellBytes(q.p)*first), listEnd: listEnd{end: l.end, first: int32(first)}, count: int32(count), pitch: int32(s.vocabPitch)},
			first: first, paddedRows: int32(roundUp(count, tileRowUnit)),
		})
	}
}

// computeLogits fills a tile.
func (q *queue) computeLogits(t tile) {
	product := q.computeActivations(t)
	product.Bias, product.C = q.scratch.bias, t.logits
	q.gemm(product)
}

// computeActivations fills a tile's hidden activations. It returns their product with the weight, which still needs its C.
func (q *queue) computeActivations(t tile) GEMM {
	s, h := &q.scratch, int32(q.scratch.hiddenPitch)
	hiddenActivationsKernel.launch(q, hiddenActivationsKernel.each(int(t.paddedRows)*kRowLanes),
		hiddenActivationsArgs{cells: t.cells, activations: s.activations, listEnd: t.listEnd, rows: t.count, paddedRows: t.paddedRows})
	return GEMM{A: s.activations, AM: h, AK: 1, B: s.weight, BN: h, BK: 1, M: t.paddedRows, N: t.pitch, K: h}
}

// scoreList is pass 1 for the listed cells.
func (q *queue) scoreList(l cellList) {
	if q.scratch.fused {
		q.fusedScore(l)
		return
	}
	q.eachTile(l, q.scratch.tileRows, func(t tile) {
		q.computeLogits(t)
		q.score(t.rows)
	})
}

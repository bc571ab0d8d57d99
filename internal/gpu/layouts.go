package gpu

import "github.com/gornnt/rnnt/internal/backend"

// logits describes the caller's.
func (q *queue) logits() rows {
	p := q.p
	r := rows{logits: p.Logits.Device, count: int32(p.RowCount()), pitch: int32(p.Vocab)}
	shape := p.RowShape()
	for i, contiguous := 2, p.Vocab; i >= 0; i-- {
		if shape[i] > 1 && p.Strides[i] != contiguous {
			r.frames, r.width = int32(shape[1]), int32(shape[2])
		}
		r.strides[i] = int64(p.Strides[i])
		contiguous *= shape[i]
	}
	return r
}

func (q *queue) clearOutsideRanges() {
	if q.p.Layout == backend.Ranged && !q.p.Sectioned() {
		clearScoresKernel.launch(q, clearScoresKernel.each(q.p.Cells()), noArgs{})
	}
}

// launchOnGivenScores launches a block for each square patch of the lattices.
func (q *queue) launchOnGivenScores(k kernel[givenScoresArgs], blank, label, upstream backend.Mem) {
	down, across := ceilDiv(q.p.Frames, kSquare), ceilDiv(q.p.Columns, kSquare)
	k.launch(q, grid{blocks: q.p.Batch * down * across}, givenScoresArgs{
		blank: blank.Device, label: label.Device, upstream: upstream.Device, framePatches: int32(down), columnPatches: int32(across),
	})
}

package cpu

import (
	"math"
	"slices"
	"unsafe"
)

// For any distribution q over a set of tokens, Gibbs' inequality bounds their logits z = W h + b:
//
//	logsumexp(z) >= sum of q (z - log q) = (W^T q) . h + q . (b - log q)
//
// This is the tangent plane of logsumexp at the row whose softmax is q, which is called the anchor. Each frame and each
// column of a lattice has one. kernels/tangents.cuh of package gpu does the same.

// tighten bounds the chosen utterances again, with tangent planes. There is room for the planes of one at a time.
func (j *joiner[T]) tighten(chosen func(*lattice) bool) {
	// Where the paths have escaped from the computed cells, those cells are the better guide to the first anchors.
	j.removeBounds(func(l *lattice) bool { return chosen(l) && l.computedCells() > 0 && l.planeSets == 0 })
	j.packWeights()
	for b := 0; b < j.Batch && !j.stopped(); b++ {
		if l := j.lattice(b); chosen(&l) {
			l.status = sound // even if no path keeps to the computed cells
			anchors := j.anchorsOf(&l)
			l.diagonalAnchors(anchors)
			l.improveAnchors(anchors, slices.Repeat([]float64{negInf}, len(anchors)))
			j.keepsLower, l.planeSets = l.planeSets > 0, 0
			j.makePlanes(&l)
			j.boundCells(func(other *lattice) bool { return other.index == b })
		}
	}
}

// firstPlane is where an utterance's planes and anchors start. In sections, every utterance keeps its own.
func (j *job) firstPlane(l *lattice) int {
	if j.Sectioned() {
		return l.index * (j.Frames + j.Columns)
	}
	return 0
}

// planeSet is how far a set's planes are from the first set's.
func (j *job) planeSet(set int) int { return set * j.Batch * (j.Frames + j.Columns) }

func (j *job) framePlane(l *lattice, t int) int { return j.firstPlane(l) + l.firstT + t }
func (j *job) columnPlane(l *lattice, u int) int {
	return j.firstPlane(l) + int(l.frameCount) + l.firstU + u
}

func (j *joiner[T]) anchorsOf(l *lattice) []cell {
	return j.anchors[j.firstPlane(l) : j.firstPlane(l)+int(l.frameCount+l.labelCount)+1]
}

// diagonalAnchors gives each frame and column the anchor that it keeps if no path visits it.
func (l *lattice) diagonalAnchors(anchors []cell) {
	for t := range l.frames {
		anchors[t] = cell{int32(l.index), int32(t), int32(t * l.width / l.frames)}
	}
	for u := range l.width {
		anchors[l.frames+u] = cell{int32(l.index), int32(u * l.frames / l.width), int32(u)}
	}
}

// improveAnchors moves each anchor to the most occupied cell of its frame or column. best has their alpha + beta so far.
func (l *lattice) improveAnchors(anchors []cell, best []float64) {
	for t := range l.frames {
		for u := range l.width {
			weight := l.alpha()[t*l.width+u] + l.beta()[t*l.width+u]
			for _, line := range [2]int{l.firstT + t, int(l.frameCount) + l.firstU + u} {
				if weight > best[line] {
					best[line], anchors[line] = weight, cell{int32(l.index), int32(l.firstT + t), int32(l.firstU + u)}
				}
			}
		}
	}
}

// makePlanes adds a set to an utterance's planes, from the rows of its anchors.
func (j *joiner[T]) makePlanes(l *lattice) {
	anchors, start := j.anchorsOf(l), j.planeSet(int(l.planeSets))+j.firstPlane(l)
	l.planeSets++
	for first := 0; first < len(anchors); first += cap(j.tile) {
		tile := anchors[first:min(first+cap(j.tile), len(anchors))]
		j.eachBlock(tile, func(w *worker, block []cell, row int) {
			line := start + first + row
			j.project(w, block, row)
			for i, c := range block {
				leftOut := j.Blank
				if first+row+i >= l.frames && int(c.u) < len(l.labels) { // a column's cells all know the logit of its label
					leftOut = int(l.labels[c.u])
				}
				j.offsets[line+i] = T(j.anchorSoftmax(w, j.logits.row(row+i, j.Vocab), leftOut))
			}
			clear(j.inputs.row(row, len(block)*j.inputs.stride))
			j.multiply(j.inputs, j.logits, j.toHidden, row, len(block), j.Vocab)
			for i := range block {
				copy(j.planes.row(line+i, j.Hidden), j.inputs.row(row+i, j.Hidden))
			}
		})
	}
}

// planeSlack lowers each plane by more than the rounding of its sums, in nats.
const planeSlack = 0x1p-7

// anchorSoftmax replaces a row of logits by q, the softmax of its tokens without the blanks and one more. It returns q . (b - log q), less the slack.
func (j *joiner[T]) anchorSoftmax(w *worker, row []T, leftOut int) float64 {
	z := row[:j.Tokens]
	clear(row[j.Tokens:])
	z[leftOut] = T(negInf)
	for k := range 1 + j.BigBlanks {
		z[j.Blank-k] = T(negInf)
	}
	j.kernels.Row[j.DType.Wide()].Stats(unsafe.Pointer(&z[0]), 0, len(z), w.peak[:1], w.sum[:1])
	if !(w.sum[0] > 0) { // no token is left
		clear(z)
		return negInf
	}
	logSum, offset := w.peak[0]+math.Log(w.sum[0]), -planeSlack
	for first := 0; first < len(z); first += runLength {
		piece := z[first:min(first+runLength, len(z))]
		q := w.temp[0][:len(piece)]
		for i, x := range piece {
			q[i] = float64(x) - logSum
		}
		j.kernels.Exp(q)
		for i, x := range piece {
			if piece[i] = T(q[i]); piece[i] > 0 {
				offset += q[i] * (float64(j.bias[first+i]) - (float64(x) - logSum))
			}
		}
	}
	return offset
}

// boundOthers returns a lower bound on the logsumexp of a cell's tokens but its blanks and label, from the values of its two planes.
func boundOthers(ofFrame, ofColumn, labelLogit float64) float64 {
	switch gap := labelLogit - ofFrame; { // a frame's plane counts the label too
	case !(ofFrame > ofColumn && gap < 0):
		return ofColumn
	case gap < -20: // the slack covers it
		return ofFrame
	default:
		return max(ofColumn, ofFrame+math.Log1p(-math.Exp(gap)))
	}
}

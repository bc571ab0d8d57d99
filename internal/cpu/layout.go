package cpu

import (
	"math"
	"sort"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// A run is the cells (t, u) to (t, u+n-1) of one utterance.
type run struct{ t, u, n int }

// A walk says which array eachRun goes through. The two have the same items unless there are ranges.
type walk int

const (
	overRows  walk = iota // the logits
	overCells             // a number for each cell, as the posteriors have
)

// eachRun divides an array's items among the threads. It calls valid for the runs,
// with the index of the first item, and padding, unless that is nil, for the other items.
func (j *job) eachRun(over walk, valid func(w *worker, l *lattice, r run, item int), padding func(item, n int)) {
	count, work, ranged := j.Cells(), cellWork, false
	if over == overRows {
		count, work, ranged = j.RowCount(), j.Vocab+cellWork, j.Layout == backend.Ranged
	}
	// Large tasks keep threads off each other's huge pages; a small batch still needs several each.
	size := max(min(count/(8*j.threads), 1<<21/work), workPerThread/4/work, 1)
	j.parallel(ceilDiv(count, size), func(w *worker, task int) {
		l := &w.view
		for item, end := task*size, task*size+min(size, count-task*size); item < end; {
			b, first, next, perFrame := j.locate(item, count)
			*l = j.lattice(b)
			t, i := (item-first)/perFrame, (item-first)%perFrame
			for stop := min(end, next); item < stop; {
				n, columns := stop-item, span{}
				if t < l.frames {
					if n, columns = min(n, perFrame-i), l.allColumns(); ranged {
						columns = l.computed[t]
					}
				}
				if i < columns.len() {
					n = min(n, columns.len()-i, runLength)
					valid(w, l, run{t, int(columns.from) + i, n}, item)
				} else if padding != nil {
					padding(item, n)
				}
				if item, i = item+n, i+n; i == perFrame {
					t, i = t+1, 0
				}
			}
		}
	})
}

// locate returns the utterance that owns one of count items. It has those from first to next-1, perFrame in each frame.
func (j *job) locate(item, count int) (b, first, next, perFrame int) {
	if j.Layout != backend.Packed {
		area := count / j.Batch
		b = item / area
		return b, b * area, (b + 1) * area, area / j.Frames
	}
	// If the lengths do not account for the rows, every utterance starts at 0, and the last owns them all.
	records := j.records()
	b, next = sort.Search(j.Batch, func(b int) bool { return int(records[b].first) > item })-1, count
	if b+1 < j.Batch {
		next = int(records[b+1].first)
	}
	return b, int(records[b].first), next, int(records[b].labelCount) + 1
}

// A rowArray is the logits or their gradient. Rows are numbered as if they were contiguous.
type rowArray struct {
	first          simd.Rows
	shape, strides [3]int
	even           bool // all rows are evenly spaced, and not only those of a frame
}

func (j *job) rowArray(m backend.Mem, strides [3]int) *rowArray {
	shape := j.RowShape()
	even := j.Layout == backend.Packed || strides[1] == shape[2]*strides[2] && strides[0] == shape[1]*strides[1]
	return &rowArray{simd.Matrix(m.Host, j.DType, strides[2]), shape, strides, even}
}

// from returns the evenly spaced rows that start at the given one.
func (a *rowArray) from(row int) simd.Rows {
	if a.even {
		return a.first.From(row, 0)
	}
	frame := row / a.shape[2]
	return a.first.From(row%a.shape[2], frame/a.shape[1]*a.strides[0]+frame%a.shape[1]*a.strides[1])
}

// evenlySpaced limits how many rows of from(row) may be used.
func (a *rowArray) evenlySpaced(row int) int {
	if a.even {
		return math.MaxInt
	}
	return a.shape[2] - row%a.shape[2]
}

// removeArcs scores every arc -Inf, as those of the cells outside the ranges then stay.
func (j *job) removeArcs() {
	j.eachLattice(func(_ *worker, l *lattice) {
		for k := range j.Arcs {
			fill(l.scores(k), negInf)
		}
	})
}

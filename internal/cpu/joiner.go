package cpu

import (
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

const (
	defaultBudget = 32 << 20
	blockRows     = 16 * simd.PanelRows // cells that a thread takes through the layer at once
	sliceDepth    = 256                 // terms of a GEMM that are summed apart, for accuracy and for the cache
	chunkLength   = 256                 // entries of a row that a worker's own buffers hold
)

// A cell is (t, u) of utterance b.
type cell struct{ b, t, u int32 }

// A matrix has rows of whole panels. What lies beyond its real rows and columns is never used.
type matrix[T simd.Float] struct {
	data   []T
	stride int
}

func (m matrix[T]) row(i, n int) []T { return m.data[i*m.stride:][:n] }
func (m matrix[T]) at(i, j int) *T   { return &m.data[i*m.stride+j] }

// A joiner feeds the first and third passes with logits that it computes, in T, for a tile of cells at a time.
// Its arrays are in Scratch, and their sizes do not depend on the number of threads.
type joiner[T simd.Float] struct {
	*job
	*backend.Joiner
	layer *simd.Layer[T]
	panel int // entries in a row of a panel

	// The weights in panels, each a contiguous (H, panel) of Weight's transpose, or (V, panel) of Weight.
	toLogits, toHidden []T
	bias               []T

	// A tile has a row for each of its cells: the activations, the logits or their
	// gradient, and the gradient of Encoder + Predictor.
	tile                   []cell
	hidden, logits, inputs matrix[T]
	block                  int // rows that a thread takes at a time

	sums[T]
}

// newJoiner lays out the arrays from start, and returns the bytes that they take. With a nil start it only counts.
func newJoiner[T simd.Float](p *backend.Problem, start unsafe.Pointer) (*joiner[T], int) {
	const line = 64
	size := int(unsafe.Sizeof(T(0)))
	j := &joiner[T]{Joiner: p.Joiner, panel: simd.PanelBytes / size}
	skip, used := int(-uintptr(start)%line), 0
	take := func(n int) (array []T) {
		if start != nil {
			array = unsafe.Slice((*T)(unsafe.Add(start, skip+used)), n)
		}
		used += roundUp(n*size, line)
		return array
	}
	// One more line in a stride keeps a column from falling into a few sets of the cache.
	h, v := roundUp(j.Hidden, j.panel), roundUp(p.Vocab, j.panel)
	hStride, vStride := h+line/size, v+line/size
	newMatrix := func(rows, stride int) matrix[T] { return matrix[T]{take(rows * stride), stride} }

	j.toLogits, j.toHidden, j.bias = take(v*j.Hidden), take(h*p.Vocab), take(v)
	j.weight, j.predictor = newMatrix(roundUp(p.Vocab, simd.PanelRows), hStride), newMatrix(p.Columns, h)
	j.encoder, j.biasSum = take(h), take(v)

	budget, cellBytes := j.Budget, int(unsafe.Sizeof(cell{}))
	if budget == 0 {
		budget = defaultBudget
	}
	rows := budget / ((2*hStride+vStride)*size + cellBytes) / simd.PanelRows * simd.PanelRows
	rows = max(min(rows, roundUp(rowCount(p), simd.PanelRows)), simd.PanelRows)
	j.hidden, j.logits, j.inputs = newMatrix(rows, hStride), newMatrix(rows, vStride), newMatrix(rows, hStride)
	if list := take(ceilDiv(rows*cellBytes, size)); list != nil {
		j.tile = unsafe.Slice((*cell)(unsafe.Pointer(&list[0])), rows)[:0]
	}
	return j, used + line
}

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

func joinerBytes(p *backend.Problem) (bytes int) {
	if p.DType == backend.F64 {
		_, bytes = newJoiner[float64](p, nil)
	} else {
		_, bytes = newJoiner[float32](p, nil)
	}
	return bytes
}

// fused is a joiner in either precision.
type fused interface {
	solve()
	backward(backend.Gradients)
}

func (j *job) joiner() fused {
	if j.DType == backend.F64 {
		return startJoiner(j, &j.kernels.Double)
	}
	return startJoiner(j, &j.kernels.Single)
}

func startJoiner[T simd.Float](job *job, layer *simd.Layer[T]) *joiner[T] {
	j, bytes := newJoiner[T](job.Problem, job.Scratch.Host)
	adviseHugePages(job.Scratch.Host, bytes)
	j.job, j.layer = job, layer
	if clear(j.bias); !j.Bias.Absent() {
		j.widen(j.bias[:j.Vocab], j.Bias, 0)
	}
	j.parallel(ceilDiv(j.Vocab, j.panel), func(w *worker, p int) {
		panel := j.toLogits[p*j.panel*j.Hidden:][:j.panel*j.Hidden]
		weights, n := simd.Matrix(j.Weight.Host, j.DType, j.Hidden), min(j.panel, j.Vocab-p*j.panel)
		clear(panel)
		for h := range j.Hidden {
			weights.From(p*j.panel, h).Gather(w.temp[0][:n], nil)
			for i, x := range w.temp[0][:n] {
				panel[h*j.panel+i] = T(x)
			}
		}
	})
	return j
}

// widen fills dst from the entries of an input that start at first.
func (j *joiner[T]) widen(dst []T, input backend.Mem, first int) {
	j.kernels.Row[j.DType].Widen(unsafe.Pointer(&dst[0]), unsafe.Add(input.Host, first*j.DType.Size()), len(dst))
}

// view returns the len(buffer) entries of an input that start at first: in place if they have type T, or else in buffer.
func (j *joiner[T]) view(buffer []T, input backend.Mem, first int) []T {
	if j.DType == j.DType.Wide() {
		return backend.Slice[T](input, first+len(buffer))[first:]
	}
	j.widen(buffer, input, first)
	return buffer
}

// chunk returns one of a worker's buffers, with at most n entries.
func (j *joiner[T]) chunk(w *worker, i, n int) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(&w.chunks[i])), min(n, chunkLength))
}

// eachTile fills j.tile, in order, with the cells that list adds for each frame. The threads visit each
// tile in blocks, and then finish is called. No result depends on where a tile is cut into blocks.
func (j *joiner[T]) eachTile(list func(l *lattice, t int, add func(span)), visit func(w *worker, block []cell, row int), finish func()) {
	task := func(w *worker, i int) { visit(w, j.tile[i*j.block:min((i+1)*j.block, len(j.tile))], i*j.block) }
	process := func() {
		j.block = min(roundUp(ceilDiv(len(j.tile), j.threads), simd.PanelRows), blockRows)
		j.parallel(ceilDiv(len(j.tile), j.block), task)
		finish()
		j.tile = j.tile[:0]
	}
	l, t := new(lattice), 0
	add := func(s span) {
		for u := s.from; u < s.to && !j.failed.Load(); u++ {
			if j.tile = append(j.tile, cell{int32(l.index), int32(t), u}); len(j.tile) == cap(j.tile) {
				process()
			}
		}
	}
	for b := 0; b < j.Batch && !j.stopped(); b++ {
		*l = j.lattice(b)
		for t = range l.frames {
			list(l, t, add)
		}
	}
	if len(j.tile) > 0 {
		process()
	}
}

// privateRows returns where a block goes in the tile if nothing of it is kept: if there is room,
// in the same rows for each of a thread's blocks, since its cache has them.
func (j *joiner[T]) privateRows(w *worker, row int) int {
	if j.threads*j.block <= cap(j.tile) {
		return w.id * j.block
	}
	return row
}

// runs calls visit for each run in a list of cells, with the position of its first cell.
func (w *worker) runs(cells []cell, visit func(l *lattice, r run, i int)) {
	for i, n := 0, 0; i < len(cells); i += n {
		c := cells[i]
		for n = 1; i+n < len(cells) && n < runLength && cells[i+n] == (cell{c.b, c.t, c.u + int32(n)}); {
			n++
		}
		if i == 0 || w.view.index != int(c.b) {
			w.view = w.lattice(int(c.b))
		}
		visit(&w.view, run{int(c.t), int(c.u), n}, i)
	}
}

// project computes the activations and logits of a block, in the tile's rows from row on.
func (j *joiner[T]) project(w *worker, block []cell, row int) simd.Rows {
	w.runs(block, func(l *lattice, r run, first int) {
		encoder := j.view(j.inputs.row(row, j.Hidden), j.Encoder, (l.index*j.Frames+r.t)*j.Hidden) // j.inputs is still free
		for i := range r.n {
			j.activate(j.hidden.row(row+first+i, j.Hidden), encoder, l, r, i)
			copy(j.logits.row(row+first+i, len(j.bias)), j.bias)
		}
	})
	j.multiply(j.logits, j.hidden, j.toLogits, row, len(block), j.Hidden)
	return simd.Rows{Start: unsafe.Pointer(j.logits.at(row, 0)), Stride: j.logits.stride * j.DType.Wide().Size(), Type: j.DType.Wide()}
}

// activate computes the units of cell i of a run, given its frame's row of the encoder.
func (j *joiner[T]) activate(units, encoder []T, l *lattice, r run, i int) {
	j.widen(units, j.Predictor, (l.index*j.Columns+r.u+i)*j.Hidden)
	j.layer.Activations[j.Activation].Apply(units, encoder, T(j.NegativeSlope))
	j.dropout(units, l.padded(r)+i)
}

// dropout masks a row of hidden activations, or of their gradient, given the cell's index in the padded batch.
func (j *joiner[T]) dropout(x []T, cell int) {
	d := &j.Dropout
	if !d.Active() {
		return
	}
	row, adapter := d.Row(cell), x[d.AdapterFrom:]
	drop := func(x []T, row uint32, m backend.Mask) {
		if m.Below > 0 && len(x) > 0 {
			j.layer.Drop(x, row, m.Below, T(m.Scale))
		}
	}
	drop(x[:d.AdapterFrom], row, d.Mask)
	drop(adapter, row, d.Mask)
	// The kernel starts at an even unit, so an odd half's last unit goes through it too, and is put back.
	even := d.AdapterFrom &^ 1
	if len(adapter) > 0 {
		last := x[d.AdapterFrom-1]
		drop(x[even:], backend.RowFrom(row, even), d.Adapter)
		x[d.AdapterFrom-1] = last
	}
}

// multiply adds to n rows of c the GEMM of the same rows of a, which have depth entries, and packed weights.
func (j *joiner[T]) multiply(c, a matrix[T], weights []T, row, n, depth int) {
	for column := 0; column*depth < len(weights); column += j.panel {
		for k := 0; k < depth; k += sliceDepth {
			for i := row; i < row+n; i += simd.PanelRows {
				j.layer.Multiply(c.at(i, column), c.stride, a.at(i, k), a.stride, 1, &weights[column*depth+k*j.panel], j.panel, min(depth-k, sliceDepth))
			}
		}
	}
}

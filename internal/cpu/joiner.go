package cpu

import (
	"cmp"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
	"github.com/gornnt/rnnt/internal/refine"
)

const (
	defaultBudget = 32 << 20
	blockRows     = 16 * simd.PanelRows // cells that a thread takes through the layer at once
	sliceDepth    = 256                 // terms of a GEMM that are summed apart, for accuracy and for the cache
	chunkLength   = 256                 // entries of a row that a worker's own buffers hold
)

// A cell is (t, u) of lattice b, which is an utterance or a loaded section.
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
	shared             matrix[T] // the rows of Weight that every cell's arcs use: see sharedEntry

	// A set of an utterance's tangent planes has each frame's, and then each column's. The first sets of all utterances come first.
	anchors []cell
	planes  matrix[T]
	offsets []T
	// A stored lattice has room for one set. When it gets another, each arc keeps the lower of its two bounds.
	keepsLower bool

	sectionMemory []T

	// A tile has a row for each of its cells: the activations, the logits or their
	// gradient, and the gradient of Encoder + Predictor.
	tile                   []cell
	hidden, logits, inputs matrix[T]
	block                  int // rows that a thread takes at a time
	// The arguments of eachBlock are kept here, so that a tile allocates nothing.
	blocks struct {
		cells []cell
		visit func(w *worker, block []cell, row int)
		task  func(w *worker, i int) // visitBlock
	}

	accumulators[T]
}

// line is the bytes in a line of the cache.
const line = 64

// tileRowBytes is what a cell takes in a tile.
func tileRowBytes(p *backend.Problem) int {
	stride := func(entries int) int { return roundUp(entries*p.DType.Wide().Size(), simd.PanelBytes) + line }
	return 2*stride(p.Joiner.Hidden) + stride(p.Vocab) + sizeOf[cell]()
}

// tileRows is the number of cells in a tile, of which each takes rowBytes. A budget of 0 stands for the default.
func tileRows(p *backend.Problem, budget, rowBytes int) int {
	rows := cmp.Or(budget, defaultBudget) / rowBytes / simd.PanelRows * simd.PanelRows
	return max(min(rows, roundUp(p.RowCount(), simd.PanelRows)), simd.PanelRows)
}

// ownTileRows is tileRows for a joiner that shares its budget with no other.
func ownTileRows(p *backend.Problem) int { return tileRows(p, p.Joiner.Budget, tileRowBytes(p)) }

func sizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }

// newJoiner lays out the arrays from start, for tiles of that many rows, and returns the bytes that they take.
// With a nil start it only counts.
func newJoiner[T simd.Float](p *backend.Problem, rows int, start unsafe.Pointer) (*joiner[T], int) {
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
	const cellBytes = int(unsafe.Sizeof(cell{}))
	takeCells := func(n int) []cell {
		if array := take(ceilDiv(n*cellBytes, size)); array != nil {
			return unsafe.Slice((*cell)(unsafe.Pointer(&array[0])), n)[:0]
		}
		return nil
	}
	// One more line in a stride keeps a column from falling into a few sets of the cache.
	h, v := roundUp(j.Hidden, j.panel), roundUp(p.Vocab, j.panel)
	hStride, vStride := h+line/size, v+line/size
	newMatrix := func(rows, stride int) matrix[T] { return matrix[T]{take(rows * stride), stride} }

	j.toLogits, j.toHidden, j.bias = take(v*j.Hidden), take(h*p.Vocab), take(v)
	j.weight, j.predictor = newMatrix(roundUp(p.Vocab, simd.PanelRows), hStride), newMatrix(p.Columns, h)
	j.encoder, j.biasSum = take(h), take(v)

	j.hidden, j.logits, j.inputs = newMatrix(rows, hStride), newMatrix(rows, vStride), newMatrix(rows, hStride)
	j.tile, j.shared = takeCells(rows), newMatrix(p.Planes, h)
	if lines := p.Frames + p.Columns; refine.Applies(p) || p.Sectioned() {
		if p.Sectioned() {
			lines *= p.Batch
			j.sectionMemory = take(loadedSections * sectionBytes(p) / size)
		}
		sets := refine.PlaneSets(p)
		j.anchors, j.planes, j.offsets = takeCells(lines), newMatrix(sets*lines, h), take(sets*lines)
	}
	return j, used + line
}

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

func joinerBytes(p *backend.Problem, rows int) (bytes int) {
	if p.DType == backend.F64 {
		_, bytes = newJoiner[float64](p, rows, nil)
	} else {
		_, bytes = newJoiner[float32](p, rows, nil)
	}
	return bytes
}

// fused is a joiner in either precision.
type fused interface {
	comparedJoiner
	solve()
	backward(backend.Gradients)
	alignSections(backend.Alignment)
	sectionPosteriors(blank, label simd.Rows)
}

func (j *job) joiner() fused {
	if j.started == nil {
		j.started = j.startJoiner(ownTileRows(j.Problem))
	}
	return j.started
}

func (j *job) startJoiner(rows int) fused {
	if j.DType == backend.F64 {
		return startJoiner(j, rows, &j.kernels.Double)
	}
	return startJoiner(j, rows, &j.kernels.Single)
}

func startJoiner[T simd.Float](job *job, rows int, layer *simd.Layer[T]) *joiner[T] {
	j, bytes := newJoiner[T](job.Problem, rows, job.Scratch.Host)
	adviseHugePages(job.Scratch.Host, bytes)
	job.sectionPlanes = unsafe.Pointer(unsafe.SliceData(j.sectionMemory))
	j.job, j.layer, j.blocks.task = job, layer, j.visitBlock
	if clear(j.bias); !j.Bias.Absent() {
		j.widen(j.bias[:j.Vocab], j.Bias, 0)
	}
	for k := range 1 + j.BigBlanks + j.Durations {
		j.widen(j.shared.row(k, j.Hidden), j.Weight, j.sharedEntry(k)*j.Hidden)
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
	process := func() {
		j.eachBlock(j.tile, visit)
		finish()
		j.tile = j.tile[:0]
	}
	l, t := new(lattice), 0
	add := func(s span) {
		for u := s.from; u < s.to && !j.failed.Load(); u++ {
			if j.tile = append(j.tile, cell{int32(l.slot), int32(t), u}); len(j.tile) == cap(j.tile) {
				process()
			}
		}
	}
	count := j.Batch
	if j.viewsSections {
		count = len(j.loaded)
	}
	for b := 0; b < count && !j.stopped(); b++ {
		*l = j.listed(b)
		for t = range l.frames {
			list(l, t, add)
		}
	}
	if len(j.tile) > 0 {
		process()
	}
}

// eachBlock shares a tile's cells among the threads. visit gets a block, and its first row in the tile.
func (j *joiner[T]) eachBlock(cells []cell, visit func(w *worker, block []cell, row int)) {
	j.block = min(roundUp(ceilDiv(len(cells), j.threads), simd.PanelRows), blockRows)
	j.blocks.cells, j.blocks.visit = cells, visit
	j.parallel(ceilDiv(len(cells), j.block), j.blocks.task)
}

func (j *joiner[T]) visitBlock(w *worker, i int) {
	cells := j.blocks.cells
	j.blocks.visit(w, cells[i*j.block:min((i+1)*j.block, len(cells))], i*j.block)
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
		if i == 0 || w.view.slot != int(c.b) {
			w.view = w.listed(int(c.b))
		}
		visit(&w.view, run{int(c.t), int(c.u), n}, i)
	}
}

// project computes the activations and logits of a block, in the tile's rows from row on.
func (j *joiner[T]) project(w *worker, block []cell, row int) simd.Rows {
	w.runs(block, func(l *lattice, r run, first int) {
		encoder := j.view(j.inputs.row(row, j.Hidden), j.Encoder, l.frame(r.t)*j.Hidden) // j.inputs is still free
		for i := range r.n {
			j.activate(j.hidden.row(row+first+i, j.Hidden), encoder, l, r, i)
			copy(j.logits.row(row+first+i, len(j.bias)), j.bias)
		}
	})
	j.multiply(j.logits, j.hidden, j.toLogits, row, len(block), j.Hidden)
	return simd.Rows{Start: unsafe.Pointer(j.logits.at(row, 0)), Stride: j.logits.stride * j.DType.Wide().Size(), Type: j.DType.Wide()}
}

// activate computes the hidden activations of cell i of a run, given its frame's row of the encoder.
func (j *joiner[T]) activate(hidden, encoder []T, l *lattice, r run, i int) {
	j.widen(hidden, j.Predictor, l.column(r.u+i)*j.Hidden)
	j.layer.Activations[j.Activation].Apply(hidden, encoder, T(j.NegativeSlope))
	j.dropout(hidden, l.padded(r)+i)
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

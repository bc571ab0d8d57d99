package cpu

import (
	"math"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// accumulators are the gradients so far. Each entry is summed by one thread, in the order of the cells.
type accumulators[T simd.Float] struct {
	weight    matrix[T]
	biasSum   []T
	last      cell      // the latest cell that was added
	predictor matrix[T] // of last's utterance
	encoder   []T       // of last's frame
	out       backend.Gradients
	outType   backend.DType

	// The pieces of each gradient that threads share, or 0 if it is not wanted.
	weightTasks, inputTasks, biasTasks int
	sumTask                            func(w *worker, task int) // sum, kept so that a tile allocates nothing
}

// noCell comes before the first cell and after the last.
var noCell = cell{b: -1}

// backward is the third pass. For each tile, threads first take blocks of cells
// back through the layer, and then take pieces of the gradients, and sum over those cells.
func (j *joiner[T]) backward(out backend.Gradients) {
	j.startGradients(out, j.DType)
	addCells := func() { j.eachTile(j.listUnskipped, j.differentiate, func() { j.addTile(j.tile) }) }
	if j.Sectioned() {
		clear(j.planes.data[:j.planeSet(1)*j.planes.stride])
		j.newSections().EachComputed(func(bool) { j.inSections(addCells) })
	} else {
		addCells()
	}
	j.finishGradients()
}

// startGradients clears the accumulators of the gradients that are wanted, which have that type.
func (j *joiner[T]) startGradients(out backend.Gradients, dtype backend.DType) {
	j.out, j.outType, j.last, j.sumTask = out, dtype, noCell, j.sum
	if anyPoisoned := j.resetOutputs(); anyPoisoned {
		j.out.Weight, j.out.Bias = backend.Mem{}, backend.Mem{}
	}
	if !j.out.Encoder.Absent() || !j.out.Predictor.Absent() {
		j.inputTasks = ceilDiv(j.Hidden, j.panel)
		j.packWeights()
	}
	if !j.out.Weight.Absent() {
		j.weightTasks = ceilDiv(j.Vocab, blockRows) * ceilDiv(j.Hidden, weightPanels*j.panel)
		clear(j.weight.data)
	}
	if !j.out.Bias.Absent() {
		j.biasTasks = ceilDiv(j.Vocab, j.panel)
		clear(j.biasSum)
	}
}

// addTile adds the tile's rows, which belong to those cells, to the accumulators.
func (j *joiner[T]) addTile(cells []cell) {
	j.tile = cells
	j.parallel(j.weightTasks+j.inputTasks+j.biasTasks, j.sumTask)
	j.last = cells[len(cells)-1]
}

func (j *joiner[T]) sum(w *worker, task int) {
	switch {
	case task < j.weightTasks:
		j.sumWeight(task)
	case task < j.weightTasks+j.inputTasks:
		j.sumInputs(w, (task-j.weightTasks)*j.panel)
	default:
		j.sumBias(w, (task-j.weightTasks-j.inputTasks)*j.panel)
	}
}

// finishGradients writes what the accumulators still hold.
func (j *joiner[T]) finishGradients() {
	if j.Sectioned() {
		j.storeInputGradients()
	} else {
		j.parallel(j.inputTasks, func(w *worker, i int) { j.flush(w, j.last, noCell, i*j.panel) })
	}
	j.parallel(ceilDiv(j.Vocab, blockRows), func(w *worker, i int) {
		first, end := i*blockRows, min((i+1)*blockRows, j.Vocab)
		j.store(w, j.out.Bias, first, j.biasSum[first:end])
		for v := first; v < end; v++ {
			j.store(w, j.out.Weight, v*j.Hidden, j.weight.row(v, j.Hidden))
		}
	})
}

// listUnskipped adds the cells of a frame that Forward computed, and whose weight reaches the skip threshold.
func (j *joiner[T]) listUnskipped(l *lattice, t int, add func(span)) {
	if _, status := j.gradScale(l); status != sound || t >= int(l.own[0].to) {
		return
	}
	columns := l.computedIn(t).within(l.own[1])
	computed, minWeight := run{t, 0, int(columns.to)}, math.Log(j.SkipBelow)
	for u := int(columns.from); ; u++ {
		if u = l.skip(computed, minWeight, u, forwards); u == computed.n {
			return
		}
		add(span{int32(u), int32(u + 1)})
	}
}

// resetOutputs zeroes the gradients of the inputs, writes NaN wherever a poisoned utterance reaches, and reports whether there is one.
func (j *joiner[T]) resetOutputs() (anyPoisoned bool) {
	reset := func(out backend.Mem, width, first, bad, rows int) {
		if !out.Absent() {
			m := simd.Matrix(out.Host, j.outType, width)
			m.Poison(first, bad)
			m.Zero(first+bad, rows-bad)
		}
	}
	j.eachLattice(func(_ *worker, l *lattice) {
		frames, columns := 0, 0
		if _, status := j.gradScale(l); status == poisoned {
			frames, columns = l.frames, l.width
		}
		reset(j.out.Encoder, j.Hidden, l.index*j.Frames, frames, j.Frames)
		reset(j.out.Predictor, j.Hidden, l.index*j.Columns, columns, j.Columns)
	})
	for b := range j.Batch {
		l := j.lattice(b)
		if _, status := j.gradScale(&l); status == poisoned {
			reset(j.out.Weight, j.Hidden, 0, j.Vocab, j.Vocab)
			reset(j.out.Bias, 1, 0, j.Vocab, j.Vocab)
			return true
		}
	}
	return false
}

func (j *joiner[T]) packWeights() {
	j.parallel(ceilDiv(j.Hidden, j.panel), func(_ *worker, p int) {
		panel, n := j.toHidden[p*j.panel*j.Vocab:][:j.panel*j.Vocab], min(j.panel, j.Hidden-p*j.panel)
		clear(panel)
		for v := range j.Vocab {
			j.widen(panel[v*j.panel:][:n], j.Weight, v*j.Hidden+p*j.panel)
		}
	})
}

// differentiate fills a block's rows of the tile.
func (j *joiner[T]) differentiate(w *worker, block []cell, row int) {
	z := j.project(w, block, row)
	w.runs(block, func(l *lattice, r run, i int) {
		gradScale, _ := j.gradScale(l)
		w.gradient(l, r, gradScale, z.From(i, 0), z.From(i, 0))
	})
	j.backToInputs(w, block, row)
}

// backToInputs takes a block's gradient of the logits back to that of Encoder + Predictor, if either's is wanted.
func (j *joiner[T]) backToInputs(w *worker, block []cell, row int) {
	if j.inputTasks == 0 {
		return
	}
	clear(j.inputs.row(row, len(block)*j.inputs.stride))
	j.multiply(j.inputs, j.logits, j.toHidden, row, len(block), j.Vocab)
	w.runs(block, func(l *lattice, r run, first int) {
		for i := range r.n {
			inputs := j.inputs.row(row+first+i, j.Hidden)
			j.dropout(inputs, l.padded(r)+i)
			for h := 0; h < j.Hidden; h += chunkLength { // the tile has no room for pre-activations, so they are summed again
				sum := j.chunk(w, 0, j.Hidden-h)
				j.widen(sum, j.Predictor, l.column(r.u+i)*j.Hidden+h)
				j.layer.Add(sum, j.view(j.chunk(w, 1, len(sum)), j.Encoder, l.frame(r.t)*j.Hidden+h))
				j.layer.Activations[j.Activation].Chain(inputs[h:][:len(sum)], sum, T(j.NegativeSlope))
			}
		}
	})
}

// weightPanels is the width of the piece of the weight's gradient that is one task.
const weightPanels = 2

func (j *joiner[T]) sumWeight(task int) {
	cells, width := len(j.tile), weightPanels*j.panel
	across := ceilDiv(j.Hidden, width)
	firstRow, firstColumn := task/across*blockRows, task%across*width
	for k := 0; k < cells; k += sliceDepth {
		for h := firstColumn; h < min(firstColumn+width, j.Hidden); h += j.panel {
			for v := firstRow; v < min(firstRow+blockRows, j.Vocab); v += simd.PanelRows {
				j.layer.Multiply(j.weight.at(v, h), j.weight.stride, j.logits.at(k, v), 1, j.logits.stride,
					j.hidden.at(k, h), j.hidden.stride, min(cells-k, sliceDepth))
			}
		}
	}
}

func (j *joiner[T]) sumBias(w *worker, column int) {
	cells, partial := len(j.tile), unsafe.Slice((*T)(unsafe.Pointer(&w.temp[0])), j.panel)
	for k := 0; k < cells; k += sliceDepth {
		clear(partial)
		for i := k; i < min(k+sliceDepth, cells); i++ {
			j.layer.Add(partial, j.logits.row(i, column+j.panel)[column:])
		}
		j.layer.Add(j.biasSum[column:][:j.panel], partial)
	}
}

// sumInputs adds one panel's width of a tile to the gradients of the encoder and the predictor.
func (j *joiner[T]) sumInputs(w *worker, column int) {
	last, end := j.last, column+j.panel
	if j.Sectioned() { // sections come in no order, so every frame and column has an accumulator
		w.runs(j.tile, func(l *lattice, r run, first int) {
			for i := range r.n {
				inputs := j.inputs.row(first+i, end)[column:]
				j.layer.Add(j.planes.row(j.framePlane(l, r.t), end)[column:], inputs)
				j.layer.Add(j.planes.row(j.columnPlane(l, r.u+i), end)[column:], inputs)
			}
		})
		return
	}
	for i, c := range j.tile {
		if c.t != last.t || c.b != last.b {
			j.flush(w, last, c, column)
		}
		inputs := j.inputs.row(i, end)[column:]
		j.layer.Add(j.encoder[column:end], inputs)
		j.layer.Add(j.predictor.row(int(c.u), end)[column:], inputs)
		last = c
	}
}

// flush writes and restarts the sums that end with the cell last, when next is in another frame.
func (j *joiner[T]) flush(w *worker, last, next cell, column int) {
	end := min(column+j.panel, j.Hidden)
	if last != noCell {
		j.store(w, j.out.Encoder, (int(last.b)*j.Frames+int(last.t))*j.Hidden+column, j.encoder[column:end])
	}
	clear(j.encoder[column:][:j.panel])
	if next.b == last.b {
		return
	}
	for u := range j.Columns {
		if last != noCell {
			j.store(w, j.out.Predictor, (int(last.b)*j.Columns+u)*j.Hidden+column, j.predictor.row(u, end)[column:])
		}
		clear(j.predictor.row(u, column+j.panel)[column:])
	}
}

// store rounds x to the entries of a gradient that start at first, if it is wanted.
func (j *joiner[T]) store(w *worker, out backend.Mem, first int, x []T) {
	for done := 0; done < len(x) && !out.Absent(); done += runLength {
		piece := w.temp[0][:min(len(x)-done, runLength)]
		for i := range piece {
			piece[i] = float64(x[done+i])
		}
		simd.Matrix(out.Host, j.outType, 1).From(first+done, 0).Scatter(piece, nil)
	}
}

package cpu

import (
	"context"
	"math"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
)

// A comparison takes two joiners through the same tiles of cells. divergence_rows.go has what it does with a cell's two rows.
type comparison struct {
	*backend.Divergence
	job   *job // the student's, whose workers take the blocks of a tile through both joiners
	sides [2]comparedJoiner

	spans    []span    // (Batch, Frames): the columns that are compared
	totals   []totals  // (Batch)
	rowCosts []float64 // of a tile
}

// totals are an utterance's sums over its cells.
type totals struct {
	cost, weight, leftOut float64
	compared              int64
	gradScale             float64
}

// A comparedJoiner is a joiner in either precision.
type comparedJoiner interface {
	eachTile(list func(l *lattice, t int, add func(span)), visit func(w *worker, block []cell, row int), finish func())
	currentTile() []cell
	project(w *worker, block []cell, row int) simd.Rows
	scaleLogits(row, n int, factor float64)
	startGradients(out backend.Gradients, dtype backend.DType)
	backToInputs(w *worker, block []cell, row int)
	addTile(cells []cell)
	finishGradients()
}

// comparisonLayout is where the parts of a comparison lie in its scratch memory, in bytes.
type comparisonLayout struct {
	tileRows                       int
	spans, totals, rowCosts, bytes int
	states, joiners                [2]int
}

func layOutComparison(d *backend.Divergence) (l comparisonLayout) {
	take := func(bytes int) int {
		start := l.bytes
		l.bytes += roundUp(bytes, 8)
		return start
	}
	p := &d.Student.Problem
	l.tileRows = tileRows(p, d.Budget(), tileRowBytes(p)+tileRowBytes(&d.Teacher.Problem))
	l.spans, l.totals, l.rowCosts = take(sizeOf[span]()*p.Batch*p.Frames), take(sizeOf[totals]()*p.Batch), take(8*l.tileRows)
	for i, s := range d.Sides() {
		l.states[i], l.joiners[i] = take(s.StateLayout().Bytes), take(joinerBytes(&s.Problem, l.tileRows))
	}
	return l
}

// CompareScratchBytes implements [backend.Backend].
func (Backend) CompareScratchBytes(d *backend.Divergence) int { return layOutComparison(d).bytes }

// Compare implements [backend.Backend].
func (Backend) Compare(ctx context.Context, d *backend.Divergence) error {
	l, p := layOutComparison(d), &d.Student.Problem
	for i, s := range d.Sides() {
		s.State, s.Scratch = d.Scratch.Add(l.states[i]), d.Scratch.Add(l.joiners[i])
	}
	c := &comparison{
		Divergence: d, spans: backend.Slice[span](d.Scratch.Add(l.spans), p.Batch*p.Frames),
		totals: backend.Slice[totals](d.Scratch.Add(l.totals), p.Batch), rowCosts: backend.Slice[float64](d.Scratch.Add(l.rowCosts), l.tileRows),
	}
	for b := 0; p.Validate && b < p.Batch; b++ {
		if err := p.Explain(b, d.Check(b)); err != nil {
			return err
		}
	}
	return perform(ctx, p, func(student *job) {
		err := perform(ctx, &d.Teacher.Problem, func(teacher *job) {
			c.job = student
			for i, j := range [...]*job{student, teacher} {
				j.resetState()
				for b := range j.Batch {
					if d.Check(b).Kind != backend.NoFault {
						j.records()[b] = record{status: faulty}
					}
				}
				c.sides[i] = j.startJoiner(l.tileRows)
			}
			c.run()
		})
		if err != nil {
			student.fail(err)
		}
	})
}

func (c *comparison) run() {
	j, student := c.job, c.sides[0]
	j.eachLattice(func(_ *worker, l *lattice) { c.chooseCells(l) })
	divisor := c.divisor()
	for b := range c.totals {
		c.totals[b].gradScale = c.upstream(b) / divisor / c.Temperature
	}
	var wanted []comparedJoiner
	for i, s := range c.Sides() {
		if s.Gradients != (backend.Gradients{}) {
			c.sides[i].startGradients(s.Gradients, s.GradientType)
			wanted = append(wanted, c.sides[i])
		}
	}
	student.eachTile(func(l *lattice, t int, add func(span)) { add(c.spans[l.frame(t)]) }, func(w *worker, block []cell, row int) {
		c.compareBlock(w, block, row)
		for _, side := range wanted {
			side.backToInputs(w, block, row)
		}
	}, func() {
		tile := student.currentTile()
		for i, cell := range tile {
			c.totals[cell.b].cost += c.rowCosts[i]
		}
		for _, side := range wanted {
			side.addTile(tile)
		}
	})
	if j.stopped() {
		return
	}
	for _, side := range wanted {
		side.finishGradients()
	}
	c.writeResults(divisor)
}

// compareBlock replaces a block's logits, on both sides, by their gradients.
func (c *comparison) compareBlock(w *worker, block []cell, row int) {
	var logits [2]simd.Rows
	for i, side := range c.sides {
		if logits[i] = side.project(w, block, row); c.Temperature != 1 {
			side.scaleLogits(row, len(block), 1/c.Temperature)
		}
	}
	for i, cell := range block {
		weights, _ := c.weigh((int(cell.b)*w.Frames+int(cell.t))*w.Columns + int(cell.u))
		c.rowCosts[row+i] = w.compareRows(rowPair{logits[0].From(i, 0), logits[1].From(i, 0)}, weights, c.totals[cell.b].gradScale)
	}
}

// weigh returns a cell's weight in the direction in which each side is the reference, and whether the cell must be compared.
func (c *comparison) weigh(cell int) (weights [2]float64, needed bool) {
	for i := 2 - c.Directions(); i < 2; i++ {
		s, weight := c.Sides()[i], 1.0
		if !c.Uniform {
			weight = load(s.Occupancy.Blank, s.DType.Wide(), cell) + load(s.Occupancy.Label, s.DType.Wide(), cell)
		}
		weights[i], needed = weight/float64(c.Directions()), needed || !(weight < s.SkipBelow)
	}
	return weights, needed
}

// chooseCells takes, in each frame, the columns from the first to the last that is needed.
func (c *comparison) chooseCells(l *lattice) {
	sums := totals{}
	for t := range l.frames {
		first, columns := l.frame(t)*c.job.Columns, span{}
		for u := range l.width {
			if _, needed := c.weigh(first + u); needed {
				columns = columns.hull(span{int32(u), int32(u + 1)})
			}
		}
		for u := range l.width {
			weights, _ := c.weigh(first + u)
			if sums.weight += weights[0] + weights[1]; !columns.has(u) {
				sums.leftOut += weights[0] + weights[1]
			}
		}
		c.spans[l.frame(t)] = columns
		sums.compared += int64(columns.len())
	}
	for _, s := range c.Sides() {
		if bounds := s.Occupancy.ErrorBound; !bounds.Absent() && l.status != faulty {
			sums.leftOut += load(bounds, s.DType.Wide(), l.index) * float64(c.PathCells()) / float64(c.Directions())
		}
	}
	if l.status == faulty {
		sums.cost = math.NaN()
	}
	c.totals[l.index] = sums
}

func (c *comparison) divisor() float64 {
	if c.job.Reduction != backend.MeanCell {
		return c.job.reductionDivisor()
	}
	weight := 0.0
	for _, sums := range c.totals {
		weight += sums.weight
	}
	if !(weight > 0) { // a NaN weight is in its own utterance's cost already
		return 1
	}
	return weight
}

// upstream returns utterance b's upstream gradient, or NaN if that is not finite.
func (c *comparison) upstream(b int) float64 {
	if c.Upstream.Absent() {
		return 1
	}
	if c.job.Reduction != backend.None {
		b = 0
	}
	upstream := load(c.Upstream, c.CostType(), b)
	return upstream + 0*upstream
}

func (c *comparison) writeResults(divisor float64) {
	j, r, sum := c.job, c.Report, 0.0
	for b, sums := range c.totals {
		sums.cost = max(sums.cost, 0) // a term can be negative only where one of its two probabilities has underflowed
		if sum += sums.cost; j.Reduction == backend.None {
			store(c.Costs, c.CostType(), b, sums.cost)
		}
		if l := j.lattice(b); !r.Cells.Absent() {
			backend.Slice[int64](r.Cells, j.Batch)[b] = int64(l.frames * l.width)
		}
		if !r.Computed.Absent() {
			backend.Slice[int64](r.Computed, j.Batch)[b] = sums.compared
		}
		if !r.ErrorBound.Absent() {
			store(r.ErrorBound, c.CostType(), b, sums.leftOut)
		}
	}
	if j.Reduction != backend.None {
		store(c.Costs, c.CostType(), 0, sum/divisor)
	}
}

// load reads element i of an array of F32 or F64, and store writes it.
func load(array backend.Mem, dtype backend.DType, i int) float64 {
	if dtype == backend.F64 {
		return backend.Slice[float64](array, i+1)[i]
	}
	return float64(backend.Slice[float32](array, i+1)[i])
}

func store(array backend.Mem, dtype backend.DType, i int, value float64) {
	simd.Matrix(array.Host, dtype, 1).From(i, 0).Scatter([]float64{value}, nil)
}

func (j *joiner[T]) currentTile() []cell { return j.tile }

func (j *joiner[T]) scaleLogits(row, n int, factor float64) {
	for i := range n {
		logits := j.logits.row(row+i, j.Vocab)
		for v, z := range logits {
			logits[v] = T(float64(z) * factor)
		}
	}
}

package gpu

import (
	"context"
	"math/bits"

	"github.com/gornnt/rnnt/internal/backend"
)

// A comparison takes two joiners through the same tiles of cells. Their logits stay in the wide type, since the
// difference between two models that nearly agree would not survive 16 bits.
type comparison struct {
	*queue // its problem, block and scratch are those of one side at a time: see use
	*backend.Divergence
	comparisonScratch
	blocks [2]problemBlock
}

// comparisonScratch is where a comparison's buffers lie in Divergence.Scratch. Arrays of two have the student's and the teacher's.
type comparisonScratch struct {
	sides              [2]scratch
	states, wideLogits [2]uintptr
	constants          rowConstants

	frameSums, utteranceSums, rowCosts, end uintptr
}

const (
	student, teacher = 0, 1
	sumsBytes        = 16 // of the kernels' WeightSums, and of their UtteranceSums
)

func (g *gpuBackend) planComparison(d *backend.Divergence, base uintptr) (c comparisonScratch) {
	p, costBytes := &d.Student.Problem, d.CostType().Size()
	// A side's tile has room for the gradient of its logits, if it can have one, and then for the wide logits.
	gradientBytes := [2]int{student: p.DType.Size(), teacher: int(flag(d.Symmetric)) * d.Teacher.DType.Size()}
	vocabPitch, rowBytes := roundUp(p.Vocab, 64), 0
	var logitBytes [2]int
	for i, s := range d.Sides() {
		logitBytes[i] = gradientBytes[i] + s.DType.Wide().Size()
		rowBytes += vocabPitch*logitBytes[i] + s.Joiner.Hidden*s.DType.Size() + tileRowBytes(s.DType)
	}
	rows := g.comparedRows(d, rowBytes)

	l := layout{next: base, align: scratchAlign}
	for i, s := range d.Sides() {
		c.states[i], c.constants.biases[i] = l.take(s.StateLayout().Bytes), l.take(vocabPitch*costBytes)
		c.sides[i] = g.planTiles(&s.Problem, l.take(0), rows, logitBytes[i])
		c.wideLogits[i] = c.sides[i].logits + uintptr(c.sides[i].tileRows*vocabPitch*gradientBytes[i])
		l.next = c.sides[i].end
	}
	// The list of cells, and the scale of the gradients, are the student's.
	s, t := &c.sides[student], &c.sides[teacher]
	t.spans, t.starts, t.columnFrames, t.gradScale = s.spans, s.starts, s.columnFrames, s.gradScale
	c.constants.gradFactors, c.rowCosts = l.take(p.Batch*costBytes), l.take(p.Cells()*costBytes)
	c.frameSums, c.utteranceSums = l.take(p.Batch*p.Frames*sumsBytes), l.take(p.Batch*sumsBytes)
	c.end = l.next
	return c
}

// comparedRows is the most rows in a tile, of which each takes rowBytes on both sides together.
func (g *gpuBackend) comparedRows(d *backend.Divergence, rowBytes int) int {
	cells, budget := d.Student.Cells(), d.Budget()
	if budget == 0 {
		budget = min(max(cells*rowBytes/20, 240<<20), 1<<30)
	}
	rows := max(budget/rowBytes/tileRowUnit, 1) * tileRowUnit
	if halfWave := roundUp(tileRowUnit*g.info.SMs/2, tileRowUnit); rows > halfWave {
		rows -= rows % halfWave
	}
	return min(rows, roundUp(cells, tileRowUnit))
}

func (g *gpuBackend) CompareScratchBytes(d *backend.Divergence) int {
	return int(g.planComparison(d, 0).end) + scratchAlign
}

func (g *gpuBackend) Compare(ctx context.Context, d *backend.Divergence) error {
	return g.run(ctx, &d.Student.Problem, func(q *queue) {
		c := &comparison{queue: q, Divergence: d, comparisonScratch: g.planComparison(d, d.Scratch.Device)}
		for i, s := range d.Sides() {
			s.State.Device = c.states[i]
			c.blocks[i] = newProblemBlock(&s.Problem, &c.sides[i])
		}
		// Only the divergence's own kernels read it here, and they take it for the costs' type.
		c.blocks[student].dtype = d.CostType()
		d.Teacher.Validate = false // choose_compared finds the teacher's faults
		c.run()
	})
}

// use points the queue at one side.
func (c *comparison) use(side int) *backend.Side {
	s := c.Sides()[side]
	c.p, c.block, c.scratch = &s.Problem, c.blocks[side], c.sides[side]
	return s
}

// eachSide visits the teacher, and then the student, at whom it leaves the queue.
func (c *comparison) eachSide(visit func(side int, s *backend.Side)) {
	visit(teacher, c.use(teacher))
	visit(student, c.use(student))
}

// eachLearner is eachSide for those whose gradients are wanted.
func (c *comparison) eachLearner(visit func(side int, s *backend.Side)) {
	c.eachSide(func(side int, s *backend.Side) {
		if s.Gradients != (backend.Gradients{}) {
			visit(side, s)
		}
	})
}

func (c *comparison) run() {
	c.eachSide(func(int, *backend.Side) {
		c.check()
		c.padInputs(false)
	})
	c.chooseCells()
	c.eachLearner(func(int, *backend.Side) { // while the host waits for the list
		s := &c.scratch
		c.zero(s.encoderAccumulators, s.weightAccumulators)
		c.zero(s.rowScales, s.blankErrors+uintptr(s.tileRows*c.p.DType.Wide().Size()))
	})

	list, weightOutput := c.awaitList(), StoreWide
	c.eachTile(list, min(c.sides[student].tileRows, c.sides[teacher].tileRows), func(t tile) {
		c.compareTile(t)
		c.eachLearner(func(side int, s *backend.Side) {
			t.logits = c.scratch.logits
			if !s.Gradients.Bias.Absent() {
				c.passOverColumns(t, c.scratch.biasAccumulators, true)
			}
			c.hasTinyFactors = true // the more the models agree, the smaller it is
			c.addTile(list, t, s.Gradients, weightOutput)
			c.hasTinyFactors = false
		})
		weightOutput = AddWide
	})

	args := sumDivergenceArgs{
		weighings: c.weighings(), frameSums: c.frameSums, rowCosts: c.rowCosts, starts: c.scratch.starts, sums: c.utteranceSums,
		report: report{c.Report.Cells.Device, c.Report.Computed.Device, c.Report.ErrorBound.Device},
		costs:  c.Costs.Device, gradScale: c.scratch.gradScale,
	}
	for i := range args.weighings { // here a share multiplies only the error bounds
		args.weighings[i].share *= float64(c.PathCells())
	}
	sumDivergenceKernel.launch(c.queue, grid{blocks: c.p.Batch}, args)
	finishDivergenceKernel.launch(c.queue, grid{blocks: 1}, args)
	c.eachLearner(func(_ int, s *backend.Side) {
		if weightOutput == StoreWide { // no cell was compared
			c.zero(c.scratch.weightAccumulators, c.scratch.blas)
		}
		rounded := s.Problem // the kernel is chosen by the problem's type
		rounded.DType, c.p = s.GradientType, &rounded
		c.roundGradients(s.Gradients)
	})
	c.collect()
}

func (c *comparison) weighings() (all [2]weighing) {
	for i := 2 - c.Directions(); i < 2; i++ {
		s := c.Sides()[i]
		all[i] = weighing{
			blank: s.Occupancy.Blank.Device, label: s.Occupancy.Label.Device, errorBounds: s.Occupancy.ErrorBound.Device,
			share: 1 / float64(c.Directions()), skipBelow: s.SkipBelow, isDouble: flag(s.DType == backend.F64),
		}
	}
	return all
}

func (c *comparison) bias(side int) reals {
	return reals{data: c.sides[side].bias, dtype: c.Sides()[side].DType}
}

// chooseCells lists the cells that are compared.
func (c *comparison) chooseCells() {
	p, t, q := c.p, &c.blocks[teacher], c.queue
	weighFramesKernel.launch(q, grid{blocks: ceilDiv(p.Batch*p.Frames, kListFrames)},
		weighFramesArgs{weighings: c.weighings(), spans: c.scratch.spans, frameSums: c.frameSums})
	args := chooseComparedArgs{
		choice: c.choice(), teacher: teacherBatch{t.targets, t.logitLengths, t.targetLengths, t.windows, int64(t.targetWidth)},
		biases: [2]reals{c.bias(student), c.bias(teacher)}, constants: c.constants,
		upstream: c.Upstream.Device, gradScale: c.scratch.gradScale, hostRows: c.hostRows(), temperature: c.Temperature,
	}
	if c.faults {
		args.faults = uintptr(c.box.memory)
	}
	chooseComparedKernel.launch(q, grid{blocks: p.Batch + 1}, args)
	c.post()
	var columnFrames uintptr
	for _, s := range c.Sides() {
		columnFrames |= ifWanted(s.Gradients.Predictor, c.scratch.columnFrames)
	}
	c.listCells(columnFrames)
}

// compareTile computes a tile's logits on both sides, and from them its rows' costs and the tiles of the gradients.
func (c *comparison) compareTile(t tile) {
	args := compareRowsArgs{
		weighings: c.weighings(), constants: c.constants, cells: t.cells, rowCosts: c.rowCosts + uintptr(t.first*c.CostType().Size()),
		listEnd: t.listEnd, inverseTemperature: 1 / c.Temperature, rows: t.count,
	}
	c.eachSide(func(side int, s *backend.Side) {
		product := c.computeActivations(t)
		product.C, product.Output = c.wideLogits[side], StoreWide
		c.gemm(product)
		args.tiles[side] = comparedTile{logits: product.C, bias: c.bias(side)}
		if s.Gradients != (backend.Gradients{}) {
			args.tiles[side].gradient = c.scratch.logits
		}
	})
	k := compareFloatKernel
	if c.CostType() == backend.F64 {
		k = compareDoubleKernel
	}
	// A row gets the fewest threads that can keep it in their registers.
	args.log2Lanes = int32(bits.Len(uint(min(max(ceilDiv(c.scratch.vocabPitch, 4*kKeptQuads), kCompareLanes), kThreads) - 1)))
	k.launch(c.queue, grid{blocks: int(t.paddedRows) / (kThreads >> args.log2Lanes)}, args)
}

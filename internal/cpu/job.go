package cpu

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
	"github.com/gornnt/rnnt/internal/refine"
)

// A job is one call. After its first error every parallel step does nothing.
type job struct {
	*backend.Problem
	layout  backend.StateLayout
	ctx     context.Context
	kernels *simd.Kernels
	threads int
	pool    pool
	viterbi bool // paths combine by a maximum, not a sum

	started fused // see joiner

	// For lattices in sections.
	loaded        []backend.Section
	sectionPlanes unsafe.Pointer
	viewsSections bool // lists of cells name loaded sections, not utterances

	upstream  backend.Mem // in Backward
	divisor   float64
	streaming bool
	gaps      bool // between the gradient's rows, which must keep what they hold

	failed atomic.Bool
	err    error // set by whoever sets failed, and read between steps
}

// workPerThread is roughly the number of logits that take as long as waking a thread.
const workPerThread = 1 << 16

// cellWork is the cost of a cell apart from its row, in logits.
const cellWork = 64

func perform(ctx context.Context, p *backend.Problem, steps func(*job)) error {
	kernels, err := chosen()
	if err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	j := &job{Problem: p, layout: p.StateLayout(), ctx: ctx, kernels: kernels, threads: runtime.GOMAXPROCS(0)}
	if p.Threads > 0 {
		j.threads = min(j.threads, p.Threads)
	}
	work := float64(p.Vocab)
	if p.Joiner != nil {
		work += float64(p.Joiner.Hidden) * (1 + float64(p.Vocab)/16)
	}
	j.threads = int(min(float64(j.threads), 1+(work*float64(p.RowCount())+cellWork*float64(p.Cells()))/workPerThread))
	j.acquireWorkers()
	defer j.releaseWorkers()
	func() {
		defer j.catch()
		steps(j)
	}()
	return j.err
}

func (j *job) fail(err error) {
	if !j.failed.Swap(true) {
		j.err = err
	}
}

// catch keeps a panic from ending the process, which may be a C or Python program.
func (j *job) catch() {
	if cause := recover(); cause != nil {
		j.fail(fmt.Errorf("internal error in the CPU backend: %v", cause))
	}
}

// stopped reports whether the job has failed or been cancelled.
func (j *job) stopped() bool {
	if err := j.ctx.Err(); err != nil {
		j.fail(err)
	}
	return j.failed.Load()
}

// runLength is the most cells in a run, and the most frames in a band of the lattice.
const runLength = 64

// A column has one number for each cell of a run.
type column [runLength]float64

// A worker is one goroutine's working memory.
type worker struct {
	*job
	id   int // below job.threads
	view lattice
	columns
}

type columns struct {
	peak, sum, label, occupancy column
	blanks                      [1 + backend.MaxDurations]column // the blank, then the big blanks
	durations                   [backend.MaxDurations]column     // posteriors
	durationScores              [backend.MaxDurations]column
	temp                        [3]column

	// For a joiner.
	shortRows [runLength * (3 + backend.MaxDurations)]float64
	oldScores [backend.MaxArcs]column
	factors   [maxFactors]unsafe.Pointer
	products  [maxFactors]float64
	chunks    [2][chunkLength]float64
	gates     [2][2]float64 // in a divergence with HAT
}

// maxFactors is the most dot products in a cell's bound, as whole calls of the kernel: the durations, the blank, the label and the planes.
const maxFactors = (backend.MaxDurations + 2 + 2*refine.MaxPlaneSets + simd.DotRows - 1) / simd.DotRows * simd.DotRows

var idleWorkers = sync.Pool{New: func() any { return new(worker) }}

// A pool shares out the tasks of one step. It is part of the job so that a step allocates nothing.
type pool struct {
	task      func(w *worker, i int)
	count     int
	next, ids atomic.Int64
	group     sync.WaitGroup
	start     func() // job.work
	workers   []*worker
}

func (j *job) acquireWorkers() {
	j.pool.start, j.pool.workers = j.work, make([]*worker, j.threads)
	for id := range j.pool.workers {
		w := idleWorkers.Get().(*worker)
		w.job, w.id, j.pool.workers[id] = j, id, w
	}
}

func (j *job) releaseWorkers() {
	for _, w := range j.pool.workers {
		w.job, w.view = nil, lattice{} // idleWorkers must not keep the caller's memory alive
		idleWorkers.Put(w)
	}
}

// parallel runs the tasks from 0 to count-1, and returns when all have ended.
func (j *job) parallel(count int, task func(w *worker, i int)) {
	c, threads := &j.pool, max(min(j.threads, count), 1)
	c.task, c.count = task, count
	c.next.Store(0)
	c.ids.Store(0)
	c.group.Add(threads)
	for range threads - 1 {
		go c.start()
	}
	j.work()
	c.group.Wait()
}

func (j *job) work() {
	c := &j.pool
	defer c.group.Done()
	defer j.catch()
	w := c.workers[c.ids.Add(1)-1]
	for i := c.next.Add(1) - 1; i < int64(c.count) && !j.stopped(); i = c.next.Add(1) - 1 {
		c.task(w, int(i))
	}
}

// eachLattice visits the utterances in parallel.
func (j *job) eachLattice(visit func(*worker, *lattice)) {
	j.parallel(j.Batch, func(w *worker, b int) {
		w.view = j.lattice(b)
		visit(w, &w.view)
	})
}

func ceilDiv(a, b int) int { return (a-1)/b + 1 }

func fill(x []float64, value float64) {
	for i := range x {
		x[i] = value
	}
}

func accumulate(x, y []float64) {
	for i, v := range y[:len(x)] {
		x[i] += v
	}
}

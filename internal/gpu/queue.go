package gpu

import (
	"cmp"
	"context"
	"fmt"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
)

// A queue puts one call's work on its stream. After an error it does nothing.
type queue struct {
	*gpuBackend
	testing   backend.Testing
	captured  bool // the stream is recording a graph, so the host cannot wait
	p         *backend.Problem
	block     problemBlock
	scratch   scratch // with a joiner
	functions []uintptr
	box       *mailbox
	boxBusy   bool // a queued kernel may yet write to box
	faults    bool // box will hold faults that have not been read
	err       error

	hasTinyFactors bool // the GEMMs are of a gradient that no scale keeps clear of float16's subnormals
}

// run calls enqueue with the device current and the kernels loaded.
func (g *gpuBackend) run(ctx context.Context, p *backend.Problem, enqueue func(*queue)) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	g, err := g.in(p.Stream)
	if err != nil {
		return err
	}
	return g.with(func() error {
		q := &queue{gpuBackend: g, testing: backend.TestingOf(ctx), p: p}
		if p.Joiner != nil {
			q.scratch = g.planScratch(p, p.Scratch.Device)
		}
		q.block = newProblemBlock(p, &q.scratch)
		if q.functions, q.err = g.load(); q.err == nil {
			enqueue(q)
		}
		if q.box != nil && (!q.boxBusy || g.device.Synchronize() == nil) {
			g.returnMailbox(q.box)
		}
		return q.err
	})
}

// A grid is what varies between the launches of a kernel.
type grid struct {
	blocks  int
	threads int // if not the kernel's usual number
	rows    int // in a block, for a kernel that has sharedPerRow
	shared  int // in bytes, for one that has sharedLimit
}

// each is a grid with a thread for each of n things.
func (s *launchSpec) each(n int) grid { return grid{blocks: ceilDiv(n, s.threads)} }

func (k kernel[A]) launch(q *queue, g grid, args A) { q.launch(k.launchSpec, g, unsafe.Pointer(&args)) }

func (q *queue) launch(s *launchSpec, g grid, args unsafe.Pointer) {
	if q.err != nil || g.blocks == 0 {
		return
	}
	l := Launch{
		Kernel: q.functions[s.entryPoint(q.p.DType)], Blocks: g.blocks, Threads: s.threads, Stream: q.p.Stream,
		SharedBytes: g.shared, SharedLimit: s.sharedLimit,
		Parameters: [2]unsafe.Pointer{unsafe.Pointer(&q.block), args},
	}
	if g.threads != 0 {
		l.Threads = g.threads
	}
	if s.sharedPerRow != nil {
		l.SharedBytes = g.rows * s.sharedPerRow(q.p)
	}
	if err := q.device.Launch(&l); err != nil {
		q.err = fmt.Errorf("launching the %s kernel: %w", s.name, err)
	}
}

func (q *queue) fail(err error) { q.err = cmp.Or(q.err, err) }

func (q *queue) zero(from, to uintptr) {
	if q.err == nil {
		q.err = q.device.Zero(from, int(to-from), q.p.Stream)
	}
}

// checkCapture finds out whether the stream is recording a graph, and refuses a call that cannot be part of one.
func (q *queue) checkCapture() {
	if q.err == nil {
		q.captured, q.err = q.device.Capturing(q.p.Stream)
	}
	if q.captured && q.p.Random {
		q.err = backend.Invalidf("omega between 0 and 1 cannot be captured in a graph: every replay would repeat one draw")
	}
}

// mailbox returns the call's mailbox, for a kernel that is about to write to it. It is nil after an error.
func (q *queue) mailbox() *mailbox {
	if q.err == nil && q.box == nil {
		q.box, q.err = q.takeMailbox(mailboxHalf(q.p))
	}
	if q.err != nil {
		return nil
	}
	q.boxBusy = true
	return q.box
}

// post marks the point in the stream by which the mailbox is filled.
func (q *queue) post() {
	if q.err == nil && q.boxBusy {
		q.err = q.device.Record(q.box.event, q.p.Stream)
	}
}

// collect waits for what was posted, and turns a fault into an error. It reports whether all is well.
func (q *queue) collect() bool {
	if q.err == nil && q.boxBusy {
		q.err = q.device.Wait(q.box.event)
		q.boxBusy = q.err != nil
	}
	for b := 0; q.faults && q.err == nil && b < q.p.Batch; b++ {
		q.err = q.p.Explain(b, q.box.faults(q.p.Batch)[b])
	}
	q.faults = false
	return q.err == nil
}

package rnnt

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/gornnt/rnnt/internal/backend"
)

// A Workspace carries a few numbers a lattice cell from [Forward] to [Backward].
// The zero value is ready: it grows to the largest batch that it meets, on that
// batch's device, and allocates nothing more. It serves one call at a time, and
// on a GPU one stream at a time.
type Workspace struct {
	state, scratch Tensor
	borrowed       bool
	fingerprint    uint64 // of the last Forward, if the Workspace owns its memory
	exhausted      bool   // the gradient has replaced that Forward's logits
	busy           atomic.Bool
}

// WorkspaceIn returns a Workspace that uses the caller's memory and never allocates:
// U8 tensors of one dimension, aligned to 8 bytes, of at least the sizes that
// [WorkspaceSize] gives. Only state must be kept from Forward to Backward.
// scratch may be left out where its size is 0.
//
// A GPU does not wait to read state, so there a [Backward] that follows no matching
// [Forward], or follows a Backward in place, may write NaN instead of returning an error.
func WorkspaceIn(state, scratch Tensor) *Workspace {
	return &Workspace{state: state, scratch: scratch, borrowed: true}
}

// WorkspaceSize returns the bytes that [WorkspaceIn] needs for a batch. It reads no
// tensor's memory, so a tensor that has none yet may be wrapped at address 0.
func WorkspaceSize(b Batch, o Options) (state, scratch int, err error) {
	c := (&call{sizing: true}).check(&b, &o)
	if c.err != nil {
		return 0, 0, c.err
	}
	return c.StateLayout().Bytes, c.device.backend.ScratchBytes(&c.Problem), nil
}

// Free releases the memory that w allocated. It must be called for a Workspace
// that has been used on a GPU. w can be used again.
func (w *Workspace) Free() error {
	if w == nil || w.borrowed {
		return nil
	}
	if w.busy.Swap(true) {
		return errBusy
	}
	defer w.busy.Store(false)
	err := errors.Join(w.state.Free(), w.scratch.Free())
	w.state, w.scratch, w.fingerprint = Tensor{}, Tensor{}, 0
	return err
}

var (
	errBusy      = invalidf("the workspace is in use by another call: give each goroutine its own")
	errNoContext = invalidf("the context is nil: use context.Background()")
)

// step says what a call does with the Workspace's state.
type step int

const (
	overwrite step = iota // uses it, and leaves nothing for Backward
	produce
	consume
	exhaust // consumes it, and writes over the logits that another Backward would need
)

// acquire marks the Workspace as busy, unless the call cannot be made.
func (w *Workspace) acquire(ctx context.Context, c *call) error {
	switch {
	case c.err != nil:
		return c.err
	case ctx == nil:
		return errNoContext
	case w == nil:
		return invalidf("the workspace is nil: use new(Workspace)")
	case w.busy.Swap(true):
		return errBusy
	}
	return nil
}

// run lends the Workspace's memory to c while do runs.
func (w *Workspace) run(ctx context.Context, c *call, s step, do func(backend.Backend, *backend.Problem) error) error {
	if err := w.acquire(ctx, c); err != nil {
		return err
	}
	defer w.busy.Store(false)

	switch {
	case s == overwrite || s == produce:
		w.fingerprint, w.exhausted = 0, false
	case w.borrowed: // its memory may have seen another Forward since
	case w.fingerprint != c.Fingerprint() || w.state.device != c.device:
		return backend.ErrStaleState
	case w.exhausted:
		return backend.ErrLogitsOverwritten
	}
	c.State = w.reserve(c, "the workspace's state", &w.state, c.StateLayout().Bytes)
	c.Scratch = w.reserve(c, "the workspace's scratch", &w.scratch, c.device.backend.ScratchBytes(&c.Problem))
	if c.err != nil {
		return c.err
	}
	w.exhausted = s == exhaust
	if err := do(c.device.backend, &c.Problem); err != nil {
		return err
	}
	if s == produce {
		w.fingerprint = c.Fingerprint()
	}
	return nil
}

func (w *Workspace) reserve(c *call, name string, t *Tensor, bytes int) backend.Mem {
	if bytes == 0 || c.err != nil {
		return backend.Mem{}
	}
	if !w.borrowed && (t.device != c.device || t.bytes < bytes) {
		c.err = t.Free()
		*t = Tensor{}
		if c.err == nil {
			*t, c.err = c.device.Alloc(U8, bytes)
		}
	}
	mem := c.output(name, *t, U8, "(bytes)", anySize)
	if t.bytes < bytes {
		c.fail("%s has %d bytes, but this batch needs %d", name, t.bytes, bytes)
	} else if t.Addr()%8 != 0 {
		c.fail("%s has address %#x, which is not aligned to 8 bytes", name, t.Addr())
	}
	return mem
}

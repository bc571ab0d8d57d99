// Package backend is what package rnnt and the devices agree on: a checked
// description of one call, the interface that computes it, and the wording of
// the faults that only a device can find.
package backend

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
)

// The kinds of error that callers tell apart.
var (
	ErrInvalid     = errors.New("invalid argument")
	ErrUnavailable = errors.New("device unavailable")
	ErrOutOfMemory = errors.New("out of memory")
)

type kindError struct {
	kind    error
	message string
}

func (e *kindError) Error() string { return e.message }
func (e *kindError) Unwrap() error { return e.kind }

// Errorf returns an error that matches kind and reads as the message alone.
func Errorf(kind error, format string, args ...any) error {
	return &kindError{kind, fmt.Sprintf(format, args...)}
}

// Invalidf returns an ErrInvalid.
func Invalidf(format string, args ...any) error { return Errorf(ErrInvalid, format, args...) }

// Unavailablef returns an ErrUnavailable.
func Unavailablef(format string, args ...any) error { return Errorf(ErrUnavailable, format, args...) }

// A Backend computes losses on one device and is safe for concurrent use.
// Shapes, types and sizes arrive checked. Lengths, labels, windows and ranges do not,
// since they live in the device's memory.
type Backend interface {
	// ScratchBytes is the size that Problem.Scratch must have.
	ScratchBytes(p *Problem) int
	// Forward fills p.State and writes the costs: p.Batch of them, or one if p reduces.
	Forward(ctx context.Context, p *Problem, costs Mem) error
	// Backward writes every element of the gradients that are present, and leaves p.State as it was,
	// unless the gradient replaces the logits: then the state becomes stale. It reads lengths, labels and ranges from p.State. upstream is
	// shaped as the costs are; absent, it stands for ones.
	Backward(ctx context.Context, p *Problem, upstream Mem, grads Gradients) error
	// Align describes the Viterbi path.
	Align(ctx context.Context, p *Problem, out Alignment) error
	// Posteriors writes, for each cell, the summed posteriors of its blank arcs and of its label arcs.
	Posteriors(ctx context.Context, p *Problem, blank, label Mem) error
	// PruneRanges writes p.Ranges. It needs no workspace, and never waits.
	PruneRanges(ctx context.Context, p *Pruning) error
	// Compare is the step of RunDivergence that follows the occupancies. It writes the costs, the report and the
	// gradients that are present. d.Scratch has CompareScratchBytes, and the sides have no State or Scratch of their own.
	Compare(ctx context.Context, d *Divergence) error
	CompareScratchBytes(d *Divergence) int
}

// Gradients are the outputs of Backward: Logits, or any of a joiner's, or either of the scores'.
type Gradients struct {
	// Logits is contiguous, unless it equals Problem.Logits: then it has their Strides, and no rows overlap.
	Logits                           Mem
	Encoder, Predictor, Weight, Bias Mem
	BlankScores, LabelScores         Mem
}

// An Alignment is the outputs of Align, which package rnnt's explains.
type Alignment struct {
	Frames, Durations Mem // int32 (Batch, TargetWidth); Durations may be absent
	LogProbs          Mem // the costs' type, (Batch, TargetWidth); may be absent
	Scores            Mem // the costs' type, (Batch)
}

// A GPU is a Backend with memory of its own. Copies wait for all earlier work.
type GPU interface {
	Backend
	// Model and Arch name the device, as in "NVIDIA H100" and "sm_90".
	Model() string
	Arch() string
	Alloc(bytes int) (uintptr, error)
	Free(addr uintptr) error
	Upload(dst uintptr, src []byte) error
	Download(dst []byte, src uintptr) error
	// Copy queues a copy within the device on the default stream.
	Copy(dst, src uintptr, bytes int) error
	// Synchronize waits for all work on the device.
	Synchronize() error
	GEMM() GEMM
}

// GEMM is package rnnt's, which explains it.
type GEMM struct {
	Name, Reason string
	Slow, Faulty bool
}

// A Driver gives access to one vendor's GPUs.
type Driver struct {
	// Name is the part of a device's name before the colon.
	Name string
	// Targets are the architectures that kernels are embedded for.
	Targets []string
	// Load opens the vendor's library. It may be called many times.
	Load func() (Platform, error)
}

// A Platform is a loaded Driver.
type Platform interface {
	// Describe names the library and its version.
	Describe() string
	Count() int
	// Open returns the same GPU for every call with one index.
	Open(index int) (GPU, error)
}

var registry struct {
	sync.Mutex
	drivers []Driver
}

// Register adds a driver.
func Register(d Driver) {
	registry.Lock()
	defer registry.Unlock()
	registry.drivers = append(registry.drivers, d)
}

// Drivers lists the registered drivers.
func Drivers() []Driver {
	registry.Lock()
	defer registry.Unlock()
	return slices.Clone(registry.drivers)
}

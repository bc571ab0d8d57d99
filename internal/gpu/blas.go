package gpu

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
)

// A BLAS queues GEMMs, with the same result every time. It gets one call at a time.
type BLAS interface {
	// Path is the library's file, or the name that the loader found it by.
	Path() string
	// Multiply returns ErrNoAlgorithm, and has queued nothing, if the library cannot do this GEMM on this device.
	Multiply(*BLASCall) error
}

// ErrNoAlgorithm passes a GEMM on to the next library.
var ErrNoAlgorithm = errors.New("no algorithm")

// A BLASCall is a GEMM, with how and where to compute it.
type BLASCall struct {
	GEMM
	// Parts is the size of a batch. Each of its GEMMs has the next K terms of A and B, and the next C.
	Parts           int32
	DType           backend.DType
	TF32            bool
	Scratch, Stream uintptr
	ScratchBytes    int
}

// ResultType is that of C.
func (c *BLASCall) ResultType() backend.DType { return c.resultType(c.DType) }

// A Matrix is column-major, as a BLAS takes it.
type Matrix struct {
	Address              uintptr
	Rows, Columns, Pitch int32
	Transposed           bool
	PartStride           int64 // in elements
}

// ColumnMajor restates the call as its transpose, C' = B A', which has the same memory.
func (c *BLASCall) ColumnMajor() (left, right, result Matrix) {
	left = Matrix{Address: c.B, Rows: c.N, Columns: c.K, Pitch: c.BK}
	if c.BK == 1 {
		left = Matrix{Address: c.B, Rows: c.K, Columns: c.N, Pitch: c.BN, Transposed: true}
	}
	right = Matrix{Address: c.A, Rows: c.M, Columns: c.K, Pitch: c.AK, Transposed: true}
	if c.AK == 1 {
		right = Matrix{Address: c.A, Rows: c.K, Columns: c.M, Pitch: c.AM}
	}
	left.PartStride, right.PartStride = int64(c.K)*int64(c.BK), int64(c.K)*int64(c.AK)
	return left, right, Matrix{Address: c.C, Rows: c.N, Columns: c.M, Pitch: c.N, PartStride: int64(c.M) * int64(c.N)}
}

var (
	floatScales  = [2]float32{0, 1}
	doubleScales = [2]float64{0, 1}
)

// Scales returns the factors of the product and of the old C, in host memory.
func (c *BLASCall) Scales(addToC bool) (alpha, beta unsafe.Pointer) {
	if c.DType == backend.F64 {
		return unsafe.Pointer(&doubleScales[1]), unsafe.Pointer(&doubleScales[flag(addToC)])
	}
	return unsafe.Pointer(&floatScales[1]), unsafe.Pointer(&floatScales[flag(addToC)])
}

// A BLASLibrary is a BLAS that a device may have, and what its caller must do for it.
type BLASLibrary struct {
	Name string
	// Open is first called when a GEMM needs the library. An ErrUnavailable is final, and says why in a clause.
	Open func() (BLAS, error)
	// A library without a bias epilogue finds the bias in each row of C, and adds to that.
	AddsBias bool
	// A library that cannot split a sum in a fixed order gets no scratch memory, and a long sum as a batch.
	SplitsSums bool
}

// A library is a BLASLibrary in use.
type library struct {
	BLASLibrary
	blas                        BLAS
	unavailable, used, declined bool
	// passed has the result of each check so far. A library that was wrong once is not used for that element type.
	passed   map[gemmKind]bool
	wrongFor map[backend.DType]bool
}

// libraries are those of one context. The mutex is held through a GEMM.
type libraries struct {
	sync.Mutex
	byName  map[string]*library
	inOrder map[backend.DType][]*library
}

// forType lists the device's libraries, best first. All element types share a library's handle.
func (all *libraries) forType(device Device, dtype backend.DType) []*library {
	if all.byName == nil {
		all.byName, all.inOrder = map[string]*library{}, map[backend.DType][]*library{}
	}
	if all.inOrder[dtype] == nil {
		for _, l := range device.BLAS(dtype) {
			if all.byName[l.Name] == nil {
				all.byName[l.Name] = &library{BLASLibrary: l, passed: map[gemmKind]bool{}, wrongFor: map[backend.DType]bool{}}
			}
			all.inOrder[dtype] = append(all.inOrder[dtype], all.byName[l.Name])
		}
	}
	return all.inOrder[dtype]
}

func (l *library) String() string { return fmt.Sprintf("%s (%s)", l.Name, l.blas.Path()) }

// open reports whether the library can be used.
func (q *queue) open(l *library) bool {
	if q.err != nil || l.unavailable {
		return false
	}
	if l.blas == nil {
		blas, err := l.Open()
		if l.unavailable = errors.Is(err, backend.ErrUnavailable); l.unavailable {
			q.gemms.passedOver(err.Error())
		} else if q.err = err; err == nil {
			l.blas = blas
		}
	}
	return l.blas != nil
}

// multiply reports whether the library took the GEMM.
func (q *queue) multiply(l *library, m GEMM, parts int) bool {
	if q.err != nil {
		return false
	}
	call := &BLASCall{GEMM: m, Parts: int32(parts), DType: q.p.DType, TF32: q.p.Joiner.TF32, Stream: q.p.Stream}
	if l.SplitsSums {
		call.Scratch, call.ScratchBytes = q.scratch.blas, q.scratch.blasBytes
	}
	err := l.blas.Multiply(call)
	switch {
	case !errors.Is(err, ErrNoAlgorithm):
		q.err = err
	case !l.declined:
		l.declined = true
		q.gemms.passedOver(l.Name + " has no algorithm for " + q.describe(m))
	}
	return err == nil
}

func (q *queue) describe(m GEMM) string {
	return fmt.Sprintf("a %s GEMM of %d x %d x %d", backend.DTypeNames[q.p.DType], m.M, m.N, m.K)
}

// A gemmLog records what has computed a device's GEMMs, in all its contexts.
type gemmLog struct {
	mu             sync.Mutex
	names, reasons []string
	slow, faulty   bool
}

func (l *gemmLog) used(name string, slow bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.names, l.slow = appendNew(l.names, name), l.slow || slow
}

func (l *gemmLog) passedOver(reason string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reasons = appendNew(l.reasons, reason)
}

func (l *gemmLog) foundFaulty(reason string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reasons, l.faulty = appendNew(l.reasons, reason), true
}

func appendNew(list []string, text string) []string {
	if slices.Contains(list, text) {
		return list
	}
	return append(list, text)
}

func (g *gpuBackend) GEMM() backend.GEMM {
	l := g.gemms
	l.mu.Lock()
	defer l.mu.Unlock()
	return backend.GEMM{Name: strings.Join(l.names, " and "), Reason: strings.Join(l.reasons, "; "), Slow: l.slow, Faulty: l.faulty}
}

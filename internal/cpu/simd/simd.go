// Package simd holds the inner loops of the CPU backend: in plain Go, which
// defines them, and in generated assembly for AVX2 and AVX-512.
//
// Every kernel computes each result from its own inputs in a fixed order, so
// that results do not depend on how work is divided or where it lies in memory.
package simd

//go:generate go run -C ../gen .

import (
	"slices"
	"strings"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
)

// Kernels are the loops of one instruction set.
type Kernels struct {
	Name string
	// Row is indexed by the type of the logits.
	Row [backend.F64 + 1]RowKernels

	streamZeros func(lines []byte)

	// Exp replaces x, which is at most 700, by e^x. Below -708 the result may be 0.
	Exp func(x []float64)
	// Log replaces x, which is positive, finite and not subnormal, by its logarithm.
	Log func(x []float64)
	// LogAdd replaces x by log(e^x + e^y). Neither is NaN.
	LogAdd func(x, y []float64)

	Single Layer[float32]
	Double Layer[float64]
}

// RowKernels work on the first n >= 1 entries of len(peak) rows that lie stride bytes apart.
type RowKernels struct {
	// Stats finds each row's largest entry, and the sum of exp(entry - peak).
	// The peak is never -Inf, so a row of -Inf sums to 0. One with NaN or +Inf sums to NaN.
	// The peak's term is added in float64, so sum - 1 is accurate even if it is tiny.
	Stats func(z unsafe.Pointer, stride, n int, peak, sum []float64)
	// Softmax writes min(exp(entry - peak) * scale, limit) * factor, and may do so in place.
	// What it writes for an entry above the peak is undefined. Subnormal numbers may count as 0.
	Softmax func(dst, z unsafe.Pointer, stride, n int, peak, scale []float64, limit, factor float64)
	// Stream is Softmax for adjoining rows of at least 16 entries, not in place, and may write past the cache.
	Stream func(dst, z unsafe.Pointer, stride, n int, peak, scale []float64, limit, factor float64)
	// Widen copies one row to the type that arithmetic on it is done in.
	Widen func(dst, z unsafe.Pointer, n int)
}

// Float is a type that arithmetic is done in.
type Float interface{ float32 | float64 }

// A panel is the piece of a GEMM that one call of Multiply computes.
const (
	PanelRows  = 6
	PanelBytes = 256 // in a row
)

// DotRows is the number of rows that Dots takes.
const DotRows = 5

// A Layer has the joiner's kernels in one precision.
type Layer[T Float] struct {
	// Multiply adds to a panel c[i*cRow + j] the sum over k < depth of a[i*aRow + k*aStep] * b[k*bRow + j].
	// depth is at least 1. Subnormal numbers may count as 0.
	Multiply func(c *T, cRow int, a *T, aRow, aStep int, b *T, bRow, depth int)
	// Add adds y to x.
	Add func(x, y []T)
	// Dot returns the sum of x[i] * y[i]. Subnormal numbers may count as 0.
	Dot func(x, y []T) T
	// Dots is Dot with several rows at once, each as long as x.
	Dots        func(x []T, rows *[DotRows]*T, products *[DotRows]T)
	Activations Activations[T]
	// Drop multiplies x by scale where backend.Mask keeps it, and by 0 elsewhere.
	Drop func(x []T, row, below uint32, scale T)
}

// StreamZeros clears memory that will not be read soon, past the cache where it can.
func (k *Kernels) StreamZeros(x []byte) {
	const line = 64
	head := min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(x)))%line), len(x))
	tail := len(x) - (len(x)-head)%line
	clear(x[:head])
	k.streamZeros(x[head:tail])
	clear(x[tail:])
}

// Levels lists the Kernels that this processor and build can run, fastest first.
func Levels() []*Kernels { return slices.Concat(assembly(), []*Kernels{&plain}) }

// Choose returns the level of that name, or the fastest for "".
func Choose(name string) (*Kernels, error) {
	var names []string
	for _, k := range Levels() {
		if name == "" || name == k.Name {
			return k, nil
		}
		names = append(names, k.Name)
	}
	if name == "avx2" || name == "avx512" {
		return nil, backend.Errorf(backend.ErrUnavailable,
			"RNNT_CPU is %q, which this processor or build lacks: unset it, or use one of: %s", name, strings.Join(names, ", "))
	}
	return nil, backend.Invalidf("RNNT_CPU is %q: it must be go, avx2 or avx512, or unset", name)
}

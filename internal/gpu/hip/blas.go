//go:build linux && (amd64 || arm64)

package hip

import (
	"cmp"
	"errors"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/blaslt"
	"github.com/gornnt/rnnt/internal/gpu/dl"
)

var hipBLASLt = blaslt.Dialect{
	Prefix: "hipblasLt",
	Statuses: map[int32]string{
		1: "HIPBLAS_STATUS_NOT_INITIALIZED", 2: "HIPBLAS_STATUS_ALLOC_FAILED", 3: "HIPBLAS_STATUS_INVALID_VALUE", 5: "HIPBLAS_STATUS_EXECUTION_FAILED",
		6: "HIPBLAS_STATUS_INTERNAL_ERROR", 7: "HIPBLAS_STATUS_NOT_SUPPORTED", 8: "HIPBLAS_STATUS_ARCH_MISMATCH",
	},
	Declines: []int32{3, 6, 7, 8}, // it reports what it has not implemented as an internal error
	// TF32 is allowed on NVIDIA only.
	ComputeF32: 2, ComputeTF32: 2, ComputeF64: 7, Transpose: operationTranspose,
	TransA: 0, TransB: 1, Epilogue: 2, BiasPointer: 3, BatchCount: 0, BatchStride: 1,
	ScratchWord: 3,
}

// handleBytes is more than a handle takes: up to 128 MiB for rocBLAS's, which may hold one of hipBLASLt's, with 33 MiB.
const handleBytes = 192 << 20

// BLAS gives neither library scratch memory. hipBLASLt has no switch for atomics, and rocBLAS may pass a GEMM
// on to it, but their algorithms that join a sum in the order that blocks finish need such memory.
func (c *device) BLAS(dtype backend.DType) []gpu.BLASLibrary {
	lt := gpu.BLASLibrary{Name: "hipBLASLt", AddsBias: true, Open: func() (gpu.BLAS, error) { return c.openBLAS(hipBLASLtFiles, c.openHipBLASLt) }}
	roc := gpu.BLASLibrary{Name: "rocBLAS", Open: func() (gpu.BLAS, error) { return c.openBLAS(rocBLASFiles, c.openRocBLAS) }}
	if c.prefersHipBLASLt(dtype) {
		return []gpu.BLASLibrary{lt, roc}
	}
	return []gpu.BLASLibrary{roc, lt}
}

// hipBLASLtTargets are those on which PyTorch prefers hipBLASLt (its getHipblasltPreferredArchs), each with the first
// release in which it does.
var hipBLASLtTargets = map[string]struct {
	major, minor int32
	// On Radeon cards hipBLASLt is tuned for 16 bits only. Its float32 is reported to be 4 to 13 times slower than rocBLAS's.
	only16Bits bool
}{
	"gfx90a": {6, 0, false}, "gfx942": {6, 0, false}, "gfx950": {7, 0, false},
	"gfx1200": {6, 4, true}, "gfx1201": {6, 4, true},
	"gfx1100": {7, 13, true}, "gfx1101": {7, 13, true}, "gfx1151": {7, 13, true},
}

// prefersHipBLASLt never does for float64, which PyTorch too gives to rocBLAS.
func (c *device) prefersHipBLASLt(dtype backend.DType) bool {
	since, listed := hipBLASLtTargets[c.target]
	return listed && c.version >= since.major*versionMajor+since.minor*versionMinor &&
		(dtype.Size() == 2 || dtype == backend.F32 && !since.only16Bits)
}

func (c *device) openBLAS(files blasFiles, open func(*dl.Library) (gpu.BLAS, error)) (gpu.BLAS, error) {
	lib, err := files.find(c)
	if err != nil {
		return nil, err
	}
	// hipBLASLt ends the process if it cannot allocate its handle, so see first that there is room.
	room, err := c.Alloc(handleBytes)
	if err == nil {
		err = c.Free(room)
	}
	b := &inTurn{device: c}
	if err == nil {
		b.BLAS, err = open(lib)
	}
	return b, c.afterLibrary(err)
}

// afterLibrary clears the status that a library's failed call of the runtime has left for the thread, as explain does.
func (c *device) afterLibrary(err error) error {
	if err != nil && !errors.Is(err, gpu.ErrNoAlgorithm) {
		c.clearError.Call()
	}
	return err
}

func (c *device) openHipBLASLt(lib *dl.Library) (gpu.BLAS, error) { return hipBLASLt.Open(lib, nil) }

// inTurn keeps a handle's GEMMs from running on two streams at once, since they share flags in its device memory.
type inTurn struct {
	gpu.BLAS
	device *device
	// The handle's last work is on stream, which at first is the default one, where its flags are zeroed.
	stream, event uintptr
	recorded      bool // event follows that work
}

func (b *inTurn) Multiply(c *gpu.BLASCall) (err error) {
	if b.event == 0 {
		b.event, err = b.device.NewEvent()
	}
	if err == nil && !b.recorded {
		err = b.record()
	}
	if err == nil && (c.Stream != b.stream || c.Stream == streamPerThread) {
		err = b.device.Wait(b.event)
	}
	var captured bool
	if err == nil {
		captured, err = b.device.Capturing(c.Stream)
	}
	if err != nil {
		return err
	}
	err = b.device.afterLibrary(b.BLAS.Multiply(c))
	if captured { // nothing runs yet, and the host could never wait for an event that is part of a graph
		return err
	}
	// The event is recorded now, as the stream may be gone by the time that another needs it.
	b.stream = c.Stream
	return cmp.Or(b.record(), err)
}

func (b *inTurn) record() error {
	err := b.device.Record(b.event, b.stream)
	b.recorded = err == nil
	return err
}

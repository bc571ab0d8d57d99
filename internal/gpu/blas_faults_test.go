//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/gpu/hip"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

func TestAHugeGEMMIsRightToItsLastRow(t *testing.T) {
	single := math.Float32bits
	bfloat := func(x float32) uint16 { return uint16(single(x) >> 16) }
	forEachAMDLibrary(t, func(t *testing.T, library string) {
		checkHugeGEMM(t, "gfx1201", library, backend.F32, single, gpu.GEMM{M: 1<<19 + 384, N: 4, K: 4, AM: 4, AK: 1})
		checkHugeGEMM(t, "gfx1201", library, backend.F32, single, gpu.GEMM{M: 1<<19 + 384, N: 4, K: 4, AM: 1, AK: 1<<19 + 384})
		checkHugeGEMM(t, "gfx1201", library, backend.F64, func(x float32) float64 { return float64(x) }, gpu.GEMM{M: 1<<21 + 128, N: 2, K: 2, AM: 2, AK: 1})
	})
	checkHugeGEMM(t, "gfx950", "hipblaslt", backend.BF16, bfloat, gpu.GEMM{M: 1 << 17, N: 8256, K: 8, AM: 8, AK: 1})
}

// checkHugeGEMM has the stand-in compute one row in 128, so that most of the result is never given memory.
func checkHugeGEMM[T comparable](t *testing.T, target, library string, dtype backend.DType, encode func(float32) T, m gpu.GEMM) {
	t.Helper()
	const step = 128
	lib := standin.Open(t, standin.PrivateHIP, 64)
	lib.Func("standin_targets").Call(uintptr(unsafe.Pointer(dl.CString(target))))
	standin.InstallBLAS(t, lib.Name, library, target)
	driver, err := hip.LoadFrom(lib.Name)
	must(t, err)
	device, err := gpu.NewMultiplier(driver, dtype)
	must(t, err)

	// A's first column has a number for each row, and B copies that to every column of C.
	rows, columns := int(m.M), int(m.N)
	a, b, c := make([]T, rows*int(m.K)), make([]T, columns*int(m.K)), make([]T, rows*columns)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	address := func(matrix []T) uintptr {
		pinner.Pin(&matrix[0])
		return uintptr(unsafe.Pointer(&matrix[0]))
	}
	numberOf := func(row int) T { return encode(float32(1 + row/step%251)) }
	for row := 0; row < rows; row += step {
		a[row*int(m.AM)] = numberOf(row)
	}
	for column := range columns {
		b[column] = encode(1)
	}
	m.A, m.B, m.C, m.BN, m.BK = address(a), address(b), address(c), 1, m.N
	small := m
	small.M = step
	must(t, device.Multiply(small)) // the library is checked while it computes every row
	lib.Set("COLUMN_STEP", step)
	if during(lib, func() { must(t, device.Multiply(m)) }, "LAUNCHES0") != 0 {
		t.Errorf("%s: the embedded kernel was used", target)
	}
	for row := 0; row < rows; row += step {
		if got := c[row*columns+columns-1]; got != numberOf(row) {
			t.Fatalf("%s, %s: row %d ends in %v, want %v", target, backend.DTypeNames[dtype], row, got, numberOf(row))
		}
	}
}

func TestUnderMPSHopperGetsSmallClusters(t *testing.T) {
	const twoBlocks, fourBlocks = 3, 4 // cuBLASLt's numbers for the shapes
	for _, c := range []struct {
		mps, arch, version int
		dtype              string
		want               int
	}{
		{1, 90, 12090, "bfloat16", twoBlocks},
		{1, 90, 12090, "float16", twoBlocks},
		{1, 90, 12000, "bfloat16", twoBlocks}, // a driver that cannot tell
		{1, 90, 12090, "float32", fourBlocks},
		{0, 90, 12090, "bfloat16", fourBlocks},
		{0, 100, 12000, "bfloat16", fourBlocks},
	} {
		lib, driver := blasVendor.standIn(t, 32)
		lib.Set("MPS", c.mps)
		lib.Set("ARCH", c.arch)
		lib.Set("VERSION", c.version)
		d := open(t, driver)
		runCase(t, d, "joiner/split sum/"+c.dtype)
		if wantGEMM(t, d, "cuBLASLt ()", "", false); lib.Get("CLUSTER") != c.want {
			t.Errorf("%+v: got shape %d", c, lib.Get("CLUSTER"))
		}
	}
}

func TestUnderMPSALargeClusterIsShrunkIfNoneIsSmall(t *testing.T) {
	const cluster1x2 = 5 // the one smaller shape that the stand-in supports
	lib, driver := blasVendor.standIn(t, 32)
	lib.Set("MPS", 1)
	lib.Set("LT_SUGGESTIONS", 2)
	d := open(t, driver)
	runCase(t, d, "joiner/split sum/bfloat16")
	if wantGEMM(t, d, "cuBLASLt ()", "", false); lib.Get("CLUSTER") != cluster1x2 {
		t.Errorf("got shape %d", lib.Get("CLUSTER"))
	}
}

// The faults of the stand-in's blas.h.
const skipsLastColumn, ignoresBias, ignoresOldC, ignoresBatchStride = 1, 2, 3, 4

const gotWrong = ` () got \d+ of the \d+ entries of a %s GEMM of \d+ x \d+ x \d+ wrong`

func TestAFaultyLibraryIsPassedOver(t *testing.T) {
	for _, fault := range []int{skipsLastColumn, ignoresBias, ignoresOldC, ignoresBatchStride} {
		for _, dtype := range []string{"float16", "bfloat16", "float32"} {
			lib, d := amdWith(t, "hipblaslt", "rocblas")
			lib.Set("LT_FAULT", fault)
			runCase(t, d, "joiner/split sum/"+dtype)
			wantGEMM(t, d, ".*rocBLAS ()", "hipBLASLt"+fmt.Sprintf(gotWrong, dtype), false)
			if calls := during(lib, func() { runCase(t, d, "joiner/split sum/"+dtype) }, "hipblasLtMatmul"); calls != 0 {
				t.Errorf("fault %d, %s: hipBLASLt was called %d times more", fault, dtype, calls)
			}
		}
	}
	t.Run("rocBLAS", func(t *testing.T) {
		lib, d := amdWith(t, "hipblaslt", "rocblas")
		lib.Set("ROC_FAULT", ignoresOldC)
		runCase(t, d, "joiner/split sum/float64")
		wantGEMM(t, d, "hipBLASLt ()", "rocBLAS"+fmt.Sprintf(gotWrong, "float64"), false)
	})
	t.Run("for one type alone", func(t *testing.T) {
		const float16 = 2 + 1
		lib, driver := blasVendor.standIn(t, 32)
		lib.Set("LT_FAULT", skipsLastColumn)
		lib.Set("FAULT_TYPE", float16)
		d := open(t, driver)
		runCase(t, d, "joiner/split sum/float16")
		runCase(t, d, "joiner/split sum/float32")
		wantGEMM(t, d, "the embedded kernel and cuBLASLt ()", "cuBLASLt"+fmt.Sprintf(gotWrong, "float16"), true)
	})
}

func TestTheCheckRunsOnceAndStaysOutOfAGraph(t *testing.T) {
	check := func(t *testing.T, lib standin.Library, r *trial) {
		r.Stream = standin.CapturingStream
		var checks, captured [2]int
		for i := range 2 {
			step := func() { must(t, errors.Join(r.forward(), r.backward())) }
			checks[i] = during(lib, func() { captured[i] = during(lib, step, fmt.Sprint("QUEUED", standin.CapturingStream)) }, "STREAMS")
		}
		if checks != [2]int{3, 0} || captured[0] != captured[1] || r.device.GEMM().Slow {
			t.Errorf("two steps made %v checks, and put %v launches in the graph: %+v", checks, captured, r.device.GEMM())
		}
	}
	t.Run("cuBLASLt", func(t *testing.T) {
		lib, driver := blasVendor.standIn(t, 32)
		r := newTrial(t, open(t, driver), true)
		if waits := during(lib, func() { check(t, lib, r) }, "cuCtxSynchronize", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2"); waits != 0 {
			t.Errorf("%d calls would have broken the capture", waits)
		}
	})
	forEachAMDLibrary(t, func(t *testing.T, library string) {
		lib, d := amdWith(t, library)
		check(t, lib, newTrial(t, d, true))
	})
}

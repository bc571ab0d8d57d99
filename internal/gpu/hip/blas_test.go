//go:build linux && (amd64 || arm64)

package hip

import (
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// forEachLibrary installs each library beside a stand-in runtime of its own.
func forEachLibrary(t *testing.T, test func(*testing.T, standin.Library, gpu.Device, gpu.BLASLibrary)) {
	for i, library := range new(device).BLAS(backend.F64) {
		t.Run(library.Name, func(t *testing.T) {
			lib, d := loadStandIn(t, "gfx942")
			standin.InstallBLAS(t, lib.Name, strings.ToLower(library.Name), "gfx942")
			c, _, err := d.Device(0)
			must(t, err)
			test(t, lib, c, c.BLAS(backend.F64)[i])
		})
	}
}

// multiplyOn computes a small GEMM, and checks the result if there is one.
func multiplyOn(t *testing.T, c gpu.Device, blas gpu.BLAS, stream uintptr) error {
	t.Helper()
	values := []float32{1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0}
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), 4*len(values))
	at, err := c.Alloc(len(bytes))
	must(t, err)
	defer func() { must(t, c.Free(at)) }()
	must(t, c.Upload(at, bytes))
	gemm := gpu.GEMM{A: at, AM: 2, AK: 1, B: at + 16, BN: 2, BK: 1, C: at + 32, M: 2, N: 2, K: 2}
	if err := blas.Multiply(&gpu.BLASCall{GEMM: gemm, Parts: 1, DType: backend.F32, Stream: stream}); err != nil {
		return err
	}
	if must(t, c.Download(bytes, at)); !slices.Equal(values[8:], []float32{17, 23, 39, 53}) {
		t.Errorf("got %v", values[8:])
	}
	return nil
}

func TestTheFirstLibraryForEachTarget(t *testing.T) {
	for _, c := range []struct {
		target  string
		version int
		// The types for which hipBLASLt comes first.
		want string
	}{
		{"gfx908", 71400000, ""}, {"gfx1030", 71400000, ""}, {"gfx1102", 71400000, ""},
		{"gfx90a", 60032830, "float16 bfloat16 float32"}, {"gfx942", 60032830, "float16 bfloat16 float32"},
		{"gfx950", 70051831, "float16 bfloat16 float32"},
		{"gfx1201", 60342134, ""}, {"gfx1201", 60443482, "float16 bfloat16"},
		{"gfx1100", 70253211, ""}, {"gfx1100", 71326176, "float16 bfloat16"}, {"gfx1151", 100100000, "float16 bfloat16"},
	} {
		var got []string
		for _, dtype := range []backend.DType{backend.F16, backend.BF16, backend.F32, backend.F64} {
			card := &device{driver: &driver{version: int32(c.version)}, target: c.target}
			if libraries := card.BLAS(dtype); len(libraries) != 2 || libraries[0].Name == libraries[1].Name {
				t.Errorf("%+v: the libraries are %v", c, libraries)
			} else if libraries[0].Name == "hipBLASLt" {
				got = append(got, backend.DTypeNames[dtype])
			}
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestAStreamMayBeDestroyedAfterItsGEMM(t *testing.T) {
	forEachLibrary(t, func(t *testing.T, lib standin.Library, c gpu.Device, library gpu.BLASLibrary) {
		blas, err := library.Open()
		must(t, err)
		for _, stream := range []int{7, 8, 0} {
			must(t, multiplyOn(t, c, blas, uintptr(stream)))
			if stream != 0 {
				lib.Set("DESTROYED", stream)
			}
		}
	})
}

func TestALibrarysFailureLeavesNoStatusForTheThread(t *testing.T) {
	forEachLibrary(t, func(t *testing.T, lib standin.Library, c gpu.Device, library gpu.BLASLibrary) {
		at, err := c.Alloc(16)
		must(t, err)
		call := gpu.BLASCall{GEMM: gpu.GEMM{A: at, AM: 1, AK: 1, B: at, BN: 1, BK: 1, C: at + 4, M: 1, N: 1, K: 1}, Parts: 1, DType: backend.F32}
		for n := 1; ; n++ {
			failAt := lib.Get("CALLS") + n
			lib.Set("FAIL_AT", failAt)
			blas, err := library.Open()
			if err == nil {
				err = blas.Multiply(&call)
			}
			if left := int32(lib.Func("hipGetLastError").Call()); left != 0 {
				t.Errorf("after %v, the thread's next user of HIP would find status %d", err, left)
			}
			if lib.Get("CALLS") < failAt {
				must(t, err)
				return
			}
		}
	})
}

//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/conformance"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/cuda"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// amdWith is a stand-in gfx942 whose ROCm has the named libraries.
func amdWith(t *testing.T, libraries ...string) (standin.Library, *rnnt.Device) {
	lib, driver := hipVendor.standIn(t, 64)
	for _, name := range libraries {
		standin.InstallBLAS(t, lib.Name, name, "gfx942")
	}
	return lib, open(t, driver+":1")
}

// wantGEMM takes patterns, in which a library's file is ().
func wantGEMM(t *testing.T, d *rnnt.Device, name, reason string, slow bool) {
	t.Helper()
	matches := func(pattern, text string) bool {
		return regexp.MustCompile("^" + strings.ReplaceAll(pattern, "()", `\(/\S+\)`) + "$").MatchString(text)
	}
	if got := d.GEMM(); !matches(name, got.Name) || !matches(reason, got.Reason) || got.Slow != slow ||
		got.Faulty != strings.Contains(reason, "wrong") {
		t.Errorf("got %+v, want %q because %q, slow %v", got, name, reason, slow)
	}
}

func runCase(t *testing.T, d *rnnt.Device, name string) {
	t.Helper()
	cases := conformance.Cases()
	must(t, cases[slices.IndexFunc(cases, func(c conformance.Case) bool { return c.Name == name })].Run(d))
}

func TestStandInWithBLAS(t *testing.T) {
	plansAreKept := func(t *testing.T, lib standin.Library, d *rnnt.Device, heuristic string) {
		r := newTrial(t, d, true)
		must(t, r.forward())
		if more := during(lib, func() { must(t, r.forward()) }, heuristic); more != 0 || lib.Get(heuristic) == 0 {
			t.Errorf("%d plans were made, %d of them for shapes that had one", lib.Get(heuristic), more)
		}
	}
	t.Run("cuBLASLt", func(t *testing.T) {
		lib := standin.Open(t, "libcuda.so.1", 32)
		d := open(t, register(func() (gpu.Driver, error) { return cuda.LoadFrom(lib.Name, "libabsent.so", lib.Name) }))
		wantGEMM(t, d, "", "", false)
		runJoinerCases(t, d)
		plansAreKept(t, lib, d, "cublasLtMatmulAlgoGetHeuristic")
		wantGEMM(t, d, "cuBLASLt ()", "", false)
	})
	t.Run("hipBLASLt", func(t *testing.T) {
		lib, d := amdWith(t, "hipblaslt", "rocblas")
		plansAreKept(t, lib, d, "hipblasLtMatmulAlgoGetHeuristic")
		wantGEMM(t, d, "hipBLASLt ()", "", false)
		if lib.Get("rocblas_create_handle") != 0 {
			t.Error("rocBLAS was opened for nothing")
		}
		runJoinerCases(t, d)
		wantGEMM(t, d, "hipBLASLt () and rocBLAS ()", "", false) // which has float64
		wantASplitSum(t, lib, d)
	})
	t.Run("rocBLAS", func(t *testing.T) {
		lib, d := amdWith(t, "rocblas")
		runJoinerCases(t, d)
		wantGEMM(t, d, "rocBLAS ()", "hipBLASLt is neither in the process nor installed with /.*", false)
		wantASplitSum(t, lib, d)
	})
}

// wantASplitSum needs a library that has been checked, since the check has a batch of its own.
func wantASplitSum(t *testing.T, lib standin.Library, d *rnnt.Device) {
	lib.Set("BATCH", 0)
	if runCase(t, d, "joiner/split sum/float32"); lib.Get("BATCH") < 2 {
		t.Error("no sum was split")
	}
}

func TestAGEMMThatALibraryLacksGoesToTheNext(t *testing.T) {
	const bfloat16 = 14 + 1
	const lacking = "BLASLt has no algorithm for a bfloat16 GEMM of .*"
	t.Run("rocBLAS", func(t *testing.T) {
		lib, d := amdWith(t, "hipblaslt", "rocblas")
		lib.Set("LT_LACKS", bfloat16)
		runCase(t, d, "joiner/split sum/float32")
		wantGEMM(t, d, "hipBLASLt ()", "", false)
		runCase(t, d, "joiner/split sum/bfloat16")
		wantGEMM(t, d, "hipBLASLt () and rocBLAS ()", "hip"+lacking, false)
		if asked := during(lib, func() { runCase(t, d, "joiner/split sum/bfloat16") }, "hipblasLtMatmulAlgoGetHeuristic"); asked != 0 {
			t.Errorf("hipBLASLt was asked %d times more", asked)
		}
	})
	t.Run("float64 with a bias", func(t *testing.T) {
		lib, d := amdWith(t, "hipblaslt")
		lib.Set("LT_NO_F64_BIAS", 1)
		runCase(t, d, "joiner/split sum/float64")
		wantGEMM(t, d, "the embedded kernel and hipBLASLt ()", "rocBLAS is neither .*; hipBLASLt has no algorithm for a float64 GEMM of .*", true)
	})
	t.Run("an algorithm that needs a workspace", func(t *testing.T) {
		lib, d := amdWith(t, "hipblaslt")
		lib.Set("LT_WANTS_WORKSPACE", 1)
		runCase(t, d, "joiner/split sum/bfloat16")
		wantGEMM(t, d, "the embedded kernel", "hip"+lacking+"; rocBLAS is neither .*", true)
	})
	t.Run("cuBLASLt", func(t *testing.T) {
		lib, driver := blasVendor.standIn(t, 32)
		lib.Set("LT_LACKS", bfloat16)
		d := open(t, driver)
		runCase(t, d, "joiner/split sum/float16")
		runCase(t, d, "joiner/split sum/bfloat16")
		wantGEMM(t, d, "cuBLASLt () and the embedded kernel", "cu"+lacking, true)
	})
}

// gfx90a's matrix instructions take a subnormal float16 for zero.
func TestFloat16DoesNotRelyOnSubnormals(t *testing.T) {
	lib, driver := hipVendor.standIn(t, 64)
	lib.Func("standin_targets").Call(uintptr(unsafe.Pointer(dl.CString("gfx90a"))))
	standin.InstallBLAS(t, lib.Name, "hipblaslt", "gfx90a")
	lib.Set("FLUSH_F16", 1)
	d := open(t, driver)
	runJoinerCasesEnding(t, d, "/float16")
	wantGEMM(t, d, "hipBLASLt () and the embedded kernel", "gfx90a's matrix instructions .*", true)
}

func TestACuBLASLtMustSuitTheDriverAndTheCard(t *testing.T) {
	for _, c := range []struct {
		release, version, arch int
		used                   bool
	}{{13, 12090, 90, false}, {13, 13000, 90, true}, {11, 13000, 90, true}, {11, 13000, 100, false}} {
		lib := standin.Open(t, cudaVendor.library, 32)
		lib.Set("VERSION", c.version)
		lib.Set("ARCH", c.arch)
		blas := filepath.Join(t.TempDir(), fmt.Sprint("libcublasLt.so.", c.release))
		must(t, os.Symlink(lib.Name, blas))
		d := open(t, register(func() (gpu.Driver, error) { return cuda.LoadFrom(lib.Name, blas) }))
		must(t, newTrial(t, d, true).forward())
		if used := lib.Get("cublasLtMatmul") > 0; used != c.used || d.GEMM().Slow == used {
			t.Errorf("%+v: got %+v", c, d.GEMM())
		}
	}
}

func TestACuBLASLtThatDoesNotStartIsPassedOver(t *testing.T) {
	lib, driver := blasVendor.standIn(t, 32)
	lib.Set("LT_DOES_NOT_START", 1)
	d := open(t, driver)
	runCase(t, d, "joiner/split sum/float32")
	wantGEMM(t, d, "the embedded kernel", ".* does not start with this driver: cublasLtCreate failed with CUBLAS_STATUS_NOT_INITIALIZED .*", true)
}

func forEachAMDLibrary(t *testing.T, test func(t *testing.T, library string)) {
	for _, library := range []string{"hipblaslt", "rocblas"} {
		t.Run(library, func(t *testing.T) { test(t, library) })
	}
}

// The stand-in refuses a handle on one stream while its work on another may be running.
func TestStreamsTakeTurnsWithAnAMDHandle(t *testing.T) {
	forEachAMDLibrary(t, func(t *testing.T, library string) {
		lib, d := amdWith(t, library)
		r := newTrial(t, d, true)
		must(t, errors.Join(r.forward(), r.backward())) // which checks the library
		for _, c := range []struct{ stream, waits int }{{7, 2}, {7, 1}, {8, 2}, {standin.CapturingStream, 1}, {8, 1}, {0, 2}, {0, 1}} {
			r.Stream = uintptr(c.stream)
			if waits := during(lib, func() { must(t, r.forward()) }, hipVendor.wait); waits != c.waits {
				t.Errorf("%+v: the host waited %d times", c, waits)
			}
			if must(t, r.backward()); lib.Get("STREAM") != c.stream {
				t.Errorf("%+v: the work went to stream %d", c, lib.Get("STREAM"))
			}
		}
		wantGEMM(t, d, `\w+ ()`, ".*", false)
	})
}

func TestEachFailureInAnAMDLibrary(t *testing.T) {
	forEachAMDLibrary(t, func(t *testing.T, library string) {
		s := newSaboteur(t, hipVendor)
		standin.InstallBLAS(t, s.lib.Name, library, "gfx1100")
		var want string
		for n, failed := 1, "?"; failed != ""; n++ {
			r := newTrial(t, open(t, s.unopened()), true)
			must(t, loadKernels(r))
			failed = s.fail(t, n, r.forward)
			must(t, errors.Join(r.forward(), r.backward()))
			if want = cmp.Or(want, r.contents()); r.contents() != want || r.device.GEMM().Slow {
				t.Errorf("after call %d, %s, failed, the next step differs: %+v", n, failed, r.device.GEMM())
			}
			r.free()
		}
	})
}

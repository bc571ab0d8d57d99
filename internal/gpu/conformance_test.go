//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gornnt/rnnt"
	_ "github.com/gornnt/rnnt/gpu"
	"github.com/gornnt/rnnt/internal/conformance"
	"github.com/gornnt/rnnt/internal/conformance/conformancetest"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/cuda"
)

func TestStandIn(t *testing.T) {
	forEachVendor(t, func(t *testing.T, v vendor) {
		for _, lanes := range []int{32, 64} {
			t.Run(fmt.Sprint(lanes), func(t *testing.T) {
				lib, driver := v.standIn(t, lanes)
				conformancetest.Run(t, open(t, driver+":1"))
				if left := lib.Get("ALLOCATIONS"); left != 1 {
					t.Errorf("%d allocations are left, want the mailbox alone", left)
				}
			})
		}
	})
}

func TestStandInHeavy(t *testing.T) {
	_, driver := cudaVendor.standIn(t, 32)
	conformancetest.RunHeavy(t, open(t, driver))
}

func runJoinerCases(t *testing.T, d *rnnt.Device) { runJoinerCasesEnding(t, d, "") }

func runJoinerCasesEnding(t *testing.T, d *rnnt.Device, suffix string) {
	for _, c := range conformance.Cases() {
		if strings.HasPrefix(c.Name, "joiner/") && strings.HasSuffix(c.Name, suffix) {
			t.Run(c.Name, func(t *testing.T) { must(t, c.Run(d)) })
		}
	}
}

// hardware opens a real card. Where RNNT_REQUIRE_GPU names its driver, having none is a failure.
func hardware(t testing.TB, driver string) *rnnt.Device {
	d, err := rnnt.Open(driver)
	if err != nil && os.Getenv("RNNT_REQUIRE_GPU") != driver {
		t.Skip(err)
	}
	must(t, err)
	t.Log(d.Model())
	return d
}

func TestHardware(t *testing.T) {
	for _, driver := range []string{"cuda", "rocm"} {
		t.Run(driver, func(t *testing.T) {
			d := hardware(t, driver)
			conformancetest.Run(t, d)
			if t.Logf("%+v", d.GEMM()); d.GEMM().Faulty {
				t.Error("a BLAS failed its check")
			}
			t.Run("heavy", func(t *testing.T) { conformancetest.RunHeavy(t, d) })
		})
	}
}

func TestHardwareWithoutBLAS(t *testing.T) {
	hardware(t, "cuda")
	runJoinerCases(t, open(t, register(func() (gpu.Driver, error) { return cuda.LoadFrom("libcuda.so.1") })))
}

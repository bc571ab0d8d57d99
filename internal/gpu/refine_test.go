//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"slices"
	"testing"

	"github.com/gornnt/rnnt/internal/conformance"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// The case in 16 bits goes through Hopper's kernel, and the other through tiles.
func TestNoRowIsComputedTwice(t *testing.T) {
	for _, name := range []string{"a third token dominates", "many rounds in 16 bits"} {
		t.Run(name, func(t *testing.T) {
			var repeated, late int
			lib := standin.Open(t, cudaVendor.library, 32)
			d := open(t, register(func() (gpu.Driver, error) {
				driver, err := cudaVendor.load(lib.Name)
				return gpu.WatchScoring(driver, func(s gpu.Scoring) {
					for _, times := range s.Times {
						repeated += times - 1
					}
					late += s.LateRows
				}), err
			}))
			runCase(t, d, "joiner/bounds/"+name)
			if repeated > 0 || late == 0 {
				t.Errorf("%d rows were computed again, want none; %d came after the first round, want some", repeated, late)
			}
		})
	}
}

// A plane that is too high by half a nat is a lower bound no longer.
func TestConformanceCatchesAFalsePlane(t *testing.T) {
	lib := standin.Open(t, cudaVendor.library, 32)
	d := open(t, register(func() (gpu.Driver, error) {
		driver, err := cudaVendor.load(lib.Name)
		return gpu.RaisePlanes(driver, 0.5), err
	}))
	cases := conformance.Cases()
	for _, dtype := range []string{"float32", "float16", "bfloat16"} {
		i := slices.IndexFunc(cases, func(c conformance.Case) bool { return c.Name == "joiner/bounds/planes/unsure/"+dtype })
		if err := cases[i].Run(d); err == nil {
			t.Errorf("%s passed", cases[i].Name)
		}
	}
}

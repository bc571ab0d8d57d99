//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"testing"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// A saboteur makes each of an operation's driver calls fail in turn.
type saboteur struct {
	vendor
	lib    standin.Library
	driver gpu.Driver
}

func newSaboteur(t *testing.T, v vendor) saboteur {
	runtime.LockOSThread() // and it ends with the test, which sets its device
	s := saboteur{vendor: v, lib: standin.Open(t, v.library, 32)}
	var err error
	s.driver, err = v.load(s.lib.Name)
	must(t, err)
	v.use(s.lib, 0)
	return s
}

// unopened names a device that nothing has used, and that is not the thread's.
func (s saboteur) unopened() string {
	return register(func() (gpu.Driver, error) { return s.driver, nil }) + ":1"
}

var plantedFailure = regexp.MustCompile(`(\w+) failed with \w+ \(719\)`)

// fail runs do with its nth call failing, and returns the name of that call, or "" if do made fewer.
func (s saboteur) fail(t *testing.T, n int, do func() error) string {
	t.Helper()
	failAt(s.lib, n)
	err := do()
	reached := s.lib.Get("CALLS") >= s.lib.Get("FAIL_AT")
	s.lib.Set("FAIL_AT", 0)
	if s.current(s.lib) != 0 {
		t.Fatalf("after %v the thread is left on device %d", err, s.current(s.lib))
	}
	if !reached {
		if must(t, err); n == 1 {
			t.Fatal("no call was made")
		}
		return ""
	}
	match := plantedFailure.FindStringSubmatch(fmt.Sprint(err))
	if match == nil || errors.Is(err, rnnt.ErrInvalid) {
		t.Fatalf("call %d failed, and the error is %v", n, err)
	}
	return match[1]
}

func TestEachFailureInOpen(t *testing.T) {
	forEachVendor(t, func(t *testing.T, v vendor) {
		s := newSaboteur(t, v)
		for n := 1; ; n++ {
			name := s.unopened()
			var err error
			if s.fail(t, n, func() error { _, err = rnnt.Open(name); return err }) == "" {
				break
			}
			wantError(t, err, rnnt.ErrUnavailable, name)
			must(t, open(t, name).Synchronize())
		}
	})
}

func TestEachFailureInMemory(t *testing.T) {
	forEachVendor(t, func(t *testing.T, v vendor) {
		s := newSaboteur(t, v)
		host := rnnt.Host([]int32{1, 2})
		for n, failed := 1, "?"; failed != ""; n++ {
			d, before := open(t, s.unopened()), s.lib.Get("ALLOCATIONS")
			var first, second rnnt.Tensor
			failed = s.fail(t, n, func() (err error) {
				if first, err = d.Upload(host); err == nil {
					second, err = d.Upload(first)
				}
				if err == nil {
					err = errors.Join(rnnt.Copy(host, second), d.Synchronize())
				}
				return err
			})
			if must(t, errors.Join(first.Free(), second.Free())); s.lib.Get("ALLOCATIONS") != before {
				t.Errorf("memory leaks when call %d, %s, fails", n, failed)
			}
		}

		d := open(t, s.unopened())
		for n, failed := 1, "?"; failed != ""; n++ {
			r := newTrial(t, d, false)
			must(t, r.forward())
			freed := -during(s.lib, func() { failed = s.fail(t, n, r.w.Free) }, "ALLOCATIONS")
			// Memory cannot be freed without its device, or by a call that fails.
			if hopeless := regexp.MustCompile(`Push|GetDevice|CaptureMode|Free`).MatchString(failed); freed != 1 && !hopeless {
				t.Errorf("memory leaks when %s fails", failed)
			}
			must(t, r.forward())
		}

		// A Workspace that fails to grow still serves the batch that it had.
		for n, failed := 1, "?"; failed != "" && n < 8; n++ {
			r := newTrial(t, d, false)
			must(t, r.forward())
			r.Durations = []int{0, 1}
			failed = s.fail(t, n, r.forward)
			r.Durations = nil
			must(t, r.forward())
		}
	})
}

func TestEachFailureInALoss(t *testing.T) {
	type step = func(*trial) error
	for _, c := range []struct {
		name   string
		gemms  int  // a joiner's, whose plans are kept
		before step // without it, the kernels are not yet loaded
		step   step
	}{
		{"first call", 0, nil, (*trial).forward},
		{"backward", 0, (*trial).forward, (*trial).backward},
		{"align", 0, (*trial).forward, (*trial).align},
		{"posteriors", 0, (*trial).forward, (*trial).posteriors},
		{"joiner forward", 3, loadKernels, (*trial).forward},
		{"joiner backward", 3, (*trial).forward, (*trial).backward},
		{"divergence", 4, loadKernels, (*trial).divergence},
	} {
		t.Run(c.name, func(t *testing.T) {
			forEachBinding(t, func(t *testing.T, v vendor) {
				s := newSaboteur(t, v)
				var want string
				for n, failed := 1, "?"; failed != ""; n++ {
					before := s.resources()
					r := newTrial(t, open(t, s.unopened()), c.gemms > 0)
					if c.before != nil {
						must(t, c.before(r))
					}
					failed = s.fail(t, n, func() error { return c.step(r) })
					must(t, c.step(r))
					if got := r.contents(); want == "" {
						want = got
					} else if got != want {
						t.Errorf("after call %d, %s, failed, the next step gives other results", n, failed)
					}
					r.free()
					for name, now := range s.resources() {
						kept := map[string]int{"ALLOCATIONS": 1, "cuModuleLoadData": 1, "cuEventCreate": 1, "cublasLtCreate": 1}[name]
						// Each GEMM has a plan, and so has its check.
						kept += 2 * c.gemms * map[string]int{"cublasLtMatmulDescCreate": 1, "cublasLtMatrixLayoutCreate": 3}[name]
						if name == failed {
							kept++ // the call is counted, but made nothing
						}
						if name == "ALLOCATIONS" && failed == "cuMemFree_v2" {
							kept++ // the memory of the BLAS's check
						}
						if now-before[name] > kept {
							t.Errorf("after call %d, %s, failed, %d of %s are left", n, failed, now-before[name], name)
						}
					}
				}
			})
		})
	}
}

func loadKernels(r *trial) error {
	plain := newTrial(r.t, r.device, false)
	defer plain.free()
	plain.SkipValidation = true
	return plain.forward()
}

// resources counts what has been made and not released. A device keeps a mailbox, its event, the kernels and a BLAS handle.
func (s saboteur) resources() map[string]int {
	counts := map[string]int{}
	for made, released := range map[string]string{
		"ALLOCATIONS": "", "cuModuleLoadData": "", "cuEventCreate": "", "cublasLtCreate": "",
		"cuStreamCreate":                 "cuStreamDestroy_v2",
		"cublasLtMatmulPreferenceCreate": "cublasLtMatmulPreferenceDestroy",
		"cublasLtMatmulDescCreate":       "cublasLtMatmulDescDestroy", "cublasLtMatrixLayoutCreate": "cublasLtMatrixLayoutDestroy",
	} {
		counts[made] = s.lib.Get(made) - s.lib.Get(released)
	}
	return counts
}

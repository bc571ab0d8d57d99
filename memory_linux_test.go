package rnnt_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/gornnt/rnnt"
)

// TestALimitOnMemoryIsAnError runs again in a process of its own, which it limits as ulimit -v does.
func TestALimitOnMemoryIsAnError(t *testing.T) {
	const inChild = "RNNT_TEST_LIMIT"
	if os.Getenv(inChild) == "" {
		self, err := os.Executable()
		must(t, err)
		cmd := exec.Command(self, "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), inChild+"=1")
		if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS") {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	statm, err := os.ReadFile("/proc/self/statm")
	must(t, err)
	var pages uint64
	_, err = fmt.Sscan(string(statm), &pages)
	must(t, err)
	limit := pages*uint64(os.Getpagesize()) + 1<<30
	must(t, syscall.Setrlimit(syscall.RLIMIT_AS, &syscall.Rlimit{Cur: limit, Max: limit}))

	// A joiner's small inputs can ask for a large workspace: these 64 kB need 2.6 GB.
	const side = 8000
	huge := rnnt.Batch{
		Joiner:  &rnnt.Joiner{Encoder: alloc(t, rnnt.F32, 1, side, 1), Predictor: alloc(t, rnnt.F32, 1, side, 1), Weight: alloc(t, rnnt.F32, 2, 1)},
		Targets: rnnt.Host([]int32{1}, 1, 1), LogitLengths: rnnt.Host([]int32{1}), TargetLengths: rnnt.Host([]int32{1}),
	}
	huge.Joiner.SkipThreshold = new(0.0) // so that the whole lattice is stored
	var w rnnt.Workspace
	wantError(t, rnnt.Forward(t.Context(), &w, huge, rnnt.Options{}, alloc(t, rnnt.F32, 1)), rnnt.ErrOutOfMemory, "the CPU is out of memory")
	must(t, newSample(1, 2, 3, 2).forward(t, &w))
}

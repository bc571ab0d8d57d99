//go:build linux && amd64

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/testtool"
)

// TestOnArm runs this package's tests under an emulator. The doctor's put the conformance suite's quick cases there too.
func TestOnArm(t *testing.T) {
	mustRun := func(t *testing.T, env []string, program string, args ...string) string {
		cmd := exec.CommandContext(t.Context(), program, args...)
		cmd.Env = append(os.Environ(), env...)
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return string(out)
	}
	tests := filepath.Join(t.TempDir(), "rnnt.test")
	mustRun(t, testtool.ArmEnvironment(t), "go", "test", "-c", "-vet=off", "-tags=netgo", "-ldflags=-s -w", "-o", tests)
	testtool.ForEachArmPageSize(t, tests, func(t *testing.T, qemu string, env []string) {
		// The manual's snippets run the command that is built for this machine. The other two draw many pictures, which is slow here.
		const skip = "-test.skip=TestTheManualsSnippets|TestAlignTakesEachLattice|TestAlignWithNothingToDraw"
		if out := mustRun(t, env, qemu, tests, "-test.v", skip); !strings.Contains(out, "--- PASS: TestDoctorChecksTheCPU") {
			t.Errorf("the doctor did not run:\n%s", out)
		}
	})
}

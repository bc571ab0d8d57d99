package testtool

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Installed returns the file that matches a pattern under $GORNNT_TOOLS, or ends the test.
func Installed(t testing.TB, pattern string) string {
	t.Helper()
	found, _ := filepath.Glob(filepath.Join(os.Getenv("GORNNT_TOOLS"), pattern))
	if len(found) == 0 {
		Missing(t, "no %s", pattern)
	}
	return Program(t, found[0])
}

// ArmCompiler returns the C compiler of the release's aarch64 wheel, with its arguments.
func ArmCompiler(t testing.TB) (zig string, args []string) {
	t.Helper()
	return Installed(t, "release/lib/python3*/site-packages/ziglang/zig"), []string{"cc", "-target", "aarch64-linux-gnu.2.17"}
}

// ArmEnvironment makes Go build for aarch64 as that wheel is built, so that the two also share Go's cache.
func ArmEnvironment(t testing.TB) []string {
	t.Helper()
	zig, args := ArmCompiler(t)
	return []string{"GOARCH=arm64", "CGO_ENABLED=1", fmt.Sprintf(`CC="%s" %s`, zig, strings.Join(args, " ")), "GOFLAGS=-trimpath -buildvcs=false"}
}

// ForEachArmPageSize runs a test with the emulator for aarch64 programs, and the variables that give it pages of
// 4 KiB and of 64 KiB. NVIDIA's Arm servers have the larger ones. The program's loader is first asked which it got,
// since some releases of QEMU ignore the setting.
func ForEachArmPageSize(t *testing.T, program string, test func(t *testing.T, qemu string, env []string)) {
	qemu := Program(t, "qemu-aarch64")
	for _, kib := range []int{4, 64} {
		t.Run(fmt.Sprintf("%d KiB", kib), func(t *testing.T) {
			env := []string{"QEMU_LD_PREFIX=/usr/aarch64-linux-gnu", fmt.Sprint("QEMU_PAGESIZE=", kib<<10)}
			ask := exec.CommandContext(t.Context(), qemu, "-E", "LD_SHOW_AUXV=1", "-E", "LD_TRACE_LOADED_OBJECTS=1", program)
			ask.Env = env
			if out, err := ask.CombinedOutput(); !regexp.MustCompile(fmt.Sprintf(`AT_PAGESZ: +%d\n`, kib<<10)).Match(out) {
				Missing(t, "no QEMU that gives pages of %d KiB (%v)", kib, err)
			}
			test(t, qemu, env)
		})
	}
}

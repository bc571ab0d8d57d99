//go:build linux && (amd64 || arm64)

package hip

import (
	"errors"
	"runtime"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/gpu/kernels"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// loadStandIn keeps the test on one thread. Targets are the first card's, and after a comma the second's.
func loadStandIn(t *testing.T, targets string) (standin.Library, gpu.Driver) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	lib := standin.Open(t, standin.PrivateHIP, 64)
	setTargets(lib, targets)
	d, err := LoadFrom(lib.Name)
	must(t, err)
	return lib, d
}

func setTargets(lib standin.Library, targets string) {
	lib.Func("standin_targets").Call(uintptr(unsafe.Pointer(dl.CString(targets))))
}

func wantError(t *testing.T, err, kind error, parts ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want %v", err, kind)
	}
	wantText(t, err.Error(), parts...)
}

func TestEachTargetGetsItsOwnCode(t *testing.T) {
	lib, d := loadStandIn(t, "")
	for _, target := range kernels.ROCmTargets {
		for _, features := range []string{"", ":xnack+", ":sramecc+:xnack-"} {
			setTargets(lib, target+features)
			c, info, err := d.Device(0)
			must(t, err)
			// The stand-in reports 64 lanes for all, and refuses another target's code.
			if want := (gpu.Info{Model: "stand-in of 64 lanes", Arch: target, Lanes: kernels.ROCmLanes(target), SMs: 2}); info != want {
				t.Errorf("got %+v, want %+v", info, want)
			}
			_, err = c.Load(gpu.KernelNames("gfx942"))
			must(t, err)
		}
	}
}

func TestACardOutsideTheListLeavesTheOthersUsable(t *testing.T) {
	_, d := loadStandIn(t, "gfx1100,gfx1036:xnack-")
	_, _, err := d.Device(1)
	wantError(t, err, backend.ErrUnavailable, "is gfx1036,", "gfx908, gfx90a", "docs/reference/amd.md")
	c, _, err := d.Device(0)
	must(t, err)
	_, err = c.Load(gpu.KernelNames("gfx942"))
	must(t, err)
}

func TestRuntimesThatCannotBeUsed(t *testing.T) {
	for _, c := range []struct {
		setting string
		value   int
		want    []string
	}{
		{"DEVICES", 0, []string{"found no card", "/dev/kfd", "HIP_VISIBLE_DEVICES"}},
		{"HIP_VERSION", 50731921, []string{"too old", "HIP 5.7", "install ROCm 6 or later"}},
		{"FAIL_AT", 1, []string{"does not start", "hipInit failed with hipErrorStandIn (719): the stand-in refused"}},
		{"FAIL_AT", 2, []string{"does not start", "hipGetDeviceCount"}},
		{"FAIL_AT", 3, []string{"does not start", "hipRuntimeGetVersion"}},
	} {
		lib := standin.Open(t, standin.PrivateHIP, 64)
		lib.Set(c.setting, c.value)
		_, err := LoadFrom(lib.Name)
		wantError(t, err, backend.ErrUnavailable, c.want...)
	}
	_, err := LoadFrom("libabsent.so")
	wantError(t, err, backend.ErrUnavailable, "no HIP runtime", "libabsent.so")
}

func TestVersions(t *testing.T) {
	for version, want := range map[int]string{60032830: ", HIP 6.0", 60443482: ", HIP 6.4", 71200000: ", HIP 7.12"} {
		lib := standin.Open(t, standin.PrivateHIP, 64)
		lib.Set("HIP_VERSION", version)
		d, err := LoadFrom(lib.Name)
		must(t, err)
		if d.Describe() != lib.Name+want || d.Count() != 2 {
			t.Errorf("got %s with %d cards", d.Describe(), d.Count())
		}
	}
}

func TestLeaveRestoresTheThreadsDevice(t *testing.T) {
	lib, d := loadStandIn(t, "")
	current := func() int { return int(int32(lib.Func("standin_device").Call())) }
	for _, c := range [][2]int{{0, 0}, {0, 1}, {1, 0}, {1, 1}} {
		before, index := c[0], c[1]
		lib.Func("hipSetDevice").Call(uintptr(before))
		card, _, err := d.Device(index)
		must(t, err)
		previous, err := card.Enter()
		must(t, err)
		during := current()
		must(t, card.Leave(previous))
		if during != index || current() != before {
			t.Errorf("card %d took the thread from device %d to %d and then %d", index, before, during, current())
		}
	}
}

func TestFailedCalls(t *testing.T) {
	lib, d := loadStandIn(t, "gfx942")
	c, _, err := d.Device(0)
	must(t, err)

	_, err = c.Alloc(1 << 40)
	wantError(t, err, backend.ErrOutOfMemory, "1099511627776 bytes", "hipMalloc")
	if left := int32(lib.Func("hipGetLastError").Call()); left != 0 {
		t.Errorf("the thread's next user of HIP would find status %d", left)
	}
	wantError(t, c.Launch(&gpu.Launch{Blocks: 1 << 24, Threads: 256}), backend.ErrInvalid, "split the batch")

	setTargets(lib, "gfx90a")
	_, err = c.Load(gpu.KernelNames("gfx942"))
	wantError(t, err, backend.ErrUnavailable, "hipModuleLoadData", "try a newer one")
}

//go:build linux && (amd64 || arm64)

package hip

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/gpu/kernels"
)

type device struct {
	*driver
	index    uintptr
	target   string
	features []string // as in xnack-
	module   uintptr  // kept from a Load that failed halfway, for the next
}

// For returns c, since HIP has one context for each device.
func (c *device) For(uintptr) (gpu.Device, error) { return c, nil }

func (c *device) Enter() (gpu.ThreadState, error) {
	var previous int32
	if err := c.call(c.getDevice, uintptr(unsafe.Pointer(&previous))); err != nil {
		return gpu.ThreadState{}, err
	}
	state := gpu.ThreadState{Context: uintptr(previous), CaptureMode: captureModeRelaxed}
	err := c.call(c.exchangeCaptureMode, uintptr(unsafe.Pointer(&state.CaptureMode)))
	if err == nil && state.Context != c.index {
		if err = c.call(c.setDevice, c.index); err != nil {
			err = cmp.Or(err, c.Leave(state))
		}
	}
	return state, err
}

func (c *device) Leave(state gpu.ThreadState) error {
	err := c.call(c.exchangeCaptureMode, uintptr(unsafe.Pointer(&state.CaptureMode)))
	if state.Context == c.index {
		return err
	}
	return cmp.Or(err, c.call(c.setDevice, state.Context))
}

// create calls a function that returns a handle through its first parameter.
//
//go:uintptrescapes
func (c *device) create(f dl.Func, args ...uintptr) (uintptr, error) {
	var handle uintptr
	var rest [2]uintptr
	copy(rest[:], args)
	if err := c.call(f, uintptr(unsafe.Pointer(&handle)), rest[0], rest[1]); err != nil {
		return 0, err
	}
	return handle, nil
}

// Load passes this device's code object alone, so that the bundle's newer targets cannot trouble an older runtime.
func (c *device) Load(names []string) ([]uintptr, error) {
	image, err := kernels.ROCm(c.target)
	if err == nil && c.module == 0 {
		c.module, err = c.create(c.loadModule, uintptr(unsafe.Pointer(&image[0])))
	}
	functions := make([]uintptr, len(names))
	for i := 0; err == nil && i < len(names); i++ {
		functions[i], err = c.create(c.getFunction, c.module, uintptr(unsafe.Pointer(dl.CString(names[i]))))
	}
	if err != nil {
		return nil, fmt.Errorf("loading the kernels: %w", err)
	}
	return functions, nil
}

func (c *device) Launch(l *gpu.Launch) error {
	// A dispatch counts threads, not blocks, in 32 bits.
	if l.Blocks*l.Threads > math.MaxUint32 {
		return backend.Invalidf("%d blocks of %d threads are more than an AMD card takes at once: split the batch", l.Blocks, l.Threads)
	}
	return c.call(c.launch, l.Kernel, uintptr(l.Blocks), 1, 1, uintptr(l.Threads), 1, 1, uintptr(l.SharedBytes), l.Stream,
		uintptr(unsafe.Pointer(&l.Parameters)), 0)
}

func (c *device) Capturing(stream uintptr) (bool, error) {
	var status int32
	err := c.call(c.isCapturing, stream, uintptr(unsafe.Pointer(&status)))
	return status != captureStatusNone, err
}

func (c *device) Synchronize() error { return c.call(c.synchronize) }

func (c *device) Alloc(bytes int) (uintptr, error) {
	addr, err := c.create(c.alloc, uintptr(bytes))
	if err != nil {
		return 0, fmt.Errorf("allocating %d bytes: %w", bytes, err)
	}
	return addr, nil
}

func (c *device) Free(addr uintptr) error { return c.call(c.free, addr) }

// AllocHost asks for coherence, which the environment could otherwise turn off.
func (c *device) AllocHost(bytes int) (unsafe.Pointer, error) {
	addr, err := c.create(c.allocHost, uintptr(bytes), hostMallocPortable|hostMallocMapped|hostMallocCoherent)
	return dl.Pointer(addr), err
}

func (c *device) Upload(dst uintptr, src []byte) error {
	return c.call(c.copy, dst, uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), memcpyHostToDevice)
}

func (c *device) Download(dst []byte, src uintptr) error {
	return c.call(c.copy, uintptr(unsafe.Pointer(&dst[0])), src, uintptr(len(dst)), memcpyDeviceToHost)
}

func (c *device) Copy(dst, src uintptr, bytes int) error {
	return c.call(c.copy, dst, src, uintptr(bytes), memcpyDeviceToDevice)
}

func (c *device) Zero(addr uintptr, bytes int, stream uintptr) error {
	return c.call(c.memset, addr, 0, uintptr(bytes), stream)
}

func (c *device) NewEvent() (uintptr, error)         { return c.create(c.newEvent, eventDisableTiming) }
func (c *device) Record(event, stream uintptr) error { return c.call(c.record, event, stream) }
func (c *device) Wait(event uintptr) error           { return c.call(c.wait, event) }

func (c *device) NewStream() (uintptr, error)     { return c.create(c.newStream, streamNonBlocking) }
func (c *device) FreeStream(stream uintptr) error { return c.call(c.freeStream, stream) }

func (c *device) UploadOn(dst uintptr, src []byte, stream uintptr) error {
	defer runtime.KeepAlive(src)
	err := c.call(c.copyAsync, dst, uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), memcpyHostToDevice, stream)
	return cmp.Or(err, c.call(c.waitStream, stream))
}

func (c *device) DownloadOn(dst []byte, src, stream uintptr) error {
	defer runtime.KeepAlive(dst)
	err := c.call(c.copyAsync, uintptr(unsafe.Pointer(&dst[0])), src, uintptr(len(dst)), memcpyDeviceToHost, stream)
	return cmp.Or(err, c.call(c.waitStream, stream))
}

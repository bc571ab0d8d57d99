//go:build linux && (amd64 || arm64)

package cuda

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/gpu/kernels"
)

// A device works in one context. The first is the primary one, which the CUDA runtime and PyTorch use.
type device struct {
	*driver
	handle int32
	arch   int
	module uintptr // kept from a Load that failed halfway, for the next

	mu      sync.Mutex
	context uintptr // for the primary context, 0 until it is first entered
	others  map[contextKey]*device
}

// A destroyed context's handle may be used again, but not its ID.
type contextKey struct{ handle, id uintptr }

// own returns the device's context. The primary one is retained on first use.
func (c *device) own() (context uintptr, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.context == 0 {
		c.context, err = c.create(c.retain, uintptr(c.handle))
	}
	return c.context, err
}

func (c *device) For(stream uintptr) (gpu.Device, error) {
	primary, err := c.own()
	var key contextKey
	if err == nil && stream <= streamPerThread {
		key.handle, err = c.create(c.current)
	} else if err == nil {
		err = c.call(c.streamContext, stream, uintptr(unsafe.Pointer(&key.handle)))
	}
	if err != nil || key.handle == 0 || key.handle == primary {
		return c, err
	}
	if stream <= streamPerThread {
		var owner int32
		if err := c.call(c.contextDevice, uintptr(unsafe.Pointer(&owner))); err != nil || owner != c.handle {
			return c, err
		}
	}
	if err := c.call(c.contextID, key.handle, uintptr(unsafe.Pointer(&key.id))); err != nil {
		return c, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.others[key] == nil {
		c.others[key] = &device{driver: c.driver, handle: c.handle, arch: c.arch, context: key.handle}
	}
	return c.others[key], nil
}

func (c *device) Enter() (gpu.ThreadState, error) {
	state := gpu.ThreadState{CaptureMode: captureModeRelaxed}
	context, err := c.own()
	if err == nil {
		err = c.call(c.push, context)
	}
	if err != nil {
		return state, err
	}
	if err := c.call(c.exchangeCaptureMode, uintptr(unsafe.Pointer(&state.CaptureMode))); err != nil {
		_, popErr := c.create(c.pop)
		return state, cmp.Or(err, popErr)
	}
	return state, nil
}

func (c *device) Leave(state gpu.ThreadState) error {
	err := c.call(c.exchangeCaptureMode, uintptr(unsafe.Pointer(&state.CaptureMode)))
	_, popErr := c.create(c.pop)
	return cmp.Or(err, popErr)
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

func (c *device) Load(names []string) ([]uintptr, error) {
	image, err := kernels.CUDA()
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
	if l.SharedLimit != 0 {
		if err := c.call(c.setAttribute, l.Kernel, attributeMaxDynamicShared, uintptr(l.SharedLimit)); err != nil {
			return err
		}
	}
	return c.call(c.launch, l.Kernel, uintptr(l.Blocks), 1, 1, uintptr(l.Threads), 1, 1, uintptr(l.SharedBytes), l.Stream,
		uintptr(unsafe.Pointer(&l.Parameters)), 0)
}

func (c *device) Capturing(stream uintptr) (bool, error) {
	var status int32
	err := c.call(c.isCapturing, stream, uintptr(unsafe.Pointer(&status)))
	return status != 0, err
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

func (c *device) AllocHost(bytes int) (unsafe.Pointer, error) {
	addr, err := c.create(c.allocHost, uintptr(bytes), hostAllocPortable|hostAllocDeviceMap)
	return dl.Pointer(addr), err
}

func (c *device) Upload(dst uintptr, src []byte) error {
	return c.call(c.upload, dst, uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)))
}

func (c *device) Download(dst []byte, src uintptr) error {
	return c.call(c.download, uintptr(unsafe.Pointer(&dst[0])), src, uintptr(len(dst)))
}

func (c *device) Copy(dst, src uintptr, bytes int) error {
	return c.call(c.copy, dst, src, uintptr(bytes))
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
	return cmp.Or(c.call(c.uploadAsync, dst, uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), stream), c.call(c.waitStream, stream))
}

func (c *device) DownloadOn(dst []byte, src, stream uintptr) error {
	defer runtime.KeepAlive(dst)
	return cmp.Or(c.call(c.downloadAsync, uintptr(unsafe.Pointer(&dst[0])), src, uintptr(len(dst)), stream), c.call(c.waitStream, stream))
}

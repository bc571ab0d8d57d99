package gpu

import (
	"cmp"
	"runtime"
	"sync"
)

// A gpuBackend is the backend.GPU of one device.
type gpuBackend struct {
	device Device
	info   Info

	mu        sync.Mutex
	functions []uintptr // by entry point, once loaded; 0 for one that this architecture lacks
	mailboxes []*mailbox
	counters  []uint64 // host memory that newReplayCounter has not yet handed out

	libraries libraries
	gemms     *gemmLog

	contexts sync.Map // from the Device of another context to its *gpuBackend
}

// in returns the backend for a stream's context. Kernels, events and BLAS handles each belong to one.
func (g *gpuBackend) in(stream uintptr) (*gpuBackend, error) {
	device, err := g.device.For(stream)
	if err != nil || device == g.device {
		return g, err
	}
	other, _ := g.contexts.LoadOrStore(device, &gpuBackend{device: device, info: g.info, gemms: g.gemms})
	return other.(*gpuBackend), nil
}

func (g *gpuBackend) Model() string { return g.info.Model }
func (g *gpuBackend) Arch() string  { return g.info.Arch }

// with runs do with the device current. The driver keeps that for each
// thread, so the goroutine must not move, and the caller's choice is put back.
func (g *gpuBackend) with(do func() error) (err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	previous, err := g.device.Enter()
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, g.device.Leave(previous)) }()
	return do()
}

// load returns the kernels. A failure, such as a lack of memory, is tried again by the next call.
func (g *gpuBackend) load() ([]uintptr, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.functions != nil {
		return g.functions, nil
	}
	found, err := g.device.Load(KernelNames(g.info.Arch))
	if err != nil {
		return nil, err
	}
	g.functions = make([]uintptr, len(entryPoints))
	for i, e := range entryPoints {
		if e.existsOn(g.info.Arch) {
			g.functions[i], found = found[0], found[1:]
		}
	}
	return g.functions, nil
}

func (g *gpuBackend) Alloc(bytes int) (addr uintptr, err error) {
	err = g.with(func() (err error) {
		addr, err = g.device.Alloc(bytes)
		return err
	})
	if err != nil && addr != 0 { // the thread's device could not be restored
		return 0, cmp.Or(err, g.Free(addr))
	}
	return addr, err
}

func (g *gpuBackend) Free(addr uintptr) error {
	// The caller cannot try again, so a failed wait does not keep the memory.
	return g.with(func() error { return cmp.Or(g.device.Synchronize(), g.device.Free(addr)) })
}

func (g *gpuBackend) Upload(dst uintptr, src []byte) error {
	// The driver may return as soon as it has staged the bytes.
	return g.alone(func() error { return cmp.Or(g.device.Upload(dst, src), g.device.Synchronize()) })
}

func (g *gpuBackend) Download(dst []byte, src uintptr) error {
	return g.alone(func() error { return g.device.Download(dst, src) })
}

func (g *gpuBackend) Copy(dst, src uintptr, bytes int) error {
	return g.with(func() error { return g.device.Copy(dst, src, bytes) })
}

func (g *gpuBackend) Synchronize() error { return g.with(g.device.Synchronize) }

// alone runs do after the work of every stream, which the driver's copies do not wait for.
func (g *gpuBackend) alone(do func() error) error {
	return g.with(func() error {
		if err := g.device.Synchronize(); err != nil {
			return err
		}
		return do()
	})
}

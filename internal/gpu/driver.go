// Package gpu plans and launches the kernels, in the same way for every vendor.
// A vendor's binding supplies a Driver.
package gpu

import (
	"sync"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
)

// A Driver is a vendor's library, loaded and with at least one device.
type Driver interface {
	// Describe names the library and its version.
	Describe() string
	Count() int
	// Device refuses one that no kernels are embedded for. It takes none of the device's memory.
	Device(index int) (Device, Info, error)
}

// Info is what planning needs to know of a device.
type Info struct {
	Model, Arch string
	Lanes       int // in a wave
	SMs         int // AMD calls them compute units
}

// A Device is the few calls of a driver that the loss makes, in one context. All but For and
// Enter are made between Enter and Leave, on a locked thread. Handles are the driver's own.
type Device interface {
	// For returns the Device whose context the stream belongs to, which is the same one each time.
	// A default stream belongs to this thread's context, if that is on this device.
	For(stream uintptr) (Device, error)
	// Enter makes the context current on this thread, and keeps the thread's waits and
	// allocations from breaking a graph capture in another. Leave restores what was.
	Enter() (ThreadState, error)
	Leave(ThreadState) error

	// Load loads the embedded image and finds its kernels. It is never called twice at once.
	Load(names []string) ([]uintptr, error)
	Launch(*Launch) error
	Capturing(stream uintptr) (bool, error)
	Synchronize() error

	Alloc(bytes int) (uintptr, error)
	Free(addr uintptr) error
	// AllocHost returns host memory that kernels can write at the same address.
	AllocHost(bytes int) (unsafe.Pointer, error)
	Upload(dst uintptr, src []byte) error
	Download(dst []byte, src uintptr) error
	Copy(dst, src uintptr, bytes int) error
	Zero(addr uintptr, bytes int, stream uintptr) error

	NewEvent() (uintptr, error)
	Record(event, stream uintptr) error
	Wait(event uintptr) error

	// NewStream makes a stream that neither waits for the default one nor holds it up.
	NewStream() (uintptr, error)
	FreeStream(stream uintptr) error
	// UploadOn and DownloadOn copy after a stream's work, and wait for that stream alone.
	UploadOn(dst uintptr, src []byte, stream uintptr) error
	DownloadOn(dst []byte, src, stream uintptr) error

	// BLAS lists the libraries that the device may have, the best for an element type first.
	BLAS(backend.DType) []BLASLibrary
}

// A ThreadState is what Enter changed, in the binding's own terms.
type ThreadState struct {
	Context     uintptr
	CaptureMode int32
}

// A Launch is one kernel to queue. Its grid and blocks have one dimension.
type Launch struct {
	Kernel, Stream               uintptr
	Blocks, Threads, SharedBytes int
	SharedLimit                  int               // the most that this kernel ever asks for, if that is over the default of 48 KiB
	Parameters                   [2]unsafe.Pointer // the problem block, and the kernel's own arguments
}

// NewDriver makes a backend.Driver that calls load once.
func NewDriver(name string, targets []string, load func() (Driver, error)) backend.Driver {
	return backend.Driver{Name: name, Targets: targets, Load: sync.OnceValues(func() (backend.Platform, error) {
		driver, err := load()
		if err != nil {
			return nil, err
		}
		return &platform{Driver: driver, devices: map[int]*gpuBackend{}}, nil
	})}
}

type platform struct {
	Driver
	mu      sync.Mutex
	devices map[int]*gpuBackend
}

func (p *platform) Open(index int) (backend.GPU, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.devices[index] == nil {
		device, info, err := p.Device(index)
		if err != nil {
			return nil, err
		}
		p.devices[index] = &gpuBackend{device: device, info: info, gemms: new(gemmLog)}
	}
	return p.devices[index], nil
}

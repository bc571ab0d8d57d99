package rnnt

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu"
)

// A Device is the CPU or one GPU. Get one from [Open] or [Devices].
type Device struct {
	name    string
	backend backend.Backend
	gpu     backend.GPU // nil for the CPU
}

var (
	cpuDevice = &Device{name: "cpu", backend: cpu.Backend{}}
	opened    sync.Map // name to *Device
)

// Open returns the device called "cpu", "cuda:N" or "rocm:N"; ":0" may be left
// out. If it cannot be used, the error is an [ErrUnavailable] that says why.
func Open(name string) (*Device, error) {
	if d, ok := opened.Load(name); ok {
		return d.(*Device), nil
	}
	kind, number, numbered := strings.Cut(name, ":")
	index, err := strconv.ParseUint(number, 10, 16)
	if numbered && err != nil {
		return nil, invalidf("device %q has a bad number: use cpu, cuda[:N] or rocm[:N]", name)
	}
	if kind == "cpu" && index == 0 {
		return cpuDevice, nil
	}
	for _, driver := range backend.Drivers() {
		if driver.Name == kind {
			return openGPU(driver, int(index))
		}
	}
	if kind == "cuda" || kind == "rocm" {
		return nil, backend.Unavailablef(`%s is not in this program: GPUs need Linux, and import _ "github.com/gornnt/rnnt/gpu"`, kind)
	}
	return nil, invalidf("unknown device %q: use cpu, cuda[:N] or rocm[:N]", name)
}

func openGPU(driver backend.Driver, index int) (*Device, error) {
	name := fmt.Sprintf("%s:%d", driver.Name, index)
	platform, err := driver.Load()
	if err != nil {
		return nil, err
	}
	if index >= platform.Count() {
		return nil, backend.Unavailablef("there is no %s: the driver found %d device(s)", name, platform.Count())
	}
	gpu, err := platform.Open(index)
	if err != nil {
		return nil, backend.Unavailablef("%s: %v", name, err)
	}
	d, _ := opened.LoadOrStore(name, &Device{name: name, backend: gpu, gpu: gpu})
	return d.(*Device), nil
}

// Devices returns the CPU, then each GPU that can be used. [Open] says why another cannot.
func Devices() []*Device {
	devices := []*Device{cpuDevice}
	for _, driver := range backend.Drivers() {
		platform, err := driver.Load()
		if err != nil {
			continue
		}
		for index := range platform.Count() {
			if d, err := openGPU(driver, index); err == nil {
				devices = append(devices, d)
			}
		}
	}
	return devices
}

// String returns the name that [Open] takes.
func (d *Device) String() string { return d.name }

// Model describes the hardware, as in "NVIDIA H100 80GB HBM3 (sm_90)".
func (d *Device) Model() string {
	if d.gpu == nil {
		return "CPU (" + cpu.Level() + ")"
	}
	return d.gpu.Model() + " (" + d.gpu.Arch() + ")"
}

// GEMM says which library or kernel a device's joiners have multiplied with.
type GEMM struct {
	// Name is a library with its file, or the embedded kernel, or several of them.
	Name string
	// Reason says why each better library was passed over. It is empty if none was.
	Reason string
	// Slow is set once a GPU has used the embedded kernel, which has no matrix instructions.
	Slow bool
	// Faulty is set once a library has failed the check that precedes its first use. It is not used for
	// that element type, so the results are right. Reason names it.
	Faulty bool
}

// GEMM reports on the device's joiners so far. A GPU looks for a BLAS
// when a joiner first needs one, so until then the report is empty.
func (d *Device) GEMM() GEMM {
	if d.gpu == nil {
		return GEMM{Name: "the CPU's own kernel"}
	}
	return GEMM(d.gpu.GEMM())
}

// Wrap views memory of the device that something else allocated and keeps
// alive. With no shape given, the tensor is a scalar. Nothing checks that the
// memory is there. For Go slices use [Host].
func (d *Device) Wrap(addr uintptr, dtype DType, shape ...int) Tensor {
	t := describe(d, dtype, shape)
	switch {
	case t.flaw != "" || t.bytes == 0:
	case addr == 0:
		t.flaw = nullAddress
	case addr%uintptr(dtype.size()) != 0:
		t.flaw = fmt.Sprintf("has address %#x, which is not aligned for %s", addr, dtype)
	case d.gpu == nil:
		t.mem.Host = *(*unsafe.Pointer)(unsafe.Pointer(&addr))
	default:
		t.mem.Device = addr
	}
	return t
}

// Alloc makes a tensor whose contents are undefined. Release it with [Tensor.Free].
// With no shape given, the tensor is a scalar.
func (d *Device) Alloc(dtype DType, shape ...int) (Tensor, error) {
	t := describe(d, dtype, shape)
	err := t.usable("the tensor")
	switch {
	case err != nil || t.bytes == 0:
	case d.gpu == nil:
		t.mem.Host, err = allocHost(t.bytes)
	default:
		t.mem.Device, err = d.gpu.Alloc(t.bytes)
	}
	if err != nil {
		return Tensor{}, err
	}
	t.freed = new(atomic.Bool)
	return t, nil
}

// allocHost asks first, since an allocation that Go cannot make ends the process.
func allocHost(bytes int) (unsafe.Pointer, error) {
	if bytes >= 16<<20 && !hostCanHold(bytes) {
		return nil, backend.Errorf(ErrOutOfMemory, "the CPU is out of memory: the system refuses %d bytes", bytes)
	}
	return unsafe.Pointer(unsafe.SliceData(make([]uint64, (bytes+7)/8))), nil
}

// Upload makes a copy of t on the device. Release it with [Tensor.Free].
func (d *Device) Upload(t Tensor) (Tensor, error) {
	if err := t.usable("the source"); err != nil {
		return Tensor{}, err
	}
	dst, err := d.Alloc(t.dtype, t.dims[:t.rank]...)
	if err != nil {
		return Tensor{}, err
	}
	if err := Copy(dst, t); err != nil {
		_ = dst.Free() // the copy's error says more
		return Tensor{}, err
	}
	return dst, nil
}

// Synchronize waits for all the work that is queued on the device.
func (d *Device) Synchronize() error {
	if d.gpu == nil {
		return nil
	}
	return d.gpu.Synchronize()
}

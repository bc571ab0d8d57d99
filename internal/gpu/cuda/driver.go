//go:build linux && (amd64 || arm64)

// Package cuda binds NVIDIA's driver API, and cuBLASLt where it is installed.
package cuda

import (
	"cmp"
	"fmt"
	"os"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
)

// Values from cuda.h. A test compares them.
const (
	errorInvalidValue          = 1
	errorOutOfMemory           = 2
	errorDeviceUnavailable     = 46
	errorNoDevice              = 100
	errorNoBinaryForGPU        = 209
	errorUnsupportedPTXVersion = 222

	attributeWarpSize = 10
	attributeSMs      = 16
	attributeMajor    = 75
	attributeMinor    = 76
	attributeUnderMPS = 133

	attributeMaxDynamicShared = 8 // of a kernel

	hostAllocPortable  = 1
	hostAllocDeviceMap = 2
	eventDisableTiming = 2
	captureModeRelaxed = 2
	streamNonBlocking  = 1
	streamPerThread    = 2 // the last of the default streams' handles
)

const (
	// The images come from CUDA 12, and run on any driver of that major version or later.
	oldestDriver = 12000
	oldestArch   = 75
)

type driver struct {
	path           string
	blasNames      []string
	version, count int32

	errorName, errorString, attribute, device, deviceName                 dl.Func
	retain, push, pop, synchronize                                        dl.Func
	current, streamContext, contextDevice, contextID, exchangeCaptureMode dl.Func
	loadModule, getFunction, setAttribute, launch, isCapturing            dl.Func
	alloc, free, allocHost                                                dl.Func
	upload, download, copy, memset                                        dl.Func
	newEvent, record, wait                                                dl.Func
	newStream, freeStream, waitStream, uploadAsync, downloadAsync         dl.Func
}

// Load opens the system's driver.
func Load() (gpu.Driver, error) {
	return LoadFrom("libcuda.so.1", blasCandidates()...)
}

// LoadFrom opens the named driver library. The joiner will use the first of blasNames
// that the process has loaded, or else the first that can be.
func LoadFrom(path string, blasNames ...string) (gpu.Driver, error) {
	lib, err := dl.Open(path)
	if err != nil {
		return nil, backend.Unavailablef("no NVIDIA driver was found (%v): install one, or in a container pass the GPU through", err)
	}
	d := &driver{
		path: path, blasNames: blasNames,
		errorName: lib.Func("cuGetErrorName"), errorString: lib.Func("cuGetErrorString"),
		attribute: lib.Func("cuDeviceGetAttribute"), device: lib.Func("cuDeviceGet"), deviceName: lib.Func("cuDeviceGetName"),
		retain: lib.Func("cuDevicePrimaryCtxRetain"), push: lib.Func("cuCtxPushCurrent_v2"), pop: lib.Func("cuCtxPopCurrent_v2"),
		synchronize: lib.Func("cuCtxSynchronize"), loadModule: lib.Func("cuModuleLoadData"), getFunction: lib.Func("cuModuleGetFunction"),
		current: lib.Func("cuCtxGetCurrent"), streamContext: lib.Func("cuStreamGetCtx"), contextDevice: lib.Func("cuCtxGetDevice"),
		contextID: lib.Func("cuCtxGetId"), exchangeCaptureMode: lib.Func("cuThreadExchangeStreamCaptureMode"),
		setAttribute: lib.Func("cuFuncSetAttribute"), launch: lib.Func("cuLaunchKernel"), isCapturing: lib.Func("cuStreamIsCapturing"),
		alloc: lib.Func("cuMemAlloc_v2"), free: lib.Func("cuMemFree_v2"), allocHost: lib.Func("cuMemHostAlloc"),
		upload: lib.Func("cuMemcpyHtoD_v2"), download: lib.Func("cuMemcpyDtoH_v2"), copy: lib.Func("cuMemcpyDtoD_v2"), memset: lib.Func("cuMemsetD8Async"),
		newEvent: lib.Func("cuEventCreate"), record: lib.Func("cuEventRecord"), wait: lib.Func("cuEventSynchronize"),
		newStream: lib.Func("cuStreamCreate"), freeStream: lib.Func("cuStreamDestroy_v2"), waitStream: lib.Func("cuStreamSynchronize"),
		uploadAsync: lib.Func("cuMemcpyHtoDAsync_v2"), downloadAsync: lib.Func("cuMemcpyDtoHAsync_v2"),
	}
	getVersion, initialize, getCount := lib.Func("cuDriverGetVersion"), lib.Func("cuInit"), lib.Func("cuDeviceGetCount")
	if err := lib.Err(); err != nil {
		return nil, backend.Unavailablef("the NVIDIA driver is too old (%v): install release 525 or later", err)
	}
	if err := d.call(getVersion, uintptr(unsafe.Pointer(&d.version))); err != nil {
		return nil, backend.Unavailablef("the NVIDIA driver does not work: %v", err)
	}
	if d.version < oldestDriver {
		return nil, backend.Unavailablef("the NVIDIA driver is too old: it is for CUDA %s, and 12.0 is needed: install release 525 or later", d.release())
	}
	if status := int32(initialize.Call(0)); status != errorNoDevice {
		if err := cmp.Or(d.explain(initialize, status), d.call(getCount, uintptr(unsafe.Pointer(&d.count)))); err != nil {
			return nil, backend.Unavailablef("the NVIDIA driver does not start: %v", err)
		}
	}
	if d.count == 0 {
		return nil, backend.Unavailablef("the NVIDIA driver found no card: check nvidia-smi and CUDA_VISIBLE_DEVICES")
	}
	return d, nil
}

//go:uintptrescapes
func (d *driver) call(f dl.Func, args ...uintptr) error { return d.explain(f, int32(f.Call(args...))) }

func (d *driver) explain(f dl.Func, status int32) error {
	if status == 0 {
		return nil
	}
	var name, text uintptr // left null for a status that the driver does not know
	d.errorName.Call(uintptr(status), uintptr(unsafe.Pointer(&name)))
	d.errorString.Call(uintptr(status), uintptr(unsafe.Pointer(&text)))
	message := fmt.Sprintf("%s failed with %s (%d): %s", f.Name, dl.String(name), status, dl.String(text))
	switch status {
	case errorOutOfMemory:
		return backend.Errorf(backend.ErrOutOfMemory, "the GPU is out of memory: %s", message)
	case errorDeviceUnavailable:
		return backend.Unavailablef("the card is not free, perhaps because another process has it in exclusive mode: %s", message)
	case errorNoBinaryForGPU, errorUnsupportedPTXVersion:
		return backend.Unavailablef("this card needs kernels compiled from PTX, by a driver for CUDA 12.9 or later: %s", message)
	}
	return fmt.Errorf("%s", message)
}

func (d *driver) release() string  { return fmt.Sprintf("%d.%d", d.version/1000, d.version%1000/10) }
func (d *driver) Describe() string { return fmt.Sprintf("%s, for CUDA %s", d.path, d.release()) }
func (d *driver) Count() int       { return int(d.count) }

func (d *driver) Device(index int) (gpu.Device, gpu.Info, error) {
	c := &device{driver: d, others: map[contextKey]*device{}}
	var name [256]byte
	err := d.call(d.device, uintptr(unsafe.Pointer(&c.handle)), uintptr(index))
	get := func(attribute uintptr) int {
		var value int32
		if err == nil {
			err = d.call(d.attribute, uintptr(unsafe.Pointer(&value)), attribute, uintptr(c.handle))
		}
		return int(value)
	}
	arch := 10*get(attributeMajor) + get(attributeMinor)
	c.arch = arch
	info := gpu.Info{Arch: fmt.Sprintf("sm_%d", arch), Lanes: get(attributeWarpSize), SMs: get(attributeSMs)}
	if err == nil {
		err = d.call(d.deviceName, uintptr(unsafe.Pointer(&name)), uintptr(len(name)), uintptr(c.handle))
	}
	if info.Model = dl.Text(name[:]); err == nil && arch < oldestArch {
		err = backend.Unavailablef("the %s is %s, and the kernels need sm_%d (Turing) or later", info.Model, info.Arch, oldestArch)
	}
	if forcesPTX() { // which lacks Hopper's own kernels
		info.Arch = fmt.Sprintf("compute_%d", oldestArch)
	}
	return c, info, err
}

// forcesPTX reports whether the driver is told to ignore machine code. If it does not heed that, only speed is lost.
func forcesPTX() bool { return isSet("CUDA_FORCE_JIT") || isSet("CUDA_FORCE_PTX_JIT") }

func isSet(variable string) bool { return cmp.Or(os.Getenv(variable), "0") != "0" }

//go:build linux && (amd64 || arm64)

// Package hip binds AMD's HIP runtime, libamdhip64, of ROCm 6 and later.
package hip

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/gpu/kernels"
)

// Values from hip_runtime_api.h. A test compares them.
const (
	errorOutOfMemory    = 2
	errorNoDevice       = 100
	errorInvalidDevice  = 101
	errorNoBinaryForGPU = 209

	memcpyHostToDevice   = 1
	memcpyDeviceToHost   = 2
	memcpyDeviceToDevice = 3

	hostMallocPortable = 1
	hostMallocMapped   = 2
	hostMallocCoherent = 0x40000000
	eventDisableTiming = 2
	captureStatusNone  = 0
	captureModeRelaxed = 2
	streamNonBlocking  = 1
	streamPerThread    = 2 // one handle for a different stream in each thread

	// A version is major*versionMajor + minor*versionMinor + patch.
	versionMajor = 10_000_000
	versionMinor = 100_000
)

// properties is hipDeviceProp_tR0600, whose suffix pins its layout.
type properties struct {
	_          [0]uint64
	name       [256]byte
	_          [132]byte
	processors int32
	_          [768]byte
	target     [256]byte
	_          [56]byte
}

const oldestMajor = 6

type driver struct {
	path           string
	version, count int32
	// private is set for a runtime that was asked for by name. It takes no BLAS that the process has for another.
	private bool

	getVersion, initialize, getCount, getProperties                   dl.Func
	errorName, errorString, clearError                                dl.Func
	getDevice, setDevice, synchronize                                 dl.Func
	loadModule, getFunction, launch, isCapturing, exchangeCaptureMode dl.Func
	alloc, free, allocHost, copy, memset                              dl.Func
	newEvent, record, wait                                            dl.Func
	newStream, freeStream, waitStream, copyAsync                      dl.Func
}

// Load opens the runtime that the process already has, or else the machine's. docs/reference/amd.md gives the order.
func Load() (gpu.Driver, error) {
	lib, err := find("/opt/rocm")
	if err != nil {
		return nil, err
	}
	return start(lib, false)
}

// LoadFrom opens the named runtime.
func LoadFrom(path string) (gpu.Driver, error) {
	lib, err := dl.Open(path)
	if err != nil {
		return nil, backend.Unavailablef("no HIP runtime was found (%v): install ROCm 6 or later", err)
	}
	return start(lib, true)
}

func bind(find func(name string) dl.Func) *driver {
	return &driver{
		getVersion: find("hipRuntimeGetVersion"), initialize: find("hipInit"),
		getCount: find("hipGetDeviceCount"), getProperties: find("hipGetDevicePropertiesR0600"),
		errorName: find("hipGetErrorName"), errorString: find("hipGetErrorString"), clearError: find("hipGetLastError"),
		getDevice: find("hipGetDevice"), setDevice: find("hipSetDevice"), synchronize: find("hipDeviceSynchronize"),
		loadModule: find("hipModuleLoadData"), getFunction: find("hipModuleGetFunction"),
		launch: find("hipModuleLaunchKernel"), isCapturing: find("hipStreamIsCapturing"),
		exchangeCaptureMode: find("hipThreadExchangeStreamCaptureMode"),
		alloc:               find("hipMalloc"), free: find("hipFree"), allocHost: find("hipHostMalloc"),
		copy: find("hipMemcpy"), memset: find("hipMemsetAsync"),
		newEvent: find("hipEventCreateWithFlags"), record: find("hipEventRecord"), wait: find("hipEventSynchronize"),
		newStream: find("hipStreamCreateWithFlags"), freeStream: find("hipStreamDestroy"),
		waitStream: find("hipStreamSynchronize"), copyAsync: find("hipMemcpyAsync"),
	}
}

func start(lib *dl.Library, private bool) (gpu.Driver, error) {
	runtime.LockOSThread() // for explain
	defer runtime.UnlockOSThread()
	d := bind(lib.Func)
	d.path, d.private = lib.Name, private
	if err := lib.Err(); err != nil {
		return nil, backend.Unavailablef("the HIP runtime is too old (%v): install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm", err)
	}
	status := int32(d.initialize.Call(0))
	err := d.explain(d.initialize, status)
	if err == nil {
		err = d.call(d.getCount, uintptr(unsafe.Pointer(&d.count)))
	}
	// Releases differ in which of these they return for an empty machine.
	if status == errorNoDevice || status == errorInvalidDevice || (err == nil && d.count == 0) {
		return nil, backend.Unavailablef("the HIP runtime %s found no card: check rocminfo, that you may write to /dev/kfd and /dev/dri "+
			"(in a container, pass both through), and HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES", d.path)
	}
	if err == nil {
		err = d.call(d.getVersion, uintptr(unsafe.Pointer(&d.version)))
	}
	if err != nil {
		return nil, backend.Unavailablef("the HIP runtime %s does not start: %v", d.path, err)
	}
	if d.version < oldestMajor*versionMajor {
		return nil, backend.Unavailablef("the HIP runtime is too old (%s): install ROCm 6 or later", d.Describe())
	}
	return d, nil
}

//go:uintptrescapes
func (d *driver) call(f dl.Func, args ...uintptr) error { return d.explain(f, int32(f.Call(args...))) }

// explain must run on the thread that made the call.
func (d *driver) explain(f dl.Func, status int32) error {
	if status == 0 {
		return nil
	}
	// The runtime also keeps the status for the thread, where PyTorch would take it for its own next kernel's.
	d.clearError.Call()
	name, text := d.errorName.Call(uintptr(status)), d.errorString.Call(uintptr(status))
	message := fmt.Sprintf("%s failed with %s (%d): %s", f.Name, dl.String(name), status, dl.String(text))
	switch status {
	case errorOutOfMemory:
		return backend.Errorf(backend.ErrOutOfMemory, "the GPU is out of memory: %s", message)
	case errorNoBinaryForGPU:
		return backend.Unavailablef("this ROCm refuses the card's kernels, so try a newer one: %s", message)
	}
	return errors.New(message)
}

func (d *driver) Count() int { return int(d.count) }

func (d *driver) Describe() string {
	return fmt.Sprintf("%s, HIP %d.%d", d.path, d.version/versionMajor, d.version%versionMajor/versionMinor)
}

func (d *driver) Device(index int) (gpu.Device, gpu.Info, error) {
	runtime.LockOSThread() // for explain
	defer runtime.UnlockOSThread()
	var p properties
	if err := d.call(d.getProperties, uintptr(unsafe.Pointer(&p)), uintptr(index)); err != nil {
		return nil, gpu.Info{}, err
	}
	// The images suit either setting of the features that follow, as in gfx90a:sramecc+:xnack-.
	target, features, _ := strings.Cut(dl.Text(p.target[:]), ":")
	info := gpu.Info{Model: dl.Text(p.name[:]), Arch: target, Lanes: kernels.ROCmLanes(target), SMs: int(p.processors)}
	if info.Model == "" { // as with a card that is newer than the machine's libdrm
		info.Model = "AMD GPU"
	}
	if !slices.Contains(kernels.ROCmTargets, target) {
		return nil, info, backend.Unavailablef("the %s is %s, and there are kernels only for %s: use another card or the CPU, or see docs/reference/amd.md for HSA_OVERRIDE_GFX_VERSION and for adding a target",
			info.Model, target, strings.Join(kernels.ROCmTargets, ", "))
	}
	return &device{driver: d, index: uintptr(index), target: target, features: strings.Split(features, ":")}, info, nil
}

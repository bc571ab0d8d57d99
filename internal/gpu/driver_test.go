//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/cuda"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// blasVendor is CUDA with the stand-in's cuBLASLt.
var blasVendor = func() vendor {
	v := cudaVendor
	v.name, v.load = "cuda with BLAS", func(path string) (gpu.Driver, error) { return cuda.LoadFrom(path, path) }
	return v
}()

func forEachBinding(t *testing.T, test func(*testing.T, vendor)) {
	forEachVendor(t, test)
	t.Run(blasVendor.name, func(t *testing.T) { test(t, blasVendor) })
}

// failAt makes the nth call from now fail.
func failAt(lib standin.Library, n int) { lib.Set("FAIL_AT", lib.Get("CALLS")+n) }

// during returns how much the sum of some counters rises while do runs.
func during(lib standin.Library, do func(), counters ...string) (n int) {
	for _, name := range counters {
		n -= lib.Get(name)
	}
	do()
	for _, name := range counters {
		n += lib.Get(name)
	}
	return n
}

func TestAnUnusableNVIDIADriverIsAnErrorAndNoDevice(t *testing.T) {
	refused := func(path string, parts ...string) {
		t.Helper()
		d, err := rnnt.Open(register(func() (gpu.Driver, error) { return cuda.LoadFrom(path) }))
		wantError(t, err, rnnt.ErrUnavailable, parts...)
		if d != nil {
			t.Errorf("got %s as well as an error", d)
		}
	}
	refused("libabsent.so", "no NVIDIA driver was found", "libabsent.so")
	refused("libm.so.6", "too old", "cuLaunchKernel")
	for _, c := range []struct {
		setting string
		value   int
		want    []string
	}{
		{"VERSION", 11080, []string{"too old", "CUDA 11.8", "release 525"}},
		{"DEVICES", 0, []string{"found no card", "CUDA_VISIBLE_DEVICES"}},
		{"ARCH", 70, []string{"is sm_70", "need sm_75"}},
		{"FAIL_AT", 1, []string{"does not work", "cuDriverGetVersion failed with CUDA_ERROR_STAND_IN (719): the stand-in refused"}},
		{"FAIL_AT", 2, []string{"does not start", "cuInit"}},
		{"FAIL_AT", 3, []string{"does not start", "cuDeviceGetCount"}},
	} {
		lib := standin.Open(t, cudaVendor.library, 32)
		lib.Set(c.setting, c.value)
		refused(lib.Name, c.want...)
	}
}

func TestTheOldestNVIDIADriverAndCardAreAccepted(t *testing.T) {
	lib, driver := cudaVendor.standIn(t, 32)
	lib.Set("VERSION", 12000)
	lib.Set("ARCH", 75)
	if got := open(t, driver).Model(); got != "stand-in of 32 lanes (sm_75)" {
		t.Errorf("the model is %s", got)
	}
}

func TestHopperWorksFromPTXAlone(t *testing.T) {
	for variable, value := range map[string]string{"CUDA_FORCE_JIT": "1", "CUDA_FORCE_PTX_JIT": "1", "CUDA_FORCE_JIT=0": "0"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(strings.TrimSuffix(variable, "=0"), value)
			_, driver := blasVendor.standIn(t, 32)
			d := open(t, driver)
			runCase(t, d, "joiner/split sum/bfloat16")
			if usesMachineCode := strings.HasSuffix(d.Model(), "(sm_90)"); usesMachineCode != (value == "0") || usesMachineCode == d.GEMM().Slow {
				t.Errorf("the model is %s, with %+v", d.Model(), d.GEMM())
			}
		})
	}
}

func TestNVIDIAStatusesHaveTheirKind(t *testing.T) {
	lib, driver := cudaVendor.standIn(t, 32)
	d := open(t, driver)
	for _, c := range []struct {
		status int
		kind   error
		want   string
	}{
		{2, rnnt.ErrOutOfMemory, "the GPU is out of memory"},
		{46, rnnt.ErrUnavailable, "exclusive mode"},
		{209, rnnt.ErrUnavailable, "compiled from PTX"},
		{222, rnnt.ErrUnavailable, "compiled from PTX"},
	} {
		lib.Set("FAIL_WITH", c.status)
		failAt(lib, 1)
		wantError(t, d.Synchronize(), c.kind, c.want)
	}
}

func TestOpeningACardTakesNoMemory(t *testing.T) {
	forEachVendor(t, func(t *testing.T, v vendor) {
		lib, driver := v.standIn(t, 32)
		if d := open(t, driver); d != open(t, driver+":0") || d == open(t, driver+":1") || d.String() != driver+":0" {
			t.Errorf("the names of %s and its neighbour are mixed up", d)
		}
		_, err := rnnt.Open(driver + ":2")
		wantError(t, err, rnnt.ErrUnavailable, "found 2 device(s)")
		for _, counter := range []string{"ALLOCATIONS", "cuDevicePrimaryCtxRetain", "cuModuleLoadData", "hipModuleLoadData"} {
			if n := lib.Get(counter); n != 0 {
				t.Errorf("%s is %d", counter, n)
			}
		}
	})
}

func TestOutOfMemory(t *testing.T) {
	forEachVendor(t, func(t *testing.T, v vendor) {
		lib, driver := v.standIn(t, 32)
		r := newTrial(t, open(t, driver), true)
		_, err := r.device.Alloc(rnnt.U8, 1<<40)
		wantError(t, err, rnnt.ErrOutOfMemory, "1099511627776 bytes")

		must(t, r.forward())
		small := *r.Joiner
		r.Joiner.Encoder, r.Joiner.Predictor = r.floats(2, 30000, 4), r.floats(2, 30000, 4)
		r.Joiner.SkipThreshold = new(0.0) // so that the whole lattice is stored
		if n := during(lib, func() { wantError(t, r.forward(), rnnt.ErrOutOfMemory) }, "LAUNCHES0"); n != 0 {
			t.Errorf("%d kernels ran with no workspace", n)
		}
		*r.Joiner = small
		wantError(t, r.backward(), rnnt.ErrInvalid, "does not hold the forward step")
		must(t, errors.Join(r.forward(), r.backward()))
	})
}

func TestMemoryStaysOnItsDevice(t *testing.T) {
	forEachVendor(t, func(t *testing.T, v vendor) {
		lib, driver := v.standIn(t, 32)
		r, other := newTrial(t, open(t, driver), false), newTrial(t, open(t, driver+":1"), false)

		got := make([]int32, 2)
		must(t, errors.Join(rnnt.Copy(r.TargetLengths, r.LogitLengths), rnnt.Copy(rnnt.Host(got), r.TargetLengths)))
		if !slices.Equal(got, []int32{3, 2}) {
			t.Errorf("a copy within the device gave %v", got)
		}
		wantError(t, rnnt.Copy(r.costs, r.costs), rnnt.ErrInvalid, "overlaps")
		wantError(t, rnnt.Copy(r.costs, other.costs), rnnt.ErrInvalid, "copy through the CPU")
		_, err := r.device.Upload(other.costs)
		wantError(t, err, rnnt.ErrInvalid, "copy through the CPU")
		r.TargetLengths = rnnt.Host([]int32{2, 1})
		wantError(t, r.forward(), rnnt.ErrInvalid, "target_lengths is on cpu, but logits is on "+driver+":0")
		r.TargetLengths = other.TargetLengths
		wantError(t, r.forward(), rnnt.ErrInvalid, "target_lengths is on "+driver+":1")

		// A Workspace follows its batch to another device, where it has no forward step.
		r.TargetLengths = r.upload(rnnt.Host([]int32{2, 1}))
		must(t, r.forward())
		r.Batch, r.costs, r.grads = other.Batch, other.costs, other.grads
		wantError(t, r.backward(), rnnt.ErrInvalid, "does not hold the forward step")
		must(t, errors.Join(r.forward(), r.backward()))

		for range 2 {
			r.free()
			other.free()
		}
		wantError(t, other.forward(), rnnt.ErrInvalid, "logits has been freed")
		if left := lib.Get("ALLOCATIONS"); left != 2 {
			t.Errorf("%d allocations are left, want a mailbox for each device", left)
		}
	})
}

func TestWorkGoesToItsDeviceAndStream(t *testing.T) {
	forEachBinding(t, func(t *testing.T, v vendor) {
		runtime.LockOSThread() // and it ends with the test, which has set its device
		lib, driver := v.standIn(t, 32)
		for i, c := range []struct{ thread, device int }{{0, 1}, {1, 0}, {1, 1}} {
			v.use(lib, c.thread)
			for _, joiner := range []bool{false, true} {
				r := newTrial(t, open(t, fmt.Sprint(driver, ":", c.device)), joiner)
				r.Stream = uintptr(7 + i)
				for _, step := range []func() error{r.forward, r.backward, r.align, r.posteriors} {
					var here int
					elsewhere := during(lib, func() {
						here = during(lib, func() { must(t, step()) }, fmt.Sprint("LAUNCHES", c.device))
					}, fmt.Sprint("LAUNCHES", 1-c.device), "QUEUED0")
					if here == 0 || elsewhere != 0 || lib.Get("STREAM") != 7+i || v.current(lib) != c.thread {
						t.Errorf("%+v: %d launches here and %d elsewhere, on stream %d, and the thread is left on device %d",
							c, here, elsewhere, lib.Get("STREAM"), v.current(lib))
					}
				}
			}
		}
	})
}

// blocking lists the stand-ins' functions that make the host wait, or that a graph cannot hold.
var blocking = []string{
	"cuEventSynchronize", "cuCtxSynchronize", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostAlloc", "cuStreamSynchronize",
	"hipEventSynchronize", "hipDeviceSynchronize", "hipMemcpy", "hipMalloc", "hipFree", "hipHostMalloc", "hipStreamSynchronize",
}

func TestHostWaits(t *testing.T) {
	forEachBinding(t, func(t *testing.T, v vendor) {
		lib, driver := v.standIn(t, 32)
		for _, c := range []struct {
			joiner, large, skipValidation bool
			stream                        uintptr
			forward, backward             int
		}{
			{forward: 1},
			{skipValidation: true},
			{stream: standin.CapturingStream},
			{joiner: true, forward: 1},
			{joiner: true, skipValidation: true},
			{joiner: true, large: true, forward: 1, backward: 1},
			{joiner: true, large: true, skipValidation: true, forward: 1, backward: 1},
			{joiner: true, large: true, stream: standin.CapturingStream},
		} {
			r := newTrial(t, open(t, driver), c.joiner)
			r.testing.ForceBounds = c.large
			must(t, errors.Join(r.forward(), r.backward())) // sizes the workspace, and checks the BLAS
			r.SkipValidation, r.Stream = c.skipValidation, c.stream
			for i, step := range []func() error{r.forward, r.backward, r.align, r.posteriors} {
				want := []int{c.forward, c.backward, c.forward, c.forward}[i]
				var events int
				all := during(lib, func() { events = during(lib, func() { must(t, step()) }, v.wait) }, blocking...)
				if all != want || events != want {
					t.Errorf("%+v: step %d blocks %d times, %d of them for an event, want %d", c, i, all, events, want)
				}
			}
		}
	})
}

func TestGraphCapture(t *testing.T) {
	forEachVendor(t, func(t *testing.T, v vendor) {
		lib, driver := v.standIn(t, 32)
		r, joiner := newTrial(t, open(t, driver), false), newTrial(t, open(t, driver), true)
		r.Durations, joiner.testing.ForceBounds = []int{0, 1}, true
		joiner.Joiner.Weight, joiner.Joiner.Bias = joiner.floats(64, 4), rnnt.Tensor{} // enough tokens for bounds
		must(t, errors.Join(r.forward(), joiner.forward()))
		r.Stream, r.Omega, joiner.Stream = standin.CapturingStream, 0.5, standin.CapturingStream
		if n := during(lib, func() {
			wantError(t, r.forward(), rnnt.ErrInvalid, "omega", "cannot be captured")
			wantError(t, joiner.forward(), rnnt.ErrInvalid, "cannot be captured", "skip_threshold of 0")
		}, append(blocking, "LAUNCHES0")...); n != 0 {
			t.Errorf("refused calls launched or blocked %d times", n)
		}

		// Omega 1 draws nothing. A bad utterance cannot be reported, and so costs NaN.
		r.Omega, r.LogitLengths = 1, r.upload(rnnt.Host([]int32{3, 99}))
		costs := make([]float32, 2)
		must(t, errors.Join(r.forward(), rnnt.Copy(rnnt.Host(costs), r.costs)))
		if !(costs[0] > 0) || !math.IsNaN(float64(costs[1])) {
			t.Errorf("the costs are %v", costs)
		}
	})
}

// The stand-in runs a launch as it is captured, so each capture stands for its first replay.
func TestACapturedJoinerGetsAMaskOfItsOwnInBothDirections(t *testing.T) {
	_, driver := cudaVendor.standIn(t, 32)
	r := newTrial(t, open(t, driver), true)
	r.Joiner.Dropout, r.grads.Bias = 0.5, r.floats(5)
	eager, replayed, gradient := make([]float32, 2), make([]float32, 2), make([]float32, 5)
	must(t, errors.Join(r.forward(), rnnt.Copy(rnnt.Host(eager), r.costs)))
	r.Stream = standin.CapturingStream
	must(t, errors.Join(r.forward(), r.backward(), rnnt.Copy(rnnt.Host(replayed), r.costs), rnnt.Copy(rnnt.Host(gradient), r.grads.Bias)))
	// A row's gradient sums to 0 only if backward finds the logits that forward normalized.
	sum := gradient[0] + gradient[1] + gradient[2] + gradient[3] + gradient[4]
	if eager[0] == replayed[0] || !(math.Abs(float64(sum)) < 1e-5) || gradient[0] == 0 {
		t.Errorf("the costs are %v, and %v in a graph, where the bias's gradient is %v", eager, replayed, gradient)
	}
}

func TestACancelledCallQueuesNothing(t *testing.T) {
	lib, driver := cudaVendor.standIn(t, 32)
	r := newTrial(t, open(t, driver), false)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, rnnt.Loss(ctx, r.Batch, r.Options, r.costs, r.grads), context.Canceled)
	if r.free(); lib.Get("LAUNCHES0") != 0 || lib.Get("ALLOCATIONS") != 0 {
		t.Errorf("%d launches, and %d allocations left", lib.Get("LAUNCHES0"), lib.Get("ALLOCATIONS"))
	}
}

func TestConcurrentCalls(t *testing.T) {
	const goroutines = 8
	forEachBinding(t, func(t *testing.T, v vendor) {
		lib, driver := v.standIn(t, 32)
		var trials []*trial
		for i := range goroutines {
			trials = append(trials, newTrial(t, open(t, fmt.Sprint(driver, ":", i%2)), i%4 < 2))
		}
		var group sync.WaitGroup
		for i, r := range trials {
			// Each has a fault of its own, which a shared mailbox would give to another.
			good, bad := r.LogitLengths, r.upload(rnnt.Host([]int32{3, int32(100 + i)}))
			r.Stream = uintptr(i)
			group.Go(func() {
				for range 3 {
					r.LogitLengths = bad
					if err, want := r.forward(), fmt.Sprintf("logit_lengths[1] is %d: utterance 1 must have from 1 to 3 frames", 100+i); fmt.Sprint(err) != want {
						t.Errorf("got %v, want %s", err, want)
					}
					r.LogitLengths = good
					if err := errors.Join(r.forward(), r.backward()); err != nil {
						t.Error(err)
					}
				}
			})
		}
		group.Wait()
		for i, r := range trials {
			together := r.contents()
			if must(t, errors.Join(r.forward(), r.backward())); together != r.contents() {
				t.Errorf("goroutine %d got other results than a lone call", i)
			}
			r.free()
		}
		if left, modules := lib.Get("ALLOCATIONS"), lib.Get("cuModuleLoadData")+lib.Get("hipModuleLoadData"); left > goroutines || modules != 2 {
			t.Errorf("%d mailboxes, and %d loads of the kernels", left, modules)
		}
	})
}

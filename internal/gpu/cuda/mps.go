//go:build linux && (amd64 || arm64)

package cuda

import (
	"unsafe"

	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/blaslt"
	"github.com/gornnt/rnnt/internal/gpu/dl"
)

// In a process to which MPS gives only a share of a Hopper card, cuBLASLt 12.6.3 and later can leave part of a 16-bit GEMM
// unwritten (NVIDIA's known issue 6862950). That happens with one algorithm, in clusters of four or more blocks,
// and NVIDIA's advice is to keep to clusters of one or two.
const faultyAlgorithm = 66

// Names and values from cublasLt.h. A test compares them.
const (
	getConfiguration = "cublasLtMatmulAlgoConfigGetAttribute"

	configurationID, configurationCluster = 0, 8
	cluster1x1, cluster2x1, cluster1x2    = 2, 3, 5
)

// algorithmFilter returns nil where every algorithm is sound.
func (c *device) algorithmFilter(lib *dl.Library) (blaslt.Filter, error) {
	if c.arch != hopper {
		return nil, nil
	}
	if shared, err := c.mayBeUnderMPS(); err != nil || !shared {
		return nil, err
	}
	get := lib.Func(getConfiguration)
	return func(call *gpu.BLASCall, algorithm *blaslt.HeuristicResult) bool {
		// read gives -1 on a failure, so that an algorithm of which nothing is known is refused.
		read := func(attribute, bytes uintptr) int {
			var value, written uint64
			if int32(get.Call(uintptr(unsafe.Pointer(algorithm)), attribute, uintptr(unsafe.Pointer(&value)), bytes, uintptr(unsafe.Pointer(&written)))) != 0 {
				return -1
			}
			return int(value)
		}
		if id := read(configurationID, 4); call.DType.Size() != 2 || id >= 0 && id != faultyAlgorithm {
			return true
		}
		cluster := read(configurationCluster, 2)
		return cluster == cluster1x1 || cluster == cluster2x1 || cluster == cluster1x2
	}, nil
}

// mayBeUnderMPS does not ask for the share, since the MPS server can set that with no sign in the environment.
func (c *device) mayBeUnderMPS() (bool, error) {
	var enabled int32
	status := int32(c.attribute.Call(uintptr(unsafe.Pointer(&enabled)), attributeUnderMPS, uintptr(c.handle)))
	if status == errorInvalidValue { // an older driver cannot tell
		return true, nil
	}
	return enabled != 0 || isSet("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"), c.explain(c.attribute, status)
}

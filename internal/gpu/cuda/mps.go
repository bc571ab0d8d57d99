//go:build linux && (amd64 || arm64)

package cuda

import (
	"slices"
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
	setConfiguration = "cublasLtMatmulAlgoConfigSetAttribute"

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
	return clusterLimit{lib.Func(getConfiguration), lib.Func(setConfiguration)}.filter, nil
}

var smallClusters = []int{cluster2x1, cluster1x2, cluster1x1}

type clusterLimit struct{ get, set dl.Func }

// filter puts the sound suggestions first. For a small GEMM there may be none, so the others follow with smaller clusters.
func (l clusterLimit) filter(call *gpu.BLASCall, suggested []blaslt.HeuristicResult) []blaslt.HeuristicResult {
	if call.DType.Size() != 2 {
		return suggested
	}
	var sound, altered []blaslt.HeuristicResult
	for _, algorithm := range suggested {
		id := l.read(&algorithm, configurationID, 4)
		if id >= 0 && id != faultyAlgorithm || slices.Contains(smallClusters, l.read(&algorithm, configurationCluster, 2)) {
			sound = append(sound, algorithm)
			continue
		}
		for _, shape := range smallClusters {
			if int32(l.set.Call(uintptr(unsafe.Pointer(&algorithm)), configurationCluster, uintptr(unsafe.Pointer(&shape)), 2)) == 0 {
				altered = append(altered, algorithm)
			}
		}
	}
	return append(sound, altered...)
}

// read gives -1 on a failure, so that an algorithm of which nothing is known does not pass for sound.
func (l clusterLimit) read(algorithm *blaslt.HeuristicResult, attribute, bytes uintptr) int {
	var value, written uint64
	if int32(l.get.Call(uintptr(unsafe.Pointer(algorithm)), attribute, uintptr(unsafe.Pointer(&value)), bytes, uintptr(unsafe.Pointer(&written)))) != 0 {
		return -1
	}
	return int(value)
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

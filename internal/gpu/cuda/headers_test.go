//go:build linux && (amd64 || arm64)

package cuda

import (
	"cmp"
	"maps"
	"os"
	"regexp"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/gpu/blaslt"
	"github.com/gornnt/rnnt/internal/gpu/blaslt/blaslttest"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

const (
	toolkit = "$GORNNT_TOOLS/cuda/targets/x86_64-linux/include"
	wheels  = "$GORNNT_TOOLS/venv/lib/python3*/site-packages/nvidia/cu13/include"
)

func TestDriverAgainstRealHeaders(t *testing.T) {
	code, err := os.ReadFile("driver.go")
	if err != nil {
		t.Fatal(err)
	}
	var functions []string
	for _, match := range regexp.MustCompile(`\.Func\("(\w+)"\)`).FindAllStringSubmatch(string(code), -1) {
		functions = append(functions, match[1])
	}
	if len(functions) == 0 {
		t.Fatal("driver.go looks up no function")
	}
	for name, folder := range map[string]string{"CUDA 12": toolkit, "CUDA 13": wheels} {
		t.Run(name, func(t *testing.T) {
			standin.Beliefs{Header: "cuda.h", Folders: []string{folder, toolkit}, Functions: functions, Source: "cuda.cpp", Facts: map[string]int{
				"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_VALUE": errorInvalidValue, "CUDA_ERROR_OUT_OF_MEMORY": errorOutOfMemory, "CUDA_ERROR_NO_DEVICE": errorNoDevice,
				"CUDA_ERROR_DEVICE_UNAVAILABLE":      errorDeviceUnavailable,
				"CUDA_ERROR_NO_BINARY_FOR_GPU":       errorNoBinaryForGPU,
				"CUDA_ERROR_UNSUPPORTED_PTX_VERSION": errorUnsupportedPTXVersion,

				"CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": attributeMaxDynamicShared,
				"CU_DEVICE_ATTRIBUTE_WARP_SIZE":                   attributeWarpSize,
				"CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT":        attributeSMs,
				"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR":    attributeMajor,
				"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR":    attributeMinor,
				"CU_DEVICE_ATTRIBUTE_MPS_ENABLED":                 attributeUnderMPS,

				"CU_MEMHOSTALLOC_PORTABLE": hostAllocPortable, "CU_MEMHOSTALLOC_DEVICEMAP": hostAllocDeviceMap,
				"CU_EVENT_DISABLE_TIMING": eventDisableTiming, "CU_STREAM_CAPTURE_STATUS_NONE": 0,
				"CU_STREAM_CAPTURE_MODE_RELAXED": captureModeRelaxed, "CU_STREAM_NON_BLOCKING": streamNonBlocking,
			}}.Check(t)
		})
	}
}

// TestBLASAgainstRealHeaders takes another release's folder from RNNT_CUBLAS_HEADERS.
func TestBLASAgainstRealHeaders(t *testing.T) {
	b := blaslttest.Beliefs(&cuBLASLt, "CUBLAS", "CUDA")
	b.Header, b.Source = "cublasLt.h", "cublaslt.cpp"
	b.Folders = []string{cmp.Or(os.Getenv("RNNT_CUBLAS_HEADERS"), wheels), toolkit}
	b.Facts["CUBLAS_COMPUTE_32F_FAST_TF32"] = int(cuBLASLt.ComputeTF32)
	b.Facts["CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK"] = preferReductions
	b.Facts["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"] = reduceInComputeType
	b.Functions = append(b.Functions, getConfiguration, setConfiguration, blaslt.CheckAlgorithm)
	maps.Copy(b.Facts, map[string]int{
		"sizeof(cublasLtMatmulHeuristicResult_t)": int(unsafe.Sizeof(blaslt.HeuristicResult{})),
		"CUBLASLT_ALGO_CONFIG_ID":                 configurationID, "CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID": configurationCluster,
		"CUBLASLT_CLUSTER_SHAPE_1x1x1": cluster1x1, "CUBLASLT_CLUSTER_SHAPE_2x1x1": cluster2x1, "CUBLASLT_CLUSTER_SHAPE_1x2x1": cluster1x2,
	})
	b.Check(t)
}

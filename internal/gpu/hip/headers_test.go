//go:build linux && (amd64 || arm64)

package hip

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu/blaslt/blaslttest"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
	"github.com/gornnt/rnnt/internal/testtool"
)

const (
	rocm6Headers = "$GORNNT_TOOLS/hipify/rocm6/include"
	rocm7Headers = "$GORNNT_TOOLS/venv/lib/python3*/site-packages/triton/backends/amd/include"
)

// TestAgainstRealHeaders compiles the binding's beliefs as assertions. It then compiles the stand-in, which
// the binding's calls are tested against, as a definition of the header's functions: any other signature is an error.
func TestAgainstRealHeaders(t *testing.T) {
	testtool.Program(t, "g++")
	var p properties
	facts := map[string]uintptr{
		"hipSuccess": 0, "hipErrorOutOfMemory": errorOutOfMemory, "hipErrorNoDevice": errorNoDevice,
		"hipErrorInvalidDevice": errorInvalidDevice, "hipErrorNoBinaryForGpu": errorNoBinaryForGPU,
		"hipMemcpyHostToDevice": memcpyHostToDevice, "hipMemcpyDeviceToHost": memcpyDeviceToHost, "hipMemcpyDeviceToDevice": memcpyDeviceToDevice,
		"hipHostMallocPortable": hostMallocPortable, "hipHostMallocMapped": hostMallocMapped, "hipHostMallocCoherent": hostMallocCoherent,
		"hipEventDisableTiming": eventDisableTiming, "hipStreamCaptureStatusNone": captureStatusNone,
		"hipStreamCaptureModeRelaxed": captureModeRelaxed, "hipStreamNonBlocking": streamNonBlocking,
		"sizeof(hipError_t)": 4, "sizeof(hipStreamCaptureStatus)": 4,
		fmt.Sprintf("HIP_VERSION / %d - HIP_VERSION_MAJOR", versionMajor):                     0,
		fmt.Sprintf("HIP_VERSION %% %d / %d - HIP_VERSION_MINOR", versionMajor, versionMinor): 0,
	}
	layout := map[string]uintptr{
		"sizeof(P)": unsafe.Sizeof(p), "alignof(P)": unsafe.Alignof(p),
		"offsetof(P, name)": unsafe.Offsetof(p.name), "sizeof(P::name)": unsafe.Sizeof(p.name),
		"offsetof(P, multiProcessorCount)": unsafe.Offsetof(p.processors), "sizeof(P::multiProcessorCount)": unsafe.Sizeof(p.processors),
		"offsetof(P, gcnArchName)": unsafe.Offsetof(p.target), "sizeof(P::gcnArchName)": unsafe.Sizeof(p.target),
	}
	assertions := func(facts map[string]uintptr) (text string) {
		for expression, value := range facts {
			text += fmt.Sprintf("static_assert(%s == %d);\n", expression, value)
		}
		return text
	}
	var declared string
	bind(func(name string) dl.Func {
		declared += fmt.Sprintf("namespace declared { using ::%s; }\n", name)
		return dl.Func{}
	})

	for _, c := range []struct {
		name, pattern string
		major         int
	}{
		{"ROCm 7", rocm7Headers, 7},
		{"ROCm 6", rocm6Headers, 6},
		{"system", "/usr/include", 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			found, _ := filepath.Glob(os.ExpandEnv(c.pattern) + "/hip/hip_runtime_api.h")
			if len(found) == 0 {
				testtool.Missing(t, "no HIP headers in %s", c.pattern)
			}
			// Before ROCm 6 the properties had another name and layout, for want of which the binding refuses such a runtime.
			source := "#include <cstddef>\n#include <hip/hip_runtime_api.h>\n" + assertions(facts) +
				"#if HIP_VERSION_MAJOR >= 6\nusing P = hipDeviceProp_tR0600;\n" + assertions(layout) +
				"#else\n#define hipDeviceProp_tR0600 hipDeviceProp_t\n#define hipGetDevicePropertiesR0600 hipGetDeviceProperties\n#endif\n" +
				declared + `#include "../../testdriver/standin/src/hip.cpp"` + "\n"
			if c.major != 0 {
				source += assertions(map[string]uintptr{"HIP_VERSION_MAJOR": uintptr(c.major)})
			}
			cmd := exec.Command("g++", "-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-I", filepath.Dir(filepath.Dir(found[0])), "-x", "c++", "-")
			cmd.Stdin = strings.NewReader(source)
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Errorf("%v\n%s", err, out)
			}
		})
	}
}

// TestBLASAgainstRealHeaders takes another release's folder, such as /opt/rocm/include, from RNNT_ROCM_HEADERS.
func TestBLASAgainstRealHeaders(t *testing.T) {
	folders := []string{cmp.Or(os.Getenv("RNNT_ROCM_HEADERS"), rocm6Headers)}
	lt := blaslttest.Beliefs(&hipBLASLt, "HIPBLAS", "HIP")
	lt.Header, lt.Source, lt.Folders = "hipblaslt/hipblaslt.h", "amdblas.cpp", folders
	t.Run("hipBLASLt", lt.Check)

	// Of ROCm 7's BLAS headers, the registries have only the one with the types that its libraries share.
	common := standin.Beliefs{
		Header: "hipblas-common/hipblas-common.h", Prelude: "#include <hip/library_types.h>",
		Folders: []string{rocm7Headers}, Source: "blas.h", Facts: maps.Clone(lt.Facts),
	}
	maps.DeleteFunc(common.Facts, func(name string, _ int) bool { return strings.Contains(strings.ToLower(name), "blaslt") })
	t.Run("ROCm 7", common.Check)

	roc := standin.Beliefs{
		Header: "rocblas/rocblas.h", Folders: folders, Source: "amdblas.cpp",
		Prelude: "#undef rocblas_gemm_strided_batched_ex // it drops two parameters that old programs pass",
		Facts: map[string]int{
			"rocblas_status_success": 0, "rocblas_status_not_implemented": rocNotImplemented, "rocblas_status_memory_error": rocMemoryError,
			"rocblas_operation_none": operationNone, "rocblas_operation_transpose": operationTranspose,
			"rocblas_atomics_not_allowed": atomicsNotAllowed, "rocblas_gemm_algo_standard": algorithmStandard,
			"rocblas_datatype_f16_r": int(rocTypes[backend.F16]), "rocblas_datatype_bf16_r": int(rocTypes[backend.BF16]),
			"rocblas_datatype_f32_r": int(rocTypes[backend.F32]), "rocblas_datatype_f64_r": int(rocTypes[backend.F64]),
		},
	}
	bindRocBLAS(func(name string) dl.Func {
		roc.Functions = append(roc.Functions, name)
		return dl.Func{}
	})
	t.Run("rocBLAS", roc.Check)
}

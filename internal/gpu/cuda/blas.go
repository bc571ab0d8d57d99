//go:build linux && (amd64 || arm64)

package cuda

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/blaslt"
	"github.com/gornnt/rnnt/internal/gpu/dl"
)

const preferReductions, reduceInComputeType = 3, 2

var cuBLASLt = blaslt.Dialect{
	Prefix: "cublasLt",
	Statuses: map[int32]string{
		1: "CUBLAS_STATUS_NOT_INITIALIZED", 3: "CUBLAS_STATUS_ALLOC_FAILED", 7: "CUBLAS_STATUS_INVALID_VALUE", 8: "CUBLAS_STATUS_ARCH_MISMATCH",
		13: "CUBLAS_STATUS_EXECUTION_FAILED", 14: "CUBLAS_STATUS_INTERNAL_ERROR", 15: "CUBLAS_STATUS_NOT_SUPPORTED",
	},
	Declines:   []int32{7, 8, 15},
	ComputeF32: 68, ComputeF64: 70, ComputeTF32: 77, Transpose: 1,
	TransA: 3, TransB: 4, Epilogue: 7, BiasPointer: 8, BatchCount: 5, BatchStride: 6,
	// Left to itself, cuBLASLt may join the parts of a split sum in the result's 16 bits.
	Preferences: map[uintptr]uint64{preferReductions: reduceInComputeType},
	ScratchWord: 8,
}

// hopper is the newest architecture that CUDA 11 knows, and the one with a fault under MPS.
const hopper = 90

// blasCandidates lists names for the loader to look up, and then the files that pip has installed, as it does with PyTorch.
func blasCandidates() []string {
	names := []string{"libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so.11"}
	for _, site := range dl.SitePackages() {
		for _, file := range []string{"cu13/lib/" + names[0], "cublas/lib/" + names[1], "cublas/lib/" + names[2]} {
			path := filepath.Join(site, "nvidia", file)
			if _, err := os.Stat(path); err == nil && !slices.Contains(names, path) {
				names = append(names, path)
			}
		}
	}
	return names
}

func (c *device) BLAS(backend.DType) []gpu.BLASLibrary {
	return []gpu.BLASLibrary{{Name: "cuBLASLt", Open: c.openBLAS, AddsBias: true, SplitsSums: true}}
}

func (c *device) openBLAS() (gpu.BLAS, error) {
	if forcesPTX() { // release 13.1 then fails to make a handle
		return nil, backend.Unavailablef("cuBLASLt needs machine code, which CUDA_FORCE_JIT or CUDA_FORCE_PTX_JIT forbids")
	}
	// A release that is newer than the driver, or older than the card, would load and then fail.
	names := slices.DeleteFunc(slices.Clone(c.blasNames), func(name string) bool {
		return strings.HasSuffix(name, ".so.13") && c.version < 13000 || strings.HasSuffix(name, ".so.11") && c.arch > hopper
	})
	lib := dl.Loaded(names...)
	var problems []string
	for i := 0; lib == nil && i < len(names); i++ {
		var err error
		if lib, err = dl.Open(names[i]); err != nil && !dl.IsAbsent(err, names[i]) {
			problems = append(problems, err.Error())
		}
	}
	switch {
	case lib == nil && len(problems) > 0:
		return nil, backend.Unavailablef("cuBLASLt does not load: %s", strings.Join(problems, "; "))
	case lib == nil:
		return nil, backend.Unavailablef("no cuBLASLt that suits this driver and card %v is in the process, on the loader's path or among pip's packages", names)
	}
	filter, err := c.algorithmFilter(lib)
	if err != nil {
		return nil, err
	}
	b, err := cuBLASLt.Open(lib, filter)
	return wholeSteps{b}, err
}

// wholeSteps works around a defect of cuBLASLt 12.8 and 13.1. Given scratch memory it may divide a sum
// among blocks, in steps of 64 terms, and for some lengths it then drops the last, partial step.
// So a sum gets scratch memory only if it is made of whole steps.
type wholeSteps struct{ *blaslt.BLAS }

func (b wholeSteps) Multiply(c *gpu.BLASCall) error {
	if c.K%64 != 0 {
		c.Scratch, c.ScratchBytes = 0, 0
	}
	return b.BLAS.Multiply(c)
}

package main

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
)

// listing returns the files under the folders, relative to the include directory that holds them.
func (s *sources) listing(includeDir string, patterns ...string) map[string]bool {
	names := map[string]bool{}
	for _, path := range s.files(under(includeDir, patterns...)...) {
		depth := strings.Count(filepath.Clean(includeDir), "/") + 1
		names[strings.Join(strings.Split(path, "/")[depth:], "/")] = true
	}
	return names
}

func (s *sources) headers(exceptions map[string]string) map[string]string {
	cuda := s.listing(s.cuda12, "cu*.h", "cooperative_groups/*.h", "sm_*.h", "device_*.h", "*_types.h", "*_functions.h",
		"cub/*.cuh", "cub/block/*.cuh", "cub/warp/*.cuh", "cub/device/*.cuh", "cub/thread", "cub/iterator", "cub/grid",
		"thrust/system/cuda/*.h")
	maps.Copy(cuda, s.listing(s.cuda13, "cu*.h"))
	rocm := s.listing(s.rocm6, "hip*", "rccl", "rocrand", "roctracer", "thrust/system/hip")
	table := map[string]string{}
	for name := range cuda {
		candidates := append(propose(headerRules, name), none)
		table[name] = candidates[slices.IndexFunc(candidates, func(header string) bool { return header == none || rocm[header] })]
	}
	for name, target := range exceptions {
		s.require(target == none || rocm[target], "exceptions.txt: ROCm has no %s", target)
		table[name] = target
	}
	return table
}

// headerRules propose HIP's headers. The first that exists is taken, and none ends the search.
var headerRules = []rule{
	newRule(`cub/.*\.cuh`, "hipcub/hipcub.hpp"), // the headers of hipCUB's parts do not all compile alone
	newRule(`thrust/system/cuda/(.*)`, "thrust/system/hip/$1", none),
	newRule(`cuda_(.*)`, "hip/hip_$1"),
	newRule(`cublasLt\.h`, "hipblaslt/hipblaslt.h", none),
	newRule(`cu(blas|rand|fft|sparse|solver)(.*)`, "hip$1/hip$1$2"),
	newRule(`curand_.*`, "hiprand/hiprand_kernel.h"), // parts of the device API
	newRule(`cu.*(Xt|Mg|fftw).*`, none),
	newRule(`cu(blas|rand|fft|sparse|solver).*`, "hip$1/hip$1.h"),
	newRule(`(cu|cooperative_groups).*`, none),
	newRule(`library_types\.h`, "hip/library_types.h"),
	newRule(`.*`, "hip/hip_runtime.h"), // the rest are parts of what nvcc includes unasked
}

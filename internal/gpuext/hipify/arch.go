package hipify

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// The macros by which NVIDIA's compiler and headers give their architecture and version. See cards.go for how they choose code.

const (
	// archMacro stands for __CUDA_ARCH__. PyTorch's headers and ROCm's own would take that name itself to mean NVIDIA.
	archMacro      = "GPUEXT_CUDA_ARCH"
	toolkitMacro   = "GPUEXT_CUDA_VERSION" // likewise for CUDA_VERSION, where a toolkit is assumed
	toolkitVersion = 12090
	versionAdvice  = "add a case for ROCm, such as defined(USE_ROCM) or a test of HIP_VERSION"
)

var versionMacro = regexp.MustCompile(`^(_*(CUDA|CUDART|CUDA_API|CUDACC|CUBLAS|CURAND|CUFFT|CUSPARSE|CUSOLVER|CUDNN|CUB|CCCL)_(VERSION|VER_[A-Z]+|VER|MAJOR|MINOR)_*|__NVCC__)$`)

func isVersionMacro(name string) bool {
	return hasAnyPrefix(name, "CU", "CCCL", "__CU", "__NVCC") && versionMacro.MatchString(name)
}

func isArchMacro(name string) bool { return strings.HasPrefix(name, "__CUDA_ARCH_") }

// usesMacro reports how the directive at i uses the macros of a kind: to test whether one is defined, and for its value.
func (s *source) usesMacro(i int, ofKind func(string) bool) (tests, compares bool) {
	for j := i + 2; s.kind(j-1) != cpp.End; j++ {
		if ofKind(s.at(j)) {
			isTest := j == i+2 && strings.HasSuffix(s.at(i+1), "def") || s.at(j-1) == "defined" || s.at(j-2) == "defined"
			// To test for a feature, such as __CUDA_ARCH_FEAT_SM90_ALL, is to compare cards.
			tests, compares = tests || isTest, compares || !isTest || isArchMacro(s.at(j)) && s.at(j) != "__CUDA_ARCH__"
		}
	}
	return tests, compares
}

func (s *source) comparesArch(i int) bool {
	_, compares := s.usesMacro(i, isArchMacro)
	return compares
}

// isNVIDIAMacro reports whether a name is one of these macros, and neither the project nor its build gives it a meaning on ROCm.
func (p *project) isNVIDIAMacro(s *source, name string) bool {
	return (isArchMacro(name) || isVersionMacro(name)) && !p.settles(s, name) && !p.given[name]
}

// assumesVersion reports whether a name is one that becomes toolkitMacro.
func (p *project) assumesVersion(s *source, name string) bool {
	return p.opt.assumed&hasToolkit != 0 && (name == "CUDA_VERSION" || name == "CUDART_VERSION") && p.isNVIDIAMacro(s, name)
}

func (s *source) learnNVIDIAMacro(name string, forItsValue bool) {
	if name == "__CUDA_ARCH__" && forItsValue {
		s.traits |= testsNVIDIA | comparesArch
	} else if isArchMacro(name) || isVersionMacro(name) {
		s.traits |= testsNVIDIA
	}
}

var computeCapability = regexp.MustCompile(`^(?:sm_)?(1\d|[2-9])\.?(\d)$`)

// ParseCUDAArch returns the value of __CUDA_ARCH__ for a compute capability such as 7.5 or sm_75, or 0 for "".
func ParseCUDAArch(text string) (int, error) {
	if m := computeCapability.FindStringSubmatch(text); m != nil {
		return strconv.Atoi(m[1] + m[2] + "0")
	} else if text != "" {
		return 0, fmt.Errorf("%q is no compute capability: write one such as 7.5", text)
	}
	return 0, nil
}

// recentToolkit returns the value of such a macro under CUDA 12.9.
func recentToolkit(name string) value {
	switch {
	case strings.Contains(name, "MINOR"):
		return exactly(9)
	case strings.Contains(name, "MAJOR"):
		return exactly(12)
	case name == "CUDA_VERSION" || name == "CUDART_VERSION":
		return exactly(toolkitVersion)
	}
	return exactly(1 << 30)
}

// guard handles the conditional directive at token i, which was written without ROCm in mind.
func (r *rewriter) guard(i int) {
	compared := r.comparesArch(i)
	// "#if defined(CUDA_VERSION) && CUDA_VERSION >= 11000" says itself what other compilers are to do.
	tests, compares := r.usesMacro(i, isVersionMacro)
	for j := i + 2; r.kind(j-1) != cpp.End; j++ {
		switch name := r.at(j); {
		case !r.project.isNVIDIAMacro(r.source, name) || r.project.assumesVersion(r.source, name):
		case isVersionMacro(name) && !compared && (!tests || !compares):
			r.report(j, ruleVersionGuard, name+" is not defined on ROCm, so this condition sees 0", versionAdvice)
		case name != "__CUDA_ARCH__" || compared:
		case r.project.keepsHostPath(r.source, i):
			r.report(j, ruleArchGuard, "__CUDA_ARCH__ is not defined on ROCm, so device code takes the host's path here",
				"if that path cannot run on the device, add one for defined(__HIP_DEVICE_COMPILE__)")
		case r.handsOff(i):
		case r.onlyQualifies(i):
			r.replace(j, "__HIPCC__")
		default: // whether it is defined only tells the device pass from the host pass
			r.replace(j, "__HIP_DEVICE_COMPILE__")
		}
	}
}

// onlyQualifies reports whether the rest of the chain, after the directive at token i, does nothing but make functions __device__,
// itself or by macros. Clang, unlike nvcc, reads kernels in the host's pass too, so that pass needs the same qualifiers.
func (s *source) onlyQualifies(i int) bool {
	found := false
	for j := s.directiveEnd(i); j < min(i+reach, len(s.tokens)); j++ {
		switch {
		case s.kind(j) == cpp.End:
		case s.kind(j) == cpp.Directive && s.at(j+1) == "endif":
			return found
		case s.kind(j) == cpp.Directive && s.at(j+1) == "else":
			j++
		case s.isMacroName(j + 2):
			j += 2
		case s.is(j, "__device__", "__host__", "__forceinline__", "__inline__", "inline", "static", "constexpr"):
			found = found || s.at(j) == "__device__"
		default:
			return false
		}
	}
	return false
}

// keepsHostPath reports whether the "#ifdef __CUDA_ARCH__" at token i has code for all cards that ROCm could not compile,
// or tests the device pass again. The host's path is then the likelier one to work.
func (p *project) keepsHostPath(s *source, i int) bool {
	if !s.mentions(i, s.directiveEnd(i), "__CUDA_ARCH__") {
		return false
	}
	ofSomeCards := 0 // the depth of an inner test of the architecture
	for depth, j := 1, s.directiveEnd(i); j < min(i+longestArm, len(s.tokens)) && depth > 0; j++ {
		switch role, conditional := s.directiveRole(j); {
		case conditional:
			if depth += role; ofSomeCards == 0 && depth > 1 && s.comparesArch(j) {
				ofSomeCards = depth
			} else if depth < ofSomeCards {
				ofSomeCards = 0
			}
		case s.at(j) == "__HIP_DEVICE_COMPILE__" || ofSomeCards == 0 && s.arms[j] == shared && p.needsNVIDIA(s, j):
			return true
		}
	}
	return false
}

// needsNVIDIA reports whether token i starts inline PTX, or is a name or a header that has no counterpart.
func (p *project) needsNVIDIA(s *source, i int) bool {
	if s.kind(i) == cpp.Header {
		name := s.headerName(i)
		return s.at(i-1) != "(" && p.userHeaders[name] == "" && s.hipHeader(i) == none && s.roles[i]&ownHeader == 0
	}
	name := s.at(i)
	return s.roles[i]&notable != 0 && (isAsm(name) && s.isPTX(i) || builtin().names.entries[name] == none && !isVersionMacro(name) && !p.settles(s, name))
}

// archPrelude defines archMacro for the device's pass. The first definition wins, so a source's holds for its headers.
func (s *source) archPrelude() string {
	if s.cudaArch == 0 {
		return ""
	}
	return fmt.Sprintf("#ifdef __HIP_DEVICE_COMPILE__\n#define %s %d\n#endif", archMacro, s.cudaArch)
}

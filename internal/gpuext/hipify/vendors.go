package hipify

import (
	"regexp"
	"strings"
)

// A viewpoint is what the conditions of directives are evaluated for.
type viewpoint int

const (
	rocm      viewpoint = iota // any build for AMD
	cuda                       // any build for NVIDIA
	anyone                     // no macro is known
	thisBuild                  // the translation, with the defines that the options give
)

// A macroState is what one vendor's build knows of a macro.
type macroState uint8

const (
	undefined macroState = iota
	unknown
	zero
	one
	nonzero // defined, as a number that is not known
	opaque  // defined, as anything
)

var stateValues = [...]value{undefinedValue, unknownValue, exactly(0), exactly(1), {truth: yes, defined: yes}, {truth: maybe, defined: yes}}

// vendorMacros are defined by one vendor's compiler or headers.
var vendorMacros = map[string][2]macroState{
	"__HIP__": {one}, "__HIPCC__": {one}, "__HIP_PLATFORM_AMD__": {one}, "__HIP_PLATFORM_HCC__": {one},
	"HIP_VERSION": {nonzero}, "HIP_VERSION_MAJOR": {nonzero}, "ROCM_VERSION": {nonzero}, "TORCH_HIP_VERSION": {nonzero},
	"HIP_VERSION_MINOR": {opaque}, "ROCM_VERSION_MAJOR": {nonzero}, "ROCM_VERSION_MINOR": {opaque},
	"__HIP_DEVICE_COMPILE__": {unknown}, "__HIPCC_RTC__": {unknown}, "__AMDGPU__": {unknown}, "__HCC__": {unknown},
	"__HIP_PLATFORM_NVIDIA__": {undefined, one}, "__HIP_PLATFORM_NVCC__": {undefined, one},
}

// nvidiaMacros do not show that an author had ROCm in mind, but count where something else does. So do those of the architecture.
var nvidiaMacros = map[string][2]macroState{
	"__CUDACC__": {undefined, one}, "__NVCC__": {undefined, one}, "__CUDA__": {undefined, unknown},
	"__CUDACC_RTC__": {undefined, unknown}, "__NVPTX__": {undefined, unknown},
	"CUDA_VERSION": {undefined, nonzero}, "CUDART_VERSION": {undefined, nonzero}, "__CUDACC_VER_MAJOR__": {undefined, nonzero},
}

// rocmSwitch matches a project's own switch, such as USE_ROCM, WITH_HIP or FOO_ENABLE_HIP.
var rocmSwitch = regexp.MustCompile(`(^|_)((USE|WITH|ENABLE|HAS|HAVE|BUILD|IS|BACKEND|PLATFORM)_(ROCM|HIP|HIPBLAS)|(ROCM|HIP)_(ENABLED|BUILD|BACKEND))_*$|^_*ROCM_*$`)

// vendorMacro returns the states of a macro that tells ROCm from CUDA.
func (s *source) vendorMacro(name string) ([2]macroState, bool) {
	if sym := s.symbols[name]; sym.isSwitch() {
		return sym.states, true
	}
	if states, ok := vendorMacros[name]; ok {
		return states, true
	}
	if hasAnyPrefix(name, "__gfx", "__GFX", "__AMDGCN") {
		return [2]macroState{unknown}, true
	}
	if mentionsROCm(name) && rocmSwitch.MatchString(name) {
		if s.project.lacksSwitch(name) {
			return [2]macroState{unknown}, true
		}
		return [2]macroState{one}, true
	}
	return [2]macroState{}, false
}

// mentionsROCm is a quick test that every switch passes.
func mentionsROCm(name string) bool {
	return strings.Contains(name, "ROCM") || strings.Contains(name, "HIP")
}

// lacksSwitch reports whether the name is a switch for ROCm that neither the build nor its sources turn on.
func (p *project) lacksSwitch(name string) bool {
	return p.opt.AllDefines && !p.given[name] && mentionsROCm(name) && rocmSwitch.MatchString(name)
}

// macrosOf returns the macros that are known from a viewpoint.
func (s *source) macrosOf(v viewpoint) macros {
	return func(name string, _ []value) value {
		states, ok := s.vendorMacro(name)
		if !ok && isArchMacro(name) {
			states, ok = [2]macroState{undefined, unknown}, true
		} else if !ok {
			states, ok = nvidiaMacros[name]
		}
		switch {
		case v == anyone:
		case v != thisBuild && ok:
			return stateValues[states[v]]
		case v == thisBuild && (s.project.given[name] || states[rocm] == one || name == "__CUDACC__"):
			return exactly(1)
		case name == "__NVCC__":
			return undefinedValue
		}
		return unknownValue
	}
}

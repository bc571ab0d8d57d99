package hipify

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Findings about code whose every name translates, and that still does not work on an AMD card.

var textureFunction = regexp.MustCompile(`^(tex|surf)([123]D|Cubemap)(Layered)?(fetch|Lod|Grad|gather|read|write)?$`)

// checkRuntime reports what is wrong with the identifier at token i, on the cards that are asked about.
func (r *rewriter) checkRuntime(i int, name string) {
	switch {
	case strings.IndexByte("_cCmst", name[0]) < 0: // most names are none of these
	case r.arms[i] == rocmOnly:
	case name == "major" && r.isProperty(i, r.project.properties), name == "cudaDevAttrComputeCapabilityMajor",
		name == "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", name == "cuDeviceComputeCapability":
		r.report(i, ruleCapability, "AMD cards give their own numbers as a compute capability, such as 9.0 for gfx90a and 11.0 for gfx1100",
			"ask for the property that you need, or test gcnArchName under #ifdef __HIP_PLATFORM_AMD__")
	case name == "cudaFuncAttributeMaxDynamicSharedMemorySize" && r.at(i+1) == ",":
		if size := r.size(i+2, 0); size.exact && size.n > r.sharedMemory() {
			r.report(i, ruleSharedMemory, fmt.Sprintf("this asks for %d bytes of shared memory, and a block has %d on %s", size.n, r.sharedMemory(), cmp.Or(strings.Join(r.project.opt.Archs, " or "), "most AMD cards")),
				"choose a size that fits sharedMemPerBlock")
		}
	case hasAnyPrefix(name, "tex", "surf") && r.is(i+1, "(", "<") && !r.is(i-1, ".", "->") && !r.declares(i) && textureFunction.MatchString(name):
		if archs := r.project.opt.Archs; len(archs) == 0 || slices.ContainsFunc(archs, func(arch string) bool { return hasAnyPrefix(arch, "gfx94", "gfx95", "gfx125") }) {
			r.report(i, ruleTexture, name+" does not compile for gfx942, gfx950 and gfx1250, which have no texture units",
				"read plain memory under #ifdef __HIP_PLATFORM_AMD__")
		}
	}
}

// sharedMemory returns the bytes that a block has on every card.
func (r *rewriter) sharedMemory() (least int64) {
	for _, arch := range r.project.opt.Archs {
		processor, _, _ := strings.Cut(arch, ":")
		size := cmp.Or(map[string]int64{"gfx950": 160 << 10, "gfx1250": 320 << 10}[processor], 64<<10)
		least = min(size, cmp.Or(least, size))
	}
	return cmp.Or(least, 64<<10)
}

var typeSizes = map[string]int64{"char": 1, "half": 2, "__half": 2, "int": 4, "unsigned": 4, "float": 4, "double": 8, "float4": 16}

// size returns the value of the expression from token i, if it is made of numbers, sizes of basic types and this file's constants.
func (r *rewriter) size(i, depth int) value {
	const deepest, longest = 3, 24
	end := r.first(i, i+longest, func(j int) bool { return r.is(j, ";", ",", "") })
	return r.valueOf(i, end, func(name string, arguments []value) value {
		switch at := r.definitions()[name]; {
		case name == "sizeof" && len(arguments) == 1:
			return arguments[0]
		case arguments != nil:
		case typeSizes[name] != 0:
			return exactly(typeSizes[name])
		case len(at) == 1 && depth < deepest:
			return r.size(at[0], depth+1)
		}
		return unknownValue
	})
}

// definitions returns the first token of each value that the file gives to each name.
func (r *rewriter) definitions() map[string][]int {
	if r.values != nil {
		return r.values
	}
	r.values = map[string][]int{}
	for i := range r.tokens {
		switch name := r.at(i); {
		case !r.arms[i].live() || !r.isMacroName(i) && !r.isWritten(i):
		case r.isMacroName(i):
			r.values[name] = append(r.values[name], i+1)
		default:
			r.values[name] = append(r.values[name], i+2)
		}
	}
	return r.values
}

var nvidiaLibrary = regexp.MustCompile(`^L?"(\S*/)?(lib(cuda|cudart|nvrtc|nvidia-ml|nccl|cu(blas|blasLt|dnn|fft|rand|solver|sparse))\.so[.\d]*|nvcuda\.dll)"$`)

var warpCode = regexp.MustCompile(`(?s)__(shfl\w*|ballot_sync|any_sync|all_sync)\([^)]|threadIdx.*warpSize|warpSize.*threadIdx`)

// checkString reports a literal at i that names a library or function for the program to load, or holds warp code for it to compile.
func (r *rewriter) checkString(i int) {
	text := r.at(i)
	if r.arms[i] != shared || len(text) < 4 {
		return
	}
	const advice = "strings are not translated; give ROCm its own under #ifdef __HIP_PLATFORM_AMD__"
	if (strings.Contains(text, ".so") || strings.HasSuffix(text, `.dll"`)) && nvidiaLibrary.MatchString(text) {
		r.report(i, ruleLoadedName, text+" is NVIDIA's library", advice)
	} else if (strings.Contains(text, "__") || strings.Contains(text, "warpSize")) && warpCode.MatchString(text) {
		r.report(i, ruleMixedWidth, "the device code in this string will get the wave's width, which is 64 on some AMD cards",
			"strings are not translated; keep the code in a file, and embed its translation")
	} else if r.table.names.has(strings.Trim(text, `"`)) {
		if open := r.opener(i + 1); r.at(i+1) == ")" && r.is(open-1, "dlsym", "GetProcAddress") || r.is(i-2, "cuGetProcAddress", "cudaGetDriverEntryPoint") {
			r.report(i, ruleLoadedName, text+" is looked up by its CUDA name", advice)
		}
	}
}

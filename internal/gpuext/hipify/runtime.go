package hipify

import (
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
			r.report(i, ruleSharedMemory, fmt.Sprintf("this asks for %d bytes of shared memory, and a block has %d on %s", size.n, r.sharedMemory(), r.cards("most AMD cards")),
				"choose a size that fits sharedMemPerBlock")
		}
	case hasAnyPrefix(name, "tex", "surf") && r.is(i+1, "(", "<") && !r.is(i-1, ".", "->") && !r.declares(i) && textureFunction.MatchString(name):
		if archs := r.project.opt.Archs; len(archs) == 0 || slices.ContainsFunc(archs, func(arch string) bool { return hasAnyPrefix(arch, "gfx94", "gfx95") }) {
			r.report(i, ruleTexture, name+" does not compile for gfx942 and gfx950, which have no texture units",
				"read plain memory under #ifdef __HIP_PLATFORM_AMD__")
		}
	}
}

// sharedMemory returns the bytes that a block has on every card.
func (r *rewriter) sharedMemory() int64 {
	if archs := r.project.opt.Archs; len(archs) > 0 && !slices.ContainsFunc(archs, func(arch string) bool { return !strings.HasPrefix(arch, "gfx950") }) {
		return 160 << 10
	}
	return 64 << 10
}

func (r *rewriter) cards(unknown string) string {
	if archs := r.project.opt.Archs; len(archs) == 1 {
		return archs[0]
	}
	return unknown
}

var typeSizes = map[string]int64{"char": 1, "half": 2, "__half": 2, "int": 4, "unsigned": 4, "float": 4, "double": 8, "float4": 16}

// size returns the value of the expression from token i, if it is made of numbers, sizes of basic types and this file's constants.
func (r *rewriter) size(i, depth int) value {
	const deepest, longest = 3, 24
	end := i
	for end < i+longest && !r.is(end, ";", ",", "") {
		end++
	}
	return r.valueOf(i, end, func(name string) (value, bool) {
		if at := r.definitions()[name]; at > 0 && depth < deepest {
			return r.size(at, depth+1), true
		}
		return unknownValue, true
	})
}

// definitions returns the first token of the value of each name that the file gives one, or 0 if it gives several.
func (r *rewriter) definitions() map[string]int {
	if r.values != nil {
		return r.values
	}
	r.values = map[string]int{}
	for i := range r.tokens {
		value := i + 2
		if r.isMacroName(i) {
			value = i + 1
		} else if !r.isWritten(i) {
			continue
		}
		if _, again := r.values[r.at(i)]; again && r.arms[i].live() {
			r.values[r.at(i)] = 0
		} else if r.arms[i].live() {
			r.values[r.at(i)] = value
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

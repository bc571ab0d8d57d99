package main

import (
	"regexp"
	"strings"
)

// cudaName matches the names of NVIDIA's headers that belong in the table.
var cudaName = regexp.MustCompile(`^(cuda[A-Z]|cu[A-Z]|CU[a-z]|CU_|CUDA_|CUDART_|make_cu(da)?[A-Z]|curand4?$|(syevj|gesvdj)Info_t$|_*nv_(bfloat|fp[468]|cvt_|half|saturation)|__NV_(E\d|SAT|NOSAT)|` +
	`(cublas|curand|cufft|cusparse|cusolver|cudnn|nvrtc|nccl|nvtx)[A-Z_]|(CUBLAS|CUBLASLT|CURAND|CUFFT|CUSPARSE|CUSOLVER|CUDNN|NVRTC|NCCL)_)`)

var (
	driverFunction = regexp.MustCompile(`^cu[A-Z]`)
	roundingMode   = regexp.MustCompile(`_r[duz]$`)
	cubClass       = regexp.MustCompile(`^(Device|Block|Warp|Thread).`) // CUB's algorithms, such as DeviceScan and WarpReduce
)

// intrinsic matches the device functions that keep their names, if HIP has them.
var intrinsic = regexp.MustCompile(`^(__[a-z][a-zA-Z0-9_]*[a-z0-9]|atomic[A-Za-z]+_(block|system))$`)

// A rule proposes HIP names. The first that exists, with a fitting signature, is taken.
type rule struct {
	pattern    *regexp.Regexp
	candidates []string
}

func newRule(pattern string, candidates ...string) rule {
	return rule{regexp.MustCompile("^" + pattern + "$"), candidates}
}

// propose returns the candidates of the rules that match a name, in order.
func propose(rules []rule, name string) (candidates []string) {
	for _, r := range rules {
		for _, template := range r.candidates {
			if groups := r.pattern.FindStringSubmatchIndex(name); groups != nil {
				candidates = append(candidates, string(r.pattern.ExpandString(nil, template, name, groups)))
			}
		}
	}
	return candidates
}

// A candidate that starts with ~ matches whatever its case and underscores: the driver API's
// CU_STREAM_NON_BLOCKING is HIP's hipStreamNonBlocking.
var rules = []rule{
	// The runtime.
	newRule(`cudaDevAttr(.*)`, "hipDeviceAttribute$1", "~hipDeviceAttribute$1"),
	newRule(`cudaThread(Synchronize|[GS]et.*)`, "hipDevice$1"),
	newRule(`cuda(.*)_(?:st|enum)`, "hip$1"),
	newRule(`cudaDevP2PAttr(.*)`, "hipDevP2PAttr$1"),
	newRule(`cudaHostAlloc(Default|Portable|Mapped|WriteCombined)`, "hipHostMalloc$1"),
	newRule(`cuda(.*)`, "hip$1", "hip${1}_t", "~hip$1"),
	newRule(`CUDART_(.*)`, "HIP_$1", "HIPRT_$1"),
	newRule(`CUDA_([RC]_\d+\w*)`, "HIP_$1"),

	// The driver. Where HIP has a function for each API, Drv or Module marks the driver's.
	newRule(`cu([A-Z].*?)(?:_v\d)?`, "hipDrv$1", "hipModule$1", "hip$1"),
	newRule(`cuMemAlloc(|Async|FromPoolAsync)(?:_v2)?`, "hipMalloc$1"),
	newRule(`cuMem(Free|FreeAsync|Host(?:Register|Unregister|GetDevicePointer|GetFlags))(?:_v2)?`, "hip$1"),
	newRule(`cuMemcpy2D(|Async)(?:_v2)?`, "hipMemcpyParam2D$1"),
	newRule(`CU_DEVICE_ATTRIBUTE_MAXIMUM_(.*)`, "~hipDeviceAttributeMax$1"),
	newRule(`CU_MEMPOOL_ATTR_(REUSE_.*)`, "~hipMemPool$1"),
	newRule(`CUDA_ERROR_(.*)`, "~hipError$1"),
	newRule(`CU_JIT_INPUT_(.*)`, "~hipJitInput$1", "HIPRTC_JIT_INPUT_$1"),
	newRule(`CU_JIT_(.*)`, "~hipJitOption$1", "HIPRTC_JIT_$1"),
	newRule(`CU_CTX_SCHED_(.*)`, "~hipDeviceSchedule$1"),
	newRule(`CU_CTX_(.*)`, "~hipDevice$1"),
	newRule(`CU_MEMHOSTALLOC_(.*)`, "~hipHostMalloc$1"),
	newRule(`CU_MEMHOSTREGISTER_(.*)`, "~hipHostRegister$1"),
	newRule(`CU_DEVICE_P2P_ATTRIBUTE_(.*)`, "~hipDevP2PAttr$1"),
	newRule(`CU_MEM_ALLOC_GRANULARITY_(.*)`, "~hipMemAllocationGranularity$1"),
	newRule(`CU_SHARED_MEM_CONFIG_(.*)_BANK_SIZE`, "~hipSharedMemBankSize$1"),
	newRule(`CU_CUBEMAP_FACE_(.*)`, "~hipGraphicsCubeFace$1"),
	newRule(`CUDA_ARRAY3D_(.*)`, "~hipArray$1"),
	newRule(`CU(?:DA)?_(.*?)(?:_v\d)?(?:_st)?`, "HIP_$1", "~hip$1"),
	newRule(`CU([a-z].*?)(?:_v\d)?`, "HIP$1", "~hip${1}_t", "~hip$1"),
	newRule(`CU([a-z].*?)_enum`, "~hip${1}_t", "~hip$1"),
	newRule(`CU([a-z].*?)_st`, "~ihip${1}_t", "~hip$1"),

	// Device types.
	newRule(`make_cu(?:da)?(.*)`, "make_hip$1"),
	newRule(`_*nv_(bfloat.*|fp.*|cvt_.*|saturation.*)`, "__hip_$1"),
	newRule(`_*nv_(half.*)`, "__$1"),

	// The libraries. hipSOLVER's Dn and Sp functions are the ones with cuSOLVER's signatures.
	newRule(`cu((?:blas|rand|fft|sparse|solver).*?)(?:_v2)?(_64)?`, "hip$1$2"),
	newRule(`CU((?:BLAS|RAND|FFT|SPARSE|SOLVER).*)`, "HIP$1"),
	newRule(`(syevj|gesvdj)Info_t`, "~hipsolver${1}Info_t"),
	newRule(`nvrtc(.*)`, "hiprtc$1"),
	newRule(`NVRTC(.*)`, "HIPRTC$1"),
	newRule(`nvtx(.*)`, "roctx$1"),
	newRule(`(nccl.*|NCCL.*)`, "$1"),
}

// version matches macros that number NVIDIA's releases. A like-named HIP macro counts differently.
var version = regexp.MustCompile(`^(CUDA|CUDART|CUBLAS|CURAND|CUFFT|CUSPARSE|CUSOLVER|CUDNN)_(VERSION|VER_\w+|MAJOR|MINOR)$`)

func fold(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }

// A matcher finds the HIP name for a CUDA one.
type matcher struct {
	hip    declarations
	folded map[string][]string
}

func newMatcher(hip declarations) matcher {
	m := matcher{hip, map[string][]string{}}
	for _, name := range sortedKeys(hip) {
		if strings.HasPrefix(name, "hip") || strings.HasPrefix(name, "ihip") {
			m.folded[fold(name)] = append(m.folded[fold(name)], name)
		}
	}
	return m
}

func (m matcher) match(name string, cuda declaration) string {
	if version.MatchString(name) {
		return none
	}
	for _, proposal := range propose(rules, name) {
		candidates := []string{proposal}
		if loose, ok := strings.CutPrefix(proposal, "~"); ok {
			candidates = m.folded[fold(loose)]
		}
		for _, candidate := range candidates {
			if hip, ok := m.hip[candidate]; ok && fits(cuda, hip) {
				return candidate
			}
		}
	}
	return none
}

// fits reports whether both are functions that can take as many arguments, or neither is a function.
func fits(cuda, hip declaration) bool {
	if cuda.macro && cuda.arities == 0 || hip.macro && hip.arities == 0 {
		return true
	}
	return cuda.arities&hip.arities != 0 || cuda.arities|hip.arities == 0
}

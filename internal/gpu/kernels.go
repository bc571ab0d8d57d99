package gpu

import (
	"reflect"

	"github.com/gornnt/rnnt/internal/backend"
)

// The entry points of kernels/kernels.cu, and how each is launched.
var (
	checkKernel     = define[checkArgs](launchSpec{name: "check", threads: kCheckThreads})
	finishKernel    = define[finishArgs](launchSpec{name: "finish", threads: kUtteranceThreads})
	constrainKernel = define[noArgs](launchSpec{name: "constrain", threads: kThreads})
	scoreKernel     = define[scoreArgs](launchSpec{name: "score", threads: kThreads, typed: true})
	gradientKernel  = define[gradientArgs](launchSpec{name: "gradient", threads: kThreads, typed: true, sharedPerRow: arcPosteriorBytes})

	clearScoresKernel   = define[noArgs](launchSpec{name: "clear_scores", threads: kThreads})
	loadScoresKernel    = define[givenScoresArgs](launchSpec{name: "load_scores", threads: kThreads, typed: true})
	scoreGradsKernel    = define[givenScoresArgs](launchSpec{name: "score_grads", threads: kThreads, typed: true})
	startsFloatKernel   = define[pruneArgs](launchSpec{name: "starts_float", threads: kThreads})
	startsDoubleKernel  = define[pruneArgs](launchSpec{name: "starts_double", threads: kThreads})
	connectRangesKernel = define[pruneArgs](launchSpec{name: "connect_ranges", threads: kThreads})

	lattice2Kernel      = define[latticeArgs](launchSpec{name: "lattice_2", threads: 1024})
	lattice5Kernel      = define[latticeArgs](launchSpec{name: "lattice_5", threads: 512})
	lattice9Kernel      = define[latticeArgs](launchSpec{name: "lattice_9", threads: 384})
	latticeFloatKernel  = define[latticeArgs](launchSpec{name: "lattice_float", threads: 1024})
	latticeDoubleKernel = define[latticeArgs](launchSpec{name: "lattice_double", threads: 1024})
	viterbiKernel       = define[latticeArgs](launchSpec{name: "viterbi", threads: 1024})

	traceKernel            = define[traceArgs](launchSpec{name: "trace", threads: kUtteranceThreads})
	removeBoundsKernel     = define[removeBoundsArgs](launchSpec{name: "remove_bounds", threads: kThreads})
	posteriorsFloatKernel  = define[posteriorsArgs](launchSpec{name: "posteriors_float", threads: kThreads})
	posteriorsDoubleKernel = define[posteriorsArgs](launchSpec{name: "posteriors_double", threads: kThreads})

	boundsKernels, tangentsKernels = defineBounds("bounds"), defineBounds("tangents")

	chooseAnchorsKernel  = define[chooseAnchorsArgs](launchSpec{name: "choose_anchors", threads: kThreads})
	surveyFramesKernel   = define[surveyArgs](launchSpec{name: "survey_frames", threads: kSurveyFrames})
	sumSurveysKernel     = define[surveyArgs](launchSpec{name: "sum_surveys", threads: kThreads})
	applyActionsKernel   = define[applyActionsArgs](launchSpec{name: "apply_actions", threads: kChooseThreads})
	chooseBackwardKernel = define[chooseBackwardArgs](launchSpec{name: "choose_backward", threads: kChooseThreads})
	listCellsKernel      = define[listCellsArgs](launchSpec{name: "list_cells", threads: kThreads})

	loadSectionsKernel    = define[loadSectionsArgs](launchSpec{name: "load_sections", threads: kLoadedSections})
	listLoadedKernel      = define[listLoadedArgs](launchSpec{name: "list_loaded", threads: kThreads})
	clearCutsKernel       = define[clearCutsArgs](launchSpec{name: "clear_cuts", threads: kThreads})
	weighSectionsKernel   = define[weighSectionsArgs](launchSpec{name: "weigh_sections", threads: kSectionSize})
	section2Kernel        = define[sectionLatticeArgs](launchSpec{name: "section_2", threads: kSectionSize})
	section9Kernel        = define[sectionLatticeArgs](launchSpec{name: "section_9", threads: kSectionSize})
	sectionDoubleKernel   = define[sectionLatticeArgs](launchSpec{name: "section_double", threads: kSectionSize})
	sectionViterbi2Kernel = define[sectionLatticeArgs](launchSpec{name: "section_viterbi_2", threads: kSectionSize})
	sectionViterbi9Kernel = define[sectionLatticeArgs](launchSpec{name: "section_viterbi_9", threads: kSectionSize})

	probeKernel             = define[noArgs](launchSpec{name: "probe", threads: kThreads, typed: true})
	anchorSoftmaxKernel     = define[anchorSoftmaxArgs](launchSpec{name: "anchor_softmax", threads: kThreads, typed: true})
	padRowsKernel           = define[padRowsArgs](launchSpec{name: "pad_rows", threads: kThreads, typed: true})
	hiddenActivationsKernel = define[hiddenActivationsArgs](launchSpec{name: "hidden_activations", threads: kThreads, typed: true})
	gemmKernel              = define[gemmArgs](launchSpec{name: "gemm", threads: kThreads, typed: true})
	joinPartsKernel         = define[joinPartsArgs](launchSpec{name: "join_parts", threads: kThreads, typed: true})
	arcGradientsKernel      = define[arcGradientsArgs](launchSpec{name: "arc_gradients", threads: kThreads, typed: true, sharedPerRow: arcPosteriorBytes})
	tileGradientKernel      = define[tileGradientArgs](launchSpec{name: "tile_gradient", threads: kThreads, typed: true})
	foldKernel              = define[foldArgs](launchSpec{name: "fold", threads: kThreads, typed: true})
	foldAdapterKernel       = define[foldArgs](launchSpec{name: "fold_adapter", threads: kThreads, typed: true})
	roundGradientsKernel    = define[roundGradientsArgs](launchSpec{name: "round_gradients", threads: kThreads, typed: true})

	weighFramesKernel      = define[weighFramesArgs](launchSpec{name: "weigh_frames", threads: kThreads})
	chooseComparedKernel   = define[chooseComparedArgs](launchSpec{name: "choose_compared", threads: kChooseThreads})
	compareFloatKernel     = define[compareRowsArgs](launchSpec{name: "compare_float", threads: kThreads})
	compareDoubleKernel    = define[compareRowsArgs](launchSpec{name: "compare_double", threads: kThreads})
	sumDivergenceKernel    = define[sumDivergenceArgs](launchSpec{name: "sum_divergence", threads: kThreads})
	finishDivergenceKernel = define[sumDivergenceArgs](launchSpec{name: "finish_divergence", threads: kUtteranceThreads})

	fusedForwardKernel  = define[fusedArgs](launchSpec{name: "fused_forward", threads: kFusedThreads, typed: true, narrow: true, sharedLimit: fusedSharedBytes, only: isHopper})
	fusedBackwardKernel = define[fusedArgs](launchSpec{name: "fused_backward", threads: kFusedThreads, typed: true, narrow: true, sharedLimit: fusedSharedBytes, only: isHopper})
	scoreFusedKernel    = define[fusedArgs](launchSpec{name: "score_fused", threads: kThreads, only: isHopper})
)

// A boundsFamily has the kernels with room for 0, 5 and 16 durations or big blanks, and that for float64.
type boundsFamily struct{ with0, with5, with16, double kernel[boundsArgs] }

func defineBounds(name string) boundsFamily {
	of := func(suffix string) kernel[boundsArgs] {
		return define[boundsArgs](launchSpec{name: name + suffix, threads: kBoundsThreads})
	}
	return boundsFamily{of("_0"), of("_5"), of("_16"), of("_double")}
}

// The kernels' constants, named as they are there.
const (
	kThreads          = 256
	kUtteranceThreads = 64
	kCheckThreads     = 128
	kSquare           = 32
	kPruneLanes       = 16
	kChooseThreads    = 512
	kBoundsThreads    = 128
	kLoadsInFlight    = 4
	kRing             = 4096
	kProbes           = 8
	kSectionSize      = 256
	kLoadedSections   = 128
	kClearedCuts      = 4096
	kSurveyFrames     = 64
	kActionWords      = 64
	kActionBits       = 4
	kPatchColumns     = 16
	kPatchGroups      = 8
	kListFrames       = 32
	kRowLanes         = 16
	kGemmTile         = 128
	kGemmDepth        = 16
	kGroupVectors     = 32
	kGroupRows        = 8
	kRoundColumns     = 128
	kRoundRows        = 16
	kCompareLanes     = 32
	kKeptQuads        = 5
	kFusedThreads     = 384
	kFusedRows        = 128
	kKBlockDepth      = 32
	kWidePanel        = 256
	kNarrowPanel      = 64
	kStageBytes       = 16384
	kMaxStages        = 8
	kMaxKBlocks       = 24
	vecBytes          = 16
)

// A launchSpec is what all launches of a kernel have in common.
type launchSpec struct {
	name    string
	threads int  // in a block; a lattice kernel may be given fewer
	typed   bool // it comes once for each element type
	narrow  bool // but only for the 16-bit ones
	// sharedPerRow, if set, gives the dynamic shared memory that a block needs for each of its rows.
	// With the static part, a block may have 48 KiB.
	sharedPerRow func(*backend.Problem) int
	// sharedLimit, if set, is the most dynamic shared memory that a launch asks for, which is more than that.
	sharedLimit int
	// only, if set, picks the architectures whose images have the kernel. It is looked up on no other.
	only func(arch string) bool

	args  reflect.Type
	index int // of its first entry point
}

func arcPosteriorBytes(p *backend.Problem) int { return len(p.Arcs) * 2 * p.DType.Wide().Size() }

// A kernel takes a problemBlock, and then arguments of type A.
type kernel[A any] struct{ *launchSpec }

// An entryPoint is a kernel, for one element type if it is typed.
type entryPoint struct {
	*launchSpec
	symbol string
}

var entryPoints []entryPoint

func define[A any](spec launchSpec) kernel[A] {
	spec.args, spec.index = reflect.TypeFor[A](), len(entryPoints)
	suffixes := []string{""}
	if spec.typed {
		suffixes = []string{"_f32", "_f16", "_bf16", "_f64"}
	}
	if spec.narrow {
		suffixes = suffixes[1:3]
	}
	for _, suffix := range suffixes {
		entryPoints = append(entryPoints, entryPoint{&spec, "rnnt_" + spec.name + suffix})
	}
	return kernel[A]{&spec}
}

func (s *launchSpec) existsOn(arch string) bool { return s.only == nil || s.only(arch) }

// entryPoint is the kernel's place in entryPoints.
func (s *launchSpec) entryPoint(dtype backend.DType) int {
	if s.typed {
		return s.index + int(dtype-backend.F32) - int(flag(s.narrow))
	}
	return s.index
}

// KernelNames lists the entry points that an architecture's image has.
func KernelNames(arch string) (names []string) {
	for _, e := range entryPoints {
		if e.existsOn(arch) {
			names = append(names, e.symbol)
		}
	}
	return names
}

package gpu

import "github.com/gornnt/rnnt/internal/backend"

// Each kernel's own arguments. They mirror the struct above that kernel, which explains them,
// and a test compares the layouts. A blank field is called unused there.

type noArgs struct{ _ int32 }

type checkArgs struct {
	faults, replays uintptr
	untrained, _    int32
}

type finishArgs struct{ costs uintptr }

type latticeArgs struct{ threads, directions int32 }

type traceArgs struct {
	frames, scores, durations, logProbs, givenLabels, places uintptr
	continues, isLast                                        int32
}

type posteriorsArgs struct {
	blank, label     uintptr
	cells, continues int32
}

type loadSectionsArgs struct {
	sections [kLoadedSections]backend.Section
}

type listLoadedArgs struct{ cells uintptr }

type clearCutsArgs struct{ blocks, evenSettled int32 }

type sectionLatticeArgs struct{ writesCuts int32 }

type weighSectionsArgs struct {
	weights        uintptr
	trustsState, _ int32
}

type listEnd struct {
	end      uintptr
	first, _ int32
}

type rows struct {
	logits, cells               uintptr
	listEnd                     listEnd
	count, pitch, width, frames int32
	strides                     [3]int64
}

type scoreArgs struct {
	rows                               rows
	blocks, rowsPerBlock, log2Lanes, _ int32
}

type gradientArgs struct {
	rows          rows
	upstream, out uintptr
	rowsPerBlock  int32
	pitchInverse  uint32
}

type givenScoresArgs struct {
	blank, label, upstream      uintptr
	framePatches, columnPatches int32
}

type pruneArgs struct {
	blank, label, ranges uintptr
	width, step          int32
}

type planes struct{ normals, terms, starts uintptr }

type boundsArgs struct {
	planes                                       planes
	others                                       uintptr
	set, passesOn                                int32
	framePatches, columnPatches, onlyComputed, _ int32
}

type chooseAnchorsArgs struct {
	planes                                       planes
	cells, best                                  uintptr
	frameGroups, columnGroups, stride, continues int32
}

type anchorSoftmaxArgs struct {
	planes      planes
	tile, cells uintptr
	first, set  int32
}

type choice struct{ spans, rows uintptr }

type report struct{ cells, computed, errorBound uintptr }

type surveyArgs struct {
	frames, surveys, leftOut uintptr
	report                   report
	logRequired, logWanted   float32
	groups, continues        int32
}

type applyActionsArgs struct {
	choice                    choice
	report                    report
	frames, surveys, hostRows uintptr
	firstUtterance, _         int32
	actions                   [kActionWords]uint32
}

type removeBoundsArgs struct{ forAnchors int32 }

type chooseBackwardArgs struct {
	choice                        choice
	upstream, gradScale, hostRows uintptr
	logThreshold                  float32
	_                             int32
}

type listCellsArgs struct {
	spans, rows, cells, starts, columnFrames uintptr
	groups, _                                int32
}

type padRowsArgs struct {
	source, sourceBias, out, outBias, outPanels uintptr
	rows, paddedRows, check, _                  int32
}

type hiddenActivationsArgs struct {
	cells, activations uintptr
	listEnd            listEnd
	rows, paddedRows   int32
}

type arcGradientsArgs struct {
	rows                                       rows
	upstream, gradScale, tileRows, blankErrors uintptr
	keptLogits                                 uintptr
	onlyScales, rowsPerBlock                   int32
}

type tileGradientArgs struct {
	tile, tileRows, blankErrors, biasAccumulators uintptr
	rows, rowsPerBlock, columnGroups, parts       int32
	onlySums, _                                   int32
}

type fusedArgs struct {
	cells, panels, keptLogits, normalizers uintptr
	tileRows, activations, gradient        uintptr
	listEnd                                listEnd
	rows, parts, blocks, stages            int32
}

type foldLines struct{ blocks, log2Parts int32 }

type foldArgs struct {
	activationGrads, encoderAccumulators, predictorAccumulators uintptr
	spans, starts, columnFrames                                 uintptr
	firstRow, rows, firstUtterance, columnGroups                int32
	columns, frames                                             foldLines
}

type accumulators struct {
	sums, out                              uintptr
	rows, columns, pitch, parts, blocks, _ int32
}

type roundGradientsArgs struct {
	gradScale uintptr
	of        [4]accumulators
}

type reals struct {
	data  uintptr
	dtype backend.DType
	_     int32
}

type weighing struct {
	blank, label, errorBounds uintptr
	share, skipBelow          float64
	isDouble, _               int32
}

type weighFramesArgs struct {
	weighings        [2]weighing
	spans, frameSums uintptr
}

type teacherBatch struct {
	targets, logitLengths, targetLengths, windows ints
	targetWidth                                   int64
}

type rowConstants struct {
	biases      [2]uintptr
	gradFactors uintptr
}

type chooseComparedArgs struct {
	choice                                choice
	teacher                               teacherBatch
	biases                                [2]reals
	constants                             rowConstants
	upstream, gradScale, faults, hostRows uintptr
	temperature                           float64
}

type comparedTile struct {
	logits, gradient uintptr
	bias             reals
}

type compareRowsArgs struct {
	tiles              [2]comparedTile
	weighings          [2]weighing
	constants          rowConstants
	cells, rowCosts    uintptr
	listEnd            listEnd
	inverseTemperature float64
	rows, log2Lanes    int32
}

type sumDivergenceArgs struct {
	weighings                         [2]weighing
	frameSums, rowCosts, starts, sums uintptr
	report                            report
	costs, gradScale                  uintptr
}

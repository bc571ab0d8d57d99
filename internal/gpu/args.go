package gpu

// Each kernel's own arguments. They mirror the struct above that kernel, which explains them,
// and a test compares the layouts. A blank field is called unused there.

type noArgs struct{ _ int32 }

type checkArgs struct{ faults uintptr }

type finishArgs struct{ costs uintptr }

type latticeArgs struct{ threads, directions int32 }

type traceArgs struct{ frames, scores, durations, logProbs, givenLabels uintptr }

type posteriorsArgs struct{ blank, label uintptr }

type rows struct {
	logits, cells               uintptr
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

type boundsArgs struct{ framePatches, columnPatches int32 }

type tally struct{ rows, pending int32 }

type choice struct{ spans, rows, tallies uintptr }

type report struct{ cells, computed, errorBound uintptr }

type chooseForwardArgs struct {
	choice                 choice
	report                 report
	logRequired, logWanted float32
	round, lastRound       int32
}

type chooseBackwardArgs struct {
	choice              choice
	upstream, gradScale uintptr
	logThreshold        float32
	_                   int32
}

type listCellsArgs struct {
	spans, rows, cells, starts, columnFrames uintptr
	groups, _                                int32
}

type padRowsArgs struct {
	source, sourceBias, out, outBias, outPanels uintptr
	rows, paddedRows, check, _                  int32
}

type hiddenUnitsArgs struct {
	cells, units     uintptr
	rows, paddedRows int32
}

type arcGradientsArgs struct {
	rows                                       rows
	upstream, gradScale, tileRows, blankErrors uintptr
	keptLogits                                 uintptr
	onlyScales, rowsPerBlock                   int32
}

type tileGradientArgs struct {
	tile, tileRows, blankErrors, biasSums uintptr
	rows, rowsPerBlock, slices, parts     int32
	onlySums, _                           int32
}

type fusedArgs struct {
	cells, panels, keptLogits, normalizers uintptr
	tileRows, units, gradient, listEnd     uintptr
	rows, parts, blocks, stages            int32
}

type foldLines struct{ blocks, log2Parts int32 }

type foldArgs struct {
	unitGrads, encoderSums, predictorSums  uintptr
	spans, starts, columnFrames            uintptr
	firstRow, rows, firstUtterance, slices int32
	columns, frames                        foldLines
}

type accumulators struct {
	sums, out                              uintptr
	rows, columns, pitch, parts, blocks, _ int32
}

type roundSumsArgs struct {
	gradScale uintptr
	of        [4]accumulators
}

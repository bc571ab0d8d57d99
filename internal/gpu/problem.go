package gpu

import "github.com/gornnt/rnnt/internal/backend"

// These structs mirror kernels/problem.cuh, which explains them. A test compares the layouts.

type ints struct {
	data uintptr
	wide int64
}

type mask struct {
	scale    float64
	below, _ int32
}

func newMask(m backend.Mask) mask { return mask{scale: m.Scale, below: int32(m.Below)} }

type joinerBlock struct {
	encoder, predictor, weight, bias uintptr
	dropoutKey                       uint64
	dropout, adapterDropout          mask
	negativeSlope                    float64
	hasDropout, adapterFrom          int32
	hidden, hiddenPitch, vocabPitch  int32
	activation                       backend.Activation
	roundsLogits, _                  int32
}

type sectioningBlock struct {
	loaded, alphaCuts, betaCuts, arcLogits, places                      uintptr
	cutsBetweenRows, cutCells                                           int64
	loadedCount, size, band, overlapFrames, overlapColumns, hasEveryRow int32
}

// A problemBlock is the first parameter of every kernel. Only the count of loaded sections changes between the launches of a call.
type problemBlock struct {
	header, utterances, labels, scores, alpha, beta       uintptr
	normalizers, computed, labelScores                    uintptr
	targets, logitLengths, targetLengths, windows, ranges ints

	fingerprint uint64
	backend.Scalars
	batch, frames, columns, cells, vocab, targetWidth    int32
	tokens, durations, blank, bigBlanks, arcCount        int32
	logProbs, hat, constrained, zeroInfinity, normalized int32
	rangeWidth, viterbi, _                               int32
	layout                                               backend.Layout
	reduction                                            backend.Reduction
	dtype                                                backend.DType

	joiner     joinerBlock
	sectioning sectioningBlock
	arcs       [backend.MaxArcs]backend.Arc
}

func flag(b bool) int32 {
	if b {
		return 1
	}
	return 0
}

// newProblemBlock describes p, whose joiner, if it has one, works in s.
func newProblemBlock(p *backend.Problem, s *scratch) problemBlock {
	indices := func(x backend.Ints) ints { return ints{x.Device, int64(flag(x.Wide))} }
	l, at := p.StateLayout(), func(offset int) uintptr { return p.State.Device + uintptr(offset) }
	block := problemBlock{
		header: at(l.Header), utterances: at(l.Utterances), labels: at(l.Labels), normalizers: at(l.Normalizers),
		scores: at(l.Scores), labelScores: at(l.Scores + 8*p.Cells()), alpha: at(l.Alpha), beta: at(l.Beta),
		targets: indices(p.Targets), windows: indices(p.Windows), ranges: indices(p.Ranges),
		logitLengths: indices(p.LogitLengths), targetLengths: indices(p.TargetLengths),

		fingerprint: p.Fingerprint(), Scalars: p.Scalars,
		batch: int32(p.Batch), frames: int32(p.Frames), columns: int32(p.Columns), cells: int32(planeCells(p)),
		vocab: int32(p.Vocab), targetWidth: int32(p.TargetWidth), tokens: int32(p.Tokens), durations: int32(p.Durations),
		blank: int32(p.Blank), bigBlanks: int32(p.BigBlanks), arcCount: int32(len(p.Arcs)),
		logProbs: flag(p.LogProbs || p.Layout == backend.Scores), hat: flag(p.HAT), constrained: flag(p.Constrained),
		rangeWidth: int32(p.RangeWidth), layout: p.Layout,
		zeroInfinity: flag(p.ZeroInfinity), normalized: flag(p.Normalized()), reduction: p.Reduction, dtype: p.DType,
	}
	copy(block.arcs[:], p.Arcs)

	if l.Computed != 0 {
		block.computed = at(l.Computed)
	}
	if cut := p.Sectioning; p.Sectioned() {
		betweenRows, all := p.CutCells()
		block.sectioning = sectioningBlock{
			loaded: s.loaded, alphaCuts: block.alpha, betaCuts: block.beta, arcLogits: at(l.Normalizers + 2*p.DType.Wide().Size()*p.RowCount()),
			places: at(l.Places), cutsBetweenRows: int64(betweenRows), cutCells: int64(all),
			size: int32(cut.Size), band: int32(cut.Band), overlapFrames: int32(cut.OverlapFrames), overlapColumns: int32(cut.OverlapColumns),
		}
		plane := func(i int) uintptr { return s.sectionPlanes + uintptr(8*i*planeCells(p)) }
		block.scores, block.labelScores, block.alpha, block.beta = plane(0), plane(1), plane(p.Planes), plane(p.Planes+1)
	}
	if j := p.Joiner; j != nil {
		if p.Constrained {
			block.labelScores = s.labelScores
		}
		block.joiner = joinerBlock{
			encoder: s.encoder, predictor: s.predictor, weight: s.weight, bias: s.bias,
			dropoutKey: j.Dropout.Key, dropout: newMask(j.Dropout.Mask), adapterDropout: newMask(j.Dropout.Adapter),
			hasDropout: flag(j.Dropout.Active()), adapterFrom: int32(s.hiddenPitch),
			hidden: int32(j.Hidden), hiddenPitch: int32(s.hiddenPitch), vocabPitch: int32(s.vocabPitch),
			activation: j.Activation, negativeSlope: j.NegativeSlope, roundsLogits: flag(p.DType.Size() == 2 && !s.fused),
		}
		if j.Dropout.AdapterFrom < j.Hidden {
			block.joiner.adapterFrom = int32(j.Dropout.AdapterFrom)
		}
	}
	return block
}

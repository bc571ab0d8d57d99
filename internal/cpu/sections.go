package cpu

import (
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/cpu/simd"
	"github.com/gornnt/rnnt/internal/refine"
)

// This file has the steps for lattices in sections. A loaded section is a small lattice with planes of its own in
// Scratch, which the three passes treat as any other. An utterance's own lattice has no planes then.

// loadedSections is how many sections Scratch has room for.
const loadedSections = 8

// A rowSummary is what State keeps of a computed cell of a lattice in sections.
type rowSummary[T simd.Float] struct {
	peak, excess T // as in a lattice's planes
	others       T // the logsumexp of the tokens that are no blank and not the label
	_            T
}

// summary returns the place of cell (t, u) of a lattice or a section.
func (j *joiner[T]) summary(l *lattice, t, u int) *rowSummary[T] {
	all := unsafe.Slice((*rowSummary[T])(j.inState(j.layout.Normalizers)), j.RowCount())
	places := j.places()[l.frame(t)]
	return &all[int(places.from)+(l.firstU+u)%places.len()]
}

// places returns each frame's run of summaries.
func (j *job) places() []span {
	return unsafe.Slice((*span)(j.inState(j.layout.Places)), j.Batch*j.Frames)
}

// sharePlaces gives each frame of an utterance room for the columns that it needs, and an equal share of what is left.
func (j *job) sharePlaces(l *lattice, needed []span) {
	spare := j.Frames * j.Sectioning.Band
	for _, s := range needed {
		spare -= s.len()
	}
	next := int32(l.frame(0) * j.Sectioning.Band)
	for t, s := range needed {
		end := next + int32(s.len()+spare/len(needed))
		j.places()[l.frame(t)], next = span{next, end}, end
	}
}

// summarize is the first pass for a lattice in sections. The scores are made from its result whenever the section is loaded.
func (j *joiner[T]) summarize(w *worker, l *lattice, r run, z simd.Rows) {
	if !w.tokenStats(z, r.n, w.wholeRows(l, r)) {
		atomic.StoreInt32(&l.status, poisoned)
	}
	others := w.occupancy[:r.n]
	copy(others, w.sum[:r.n])
	subtract := func(logits []float64) {
		for i, x := range logits {
			others[i] -= math.Exp(x - w.peak[i])
		}
	}
	labels := l.labelsOf(r)
	z.Gather(w.label[:len(labels)], labels)
	subtract(w.label[:len(labels)])
	for k := 0; !j.HAT && k <= j.BigBlanks; k++ {
		z.From(0, j.Blank-k).Gather(w.label[:r.n], nil)
		subtract(w.label[:r.n])
	}
	for i, sum := range others {
		*j.summary(l, r.t, r.u+i) = rowSummary[T]{peak: T(w.peak[i]), excess: T(w.sum[i] - 1), others: T(w.peak[i] + math.Log(max(sum, 0)))}
	}
}

// sectionBytes is the size of a loaded section's planes: the scores, alpha, beta, and the two of the normalizers.
func sectionBytes(p *backend.Problem) int {
	return p.Sectioning.Size * p.Sectioning.Size * (8*(p.Planes+2) + 2*p.DType.Wide().Size())
}

// section returns the loaded section i.
func (j *job) section(i int) lattice {
	x, cut := j.loaded[i], j.Sectioning
	l := j.lattice(int(x.Utterance))
	firstT, endT := cut.FrameAxis(l.frames).Extent(int(x.Row))
	firstU, endU := cut.ColumnAxis(l.width).Extent(int(x.Column))
	l.own = [2]span{{0, int32(endT - firstT)}, {0, int32(endU - firstU)}}
	if x.Row > 0 {
		l.given[0].frames = cut.OverlapFrames
	}
	if x.Column > 0 {
		l.given[0].columns, l.own[1].from = cut.OverlapColumns, int32(cut.OverlapColumns-1)
	}
	if endT < l.frames {
		l.given[1].frames, l.own[0].to = cut.OverlapFrames, int32(cut.Size-cut.OverlapFrames)
	}
	if endU < l.width {
		l.given[1].columns, l.own[1].to = cut.OverlapColumns, int32(cut.Size-1)
	}
	l.slot, l.firstT, l.firstU, l.frames, l.width = i, firstT, firstU, endT-firstT, endU-firstU
	l.labels, l.computed = l.labels[firstU:min(endU, len(l.labels))], l.computed[firstT:endT]

	cells, wide := l.frames*l.width, j.DType.Wide()
	l.planes, l.planeCells = unsafe.Add(j.sectionPlanes, i*sectionBytes(j.Problem)), cells
	l.alphas = unsafe.Slice((*float64)(unsafe.Add(l.planes, 8*j.Planes*cells)), cells)
	l.betas = unsafe.Slice((*float64)(unsafe.Add(l.planes, 8*(j.Planes+1)*cells)), cells)
	l.peak = simd.Matrix(unsafe.Add(l.planes, 8*(j.Planes+2)*cells), wide, 1)
	l.excess = l.peak.From(cells, 0)
	return l
}

// cuts returns an utterance's cuts, of alpha or of beta.
func (j *job) cuts(b int, dir direction) []float64 {
	start := j.layout.Alpha
	if dir == backwards {
		start = j.layout.Beta
	}
	_, cells := j.CutCells()
	return unsafe.Slice((*float64)(j.inState(start+8*b*cells)), cells)
}

// eachInCuts visits the cells of a section that it shares with those before it, or else after it.
// visit gets each one's index in the section's planes and in the utterance's cuts, and its place.
func (j *job) eachInCuts(l *lattice, x backend.Section, after bool, visit func(cell, inCuts, t, u int)) {
	shared, firstT, firstU, row, column := l.given[0], 0, 0, int(x.Row)-1, int(x.Column)-1
	if after {
		shared = l.given[1]
		firstT, firstU, row, column = l.frames-shared.frames, l.width-shared.columns, row+1, column+1
	}
	betweenRows, _ := j.CutCells()
	for i := range shared.frames {
		for u := range l.width {
			visit((firstT+i)*l.width+u, (row*shared.frames+i)*j.Columns+l.firstU+u, firstT+i, u)
		}
	}
	for i := range shared.columns {
		for t := range l.frames {
			visit(t*l.width+firstU+i, betweenRows+(column*shared.columns+i)*j.Frames+l.firstT+t, t, firstU+i)
		}
	}
}

// sectionSteps implements [refine.SectionSteps].
type sectionSteps[T simd.Float] struct {
	*joiner[T]
	wanted  []span // for each frame of the padded batch; after SumSurveys, with its computed columns
	surveys []refine.Survey
	best    []float64 // for each anchor, its alpha + beta
}

func (j *joiner[T]) newSections() *refine.Sections {
	return refine.NewSections(j.Problem, &sectionSteps[T]{joiner: j}, loadedSections)
}

func (j *sectionSteps[T]) Prepare() {
	j.checkInputs(false)
	j.wanted, j.surveys = make([]span, j.Batch*j.Frames), make([]refine.Survey, j.Batch)
	j.best = make([]float64, j.Batch*(j.Frames+j.Columns))
}

func (j *sectionSteps[T]) ClearCuts(evenSettled bool) {
	j.eachLattice(func(_ *worker, l *lattice) {
		if l.stage != settled || evenSettled {
			fill(j.cuts(l.index, forwards), negInf)
			fill(j.cuts(l.index, backwards), negInf)
		}
	})
}

func (j *sectionSteps[T]) Load(sections []backend.Section, how refine.Loading) {
	j.loaded = sections
	j.inSections(func() {
		if how.Exactly {
			j.scoreRows(func(l *lattice, _ int, add func(span)) { add(l.allColumns()) })
			return
		}
		j.eachTile(func(l *lattice, t int, add func(span)) {
			scored := l.allColumns()
			if how.OnlyComputed || l.stage == unscored {
				scored = l.computedIn(t)
				l.removeBounds(t)
			}
			add(scored)
		}, j.boundBlock, func() {})
	})
	j.parallel(2*len(sections), func(w *worker, task int) {
		w.view = j.section(task / 2)
		l, x := &w.view, sections[task/2]
		dir, values, wanted := forwards, l.alpha(), backend.Alpha
		if task%2 == 1 {
			dir, values, wanted = backwards, l.beta(), backend.Beta
		}
		if x.Directions&wanted == 0 {
			return
		}
		cuts, given := j.cuts(l.index, dir), l.given[task%2]
		j.eachInCuts(l, x, dir == backwards, func(cell, inCuts, _, _ int) { values[cell] = cuts[inCuts] })
		if w.sweep(l, dir); !how.WritesCuts {
			return
		}
		j.eachInCuts(l, x, dir == forwards, func(cell, inCuts, t, u int) {
			if dir == backwards {
				t, u = l.frames-1-t, l.width-1-u
			}
			if t >= given.frames && u >= given.columns { // the others are a neighbour's to write
				cuts[inCuts] = values[cell]
			}
		})
		if dir == backwards && x.Row+x.Column == 0 {
			l.total = values[0]
		}
	})
}

// inSections runs do with the loaded sections in the place of the utterances.
func (j *job) inSections(do func()) {
	j.viewsSections = true
	do()
	j.viewsSections = false
}

func (j *sectionSteps[T]) Weigh(sections []backend.Section) []refine.Weight {
	if j.stopped() {
		return nil
	}
	j.loaded = sections
	weights := make([]refine.Weight, len(sections))
	for i, x := range sections {
		l := j.section(i)
		weight := refine.Weight{Section: x, Log: negInf, Frames: l.frameCount, Columns: l.labelCount + 1}
		alpha, beta := j.cuts(l.index, forwards), j.cuts(l.index, backwards)
		j.eachInCuts(&l, x, x.Directions == backend.Beta, func(_, inCuts, _, _ int) { weight.Log = max(weight.Log, alpha[inCuts]+beta[inCuts]) })
		if l.computedCells() > 0 {
			weight.HasComputed = 1
		}
		if x.Row+x.Column == 0 {
			if weight.Log = l.total; l.stage == unscored || l.status == poisoned {
				weight.Log = math.NaN()
			}
		}
		weights[i] = weight
	}
	return weights
}

// eachLoaded visits the loaded sections in turn, since those of one utterance share its record.
func (j *job) eachLoaded(visit func(*lattice)) {
	for i := 0; i < len(j.loaded) && !j.stopped(); i++ {
		l := j.section(i)
		visit(&l)
	}
}

func (j *sectionSteps[T]) SurveyLoaded(thresholds refine.Thresholds, first bool) {
	if first {
		clear(j.wanted)
		j.eachLattice(func(_ *worker, l *lattice) {
			if j.surveys[l.index].Need = refine.Nothing; l.stage == bounded {
				l.leftOutShare = 0
			}
		})
	}
	j.eachLoaded(func(l *lattice) {
		l.leftOutShare += float32(l.leftOut())
		for t := int(l.own[0].from); t < int(l.own[0].to); t++ {
			wanted, old := &j.wanted[l.frame(t)], l.computedIn(t)
			*wanted = wanted.hull(l.likely(t, thresholds.Wanted).shifted(l.firstU))
			if old.hull(l.likely(t, thresholds.Required)) != old {
				j.surveys[l.index].Need = refine.SomeRows
			}
		}
	})
}

func (j *sectionSteps[T]) SumSurveys(leftOut []float32) []refine.Survey {
	j.eachLattice(func(_ *worker, l *lattice) {
		s := &j.surveys[l.index]
		*s = refine.Survey{Frames: int32(l.frames), Columns: int32(l.width), Computed: int32(l.computedCells()), Need: s.Need}
		if l.leftOutShare += leftOut[l.index]; l.status == sound && (l.stage == unscored || l.posteriorStatus() != sound) {
			s.Need = refine.EveryRow
		}
		cells := 0
		for t, old := range l.computed {
			wanted := &j.wanted[l.frame(t)]
			*wanted = wanted.hull(old)
			cells += wanted.len()
		}
		room := j.Frames * j.Sectioning.Band
		if s.Wanted = int32(min(cells, room)); !j.outgrowsPlaces(l) {
			s.Wanted -= s.Computed
		}
		if cells > room && s.Need == refine.SomeRows {
			s.Need = refine.MoreThanFits
		}
	})
	if j.stopped() {
		return nil
	}
	return j.surveys
}

// outgrowsPlaces reports whether a frame wants more columns than it has room for.
func (j *sectionSteps[T]) outgrowsPlaces(l *lattice) bool {
	for t := range l.frames {
		if j.wanted[l.frame(t)].len() > j.places()[l.frame(t)].len() {
			return true
		}
	}
	return false
}

func (j *sectionSteps[T]) ComputeRows(actions []refine.Action, _ []refine.Survey) {
	j.eachLattice(func(_ *worker, l *lattice) {
		switch action := actions[l.index]; {
		case action == refine.Widen && j.outgrowsPlaces(l):
			j.sharePlaces(l, j.wanted[l.frame(0):][:l.frames])
			clear(l.computed)
		case action == refine.SweepExactly:
			clear(l.computed)
		case action == refine.ComputeAll:
			l.status = poisoned
		case action == refine.Settle:
			l.stage = settled
		}
	})
	j.summarizeRows(func(l *lattice, t int, add func(span)) {
		if old := l.computed[t]; actions[l.index] == refine.Widen {
			l.computed[t] = j.wanted[l.frame(t)]
			for _, s := range l.computed[t].without(old) {
				add(s)
			}
		}
	})
}

// summarizeRows computes the whole rows of the cells that list adds, and keeps their summaries.
func (j *joiner[T]) summarizeRows(list func(l *lattice, t int, add func(span))) {
	j.eachTile(list, func(w *worker, block []cell, row int) {
		z := j.project(w, block, j.privateRows(w, row))
		w.runs(block, func(l *lattice, r run, i int) { j.summarize(w, l, r, z.From(i, 0)) })
	}, func() {})
}

// solveRanges runs the first two passes for lattices in sections whose cells the caller has chosen.
func (j *joiner[T]) solveRanges() {
	j.summarizeRows(func(l *lattice, t int, add func(span)) { add(l.computed[t]) })
	j.newSections().SweepComputed()
	j.eachLattice(func(_ *worker, l *lattice) { l.notePathless() })
}

func (j *sectionSteps[T]) FindAnchors(first bool) {
	if first {
		fill(j.best, negInf)
		j.eachLattice(func(_ *worker, l *lattice) { l.diagonalAnchors(j.anchorsOf(l)) })
	}
	j.eachLoaded(func(l *lattice) { l.improveAnchors(j.anchorsOf(l), j.best[j.firstPlane(l):]) })
}

func (j *sectionSteps[T]) MakePlanes(actions []refine.Action, _ []refine.Survey) {
	j.packWeights()
	for b, action := range actions {
		if l := j.lattice(b); action == refine.Tighten {
			j.makePlanes(&l)
		}
	}
}

// storeInputGradients rounds the gradients of the encoder and the predictor, which backward has summed in the place of the planes.
func (j *joiner[T]) storeInputGradients() {
	j.eachLattice(func(w *worker, l *lattice) {
		if _, status := j.gradScale(l); status != sound {
			return
		}
		for t := range l.frames {
			j.store(w, j.out.Encoder, l.frame(t)*j.Hidden, j.planes.row(j.framePlane(l, t), j.Hidden))
		}
		for u := range l.width {
			j.store(w, j.out.Predictor, l.column(u)*j.Hidden, j.planes.row(j.columnPlane(l, u), j.Hidden))
		}
	})
}

// alignSections follows each best path through the sections that it visits.
func (j *joiner[T]) alignSections(out backend.Alignment) {
	w, places := j.pool.workers[0], make([]place, j.Batch)
	j.newSections().AlongPaths(func(_, _ bool) {
		j.eachLoaded(func(l *lattice) { w.followPath(l, &places[l.index], out) })
	})
	j.eachLattice(func(w *worker, l *lattice) { w.finishAlignment(l, places[l.index], out) })
}

// sectionPosteriors writes those of the computed cells, over the zeros that the others keep.
func (j *joiner[T]) sectionPosteriors(blank, label simd.Rows) {
	w, sections := j.pool.workers[0], j.newSections()
	sections.SweepComputed()
	sections.EachComputed(func(bool) {
		j.eachLoaded(func(l *lattice) {
			for t := int(l.own[0].from); t < int(l.own[0].to); t++ {
				s := l.computedIn(t).within(l.own[1])
				for u := int(s.from); u < int(s.to); u += runLength {
					r := run{t, u, min(int(s.to)-u, runLength)}
					w.writeRunPosteriors(l, r, blank, label, l.padded(r))
				}
			}
		})
	})
}

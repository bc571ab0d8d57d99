package refine

import (
	"math"
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
)

// This file chooses the sections that a sweep takes.
//
// A sweep over every section is costly. But its scores are upper bounds, so a section's weight in it is a ceiling
// on the true weight of the paths through that section, for good. Later sweeps leave out the sections whose ceilings
// are negligible beside the total, and the survey counts those ceilings as left out.
//
// Sections are left out in layers, and a layer's ceilings count only the paths that avoid the layers before it.
// Refining lowers the total, which can make a ceiling matter again. Its section then comes back, and so do all later layers.

const (
	// Sections stay in the sweeps until they are this many nats too light to have a wanted cell, which spares
	// a second sweep whenever a round lowers the total by less.
	spareNats = 30
	// Each round lowers the total by less than the one before. This share of the fall so far is taken to be still to come.
	fallToCome = 0.25
	// Speech seldom strays further than this share of its labels from an even pace.
	corridorShare = 0.05
)

// activeSections lists those that the sweeps of the unsettled utterances take.
func (s *Sections) activeSections() []backend.Section {
	return s.choose(func(x backend.Section, state *sectionState) bool {
		return !s.utterances[x.Utterance].settled && state.layer == active
	})
}

// sweepCorridor is the first sweep. Its bounds are too loose to rule anything out, and it only guides the first anchors.
// So it keeps to a corridor along the diagonal, and the other sections become a layer with no ceiling, which the next sweep brings back.
func (s *Sections) sweepCorridor() {
	inCorridor := func(x backend.Section, _ *sectionState) bool {
		u := &s.utterances[x.Utterance]
		reach := 1 + int32(corridorShare*float64(u.columns))
		return x.Row*u.columns/u.rows-reach <= x.Column && x.Column <= (x.Row+1)*u.columns/u.rows+reach
	}
	s.sweep(s.choose(inCorridor), Loading{}, false)
	layer := s.newLayer()
	for x, state := range s.all {
		if !inCorridor(x, state) {
			*state = sectionState{weight: math.Inf(1), layer: layer}
		}
	}
	// An utterance with a path gets planes next. One with none would be settled, so it needs the whole sweep now.
	if slices.ContainsFunc(s.utterances, func(u utteranceState) bool { return u.rows > 0 && u.total < -backend.MaxCost }) {
		s.sweepEnough()
	} else {
		s.leaveOutNegligible()
	}
}

// sweepEnough sweeps with bounds until no section that is left out could have a wanted cell, and then leaves out more.
func (s *Sections) sweepEnough() {
	// The first sweep finds how far the total has fallen, and the second takes what that brings back. If more are needed, pruning was a bad guess.
	for n, grown := 0, true; grown; n++ {
		s.sweep(s.activeSections(), Loading{}, n < 2)
		grown = s.bringBack()
	}
	s.leaveOutNegligible()
}

func (s *Sections) leaveOutNegligible() {
	layer := s.newLayer()
	for x, state := range s.all {
		if u := &s.utterances[x.Utterance]; !u.settled && state.layer == active && !isOrigin(x) && !(state.weight >= s.negligible(u.lowestTotal())) {
			state.layer = layer
		}
	}
}

// negligible is the weight below which a section is left out, given the total.
func (s *Sections) negligible(total float64) float64 {
	return total + s.wanted - s.p.Sectioning.LogVisits() - spareNats
}

// newLayer returns the number of a new layer, and notes the totals for it.
func (s *Sections) newLayer() int {
	s.layers++
	for b := range s.utterances {
		u := &s.utterances[b]
		u.totalAtLayer = append(u.totalAtLayer, u.total)
	}
	return s.layers
}

// bringBack returns to the sweeps the sections whose ceilings now matter, and reports whether there are any.
func (s *Sections) bringBack() (grown bool) {
	oldest := slices.Repeat([]int{math.MaxInt}, s.p.Batch)
	for x, state := range s.all {
		if u := &s.utterances[x.Utterance]; !u.settled && state.layer != active && s.share(state.weight, u.lowestTotal()) >= s.wanted {
			oldest[x.Utterance], grown = min(oldest[x.Utterance], state.layer), true
		}
	}
	for x, state := range s.all {
		u, layer := &s.utterances[x.Utterance], oldest[x.Utterance]
		if state.layer > layer || state.layer == layer && !(state.weight < s.negligible(foresee(u.totalAtLayer[layer-1], u.lowestTotal()))) {
			state.layer = active
		}
	}
	return grown
}

// foresee guesses where a total will end, from where it has been and where it is.
func foresee(before, now float64) float64 { return now - fallToCome*max(before-now, 0) }

// sweep runs the lattice pass over some sections, and weighs them. Those on an anti-diagonal of the grid are independent,
// so they are loaded together, as a wave. Alpha's waves start at the first corner while beta's start at the last.
//
// Once the two have met, a section can be weighed before it is loaded. With prune, the light ones then become a layer, and are
// not loaded again. That halves a wide sweep.
func (s *Sections) sweep(sections []backend.Section, how Loading, prune bool) {
	s.steps.ClearCuts(how.OnlyComputed)
	waves := make([][]backend.Section, s.rows+s.columns-1)
	for _, x := range sections {
		forwards := int(x.Row + x.Column)
		x.Directions = backend.Alpha
		waves[forwards] = append(waves[forwards], x)
		backwards := s.lastWave(x.Utterance) - forwards
		x.Directions = backend.Beta
		waves[backwards] = append(waves[backwards], x)
	}
	pruning := pruning{Sections: s, heaviest: slices.Repeat([]float64{math.Inf(-1)}, s.p.Batch)}
	how.WritesCuts = true
	for i, wave := range waves {
		if prune {
			wave = pruning.heavy(wave, i)
		}
		for some := range slices.Chunk(wave, s.capacity) {
			s.steps.Load(some, how)
		}
	}
	s.weigh(sections)
	pruning.finish()
}

func (s *Sections) lastWave(b int32) int {
	return int(s.utterances[b].rows+s.utterances[b].columns) - 2
}

// A pruning is the choices of one sweep.
type pruning struct {
	*Sections
	heaviest []float64 // each utterance's largest weight so far, which is at most its total
	pruned   []backend.Section
}

// limit is the weight below which an utterance's sections are pruned.
func (p *pruning) limit(b int32) float64 {
	u := &p.utterances[b]
	if p.exactly {
		return p.negligible(min(p.heaviest[b], u.floor))
	}
	return p.negligible(foresee(u.totalAtLayer[0], p.heaviest[b]))
}

// heavy returns the sections of a wave that must be loaded.
func (p *pruning) heavy(wave []backend.Section, step int) (kept []backend.Section) {
	var known []backend.Section // the other direction has been through these
	for _, x := range wave {
		if 2*step > p.lastWave(x.Utterance) && !isOrigin(x) {
			known = append(known, x)
		} else {
			kept = append(kept, x)
		}
	}
	weights := p.steps.Weigh(known)
	for _, w := range weights {
		p.heaviest[w.Section.Utterance] = max(p.heaviest[w.Section.Utterance], w.Log)
	}
	for _, w := range weights {
		if w.Log < p.limit(w.Section.Utterance) {
			p.pruned = append(p.pruned, w.Section)
		} else {
			kept = append(kept, w.Section)
		}
	}
	return kept
}

// finish makes a layer of the pruned sections. A path through several has counted in the weight of
// only the first that the sweep met. So they share one ceiling, with which all come back or none does.
func (p *pruning) finish() {
	if len(p.pruned) == 0 {
		return
	}
	ceilings := make([]float64, p.p.Batch)
	for b := range ceilings {
		ceilings[b] = p.limit(int32(b))
	}
	layer := p.newLayer()
	for _, x := range p.pruned {
		*p.state(x) = sectionState{weight: ceilings[x.Utterance], layer: layer}
	}
}

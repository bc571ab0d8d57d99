package refine

import (
	"math"
	"slices"

	"github.com/gornnt/rnnt/internal/backend"
)

// SectionSteps are what a backend does for lattices in sections, of which it holds a few at a time.
// After an error they do nothing, and those that return a slice return nil.
type SectionSteps interface {
	// Prepare looks for weights that could put NaN or +Inf in a row.
	Prepare()
	// ClearCuts sets alpha and beta to -Inf in the cuts of the utterances that are not settled, or else of all.
	ClearCuts(evenSettled bool)
	// Load scores some sections, and runs the lattice pass in them. They replace those that were loaded.
	Load([]backend.Section, Loading)
	// Weigh describes some sections, from the cuts.
	Weigh([]backend.Section) []Weight
	// SurveyLoaded and FindAnchors take in the loaded sections, which share no row or column. With first, they start anew.
	SurveyLoaded(thresholds Thresholds, first bool)
	FindAnchors(first bool)
	// SumSurveys ends a survey. leftOut limits each utterance's occupancy in the sections that were not loaded for it.
	SumSurveys(leftOut []float32) []Survey
	// ComputeRows takes the actions, but only notes which utterances are to be tightened. Every
	// row is too many, so ComputeAll makes the cost NaN. It is asked for only if an input is not finite.
	ComputeRows([]Action, []Survey)
	// MakePlanes gives those utterances one more set of tangent planes, at the anchors that were found. Later loads use every set.
	MakePlanes([]Action, []Survey)
}

// Loading says how sections are loaded.
type Loading struct {
	WritesCuts   bool // alpha and beta go to the cuts, and beta at the origin to the utterance's total
	OnlyComputed bool // the cells that have only bounds have no arcs
	Exactly      bool // every cell gets its row, which is not kept
}

// A Weight describes a section. The kernels write this same layout.
type Weight struct {
	Section backend.Section
	// Log is the largest alpha + beta on the edges by which paths enter, or by which they leave if the section's
	// direction is Beta alone. For an utterance's first section it is the total, or NaN.
	Log             float64
	Frames, Columns int32 // of the utterance; 0 if it has a fault, or the state is stale
	HasComputed     int32 // whether any of its cells has its row
	_               int32
}

// Sections implements [Steps] for lattices in sections. sweep.go chooses which of them are loaded.
type Sections struct {
	p        *backend.Problem
	steps    SectionSteps
	capacity int // the sections that can be loaded at once

	rows, columns int // in the padded grid
	states        []sectionState
	utterances    []utteranceState
	layers        int
	exactly       bool    // the last sweep and the surveys compute every row of what they load
	hasExactCuts  bool    // and have done so, so that no score can change
	wanted        float64 // the latest Thresholds.Wanted
}

type sectionState struct {
	weight      float64 // in the latest sweep that took it
	layer       int     // with which it was left out of the sweeps, from 1, or else active
	hasComputed bool
}

const active = 0

type utteranceState struct {
	rows, columns int32     // of its sections
	total         float64   // in the latest sweep
	totalAtLayer  []float64 // when each layer was left out
	floor         float64   // what the true total is known to reach, or +Inf
	settled       bool
}

// lowestTotal is what a section's weight must be negligible beside.
func (u *utteranceState) lowestTotal() float64 { return min(u.total, u.floor) }

func (u *utteranceState) hasOccupancies() bool {
	return -backend.MaxCost <= u.total && u.total <= backend.MaxTotal
}

// NewSections returns the Steps of a backend that can load capacity sections at once.
func NewSections(p *backend.Problem, steps SectionSteps, capacity int) *Sections {
	s := &Sections{p: p, steps: steps, capacity: capacity}
	s.rows, s.columns = p.SectionGrid()
	return s
}

// Bound implements [Steps]. Bounds are made anew whenever a section is loaded.
func (s *Sections) Bound(bool) {
	s.steps.Prepare()
	s.readLengths()
}

// readLengths starts with every section active.
func (s *Sections) readLengths() {
	s.states, s.utterances = make([]sectionState, s.p.Batch*s.rows*s.columns), make([]utteranceState, s.p.Batch)
	origins := make([]backend.Section, s.p.Batch)
	for b := range origins {
		origins[b].Utterance = int32(b)
	}
	for b, w := range s.steps.Weigh(origins) {
		u, cut := &s.utterances[b], s.p.Sectioning
		if u.total, u.floor = w.Log, math.Inf(1); w.Frames > 0 {
			u.rows, u.columns = int32(cut.FrameAxis(int(w.Frames)).Count()), int32(cut.ColumnAxis(int(w.Columns)).Count())
		}
	}
}

// Sweep implements [Steps]. No utterance gets all its rows, so there is nothing left to do.
func (s *Sections) Sweep() {}

func isOrigin(x backend.Section) bool { return x.Row+x.Column == 0 }

func (s *Sections) state(x backend.Section) *sectionState {
	return &s.states[(int(x.Utterance)*s.rows+int(x.Row))*s.columns+int(x.Column)]
}

// all yields the sections of the valid cells, row by row.
func (s *Sections) all(yield func(backend.Section, *sectionState) bool) {
	for b, u := range s.utterances {
		for i := range u.rows * u.columns {
			x := backend.Section{Utterance: int32(b), Row: i / u.columns, Column: i % u.columns, Directions: backend.Alpha | backend.Beta}
			if !yield(x, s.state(x)) {
				return
			}
		}
	}
}

func (s *Sections) choose(wanted func(backend.Section, *sectionState) bool) (chosen []backend.Section) {
	for x, state := range s.all {
		if wanted(x, state) {
			chosen = append(chosen, x)
		}
	}
	return chosen
}

func (s *Sections) weigh(sections []backend.Section) {
	for _, w := range s.steps.Weigh(sections) {
		state := s.state(w.Section)
		if state.weight, state.hasComputed = w.Log, w.HasComputed != 0; isOrigin(w.Section) {
			s.utterances[w.Section.Utterance].total = w.Log
		}
	}
}

// share turns a section's weight into a limit on the summed occupancy of its cells, as a logarithm.
func (s *Sections) share(weight, total float64) float64 {
	return weight + s.p.Sectioning.LogVisits() - total
}

// isVisited reports whether a section may have a wanted cell.
func (s *Sections) isVisited(x backend.Section, state *sectionState) bool {
	u := &s.utterances[x.Utterance]
	return u.hasOccupancies() && state.layer == active && s.share(state.weight, u.total) >= s.wanted
}

// sweepExactly computes every row of the sections that it takes, which is dear. So it first learns a floor under the
// total from the few that are active, and then lets bounds rule out all that cannot matter beside that floor.
func (s *Sections) sweepExactly() {
	s.sweep(s.activeSections(), Loading{Exactly: true}, true)
	for b := range s.utterances {
		s.utterances[b].floor = s.utterances[b].total
	}
	s.sweepEnough()
	s.sweep(s.activeSections(), Loading{Exactly: true}, true)
	for s.bringBack() {
		s.sweep(s.activeSections(), Loading{Exactly: true}, false)
	}
	s.hasExactCuts = true
}

// Survey implements [Steps].
func (s *Sections) Survey(thresholds Thresholds) []Survey {
	switch s.wanted = thresholds.Wanted; {
	case s.layers == 0:
		s.sweepCorridor()
	case !s.exactly:
		s.sweepEnough()
	case !s.hasExactCuts:
		s.sweepExactly()
	}
	leftOut := make([]float32, s.p.Batch)
	visited := s.choose(func(x backend.Section, state *sectionState) bool {
		switch u := &s.utterances[x.Utterance]; {
		case u.settled || !u.hasOccupancies():
		case s.isVisited(x, state):
			return true
		default:
			leftOut[x.Utterance] += float32(math.Exp(s.share(state.weight, u.total)))
		}
		return false
	})
	s.eachGroup(visited, false, func(first bool) { s.steps.SurveyLoaded(thresholds, first) })
	return s.steps.SumSurveys(leftOut)
}

// Apply implements [Steps].
func (s *Sections) Apply(actions []Action, surveys []Survey) {
	for b, action := range actions {
		s.utterances[b].settled = action == Settle || action == ComputeAll
	}
	s.exactly = s.exactly || slices.Contains(actions, SweepExactly)
	if s.exactly || !slices.Contains(actions, Tighten) {
		s.steps.ComputeRows(actions, surveys)
		return
	}
	visited := s.choose(func(x backend.Section, state *sectionState) bool {
		return actions[x.Utterance] == Tighten && s.isVisited(x, state)
	})
	s.steps.ComputeRows(actions, surveys)
	s.eachGroup(visited, false, s.steps.FindAnchors)
	s.steps.MakePlanes(actions, surveys)
}

// eachGroup loads the sections in groups that share no row or column, so that no two write to the same frame's or column's
// results. It calls visit after each load, and at least once.
func (s *Sections) eachGroup(sections []backend.Section, onlyComputed bool, visit func(first bool)) {
	type line struct{ utterance, row, column int32 }
	for first := true; first || len(sections) > 0; first = false {
		var group []backend.Section
		taken := map[line]bool{}
		sections = slices.DeleteFunc(sections, func(x backend.Section) bool {
			row, column := line{x.Utterance, x.Row, -1}, line{x.Utterance, -1, x.Column}
			if len(group) == s.capacity || taken[row] || taken[column] {
				return false
			}
			group, taken[row], taken[column] = append(group, x), true, true
			return true
		})
		s.steps.Load(group, Loading{OnlyComputed: onlyComputed, Exactly: s.exactly && !onlyComputed})
		visit(first)
	}
}

// computed lists the sections that have computed cells, row by row.
func (s *Sections) computed() []backend.Section {
	s.readLengths()
	s.weigh(s.choose(func(backend.Section, *sectionState) bool { return true }))
	return s.choose(func(x backend.Section, state *sectionState) bool {
		return s.utterances[x.Utterance].hasOccupancies() && (state.hasComputed || isOrigin(x))
	})
}

// SweepComputed runs the lattice pass over the paths that keep to computed cells.
func (s *Sections) SweepComputed() { s.sweep(s.computed(), Loading{OnlyComputed: true}, false) }

// EachComputed loads the computed cells, in groups of sections that share no row or column.
// It calls visit after each load, and at least once.
func (s *Sections) EachComputed(visit func(first bool)) { s.eachGroup(s.computed(), true, visit) }

// AlongPaths loads the computed cells in an order in which any path meets them. It calls visit after each load, and at least once.
func (s *Sections) AlongPaths(visit func(first, last bool)) {
	sections := s.computed()
	for first := true; first || len(sections) > 0; first = false {
		n := min(len(sections), s.capacity)
		s.steps.Load(sections[:n], Loading{OnlyComputed: true})
		sections = sections[n:]
		visit(first, len(sections) == 0)
	}
}

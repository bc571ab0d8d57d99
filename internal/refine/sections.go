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
	// Weigh describes every section of the padded batch, utterance by utterance and row by row.
	Weigh() []Weight
	// SurveyLoaded and FindAnchors take in the loaded sections, which share no row or column. With first, they start anew.
	SurveyLoaded(thresholds Thresholds, first bool)
	FindAnchors(first bool)
	// SumSurveys ends a survey. leftOut limits each utterance's occupancy in the sections that were not loaded for it.
	SumSurveys(leftOut []float32) []Survey
	// ComputeRows takes the actions, but only notes which utterances are to be tightened. Every
	// row is too many, so ComputeAll makes the cost NaN. It is asked for only if an input is not finite.
	ComputeRows([]Action, []Survey)
	// MakePlanes makes those utterances' tangent planes at the anchors that were found. Later loads use them.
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
	// Log is the largest alpha + beta on the edges by which paths enter. For an utterance's first section it is the total, or NaN.
	Log             float64
	Frames, Columns int32 // of the utterance; 0 if it has a fault, or the state is stale
	HasComputed     int32 // whether any of its cells has its row
	_               int32
}

// Sections implements [Steps] for lattices in sections.
//
// A sweep over every section is costly. But its scores are upper bounds, so a section's weight in it limits the true
// weight of all paths through that section, for good. Later sweeps leave out the sections in which that ceiling is
// negligible beside the total, and the survey counts it as left out.
type Sections struct {
	p        *backend.Problem
	steps    SectionSteps
	capacity int // the sections that can be loaded at once

	rows, columns int       // in the padded grid
	weights       []Weight  // after the latest sweep
	ceilings      []float64 // each section's lowest weight in a sweep over every section
	swept         []bool    // whether sweeps include the section
	settled       []bool    // for each utterance
	exactly       bool      // sweeps and surveys compute every row of what they load
	hasExactCuts  bool      // and have done so, so that no score can change
	wanted        float64   // the latest Thresholds.Wanted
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
	s.weights = s.steps.Weigh() // for the lengths
	s.ceilings, s.swept = slices.Repeat([]float64{math.Inf(1)}, len(s.weights)), slices.Repeat([]bool{true}, len(s.weights))
	s.settled = make([]bool, s.p.Batch)
}

// Sweep implements [Steps]. No utterance gets all its rows, so there is nothing left to do.
func (s *Sections) Sweep() {}

func (s *Sections) index(x backend.Section) int {
	return (int(x.Utterance)*s.rows+int(x.Row))*s.columns + int(x.Column)
}

// origin describes an utterance's first section.
func (s *Sections) origin(b int32) Weight { return s.weights[s.index(backend.Section{Utterance: b})] }

func (s *Sections) grid(b int32) (rows, columns int32) {
	w := s.origin(b)
	if w.Frames == 0 {
		return 0, 0
	}
	return int32(s.p.Sectioning.FrameAxis(int(w.Frames)).Count()), int32(s.p.Sectioning.ColumnAxis(int(w.Columns)).Count())
}

// all yields the sections of the valid cells, with their indices.
func (s *Sections) all(yield func(int, backend.Section) bool) {
	for b := int32(0); s.weights != nil && int(b) < s.p.Batch; b++ {
		rows, columns := s.grid(b)
		for i := range rows * columns {
			x := backend.Section{Utterance: b, Row: i / columns, Column: i % columns, Directions: backend.Alpha | backend.Beta}
			if !yield(s.index(x), x) {
				return
			}
		}
	}
}

func (s *Sections) choose(wanted func(int, backend.Section) bool) (chosen []backend.Section) {
	for i, x := range s.all {
		if wanted(i, x) {
			chosen = append(chosen, x)
		}
	}
	return chosen
}

func (s *Sections) hasOccupancies(x backend.Section) bool {
	total := s.origin(x.Utterance).Log
	return -backend.MaxCost <= total && total <= backend.MaxTotal
}

// share turns a section's weight into a limit on the summed occupancy of its cells, as a logarithm.
func (s *Sections) share(x backend.Section, weight float64) float64 {
	return weight + s.p.Sectioning.LogVisits() - s.origin(x.Utterance).Log
}

// isVisited reports whether a section may have a wanted cell.
func (s *Sections) isVisited(i int, x backend.Section) bool {
	return s.hasOccupancies(x) && s.share(x, s.weights[i].Log) >= s.wanted
}

// sweep runs the lattice pass over some sections. Those on an anti-diagonal of the grid are independent, so they are
// loaded together, as a wave. Alpha's waves start at the first corner while beta's start at the last.
func (s *Sections) sweep(sections []backend.Section, onlyComputed bool) {
	s.steps.ClearCuts(onlyComputed)
	waves := make([][]backend.Section, s.rows+s.columns-1)
	for _, x := range sections {
		rows, columns := s.grid(x.Utterance)
		forwards, backwards := x.Row+x.Column, rows+columns-2-x.Row-x.Column
		x.Directions = backend.Alpha
		waves[forwards] = append(waves[forwards], x)
		x.Directions = backend.Beta
		waves[backwards] = append(waves[backwards], x)
	}
	for _, wave := range waves {
		for some := range slices.Chunk(wave, s.capacity) {
			s.steps.Load(some, Loading{WritesCuts: true, OnlyComputed: onlyComputed, Exactly: s.exactly && !onlyComputed})
		}
	}
	s.weights = s.steps.Weigh()
}

// sweepEnough sweeps until no section that is left out could have a wanted cell.
func (s *Sections) sweepEnough() {
	for grown := true; grown; {
		// A sweep over most of an utterance's sections may as well take all, and lower their ceilings.
		balance := make([]int, s.p.Batch)
		for i, x := range s.all {
			if balance[x.Utterance]--; s.swept[i] && !s.exactly {
				balance[x.Utterance] += 2
			}
		}
		s.sweep(s.choose(func(i int, x backend.Section) bool {
			return !s.settled[x.Utterance] && (s.swept[i] || balance[x.Utterance] > 0)
		}), false)

		grown = false
		for i, x := range s.all {
			switch {
			case s.settled[x.Utterance]:
			case balance[x.Utterance] > 0:
				s.ceilings[i], s.swept[i] = min(s.ceilings[i], s.weights[i].Log), x.Row+x.Column == 0 || s.isVisited(i, x)
			case !s.swept[i] && s.share(x, s.ceilings[i]) >= s.wanted: // the total has fallen that far
				s.swept[i], grown = true, true
			}
		}
	}
}

// Survey implements [Steps].
func (s *Sections) Survey(thresholds Thresholds) []Survey {
	s.wanted = thresholds.Wanted
	if !s.hasExactCuts {
		s.sweepEnough()
		s.hasExactCuts = s.exactly
	}
	leftOut := make([]float32, s.p.Batch)
	visited := s.choose(func(i int, x backend.Section) bool {
		switch {
		case s.settled[x.Utterance] || !s.hasOccupancies(x):
		case !s.swept[i]:
			leftOut[x.Utterance] += float32(math.Exp(s.share(x, s.ceilings[i])))
		case !s.isVisited(i, x):
			leftOut[x.Utterance] += float32(math.Exp(s.share(x, s.weights[i].Log)))
		default:
			return true
		}
		return false
	})
	s.eachGroup(visited, false, func(first bool) { s.steps.SurveyLoaded(thresholds, first) })
	return s.steps.SumSurveys(leftOut)
}

// Apply implements [Steps].
func (s *Sections) Apply(actions []Action, surveys []Survey) {
	for b, action := range actions {
		s.settled[b] = action == Settle || action == ComputeAll
	}
	if slices.Contains(actions, SweepExactly) {
		s.exactly, actions = true, slices.Clone(actions)
		for b, action := range actions {
			if action == SweepExactly {
				actions[b] = Tighten // which computes no row
			}
		}
	}
	if s.exactly || !slices.Contains(actions, Tighten) {
		s.steps.ComputeRows(actions, surveys)
		return
	}
	visited := s.choose(func(i int, x backend.Section) bool { return actions[x.Utterance] == Tighten && s.isVisited(i, x) })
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
	s.weights = s.steps.Weigh()
	return s.choose(func(i int, x backend.Section) bool {
		return s.hasOccupancies(x) && (s.weights[i].HasComputed != 0 || x.Row+x.Column == 0)
	})
}

// RemoveBounds runs the lattice pass again, over the paths that keep to computed cells.
func (s *Sections) RemoveBounds() { s.sweep(s.computed(), true) }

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

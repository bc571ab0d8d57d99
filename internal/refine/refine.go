// Package refine decides which cells of a joiner's lattice get their whole row of logits. It is the one policy
// of every backend, written over steps that each backend supplies. docs/internals/bounds.md has the method.
//
// Every cell starts with upper bounds for scores. A round runs the lattice, and then, for each utterance, computes
// the rows of the cells that paths are likely to visit, or tightens the bounds with tangent planes, or gives up and
// computes every row. No decision here can make a result wrong: an utterance is settled only when the survey of its
// final scores finds no cell above the threshold. Threads and tiles change no decision.
package refine

import (
	"math"

	"github.com/gornnt/rnnt/internal/backend"
)

// Steps are what a backend does for the policy. After an error they do nothing, and Survey returns nil.
type Steps interface {
	// Bound gives the cells their bounds from two logits. With probe, it leaves out the utterances on which the model
	// looks untrained. It always leaves out those with an input that could put NaN or +Inf in a row.
	Bound(probe bool)
	// Survey runs the lattice pass of the utterances that are not settled, and describes each utterance.
	Survey(Thresholds) []Survey
	// Apply takes an action for each utterance, given the latest surveys.
	Apply([]Action, []Survey)
	// Sweep runs the last lattice pass, when the utterances that are not settled have all their rows.
	Sweep()
}

// Thresholds are logarithms of occupancies. A cell that reaches Required must be computed. Those that reach
// Wanted are computed along with it, since they are the likeliest to need another round.
type Thresholds struct{ Required, Wanted float64 }

// A Survey describes an utterance after a lattice pass. The kernels write this same layout.
type Survey struct {
	Frames, Columns int32
	Computed        int32 // the cells that have their rows
	Wanted          int32 // the cells that Widen would add
	Need            Need
}

// Need says why an utterance is not finished.
type Need int32

// The needs.
const (
	Nothing      Need = iota
	SomeRows          // a cell that has only bounds reaches the required occupancy
	EveryRow          // it has no bounds, or its occupancies are lost to rounding
	MoreThanFits      // SomeRows, but a lattice in sections wants more cells than State has room for
)

// An Action is what a round does to an utterance.
type Action uint8

// The actions.
const (
	// Settle leaves alpha and beta as they are, for good.
	Settle Action = iota
	// Widen extends each frame's computed columns over the wanted cells, and computes the new rows.
	Widen
	// Tighten bounds the cells again, with the tangent planes at the most occupied cell of each frame and column.
	// A cell keeps the bounds from earlier planes where those are lower.
	Tighten
	// ComputeAll computes every row that is left.
	ComputeAll
	// SweepExactly takes its place in sections, which have no room for every row. It forgets the rows that loose bounds
	// have asked for. From then on the sections compute the rows of whatever they load, and keep only those that Widen asks for.
	SweepExactly
)

// Hardware has the only numbers in which the backends differ.
type Hardware struct {
	// BoundTokens is what it costs to bound a cell and sweep over it, as the length of a row that costs as much.
	BoundTokens float64
	// Margin is how far below the required occupancy a round goes, in nats. Refining lowers the total, which lifts
	// the other cells' occupancies, so a margin spends rows to save rounds.
	Margin float64
}

const (
	// With fewer tokens than this, a whole row costs little more than its bound.
	minTokens = 64
	// An utterance gets all its rows once a round would take it to this share of them, or after this many rounds.
	maxShare, maxRounds = 0.75, 16
)

// Applies reports whether a call may leave cells with bounds.
func Applies(p *backend.Problem) bool {
	return p.Joiner.RefineAbove > 0 && (p.Tokens >= minTokens || p.Sectioned()) && p.Layout != backend.Ranged
}

// MaxPlaneSets is the most tangent planes that each frame and each column gets.
const MaxPlaneSets = 4

// PlaneSets is how many sets of tangent planes a call needs room for. A stored lattice keeps only the bounds that they give.
func PlaneSets(p *backend.Problem) int {
	if p.Sectioned() && Applies(p) {
		return MaxPlaneSets
	}
	return 1
}

// ErrorBound limits how far the cost is below the true one, given the summed occupancy of the cells that have only
// bounds. The lattice's total is at least the true total, and the paths that avoid those cells carry the rest of it.
func ErrorBound(leftOut float64) float64 { return -math.Log1p(-min(leftOut, 1)) }

// A Policy is the decisions for one call.
type Policy struct {
	*backend.Problem
	Hardware
	backend.Testing
	Viterbi bool // paths combine by a maximum
}

// Run takes a joiner through the first two passes.
func (p Policy) Run(steps Steps) error {
	thresholds := p.thresholds()
	histories, actions := make([]history, p.Batch), make([]Action, p.Batch)
	steps.Bound(p.Probes())
	for {
		surveys, anyOpen, anyWork := steps.Survey(thresholds), false, false
		for b, s := range surveys {
			actions[b] = p.decide(s, &histories[b])
			if s.Need == MoreThanFits && actions[b] == Widen {
				return backend.Invalidf("the paths of utterance %d spread over more than %d labels at an average frame, which is the limit in a lattice this long: "+
					"check that the transcript belongs to the audio, or split them. A skip_threshold of 0 stores and computes every cell", b, p.Sectioning.Band)
			}
			if actions[b] == SweepExactly { // no score will change again, so a margin would only take room
				thresholds.Wanted = thresholds.Required
			}
			anyOpen = anyOpen || actions[b] != Settle && actions[b] != ComputeAll
			anyWork = anyWork || actions[b] != Settle
		}
		if !anyWork {
			return nil
		}
		widenings, rows := planUnattended(steps, actions, surveys, histories)
		steps.Apply(actions, surveys)
		if widenings > 0 {
			runUnattended(steps.(Unattended), thresholds, widenings, rows)
		}
		if widenings > 0 || !anyOpen {
			steps.Sweep()
			return nil
		}
	}
}

// A history is what has been done to an utterance.
type history struct {
	tightenings   int
	widenings     int // in sections, since the last tightening
	sweepsExactly bool
}

func (p Policy) thresholds() Thresholds {
	t := Thresholds{Required: math.Log(p.Joiner.RefineAbove)}
	if p.Viterbi {
		// An occupancy is then the best path through the cell over the best path of all.
		// Only 1 matters, and the rest is room for rounding.
		t.Required = math.Log(0.5)
	}
	t.Wanted = min(t.Required, math.Log(p.Joiner.RefineAbove)) - p.Margin
	return t
}

func (p Policy) decide(s Survey, h *history) Action {
	cells, computed, wanted := float64(s.Frames)*float64(s.Columns), float64(s.Computed), float64(s.Wanted)
	switch {
	case s.Need == Nothing:
		return Settle
	case s.Need == EveryRow:
		return ComputeAll
	case p.tighteningPays(s, h):
		if h.tightenings++; p.Sectioned() {
			h.widenings = 0
		}
		return Tighten
	case (s.Need == MoreThanFits || p.ForceExactSweeps) && !h.sweepsExactly:
		h.sweepsExactly = true
		return SweepExactly
	case !p.Sectioned() && (computed+wanted > maxShare*cells || h.widenings == maxRounds):
		return ComputeAll
	}
	h.widenings++
	return Widen
}

// tighteningPays reports whether tangent planes are likely to save more rows than they cost.
func (p Policy) tighteningPays(s Survey, h *history) bool {
	cost := p.tighteningCost(int(s.Frames), int(s.Columns))
	left, wanted := float64(s.Frames)*float64(s.Columns)-float64(s.Computed), float64(s.Wanted)
	switch {
	case p.Sectioned():
		// In a long lattice the looseness of each cell adds up, so planes always come first. It keeps every set
		// of them, and so gets another whenever the paths escape to cells that those before have left loose.
		escaped := wanted > 2*cost || h.widenings >= 3 || s.Need == MoreThanFits || p.ForcePlanes
		return h.tightenings == 0 || escaped && h.tightenings < MaxPlaneSets && !h.sweepsExactly
	case h.widenings == 0:
		// The first band is so wide that halving it would pay.
		return h.tightenings == 0 && (p.ForcePlanes || wanted > 2*cost)
	case p.ForceBounds:
		cost = 0
	}
	if h.tightenings > 0 {
		// Over minutes of a noisy transcript, one set of planes is loose enough for the paths to escape to a distant alignment.
		return h.tightenings < MaxPlaneSets && wanted > max(float64(s.Computed), 2*cost)
	}
	// The rows just computed scored so far below their bounds that the paths have escaped to other loose cells.
	// They would go on doing so, until they had been through most of the lattice.
	escaped := wanted > max(float64(s.Computed)/4, cost/2) || h.widenings >= 3
	return escaped && left > 4*cost
}

// tighteningCost is in rows. An anchor takes two GEMMs and a softmax, and a bound with planes takes two more dot products.
func (p Policy) tighteningCost(frames, columns int) float64 {
	lines, bounds := float64(frames+columns), float64(frames)*float64(columns)
	if p.Sectioned() { // a round loads the sections along the band twice or more
		bounds = 2 * lines * float64(p.Sectioning.Size)
	}
	return 2.5*lines + 1.5*bounds*p.BoundTokens/float64(p.Vocab)
}

// Probes reports whether an utterance on which the model looks untrained does without bounds. It does unless the lattice is
// so large, and a row so long, that tangent planes pay even then. The paths of such a model are random walks
// between the corners, and the band that matters is about six times their deviation to each side.
func (p Policy) Probes() bool {
	frames, columns := float64(p.Frames), float64(p.Columns)
	band := 6 * math.Sqrt(columns*(frames+columns)/frames)
	return !p.ForcePlanes && !p.Sectioned() && frames*(columns-band) < 4*p.tighteningCost(p.Frames, p.Columns)
}

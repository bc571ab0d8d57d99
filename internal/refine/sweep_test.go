package refine

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/gornnt/rnnt/internal/backend"
)

const side = 9

// A grid has a number for each section.
type grid [side][side]float64

func (g *grid) at(row, column int32) float64 {
	if min(row, column) < 0 || max(row, column) >= side {
		return math.Inf(-1)
	}
	return g[row][column]
}

func logAdd(x, y float64) float64 {
	if math.IsInf(x, -1) {
		return y
	}
	return max(x, y) + math.Log1p(math.Exp(-math.Abs(x-y)))
}

// A coarseLattice has one score for each section, from which a path goes right or down.
// So the test can afford to know the weight of the paths that a survey has missed.
type coarseLattice struct {
	SectionSteps
	bounds, exact grid
	alpha, beta   grid // both include the section's own score
	loaded        []backend.Section
	surveyed      [side][side]bool
	leftOut       float64
}

func (l *coarseLattice) before(x backend.Section) float64 {
	if isOrigin(x) {
		return 0
	}
	return logAdd(l.alpha.at(x.Row-1, x.Column), l.alpha.at(x.Row, x.Column-1))
}

func (l *coarseLattice) after(x backend.Section) float64 {
	if x.Row+x.Column == 2*(side-1) {
		return 0
	}
	return logAdd(l.beta.at(x.Row+1, x.Column), l.beta.at(x.Row, x.Column+1))
}

func (l *coarseLattice) Prepare()                       {}
func (l *coarseLattice) ComputeRows([]Action, []Survey) {}

func (l *coarseLattice) ClearCuts(bool) {
	for i := range side * side {
		l.alpha[i/side][i%side], l.beta[i/side][i%side] = math.Inf(-1), math.Inf(-1)
	}
}

func (l *coarseLattice) Load(sections []backend.Section, how Loading) {
	l.loaded = sections
	for _, x := range sections {
		score := l.bounds[x.Row][x.Column]
		if how.Exactly {
			score = l.exact[x.Row][x.Column]
		}
		switch {
		case !how.WritesCuts:
		case x.Directions == backend.Alpha:
			l.alpha[x.Row][x.Column] = l.before(x) + score
		default:
			l.beta[x.Row][x.Column] = score + l.after(x)
		}
	}
}

func (l *coarseLattice) Weigh(sections []backend.Section) (weights []Weight) {
	for _, x := range sections {
		w := Weight{Section: x, Log: l.before(x) + l.beta[x.Row][x.Column], Frames: 3*side + 1, Columns: 3*side + 1}
		if x.Directions == backend.Beta {
			w.Log = l.alpha[x.Row][x.Column] + l.after(x)
		}
		weights = append(weights, w)
	}
	return weights
}

func (l *coarseLattice) SurveyLoaded(_ Thresholds, first bool) {
	if first {
		clear(l.surveyed[:])
	}
	for _, x := range l.loaded {
		l.surveyed[x.Row][x.Column] = true
	}
}

func (l *coarseLattice) SumSurveys(leftOut []float32) []Survey {
	l.leftOut = float64(leftOut[0])
	return nil
}

// missed is the true share of the paths that enter a section that was not surveyed, as a multiple of the sweep's total.
func (l *coarseLattice) missed() float64 {
	var inside, strayed grid
	for row := range int32(side) {
		for column := range int32(side) {
			in := logAdd(inside.at(row-1, column), inside.at(row, column-1))
			out := logAdd(strayed.at(row-1, column), strayed.at(row, column-1))
			if row+column == 0 {
				in = 0
			}
			if !l.surveyed[row][column] {
				in, out = math.Inf(-1), logAdd(in, out)
			}
			inside[row][column], strayed[row][column] = in+l.exact[row][column], out+l.exact[row][column]
		}
	}
	return math.Exp(strayed[side-1][side-1] - l.beta[0][0])
}

func TestASurveyCountsAllThatItLeavesOut(t *testing.T) {
	const wanted, underflow = -20, 1e-37
	p := &backend.Problem{Batch: 1, Frames: 3*side + 1, Columns: 3*side + 1, Sectioning: backend.Sectioning{Size: 4, OverlapFrames: 1, OverlapColumns: 1}}
	for seed := range uint64(400) {
		rng, l := rand.New(rand.NewPCG(seed, 0)), new(coarseLattice)
		spread, looseness := 100*rng.Float64(), 200*rng.Float64()
		for i := range side * side {
			bound := -spread * rng.Float64()
			l.bounds[i/side][i%side], l.exact[i/side][i%side] = bound, bound-looseness*rng.Float64()*float64(rng.IntN(2))
		}
		s := NewSections(p, l, 3)
		s.Bound(false)
		s.Survey(Thresholds{Wanted: wanted}) // of the corridor
		for round := range 8 {
			s.Survey(Thresholds{Wanted: wanted})
			if missed := l.missed(); !(missed <= l.leftOut+underflow && l.leftOut < side*side*math.Exp(wanted)) {
				t.Fatalf("seed %d, round %d: the survey missed %v of the paths, and counted %v", seed, round, missed, l.leftOut)
			}
			if round == int(seed%12) {
				s.Apply([]Action{SweepExactly}, nil)
			}
			for i := range side * side { // a round computes the rows of what it has surveyed
				if row, column := i/side, i%side; l.surveyed[row][column] {
					l.bounds[row][column] = l.exact[row][column]
				}
			}
		}
	}
}

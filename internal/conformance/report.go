package conformance

import (
	"fmt"
	"math"
	"slices"

	"github.com/gornnt/rnnt"
)

// A report is a joiner's, as numbers.
type report struct{ cells, computed, errorBound []float64 }

// askForReport adds a report to a batch with a joiner, and returns what reads it after the call.
func (p *problem) askForReport(a *arena, b rnnt.Batch) func() report {
	if !p.reports {
		return func() report { return report{} }
	}
	r := &b.Joiner.Report
	r.Cells, r.Computed = a.output("report_cells", rnnt.I64, 0, p.batch()), a.output("report_computed", rnnt.I64, 0, p.batch())
	r.ErrorBound = a.output("report_error_bound", costType(p.dtype), 0, p.batch())
	return func() report { return report{a.read(r.Cells), a.read(r.Computed), a.read(r.ErrorBound)} }
}

// refineThreshold is the occupancy above which a cell must be computed.
func (p *problem) refineThreshold() float64 {
	threshold := 0x1p-24 / float64(p.columns)
	if p.dtype == rnnt.F64 {
		threshold = 0x1p-53 / float64(p.columns)
	}
	if chosen := p.joiner.SkipThreshold; chosen != nil {
		return min(threshold, *chosen)
	}
	return threshold
}

// checkReport tests what must hold whichever cells a device chose. Align's report is exact.
func (p *problem) checkReport(r report, exact bool) error {
	for b := range r.cells {
		s, cells := p.solve(b), 0.0
		for _, row := range slices.Concat(s.Grad...) {
			if row != nil { // it is within the ranges
				cells++
			}
		}
		computed, bound, threshold := r.computed[b], r.errorBound[b], p.refineThreshold()
		left, problem := cells-computed, ""
		switch {
		case r.cells[b] != cells:
			problem = fmt.Sprintf("it has %v cells", cells)
		case computed < 0 || left < 0:
			problem = "the computed cells are not some of the cells"
		case (threshold == 0 || p.ranges != nil) && left > 0:
			problem = "ranges, or a threshold of 0, must compute every cell"
		case p.sparse && computed > cells/2:
			problem = "a sharp model must leave most cells out"
		case exact || !(math.Abs(s.Cost) < inf):
			if bound != 0 {
				problem = "the error bound must be 0"
			}
		case !(0 <= bound && bound <= 2*left*threshold): // a constrained cell also counts its neighbour's label
			problem = "the cells that are left must each be below the threshold"
		case p.dtype == costType(p.dtype) && !(smallestOccupancies(s, int(left)) <= 1.01*bound+1e-37):
			problem = fmt.Sprintf("even the least likely cells have an occupancy of %v", smallestOccupancies(s, int(left)))
		}
		if problem != "" {
			return fmt.Errorf("utterance %d reports %v of %v cells computed and an error bound of %v, but %s", b, computed, r.cells[b], bound, problem)
		}
	}
	return nil
}

// smallestOccupancies sums the true occupancies of the n least likely cells.
func smallestOccupancies(s solved, n int) (sum float64) {
	all := slices.Concat(s.Blank...)
	for i, label := range slices.Concat(s.Label...) {
		all[i] += label
	}
	slices.Sort(all)
	for _, occupancy := range all[:n] {
		sum += occupancy
	}
	return sum
}

// pathRounding is how far rounding may move a path's score, in nats.
func (p *problem) pathRounding() float64 { return max(1e-3, 4*p.joinerError()) }

// checkSmallPosteriors holds each posterior to the error bound, apart from relative rounding. That is far below what
// a cost or a gradient can show, so it notices a bound that is too low long before any result suffers.
// However small a posterior is, it may not be too high by a factor.
func (p *problem) checkSmallPosteriors(r report, got, want []float64) error {
	for b, bound := range r.errorBound {
		first, end := p.cell(b, 0, 0), p.cell(b+1, 0, 0)
		for i := first; i < end; i++ {
			if !math.IsNaN(want[i]) && !(got[i] <= want[i]*math.Exp(bound+p.pathRounding())+1e-37) {
				return fmt.Errorf("posterior %d is %v, above the true %v", i, got[i], want[i])
			}
		}
		if p.dtype != costType(p.dtype) {
			continue // rounded logits change a small posterior by a large factor
		}
		what := fmt.Sprintf("utterance %d's posteriors, whose error bound is %v,", b, bound)
		if err := compare(what, got[first:end], want[first:end], tolerance{1.01*bound + 1e-30, 1e-3}); err != nil {
			return err
		}
	}
	return nil
}

// checkUpperBounds asks for posteriors that count the paths through bounds, and wants none below the true one,
// however small both are. If no score is too low, no arc's paths can weigh too little.
func (p *problem) checkUpperBounds(d *rnnt.Device) error {
	shown := *p
	shown.testing.ShowBounds = true
	got, r, err := shown.posteriors(d)
	if err != nil {
		return err
	}
	for arc, want := range p.expectedPosteriors() {
		for i := range want {
			bound := r.errorBound[i/p.cell(1, 0, 0)]
			if want[i] > 1e-30 && !(got[arc][i] >= want[i]*math.Exp(-bound-p.pathRounding())) {
				return fmt.Errorf("posterior %d is %v, below the true %v: some bound is not an upper bound", i, got[arc][i], want[i])
			}
		}
	}
	return nil
}

// checkAgainstEveryCell compares a run with one on the same device that computes every cell.
func (p *problem) checkAgainstEveryCell(d *rnnt.Device) error {
	got, err := p.run(d, 1)
	if err != nil {
		return err
	}
	dense := *p
	dense.joiner, dense.sparse = new(*p.joiner), false
	dense.joiner.SkipThreshold = new(0.0)
	want, err := dense.run(d, 1)
	if err != nil {
		return err
	}
	for b, cost := range got.costs {
		allowed := p.costTolerance()
		if allowed.absolute += got.errorBound[b]; !allowed.allows(cost, want.costs[b]) {
			return fmt.Errorf("cost %d is %v with an error bound of %v, but %v from every cell", b, cost, got.errorBound[b], want.costs[b])
		}
	}
	if !slices.Equal(want.computed, want.cells) {
		return fmt.Errorf("a threshold of 0 computed %v of %v cells", want.computed, want.cells)
	}
	if err := p.compareJoinerGradients(got, want); err != nil {
		return fmt.Errorf("against every cell: %w", err)
	}
	return nil
}

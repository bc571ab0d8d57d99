package backend

import (
	"context"
	"fmt"
	"unsafe"
)

// A Divergence describes one call of the Kullback-Leibler divergence between two joiners. Their problems agree in
// the lattice's shape and in the vocabulary. Whether their lengths and labels agree, only the device can tell.
//
// The student's Problem also has what belongs to the whole call: the reduction, the threads, the stream and Validate.
type Divergence struct {
	Student, Teacher   Side
	Temperature        float64
	Uniform, Symmetric bool

	Costs, Upstream Mem // of CostType. Upstream may be absent
	// Report's Computed counts the cells that were compared, and its ErrorBound limits the weight of the others.
	Report  Report
	Scratch Mem
}

// A Side is one of the two joiners.
type Side struct {
	Problem
	Gradients    Gradients
	GradientType DType // the Problem's DType, or its wide type
	// SkipBelow is the occupancy under which a cell may be left out, as far as this side's paths go.
	SkipBelow float64
	// Occupancy weighs the direction in which this side is the reference. It is absent if there is no
	// such direction, or if the weights are uniform.
	Occupancy Occupancy
}

// An Occupancy is the results of Posteriors, in the side's wide type. A cell's occupancy is the sum of its two posteriors.
//
// In a stored lattice they count every path, with upper bounds for the scores that were not computed, so they do not understate
// what is left out. In sections they count only the paths through computed cells. ErrorBound, which is otherwise absent, then
// limits the probability of the other paths, and each of those may visit [Divergence.PathCells] cells that are left out.
type Occupancy struct{ Blank, Label, ErrorBound Mem }

// Sides lists the student, and then the teacher.
func (d *Divergence) Sides() [2]*Side { return [2]*Side{&d.Student, &d.Teacher} }

// CostType is the type of the costs.
func (d *Divergence) CostType() DType { return max(d.Student.DType.Wide(), d.Teacher.DType.Wide()) }

// Directions is the number of directions of which the cost is the mean.
func (d *Divergence) Directions() int {
	if d.Symmetric {
		return 2
	}
	return 1
}

// PathCells is the most cells that one path visits.
func (d *Divergence) PathCells() int { return d.Student.Frames + d.Student.Columns - 1 }

// Budget is the bytes that both sides' tiles may take together, or 0 for the backend's choice.
func (d *Divergence) Budget() int {
	if budget := d.Student.Joiner.Budget; budget > 0 {
		return budget
	}
	return d.Teacher.Joiner.Budget
}

// DivergenceScratchBytes is the size that d.Scratch must have for RunDivergence.
func DivergenceScratchBytes(b Backend, d Divergence) int {
	d.Scratch = Mem{}
	shared := d.placeOccupancies()
	rest := b.CompareScratchBytes(d.withoutLattices())
	for _, s := range d.weighingSides() {
		rest = max(rest, alignedState(&s.Problem)+b.ScratchBytes(&s.Problem))
	}
	return shared + rest
}

// RunDivergence finds the occupancies that weigh the cells, and then has the backend compare the joiners.
// Those steps use the same memory one after the other.
func RunDivergence(ctx context.Context, b Backend, d Divergence) error {
	d.Scratch = d.Scratch.Add(d.placeOccupancies())
	for _, s := range d.weighingSides() {
		p, j := s.Problem, *s.Joiner
		p.Joiner, j.CountsBounds, j.Report = &j, true, Report{ErrorBound: s.Occupancy.ErrorBound}
		p.State, p.Scratch = d.Scratch, d.Scratch.Add(alignedState(&p))
		p.Validate = false // Compare reports the faults, since it can also say where the sides differ
		if err := b.Posteriors(ctx, &p, s.Occupancy.Blank, s.Occupancy.Label); err != nil {
			if s == &d.Teacher {
				return OfTeacher(err)
			}
			return err
		}
	}
	return b.Compare(ctx, d.withoutLattices())
}

// OfTeacher says that an error concerns the teacher's arguments.
func OfTeacher(err error) error { return fmt.Errorf("in the teacher: %w", err) }

// weighingSides lists the sides whose occupancy is needed.
func (d *Divergence) weighingSides() []*Side {
	if sides := d.Sides(); !d.Uniform {
		return sides[2-d.Directions():]
	}
	return nil
}

// placeOccupancies puts the occupancies at the start of d.Scratch, and returns the bytes that they take.
func (d *Divergence) placeOccupancies() (bytes int) {
	for _, s := range d.weighingSides() {
		take := func(count int) Mem {
			m := d.Scratch.Add(bytes)
			bytes += alignTo8(count * s.DType.Wide().Size())
			return m
		}
		s.Occupancy = Occupancy{Blank: take(s.Cells()), Label: take(s.Cells())}
		if s.Sectioned() {
			s.Occupancy.ErrorBound = take(s.Batch)
		}
	}
	return bytes
}

// withoutLattices returns the call as Compare takes it, in which the joiners only supply rows of logits.
func (d Divergence) withoutLattices() *Divergence {
	for _, s := range d.Sides() {
		j := *s.Joiner
		j.RefineAbove, j.Report = 0, Report{}
		s.Joiner, s.NoLattice, s.Sectioning, s.Constrained = &j, true, Sectioning{}, false
	}
	return &d
}

func alignTo8(bytes int) int      { return (bytes + 7) &^ 7 }
func alignedState(p *Problem) int { return alignTo8(p.StateLayout().Bytes) }

// Add returns the memory that starts that many bytes later. What is absent stays so.
func (m Mem) Add(bytes int) Mem {
	switch {
	case m.Host != nil:
		m.Host = unsafe.Add(m.Host, bytes)
	case m.Device != 0:
		m.Device += uintptr(bytes)
	}
	return m
}

// Check finds the Fault of utterance b in host memory: one of the student's own, or a difference from the teacher.
func (d *Divergence) Check(b int) Fault {
	s, t := &d.Student, &d.Teacher
	if own, other := s.LogitLengths.At(b), t.LogitLengths.At(b); own != other {
		return Fault{Kind: OtherFrameCount, Value: own, Last: other}
	}
	labels := s.TargetLengths.At(b)
	if other := t.TargetLengths.At(b); labels != other {
		return Fault{Kind: OtherLabelCount, Value: labels, Last: other}
	}
	if f := s.Check(b); f.Kind != NoFault {
		return f
	}
	for u := range int(labels) {
		own, i := s.Targets.At(b*s.TargetWidth+u), b*t.TargetWidth+u
		switch {
		case u >= t.TargetWidth:
			return Fault{Kind: FewerTargets, Value: labels, Last: int64(t.TargetWidth)}
		case own != t.Targets.At(i):
			return Fault{Kind: OtherLabel, Position: int32(u), Value: own, Last: t.Targets.At(i)}
		case !t.Windows.Absent() && t.Windows.At(2*i) > t.Windows.At(2*i+1):
			return Fault{Kind: TeachersWindow, Position: int32(u), Value: t.Windows.At(2 * i), Last: t.Windows.At(2*i + 1)}
		}
	}
	return Fault{}
}

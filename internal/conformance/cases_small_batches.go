package conformance

import (
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// asSmall lets a device treat a problem as the small batch that it is.
func (p *problem) asSmall() *problem {
	p.testing, p.reports = backend.Testing{}, true
	return p
}

// smallBatchCases are for a joiner whose launches a GPU sizes for the padded batch, without waiting to learn its cells.
func smallBatchCases() []Case {
	mostlyPadding := shape{[]int{9, 2, 7}, []int{3, 0, 5}, 13, 14} // some tiles have no valid row
	return slices.Concat(
		quick(agree("joiner/small batches/tiny", func() []*problem {
			return one(generate(90, rnnt.BF16, tiny(5), regular).withJoiner(9, rnnt.Joiner{}).asSmall())
		})),
		agreeInEachType("joiner/small batches/edges", func(dtype rnnt.DType) []*problem {
			edit := func(o rnnt.Options, change func(*problem)) *problem {
				return generate(91, dtype, mostlyPadding, o).withJoiner(10, rnnt.Joiner{MemoryBudget: 1, Dropout: 0.1}).with(change).asSmall()
			}
			return []*problem{
				edit(tdt, func(*problem) {}),
				edit(regular, func(p *problem) { p.withRanges(3) }),
				edit(regular, func(p *problem) { p.upstream = []float64{1, 0, inf} }),
				edit(rnnt.Options{SkipValidation: true}, func(p *problem) { // the list is empty, and the padding holds NaN
					p.frames, p.faulty = []int{0, 99, -1}, map[int]bool{0: true, 1: true, 2: true}
					p.joiner.encoder[0] = nan
				}),
			}
		}),
		[]Case{everything("joiner/small batches/variants", func() (problems []*problem) {
			for i, v := range variants {
				if !v.options.LogProbs {
					problems = append(problems, generate(uint64(i), floatTypes[i%3], ragged(25), v.options).withJoiner(12, rnnt.Joiner{}).asSmall())
				}
			}
			return problems
		})},
	)
}

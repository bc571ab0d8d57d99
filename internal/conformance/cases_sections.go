package conformance

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/gornnt/rnnt"
)

// inSections cuts a model's lattices as long ones are cut, but into small sections.
func (m model) inSections(size, band int) model {
	m.sectionSize, m.band = size, band
	return m
}

// sectionCases test lattices that are too long to be stored.
func sectionCases() (cases []Case) {
	long := shape{[]int{45}, []int{20}, modelVocab, 0}
	ragged := shape{[]int{29, 13, 1, 17}, []int{14, 7, 3, 0}, modelVocab, 3}
	cut := func(dtype rnnt.DType, s shape, o rnnt.Options, j rnnt.Joiner, sharpness float64) model {
		return newModel(71, dtype, s, o, j, sharpness).inSections(8, 64)
	}
	edit := func(s shape, o rnnt.Options, change func(model)) model {
		m := cut(rnnt.F32, s, o, rnnt.Joiner{}, 12)
		change(m)
		return m
	}
	for _, dtype := range floatTypes {
		cases = append(cases, proven("sections/"+dtype.String(), func() []model {
			return []model{
				cut(dtype, long, regular, rnnt.Joiner{}, 16).withIntruder(9, 30).withWrongLabels(5).inSections(8, 13), // the band wraps
				cut(dtype, ragged, tdt, rnnt.Joiner{Dropout: 0.1, MemoryBudget: 1}, 8),
			}
		}))
	}
	for _, v := range variants {
		if !v.options.LogProbs {
			cases = append(cases, proven("sections/variants/"+v.name, func() []model {
				return []model{cut(rnnt.F32, long, v.options, rnnt.Joiner{}, 8).withIntruder(6, 7).inSections(16, 64)}
			}))
		}
	}
	tiny := func(dtype rnnt.DType, o rnnt.Options) model {
		return cut(dtype, shape{[]int{5}, []int{4}, modelVocab, 0}, o, rnnt.Joiner{}, 8).inSections(4, 8)
	}
	return append(cases,
		quick(modelCase("sections/tiny/loss", func() []model {
			return []model{tiny(rnnt.BF16, rnnt.Options{Durations: []int{0, 1}}), tiny(rnnt.F64, regular), tiny(rnnt.F32, regular)}
		}, (*problem).checkLoss))[0],
		quick(modelCase("sections/tiny/alignment", func() []model {
			return []model{tiny(rnnt.F32, regular), tiny(rnnt.F32, rnnt.Options{Durations: []int{0, 1}})}
		}, (*problem).checkAlign))[0],
		quick(modelCase("sections/tiny/a crowded frame", func() []model {
			return []model{cut(rnnt.F32, shape{[]int{7}, []int{4}, modelVocab, 0}, regular, rnnt.Joiner{}, certain).withBurst(3).inSections(4, 4).withPlanes()}
		}, (*problem).checkLoss))[0],
		quick(modelCase("sections/tiny/ranges", func() []model {
			m := tiny(rnnt.F32, regular)
			m.withRanges(3)
			return []model{m}
		}, (*problem).checkLoss))[0],
		quick(modelCase("sections/tiny/too narrow", func() []model { return []model{tiny(rnnt.F32, regular).inSections(4, 1)} }, func(p *problem, d *rnnt.Device) error {
			_, err := p.run(d, 0)
			return refused(err, "spread over more than")
		}))[0],
		proven("sections/every size of the last", func() (models []model) {
			for n := range 8 {
				o := []rnnt.Options{{Durations: []int{0, 1, 2}}, {Topology: rnnt.Constrained}, {Topology: rnnt.Modified}}[n%3]
				models = append(models, cut(rnnt.F32, shape{[]int{13 + n}, []int{5 + n}, modelVocab, n % 2}, o, rnnt.Joiner{}, unsure))
			}
			return models
		}),
		proven("sections/distant alignments", func() []model {
			// The bounds favour the early alignment, so the sections of the late one are first left out of the sweeps.
			decoy := cut(rnnt.F32, shape{[]int{26}, []int{8}, modelVocab, 0}, regular, rnnt.Joiner{}, certain).withTwoAlignments().withIntruder(3)
			decoy.setDue(0, 0, 3)
			return []model{cut(rnnt.F32, speech, regular, rnnt.Joiner{}, certain).withTwoAlignments().inSections(4, 64), decoy.inSections(4, 64)}
		}),
		proven("sections/several sets of planes", func() []model {
			// The second utterance of each settles while the first still gets planes.
			return []model{
				cut(rnnt.F32, ragged, regular, rnnt.Joiner{}, unsure).withWrongLabels(3).withPlanes(),
				cut(rnnt.BF16, speech, tdt, rnnt.Joiner{Dropout: 0.1}, 8).withIntruder(6, 7).withPlanes(),
				cut(rnnt.F64, speech, multiBlank, rnnt.Joiner{}, 8).withIntruder(9).withPlanes(),
			}
		}),
		proven("sections/a passage that nobody said", func() (models []model) {
			for _, o := range []rnnt.Options{regular, {Durations: []int{0, 1}}} { // one frame has twice the labels that an average one has room for
				models = append(models, cut(rnnt.F32, shape{[]int{30, 9}, []int{20, 2}, modelVocab, 0}, o, rnnt.Joiner{}, 16).withBurst(12).inSections(8, 10))
			}
			return models
		}),
		everything("joiner/ranges/sections", func() (problems []*problem) {
			ranged := func(dtype rnnt.DType, o rnnt.Options, apply func(*problem) *problem) *problem {
				p := apply(generate(73, dtype, roomy(7), o).withJoiner(10, rnnt.Joiner{Dropout: 0.1}))
				p.reports, p.sectionSize, p.band = true, 8, 1
				return p
			}
			for i, apply := range unusualRanges {
				problems = append(problems, ranged(rnnt.F32, []rnnt.Options{regular, {Topology: rnnt.Constrained}, multiBlank}[i%3], apply))
			}
			narrow := func(p *problem) *problem { return p.withRanges(3) }
			for i, dtype := range floatTypes {
				m := cut(dtype, long, []rnnt.Options{{Topology: rnnt.Constrained}, tdt, regular, {HAT: true}}[i], rnnt.Joiner{}, unsure)
				problems = append(problems, m.withRanges(5))
			}
			return append(problems,
				ranged(rnnt.F32, regular, narrow).with(func(p *problem) { p.joiner.encoder[13] = nan }),
				ranged(rnnt.F32, regular, narrow).with(func(p *problem) { p.joiner.bias[p.targets[0]] = -inf }),
			)
		}),
		proven("sections/exact sweeps", func() (models []model) {
			for i, dtype := range floatTypes {
				o := []rnnt.Options{{Topology: rnnt.Constrained}, tdt, regular, multiBlank}[i]
				models = append(models, cut(dtype, ragged, o, rnnt.Joiner{Dropout: 0.1 * float64(i%2)}, 8).withIntruder(9, 20))
				models[i].testing.ForceExactSweeps = true
			}
			return models
		}),
		proven("sections/edges", func() []model {
			return []model{
				edit(ragged, regular, func(m model) { m.withWindows(3) }),
				edit(shape{[]int{40}, []int{36}, modelVocab, 0}, regular, func(m model) { // the only paths are far from the diagonal
					copy(m.withWindows(1).windows, slices.Repeat([]int{37, 39}, 36))
				}),
				edit(speech, regular, func(m model) { copy(m.withWindows(4).windows, []int{5, 5, 2, 2}) }), // no path
				edit(speech, rnnt.Options{SkipValidation: true}, func(m model) { m.frames, m.faulty = []int{99, 14}, map[int]bool{0: true} }),
				edit(speech, tdt, func(m model) { m.options.Omega, m.tokensOnly = 1, true }),
				edit(speech, tdt, func(m model) { m.upstream = []float64{inf, 2} }),
				edit(speech, regular, func(m model) { m.offBand(inf, -inf, 0) }),
				edit(speech, regular, func(m model) { m.weights(unusedToken)[noiseUnit] = nan }),
				edit(speech, regular, func(m model) { m.joiner.unwanted = [4]bool{true, false, true, true} }),
			}
		}),
		modelCase("sections/repeatable", func() []model {
			return []model{cut(rnnt.BF16, ragged, tdt, rnnt.Joiner{Dropout: 0.1}, 8)}
		}, (*problem).checkRepeatable),
		modelCase("sections/a band that does not fit", func() []model {
			return []model{cut(rnnt.F32, long, regular, rnnt.Joiner{}, 0).inSections(8, 5)}
		}, func(p *problem, d *rnnt.Device) error {
			_, err := p.run(d, 0)
			return refused(err, "spread over more than 5 labels at an average frame")
		}),
		modelCase("sections/a best path in a band that does not fit", func() []model {
			return []model{
				cut(rnnt.F32, long, regular, rnnt.Joiner{}, 2).withWrongLabels(2).inSections(8, 3),
				cut(rnnt.F32, speech, rnnt.Options{Durations: []int{0, 1, 2}}, rnnt.Joiner{}, 2).inSections(8, 3),
			}
		}, (*problem).checkAlign),
		Case{Name: "joiner/bounds/sections/of the real size", Heavy: true, Run: checkRealSections},
	)
}

// checkRealSections compares sections of the real size with a stored lattice, on one too large for the reference.
func checkRealSections(d *rnnt.Device) error {
	for _, o := range []rnnt.Options{regular, tdt} {
		m := newModel(72, rnnt.F32, shape{[]int{800, 300}, []int{520, 100}, modelVocab, 0}, o, rnnt.Joiner{}, 12).withIntruder(250, 251, 600)
		want, err := m.run(d, 1)
		got, sectionsErr := m.inSections(256, 128).run(d, 1)
		if err := cmp.Or(err, sectionsErr); err != nil {
			return err
		}
		if err := cmp.Or(compare("costs", got.costs, want.costs, m.costTolerance()), m.compareJoinerGradients(got, want)); err != nil {
			return err
		}
		if !(got.computed[0] < got.cells[0]/10 && math.Abs(got.errorBound[0]) < 1e-6) {
			return fmt.Errorf("%v of %v cells were computed, with an error bound of %v", got.computed[0], got.cells[0], got.errorBound[0])
		}
	}
	return nil
}

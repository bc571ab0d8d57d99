package conformance

import (
	"fmt"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// certain is a sharpness at which paths keep to a few cells of each frame.
const certain = 32

// proven is a Case that checks all that a model can be asked, against the reference and against a run over every cell.
func proven(name string, build func() []model) Case {
	return modelCase(name, build, (*problem).checkLoss, (*problem).checkAgainstEveryCell, (*problem).checkAlign, (*problem).checkPosteriors)
}

func modelCase(name string, build func() []model, checks ...func(*problem, *rnnt.Device) error) Case {
	return Case{Name: "joiner/bounds/" + name, Run: func(d *rnnt.Device) error {
		var problems []*problem
		for _, m := range build() {
			problems = append(problems, m.problem)
		}
		return forEach(d, problems, checks...)
	}}
}

// leavingMostOut marks a model of which at most half the cells may be computed.
func (m model) leavingMostOut() model {
	m.sparse = true
	return m
}

// boundCases test that leaving cells with upper bounds changes no result.
func boundCases() (cases []Case) {
	single := shape{frames: speech.frames[:1], labels: speech.labels[:1], vocab: modelVocab}
	sharp := func(s shape, o rnnt.Options) model { return newModel(41, rnnt.F32, s, o, rnnt.Joiner{}, certain) }
	edit := func(s shape, o rnnt.Options, change func(model)) model {
		m := sharp(s, o)
		change(m)
		return m
	}
	constrained := rnnt.Options{Topology: rnnt.Constrained}

	for _, dtype := range floatTypes {
		cases = append(cases, quick(modelCase("tiny/"+dtype.String(), func() []model {
			return []model{newModel(42, dtype, shape{[]int{8}, []int{3}, modelVocab, 0}, regular, rnnt.Joiner{}, certain)}
		}, (*problem).checkLoss))[0], proven("sharpness/"+dtype.String(), func() (models []model) {
			for i, sharpness := range []float64{0, 2, 5, 12} {
				models = append(models, newModel(uint64(43+i), dtype, speech, regular, rnnt.Joiner{}, sharpness))
			}
			return append(models, newModel(47, dtype, single, regular, rnnt.Joiner{}, certain).leavingMostOut())
		}), proven("dropout/"+dtype.String(), func() []model {
			return []model{newModel(48, dtype, speech, tdt, rnnt.Joiner{Dropout: 0.2, MemoryBudget: 1}, 16)}
		}), proven("adapter dropout/"+dtype.String(), func() []model {
			return []model{
				newModel(55, dtype, single, tdt, rnnt.Joiner{AdapterDropout: 0.2}, 16).spreadOver(16),
				newModel(56, dtype, single, regular, rnnt.Joiner{Dropout: 0.1, AdapterDropout: 0.2}, 16).spreadOver(14),
			}
		}))
	}
	for _, durations := range [][]int{{0, 1}, {0, 1, 2, 3, 4, 5}} {
		cases = append(cases, quick(modelCase(fmt.Sprint("tiny/", len(durations), " durations"), func() []model {
			return []model{newModel(42, rnnt.BF16, shape{[]int{8}, []int{3}, modelVocab, 0}, rnnt.Options{Durations: durations}, rnnt.Joiner{}, certain)}
		}, (*problem).checkLoss))...)
	}
	cases = append(cases, quick(modelCase("tiny/posteriors", func() []model {
		return []model{newModel(42, rnnt.F32, shape{[]int{8}, []int{3}, modelVocab, 0}, regular, rnnt.Joiner{}, certain)}
	}, (*problem).checkPosteriors))...)
	for i, v := range variants {
		if !v.options.LogProbs {
			cases = append(cases, proven("variants/"+v.name, func() []model {
				return []model{
					newModel(uint64(i), rnnt.F32, single, v.options, rnnt.Joiner{}, certain).leavingMostOut(),
					newModel(uint64(i), rnnt.F32, single, v.options, rnnt.Joiner{}, 10).withIntruder(6, 7),
				}
			}))
		}
	}
	return append(cases,
		proven("omega", func() []model {
			return []model{edit(single, tdt, func(m model) { m.options.Omega, m.tokensOnly = 1, true })}
		}),
		proven("activations", func() (models []model) {
			for a := range backend.ActivationNames {
				models = append(models, newModel(49, rnnt.F32, single, regular, rnnt.Joiner{Activation: rnnt.Activation(a), NegativeSlope: 0.2}, 16).leavingMostOut())
			}
			return models
		}),
		modelCase("many patches", func() []model {
			// A GPU bounds 64 frames of 16 columns at a time, and 64 hidden units of those.
			long := shape{[]int{70}, []int{18}, modelVocab, 0}
			return []model{
				newModel(53, rnnt.F32, long, regular, rnnt.Joiner{Dropout: 0.1}, 16).spreadOver(70).leavingMostOut(),
				newModel(54, rnnt.F16, long, tdt, rnnt.Joiner{}, 16).spreadOver(70).leavingMostOut(),
			}
		}, (*problem).checkPosteriors),
		proven("a wrong transcript", func() []model {
			return []model{sharp(speech, regular).withWrongLabels(1), sharp(single, tdt).withWrongLabels(3), sharp(single, constrained).withWrongLabels(2)}
		}),
		proven("a third token dominates", func() []model {
			return []model{sharp(speech, regular).withIntruder(5, 11, 12, 13, 20), sharp(single, constrained).withIntruder(8, 14), sharp(single, multiBlank).withIntruder(4, 10)}
		}),
		proven("many rounds in 16 bits", func() []model {
			narrow := func(dtype rnnt.DType, o rnnt.Options) model {
				return newModel(41, dtype, speech, o, rnnt.Joiner{}, certain)
			}
			return []model{narrow(rnnt.F16, regular).withIntruder(5, 11, 12, 13, 20), narrow(rnnt.BF16, constrained).withIntruder(8, 14), narrow(rnnt.F16, tdt).withWrongLabels(3)}
		}),
		proven("two distant alignments", func() []model {
			// In the second, the bounds favour the early alignment, and refining it shows that it is worthless.
			decoy := sharp(single, regular).withTwoAlignments().withIntruder(3)
			decoy.setDue(0, 0, 3)
			return []model{sharp(speech, regular).withTwoAlignments(), decoy}
		}),
		proven("windows", func() []model {
			return []model{
				edit(speech, regular, func(m model) { m.withWindows(4) }),
				edit(single, constrained, func(m model) { m.withWindows(1) }), // away from where the model emits
				// Labels pay for blanks of cells that no path visits.
				edit(single, constrained, func(m model) { m.withIntruder(3, 13).withWindows(0) }),
			}
		}),
		proven("no path", func() []model {
			return []model{
				edit(speech, regular, func(m model) { copy(m.withWindows(4).windows, []int{5, 5, 2, 2}) }),
				edit(speech, rnnt.Options{ZeroInfinity: true}, func(m model) { m.targets[3], m.joiner.bias[unusedToken] = unusedToken, -inf }),
			}
		}),
		proven("edges", func() []model {
			return []model{
				sharp(shape{[]int{1, 9, 1}, []int{4, 0, 0}, modelVocab, 2}, regular),
				edit(speech, rnnt.Options{SkipValidation: true}, func(m model) { m.frames, m.faulty = []int{99, 14}, map[int]bool{0: true} }),
				edit(single, regular, func(m model) { m.joiner.bias = nil }),
				edit(single, regular, func(m model) { m.joiner.bias[unusedToken] = -inf }).leavingMostOut(),
			}
		}),
		proven("NaN off the band", func() []model {
			return []model{
				sharp(speech, regular).offBand(inf, -inf, 0),
				edit(single, regular, func(m model) { copy(m.offBand(inf, -inf, 0).withWindows(4).windows, []int{5, 5, 2, 2}) }), // and no path
				edit(speech, rnnt.Options{Durations: []int{2}}, func(m model) { m.encoder(0, 7)[noiseUnit] = nan }),              // a frame that no path visits
				edit(speech, rnnt.Options{Topology: rnnt.Modified}, func(m model) { m.predictor(0, 4)[noiseUnit] = nan }),
				edit(single, regular, func(m model) { m.weights(unusedToken)[noiseUnit] = nan }),
				edit(single, regular, func(m model) { m.offBand(1, 1, -2).weights(unusedToken)[noiseUnit] = inf }), // -Inf in every other cell
				edit(single, regular, func(m model) { m.joiner.bias[unusedToken] = nan }),
				edit(single, regular, func(m model) { m.joiner.bias[unusedToken] = inf }),
			}
		}),
		modelCase("float64 by default", func() []model {
			m := newModel(51, rnnt.F64, single, regular, rnnt.Joiner{}, 10)
			m.joiner.SkipThreshold = nil
			return []model{m}
		}, (*problem).checkPosteriors, func(p *problem, d *rnnt.Device) error {
			got, err := p.run(d, 0)
			if err != nil {
				return err
			}
			return compare("costs", got.costs, p.expected().costs, p.costTolerance())
		}),
		modelCase("a lower threshold in backward", func() []model { return []model{sharp(speech, regular)} }, (*problem).checkLowerThreshold),
		modelCase("repeatable", func() []model {
			return []model{newModel(52, rnnt.BF16, speech, tdt, rnnt.Joiner{Dropout: 0.1, MemoryBudget: 1}, 16).withIntruder(9, 10)}
		}, (*problem).checkRepeatable),
	)
}

// checkLowerThreshold asks Backward for every cell, after a Forward that left some with bounds.
func (p *problem) checkLowerThreshold(d *rnnt.Device) error {
	a, ctx := &arena{device: d}, p.context()
	batch := p.upload(a)
	w := a.workspace(batch, p.options)
	a.note(rnnt.Forward(ctx, w, batch, p.options, a.output("costs", costType(p.dtype), 0, p.batch())))
	batch.Joiner.SkipThreshold = new(0.0)
	grads, named := p.gradients(a, batch)
	a.note(rnnt.Backward(ctx, w, batch, p.options, rnnt.Tensor{}, grads))
	got := outcome{grads: map[string][]float64{}}
	for name, t := range named {
		got.grads[name] = a.read(t)
	}
	if err := a.close(); err != nil {
		return err
	}
	return p.compareJoinerGradients(got, p.expected())
}

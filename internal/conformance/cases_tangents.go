package conformance

import (
	"fmt"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// withPlanes gives a model tangent planes before its first rows.
func (m model) withPlanes() model {
	m.testing.ForcePlanes = true
	return m
}

// unsure is a sharpness at which the blank and the label often have less probability than the other tokens together.
const unsure = 3.5

// tangentCases test that tangent planes are lower bounds, and that they are tight enough to be of use.
func tangentCases() (cases []Case) {
	single, long := shape{[]int{26}, []int{8}, modelVocab, 0}, shape{[]int{70}, []int{22}, modelVocab, 0}
	planes := func(dtype rnnt.DType, s shape, o rnnt.Options, j rnnt.Joiner, sharpness float64) model {
		return newModel(61, dtype, s, o, j, sharpness).withPlanes()
	}
	for _, dtype := range floatTypes {
		cases = append(cases, quick(modelCase("planes/tiny/"+dtype.String(), func() []model {
			return []model{planes(dtype, shape{[]int{6}, []int{2}, modelVocab, 0}, regular, rnnt.Joiner{}, certain)}
		}, (*problem).checkLoss))[0], proven("planes/unsure/"+dtype.String(), func() []model {
			return []model{planes(dtype, long, regular, rnnt.Joiner{MemoryBudget: 1}, unsure)}
		}), proven("planes/dropout/"+dtype.String(), func() []model {
			return []model{planes(dtype, speech, tdt, rnnt.Joiner{Dropout: 0.1, AdapterDropout: 0.1}, 12).withIntruder(6, 7).spreadOver(72)}
		}))
	}
	// Hopper's kernel takes a round of more rows than the budget holds in several launches, before the host knows how many there are.
	cases = append(cases, modelCase("planes/a round in several launches", func() []model {
		return []model{planes(rnnt.BF16, shape{[]int{40}, []int{17}, modelVocab, 0}, regular, rnnt.Joiner{MemoryBudget: 1}, 1)}
	}, (*problem).checkLoss))
	for _, durations := range [][]int{{0, 1}, {0, 1, 2, 3, 4, 5}} {
		cases = append(cases, quick(modelCase(fmt.Sprint("planes/tiny/", len(durations), " durations"), func() []model {
			return []model{planes(rnnt.BF16, shape{[]int{6}, []int{2}, modelVocab, 0}, rnnt.Options{Durations: durations}, rnnt.Joiner{}, certain)}
		}, (*problem).checkLoss))...)
	}
	for _, v := range variants {
		if !v.options.LogProbs {
			cases = append(cases, proven("planes/variants/"+v.name, func() []model {
				return []model{planes(rnnt.F32, single, v.options, rnnt.Joiner{}, 8).withIntruder(6, 7, 15)}
			}))
		}
	}
	return append(cases,
		proven("planes/activations", func() (models []model) {
			for a := range backend.ActivationNames {
				models = append(models, planes(rnnt.F32, single, regular, rnnt.Joiner{Activation: rnnt.Activation(a), NegativeSlope: 0.2}, 8).withIntruder(9))
			}
			return models
		}),
		proven("planes/edges", func() []model {
			edit := func(s shape, change func(model)) model {
				m := planes(rnnt.F32, s, regular, rnnt.Joiner{}, 12)
				change(m)
				return m
			}
			noOthers := planes(rnnt.F32, single, regular, rnnt.Joiner{}, unsure) // no token is left for a column's plane
			for v := range noOthers.vocab {
				if v != noOthers.blank() && v != firstClass {
					noOthers.joiner.bias[v] = -inf
				}
			}
			noOthers.joiner.bias[firstClass] += 3 * unsure // keeps the cost and the gradient away from 0
			for u := range noOthers.targets {
				noOthers.targets[u] = firstClass
			}
			return []model{
				edit(shape{[]int{1, 9, 1}, []int{4, 0, 0}, modelVocab, 2}, func(model) {}),
				edit(speech, func(m model) { m.withWindows(1) }),
				edit(single, func(m model) { m.joiner.bias[unusedToken] = -inf }),
				noOthers,
				edit(speech, func(m model) { m.offBand(inf, -inf, 0) }),
			}
		}),
		proven("planes/several sets", func() []model {
			// A random joiner with large weights has another third token in each region, so the paths escape from one set of planes.
			wrong := func(dtype rnnt.DType, s shape, o rnnt.Options) model {
				m := model{problem: generate(406, dtype, s, o).withJoiner(3, rnnt.Joiner{})}
				for i := range m.joiner.weight {
					m.joiner.weight[i] *= 32
				}
				m.reports, m.logitScale = true, 32
				return m.withPlanes()
			}
			pair := shape{[]int{24, 9}, []int{12, 4}, modelVocab, 0}
			return []model{
				wrong(rnnt.F32, shape{[]int{48}, []int{24}, modelVocab, 0}, regular).leavingMostOut(), // a sixth of the cells, and all with one set
				wrong(rnnt.F32, pair, tdt),
				wrong(rnnt.F32, pair, rnnt.Options{Topology: rnnt.Constrained}),
			}
		}),
		modelCase("planes/escaping paths", func() []model {
			// Every fifth frame lets the two-logit bounds through any number of labels for nothing.
			var frames []int
			for t := 4; t < 70; t += 5 {
				frames = append(frames, t)
			}
			return []model{
				newModel(62, rnnt.F32, long, regular, rnnt.Joiner{}, 16).withIntruder(frames...).withWrongLabels(4).leavingMostOut(),
				newModel(63, rnnt.BF16, long, tdt, rnnt.Joiner{}, 16).withIntruder(frames...).withWrongLabels(4).leavingMostOut(),
			}
		}, (*problem).checkLoss, (*problem).checkAlign, (*problem).checkRepeatable),
	)
}

package conformance

import (
	"errors"
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

func joinerCases() []Case {
	small := func(o rnnt.Options, j rnnt.Joiner, change func(*problem)) *problem {
		return generate(28, rnnt.F32, ragged(11), o).withJoiner(10, j).with(change)
	}
	long := func(dtype rnnt.DType, o rnnt.Options, j rnnt.Joiner) *problem {
		return generate(29, dtype, shape{[]int{70, 3, 55}, []int{22, 5, 30}, 12, 1}, o).withJoiner(9, j)
	}
	return slices.Concat(
		quick(agreeInEachType("joiner/types", func(dtype rnnt.DType) []*problem {
			return one(generate(30, dtype, tiny(5), regular).withJoiner(9, rnnt.Joiner{Dropout: 0.25}))
		})...),
		agreeInEachType("joiner/sizes", func(dtype rnnt.DType) (problems []*problem) {
			for i, size := range [][2]int{{1, 7}, {8, 64}, {17, 65}, {64, 3}, {130, 131}, {515, 20}, {24, 2100}} {
				p := generate(31, dtype, ragged(size[1]), regular).withJoiner(size[0], rnnt.Joiner{Activation: rnnt.Activation(i % 3)})
				p.shift, p.gradShift = i%2, i%3
				problems = append(problems, p)
			}
			return problems
		}),
		agreeInEachType("joiner/activations", func(dtype rnnt.DType) (problems []*problem) {
			for a := range backend.ActivationNames {
				j := rnnt.Joiner{Activation: rnnt.Activation(a)}
				problems = append(problems, generate(53, dtype, ragged(11), regular).withJoiner(19, j))
				j.Dropout, j.NegativeSlope = 0.3, -0.4
				problems = append(problems, generate(54, dtype, tiny(7), regular).withJoiner(300, j))
			}
			return problems
		}),
		quick(agree("joiner/activations/tiny", func() (problems []*problem) {
			for a := range backend.ActivationNames {
				problems = append(problems, generate(55, rnnt.F32, shape{[]int{2}, []int{1}, 3, 0}, regular).withJoiner(5, rnnt.Joiner{Activation: rnnt.Activation(a)}))
			}
			return problems
		})),
		agreeInEachType("joiner/adapter dropout", func(dtype rnnt.DType) (problems []*problem) {
			for i, half := range []int{1, 3, 4, 6, 8, 37, 64, 360} {
				j := rnnt.Joiner{Activation: rnnt.Activation(i % 2), Dropout: 0.3 * float64(i%3), AdapterDropout: 0.4}
				problems = append(problems, generate(56, dtype, tiny(7), rnnt.Options{Seed: uint64(i)}).withJoiner(2*half, j))
			}
			return append(problems, generate(57, dtype, tiny(7), regular).withJoiner(16, rnnt.Joiner{Activation: rnnt.ReLU, AdapterDropout: 1}))
		}),
		[]Case{{Name: "joiner/adapter dropout/an odd size", Run: func(d *rnnt.Device) error {
			_, err := generate(57, rnnt.F32, tiny(7), regular).withJoiner(5, rnnt.Joiner{AdapterDropout: 0.1}).run(d, 0)
			return refused(err, "with adapter_dropout it must be even")
		}}},
		quick(agree("joiner/adapter dropout/tiny", func() (problems []*problem) {
			for i, half := range []int{3, 8, 5, 2} {
				problems = append(problems, generate(58, floatTypes[i], shape{[]int{2}, []int{1}, 3, 0}, regular).withJoiner(2*half, rnnt.Joiner{Dropout: 0.2, AdapterDropout: 0.4}))
			}
			return problems
		})),
		agreeInEachType("joiner/many tiles", func(dtype rnnt.DType) []*problem {
			return one(long(dtype, rnnt.Options{Seed: 5, Reduction: rnnt.Mean}, rnnt.Joiner{MemoryBudget: 1, Dropout: 0.1, Activation: rnnt.ReLU}))
		}),
		[]Case{
			everything("joiner/variants", func() (problems []*problem) {
				for i, v := range variants {
					if !v.options.LogProbs {
						p := randomProblem(uint64(i), rnnt.F32, v.options).withJoiner(12, rnnt.Joiner{Activation: rnnt.Activation(i % 3)})
						problems = append(problems, p.withWindows(2+20*(i%2)))
					}
				}
				return append(problems, small(tdt, rnnt.Joiner{}, func(p *problem) { p.options.Omega, p.tokensOnly = 1, true }))
			}),
			agree("joiner/skipping", func() []*problem {
				return []*problem{
					long(rnnt.F32, regular, rnnt.Joiner{}),
					long(rnnt.F32, regular, rnnt.Joiner{SkipThreshold: new(0.0)}),
					long(rnnt.F32, tdt, rnnt.Joiner{}),
					long(rnnt.F32, rnnt.Options{Topology: rnnt.Constrained, ZeroInfinity: true}, rnnt.Joiner{}).withWindows(0),
				}
			}),
			{Name: "joiner/a high threshold skips", Run: func(d *rnnt.Device) error {
				p := long(rnnt.F32, regular, rnnt.Joiner{SkipThreshold: new(1e-3)})
				got, err := p.run(d, 1)
				if err != nil {
					return err
				}
				want := p.expected().grads["encoder"]
				if compareNorm("", got.grads["encoder"], want, joinerError(rnnt.F32)) == nil {
					return errors.New("a threshold of 1e-3 left the gradient exact, so nothing was skipped")
				}
				// A cell's gradient is at most twice its occupancy, and a frame's occupancy at least 1.
				return compareNorm("the gradient of encoder", got.grads["encoder"], want, 2e-3*float64(p.columns))
			}},
			agree("joiner/some gradients", func() (problems []*problem) {
				for i := range 4 {
					problems = append(problems, small(regular, rnnt.Joiner{}, func(p *problem) {
						p.joiner.unwanted = [4]bool{true, true, true, true}
						p.joiner.unwanted[i] = false
					}))
				}
				return append(problems, small(regular, rnnt.Joiner{}, func(p *problem) { p.joiner.bias = nil }))
			}),
			agree("joiner/edges", func() []*problem {
				return []*problem{
					generate(32, rnnt.F32, shape{[]int{1, 4}, []int{0, 0}, 5, 0}, regular).withJoiner(6, rnnt.Joiner{}),
					generate(33, rnnt.F32, shape{[]int{2}, []int{1100}, 5, 0}, regular).withJoiner(6, rnnt.Joiner{}),
					generate(34, rnnt.F32, shape{[]int{2}, []int{3}, 5, 0}, rnnt.Options{Topology: rnnt.Modified}).withJoiner(6, rnnt.Joiner{}),
					small(regular, rnnt.Joiner{Dropout: 1}, func(*problem) {}),
					small(regular, rnnt.Joiner{}, func(p *problem) { p.upstream = []float64{0, 0, 0} }),
					small(regular, rnnt.Joiner{}, func(p *problem) { p.joiner.bias[p.targets[0]] = -inf; p.options.ZeroInfinity = true }),
					small(regular, rnnt.Joiner{}, func(p *problem) { p.joiner.encoder[3], p.joiner.encoder[4] = 300, -300 }),
					small(rnnt.Options{SkipValidation: true}, rnnt.Joiner{}, func(p *problem) { p.frames[1], p.faulty = 99, map[int]bool{1: true} }),
				}
			}),
			agree("joiner/not finite", func() []*problem {
				return []*problem{
					small(regular, rnnt.Joiner{Activation: rnnt.ReLU, Dropout: 0.5}, func(p *problem) { p.upstream = []float64{1, inf, 2} }),
					small(regular, rnnt.Joiner{Activation: rnnt.ReLU}, func(p *problem) { p.joiner.encoder[13] = nan }),
					small(regular, rnnt.Joiner{}, func(p *problem) { p.joiner.predictor[2] = nan }),
				}
			}),
			agree("joiner/activations/extremes", func() (problems []*problem) {
				for a := range backend.ActivationNames {
					j := rnnt.Joiner{Activation: rnnt.Activation(a)}
					problems = append(problems,
						small(regular, j, func(p *problem) { p.joiner.encoder[13] = nan }),
						small(regular, j, func(p *problem) { p.joiner.encoder[3], p.joiner.encoder[4] = 12, -12 }),
						small(regular, j, func(p *problem) { clear(p.joiner.encoder[:10]); clear(p.joiner.predictor[:10]) }), // the slope at 0
					)
				}
				return problems
			}),
			agree("joiner/loss scaling", func() []*problem {
				return one(generate(35, rnnt.F16, ragged(11), regular).withJoiner(10, rnnt.Joiner{}).with(func(p *problem) { p.upstream = []float64{1024, 512, 1} }))
			}),
			{Name: "joiner/repeatable", Run: func(d *rnnt.Device) error {
				return long(rnnt.F32, regular, rnnt.Joiner{MemoryBudget: 1, Dropout: 0.1}).checkRepeatable(d)
			}},
		},
	)
}

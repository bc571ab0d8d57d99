package conformance

import (
	"slices"

	"github.com/gornnt/rnnt"
)

// everything checks all that a problem can be asked.
func everything(name string, build func() []*problem) Case {
	return Case{Name: name, Run: func(d *rnnt.Device) error {
		return forEach(d, build(), (*problem).checkLoss, (*problem).checkAlign, (*problem).checkPosteriors)
	}}
}

func (p *problem) scaled(scale float64) *problem {
	p.eachRow(func(_, _, _ int, row []float64) { p.fill(row, scale) })
	return p
}

// masked gives the value to every entry that is no blank, label or duration, and to a few labels.
func (p *problem) masked(value float64) *problem {
	p.eachRow(func(b, t, u int, row []float64) {
		for v := range p.tokens() {
			isLabel := u < p.labels[b] && v == p.targets[b*p.width+u]
			if v != p.blank() && (!isLabel || t == 1) {
				row[v] = value
			}
		}
	})
	return p
}

// trained makes one alignment dominate, with some doubt about when a label comes.
func (p *problem) trained(margin float64) *problem {
	p.eachRow(func(b, t, u int, row []float64) {
		for v := range row {
			row[v] += 40
		}
		due := (u + 1) * p.frames[b] / (p.labels[b] + 2)
		if u < p.labels[b] && t >= due {
			row[p.targets[b*p.width+u]] += margin
		}
		if u == p.labels[b] || t < due || t == due && u%3 == 0 {
			row[p.blank()] += margin
		}
	})
	return p
}

// valueCases vary what the tensors hold.
func valueCases() []Case {
	edit := func(o rnnt.Options, change func(*problem)) *problem {
		return generate(9, rnnt.F32, ragged(37), o).with(change)
	}
	noPath := func(p *problem) { p.row(1, 3, 4)[p.blank()] = -inf }
	return slices.Concat(
		agreeInEachType("masked vocabulary", func(dtype rnnt.DType) []*problem {
			return []*problem{
				generate(10, dtype, ragged(70), regular).masked(-inf),
				generate(10, dtype, ragged(70), regular).masked(lowest(dtype)),
				generate(10, dtype, ragged(70), rnnt.Options{LogProbs: true}).masked(-inf),
			}
		}),
		agreeInEachType("a masked row", func(dtype rnnt.DType) (problems []*problem) {
			for _, value := range []float64{-inf, lowest(dtype)} {
				p := generate(11, dtype, ragged(70), regular)
				copy(p.row(0, 2, 1), slices.Repeat([]float64{value}, p.vocab))
				problems = append(problems, p)
			}
			return problems
		}),
		agreeInEachType("logits in the hundreds", func(dtype rnnt.DType) []*problem {
			return one(generate(12, dtype, shape{[]int{30, 22}, []int{9, 12}, 20, 0}, regular).scaled(200))
		}),
		agreeInEachType("a trained model", func(dtype rnnt.DType) (problems []*problem) {
			for _, margin := range []float64{12, 20, 60} {
				problems = append(problems, generate(13, dtype, shape{[]int{120, 75}, []int{20, 9}, 30, 0}, regular).trained(margin))
			}
			return problems
		}),
		agreeInEachType("a bad row", func(dtype rnnt.DType) (problems []*problem) {
			for i, value := range []float64{nan, inf, nan, inf, nan, inf} {
				p := generate(14, dtype, ragged(37), rnnt.Options{Clamp: 0.01 * float64(i/2), LogProbs: i >= 4, ZeroInfinity: true})
				p.row(1, i%4, 4-i%5)[1+7*i] = value
				problems = append(problems, p)
			}
			return problems
		}),
		[]Case{
			agree("a cost beyond float16", func() []*problem {
				p := generate(15, rnnt.F16, shape{[]int{90}, []int{2}, 8, 0}, regular)
				p.eachRow(func(_, _, _ int, row []float64) { row[p.blank()] = -1000 })
				return one(p)
			}),
			everything("a bad row that no path visits", func() []*problem {
				return []*problem{
					edit(rnnt.Options{Topology: rnnt.Modified}, func(p *problem) { p.row(0, 0, 2)[5] = nan }),
					edit(regular, func(p *problem) { noPath(p); p.row(1, 3, 0)[5] = inf }),
				}
			}),
			agree("upstream gradients", func() []*problem {
				return []*problem{
					edit(regular, func(p *problem) { p.upstream = []float64{0, -3, 65536} }),
					edit(rnnt.Options{Clamp: 0.05, Reduction: rnnt.Mean}, func(p *problem) { p.upstream = []float64{-7} }),
				}
			}),
			agree("an upstream gradient that is not finite", func() []*problem {
				return []*problem{
					edit(rnnt.Options{Clamp: 0.05}, func(p *problem) { p.upstream = []float64{inf, 1, nan} }),
					edit(regular, func(p *problem) { noPath(p); p.upstream = []float64{1, -inf, 1} }),
					edit(rnnt.Options{LogProbs: true, Reduction: rnnt.Sum}, func(p *problem) { p.upstream = []float64{inf} }),
				}
			}),
			everything("no path", func() []*problem {
				return []*problem{edit(regular, noPath), edit(rnnt.Options{ZeroInfinity: true, Reduction: rnnt.Mean}, noPath)}
			}),
			everything("a cost far below zero", func() (problems []*problem) {
				for _, score := range []float64{1e9, 1e15} { // at the second, only the cost can be right
					p := generateScores(18, rnnt.F32, tiny(2), regular)
					p.eachRow(func(b, _, _ int, row []float64) {
						if b == 1 {
							row[0], row[1] = score, score
						}
					})
					problems = append(problems, p)
				}
				return problems
			}),
			agree("clamp", func() []*problem {
				return []*problem{generate(16, rnnt.F32, ragged(4), rnnt.Options{Clamp: 0.02}), edit(rnnt.Options{Clamp: 0.2, LogProbs: true}, noPath)}
			}),
			agree("mean volume of no labels", func() []*problem {
				return one(generate(17, rnnt.F32, shape{[]int{3, 2}, []int{0, 0}, 4, 0}, rnnt.Options{Reduction: rnnt.MeanVolume}))
			}),
		},
	)
}

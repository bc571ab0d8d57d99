package conformance

import (
	"context"
	"fmt"
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
)

// pairCase is a Case that makes each check of each pair that build returns.
func pairCase(name string, build func() []*pair, checks ...func(*pair, *rnnt.Device) error) Case {
	return Case{Name: "joiner/divergence/" + name, Run: func(d *rnnt.Device) error {
		for i, c := range build() {
			for _, check := range checks {
				if err := check(c, d); err != nil {
					return fmt.Errorf("pair %d, of %s and %s with %+v: %w", i, c.student.dtype, c.teacher.dtype, c.DivergenceOptions, err)
				}
			}
		}
		return nil
	}}
}

func diverges(name string, build func() []*pair) Case { return pairCase(name, build, (*pair).check) }

// manners has each combination of the weights and the symmetry, and some temperatures.
var manners = []rnnt.DivergenceOptions{
	{},
	{Weights: rnnt.Uniform, Symmetric: true, Temperature: 0.7},
	{Symmetric: true, Temperature: 2},
	{Weights: rnnt.Uniform},
}

func inEachManner(build func(rnnt.DivergenceOptions) *pair) (pairs []*pair) {
	for _, o := range manners {
		pairs = append(pairs, build(o))
	}
	return pairs
}

// smallPair is a ragged batch in float32.
func smallPair(o rnnt.Options, options rnnt.DivergenceOptions) *pair {
	return newPair(ragged(11), o, design{dtype: rnnt.F32, hidden: 10}, design{dtype: rnnt.F32, hidden: 13}, options)
}

// smallPairs is smallPair in each manner, with one edit.
func smallPairs(o rnnt.Options, edit func(*pair)) []*pair {
	return inEachManner(func(options rnnt.DivergenceOptions) *pair { return smallPair(o, options).with(edit) })
}

// twins are a trained model and its copy.
func twins(dtype rnnt.DType, o rnnt.Options, j rnnt.Joiner, sharpness float64, options rnnt.DivergenceOptions) *pair {
	build := func() *problem { return newModel(94, dtype, speech, o, j, sharpness).problem }
	return &pair{student: build(), teacher: build(), DivergenceOptions: options}
}

// distillation has a trained teacher, and a student that is less sure.
func distillation(dtype rnnt.DType, o rnnt.Options, options rnnt.DivergenceOptions) *pair {
	c := twins(dtype, o, rnnt.Joiner{}, 12, options)
	c.student = newModel(94, dtype, speech, o, rnnt.Joiner{}, 7).problem
	return c
}

// unusedByLabels is a token that is no label and no blank.
func (p *problem) unusedByLabels() int {
	for v := 0; ; v++ {
		if v != p.blank() && !slices.Contains(p.targets, v) {
			return v
		}
	}
}

func divergenceCases() (cases []Case) {
	for i, dtype := range floatTypes {
		cases = append(cases, divergenceCasesOfType(i, dtype)...)
	}
	return slices.Concat(cases, quickDivergenceCases(), divergenceOptionCases(), divergenceEdgeCases(), divergenceRefusalCases())
}

func quickDivergenceCases() []Case {
	return quick(diverges("tiny", func() (pairs []*pair) {
		options := []rnnt.Options{regular, {Durations: []int{0, 1}, HAT: true, Reduction: rnnt.MeanCell}, tdt, regular}
		for i, dtype := range floatTypes {
			student, teacher := design{dtype, 5, rnnt.Joiner{Dropout: 0.2}}, design{dtype: floatTypes[(i+1)%4], hidden: 3}
			pairs = append(pairs, newPair(shape{[]int{2, 3}, []int{1, 0}, 5, 0}, options[i], student, teacher, manners[i]))
		}
		return pairs
	}))
}

func divergenceCasesOfType(i int, dtype rnnt.DType) []Case {
	name := func(what string) string { return what + "/" + dtype.String() }
	return []Case{
		diverges(name("mixed types"), func() (pairs []*pair) {
			for k, other := range floatTypes {
				c := newPair(ragged(11), tdt, design{dtype: dtype, hidden: 9}, design{dtype: other, hidden: 16}, manners[(i+k)%4])
				c.wideGradients, c.student.shift, c.teacher.gradShift = k%2 == 1, k/2, k
				pairs = append(pairs, c)
			}
			return pairs
		}),
		diverges(name("activations"), func() (pairs []*pair) {
			for a := range backend.ActivationNames {
				student := rnnt.Joiner{Activation: rnnt.Activation(a), Dropout: 0.3 * float64(a%2), NegativeSlope: -0.4}
				teacher := rnnt.Joiner{Activation: rnnt.Activation(7 - a), Dropout: 0.2 * float64(a%3), AdapterDropout: 0.3 * float64(a/4)}
				pairs = append(pairs, newPair(tiny(7), regular, design{dtype, 19, student}, design{dtype, 12, teacher}, manners[1+a%2]))
			}
			return pairs
		}),
		// On a GPU these give a row each number of threads, and the last more entries than those keep in registers.
		diverges(name("vocabularies"), func() (pairs []*pair) {
			for k, vocab := range []int{2, 59, 60, 1025, 2049, 4097, 10300} {
				if s := (shape{[]int{2, 1}, []int{1, 0}, vocab, 0}); vocab < 100 || (i+k)%2 == 0 {
					pairs = append(pairs, newPair(s, tdt, design{dtype: dtype, hidden: 8}, design{dtype: dtype, hidden: 3}, manners[(i+k/2)%4]))
				}
			}
			return pairs
		}),
		pairCase(name("many tiles"), func() []*pair {
			s, j := shape{[]int{21, 3, 15}, []int{9, 5, 12}, 12, 1}, rnnt.Joiner{MemoryBudget: 1, Dropout: 0.1}
			return []*pair{newPair(s, rnnt.Options{Reduction: rnnt.Mean}, design{dtype, 9, j}, design{dtype, 8, j}, manners[1+i%2])}
		}, (*pair).check, (*pair).checkRepeatable),
		diverges(name("a trained teacher"), func() []*pair {
			return []*pair{
				distillation(dtype, regular, manners[0]).with(func(c *pair) { c.teacher.sparse = dtype != rnnt.F64 }),
				distillation(dtype, tdt, manners[2]),
			}
		}),
		pairCase(name("a model against itself"), func() []*pair {
			return inEachManner(func(o rnnt.DivergenceOptions) *pair { return twins(dtype, tdt, rnnt.Joiner{Dropout: 0.1}, 8, o) })
		}, (*pair).checkZero),
		// A cell costs 1e-6 or far less, which logits of 16 bits, or a sum of terms of both signs in float32, would lose.
		diverges(name("models that nearly agree"), func() (pairs []*pair) {
			for k, o := range []rnnt.Options{regular, tdt, {HAT: true}, regular} {
				c := twins(dtype, o, rnnt.Joiner{}, float64(3*k), manners[k])
				c.conditioning = 300
				c.teacher.joiner.bias = nil
				c.student.fill(c.student.joiner.bias, 1e-3)
				pairs = append(pairs, c)
			}
			return pairs
		}),
	}
}

func divergenceOptionCases() []Case {
	return []Case{
		diverges("variants", func() (pairs []*pair) {
			for i, v := range variants {
				if !v.options.LogProbs {
					c := smallPair(v.options, manners[i%4])
					c.teacher.withWindows(2 + 20*(i%2))
					pairs = append(pairs, c, smallPair(v.options, manners[(i+2)%4]))
				}
			}
			return append(pairs, smallPairs(regular, func(c *pair) { c.student.options.Topology = rnnt.Modified })...)
		}),
		diverges("reductions", func() (pairs []*pair) {
			for _, r := range []rnnt.Reduction{rnnt.None, rnnt.Sum, rnnt.Mean, rnnt.MeanCell} {
				pairs = append(pairs, smallPairs(regular, func(c *pair) {
					if c.student.options.Reduction, c.student.upstream = r, []float64{-1.5}; r == rnnt.None {
						c.student.upstream = []float64{0.5, 0, -3}
					}
				})...)
			}
			return pairs
		}),
		diverges("some gradients", func() (pairs []*pair) {
			for i := range 4 {
				pairs = append(pairs, smallPair(regular, manners[2]).with(func(c *pair) {
					c.student.joiner.unwanted, c.teacher.joiner.unwanted = [4]bool{true, true, true, true}, [4]bool{true, true, true, true}
					c.student.joiner.unwanted[i], c.teacher.joiner.unwanted[3-i] = i == 3, false
				}))
			}
			return append(pairs, smallPair(regular, manners[1]).with(func(c *pair) { c.student.joiner.bias = nil }))
		}),
		diverges("loss scaling", func() []*pair {
			half := design{dtype: rnnt.F16, hidden: 10}
			return []*pair{newPair(ragged(11), regular, half, half, manners[2]).with(func(c *pair) {
				c.student.upstream, c.wideGradients = []float64{65536, 512, 1}, true
			})}
		}),
		diverges("a small batch", func() []*pair {
			return smallPairs(tdt, func(c *pair) { c.student.asSmall().joiner.MemoryBudget = 1 })
		}),
		diverges("targets of another width and type", func() []*pair {
			return smallPairs(regular, func(c *pair) { c.teacher.withWidth(9).indexType = rnnt.I64 })
		}),
		diverges("sections", func() (pairs []*pair) {
			for _, c := range []*pair{
				distillation(rnnt.F32, tdt, manners[0]), distillation(rnnt.F32, tdt, manners[1]), distillation(rnnt.F32, tdt, manners[2]),
				distillation(rnnt.F64, regular, manners[0]), // many paths leave the computed cells through others that are left out
			} {
				c.student.joiner.bias[c.student.blank()]++ // or the two would tie alike, and their gradient be mostly rounding
				c.student.sectionSize, c.student.band, c.teacher.sectionSize, c.teacher.band = 16, 64, 8, 64
				pairs = append(pairs, c)
			}
			return pairs
		}),
		pairCase("a high threshold", func() []*pair {
			return []*pair{distillation(rnnt.F32, regular, manners[0]).with(func(c *pair) { c.teacher.joiner.SkipThreshold = new(1e-2) })}
		}, (*pair).checkLeftOut),
	}
}

func divergenceEdgeCases() []Case {
	mask := func(value float64, sides ...int) func(*pair) {
		return func(c *pair) {
			for _, side := range sides {
				c.sides()[side].joiner.bias[c.student.unusedByLabels()] = value
			}
		}
	}
	pathless := func(c *pair) {
		c.teacher.joiner.bias[c.teacher.blank()], c.student.joiner.bias[c.teacher.blank()] = -inf, -inf
	}
	return []Case{
		diverges("masked tokens", func() []*pair {
			return slices.Concat(
				smallPairs(regular, mask(-inf, 0, 1)), smallPairs(rnnt.Options{HAT: true}, mask(-inf, 0, 1)), smallPairs(regular, mask(-1e30, 0, 1)),
				smallPairs(regular, mask(-inf, 0)), smallPairs(regular, mask(-inf, 1)), smallPairs(regular, mask(-1e9, 1)),
				smallPairs(tdt, func(c *pair) { c.student.joiner.bias[15], c.teacher.joiner.bias[15] = -inf, -inf }),
			)
		}),
		// The blank has all but 1e-6 or so, which is all that the two can differ in.
		diverges("confident models", func() []*pair {
			return []*pair{smallPair(regular, manners[3]).with(func(c *pair) {
				c.student.joiner.bias[c.student.blank()], c.teacher.joiner.bias[c.teacher.blank()] = 18, 18
			})}
		}),
		diverges("no path", func() []*pair {
			return slices.Concat(
				smallPairs(regular, pathless),
				smallPairs(rnnt.Options{Reduction: rnnt.MeanCell}, pathless),
				smallPairs(regular, func(c *pair) { c.teacher.withWindows(9).windows[0], c.teacher.windows[1] = 50, 50 }),
			)
		}),
		diverges("one cell, and one token", func() []*pair {
			d := design{dtype: rnnt.F32, hidden: 4}
			return []*pair{
				newPair(shape{[]int{1}, []int{0}, 5, 0}, regular, d, d, manners[2]),
				newPair(shape{[]int{3}, []int{0}, 1, 0}, regular, d, d, manners[1]),
			}
		}),
		diverges("not finite", func() []*pair {
			return slices.Concat(
				smallPairs(regular, func(c *pair) { c.student.joiner.encoder[13] = nan }),
				smallPairs(tdt, func(c *pair) { c.teacher.joiner.predictor[2] = nan }),
				smallPairs(tdt, func(c *pair) { c.student.joiner.bias[12] = inf }),
				smallPairs(regular, func(c *pair) { c.student.upstream = []float64{1, inf, 2} }),
			)
		}),
	}
}

// mismatches are differences in utterance 1 of a smallPair, which only the device can find.
var mismatches = []struct {
	spoil   func(student, teacher *problem)
	message string
}{
	{func(_, t *problem) { t.frames[1] = 3 }, "the student and the teacher differ in logit_lengths[1]: 4 and 3"},
	{func(_, t *problem) { t.frames[1] = 99 }, "differ in logit_lengths[1]: 4 and 99"},
	{func(s, _ *problem) { s.frames[1] = 99 }, "differ in logit_lengths[1]: 99 and 4"},
	{func(s, t *problem) { s.frames[1], t.frames[1] = 0, 0 }, "logit_lengths[1] is 0"},
	{func(_, t *problem) { t.labels[1] = 2 }, "differ in target_lengths[1]: 4 and 2"},
	{func(s, t *problem) { s.targets[6], t.targets[6] = 1, 2 }, "differ in targets[1, 2]: 1 and 2"},
	{func(s, t *problem) { s.targets[6], t.targets[6] = -1, -1 }, "targets[1, 2] is -1"},
	{func(_, t *problem) { t.labels[1] = 3; t.withWidth(3).labels[1] = 4 }, "target_lengths[1] is 4, but the teacher's targets has 3 columns"},
	{func(_, t *problem) { t.withWindows(9).windows[10] = 50 }, "in the teacher: windows[1, 1] is (50, 10)"},
}

func divergenceRefusalCases() []Case {
	return []Case{
		{Name: "joiner/divergence/utterances that differ", Run: func(d *rnnt.Device) error {
			for i, m := range mismatches {
				c := smallPair(regular, manners[i%4])
				if m.spoil(c.student, c.teacher); i%3 == 0 {
					c.student.asSmall()
				}
				if _, err := c.run(d, true); refused(err, m.message) != nil {
					return refused(err, m.message)
				}
				c.student.options.SkipValidation, c.student.faulty = true, map[int]bool{1: true}
				if err := c.check(d); err != nil {
					return fmt.Errorf("without validation, where %s: %w", m.message, err)
				}
			}
			return nil
		}},
		{Name: "joiner/divergence/arguments", Run: checkDivergenceMisuses},
	}
}

func checkDivergenceMisuses(d *rnnt.Device) error {
	type arguments struct {
		student, teacher rnnt.Model
		rnnt.DivergenceOptions
		costs rnnt.Tensor
	}
	a, c := &arena{device: d}, smallPair(regular, manners[0])
	student, teacher, costs := c.student.upload(a), c.teacher.upload(a), a.output("costs", rnnt.F32, 0, 3)
	reshape := func(t *rnnt.Tensor, shape ...int) { *t = d.Wrap(t.Addr(), t.DType(), shape...) }
	for message, spoil := range map[string]func(*arguments){
		"differ in the batch size B: 3 and 2": func(x *arguments) {
			b := &x.teacher.Batch
			for _, t := range []*rnnt.Tensor{&b.Joiner.Encoder, &b.Joiner.Predictor, &b.Targets, &b.LogitLengths, &b.TargetLengths} {
				reshape(t, append([]int{2}, t.Shape()[1:]...)...)
			}
		},
		"differ in the frames T of encoder_out: 7 and 6":      func(x *arguments) { reshape(&x.teacher.Batch.Joiner.Encoder, 3, 6, 13) },
		"differ in the columns U+1 of predictor_out: 4 and 5": func(x *arguments) { reshape(&x.student.Batch.Joiner.Predictor, 3, 4, 10) },
		"differ in the vocabulary V of weight: 11 and 10": func(x *arguments) {
			reshape(&x.teacher.Batch.Joiner.Weight, 10, 13)
			reshape(&x.teacher.Batch.Joiner.Bias, 10)
		},
		"differ in blank: 10 and 0":                 func(x *arguments) { x.teacher.Options.Blank = 0 },
		"differ in hat: true and false":             func(x *arguments) { x.student.Options.HAT = true },
		"differ in durations: [] and [0 1]":         func(x *arguments) { x.teacher.Options.Durations = []int{0, 1} },
		"differ in big_blank_durations: [2] and []": func(x *arguments) { x.student.Options.BigBlankDurations = []int{2} },
		"in the teacher: dropout is 2":              func(x *arguments) { x.teacher.Batch.Joiner.Dropout = 2 },
		"compares two joiners":                      func(x *arguments) { x.student.Batch.Joiner = nil },
		"takes no ranges":                           func(x *arguments) { x.teacher.Batch.Ranges = x.teacher.Batch.Targets },
		"temperature is -1":                         func(x *arguments) { x.Temperature = -1 },
		"temperature is NaN":                        func(x *arguments) { x.Temperature = nan },
		"weights is 2":                              func(x *arguments) { x.Weights = 2 },
		"reduction is 3":                            func(x *arguments) { x.student.Options.Reduction = rnnt.MeanVolume },
		"costs has shape (2)":                       func(x *arguments) { reshape(&x.costs, 2) },
		"costs overlaps the teacher's bias":         func(x *arguments) { x.costs = d.Wrap(teacher.Joiner.Bias.Addr(), rnnt.F32, 3) },
		"only if the divergence is symmetric":       func(x *arguments) { x.teacher.Gradients.Bias = a.output("bias", rnnt.F32, 0, 11) },
		"in the teacher: the gradient of bias overlaps the gradient of bias": func(x *arguments) {
			x.Symmetric, x.student.Gradients.Bias = true, a.output("bias", rnnt.F32, 0, 11)
			x.teacher.Gradients = x.student.Gradients
		},
		"the divergence is limited to 2147418112": func(x *arguments) {
			for _, j := range []*rnnt.Joiner{x.student.Batch.Joiner, x.teacher.Batch.Joiner} {
				reshape(&j.Encoder, 3, 1<<16, j.Weight.Shape()[1])
				reshape(&j.Predictor, 3, 1<<14, j.Weight.Shape()[1])
			}
		},
	} {
		x := arguments{student: rnnt.Model{Batch: student, Options: regular}, teacher: rnnt.Model{Batch: teacher, Options: regular}, costs: costs}
		x.student.Batch.Joiner, x.teacher.Batch.Joiner = new(*student.Joiner), new(*teacher.Joiner)
		spoil(&x)
		var w rnnt.Workspace
		a.note(refused(rnnt.Divergence(context.Background(), &w, x.student, x.teacher, x.DivergenceOptions, x.costs, rnnt.Tensor{}), message))
		a.note(w.Free())
	}
	return a.close()
}

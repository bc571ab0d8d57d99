package reference

import (
	"math"
	"slices"
)

// Divergence returns the sum over an utterance's cells of weight x KL(teacher || student), and its gradient with respect to the
// student's logits. NaN or +Inf in either row of a cell makes the cost, and that row's gradient, NaN.
func Divergence(student, teacher [][][]float64, weights [][]float64, temperature float64, o Options) (cost float64, grad [][][]float64) {
	student, teacher = divided(student, temperature), divided(teacher, temperature)
	logQ, logP := normalize(student, o), normalize(teacher, o)
	grad = zerosLike(student)
	for t := range student {
		for u, g := range grad[t] {
			weight := weights[t][u]
			if !(slices.Max(slices.Concat(student[t][u], teacher[t][u])) < math.Inf(1)) {
				weight = math.NaN()
			}
			cost += 0 * weight
			for v, log := range logP[t][u] {
				if p := math.Exp(log); p > 0 && weight != 0 {
					cost += weight * p * (log - logQ[t][u][v])
					g[v] = -p
				}
			}
			toLogits(g, student[t][u], logQ[t][u], Options{Blank: o.Blank, HAT: o.HAT, Durations: o.Durations})
			for v := range g {
				g[v] *= weight / temperature
			}
		}
	}
	return cost, grad
}

func divided(rows [][][]float64, by float64) [][][]float64 {
	out := zerosLike(rows)
	for t := range rows {
		for u, row := range rows[t] {
			for v, z := range row {
				out[t][u][v] = z / by
			}
		}
	}
	return out
}

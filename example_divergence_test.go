package rnnt_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gornnt/rnnt"
)

// A student with one hidden unit learns from a teacher with two, in the cells that the teacher's paths visit.
func ExampleDivergence() {
	const B, T, U, V = 1, 2, 1, 3
	model := func(hidden int, encoder, predictor, weight []float32) rnnt.Model {
		return rnnt.Model{Batch: rnnt.Batch{
			Joiner: &rnnt.Joiner{
				Encoder:   rnnt.Host(encoder, B, T, hidden),
				Predictor: rnnt.Host(predictor, B, U+1, hidden),
				Weight:    rnnt.Host(weight, V, hidden),
			},
			Targets:       rnnt.Host([]int32{2}, B, U),
			LogitLengths:  rnnt.Host([]int32{T}),
			TargetLengths: rnnt.Host([]int32{U}),
		}}
	}
	teacher := model(2, []float32{0.5, -1, 1, 0}, []float32{0, 0.5, -0.5, 1}, []float32{1, 0, 0, 1, -1, 1})
	weight, gradient := make([]float32, V), make([]float32, V)
	student := model(1, []float32{-1, 0}, []float32{0, 1}, weight)
	student.Gradients.Weight = rnnt.Host(gradient, V, 1)

	var w rnnt.Workspace
	costs := make([]float32, B)
	for range 3 {
		if err := rnnt.Divergence(context.Background(), &w, student, teacher, rnnt.DivergenceOptions{}, rnnt.Host(costs), rnnt.Tensor{}); err != nil {
			log.Fatal(err)
		}
		fmt.Printf("cost %.3f\n", costs[0])
		for v := range weight {
			weight[v] -= gradient[v]
		}
	}
	// Output:
	// cost 0.239
	// cost 0.177
	// cost 0.153
}

// Package workload holds the shapes that the loss is timed on.
package workload

import (
	"math"
	"math/rand/v2"
)

// Lengths are one utterance's frames and labels.
type Lengths struct{ Frames, Labels int }

// A Workload is a kind of batch.
type Workload struct {
	Name  string
	Vocab int
	// Batch is the standard batch size. CPUBatch keeps float32 logits under 2 GB.
	Batch, CPUBatch int
	// ByDefault is set if a benchmark runs it without being asked.
	ByDefault bool

	draw func(*rand.Rand) Lengths
}

// Corpus names the workload whose lengths a file may replace.
const Corpus = "libri"

// Standard lists the workloads.
var Standard = []Workload{
	{Name: Corpus, Vocab: 500, Batch: 30, CPUBatch: 8, ByDefault: true, draw: likeLibriSpeech},
	{Name: "vocab", Vocab: 5000, Batch: 32, CPUBatch: 8, ByDefault: true, draw: between(Lengths{150, 20}, Lengths{150, 20})},
	{Name: "long", Vocab: 52, Batch: 16, CPUBatch: 4, ByDefault: true, draw: between(Lengths{1500, 300}, Lengths{1500, 300})},
	{Name: "chars", Vocab: 28, Batch: 32, CPUBatch: 32, ByDefault: true, draw: between(Lengths{150, 40}, Lengths{150, 40})},
	{Name: "medium", Vocab: 1024, Batch: 128, CPUBatch: 8, draw: between(Lengths{227, 40}, Lengths{244, 96})},
	{Name: "large", Vocab: 1024, Batch: 128, CPUBatch: 1, draw: between(Lengths{850, 380}, Lengths{890, 420})},
}

// Draw returns the lengths of a batch. They are the same in every run,
// and a smaller batch is the start of a larger one.
func (w Workload) Draw(batch int) []Lengths {
	random := rand.New(rand.NewPCG(1, 1))
	lengths := make([]Lengths, batch)
	for i := range lengths {
		lengths[i] = w.draw(random)
	}
	return lengths
}

// Longest returns the lengths that a batch is padded to.
func Longest(batch []Lengths) (most Lengths) {
	for _, l := range batch {
		most = Lengths{max(most.Frames, l.Frames), max(most.Labels, l.Labels)}
	}
	return most
}

func between(least, most Lengths) func(*rand.Rand) Lengths {
	return func(r *rand.Rand) Lengths {
		return Lengths{least.Frames + r.IntN(most.Frames-least.Frames+1), least.Labels + r.IntN(most.Labels-least.Labels+1)}
	}
}

// Quantiles of LibriSpeech's lengths with 40 ms frames and 500 word pieces.
// The longest are cut to the workload's limits.
var (
	quantiles      = [...]float64{0, 0.05, 0.25, 0.5, 0.75, 0.95, 1}
	frameQuantiles = [...]float64{34, 105, 285, 343, 384, 432, 437}
	labelQuantiles = [...]float64{2, 22, 57, 71, 83, 98, 101}
)

// likeLibriSpeech draws frames and labels through a Gaussian copula.
func likeLibriSpeech(r *rand.Rand) Lengths {
	const rho = 0.82
	x := r.NormFloat64()
	y := rho*x + math.Sqrt(1-rho*rho)*r.NormFloat64()
	return Lengths{atQuantile(frameQuantiles[:], x), atQuantile(labelQuantiles[:], y)}
}

// atQuantile interpolates values at the quantile of the standard normal number z.
func atQuantile(values []float64, z float64) int {
	q := math.Erfc(-z/math.Sqrt2) / 2
	i := 1
	for quantiles[i] < q {
		i++
	}
	share := (q - quantiles[i-1]) / (quantiles[i] - quantiles[i-1])
	return int(math.Round(values[i-1] + share*(values[i]-values[i-1])))
}

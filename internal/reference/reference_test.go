package reference

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

const vocab = 6

var variants = map[string]Options{
	"regular":              {},
	"log-probs":            {Blank: 5, LogProbs: true},
	"delay":                {DelayPenalty: 0.3},
	"modified":             {Modified: true},
	"constrained":          {Constrained: true, DelayPenalty: 0.1},
	"hat":                  {HAT: true},
	"hat constrained":      {HAT: true, Constrained: true},
	"multi-blank":          {Blank: 5, BigBlanks: []int{2, 3}, Sigma: 0.05},
	"multi-blank modified": {Blank: 5, BigBlanks: []int{3}, Modified: true},
	"tdt":                  {Blank: 5, Durations: []int{0, 1, 3}, Sigma: 0.05},
	"tdt without 0":        {Durations: []int{2, 1}},
	"tdt hat":              {HAT: true, Durations: []int{0, 2}, DelayPenalty: 0.2},
}

func randomMatrix(rng *rand.Rand, rows, columns int) [][]float64 {
	m := matrix(rows, columns)
	for _, row := range m {
		for i := range row {
			row[i] = rng.NormFloat64()
		}
	}
	return m
}

func randomUtterance(rng *rand.Rand, o Options) Utterance {
	var x Utterance
	frames, windowed := 1+rng.IntN(5), rng.IntN(3) == 0
	for range rng.IntN(4) {
		x.Labels = append(x.Labels, 1+rng.IntN(2))
		if first := rng.IntN(frames) - 1; windowed {
			x.Windows = append(x.Windows, [2]int{first, first + 3})
		}
	}
	ranged := rng.IntN(3) == 0
	for t := range frames {
		x.Rows = append(x.Rows, randomMatrix(rng, len(x.Labels)+1, vocab+len(o.Durations)))
		if first := t * len(x.Labels) / frames; ranged {
			x.Ranges = append(x.Ranges, [2]int{first, first + 1})
		}
	}
	return x
}

// A path is a probability, and the cells that it leaves by a label.
type path struct {
	p     float64
	emits []emission
}

type emission struct {
	node
	duration int
}

// enumerate walks every path, with plain probabilities and none of the package's code.
func enumerate(x Utterance, o Options) (paths []path) {
	frames, labels := len(x.Rows), len(x.Labels)
	prob := func(t, u, v int) float64 {
		row, total := x.Rows[t][u], 0.0
		if x.Ranges != nil && (u < x.Ranges[t][0] || u > x.Ranges[t][1]) {
			return 0
		}
		if o.LogProbs {
			return math.Exp(row[v])
		}
		for i, z := range row {
			if (i < vocab) == (v < vocab) && (!o.HAT || i != o.Blank) {
				total += math.Exp(z)
			}
		}
		switch blank := 1 / (1 + math.Exp(-row[o.Blank])); {
		case o.HAT && v == o.Blank:
			return blank
		case o.HAT && v < vocab:
			return (1 - blank) * math.Exp(row[v]) / total
		}
		return math.Exp(row[v]) / total
	}
	var walk func(t, u int, p float64, emits []emission)
	walk = func(t, u int, p float64, emits []emission) {
		if t >= frames {
			if t == frames && u == labels {
				paths = append(paths, path{p, emits})
			}
			return
		}
		p *= math.Exp(-o.Sigma)
		blank := func(d int, q float64) { walk(t+d, u, p*q, emits) }
		label := func(d int, q float64) {
			if u < labels && (x.Windows == nil || t >= x.Windows[u][0] && t <= x.Windows[u][1]) {
				q *= prob(t, u, x.Labels[u]) * math.Exp(o.DelayPenalty*(float64(frames)-1-2*float64(t))/2)
				walk(t+d, u+1, p*q, append(slices.Clone(emits), emission{node{t, u}, d}))
			}
		}
		if o.Durations != nil {
			for i, d := range o.Durations {
				if d > 0 {
					blank(d, prob(t, u, o.Blank)*prob(t, u, vocab+i))
				}
				if t+d < frames {
					label(d, prob(t, u, vocab+i))
				}
			}
			return
		}
		blank(1, prob(t, u, o.Blank))
		for i, d := range o.BigBlanks {
			blank(d, prob(t, u, o.Blank-1-i))
		}
		switch {
		case o.Constrained && u < labels:
			label(1, prob(t, u+1, o.Blank))
		case o.Modified:
			label(1, 1)
		default:
			label(0, 1)
		}
	}
	walk(0, 0, 1, nil)
	return paths
}

func near(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if got != want && !(math.Abs(got-want) <= tolerance) {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

func forEachVariant(t *testing.T, check func(*testing.T, Utterance, Options)) {
	for name, o := range variants {
		t.Run(name, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(1, 2))
			for range 30 {
				check(t, randomUtterance(rng, o), o)
			}
		})
	}
}

func TestAgainstEveryPath(t *testing.T) {
	forEachVariant(t, func(t *testing.T, x Utterance, o Options) {
		r, total, best, through := Solve(x, o), 0.0, path{}, map[node]float64{}
		for _, p := range enumerate(x, o) {
			total += p.p
			if p.p > best.p {
				best = p
			}
			for _, n := range p.emits {
				through[n.node] += p.p
			}
		}
		near(t, "the cost", r.Cost, -math.Log(total), 1e-12)
		near(t, "the best score", r.BestScore, math.Log(best.p), 1e-12)
		if total == 0 {
			return
		}
		var frames, durations []int
		for _, n := range best.emits {
			frames, durations = append(frames, n.t), append(durations, n.duration)
		}
		near(t, "the Viterbi path's score", AlignedScore(x, o, frames, durations), r.BestScore, 1e-12)
		for f, row := range r.Label {
			for u, got := range row {
				near(t, "a label's posterior", got, through[node{f, u}]/total, 1e-12)
			}
		}
	})
}

func checkSlopes(t *testing.T, values, grads [][]float64, cost func() float64) {
	t.Helper()
	const step = 1e-5
	for i, row := range values {
		for j, z := range row {
			row[j] = z + step
			above := cost()
			row[j] = z - step
			below := cost()
			row[j] = z
			grad := 0.0 // of a row outside the ranges
			if grads[i] != nil {
				grad = grads[i][j]
			}
			near(t, "a gradient", grad, (above-below)/(2*step), 1e-7)
		}
	}
}

func TestAgainstFiniteDifferences(t *testing.T) {
	forEachVariant(t, func(t *testing.T, x Utterance, o Options) {
		if r := Solve(x, o); !math.IsInf(r.Cost, 1) {
			checkSlopes(t, slices.Concat(x.Rows...), slices.Concat(r.Grad...), func() float64 { return Solve(x, o).Cost })
		}
	})
}

func TestDivergenceAgainstFiniteDifferences(t *testing.T) {
	forEachVariant(t, func(t *testing.T, x Utterance, o Options) {
		rng, columns := rand.New(rand.NewPCG(7, 8)), len(x.Labels)+1
		teacher, weights := zerosLike(x.Rows), randomMatrix(rng, len(x.Rows), columns)
		for f := range teacher {
			teacher[f] = randomMatrix(rng, columns, len(x.Rows[0][0]))
		}
		o.LogProbs = false
		_, grad := Divergence(x.Rows, teacher, weights, 1.5, o)
		checkSlopes(t, slices.Concat(x.Rows...), slices.Concat(grad...), func() float64 {
			cost, _ := Divergence(x.Rows, teacher, weights, 1.5, o)
			return cost
		})
	})
}

func TestDivergenceOfKnownDistributions(t *testing.T) {
	// At a temperature of 2, the tokens have (1/2, 1/2) under the student and (1/4, 3/4) under the teacher, and the durations the reverse.
	even, uneven := []float64{5, 5}, []float64{0, 2 * math.Log(3)}
	student, teacher := [][][]float64{{slices.Concat(even, uneven)}}, [][][]float64{{slices.Concat(uneven, even)}}
	cost, _ := Divergence(student, teacher, [][]float64{{3}}, 2, Options{Durations: []int{0, 1}})
	want := 3 * (math.Log(1.0/2)/4 + math.Log(3.0/2)*3/4 + math.Log(2)/2 + math.Log(2.0/3)/2)
	if !(math.Abs(cost-want) < 1e-14) {
		t.Errorf("the cost is %v, want %v", cost, want)
	}
}

func TestPruneRangesFollowOnePath(t *testing.T) {
	// The path emits one label at frame 1, and three at frame 3, which a range of three columns cannot hold.
	blank, label := matrix(7, 6), matrix(7, 6)
	for f, u := range []int{0, 1, 1, 4, 4, 4} {
		blank[f][u] = 1
	}
	label[1][0], label[3][1], label[3][2], label[3][3] = 1, 1, 1, 1
	for step, want := range map[int][]int{2: {0, 0, 0, 0, 2, 2, 2}, 1: {0, 0, 0, 1, 2, 2, 2}} {
		if got := PruneRanges(blank, label, 6, 4, 3, step); !slices.Equal(got, want) {
			t.Errorf("with a step of %d the starts are %v, want %v", step, got, want)
		}
	}
}

func TestPruneRangesLeaveAPath(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	for range 200 {
		frames, width := 1+rng.IntN(8), 2+rng.IntN(3)
		x := Utterance{Labels: slices.Repeat([]int{1}, rng.IntN(frames*(width-1)+1))}
		columns := max(len(x.Labels)+1, width)
		for _, start := range PruneRanges(randomMatrix(rng, frames, columns), randomMatrix(rng, frames, columns), frames, len(x.Labels), width, width-1) {
			x.Rows, x.Ranges = append(x.Rows, matrix(len(x.Labels)+1, 2)), append(x.Ranges, [2]int{start, start + width - 1})
		}
		if math.IsInf(Solve(x, Options{}).Cost, 1) {
			t.Fatalf("the ranges %v leave no path for %d labels", x.Ranges, len(x.Labels))
		}
	}
}

func TestFastEmitScalesTheLabelsTerm(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	x := Utterance{Labels: []int{2, 1}, Rows: [][][]float64{randomMatrix(rng, 3, vocab), randomMatrix(rng, 3, vocab)}}
	plain, fast := Solve(x, Options{LogProbs: true}), Solve(x, Options{LogProbs: true, FastEmit: 0.5})
	near(t, "the cost", fast.Cost, plain.Cost, 0)
	near(t, "the blank's gradient", fast.Grad[0][0][0], -plain.Blank[0][0], 1e-15)
	near(t, "the label's gradient", fast.Grad[0][0][2], -1.5*plain.Label[0][0], 1e-15)
}

func TestJoinerAgainstFiniteDifferences(t *testing.T) {
	for activation := range Activations {
		rng := rand.New(rand.NewPCG(5, 6))
		j := Joiner{
			Encoder: randomMatrix(rng, 3, 4), Predictor: randomMatrix(rng, 3, 4),
			Weight: randomMatrix(rng, vocab, 4), Bias: randomMatrix(rng, 1, vocab)[0],
			Activation: activation, NegativeSlope: 0.2, Mask: func(t, u, h int) float64 { return float64((t + u + h) % 3) },
		}
		solve := func() Result { return Solve(Utterance{Rows: j.Logits(), Labels: []int{1, 2}}, Options{}) }
		all := func(j Joiner) [][]float64 {
			return slices.Concat(j.Encoder, j.Predictor, j.Weight, [][]float64{j.Bias})
		}
		checkSlopes(t, all(j), all(j.Backward(solve().Grad)), func() float64 { return solve().Cost })
	}
}

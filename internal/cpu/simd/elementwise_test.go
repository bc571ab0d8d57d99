package simd

import (
	"math"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/reference"
)

// An elementwise kernel must give want(i, x, y) to within relative * |want| + absolute.
type elementwise[T Float] struct {
	name               string
	kernel             func(x, y []T)
	draw               func(*rand.Rand) float64
	want               func(i int, x, y float64) float64
	relative, absolute float64
}

func dtypeOf[T Float]() backend.DType {
	if unsafe.Sizeof(T(0)) == 4 {
		return backend.F32
	}
	return backend.F64
}

func (e elementwise[T]) check(t *testing.T) {
	random, first, second := rand.New(rand.NewPCG(4, 4)), newArena(t, 4096), newArena(t, 4096)
	place := func(a *arena, n, shift int) []float64 {
		values := make([]float64, n)
		for i := range values {
			values[i] = e.draw(random)
		}
		return a.place(dtypeOf[T](), shift, values).values(t)
	}
	eachShape(func(n, shift int) {
		x, y := place(first, n, shift), place(second, n, shift*3%16)
		e.kernel(view[T](first), view[T](second))
		for i, got := range first.values(t) {
			if want := e.want(i, x[i], y[i]); !near(got, want, e.relative*math.Abs(want)+e.absolute) {
				t.Fatalf("%s in %T, n=%d shift=%d: %v and %v at %d gave %v, want %v", e.name, T(0), n, shift, x[i], y[i], i, got, want)
			}
		}
	})
}

// spread draws numbers of either sign from 1e-6 to limit, and now and then a special one.
func spread(limit float64, special ...float64) func(*rand.Rand) float64 {
	return func(r *rand.Rand) float64 {
		if i := r.IntN(20); i < len(special) {
			return special[i]
		}
		return math.Copysign(1e-6*math.Pow(limit/1e-6, r.Float64()), r.Float64()-0.5)
	}
}

func TestFloat64Functions(t *testing.T) {
	atEachLevel(t, func(t *testing.T, k *Kernels) {
		for _, e := range []elementwise[float64]{
			{"Exp", func(x, _ []float64) { k.Exp(x) }, spread(700, 0, -inf, nan, -1e300, -750), func(_ int, x, _ float64) float64 { return math.Exp(x) }, 8e-16, 0},
			{"Log", func(x, _ []float64) { k.Log(x) }, func(r *rand.Rand) float64 { return math.Exp(spread(700, 0)(r)) }, func(_ int, x, _ float64) float64 { return math.Log(x) }, 8e-16, 0},
			{"LogAdd", k.LogAdd, spread(100, 0, -inf, -inf, inf, -math.MaxFloat64), func(_ int, x, y float64) float64 {
				if x == y {
					return x + math.Ln2
				}
				return max(x, y) + math.Log1p(math.Exp(-math.Abs(x-y)))
			}, 5e-16, 5e-16},
		} {
			e.check(t)
		}
	})
}

func TestLayer(t *testing.T) {
	atEachLevel(t, func(t *testing.T, k *Kernels) {
		testLayer(t, &k.Single, 6e-7, 1e-37)
		testLayer(t, &k.Double, 1e-15, 1e-300)
	})
}

func testLayer[T Float](t *testing.T, l *Layer[T], tolerance, tiny float64) {
	wide, finite := spread(200, 0, inf, -inf, nan, 1e30), spread(200, 0, 1e30, -1e30)
	ofSum := func(f func(float64) float64) func(int, float64, float64) float64 {
		return func(_ int, x, y float64) float64 { return f(float64(T(x) + T(y))) }
	}
	kernels := []elementwise[T]{{"Add", l.Add, wide, ofSum(func(x float64) float64 { return x }), 0, 0}}
	for a, name := range backend.ActivationNames {
		const negativeSlope = -0.25
		f, define := l.Activations[a], reference.Activations[name]
		// The textbook's GELU cancels in its negative tail, so there the error is measured beside 1.
		absolute := map[string]float64{"sigmoid": tiny, "silu": 200 * tiny, "gelu": tolerance, "gelu_tanh": tolerance}[name]
		kernels = append(kernels, elementwise[T]{name, func(x, y []T) { f.Apply(x, y, negativeSlope) }, wide, ofSum(func(x float64) float64 {
			y, _ := define(x, negativeSlope)
			return y
		}), tolerance, absolute}, elementwise[T]{name + "'s slope", func(x, y []T) {
			for i := range x {
				x[i] = -1
			}
			f.Chain(x, y, negativeSlope)
		}, finite, func(_ int, _, y float64) float64 {
			_, slope := define(y, negativeSlope)
			return -slope
		}, 4 * tolerance, 4 * tolerance})
	}
	for _, below := range []uint32{1, 20000, 1 << 16} {
		const row = 0xfedcba98
		kernels = append(kernels, elementwise[T]{"Drop", func(x, _ []T) { l.Drop(x, row, below, 2) }, wide, func(i int, x, _ float64) float64 {
			if (backend.Mask{Below: below}).Keeps(row, i) {
				return 2 * x
			}
			return 0 * x
		}, 0, 0})
	}
	for _, e := range kernels {
		e.check(t)
	}
	testMultiply(t, l)
	testDot(t, l)
	testDots(t, l)
}

// Small integers make every sum exact.
func testDot[T Float](t *testing.T, l *Layer[T]) {
	random, first, second := rand.New(rand.NewPCG(6, 6)), newArena(t, 4096), newArena(t, 4096)
	eachShape(func(n, shift int) {
		x, y, want := make([]float64, n), make([]float64, n), 0.0
		for i := range x {
			x[i], y[i] = float64(random.IntN(41)-20), float64(random.IntN(41)-20)
			want += x[i] * y[i]
		}
		got := l.Dot(view[T](first.place(dtypeOf[T](), shift, x)), view[T](second.place(dtypeOf[T](), shift*3%16, y)))
		if float64(got) != want {
			t.Fatalf("Dot in %T, n=%d shift=%d: got %v, want %v", got, n, shift, got, want)
		}
	})
}

// Small integers make every sum exact.
func testDots[T Float](t *testing.T, l *Layer[T]) {
	random := rand.New(rand.NewPCG(7, 7))
	var arenas [1 + DotRows]*arena
	for i := range arenas {
		arenas[i] = newArena(t, 4096)
	}
	eachShape(func(n, shift int) {
		var vectors [1 + DotRows][]T
		var rows [DotRows]*T
		var got, want [DotRows]T
		for k := range vectors {
			values := make([]float64, n)
			for i := range values {
				values[i] = float64(random.IntN(41) - 20)
			}
			vectors[k] = view[T](arenas[k].place(dtypeOf[T](), shift*(k+1)%16, values))
		}
		for k := range rows {
			rows[k], want[k] = unsafe.SliceData(vectors[1+k]), dot(vectors[0], vectors[1+k])
		}
		if l.Dots(vectors[0], &rows, &got); got != want {
			t.Fatalf("Dots, n=%d shift=%d: got %v, want %v", n, shift, got, want)
		}
	})
}

// Small integers make every sum exact.
func testMultiply[T Float](t *testing.T, l *Layer[T]) {
	random, width := rand.New(rand.NewPCG(5, 5)), PanelBytes/dtypeOf[T]().Size()
	arenas := [3]*arena{newArena(t, 1<<14), newArena(t, 1<<14), newArena(t, 1<<14)}
	for depth := 1; depth <= 34; depth++ {
		for _, strides := range [][2]int{{depth + 1, 1}, {1, PanelRows + 3}} {
			aRow, aStep, bRow, cRow := strides[0], strides[1], width+depth%3, width+depth%5
			var m [3][]float64
			for i, n := range [3]int{(PanelRows-1)*aRow + (depth-1)*aStep + 1, (depth-1)*bRow + width, (PanelRows-1)*cRow + width} {
				for range n {
					m[i] = append(m[i], float64(random.IntN(41)-20))
				}
				arenas[i].place(dtypeOf[T](), depth%17-1, m[i])
			}
			l.Multiply(&view[T](arenas[2])[0], cRow, &view[T](arenas[0])[0], aRow, aStep, &view[T](arenas[1])[0], bRow, depth)
			for i, got := range arenas[2].values(t) {
				want := m[2][i]
				for k := 0; k < depth && i%cRow < width; k++ {
					want += m[0][i/cRow*aRow+k*aStep] * m[1][k*bRow+i%cRow]
				}
				if got != want {
					t.Fatalf("Multiply in %T, depth %d: entry %d is %v, want %v", T(0), depth, i, got, want)
				}
			}
		}
	}
}

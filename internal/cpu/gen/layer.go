package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These are simd.PanelRows, simd.PanelBytes and simd.DotRows.
const panelRows, panelBytes, dotRows = 6, 256, 5

// layer generates the joiner's kernels, and returns the Go value that lists them.
func (v vectors) layer() string {
	multiply, add, dot, dots, activations := v.multiply(), v.addKernel(), v.dot(), v.dots(), v.activationKernels()
	drop := "drop[float64]"
	if v.size == 4 {
		drop = v.drop()
	}
	return fmt.Sprintf("Layer[%s]{\nMultiply: %s,\nAdd: %s,\nDot: %s,\nDots: %s,\nActivations: Activations[%[1]s]{\n%[6]s},\nDrop: %s,\n}",
		v.goType(), multiply, add, dot, dots, activations, drop)
}

// multiply keeps panelRows rows of sums in three quarters of the registers: a whole panel in AVX-512, a quarter of one in AVX2.
func (v vectors) multiply() string {
	name := v.function("multiply"+v.suffix(), fmt.Sprintf("c *%[1]s, cRow int, a *%[1]s, aRow, aStep int, b *%[1]s, bRow, depth int", v.goType()))
	restore := flushSubnormals()
	stride := func(name string) reg.Register {
		r := integer(name)
		IMUL3Q(U8(v.size), r, r)
		return r
	}
	cRow, aRow, aStep, bRow, offset, width := stride("cRow"), stride("aRow"), stride("aStep"), stride("bRow"), counter(), GP64()
	across := v.bytes / 16
	MOVQ(U32(panelBytes), width)
	loop(offset, width, across*v.bytes, func() {
		eachOfC := func(f func(row, k int, m Mem)) {
			c := integer("c")
			ADDQ(offset, c)
			for row := range panelRows {
				for k := range across {
					f(row, k, Mem{Base: c, Disp: k * v.bytes})
				}
				ADDQ(cRow, c)
			}
		}
		var sums [panelRows][]reg.VecVirtual
		eachOfC(func(row, _ int, m Mem) {
			if sums[row] = append(sums[row], v.zero()); m.Disp%64 == 0 {
				PREFETCHT0(m)
			}
		})
		a, b, depth := [2]reg.Register{integer("a"), GP64()}, integer("b"), integer("depth")
		LEAQ(Mem{Base: a[0], Index: aRow, Scale: 2}, a[1])
		ADDQ(aRow, a[1])
		ADDQ(offset, b)

		top := newLabel("depth")
		Label(string(top))
		var factors []reg.VecVirtual
		for k := range across {
			factors = append(factors, v.copyOf(Mem{Base: b, Disp: k * v.bytes}))
		}
		for row := range panelRows {
			m := Mem{Base: a[row/3]}
			if row%3 > 0 {
				m.Index, m.Scale = aRow, uint8(row%3)
			}
			x := v.broadcast(m)
			for k, factor := range factors {
				v.addProduct(sums[row][k], x, factor)
			}
		}
		ADDQ(aStep, a[0])
		ADDQ(aStep, a[1])
		ADDQ(bRow, b)
		DECQ(depth)
		JNZ(top)

		eachOfC(func(row, k int, m Mem) {
			v.add(sums[row][k], sums[row][k], m)
			VMOVUPS(sums[row][k], m)
		})
	})
	restore()
	finish()
	return name
}

func (v vectors) addKernel() string {
	name := v.function("add"+v.suffix(), "x, y []"+v.goType())
	v.elementwise(func(x ...reg.VecVirtual) { v.add(x[0], x[0], x[1]) }, "y")
	return name
}

// dot keeps four sums, to hide the latency of an addition.
func (v vectors) dot() string {
	name := v.function("dot"+v.suffix(), "x, y []"+v.goType(), v.goType())
	restore := flushSubnormals()
	x, y, n, i := base("x"), base("y"), length("x"), counter()
	sums := []reg.VecVirtual{v.zero(), v.zero(), v.zero(), v.zero()}
	at := func(start reg.Register, k int) Mem {
		return Mem{Base: start, Index: i, Scale: uint8(v.size), Disp: k * v.bytes}
	}
	for _, count := range []int{len(sums), 1} {
		loop(i, n, count*v.lanes(), func() {
			for k := range count {
				v.addProduct(sums[k], v.copyOf(at(x, k)), at(y, k))
			}
		})
	}
	v.tail(i, n, func(load, _ func(Mem, Op)) {
		a, b := v.vector(), v.vector()
		load(at(x, 0), a)
		load(at(y, 0), b)
		v.addProduct(sums[1], a, b)
	})
	total := v.zero()
	fold(total, sums, v.add)
	v.reduce(total, v.add)
	result, err := ReturnIndex(0).Resolve()
	check(err)
	pick(v, VMOVSS, VMOVSD)(total.AsX(), result.Addr)
	restore()
	finish()
	return name
}

// dots loads each vector of x once for all rows, and keeps two sums for each.
func (v vectors) dots() string {
	name := v.function("dots"+v.suffix(), fmt.Sprintf("x []%[1]s, rows *[%[2]d]*%[1]s, products *[%[2]d]%[1]s", v.goType(), dotRows))
	restore := flushSubnormals()
	x, n, i, list := base("x"), length("x"), counter(), integer("rows")
	var rows [dotRows]reg.Register
	var sums [dotRows][2]reg.VecVirtual
	for r := range rows {
		rows[r], sums[r] = GP64(), [2]reg.VecVirtual{v.zero(), v.zero()}
		MOVQ(Mem{Base: list, Disp: 8 * r}, rows[r])
	}
	at := func(start reg.Register, k int) Mem {
		return Mem{Base: start, Index: i, Scale: uint8(v.size), Disp: k * v.bytes}
	}
	for _, count := range []int{2, 1} {
		loop(i, n, count*v.lanes(), func() {
			for k := range count {
				own := v.copyOf(at(x, k))
				for r, row := range rows {
					v.addProduct(sums[r][k], own, at(row, k))
				}
			}
		})
	}
	v.tail(i, n, func(load, _ func(Mem, Op)) {
		a, b := v.vector(), v.vector()
		load(at(x, 0), a)
		for r, row := range rows {
			load(at(row, 0), b)
			v.addProduct(sums[r][1], a, b)
		}
	})
	products := integer("products")
	for r, pair := range sums {
		v.add(pair[0], pair[0], pair[1])
		v.reduce(pair[0], v.add)
		pick(v, VMOVSS, VMOVSD)(pair[0].AsX(), Mem{Base: products, Disp: r * v.size})
	}
	restore()
	finish()
	return name
}

// drop is backend.Mask.Keeps on vectors.
func (v vectors) drop() string {
	name := v.function("drop"+v.suffix(), "x []float32, row, below uint32, scale float32")
	const golden = 0x9e3779b9
	var steps, halves []uint64
	for pair := range uint32(8) {
		steps, halves = append(steps, uint64(pair*golden)*(1<<32+1)), append(halves, 16<<32)
	}
	position, below, scale, shifts := v.broadcast(address("row")), v.broadcast(address("below")), v.broadcast(address("scale")), v.copyOf(stored(halves...))
	advance, low, factors := v.bits(uint64(uint32(v.lanes()/2)*golden)), v.bits(0xffff), []Op{v.bits(0x85ebca6b), v.bits(0xc2b2ae35)}
	half := v.constant(0.5)
	VPADDD(stored(steps...), position, position)
	VCVTDQ2PS(below, below)
	v.sub(below, below, half)
	v.elementwise(func(x ...reg.VecVirtual) {
		hash, shifted := v.copyOf(position), v.vector()
		VPADDD(advance, position, position)
		for i, shift := range []U8{16, 13, 16} {
			VPSRLD(shift, hash, shifted)
			VXORPS(shifted, hash, hash)
			if i < len(factors) {
				VPMULLD(factors[i], hash, hash)
			}
		}
		VPSRLVD(shifts, hash, hash)
		v.and(hash, hash, low)
		VCVTDQ2PS(hash, hash)
		v.whereAbove(hash, scale, hash, below)
		v.mul(x[0], x[0], hash)
	})
	return name
}

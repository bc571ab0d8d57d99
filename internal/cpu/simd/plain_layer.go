package simd

import (
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
)

func plainLayer[T Float]() Layer[T] {
	return Layer[T]{
		Multiply:    multiply[T],
		Add:         add[T],
		Dot:         dot[T],
		Dots:        dots[T],
		Activations: plainActivations[T](),
		Drop:        drop[T],
	}
}

// multiply keeps 2 x 4 sums in registers.
func multiply[T Float](c *T, cRow int, a *T, aRow, aStep int, b *T, bRow, depth int) {
	size := int(unsafe.Sizeof(*c))
	aRow, aStep, bRow = aRow*size, aStep*size, bRow*size
	for i := 0; i < PanelRows; i += 2 {
		for column := 0; column < PanelBytes; column += 4 * size {
			var s0, s1, s2, s3, t0, t1, t2, t3 T
			for aAt, bAt, end := i*aRow, column, column+depth*bRow; bAt < end; aAt, bAt = aAt+aStep, bAt+bRow {
				x, y, f := *at[T](unsafe.Pointer(a), aAt), *at[T](unsafe.Pointer(a), aAt+aRow), at[[4]T](unsafe.Pointer(b), bAt)
				s0, t0 = s0+x*f[0], t0+y*f[0]
				s1, t1 = s1+x*f[1], t1+y*f[1]
				s2, t2 = s2+x*f[2], t2+y*f[2]
				s3, t3 = s3+x*f[3], t3+y*f[3]
			}
			s, t := at[[4]T](unsafe.Pointer(c), i*cRow*size+column), at[[4]T](unsafe.Pointer(c), (i+1)*cRow*size+column)
			s[0], s[1], s[2], s[3] = s[0]+s0, s[1]+s1, s[2]+s2, s[3]+s3
			t[0], t[1], t[2], t[3] = t[0]+t0, t[1]+t1, t[2]+t2, t[3]+t3
		}
	}
}

func add[T Float](x, y []T) {
	for i, v := range y[:len(x)] {
		x[i] += v
	}
}

func dot[T Float](x, y []T) T {
	sum := 0.0
	for i, v := range y[:len(x)] {
		sum += float64(x[i] * v)
	}
	return T(sum)
}

func dots[T Float](x []T, rows *[DotRows]*T, products *[DotRows]T) {
	for k, row := range rows {
		if k > 0 && row == rows[k-1] { // callers fill the array by repeating a row
			products[k] = products[k-1]
		} else {
			products[k] = dot(x, unsafe.Slice(row, len(x)))
		}
	}
}

func drop[T Float](x []T, row, below uint32, scale T) {
	for h := range x {
		if (backend.Mask{Below: below}).Keeps(row, h) {
			x[h] *= scale
		} else {
			x[h] *= 0
		}
	}
}

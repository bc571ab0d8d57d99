package gpu

import "github.com/gornnt/rnnt/internal/backend"

// A Multiplier queues GEMMs of one element type on a driver's first device, as a joiner does.
type Multiplier struct {
	*gpuBackend
	dtype        backend.DType
	Scratch      uintptr
	ScratchBytes int
}

// NewMultiplier loads the kernels, and leaves the libraries to the first GEMM.
func NewMultiplier(d Driver, dtype backend.DType) (*Multiplier, error) {
	device, info, err := d.Device(0)
	if err != nil {
		return nil, err
	}
	g := &gpuBackend{device: device, info: info, gemms: new(gemmLog)}
	return &Multiplier{gpuBackend: g, dtype: dtype}, g.with(func() error {
		_, err := g.load()
		return err
	})
}

func (x *Multiplier) Multiply(m GEMM) error {
	return x.with(func() error {
		p := &backend.Problem{DType: x.dtype, Joiner: new(backend.Joiner)}
		q := &queue{gpuBackend: x.gpuBackend, p: p, functions: x.functions, scratch: scratch{blas: x.Scratch, blasBytes: x.ScratchBytes}}
		q.gemm(m)
		return q.err
	})
}

// Trust spares the libraries the check for a GEMM's kind.
func (x *Multiplier) Trust(m GEMM) {
	for _, l := range x.libraries.forType(x.device, x.dtype) {
		l.passed[m.kind(x.dtype, false)] = true
	}
}

//go:build linux && (amd64 || arm64)

// Package blaslt binds cuBLASLt and hipBLASLt, which have the same functions and differ in their constants.
// Unlike the older BLAS interfaces they add the bias for free, and keep no stream in their handle.
package blaslt

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
)

// A Dialect has one library's values. A test in its vendor's package compares them with the header.
type Dialect struct {
	// Prefix starts the name of each function.
	Prefix string
	// Statuses names the failures. Declines are those with which planning says that it cannot do a GEMM.
	Statuses map[int32]string
	Declines []int32

	ComputeF32, ComputeF64, ComputeTF32 uintptr
	Transpose                           uint64
	// Attributes of a GEMM's descriptor, and of a matrix's layout.
	TransA, TransB, Epilogue, BiasPointer uintptr
	BatchCount, BatchStride               uintptr
	// Preferences are 32-bit attributes that narrow the choice of algorithm.
	Preferences map[uintptr]uint64
	// ScratchWord is where a heuristic's result has the scratch memory that its algorithm needs.
	ScratchWord int
}

// Values that both headers have.
const (
	EpilogueBias       = 4
	PreferMaxWorkspace = 1
)

// Types are cudaDataType and hipDataType.
var Types = map[backend.DType]uintptr{backend.F32: 0, backend.F64: 1, backend.F16: 2, backend.BF16: 14}

// A HeuristicResult has room for either library's, which starts with the algorithm.
type HeuristicResult [12]uint64

// A Filter turns the algorithms that the library suggests for a GEMM into those that may be used, best first. It may alter them,
// so the library is asked whether it supports the one that is taken. Only cuBLASLt has that function, and results of the very
// size of a HeuristicResult.
type Filter func(*gpu.BLASCall, []HeuristicResult) []HeuristicResult

// CheckAlgorithm is the name of that function.
const CheckAlgorithm = "cublasLtMatmulAlgoCheck"

// filteredCandidates is how many suggestions a Filter chooses from.
const filteredCandidates = 32

// A BLAS is a handle on the device that was current when it was opened.
type BLAS struct {
	*Dialect
	path   string
	handle uintptr
	filter Filter            // or nil, to take the first suggestion
	plans  map[planKey]*plan // nil for a GEMM that has no algorithm

	create, heuristic, check, matmul             dl.Func
	newDesc, setDesc, freeDesc                   dl.Func
	newPreference, setPreference, freePreference dl.Func
	newLayout, setLayout, freeLayout             dl.Func
}

// A plan is a GEMM's descriptors and algorithm. Making one takes longer than many launches, so plans are kept.
type plan struct {
	desc    uintptr
	layouts [3]uintptr
	choice  HeuristicResult
}

type planKey struct {
	call gpu.BLASCall // with no addresses
	bias bool
}

// maxPlans is several times what one model needs, as tiles come in multiples of 128 rows.
const maxPlans = 1 << 14

// Bind looks up the functions. A test passes a find that lists them.
func (d *Dialect) Bind(find func(name string) dl.Func) *BLAS {
	f := func(name string) dl.Func { return find(d.Prefix + name) }
	return &BLAS{
		Dialect: d, plans: map[planKey]*plan{},
		create: f("Create"), heuristic: f("MatmulAlgoGetHeuristic"), matmul: f("Matmul"),
		newDesc: f("MatmulDescCreate"), setDesc: f("MatmulDescSetAttribute"), freeDesc: f("MatmulDescDestroy"),
		newPreference: f("MatmulPreferenceCreate"), setPreference: f("MatmulPreferenceSetAttribute"), freePreference: f("MatmulPreferenceDestroy"),
		newLayout: f("MatrixLayoutCreate"), setLayout: f("MatrixLayoutSetAttribute"), freeLayout: f("MatrixLayoutDestroy"),
	}
}

// Open makes a handle, which is never destroyed. The filter may be nil.
func (d *Dialect) Open(lib *dl.Library, filter Filter) (*BLAS, error) {
	b := d.Bind(lib.Func)
	if b.path, b.filter = lib.Name, filter; filter != nil {
		b.check = lib.Func(CheckAlgorithm)
	}
	if err := lib.Err(); err != nil {
		return nil, backend.Unavailablef("%v", err)
	}
	err := b.call(b.create, uintptr(unsafe.Pointer(&b.handle)))
	if e, ok := errors.AsType[statusError](err); ok && strings.HasSuffix(e.name, "_NOT_INITIALIZED") {
		return nil, backend.Unavailablef("%s does not start with this driver: %v", lib.Name, err)
	}
	return b, err
}

// Path implements gpu.BLAS.
func (b *BLAS) Path() string { return b.path }

type statusError struct {
	function, name string
	status         int32
}

func (e statusError) Error() string {
	return fmt.Sprintf("%s failed with %s (%d)", e.function, cmp.Or(e.name, "status"), e.status)
}

//go:uintptrescapes
func (b *BLAS) call(f dl.Func, args ...uintptr) error {
	switch status := int32(f.Call(args...)); {
	case status == 0:
		return nil
	case strings.HasSuffix(b.Statuses[status], "_ALLOC_FAILED"):
		return backend.Errorf(backend.ErrOutOfMemory, "the GPU is out of memory: %s could not allocate", f.Name)
	default:
		return statusError{f.Name, b.Statuses[status], status}
	}
}

// set gives an attribute of a descriptor, a layout or a preference the low bytes of value.
func (b *BLAS) set(f dl.Func, object, attribute uintptr, value uint64, bytes uintptr) error {
	return b.call(f, object, attribute, uintptr(unsafe.Pointer(&value)), bytes)
}

// Multiply implements gpu.BLAS.
func (b *BLAS) Multiply(c *gpu.BLASCall) error {
	p, err := b.planFor(c)
	if err == nil && c.Bias != 0 {
		err = b.set(b.setDesc, p.desc, b.BiasPointer, uint64(c.Bias), 8)
	}
	if err != nil {
		return err
	}
	alpha, beta := c.Scales(c.Output == gpu.AddWide)
	return b.call(b.matmul, b.handle, p.desc, uintptr(alpha), c.B, p.layouts[0], c.A, p.layouts[1], uintptr(beta),
		c.C, p.layouts[2], c.C, p.layouts[2], uintptr(unsafe.Pointer(&p.choice)), c.Scratch, uintptr(c.ScratchBytes), c.Stream)
}

func (b *BLAS) planFor(c *gpu.BLASCall) (*plan, error) {
	key := planKey{call: *c, bias: c.Bias != 0}
	key.call.A, key.call.B, key.call.C, key.call.Bias, key.call.Scratch, key.call.Stream = 0, 0, 0, 0, 0, 0
	p, known := b.plans[key]
	if !known {
		err := b.makeRoom()
		if err == nil {
			p, err = b.newPlan(c)
		}
		if err != nil {
			return nil, err
		}
		b.plans[key] = p
	}
	if p == nil {
		return nil, gpu.ErrNoAlgorithm
	}
	return p, nil
}

func (b *BLAS) makeRoom() (err error) {
	for key, p := range b.plans { // in random order
		if len(b.plans) < maxPlans || err != nil {
			break
		}
		if delete(b.plans, key); p != nil {
			err = b.free(p)
		}
	}
	return err
}

// newPlan gives nil if the library has no algorithm.
func (b *BLAS) newPlan(c *gpu.BLASCall) (*plan, error) {
	p, found := new(plan), false
	err := b.describe(p, c)
	if err == nil {
		found, err = b.choose(p, c)
	}
	if err == nil && found {
		return p, nil
	}
	if b.declined(err) {
		err = nil
	}
	return nil, cmp.Or(err, b.free(p))
}

func (b *BLAS) describe(p *plan, c *gpu.BLASCall) (err error) {
	compute := b.ComputeF32
	if c.DType == backend.F64 {
		compute = b.ComputeF64
	} else if c.DType == backend.F32 && c.TF32 {
		compute = b.ComputeTF32
	}
	if err := b.call(b.newDesc, uintptr(unsafe.Pointer(&p.desc)), compute, Types[c.DType.Wide()]); err != nil {
		return err
	}
	set := func(f dl.Func, object, attribute uintptr, value uint64, bytes uintptr) {
		if err == nil {
			err = b.set(f, object, attribute, value, bytes)
		}
	}
	layout := func(handle *uintptr, dtype backend.DType, m gpu.Matrix) {
		if err == nil {
			err = b.call(b.newLayout, uintptr(unsafe.Pointer(handle)), Types[dtype], uintptr(m.Rows), uintptr(m.Columns), uintptr(m.Pitch))
		}
		if c.Parts > 1 {
			set(b.setLayout, *handle, b.BatchCount, uint64(c.Parts), 4)
			set(b.setLayout, *handle, b.BatchStride, uint64(m.PartStride), 8)
		}
	}
	left, right, result := c.ColumnMajor()
	layout(&p.layouts[0], c.DType, left)
	layout(&p.layouts[1], c.DType, right)
	layout(&p.layouts[2], c.ResultType(), result)
	if left.Transposed {
		set(b.setDesc, p.desc, b.TransA, b.Transpose, 4)
	}
	if right.Transposed {
		set(b.setDesc, p.desc, b.TransB, b.Transpose, 4)
	}
	if c.Bias != 0 {
		set(b.setDesc, p.desc, b.Epilogue, EpilogueBias, 4)
		set(b.setDesc, p.desc, b.BiasPointer, uint64(c.Bias), 8) // the choice of algorithm looks at its alignment
	}
	return err
}

// choose asks for the best algorithm within the scratch memory, the dialect's preferences and the filter.
func (b *BLAS) choose(p *plan, c *gpu.BLASCall) (found bool, err error) {
	var preference uintptr
	if err := b.call(b.newPreference, uintptr(unsafe.Pointer(&preference))); err != nil {
		return false, err
	}
	defer func() { err = cmp.Or(err, b.call(b.freePreference, preference)) }()
	err = b.set(b.setPreference, preference, PreferMaxWorkspace, uint64(c.ScratchBytes), 8)
	for attribute, value := range b.Preferences {
		err = cmp.Or(err, b.set(b.setPreference, preference, attribute, value, 4))
	}
	candidates := make([]HeuristicResult, 1)
	if b.filter != nil {
		candidates = make([]HeuristicResult, filteredCandidates)
	}
	var count int32
	if err == nil {
		err = b.call(b.heuristic, b.handle, p.desc, p.layouts[0], p.layouts[1], p.layouts[2], p.layouts[2], preference,
			uintptr(len(candidates)), uintptr(unsafe.Pointer(&candidates[0])), uintptr(unsafe.Pointer(&count)))
	}
	if err != nil {
		return false, err
	}
	if candidates = candidates[:count]; b.filter != nil {
		candidates = b.filter(c, candidates)
	}
	for _, p.choice = range candidates {
		needs := p.choice
		if b.filter != nil {
			err = b.call(b.check, b.handle, p.desc, p.layouts[0], p.layouts[1], p.layouts[2], p.layouts[2],
				uintptr(unsafe.Pointer(&p.choice)), uintptr(unsafe.Pointer(&needs)))
		}
		if err == nil && needs[b.ScratchWord] <= uint64(c.ScratchBytes) {
			return true, nil
		}
		if err != nil && !b.declined(err) {
			break
		}
	}
	return false, err
}

// declined reports whether an error only means that the library cannot do a GEMM.
func (b *BLAS) declined(err error) bool {
	e, ok := errors.AsType[statusError](err)
	return ok && slices.Contains(b.Declines, e.status)
}

func (b *BLAS) free(p *plan) (err error) {
	if p.desc != 0 {
		err = b.call(b.freeDesc, p.desc)
	}
	for _, layout := range p.layouts {
		if layout != 0 {
			err = cmp.Or(err, b.call(b.freeLayout, layout))
		}
	}
	return err
}

package gpu

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math/rand/v2"

	"github.com/gornnt/rnnt/internal/backend"
)

// A wrong call of a library, or a broken installation, would train a model on garbage with no error. So before a
// library's first GEMM of each kind, it and the embedded kernel both compute a sample: a GEMM of that kind and of a
// similar shape, whose factors are all 1 or -1. Such sums are exact in every element type, in TF32 too, and in any order.
// The two results must therefore be equal, and no input of the user's can raise a false alarm.

// A gemmKind is what makes GEMMs differ in their calls of a library, apart from their sizes.
type gemmKind struct {
	dtype                    backend.DType
	tf32, bias, wide         bool
	aTransposed, bTransposed bool
}

func (m GEMM) kind(dtype backend.DType, tf32 bool) gemmKind {
	return gemmKind{dtype: dtype, tf32: tf32, bias: m.Bias != 0, wide: m.Output != StoreNarrow, aTransposed: m.AK != 1, bTransposed: m.BK != 1}
}

// trusts reports whether a library has passed the check for a GEMM's kind. It makes the check the first time.
func (q *queue) trusts(l *library, m GEMM) bool {
	if l.wrongFor[q.p.DType] {
		return false
	}
	kind := m.kind(q.p.DType, q.p.Joiner.TF32)
	if passed, checked := l.passed[kind]; checked {
		return passed
	}
	s := newSample(m, q.p.DType)
	taken, err := q.computeSample(l, s)
	if q.err = err; err != nil {
		return false
	}
	if wrong := s.differences(); taken && wrong > 0 {
		l.wrongFor[q.p.DType] = true
		q.gemms.foundFaulty(fmt.Sprintf("%s got %d of the %d entries of %s wrong", l, wrong, s.M*s.N, q.describe(s.GEMM)))
		return false
	}
	l.passed[kind] = taken
	return taken
}

// A sample is a GEMM with its memory, which has the same layout on the host and on the device. Its addresses are offsets
// into that. The library's result is at C.
type sample struct {
	GEMM
	memory                  []byte
	reference, scratch      uintptr // the embedded kernel's result, and room for a sum in two parts
	entryBytes, resultBytes int
}

// sampleSize keeps a sample's dimension under 512, and keeps its remainder, which decides what the last tile is like.
// Sums of that many terms stay far below 256, up to which bfloat16 has every integer.
func sampleSize(size int32) int32 { return min(size, 256+size%256) }

// oneBits are the bits of 1. In each type the sign is the highest bit.
var oneBits = map[backend.DType]uint64{backend.F16: 0x3c00, backend.BF16: 0x3f80, backend.F32: 0x3f8 << 20, backend.F64: 0x3ff << 52}

func newSample(like GEMM, dtype backend.DType) *sample {
	s := &sample{GEMM: GEMM{M: sampleSize(like.M), N: sampleSize(like.N), K: sampleSize(like.K), Output: min(like.Output, StoreWide)}}
	s.AM, s.AK, s.BN, s.BK = s.K, 1, s.K, 1
	if like.AK != 1 {
		s.AM, s.AK = 1, s.M
	}
	if like.BK != 1 {
		s.BN, s.BK = 1, s.N
	}
	size, l := dtype.Size(), layout{align: scratchAlign}
	s.entryBytes = s.resultType(dtype).Size()
	s.resultBytes = int(s.M*s.N) * s.entryBytes
	s.A, s.B = l.take(int(s.M*s.K)*size), l.take(int(s.N*s.K)*size)
	if like.Bias != 0 {
		s.Bias = l.take(int(s.N) * size)
	}
	s.C, s.reference = l.take(s.resultBytes), l.take(s.resultBytes)
	s.scratch = l.take(0)

	// The results start as NaN, which shows an entry that is left unwritten, or is added to by mistake.
	s.memory = bytes.Repeat([]byte{0xff}, int(s.scratch))
	var ones, signs uint64 // of the elements in a word
	for shift := 0; shift < 64; shift += 8 * size {
		ones, signs = ones|oneBits[dtype]<<shift, signs|1<<(shift+8*size-1)
	}
	random := rand.NewPCG(1, 2)
	for at := uintptr(0); at < s.C; at += 8 {
		binary.LittleEndian.PutUint64(s.memory[at:], ones|signs&random.Uint64())
	}
	return s
}

// differences counts the entries in which the two results differ. The sign of a zero does not count.
func (s *sample) differences() (count int) {
	got, want := s.memory[s.C:][:s.resultBytes], s.memory[s.reference:][:s.resultBytes]
	if bytes.Equal(got, want) {
		return 0
	}
	isZero := func(entry []byte) bool {
		digits := bytes.TrimLeft(entry, "\x00")
		return len(digits) == 0 || string(digits) == "\x80"
	}
	for at := 0; at < s.resultBytes; at += s.entryBytes {
		x, y := got[at:][:s.entryBytes], want[at:][:s.entryBytes]
		if !bytes.Equal(x, y) && (!isZero(x) || !isZero(y)) {
			count++
		}
	}
	return count
}

// computeSample fills in both results, and reports whether the library took the GEMM. It has a stream and memory
// of its own, so it can run while the caller's stream is being captured, and leaves nothing in the graph.
func (q *queue) computeSample(l *library, s *sample) (taken bool, err error) {
	scratchBytes := roundUp(2*q.partBytes(s.GEMM), scratchAlign)
	base, err := q.device.Alloc(len(s.memory) + scratchBytes)
	if err != nil {
		return false, fmt.Errorf("checking %s: %w", l.Name, err)
	}
	defer func() { err = cmp.Or(err, q.device.Free(base)) }()
	p := *q.p
	if p.Stream, err = q.device.NewStream(); err != nil {
		return false, err
	}
	defer func() { err = cmp.Or(err, q.device.FreeStream(p.Stream)) }()

	side := &queue{gpuBackend: q.gpuBackend, p: &p, functions: q.functions, scratch: scratch{blas: base + s.scratch, blasBytes: scratchBytes}}
	side.err = q.device.UploadOn(base, s.memory, p.Stream)
	m := s.GEMM
	m.A, m.B, m.C = base+s.A, base+s.B, base+s.C
	if s.Bias != 0 {
		m.Bias += base
	}
	both := func(parts int) bool {
		reference := m
		reference.C = base + s.reference
		side.embeddedGEMM(reference)
		return side.libraryGEMM(l, m, parts)
	}
	// A wide result may also be added to, and its sum may come as a batch.
	if taken = both(1); taken && m.Output == StoreWide && m.Bias == 0 {
		m.Output = AddWide
		taken = both(1) && (l.SplitsSums || both(2))
	}
	// This also waits for the stream after a failure, before its memory is freed.
	return taken, cmp.Or(side.err, q.device.DownloadOn(s.memory[s.C:], base+s.C, p.Stream))
}

package gpu

import "github.com/gornnt/rnnt/internal/backend"

// GEMMOutput is what a GEMM does with C.
type GEMMOutput int32

// C has the factors' type, or else their wide type.
const (
	StoreNarrow GEMMOutput = iota
	StoreWide
	AddWide
)

// GEMM is C(m, n) = the sum over k of A(m, k) B(n, k), plus Bias(n) if that is not 0.
// C is row-major. A and B have the given strides, of which one each is 1.
// Each matrix is aligned to scratchAlign, and its contiguous dimension is a whole number of 16-byte vectors.
type GEMM struct {
	A, B, Bias, C  uintptr
	AM, AK, BN, BK int32
	M, N, K        int32
	Output         GEMMOutput
}

// resultType is that of C, given the factors'.
func (m GEMM) resultType(factors backend.DType) backend.DType {
	if m.Output == StoreNarrow {
		return factors
	}
	return factors.Wide()
}

type gemmArgs struct {
	gemm         GEMM
	terms, tiles int32
}

type joinPartsArgs struct {
	gemm     GEMM
	sums     uintptr
	parts, _ int32
}

const (
	gemmBlocksPerSM = 2
	// A shorter part of a sum costs more to store and join than its blocks save.
	minPartTerms = 128
)

// Libraries are wrong, with no error, beyond these sizes. On gfx1201, AMD's launch a grid with a block for every
// 8 rows along an axis that ends at 65,535 (ROCm/rocm-libraries pull request 9184). On gfx950, hipBLASLt drops
// stores that lie 2 GiB or more into the result (ROCm/hipBLASLt issue 2299).
const (
	maxGEMMRows   = 65535 * 8
	maxGEMMResult = 1<<31 - 1 // in bytes
)

// gemm queues a GEMM, in pieces of about equal rows if it is larger than a library may be given.
// A piece fills any device many times over, so this is done for every vendor.
func (q *queue) gemm(m GEMM) {
	q.libraries.Lock()
	defer q.libraries.Unlock()
	rows, rowBytes := int(m.M), int(m.N)*m.resultType(q.p.DType).Size()
	mostRows := max(min(maxGEMMRows, maxGEMMResult/rowBytes)/tileRowUnit, 1) * tileRowUnit
	pieceRows := roundUp(ceilDiv(rows, ceilDiv(rows, mostRows)), tileRowUnit)
	for first := 0; first < rows; first += pieceRows {
		piece := m
		piece.A += uintptr(first * int(m.AM) * q.p.DType.Size())
		piece.C += uintptr(first * rowBytes)
		piece.M = int32(min(pieceRows, rows-first))
		q.offer(piece)
	}
}

// offer gives a GEMM to the first of the device's libraries that can be trusted with it, or else to the embedded kernel.
func (q *queue) offer(m GEMM) {
	libraries := q.libraries.forType(q.device, q.p.DType)
	if q.hasTinyFactors && q.p.DType == backend.F16 && q.info.Arch == "gfx90a" {
		libraries = nil
		q.gemms.passedOver("gfx90a's matrix instructions take a divergence's small float16 gradients for zero, which bfloat16 avoids")
	}
	for _, l := range libraries {
		if q.open(l) && q.trusts(l, m) && q.libraryGEMM(l, m, q.batchFor(l, m)) {
			if !l.used {
				l.used = true
				q.gemms.used(l.String(), false)
			}
			return
		}
	}
	if q.err == nil {
		q.gemms.used("the embedded kernel", true)
		q.embeddedGEMM(m)
	}
}

// batchFor is the number of equal parts in which a library gets a sum. A long sum is over a tile's rows,
// so a small power of two divides it.
func (q *queue) batchFor(l *library, m GEMM) int {
	parts := 1
	for wanted := q.partsFor(m); !l.SplitsSums && 2*parts <= wanted && int(m.K)%(2*parts) == 0; {
		parts *= 2
	}
	return parts
}

// libraryGEMM reports whether the library took the GEMM.
func (q *queue) libraryGEMM(l *library, m GEMM, parts int) bool {
	if m.Bias != 0 && !l.AddsBias {
		biasAlone := m
		biasAlone.K = 0
		q.embeddedGEMM(biasAlone)
	}
	if parts == 1 {
		return q.multiply(l, m, 1)
	}
	part := q.intoScratch(m)
	part.K /= int32(parts)
	taken := q.multiply(l, part, parts)
	if taken {
		q.joinParts(m, parts)
	}
	return taken
}

func (q *queue) embeddedGEMM(m GEMM) {
	tiles, parts := m.tiles(), q.partsFor(m)
	if parts == 1 {
		gemmKernel.launch(q, grid{blocks: tiles}, gemmArgs{gemm: m, terms: m.K, tiles: int32(tiles)})
		return
	}
	terms := roundUp(ceilDiv(int(m.K), parts), kGemmDepth)
	parts = ceilDiv(int(m.K), terms)
	gemmKernel.launch(q, grid{blocks: parts * tiles}, gemmArgs{gemm: q.intoScratch(m), terms: int32(terms), tiles: int32(tiles)})
	q.joinParts(m, parts)
}

func (m GEMM) tiles() int { return ceilDiv(int(m.M), kGemmTile) * ceilDiv(int(m.N), kGemmTile) }

func (q *queue) partBytes(m GEMM) int { return int(m.M) * int(m.N) * q.p.DType.Wide().Size() }

// partsFor splits the sum if C has too few tiles to fill the device, as the weight's gradient has.
func (q *queue) partsFor(m GEMM) int {
	if m.Output == StoreNarrow {
		return 1
	}
	return max(min(gemmBlocksPerSM*q.info.SMs/m.tiles(), q.scratch.blasBytes/q.partBytes(m), int(m.K)/minPartTerms), 1)
}

// intoScratch sends the parts of a split sum to scratch memory, from where joinParts adds them up in their order.
func (q *queue) intoScratch(m GEMM) GEMM {
	m.C, m.Output = q.scratch.blas, StoreWide
	return m
}

func (q *queue) joinParts(m GEMM, parts int) {
	joinPartsKernel.launch(q, joinPartsKernel.each(q.partBytes(m)/vecBytes), joinPartsArgs{gemm: m, sums: q.scratch.blas, parts: int32(parts)})
}

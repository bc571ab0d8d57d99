package gpu

import (
	"math/bits"

	"github.com/gornnt/rnnt/internal/backend"
)

// The bytes of logits that a block takes: enough to hide its serial start and end. In the
// gradient they must also still be in the L2 cache when the arcs' entries are written over them.
const (
	scoreBlockBytes    = 256 << 10
	gradientBlockBytes = 32 << 10
)

const vectorsPerLane = 8

func ceilDiv(n, unit int) int { return (n + unit - 1) / unit }
func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

// planScore gives a row few lanes, since joining them costs as much as many of its entries.
func planScore(p *backend.Problem, r rows, info Info) scoreArgs {
	vectors := p.Tokens * p.DType.Size() / vecBytes
	log2Lanes := bits.Len(uint(min(max(ceilDiv(vectors, vectorsPerLane), 4), info.Lanes) - 1))
	groups := kThreads >> log2Lanes
	// A small batch gets smaller blocks, so that the last of them do not run alone.
	rounds := max(min(scoreBlockBytes/(int(r.pitch)*p.DType.Size()), int(r.count)/(12*info.SMs))/groups, 1)
	rowsPerBlock := min(groups*rounds, kThreads)
	return scoreArgs{
		rows: r, blocks: int32(ceilDiv(int(r.count), rowsPerBlock)), rowsPerBlock: int32(rowsPerBlock), log2Lanes: int32(log2Lanes),
	}
}

func planGradient(p *backend.Problem, r rows) gradientArgs {
	const maxArcs = 1024 // in a block's shared memory
	rowBytes := int(r.pitch) * p.DType.Size()
	args := gradientArgs{rows: r}
	args.rowsPerBlock = int32(min(max((gradientBlockBytes+rowBytes/2)/rowBytes, 1), kThreads, maxArcs/len(p.Arcs)))
	if args.rowsPerBlock > 1 {
		args.pitchInverse = uint32((1<<31 + int64(r.pitch) - 1) / int64(r.pitch))
	}
	return args
}

// planLattice picks the fast form where the lattice fits in it.
func planLattice(p *backend.Problem, waveLanes int, viterbi bool) (k kernel[latticeArgs], threads int) {
	threads = roundUp(p.Columns, waveLanes)
	reach := 0
	for _, arc := range p.Arcs {
		reach = max(reach, int(arc.Frames+arc.Labels))
	}
	fits := func(k kernel[latticeArgs], arcs int) bool {
		return len(p.Arcs) <= arcs && threads <= k.threads && (reach+1)*threads < kRing
	}
	switch {
	case viterbi:
		k = viterbiKernel
	case p.DType == backend.F64:
		k = latticeDoubleKernel
	case fits(lattice2Kernel, 2):
		k = lattice2Kernel
	case fits(lattice5Kernel, 5):
		k = lattice5Kernel
	case fits(lattice9Kernel, 9):
		k = lattice9Kernel
	default:
		k = latticeFloatKernel
	}
	return k, min(threads, k.threads)
}

// planBounds picks the kernel that has room for that many extras, which are the durations or big blanks. The fewer, the more frames a thread takes.
func planBounds(p *backend.Problem, family boundsFamily, extras, frames, columns int) (kernel[boundsArgs], boundsArgs) {
	k, depth := family.with16, 2
	switch {
	case p.DType == backend.F64:
		k, depth = family.double, 1
	case extras == 0:
		k, depth = family.with0, 8
	case extras <= 5:
		k, depth = family.with5, 8
	}
	return k, boundsArgs{framePatches: int32(ceilDiv(frames, kPatchGroups*depth)), columnPatches: int32(ceilDiv(columns, kPatchColumns))}
}

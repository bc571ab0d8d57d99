package gpu

import (
	"math"

	"github.com/gornnt/rnnt/internal/backend"
)

const (
	// logMargin is how far below the threshold a round goes. Refining lowers the total, which lifts the
	// other cells' occupancies; this is about where the rows that it adds cost as much as the round that it saves.
	logMargin = 8 * math.Ln2
	// After this many rounds, an utterance that still needs a cell gets all of them.
	maxRounds = 4

	// With fewer tokens than this, a whole row costs little more than its bound.
	minBoundedVocab = 64
	// With fewer 16-bit multiplications than this for each SM, all the rows take
	// less time than the lattice pass and the wait that bounds would add.
	minBoundedWork = 1 << 28
)

// usesBounds reports whether leaving cells out can pay.
func (q *queue) usesBounds() bool {
	p, s := q.p, &q.scratch
	work := float64(p.Cells()) * float64(s.vocabPitch) * float64(s.hiddenPitch)
	if p.DType.Size() > 2 {
		work *= 8
	}
	large := work >= minBoundedWork*float64(q.info.SMs) || backend.BoundsForced(q.ctx)
	return p.Joiner.RefineAbove > 0 && p.Tokens >= minBoundedVocab && p.Layout != backend.Ranged && large
}

// boundAndRefine is passes 1 and 2 for a joiner. Every cell gets upper bounds for scores. Then each round runs the
// lattice, and scores the whole rows of the cells that paths visit, until no cell that matters has only bounds.
func (q *queue) boundAndRefine(viterbi bool) {
	p := q.p
	if !q.usesBounds() {
		q.choose(0, true)
		q.padInputs(false)
		if q.block.joiner.roundsLogits != 0 {
			q.bounds()
		}
		q.scoreList(q.awaitList())
		q.lattice(viterbi, !viterbi)
		return
	}
	q.padInputs(true)
	probeKernel.launch(q, grid{blocks: p.Batch * kProbes}, noArgs{})
	q.bounds()
	for round := 0; ; round++ {
		q.lattice(viterbi, true)
		q.choose(round, true)
		list := q.awaitList()
		if list.rows() == 0 {
			return
		}
		q.scoreList(list)
		if list.pending == 0 {
			break
		}
		// Where the kernels can size themselves, the other rounds are all queued now, and most will find nothing
		// to do. The host then runs ahead while this one's rows are computed, and starts backward in good time.
		if q.canScoreUnseen(list.pending) {
			for round++; round <= maxRounds; round++ {
				q.lattice(viterbi, true)
				q.choose(round, false)
				q.scoreUnseen()
			}
			break
		}
	}
	q.lattice(viterbi, !viterbi)
}

func (q *queue) bounds() {
	k, args := planBounds(q.p)
	k.launch(q, grid{blocks: q.p.Batch * int(args.framePatches*args.columnPatches)}, args)
}

// choose lists a round's cells. An utterance that no probe has found confident gets all of its cells.
func (q *queue) choose(round int, tell bool) {
	r, threshold := q.p.Joiner.Report, math.Log(q.p.Joiner.RefineAbove)
	chooseForwardKernel.launch(q, grid{blocks: q.p.Batch}, chooseForwardArgs{
		choice: q.choice(tell), report: report{r.Cells.Device, r.Computed.Device, r.ErrorBound.Device},
		logRequired: float32(threshold), logWanted: float32(threshold - logMargin),
		round: int32(round), lastRound: flag(round >= maxRounds),
	})
	q.listCells(0)
}

package refine

// Unattended is implemented by Steps for which a survey means a costly wait, and that can queue a round without one.
// Once the remaining rounds are queued, the host runs ahead of the device, and starts backward in good time.
type Unattended interface {
	// CanRunUnattended reports whether it can do so for a round of up to that many rows.
	CanRunUnattended(rows int) bool
	// RunUnattended is Survey and Apply for such a round. The utterances that need some rows take the action, and the others settle.
	RunUnattended(thresholds Thresholds, action Action, rows int)
}

const (
	// A lattice with this many cells for each frame and column is about half a minute of speech.
	shortCellsPerLine = 100
	// From this many, about two and a half minutes, the paths may escape from one set of planes.
	longCellsPerLine = 500
	// A first band with at most this many cells for each frame and column is as narrow as a nearly clean transcript gives.
	narrowCellsPerLine = 8
	// Each unattended round goes this many nats further below the required occupancy than the one before, so that few are needed.
	marginGrowth = 12
)

// planUnattended returns how many widenings to queue after this round's actions, or 0 if the host must go on deciding.
// It also returns the most rows that one of them could compute.
//
// Unattended rounds cannot tighten bounds. So an utterance must have all the planes that it is likely to need, or a first band from which
// paths seldom escape, or be so short that all its rows cost little. If an eighth of the utterances get planes, the
// transcripts are noisy or the model is unsure. The others would soon need theirs, so their actions are changed to get them now.
func planUnattended(steps Steps, actions []Action, surveys []Survey, histories []history) (widenings, rows int) {
	unattended, can := steps.(Unattended)
	if !can {
		return 0, 0
	}
	open, tightened := 0, 0
	for b, s := range surveys {
		if actions[b] == Tighten {
			tightened++
		}
		if actions[b] == Tighten || actions[b] == Widen {
			open, rows = open+1, rows+int(s.Frames*s.Columns-s.Computed)
		}
	}
	if open == 0 {
		return 0, 0
	}
	anyLong, anyAtRisk := false, false
	for b, s := range surveys {
		h := &histories[b]
		if actions[b] == Widen && s.Computed == 0 && h.tightenings == 0 && 8*tightened >= open {
			actions[b], *h = Tighten, history{tightenings: 1}
		}
		if lines := s.Frames + s.Columns; (actions[b] == Tighten || actions[b] == Widen) && s.Frames*s.Columns > shortCellsPerLine*lines {
			anyLong = true
			anyAtRisk = anyAtRisk || h.tightenings == 0 && (s.Computed > 0 || s.Wanted > narrowCellsPerLine*lines) ||
				h.tightenings > 0 && s.Frames*s.Columns > longCellsPerLine*lines
		}
	}
	if anyAtRisk || !unattended.CanRunUnattended(rows) {
		return 0, 0
	}
	// A round that finds nothing to do still takes its launches, which only a long lattice can hide.
	if widenings = 2; anyLong {
		widenings = 4
	}
	if tightened > 0 { // those have yet to get their first rows
		widenings++
	}
	return widenings, rows
}

func runUnattended(steps Unattended, thresholds Thresholds, widenings, rows int) {
	for range widenings {
		steps.RunUnattended(thresholds, Widen, rows)
		thresholds.Wanted -= marginGrowth
	}
	steps.RunUnattended(thresholds, ComputeAll, rows)
}

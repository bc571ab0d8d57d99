package refine

import (
	"slices"
	"testing"

	"github.com/gornnt/rnnt/internal/backend"
)

// A device gives the same survey every time, and counts how often the host waits for one.
type device struct {
	surveys          []Survey
	waits, tightened int
	queued           []Action
}

func (d *device) Bound(bool)                {}
func (d *device) Sweep()                    {}
func (d *device) CanRunUnattended(int) bool { return true }

func (d *device) Survey(Thresholds) []Survey {
	d.waits++
	return d.surveys
}

func (d *device) RunUnattended(_ Thresholds, action Action, _ int) {
	d.queued = append(d.queued, action)
}

// Apply lets the first rows be enough.
func (d *device) Apply(actions []Action, _ []Survey) {
	for b, action := range actions {
		if action == Tighten {
			d.tightened++
		} else {
			d.surveys[b].Need = Nothing
		}
	}
}

func TestTheHostWaitsOnlyWhereItMayHaveToTighten(t *testing.T) {
	utterances := func(n int, frames, columns, wantedPerLine int32) []Survey {
		return slices.Repeat([]Survey{{Frames: frames, Columns: columns, Wanted: wantedPerLine * (frames + columns), Need: SomeRows}}, n)
	}
	for name, test := range map[string]struct {
		surveys          []Survey
		waits, tightened int
	}{
		"short":                          {utterances(4, 200, 80, 8), 1, 0},
		"long, with a narrow band":       {utterances(4, 900, 350, 6), 1, 0},
		"long, with a band that is wide": {slices.Concat(utterances(3, 900, 350, 6), utterances(1, 900, 350, 12)), 2, 0},
		"one noisy utterance in many":    {slices.Concat(utterances(15, 200, 80, 4), utterances(1, 200, 80, 20)), 1, 1},
		"minutes of noisy speech":        {utterances(1, 4000, 1600, 300), 3, 1},
		"a noisy batch":                  {slices.Concat(utterances(6, 900, 350, 12), utterances(2, 900, 350, 60)), 1, 8},
	} {
		d := &device{surveys: test.surveys}
		problem := &backend.Problem{Batch: len(d.surveys), Frames: 900, Columns: 350, Vocab: 8192, Joiner: &backend.Joiner{RefineAbove: 1e-9}}
		if err := (Policy{Problem: problem, Hardware: Hardware{BoundTokens: 200}}).Run(d); err != nil {
			t.Fatal(err)
		}
		if d.waits != test.waits || d.tightened != test.tightened {
			t.Errorf("%s: %d waits and planes for %d utterances, want %d and %d", name, d.waits, d.tightened, test.waits, test.tightened)
		}
		if d.waits == 1 && d.queued[len(d.queued)-1] != ComputeAll {
			t.Errorf("%s: the rounds %v could leave an utterance unfinished", name, d.queued)
		}
	}
}

package main

import (
	"image/png"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/tensorfile"
)

func TestWindowsOfOneFrameForceThePath(t *testing.T) {
	frames := [][]int{{0, 0, 3, 9, 9, 20, 21, 30, 31, 40, 49}, {1, 2, 3, 5, 8, 13, 21, 34, -1, -1, -1}}
	var windows []int32
	for _, row := range frames {
		for _, frame := range row {
			windows = append(windows, int32(frame), int32(frame))
		}
	}
	path := edited(t, tensorfile.Of("windows", windows, 2, 11, 2))
	got := resultsOf(t, "align", path)
	if !reflect.DeepEqual(got.Frames, frames) {
		t.Errorf("got %v", got.Frames)
	}
	// The only path's probability is the transcript's.
	near(t, "costs", resultsOf(t, "loss", path).Costs, []float{-got.Scores[0], -got.Scores[1]}, 1e-5)
	if succeed(t, "align", path, "--windows=false") != succeed(t, "align", sample) {
		t.Error("--windows=false does not ignore the windows")
	}
}

func TestPackedLogitsGiveTheSameResults(t *testing.T) {
	f := open(sample)
	padded, rows := ok(f.Tensor("logits")), []float32{}
	frames, labels := ok(ok(f.Tensor("logit_lengths")).Int64s()), ok(ok(f.Tensor("target_lengths")).Int64s())
	all, vocab := ok(padded.Float32s()), padded.Shape[3]
	for b := range frames {
		for frame := range int(frames[b]) {
			rows = append(rows, all[(b*padded.Shape[1]+frame)*padded.Shape[2]*vocab:][:int(labels[b]+1)*vocab]...)
		}
	}
	packed, picture := tensorfile.Of("logits", rows, len(rows)/vocab, vocab), filepath.Join(t.TempDir(), "a.svg")
	results := func(path string, flags ...string) string {
		return succeed(t, append([]string{"loss", path}, flags...)...) +
			succeed(t, append([]string{"align", path, "--plot", picture}, flags...)...) + string(ok(os.ReadFile(picture)))
	}
	if results(edited(t, packed)) != results(edited(t)) {
		t.Error("the costs, the alignments or the pictures differ")
	}
	for _, bad := range []*tensorfile.Tensor{lengths("logit_lengths", 1<<30, 50), lengths("target_lengths", -3, 1<<30)} {
		if text := results(edited(t, packed, bad), "--validate=false"); !strings.Contains(text, "NaN") {
			t.Errorf("a bad %s gives %.300s", bad.Name, text)
		}
	}
}

func TestAlignTakesEachLattice(t *testing.T) {
	for _, name := range []string{"blank_first", "modified", "constrained", "hat", "delay_penalty", "log_probs", "multiblank", "tdt", "tdt_no_zero"} {
		path, picture := vectors+"/"+name+".safetensors", filepath.Join(t.TempDir(), "a.svg")
		f := open(path)
		got := resultsOf(t, append([]string{"align", path, "--plot", picture}, flagsOf(t, f)...)...)
		for b, cost := range values(f, "expected_costs") {
			// One path is less likely than all together, though not by more than their number.
			if gap := -cost - float64(got.Scores[b]); !(0 < gap && gap < 12) {
				t.Errorf("%s: utterance %d costs %v, and its best path scores %v", name, b, cost, got.Scores[b])
			}
		}
		if !strings.Contains(string(ok(os.ReadFile(picture))), "Utterance 2:") {
			t.Errorf("%s: an utterance is not drawn", name)
		}
	}
}

func TestAlignShowsEachLabel(t *testing.T) {
	got := resultsOf(t, "align", sample, "--rnnt-type", "modified")
	if want := []int{1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1}; !reflect.DeepEqual(got.Durations[1], want) {
		t.Errorf("the durations are %v, want %v", got.Durations[1], want)
	}
	if p := got.LogProbs[1]; !(got.Scores[1] < p[7] && p[7] < 0) || p[8] != 0 {
		t.Errorf("the log-probabilities are %v, on a path that scores %v", p, got.Scores[1])
	}
	lines := strings.Split(strings.TrimSpace(succeed(t, "align", sample, "--per-label")), "\n")
	if last := strings.Fields(lines[len(lines)-1]); len(lines) != 1+11+8 || !reflect.DeepEqual(last[:4], []string{"1", "7", "31", "0"}) {
		t.Errorf("got %q", lines)
	}
}

func TestPictureShowsTheAskedUtterance(t *testing.T) {
	s := newSettings()
	j := load(t.Context(), sample, s, ok(s.open()), newBudget())
	defer j.free()
	report := j.align()
	l := j.lattices(report, []int{1})[0]
	if l.Frames != 36 || l.Labels != 8 || !reflect.DeepEqual(l.Emissions, report.Frames[1][:8]) {
		t.Fatalf("got %+v", l)
	}
	// Every path crosses each diagonal once.
	diagonals := make([]float64, l.Frames+l.Labels)
	for frame := range l.Frames {
		for u := range l.Labels + 1 {
			diagonals[frame+u] += l.Occupancy(frame, u)
		}
	}
	for i, sum := range diagonals {
		if !(math.Abs(sum-1) < 1e-5) {
			t.Errorf("diagonal %d has occupancy %v", i, sum)
		}
	}
}

func TestAlignWithNothingToDraw(t *testing.T) {
	picture := filepath.Join(t.TempDir(), "a.PNG")
	for want, args := range map[string][]string{
		"-Infinity  (no path": {edited(t, lengths("logit_lengths", 5, 36)), "--rnnt-type", "modified"},
		"(no labels)":         {edited(t, tensorfile.New("targets", tensorfile.Float64, 2, 0), lengths("target_lengths", 0, 0))},
		"NaN  (a bad length":  {edited(t, lengths("logit_lengths", -7, 1<<30), lengths("target_lengths", 1<<30, -1)), "--validate=false"},
	} {
		if got := succeed(t, append([]string{"align", "--plot", picture}, args...)...); !strings.Contains(got, want) {
			t.Errorf("%q lacks %q", got, want)
		}
		if _, err := png.DecodeConfig(strings.NewReader(string(ok(os.ReadFile(picture))))); err != nil {
			t.Error(err)
		}
	}
}

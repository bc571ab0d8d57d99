package conformance

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/reference"
)

// checkAlign accepts any path that is as good as the Viterbi path.
func (p *problem) checkAlign(d *rnnt.Device) error {
	a := &arena{device: d}
	batch := p.upload(a)
	out := rnnt.Alignment{
		Frames: a.output("frames", rnnt.I32, 0, p.batch(), p.width), Scores: a.output("scores", costType(p.dtype), 0, p.batch()),
		Durations: a.output("label_durations", rnnt.I32, 0, p.batch(), p.width),
		LogProbs:  a.output("label_log_probs", costType(p.dtype), 0, p.batch(), p.width),
	}
	readReport := p.askForReport(a, batch)
	a.note(rnnt.AlignLabels(p.context(), a.workspace(batch, p.options), batch, p.options, out))
	frames, durations, logProbs, scores, report := a.read(out.Frames), a.read(out.Durations), a.read(out.LogProbs), a.read(out.Scores), readReport()
	if err := a.close(); err != nil {
		return err
	}
	for b := range p.batch() {
		own := func(all []float64) []float64 { return all[b*p.width:][:p.width] }
		if err := p.checkPath(b, scores[b], own(frames), own(durations), own(logProbs)); err != nil {
			return fmt.Errorf("utterance %d: %w", b, err)
		}
	}
	return p.checkReport(report, true)
}

func (p *problem) checkPath(b int, score float64, frames, durations, logProbs []float64) error {
	s, allowed := p.solve(b), p.costTolerance()
	if !allowed.allows(score, s.BestScore) {
		return fmt.Errorf("the score is %v, want %v", score, s.BestScore)
	}
	emitted, wantLogProbs := 0, make([]float64, p.width)
	if copy(wantLogProbs, slices.Repeat([]float64{s.BestScore}, len(s.Labels))); s.BestScore > -inf {
		emitted = len(s.Labels)
		path := integers(frames[:emitted])
		if !allowed.allows(reference.AlignedScore(s.Utterance, p.referenceOptions(), path, integers(durations[:emitted])), s.BestScore) {
			return fmt.Errorf("the frames %v and durations %v are not those of a Viterbi path", frames, durations)
		}
		copy(wantLogProbs, reference.LabelLogProbs(s.Utterance, p.referenceOptions(), path))
	}
	if p.joiner != nil {
		allowed.absolute += p.joinerError() // that of a logit
	}
	none := slices.Repeat([]float64{-1}, p.width-emitted)
	return cmp.Or(
		compare("the frames after the path's", frames[emitted:], none, tolerance{}),
		compare("the durations after the path's", durations[emitted:], none, tolerance{}),
		compare("the labels' log-probabilities", logProbs, wantLogProbs, allowed))
}

func integers(values []float64) (out []int) {
	for _, v := range values {
		out = append(out, int(v))
	}
	return out
}

// posteriors calls Posteriors, and returns those of the blanks and of the labels, in the padded shape.
func (p *problem) posteriors(d *rnnt.Device) (got [2][]float64, reported report, err error) {
	a := &arena{device: d}
	batch, shape := p.upload(a), []int{p.batch(), p.maxFrames, p.columns}
	if p.isPacked() {
		shape = p.rowShape
	}
	blank, label := a.output("blank", costType(p.dtype), 0, shape...), a.output("label", costType(p.dtype), 0, shape...)
	readReport := p.askForReport(a, batch)
	a.note(rnnt.Posteriors(p.context(), a.workspace(batch, p.options), batch, p.options, blank, label))
	got, reported = [2][]float64{a.read(blank), a.read(label)}, readReport()
	if p.isPacked() {
		got = [2][]float64{p.unpack(a, got[0], 1), p.unpack(a, got[1], 1)}
	}
	return got, reported, a.close()
}

func (p *problem) expectedPosteriors() [2][]float64 {
	blank, label := make([]float64, p.cell(p.batch(), 0, 0)), make([]float64, p.cell(p.batch(), 0, 0))
	for b := range p.batch() {
		s := p.solve(b)
		for t := range s.Blank {
			for u := range s.Blank[t] {
				i := p.cell(b, t, u)
				if blank[i], label[i] = s.Blank[t][u], s.Label[t][u]; s.lacksPosteriors() {
					blank[i], label[i] = nan, nan
				}
			}
		}
	}
	return [2][]float64{blank, label}
}

func (p *problem) checkPosteriors(d *rnnt.Device) error {
	got, reported, err := p.posteriors(d)
	if err != nil {
		return err
	}
	want, allowed := p.expectedPosteriors(), entryTolerance(costType(p.dtype))
	if p.joiner != nil {
		allowed.absolute = p.joinerError()
	}
	for i, name := range []string{"the blanks' posteriors", "the labels' posteriors"} {
		if err := cmp.Or(compare(name, got[i], want[i], allowed), p.checkSmallPosteriors(reported, got[i], want[i])); err != nil {
			return err
		}
	}
	if err := p.checkReport(reported, false); err != nil || slices.Equal(reported.computed, reported.cells) || p.sectionSize > 0 {
		return err
	}
	return p.checkUpperBounds(d)
}

package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/cmd/rnnt/internal/plot"
	"github.com/gornnt/rnnt/internal/tensorfile"
)

// The lattices in a picture.
const (
	defaultLattices = 4
	maxLattices     = 16
)

var plotFormats = map[string]func(plot.Figure, io.Writer) error{".png": plot.Figure.WritePNG, ".svg": plot.Figure.WriteSVG}

type alignFlags struct {
	*settings
	perLabel   bool
	plot       string
	utterances intList
}

func newAlign() *cobra.Command {
	f := &alignFlags{settings: newSettings()}
	cmd := &cobra.Command{
		Use:   "align FILE",
		Short: "Print the frame of each label on the best path, and draw the lattice",
		Long: `Print each utterance's best path: its log-probability, and the frame at which
it emits each label. --plot draws it over the probability that each cell is visited.

` + aboutInput,
		Example: `  rnnt align testdata/sample.safetensors --plot alignment.png
  rnnt align batch.npz --blank 0 --rnnt-type modified --json
  rnnt align batch.npz --plot two.svg --utterances 5,17`,
		Args: oneFile,
		RunE: func(cmd *cobra.Command, args []string) error { return runAlign(cmd, f, args[0]) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVar(&f.perLabel, "per-label", false, "print a line for each label, with its duration and log-probability")
	flags.StringVar(&f.plot, "plot", "", "draw the lattices in this .png or .svg `file`")
	must(cmd.MarkFlagFilename("plot", "png", "svg"))
	flags.Var(&f.utterances, "utterances", fmt.Sprintf("the utterances to draw, counted from 0 (default the first %d)", defaultLattices))
	f.addDeviceFlags(cmd)
	f.addFileFlags(cmd)
	f.addLatticeFlags(cmd)
	return cmd
}

type alignReport struct {
	Frames [][]int32 `json:"frames"` // with -1 in padding
	Scores []number  `json:"scores"`
	// These are shaped as Frames, with -1 and 0 in padding.
	Durations [][]int32  `json:"durations"`
	LogProbs  [][]number `json:"log_probs"`
}

func runAlign(cmd *cobra.Command, f *alignFlags, path string) error {
	plotting := cmd.Flags().Changed("plot")
	switch {
	case plotting && plotFormats[extension(f.plot)] == nil:
		return fmt.Errorf("--plot is %q, but must end in .png or .svg", f.plot)
	case !plotting && len(f.utterances) > 0:
		return errors.New("--utterances chooses what --plot draws: give --plot too")
	case len(f.utterances) > maxLattices:
		return fmt.Errorf("--utterances has %d entries; the limit is %d", len(f.utterances), maxLattices)
	}
	device, err := f.open()
	if err != nil {
		return err
	}
	if plotting {
		if err := tryOutput(f.plot, path); err != nil {
			return err
		}
	}
	j := load(cmd.Context(), path, f.settings, device, newBudget())
	defer j.free()
	if j.err != nil {
		return j.failure(path)
	}
	drawn, err := chooseUtterances(f.utterances, len(j.frames))
	if err != nil {
		return about(path, err)
	}

	report := j.align()
	var lattices []plot.Lattice
	if plotting {
		lattices = j.lattices(report, drawn)
	}
	if j.err != nil {
		return j.failure(path)
	}
	if plotting {
		figure := plot.Figure{Title: "Alignment of " + filepath.Base(path), Lattices: lattices}
		figure.Jumps = len(j.options.Durations)+len(j.options.BigBlankDurations) > 0
		if err := writeOutput(j.ctx, f.plot, path, func(w io.Writer) error { return plotFormats[extension(f.plot)](figure, w) }); err != nil {
			return err
		}
		if len(f.utterances) == 0 && len(drawn) < len(j.frames) {
			note(cmd, "%s shows the first %d of %d utterances: choose others with --utterances", f.plot, len(drawn), len(j.frames))
		}
	}
	if wantsJSON(cmd) {
		return printJSON(cmd, report)
	}
	if f.perLabel {
		return report.printLabels(cmd.OutOrStdout(), j)
	}
	return report.print(cmd.OutOrStdout(), j)
}

func chooseUtterances(asked []int, batch int) ([]int, error) {
	for _, b := range asked {
		if b < 0 || b >= batch {
			return nil, fmt.Errorf("--utterances has %d, but the file's utterances are 0 to %d", b, batch-1)
		}
	}
	if len(asked) == 0 {
		for b := range min(batch, defaultLattices) {
			asked = append(asked, b)
		}
	}
	return asked, nil
}

func (j *job) align() (r alignReport) {
	frames, scores := j.result("frames", tensorfile.Int32, j.targets.Shape...), j.result("scores", j.costType(), len(j.frames))
	durations, logProbs := j.result("durations", tensorfile.Int32, j.targets.Shape...), j.result("log_probs", j.costType(), j.targets.Shape...)
	j.compute(func(out []rnnt.Tensor) error {
		return rnnt.AlignLabels(j.ctx, &j.workspace, j.batch, j.options, rnnt.Alignment{Frames: out[0], Scores: out[1], Durations: out[2], LogProbs: out[3]})
	}, frames, scores, durations, logProbs)
	if j.err != nil {
		return r
	}
	batch := len(j.frames)
	return alignReport{
		Scores: numbers(scores), Frames: byUtterance(tensorfile.Elements[int32](frames), batch),
		Durations: byUtterance(tensorfile.Elements[int32](durations), batch), LogProbs: byUtterance(numbers(logProbs), batch),
	}
}

// byUtterance cuts an array into equal rows. An empty row is not nil, so that JSON has a list for it.
func byUtterance[T any](all []T, batch int) (rows [][]T) {
	width := len(all) / batch
	for b := range batch {
		rows = append(rows, append([]T{}, all[b*width:(b+1)*width]...))
	}
	return rows
}

// lattices describes some utterances for a picture.
func (j *job) lattices(r alignReport, utterances []int) (lattices []plot.Lattice) {
	shape := j.logits.Shape[:len(j.logits.Shape)-1]
	blank, label := j.result("blank", j.costType(), shape...), j.result("label", j.costType(), shape...)
	j.compute(func(out []rnnt.Tensor) error {
		return rnnt.Posteriors(j.ctx, &j.workspace, j.batch, j.options, out[0], out[1])
	}, blank, label)
	if j.err != nil {
		return nil
	}
	for _, b := range utterances {
		frames, labels, first, pitch := j.cellsOf(b)
		l := plot.Lattice{
			Caption:      fmt.Sprintf("Utterance %d: %s, %s", b, count(j.frames[b], "frame"), count(j.labels[b], "label")),
			Frames:       frames,
			Labels:       labels,
			LabelAdvance: labelAdvance(j.options),
			Notice:       j.flaw(r.Scores[b]),
			Occupancy: func(t, u int) float64 {
				cell := first + t*pitch + u
				return blank.Float(cell) + label.Float(cell)
			},
		}
		if l.Notice == "" {
			l.Caption += fmt.Sprintf(", best path's log-probability %.5g", r.Scores[b].value)
			l.Emissions = r.Frames[b][:l.Labels]
		}
		lattices = append(lattices, l)
	}
	return lattices
}

// cellsOf returns utterance b's lengths, the index of its first cell, and the cells from one frame to the next.
// Lengths that were not validated may be anything, so they are limited to the cells that there are.
func (j *job) cellsOf(b int) (frames, labels, first, pitch int) {
	limit := func(n int64, low, high int) int { return int(min(max(n, int64(low)), int64(high))) }
	shape := j.logits.Shape
	if len(shape) == 4 {
		return limit(j.frames[b], 1, shape[1]), limit(j.labels[b], 0, shape[2]-1), b * shape[1] * shape[2], shape[2]
	}
	rows := shape[0] // the logits are packed
	for i := range b + 1 {
		first += frames * pitch
		pitch = limit(j.labels[i], 0, rows-1) + 1
		frames = limit(j.frames[i], 1, rows/pitch)
	}
	return frames, pitch - 1, min(first, rows-frames*pitch), pitch
}

// labelAdvance is the fewest frames that a label advances by.
func labelAdvance(o rnnt.Options) int {
	switch {
	case len(o.Durations) > 0:
		return slices.Min(o.Durations)
	case o.Topology != rnnt.Regular:
		return 1
	}
	return 0
}

func count[T int | int64](n T, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

func (r alignReport) print(w io.Writer, j *job) error {
	rows := [][]string{{"utterance", "frames", "labels", "score", "frame of each label"}}
	for b, score := range r.Scores {
		var text string
		if flaw := j.flaw(score); flaw != "" {
			text = "(" + flaw + ")"
		} else {
			text = cmp.Or(join(r.Frames[b][:j.labels[b]], " "), "(no labels)")
		}
		rows = append(rows, append(j.utteranceCells(b), score.String(), text))
	}
	return printTable(w, rows)
}

func (r alignReport) printLabels(w io.Writer, j *job) error {
	rows := [][]string{{"utterance", "label", "frame", "duration", "log-probability"}}
	for b, score := range r.Scores {
		if flaw := j.flaw(score); flaw != "" {
			rows = append(rows, []string{fmt.Sprint(b), "", "", "", "(" + flaw + ")"})
			continue
		}
		for u := range j.labels[b] {
			rows = append(rows, []string{fmt.Sprint(b), fmt.Sprint(u), fmt.Sprint(r.Frames[b][u]), fmt.Sprint(r.Durations[b][u]), r.LogProbs[b][u].String()})
		}
	}
	return printTable(w, rows)
}

package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/cmd/rnnt/internal/bench"
	"github.com/gornnt/rnnt/cmd/rnnt/internal/shapes"
	"github.com/gornnt/rnnt/internal/workload"
)

const maxBatch = 1 << 20

type benchFlags struct {
	*settings
	workloads    []string
	shapes       string
	dtype        rnnt.DType
	batch, vocab int
	hidden       int
	onlyLengths  bool
}

func workloadNames() (names []string) {
	for _, w := range workload.Standard {
		names = append(names, w.Name)
	}
	return names
}

func newBench() *cobra.Command {
	f := &benchFlags{settings: newSettings(), dtype: rnnt.F32}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Time the loss beside the floor that memory bandwidth sets",
		Long: `Time a forward and a backward step on random logits, with every buffer reused.

The floor is the time that two reads of the valid logits and one write of the
padded gradient would take at the bandwidth of a large copy on the same device.
On the CPU the batches are smaller, unless --batch says otherwise.

On a GPU, the fused joiner is then timed on the first workload with no cell
skipped, and its GEMM library is named.`,
		Example: `  rnnt bench
  rnnt bench --device cuda --dtype bfloat16
  rnnt bench --workloads libri --shapes lengths.csv --vocab 1025 --batch 16`,
		Args:              noArguments,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, _ []string) error { return runBench(cmd, f) },
	}
	var byDefault []string
	for _, w := range workload.Standard {
		if w.ByDefault {
			byDefault = append(byDefault, w.Name)
		}
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	f.addDeviceFlags(cmd)
	flags.StringSliceVar(&f.workloads, "workloads", byDefault, "a `list` of "+either(workloadNames()))
	complete(cmd, "workloads", workloadNames()...)
	flags.StringVar(&f.shapes, "shapes", "", "take "+workload.Corpus+"'s lengths from this CSV `file` of frames and labels")
	must(cmd.MarkFlagFilename("shapes", "csv", "tsv", "txt"))
	flags.BoolVar(&f.onlyLengths, "lengths", false, "print each workload's frames and labels as JSON, and time nothing")
	addChoice(cmd, &f.dtype, "dtype", "the logits' type",
		map[rnnt.DType]string{rnnt.F32: "float32", rnnt.F16: "float16", rnnt.BF16: "bfloat16", rnnt.F64: "float64"})
	flags.Var((*decimal)(&f.batch), "batch", "the utterances in a batch (default the workload's)")
	flags.Var((*decimal)(&f.vocab), "vocab", "the tokens, with the blank (default the workload's)")
	flags.Var((*decimal)(&f.hidden), "hidden", fmt.Sprintf("the joiner's width, or 0 to time none (default %d on a GPU)", usualHidden))
	f.addLatticeFlags(cmd)
	f.addTrainingFlags(cmd)
	return cmd
}

type benchReport struct {
	Device    string        `json:"device"`
	Model     string        `json:"model"`
	Threads   int           `json:"threads,omitempty"`
	DType     string        `json:"dtype"`
	CopyGBps  float64       `json:"copy_gb_per_s"`
	Workloads []benchResult `json:"workloads"`
	Joiner    *joinerResult `json:"joiner,omitempty"`
}

type benchResult struct {
	Name    string  `json:"name"`
	Batch   int     `json:"batch"`
	Frames  int     `json:"frames"`
	Labels  int     `json:"labels"`
	Vocab   int     `json:"vocab"`
	Valid   float64 `json:"valid_share"`
	Ms      float64 `json:"ms"`
	GBps    float64 `json:"gb_per_s"`
	FloorMs float64 `json:"floor_ms"`
	Ratio   float64 `json:"ratio_to_floor"`
}

func runBench(cmd *cobra.Command, f *benchFlags) error {
	device, err := f.open()
	if err != nil {
		return err
	}
	cases, err := f.cases(cmd, device)
	if err == nil && f.onlyLengths {
		lengths := map[string][][2]int{}
		for i, name := range f.workloads {
			for _, l := range cases[i].Lengths {
				lengths[name] = append(lengths[name], [2]int{l.Frames, l.Labels})
			}
		}
		return printJSON(cmd, lengths)
	}
	if err == nil {
		err = f.chooseJoiner(cmd, device, cases[0])
	}
	if err != nil {
		return err
	}
	ctx, status := cmd.Context(), newStatusLine(cmd)
	defer status.clear()
	tasks := 1 + len(cases) + min(f.hidden, 1)
	progress := func(task string, index int) bench.Progress {
		return func(share float64) { status.show(task, (float64(index)+share)/float64(tasks)) }
	}
	show := func(text string) (err error) {
		if status.clear(); !wantsJSON(cmd) {
			_, err = fmt.Fprint(cmd.OutOrStdout(), text)
		}
		return err
	}

	report := benchReport{Device: device.String(), Model: device.Model(), DType: f.dtype.String()}
	if isCPU(device) {
		report.Threads = cmp.Or(f.options.Threads, runtime.GOMAXPROCS(0))
		if err := newBudget().take(2 * int64(bench.CopyBytes(cases))); err != nil {
			return during("timing a copy", err)
		}
	}
	bandwidth, err := bench.CopyBandwidth(ctx, device, bench.CopyBytes(cases), max(report.Threads, 1), progress("copy", 0))
	if err != nil {
		return during("timing a copy", err)
	}
	report.CopyGBps = bandwidth / 1e9
	if err := show(report.heading()); err != nil {
		return err
	}

	for i, c := range cases {
		debug.FreeOSMemory() // or the last buffers would add to the peak, and be collected during the timing
		seconds, err := c.Time(ctx, device, progress(f.workloads[i], i+1))
		if err != nil {
			return during("workload "+f.workloads[i], err)
		}
		most, floor := workload.Longest(c.Lengths), c.Traffic()/bandwidth
		result := benchResult{
			Name: f.workloads[i], Batch: len(c.Lengths), Frames: most.Frames, Labels: most.Labels, Vocab: c.Vocab, Valid: c.ValidShare(),
			Ms: 1e3 * seconds, GBps: c.Traffic() / seconds / 1e9, FloorMs: 1e3 * floor, Ratio: seconds / floor,
		}
		report.Workloads = append(report.Workloads, result)
		if err := show(result.row()); err != nil {
			return err
		}
	}
	if f.hidden > 0 {
		debug.FreeOSMemory()
		if report.Joiner, err = f.timeJoiner(ctx, device, cases[0], progress("joiner", tasks-1)); err != nil {
			return err
		}
		if err := show(report.Joiner.String()); err != nil {
			return err
		}
	}
	if wantsJSON(cmd) {
		return printJSON(cmd, report)
	}
	return nil
}

func during(task string, err error) error {
	if errors.Is(err, rnnt.ErrOutOfMemory) {
		return fmt.Errorf("%s: %w: try a smaller --batch", task, err)
	}
	return fmt.Errorf("%s: %w", task, err)
}

// cases makes a Case for each workload, and checks them all before any is timed.
func (f *benchFlags) cases(cmd *cobra.Command, device *rnnt.Device) (cases []bench.Case, err error) {
	switch given := cmd.Flags().Changed; {
	case given("batch") && (f.batch < 1 || f.batch > maxBatch):
		return nil, fmt.Errorf("--batch is %d, but must be from 1 to %d", f.batch, maxBatch)
	case given("vocab") && f.vocab < 2:
		return nil, fmt.Errorf("--vocab is %d, but must be at least 2: a label and the blank", f.vocab)
	case given("shapes") && f.shapes == "":
		return nil, errors.New("--shapes needs the name of a file")
	case given("shapes") && !slices.Contains(f.workloads, workload.Corpus):
		return nil, fmt.Errorf("--shapes replaces the lengths of %s, which --workloads leaves out", workload.Corpus)
	case len(f.workloads) == 0:
		return nil, fmt.Errorf("--workloads needs %s", either(workloadNames()))
	}
	for _, name := range f.workloads {
		i := slices.Index(workloadNames(), name)
		if i < 0 {
			return nil, fmt.Errorf("there is no workload %q: use %s", name, either(workloadNames()))
		}
		w := workload.Standard[i]
		if isCPU(device) {
			w.Batch = w.CPUBatch
		}
		c := bench.Case{Lengths: w.Draw(cmp.Or(f.batch, w.Batch)), Vocab: cmp.Or(f.vocab, w.Vocab), DType: f.dtype, Options: f.options}
		if name == workload.Corpus && f.shapes != "" {
			rows, err := readShapes(cmd, f.shapes)
			if err == nil && len(rows) < f.batch && !f.onlyLengths {
				err = fmt.Errorf("--batch is %d, but the file has %s", f.batch, count(len(rows), "row"))
			}
			if err != nil {
				return nil, about(f.shapes, err)
			}
			c.Lengths = rows[:min(len(rows), len(c.Lengths))]
		}
		bytes, err := c.Memory(device)
		if err == nil && isCPU(device) && !f.onlyLengths {
			err = newBudget().take(bytes)
		}
		if err != nil {
			return nil, during("workload "+name, err)
		}
		cases = append(cases, c)
	}
	return cases, nil
}

func readShapes(cmd *cobra.Command, path string) ([]workload.Lengths, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	rows, notes, err := shapes.Read(file)
	for _, note := range notes {
		cmd.PrintErrf("rnnt: %s: %s\n", path, note)
	}
	return rows, err
}

// The columns have fixed widths, so that each row can be printed when it is measured.
const benchColumns = "%-8s %5v %6v %5v %6v %6v %10v %8v %10v %9v\n"

func (r benchReport) heading() string {
	facts := []string{r.Model, r.DType, fmt.Sprintf("copy %.1f GB/s", r.CopyGBps)}
	if r.Threads > 0 {
		facts = slices.Insert(facts, 1, count(r.Threads, "thread"))
	}
	return fmt.Sprintf("%s: %s\n\n"+benchColumns, r.Device, strings.Join(facts, ", "),
		"workload", "B", "T", "U", "V", "valid", "ms", "GB/s", "floor ms", "x floor")
}

func (r benchResult) row() string {
	fixed := func(x float64, decimals int) string { return fmt.Sprintf("%.*f", decimals, x) }
	return fmt.Sprintf(benchColumns, r.Name, r.Batch, r.Frames, r.Labels, r.Vocab, fixed(100*r.Valid, 0)+"%",
		fixed(r.Ms, 3), fixed(r.GBps, 1), fixed(r.FloorMs, 3), fixed(r.Ratio, 2))
}

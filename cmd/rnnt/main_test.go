package main

import (
	"bytes"
	"context"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/gornnt/rnnt/internal/tensorfile"
)

const sample = "../../testdata/sample.safetensors"

type outcome struct {
	status         int
	stdout, stderr string
}

func execute(ctx context.Context, args ...string) outcome {
	var stdout, stderr strings.Builder
	status := run(ctx, args, &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}

func succeed(t *testing.T, args ...string) string {
	t.Helper()
	o := execute(t.Context(), args...)
	if o.status != exitOK {
		t.Fatalf("%q: %+v", args, o)
	}
	return o.stdout
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

// A float is a number as a script would read it.
type float float64

func (f *float) UnmarshalJSON(text []byte) error {
	x, err := strconv.ParseFloat(strings.Trim(string(text), `"`), 64)
	*f = float(x)
	return err
}

// results holds what loss and align print.
type results struct {
	Costs, Scores     []float
	Loss              float
	Frames, Durations [][]int
	LogProbs          [][]float `json:"log_probs"`
}

func resultsOf(t *testing.T, args ...string) results {
	t.Helper()
	return decode[results](t, succeed(t, append(args, "--json")...))
}

func ok[T any](value T, err error) T {
	must(err)
	return value
}

func open(path string) *tensorfile.File { return ok(tensorfile.Parse(ok(os.ReadFile(path)))) }

func values(f *tensorfile.File, name string) []float64 { return ok(ok(f.Tensor(name)).Float64s()) }

func near[A, B ~float64](t *testing.T, what string, got []A, want []B, tolerance float64) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("%s: got %d values, want %d", what, len(got), len(want))
	}
	for i := range got {
		g, w := float64(got[i]), float64(want[i])
		same := g == w || math.IsNaN(g) && math.IsNaN(w) || math.Abs(g-w) <= tolerance*max(1, min(math.Abs(g), math.Abs(w)))
		if !same {
			t.Fatalf("%s[%d] is %v, want %v", what, i, g, w)
		}
	}
}

// edited saves the sample with some tensors replaced or added. One with no type is removed.
func edited(t *testing.T, changes ...*tensorfile.Tensor) string {
	f := open(sample)
	for _, name := range f.Names() {
		if !slices.ContainsFunc(changes, func(c *tensorfile.Tensor) bool { return c.Name == name }) {
			changes = append(changes, ok(f.Tensor(name)))
		}
	}
	var file bytes.Buffer
	must(tensorfile.WriteSafetensors(&file, nil, slices.DeleteFunc(changes, func(c *tensorfile.Tensor) bool { return c.DType == "" })...))
	return save(t, "edited.safetensors", file.String())
}

func save(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	must(os.WriteFile(path, []byte(content), 0o666))
	return path
}

func lengths(name string, n ...int32) *tensorfile.Tensor { return tensorfile.Of(name, n, len(n)) }

func TestRefusals(t *testing.T) {
	folder := t.TempDir()
	whole := string(ok(os.ReadFile(sample)))
	input := save(t, "input.safetensors", whole)
	shapes := save(t, "shapes.csv", "5,2\n")
	for _, c := range []struct {
		want string
		args []string
	}{
		{"Did you mean this?\n\tloss", []string{"los"}},
		{`no help on "los"`, []string{"help", "los"}},
		{`"tcsh"`, []string{"completion", "tcsh"}},
		{"loss needs a .safetensors or .npz file (see 'rnnt loss --help')", []string{"loss"}},
		{"align takes one file, but was given 2", []string{"align", sample, sample}},
		{`doctor takes no argument, but was given "cuda"`, []string{"doctor", "cuda"}},
		{"unknown flag: --clamp", []string{"align", sample, "--clamp", "1"}},
		{`--blank is "last", but must be a whole number`, []string{"loss", sample, "--blank", "last"}},
		{"must be regular, modified or constrained", []string{"loss", sample, "--rnnt-type", "monotonic"}},
		{"must be whole numbers with commas", []string{"loss", sample, "--durations", "0-4"}},
		{"rnnt: sigma needs durations", []string{"loss", "unread.npz", "--sigma", "1"}},
		{"threads is 5000; the limit is 4096", []string{"loss", sample, "--threads", "5000"}},
		{`unknown device "gpu"`, []string{"loss", sample, "--device", "gpu"}},

		{"rnnt: absent.npz: ", []string{"loss", "absent.npz"}},
		{"this is a folder", []string{"loss", folder}},
		{"a pipe or a device", []string{"loss", os.DevNull}},
		{"cut.safetensors: the file is cut short", []string{"loss", save(t, "cut.safetensors", whole[:5000]), "--json"}},
		{`no tensor called "targets": the file holds "logit_lengths", `, []string{"loss", edited(t, &tensorfile.Tensor{Name: "targets"})}},
		{"targets has type float32, but must have an integer type", []string{"loss", edited(t, tensorfile.New("targets", tensorfile.Float32, 2, 11))}},
		{"logits has type int32, but must have a floating-point type", []string{"loss", edited(t, lengths("logits", 1))}},
		{"logits has 3 dimension(s)", []string{"loss", edited(t, tensorfile.New("logits", tensorfile.Float32, 50, 12, 28))}},
		{"logit_lengths is a single number", []string{"loss", edited(t, tensorfile.New("logit_lengths", tensorfile.Int32))}},
		{"targets has shape (1099511627776, 0)", []string{"align", edited(t, tensorfile.New("targets", tensorfile.Int32, 1<<40, 0))}},
		{"edited.safetensors: logit_lengths[1] is 51", []string{"align", edited(t, lengths("logit_lengths", 50, 51))}},
		{"blank is 28, outside the vocabulary", []string{"loss", sample, "--blank", "28"}},
		{"blank is 30, outside the vocabulary", []string{"loss", sample, "--blank", "030"}},
		{"unless --blank says otherwise", []string{"loss", sample, "--durations", "1"}},

		{"must end in .safetensors, .npz or .npy", []string{"loss", sample, "--grads", filepath.Join(folder, "g.pt")}},
		{"--grads needs the name", []string{"loss", sample, "--grads", ""}},
		{"--grads needs the name", []string{"loss", sample, "--grads", "--json"}},
		{"cannot read standard input", []string{"loss", "-"}},
		{"after an equals sign", []string{"loss", sample, "--hat", "False"}},
		{"its folder does not exist", []string{"loss", sample, "--grads", filepath.Join(folder, "a", "g.npz")}},
		{"this is a folder", []string{"loss", sample, "--grads", folder}},
		{"this is the input file", []string{"loss", input, "--grads", input}},
		{"must end in .png or .svg", []string{"align", sample, "--plot", filepath.Join(folder, "a.pdf")}},
		{"give --plot too", []string{"align", sample, "--utterances", "1"}},
		{"utterances are 0 to 1", []string{"align", sample, "--plot", filepath.Join(folder, "a.png"), "--utterances", "2"}},

		{`there is no workload "short"`, []string{"bench", "--workloads", "short"}},
		{"--batch is 0", []string{"bench", "--batch", "0"}},
		{"no room for a label", []string{"bench", "--vocab", "3", "--big-blank-durations", "2,4"}},
		{"workload long: the logits' shape (B, T, U+1, V) is (1000000, 1500, 301, 52)", []string{"bench", "--workloads", "long", "--batch", "1000000"}},
		{"--workloads leaves out", []string{"bench", "--workloads", "chars", "--shapes", shapes}},
		{"shapes.csv: --batch is 2, but the file has 1 row", []string{"bench", "--shapes", shapes, "--batch", "2"}},
		{"bad.csv: line 2: labels", []string{"bench", "--shapes", save(t, "bad.csv", "5,2\n5,x\n")}},
	} {
		if o := execute(t.Context(), c.args...); o.status != exitError || o.stdout != "" || !strings.Contains(o.stderr, c.want) {
			t.Errorf("%q: got %+v, want an error with %q", c.args, o, c.want)
		}
	}
	if left := ok(os.ReadDir(folder)); len(left) > 0 {
		t.Errorf("%v was left behind", left)
	}
}

func TestMissingDeviceHasItsOwnStatus(t *testing.T) {
	for _, args := range [][]string{{"loss", sample}, {"align", sample}, {"bench"}, {"doctor"}} {
		if o := execute(t.Context(), append(args, "--device", "rocm:999")...); o.status != exitUnavailable || o.stderr == "" {
			t.Errorf("%q: %+v", args, o)
		}
	}
}

func TestInterrupt(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	folder := t.TempDir()
	for _, args := range [][]string{{"loss", sample, "--grads", filepath.Join(folder, "g.npz")}, {"bench", "--batch", "1"}, {"doctor"}} {
		if o := execute(ctx, args...); o.status != exitInterrupted {
			t.Errorf("%q: %+v", args, o)
		}
	}
	if left := ok(os.ReadDir(folder)); len(left) > 0 {
		t.Errorf("%v was left behind", left)
	}
}

func TestHelpVersionAndCompletion(t *testing.T) {
	for line, want := range map[string]string{
		"":                              "Exit status:",
		"help align":                    "--plot file",
		"loss -h":                       "--fastemit-lambda",
		"version":                       "rnnt devel\n",
		"--version --json":              `{"version":"devel"}`,
		"completion bash":               "__start_rnnt",
		"__complete loss --rnnt-type m": "modified\n",
		"__complete bench --device c":   "cuda\n",
		"__complete align x":            "safetensors\nnpz\n",
	} {
		if got := succeed(t, strings.Fields(line)...); !strings.Contains(got, want) {
			t.Errorf("%q printed %q, which lacks %q", line, got, want)
		}
	}
}

func TestAvailableMemory(t *testing.T) {
	root := fstest.MapFS{}
	for _, c := range []struct {
		path, text string
		want       int64
		cause      string
	}{
		{"sys/fs/cgroup/memory.max", "max\n", math.MaxInt64, ""},
		{"proc/meminfo", "MemTotal:  900 kB\nMemAvailable:   800 kB\n", 800 << 10, ""},
		{"sys/fs/cgroup/memory.max", "5000\n", 5000, "container"},
		{"proc/self/limits", "Max address space   4000   unlimited   bytes\n", 4000, "ulimit -v"},
		{"proc/self/status", "VmPeak:\t 9 kB\nVmSize:\t 3 kB\n", (4000 - 3072) / 2, "ulimit -v"},
	} {
		root[c.path] = &fstest.MapFile{Data: []byte(c.text)}
		b := availableMemory(root)
		if err := b.take(c.want); err != nil {
			t.Errorf("with %s: %v", c.path, err)
		} else if err = b.take(1); err == nil || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("with %s, one byte more: got %v, want an error that names %q", c.path, err, c.cause)
		}
	}
}

func TestStatusLineCoversWhatItShowed(t *testing.T) {
	var screen strings.Builder
	s := statusLine{terminal: &screen}
	s.show("libri", 0.5)
	s.clear()
	s.clear()
	const bar = "[==========          ] libri"
	if want := "\r" + bar + "\r\r" + strings.Repeat(" ", len(bar)) + "\r"; screen.String() != want {
		t.Errorf("got %q", screen.String())
	}
}

func FuzzIntList(f *testing.F) {
	f.Add("[0, 1, -2]")
	f.Fuzz(func(t *testing.T, text string) {
		var first, second intList
		if first.Set(text) == nil && (second.Set(first.String()) != nil || !slices.Equal(first, second)) {
			t.Fatalf("%q gave %v, and that gave %v", text, first, second)
		}
	})
}

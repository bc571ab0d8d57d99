//go:build unix

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const checkout = "../.."

func page() string { return string(ok(os.ReadFile(checkout + "/docs/reference/command.md"))) }

// TestTheManualsSnippets runs the page's blocks in order, with the binary that its first one installs.
func TestTheManualsSnippets(t *testing.T) {
	bin, folder := t.TempDir(), t.TempDir()
	t.Setenv("GOBIN", bin)
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	must(os.Symlink(ok(filepath.Abs(checkout+"/testdata")), filepath.Join(folder, "testdata")))

	ran := map[string]int{}
	for _, match := range regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$").FindAllStringSubmatch(page(), -1) {
		language, block := match[1], match[2]
		switch language {
		case "sh":
			shell(t, checkout, block)
		case "console":
			for _, step := range strings.Split("\n"+block, "\n$ ")[1:] {
				command, shown, _ := strings.Cut(step, "\n")
				wantAsShown(t, command, shell(t, folder, command), shown)
			}
		case "csv":
			must(os.WriteFile(filepath.Join(folder, "shapes.csv"), []byte(block), 0o666))
			r := decode[benchReport](t, shell(t, folder, "rnnt bench --workloads libri --vocab 4 --shapes shapes.csv --json"))
			if w := r.Workloads[0]; w.Batch != 2 || w.Frames != 433 || w.Labels != 101 {
				t.Errorf("the CSV block gave %+v", w)
			}
		case "python": // python/tests/test_command.py runs it
		default:
			t.Errorf("nothing runs this block:\n%s", match[0])
		}
		ran[language]++
	}
	if ran["sh"] == 0 || ran["console"] == 0 || ran["csv"] == 0 {
		t.Errorf("the page's blocks are %v", ran)
	}
	if _, err := os.Stat(filepath.Join(folder, "alignment.png")); err != nil {
		t.Error(err)
	}
}

// shell returns all that a terminal would show.
func shell(t *testing.T, folder, script string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = folder
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

var fraction = regexp.MustCompile(`-?\d+\.\d+`)

// wantAsShown lets numbers differ as they do between instruction sets, and with them the widths of columns.
func wantAsShown(t *testing.T, command, got, shown string) {
	t.Helper()
	split := func(text string) (lines []string, numbers []float64) {
		for _, n := range fraction.FindAllString(text, -1) {
			numbers = append(numbers, ok(strconv.ParseFloat(n, 64)))
		}
		for line := range strings.Lines(fraction.ReplaceAllString(text, "#")) {
			lines = append(lines, strings.Join(strings.Fields(line), " "))
		}
		return lines, numbers
	}
	gotLines, gotNumbers := split(got)
	shownLines, shownNumbers := split(shown)
	if !slices.Equal(gotLines, shownLines) {
		t.Fatalf("%s prints\n%s\nand the page shows\n%s", command, got, shown)
	}
	near(t, command, gotNumbers, shownNumbers, 2e-6)
}

func TestTheManualSaysWhichCommandHasEachOption(t *testing.T) {
	rows := regexp.MustCompile("(?m)^\\| `--([a-z-]+).*\\|( yes)? \\|( yes)? \\|( yes)? \\|$").FindAllStringSubmatch(page(), -1)
	if len(rows) == 0 {
		t.Fatal("the page has no table of options")
	}
	for i, cmd := range []*cobra.Command{newLoss(), newAlign(), newBench()} {
		for _, row := range rows {
			if has, listed := cmd.Flags().Lookup(row[1]) != nil, row[2+i] != ""; has != listed {
				t.Errorf("%s has --%s: %t, and the page says %t", cmd.Name(), row[1], has, listed)
			}
		}
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if !regexp.MustCompile("`--" + flag.Name + "[ `]").MatchString(page()) {
				t.Errorf("the page lacks --%s of %s", flag.Name, cmd.Name())
			}
		})
	}
}

package hipify

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

// translate runs File and checks what holds for every input.
func translate(t testing.TB, name, src string, opt Options) Output {
	t.Helper()
	file := func(text []byte, opt Options) Output {
		plan, err := File(name, text, opt)
		et.Must(t, err)
		return plan.Files[0]
	}
	out, slow := file([]byte(src), opt), opt
	slow.allNotable = true
	if full := file([]byte(src), slow); !bytes.Equal(full.Text, out.Text) || !slices.Equal(full.Findings, out.Findings) {
		t.Fatalf("a name is missing from ruleNames:\n%q\n%q %v\n%q %v", src, body(out), out.Findings, body(full), full.Findings)
	}
	if again := file(out.Text, opt); !bytes.Equal(again.Text, out.Text) {
		t.Fatalf("a second pass changed the text:\n%q\n%q\n%q", src, body(out), body(again))
	}
	if got, want := len(indexLines(body(out))), len(indexLines(withoutPrelude(src))); got != want {
		t.Fatalf("%d lines became %d:\n%q", want, got, out.Text)
	}
	return out
}

func (c Convention) itself() Convention { return c }

func withoutPrelude(text string) string {
	text = strings.TrimPrefix(text, "\ufeff")
	for strings.HasPrefix(text, preludeStart) && strings.Contains(text, preludeEnd) {
		_, text, _ = strings.Cut(text, preludeEnd)
		text = strings.TrimPrefix(text, lineEnd(text))
	}
	return text
}

func body(out Output) string { return withoutPrelude(string(out.Text)) }

// brief gives findings as "line:rule line:rule".
func brief(findings []Finding) string {
	var parts []string
	for _, f := range findings {
		parts = append(parts, fmt.Sprintf("%d:%s", f.Line, f.Rule))
	}
	return strings.Join(parts, " ")
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %#v\nwant %#v", what, got, want)
	}
}

func readFile(t testing.TB, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func writeFiles(t testing.TB, dir string, files map[string]string) string {
	t.Helper()
	for name, text := range files {
		et.Write(t, filepath.Join(dir, name), text)
	}
	return dir
}

func tree(t testing.TB, opt Options, paths ...string) *Plan {
	t.Helper()
	plan, err := Tree(paths, opt)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func write(t testing.TB, plan *Plan, dir string) int {
	t.Helper()
	n, err := plan.Write(dir)
	if err != nil {
		t.Fatal(err)
	}
	return n
}

func mustRun(t testing.TB, name string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

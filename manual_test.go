//go:build linux

package rnnt_test

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// block returns the code block of docs/guides/go.md that has the given language and holds the given text.
func block(t *testing.T, language, holding string) string {
	page, err := os.ReadFile("docs/guides/go.md")
	must(t, err)
	for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(string(page), -1) {
		if strings.Contains(match[1], holding) {
			return match[1]
		}
	}
	t.Fatalf("the page has no %s block with %q", language, holding)
	return ""
}

// project returns a new folder that holds the program.
func project(t *testing.T, program string) string {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(program), 0o644))
	return dir
}

// wantThePagesOutput runs commands in a folder, with no network: this module's dependencies are in the cache.
func wantThePagesOutput(t *testing.T, dir, commands string, env ...string) {
	t.Helper()
	clone, err := os.Getwd()
	must(t, err)
	var stderr strings.Builder
	cmd := exec.Command("sh", "-ec", commands)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(os.Environ(), append(env, "GORNNT="+clone, "GOPROXY=off", "GOSUMDB=off", "GOWORK=off", "GOFLAGS=")...)
	if out, err := cmd.Output(); err != nil || string(out) != block(t, "text", "") {
		t.Fatalf("%s: %v\n%s%s", commands, err, out, &stderr)
	}
}

func TestTheManualsProgram(t *testing.T) {
	dir := project(t, block(t, "go", "func main"))
	wantThePagesOutput(t, dir, block(t, "sh", "-replace"))
	t.Run("on the stand-in driver", func(t *testing.T) {
		drivers := "LD_LIBRARY_PATH=" + standin.Dir(t, 32)
		wantThePagesOutput(t, dir, "./demo -device cuda:1", drivers)
		wantRefusal(t, dir, "found no card", drivers, "STANDIN_DEVICES=0")
	})
}

func TestAProgramForTheCPUIsStatic(t *testing.T) {
	dir := project(t, regexp.MustCompile(`.*rnnt/gpu".*`).ReplaceAllString(block(t, "go", "func main"), ""))
	wantThePagesOutput(t, dir, block(t, "sh", "-replace"))
	wantRefusal(t, dir, `import _ "github.com/gornnt/rnnt/gpu"`)
	file, err := elf.Open(filepath.Join(dir, "demo"))
	must(t, err)
	defer file.Close()
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP || segment.Type == elf.PT_DYNAMIC {
			t.Errorf("the program has a segment %s", segment.Type)
		}
	}
}

// wantRefusal checks that the program, asked for a GPU, says why there is none and computes nothing.
func wantRefusal(t *testing.T, dir, text string, env ...string) {
	t.Helper()
	cmd := exec.Command(filepath.Join(dir, "demo"), "-device", "cuda")
	cmd.Env = env
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), text) || strings.Contains(string(out), "cost") {
		t.Errorf("got %v and %s, want %q", err, out, text)
	}
}

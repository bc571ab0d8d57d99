//go:build linux

package main

import (
	"debug/elf"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/testdriver/standin"
	"github.com/gornnt/rnnt/internal/testtool"
)

// folder holds each build of librnnt.so.
var folder string

func TestMain(m *testing.M) {
	var err error
	if folder, err = os.MkdirTemp("", "capi"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder)
	m.Run()
}

func output(env []string, name string, args ...string) (string, error) {
	cmd := exec.Command(name, args...)
	cmd.Env = append(os.Environ(), env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", cmd, err, out)
	}
	return string(out), err
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, env []string, name string, args ...string) string {
	t.Helper()
	out, err := output(env, name, args...)
	must(t, err)
	return out
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

// A build is the library as one toolchain makes it.
type build struct {
	// Where it lies in folder, and how it is built.
	name, goCommand string
	env             []string
	made            bool
}

var native = &build{name: "native", goCommand: "go"}

func (b *build) library(t *testing.T) string {
	testtool.Program(t, "cc")
	path := filepath.Join(folder, b.name, "librnnt.so")
	if !b.made {
		run(t, append(b.env, "CGO_ENABLED=1"), b.goCommand, "build", "-buildmode=c-shared", "-o", path, ".")
		b.made = true
	}
	return path
}

// compile builds a program of testdata against the library.
func (b *build) compile(t *testing.T, source, compiler string, flags ...string) string {
	testtool.Program(t, compiler)
	dir := filepath.Dir(b.library(t))
	source, program := filepath.Join("testdata", source), filepath.Join(t.TempDir(), "program")
	read(t, source) // so that go test sees a change to it
	run(t, nil, compiler, append(flags, "-pedantic", "-Wall", "-Wextra", "-Werror", "-I.", source, "-o", program,
		"-L"+dir, "-Wl,-rpath,"+dir, "-lrnnt", "-lm", "-pthread")...)
	return program
}

// callTests are those of testdata/calls.c.
var callTests = []string{"functions", "options", "joiner", "divergence", "layouts", "scores", "refusals", "newer caller", "threads", "fork"}

func TestCalls(t *testing.T) { checkCalls(t, native) }

func checkCalls(t *testing.T, b *build) {
	program := b.compile(t, "calls.c", "cc", "-std=c99")
	drivers := func(t *testing.T) string { return "LD_LIBRARY_PATH=" + standin.Dir(t, 32) }
	for deviceType, device := range []string{"cpu", "cuda", "rocm"} {
		for _, name := range callTests {
			t.Run(device+"/"+name, func(t *testing.T) {
				var env []string
				if device != "cpu" {
					// An installed BLAS or HIP runtime must not meet the stand-in's memory.
					env = []string{drivers(t) + ":" + blasStandIn(t), "ROCM_HOME=" + rocmStandIn(t)}
				}
				run(t, env, program, name, fmt.Sprint(deviceType))
			})
		}
	}
	for settings, want := range map[string]string{
		"STANDIN_DEVICES=0":                      "2 the NVIDIA driver found no card",
		"STANDIN_DEVICES=1":                      "2 there is no cuda:1",
		"STANDIN_FAIL_AT=20":                     "5 loading the kernels: cuModuleGetFunction failed",
		"STANDIN_FAIL_AT=20 STANDIN_FAIL_WITH=2": "3 loading the kernels: the GPU is out of memory",
	} {
		t.Run(settings, func(t *testing.T) {
			if got := run(t, append(strings.Fields(settings), drivers(t)), program, "status", "1"); !strings.HasPrefix(got, want) {
				t.Errorf("got %s, want %s", got, want)
			}
		})
	}
}

// linked returns a new folder in which each name leads to one of the stand-in's libraries.
func linked(t *testing.T, target string, names ...string) string {
	dir := t.TempDir()
	for _, name := range names {
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must(t, os.Symlink(filepath.Join(standin.Dir(t, 32), target), filepath.Join(dir, name)))
	}
	return dir
}

func blasStandIn(t *testing.T) string { return linked(t, "libcuda.so.1", "libcublasLt.so.12") }
func rocmStandIn(t *testing.T) string { return linked(t, "libamdhip64.so.7", "lib/libamdhip64.so.7") }

func TestTheHeaderKeepsTheReleasedOffsetsInEachLanguage(t *testing.T) {
	for standard, compiler := range map[string]string{"c11": "cc", "c17": "cc", "c++11": "c++", "c++20": "c++"} {
		t.Run(standard, func(t *testing.T) {
			language := strings.TrimRight(standard, "0123456789")
			run(t, nil, native.compile(t, "released/offsets.c", compiler, "-std="+standard, "-x", language, "-Wconversion", "-Wshadow", "-Wpadded"))
		})
	}
}

func TestALaterLibraryServesAnOlderCaller(t *testing.T) {
	testtool.Program(t, "cc")
	dir := t.TempDir()
	for name, text := range map[string]string{
		"rnnt.h":  regexp.MustCompile(`\} rnnt_(problem|gradients);`).ReplaceAllString(read(t, "rnnt.h"), "int64_t added; $0"),
		"shim.h":  read(t, "shim.h"),
		"shim.c":  read(t, "shim.c"),
		"older.c": read(t, "testdata/older.c"),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	run(t, nil, "cc", "-pthread", filepath.Join(dir, "older.c"), "-o", filepath.Join(dir, "older"))
	run(t, nil, filepath.Join(dir, "older"))
}

func TestTheLibraryNeedsLibcAndExportsTheHeader(t *testing.T) { checkSymbols(t, native) }

func checkSymbols(t *testing.T, b *build) {
	file, err := elf.Open(b.library(t))
	must(t, err)
	defer file.Close()
	needed, err := file.ImportedLibraries()
	must(t, err)
	for _, name := range needed {
		// Before release 2.34, glibc was in several files.
		if !regexp.MustCompile(`^(libc|libdl|libpthread|ld-linux.*)\.so\.\d$`).MatchString(name) {
			t.Errorf("the library needs %s", name)
		}
	}

	for _, segment := range file.Progs {
		if segment.Type == elf.PT_TLS && segment.Memsz > 64 {
			t.Errorf("dlopen would need %d bytes of static thread-local storage, which other libraries may have taken", segment.Memsz)
		}
	}

	var declared, exported []string
	for _, match := range regexp.MustCompile(`(?m)^\w.*\b(rnnt_\w+)\(`).FindAllStringSubmatch(read(t, "rnnt.h"), -1) {
		declared = append(declared, match[1])
	}
	symbols, err := file.DynamicSymbols()
	must(t, err)
	ofTheRuntime := regexp.MustCompile(`^(_|x_cgo|x_crosscall)`)
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && elf.ST_BIND(s.Info) != elf.STB_LOCAL && !ofTheRuntime.MatchString(s.Name) {
			exported = append(exported, s.Name)
		}
	}
	slices.Sort(declared)
	if slices.Sort(exported); len(declared) == 0 || !slices.Equal(exported, declared) {
		t.Errorf("the library exports %v, and the header declares %v", exported, declared)
	}
}

// TestTheManual runs each page's program with the commands of docs/guides/c.md.
func TestTheManual(t *testing.T) {
	for _, name := range []string{"guides/c.md", "reference/divergence.md"} {
		t.Run(name, func(t *testing.T) { runProgramOf(t, read(t, "../docs/"+name)) })
	}
}

func runProgramOf(t *testing.T, page string) {
	guide, dir := read(t, "../docs/guides/c.md"), t.TempDir()
	block := func(page, language, holding string) string {
		for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(page, -1) {
			if strings.Contains(match[1], holding) {
				return match[1]
			}
		}
		t.Fatalf("the page has no %s block with %q", language, holding)
		return ""
	}
	must(t, os.WriteFile(filepath.Join(dir, "main.c"), []byte(block(page, "c", "int main")), 0o644))
	include, err := os.Getwd()
	must(t, err)
	env := []string{"RNNT_INCLUDE=" + include, "RNNT_LIB=" + filepath.Dir(native.library(t))}
	if got, want := run(t, env, "sh", "-ec", `cd "$0"`+"\n"+block(guide, "sh", "main.c"), dir), block(page, "text", ""); got != want {
		t.Errorf("the program prints\n%s\nand the page says\n%s", got, want)
	}
}

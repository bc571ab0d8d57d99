//go:build linux && amd64

package main

import (
	"testing"

	"github.com/gornnt/rnnt/internal/testtool"
)

// pip builds with whichever Go is installed, and runtime.c depends on the insides of Go's runtime.
func TestWithTheNewestGo(t *testing.T) {
	b := &build{name: "newest", goCommand: testtool.Installed(t, "go-new/lib/python3*/site-packages/go/bin/go"), env: []string{"GOROOT=", "GOFLAGS=-trimpath -buildvcs=false"}}
	checkSymbols(t, b)
	checkCalls(t, b)
	checkProcess(t, b)
}

func TestOnArm(t *testing.T) {
	b := &build{name: "arm", goCommand: "go", env: testtool.ArmEnvironment(t)}
	checkSymbols(t, b)
	zig, args := testtool.ArmCompiler(t)
	compile := func(source string) string { return b.compile(t, source, zig, append(args, "-std=c99", "-ldl")...) }
	calls, process := compile("calls.c"), compile("process.c")
	var released []string
	for release := range functionsOf {
		released = append(released, compile("released/"+release+"/program.c"))
	}
	testtool.ForEachArmPageSize(t, calls, func(t *testing.T, qemu string, env []string) {
		for _, name := range callTests {
			if name != "fork" { // the emulator aborts when the child of a program with threads starts one
				t.Run(name, func(t *testing.T) { run(t, env, qemu, calls, name, "0") })
			}
		}
		// The emulator has no limit on address space and no OpenMP, and takes minutes over a call that is long enough to interrupt.
		for _, name := range []string{"untouched", "rounding", "replaced"} {
			t.Run(name, func(t *testing.T) { run(t, env, qemu, process, name) })
		}
		for _, program := range released {
			run(t, env, qemu, program)
		}
	})
}

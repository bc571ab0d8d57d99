//go:build linux

package main

import (
	"runtime"
	"testing"
)

func TestTheProcess(t *testing.T) { checkProcess(t, native) }

func checkProcess(t *testing.T, b *build) {
	program := b.compile(t, "process.c", "cc", "-std=c99", "-ldl")
	for _, name := range []string{"untouched", "OpenMP", "interrupt", "rounding", "address space", "replaced"} {
		t.Run(name, func(t *testing.T) {
			if name == "OpenMP" && runtime.NumCPU() < 2 {
				t.Skip("there is one core")
			}
			run(t, nil, program, name)
		})
	}
}

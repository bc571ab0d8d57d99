//go:build linux

package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/testtool"
)

// The releases' offsets and constants are in testdata/released/offsets.c.

// functionsOf counts the functions in each release's header.
var functionsOf = map[string]int{"0.1.0": 7, "0.2.0": 10}

func TestAProgramOfEachReleaseRuns(t *testing.T) {
	for release := range functionsOf {
		run(t, nil, native.compile(t, "released/"+release+"/program.c", "cc", "-std=c99"))
	}
}

func TestTheReleasedFunctionsKeepTheirTypes(t *testing.T) {
	testtool.Program(t, "cc")
	for release, count := range functionsOf {
		header := read(t, "testdata/released/"+release+"/rnnt.h")
		prototypes := regexp.MustCompile(`(?m)^\w.*\brnnt_\w+\([^;]*;`).FindAllString(header, -1)
		if len(prototypes) != count {
			t.Fatalf("%s: found %q", release, prototypes)
		}
		// C refuses a second declaration of another type.
		source := filepath.Join(t.TempDir(), "again.c")
		must(t, os.WriteFile(source, []byte(read(t, "rnnt.h")+strings.Join(prototypes, "\n")), 0o644))
		run(t, nil, "cc", "-fsyntax-only", source)
	}
}

package build

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify"
)

// A diagnostic is one of clang's errors.
type diagnostic struct {
	message string
	places  []place // its own, then where its templates and macros were used, then the includes that lead to it
}

type place struct {
	file         string
	line, column int
}

var (
	diagnosticLine = regexp.MustCompile(`^(.+?):(\d+):(\d+): (?:fatal )?(error|note): (.*)$`)
	includedFrom   = regexp.MustCompile(`^In file included from (.+):(\d+):$`)
)

// parseDiagnostics returns the errors that have a place in a file.
func parseDiagnostics(text string) []diagnostic {
	var list []diagnostic
	var includes, pending []place  // innermost first
	chains := map[string][]place{} // clang does not repeat a file's
	finish := func() {
		if len(list) > 0 {
			list[len(list)-1].places = append(list[len(list)-1].places, includes...)
		}
	}
	number := func(text string) int {
		n, _ := strconv.Atoi(text)
		return n
	}
	for line := range strings.SplitSeq(text, "\n") {
		if m := includedFrom.FindStringSubmatch(line); m != nil {
			pending = slices.Insert(pending, 0, place{m[1], number(m[2]), 1})
			continue
		}
		m := diagnosticLine.FindStringSubmatch(line)
		if m == nil {
			continue
		}
		at := place{m[1], number(m[2]), number(m[3])}
		if pending != nil {
			chains[at.file], pending = pending, nil
		}
		switch {
		case m[4] == "error":
			finish()
			list, includes = append(list, diagnostic{m[5], []place{at}}), chains[at.file]
		case len(list) > 0 && (strings.HasPrefix(m[5], "in ") || strings.HasPrefix(m[5], "called by") || strings.HasPrefix(m[5], "previous")):
			list[len(list)-1].places = append(list[len(list)-1].places, at)
		}
	}
	finish()
	return list
}

// absent starts the name of a header that is nowhere, and stands for the header that follows it.
const absent = "gpuext-absent/"

var (
	notFound   = regexp.MustCompile(`^'(?:` + absent + `)?(.+)' file not found`)
	rocmHeader = regexp.MustCompile(`^(hip\w*|roc\w+|rccl|thrust|hsa|miopen)/`)
)

// missingROCmHeader returns the header of ROCm's that a compiler could not find, if any.
func missingROCmHeader(diagnostics []diagnostic) string {
	for _, d := range diagnostics {
		if m := notFound.FindStringSubmatch(d.message); m != nil && rocmHeader.MatchString(m[1]) {
			return m[1]
		}
	}
	return ""
}

// finding puts an error at the nearest line of the user's own, or else at the start of the source.
func (c *checker) finding(d diagnostic, source string) hipify.Finding {
	f := hipify.Finding{File: c.outputs[c.relative(source)].Shown, Line: 1, Column: 1, Rule: hipify.RuleCompiler, Message: d.message, Severity: hipify.Error}
	found := -1
	for i, at := range d.places {
		if file, ok := c.outputs[at.file]; ok {
			found, f.File, f.Line, f.Column = i, file.Shown, at.line, file.OriginalColumn(at.line, at.column)
			break
		}
	}
	if first := d.places[0]; found != 0 {
		f.Message += fmt.Sprintf(" (in %s:%d)", filepath.Base(first.file), first.line)
	}
	if m := notFound.FindStringSubmatch(d.message); m != nil && m[1] == "Python.h" {
		f.Advice = "install Python's development files, as with 'apt install python3-dev'"
	} else if m != nil && !c.hasFindingAt(f) { // or it is a header of NVIDIA's, and the translator has better advice
		f.Advice = "name its folder with -I"
	}
	return f
}

func (c *checker) hasFindingAt(at hipify.Finding) bool {
	return slices.ContainsFunc(c.tree.Findings, func(f hipify.Finding) bool { return f.File == at.File && f.Line == at.Line })
}

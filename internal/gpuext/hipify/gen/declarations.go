package main

import (
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// A declaration is what the headers say of one name.
type declaration struct {
	arities uint64 // bit n is set if it is a function that takes n arguments
	macro   bool   // a macro, which may stand for a function or a constant
}

type declarations map[string]declaration

// files lists the files that match the patterns, and those under the folders that do.
func (s *sources) files(patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		matches, _ := doublestar.FilepathGlob(pattern+"{,/**}", doublestar.WithFilesOnly())
		s.require(len(matches) > 0, "nothing matches %s; run scripts/setup: %w", pattern, fs.ErrNotExist)
		paths = append(paths, matches...)
	}
	return paths
}

func (s *sources) text(path string) string {
	data, err := os.ReadFile(path)
	s.require(err == nil, "%w", err)
	return string(data)
}

// read collects the names that headers and Cython bindings declare outside any class or function.
func (s *sources) read(patterns ...string) declarations {
	found := declarations{}
	for _, path := range s.files(patterns...) {
		src := s.text(path)
		if strings.HasSuffix(path, ".pxd") { // each line is a statement
			src = strings.ReplaceAll(cythonComment.ReplaceAllString(src, ""), "\n", ";\n")
		}
		// These intrinsics are declared only on request, and then fail to link.
		src = roundedOperations.ReplaceAllString(src, "")
		found.scan(randomState.ReplaceAllString(src, "struct $1; struct ${1}_t;"))
	}
	return found
}

var (
	roundedOperations = regexp.MustCompile(`(?s)#if defined OCML_BASIC_ROUNDED_OPERATIONS.*?#e(lse|ndif)`)
	randomState       = regexp.MustCompile(`(?m)^DEFINE_HIPRAND_STATE\(\s*(\w+),[^)]*\)`)
	cythonComment     = regexp.MustCompile(`(?m)#.*$`)
)

func (d declarations) scan(src string) {
	tokens, _ := cpp.Lex(src)
	var code []string
	for i := 0; i < len(tokens); i++ {
		if tokens[i].Kind != cpp.Directive {
			code = append(code, tokens[i].Text(src))
			continue
		}
		if tokens[i+1].Text(src) == "define" {
			name := tokens[i+2].Text(src)
			if guard := tokens[i+3].Kind == cpp.End && includeGuard.MatchString(name); !guard {
				d[name] = declaration{d[name].arities, true}
			}
		}
		for tokens[i].Kind != cpp.End {
			i++
		}
	}
	code = append(code, "", "")

	statement := 0
	for i := 0; i < len(code)-2; i++ {
		switch text := code[i]; {
		case text == "{":
			if !opensScope(code[statement:i]) {
				i = closer(code, i)
			}
			statement = i + 1
		case text == ";" || text == "}":
			statement = i + 1
		case text == "(":
			end := closer(code, i)
			if _, known := d[code[end-1]]; !known && code[end+1] == "(" && code[end-2] == "*" { // a pointer to a function
				d[code[end-1]] = declaration{}
			}
			i = end
		case identifier.MatchString(text):
			entry := d[text]
			if code[i+1] == "(" {
				if end := closer(code, i+1); end > i+1 && code[end+1] != "(" {
					entry.arities |= arities(code[i+2 : end])
				}
			}
			d[text] = entry
		}
	}
}

var (
	identifier   = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	includeGuard = regexp.MustCompile(`(?i)_H(PP)?_*$`)
)

// opensScope reports whether the braces after head hold names that are visible outside a class.
func opensScope(head []string) bool {
	first := slices.IndexFunc(head, func(text string) bool { return text == "(" || text == "namespace" || text == "enum" })
	return first >= 0 && head[first] != "(" || len(head) >= 2 && head[len(head)-2] == "extern"
}

// closer returns the index of the bracket that closes the one at i.
// The arms of an #if can leave brackets unbalanced; it then returns i.
func closer(code []string, i int) int {
	open, depth := code[i], 0
	shut := map[string]string{"(": ")", "{": "}"}[open]
	for j := i; j < len(code); j++ {
		switch code[j] {
		case open:
			depth++
		case shut:
			if depth--; depth == 0 {
				return j
			}
		}
	}
	return i
}

// arities returns the set of argument counts that a parameter list accepts.
func arities(parameters []string) uint64 {
	if len(parameters) == 0 || len(parameters) == 1 && parameters[0] == "void" {
		return 1
	}
	var set uint64
	count, depth := 1, 0
	for _, text := range parameters {
		switch {
		case depth == 0 && (text == "=" || text == "__dv" || text == "__dparm"):
			set |= 1 << (count - 1)
		case text == "(" || text == "<":
			depth++
		case text == ")" || text == ">":
			depth--
		case text == "," && depth == 0:
			count++
		}
	}
	return set | 1<<count
}

// mentioned collects every token in the code of the headers.
func (s *sources) mentioned(patterns ...string) map[string]bool {
	found := map[string]bool{}
	for _, path := range s.files(patterns...) {
		src := s.text(path)
		tokens, _ := cpp.Lex(src)
		for _, t := range tokens {
			found[t.Text(src)] = true
		}
	}
	return found
}

package hipify

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// An include names a header of the project.
type include struct {
	token  int
	header *source
	base   string    // the folder that the name is relative to
	rivals []*source // set instead of header if it could be any of these
}

// headerName returns the name in a Header token.
func (s *source) headerName(i int) string {
	text := s.at(i)
	return text[1 : len(text)-1]
}

func (s *source) replaceHeader(i int, name string) {
	text := s.at(i)
	s.replace(i, text[:1]+name+text[len(text)-1:])
}

const runtimeHeader = "hip/hip_runtime.h"

// include handles the #include whose name is token i, and returns the traits that it brings.
func (p *project) include(s *source, i int, where arm, nested bool) traits {
	if where == cudaOnly {
		return 0
	}
	name := s.headerName(i)
	inc, found := p.resolve(s, i)
	if found {
		s.includes, s.roles[i] = append(s.includes, inc), ownHeader
	}
	switch {
	case where == disabled:
	case inc.header != nil:
		p.scan(inc.header, s)
		inc.header.included = inc.header.included || inc.header != s
		inc.header.nested = inc.header.nested || nested && inc.header != s
		if inc.header != s {
			s.symbols.merge(inc.header.symbols)
		}
		return inc.header.traits
	case hasAnyPrefix(name, "ATen/native/cuda/", "ATen/cuda/ScanUtils"):
		return usesTorch | hasTorchWaves
	case torchHeader(name):
		return usesTorch
	case name == runtimeHeader && where == shared:
		return hasRuntime | writtenForHIP
	case name == runtimeHeader || builtin().headers.entries[name] == runtimeHeader:
		return hasRuntime
	}
	return 0
}

// isToolkit reports whether an include folder belongs to CUDA, ROCm, PyTorch or Python, and so not to the project.
func isToolkit(dir string) bool {
	return slices.ContainsFunc([]string{"cuda_device_runtime_api.h", "hip/hip_version.h", "ATen/ATen.h", "torch/all.h", "Python.h"}, func(mark string) bool {
		_, err := os.Stat(filepath.Join(dir, mark))
		return err == nil
	})
}

// resolve finds the project's header that token i names.
func (p *project) resolve(s *source, i int) (include, bool) {
	name := strings.ReplaceAll(s.headerName(i), `\`, "/")
	quoted := s.at(i)[0] == '"'
	if filepath.IsAbs(name) {
		return include{}, false
	}
	bases := p.includeDirs
	if quoted && s.at(i-1) != "include_next" {
		bases = append([]string{filepath.Dir(s.path)}, bases...)
	}
	for _, base := range bases {
		header := p.open(filepath.Join(base, name))
		if header == nil || header == s && !quoted {
			continue
		}
		// A project may have a math_functions.h of its own, or a copy of NVIDIA's library.
		if base != filepath.Dir(s.path) && builtin().headers.has(name) && strings.Contains(header.text[:min(len(header.text), 512)], "NVIDIA") {
			break
		}
		return include{token: i, header: header, base: base}, true
	}
	if builtin().headers.has(name) || torchHeader(name) || hasAnyPrefix(name, "hip/", "..") || !quoted && !strings.Contains(name, "/") {
		return include{}, false
	}
	return p.guess(s, i, string(filepath.Separator)+filepath.Clean(name))
}

// guess stands in for the -I that the user's build has and this command was not given.
// Of the files being translated whose paths end in the name, it takes the nearest.
func (p *project) guess(s *source, i int, suffix string) (include, bool) {
	var best []*source
	nearest := -1
	for _, candidate := range p.byBase[filepath.Base(suffix)] {
		if candidate == s || !strings.HasSuffix(candidate.path, suffix) {
			continue
		}
		if n := len(commonDir(filepath.Dir(s.path), candidate.path)); n > nearest {
			nearest, best = n, []*source{candidate}
		} else if n == nearest {
			best = append(best, candidate)
		}
	}
	if len(best) == 1 {
		base := filepath.Clean(strings.TrimSuffix(best[0].path, suffix[1:]))
		p.guessedDirs = append(p.guessedDirs, base)
		return include{token: i, header: best[0], base: base}, true
	}
	return include{token: i, rivals: best}, len(best) > 0
}

// open returns the file at an absolute path, reading it if need be, or nil if there is none.
func (p *project) open(path string) *source {
	if s, ok := p.files[path]; ok {
		return s
	}
	var s *source
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
		s = &source{path: path, shown: p.show(path)}
		s.err = s.read() // it matters only if the header is to be translated, which is decided later
	}
	p.files[path] = s
	return s
}

// within reports whether path is dir or lies under it. Both are clean.
func within(dir, path string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || os.IsPathSeparator(rest[0]) || os.IsPathSeparator(dir[len(dir)-1]))
}

// commonDir returns the deepest folder that is dir or above it, and holds path.
func commonDir(dir, path string) string {
	for !within(dir, path) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

package build

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// CUDA source often compiles for ROCm as it stands, and is then wrong. The translator follows includes by their text,
// so the compilers' own lists of what they have read are the last word on whether anything was left untranslated.

// lateHeadersName is the file of the build folder that lists the headers which only a compiler has found,
// such as those that a macro names.
const lateHeadersName = "late-headers.txt"

// errLateHeaders says that the list has grown, and so the build must be planned again.
var errLateHeaders = errors.New("more headers need translating")

// lateHeaders returns the listed headers that still exist.
func (p *Plan) lateHeaders() []string {
	text, _ := os.ReadFile(filepath.Join(p.BuildDir, lateHeadersName)) // most builds have none
	return slices.DeleteFunc(strings.Split(string(text), "\n"), func(path string) bool { return !exists(path) })
}

// refuseOriginals fails if a step has read a file of the project and not its translation.
func (p *Plan) refuseOriginals(log io.Writer) error {
	if p.originals == nil {
		return nil
	}
	differs := map[string]bool{} // by real path
	for path, changed := range p.originals {
		differs[realPath(path)] = changed
	}
	var late []string
	var refusal error
	for _, s := range p.steps {
		text, _ := os.ReadFile(p.abs(s.depfile())) // only a step that has compiled has one
		for _, name := range parseDepfile(text) {
			path := realPath(p.abs(name))
			switch changed, translated := differs[path]; {
			case changed:
				refusal = fmt.Errorf("%w: %s includes %s by a path that does not lead to its translation. Name it from the including file's folder, or from one given with -I",
					ErrFailed, p.relative(s.source), p.relative(path))
			case !translated && p.isProjectHeader(name, s.source):
				differs[path], late = false, append(late, filepath.Clean(p.abs(name)))
			}
		}
	}
	known := p.lateHeaders()
	if late = slices.DeleteFunc(late, func(path string) bool { return slices.Contains(known, path) }); len(late) == 0 {
		return refusal
	}
	fmt.Fprintf(log, "note: the compiler found %s, which the translator had not; building again with its translation\n", p.relative(late[0]))
	if _, err := writeFile(filepath.Join(p.BuildDir, lateHeadersName), []byte(strings.Join(append(known, late...), "\n"))); err != nil {
		return err
	}
	return errLateHeaders
}

// isProjectHeader reports whether a header that a compiler has named is the project's: the path is relative, however the compiler
// came by it, or leads into the source's folder or an include folder. A toolchain may be installed in the project's own folder,
// and commands spell that one by relative paths, so an absolute path into it shows nothing.
func (p *Plan) isProjectHeader(name, source string) bool {
	path := filepath.Clean(p.abs(name))
	holdsIt := func(dir string) bool { return within(path, dir) && (!within(p.dir, dir) || !within(path, p.dir)) }
	return !within(path, p.BuildDir) && !within(path, p.abs(p.work)) &&
		(!filepath.IsAbs(name) || holdsIt(filepath.Dir(source)) || slices.ContainsFunc(p.includeDirs, holdsIt))
}

func realPath(path string) string {
	if real, err := filepath.EvalSymlinks(path); err == nil {
		return real
	}
	return path
}

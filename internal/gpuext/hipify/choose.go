package hipify

import (
	"bufio"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

var sourceExtensions = strings.Fields(".cu .cuh .hip .c .cc .cpp .cxx .c++ .h .hh .hpp .hxx .h++ .inl .inc .ipp .tpp .tcc")

// IsSource reports whether a file's name marks it as C, C++, CUDA or HIP.
func IsSource(path string) bool {
	return slices.Contains(sourceExtensions, strings.ToLower(filepath.Ext(path)))
}

// IsUnit reports whether a file's name marks it as one that is compiled, and not included.
func IsUnit(path string) bool {
	return slices.Contains([]string{".cu", ".hip", ".c", ".cc", ".cpp", ".cxx", ".c++"}, strings.ToLower(filepath.Ext(path)))
}

// A choice is the files that the user's paths and globs select.
type choice struct {
	project   *project
	sources   []*source
	folders   []string          // absolute
	generated map[string]string // earlier outputs, with their sources
}

func (p *project) choose(paths []string) (*choice, error) {
	p.opt.Include, p.opt.Exclude = splitGlobs(p.opt.Include), splitGlobs(p.opt.Exclude)
	for _, glob := range slices.Concat(p.opt.Include, p.opt.Exclude) {
		if !doublestar.ValidatePattern(glob) {
			return nil, fmt.Errorf("malformed glob %q", glob)
		}
	}
	c := &choice{project: p, generated: map[string]string{}}
	var walked []*source
	for _, path := range paths {
		p.absolute = p.absolute || filepath.IsAbs(path)
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		if !info.IsDir() {
			if !c.matches(p.opt.Exclude, filepath.Base(path), filepath.Clean(path)) {
				c.add(&source{path: p.abs(path), shown: path})
			}
			continue
		}
		c.folders = append(c.folders, p.abs(path))
		if err := c.walk(path, ".", []fs.FileInfo{info}, &walked); err != nil {
			return nil, err
		}
	}
	for _, s := range walked {
		if !c.isOutput(s.path) {
			c.add(s)
		}
	}
	if len(c.sources) == 0 {
		return nil, fmt.Errorf("no C, C++ or CUDA source to translate in %s", strings.Join(paths, ", "))
	}
	return c, nil
}

// splitGlobs takes "*.cu,*.h" for two globs, and "*.{cu,h}" for one.
func splitGlobs(lists []string) []string {
	var globs []string
	for _, list := range lists {
		if strings.ContainsAny(list, `{[\`) {
			globs = append(globs, list)
			continue
		}
		for glob := range strings.SplitSeq(list, ",") {
			if glob = strings.TrimSpace(glob); glob != "" {
				globs = append(globs, glob)
			}
		}
	}
	return globs
}

func (c *choice) add(s *source) {
	p := c.project
	if p.files[s.path] == nil {
		s.selected = true
		p.files[s.path] = s
		p.byBase[filepath.Base(s.path)] = append(p.byBase[filepath.Base(s.path)], s)
		c.sources = append(c.sources, s)
	}
}

// walk lists the sources in the folder top/rel. It follows links, except back to a folder that it is in.
func (c *choice) walk(top, rel string, parents []fs.FileInfo, found *[]*source) error {
	dir := filepath.Join(top, rel)
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if rel != "." && slices.ContainsFunc(entries, marksForeignFolder) {
		return nil
	}
	for _, entry := range entries {
		name, path := filepath.Join(rel, entry.Name()), filepath.Join(dir, entry.Name())
		if entry.Name() == manifestName {
			c.noteOutputs(c.project.abs(dir))
		}
		if strings.HasPrefix(entry.Name(), ".") || c.matches(c.project.opt.Exclude, name, path) {
			continue
		}
		mode := entry.Type()
		if !mode.IsRegular() {
			info, err := os.Stat(path)
			if err != nil && (IsSource(path) || mode.IsDir()) {
				return err
			}
			if err != nil || slices.ContainsFunc(parents, func(parent fs.FileInfo) bool { return os.SameFile(parent, info) }) {
				continue
			}
			if mode = info.Mode(); mode.IsDir() {
				if err := c.walk(top, name, append(parents, info), found); err != nil {
					return err
				}
			}
		}
		if mode.IsRegular() && c.included(name, path) {
			*found = append(*found, &source{path: c.project.abs(path), shown: path})
		}
	}
	return nil
}

// BuildMark is the file by which a folder of "gpuext build" is known.
const BuildMark = ".gpuext"

// marksForeignFolder reports whether a file shows its folder to be a build's or a virtual environment.
// Their translations and installed headers are not the project's sources.
func marksForeignFolder(entry fs.DirEntry) bool {
	return !entry.IsDir() && (entry.Name() == BuildMark || entry.Name() == "pyvenv.cfg")
}

// included reports whether a file is wanted. A glob that names its extension admits any file; others choose among sources.
func (c *choice) included(name, path string) bool {
	globs := c.project.opt.Include
	if IsSource(name) {
		return len(globs) == 0 || c.matches(globs, name, path)
	}
	return slices.ContainsFunc(globs, func(glob string) bool {
		return filepath.Ext(name) != "" && filepath.Ext(glob) == filepath.Ext(name) && c.matches([]string{glob}, name, path)
	})
}

// matches reports whether a glob matches a file or a folder above it. A glob without a slash is tried on each
// part of the name. One with a slash is tried on the name under the given folder, and on the path as typed.
func (c *choice) matches(globs []string, name, path string) bool {
	for _, glob := range globs {
		glob = strings.TrimSuffix(strings.TrimPrefix(glob, "./"), "/")
		candidates := []string{name, path, c.project.abs(path)}
		if !strings.Contains(glob, "/") {
			glob, candidates = "**/"+glob, candidates[:1]
		}
		for _, candidate := range candidates {
			candidate = filepath.ToSlash(candidate)
			if doublestar.MatchUnvalidated(glob, candidate) || doublestar.MatchUnvalidated(glob+"/**", candidate) {
				return true
			}
		}
	}
	return false
}

func (c *choice) noteOutputs(dir string) {
	m, _ := readManifest(dir) // Write reports one that is damaged
	for name, entry := range m {
		c.generated[filepath.Join(dir, name)] = filepath.Join(dir, entry.Source)
	}
}

// isOutput reports whether a file is an earlier translation, by this program or PyTorch's, of one that is being translated.
func (c *choice) isOutput(path string) bool {
	if source, ok := c.generated[path]; ok {
		return slices.ContainsFunc(c.folders, func(folder string) bool { return within(folder, source) })
	}
	if !strings.Contains(strings.ToLower(path), "hip") && !strings.Contains(path, "THH") {
		return false
	}
	const torchMark = "// !!! This is a file automatically generated by hipify!!!"
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	head, _ := bufio.NewReader(file).Peek(len(torchMark)) // a shorter file does not have it
	return string(head) == torchMark
}

// wantsHeader reports whether a file that was not chosen, but is included by one that was, gets an output.
func (c *choice) wantsHeader(path string) bool {
	opt := c.project.opt
	for _, folder := range c.folders {
		if name, err := filepath.Rel(folder, path); err == nil && within(folder, path) {
			// The walk passed it over for its extension, unless a glob did.
			return !c.matches(opt.Exclude, name, c.project.show(path)) && (opt.Follow || len(opt.Include) == 0) && !c.isOutput(path)
		}
	}
	return opt.Follow && !c.matches(opt.Exclude, filepath.Base(path), c.project.show(path))
}

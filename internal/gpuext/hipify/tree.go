package hipify

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// A project is the files of one translation, and the headers that they include.
type project struct {
	opt         Options
	torch       func() Convention
	userNames   *dictionary
	userHeaders map[string]string
	includeDirs []string
	workingDir  string
	absolute    bool // whether findings give absolute paths, as the user did

	files        map[string]*source // by absolute path; nil where there is no file
	byBase       map[string][]*source
	unreadable   map[*source]error
	order        []*source       // each after the headers that it includes
	variables    map[string]bool // those that are named like a type of CUDA's
	properties   map[string]bool // those that hold a device's properties
	switches     *switches
	usesTorch    bool            // some file does, or the build says so
	usesHalves   bool            // some file names a 16-bit floating-point type
	ownFunctions map[string]bool // see learnOverloads
}

func newProject(opt Options) (*project, error) {
	p := &project{
		opt: opt, torch: func() Convention { return opt.Torch },
		userNames: newDictionary(0), userHeaders: map[string]string{}, variables: map[string]bool{}, properties: map[string]bool{},
		usesTorch: opt.UsesTorch, ownFunctions: map[string]bool{},
		switches: newSwitches(opt), files: map[string]*source{}, byBase: map[string][]*source{}, unreadable: map[*source]error{},
	}
	if opt.FindTorch != nil {
		p.torch = sync.OnceValue(opt.FindTorch)
	}
	if err := checkMap(opt.Map); err != nil {
		return nil, err
	}
	for from, to := range opt.Map {
		if qualifiedName.MatchString(from) {
			p.userNames.add(from, to)
		} else {
			p.userHeaders[from] = to
		}
	}
	var err error
	p.workingDir, err = os.Getwd()
	for _, dir := range opt.IncludeDirs {
		if !isToolkit(dir) {
			p.includeDirs = append(p.includeDirs, p.abs(dir))
		}
	}
	return p, err
}

func (p *project) abs(path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(p.workingDir, path)
}

// show returns the name in findings of a header that the user did not name.
func (p *project) show(path string) string {
	if rel, err := filepath.Rel(p.workingDir, path); err == nil && !p.absolute {
		return rel
	}
	return path
}

// File translates one text. The path names it in findings, tells its language by its extension,
// and locates the headers that it includes. Those are read, to learn what they define, and keep their names.
func File(path string, src []byte, opt Options) (Output, error) {
	p, err := newProject(opt)
	if err != nil {
		return Output{}, err
	}
	s := &source{path: p.abs(path), shown: path, name: filepath.Base(path)}
	if err := s.parse(src); err != nil {
		return Output{}, err
	}
	p.files[s.path] = s
	p.scan(s, nil)
	p.chooseCards()
	p.decideWidths()
	p.rewrite(s)
	return s.output(), nil
}

func (s *source) output() Output {
	hasPTX := slices.ContainsFunc(s.notes, func(n note) bool { return n.rule == ruleInlinePTX })
	arch := 0
	if s.setsArch {
		arch = int(s.cudaArch)
	}
	return Output{
		HasPTX: hasPTX, CUDAArch: arch, Source: s.path, Shown: s.shown, Included: s.included, Name: s.name,
		Original: s.original, Text: s.render(), Findings: s.findings(), Native: s.nativeFunctions(), source: s,
	}
}

// Tree translates the given files, and the sources under the given folders.
func Tree(paths []string, opt Options) (*Plan, error) {
	p, err := newProject(opt)
	if err != nil {
		return nil, err
	}
	choice, err := p.choose(paths)
	if err != nil {
		return nil, err
	}
	sources := choice.sources
	errs := make([]error, len(sources))
	parallel(len(sources), func(i int) { errs[i] = sources[i].read() })
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	// Headers come last, so that each is first met where it is included.
	for _, headers := range []bool{false, true} {
		for _, s := range sources {
			if IsUnit(s.path) != headers {
				p.scan(s, nil)
			}
		}
	}
	if sources, err = p.addHeaders(choice); err != nil {
		return nil, err
	}
	root, err := p.root(choice.folders, sources)
	if err != nil {
		return nil, err
	}

	p.chooseCards()
	p.decideWidths()
	parallel(len(sources), func(i int) { p.rewrite(sources[i]) })
	p.hoistPreludes()
	if err := p.name(root, sources); err != nil {
		return nil, err
	}
	plan := &Plan{Root: root, UsesTorch: p.usesTorch, Files: make([]Output, len(sources)), keepNames: opt.KeepNames}
	parallel(len(sources), func(i int) { plan.Files[i] = sources[i].output() })
	for _, s := range sources {
		for _, inc := range s.includes {
			if inc.guessed && !slices.Contains(plan.GuessedDirs, inc.base) {
				plan.GuessedDirs = append(plan.GuessedDirs, inc.base)
			}
		}
	}
	return plan, nil
}

// addHeaders returns the chosen sources with the headers that belong with them, sorted.
func (p *project) addHeaders(c *choice) ([]*source, error) {
	sources := c.sources
	for i := 0; i < len(sources); i++ {
		for _, inc := range sources[i].includes {
			h := inc.header
			if h == nil || h.selected || !c.wantsHeader(h.path) {
				continue
			}
			if err := p.unreadable[h]; err != nil {
				return nil, err
			}
			h.selected = true
			p.scan(h, nil)
			sources = append(sources, h)
		}
	}
	slices.SortFunc(sources, func(a, b *source) int { return cmp.Compare(a.path, b.path) })
	return sources, nil
}

func (p *project) root(folders []string, sources []*source) (string, error) {
	root := filepath.Dir(sources[0].path)
	for _, folder := range folders {
		root = commonDir(root, folder)
	}
	if p.opt.Root != "" {
		root = p.abs(p.opt.Root)
	}
	for _, s := range sources {
		if p.opt.Root != "" && !within(root, s.path) {
			return "", fmt.Errorf("%s is outside the root folder %s", s.shown, p.opt.Root)
		}
		root = commonDir(root, s.path)
		for _, inc := range s.includes {
			if p.opt.ForBuild && inc.header != nil {
				root = commonDir(root, inc.base)
			}
		}
	}
	return root, nil
}

// Path returns where Write(dir) puts the translation of a source, or mirrors a folder such as an
// include directory. It reports false if the plan has no such file, and none under such a folder.
func (p *Plan) Path(dir, source string) (string, bool) {
	path, err := filepath.Abs(source)
	if err != nil {
		return "", false
	}
	bySource := func(o Output, path string) int { return cmp.Compare(o.Source, path) }
	if i, ok := slices.BinarySearchFunc(p.Files, path, bySource); ok {
		return filepath.Join(dir, p.Files[i].Name), true
	}
	prefix := strings.TrimSuffix(path, string(filepath.Separator)) + string(filepath.Separator)
	i, _ := slices.BinarySearchFunc(p.Files, prefix, bySource)
	if i == len(p.Files) || !within(path, p.Files[i].Source) || !within(p.Root, path) {
		return "", false
	}
	return filepath.Join(dir, folderName(p.Root, path, p.keepNames)), true
}

// Findings returns the findings of all files, in order.
func (p *Plan) Findings() []Finding {
	var all []Finding
	for _, file := range p.Files {
		all = append(all, file.Findings...)
	}
	return all
}

// Native returns the functions of all files that follow the wave's width, in order.
func (p *Plan) Native() []NativeFunction {
	var all []NativeFunction
	for _, file := range p.Files {
		all = append(all, file.Native...)
	}
	return all
}

// parallel calls do(0) to do(n-1) on all processors.
func parallel(n int, do func(i int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(n, runtime.GOMAXPROCS(0)) {
		workers.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				do(i)
			}
		})
	}
	workers.Wait()
}

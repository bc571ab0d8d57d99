package hipify

import (
	"bytes"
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
	userNames   *dictionary
	userHeaders map[string]string
	includeDirs []string
	guessedDirs []string
	workingDir  string
	absolute    bool // whether findings give absolute paths, as the user did

	files        map[string]*source // by absolute path; nil where there is no file
	byBase       map[string][]*source
	order        []*source       // each after the headers that it includes
	variables    map[string]bool // those that are named like a type of CUDA's
	properties   map[string]bool // those that hold a device's properties
	given        map[string]bool // the macros that the build defines, and the switches for ROCm that its sources do
	homes        map[string]bool // the namespaces that declare a warpSize of their own
	usesTorch    bool            // some file does, or the build says so
	usesHalves   bool            // some file names a 16-bit floating-point type
	ownFunctions map[string]bool // see learnOverloads
}

func newProject(opt Options) (*project, error) {
	p := &project{
		opt: opt, userNames: newDictionary(0), userHeaders: map[string]string{}, variables: map[string]bool{}, properties: map[string]bool{},
		usesTorch: opt.UsesTorch, ownFunctions: map[string]bool{},
		given: map[string]bool{}, homes: map[string]bool{}, files: map[string]*source{}, byBase: map[string][]*source{},
	}
	if err := checkMap(opt.Map); err != nil {
		return nil, err
	}
	for _, define := range opt.Defines {
		name, value, _ := strings.Cut(define, "=")
		p.given[name] = value != "0"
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

// An assumption is a way to read a whole project that gives CUDA's results, but is not what its authors wrote for ROCm.
type assumption uint8

const (
	hasToolkit assumption = 1 << iota
	has32Lanes
)

var assumptions = map[assumption]string{
	hasToolkit: "CUDA_VERSION and CUDART_VERSION are taken to be those of CUDA 12.9, since work would be left out otherwise",
	has32Lanes: "C10_WARP_SIZE and at::cuda::warp_size() are taken to be 32, since the code that uses them also counts on 32 lanes",
}

// bestOf translates a project. It keeps each assumption that removes errors and brings in nothing that ROCm lacks.
func bestOf(opt Options, translate func(*project) (*Plan, error)) (best *Plan, err error) {
	if opt.Torch != nil {
		opt.Torch = sync.OnceValue(opt.Torch)
	}
	leastErrors, leastLacking := 0, 0
	for _, a := range []assumption{0, hasToolkit, has32Lanes} {
		trial := opt
		trial.assumed |= a
		p, err := newProject(trial)
		if err != nil {
			return nil, err
		}
		plan, err := translate(p)
		if err != nil {
			return nil, err
		}
		errs, lacking := 0, 0
		for _, f := range plan.Findings {
			if f.Severity == Error && !slices.Contains(opt.Allow, f.Rule) {
				errs++
			} else if f.Rule == ruleNoCounterpart || f.Rule == ruleInlinePTX {
				lacking++
			}
		}
		// Code that still follows the wave may be sized by a width that has become 32, with nothing to show it.
		if best == nil || errs < leastErrors && lacking <= leastLacking && (a != has32Lanes || !slices.ContainsFunc(p.order, (*source).followsWave)) {
			if best != nil {
				plan.Assumptions = append(best.Assumptions, assumptions[a])
			}
			best, opt, leastErrors, leastLacking = plan, trial, errs, lacking
		}
		if leastErrors == 0 {
			break
		}
	}
	return best, nil
}

// File translates one text. The path names it in findings, tells its language by its extension,
// and locates the headers that it includes. Those are read, to learn what they define, and keep their names.
func File(path string, src []byte, opt Options) (*Plan, error) {
	opt.KeepNames = true
	return bestOf(opt, func(p *project) (*Plan, error) {
		s := &source{path: p.abs(path), shown: path}
		if err := s.parse(bytes.NewReader(src)); err != nil {
			return nil, err
		}
		p.files[s.path] = s
		p.scan(s, nil)
		return p.translate(filepath.Dir(s.path), []*source{s})
	})
}

// Tree translates the given files, and the sources under the given folders.
func Tree(paths []string, opt Options) (*Plan, error) {
	return bestOf(opt, func(p *project) (*Plan, error) { return p.tree(paths) })
}

func (p *project) tree(paths []string) (*Plan, error) {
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
	return p.translate(root, sources)
}

// translate runs the passes that follow scan.
func (p *project) translate(root string, sources []*source) (*Plan, error) {
	p.chooseCards()
	p.decideWidths()
	parallel(len(sources), func(i int) { p.rewrite(sources[i]) })
	p.hoistPreludes()
	if err := p.name(root, sources); err != nil {
		return nil, err
	}
	plan := &Plan{Root: root, UsesTorch: p.usesTorch, Files: make([]Output, len(sources)), GuessedDirs: slices.Compact(slices.Sorted(slices.Values(p.guessedDirs)))}
	parallel(len(sources), func(i int) { plan.Files[i] = sources[i].output() })
	for _, file := range plan.Files {
		plan.Findings, plan.Native = append(plan.Findings, file.Findings...), append(plan.Native, file.Native...)
	}
	return plan, nil
}

func (s *source) output() Output {
	return Output{
		Source: s.path, Shown: s.shown, Included: s.included, Name: s.name, CUDAArch: int(s.ownArch),
		HasPTX:   slices.ContainsFunc(s.notes, func(n note) bool { return n.Rule == ruleInlinePTX }),
		Original: s.original, Text: s.render(), Findings: s.findings(), Native: s.nativeFunctions(), source: s,
	}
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
			if h.err != nil {
				return nil, h.err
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

package build

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify"
	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

// A Plan is a build that has not run yet.
type Plan struct {
	Backend  string
	Output   string   // absolute
	BuildDir string   // absolute
	Notices  []string // what was dropped or is doubtful

	dir      string // where commands run
	work     string // the build folder, as commands spell it
	steps    []step
	product  string              // the file in the build folder that becomes Output
	files    map[string][]byte   // to write before the steps run, by absolute path
	links    map[string]string   // likewise, with their targets
	messages map[string][]string // the translator's warnings and notes, by the absolute path of the translation
	wrong    []hipify.Finding    // its findings that fail the build
	module   string              // the name that the output is to be imported by, if any
	advice   string              // what may help if a step fails
	host     *toolchain.Host

	// For ROCm, what tells whether a compiler has read a source in place of its translation.
	originals   map[string]bool // the files that have a translation, with whether it differs from them
	includeDirs []string        // the project's own
	replan      func() (*Plan, error)
}

// A step is one command. Its paths are spelt as in the command.
type step struct {
	title  string
	args   []string
	inputs []string
	output string
	source string // the absolute path of the user's file, if the step compiles one
}

// The files that a compiling step writes beside its output: its headers in make's syntax and, from clang,
// those of its device passes, one a line.
func (s *step) depfile() string   { return s.output + ".d" }
func (s *step) headerLog() string { return s.output + ".headers" }

// planner holds what planning needs and running does not.
type planner struct {
	*Plan
	spec Spec

	python *toolchain.Python // set for a Python module
	torch  *toolchain.Torch  // set for a PyTorch extension
	sdk    *toolchain.SDK    // nil for the CPU and for a bare clang
	archs  []string

	torchForROCm string // in a check, the headers in which a ROCm build of PyTorch differs from the one here

	cc, cxx []string // the host compilers, each perhaps behind a launcher
	device  string   // the device compiler
	bare    bool     // it is a clang without ROCm

	openMP   openMP
	mirrored map[string]string // the translations of sources and include folders
}

// The files of the build folder that are not made by steps.
const (
	lockName      = hipify.BuildMark
	pythonName    = "python.json"
	toolchainName = "compilers.txt"
)

// New plans a build.
func New(spec Spec, host *toolchain.Host) (*Plan, error) {
	var err error
	if spec.Dir, err = filepath.Abs(spec.Dir); err != nil {
		return nil, err
	}
	if err := spec.check(); err != nil {
		return nil, err
	}
	if spec.BuildDir == "" {
		spec.BuildDir = filepath.Clean(spec.Output) + ".build"
	}
	p := newPlanner(spec, host, spec.abs(spec.BuildDir))
	p.replan = func() (*Plan, error) { return New(spec, host) }
	if host.Cache == nil {
		host.Cache, _ = os.ReadFile(filepath.Join(p.BuildDir, pythonName))
	}
	for _, stage := range []func() error{
		p.checkBuildDir, p.nameBuildDir, p.findPython, p.chooseBackend, p.gatherInputs,
		p.findCompilers, p.chooseArchs, p.chooseOpenMP, p.translate, p.planSteps,
	} {
		if err := stage(); err != nil {
			return nil, err
		}
	}
	if host.Cache != nil {
		p.files[filepath.Join(p.BuildDir, pythonName)] = host.Cache
	}
	return p.Plan, nil
}

func newPlanner(spec Spec, host *toolchain.Host, buildDir string) *planner {
	lists := strings.Join(spec.Allow, ",") + "," + host.Getenv(allowVariable)
	spec.Allow = strings.FieldsFunc(lists, func(r rune) bool { return r == ',' || r == ' ' || r == ';' })
	return &planner{spec: spec, Plan: &Plan{
		Output: spec.abs(spec.Output), BuildDir: buildDir, dir: spec.Dir, host: host,
		files: map[string][]byte{}, links: map[string]string{}, messages: map[string][]string{},
	}}
}

func (p *Plan) notice(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(p.Notices, text) {
		p.Notices = append(p.Notices, text)
	}
}

// generate plans a plainly named file in the build folder, and spells it.
func (p *Plan) generate(name, text string) string {
	p.files[filepath.Join(p.BuildDir, name)] = []byte(text)
	return p.inWork(name)
}

// checkBuildDir keeps the build out of folders that hold anything else.
func (p *planner) checkBuildDir() error {
	if p.Output == p.BuildDir {
		return errors.New("the output and the build folder have the same name")
	}
	entries, err := os.ReadDir(p.BuildDir)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("the build folder: %w", err)
	}
	if _, err := os.Stat(filepath.Join(p.BuildDir, lockName)); err != nil && len(entries) > 0 {
		return fmt.Errorf("the build folder %s holds files that gpuext did not write: name a new or empty one with --build-dir", p.spec.BuildDir)
	}
	return nil
}

// gatherInputs settles the sources and flags of the chosen backend.
func (p *planner) gatherInputs() error {
	s := &p.spec
	s.Add(map[string]Inputs{CUDA: s.CUDA, ROCm: s.ROCm, CPU: s.CPU}[p.Backend])
	if err := s.checkInputs(); err != nil {
		return err
	}
	for _, dir := range slices.Concat(s.IncludeDirs, s.LibraryDirs) {
		if _, err := os.Stat(s.abs(dir)); err != nil {
			p.notice("there is no folder %s", dir)
		}
	}
	var sources []string
	for _, source := range s.Sources {
		switch name := p.relative(source); {
		case s.DeviceOnly && (!onDevice(source) || len(s.Sources) > 1):
			return errors.New("a device-only image is built from one .cu or .hip source, which may include others")
		case p.Backend == CUDA && languageOf(source) == langHIP:
			return fmt.Errorf("%s is HIP, which the cuda backend cannot build: in gpuext.toml, list it under [rocm]", name)
		case p.Backend == CPU && onDevice(source):
			p.notice("%s is left out of a cpu build", name)
		default:
			sources = append(sources, source)
		}
	}
	if s.Sources = sources; len(sources) == 0 {
		return errors.New("every source is device code, so the cpu backend has nothing to build")
	}
	return nil
}

func (p *planner) planSteps() error {
	// Packaged files keep old times, so a new compiler or PyTorch need not look newer than the objects.
	var stamps strings.Builder
	tools := slices.Concat(p.cc, p.cxx, []string{p.device})
	if p.torch != nil {
		tools = append(tools, filepath.Join(p.torch.Dir, "version.py"))
	}
	for _, tool := range tools {
		fmt.Fprintln(&stamps, tool, toolchain.Stamp(tool))
	}
	stamp := p.generate(toolchainName, stamps.String())

	var objects []string
	for _, source := range p.spec.Sources {
		if languageOf(source) == prebuilt {
			objects = append(objects, p.file(source))
			continue
		}
		if p.spec.ForCMake && !onDevice(source) {
			continue
		}
		compile, err := p.compile(source)
		if err != nil {
			return err
		}
		compile.inputs = append(compile.inputs, stamp)
		p.steps = append(p.steps, compile)
		objects = append(objects, compile.output)
	}
	if p.spec.DeviceOnly {
		p.product = objects[0]
		return nil
	}
	if p.spec.ForCMake {
		return p.planForCMake(objects)
	}
	return p.planLink(objects)
}

// Print writes the commands as a shell would take them.
func (p *Plan) Print(w io.Writer) error {
	lines := []string{shellJoin([]string{"cd", p.dir})}
	for _, s := range p.steps {
		lines = append(lines, shellJoin(s.args))
	}
	lines = append(lines, shellJoin([]string{"cp", p.product, p.relative(p.Output)}))
	_, err := fmt.Fprintln(w, strings.Join(lines, "\n"))
	return err
}

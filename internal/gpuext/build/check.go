package build

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/gornnt/rnnt/internal/gpuext/hipify"
	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

// defaultCheckArch has 64 lanes and no textures, so what passes for it passes for most cards.
const defaultCheckArch = "gfx942"

// CheckOptions say how to check.
type CheckOptions struct {
	Options
	Include, Exclude []string // globs, as for the translator
	Headers          string   // the folder of HIP's headers, if the user names one
}

// A Report says whether sources would build for AMD.
type Report struct {
	Findings        []hipify.Finding // the translator's and the compiler's
	Sources, Failed int              // how many were compiled, and how many of those have errors
	Archs           []string
}

// Add takes in the report of another extension.
func (r *Report) Add(other *Report) {
	r.Findings, r.Sources, r.Failed, r.Archs = append(r.Findings, other.Findings...), r.Sources+other.Sources, r.Failed+other.Failed, other.Archs
	r.sort()
}

func (r *Report) sort() {
	slices.SortFunc(r.Findings, func(a, b hipify.Finding) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column), cmp.Compare(a.Message, b.Message))
	})
	r.Findings = slices.Compact(r.Findings) // a header's errors come from each source that includes it
}

// A checker translates as a build does, and then has a clang read the result.
type checker struct {
	*planner
	tree     *hipify.Plan
	hasPTX   bool                     // the translator has seen inline PTX in code that ROCm compiles
	units    []string                 // the sources to compile
	headers  []*toolchain.SDK         // to try in turn, until one has all that a source includes
	prologue []string                 // what gives a bare clang the declarations that hipcc would
	outputs  map[string]hipify.Output // by the name that the compiler gives them
}

// Check translates the files and folders in spec.Sources, and compiles them for syntax and types. It needs no ROCm:
// only a clang, HIP's headers and, for sources that use it, any build of PyTorch.
func Check(ctx context.Context, spec Spec, host *toolchain.Host, opt CheckOptions) (*Report, error) {
	work, err := os.MkdirTemp("", "gpuext-check-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(work)
	c, err := newChecker(spec, host, opt, work)
	if err != nil {
		return nil, err
	}
	return c.run(ctx, opt.Options)
}

func newChecker(spec Spec, host *toolchain.Host, opt CheckOptions, work string) (c *checker, err error) {
	if spec.Dir, err = filepath.Abs(spec.Dir); err != nil {
		return nil, err
	}
	spec.Add(spec.ROCm)
	// The build's own compiler brings OpenMP's header, which this clang may lack.
	spec.HostFlags, spec.DeviceFlags = withoutOpenMP(spec.HostFlags), withoutOpenMP(spec.DeviceFlags)
	spec.Module = cmp.Or(spec.Module[strings.LastIndexByte(spec.Module, '.')+1:], "extension")
	c = &checker{planner: newPlanner(spec, host, work), outputs: map[string]hipify.Output{}}
	c.Backend = ROCm
	for _, stage := range []func() error{
		c.spec.checkWords, c.nameBuildDir, c.chooseCheckArchs, func() error { return c.findClang(opt.Headers) },
		func() error { return c.translateTree(opt) }, c.findTorchHeaders,
	} {
		if err := stage(); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *checker) chooseCheckArchs() (err error) {
	var raw []string
	for _, f := range withName(parseFlags(c.spec.DeviceFlags), "--offload-arch") {
		raw = append(raw, f.value)
	}
	list := cmp.Or(strings.Join(c.spec.Arch, " "), strings.Join(raw, " "), c.host.Getenv(toolchain.ROCmArchVariable))
	if c.archs, err = c.host.ROCmArchs(list); len(c.archs) == 0 {
		c.archs = []string{defaultCheckArch}
	}
	return err
}

const getClang = "install clang 17 or later, as with 'apt install clang-19', or name one with --compiler"

// findClang finds the compiler and HIP's headers.
func (c *checker) findClang(named string) (err error) {
	if named != "" {
		c.headers = make([]*toolchain.SDK, 1)
		c.headers[0], err = toolchain.OpenHIPHeaders(named)
	} else {
		c.headers, err = c.host.HIPHeaders()
	}
	if err != nil {
		return err
	}
	if len(c.headers) == 0 {
		return c.lacks("hip/hip_runtime.h")
	}
	// A settings file names the compiler that builds, which may be a hipcc.
	if name := c.spec.Compiler; name != "" && filepath.Base(name) != "hipcc" {
		if strings.Contains(name, "/") {
			name = c.spec.abs(name)
		}
		if c.device = c.host.LookPath(name); c.device == "" {
			return fmt.Errorf("--compiler: no program %s", name)
		}
	} else if c.device = cmp.Or(c.clangOf(filepath.Dir(c.headers[0].Home)), c.host.Clang()); c.device == "" {
		return errors.New("no clang++ on PATH: " + getClang)
	}
	c.cc, c.cxx = []string{c.device, "-x", "c"}, []string{c.device, "-Wno-c++11-narrowing"} // GCC, which builds them, only warns

	var out bytes.Buffer
	if err := c.execute(context.Background(), []string{c.device, "-print-resource-dir"}, &out); err != nil {
		return fmt.Errorf("%s is not a clang: %s", c.device, getClang)
	}
	c.prologue = []string{"-x", "hip", "-nogpuinc", "-nogpulib", "-isystem", filepath.Join(strings.TrimSpace(out.String()), "include", "cuda_wrappers"),
		"-include", "__clang_hip_runtime_wrapper.h"}
	return nil
}

// lacks says what to install for a header of ROCm's.
func (c *checker) lacks(header string) error {
	where := "there are no HIP headers here"
	if len(c.headers) > 0 {
		var homes []string
		for _, sdk := range c.headers {
			homes = append(homes, fmt.Sprintf("%s (HIP %s)", sdk.Home, sdk.Version))
		}
		where = "it is not in " + strings.Join(homes, " or ")
	}
	return fmt.Errorf("the check needs ROCm's %s, and %s.\nThis puts the headers of ROCm 6.0 (1.9 GB) where the check looks when neither --hip-headers nor ROCM_HOME is set:\n  %s\n"+
		"Or install ROCm's development packages (rocm-hip-sdk), and set ROCM_HOME", header, where, shellJoin(c.host.HeadersCommand()))
}

func (c *checker) translateTree(opt CheckOptions) error {
	options, forced, err := c.translationOptions()
	if err != nil {
		return err
	}
	options.Include, options.Exclude = opt.Include, opt.Exclude
	options.Torch = func() hipify.Convention {
		if torch, err := c.host.Torch(); err == nil {
			return hipify.ConventionOf(torch.Version)
		}
		return hipify.TorchV2
	}
	var paths []string
	for _, path := range c.spec.Sources {
		if here, _ := os.Getwd(); here != c.dir {
			path = c.spec.abs(path)
		}
		if languageOf(path) != prebuilt {
			paths = append(paths, path)
		}
	}
	if c.tree, err = hipify.Tree(append(paths, forced...), options); err != nil {
		return err
	}
	var guessed []string
	if len(c.spec.IncludeDirs) == 0 { // with any -I, the user has said what the build has
		guessed, c.spec.IncludeDirs = c.tree.GuessedDirs, c.tree.GuessedDirs
	}
	for _, dir := range guessed {
		c.notice("headers were found in %s, so a build needs -I %[1]s", c.relative(dir))
	}
	c.mirror(c.tree, slices.Concat(options.IncludeDirs, guessed))
	for _, file := range c.tree.Files {
		c.outputs[c.relative(file.Source)] = file
		c.hasPTX = c.hasPTX || file.HasPTX
		named := slices.ContainsFunc(paths, func(path string) bool { return c.spec.abs(path) == file.Source })
		if named || hipify.IsUnit(file.Source) && !file.Included {
			c.units = append(c.units, file.Source)
		}
	}
	if len(c.units) == 0 {
		return errors.New("these folders hold only headers: name the sources that include them, or the headers one by one")
	}
	return nil
}

// findTorchHeaders has the PyTorch here pass for its own ROCm build.
func (c *checker) findTorchHeaders() error {
	python, err := c.host.Python()
	if c.python = python; !c.tree.UsesTorch && !c.spec.Torch {
		if c.host.Interpreter == "" {
			return nil
		}
		return err
	}
	if c.torch, err = c.host.Torch(); err != nil {
		return fmt.Errorf("the sources use PyTorch, and any build of it will do, but %w", err)
	}
	if c.torch.HIP != "" {
		return nil
	}
	dir, err := c.host.ROCmHeadersOf(c.torch)
	// A build for the CPU lacks the header that these stand for.
	c.spec.Defines = slices.Concat(c.spec.Defines, []string{"C10_CUDA_NO_CMAKE_CONFIGURE_FILE", "C10_HIP_NO_CMAKE_CONFIGURE_FILE"})
	c.torchForROCm = dir
	return err
}

// shield plans a folder that keeps the HIP of /usr/include from filling the gaps in another release's headers.
func (c *checker) shield(sdk *toolchain.SDK) []string {
	system := filepath.Join(c.host.Root, "/usr/include")
	if sameFile(sdk.Home, system) {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(system, "hip"))
	for _, entry := range entries {
		if name := "hip/" + entry.Name(); !entry.IsDir() && plain(name, "") {
			c.generate("shield/"+name, "#include <"+absent+name+">\n")
		}
	}
	return []string{"-isystem", c.inWork("shield")}
}

// forTorch declares what PyTorch's own headers use of a newer HIP than the one that is easiest to get.
const forTorch = `#include <hip/hip_runtime_api.h>
template <class = void> hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event) { return hipStreamWaitEvent(stream, event, 0); }
`

// command returns what compiles a file for the architectures against some headers, with no flag yet for what to produce.
func (c *checker) command(source, input string, sdk *toolchain.SDK, arch string) ([]string, error) {
	c.sdk = sdk
	defer func() { c.sdk = nil }()
	rest := slices.Concat(c.shield(sdk), []string{"-w", "-fno-caret-diagnostics", "-fno-color-diagnostics", "-ftemplate-backtrace-limit=0",
		"-idirafter", c.folder(filepath.Dir(source)), c.file(input)})
	if !plain(filepath.Base(input), " ") { // as in a build, the input is then a link in another folder
		rest = append(rest, "-I"+c.folder(filepath.Dir(input)))
	}
	if c.torch != nil && !toolchain.AtLeast(sdk.Version, 7) && languageOf(source) != langC {
		rest = append(rest, "-include", c.generate("for-torch.h", forTorch))
	}
	if lang := languageOf(source); lang == langC || lang == langCXX {
		args, err := c.hostCommand(lang)
		return append(args, rest...), err
	}
	args := slices.Concat([]string{c.device, "--offload-arch=" + arch}, c.prologue, c.hipFlags())
	if !toolchain.AtLeast(sdk.Version, 7) { // these need a macro that clang no longer defines
		lanes := 32
		if strings.HasPrefix(arch, "gfx9") {
			lanes = 64
		}
		args = append(args, "-U__AMDGCN_WAVEFRONT_SIZE", fmt.Sprint("-D__AMDGCN_WAVEFRONT_SIZE=", lanes))
	}
	return append(args, rest...), nil
}

// passes returns the commands that check a source: each device's, and then the host's.
func (c *checker) passes(source string, sdk *toolchain.SDK) (commands [][]string, err error) {
	var args []string
	for _, arch := range c.archs {
		if args, err = c.command(source, c.mirrored[source], sdk, arch); err != nil {
			return nil, err
		}
		if args = append(args, "-fsyntax-only"); !slices.Contains(args, "-nogpuinc") {
			return [][]string{args}, nil
		}
		device := slices.Concat(args, []string{"--cuda-device-only"})
		if c.hasPTX { // only the assembler reads it, and generating code takes several times as long
			device = append(slices.DeleteFunc(device, func(word string) bool { return word == "-fsyntax-only" }), "-fno-gpu-rdc", "-S", "-Xclang", "-emit-obj", "-o", os.DevNull)
		}
		commands = append(commands, device)
	}
	return append(commands, append(args, "--cuda-host-only")), nil
}

// prepare plans the passes of each unit against each set of headers, and writes what they read.
func (c *checker) prepare() (commands [][][][]string, err error) {
	commands = make([][][][]string, len(c.units))
	for i, source := range c.units {
		for _, sdk := range c.headers {
			passes, err := c.passes(source, sdk)
			if err != nil {
				return nil, err
			}
			commands[i] = append(commands[i], passes)
		}
	}
	for path, target := range c.links {
		err = errors.Join(err, writeLink(path, target))
	}
	for path, text := range c.files {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, text, 0o666))
	}
	return commands, err
}

func (c *checker) run(ctx context.Context, opt Options) (*Report, error) {
	commands, err := c.prepare()
	if err != nil {
		return nil, err
	}
	if opt.Jobs <= 0 {
		opt.Jobs = c.defaultJobs()
	}
	for _, notice := range c.Notices {
		fmt.Fprintln(opt.Log, "note:", notice)
	}
	for _, function := range c.tree.Native {
		fmt.Fprintln(opt.Log, function)
	}
	report := &Report{Findings: slices.Clone(c.tree.Findings), Sources: len(c.units), Archs: c.archs}
	var mutex sync.Mutex
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(opt.Jobs)
	done := 0
	for i, source := range c.units {
		group.Go(func() error {
			errs, sdk, ran, err := c.checkUnit(groupCtx, source, commands[i])
			mutex.Lock()
			defer mutex.Unlock()
			if opt.Verbose {
				fmt.Fprint(opt.Log, ran)
			}
			if err != nil {
				return err
			}
			verdict := "compiles"
			if len(errs) > 0 {
				verdict, report.Failed = "does not compile", report.Failed+1
			}
			done++
			fmt.Fprintf(opt.Log, "[%d/%d] %s %s with HIP %s\n", done, len(c.units), c.relative(source), verdict, sdk.Version)
			report.Findings = append(report.Findings, errs...)
			return nil
		})
	}
	if err := group.Wait(); ctx.Err() != nil {
		return nil, errors.New("interrupted")
	} else if err != nil {
		return nil, err
	}
	report.Findings = slices.DeleteFunc(report.Findings, func(f hipify.Finding) bool { return c.spec.allows(f.Rule) })
	report.sort()
	return report, nil
}

// checkUnit returns the errors of a source's first pass to fail, with the headers that it used and the commands that it ran.
func (c *checker) checkUnit(ctx context.Context, source string, commands [][][]string) (errs []hipify.Finding, sdk *toolchain.SDK, ran string, err error) {
	var missing string
	for i, passes := range commands {
		var out bytes.Buffer
		var failure error
		for _, args := range passes {
			ran += shellJoin(args) + "\n"
			if failure = c.execute(ctx, args, &out); failure != nil {
				break
			}
		}
		if failure == nil {
			return nil, c.headers[i], ran, nil
		}
		if !errors.As(failure, new(*exec.ExitError)) {
			return nil, nil, ran, failure
		}
		diagnostics := parseDiagnostics(out.String())
		if header := missingROCmHeader(diagnostics); header != "" {
			missing = cmp.Or(missing, header)
			continue
		}
		if len(diagnostics) == 0 {
			text := strings.TrimSpace(out.String())
			if strings.Contains(text, "target ID") || strings.Contains(text, "gpu architecture") {
				text += "\n" + getClang
			}
			return nil, nil, ran, fmt.Errorf("%s could not read %s (%w): %s", c.device, c.relative(source), failure, text)
		}
		for _, d := range diagnostics {
			errs = append(errs, c.finding(d, source))
		}
		return errs, c.headers[i], ran, nil
	}
	return nil, nil, ran, c.lacks(missing)
}

package build

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify"
)

// mirrorName is the folder of the build folder that holds the translations.
const mirrorName = "hip"

// translate plans HIP copies of the sources and of the project's headers that they include.
func (p *planner) translate() error {
	if p.Backend != ROCm {
		return nil
	}
	paths := slices.DeleteFunc(slices.Clone(p.spec.Sources), func(path string) bool { return languageOf(path) == prebuilt })
	if len(paths) == 0 {
		return nil
	}
	options, forced, err := p.translationOptions()
	if err != nil {
		return err
	}
	tree, err := hipify.Tree(slices.Concat(paths, forced, p.lateHeaders()), options)
	if err != nil {
		return err
	}
	if p.spec.DeviceOnly {
		asIs := selfContained(tree.Files)
		if err := p.reconsiderHipcc(asIs); err != nil || p.bare && asIs {
			return err
		}
	}
	p.mirror(tree, options.IncludeDirs)
	return nil
}

// translationOptions also returns the headers that flags force into every source.
func (p *planner) translationOptions() (options hipify.Options, forced []string, err error) {
	options = hipify.Options{Follow: true, KeepNames: true, ForBuild: true, UsesTorch: p.spec.Torch, NativeWarps: p.spec.NativeWarps, Archs: p.archs, Allow: p.spec.Allow}
	if p.torch != nil {
		options.Torch = func() hipify.Convention { return hipify.ConventionOf(p.torch.Version) }
	}
	if options.CUDAArch, err = hipify.ParseCUDAArch(cmp.Or(p.spec.CUDAArch, p.host.Getenv(cudaArchVariable))); err != nil {
		return options, nil, fmt.Errorf("--cuda-arch: %w", err)
	}
	if p.spec.ForCMake {
		p.optionsForCMake(&options)
	}
	device, _ := flagsForHIP(parseFlags(p.spec.DeviceFlags))
	flags := parseFlags(slices.Concat(p.commonFlags(), p.spec.HostFlags, device))
	// CMake compiles the host code with defines of its own, and a forced header may hold any.
	options.Defines, options.AllDefines = []string{"USE_ROCM"}, !p.spec.ForCMake && len(withName(flags, "-include")) == 0
	for _, f := range flags {
		switch path := p.spec.abs(f.value); {
		case f.name == "-D":
			options.Defines = append(options.Defines, f.value)
		case p.foreign(path):
		case f.name == "-I" || f.name == "-isystem":
			options.IncludeDirs = append(options.IncludeDirs, path)
		case f.name == "-include" && exists(path):
			forced = append(forced, path)
		}
	}
	if p.spec.Map != "" {
		text, err := os.ReadFile(p.spec.abs(p.spec.Map))
		if err == nil {
			options.Map, err = hipify.ParseMap(text)
		}
		if err != nil {
			return options, nil, fmt.Errorf("--map %s: %w", p.spec.Map, err)
		}
	}
	return options, forced, nil
}

// oldPlatformMacro is what ports for ROCm 5 and earlier test. Translation takes it to mean ROCm, and nothing defines it since.
const oldPlatformMacro = "__HIP_PLATFORM_HCC__"

// mirror plans the files of a translation, and points the include folders at them.
func (p *planner) mirror(tree *hipify.Plan, includeDirs []string) {
	mirror := filepath.Join(p.BuildDir, mirrorName)
	p.mirrored, p.originals = map[string]string{}, map[string]bool{}
	p.includeDirs = includeDirs
	for _, dir := range includeDirs {
		if within(dir, tree.Root) && slices.ContainsFunc(tree.Files, func(file hipify.Output) bool { return within(file.Source, dir) }) {
			p.mirrored[dir] = filepath.Join(mirror, dir[len(tree.Root):])
		}
	}
	for _, assumption := range tree.Assumptions {
		p.notice("%s", assumption)
	}
	for _, file := range tree.Files {
		path, name := filepath.Join(mirror, file.Name), p.relative(file.Source)
		p.mirrored[file.Source] = path
		p.originals[file.Source] = !bytes.Equal(file.Text, file.Original)
		if bytes.Contains(file.Original, []byte(oldPlatformMacro)) && !slices.Contains(p.spec.Defines, oldPlatformMacro) {
			p.spec.Defines = append([]string{oldPlatformMacro}, p.spec.Defines...)
		}
		if p.spec.DeviceOnly { // an image holds no path of the checkout's
			p.files[path] = file.ForCompiler(file.Name)
		} else {
			p.files[path] = file.ForCompiler(name)
		}
		for _, finding := range file.Findings {
			finding.File = name
			if finding.Severity == hipify.Error && !p.spec.allows(finding.Rule) {
				p.wrong = append(p.wrong, finding)
			} else {
				p.messages[path] = append(p.messages[path], finding.String())
			}
		}
		if arch := file.CUDAArch; arch != 0 {
			p.messages[path] = append(p.messages[path], fmt.Sprintf("%s: note: device code takes the arms for compute capability %d.%d; --cuda-arch or %s names another",
				name, arch/100, arch%100/10, cudaArchVariable))
		}
		for _, function := range file.Native {
			function.File = name
			p.messages[path] = append(p.messages[path], function.String())
		}
	}
}

// These stand for --allow and --cuda-arch in builds whose settings are another's, such as pip's.
const (
	allowVariable    = "GPUEXT_ALLOW"
	cudaArchVariable = "GPUEXT_CUDA_ARCH"
)

func (s *Spec) allows(rule string) bool { return slices.Contains(s.Allow, rule) }

// refuseWrongResults fails a build whose translation would compile and then give wrong results.
// pip shows only the output of builds that fail, so a warning would not be seen.
func (p *Plan) refuseWrongResults(log io.Writer) error {
	rules := map[string]bool{}
	for _, finding := range p.wrong {
		fmt.Fprintln(log, finding)
		rules[finding.Rule] = true
	}
	if len(rules) == 0 {
		return nil
	}
	list := strings.Join(slices.Sorted(maps.Keys(rules)), ",")
	return fmt.Errorf("%w: the findings above mean wrong results on AMD cards. If the code is right as it is, mark its line with "+
		"// gpuext: ignore[%s], or allow the rule with --allow %[2]s, the setting allow, or %s=%[2]s", ErrFailed, list, allowVariable)
}

// foreign reports whether a path belongs to the system, an SDK, Python or PyTorch, whose headers are already right for ROCm.
func (p *planner) foreign(path string) bool {
	dirs := []string{"/usr/include"}
	if p.sdk != nil {
		dirs = append(dirs, p.sdk.IncludeDirs...)
	}
	if p.python != nil {
		dirs = append(dirs, p.python.IncludeDirs...)
	}
	if p.torch != nil {
		dirs = append(dirs, p.torch.Dir)
	}
	return slices.ContainsFunc(dirs, func(dir string) bool { return within(path, dir) }) || torchOf(path) != ""
}

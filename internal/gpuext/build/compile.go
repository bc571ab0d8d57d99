package build

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

// compile plans the step that turns one source into an object, or into the image.
func (p *planner) compile(source string) (step, error) {
	s := step{
		title:  "compile " + p.relative(source),
		source: source,
		output: p.inWork(fmt.Sprintf("objects/%s-%s.o", plainName(filepath.Base(source)), shortHash(p.relative(source)))),
	}
	if p.spec.DeviceOnly {
		s.output = p.inWork("objects/image")
	}
	path := cmp.Or(p.mirrored[source], source)
	input := p.file(path)
	s.inputs = []string{input}

	var err error
	switch {
	case !onDevice(source):
		s.args, err = p.hostCommand(languageOf(source))
		s.args = append(s.args, "-MD", "-MF", s.depfile(), "-c", input)
	case p.Backend == CUDA:
		s.args, err = p.nvccCommand(&s)
	default:
		s.args = p.hipCommand(&s)
	}
	if !plain(filepath.Base(path), " ") { // the input is a link in another folder, where its neighbours are not
		s.args = append(s.args, "-I"+p.folder(filepath.Dir(path)))
	}
	if path != source { // for what the translator cannot follow, such as a header named by a macro
		s.args = append(s.args, "-idirafter", p.folder(filepath.Dir(source)))
	}
	s.args = append(s.args, "-o", s.output)
	return s, err
}

// commonFlags returns the include folders and defines of every source.
func (p *planner) commonFlags() []string {
	var flags, system []string
	if p.torch != nil {
		flags = slices.Concat(p.torch.ABIFlags, []string{"-DTORCH_API_INCLUDE_EXTENSION_H", "-DTORCH_EXTENSION_NAME=" + p.spec.Module})
		if p.torchForROCm != "" {
			system = []string{p.torchForROCm}
		}
		system = append(system, p.torch.IncludeDirs()...)
	}
	switch {
	case p.Backend == ROCm && p.torch != nil:
		flags = append(flags, p.torch.HIPFlags...)
	case p.Backend == ROCm && !p.bare:
		flags = append(flags, "-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1")
	}
	if p.Backend != CPU {
		flags = append(flags, "-DGPUEXT_GPU=1") // tells host code that the device sources are in the build
	}
	if p.sdk != nil {
		system = append(system, p.sdk.IncludeDirs...)
	}
	if p.Backend == CUDA && p.torch != nil {
		if dir := p.host.Getenv("CUDA_INC_PATH"); dir != "" {
			system = append(system, p.spec.abs(dir))
		}
		if home := p.cudnn(); home != "" {
			system = append(system, filepath.Join(home, "include"))
		}
	}
	if p.python != nil {
		system = append(system, p.python.IncludeDirs...)
	}
	for _, dir := range p.spec.IncludeDirs {
		flags = append(flags, "-I"+dir)
	}
	for _, dir := range system {
		if dir != "/usr/include" { // moving it forward breaks the C++ library's #include_next
			flags = append(flags, "-isystem", dir)
		}
	}
	for _, define := range p.spec.Defines {
		flags = append(flags, "-D"+define)
	}
	return flags
}

func (p *planner) cudnn() string {
	if home := cmp.Or(p.host.Getenv("CUDNN_HOME"), p.host.Getenv("CUDNN_PATH")); home != "" {
		return p.spec.abs(home)
	}
	return ""
}

// withDefaults parses flags, and puts a C++ standard and an optimisation level before them unless they have their own.
func (p *planner) withDefaults(lang language, words ...[]string) []flag {
	flags := slices.DeleteFunc(parseFlags(slices.Concat(words...)), func(f flag) bool {
		return f.name == "-std" && strings.Contains(f.value, "++") == (lang == langC) // one list serves C and C++
	})
	var defaults []string
	if len(withName(flags, "-O")) == 0 {
		defaults = append(defaults, "-O3")
	}
	if len(withName(flags, "-std")) == 0 && lang != langC {
		standard := "c++17"
		if p.torch != nil {
			standard = p.torch.Standard
		}
		defaults = append(defaults, "-std="+standard)
	}
	return append(parseFlags(defaults), flags...)
}

// spell writes a flag for a command. It finds plain names for paths, and points them at translations.
func (p *planner) spell(f flag) []string {
	path := p.spec.abs(f.value)
	switch f.name {
	case "-I", "-isystem":
		var words []string
		for _, dir := range []string{p.mirrored[path], path} {
			if dir != "" && f.name == "-I" {
				words = append(words, "-I"+p.folder(dir))
			} else if dir != "" {
				words = append(words, f.name, p.folder(dir))
			}
		}
		return words
	case "-include":
		if _, err := os.Stat(path); err != nil { // it is to be found on the include path
			return []string{f.name, f.value}
		}
		return []string{f.name, p.file(cmp.Or(p.mirrored[path], path))}
	case "-D", "-U":
		if p.Backend == ROCm {
			return []string{f.name + hipMacro(f.value)}
		}
		return []string{f.name + f.value}
	}
	return f.words
}

func (p *planner) hostCommand(lang language) ([]string, error) {
	compiler, variable := p.cxx, "CXXFLAGS"
	if lang == langC {
		compiler, variable = p.cc, "CFLAGS"
	}
	fromEnv, err := p.words("CPPFLAGS", variable)
	args := slices.Concat(compiler, []string{"-fPIC"}, p.openMP.hostFlags)
	for _, f := range p.withDefaults(lang, p.commonFlags(), fromEnv, p.spec.HostFlags) {
		args = append(args, p.spell(f)...)
	}
	return args, err
}

// nvccTargets returns the flags that every run of nvcc needs: the architectures and the host compiler.
func (p *planner) nvccTargets() []string {
	var args []string
	for _, arch := range p.archs {
		_, number, _ := strings.Cut(arch, "_")
		args = append(args, fmt.Sprintf("-gencode=arch=compute_%s,code=%s", number, arch))
	}
	flags := parseFlags(p.spec.DeviceFlags)
	for _, f := range withName(flags, "-gencode", "-arch", "-code", "-ccbin") {
		if f.name != "-ccbin" && len(p.archs) > 0 {
			p.notice("%s is dropped, since --arch is given", shellJoin(f.words))
			continue
		}
		args = append(args, f.words...)
	}
	if len(withName(flags, "-ccbin")) == 0 && p.host.Getenv("NVCC_CCBIN") == "" {
		args = append(args, "-ccbin", p.file(p.hostCompilerForNVCC()))
	}
	return args
}

// hostCompilerForNVCC returns one program, without any launcher or flags. Like PyTorch's builder, it prefers CC.
func (p *planner) hostCompilerForNVCC() string {
	command := p.cxx
	if cc, err := p.hostCompiler("CC", "cc"); err == nil && p.host.Getenv("CC") != "" {
		command = cc
	}
	if len(command) > 1 && strings.Contains(filepath.Base(command[0]), "cache") {
		return cmp.Or(p.host.LookPath(command[1]), command[0])
	}
	return command[0]
}

func (p *planner) nvccCommand(s *step) ([]string, error) {
	var fromTorch []string
	if p.torch != nil {
		fromTorch = p.torch.NVCCFlags
	}
	args := append([]string{p.device}, p.nvccTargets()...)
	var header strings.Builder
	inHeader := map[string]bool{}
	for _, f := range p.withDefaults(langCUDA, fromTorch, p.commonFlags(), p.openMP.deviceFlags, p.spec.DeviceFlags) {
		name, value, valued := strings.Cut(f.value, "=")
		macro, _, _ := strings.Cut(name, "(")
		switch {
		case slices.Contains([]string{"-gencode", "-arch", "-code", "-ccbin"}, f.name):
		case f.name == "-D" && (!plain(f.value, "=") || inHeader[macro]):
			// nvcc splits a define at commas and lets a shell expand it. In a header it stays text.
			if !valued {
				value = "1"
			}
			inHeader[macro] = true
			fmt.Fprintf(&header, "#undef %s\n#define %s %s /**/\n", macro, name, value)
		case f.name == "-U" && inHeader[macro]:
			fmt.Fprintf(&header, "#undef %s\n", macro)
		default:
			args = append(args, p.spell(f)...)
		}
	}
	if header.Len() > 0 {
		args = slices.Insert(args, 1, "-include", p.generate("defines.h", header.String()))
	}
	args = append(args, "-MD", "-MF", s.depfile())

	// nvcc hashes the source's real path into the names of internal symbols, and gives that path to a shell.
	// Where either matters, an empty file is the source and the real one is included before it.
	input := s.inputs[0]
	if p.spec.DeviceOnly {
		args = append(args, "-fatbin", "-Xfatbin=-compress-all")
		for _, prefix := range prefixes(input) {
			args = append(args, "-Xcompiler=-fmacro-prefix-map="+shellJoin([]string{prefix})+"=")
		}
		if toolchain.AtLeast(p.sdk.Version, 12, 9) {
			args = append(args, "-frandom-seed=0")
		}
		return append(args, "-x", "cu", "-include", input, os.DevNull), nil
	}
	args = append(args, "-Xcompiler=-fPIC", "-c")
	if real, err := filepath.EvalSymlinks(s.source); err == nil && !strings.ContainsAny(real, "$`\"\\") {
		return append(args, input), nil
	}
	outside, err := p.outside()
	empty := filepath.Join(outside, shortHash(s.source)+".cu")
	p.files[empty] = nil
	return append(args, "-include", input, empty), err
}

// hipTargets returns the flags that name the architectures to hipcc or clang.
func (p *planner) hipTargets() []string {
	var args []string
	for _, arch := range p.archs {
		args = append(args, "--offload-arch="+arch)
	}
	for _, f := range withName(parseFlags(p.spec.DeviceFlags), "--offload-arch") {
		if len(p.archs) > 0 {
			p.notice("%s is dropped, since --arch is given", shellJoin(f.words))
			continue
		}
		args = append(args, "--offload-arch="+f.value)
	}
	return args
}

// hipFlags returns the defines, folders and options of a device source, with nvcc's own in their HIP form.
func (p *planner) hipFlags() []string {
	var base, args []string
	switch {
	case p.torch != nil:
		base = p.torch.HIPCCFlags
	case !p.bare:
		base = []string{"-DHIP_ENABLE_WARP_SYNC_BUILTINS=1"}
	case p.mirrored != nil:
		base = []string{"-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1"}
	}
	translated, dropped := flagsForHIP(parseFlags(p.spec.DeviceFlags))
	for _, f := range dropped {
		p.notice("%s is dropped: it is for nvcc alone", shellJoin(f.words))
	}
	flags := p.withDefaults(langHIP, base, p.commonFlags(), p.openMP.deviceFlags, translated)
	if definesPerThreadStream(flags) {
		args = append(args, "-fgpu-default-stream=per-thread")
	}
	for _, f := range flags {
		args = append(args, p.spell(f)...)
	}
	return args
}

func (p *planner) hipCommand(s *step) []string {
	input := s.inputs[0]
	args := append([]string{p.device}, p.hipTargets()...)
	if p.bare {
		args = append(args, "-nogpuinc", "-nogpulib", "-mcode-object-version=5")
		if p.mirrored != nil {
			args = append(args, p.provideRuntime()...)
		}
	}
	args = append(args, p.hipFlags()...)

	// -MD covers the host pass alone. Each device pass adds its headers to a log, which is merged afterwards.
	args = append(args, clangInternal("-header-include-file", s.headerLog(), "-sys-header-deps")...)
	if p.spec.DeviceOnly {
		args = append(args, clangInternal("-dependency-file", s.depfile(), "-MT", s.output)...)
		// The unit's id and these two paths are all that would differ between checkouts.
		args = append(args, "--cuda-device-only", "-fuse-cuid=none", "-fdebug-compilation-dir=.")
		for _, prefix := range prefixes(input) {
			args = append(args, "-ffile-prefix-map="+prefix+"=")
		}
	} else {
		args = append(args, "-fPIC", "-MD", "-MF", s.depfile())
		if !relocatable(parseFlags(p.spec.DeviceFlags)) {
			args = append(args, "-fno-gpu-rdc")
		}
	}
	if !p.bare {
		args = append(args, "-c")
	}
	return append(args, "-x", "hip", input)
}

// prefixes returns the ways that a compiler may spell the folder of a source in __FILE__.
func prefixes(source string) []string {
	switch dir := filepath.Dir(source); {
	case dir == ".":
		return []string{"./"}
	case filepath.IsAbs(dir):
		return []string{dir + "/"}
	default:
		return []string{dir + "/", "./" + dir + "/"}
	}
}

func clangInternal(words ...string) []string {
	var args []string
	for _, word := range words {
		args = append(args, "-Xclang", word)
	}
	return args
}

// Package build compiles CUDA, HIP, C++ and C sources into a shared library, a Python module or a device image.
//
// New turns a Spec into a Plan: commands, and the files that they read from the build folder.
// It writes nothing. Plan.Run writes those files and runs the commands that are out of date.
package build

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify"
)

// The backends.
const (
	CUDA = "cuda"
	ROCm = "rocm"
	CPU  = "cpu"
)

// Inputs are the settings that may differ between backends.
type Inputs struct {
	Sources         []string `toml:"sources"`
	Arch            []string `toml:"arch"`
	IncludeDirs     []string `toml:"include_dirs"`
	Defines         []string `toml:"defines"`
	LibraryDirs     []string `toml:"library_dirs"`
	Libraries       []string `toml:"libraries"`
	HostFlags       []string `toml:"host_flags"`
	DeviceFlags     []string `toml:"device_flags"`
	LinkFlags       []string `toml:"link_flags"`
	DeviceLinkFlags []string `toml:"device_link_flags"` // for nvcc's link of relocatable device code
	Compiler        string   `toml:"compiler"`          // for device code: nvcc, hipcc or a bare clang
}

// A Spec says what to build.
type Spec struct {
	// Dir is where commands run and relative paths start. It is the current folder by default.
	Dir string `toml:"-"`

	Output      string   `toml:"output"`
	BuildDir    string   `toml:"build_dir"`
	Backend     string   `toml:"backend"`
	Torch       bool     `toml:"torch"`
	Module      string   `toml:"module"` // the name of the Python module, if the output is one
	DeviceOnly  bool     `toml:"device_only"`
	OpenMP      bool     `toml:"openmp"`
	Map         string   `toml:"map"`          // a file of the user's own translations
	NativeWarps bool     `toml:"native_warps"` // code that names warpSize is ready for waves of any width
	CUDAArch    string   `toml:"cuda_arch"`    // on ROCm, the compute capability whose arms device code takes
	Allow       []string `toml:"allow"`        // the rules whose findings do not fail the build
	Inputs

	// ForCMake builds the part of a CMake target that CMake cannot. See cmake.go.
	ForCMake bool `toml:"-"`

	// These add to Inputs when their backend is built.
	CUDA Inputs `toml:"cuda"`
	ROCm Inputs `toml:"rocm"`
	CPU  Inputs `toml:"cpu"`
}

// Add appends another's lists. Its architectures and compiler, if it has any, take the place of these.
func (in *Inputs) Add(more Inputs) {
	from := more.lists()
	for i, list := range in.lists() {
		*list = slices.Concat(*list, *from[i])
	}
	if len(more.Arch) > 0 {
		in.Arch = more.Arch
	}
	if more.Compiler != "" {
		in.Compiler = more.Compiler
	}
}

func (in *Inputs) lists() []*[]string {
	return []*[]string{&in.Sources, &in.Arch, &in.IncludeDirs, &in.Defines, &in.LibraryDirs, &in.Libraries, &in.HostFlags, &in.DeviceFlags, &in.LinkFlags, &in.DeviceLinkFlags}
}

// A language is how a source is compiled.
type language int

const (
	unknown language = iota
	langC
	langCXX
	langCUDA
	langHIP
	prebuilt // an object or a library, which goes straight to the linker
)

func languageOf(path string) language {
	switch filepath.Ext(path) {
	case ".c":
		return langC
	case ".cpp", ".cc", ".cxx", ".c++", ".C":
		return langCXX
	case ".cu":
		return langCUDA
	case ".hip":
		return langHIP
	case ".o", ".a", ".so":
		return prebuilt
	}
	if strings.Contains(filepath.Base(path), ".so.") {
		return prebuilt
	}
	return unknown
}

func onDevice(path string) bool { return languageOf(path) == langCUDA || languageOf(path) == langHIP }

var (
	identifier = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	definition = regexp.MustCompile(`^[A-Za-z_]\w*(\([\w\s,.]*\))?(=|$)`)
)

// abs returns the absolute form of one of the spec's paths.
func (s *Spec) abs(path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(s.Dir, path)
}

// check refuses what no backend could build.
func (s *Spec) check() error {
	switch {
	case s.Output == "":
		return errors.New("no output named: pass -o, or set output in gpuext.toml")
	case !slices.Contains([]string{"", CUDA, ROCm, CPU}, s.Backend):
		return fmt.Errorf("unknown backend %q: choose cuda, rocm or cpu", s.Backend)
	case s.DeviceOnly && (s.Torch || s.OpenMP || s.Module != ""):
		return errors.New("a device-only image has no host code, so --torch, --module and --openmp do not apply")
	}
	if info, err := os.Stat(s.abs(s.Output)); strings.HasSuffix(s.Output, "/") || err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("the output %s is a folder or a device: name a file", s.Output)
	}
	switch filepath.Ext(s.Output) {
	case ".c", ".cpp", ".cc", ".cxx", ".cu", ".hip", ".h", ".hpp", ".cuh", ".py", ".toml":
		return fmt.Errorf("the output %s is named like a source file, which it would replace", s.Output)
	case ".a", ".o":
		if !s.DeviceOnly && !s.ForCMake {
			return fmt.Errorf("the output %s would be a shared library: archives and objects cannot be built", s.Output)
		}
	}
	return nil
}

// checkWords refuses settings that no command could hold.
func (s *Spec) checkWords() error {
	for _, list := range append(s.lists(), &[]string{s.Dir, s.Output, s.BuildDir, s.Compiler}) {
		for _, text := range *list {
			if strings.ContainsAny(text, "\n\r\x00") {
				return fmt.Errorf("%q has a line break or a NUL, which no compiler's command can hold", text)
			}
		}
	}
	for _, define := range s.Defines {
		if !definition.MatchString(define) {
			return fmt.Errorf("-D %q: write NAME or NAME=VALUE", define)
		}
	}
	var rules []string
	for _, rule := range hipify.Rules {
		if rule.Name != hipify.RuleCompiler {
			rules = append(rules, rule.Name)
		}
	}
	for _, rule := range s.Allow {
		if !slices.Contains(rules, rule) && !slices.Contains(hipify.RetiredRules, rule) {
			return fmt.Errorf("there is no rule %q to allow: the rules are %s", rule, strings.Join(rules, ", "))
		}
	}
	return nil
}

// checkInputs refuses bad inputs once the backend's own have been added, and makes the sources absolute and unique.
func (s *Spec) checkInputs() error {
	if err := s.checkWords(); err != nil {
		return err
	}
	var sources []string
	seen := map[string]bool{}
	for _, source := range s.Sources {
		path := s.abs(source)
		info, err := os.Stat(path)
		switch {
		case errors.Is(err, os.ErrNotExist):
			return fmt.Errorf("no source %s", source)
		case err != nil:
			return err
		case !info.Mode().IsRegular():
			return fmt.Errorf("%s is not a file: name the sources one by one", source)
		case languageOf(path) == unknown:
			return fmt.Errorf("%s: sources end in .cu, .hip, .cpp, .cc, .cxx or .c (headers are found through -I)", source)
		case sameFile(path, s.abs(s.Output)):
			return fmt.Errorf("%s is both an input and the output", source)
		}
		if !seen[path] {
			seen[path] = true
			sources = append(sources, path)
		}
	}
	if len(sources) == 0 {
		return errors.New("no sources: name some, or list them in gpuext.toml")
	}
	s.Sources = sources
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func sameFile(a, b string) bool {
	x, errX := os.Stat(a)
	y, errY := os.Stat(b)
	return errX == nil && errY == nil && os.SameFile(x, y)
}

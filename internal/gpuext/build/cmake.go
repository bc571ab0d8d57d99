package build

import (
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/gornnt/rnnt/internal/gpuext/hipify"
)

// CMakeModule is the text of the CMake module.
//
// For each target it runs a build with Spec.ForCMake. That translates every source to hip/ plus its absolute path
// in the build folder, where CMake compiles the host code, and makes one object of the device code.
//
//go:embed GpuExt.cmake
var CMakeModule string

var torchVersion = regexp.MustCompile(`(?m)^__version__ = ['"](.*)['"]`)

// torchOf returns the version of the PyTorch whose headers lie at or above a folder, or "" if there is none.
func torchOf(dir string) string {
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if filepath.Base(dir) == "include" && filepath.Base(filepath.Dir(dir)) == "torch" {
			text, _ := os.ReadFile(filepath.Join(dir, "..", "version.py"))
			if m := torchVersion.FindSubmatch(text); m != nil {
				return string(m[1])
			}
		}
	}
	return ""
}

// optionsForCMake puts translations where the module expects them, in the convention of the PyTorch that the target links.
func (p *planner) optionsForCMake(options *hipify.Options) {
	options.Root = string(filepath.Separator)
	for _, dir := range p.spec.IncludeDirs {
		if version := torchOf(p.spec.abs(dir)); version != "" {
			options.Torch = func() hipify.Convention { return hipify.ConventionOf(version) }
		}
	}
}

func (p *planner) planForCMake(objects []string) error {
	if relocatable(parseFlags(p.spec.DeviceFlags)) {
		return errors.New("gpuext_hipify cannot link relocatable device code: build this library with gpuext build")
	}
	// CMake cannot list the translated headers ahead of time, so host objects depend on a digest of them.
	digest := sha256.New()
	for _, source := range slices.Sorted(maps.Keys(p.mirrored)) {
		if !slices.Contains(p.spec.Sources, source) {
			fmt.Fprintf(digest, "%s %s", source, p.files[p.mirrored[source]])
		}
	}
	p.generate("headers.sha256", fmt.Sprintf("%x\n", digest.Sum(nil)))

	if len(objects) == 0 {
		objects = []string{p.generate("empty.cpp", "")}
	}
	p.product = p.inWork("objects/merged.o")
	args := slices.Concat(p.cxx, []string{"-r", "-nostdlib"}, objects, []string{"-o", p.product})
	p.steps = append(p.steps, step{title: "merge device code", args: args, inputs: objects, output: p.product})
	return nil
}

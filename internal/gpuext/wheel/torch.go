package wheel

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/pyscan"
)

var (
	torchPreloads    = regexp.MustCompile(`"(lib[\w-]+\.so\.\*\[0-9\])"`)
	torchPreloadCall = regexp.MustCompile(`(?m)^\s+_preload_cuda_deps\(\)`)
)

// importTorch does what `import torch` does, which computes the names that it opens: its global
// dependencies, then in recent CUDA builds a list of NVIDIA's libraries, and then torch._C.
func (in *interpreter) importTorch(init *file) {
	dir := path.Dir(init.path)
	if deps := in.lookup(dir + "/lib/libtorch_global_deps.so"); deps != nil {
		in.open(deps, true, pyscan.NotOpened)
		if source := init.text(in.ctx); in.needsCUDA(deps) && torchPreloadCall.MatchString(source) {
			nvidia := in.with.libraries(in.packages + "/nvidia")
			for _, m := range torchPreloads.FindAllStringSubmatch(source, -1) {
				for _, library := range nvidia {
					if ok, _ := path.Match(m[1], path.Base(library.path)); ok {
						in.open(library, false, pyscan.NotOpened)
						break
					}
				}
			}
		}
	}
	in.importPath(dir+"/_C", false)
}

func (in *interpreter) needsCUDA(f *file) bool {
	parsed, err := f.readELF(in.ctx)
	return err == nil && strings.Contains(strings.Join(parsed.Needed, " "), "libcudart")
}

// linkersOfTorch returns the wheel's files that need a library of PyTorch, unless the wheel brings it.
func (sim *simulation) linkersOfTorch() []*file {
	return sim.own.sorted(func(f *file) bool {
		return sim.loadable(f) && slices.ContainsFunc(f.elf.Needed, func(name string) bool {
			return torchLibrary.MatchString(path.Base(name)) && len(sim.own.byBase[name]) == 0
		})
	})
}

// besideTorch reports whether the wheel is meant for a process that has PyTorch in it: it requires,
// imports or links PyTorch, or --with names that package itself.
func (s *site) besideTorch() bool { return s.with.countsPart("torch") }

// hasTorch reports whether PyTorch counts, and can be read.
func (n *neighbours) hasTorch() bool {
	init := n.packages + "/torch/__init__.py"
	return n.files[init] != nil && n.counts(init)
}

// checkTorchFound says so if the wheel needs PyTorch and --with has none, since the faults that follow would point elsewhere.
func (au *auditor) checkTorchFound() {
	if len(au.with.searched) > 0 && au.with.files[au.packages+"/torch/__init__.py"] == nil && (au.besideTorch() || len(au.linkersOfTorch()) > 0) {
		au.report.Warnings = append(au.report.Warnings, "the wheel uses PyTorch, and --with found no torch in "+strings.Join(au.with.searched, " or "))
	}
}

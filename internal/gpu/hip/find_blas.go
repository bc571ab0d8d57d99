//go:build linux && (amd64 || arm64)

package hip

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu/dl"
)

// blasFiles names a BLAS, which is a library and a folder of kernels for each target.
type blasFiles struct {
	name string
	// variable, if set, replaces the library's own idea of that folder.
	variable string
}

var (
	hipBLASLtFiles = blasFiles{"hipBLASLt", "HIPBLASLT_TENSILE_LIBPATH"}
	rocBLASFiles   = blasFiles{"rocBLAS", "ROCBLAS_TENSILE_LIBPATH"}
)

// find opens the copy that the process has, or else the one that was installed with its runtime.
// One from another ROCm would bring a second runtime with it.
func (f blasFiles) find(c *device) (*dl.Library, error) {
	name, runtime := fileName(strings.ToLower(f.name)), c.file()
	var paths []string
	if !c.private {
		paths = mapped(name)
	}
	for _, folder := range foldersOf(runtime) {
		if path := newestIn(folder, name); path != "" {
			paths = append(paths, path)
		}
	}
	if len(paths) == 0 {
		return nil, backend.Unavailablef("%s is neither in the process nor installed with %s", f.name, runtime)
	}
	// Asked for a GEMM on a card that it has no kernels for, rocBLAS ends the process, and hipBLASLt prints errors.
	if !f.hasKernels(filepath.Dir(paths[0]), c) {
		return nil, backend.Unavailablef("%s (%s) has no kernels for %s", f.name, paths[0], c.target)
	}
	lib, err := dl.Open(paths[0])
	if err != nil {
		return nil, backend.Unavailablef("%s (%s) does not load: %v", f.name, paths[0], err)
	}
	return lib, nil
}

// file is the runtime's path, also where the loader found it by name.
func (d *driver) file() string {
	if filepath.Base(d.path) == d.path {
		if paths := mapped(runtimeName); len(paths) > 0 {
			return paths[0]
		}
	}
	return d.path
}

// foldersOf lists those of a runtime's installation. pip puts the libraries in packages beside the runtime's.
func foldersOf(runtime string) (folders []string) {
	if filepath.Base(runtime) == runtime {
		return nil
	}
	folder := filepath.Dir(runtime)
	folders = append(folders, folder)
	if root := filepath.Dir(folder); strings.HasPrefix(filepath.Base(root), "_rocm_sdk_") {
		for _, other := range dl.NewestFirst(filepath.Dir(root), "_rocm_sdk_libraries") {
			folders = append(folders, filepath.Join(other, "lib"))
		}
	}
	return folders
}

// hasKernels looks for a card's files where a library in this folder does.
func (f blasFiles) hasKernels(folder string, c *device) bool {
	own := filepath.Join(folder, strings.ToLower(f.name))
	places := []string{filepath.Join(own, "library"), filepath.Join(folder, "library")}
	for _, release := range dl.NewestFirst(own, "") { // as Debian has them
		places = append(places, filepath.Join(release, "library"))
	}
	if chosen, set := os.LookupEnv(f.variable); set {
		places = []string{chosen}
	}
	// Later releases have a folder for each target, or for each with its setting of xnack, as in gfx90a-xnack+.
	subfolders := []string{"", c.target}
	for _, feature := range c.features {
		subfolders = append(subfolders, c.target+"-"+feature)
	}
	for _, place := range places {
		for _, subfolder := range subfolders {
			for _, prefix := range []string{"TensileLibrary_lazy_", "TensileLibrary_"} {
				if len(dl.NewestFirst(filepath.Join(place, subfolder), prefix+c.target+".")) > 0 {
					return true
				}
			}
		}
	}
	return false
}

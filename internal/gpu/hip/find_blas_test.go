//go:build linux && (amd64 || arm64)

package hip

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// installFiles makes files under a new folder. A library is a copy of the stand-in, unless its name says that it is broken.
func installFiles(t *testing.T, files string) (root string) {
	root = t.TempDir()
	library, err := os.ReadFile(filepath.Join(standin.Dir(t, 64), standin.PrivateHIP))
	must(t, err)
	for name := range strings.FieldsSeq(files) {
		var content []byte
		if strings.Contains(name, ".so") && !strings.Contains(name, "broken") {
			content = library
		}
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
		must(t, os.WriteFile(filepath.Join(root, name), content, 0o644))
	}
	return root
}

func TestWhereABLASIsFound(t *testing.T) {
	const kernels = "/TensileLibrary_lazy_gfx90a.dat"
	for _, c := range []struct{ name, runtime, files, variable, refusal string }{
		{name: "ROCm", runtime: "lib", files: "lib/librocblas.so.5 lib/librocblas.so.4 lib/rocblas/library" + kernels},
		{name: "PyTorch", runtime: "torch/lib", files: "torch/lib/librocblas.so torch/lib/rocblas/library/TensileLibrary_gfx90a.dat"},
		{name: "Debian", runtime: "lib", files: "lib/librocblas.so.4 lib/rocblas/4.4.0/library" + kernels},
		{
			name: "pip", runtime: "_rocm_sdk_core/lib",
			files: "_rocm_sdk_libraries_gfx90X/lib/librocblas.so.5 _rocm_sdk_libraries_gfx90X/lib/rocblas/library/gfx90a" + kernels,
		},
		{name: "a folder for xnack", runtime: "core-10.0/lib", files: "core-10.0/lib/librocblas.so.6 core-10.0/lib/rocblas/library/gfx90a-xnack-" + kernels},
		{
			name: "a folder for the other xnack", runtime: "lib", files: "lib/librocblas.so.5 lib/rocblas/library/gfx90a-xnack+" + kernels,
			refusal: "has no kernels for gfx90a",
		},
		{name: "compressed", runtime: "lib", files: "lib/librocblas.so.5 lib/rocblas/library/gfx90a" + kernels + ".zlib"},
		{name: "the variable", runtime: "lib", files: "lib/librocblas.so.4 mine" + kernels, variable: "mine"},
		{
			name: "the variable is wrong", runtime: "lib", files: "lib/librocblas.so.4 lib/rocblas/library" + kernels,
			variable: "mine", refusal: "has no kernels for gfx90a",
		},
		{
			name: "another card's", runtime: "lib", files: "lib/librocblas.so.4 lib/rocblas/library/TensileLibrary_lazy_gfx900.dat",
			refusal: "has no kernels for gfx90a",
		},
		{name: "another ROCm's", runtime: "a/lib", files: "b/lib/librocblas.so.4 b/lib/rocblas/library" + kernels, refusal: "nor installed with"},
		{name: "damaged", runtime: "lib", files: "lib/librocblas.so.4.broken lib/rocblas/library" + kernels, refusal: "does not load"},
	} {
		t.Run(c.name, func(t *testing.T) {
			root := installFiles(t, c.files)
			if c.variable != "" {
				t.Setenv(rocBLASFiles.variable, filepath.Join(root, c.variable))
			}
			_, d := loadStandIn(t, "gfx90a:sramecc+:xnack-")
			card, _, err := d.Device(0)
			must(t, err)
			d.(*driver).path = filepath.Join(root, c.runtime, "libamdhip64.so.7")
			lib, err := rocBLASFiles.find(card.(*device))
			if c.refusal != "" {
				wantError(t, err, backend.ErrUnavailable, c.refusal)
			} else if must(t, err); lib.Name != filepath.Join(root, strings.Fields(c.files)[0]) {
				t.Errorf("got %s", lib.Name)
			}
		})
	}
}

func TestTheBLASInTheProcessComesFirst(t *testing.T) {
	const kernels = "/hipblaslt/library/TensileLibrary_lazy_gfx942.dat"
	root := installFiles(t, "rocm/libhipblaslt.so.1 rocm"+kernels+" wheel/libhipblaslt-0a1b.so.0 wheel"+kernels)
	loaded, err := dl.Open(filepath.Join(root, "wheel/libhipblaslt-0a1b.so.0"))
	must(t, err)
	lib, err := hipBLASLtFiles.find(&device{driver: &driver{path: filepath.Join(root, "rocm/libamdhip64.so.7")}, target: "gfx942"})
	if must(t, err); lib.Name != loaded.Name {
		t.Errorf("got %s", lib.Name)
	}
}

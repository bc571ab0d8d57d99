//go:build linux && (amd64 || arm64)

package hip

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// TestMain is also the program that loadInChild runs, since a process keeps the runtime that it has loaded.
func TestMain(m *testing.M) {
	standardFolder, isChild := os.LookupEnv("CHILD_STANDARD_FOLDER")
	if !isChild {
		os.Exit(m.Run())
	}
	var lib *dl.Library
	var loaded gpu.Driver
	var err error
	if path := os.Getenv("CHILD_HAS"); path != "" {
		_, err = dl.Open(path)
	}
	if err == nil {
		lib, err = find(standardFolder)
	}
	if err == nil {
		loaded, err = start(lib, false)
	}
	switch {
	case err == nil:
		fmt.Print(loaded.Describe())
	case errors.Is(err, backend.ErrUnavailable):
		fmt.Print("unavailable: ", err)
	default:
		fmt.Print("failed: ", err)
	}
}

// loadInChild returns all that a fresh process prints, which has only the given environment and root/opt/rocm.
func loadInChild(t *testing.T, root string, env ...string) string {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	cmd := exec.Command(self)
	cmd.Args[0] = filepath.Join(root, "own", "bin", "program")
	cmd.Dir, cmd.Env = root, append(env, "CHILD_STANDARD_FOLDER="+filepath.Join(root, "opt", "rocm"), "GOCOVERDIR="+t.TempDir())
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return string(out)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantText(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("got %q, want %q in it", got, part)
		}
	}
}

func place(t *testing.T, path string, data []byte) {
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, data, 0o755))
}

func standInBytes(t *testing.T) []byte {
	data, err := os.ReadFile(filepath.Join(standin.Dir(t, 64), plainName))
	must(t, err)
	return data
}

// bareRoot returns an empty folder, on a machine whose own runtime will not be found before those that a test makes.
func bareRoot(t *testing.T) string {
	root := filepath.Join(t.TempDir(), "a [folder]")
	must(t, os.Mkdir(root, 0o755))
	if got := loadInChild(t, root); !strings.Contains(got, "no HIP runtime") && !strings.Contains(got, "too old") {
		t.Skipf("this machine has a ROCm of its own: %s", got)
	}
	return root
}

func TestSearchOrder(t *testing.T) {
	root, library := bareRoot(t), standInBytes(t)
	const core = "/lib/python3.12/site-packages/_rocm_sdk_core/lib/libamdhip64.so.7"
	order := []string{
		"wheel.libs/libamdhip64-0a1b2c3d.so.6.2.41134", // in the process
		"home/lib/libamdhip64.so.11", "home/lib/libamdhip64.so.7", "home/lib/libamdhip64.so.6", "home/lib/libamdhip64.so",
		"path/lib64/libamdhip64.so.6.4.60401",
		"pythonpath/_rocm_sdk_core/lib/libamdhip64.so.7",
		"own" + core, "venv" + core, "venv/lib/python3.12/site-packages/_rocm_sdk_devel/lib/libamdhip64.so",
		"conda" + core, "python" + core, "user/.local" + core,
		"loader/libamdhip64.so",
		"opt/rocm/lib/libamdhip64.so.6", "opt/rocm/core-10.1/lib/libamdhip64.so.8", "opt/rocm/core-7.14/lib/libamdhip64.so.7",
		"opt/rocm-6.10.0/lib/libamdhip64.so.6", "opt/rocm-6.4.1/lib/libamdhip64.so.6",
		"venv/lib/python3.12/site-packages/torch/lib/libamdhip64.so",
	}
	for _, name := range order {
		place(t, filepath.Join(root, name), library)
	}
	place(t, root+"/own/bin/program", nil)
	place(t, root+"/python/bin/python3", nil)
	env := []string{
		"ROCM_HOME=" + root + "/home", "ROCM_PATH=" + root + "/path", "PYTHONPATH=" + root + "/pythonpath", "VIRTUAL_ENV=" + root + "/venv",
		"CONDA_PREFIX=" + root + "/conda", "PATH=" + root + "/python/bin", "HOME=" + root + "/user", "LD_LIBRARY_PATH=" + root + "/loader",
		"CHILD_HAS=" + filepath.Join(root, order[0]),
	}
	for i, name := range order {
		path := filepath.Join(root, name)
		if got := loadInChild(t, root, env[:len(env)-min(i, 1)]...); got != path+", HIP 7.1" {
			t.Fatalf("got %s, want %s", got, path)
		}
		must(t, os.Remove(path))
	}
}

// The loader's cache and a program's run path have folders that the search cannot list.
func TestTheLoaderIsAskedForLaterReleases(t *testing.T) {
	root := bareRoot(t)
	place(t, root+"/relative/libamdhip64.so.8", standInBytes(t))
	if got := loadInChild(t, root, "LD_LIBRARY_PATH=relative", "STANDIN_HIP_VERSION=100100000"); got != "libamdhip64.so.8, HIP 10.1" {
		t.Error(got)
	}
}

func TestUnusableRuntimesArePassedOverAndNamed(t *testing.T) {
	root, library := bareRoot(t), standInBytes(t)
	place(t, root+"/old/lib/libamdhip64.so.5.7.1", library)
	must(t, os.Symlink("libamdhip64.so.5.7.1", root+"/old/lib/libamdhip64.so"))
	must(t, os.Symlink("gone", root+"/old/lib/libamdhip64.so.7"))
	place(t, root+"/broken/lib/libamdhip64.so.6", []byte("not a library"))
	env := []string{"ROCM_HOME=" + root + "/old", "ROCM_PATH=" + root + "/broken"}
	wantText(t, loadInChild(t, root, env...), "unavailable: no usable HIP runtime", "old/lib/libamdhip64.so is for ROCm 5",
		"broken/lib/libamdhip64.so.6 does not load", "install ROCm 6 or later")

	place(t, root+"/opt/rocm/lib/libamdhip64.so.6", library)
	wantText(t, loadInChild(t, root, env...), "opt/rocm/lib/libamdhip64.so.6, HIP")
}

func TestAnOldRuntimeInTheProcessIsNotJoinedByAnother(t *testing.T) {
	root := bareRoot(t)
	place(t, root+"/opt/rocm/lib/libamdhip64.so.7", standInBytes(t))
	place(t, root+"/libamdhip64.so.5", []byte(strings.ReplaceAll(string(standInBytes(t)), "R0600", "R0000")))
	wantText(t, loadInChild(t, root, "CHILD_HAS="+root+"/libamdhip64.so.5"), "unavailable: the HIP runtime is too old", "libamdhip64.so.5")
}

func TestNoRuntime(t *testing.T) {
	_, err := openFirst([]string{"libabsent.so.7", "libabsent.so"})
	if !errors.Is(err, backend.ErrUnavailable) {
		t.Fatal(err)
	}
	wantText(t, err.Error(), "no HIP runtime (libamdhip64.so) was found", "ROCM_PATH")
}

func TestTheWorkingFolderIsNotSearched(t *testing.T) {
	t.Chdir(t.TempDir())
	before := candidates("/absent")
	for _, name := range []string{"libamdhip64.so.7", "lib/libamdhip64.so.7", "_rocm_sdk_core/lib/libamdhip64.so.7"} {
		place(t, name, nil)
	}
	for _, variable := range []string{"LD_LIBRARY_PATH", "PYTHONPATH"} {
		t.Setenv(variable, os.Getenv(variable)+":")
	}
	if after := candidates("/absent"); !slices.Equal(after, before) {
		t.Errorf("got %v, want %v", after, before)
	}
}

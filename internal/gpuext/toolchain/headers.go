package toolchain

import (
	"cmp"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// HIP's headers are enough to check a translation, and are to be had without ROCm: PyTorch's CUDA build brings
// the core of them with Triton, and AMD's TensorFlow wheel has all of ROCm 6.0's.

const (
	inTriton     = "triton/backends/amd/include"
	inTensorFlow = "tensorflow/include/external/local_config_rocm/rocm/rocm/include"
)

// cacheDir returns a folder of the user's cache.
func (h *Host) cacheDir(name string) string {
	return filepath.Join(cmp.Or(h.Getenv("XDG_CACHE_HOME"), filepath.Join(h.Getenv("HOME"), ".cache")), "gpuext", name)
}

// HeadersCommand returns the words of a command that puts ROCm's headers where HIPHeaders finds them.
func (h *Host) HeadersCommand() []string {
	return []string{"pip", "install", "--no-deps", "--no-compile", "--only-binary", ":all:", "--platform", "manylinux2014_x86_64", "--python-version", "3.10",
		"--target", h.cacheDir("rocm"), "tensorflow-rocm==2.14.0.600"}
}

// OpenHIPHeaders returns the headers in a folder that holds hip/, or whose include folder does.
func OpenHIPHeaders(dir string) (*SDK, error) {
	for _, include := range []string{dir, filepath.Join(dir, "include")} {
		if version, err := hipVersionIn(include); err == nil {
			return &SDK{Home: absolute(include), Version: version, IncludeDirs: existing(absolute(include), ".", hipccl)}, nil
		}
	}
	return nil, fmt.Errorf("%s has no hip/hip_version.h", dir)
}

// HIPHeaders returns every set of HIP's headers here, with or without a compiler. A ROCm that the user has
// named or installed comes first, and then the others from the newest.
func (h *Host) HIPHeaders() ([]*SDK, error) {
	var own, others []*SDK
	add := func(list *[]*SDK, dir string) error {
		sdk, err := OpenHIPHeaders(dir)
		if err == nil && !slices.ContainsFunc(slices.Concat(own, others), func(seen *SDK) bool { return resolve(seen.Home) == resolve(sdk.Home) }) {
			*list = append(*list, sdk)
		}
		return err
	}
	for _, name := range []string{"ROCM_HOME", "ROCM_PATH"} {
		if home := h.Getenv(name); home != "" {
			if err := add(&own, home); err != nil {
				return nil, fmt.Errorf("%s is set, but %w", name, err)
			}
			return own, nil
		}
	}
	system := filepath.Join(h.Root, "/usr")
	if sdk, _, err := h.ROCm(); err == nil && sdk.Home != system {
		_ = add(&own, sdk.Home)
	}
	home, _ := h.folder("/opt/rocm").find()
	dirs := []string{cmp.Or(home, system), filepath.Join(h.cacheDir("rocm"), inTensorFlow), system}
	if python, err := h.Python(); err == nil {
		for _, site := range python.Path {
			dirs = append(dirs, filepath.Join(site, inTriton), filepath.Join(site, inTensorFlow))
		}
	}
	for _, dir := range dirs {
		_ = add(&others, dir) // most of these places are empty
	}
	slices.SortStableFunc(others, func(a, b *SDK) int { return slices.Compare(numbersIn(b.Version), numbersIn(a.Version)) })
	return append(own, others...), nil
}

//go:embed rocm_headers.py
var rocmHeadersScript string

// ROCmHeadersOf returns a folder with the headers that a ROCm build of this PyTorch would add or change.
// They are made once, and kept in the user's cache.
func (h *Host) ROCmHeadersOf(torch *Torch) (string, error) {
	python, err := h.Python()
	if err != nil {
		return "", err
	}
	key := sha256.Sum256(fmt.Append(nil, rocmHeadersScript, torch.Dir, torch.Version, Stamp(filepath.Join(torch.Dir, "version.py"))))
	dir := h.cacheDir(fmt.Sprintf("torch-%x", key[:8]))
	if exists(dir) {
		return dir, nil
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o777); err != nil {
		return "", err
	}
	draft, err := os.MkdirTemp(filepath.Dir(dir), ".torch-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(draft)
	if _, err := h.runPython(python.Executable, "-I", "-c", rocmHeadersScript, torch.Dir, draft); err != nil {
		return "", fmt.Errorf("making PyTorch's headers for ROCm: %w", err)
	}
	if err := os.Rename(draft, dir); err != nil && !exists(dir) { // another process may have been quicker
		return "", err
	}
	return dir, nil
}

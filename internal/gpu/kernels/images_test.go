package kernels

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/gpuext/gpuimage"
	"github.com/gornnt/rnnt/internal/testtool"
)

const advice = "run go generate ./internal/gpu/kernels"

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestImagesAreFresh(t *testing.T) {
	sums, err := os.ReadFile("images/SHA256SUMS")
	must(t, err)
	recorded := map[string]string{}
	for line := range strings.Lines(string(sums)) {
		sum, name, _ := strings.Cut(strings.TrimSpace(line), "  ")
		recorded[name] = sum
	}
	files := map[string][]byte{"images/cuda.fatbin.zst": cudaImage, "images/rocm.hipfb.zst": rocmImage}
	names, err := fs.Glob(Source, "*")
	must(t, err)
	for _, name := range names {
		files[name], err = Source.ReadFile(name)
		must(t, err)
	}
	for name, data := range files {
		if recorded[name] != fmt.Sprintf("%x", sha256.Sum256(data)) {
			t.Errorf("%s is not as SHA256SUMS records: %s", name, advice)
		}
		delete(recorded, name)
	}
	for name := range recorded {
		t.Errorf("SHA256SUMS records %s, which is gone: %s", name, advice)
	}
}

func TestImagesHaveTheirTargetsAndAreSmall(t *testing.T) {
	for _, c := range []struct {
		image []byte
		want  []string
	}{{cudaImage, CUDATargets}, {rocmImage, ROCmTargets}} {
		got, err := gpuimage.Scan(bytes.NewReader(c.image), int64(len(c.image)))
		must(t, err)
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(c.want))) {
			t.Errorf("an image has %v, want %v: %s", got, c.want, advice)
		}
	}
	if size := len(cudaImage) + len(rocmImage); size >= 6e6 {
		t.Errorf("the images take %d bytes, and must stay under 6 MB for the wheel to stay under 25", size)
	}
}

// mostStackBytes is how much a kernel may spill. Some of the joiner's give up a few registers so that one more block fits an SM.
// A lattice's steps are serial and a row pass runs at the speed of memory, so there each spilled register shows.
func mostStackBytes(kernel string) int {
	if regexp.MustCompile(`^rnnt_(lattice|viterbi|section|score|gradient|gemm|fused)`).MatchString(kernel) {
		return 0
	}
	return 64
}

func TestCUDAKernelsKeepTheirValuesInRegisters(t *testing.T) {
	cuobjdump, path := testtool.Installed(t, "cuda/bin/cuobjdump"), filepath.Join(t.TempDir(), "fatbin")
	image, err := CUDA()
	must(t, err)
	must(t, os.WriteFile(path, image, 0o644))
	report, err := exec.Command(cuobjdump, "--dump-resource-usage", path).Output()
	must(t, err)
	usage := regexp.MustCompile(`Function (\w+):\s+REG:\d+ STACK:(\d+) `)
	var targets []string
	for _, section := range strings.Split(string(report), "arch = ")[1:] {
		target := strings.Fields(section)[0]
		for _, match := range usage.FindAllStringSubmatch(section, -1) {
			stack, err := strconv.Atoi(match[2])
			if must(t, err); stack > mostStackBytes(match[1]) {
				t.Errorf("on %s, %s keeps %d bytes a thread in memory", target, match[1], stack)
			}
			if match[1] == "rnnt_lattice_2" {
				targets = append(targets, target)
			}
		}
	}
	if want := CUDATargets[:len(CUDATargets)-1]; !slices.Equal(targets, want) {
		t.Errorf("the lattice kernel was seen for %v, want %v", targets, want)
	}
}

// rebuild compiles one target, or with RNNT_REBUILD=all the whole image.
func rebuild(t *testing.T, vendor, compiler, target, image string) (built []byte, whole bool) {
	if testing.Short() {
		t.Skip("images are not rebuilt with -short")
	}
	testtool.Program(t, compiler)
	testtool.Program(t, "zstd")
	out := t.TempDir()
	args := []string{"run", "./regenerate", "-o", out, "-vendor", vendor}
	if whole = os.Getenv("RNNT_REBUILD") == "all"; !whole {
		args = append(args, "-targets", target)
	}
	if log, err := exec.Command("go", args...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, log)
	}
	built, err := os.ReadFile(filepath.Join(out, image))
	must(t, err)
	built, err = decompress(built)
	must(t, err)
	return built, whole
}

func TestCUDAImageIsReproducible(t *testing.T) {
	t.Parallel()
	hopper := CUDATargets[slices.IndexFunc(CUDATargets, func(target string) bool { return strings.HasPrefix(target, "sm_90") })]
	built, whole := rebuild(t, "cuda", filepath.Join(os.Getenv("GORNNT_TOOLS"), "cuda", "bin", "nvcc"), hopper, "cuda.fatbin.zst")
	committed, err := CUDA()
	must(t, err)
	// A fatbin is a header, and then one self-contained entry after another.
	entries := built[binary.LittleEndian.Uint16(built[6:]):]
	if len(entries) == 0 || !bytes.Contains(committed, entries) || (whole && !bytes.Equal(built, committed)) {
		t.Errorf("the source does not compile to the committed fatbin: %s", advice)
	}
}

func TestROCmImageIsReproducible(t *testing.T) {
	t.Parallel()
	const target = "gfx942"
	built, whole := rebuild(t, "rocm", "clang++-22", target, "rocm.hipfb.zst")
	got, err := Unbundle(built, target)
	must(t, err)
	committed, err := ROCmBundle()
	must(t, err)
	want, err := ROCm(target)
	must(t, err)
	if here, then := compilerOf(t, got), compilerOf(t, want); here != then {
		t.Skipf("the images came from %q, and this machine has %q", then, here)
	}
	if !bytes.Equal(got, want) || (whole && !bytes.Equal(built, committed)) {
		t.Errorf("the source does not compile to the committed bundle: %s", advice)
	}
}

func compilerOf(t *testing.T, object []byte) string {
	file, err := elf.NewFile(bytes.NewReader(object))
	must(t, err)
	comment, err := file.Section(".comment").Data()
	must(t, err)
	return string(comment)
}

func TestROCmObjectsAreAlignedAndStayPut(t *testing.T) {
	for _, target := range ROCmTargets {
		object, err := ROCm(target)
		must(t, err)
		again, err := ROCm(target)
		must(t, err)
		got, err := gpuimage.Scan(bytes.NewReader(object), int64(len(object)))
		must(t, err)
		if !slices.Equal(got, []string{target}) || &again[0] != &object[0] || uintptr(unsafe.Pointer(&object[0]))%4096 != 0 {
			t.Errorf("the object for %s is for %v, at %p and then at %p", target, got, object, again)
		}
	}
	for _, target := range []string{"", "gfx94", "942", "gfx803"} {
		if _, err := ROCm(target); err == nil {
			t.Errorf("there is an object for %q", target)
		}
	}
}

func FuzzUnbundle(f *testing.F) {
	const name = "hipv4-amdgcn-amd-amdhsa--gfx942"
	seed, err := binary.Append([]byte("__CLANG_OFFLOAD_BUNDLE__"), binary.LittleEndian, []uint64{1, 56 + uint64(len(name)), 4, uint64(len(name))})
	must(f, err)
	seed = append(seed, name+"code"...)
	if object, err := Unbundle(seed, "gfx942"); string(object) != "code" {
		f.Fatalf("got %q, %v", object, err)
	}
	f.Add(seed)
	f.Add(seed[:len(seed)-1])
	bundle, err := ROCmBundle()
	must(f, err)
	f.Add(bundle[:1024])
	f.Fuzz(func(t *testing.T, bundle []byte) {
		if object, err := Unbundle(bundle, "gfx942"); (err == nil) != (len(object) > 0) || !bytes.Contains(bundle, object) {
			t.Errorf("got %q, %v", object, err)
		}
	})
}

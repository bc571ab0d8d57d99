package build

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

func testdata(t *testing.T, name string) string {
	text, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestOrdinaryCUDAWithBareClang(t *testing.T) {
	p := newProject(t, "p", "k.cu", testdata(t, "ordinary.cu"), "double.cu", "__global__ void k(double* x) { *x = exp(*x); }\n#include <cuda_fp16.h>")
	spec := Spec{Output: "image", DeviceOnly: true, Inputs: Inputs{
		Sources: []string{"k.cu"}, Arch: []string{"gfx942,gfx1201,gfx1250"}, Compiler: et.Program(t, "clang++-22"),
	}}
	p.build(spec, "k.cu")
	contains(t, p.read("image"), "amdhsa--gfx942", "amdhsa--gfx1201", "amdhsa--gfx1250", "ordinary.kd")
	p.build(spec)

	spec.Sources = []string{"double.cu"}
	if p.try(spec) == nil {
		t.Error("exp of a double compiled, though only a device library has it")
	}
	contains(t, p.log, "double.cu:1:", "deleted function 'exp'", "hip/hip_fp16.h needs ROCm")
}

func TestBareShufflesReadTheRightLanes(t *testing.T) {
	_, waves, _ := strings.Cut(bareRuntime, "// Waves.")
	waves, _, _ = strings.Cut(waves, "// Atomics.")
	p := newProject(t, "p", "waves.h", "//"+waves, "main.cpp", testdata(t, "shuffles.cpp"))
	cmd := exec.Command("sh", "-c", "g++ '-D__builtin_amdgcn_ballot_w64(x)=0' main.cpp && ./a.out")
	cmd.Dir = p.dir
	out, _ := cmd.CombinedOutput()
	equal(t, string(out), "0 wrong\n")
}

func TestImagesPassOverAnUnsuitableHipcc(t *testing.T) {
	p := newProject(t, "p", append(freestanding, "k.cu", "__global__ void k() {}")...).with(ROCm)
	p.env["PATH"] = filepath.Dir(et.Program(t, "clang++-22"))
	for _, c := range [][3]string{{"k.cu", "gfx90a", "hipcc"}, {"k.cu", "gfx90a,gfx999", "clang++"}, {"k/kernel.cu", "gfx90a", "clang++"}} {
		plan := p.mustPlan(Spec{Output: "image", DeviceOnly: true, Inputs: Inputs{Sources: []string{c[0]}, Arch: []string{c[1]}}})
		contains(t, plan.steps[0].args[0], c[2])
	}
}

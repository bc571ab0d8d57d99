//go:build linux && amd64

package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/testdriver/standin"
)

// A process loads its drivers once, so these tests start the test binary again as the command.
const asCommand = "RNNT_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	m.Run()
}

// onStandIn runs the command with stand-in drivers, whose settings are the environment's.
func onStandIn(t *testing.T, environment []string, args ...string) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), ok(os.Executable()), args...)
	cmd.Env = append([]string{asCommand + "=1", "LD_LIBRARY_PATH=" + standin.Dir(t, 32)}, environment...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func succeedOnStandIn(t *testing.T, args ...string) string {
	t.Helper()
	o := onStandIn(t, nil, args...)
	if o.status != exitOK {
		t.Fatalf("%q: %+v", args, o)
	}
	return o.stdout
}

func TestLossAndAlignOnAGPU(t *testing.T) {
	path := vectors + "/tdt.safetensors"
	want, folder := open(path), t.TempDir()
	flags := append(flagsOf(t, want), path, "--json")
	onCPU := resultsOf(t, append([]string{"align"}, flags...)...)
	for _, driver := range backend.Drivers() {
		flags := append([]string{"--device", driver.Name + ":1"}, flags...)
		grads := filepath.Join(folder, driver.Name+".npz")
		got := decode[results](t, succeedOnStandIn(t, append([]string{"loss", "--grads", grads}, flags...)...))
		near(t, "costs", got.Costs, values(want, "expected_costs"), 1e-5)
		near(t, "grads", values(open(grads), "grads"), values(want, "expected_grads"), 1e-4)

		got = decode[results](t, succeedOnStandIn(t, append([]string{"align", "--plot", filepath.Join(folder, "a.svg")}, flags...)...))
		if near(t, "scores", got.Scores, onCPU.Scores, 1e-5); !reflect.DeepEqual(got.Frames, onCPU.Frames) {
			t.Errorf("%s: got frames %v, want %v", driver.Name, got.Frames, onCPU.Frames)
		}
	}
	if o := onStandIn(t, nil, "loss", sample, "--blank", "7", "--device", "cuda"); o.status != exitError || !strings.Contains(o.stderr, "targets[0, 0] is 7") {
		t.Errorf("a bad label gave %+v", o)
	}
}

func TestBenchOnAGPU(t *testing.T) {
	got := succeedOnStandIn(t, "bench", "--device", "cuda", "--workloads", "libri", "--vocab", "8", "--shapes", save(t, "a.csv", "5,2\n3,0\n"))
	lines := strings.Split(got, "\n")
	if len(lines) != 10 || !strings.HasPrefix(got, "cuda:0: ") || !slices.Equal(strings.Fields(lines[3])[:6], strings.Fields("libri 2 5 2 8 60%")) {
		t.Fatalf("got\n%s", got)
	}
	for i, want := range []string{"joiner on libri, H = 512, every cell: ", "GEMM: the embedded kernel", "SLOW: ", "because no cuBLASLt"} {
		if !strings.HasPrefix(lines[5+i], want) {
			t.Errorf("got %q, want %q", lines[5+i], want)
		}
	}
}

func TestDoctorChecksEachCard(t *testing.T) {
	r := decode[doctorReport](t, succeedOnStandIn(t, "doctor", "--json"))
	want := []string{"cpu"}
	for i, driver := range backend.Drivers() {
		want = append(want, driver.Name+":0", driver.Name+":1")
		if d := r.Drivers[i]; d.Name != driver.Name || !d.Found || len(d.Targets) == 0 || !slices.Equal(d.Targets, driver.Targets) {
			t.Errorf("got %+v", d)
		}
	}
	var passed []string
	for _, d := range r.Devices {
		if d.OK && d.Checks == len(doctorCases()) {
			passed = append(passed, d.Name)
		}
	}
	if !r.Healthy || len(passed) != 5 || !slices.Equal(passed, want) {
		t.Errorf("got %+v", r.Devices)
	}
	for _, d := range r.Devices[1:] {
		if d.GEMM.Name != "the embedded kernel" || !d.GEMM.Slow || !strings.Contains(d.GEMM.Reason, "BLASLt") {
			t.Errorf("%s has %+v", d.Name, d.GEMM)
		}
	}
	pytorch := "gfx900 gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1031 gfx1032 " +
		"gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153 gfx1200 gfx1201 gfx1250"
	if got := strings.Join(r.Drivers[1].Targets, " "); got != pytorch {
		t.Errorf("the AMD targets are %s", got)
	}
}

func TestDoctorNamesAMDsBLAS(t *testing.T) {
	root := t.TempDir()
	runtime := filepath.Join(root, "lib", "libamdhip64.so.7")
	must(errors.Join(os.Mkdir(filepath.Dir(runtime), 0o755), os.Symlink(filepath.Join(standin.Dir(t, 32), "libamdhip64.so.7"), runtime)))
	standin.InstallBLAS(t, runtime, "hipblaslt", "gfx942", "gfx1100")
	standin.InstallBLAS(t, runtime, "rocblas", "gfx942")
	o := onStandIn(t, []string{"ROCM_PATH=" + root}, "doctor", "--device", "rocm")
	for _, want := range []string{"GEMM: hipBLASLt (" + root, "because rocBLAS (" + root, "has no kernels for gfx1100"} {
		if o.status != exitOK || !strings.Contains(o.stdout, want) || strings.Contains(o.stdout, "SLOW") {
			t.Errorf("want %q in %+v", want, o)
		}
	}
}

func TestDoctorNamesAFaultyBLAS(t *testing.T) {
	folder := t.TempDir()
	must(os.Symlink(filepath.Join(standin.Dir(t, 32), "libcuda.so.1"), filepath.Join(folder, "libcublasLt.so.12")))
	o := onStandIn(t, []string{"LD_LIBRARY_PATH=" + standin.Dir(t, 32) + ":" + folder, "STANDIN_LT_FAULT=1"}, "doctor", "--device", "cuda")
	for _, want := range []string{"passed", "FAULTY: ", "because cuBLASLt (libcublasLt.so.12) got "} {
		if o.status != exitOK || !strings.Contains(o.stdout, want) {
			t.Errorf("want %q in %+v", want, o)
		}
	}
}

func TestDoctorFindsTheCuBLASLtThatCameWithPyTorch(t *testing.T) {
	for _, file := range []string{"cu13/lib/libcublasLt.so.13", "cublas/lib/libcublasLt.so.11"} {
		root := t.TempDir()
		blas := filepath.Join(root, "lib/python3.12/site-packages/nvidia", file)
		must(errors.Join(os.MkdirAll(filepath.Dir(blas), 0o755), os.Symlink(filepath.Join(standin.Dir(t, 32), "libcuda.so.1"), blas)))
		o := onStandIn(t, []string{"VIRTUAL_ENV=" + root, "STANDIN_VERSION=13000"}, "doctor", "--device", "cuda")
		if o.status != exitOK || !strings.Contains(o.stdout, "GEMM: cuBLASLt ("+blas+")") || strings.Contains(o.stdout, "SLOW") {
			t.Errorf("with %s: %+v", file, o)
		}
	}
}

func TestDoctorOnOtherMachines(t *testing.T) {
	for _, c := range []struct {
		setting string
		status  int
		want    string
	}{
		{"STANDIN_DEVICES=0", exitOK, "cuda driver  not available: the NVIDIA driver found no card"},
		{"STANDIN_ARCH=35", exitUnhealthy, "cuda:1       CANNOT BE USED: "},
		{"RNNT_CPU=sse", exitUnhealthy, `cpu          CANNOT BE USED: RNNT_CPU is "sse"`},
	} {
		if o := onStandIn(t, []string{c.setting}, "doctor"); o.status != c.status || !strings.Contains(o.stdout, c.want) {
			t.Errorf("with %s: %+v", c.setting, o)
		}
	}
}

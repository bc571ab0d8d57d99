package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/conformance"
	"github.com/gornnt/rnnt/internal/cpu"
)

func newDoctor() *cobra.Command {
	var only string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "List the drivers and devices, and check that each computes the loss correctly",
		Long: `List the CPU, each GPU driver with the architectures that kernels are built in
for, and each device. Then run a short conformance check on every device, and
name the library that multiplied for the fused joiner.
Put the output in a bug report.

A machine with no GPU is healthy. The exit status is 1 if a device is present
and cannot be opened or fails a check.`,
		Example: `  rnnt doctor
  rnnt doctor --device rocm --json`,
		Args:              noArguments,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, _ []string) error { return runDoctor(cmd, only, doctorCases()) },
	}
	addDeviceFlag(cmd, &only, "", "check only this `device`, and fail if it is missing (default all)")
	return cmd
}

type doctorReport struct {
	Healthy     bool              `json:"healthy"`
	Version     string            `json:"version"`
	Go          string            `json:"go"`
	Platform    string            `json:"platform"`
	Kernel      string            `json:"kernel,omitempty"`
	CPU         cpuReport         `json:"cpu"`
	Environment map[string]string `json:"environment"`
	Drivers     []driverReport    `json:"drivers"`
	Devices     []deviceReport    `json:"devices"`
}

type cpuReport struct {
	Model   string `json:"model,omitempty"`
	Level   string `json:"level"`
	Threads int    `json:"threads"`
}

type driverReport struct {
	Name    string   `json:"name"`
	Found   bool     `json:"found"`
	Library string   `json:"library,omitempty"`
	Error   string   `json:"error,omitempty"`
	Devices int      `json:"devices"`
	Targets []string `json:"targets"`
}

type deviceReport struct {
	Name     string     `json:"name"`
	Model    string     `json:"model,omitempty"`
	OK       bool       `json:"ok"`
	Error    string     `json:"error,omitempty"`
	Checks   int        `json:"checks"`
	Failures []failure  `json:"failures"`
	Seconds  float64    `json:"seconds"`
	GEMM     gemmReport `json:"gemm,omitzero"`
}

type gemmReport struct {
	Name   string `json:"name"`
	Reason string `json:"reason,omitempty"`
	Slow   bool   `json:"slow"`
	Faulty bool   `json:"faulty"`
}

func (g gemmReport) String() string {
	text := "GEMM: " + g.Name
	if g.Slow {
		text += "\nSLOW: that kernel has no matrix instructions, so the fused joiner may be slower than an unfused one"
	}
	if g.Faulty {
		text += "\nFAULTY: a library computes wrongly here. The fused joiner avoids it, but other programs may not"
	}
	if g.Reason != "" {
		text += "\nbecause " + g.Reason
	}
	return text
}

type failure struct {
	Check string `json:"check"`
	Error string `json:"error"`
}

// variables are those that decide which code runs, and which libraries and cards are found.
var variables = []string{
	"RNNT_CPU", "GOMAXPROCS", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES",
	"CUDA_FORCE_JIT", "CUDA_FORCE_PTX_JIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
	"ROCM_HOME", "ROCM_PATH", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION",
	"HIPBLASLT_TENSILE_LIBPATH", "ROCBLAS_TENSILE_LIBPATH",
}

func doctorCases() []conformance.Case {
	return slices.DeleteFunc(conformance.Cases(), func(c conformance.Case) bool { return !c.Quick && !c.BLAS })
}

// runDoctor prints text as it learns it, so that a driver that hangs or crashes leaves a useful report.
func runDoctor(cmd *cobra.Command, only string, cases []conformance.Case) error {
	names := []string{"cpu"}
	if cmd.Flags().Changed("device") {
		device, err := openDevice(only)
		if err != nil {
			return err
		}
		names = []string{device.String()}
	}
	text := cmd.OutOrStdout()
	if wantsJSON(cmd) {
		text = io.Discard
	}

	report := describeMachine()
	report.printMachine(text)
	for _, driver := range backend.Drivers() {
		d := describeDriver(driver)
		d.print(text)
		report.Drivers = append(report.Drivers, d)
		for i := 0; i < d.Devices && only == ""; i++ {
			names = append(names, fmt.Sprintf("%s:%d", d.Name, i))
		}
	}
	if len(report.Drivers) == 0 {
		printField(text, "drivers", "none: "+linuxOnly)
	}
	fmt.Fprintln(text)

	var broken []string
	status := newStatusLine(cmd)
	for _, name := range names {
		d := examine(cmd.Context(), name, cases, status)
		if status.clear(); cmd.Context().Err() != nil {
			return cmd.Context().Err()
		}
		d.print(text)
		if report.Devices = append(report.Devices, d); !d.OK {
			broken = append(broken, name)
		}
	}

	var err error
	if report.Healthy = len(broken) == 0; wantsJSON(cmd) {
		err = printJSON(cmd, report)
	} else if report.Healthy {
		_, err = fmt.Fprintln(text, "\nHealthy.")
	} else {
		_, err = fmt.Fprintf(text, "\nNot healthy: %s.\n", strings.Join(broken, ", "))
	}
	if err == nil && !report.Healthy {
		return errUnhealthy
	}
	return err
}

func describeMachine() doctorReport {
	r := doctorReport{
		Version: buildVersion(), Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH,
		Kernel:      findInFile("/proc/sys/kernel/osrelease", `(.+)`),
		CPU:         cpuReport{Model: findInFile("/proc/cpuinfo", `model name\s*: (.+)`), Level: cpu.Level(), Threads: runtime.GOMAXPROCS(0)},
		Environment: map[string]string{},
		Drivers:     []driverReport{},
	}
	for _, name := range variables {
		if value, set := os.LookupEnv(name); set {
			r.Environment[name] = value
		}
	}
	return r
}

// findInFile returns what the pattern's group matches, or nothing on a system without the file.
func findInFile(path, pattern string) string {
	text, _ := os.ReadFile(path)
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return ""
}

func describeDriver(driver backend.Driver) driverReport {
	d := driverReport{Name: driver.Name, Targets: append([]string{}, driver.Targets...)}
	if platform, err := driver.Load(); err != nil {
		d.Error = err.Error()
	} else {
		d.Found, d.Library, d.Devices = true, platform.Describe(), platform.Count()
	}
	return d
}

// examine runs the cases on a device, until the context is cancelled.
func examine(ctx context.Context, name string, cases []conformance.Case, status *statusLine) deviceReport {
	d := deviceReport{Name: name, Failures: []failure{}}
	start := time.Now()
	device, err := openDevice(name)
	if err != nil {
		d.Error = strings.TrimPrefix(err.Error(), name+": ")
		return d
	}
	d.Model = device.Model()
	for i := 0; i < len(cases) && ctx.Err() == nil; i++ {
		status.show("checking "+name, float64(i)/float64(len(cases)))
		if err := runCase(cases[i], device); err != nil {
			d.Failures = append(d.Failures, failure{cases[i].Name, err.Error()})
		}
		d.Checks++
	}
	d.GEMM = gemmReport(device.GEMM())
	d.OK, d.Seconds = len(d.Failures) == 0, time.Since(start).Round(time.Millisecond).Seconds()
	return d
}

func runCase(c conformance.Case, device *rnnt.Device) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("panic: %v", r)
		}
	}()
	return c.Run(device)
}

// printField writes lines beside a name.
func printField(w io.Writer, name string, lines ...string) {
	for _, line := range strings.Split(strings.Join(lines, "\n"), "\n") {
		fmt.Fprintf(w, "%-12s %s\n", name, line)
		name = ""
	}
}

func (r doctorReport) printMachine(w io.Writer) {
	printField(w, "rnnt", r.Version+", built with "+r.Go)
	printField(w, "system", strings.TrimSpace(r.Platform+" "+r.Kernel))
	printField(w, "processor", strings.TrimPrefix(fmt.Sprintf("%s, level %s, %s", r.CPU.Model, r.CPU.Level, count(r.CPU.Threads, "thread")), ", "))
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(r.Environment)) {
		lines = append(lines, fmt.Sprintf("%s=%q", name, r.Environment[name]))
	}
	if len(lines) > 0 {
		printField(w, "environment", lines...)
	}
}

func (d driverReport) print(w io.Writer) {
	state := "not available: " + d.Error
	if d.Found {
		state = d.Library + ", " + count(d.Devices, "device")
	}
	printField(w, d.Name+" driver", state, "kernels for "+strings.Join(d.Targets, " "))
}

func (d deviceReport) print(w io.Writer) {
	switch {
	case d.Error != "":
		printField(w, d.Name, "CANNOT BE USED: "+d.Error)
	case d.OK:
		printField(w, d.Name, fmt.Sprintf("%s: passed %s in %.2f s", d.Model, count(d.Checks, "check"), d.Seconds))
	default:
		printField(w, d.Name, fmt.Sprintf("%s: FAILED %d of %s", d.Model, len(d.Failures), count(d.Checks, "check")))
	}
	if d.GEMM.Name != "" {
		printField(w, "", d.GEMM.String())
	}
	for _, f := range d.Failures {
		printField(w, "", f.Check+": "+f.Error)
	}
}

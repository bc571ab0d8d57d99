package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt/internal/gpuext/build"
	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

func init() { register(newCheckCommand) }

type checkFlags struct {
	given          build.Spec
	host           toolchain.Host
	options        build.CheckOptions
	config, format string
}

func newCheckCommand() *cobra.Command {
	var c checkFlags
	cmd := &cobra.Command{
		Use:   "check [PATH... | setup.py]",
		Short: "Say whether CUDA sources will compile for AMD, without ROCm or a card",
		Long: `Translate CUDA sources as a build would, and compile them for syntax and types with clang.

It needs a clang, HIP's headers and, for sources that use PyTorch, any build of that.
Errors are reported at the lines of the original, beside the translator's findings.
A setup.py is run, in a copy of its project, to learn its sources and flags. With no paths they come
from gpuext.toml, or else from setup.py. It exits 1 if there is anything to report.`,
		Example: `  gpuext check setup.py
  gpuext check csrc
  gpuext check csrc -I third_party/include -D WITH_CUDA --arch gfx90a,gfx1100 --format sarif`,
		RunE: c.run,
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringArrayVar(&c.given.Arch, "arch", nil, "a `LIST` such as gfx90a,gfx1100 (default: PYTORCH_ROCM_ARCH, else gfx942)")
	f.StringArrayVarP(&c.given.IncludeDirs, "include-dir", "I", nil, "search `DIR` for headers")
	f.StringArrayVarP(&c.given.Defines, "define", "D", nil, "define a macro, as `NAME[=VALUE]`")
	f.StringArrayVar(&c.given.HostFlags, "host-flag", nil, "pass one `WORD` to the compiler for C and C++ sources")
	f.StringArrayVar(&c.given.DeviceFlags, "device-flag", nil, "pass one `WORD` to it for device sources; nvcc's flags are translated")
	f.StringArrayVar(&c.options.Include, "include", nil, "from folders, take only the files that match `GLOB`")
	f.StringArrayVar(&c.options.Exclude, "exclude", nil, "leave out the files and folders that match `GLOB`")
	f.StringVar(&c.format, "format", "text", "print findings as `FORMAT`: text, json or sarif")
	f.StringVar(&c.given.Map, "map", "", "a `FILE` of your own translations, as for hipify")
	f.BoolVar(&c.given.NativeWarps, "native-warps", false, nativeWarpsUsage)
	f.StringVar(&c.given.CUDAArch, "cuda-arch", "", cudaArchUsage)
	f.StringArrayVar(&c.given.Allow, "allow", nil, "leave out the translator's findings of this `RULE`")
	f.StringVar(&c.options.Headers, "hip-headers", "", "take HIP's headers from `DIR` (default: ROCM_HOME, else the newest here that has what a source includes)")
	f.StringVar(&c.given.Compiler, "compiler", "", "the clang `PROGRAM` to use (default: ROCm's, else the newest on PATH)")
	f.StringVar(&c.host.Interpreter, "python", "", "the `PROGRAM` whose PyTorch to use")
	f.StringVarP(&c.config, "config", "c", "", "read settings from `FILE` (default with no paths: gpuext.toml)")
	f.IntVarP(&c.options.Jobs, "jobs", "j", 0, "compile `N` sources at once (default: MAX_JOBS, else one a processor)")
	f.BoolVarP(&c.options.Verbose, "verbose", "v", false, "print each command that runs")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("format", cobra.FixedCompletions(hipifyFormats, cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

func (c *checkFlags) run(cmd *cobra.Command, paths []string) error {
	switch {
	case !slices.Contains(hipifyFormats, c.format):
		return fmt.Errorf("--format is text, json or sarif, not %q", c.format)
	case cmd.Flags().Changed("jobs") && c.options.Jobs < 1:
		return errors.New("--jobs must be at least 1")
	case len(paths) == 1 && c.config == "" && filepath.Ext(paths[0]) == ".toml":
		c.config, paths = paths[0], nil
	}
	if err := checkFolders(c.given.IncludeDirs); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	scratch, err := newScratch()
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	specs, err := c.specs(ctx, cmd, paths, scratch)
	if err != nil {
		return err
	}
	c.options.Log = cmd.ErrOrStderr()
	var report build.Report
	for _, spec := range specs {
		// A file's general architectures and compiler may be NVIDIA's.
		if len(c.given.Arch) == 0 && !strings.Contains(strings.ToLower(strings.Join(spec.Arch, " ")), "gfx") {
			spec.Arch = nil
		}
		if c.given.Compiler == "" && filepath.Base(spec.Compiler) == "nvcc" {
			spec.Compiler = ""
		}
		more, err := build.Check(ctx, spec, &c.host, c.options)
		if err != nil {
			return err
		}
		report.Add(more)
	}
	for i, f := range report.Findings {
		report.Findings[i].File = outOfCopy(f.File, scratch)
	}
	if err := writeFindings(cmd.OutOrStdout(), c.format, report.Findings); err != nil {
		return err
	}
	fmt.Fprintf(c.options.Log, "compiled %d of %s for %s, %s\n", report.Sources-report.Failed, counted(report.Sources, "source"),
		strings.Join(report.Archs, " and "), counted(len(report.Findings), "finding"))
	if len(report.Findings) > 0 {
		return errFound
	}
	return nil
}

// specs returns what to check: the paths, the sources of a settings file, or each extension of a setup script.
func (c *checkFlags) specs(ctx context.Context, cmd *cobra.Command, paths []string, scratch string) ([]build.Spec, error) {
	exists := func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	}
	if len(paths) == 0 && c.config == "" && !exists(build.ConfigName) && exists(setupScript) {
		paths = []string{setupScript}
	}
	if slices.ContainsFunc(paths, func(path string) bool { return filepath.Ext(path) == ".py" }) {
		if len(paths) > 1 || c.config != "" {
			return nil, errors.New("a setup script names all the sources, so it goes with no other path or settings file")
		}
		return c.scriptSpecs(ctx, cmd, paths[0], scratch)
	}
	if len(paths) == 1 {
		if script := filepath.Join(paths[0], setupScript); exists(script) {
			fmt.Fprintf(cmd.ErrOrStderr(), "note: this checks every source in the folder; 'gpuext check %s' checks those of the build, with its flags\n", script)
		}
	}
	c.given.Sources = paths
	spec, err := buildSpec(cmd, c.given, c.config)
	if err == nil && len(spec.Sources)+len(spec.ROCm.Sources) == 0 {
		err = errors.New("no sources: name some, or list them in gpuext.toml")
	}
	return []build.Spec{spec}, err
}

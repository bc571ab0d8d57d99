package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt/internal/gpuext/build"
	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

func init() { register(newBuildCommand) }

func newBuildCommand() *cobra.Command {
	var (
		given   build.Spec
		host    toolchain.Host
		options build.Options
		config  string
		dryRun  bool
	)
	cmd := &cobra.Command{
		Use:   "build [SOURCE...] [flags] -o OUT",
		Short: "Build a shared library, a PyTorch extension or a device image for CUDA, ROCm or the CPU",
		Long: `Build a shared library, a PyTorch extension or a device image from .cu, .hip, .cpp and .c files.

For ROCm the sources are translated first, in the build folder. No GPU is needed.
With no sources, the settings come from gpuext.toml; flags add to its lists and replace the rest.`,
		Example: `  gpuext build ops.cpp kernel.cu --torch -o ops.so
  gpuext build kernel.cu --backend rocm --arch gfx90a,gfx942 -o libkernel.so
  gpuext build kernel.cu --device-only --arch 8.0,9.0+PTX -o kernel.fatbin`,
		RunE: func(cmd *cobra.Command, sources []string) error {
			if cmd.Flags().Changed("jobs") && options.Jobs < 1 {
				return errors.New("--jobs must be at least 1")
			}
			if len(sources) == 1 && config == "" && filepath.Ext(sources[0]) == ".toml" {
				config, sources = sources[0], nil
			}
			given.Sources = sources
			spec, err := buildSpec(cmd, given, config)
			if err != nil {
				return err
			}
			plan, err := build.New(spec, &host)
			if err != nil {
				return err
			}
			if dryRun {
				for _, notice := range plan.Notices {
					fmt.Fprintln(cmd.ErrOrStderr(), "note:", notice)
				}
				return plan.Print(cmd.OutOrStdout())
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
			defer stop()
			options.Log = cmd.ErrOrStderr()
			changed, err := plan.Run(ctx, options)
			switch {
			case errors.Is(err, build.ErrFailed):
				return found(err)
			case err != nil:
				return err
			case changed:
				fmt.Fprintf(options.Log, "built %s for %s\n", spec.Output, plan.Backend)
			default:
				fmt.Fprintf(options.Log, "%s is up to date\n", spec.Output)
			}
			return nil
		},
	}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (a compiler's own flags go in --host-flag, --device-flag or --link-flag; see '%s --help')", err, cmd.CommandPath())
	})
	f := cmd.Flags()
	f.SortFlags = false
	addBuildFlags(cmd, &given)
	f.StringVar(&host.Interpreter, "python", "", "the `PROGRAM` whose PyTorch and SDK packages to use")
	f.StringVarP(&config, "config", "c", "", "read settings from `FILE`, or with - from standard input (default with no sources: gpuext.toml)")
	f.StringVar(&given.BuildDir, "build-dir", "", "keep objects, translations and compile_commands.json in `DIR` (default: OUT.build)")
	f.IntVarP(&options.Jobs, "jobs", "j", 0, "run `N` commands at once (default: MAX_JOBS, else one a processor)")
	f.BoolVarP(&dryRun, "dry-run", "n", false, "print the commands and write nothing")
	f.BoolVarP(&options.Verbose, "verbose", "v", false, "print each command that runs")
	f.BoolVar(&given.ForCMake, "for-cmake", false, "")
	f.Lookup("for-cmake").Hidden = true // for the module that this same binary prints
	return cmd
}

// addBuildFlags adds the flags that say what to build.
func addBuildFlags(cmd *cobra.Command, given *build.Spec) {
	f := cmd.Flags()
	f.StringVarP(&given.Output, "output", "o", "", "the `FILE` to build")
	f.StringVar(&given.Backend, "backend", "", "the `NAME` of the target: cuda, rocm or cpu (default: from the sources, --arch, PyTorch and what is installed)")
	f.StringArrayVar(&given.Arch, "arch", nil, "a `LIST` such as 8.0,9.0+PTX or gfx90a,gfx942 (default: TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH, else this machine's cards)")
	f.BoolVar(&given.Torch, "torch", false, "build a PyTorch extension")
	f.StringVar(&given.Module, "module", "", "build a Python module of this `NAME` (default with --torch: the output's name)")
	f.BoolVar(&given.DeviceOnly, "device-only", false, "build a fatbin or an AMD offload bundle, with no host code")
	f.BoolVar(&given.OpenMP, "openmp", false, "build host code with OpenMP; with --torch, against the runtime that PyTorch ships")
	f.StringArrayVarP(&given.IncludeDirs, "include-dir", "I", nil, "search `DIR` for headers")
	f.StringArrayVarP(&given.Defines, "define", "D", nil, "define a macro, as `NAME[=VALUE]`")
	f.StringArrayVarP(&given.LibraryDirs, "library-dir", "L", nil, "search `DIR` for libraries")
	f.StringArrayVarP(&given.Libraries, "library", "l", nil, "link the library `NAME`")
	f.StringArrayVar(&given.HostFlags, "host-flag", nil, "pass one `WORD` to the C and C++ compilers")
	f.StringArrayVar(&given.DeviceFlags, "device-flag", nil, "pass one `WORD` to the device compiler; nvcc's flags are translated for ROCm")
	f.StringArrayVar(&given.LinkFlags, "link-flag", nil, "pass one `WORD` to the link command")
	f.StringArrayVar(&given.DeviceLinkFlags, "device-link-flag", nil, "pass one `WORD` to nvcc when it links relocatable device code")
	f.StringVar(&given.Compiler, "compiler", "", "the device compiler: a `PROGRAM` such as nvcc, hipcc or, with --device-only, a bare clang++")
	f.StringVar(&given.Map, "map", "", "a `FILE` of your own translations, as for hipify")
	f.BoolVar(&given.NativeWarps, "native-warps", false, nativeWarpsUsage)
	f.StringVar(&given.CUDAArch, "cuda-arch", "", cudaArchUsage)
	f.StringArrayVar(&given.Allow, "allow", nil, "build in spite of findings of this `RULE` that mean wrong results (also GPUEXT_ALLOW)")
}

// buildSpec lays the command line over the settings file, if one applies.
func buildSpec(cmd *cobra.Command, given build.Spec, config string) (build.Spec, error) {
	if config == "" {
		if len(given.Sources) > 0 {
			return given, nil
		}
		if _, err := os.Stat(build.ConfigName); err != nil {
			return given, fmt.Errorf("no sources named, and no %s here (see '%s --help')", build.ConfigName, cmd.CommandPath())
		}
	}
	load := build.Load
	if config == "-" {
		load = func(string) (build.Spec, error) { return build.Read(cmd.InOrStdin(), "the settings") }
	}
	spec, err := load(cmp.Or(config, build.ConfigName))
	if err != nil {
		return spec, err
	}
	return overlay(cmd, spec, given)
}

// overlay lays the command line over settings.
func overlay(cmd *cobra.Command, spec, given build.Spec) (build.Spec, error) {
	// The settings' paths start at their folder, and the command line's at the current one.
	here, err := os.Getwd()
	if err != nil {
		return spec, err
	}
	rebase := func(path *string) {
		if *path != "" && !filepath.IsAbs(*path) && here != spec.Dir {
			*path = here + string(filepath.Separator) + *path
		}
	}
	for _, list := range [][]string{given.Sources, given.IncludeDirs, given.LibraryDirs} {
		for i := range list {
			rebase(&list[i])
		}
	}
	rebase(&given.Output)
	rebase(&given.BuildDir)
	rebase(&given.Map)
	if strings.ContainsRune(given.Compiler, filepath.Separator) {
		rebase(&given.Compiler)
	}

	spec.Add(given.Inputs)
	for _, backend := range []*build.Inputs{&spec.CUDA, &spec.ROCm, &spec.CPU} {
		backend.Add(build.Inputs{Arch: given.Arch, Compiler: given.Compiler})
	}
	spec.Output = cmp.Or(given.Output, spec.Output)
	spec.BuildDir = cmp.Or(given.BuildDir, spec.BuildDir)
	spec.Backend = cmp.Or(given.Backend, spec.Backend)
	spec.Module = cmp.Or(given.Module, spec.Module)
	spec.Map = cmp.Or(given.Map, spec.Map)
	spec.CUDAArch = cmp.Or(given.CUDAArch, spec.CUDAArch)
	spec.Allow = append(spec.Allow, given.Allow...)
	if cmd.Flags().Changed("native-warps") {
		spec.NativeWarps = given.NativeWarps
	}
	if cmd.Flags().Changed("torch") {
		spec.Torch = given.Torch
	}
	if cmd.Flags().Changed("device-only") {
		spec.DeviceOnly = given.DeviceOnly
	}
	if cmd.Flags().Changed("openmp") {
		spec.OpenMP = given.OpenMP
	}
	return spec, nil
}

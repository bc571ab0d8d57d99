package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

func init() { register(newPipCommand) }

func newPipCommand() *cobra.Command {
	var host toolchain.Host
	cmd := &cobra.Command{
		Use:   "pip [--python PROGRAM] (wheel | install) ARGUMENT...",
		Short: "Run pip on a project that uses PyTorch's builder, with gpuext building in its place",
		Long: `Run "pip wheel" or "pip install" on a project whose setup.py uses torch.utils.cpp_extension, with gpuext
building in its place, for the vendor that PyTorch was built for.

The project needs no edit, and is built in a copy. The arguments are pip's own, and --no-build-isolation is
implied. PYTORCH_ROCM_ARCH, TORCH_CUDA_ARCH_LIST, MAX_JOBS, GPUEXT_ALLOW and GPUEXT_CUDA_ARCH steer the build.`,
		Example: `  PYTORCH_ROCM_ARCH="gfx90a;gfx1100" gpuext pip wheel --no-deps -w dist .
  gpuext pip install .`,
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 || args[0] != "wheel" && args[0] != "install" {
				return errors.New("name the command of pip to run, wheel or install (see 'gpuext pip --help')")
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
			defer stop()
			scratch, err := newScratch()
			if err != nil {
				return err
			}
			defer os.RemoveAll(scratch)
			err = runUnedited(ctx, cmd, &host, scratch, append([]string{"pip"}, args...)...)
			notes, _ := os.ReadFile(filepath.Join(scratch, "notes")) // pip shows nothing that a successful build prints
			fmt.Fprintf(cmd.ErrOrStderr(), "%s", notes)
			if errors.As(err, new(*exec.ExitError)) {
				return errFound
			}
			return err
		},
	}
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().StringVar(&host.Interpreter, "python", "", "the `PROGRAM` whose pip and PyTorch to use")
	return cmd
}

// newScratch makes the folder that holds the copies of projects. Its path has no link, as the copies' own must not.
func newScratch() (string, error) {
	dir, err := os.MkdirTemp("", "gpuext-")
	if err != nil {
		return "", err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

// runUnedited runs the part of the Python package that handles setup scripts which know nothing of gpuext.
func runUnedited(ctx context.Context, cmd *cobra.Command, host *toolchain.Host, scratch string, args ...string) error {
	if _, err := host.Torch(); err != nil {
		return err
	}
	python, _ := host.Python() // it has just been found
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// The working folder is left off the path, since a project may have a module of any name.
	const start = `import importlib.util, runpy, sys
sys.path = [folder for folder in sys.path if folder]
if not importlib.util.find_spec("gpuext"):
    sys.exit(f"gpuext: {sys.executable} has no gpuext package: install this program's wheel there, or name another interpreter with --python")
runpy.run_module("gpuext._unedited", run_name="__main__")`
	run := exec.CommandContext(ctx, python.Executable, append([]string{"-c", start, scratch}, args...)...)
	run.Cancel = func() error { return run.Process.Signal(os.Interrupt) } // so that pip stops its build
	run.Stdin, run.Stdout, run.Stderr = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	run.Env = append(run.Environ(), "GPUEXT="+cmp.Or(os.Getenv("GPUEXT"), self))
	if err = run.Run(); ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return err
}

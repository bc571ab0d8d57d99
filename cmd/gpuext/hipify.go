package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt/internal/gpuext/hipify"
	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

func init() { register(newHipifyCommand) }

type hipifyFlags struct {
	options                         hipify.Options
	output, format, torch, cudaArch string
	maps                            []string
	check, diff, inPlace, rocmArms  bool
}

var (
	hipifyFormats     = []string{"text", "json", "sarif"}
	hipifyConventions = []string{"v1", "v2"}
)

const (
	nativeWarpsUsage = "let code that names warpSize follow the wave's width, in place of 32 lanes"
	cudaArchUsage    = "for AMD, take the arms of tests of __CUDA_ARCH__ as a card of this `CAPABILITY` would, such as 7.5 (default: chosen for each source)"
)

func newHipifyCommand() *cobra.Command {
	var f hipifyFlags
	cmd := &cobra.Command{
		Use:   "hipify PATH...",
		Short: "Translate CUDA sources to HIP",
		Long: `Translate CUDA sources to HIP, keeping the meaning of 32-lane warps on 64-lane waves.

One file, or "-" for standard input, goes to standard output. Folders and several
files need -o, --inplace, --diff or --check.

What cannot be translated is reported as file:line:col: message; advice [rule].
The comment "gpuext: ignore" silences its line. Findings change the exit status
only with --check.`,
		Example: `  gpuext hipify kernel.cu > kernel.hip
  gpuext hipify csrc -I csrc/include -o csrc-hip
  gpuext hipify csrc --exclude third_party --check --format sarif`,
		Args: func(_ *cobra.Command, paths []string) error {
			if len(paths) == 0 {
				return errors.New("name a file or folder to translate (see 'gpuext hipify --help')")
			}
			return nil
		},
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.output, "output", "o", "", "write the translations under `DIR`, named as PyTorch's hipify names them")
	flags.BoolVar(&f.inPlace, "inplace", false, "replace each file that changes, keeping the original as FILE"+hipify.BackupSuffix)
	flags.BoolVar(&f.diff, "diff", false, "print what --inplace would change, as a unified diff")
	flags.BoolVar(&f.check, "check", false, "write no file, and exit 1 if there are findings")
	flags.StringVar(&f.format, "format", "text", "print findings as `FORMAT`: text, json or sarif")
	flags.StringVar(&f.torch, "torch", "", "PyTorch's `CONVENTION`: v1 up to 2.10, v2 after (default: that of the installed torch, else v2)")
	flags.StringArrayVar(&f.maps, "map", nil, "read more names and headers from `FILE`, an \"old new\" pair on each line")
	flags.StringArrayVarP(&f.options.IncludeDirs, "include-dir", "I", nil, "look for the project's headers in `DIR`")
	flags.StringArrayVar(&f.options.Include, "include", nil, "from folders, take only the files that match `GLOB`")
	flags.StringArrayVar(&f.options.Exclude, "exclude", nil, "leave out the files and folders that match `GLOB`")
	flags.BoolVar(&f.options.Follow, "follow", false, "also translate the project's headers that the files include")
	flags.BoolVar(&f.options.KeepNames, "keep-names", false, "with -o, give each output the name of its source")
	flags.BoolVar(&f.rocmArms, "rocm-arms", false, "also translate the CUDA names in code behind a ROCm guard")
	flags.BoolVar(&f.options.NativeWarps, "native-warps", false, nativeWarpsUsage)
	flags.StringVar(&f.cudaArch, "cuda-arch", "", cudaArchUsage)
	cobra.CheckErr(errors.Join(
		cmd.MarkFlagDirname("output"),
		cmd.MarkFlagDirname("include-dir"),
		cmd.RegisterFlagCompletionFunc("format", cobra.FixedCompletions(hipifyFormats, cobra.ShellCompDirectiveNoFileComp)),
		cmd.RegisterFlagCompletionFunc("torch", cobra.FixedCompletions(hipifyConventions, cobra.ShellCompDirectiveNoFileComp)),
	))
	return cmd
}

func (f *hipifyFlags) validate(cmd *cobra.Command, paths []string) error {
	toFolder := cmd.Flags().Changed("output")
	switch {
	case !slices.Contains(hipifyFormats, f.format):
		return fmt.Errorf("--format is text, json or sarif, not %q", f.format)
	case f.torch != "" && !slices.Contains(hipifyConventions, f.torch):
		return fmt.Errorf("--torch is v1 (PyTorch up to 2.10) or v2 (after), not %q", f.torch)
	case toFolder && f.output == "":
		return errors.New("-o needs a folder")
	case toFolder && f.inPlace:
		return errors.New("-o and --inplace exclude each other")
	case (f.check || f.diff) && (toFolder || f.inPlace):
		return errors.New("--check and --diff write nothing, so they do not go with -o or --inplace")
	case slices.Contains(paths, "-") && (len(paths) > 1 || toFolder || f.inPlace || f.options.Follow):
		return errors.New(`"-" reads one source from standard input, and goes with no other path, -o, --inplace or --follow`)
	}
	if info, err := os.Stat(f.output); toFolder && (err == nil && !info.IsDir() || err != nil && (hipify.IsSource(f.output) || f.output == "-")) {
		return fmt.Errorf("-o takes a folder, not the file %s; one source goes to standard output without it", f.output)
	}
	return checkFolders(f.options.IncludeDirs)
}

func checkFolders(includeDirs []string) error {
	for _, dir := range includeDirs {
		if info, err := os.Stat(dir); err != nil || !info.IsDir() {
			return fmt.Errorf("-I %s: no such folder", dir)
		}
	}
	return nil
}

func (f *hipifyFlags) completeOptions() (err error) {
	if f.options.CUDAArch, err = hipify.ParseCUDAArch(f.cudaArch); err != nil {
		return fmt.Errorf("--cuda-arch: %w", err)
	}
	f.options.KeepROCmArms = !f.rocmArms
	f.options.KeepNames = f.options.KeepNames || f.output == ""
	switch f.torch {
	case "v1":
		f.options.Torch = func() hipify.Convention { return hipify.TorchV1 }
	case "":
		f.options.Torch = func() hipify.Convention { return hipify.ConventionOf(installedTorchVersion()) }
	}
	f.options.Map = map[string]string{}
	for _, path := range f.maps {
		data, err := readSource(path)
		if err != nil {
			return fmt.Errorf("--map: %w", err)
		}
		pairs, err := hipify.ParseMap(data)
		if err != nil {
			return fmt.Errorf("--map %s: %w", path, err)
		}
		for from, to := range pairs {
			f.options.Map[from] = to
		}
	}
	return nil
}

// installedTorchVersion returns "" if there is no PyTorch. Starting Python takes longer than translating
// most trees, so a virtual environment's own record is tried first.
func installedTorchVersion() string {
	host := new(toolchain.Host)
	prefix := host.Getenv("VIRTUAL_ENV")
	if python := host.LookPath("python3"); prefix == "" && python != "" {
		prefix = filepath.Dir(filepath.Dir(python))
	}
	if _, err := os.Stat(filepath.Join(prefix, "pyvenv.cfg")); err == nil && prefix != "" && host.Getenv("PYTHONPATH") == "" {
		if records, _ := fs.Glob(os.DirFS(prefix), "lib/python3*/site-packages/torch-[0-9]*.dist-info"); len(records) == 1 {
			return strings.TrimPrefix(filepath.Base(records[0]), "torch-")
		}
	}
	if torch, err := host.Torch(); err == nil {
		return torch.Version
	}
	return ""
}

func readSource(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := hipify.Read(file)
	if err != nil && !strings.Contains(err.Error(), path) {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return data, err
}

func (f *hipifyFlags) run(cmd *cobra.Command, paths []string) error {
	debug.SetGCPercent(400) // most of what is allocated is tokens, which live to the end
	if err := f.validate(cmd, paths); err != nil {
		return err
	}
	if err := f.completeOptions(); err != nil {
		return err
	}
	printsText := f.output == "" && !f.inPlace && !f.diff && !f.check
	plan, err := f.translate(cmd.InOrStdin(), paths, printsText)
	if err != nil {
		return err
	}

	stdout, stderr := bufio.NewWriter(cmd.OutOrStdout()), bufio.NewWriter(cmd.ErrOrStderr())
	defer stderr.Flush()
	findings, summary := plan.Findings, ""
	switch files, written := counted(len(plan.Files), "file"), 0; {
	case printsText:
		_, err = stdout.Write(plan.Files[0].Text)
	case f.diff:
		err = writeHipifyDiff(stdout, plan)
	case f.check:
		summary = files + " checked"
	case f.inPlace:
		written, err = plan.WriteInPlace()
		summary = fmt.Sprintf("%s, %d changed in place", files, written)
	default:
		written, err = plan.Write(f.output)
		summary = fmt.Sprintf("%s, %d written to %s", files, written, f.output)
	}
	if err != nil {
		return err
	}

	// Findings take standard output when they are the result, and it is free.
	report := stderr
	if !printsText && !f.diff && (f.check || f.format != "text") {
		report = stdout
	}
	if report != stderr || f.format == "text" { // or they would spoil the JSON
		for _, assumption := range plan.Assumptions {
			fmt.Fprintln(stderr, "note:", assumption)
		}
		for _, function := range plan.Native {
			fmt.Fprintln(stderr, function)
		}
	}
	if err := errors.Join(writeFindings(report, f.format, findings), stdout.Flush()); err != nil {
		return err
	}
	if summary != "" && f.format == "text" {
		fmt.Fprintf(stderr, "%s, %s\n", summary, counted(len(findings), "finding"))
	}
	if f.check && len(findings) > 0 {
		return errFound
	}
	return nil
}

func (f *hipifyFlags) translate(stdin io.Reader, paths []string, printsText bool) (*hipify.Plan, error) {
	name := paths[0]
	var data []byte
	var err error
	switch info, statErr := os.Stat(name); {
	case name == "-":
		name = "stdin.cu"
		data, err = hipify.Read(stdin)
	case !printsText:
		return hipify.Tree(paths, f.options)
	case statErr == nil && (info.IsDir() || len(paths) > 1 || f.options.Follow):
		err = errors.New("only one file can go to standard output; add -o DIR, --inplace, --diff or --check")
	default:
		data, err = readSource(name)
	}
	if err != nil {
		return nil, err
	}
	return hipify.File(name, data, f.options)
}

func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

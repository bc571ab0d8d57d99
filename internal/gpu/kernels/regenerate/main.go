// Command regenerate compiles the kernels for every target with gpuext, and records the
// hashes of source and images in images/SHA256SUMS. It runs in the kernels' folder.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2/maybe"

	"github.com/gornnt/rnnt/internal/gpu/kernels"
)

type vendor struct {
	name, image, compiler string
	targets, flags        []string
}

var vendors = []vendor{
	// nvcc would compress each target on its own, and so hide from zstd what they share.
	{"cuda", "cuda.fatbin.zst", filepath.Join(os.Getenv("GORNNT_TOOLS"), "cuda", "bin", "nvcc"), kernels.CUDATargets, []string{"--device-flag=-no-compress"}},
	{"rocm", "rocm.hipfb.zst", "clang++-22", kernels.ROCmTargets, []string{"--device-flag=-Werror=comma"}},
}

const committed, compressor = "images", "zstd"

func main() {
	log.SetFlags(0)
	log.SetPrefix("regenerate: ")
	out := flag.String("o", committed, "the `folder` to write")
	only := flag.String("vendor", "", "build for one `vendor`, cuda or rocm")
	targets := flag.String("targets", "", "build only this `list` of targets, such as sm_90,gfx942, for comparison; needs -o")
	flag.Parse()
	chosen, err := choose(*only, *targets)
	switch {
	case err != nil:
	case flag.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case *targets != "" && sameFolder(*out, committed):
		err = errors.New("-targets would leave the committed images incomplete: give another folder with -o")
	default:
		err = regenerate(*out, chosen, *targets == "")
	}
	if err != nil {
		log.Fatal(err)
	}
}

func sameFolder(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// choose narrows the vendors and their targets by the flags that are not empty.
func choose(only, list string) (chosen []vendor, err error) {
	wanted := strings.FieldsFunc(list, func(r rune) bool { return r == ',' })
	var known []string
	for _, v := range vendors {
		if only != "" && only != v.name {
			continue
		}
		if known = append(known, v.targets...); list != "" {
			v.targets = slices.DeleteFunc(slices.Clone(v.targets), func(target string) bool { return !slices.Contains(wanted, target) })
		}
		if len(v.targets) > 0 {
			chosen = append(chosen, v)
		}
	}
	if known == nil {
		return nil, fmt.Errorf("unknown vendor %q: choose cuda or rocm", only)
	}
	for _, target := range wanted {
		if !slices.Contains(known, target) {
			return nil, fmt.Errorf("unknown target %q: choose from %s", target, strings.Join(known, ", "))
		}
	}
	return chosen, nil
}

// regenerate compiles a copy of the source that this program was built with, so that an edit meanwhile
// cannot be recorded as compiled. It writes nothing until every image is built.
func regenerate(out string, chosen []vendor, record bool) error {
	programs := []string{compressor}
	for _, v := range chosen {
		programs = append(programs, v.compiler)
	}
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("run scripts/setup and source scripts/env.sh first: %w", err)
		}
	}
	temp, err := os.MkdirTemp("", "kernels")
	if err != nil {
		return err
	}
	defer os.RemoveAll(temp)
	source, gpuext := filepath.Join(temp, "source"), filepath.Join(temp, "gpuext")
	if err := errors.Join(os.CopyFS(source, kernels.Source), os.MkdirAll(out, 0o755)); err != nil {
		return err
	}
	if err := run("", "go", "build", "-o", gpuext, "github.com/gornnt/rnnt/cmd/gpuext"); err != nil {
		return err
	}
	images := map[string][]byte{}
	for _, v := range chosen {
		image := filepath.Join(temp, strings.TrimSuffix(v.image, ".zst"))
		args := []string{"build", "kernels.cu", "--device-only", "--backend", v.name, "--compiler", v.compiler, "--arch", archList(v.targets), "-o", image}
		err := run(source, gpuext, append(args, v.flags...)...)
		if err == nil {
			images[v.image], err = compress(image)
		}
		if err != nil {
			return fmt.Errorf("building %s: %w", v.image, err)
		}
	}
	for name, data := range images {
		if err := maybe.WriteFile(filepath.Join(out, name), data, 0o644); err != nil {
			return err
		}
	}
	if !record {
		return nil
	}
	return writeSums(out, kernels.Source, images)
}

// compress uses the reference encoder, whose images are a sixth smaller than those of Go's. The wheel holds each image twice.
func compress(path string) ([]byte, error) {
	cmd := exec.Command(compressor, "-19", "--single-thread", "--stdout", path)
	cmd.Stderr = os.Stderr
	return cmd.Output()
}

// archList spells targets as gpuext takes them: sm_90a is 9.0a, and compute_75 is 7.5+PTX.
func archList(targets []string) string {
	archs := slices.Clone(targets)
	for i, target := range targets {
		if kind, number, isNVIDIA := strings.Cut(target, "_"); isNVIDIA {
			minor := len(strings.TrimSuffix(number, "a")) - 1
			archs[i] = number[:minor] + "." + number[minor:]
			if kind == "compute" {
				archs[i] += "+PTX"
			}
		}
	}
	return strings.Join(archs, ",")
}

func run(dir, program string, args ...string) error {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, os.Stdout, os.Stderr
	return cmd.Run()
}

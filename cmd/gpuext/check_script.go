package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gornnt/rnnt/internal/gpuext/build"
)

const setupScript = "setup.py"

// scriptSpecs runs a setup script in a copy of its project, under scratch, and returns the extensions that it would build.
func (c *checkFlags) scriptSpecs(ctx context.Context, cmd *cobra.Command, script, scratch string) ([]build.Spec, error) {
	if _, err := os.Stat(script); err != nil {
		return nil, err
	}
	if err := runUnedited(ctx, cmd, &c.host, scratch, "check", script); errors.As(err, new(*exec.ExitError)) {
		return nil, fmt.Errorf("the sources and flags could not be read from %s", script)
	} else if err != nil {
		return nil, err
	}
	var described struct {
		Dir        string
		Extensions []struct {
			Arguments []string // as for gpuext build
			Settings  string   // a gpuext.toml
		}
	}
	text, err := os.ReadFile(filepath.Join(scratch, "extensions.json"))
	if err := errors.Join(err, json.Unmarshal(text, &described)); err != nil {
		return nil, err
	}
	var specs []build.Spec
	for _, extension := range described.Extensions {
		spec, err := build.Read(strings.NewReader(extension.Settings), filepath.Join(described.Dir, filepath.Base(script)))
		if err != nil {
			return nil, err
		}
		var own build.Spec
		parser := &cobra.Command{}
		addBuildFlags(parser, &own)
		if err := parser.ParseFlags(extension.Arguments); err != nil {
			return nil, err
		}
		own.Sources = parser.Flags().Args()
		spec.Add(own.Inputs)
		spec.Module, spec.Torch = own.Module, own.Torch
		if spec, err = overlay(cmd, spec, c.given); err != nil {
			return nil, err
		}
		specs = append(specs, spec)
	}
	if len(specs) == 0 {
		return nil, fmt.Errorf("%s builds no PyTorch or GPU extension, for ROCm or for CUDA: see whether it has a switch for them, or name the sources", script)
	}
	return specs, nil
}

// outOfCopy returns the user's own name for a file that may be in the copy of a project.
func outOfCopy(path, scratch string) string {
	real, ok := strings.CutPrefix(path, filepath.Join(scratch, "tree"))
	if !ok {
		return path
	}
	here, _ := os.Getwd()
	here, _ = filepath.EvalSymlinks(here)
	if relative, err := filepath.Rel(here, real); err == nil {
		return relative
	}
	return real
}

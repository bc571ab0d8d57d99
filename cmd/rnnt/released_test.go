package main

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gornnt/rnnt/internal/testtool/flagtest"
)

func TestTheReleasedFlagsRemain(t *testing.T) {
	flagtest.Keeps(t, newRoot(io.Discard, io.Discard), "testdata/released/flags.txt")
}

// Each release read its batch, and wrote the other files with "rnnt loss batch.safetensors --grads FILE".
// The logits of 0.2.0's batch are packed.
func TestTheReleasesTensorFilesStillRead(t *testing.T) {
	for _, release := range []string{"0.1.0", "0.2.0"} {
		t.Run(release, func(t *testing.T) { checkReleasedFiles(t, "testdata/released/"+release+"/") })
	}
}

func checkReleasedFiles(t *testing.T, folder string) {
	for _, name := range []string{"grads.safetensors", "grads.npz", "grads.npy"} {
		path := filepath.Join(t.TempDir(), name)
		succeed(t, "loss", folder+"batch.safetensors", "--grads", path)
		if name == "grads.npy" { // which the command only writes: a script finds the same header and size
			then, now := ok(os.ReadFile(folder+name)), ok(os.ReadFile(path))
			if header := slices.Index(then, '\n') + 1; len(now) != len(then) || !slices.Equal(now[:header], then[:header]) {
				t.Errorf("%s starts with %q, not %q", name, now[:header], then[:header])
			}
			continue
		}
		then, now := open(folder+name), open(path)
		for _, tensor := range []string{"grads", "costs"} {
			a, b := ok(then.Tensor(tensor)), ok(now.Tensor(tensor))
			if a.DType != b.DType || !slices.Equal(a.Shape, b.Shape) {
				t.Errorf("%s: %s was %s %v, and is %s %v", name, tensor, a.DType, a.Shape, b.DType, b.Shape)
			}
			near(t, name+": "+tensor, values(now, tensor), values(then, tensor), 1e-6)
		}
	}
}

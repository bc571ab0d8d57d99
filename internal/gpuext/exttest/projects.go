package exttest

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// A Project is a real extension from PyPI, with the include folder and the flags that its build passes on ROCm.
type Project struct{ Name, Include, Flags string }

const (
	halfConversions = "-U__HIP_NO_HALF_CONVERSIONS__"
	halfOperators   = "-U__HIP_NO_HALF_OPERATORS__ " + halfConversions
)

// Projects are those that the translator is tried on.
var Projects = []Project{
	{"warp-rnnt", ".", ""},
	{"spatial-correlation-sampler", ".", "-DUSE_CUDA"},
	{"torch-spline-conv", "csrc", halfConversions},
	{"torch-sparse", "csrc", halfConversions},
	{"gsplat", "gsplat/cuda/csrc/third_party/glm", halfConversions},
	{"nerfacc", "nerfacc/cuda/csrc/include", halfConversions},
	{"torchsort", ".", ""},
	{"fast-rnnt", ".", ""},
	{"torch-scatter", "csrc", halfConversions},
	{"torch-cluster", "csrc", halfConversions},
	{"causal-conv1d", "csrc", halfOperators},
	{"mamba-ssm", "csrc/selective_scan", halfOperators},
}

// Copy returns a scratch copy of the project.
func (p Project) Copy(t testing.TB) string {
	dir := t.TempDir()
	Must(t, os.CopyFS(dir, os.DirFS(Installed(t, "hipify/extensions/"+p.Name))))
	return dir
}

// A PeerResult says where PyTorch's hipify put each source, and how much CPU time it took.
type PeerResult struct {
	Files   map[string]string
	Seconds float64 // of translation alone
	Process float64 // with the start of Python and the import of hipify, though not of PyTorch
}

// RunPeer translates a folder with the hipify of a PyTorch of the convention v1 or v2, which writes beside the sources.
// The caller is a test of one of the packages beside this one.
func RunPeer(t testing.TB, convention, mode, dir string, includeDirs ...string) (result PeerResult) {
	torch := map[string]string{"v1": "hipify/torch-v1/torch", "v2": "venv/lib/python3*/site-packages/torch"}[convention]
	cmd := exec.Command(Python(t), append([]string{"../hipify/peer/torch_hipify.py", Installed(t, torch), mode, dir}, includeDirs...)...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("PyTorch's hipify: %v\n%s", err, &stderr)
	}
	Must(t, json.Unmarshal(out, &result))
	result.Process = CPUSeconds(cmd)
	return result
}

// CPUSeconds returns the time that a command has run, on all its threads and in the kernel.
func CPUSeconds(cmd *exec.Cmd) float64 {
	return (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds()
}

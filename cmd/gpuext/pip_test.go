package main

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

// A setup script as projects have them. It builds its kernel only if it finds CUDA, asks nvcc for its version,
// writes into its own tree, takes a source from outside that, and has a command of its own.
const cudaOnlyScript = `
import pathlib, shutil, subprocess, torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

class Build(BuildExtension):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

pathlib.Path("version.h").write_text("#define GENERATED 2")
extension = CppExtension("m", ["m.cpp"], define_macros=[("ANSWER", "0")])
if torch.cuda.is_available() and CUDA_HOME and shutil.which("nvcc"):
    assert b"release 1" in subprocess.check_output([CUDA_HOME + "/bin/nvcc", "-V"])
    extension = CUDAExtension("m", ["m.cpp", "../kernels/k.cu"], include_dirs=[pathlib.Path(__file__).parent.resolve()], define_macros=[("ANSWER", "answer()")],
                              extra_compile_args={"cxx": ["-O0"], "nvcc": ["-DFROM_FLAG=8", "-gencode=arch=compute_%d%d,code=sm_80" % torch.cuda.get_device_capability()]})
setup(name="demo", version="1", py_modules=[], ext_modules=[extension], cmdclass={"build_ext": Build.with_options(use_ninja=False, parallel=True)})
`

func uneditedProject(t *testing.T) (root string) {
	root = filepath.Join(t.TempDir(), "a project")
	et.WriteFiles(t, root, "binding/setup.py", cudaOnlyScript, "binding/m.cpp", et.Extension("m", "int answer();", "ANSWER"),
		"binding/build/lib.linux-x86_64-cpython-311/stale.so", "",
		"kernels/k.cu", "#include <cuda_runtime.h>\n#include \"version.h\"\n__global__ void k() {}\nint answer() { return warpSize + FROM_FLAG + GENERATED; }")
	return root
}

// rocmTorch puts a PyTorch first on the path that has only what setup scripts use, and says that it was built for the ROCm here.
func rocmTorch(t *testing.T) {
	site, home := t.TempDir(), filepath.Dir(filepath.Dir(et.Program(t, "hipcc")))
	et.WriteFiles(t, site+"/torch", "__init__.py", "from . import version, cuda\nfrom .backends import cuda as _", "cuda.py", "def is_available(): return False",
		"backends/cuda.py", "", "version.py", "__version__ = '2.11.0'\ncuda = None\nhip = '5.2.0'", "utils/cpp_extension.py", `
from setuptools import Extension
COMMON_NVCC_FLAGS = []
COMMON_HIP_FLAGS = ["-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1"]
COMMON_HIPCC_FLAGS = []
CUDA_HOME, ROCM_HOME = None, "/usr"
def CppExtension(*args, **kwargs): return Extension(*args, libraries=["torch"], **kwargs)`)
	for name := range strings.FieldsSeq("c10 c10_hip torch torch_cpu torch_hip torch_python") {
		et.Write(t, site+"/torch/lib/lib"+name+".so", "/* an empty linker script */")
	}
	t.Setenv("PYTHONPATH", site+":"+os.Getenv("PYTHONPATH"))
	t.Setenv("ROCM_HOME", home)
	t.Setenv("PYTORCH_ROCM_ARCH", "gfx90a")
}

func TestPipBuildsAnUneditedProjectForAMD(t *testing.T) {
	commands := snippets(t, "pip.md", "sh")[0]
	activateTorch(t)
	rocmTorch(t)
	root, out, scratch := uneditedProject(t), t.TempDir(), t.TempDir()
	t.Setenv("GPUEXT", "gpuext") // the test's own program is gpuext only under that name
	t.Setenv("PIP_NO_INDEX", "1")
	t.Setenv("PIP_TARGET", out+"/site")
	t.Setenv("TMPDIR", scratch)
	before := et.Files(t, root)
	commands = strings.NewReplacer("-w dist", "-w "+out, ";gfx1100", "").Replace(commands) // Debian's hipcc predates that card
	wantPhrases(t, et.Run(t, root+"/binding", "bash", "-euc", commands), "demo-1-cp3", "told that this machine has CUDA", "Successfully installed demo-1")
	wantPhrases(t, et.Run(t, out+"/site", "python", "-c", "import m; print('answer', m.answer)"), "answer 42")
	if left, _ := filepath.Glob(scratch + "/gpuext*"); !reflect.DeepEqual(et.Files(t, root), before) || len(left) > 0 {
		t.Errorf("the project has changed, or %v is left", left)
	}
	if _, err := os.Stat(out + "/site/stale.so"); err == nil {
		t.Error("an earlier build's file was installed")
	}

	et.Write(t, root+"/kernels/k.cu", string(et.Read(t, "../../"+openCases+"/empty_kernel.cu")))
	t.Chdir(root)
	expectRun(t, exitFound, "GPUEXT_ALLOW=arch-guard", "pip", "wheel", "-w", out, "./binding")
}

func TestCheckTakesASetupScript(t *testing.T) {
	root := uneditedProject(t)
	withoutROCm(t, root+"/binding")
	rocmTorch(t)
	et.Write(t, root+"/kernels/k.cu", "#include \"version.h\"\nstatic_assert(FROM_FLAG + GENERATED + MORE == 11);\nint i = unknown;")
	before := et.Files(t, root)
	buildSays(t, "check -D MORE=1", exitFound, "../kernels/k.cu:3:9: use of undeclared identifier 'unknown'", "compiled 1 of 2 sources for gfx90a, 1 finding")
	if !reflect.DeepEqual(et.Files(t, root), before) {
		t.Error("the project has changed")
	}
	buildSays(t, "check .", exitFound, "'gpuext check setup.py'")
	et.Write(t, "setup.py", "raise ValueError('no README')")
	buildSays(t, "check setup.py", exitError, "ValueError: no README")
	et.Write(t, "setup.py", "import setuptools\nsetuptools.setup(name='x', py_modules=[])")
	buildSays(t, "check setup.py", exitError, "builds no PyTorch or GPU extension")
}

func TestPipRefusals(t *testing.T) {
	activateTorch(t)
	buildSays(t, "pip", exitError, "wheel or install")
	buildSays(t, "pip download x", exitError, "wheel or install")
	t.Setenv("PYTHONPATH", "")
	buildSays(t, "pip wheel .", exitFound, "has no gpuext package")
}

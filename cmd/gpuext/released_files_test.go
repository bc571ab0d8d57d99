package main

import (
	"os"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

// The files under testdata/released are as users of a release wrote them. Never edit them to pass a test.

func TestReleasedSettingsKeepTheirMeaning(t *testing.T) {
	et.Program(t, "c++")
	et.Program(t, "python3")
	t.Chdir(copyFolder(t, "cmd/gpuext/testdata/released", "project"))
	et.WriteFiles(t, ".", "src/a.cpp", "", "src/deep/k.cu", "", "cuda/only.cu", "", "rocm/only.hip", "", "cpu/only.cpp", "",
		"cuda/bin/nvcc", "#!/bin/sh\necho release 12.4\n", "rocm/bin/hipcc", "", "rocm/include/hip/hip_version.h", "")
	for backend, phrases := range map[string][]string{
		"cuda": {"cuda/bin/nvcc", "src/deep/k.cu", "code=sm_80", "code=compute_90", "-lineinfo -DDEVICE_CUDA"},
		"rocm": {"rocm/bin/hipcc", "src/deep/k.cu", "--offload-arch=gfx90a --offload-arch=gfx942", "-gline-tables-only -DDEVICE_ROCM"},
		"cpu":  {"k.cu is left out"},
	} {
		line := "build -n"
		if backend != "rocm" { // the file's own choice
			line += " --backend " + backend
		}
		upper := strings.ToUpper(backend)
		buildSays(t, line, exitOK, append(phrases, "src/a.cpp", backend+"/only.", "-Iinclude ", " -I"+backend+" ", "-DALL=1 -DFOR_"+upper,
			"-Wall -DHOST_"+upper, "-fopenmp", "-Llib -L"+backend+"/lib", "-lall -lfor_"+backend,
			"-Wl,--as-needed -Wl,--defsym="+backend, "python-symbols", "cp work/objects/linked.so out/_C.so")...)
	}
	et.Must(t, os.Remove("names.map"))
	buildSays(t, "build -n", exitError, "--map names.map")

	settings := string(et.Read(t, "gpuext.toml"))
	et.Write(t, "gpuext.toml", strings.Replace(settings, "device_only = false", "device_only = true", 1))
	buildSays(t, "build -n", exitError, "a device-only image has no host code")
	et.Write(t, "gpuext.toml", strings.Replace(settings, "torch = false", "torch = true", 1))
	et.WriteFiles(t, ".", "python", `#!/bin/sh`+"\necho '{\"executable\": \"bare\"}'\n")
	buildSays(t, "build -n --python ./python", exitError, "bare has no PyTorch")
}

func TestTheSecondReleasesSettingsKeepTheirMeaning(t *testing.T) {
	et.Program(t, "c++")
	t.Setenv("GPUEXT_ALLOW", "")
	t.Chdir(copyFolder(t, "cmd/gpuext/testdata/released/0.2.0", "project"))
	et.WriteFiles(t, ".", "k.cu", "__global__ void k(int *x) {\n#if __CUDA_ARCH__ >= 800\nasm(\"exit;\");\n#endif\n}\n"+
		"__global__ void wide(int *x) { *x = warpSize; }\n",
		"cuda/bin/nvcc", "#!/bin/sh\necho release 12.4\n", "rocm/bin/hipcc", "#!/bin/sh\necho the compiler ran; exit 1\n",
		"rocm/include/hip/hip_version.h", "")
	buildSays(t, "build -n --backend cuda", exitOK, "-dlink", "-lfor_all -lfor_cuda")
	buildSays(t, "build --backend rocm", exitFound, "[arch-guard]", "wide follows the wave's width", "the compiler ran")

	et.Write(t, "gpuext.toml", strings.Replace(string(et.Read(t, "gpuext.toml")), `"arch-guard"`, "", 1))
	buildSays(t, "build --backend rocm", exitFound, "--allow arch-guard")
}

func TestReleasedMapsKeepTheirMeaning(t *testing.T) {
	source := t.TempDir() + "/a.cpp"
	et.Write(t, source, "#include <mma.h>\n__nanosleep cudaFree a::b d g cudaMalloc\n")
	for _, name := range []string{"names.map", "names.json"} {
		expectRun(t, exitOK, "#include <rocwmma/rocwmma.hpp>\nmy::sleep cudaFree c e::f h hipMalloc\n", "hipify", source, "--map", "testdata/released/"+name)
	}
}

// Calls that the first release took must still bind. Parameters may be added, with defaults.
func TestReleasedPythonSignatures(t *testing.T) {
	activateTorch(t)
	wantPhrases(t, et.Run(t, t.TempDir(), "python", "-c", `
import inspect, gpuext, setuptools
from setuptools.command.build_ext import build_ext

assert {"BuildExtension", "TorchExtension"} <= set(gpuext.__all__)
assert issubclass(gpuext.BuildExtension, build_ext) and gpuext.BuildExtension.no_python_abi_suffix is False
options = inspect.signature(gpuext.BuildExtension.with_options).parameters
assert (options["no_python_abi_suffix"].default, options["use_ninja"].default) == (False, True)
command = gpuext.BuildExtension.with_options(no_python_abi_suffix=True, use_ninja=False)
assert issubclass(command, gpuext.BuildExtension) and command.no_python_abi_suffix
assert list(inspect.signature(command.build_extension).parameters) == ["self", "ext"]
assert list(inspect.signature(command.get_ext_filename).parameters) == ["self", "fullname"]

# TorchExtension takes what Extension does, by position too.
names = """include_dirs define_macros undef_macros library_dirs libraries runtime_library_dirs extra_objects
extra_compile_args extra_link_args export_symbols swig_opts depends language optional""".split()
values = {name: [name] for name in names}
for extension in (gpuext.TorchExtension("a.b", ["c.cu"], *values.values(), py_limited_api=True),
                  gpuext.TorchExtension(name="a.b", sources=["c.cu"], py_limited_api=True, **values)):
    assert isinstance(extension, setuptools.Extension)
    assert (extension.name, extension.sources, extension.py_limited_api) == ("a.b", ["c.cu"], True)
    assert {name: getattr(extension, name) for name in names} == values
print("all hold")`), "all hold")
}

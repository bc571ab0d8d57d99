package wheel

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
)

func metadata(name string, requires ...string) string {
	text := "Metadata-Version: 2.1\nName: " + name + "\nVersion: 1.0\n"
	for _, line := range requires {
		text += "Requires-Dist: " + line + "\n"
	}
	return text
}

func (f fixture) require(lines ...string) {
	f.write("w/demo-1.0.dist-info/METADATA", metadata("demo", lines...))
}

const cublas = "n/nvidia/cu13/lib/libcublas.so.13"

// environment fills "n" as pip would with a CUDA build of PyTorch, whose import loads libgomp and cuBLAS.
func environment(t *testing.T) fixture {
	f := newFixture(t)
	f.lib(cublas, defineB, "")
	f.lib("n/torch/lib/libgomp.so.1", defineA, "")
	f.lib("n/torch/lib/libc10.so", "int c(void) { return 42; }", "")
	f.lib("n/torch/lib/libtorch_global_deps.so", "", "n/torch/lib/libgomp.so.1 n/torch/lib/libc10.so "+cublas+rpath+"$ORIGIN:$ORIGIN/../../nvidia/cu13/lib")
	f.write("n/torch/__init__.py", here+"ctypes.CDLL(here + '/lib/libtorch_global_deps.so', ctypes.RTLD_GLOBAL)")
	f.write("n/helper/__init__.py", "import torch")
	record := func(name, dir string, requires ...string) {
		var rows string
		for _, file := range slices.Sorted(maps.Keys(et.Files(t, f.dir+"/n/"+dir))) {
			rows += fmt.Sprintf("%s/%s,,\n", dir, file)
		}
		et.WriteFiles(t, f.dir+"/n/"+name+"-1.0.dist-info", "RECORD", rows, "METADATA", metadata(name, requires...))
	}
	record("nvidia_cublas", "nvidia")
	record("torch", "torch", `CUDA.Toolkit[cufft, cublas]==13.0; platform_system == "Linux"`)
	f.write("n/cuda_toolkit-1.0.dist-info/METADATA", metadata("cuda-toolkit", `nvidia-cublas; extra == "cublas"`))
	return f
}

func TestPathFilesOfAnEnvironment(t *testing.T) {
	shared := environment(t).dir + "/n"
	for pth, found := range map[string]bool{
		shared + "\n": true, "# a comment\r\n../../../../link\r\n": true, "import site; site.addsitedir('" + shared + "')": true,
		".\nmissing\nimport os\n": false, "": false,
	} {
		f := newFixture(t)
		et.Must(t, errors.Join(os.Symlink(shared, f.dir+"/n"), os.Symlink(shared, f.dir+"/link")))
		f.write("env/lib/python3.11/site-packages/more.pth", pth)
		f.ext("a", "n/torch/lib/libgomp.so.1")
		f.write("w/demo/__init__.py", "import torch\n"+importExt)
		f.require("torch")
		report := mustAudit(t, f.pack(demoWheel), Options{With: []string{f.dir + "/env"}})
		if says := strings.Contains(strings.Join(report.Warnings, ""), "found no torch in "+f.dir+"/env"); report.Loads != found || says == found {
			t.Errorf("with %q, it loads: %v; warnings: %q", pth, report.Loads, report.Warnings)
		}
	}
}

func TestWhatCountsInAnEnvironment(t *testing.T) {
	shared := environment(t).dir + "/n"
	clean := et.CleanMachine(t)
	needsGomp := func(f fixture) { f.ext("a", "n/torch/lib/libgomp.so.1") }
	needsCublas := func(f fixture) { f.ext("b", cublas) }
	reachesCublas := func(f fixture) { f.ext("b", cublas+rpath+"$ORIGIN/../nvidia/cu13/lib") }
	bundlesGomp := func(f fixture) {
		f.lib("w/demo.libs/libgomp-e985bcbb.so.1", defineA, "")
		f.ext("a", "w/demo.libs/libgomp-e985bcbb.so.1"+rpath+"$ORIGIN/../demo.libs")
		f.write("w/demo/contrib/torch_utils.py", "import torch")
	}
	const noGomp, noCublas = "missing-library libgomp.so.1", "missing-library libcublas.so.13"
	const twoRuntimes = "two-runtimes demo.libs/libgomp-e985bcbb.so.1"
	for name, tc := range map[string]struct {
		build          func(fixture)
		init, requires string
		faults, says   string
		alone          bool // pip would install nothing beside it
	}{
		"its own OpenMP":                 {build: bundlesGomp, init: "def to_torch():\n  import torch", alone: true},
		"torch if it is there":           {build: bundlesGomp, init: "try: import torch\nexcept ImportError: pass", requires: `torch; extra == "ml"`, alone: true},
		"torch required":                 {build: bundlesGomp, requires: "torch>=2", faults: twoRuntimes},
		"torch imported":                 {build: bundlesGomp, init: "import torch", faults: twoRuntimes},
		"torch imported by a neighbour":  {build: bundlesGomp, init: "import helper", faults: twoRuntimes},
		"no OpenMP":                      {build: needsGomp, faults: noGomp, says: "Bundle it", alone: true},
		"OpenMP only if torch is there":  {build: needsGomp, init: "try: import torch\nexcept ImportError: pass", faults: noGomp, alone: true},
		"the OpenMP of torch":            {build: needsGomp, init: "import torch"},
		"a bare import of nvidia":        {build: needsCublas, init: "import nvidia", faults: noCublas, says: "No import loads it"},
		"the same with torch required":   {build: needsCublas, init: "import nvidia", requires: "torch", faults: noCublas, says: "`import torch` loads it"},
		"cuBLAS opened first":            {build: needsCublas, init: "import ctypes, nvidia\nctypes.CDLL(nvidia.__path__[0] + '/cu13/lib/libcublas.so.13')"},
		"a run path to a stranger":       {build: reachesCublas, faults: noCublas, says: "has it in nvidia-cublas", alone: true},
		"a run path to a requirement":    {build: reachesCublas, requires: "NVIDIA_cuBLAS (>=13)"},
		"one to a requirement of theirs": {build: reachesCublas, requires: "torch"},
		"one to an extra not asked for":  {build: reachesCublas, requires: "cuda-toolkit", faults: noCublas, alone: true},
		"torch linked and not imported":  {build: func(f fixture) { f.ext("c", "n/torch/lib/libc10.so") }, faults: "missing-library libc10.so"},
	} {
		t.Run(strings.ReplaceAll(name, " ", "_"), func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			et.Must(t, os.Symlink(shared, f.dir+"/n"))
			tc.build(f)
			f.write("w/demo/__init__.py", tc.init+"\n"+importExt)
			f.require(tc.requires)
			path := f.pack(demoWheel)
			report := mustAudit(t, path, Options{With: []string{shared}})
			wantFaults(t, report, tc.faults, tc.says)
			site := et.Unpack(t, path)
			if !tc.alone {
				linkPackages(t, site, []string{shared})
			}
			if out, imports := importWithoutSite(t, site, clean); imports != report.Loads {
				t.Errorf("the audit says %v, and Python %v: %s", report.Loads, imports, out)
			}
		})
	}
}

// importWithoutSite imports demo from a folder, with none of the tests' own packages in reach.
func importWithoutSite(t *testing.T, site, env string) (string, bool) {
	const code = "import sys; sys.path = [p for p in sys.path if 'site-packages' not in p]; import demo"
	return et.Try(et.Python(t), code, env, "PYTHONPATH="+site)
}

func TestRepairLeansOnlyOnWhatCounts(t *testing.T) {
	f := environment(t)
	f.lib("opt/libgomp.so.1", defineA, "")
	f.ext("a", "opt/libgomp.so.1")
	f.write("w/demo/__init__.py", importExt)
	opts := RepairOptions{Options: Options{With: []string{f.dir + "/n"}}, LibraryPath: new(f.dir + "/opt")}
	result := mustRepair(t, f.pack(demoWheel), opts)
	if out, imports := importWithoutSite(t, et.Unpack(t, result.Output), et.CleanMachine(t)); !imports || strings.Contains(textOf(result), "torch") {
		t.Errorf("%s\n%s", out, textOf(result))
	}
	f.require("torch")
	if text := textOf(mustRepair(t, f.pack(demoWheel), opts)); !strings.Contains(text, "used torch/lib/libgomp.so.1") || strings.Contains(text, "bundled") {
		t.Error(text)
	}
}

func TestAFolderOfWheelsIsAnEnvironment(t *testing.T) {
	f := environment(t)
	f.ext("a", "n/torch/lib/libgomp.so.1"+rpath+"$ORIGIN/../torch/lib")
	files := et.Files(t, f.dir+"/n")
	maps.DeleteFunc(files, func(name string, _ []byte) bool { return !strings.HasPrefix(name, "torch/") })
	torch := et.Pack(t, "torch-1.0-cp39-abi3-linux_x86_64.whl", files)
	wantFaults(t, mustAudit(t, f.pack(demoWheel), Options{With: []string{torch}}), "")
	folder := Options{With: []string{torch[:strings.LastIndexByte(torch, '/')]}}
	wantFaults(t, mustAudit(t, f.pack(demoWheel), folder), "missing-library libgomp.so.1")
	f.require("torch")
	wantFaults(t, mustAudit(t, f.pack(demoWheel), folder), "")
}

func TestStableABI(t *testing.T) {
	f := newFixture(t)
	for symbol, says := range map[string]string{
		"PyList_Size": "", "_Py_Dealloc": "", "PyCode_NewEmpty": "with PyCode_NewEmpty;", "_PyObject_GetDictPtr": "with _PyObject_GetDictPtr;",
		"PyUnicode_AsUTF8AndSize": "(stable from 3.10)",
	} {
		f.ext(symbol, "")
		report := mustAudit(t, f.pack(demoWheel), Options{})
		if wantFaults(t, report, "", says); strings.Contains(textOf(report), "leaves the stable ABI") != (says != "") {
			t.Errorf("%s:\n%s", symbol, textOf(report))
		}
	}
	if text := textOf(mustAudit(t, f.pack("demo-1.0-cp39-cp39-linux_x86_64.whl"), Options{})); strings.Contains(text, "stable ABI") {
		t.Error(text)
	}
}

func TestTorchPin(t *testing.T) {
	f := newFixture(t)
	f.lib("opt/libtorch_cpu.so", "", "")
	warns := func() bool {
		return strings.Contains(textOf(mustAudit(t, f.pack(demoWheel), Options{Exclude: []string{"libtorch*"}})), "so pin it")
	}
	f.ext("_ZN3c105emptyEv", "opt/libtorch_cpu.so")
	for requires, pinned := range map[string]bool{
		"numpy==2.4.6": false, "torch": false, "torch>=2.4": false, "torch<3,>=2.4": false, "torch==2.*": false, "torch~=2.11": false,
		"torch>=2.9,<2.12": false, "torch>=2.11,<=2.12": false,
		"torch==2.11.0": true, "Torch (==2.11.*)": true, "torch~=2.11.0": true, "torch>=2.11.1,<2.12": true, "torch==2.11.0+rocm7.1": true,
	} {
		if f.require(requires); warns() == pinned {
			t.Errorf("%s: pinned should be %v", requires, pinned)
		}
	}
	f.require("torch>=2.10")
	if f.ext("aoti_torch_get_sizes", "opt/libtorch_cpu.so"); warns() {
		t.Error("PyTorch's stable ABI needs no pin")
	}
}

func FuzzDependencies(f *testing.F) {
	f.Add("Requires-Dist: A.b[c, d] (>=2.11,<2.12); os_name == 'posix' and extra == \"e\"\nRequires-Dist: torch @ file:///t.whl\n")
	f.Fuzz(func(t *testing.T, text string) {
		for _, dep := range dependencies(text) {
			if pinsMinorRelease(dep.versions); dep.name == "" || dep.name != normalize(dep.name) {
				t.Fatalf("%+v", dep)
			}
		}
	})
}

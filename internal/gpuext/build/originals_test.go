package build

import (
	"errors"
	"strings"
	"testing"
)

// width gives 32 only if it has been translated.
const width = "#pragma once\n#include <cuda_runtime.h>\n#define WIDTH warpSize\n"

const answerWidth = `
static_assert(WIDTH == 32, "");
__global__ void k(int *x) { *x = WIDTH; }`

func TestIncludeFolderAboveTheSources(t *testing.T) {
	p := newProject(t, "p", "src/pkg/width.h", width, "src/pkg/k.cu", `#include "pkg/width.h"`+answerWidth).with(ROCm)
	spec := library("src/pkg/k.cu")
	spec.Backend, spec.IncludeDirs = ROCm, []string{"src"}
	p.build(spec, "src/pkg/k.cu")
}

func TestHeaderThatAMacroNames(t *testing.T) {
	p := newProject(t, "p", "inc/late.h", "inline int late() { return warpSize; }", "a.cu", `
#define QUOTE(x) #x
#include QUOTE(late.h)
extern "C" const char *answer() { return late() == 32 ? "translated" : "original"; }`).with(ROCm)
	spec := library("a.cu")
	spec.Backend, spec.IncludeDirs = ROCm, []string{"inc"}
	p.build(spec, "a.cu", "a.cu")
	equal(t, p.call("out.so"), "translated")
	p.build(spec)
}

func TestReadingAnOriginalFailsTheBuild(t *testing.T) {
	p := newProject(t, "p", "lanes.h", "#define LANES warpSize\n", "b.cpp", `#include "lanes.h"`).with(ROCm)
	p.write("a.cpp", `#include "`+p.path("lanes.h")+`"`)
	spec := library("a.cpp", "b.cpp")
	spec.Backend = ROCm
	for range 2 {
		if err := p.try(spec); !errors.Is(err, ErrFailed) || exists(p.path("out.so")) {
			t.Fatalf("%v\n%s", err, p.log)
		} else {
			contains(t, err.Error(), "a.cpp includes lanes.h by a path that does not lead to its translation")
		}
	}
}

func TestHeaderThatOnlyTheCompilerCanFindFailsTheBuild(t *testing.T) {
	p := newProject(t, "p", "inc/lanes.h", "#define LANES warpSize\n", "src/lanes.h", "#define LANES warpSize\n", "quoted.cpp", `#include "lanes.h"`).with(ROCm)
	p.write("src/absolute.cpp", `#include "`+p.path("src/lanes.h")+`"`)
	for _, source := range []string{"quoted.cpp", "src/absolute.cpp"} {
		spec := library(source)
		spec.Backend, spec.HostFlags = ROCm, []string{"-iquote", "inc"}
		if err := p.try(spec); !errors.Is(err, ErrFailed) || !strings.Contains(err.Error(), "lanes.h by a path that does not lead to its translation") {
			t.Errorf("%s: %v\n%s", source, err, p.log)
		}
	}
}

func TestHostCodeHasMinAndMaxOfEveryType(t *testing.T) {
	p := newProject(t, "p", "util.h", "inline double least(double a, float b) { return ::min(a, b); }", "a.cu", `
#include <algorithm>
#include <cmath>
#include <cstdio>
#include "util.h"
namespace open { using namespace std; long most(long a, long b) { return max(a, b); } }
__host__ __device__ float both(float a, float b) { return max(a, b); }
__global__ void k(float *x) { *x = both(*x, min(x[1], x[2])); }
extern "C" const char *answer() {
  static char text[100];
  sprintf(text, "%g %g %ld %u %g %ld %g", both(.5f, .25f), least(.75, 2), min(3000000000l, 4000000000l), max(1u, 3000000000u), max(NAN, 1.5f), open::most(1, 1l << 40), abs(-.5f));
  return text;
}`).with(ROCm)
	spec := library("a.cu")
	spec.Backend = ROCm
	p.build(spec, "a.cu")
	equal(t, p.call("out.so"), "0.5 0.75 3000000000 3000000000 1.5 1099511627776 0.5")
}

package build

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	et "github.com/gornnt/rnnt/internal/gpuext/exttest"
	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

// TestSurvey holds the check to its word on real extensions. Each .cu file is compiled to an object with the machine
// code of gfx90a and gfx1100 in it, and no finding may stop its build.
// One that does not compile must fail the check, and must also fail when PyTorch's hipify translates it.
// The figures come last, since they need the check and PyTorch's translation of every file.
func TestSurvey(t *testing.T) {
	if !et.Slow() {
		t.Skip("takes hours of processor time; set GORNNT_SLOW=1")
	}
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	var surveys []*survey
	for _, project := range et.Projects {
		surveys = append(surveys, newSurvey(t, project))
	}
	eachFile := func(stage string, test func(t *testing.T, s *survey, source string)) {
		for _, s := range surveys {
			for _, source := range s.units {
				t.Run(stage+"/"+s.Name+"/"+filepath.Base(source), func(t *testing.T) { test(t, s, source) })
			}
		}
	}
	eachFile("gpuext", func(t *testing.T, s *survey, source string) {
		switch {
		case s.passes(t, "gpuext", source):
		case s.passes(t, "check", source):
			t.Error("it passes the check and does not compile")
		case s.passes(t, "pytorch", source):
			t.Error("only PyTorch's translation compiles")
		}
	})
	eachFile("check", func(t *testing.T, s *survey, source string) {
		if !s.passes(t, "check", source) && s.passes(t, "gpuext", source) {
			t.Error("it fails the check and compiles")
		}
	})
	eachFile("pytorch", func(t *testing.T, s *survey, source string) {
		if s.passes(t, "pytorch", source) && !s.passes(t, "gpuext", source) {
			t.Error("only PyTorch's translation compiles")
		}
	})
	for _, s := range surveys {
		t.Logf("%s: of %d files, these pass: %v", s.Name, len(s.units), s.passed)
	}
}

// A survey is a project with both translations, and the trials that its files have had.
type survey struct {
	*checker
	et.Project
	commands [][][][]string
	peer     map[string]string
	failures map[[2]string]string // the first error, by trial and source
	passed   map[string]int       // by trial
}

func newSurvey(t *testing.T, project et.Project) *survey {
	dir := project.Copy(t)
	spec := Spec{Dir: dir, Torch: true, Inputs: Inputs{
		Sources: []string{"."}, Arch: []string{"gfx90a"}, IncludeDirs: []string{project.Include}, Defines: []string{"WITH_CUDA"},
		DeviceFlags: strings.Fields("-O1 " + project.Flags), Compiler: et.Program(t, "clang++-22"),
	}}
	options := CheckOptions{Include: []string{"*.cu"}, Headers: et.Installed(t, "hipify/rocm6/include")}
	c, err := newChecker(spec, &toolchain.Host{Interpreter: et.Python(t)}, options, t.TempDir())
	et.Must(t, err)
	commands, err := c.prepare()
	et.Must(t, err)
	for _, finding := range c.wrong {
		t.Errorf("%s: %s", project.Name, finding)
	}
	return &survey{c, project, commands, nil, map[[2]string]string{}, map[string]int{}}
}

// passes runs a trial on a source, unless it has been run.
func (s *survey) passes(t *testing.T, trial, source string) bool {
	failure, known := s.failures[[2]string{trial, source}]
	if !known {
		failure = s.try(t, trial, source)
		s.failures[[2]string{trial, source}] = failure
		if failure == "" {
			s.passed[trial]++
			t.Logf("%s: passes", trial)
		} else {
			t.Logf("%s: %s", trial, failure)
		}
	}
	return failure == ""
}

func (s *survey) try(t *testing.T, trial, source string) string {
	switch trial {
	case "gpuext":
		return compileInFull(t, s.checker, source, s.mirrored[source])
	case "pytorch":
		if s.peer == nil {
			s.peer = et.RunPeer(t, "v2", "extension", s.spec.Dir, s.Include).Files
		}
		theirs, untranslated := *s.checker, *s.planner
		theirs.planner, untranslated.mirrored = &untranslated, nil
		return compileInFull(t, &theirs, source, s.peer[source])
	}
	errs, _, _, err := s.checkUnit(t.Context(), source, s.commands[slices.Index(s.units, source)])
	et.Must(t, err)
	if len(errs) > 0 {
		return errs[0].String()
	}
	return ""
}

// compileInFull compiles to an object, with ROCm's device libraries, and returns the first error.
func compileInFull(t *testing.T, c *checker, source, input string) string {
	args, err := c.command(source, input, c.headers[0], "gfx90a")
	et.Must(t, err)
	object := filepath.Join(t.TempDir(), "survey.o")
	args = slices.DeleteFunc(args, func(word string) bool { return word == "-nogpulib" })
	args = append(args, "--rocm-device-lib-path="+et.Installed(t, "rocm-device-libs/lib/amdgcn/bitcode"), "-mcode-object-version=5", "-c", "-o", object,
		"--offload-arch=gfx1100", "-Xarch_gfx1100", "-U__AMDGCN_WAVEFRONT_SIZE", "-Xarch_gfx1100", "-D__AMDGCN_WAVEFRONT_SIZE=32")
	var out strings.Builder
	if err := c.execute(t.Context(), args, &out); err != nil {
		for line := range strings.Lines(out.String()) {
			if strings.Contains(line, "error:") {
				return strings.TrimSpace(line)
			}
		}
		return err.Error()
	}
	if strings.Contains(string(et.Read(t, source)), "<<<") {
		contains(t, string(et.Read(t, object)), "amdgcn-amd-amdhsa--gfx90a", "amdgcn-amd-amdhsa--gfx1100")
	}
	return ""
}

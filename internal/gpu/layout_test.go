package gpu

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu/kernels"
	"github.com/gornnt/rnnt/internal/refine"
	"github.com/gornnt/rnnt/internal/testtool"
)

// A twin gathers assertions that the kernels' source says what the Go side believes.
type twin struct {
	strings.Builder
	names map[string]string // the names in the kernels' source, by their letters in lower case
}

func (w *twin) assert(format string, args ...any) {
	fmt.Fprintf(w, "static_assert(%[1]s, %[1]q);\n", fmt.Sprintf(format, args...))
}

// structure compares a Go struct with the C++ type c. A blank field is called unused there, and
// an embedded struct, which starts at base, is its fields.
func (w *twin) structure(s reflect.Type, c string, base uintptr) {
	for field := range s.Fields() {
		if field.Anonymous {
			w.structure(field.Type, c, base+field.Offset)
			continue
		}
		name := strings.ToLower(field.Name)
		if name == "_" {
			name = "unused"
		}
		if spelling, ok := w.names[name]; ok {
			name = spelling
		}
		w.assert("offsetof(%s, %s) == %d", c, name, base+field.Offset)
		w.value(field.Type, fmt.Sprintf("decltype(%s::%s)", c, name))
	}
}

func (w *twin) value(v reflect.Type, c string) {
	w.assert("sizeof(%s) == %d", c, v.Size())
	switch kind := v.Kind(); kind {
	case reflect.Struct:
		w.structure(v, c, 0)
	case reflect.Array:
		w.value(v.Elem(), "std::remove_extent_t<"+c+">")
	case reflect.Uintptr:
		w.assert("std::is_pointer_v<%s>", c)
	case reflect.Float32, reflect.Float64:
		w.assert("std::is_floating_point_v<%s>", c)
	default:
		w.assert("std::is_enum_v<%[1]s> || (std::is_integral_v<%[1]s> && std::is_signed_v<%[1]s> == %v)", c, kind <= reflect.Int64)
	}
}

// constants compares each constant of a Go file that is named as the kernels name theirs.
func (w *twin) constants(t *testing.T, file string) (count int) {
	parsed, err := parser.ParseFile(token.NewFileSet(), file, nil, 0)
	if err != nil {
		t.Fatal(err)
	}
	for node := range ast.Preorder(parsed) {
		spec, ok := node.(*ast.ValueSpec)
		for i := 0; ok && i < len(spec.Values); i++ {
			if name := spec.Names[i].Name; regexp.MustCompile(`^k[A-Z]`).MatchString(name) {
				w.assert("%s == (%s)", name, types.ExprString(spec.Values[i]))
				count++
			}
		}
	}
	return count
}

func TestGoAndTheKernelsAgreeOnLayout(t *testing.T) {
	testtool.Program(t, "g++")
	w := &twin{names: map[string]string{}}
	files, _ := fs.Glob(kernels.Source, "*")
	for _, file := range files {
		source, err := fs.ReadFile(kernels.Source, file)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range regexp.MustCompile(`//.*|\b([a-z][a-z0-9_]*)[,;\[]`).FindAllStringSubmatch(string(source), -1) {
			w.names[strings.ReplaceAll(match[1], "_", "")] = match[1]
		}
	}

	w.value(reflect.TypeFor[problemBlock](), "Problem")
	for _, e := range entryPoints {
		w.value(e.args, e.symbol+"_args")
		w.assert("%s_threads == %d", e.symbol, e.threads)
	}
	for a, name := range backend.ActivationNames {
		constant := "k"
		for word := range strings.SplitSeq(name, "_") {
			constant += strings.ToUpper(word[:1]) + word[1:]
		}
		w.assert("%s == %d", constant, a)
	}
	w.value(reflect.TypeFor[refine.Weight](), "Weight")
	w.value(reflect.TypeFor[refine.Survey](), "Survey")
	w.value(reflect.TypeFor[backend.Fault](), "Fault")
	if w.constants(t, "kernels.go") == 0 {
		t.Error("kernels.go has no constants")
	}
	for name, value := range map[string]any{
		"sizeof(Vec)": vecBytes,
		"kNone":       backend.None, "kSum": backend.Sum, "kMean": backend.Mean, "kMeanVolume": backend.MeanVolume,
		"kMaxCost": int64(backend.MaxCost), "kMaxTotal": int64(backend.MaxTotal),
		"kF32": backend.F32, "kF16": backend.F16, "kBF16": backend.BF16, "kF64": backend.F64,
		"kStoreNarrow": StoreNarrow, "kStoreWide": StoreWide, "kAddWide": AddWide,
		"sizeof(FusedBarriers)": fusedBarrierBytes, "sizeof(Normalizer<float>)": normalizerBytes,
		"kMoreThanFits": refine.MoreThanFits, "kSectionSize": backend.SectionSize, "kMaxReach": backend.MaxSectionedReach,
		"kNothing": refine.Nothing, "kSomeRows": refine.SomeRows, "kEveryRow": refine.EveryRow,
		"kSettle": refine.Settle, "kWiden": refine.Widen, "kTighten": refine.Tighten, "kComputeAll": refine.ComputeAll,
		"kProbes": backend.ProbeCells, "kThreads / kRowLanes": backend.ProbeTokens, "sizeof(FrameSurvey)": frameSurveyBytes,
		"sizeof(Span)": spanBytes, "sizeof(Interval)": intervalBytes, "sizeof(Utterance)": backend.UtteranceBytes,
		"sizeof(TileRow<float>)": tileRowBytes(backend.F32), "sizeof(TileRow<double>)": tileRowBytes(backend.F64),
		"sizeof(ArcPosterior<float>)": arcPosteriorBytes(&backend.Problem{DType: backend.F16, Arcs: make([]backend.Arc, 1)}),
		"kNoFault":                    backend.NoFault, "kBadFrameCount": backend.BadFrameCount, "kBadLabelCount": backend.BadLabelCount,
		"kBadLabel": backend.BadLabel, "kBadWindow": backend.BadWindow, "kBadRowCount": backend.BadRowCount, "kBadRange": backend.BadRange,
		"kOtherFrameCount": backend.OtherFrameCount, "kOtherLabelCount": backend.OtherLabelCount, "kFewerTargets": backend.FewerTargets,
		"kOtherLabel": backend.OtherLabel, "kTeachersWindow": backend.TeachersWindow, "kMeanCell": backend.MeanCell,
		"kStudent": student, "kTeacher": teacher, "sizeof(WeightSums)": sumsBytes, "sizeof(UtteranceSums)": sumsBytes,
		"kPadded": backend.Padded, "kPacked": backend.Packed, "kRanged": backend.Ranged, "kScores": backend.Scores,
	} {
		w.assert("%s == %d", name, value)
	}

	w.assert("sizeof(Header) <= %d", backend.HeaderBytes)

	cmd := exec.Command("g++", "-std=c++17", "-fsyntax-only", "-Ikernels", "-I../testdriver/standin/src", "-x", "c++", "-")
	cmd.Stdin = strings.NewReader("#include <type_traits>\n#include \"kernels.cpp\"\nusing namespace rnnt;\n" + w.String())
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

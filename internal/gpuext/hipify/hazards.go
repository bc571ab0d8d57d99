package hipify

import (
	"regexp"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

func isAsm(name string) bool { return name == "asm" || name == "__asm__" || name == "__asm" }

// settles reports whether the project or the user's map gives a name a meaning on ROCm.
func (p *project) settles(s *source, name string) bool {
	sym := s.symbols[name]
	return sym.own || sym.states[rocm] != undefined || p.userNames.has(name)
}

// checkHazards reports what is wrong with the identifier at token i, other than that HIP lacks it.
func (r *rewriter) checkHazards(i int, name string) {
	switch {
	case isAsm(name):
		if r.isPTX(i) {
			r.report(i, ruleInlinePTX, "inline PTX does not assemble for AMD cards",
				"write it in C++ or with an AMD builtin under #ifdef __HIP_PLATFORM_AMD__")
		}
	case r.punct(i+1) == paste:
		if r.at(i-1) != "##" && r.table.beginsName(name) && !r.isParameter(i) && r.arms[i] == shared {
			r.report(i, rulePastedName, "a CUDA name pasted from "+name+" cannot be translated",
				"spell the names out, or paste HIP's prefix under #ifdef __HIP_PLATFORM_AMD__")
		}
	case isArchMacro(name):
		if !r.inCondition() && !r.project.settles(r.source, name) && !r.isMacroName(i) && (name != "__CUDA_ARCH__" || r.arms[i] != shared) {
			r.report(i, ruleArchGuard, name+" is not defined on ROCm", "give ROCm a definition of its own under #ifdef __HIP_PLATFORM_AMD__")
		}
	default:
		r.checkRuntime(i, name)
	}
}

// isParameter reports whether the identifier at i is a parameter of the macro that it is in.
func (r *rewriter) isParameter(i int) bool {
	name := r.directiveStart + 2
	return r.directiveStart >= 0 && r.isMacroName(name) && r.hasParameters(name) && r.mentions(name+1, r.closer(name), r.at(i))
}

// ptx matches PTX, and not the assembly of hosts or of AMD cards: an operation with dotted qualifiers,
// a declaration, or a bare statement.
var ptx = regexp.MustCompile(`(?:^|[^\w.%])(?:(?:` +
	`mov|ld|ldu|st|cvt|cvta|add|addc|sub|subc|mul|mul24|mad|madc|fma|div|rem|abs|neg|min|max|and|or|xor|not|shl|shr|shf|set|setp|selp|slct|` +
	`rcp|sqrt|rsqrt|sin|cos|lg2|ex2|tanh|popc|clz|bfind|brev|bfe|bfi|prmt|lop3|dp4a|dp2a|copysign|testp|sad|fns|vshl|vshr|vadd|vsub` +
	`)(?:\.[\w:]+)*\.(?:[subf](?:8|16|32|64|128)|f16x2|bf16|bf16x2|pred)\b[^;]*[;,]\s*[-%\[{\w]?|(?:` +
	`shfl|vote|match|redux|activemask|elect|bar|barrier|membar|mbarrier|atom|red|cp|prefetch|prefetchu|mma|wmma|wgmma|tcgen05|ldmatrix|stmatrix|` +
	`movmatrix|nanosleep|tex|suld|sust|isspacep|mapa|multimem|griddepcontrol|setmaxnreg|createpolicy|discard|ld|st|cvt` +
	`)\.[a-zL]|fence\.(?:sc|acq|rel|proxy|mbarrier)|\.reg\s+\.|\.pragma\s|(?:trap|exit|brkpt)\s*;)`)

var blankEscapes = strings.NewReplacer(`\n`, " ", `\t`, " ")

// isPTX reports whether the asm statement at token i holds PTX.
func (s *source) isPTX(i int) bool {
	for i++; s.is(i, "volatile", "__volatile__", "__volatile", "inline", "goto"); {
		i++
	}
	if s.at(i) != "(" {
		return false
	}
	var code strings.Builder
	hidden := false // part of the code is behind a macro
	for i++; s.kind(i) == cpp.Literal || s.kind(i) == cpp.Ident || s.at(i) == "#"; i++ {
		if text := s.at(i); s.kind(i) == cpp.Literal {
			code.WriteString(strings.TrimSuffix(text[strings.IndexAny(text, `"'`)+1:], `"`))
		} else {
			hidden = true
		}
	}
	text := blankEscapes.Replace(code.String())
	return ptx.MatchString(text) || hidden && s.arms[i-1] != rocmOnly && strings.HasPrefix(s.extension(), ".cu")
}

func (r *rewriter) reportMissing(i, last int) {
	name := r.spell(i, last)
	switch {
	case isVersionMacro(name) && r.inCondition(): // guard has reported it
	case isVersionMacro(name):
		if r.directiveStart < 0 && (name == "CUDA_VERSION" || name == "CUDART_VERSION") && r.arms[i] == shared && !r.isOutput { // as a function that returns it does
			r.replace(i, "HIP_VERSION")
			r.report(i, ruleVersionGuard, name+" becomes HIP_VERSION, which counts releases differently", "if the number matters, give ROCm its own code")
			return
		}
		r.report(i, ruleVersionGuard, name+" is not defined on ROCm", "use HIP_VERSION under #ifdef __HIP_PLATFORM_AMD__; it counts releases differently")
	default:
		r.report(i, ruleNoCounterpart, name+" has no HIP counterpart", adviceFor(name))
	}
}

func (r *rewriter) reportGuarded(i int, name, to string) {
	r.report(i, ruleGuardedName, name+" is a CUDA name in code that only ROCm compiles, which is left alone",
		"write "+to+", or pass --rocm-arms")
}

var advice = []struct {
	pattern *regexp.Regexp
	text    string
}{
	{regexp.MustCompile(`(?i)cudnn`), "MIOpen does this work on ROCm, through another API"},
	{regexp.MustCompile(`(?i)fp[468]|__NV_|e8m0`), "hip/hip_fp8.h and its kin have similar types, but gfx942 encodes 8-bit floats differently, so port this by hand"},
	{regexp.MustCompile(`^(nvcuda|mma\.h)`), "rocWMMA has matrix fragments, with other sizes"},
	{regexp.MustCompile(`^(cutlass|cute)/`), "Composable Kernel does this work on ROCm, through another API"},
	{regexp.MustCompile(`^cuda/`), "use the standard library or libhipcxx under #ifdef __HIP_PLATFORM_AMD__"},
	{regexp.MustCompile(`^(CUDA(RT)?_CB|__grid_constant__)$`), "define it as nothing under #ifdef __HIP_PLATFORM_AMD__"},
}

func adviceFor(name string) string {
	for _, a := range advice {
		if a.pattern.MatchString(name) {
			return a.text
		}
	}
	return "give ROCm other code under #ifdef __HIP_PLATFORM_AMD__, or name a replacement with --map"
}

package hipify

import (
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// A rewriter makes the edits and findings of one file.
type rewriter struct {
	*source
	table          *table
	torchV1        bool
	directiveStart int              // the directive that is being read, or -1
	values         map[string][]int // see definitions
}

func (p *project) rewrite(s *source) {
	if s.extension() == ".hip" {
		return
	}
	r := rewriter{source: s, table: builtin(), directiveStart: -1}
	r.torchV1 = (s.traits&usesTorch != 0 || strings.Contains(s.text, "C10_CUDA")) && p.opt.Torch != nil && p.opt.Torch() == TorchV1
	for i := 0; i < len(s.tokens); i++ {
		if s.arms[i] == cudaOnly {
			continue
		}
		switch s.tokens[i].Kind {
		case cpp.Directive:
			i = r.directive(i)
		case cpp.Header:
			r.header(i)
		case cpp.Ident:
			if s.roles[i]&^followsWave != 0 || r.directiveStart >= 0 || s.punct(i+1) == paste {
				i = r.identifier(i)
			}
		case cpp.Punct:
			if s.text[s.tokens[i].Pos] == '<' {
				i = r.launch(i)
			}
		case cpp.Literal:
			r.checkString(i)
		case cpp.End:
			r.directiveStart = -1
		}
	}
	// nvcc includes the runtime's header before the first line, and hipcc does not.
	lacksRuntime := s.traits&hasRuntime == 0 && (s.traits&hasDeviceCode != 0 || p.opt.ForBuild)
	s.needsHeader = s.extension() == ".cu" && (lacksRuntime || s.traits&lateRuntime != 0)
	if s.extension() == ".cu" && s.traits&callsMinMax != 0 && !s.isOutput {
		s.supply("host_min_max")
	}
}

// handsOff reports whether token i was ported by hand and must stay.
func (r *rewriter) handsOff(i int) bool { return r.arms[i] == rocmOnly && r.project.opt.KeepROCmArms }

func (r *rewriter) inCondition() bool {
	return r.directiveStart >= 0 && !r.isMacroName(r.directiveStart+2)
}

// directive handles the start of a directive, and returns the last token that it is done with.
func (r *rewriter) directive(i int) int {
	r.directiveStart = i
	if _, conditional := r.directiveRole(i); conditional {
		r.guard(i)
	}
	if r.kind(i+1) == cpp.Ident {
		return i + 1
	}
	return i
}

func (r *rewriter) header(i int) {
	name := r.headerName(i)
	to, mapped := r.project.userHeaders[name]
	if !mapped && r.roles[i]&ownHeader != 0 {
		return
	}
	if !mapped && r.torchV1 {
		to = r.table.torchV1.entries[name]
	}
	switch {
	case to != "":
	case name == reduceHeader && r.at(i-1) != "(":
		if to = "hip/hip_cooperative_groups.h"; !r.handsOff(i) && r.arms[i].live() {
			r.supply("cg_reduce")
		}
	default:
		to = r.hipHeader(i)
	}
	switch {
	case to == "" || to == name:
	case to == none && r.at(i-1) == "(": // __has_include will say no
	case to == none:
		r.report(i, ruleNoCounterpart, name+" has no HIP counterpart", adviceFor(name))
	case r.handsOff(i):
		r.reportGuarded(i, name, to)
	default:
		r.replaceHeader(i, to)
	}
}

// hipHeader returns the counterpart of the header that token i names, or "" if it is not one of CUDA's or PyTorch's.
func (s *source) hipHeader(i int) string {
	switch name := s.headerName(i); {
	case torchGPUHeader(name):
		return hipSpelling.Replace(name)
	case strings.HasPrefix(name, "cuda/") && s.at(i)[0] == '<' || hasAnyPrefix(name, "ATen/cudnn/", "cutlass/", "cute/"):
		return none
	default:
		return builtin().headers.entries[name]
	}
}

// identifier handles the name that starts at token i, and returns its last token.
func (r *rewriter) identifier(i int) int {
	name := r.at(i)
	r.checkHazards(i, name)
	if r.punct(i-1) == paste || r.punct(i+1) == paste {
		return i
	}
	if last, to := r.lookUp(r.project.userNames, i); to != "" {
		if !r.handsOff(i) {
			r.replaceName(i, last, to)
		}
		return last
	}
	if name == "__CUDA_ARCH__" && r.arms[i] == shared && r.project.isNVIDIAMacro(r.source, name) && !r.isMacroName(i) &&
		(!r.inCondition() || r.comparesArch(r.directiveStart)) {
		r.replace(i, archMacro)
		r.supply("card")
		return i
	}
	if r.arms[i] == shared && r.project.assumesVersion(r.source, name) && !r.isMacroName(i) {
		r.replace(i, toolkitMacro)
		r.supply("toolkit")
		return i
	}
	if r.roles[i]&choosesWidth != 0 && r.giveWarpSize(i) {
		return i
	}
	if r.roles[i]&needsWidth != 0 {
		r.keepTo32Lanes(i)
		return i
	}
	if d := supplied(name); d != nil && !r.handsOff(i) && !r.inCondition() && !r.symbols[name].own {
		r.replace(i, r.supply(name[2:]))
		if strings.HasPrefix(d.code, "#define") && r.at(i-1) == "::" { // a macro takes no qualifier
			r.replace(i-1, " ")
		}
		return i
	}
	r.supplyOverloads(i, name)
	if r.isCUDAPrimitive(i) {
		// HIP has had functions of these names since 6.2, so a port by hand means those unless it defines its own.
		switch own := r.project.ownFunctions[name]; {
		case own && r.arms[i] == rocmOnly && r.declares(i):
			r.replace(i, "gpuext_replaced_"+name[2:])
		case own || r.arms[i] != rocmOnly:
			r.replace(i, r.supplyPrimitive(name[2:], i))
		}
		return i
	}
	if name == "cub" && r.isCUBVote(i+2) && r.arms[i] != rocmOnly {
		r.replaceName(i, i+2, r.supplyPrimitive(r.at(i+2), i))
		return i + 2
	}
	last, to := r.translation(i, name)
	switch {
	case to == "":
		return i
	case to == none:
		r.reportMissing(i, last)
	case r.handsOff(i):
		r.reportGuarded(i, r.spell(i, last), to)
	default:
		r.replaceName(i, last, to)
		r.castKernel(i, name)
		if name == "cub" && r.isWarpClass(i+2) && r.arms[i] != rocmOnly && !r.isNative(i+2) {
			if end, rest := r.omittedWidth(i + 2); rest != nil { // WarpReduce<T> becomes WarpReduce<T, 32>
				r.insert(end, ", "+strings.Join(rest, ", "))
			}
		}
	}
	return last
}

// translation returns the HIP name for the name that starts at token i, and that name's last token.
func (r *rewriter) translation(i int, name string) (last int, to string) {
	switch {
	case name == "USE_CUDA" && r.project.usesTorch && !r.is(i-1, "define", "undef"):
		return i, "USE_ROCM"
	case name == "cub" && r.isCUB(i):
		if r.at(i+1) == "::" && r.table.names.entries["cub::"+r.at(i+2)] == none {
			return i + 2, none
		}
		return i, "hipcub"
	}
	if r.torchV1 {
		if last, to := r.torchName(i, name); to != "" {
			return last, to
		}
	}
	if last, to = r.lookUp(r.table.names, i); name == "cub" || to != "" && (r.symbols[name].own || r.project.isVariable(r.source, i)) {
		return i, ""
	}
	return last, to
}

// torchName translates PyTorch's names by its first convention.
func (r *rewriter) torchName(i int, name string) (last int, to string) {
	last, to = r.lookUp(r.table.torchV1, i)
	if to == "" {
		return i, ""
	}
	// Both at::cuda::CUDAStream and c10::cuda::CUDAStream are PyTorch's, and mine::CUDAStream is not.
	if r.at(i-1) == "::" && r.kind(i-2) == cpp.Ident && !r.is(i-2, notTypes...) && name != "c10" {
		scope := i - 2
		if r.at(scope) == "CUDACachingAllocator" {
			return last, to
		}
		if r.at(scope) == "cuda" && r.at(scope-1) == "::" {
			scope -= 2
		}
		if !r.is(scope, "at", "c10", "torch", "cuda", "impl") {
			return i, ""
		}
	} else if r.symbols[name].own || r.is(i-1, ".", "->") {
		return i, ""
	}
	// The allocator's own members are renamed more exactly than its namespace.
	if _, member := r.lookUp(r.table.torchV1, last); last > i && strings.Contains(member, "::") && r.at(last) != "cuda" {
		return i, "hip"
	}
	return last, to
}

// isCUB reports whether the "cub" at token i is CUB's namespace, and not a variable or at::cuda::cub.
func (s *source) isCUB(i int) bool {
	if s.symbols["cub"].own || s.at(i-1) == "::" && s.kind(i-2) == cpp.Ident && !s.is(i-2, notTypes...) && s.at(i-2) != "using" {
		return false
	}
	return s.at(i+1) == "::" || s.at(i-1) == "namespace" && s.at(i-2) == "using" || s.at(i-1) == "=" && s.at(i-3) == "namespace"
}

// lookUp finds the longest name in d that starts at token i.
func (s *source) lookUp(d *dictionary, i int) (last int, to string) {
	const mostParts = 6
	name := s.at(i)
	if len(d.entries) == 0 || !d.mayStart(name) {
		return i, ""
	}
	last, to = i, d.entries[name]
	for j := i + 2; j < i+2*mostParts && s.at(j-1) == "::" && s.kind(j) == cpp.Ident; j += 2 {
		name += "::" + s.at(j)
		if longer, ok := d.entries[name]; ok {
			last, to = j, longer
		}
	}
	return last, to
}

func (s *source) spell(i, last int) string {
	name := ""
	for ; i <= last; i++ {
		name += s.at(i)
	}
	return name
}

// replaceName replaces a qualified name part by part, which keeps the spaces and comments in it.
func (s *source) replaceName(i, last int, to string) {
	for ; i < last; i += 2 {
		part, rest, more := strings.Cut(to, "::")
		if !more {
			s.replace(i, "")
			s.replace(i+1, "")
			continue
		}
		s.replace(i, part)
		to = rest
	}
	s.replace(last, to)
}

// castKernel casts the kernel in a call, at token i, of a function that CUDA overloads for kernels and HIP does not.
func (s *source) castKernel(i int, name string) {
	switch {
	case s.at(i+1) != "(" || s.declares(i):
	case name == "cudaFuncSetAttribute" || name == "cudaFuncSetCacheConfig" || name == "cudaFuncSetSharedMemConfig" || name == "cudaLaunchKernel":
		s.castAfter(i + 1)
	case name == "cudaFuncGetAttributes":
		s.castAfter(s.next(i+2, ","))
	}
}

// castAfter casts the kernel that follows token i, or each of the kernels in "a ? k<1> : k<2>".
func (s *source) castAfter(i int) {
	switch choice := s.next(i+1, "?", ":", ","); {
	case i < 0:
	case s.at(choice) == "?":
		s.castAfter(choice)
		s.castAfter(s.next(choice, ":"))
	case s.kind(i+1) == cpp.Ident && s.at(i+1) != "reinterpret_cast" || s.is(i+1, "&", "*", "::") || s.at(i+1) == "(" && !s.is(i+2, "void", "const"):
		s.insert(i+1, "(const void *)")
	}
}

// launch closes the gaps in the chevrons of a launch such as "k << <1, 32>> >()", which nvcc accepts and clang does not.
// It returns the last token of the run of "<" at i.
func (r *rewriter) launch(i int) int {
	last := i
	for r.at(last+1) == "<" {
		last++
	}
	if last != i+2 || r.at(i-1) == "operator" || r.handsOff(i) {
		return last
	}
	for j := r.next(last+1, ">", "<", ";"); r.is(j, ">", "<") && r.spell(j, j+2) != "<<<"; j = r.next(j+1, ">", "<", ";") {
		if r.spell(j, j+2) == ">>>" && r.at(j+3) != ">" {
			r.join(i)
			r.join(j)
			break
		}
	}
	return last
}

// join makes three tokens from i touch. Comments and line ends from between them move behind them.
func (s *source) join(i int) {
	if s.touches(i) && s.touches(i+1) {
		return
	}
	t := s.tokens[i : i+3]
	gaps := []string{s.text[t[0].End:t[1].Pos], s.text[t[1].End:t[2].Pos]}
	gaps = slices.DeleteFunc(gaps, func(gap string) bool { return strings.Trim(gap, " \t") == "" })
	s.edits = append(s.edits, edit{t[0].Pos, t[2].End, s.spell(i, i+2) + strings.Join(gaps, " ")})
}

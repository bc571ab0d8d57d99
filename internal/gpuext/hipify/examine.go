package hipify

import (
	"cmp"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// An examiner reads one item from first token to last, with its local names in reach.
type examiner struct {
	*source
	it    *item
	names *laneNames
	scope
	variables
	waits waits

	firstCode    int    // the token after a macro's parameters
	position     int    // the token being read
	assigning    string // the variable whose value is being read
	assignParens int
	guard        int       // the first token that only ROCm compiles, or -1
	warpLoop     int       // the bound of the last loop over the steps of a 32-lane reduction, or -1
	stepBy16     int       // the first shuffle by 16 or from lane 31, or -1
	ofClasses    laneFlags // the flags that only the classes which it names have given it
	wideStep     int       // a 32, 63 or 64 in an arm for ROCm, which shows that its shuffles are meant to span the wave
	stepsBy32    bool      // a shuffle reaches the other half of a wave
	usesWarpSize bool      // a using-declaration has brought in a namespace's warpSize
	getterEnd    int       // the end of the last call that asks a device for the size of its warps
}

// examine finds which widths the item shows, and what in it depends on the width.
func (it *item) examine(names *laneNames) {
	s := it.file
	it.reading = reading{}
	clear(names.locals)
	e := examiner{source: s, it: it, names: names, variables: variables{byName: names.locals}, guard: -1, warpLoop: -1, stepBy16: -1}
	e.firstCode = e.enter()
	for i := e.firstCode; i < it.end; i++ {
		kind := s.tokens[i].Kind
		if kind == cpp.Directive {
			i = s.directiveEnd(i)
			continue
		}
		if !s.arms[i].live() {
			continue
		}
		if e.guard < 0 && s.arms[i] == rocmOnly {
			e.guard = i
		}
		e.position = i
		e.see(s, i)
		switch kind {
		case cpp.Punct:
			e.punctuator(i)
		case cpp.Number:
			n, _ := integer(s.at(i))
			e.number(i, n)
		case cpp.Ident:
			e.identifier(i)
		}
	}
	e.finish()
}

// enter declares the names that are in reach from the item's start, and returns its first token of code.
func (e *examiner) enter() int {
	it, first := e.it, e.it.start
	if e.names.owners[it.name] || e.at(it.nameAt-1) == "::" && e.names.owners[e.at(it.nameAt-2)] {
		e.declare("warpSize", 0)
	}
	if it.isMacro {
		e.scope = macroScope()
	}
	for ; it.isMacro && !it.isValue && first < it.end && e.at(first-1) != ")"; first++ {
		e.declare(e.at(first), 0)
	}
	return first
}

func (e *examiner) finish() {
	it := e.it
	if e.stepBy16 >= 0 && !e.stepsBy32 {
		it.show(width32, e.stepBy16)
	}
	// A guard shows that someone has run this on AMD, though perhaps only with blocks that are 32 threads wide.
	if it.flags&namesWidth != 0 && (e.guard >= 0 || it.flags&byHand != 0) {
		it.show(prefersWave, cmp.Or(max(e.guard, 0), it.evidence(flexible)))
	}
	if it.flags&spansUnlessFixed != 0 && e.wideStep > 0 {
		it.show(widthNative|spansHalves, e.wideStep)
	}
	// Host code that works with a width must agree with its kernels.
	// So must a class with warp functions, which a kernel may know only as a template's parameter.
	sizesLaunches := it.flags&^e.ofClasses != 0 || e.ofClasses&flexible != 0
	for _, l := range it.launches {
		if sizesLaunches {
			it.show(l.kernel.lanes&(bothWidths|prefersWave), l.token)
		}
		if it.flags != 0 {
			it.use(l.kernel.helper)
		}
	}
}

func (it *item) use(h *helper) {
	if h != nil {
		h.mark(isUsed)
		it.uses = append(it.uses, h)
	}
}

func (e *examiner) punctuator(i int) {
	switch c := e.punct(i); {
	case c == '}' || c == ';' && e.parens == 0:
		e.leave(len(e.braces))
		e.waits.endStatement(len(e.braces))
		e.assigning = ""
	case c == ';' || c == '{' || c == ',' && e.parens <= e.assignParens || c == ')' && e.parens < e.assignParens:
		e.assigning = ""
	}
}

// number takes in token i, a literal or a constant whose value is n.
func (e *examiner) number(i int, n int64) {
	if e.kind(i) == cpp.Number && (n == 63 || n == 64 || n == 32 || n == 5 && e.at(i-1) == ">") && e.author(i) == rocmOnly && !e.isShuffleWidth(i) {
		e.wideStep = i
	}
	switch {
	case n > 64:
	case e.arms[i] == rocmOnly && e.splitsBy64(i, n) && laneName.MatchString(e.assigning):
		e.it.show(widthNative, i)
		e.derive(true)
	case e.splitsThreadIndex(i, n):
		e.it.show(width32, i)
		e.derive(true)
	case e.countsTo32(i, n):
		e.it.show(width32, i)
		e.waits.dependsOn(e, true)
	case n == 64 && e.arms[i] == rocmOnly && e.at(i-1) == "return" && widthName.MatchString(e.it.name):
		e.it.show(widthNative, i)
	case e.boundsWarpLoop(i, n):
		e.warpLoop = i
	}
}

// derive notes that the value being read differs between threads.
func (e *examiner) derive(perWarp bool) {
	e.waits.dependsOn(e, perWarp)
	if e.assigning != "" {
		v := e.byName[e.assigning]
		v.perThread, v.perWarp = true, v.perWarp || perWarp
		e.byName[e.assigning] = v
	}
}

func (e *examiner) identifier(i int) {
	name := e.at(i)
	if c := e.punct(i - 1); c == '.' || c == arrow {
		if name == "warpSize" && e.isWarpProperty(i, len(e.names.owners) > 0, e.project.properties) {
			e.it.show(e.asksForWidth(i), i)
		} else if e.is(i+1, "(", "<") && e.symbols[name].isMember {
			e.global(i, name)
		}
		return
	}
	if e.declaresVariable(i) {
		e.declaration(i, name)
		return
	}
	v, local := e.byName[name]
	switch {
	case local && e.punct(i-1) != scopeOperator:
		if e.punct(i+1) == '=' && e.punct(i+2) != '=' {
			e.assigning, e.assignParens = name, e.parens
		} else if v.perThread {
			e.derive(v.perWarp)
		}
		if v.isMask && e.countsBits32(i) && e.spell(i+1, i+2) != ">>" {
			e.it.show(width32, i)
		} else if v.isMask {
			e.compareMask(i, i)
		}
		e.refer(i, v.symbol)
	case name == "threadIdx":
		e.derive(false)
	case name == "if" || name == "else" || name == "while" || name == "__syncthreads":
		e.waits.keyword(e, i)
	case name == "using":
		e.usesWarpSize = e.usesWarpSize || e.at(i+3) == "warpSize"
	case e.names.all.has(name):
		e.global(i, name)
	}
}

// declaration takes in the declaration of the name at i.
func (e *examiner) declaration(i int, name string) {
	if !e.isLocal(e.source) {
		if name == "warpSize" && e.level() == classLevel {
			e.names.owners[e.it.name] = true
		}
		return
	}
	depth := len(e.braces)
	if e.parens > 0 || e.level() != functionLevel { // it lasts through the block that follows
		depth++
	}
	e.declare(name, depth)
	e.assigning, e.assignParens = name, e.parens
	v := variable{has32Bits: e.follows32BitType(i)}
	if e.givesConstant(i) {
		v.symbol = e.widthOf(v.symbol, name, i+2, i+3, e.arms[i])
	}
	if e.at(i-1) == "dim3" || e.punct(i+1) == '=' && e.is(i+3, ";", ",") { // a block's shape, perhaps
		v.isNarrow = e.narrowShape(i+2) != 0
	}
	// Of "W = 64" for ROCm and "W = 32" for CUDA, only the first is read.
	if e.arms[i] == rocmOnly && v.is64OnROCm && e.redeclaredAs32(i) {
		v.lanes |= widthNative
	}
	e.byName[name] = v
}

// author returns the arm that token i was written for. It is shared if an arm for ROCm has only copied it from the one for CUDA.
func (s *source) author(i int) arm {
	const near = 150
	if s.arms[i] == rocmOnly && s.first(i-near, i+near, func(j int) bool {
		return s.arms[j] == cudaOnly && s.at(j) == s.at(i) && s.spell(j-1, j+1) == s.spell(i-1, i+1)
	}) >= 0 {
		return shared
	}
	return s.arms[i]
}

// redeclaredAs32 reports whether an arm for CUDA, near token i, gives the same name the value 32.
func (s *source) redeclaredAs32(i int) bool {
	const near = 40
	return s.first(i-near, i+near, func(j int) bool { return s.arms[j] != rocmOnly && s.at(j) == s.at(i) && s.spell(j+1, j+2) == "=32" }) >= 0
}

// asksForWidth takes in token i, which gives the size of a warp, and returns its flags.
func (e *examiner) asksForWidth(i int) laneFlags {
	if e.meansWave(e.author(i)) {
		return widthNative
	}
	e.it.widths = append(e.it.widths, i)
	return flexible | namesWidth
}

// global takes in a name at i that is not local, and that may bear on lanes.
func (e *examiner) global(i int, name string) {
	sym, declared := e.symbols[name]
	switch {
	case name == "warpSize" && !e.meansOwn(i, sym):
		if !e.isBuiltIn(i) {
			return
		}
		sym = symbol{lanes: e.asksForWidth(i) | isWarpSize}
	case e.holdsTo32(i) && !sym.own:
		sym = symbol{lanes: e.asksForWidth(i) | isWarpSize}
	case e.asksForWarpAttribute(i):
		sym = symbol{lanes: e.asksForWidth(i)}
		e.getterEnd = e.closer(i)
	case e.is(i, warpAttributes...):
		if i < e.getterEnd || e.at(i-1) == "case" {
			return
		}
		sym = symbol{lanes: e.asksForWidth(i)}
	case name == e.it.name || e.isWritten(i):
		return
	case name == "coalesced_threads":
		e.it.coalesced = i
		return
	case e.arms[i] == shared && (e.isCUDAPrimitive(i) || e.isWarpClass(i) || e.isCUBVote(i)):
		sym.lanes = flexible
	case e.arms[i] == rocmOnly && isPrimitive(name) && !sym.own:
		sym = symbol{lanes: e.handWritten(i)}
	case isPrimitive(name) && e.hasWidthArgument(i): // the project's own macro, which is taken to pass it on
		return
	case nativeWidths[name] && !sym.own, name == "warp_size" && e.at(i-1) == "::" && e.is(i-2, "cuda", "hip", "rocprim"),
		!declared && e.names.widths[name]&bothWidths == widthNative:
		sym.lanes = widthNative
	case !declared:
		sym.lanes = e.libraryLanes(i)
	case sym.launches:
		e.it.launches = append(e.it.launches, launch{i, sym, e.narrowLaunch(i)})
		return
	case sym.isFunction && !e.is(i+1, "(", "<") && e.at(i-1) != "&":
		return
	}
	if sym.lanes&spansUnlessFixed != 0 && sym.helper == nil {
		e.it.spanning = append(e.it.spanning, i)
	}
	e.refer(i, sym)
}

// refer takes in the name at i, which stands for sym.
func (e *examiner) refer(i int, sym symbol) {
	it := e.it
	if sym.is32 && sym.lanes&widthNative == 0 {
		e.number(i, 32)
	}
	if sym.lanes == 0 {
		return
	}
	if sym.lanes&numbersLanes != 0 || (e.is(i-1, "/", "%") || e.spell(i-2, i-1) == "&(") && (e.byName[e.assigning].perThread || e.waits.inCondition(e)) {
		e.derive(true)
	}
	if sym.isClass {
		e.ofClasses |= sym.lanes &^ it.flags
	} else {
		e.ofClasses &^= sym.lanes
	}
	it.show(sym.lanes, i)
	it.use(sym.helper)
	if sym.givesMask || e.returnsMask(i) {
		e.followMask(i)
	}
	if sym.lanes&(flexible|byHand) == 0 || sym.lanes&isWarpSize != 0 {
		return
	}
	const loopHead = 60 // tokens from a loop's bound to the primitive in its body
	if e.warpLoop >= 0 && i-e.warpLoop < loopHead {
		it.show(width32, e.warpLoop)
	}
	if at, n := e.shuffleStep(i); n == 32 {
		e.stepsBy32 = true
	} else if (n == 16 || n == 31) && e.stepBy16 < 0 {
		e.stepBy16 = at
	}
}

// handWritten returns the flags of the warp function at i, which is HIP's own since only ROCm compiles it.
func (s *source) handWritten(i int) laneFlags {
	switch name := strings.TrimSuffix(s.at(i), "_sync"); {
	case s.declares(i) || s.at(i+1) != "(" && s.kind(i+1) != cpp.End:
		return 0
	case name == "__syncwarp" || name == "__shfl_xor" || s.hasWidthArgument(i) || s.returnsMask(i) && s.spell(s.closer(i)+1, s.closer(i)+2) == ">>":
		return byHand
	case name == "__shfl_up" || name == "__shfl_down":
		return byHand | flexible | spansUnlessFixed
	case name == "__shfl" || name == "__any" || name == "__all":
		return byHand | flexible | spansUnlessFixed | prefersWave
	}
	return byHand | spansHalves | widthNative
}

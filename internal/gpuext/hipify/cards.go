package hipify

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// A source that tests __CUDA_ARCH__ is compiled as one NVIDIA card would compile it, so that all of its guards, macros and
// constants agree. The card is the first for which no code needs NVIDIA's hardware and no work is left out.

// A card is one way to compile a source. Only those that stand for what the author meant have a CUDA toolkit.
type card struct {
	arch       int64 // 0 if __CUDA_ARCH__ is undefined
	hasToolkit bool
}

// allCards starts with the candidates, in order of preference. Below 6.0, projects define functions that HIP has too.
var allCards = [...]card{{arch: 900}, {arch: 800}, {arch: 1200}, {arch: 750}, {arch: 700}, {arch: 600}, {}, {arch: 530}, {arch: 500},
	{}, {800, true}, {900, true}, {1200, true}}

// Places in allCards.
const (
	noCard         = 6
	hostPass       = 9
	firstReference = 10
)

// A cardSet has a bit for each of allCards.
type cardSet uint16

const everyCard cardSet = 1<<len(allCards) - 1

func (set cardSet) has(c int) bool { return set>>c&1 != 0 }

// A definition is what a macro or constant that depends on the card is on each.
type definition struct {
	cards   cardSet // those on which it has been defined or undefined
	isMacro bool
	call    [len(allCards)]func(arguments []value) value // of a macro with parameters
	values  [len(allCards)]value
	bodies  [len(allCards)]*contents // of a macro that holds statements
}

// An obstacle keeps some cards from being chosen: they would compile something that ROCm lacks, or would leave work out.
type obstacle struct {
	file      *source
	token     int
	cards     cardSet
	losesWork bool
}

// A cardWalk follows one source and its headers as the preprocessor would, for all cards at once.
type cardWalk struct {
	*project
	cards     [len(allCards)]card
	compiles  map[*source][]cardSet // by token
	entered   map[*source]cardSet
	defined   map[string]*definition
	named     map[string]cardSet // the cards on which each name is used
	obstacles []obstacle
	byHand    bool // a test of the architecture has a case for ROCm, so its author has seen the rest compile with none
}

// chooseCards gives a card to each source that is compiled, and to each header that none of them includes.
func (p *project) chooseCards() {
	for _, headers := range []bool{false, true} {
		for _, s := range p.order {
			if reached := s.isWhole || s.compiled != nil; headers && reached || !headers && (!IsUnit(s.path) || s.included) {
				continue
			}
			if s.traits&testsNVIDIA == 0 {
				s.compileWhole()
				continue
			}
			w := cardWalk{project: p, cards: allCards, compiles: map[*source][]cardSet{}, entered: map[*source]cardSet{},
				defined: map[string]*definition{}, named: map[string]cardSet{}}
			for c := range hostPass {
				w.cards[c].arch = cmp.Or(int64(p.opt.CUDAArch), w.cards[c].arch)
			}
			w.walk(s, everyCard)
			w.settle(s)
		}
	}
}

func (s *source) compileWhole() {
	if !s.isWhole {
		s.isWhole = true
		for _, inc := range s.includes {
			if inc.header != nil {
				inc.header.compileWhole()
			}
		}
	}
}

// settle chooses the card of a source, and reports the work that it leaves out.
func (w *cardWalk) settle(root *source) {
	for n := range w.obstacles {
		// A helper matters only where it is used. The compiler refuses PTX in an arm that it reads, even if not.
		if o := &w.obstacles[n]; o.losesWork || o.cards == everyCard {
			o.cards &= w.users(o.file, o.token)
		}
	}
	cost := func(c int) (sum int) {
		for _, o := range w.obstacles {
			if o.cards.has(c) && o.losesWork {
				sum++
			} else if o.cards.has(c) {
				sum += len(w.obstacles)
			}
		}
		return sum
	}
	best := 0
	if w.byHand {
		best = noCard
	}
	for c := range hostPass {
		if cost(c) < cost(best) {
			best = c
		}
	}
	for _, o := range w.obstacles {
		if o.losesWork && o.cards.has(best) {
			w.reportLoss(o, best, root)
		}
	}
	for s, sets := range w.compiles {
		if s.compiled == nil {
			s.compiled, s.cudaArch = make([]bool, len(sets)), w.cards[best].arch
		}
		for i, set := range sets {
			s.compiled[i] = s.compiled[i] || set.has(best) || set.has(hostPass)
		}
	}
	if root.cudaArch = w.cards[best].arch; root.extension() == ".cu" && root.traits&comparesArch != 0 && !root.isOutput {
		root.ownArch = root.cudaArch
		root.supply("card")
	}
}

func (w *cardWalk) reportLoss(o obstacle, chosen int, root *source) {
	s := o.file
	if name := s.at(o.token); isVersionMacro(name) || !isArchMacro(name) && root.traits&comparesArch == 0 {
		s.reportAs(Error, o.token, ruleVersionGuard, name+" gives no version of CUDA on ROCm, so the code that does the work is left out", versionAdvice)
		return
	}
	why := "ROCm has no such card"
	if arch := w.cards[chosen].arch; arch != 0 && !strings.HasPrefix(s.at(o.token), "__CUDA_ARCH_F") {
		why = fmt.Sprintf("this source is compiled as for compute capability %d.%d", arch/100, arch%100/10)
	}
	if n := slices.IndexFunc(w.obstacles, func(b obstacle) bool { return !b.losesWork && b.cards.has(firstReference+1) && !b.cards.has(chosen) }); n >= 0 {
		b := w.obstacles[n]
		why = fmt.Sprintf("the arms for newer cards need %s at %s:%d", b.file.at(b.token), b.file.shown, b.file.line(b.token))
	}
	s.reportAs(Error, o.token, ruleArchGuard, "the code that does the work is left out, since "+why, "write an arm that does it for ROCm, under #ifdef __HIP_PLATFORM_AMD__")
}

// users returns the cards on which the macro or inline device function around token i is used. Other code is taken to be used on all.
func (w *cardWalk) users(s *source, i int) cardSet {
	if s.outline == nil {
		s.outline = s.split()
	}
	if n := sort.Search(len(s.outline), func(n int) bool { return s.outline[n].start > i }) - 1; n >= 0 {
		it := s.outline[n]
		head := s.spell(it.start, min(it.nameAt, it.start+64))
		local := it.onDevice && !it.isKernel && (strings.Contains(strings.ToLower(head), "inline") || hasAnyPrefix(head, "static", "template"))
		if i < it.end && it.name != "" && !strings.Contains(head, "operator") && (it.isMacro || local) {
			return w.named[it.name]
		}
	}
	return everyCard
}

// A choosing is an #if that is being walked.
type choosing struct {
	outer, pending cardSet // the cards that reach it, and those of them that may not have taken an arm yet
	ported         bool
}

func (w *cardWalk) walk(s *source, current cardSet) {
	if current&^w.entered[s] == 0 || !s.visited {
		return
	}
	if w.entered[s] |= current; w.compiles[s] == nil {
		w.compiles[s] = make([]cardSet, len(s.tokens))
	}
	var chains []choosing
	var in scope
	var branches []branchOn
	compiles, includes, end := w.compiles[s], s.includes, -1 // end is that of the last directive
	for i := range s.tokens {
		if s.tokens[i].Kind == cpp.Directive {
			end = s.directiveEnd(i)
			role, conditional := s.directiveRole(i)
			if role > 0 {
				chains = append(chains, choosing{current, current, s.isPorted(i) || s.arms[i] == rocmOnly})
			}
			if last := len(chains) - 1; conditional && last >= 0 {
				for j := i; j < end; j++ {
					compiles[j] |= chains[last].outer
				}
				if current = w.enter(s, i, &chains[last], in.level() == functionLevel); role < 0 {
					current, chains = chains[last].outer, chains[:last]
				}
			} else if s.at(i+1) == "error" && s.arms[max(0, i-1)].live() {
				w.obstacles = append(w.obstacles, obstacle{file: s, token: i + 1, cards: current})
			} else if s.is(i+1, "define", "undef") && i+2 < end {
				w.define(s, i+2, i+3, end, current)
			}
		} else if i > end && s.arms[i].live() {
			in.see(s, i)
		}
		compiles[i] |= current
		for len(includes) > 0 && includes[0].token <= i {
			if includes[0].header != nil {
				w.walk(includes[0].header, current)
			}
			includes = includes[1:]
		}
		if kind := s.tokens[i].Kind; (kind == cpp.Ident || kind == cpp.Header) && s.arms[i] != cudaOnly && current != 0 {
			branches = slices.DeleteFunc(branches, func(b branchOn) bool { return b.end <= i })
			running := current
			for _, b := range branches {
				if i >= b.start {
					running &= b.cards
				}
			}
			branches = append(branches, w.see(s, i, running, i > end && in.level() == functionLevel, i < end)...)
		}
	}
}

// enter returns the cards that may take the arm of the directive at i.
func (w *cardWalk) enter(s *source, i int, chain *choosing, inFunction bool) (takers cardSet) {
	if chain.ported {
		w.byHand = w.byHand || s.comparesArch(i)
		if s.kind(s.directiveEnd(i)+1) != cpp.Directive && !s.arms[min(s.directiveEnd(i)+1, len(s.arms)-1)].live() {
			return 0
		}
		return chain.outer
	}
	if cause := w.cause(s, i+2, s.directiveEnd(i)); cause >= 0 {
		w.compareArms(s, i, cause, chain.pending, inFunction)
	}
	var absurd cardSet
	for c := range w.cards {
		t := w.takes(s, i, c)
		// A recent card with no toolkit would take an arm for old toolkits, which may define what HIP has too.
		if t == yes && c < hostPass && w.cards[c].arch >= 600 && s.comparesArch(i) && w.takes(s, i, hostPass) == no &&
			s.evaluate(i, w.macros(s, c, card{w.cards[c].arch, true})) == no {
			absurd |= chain.pending & (1 << c)
		}
		if t != no {
			takers |= chain.pending & (1 << c)
		}
		if t == yes {
			chain.pending &^= 1 << c
		}
	}
	if absurd != 0 {
		w.obstacles = append(w.obstacles, obstacle{file: s, token: i, cards: absurd})
	}
	return takers
}

// takes returns the truth of the directive at i on a card.
func (w *cardWalk) takes(s *source, i, c int) truth {
	on := w.cards[c]
	if c < hostPass && !s.comparesArch(i) { // it only tells the device's pass from the host's
		if on.arch = 1; w.keepsHostPath(s, i) {
			on.arch = 0
		}
	}
	return s.evaluate(i, w.macros(s, c, on))
}

// macros returns the values that depend on the card.
func (w *cardWalk) macros(s *source, c int, on card) macros {
	return func(name string, arguments []value) value {
		switch d := w.defined[name]; {
		case d != nil && d.call[c] != nil && arguments != nil:
			return d.call[c](arguments)
		case d != nil:
			return d.values[c]
		case !w.isNVIDIAMacro(s, name) && name != "__CUDA__": // that one is clang's, when it compiles for NVIDIA
			return unknownValue
		case name == "__CUDA_ARCH__" || name == "__CUDA_ARCH_LIST__":
			return value{truthOf(on.arch != 0), truthOf(on.arch != 0), true, on.arch}
		case on.hasToolkit && name != "__CUDA__" || w.assumesVersion(s, name):
			return recentToolkit(name)
		}
		return undefinedValue
	}
}

// cause returns the first of the tokens [i, end) whose value depends on the card, or -1.
func (w *cardWalk) cause(s *source, i, end int) int {
	return s.first(i, end, func(j int) bool {
		return s.kind(j) == cpp.Ident && (w.defined[s.at(j)] != nil || w.isNVIDIAMacro(s, s.at(j)))
	})
}

// define takes in the macro or constant whose name is token name, and whose value is the tokens [i, end). It takes an #undef too.
func (w *cardWalk) define(s *source, name, i, end int, cards cardSet) {
	d, undefines := w.defined[s.at(name)], s.at(name-1) == "undef"
	if cards == 0 || s.arms[name] == cudaOnly || d == nil && cards == w.entered[s] && w.cause(s, i, end) < 0 {
		return
	}
	next := definition{isMacro: s.isMacroName(name) || undefines}
	for c := range next.values {
		// A macro that only some cards define is undefined on the others.
		if next.values[c] = unknownValue; s.isMacroName(name) {
			next.values[c] = undefinedValue
		}
	}
	if d != nil {
		next = *d
	}
	parameters := s.arguments(name)
	if !s.hasParameters(name) {
		parameters = nil
	}
	var body *contents
	if len(parameters) > 0 {
		i = parameters[len(parameters)-1] + 1
		body = s.contents(i, end)
	} else if next.isMacro && (i == end || s.is(end-1, ";", "}", ")") && !hasAnyPrefix(s.at(i), "(", "__launch", "__attr", "__align")) {
		body = s.contents(i, end)
	}
	for c, on := range w.cards {
		if !cards.has(c) {
			continue
		}
		known := w.macros(s, c, on)
		next.values[c], next.bodies[c], next.call[c] = s.valueOf(i, end, known), body, nil
		if next.values[c].defined = yes; undefines {
			next.values[c] = undefinedValue
		} else if len(parameters) > 0 {
			next.call[c] = func(arguments []value) value {
				return s.valueOf(i, end, func(used string, _ []value) value { // a call inside it is not followed, so none can recur
					if n := slices.IndexFunc(parameters, func(j int) bool { return s.at(j-1) == used }); n >= 0 && n < len(arguments) {
						return arguments[n]
					}
					return known(used, nil)
				})
			}
		}
	}
	next.cards |= cards
	w.defined[s.at(name)] = &next
}

// see takes in the name or header at token i, which the given cards run. It returns the branches of an if that depends on the card.
func (w *cardWalk) see(s *source, i int, cards cardSet, inFunction, inDirective bool) []branchOn {
	name := s.at(i)
	switch d := w.defined[name]; {
	case s.isMacroName(i) || s.at(i-1) == "undef":
		return nil
	case s.arms[i] == shared && w.needsNVIDIA(s, i):
		w.obstacles = append(w.obstacles, obstacle{file: s, token: i, cards: cards})
	case name == "__CUDA_ARCH__" && !inDirective:
		w.obstacles = append(w.obstacles, obstacle{file: s, token: i, cards: cards & (1 << noCard)})
	case name == "if" && s.kind(i-1) != cpp.Directive:
		return w.compareBranches(s, i, cards)
	case s.isWritten(i) && s.declaresConstant(i):
		w.define(s, i, i+2, s.statementEnd(i)-1, cards)
	case d != nil && d.isMacro && (inFunction || inDirective && s.at(i+1) == "("):
		w.compare(s, i, cards&d.cards, func(ours, theirs int) bool { return d.bodies[ours].lacksWorkOf(d.bodies[theirs], nil) })
	}
	if inFunction || inDirective || !s.declares(i) {
		w.named[name] |= cards
	}
	return nil
}

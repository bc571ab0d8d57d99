package hipify

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// Where ROCm cannot take the arm that a recent NVIDIA card does, the arm that it takes must do the same work.
// Authors often leave it empty, or put a placeholder there, because their host code never launches the kernel on an old card.

// compare notes the candidates among the cards that lack work which a recent card does, at token i.
func (w *cardWalk) compare(s *source, i int, cards cardSet, lacks func(ours, theirs int) bool) {
	o := obstacle{file: s, token: i, losesWork: true}
	for ours := range hostPass {
		for theirs := firstReference; theirs < len(allCards); theirs++ {
			if cards.has(ours) && cards.has(theirs) && lacks(ours, theirs) {
				o.cards |= 1 << ours
			}
		}
	}
	if o.cards != 0 {
		w.obstacles = append(w.obstacles, o)
	}
}

// compareArms compares the arms that the cards take from the directive at i on.
func (w *cardWalk) compareArms(s *source, i, cause int, cards cardSet, inFunction bool) {
	const longestChain = 64
	var arms []int
	var bodies []*contents
	for j, ok := i, true; ok && len(arms) < longestChain; j, ok = s.nextArm[j] {
		arms, bodies = append(arms, j), append(bodies, s.contents(s.directiveEnd(j)+1, len(s.tokens)))
	}
	var after *contents
	if inFunction {
		after = s.contents(s.directiveEnd(bodies[len(bodies)-1].end)+1, -1)
	}
	bodies = append(bodies, &contents{})
	var taken [len(allCards)]int
	for c := range taken {
		// If a condition cannot be read, an old card is taken to fail it.
		least := maybe
		if c < hostPass && w.cards[c].arch < 800 && w.takes(s, i, hostPass) == maybe && w.takes(s, i, len(allCards)-1) == maybe {
			least = yes
		}
		if taken[c] = slices.IndexFunc(arms, func(arm int) bool { return w.takes(s, arm, c) >= least }); taken[c] < 0 {
			taken[c] = len(arms)
		}
	}
	w.compare(s, cause, cards, func(ours, theirs int) bool {
		body := bodies[taken[ours]]
		// Outside a function, what an arm lacks is a declaration, and the compiler will miss that.
		return (inFunction || body.hasBraces) && body.lacksWorkOf(bodies[taken[theirs]], after)
	})
}

// A branchOn is the tokens of a branch of a C++ if statement, with the cards that run them.
type branchOn struct {
	start, end int
	cards      cardSet
}

// compareBranches does the same for the if statement at token i, if the card decides its condition.
func (w *cardWalk) compareBranches(s *source, i int, cards cardSet) []branchOn {
	if s.at(i+1) == "constexpr" {
		i++
	}
	shut := s.closer(i)
	cause := w.cause(s, i, shut)
	if cause < 0 {
		return nil
	}
	middle := s.statementEnd(shut + 1)
	end := middle
	if s.at(middle) == "else" {
		end = s.statementEnd(middle + 1)
	}
	then, otherwise := branchOn{shut + 1, middle, 0}, branchOn{min(middle+1, end), end, 0}
	var bodies [len(allCards)]*contents
	for c, on := range w.cards {
		taken := &then
		switch s.valueOf(i+2, shut, w.macros(s, c, on)).truth {
		case no:
			taken = &otherwise
		case maybe:
			otherwise.cards |= 1 << c
		}
		taken.cards, bodies[c] = taken.cards|1<<c, s.contents(taken.start, taken.end)
	}
	after := s.contents(end, -1)
	w.compare(s, cause, cards, func(ours, theirs int) bool { return bodies[ours].lacksWorkOf(bodies[theirs], after) })
	return []branchOn{then, otherwise}
}

// longestArm is the most tokens that are read of an arm. It is enough to tell, and keeps deep nesting linear.
const longestArm = 2000

// statementEnd returns the token after the statement or block that starts at i.
func (s *source) statementEnd(i int) int {
	depth, last := 0, min(i+longestArm, len(s.tokens))
	for ; i < last && s.kind(i) != cpp.End; i++ {
		if depth += nesting[s.punct(i)]; depth <= 0 && s.is(i, ";", "}") {
			return i + 1
		}
	}
	return i
}

// contents says what the statements of an arm do.
type contents struct {
	end          int // the token at which it stops
	statements   int
	works        bool // some statement has an effect
	acts         bool // some statement is not a declaration
	reads        bool // some value comes from a variable or a call, and is not a constant
	givesUp      bool // some statement aborts, or returns nothing
	leaves       bool // the last statement jumps past the code that follows, or is an else that takes that code in
	hasBraces    bool
	writes, uses []string // names
	constants    []string // the variables that it declares with a constant value
	resumes      string   // the variable that the first statement tests, if that is a fallback or like "for (; i < n;"
}

var (
	// givingUp starts a statement by which an arm says that it cannot do the work.
	givingUp = regexp.MustCompile(`^(assert|__trap|__builtin_trap|__builtin_unreachable|abort|CUDA_KERNEL_ASSERT)$|UNSUPPORTED|NOT_(SUPPORTED|IMPLEMENTED)|NO_DEVICE_CODE`)
	// raises starts one by which host code says so at run time. That is no wrong result, so it counts as work.
	raises = regexp.MustCompile(`^(throw|\w+_ERROR\(|\w*CHECK\w*\(false)`)
	// optional matches the start of a statement that can be left out. That includes a wait for asynchronous copies, since ROCm has none.
	optional = regexp.MustCompile(`^(printf|static_assert|__nanosleep|__syncwarp|__builtin_(assume|prefetch)|using|typedef|\w*UNUSED|_Pragma|\(void\)|` +
		`cudaGridDependencySynchronize|cudaTriggerProgrammaticLaunchCompletion|__pipeline_(commit|wait)|` +
		`_*asm\w*\("\s*(griddepcontrol|prefetch|nanosleep|\.pragma|cp\.async[.\w]*\.(commit|wait)_))`)
	// constantName matches the names, of constants and types, that a placeholder's value is made of.
	constantName = regexp.MustCompile(`^([A-Z][A-Z\d_]*|k[A-Z]\w*|\w+_t|true|false|nullptr|unsigned|int|(float|double|half)\d?|\w*(half|bfloat16)2?|quiet_NaN|infinity)$`)
)

// contents reads the statements from token i to end, or to the end of their arm. If end is -1, it reads to the end of their block.
func (s *source) contents(i, end int) *contents {
	c, toBlockEnd := &contents{}, end < 0
	if toBlockEnd {
		end = len(s.tokens)
	}
	start, conditionals, braces := i, 0, 0
	for end = min(end, i+longestArm); i < end && braces >= 0; i++ {
		switch p := s.punct(i); {
		case s.kind(i) == cpp.Directive:
			role, conditional := s.directiveRole(i)
			if c.add(s, start, i); conditional && role <= 0 && conditionals == 0 && !toBlockEnd {
				c.end = i
				return c
			}
			conditionals, i = conditionals+role, s.directiveEnd(i)
			start = i + 1
		case s.is(i, "if", "for", "while", "switch") && s.at(i+1) == "(":
			shut := s.closer(i)
			flag := s.first(i+2, shut, func(j int) bool { return s.kind(j) == cpp.Ident })
			if c.statements == 0 && (s.at(i+2) == ";" || s.at(i) == "if" && s.isFallback(i, flag)) {
				c.resumes = s.at(flag)
			}
			for j := i + 2; j < shut; j++ { // a condition may do the work, as "if (tryFast(x))" does
				c.works = c.works || s.kind(j) == cpp.Ident && s.at(j+1) == "(" && s.at(j) != "sizeof"
				if s.at(i) == "for" && s.at(j) == "<" {
					c.writes = append(c.writes, s.at(j-1))
				}
			}
			i = max(i, shut)
			start = i + 1
		case s.at(i) == "case": // a label is no statement
			i = max(i, s.next(i, ":"))
			start = i + 1
		case s.is(i, "else", "do"):
			start, c.leaves = i+1, s.at(i) == "else"
		case (p == '{' || p == '}') && !s.is(start, "return") && !strings.Contains(s.spell(start, min(i, start+16)), "="):
			if c.hasBraces, start = true, i+1; toBlockEnd && p == '{' {
				braces++
			} else if toBlockEnd {
				braces--
			}
		case p == ';':
			c.add(s, start, i)
			start = i + 1
		}
	}
	c.add(s, start, i)
	c.end = i
	return c
}

// isFallback reports whether the if at i is like "if (!done)" or "if (status != 0)": it runs while the variable
// at token flag has the value that it was declared with, and has no other use for that value.
func (s *source) isFallback(i, flag int) bool {
	name, shut, known := s.at(flag), s.closer(i), map[string]value{}
	for j := max(0, i-longestArm); j < i; j++ {
		if s.at(j) == name && s.isWritten(j) && s.declares(j) {
			known[name] = s.valueOf(j+2, s.next(j+2, ";", ","), noMacros)
		}
	}
	runs := s.valueOf(i+2, shut, func(used string, _ []value) value { return cmp.Or(known[used], unknownValue) }).truth
	reads := s.first(shut, s.statementEnd(shut+1), func(j int) bool { return s.at(j) == name && !s.isWritten(j) }) >= 0
	return runs == yes && !reads || runs == maybe && s.at(i+2) == "!"
}

// add takes in the statement in the tokens [i, end).
func (c *contents) add(s *source, i, end int) {
	if i >= end || optional.MatchString(s.spell(i, min(end, i+4))) {
		return
	}
	c.statements++
	c.leaves = s.is(i, "return", "continue", "break", "goto")
	if givingUp.MatchString(s.at(i)) || s.at(i) == "return" && end == i+1 {
		c.givesUp = true
		return
	}
	if isAsm(s.at(i)) || raises.MatchString(s.spell(i, i+2)) {
		c.works, c.acts, c.reads = true, true, true
		return
	}
	value, declares := i, false
	for j := i; j < end && value == i && s.at(j) != "("; j++ {
		if declares = declares || s.kind(j) == cpp.Ident && s.declares(j); s.at(j) == "=" {
			value = j + 1
		}
	}
	if s.at(i) == "memset" { // only its second argument is stored
		value = s.next(i+2, ",") + 1
		end = max(value, s.next(value, ","))
	} else if value > i && !declares {
		c.writes = append(c.writes, strings.TrimLeft(s.spell(i, i+strings.Count(s.at(i), "*")), "*"))
	}
	if !declares && !c.acts { // from here on, a variable counts only where it is used
		c.acts, c.reads = true, false
	}
	for j := i; j < end; j++ {
		if name := s.at(j); s.kind(j) == cpp.Ident && name != "return" {
			c.uses = append(c.uses, name)
			isValue := !s.is(j+1, "(", "{", "<", "::") && s.spell(j+1, j+2) != ">(" || s.spell(j+1, j+2) == "()" || s.spell(j+1, j+2) == "<<"
			isValue = isValue && (c.works || s.at(i) != "return" || !slices.Contains(c.constants, name))
			c.reads = c.reads || j >= value && isValue && !constantName.MatchString(name) && (!declares || value > i && !c.acts)
		}
	}
	if declares && value > i && !c.reads {
		c.constants = append(c.constants, s.at(value-2))
	}
	c.works = c.works || !declares && (s.at(i) != "return" || c.reads) || declares && value > i && s.at(end-1) == ")"
}

// lacksWorkOf reports whether this arm leaves out work that another does. After them comes the given code, if it is not nil.
func (c *contents) lacksWorkOf(theirs, after *contents) bool {
	if c == nil || theirs == nil || c == theirs {
		return false
	}
	// A fast path skips the code after it, or tells that code what is left to do.
	if c.statements == 0 && after != nil && (theirs.leaves && !slices.ContainsFunc(theirs.writes, func(name string) bool {
		return !slices.Contains(after.uses, name)
	}) || slices.Contains(theirs.writes, after.resumes)) {
		c = after
	}
	return theirs.reads && !c.reads && (c.statements > 0 || theirs.works) || !c.works && (theirs.works || c.givesUp && !theirs.givesUp)
}

package hipify

import "github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"

// A level is the kind of braces that a token is in.
type level uint8

const (
	fileLevel level = iota
	namespaceLevel
	classLevel // also an enum or an initializer
	functionLevel
)

// A scope follows the tokens that ROCm compiles, to know where each one stands.
type scope struct {
	braces    []brace
	parens    int
	start     int  // the first token of the statement
	started   bool // whether start is set
	hasParams bool // the statement so far could be the head of a function
}

// A brace is one that is open.
type brace struct {
	level     level
	namespace *namespace
}

// A namespace is one that is open. The global one is nil.
type namespace struct {
	name  string
	outer *namespace
}

// macroScope returns the scope of a macro's body, which is taken to stand in a function.
func macroScope() scope { return scope{braces: []brace{{level: functionLevel}}} }

// takesNoParameters reports whether the parentheses after a name are an attribute's, and so not a function's.
func takesNoParameters(name string) bool {
	return hasAnyPrefix(name, "__launch", "__attr", "__align", "alignas", "decltype", "__declspec")
}

func (c *scope) see(s *source, i int) {
	if !c.started {
		c.start, c.started, c.hasParams = i, true, false
	}
	if t := &s.tokens[i]; t.Kind == cpp.Punct && delimits[s.text[t.Pos]] {
		c.seePunctuator(s, i)
	}
}

var delimits = [256]bool{'(': true, ')': true, '{': true, '}': true, ';': true}

func (c *scope) seePunctuator(s *source, i int) {
	switch s.text[s.tokens[i].Pos] {
	case '(':
		c.hasParams = c.hasParams || c.parens == 0 && !takesNoParameters(s.at(i-1))
		c.parens++
	case ')':
		c.parens = max(0, c.parens-1)
	case '{':
		next := brace{c.opens(s, i), c.inner().namespace}
		for j := c.start + 1; j < i && next.level == namespaceLevel; j++ { // each part of "namespace a::b"
			if s.kind(j) == cpp.Ident && s.at(j) != "namespace" {
				next.namespace = &namespace{s.at(j), next.namespace}
			}
		}
		c.braces, c.started = append(c.braces, next), false
	case '}':
		c.braces, c.started = c.braces[:max(0, len(c.braces)-1)], false
	case ';':
		c.started = c.parens > 0
	}
}

// opens returns the level that the "{" at i opens.
func (c *scope) opens(s *source, i int) level {
	switch {
	case c.level() == functionLevel || c.hasParams || c.start == i || s.punct(c.start) == ',': // the last two after "A() : a{0}"
		return functionLevel
	case s.at(i-2) == "extern":
		return c.level()
	case s.at(c.start) == "namespace" || s.at(c.start+1) == "namespace":
		return namespaceLevel
	}
	return classLevel
}

func (c *scope) inner() brace {
	if len(c.braces) == 0 {
		return brace{}
	}
	return c.braces[len(c.braces)-1]
}

func (c *scope) level() level { return c.inner().level }

// isLocal reports whether a name declared here belongs to one function or template: a variable or a parameter.
func (c *scope) isLocal(s *source) bool {
	return c.level() == functionLevel || c.parens > 0 || c.started && s.at(c.start) == "template"
}

// A variable is a local name, which hides any other of its spelling.
type variable struct {
	symbol
	perThread bool // its value comes from threadIdx
	perWarp   bool // and is a lane's or a warp's number
	has32Bits bool // it is an integer of 32 bits, or points to some
	isMask    bool // it takes its value and its type from a ballot
}

// variables holds the local names that are in reach.
type variables struct {
	byName map[string]variable
	hidden []hiddenVariable // what to restore as blocks end
}

type hiddenVariable struct {
	name    string
	depth   int
	old     variable
	existed bool
}

// declare adds a name that lasts while at least depth braces are open.
func (v *variables) declare(name string, depth int) {
	old, existed := v.byName[name]
	v.hidden = append(v.hidden, hiddenVariable{name, depth, old, existed})
	v.byName[name] = variable{}
}

// leave forgets the names that need more than depth braces.
func (v *variables) leave(depth int) {
	for n := len(v.hidden) - 1; n >= 0 && v.hidden[n].depth > depth; n-- {
		if h := v.hidden[n]; h.existed {
			v.byName[h.name] = h.old
		} else {
			delete(v.byName, h.name)
		}
		v.hidden = v.hidden[:n]
	}
}

var basicTypes = []string{"int", "unsigned", "auto", "long", "size_t", "int32_t", "uint32_t", "int64_t", "const"}

// declaresVariable reports whether token i is the name in the declaration of a variable or a parameter.
func (s *source) declaresVariable(i int) bool {
	switch next := s.punct(i + 1); {
	case next == '=' && s.punct(i+2) == '=':
		return false
	case next == '(':
		return s.is(i-1, "dim3", "int")
	case next != '=' && next != ';' && next != ',' && next != ')' && next != '{' && next != '[' && next != '>':
		return false
	case s.punct(i-1) == ',':
		return next == '=' || next == ';'
	case s.punct(i-1) == '&' || s.punct(i-1) == '*':
		return s.is(i-2, basicTypes...)
	}
	return s.declares(i) || s.at(i-1) == "const" && s.is(i-2, basicTypes...)
}

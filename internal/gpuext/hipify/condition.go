package hipify

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// A vendor is one of the two builds of a source.
type vendor int

const (
	rocm vendor = iota
	cuda
)

// A truth is the value of a condition, as far as the vendor alone decides it.
type truth uint8

const (
	no truth = iota
	maybe
	yes
)

func (t truth) not() truth { return yes - t }

func truthOf(b bool) truth {
	if b {
		return yes
	}
	return no
}

// A macroState is what one vendor's build knows of a macro.
type macroState uint8

const (
	undefined macroState = iota
	unknown
	zero
	one
	nonzero // defined, as a number that is not known
	opaque  // defined, as anything
)

// vendorMacros are defined by one vendor's compiler or headers.
var vendorMacros = map[string][2]macroState{
	"__HIP__": {one}, "__HIPCC__": {one}, "__HIP_PLATFORM_AMD__": {one}, "__HIP_PLATFORM_HCC__": {one},
	"HIP_VERSION": {nonzero}, "HIP_VERSION_MAJOR": {nonzero}, "ROCM_VERSION": {nonzero}, "TORCH_HIP_VERSION": {nonzero},
	"HIP_VERSION_MINOR": {opaque}, "ROCM_VERSION_MAJOR": {nonzero}, "ROCM_VERSION_MINOR": {opaque},
	"__HIP_DEVICE_COMPILE__": {unknown}, "__HIPCC_RTC__": {unknown}, "__AMDGPU__": {unknown}, "__HCC__": {unknown},
	"__HIP_PLATFORM_NVIDIA__": {undefined, one}, "__HIP_PLATFORM_NVCC__": {undefined, one},
}

// nvidiaMacros do not show that an author had ROCm in mind, but count where something else does.
var nvidiaMacros = map[string][2]macroState{
	"__CUDACC__": {undefined, one}, "__NVCC__": {undefined, one}, "__CUDA__": {undefined, unknown},
	"__CUDA_ARCH__": {undefined, unknown}, "__CUDACC_RTC__": {undefined, unknown}, "__NVPTX__": {undefined, unknown},
	"CUDA_VERSION": {undefined, nonzero}, "CUDART_VERSION": {undefined, nonzero}, "__CUDACC_VER_MAJOR__": {undefined, nonzero},
}

// rocmSwitch matches a project's own switch, such as USE_ROCM, WITH_HIP or FOO_ENABLE_HIP.
var rocmSwitch = regexp.MustCompile(`(^|_)((USE|WITH|ENABLE|HAS|HAVE|BUILD|IS|BACKEND|PLATFORM)_(ROCM|HIP|HIPBLAS)|(ROCM|HIP)_(ENABLED|BUILD|BACKEND))_*$|^_*ROCM_*$`)

// vendorMacro returns the states of a macro that tells ROCm from CUDA.
func (s *source) vendorMacro(name string) ([2]macroState, bool) {
	if sym := s.symbols[name]; sym.isSwitch() {
		return sym.states, true
	}
	if states, ok := vendorMacros[name]; ok {
		return states, true
	}
	if hasAnyPrefix(name, "__gfx", "__GFX", "__AMDGCN") {
		return [2]macroState{unknown}, true
	}
	if mentionsROCm(name) && rocmSwitch.MatchString(name) {
		if s.switches.lacks(name) {
			return [2]macroState{unknown}, true
		}
		return [2]macroState{one}, true
	}
	return [2]macroState{}, false
}

// A value is an integer in a condition. Where it is not exact, its truth may still be known.
type value struct {
	truth truth
	exact bool
	n     int64

	isDefined bool // it is that of a macro which is defined, even if as 0
}

var unknownValue = value{truth: maybe}

func exactly(n int64) value { return value{truth: truthOf(n != 0), exact: true, n: n} }

func logical(t truth) value {
	if t == maybe {
		return unknownValue
	}
	return exactly(int64(t / yes))
}

// A condition evaluates the logic, comparisons and plain arithmetic of an #if for one vendor. All else in it is unknown.
type condition struct {
	s      *source
	vendor vendor
	ported bool                            // whether to use what is known of the vendor's macros
	known  func(name string) (value, bool) // if set, the macros that have a value, which is 0 for an undefined one
	i, end int
	depth  int
}

// evaluate returns the truth of the conditional directive that starts at token i.
func (s *source) evaluate(i int, v vendor, ported bool) truth {
	return (&condition{s: s, vendor: v, ported: ported}).of(i)
}

// evaluateWith is like evaluate, but knows only the given macros.
func (s *source) evaluateWith(i int, known func(name string) (value, bool)) truth {
	return (&condition{s: s, known: known}).of(i)
}

// valueOf is like evaluateWith, for the expression in the tokens [i, end).
func (s *source) valueOf(i, end int, known func(name string) (value, bool)) value {
	return (&condition{s: s, known: known, i: i, end: end}).or()
}

func (c *condition) of(i int) truth {
	s := c.s
	c.i, c.end = i+2, s.directiveEnd(i)
	switch s.at(i + 1) {
	case "else":
		return yes
	case "ifdef", "elifdef":
		return c.defined(s.at(i + 2))
	case "ifndef", "elifndef":
		return c.defined(s.at(i + 2)).not()
	}
	return c.or().truth
}

func (c *condition) state(name string) macroState {
	states, ok := c.s.vendorMacro(name)
	if !ok {
		states, ok = nvidiaMacros[name]
	}
	if !ok || !c.ported {
		return unknown
	}
	return states[c.vendor]
}

func (c *condition) lookUp(name string) (value, bool) {
	if c.known == nil {
		return value{}, false
	}
	return c.known(name)
}

func (c *condition) defined(name string) truth {
	if v, ok := c.lookUp(name); ok {
		return max(v.truth, truthOf(v.isDefined))
	}
	if state := c.state(name); state != unknown {
		return truthOf(state != undefined)
	}
	return maybe
}

// sees reports whether the operator comes next. The lexer leaves it as single characters.
func (c *condition) sees(operator string) bool {
	for n := range len(operator) {
		if c.i+n >= c.end || c.s.at(c.i+n) != operator[n:n+1] {
			return false
		}
	}
	return true
}

func (c *condition) eat(operator string) bool {
	if !c.sees(operator) {
		return false
	}
	c.i += len(operator)
	return true
}

func (c *condition) or() value {
	v := c.and()
	for c.eat("||") {
		v = logical(max(v.truth, c.and().truth))
	}
	if c.sees("?") {
		c.skip(func() bool { return false })
		return unknownValue
	}
	return v
}

func (c *condition) and() value {
	v := c.comparison()
	for c.eat("&&") {
		v = logical(min(v.truth, c.comparison().truth))
	}
	return v
}

func (c *condition) comparison() value {
	v := c.operand(0)
	for _, operator := range []string{"==", "!=", "<=", ">=", "<", ">"} {
		if !c.sees("<<") && !c.sees(">>") && c.eat(operator) {
			v = compare(v, operator, c.operand(0))
			break
		}
	}
	if c.skip(func() bool { return c.sees("&&") || c.sees("||") || c.sees("?") }) {
		return unknownValue
	}
	return v
}

// arithmetic lists the operators that are evaluated, from those that bind least.
var arithmetic = [][]string{{"<<"}, {"+", "-"}, {"*", "/"}}

// operand reads a value made with the operators from the given level of arithmetic on.
func (c *condition) operand(level int) value {
	if level == len(arithmetic) {
		return c.unary()
	}
	v := c.operand(level + 1)
	for n := slices.IndexFunc(arithmetic[level], c.eat); n >= 0; n = slices.IndexFunc(arithmetic[level], c.eat) {
		operator, w := arithmetic[level][n], c.operand(level+1)
		if !v.exact || !w.exact || operator == "/" && w.n == 0 {
			v = unknownValue
			continue
		}
		v = exactly(map[string]int64{"<<": v.n << (w.n & 63), "+": v.n + w.n, "-": v.n - w.n, "*": v.n * w.n, "/": v.n / cmp.Or(w.n, 1)}[operator])
	}
	return v
}

func compare(a value, operator string, b value) value {
	if !a.exact || !b.exact {
		return unknownValue
	}
	less, equal := a.n < b.n, a.n == b.n
	if operator == "!=" {
		return logical(truthOf(!equal))
	}
	return logical(truthOf(equal && strings.HasSuffix(operator, "=") || less && operator[0] == '<' || !less && !equal && operator[0] == '>'))
}

// skip moves to the end of the enclosing parentheses, or to where stop holds, and reports whether it moved.
func (c *condition) skip(stop func() bool) bool {
	start := c.i
	for depth := 0; c.i < c.end && (depth > 0 || !c.sees(")") && !stop()); c.i++ {
		if c.sees("(") {
			depth++
		} else if c.sees(")") {
			depth--
		}
	}
	return c.i > start
}

func (c *condition) unary() value {
	const maxDepth = 200
	if c.i >= c.end || c.depth > maxDepth {
		return unknownValue
	}
	c.depth++
	defer func() { c.depth-- }()
	switch text := c.s.at(c.i); {
	case c.eat("!"):
		return logical(c.unary().truth.not())
	case c.eat("("):
		defer c.eat(")")
		return c.or()
	case text == "sizeof" && typeSizes[c.s.at(c.i+2)] != 0 && c.s.at(c.i+3) == ")":
		c.i += 4
		return exactly(typeSizes[c.s.at(c.i-2)])
	case text == "defined":
		c.i++
		if c.eat("(") {
			defer c.eat(")")
		}
		c.i++
		return logical(c.defined(c.s.at(c.i - 1)))
	case c.s.kind(c.i) == cpp.Number:
		c.i++
		if n, ok := integer(text); ok {
			return exactly(n)
		}
	case c.s.kind(c.i) == cpp.Ident:
		c.i++
		if v, ok := c.lookUp(text); ok {
			return v
		}
		switch c.state(text) {
		case undefined, zero:
			return exactly(0)
		case one:
			return exactly(1)
		case nonzero:
			return value{truth: yes}
		}
	}
	return unknownValue
}

func integer(text string) (int64, bool) {
	if text == "" || text[0] < '0' || text[0] > '9' {
		return 0, false
	}
	n, err := strconv.ParseInt(strings.TrimRight(text, "uUlL"), 0, 64)
	return n, err == nil
}

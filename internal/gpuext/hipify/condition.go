package hipify

import (
	"strconv"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// A truth is the value of a condition that may depend on things which are not known.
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

// A value is an integer in a condition. Where it is not exact, its truth may still be known.
type value struct {
	truth   truth
	defined truth // whether the macro that has this value is defined
	exact   bool
	n       int64
}

var unknownValue, undefinedValue = value{truth: maybe, defined: maybe}, value{exact: true}

func exactly(n int64) value { return value{truthOf(n != 0), yes, true, n} }

func logical(t truth) value { return value{t, yes, t != maybe, int64(t / yes)} }

// macros gives the value of a name. The arguments are nil unless it is called.
type macros func(name string, arguments []value) value

func noMacros(string, []value) value { return unknownValue }

// evaluate returns the truth of the conditional directive that starts at token i.
func (s *source) evaluate(i int, known macros) truth {
	switch s.at(i + 1) {
	case "else":
		return yes
	case "ifdef", "elifdef":
		return known(s.at(i+2), nil).defined
	case "ifndef", "elifndef":
		return known(s.at(i+2), nil).defined.not()
	}
	return s.valueOf(i+2, s.directiveEnd(i), known).truth
}

// valueOf evaluates the logic, comparisons and arithmetic in the tokens [i, end). All else in them is unknown.
func (s *source) valueOf(i, end int, known macros) value {
	return (&expression{source: s, known: known, i: i, end: end}).binary(0)
}

type expression struct {
	*source
	known         macros
	i, end, depth int
}

var precedence = map[string]int{"?": 1, "||": 2, "&&": 3, "|": 4, "^": 5, "&": 6, "==": 7, "!=": 7,
	"<": 8, "<=": 8, ">": 8, ">=": 8, "<<": 9, ">>": 9, "+": 10, "-": 10, "*": 11, "/": 11, "%": 11}

// binary reads an operand, and the operators after it that bind more tightly than the given precedence.
func (e *expression) binary(above int) value {
	v := e.operand()
	for e.i < e.end && e.at(e.i) != ")" {
		operator := e.at(e.i) + e.at(e.i+1) // the lexer leaves it as single characters
		if precedence[operator] == 0 {
			operator = e.at(e.i)
		}
		switch p := precedence[operator]; {
		case p == 0: // a member, an index or the like
			e.operand()
			v = unknownValue
		case p <= above:
			return v
		default:
			e.i += len(operator)
			v = apply(v, operator, e.binary(p))
		}
	}
	return v
}

func apply(x value, operator string, y value) value {
	a, b := x.n, y.n
	switch {
	case operator == "||":
		return logical(max(x.truth, y.truth))
	case operator == "&&":
		return logical(min(x.truth, y.truth))
	case !x.exact || !y.exact || operator == "?" || b == 0 && (operator == "/" || operator == "%"):
		return unknownValue
	case operator == "/":
		return exactly(a / b)
	case operator == "%":
		return exactly(a % b)
	}
	if holds, compares := map[string]bool{"==": a == b, "!=": a != b, "<": a < b, "<=": a <= b, ">": a > b, ">=": a >= b}[operator]; compares {
		return logical(truthOf(holds))
	}
	return exactly(map[string]int64{"|": a | b, "^": a ^ b, "&": a & b, "<<": a << (b & 63), ">>": a >> (b & 63), "+": a + b, "-": a - b, "*": a * b}[operator])
}

func (e *expression) operand() value {
	const maxDepth = 200
	i := e.i
	if i >= e.end || e.at(i) == ")" {
		return unknownValue
	}
	e.i, e.depth = i+1, e.depth+1
	defer func() { e.depth-- }()
	switch text := e.at(i); {
	case e.depth > maxDepth:
	case text == "!":
		return logical(e.operand().truth.not())
	case text == "(":
		v := e.binary(0)
		e.i++
		return v
	case text == "true" || text == "false":
		return logical(truthOf(text == "true"))
	case text == "defined":
		parentheses := strings.Count(e.at(i+1), "(")
		e.i += 1 + 2*parentheses
		return logical(e.known(e.at(i+1+parentheses), nil).defined)
	case e.kind(i) == cpp.Ident:
		var arguments []value
		for _, end := range e.arguments(i) {
			arguments, e.i = append(arguments, e.valueOf(e.i+1, end, e.known)), end
		}
		e.i += min(1, len(arguments))
		return e.known(text, arguments)
	default:
		if n, ok := integer(text); ok {
			return exactly(n)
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

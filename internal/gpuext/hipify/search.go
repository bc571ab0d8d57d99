package hipify

import "github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"

// Searches among tokens. Each returns -1 if it finds nothing.

// reach is the most tokens that a search for a bracket reads. It keeps translation linear where none is closed.
const reach = 200

// nesting says how each punctuator changes the depth of brackets.
var nesting = [256]int{'(': 1, '[': 1, '{': 1, ')': -1, ']': -1, '}': -1}

// first returns the first of the tokens [i, end) that passes the test.
func (s *source) first(i, end int, test func(j int) bool) int {
	for j := max(0, i); j < min(end, len(s.tokens)); j++ {
		if test(j) {
			return j
		}
	}
	return -1
}

// mentions reports whether any of the tokens [i, end) is one of the texts.
func (s *source) mentions(i, end int, texts ...string) bool {
	return s.first(i, end, func(j int) bool { return s.is(j, texts...) }) >= 0
}

// next returns the first token from i that is one of the texts, within the same brackets and the same directive, if it is in one.
func (s *source) next(i int, texts ...string) int {
	for j, depth := i, 0; j < i+reach && depth >= 0 && s.kind(j) != cpp.End; j++ {
		if s.kind(j) == cpp.Directive {
			j = s.directiveEnd(j)
		} else if depth == 0 && s.is(j, texts...) {
			return j
		}
		depth += nesting[s.punct(j)]
	}
	return -1
}

// closer returns the ")" of the call at i.
func (s *source) closer(i int) int {
	if s.punct(i+1) != '(' {
		return -1
	}
	return s.next(i+2, ")")
}

// arguments returns the token that ends each argument of the call at i: the commas, and then its ")".
func (s *source) arguments(i int) (ends []int) {
	for j, end := i+1, s.closer(i); 0 <= j && j < end; ends = append(ends, j) {
		j = s.next(j+1, ",", ")")
	}
	return ends
}

// opener returns the bracket that token i closes.
func (s *source) opener(i int) int {
	for j, depth := i, 0; j > i-reach && s.kind(j) != cpp.End; j-- {
		if depth += nesting[s.punct(j)]; depth >= 0 {
			return j
		}
	}
	return -1
}

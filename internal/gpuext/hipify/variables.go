package hipify

import "github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"

// CUDA has two names for some types, such as cudaError and cudaError_t, and programs use the first for variables of the
// second. HIP has one name for both, so such a variable would hide its own type if it were renamed.

// learnVariable records whether the identifier at i declares such a variable.
func (p *project) learnVariable(s *source, i int) {
	name, names := s.at(i), builtin().names
	if names.has(name) && names.entries[name+"_t"] == names.entries[name] &&
		s.is(i+1, "=", ";", ",", ")", "[") && (s.declares(i) || s.is(i-1, "*", "&")) && !s.mentions(i-3, i-1, "typedef") {
		p.variables[name] = true
	}
}

// isVariable reports whether token i names such a variable. Any file may have declared it, since macros use their includer's.
func (p *project) isVariable(s *source, i int) bool {
	if !p.variables[s.at(i)] {
		return false
	}
	declaration := s.kind(i+1) == cpp.Ident && !s.is(i+1, notTypes...) || s.is(i+1, "::", "*", "&") && s.at(i+2) != "&"
	cast := s.at(i-1) == "(" && s.at(i+1) == ")" && (s.kind(i-2) != cpp.Ident || s.at(i-2) == "return") &&
		(s.kind(i+2) == cpp.Ident || s.kind(i+2) == cpp.Number || s.at(i+2) == "(")
	argument := s.at(i-1) == "<" && s.at(i-2) != "<" && s.is(i+1, ">", ",")
	return !declaration && !cast && !argument && !s.is(i-1, "enum", "const") && s.at(i-3) != "using"
}

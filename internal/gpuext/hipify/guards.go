package hipify

import (
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// An arm says who compiles a token.
type arm uint8

const (
	shared   arm = iota // both vendors, or not known
	rocmOnly            // ported by hand
	disabled            // under #if 0: translated, but never reported
	cudaOnly            // ROCm never sees it, or it is the guard itself: left alone
)

// live reports whether ROCm may compile it.
func (a arm) live() bool { return a <= rocmOnly }

// A chain is an #if with its #elif and #else arms.
type chain struct {
	outer        arm
	ported       bool                 // one of its conditions tells ROCm from CUDA
	takes, taken [thisBuild + 1]truth // whether the current arm is taken from each viewpoint, and whether an earlier one was
	both         bool                 // an earlier arm is shared
	certain      bool                 // the vendor of the current arm always takes it
	missing      string               // a switch that it has tested and that the build lacks

	// Under "#ifndef __CUDACC__" is code for host compilers, which is translated but of no use to hipcc.
	hostOnly, outerHostOnly bool
}

// enter returns who compiles the arm that starts with the directive at token i.
func (c *chain) enter(s *source, i int) arm {
	for v := range c.takes {
		t := s.evaluate(i, s.macrosOf(viewpoint(v)))
		c.takes[v], c.taken[v] = min(t, c.taken[v].not()), max(c.taken[v], t)
	}
	c.hostOnly = c.outerHostOnly || !c.ported && c.takes[cuda] == no
	c.certain = c.ported && c.outer == shared && max(c.takes[rocm], c.takes[cuda]) == yes
	switch {
	case c.takes[anyone] == no:
		return max(c.outer, disabled)
	case !c.ported || c.takes[rocm] != no && c.takes[cuda] != no:
		c.both = true
	case c.takes[rocm] != no:
		return max(c.outer, rocmOnly)
	case c.takes[cuda] != no || !c.both:
		return cudaOnly
	}
	// This is also the #else of "either GPU compiler", which host compilers see in both builds.
	return c.outer
}

var directiveRoles = map[string]int{"if": 1, "ifdef": 1, "ifndef": 1, "elif": 0, "elifdef": 0, "elifndef": 0, "else": 0, "endif": -1}

// directiveRole returns +1 for a directive that opens a chain, 0 for one that continues it, -1 for #endif.
func (s *source) directiveRole(i int) (role int, conditional bool) {
	if s.kind(i) == cpp.Directive {
		role, conditional = directiveRoles[s.at(i+1)]
	}
	return role, conditional
}

// nextArms links each conditional directive to the next #elif or #else of its chain.
func (s *source) nextArms() map[int]int {
	next := map[int]int{}
	var open []int
	for i := range s.tokens {
		role, conditional := s.directiveRole(i)
		switch last := len(open) - 1; {
		case role > 0:
			open = append(open, i)
		case !conditional || last < 0:
		case role < 0:
			open = open[:last]
		default:
			next[open[last]], open[last] = i, i
		}
	}
	return next
}

// isPorted reports whether any condition of the chain that starts at token i tells ROCm from CUDA.
func (s *source) isPorted(i int) bool {
	for ok := true; ok; i, ok = s.nextArm[i] {
		if tests, compares := s.usesMacro(i, func(name string) bool { _, is := s.vendorMacro(name); return is }); tests || compares {
			return true
		}
	}
	return false
}

// scan walks a file as the preprocessor would, entering the project's headers where they are included.
// It fills in arms, includes, symbols and traits.
func (p *project) scan(s, includer *source) {
	if s.visited {
		return
	}
	s.visited, s.project, s.includer, s.symbols = true, p, includer, definedWidths(p.opt.Defines)
	if includer != nil {
		s.symbols.inherit(includer.symbols)
	}
	p.markNotable(s)
	var in scope
	inMacro := macroScope()
	s.arms = make([]arm, len(s.tokens))
	s.nextArm = s.nextArms()
	var chains []chain
	current := shared
	if s.extension() == ".hip" {
		current = rocmOnly
	}

	for i := s.skipPreludes(); i < len(s.tokens); i++ {
		if s.tokens[i].Kind != cpp.Directive {
			s.arms[i] = current
			if current.live() {
				s.traits |= hasCode
				in.see(s, i)
			}
			if s.tokens[i].Kind == cpp.Ident && current != disabled {
				p.learn(s, i, current, &in)
			}
			continue
		}
		end, line := s.directiveEnd(i), current
		role, conditional := s.directiveRole(i)
		hostOnly := len(chains) > 0 && chains[len(chains)-1].hostOnly
		if role > 0 {
			chains = append(chains, chain{outer: current, outerHostOnly: hostOnly, ported: s.isPorted(i)})
		}
		switch last := len(chains) - 1; {
		case conditional && last >= 0:
			c := &chains[last]
			if line = c.outer; c.ported {
				line = cudaOnly
			}
			if role < 0 {
				current, chains = c.outer, chains[:last]
			} else {
				current = c.enter(s, i)
				s.checkWidthSwitch(c, i, current)
				if _, compares := s.usesMacro(i, func(name string) bool { return name == "C10_WARP_SIZE" }); compares {
					s.traits |= hasTorchWaves
				}
				for j, compared := i+2, s.comparesArch(i); j < end && line == shared; j++ {
					s.learnNVIDIAMacro(s.at(j), compared)
				}
			}
		case s.is(i+1, "error", "warning"):
			line = cudaOnly
		case s.kind(i+2) == cpp.Header:
			traits := p.include(s, i+2, current, in.level() != fileLevel)
			switch {
			case hostOnly:
				traits &= usesTorch | testsNVIDIA
			case s.traits&hasRuntime != 0:
				traits &^= lateRuntime
			case s.traits&hasCode != 0 && traits&hasRuntime != 0 && current == shared:
				traits |= lateRuntime
			}
			s.traits |= traits
		case s.isMacroName(i+2) && s.kind(i+2) == cpp.Ident && current != disabled:
			s.learnMacro(i+2, current, last >= 0 && chains[last].certain)
			if current.live() && p.opt.AllDefines && mentionsROCm(s.at(i+2)) {
				p.given[s.at(i+2)] = true
			}
			for j := i + 3; j < end; j++ {
				if s.tokens[j].Kind == cpp.Ident {
					p.learn(s, j, current, &inMacro)
				}
			}
		}
		for ; i < end; i++ {
			s.arms[i] = line
		}
		s.arms[end] = line
	}
	p.order, p.usesTorch = append(p.order, s), p.usesTorch || s.traits&usesTorch != 0
}

func (p *project) learn(s *source, i int, where arm, in *scope) {
	if next := s.punct(i + 1); s.roles[i] == 0 && next != '=' && (next != '{' || where != rocmOnly) { // any name may be a constant for a width
		return
	}
	name := s.at(i)
	s.learnName(i, name, where, in)
	if where == shared {
		s.learnNVIDIAMacro(name, true)
	}
	p.learnVariable(s, i)
	p.learnProperties(s, i, name)
	p.learnOverloads(s, i, name, where, in)
}

// skipPreludes sets aside what earlier translations put before the file, and returns its first token.
func (s *source) skipPreludes() int {
	rest := strings.TrimPrefix(s.text, cpp.BOM)
	for strings.HasPrefix(rest, preludeStart) {
		_, after, ok := strings.Cut(rest, preludeEnd)
		if !ok {
			break
		}
		rest = strings.TrimLeft(after, "\r\n")
		s.traits, s.isOutput = s.traits|hasRuntime|writtenForHIP, true
	}
	i := 0
	for ; i < len(s.tokens) && int(s.tokens[i].Pos) < len(s.text)-len(rest); i++ {
		s.arms[i] = cudaOnly
	}
	return i
}

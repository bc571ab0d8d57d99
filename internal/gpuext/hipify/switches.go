package hipify

// A width of 64 under "#ifdef SWITCH" is the wave's only if the switch is on when ROCm compiles, and shuffles must agree with it.

// checkWidthSwitch reports a width of 64, in the chain's arm that starts at token i, that the shuffles may not have.
func (s *source) checkWidthSwitch(c *chain, i int, where arm) {
	end := s.directiveEnd(i)
	for j := i + 2; j < end && c.ported && c.missing == ""; j++ {
		if name := s.at(j); s.project.lacksSwitch(name) && vendorMacros[name] == [2]macroState{} && !s.symbols[name].isSwitch() {
			c.missing = name
		}
	}
	givesDefault := s.at(i+1) == "ifndef" && s.isMacroName(end+3) && s.at(end+3) == s.at(i+2) // or it is an include guard
	switch width := s.widthOf64(end); {
	case width < 0 || !where.live() || givesDefault || s.extension() == ".hip":
	case where == shared && c.takes[thisBuild] != no:
		s.reportAs(severityOf(c.takes[thisBuild] == yes), width, ruleMixedWidth,
			s.at(width)+" is 64 under a condition that is not known to mean ROCm, so warp functions keep 32 lanes", "test USE_ROCM or __HIP_PLATFORM_AMD__")
	case where == rocmOnly && c.missing != "" && c.takes[rocm] != yes:
		s.reportAs(Error, width, ruleMixedWidth, s.at(width)+" is 64 only if "+c.missing+" is on, and this build does not turn it on", "pass -D "+c.missing+", or test USE_ROCM")
	}
}

// widthOf64 returns the name, such as WARP_SIZE, that is given the value 64 early in the arm from token i, or -1.
func (s *source) widthOf64(i int) int {
	for j := i; j < min(i+reach, len(s.tokens)); j++ {
		if _, conditional := s.directiveRole(j); conditional {
			break
		}
		if s.at(j) == "64" && s.is(j+1, ";", "") {
			name := j - 1
			if s.at(name) == "=" {
				name--
			}
			if (s.isMacroName(name) || s.declaresConstant(name)) && namesAWidth(s.at(name)) {
				return name
			}
		}
	}
	return -1
}

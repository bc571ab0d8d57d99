package hipify

import (
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// Code learns the size of a warp in three ways: warpSize, the member of that name in a device's properties,
// and a device's attribute. In code for 32 lanes each of them is made to give 32.

// holdsTo32 reports whether token i is one of PyTorch's two names for the wave's width, and is to be treated as warpSize is.
func (s *source) holdsTo32(i int) bool {
	return s.project.opt.assumed&has32Lanes != 0 &&
		(s.at(i) == "C10_WARP_SIZE" || s.spell(i-4, i+2) == "at::cuda::warp_size()" && s.at(i-5) != "::") && !s.meansWave(s.author(i))
}

// isBuiltIn reports whether the warpSize at i, which no local name hides, is read as CUDA's variable.
func (s *source) isBuiltIn(i int) bool {
	qualified := s.at(i-1) == "::" && (s.kind(i-2) == cpp.Ident && !s.is(i-2, notTypes...) || s.at(i-2) == ">")
	return !qualified && !s.isWritten(i) && !s.is(i+1, "(", "##", "::") && s.kind(i+1) != cpp.Number && s.at(i+1) != "warpSize" && !s.is(i-1, "#", "##", "using") && s.at(i-2) != "using"
}

// meansOwn reports whether the warpSize at i is the one that the project declares. One in a namespace hides nothing outside it.
func (e *examiner) meansOwn(i int, sym symbol) bool {
	if !sym.own || sym.isGlobal {
		return sym.own
	}
	return !e.isBuiltIn(i) || e.at(i-1) != "::" && (e.usesWarpSize || e.it.seesOwnWarpSize())
}

func (s *source) isWritten(i int) bool { return s.at(i+1) == "=" && s.at(i+2) != "=" }

// learnProperties records the variable that holds a device's properties, if the name at i is their type or returns them.
func (p *project) learnProperties(s *source, i int, name string) {
	switch name {
	case "cudaDeviceProp", "hipDeviceProp_t":
		for i++; s.is(i, "*", "&", "const", ">"); {
			i++
		}
		p.properties[s.at(i)] = true
	case "getCurrentDeviceProperties", "getDeviceProperties":
		if i = s.objectStart(i) - 1; s.at(i) == "*" {
			i--
		}
		if s.at(i) == "=" {
			p.properties[s.at(i-1)] = true
		}
	}
}

// objectStart returns the first token of the expression that ends at i, such as a::b(c)[d].e, or -1 if that is not plain.
func (s *source) objectStart(i int) int {
	const mostParts = 32
	isOperand := func(j int) bool {
		return s.kind(j) == cpp.Ident && !s.is(j, notTypes...) && !s.isMacroName(j) && s.arms[j] == s.arms[i]
	}
	for range mostParts {
		switch {
		case s.is(i, ")", "]"):
			open := s.opener(i)
			if open < 0 || s.at(open-1) == ">" && s.at(open) == "(" && s.touches(open-1) {
				return -1
			}
			if !isOperand(open-1) && s.at(open) == "(" {
				return open
			}
			i = open - 1
		case !isOperand(i):
			return -1
		case s.is(i-1, ".", "->") || s.at(i-1) == "::" && isOperand(i-2):
			i -= 2
		case s.at(i-1) == "::":
			return i - 1
		default:
			return i
		}
	}
	return -1
}

// isProperty reports whether the member at i is known to be of a device's properties.
func (s *source) isProperty(i int, properties map[string]bool) bool {
	object := i - 2
	if s.is(object, ")", "]") {
		object = s.opener(object) - 1
	}
	return s.is(i-1, ".", "->") && (properties[s.at(object)] || strings.Contains(strings.ToLower(s.at(object)), "prop"))
}

// isWarpProperty reports whether the member at i reads the device's warpSize. It does unless the project has one too.
func (s *source) isWarpProperty(i int, projectHasOne bool, properties map[string]bool) bool {
	return !s.isWritten(i) && s.at(i+1) != "(" && s.at(i-2) != "this" && (!projectHasOne || s.isProperty(i, properties))
}

var (
	attributeGetters = []string{"cudaDeviceGetAttribute", "cuDeviceGetAttribute"}
	warpAttributes   = []string{"cudaDevAttrWarpSize", "CU_DEVICE_ATTRIBUTE_WARP_SIZE"}
)

// asksForWarpAttribute reports whether token i starts a call that asks a device for the size of its warps.
func (s *source) asksForWarpAttribute(i int) bool {
	return s.is(i, attributeGetters...) && s.mentions(i, s.closer(i), warpAttributes...)
}

// giveWarpSize makes token i, which asks for the size of a warp, give 32. It reports whether that is all that the token needs.
func (s *source) giveWarpSize(i int) bool {
	refuse := func() {
		s.reportAs(Error, i, ruleMixedWidth, "this reads the wave's width, which is 64 on some AMD cards, in code for 32 lanes", "write 32")
	}
	switch {
	case s.is(i, warpAttributes...): // it goes to a getter that is out of sight
		refuse()
		return false
	case s.is(i, attributeGetters...):
		s.replace(i, s.supply("warp_attribute"))
	case s.at(i) == "warp_size":
		s.replaceName(i-4, i, "int")
		s.insert(i+2, "32")
	case s.is(i-1, ".", "->"):
		start := s.objectStart(i - 2)
		if start < 0 || s.at(start-1) == "&" && s.is(start-2, "(", ",", "=") {
			refuse()
			break
		}
		s.insert(start, "((void)")
		s.replace(i-1, ", ")
		s.replace(i, "32)")
	case s.at(i-1) == "::":
		s.replace(i-1, " ")
		fallthrough
	default:
		s.replace(i, "32")
	}
	return true
}

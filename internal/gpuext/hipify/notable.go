package hipify

import (
	"strings"
	"sync"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// Nine names in ten are the project's own, and no rule is about them. One test of each spares them all the others.

// A role is what a token has been found to be.
type role uint8

const (
	notable      role = 1 << iota // a name that some rule of scan's or rewrite's may be about
	choosesWidth                  // it asks for the size of a warp, and must get 32
	needsWidth                    // it is a warp function of HIP's or PyTorch's that must be kept to 32 lanes
	ownHeader                     // it names a header of the project
	followsWave                   // it is in code whose warp is the whole wave
)

func (s *source) isNative(i int) bool { return s.roles[i]&followsWave != 0 }

// ruleNames are the names that rules are about, apart from the table's and those that start with an underscore.
// The tests translate every sample with all names notable too, which shows one that is missing here.
const ruleNames = `asm at atomicAdd blockDim blockIdx c10 cub getCurrentDeviceProperties getDeviceProperties half half2 hipcub hipDeviceProp_t
	major max min threadIdx torch USE_CUDA warpSize`

var notableNames = sync.OnceValue(func() *dictionary {
	d, t := newDictionary(0), builtin()
	for name := range strings.FieldsSeq(ruleNames) {
		d.add(name, name)
	}
	for i := range d.filter {
		d.filter[i] |= t.names.filter[i] | t.torchV1.filter[i]
	}
	return d
})

// markNotable starts the roles of a file's tokens.
func (p *project) markNotable(s *source) {
	s.roles = make([]role, len(s.tokens))
	names, mapped := notableNames(), len(p.userNames.entries) > 0
	for i := range s.tokens {
		t := &s.tokens[i]
		if t.Kind != cpp.Ident {
			continue
		}
		name := s.text[t.Pos:t.End]
		if name[0] == '_' || names.mayStart(name) || t.Spliced || p.opt.allNotable || mapped && p.userNames.mayStart(name) ||
			strings.HasPrefix(name, "tex") || strings.HasPrefix(name, "surf") || strings.HasPrefix(name, "CU") {
			s.roles[i] = notable
		}
	}
}

package hipify

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// outputName names a file as PyTorch's hipify does for an extension: .cu becomes .hip and "cuda" becomes "hip",
// and a file that changes but would keep its path gets "_hip". One that neither changes nor moves keeps its name.
func outputName(rel string, changed bool) string {
	dir, base := filepath.Split(rel)
	ext := filepath.Ext(base)
	stem := strings.TrimSuffix(base, ext)
	newDir := hipSpelling.Replace(dir)
	switch {
	case ext == ".cu":
		ext = ".hip"
	case newDir == dir && (!changed || ext == ".hip"):
		return rel
	}
	if name := newDir + hipSpelling.Replace(stem) + ext; name != rel {
		return name
	}
	return dir + stem + "_hip" + ext
}

// name gives each source its output's name, and points includes at those names.
func (p *project) name(root string, sources []*source) error {
	rel := func(s *source) string { return strings.TrimLeft(s.path[len(root):], string(filepath.Separator)) }
	for _, s := range sources {
		s.name = rel(s)
	}
	if p.opt.KeepNames {
		return nil
	}
	// Following a renamed header changes a file, which may rename it in turn. Headers come first, so only a cycle takes more rounds.
	for again := true; again; {
		again = false
		for _, s := range p.order {
			if s.selected && s.name == rel(s) {
				s.name = outputName(s.name, s.changed() || slices.ContainsFunc(s.includes, func(inc include) bool { return p.newSpelling(root, s, inc) != "" }))
				again = again || s.name != rel(s)
			}
		}
	}
	owners := map[string]*source{}
	for _, s := range sources {
		if other := owners[s.name]; other != nil {
			return fmt.Errorf("%s and %s would both become %s; exclude one of them, or keep the names", other.shown, s.shown, s.name)
		}
		owners[s.name] = s
		for _, inc := range s.includes {
			if name := p.newSpelling(root, s, inc); name != "" {
				s.replaceHeader(inc.token, name)
			} else if slices.ContainsFunc(inc.rivals, func(h *source) bool { return h.name != rel(h) }) {
				s.report(inc.token, ruleInclude, fmt.Sprintf("this could be %s or %s, so it does not follow their new names", inc.rivals[0].shown, inc.rivals[1].shown),
					"pass the build's include folders with -I")
			}
		}
	}
	return nil
}

// newSpelling returns what an include must say to reach its header's output, or "" if it already does.
func (p *project) newSpelling(root string, s *source, inc include) string {
	if inc.header == nil || !inc.header.selected {
		return ""
	}
	old := s.headerName(inc.token)
	if _, mapped := p.userHeaders[old]; mapped && s.extension() != ".hip" {
		return ""
	}
	base := inc.base
	if within(root, base) {
		base = filepath.Join(root, hipSpelling.Replace(base[len(root):]))
	}
	target := filepath.Join(root, inc.header.name)
	name, err := filepath.Rel(base, target)
	if err != nil || filepath.Join(base, strings.ReplaceAll(old, `\`, "/")) == target {
		return ""
	}
	return filepath.ToSlash(name)
}

package hipify

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

var (
	ruleInclude       = rule("ambiguous-include", "An include could name several files that are renamed.")
	ruleArchGuard     = rule("arch-guard", "A test of NVIDIA's architecture leaves work out on ROCm.")
	ruleGuardedName   = rule("guarded-name", "Code that only ROCm compiles uses a CUDA name.")
	ruleInlinePTX     = rule("inline-ptx", "Inline PTX does not assemble for AMD cards.")
	ruleMixedWidth    = rule("mixed-warp-width", "Code counts on 32 lanes and also follows the wave's width.")
	ruleNoCounterpart = rule("no-counterpart", "A CUDA name or header has no HIP counterpart.")
	rulePastedName    = rule("pasted-name", "A CUDA name is put together by the preprocessor.")
	ruleVersionGuard  = rule("version-guard", "NVIDIA's version macros are not defined on ROCm.")
	ruleWarpSpin      = rule("warp-spin", "A warp may wait for another that is in the same wave.")
	ruleWarpBarrier   = rule("warp-barrier", "Only some warps of a block reach a barrier.")
	ruleCapability    = rule("compute-capability", "AMD cards give compute capabilities that mean something else.")
	ruleLoadedName    = rule("loaded-name", "A string names a library or function of NVIDIA's to load.")
	ruleSharedMemory  = rule("shared-memory", "A kernel asks for more shared memory than the card has.")
	ruleTexture       = rule("texture", "Some AMD cards have no texture units.")

	// RuleCompiler is the rule of a compiler's errors, when they are reported as findings.
	RuleCompiler = rule("compile-error", "The translation does not compile.")
)

// A Rule is a kind of finding.
type Rule struct{ Name, Summary string }

// Rules lists every kind of finding.
var Rules []Rule

func rule(name, summary string) string {
	Rules = append(Rules, Rule{name, summary})
	return name
}

// RetiredRules find nothing any more, but settings files may still allow them.
var RetiredRules = []string{"redefinition", "warp-edge", "warp-size-constant"}

// A note is a finding whose place is known only as a token.
type note struct {
	token int
	Finding
}

// report makes a warning, and reportAs a finding of either severity. A warning about an arm that no chosen card takes is dropped.
func (s *source) report(token int, rule, message, advice string) {
	s.reportAs(Warning, token, rule, message, advice)
}

func (s *source) reportAs(severity string, token int, rule, message, advice string) {
	if s.arms[token].live() && (severity == Error || s.isWhole || s.compiled == nil || s.compiled[token]) {
		s.notes = append(s.notes, note{token, Finding{File: s.shown, Rule: rule, Message: message, Advice: advice, Severity: severity}})
	}
}

// indexLines returns the offset at which each line starts.
func indexLines(text string) []uint32 {
	starts := []uint32{uint32(len(text) - len(strings.TrimPrefix(text, cpp.BOM)))}
	for i := range len(text) {
		if text[i] == '\n' || text[i] == '\r' && !strings.HasPrefix(text[i+1:], "\n") {
			starts = append(starts, uint32(i+1))
		}
	}
	return starts
}

// lineAt returns the line that holds an offset of the text, and line that of a token.
func (s *source) lineAt(pos uint32) int {
	if s.lines == nil {
		s.lines = indexLines(s.text)
	}
	n, _ := slices.BinarySearch(s.lines, pos+1)
	return n
}

func (s *source) line(token int) int { return s.lineAt(s.tokens[token].Pos) }

var silencer = regexp.MustCompile(`gpuext:\s*ignore(-next-line)?\b(?:\s*[\[(]([^\])]*)[\])])?`)

type silenced struct {
	line int
	rule string // "" for all
}

func (s *source) silenced() map[silenced]bool {
	set := map[silenced]bool{}
	for _, c := range s.comments {
		match := silencer.FindStringSubmatch(c.Text(s.text))
		if match == nil {
			continue
		}
		line := s.lineAt(c.Pos)
		if match[1] != "" {
			line = s.lineAt(c.End-1) + 1
		}
		for rule := range strings.SplitSeq(match[2], ",") {
			set[silenced{line, strings.TrimSpace(rule)}] = true
		}
	}
	return set
}

func (s *source) findings() []Finding {
	if len(s.notes) == 0 {
		return nil
	}
	// Of two findings of one rule at one place, the error says more, so it sorts first and stays.
	slices.SortStableFunc(s.notes, func(a, b note) int { return cmp.Or(a.token-b.token, cmp.Compare(a.Severity, b.Severity)) })
	quiet := s.silenced()
	var findings []Finding
	counted, column := uint32(0), 0 // carried along a line, which may be very long
	for _, n := range slices.CompactFunc(s.notes, func(a, b note) bool { return a.token == b.token && a.Rule == b.Rule }) {
		pos, line := s.tokens[n.token].Pos, s.line(n.token)
		if counted <= s.lines[line-1] {
			counted, column = s.lines[line-1], 1
		}
		counted, column = pos, column+utf8.RuneCountInString(s.text[counted:pos])
		if n.Line, n.Column = line, column; !quiet[silenced{line, ""}] && !quiet[silenced{line, n.Rule}] {
			findings = append(findings, n.Finding)
		}
	}
	return findings
}

package hipify

import (
	"cmp"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

const (
	ruleArchGuard     = "arch-guard"
	ruleGuardedName   = "guarded-name"
	ruleInclude       = "ambiguous-include"
	ruleInlinePTX     = "inline-ptx"
	ruleMixedWidth    = "mixed-warp-width"
	ruleNoCounterpart = "no-counterpart"
	rulePastedName    = "pasted-name"
	ruleVersionGuard  = "version-guard"
	ruleWarpBarrier   = "warp-barrier"
	ruleWarpSpin      = "warp-spin"
	ruleCapability    = "compute-capability"
	ruleLoadedName    = "loaded-name"
	ruleSharedMemory  = "shared-memory"
	ruleTexture       = "texture"

	// RuleCompiler is the rule of a compiler's errors, when they are reported as findings.
	RuleCompiler = "compile-error"
)

// A Rule is a kind of finding.
type Rule struct{ Name, Summary string }

// Rules lists every kind of finding.
var Rules = []Rule{
	{ruleInclude, "An include could name several files that are renamed."},
	{ruleArchGuard, "A test of NVIDIA's architecture leaves work out on ROCm."},
	{ruleGuardedName, "Code that only ROCm compiles uses a CUDA name."},
	{ruleInlinePTX, "Inline PTX does not assemble for AMD cards."},
	{ruleMixedWidth, "Code counts on 32 lanes and also follows the wave's width."},
	{ruleNoCounterpart, "A CUDA name or header has no HIP counterpart."},
	{rulePastedName, "A CUDA name is put together by the preprocessor."},
	{ruleVersionGuard, "NVIDIA's version macros are not defined on ROCm."},
	{ruleWarpSpin, "A warp may wait for another that is in the same wave."},
	{ruleWarpBarrier, "Only some warps of a block reach a barrier."},
	{ruleCapability, "AMD cards give compute capabilities that mean something else."},
	{ruleLoadedName, "A string names a library or function of NVIDIA's to load."},
	{ruleSharedMemory, "A kernel asks for more shared memory than the card has."},
	{ruleTexture, "Some AMD cards have no texture units."},
	{RuleCompiler, "The translation does not compile."},
}

// RetiredRules find nothing any more, but settings files may still allow them.
var RetiredRules = []string{"redefinition", "warp-edge", "warp-size-constant"}

// A note is a finding whose line is not known yet.
type note struct {
	token                 int
	rule, message, advice string
	other                 int  // a token whose line replaces the NUL in the message
	wrong                 bool // the results will be wrong
}

func (s *source) report(token int, rule, message, advice string) {
	if s.arms[token].live() && (s.isWhole || s.compiled == nil || s.compiled[token]) {
		s.notes = append(s.notes, note{token: token, rule: rule, message: message, advice: advice})
	}
}

// reportWrong reports something that a compiler would not, and that makes results wrong.
func (s *source) reportWrong(token int, rule, message, advice string) {
	if s.arms[token].live() {
		s.notes = append(s.notes, note{token: token, rule: rule, message: message, advice: advice, wrong: true})
	}
}

// lineIndex holds the offset at which each line starts.
type lineIndex []uint32

func indexLines(text string) lineIndex {
	starts := lineIndex{uint32(len(text) - len(strings.TrimPrefix(text, cpp.BOM)))}
	for i := range len(text) {
		if text[i] == '\n' || text[i] == '\r' && !strings.HasPrefix(text[i+1:], "\n") {
			starts = append(starts, uint32(i+1))
		}
	}
	return starts
}

func (starts lineIndex) line(pos uint32) int {
	return sort.Search(len(starts), func(i int) bool { return starts[i] > pos })
}

var silencer = regexp.MustCompile(`gpuext:\s*ignore(-next-line)?\b(?:\s*[\[(]([^\])]*)[\])])?`)

type silenced struct {
	line int
	rule string // "" for all
}

func (s *source) silenced(lines lineIndex) map[silenced]bool {
	set := map[silenced]bool{}
	for _, c := range s.comments {
		text := c.Text(s.text)
		if !strings.Contains(text, "gpuext:") {
			continue
		}
		match := silencer.FindStringSubmatch(text)
		if match == nil {
			continue
		}
		line := lines.line(c.Pos)
		if match[1] != "" {
			line = lines.line(c.End-1) + 1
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
	slices.SortStableFunc(s.notes, func(a, b note) int { return cmp.Or(a.token-b.token, int(truthOf(b.wrong))-int(truthOf(a.wrong))) })
	lines := indexLines(s.text)
	quiet := s.silenced(lines)
	var findings []Finding
	counted, column := uint32(0), 0 // carried along a line, which may be very long
	// Of two findings of one rule at one place, the error says more.
	for _, n := range slices.CompactFunc(s.notes, func(a, b note) bool { return a.token == b.token && a.rule == b.rule }) {
		pos := s.tokens[n.token].Pos
		line := lines.line(pos)
		if quiet[silenced{line, ""}] || quiet[silenced{line, n.rule}] {
			continue
		}
		if counted <= lines[line-1] {
			counted, column = lines[line-1], 1
		}
		counted, column = pos, column+utf8.RuneCountInString(s.text[counted:pos])
		message := strings.Replace(n.message, "\x00", strconv.Itoa(lines.line(s.tokens[n.other].Pos)), 1)
		severity := Warning
		if n.wrong {
			severity = Error
		}
		findings = append(findings, Finding{s.shown, line, column, n.rule, message, n.advice, severity})
	}
	return findings
}

package interpreter

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A statement is one instruction's text, taken apart.
type statement struct {
	name      string
	operands  []string
	modifiers map[string]string // those that nothing has used yet
}

// respell removes the differences between the generations' names for one instruction.
var respell = strings.NewReplacer(
	"v_dual_", "v_", "_nc_", "_", "_num_", "_", "v_mad_co_", "v_mad_",
	"v_mad_nc_", "v_mad_nc_", // unlike v_mad_u64_u32, this has no operand for a carry
	"v_add_co_ci_", "v_addc_co_", "v_sub_co_ci_", "v_subb_co_", "v_subrev_co_ci_", "v_subbrev_co_",
	"s_add_co_ci_", "s_addc_", "s_sub_co_ci_", "s_subb_", "s_add_co_", "s_add_", "s_sub_co_", "s_sub_", "s_addk_co_", "s_addk_",
	"ds_read", "ds_load", "ds_write", "ds_store", "_2addr_stride64", "2st64", "_2addr", "2",
	"_e32", "", "_e64", "", "_sdwa", "",
)

// parse reads "name operand, operand modifier modifier:value".
func parse(text string) statement {
	name, rest, _ := strings.Cut(strings.TrimSpace(text), " ")
	s := statement{name: respell.Replace(name)}
	more := true
	for word := range strings.FieldsSeq(rest) {
		if more {
			word, more = strings.CutSuffix(word, ",")
			s.operands = append(s.operands, word)
			continue
		}
		if s.modifiers == nil {
			s.modifiers = map[string]string{}
		}
		key, value, _ := strings.Cut(word, ":")
		s.modifiers[key] = value
	}
	return s
}

// take uses up a modifier.
func (s statement) take(key string) (value string, present bool) {
	value, present = s.modifiers[key]
	delete(s.modifiers, key)
	return value, present
}

// takeNumber gives 0 for a modifier that is absent.
func (s statement) takeNumber(key string) int64 {
	text, present := s.take(key)
	if !present {
		return 0
	}
	return parseNumber(text)
}

// takeFlags reads a list such as op_sel:[0,1,0].
func (s statement) takeFlags(key string, otherwise bool) [4]bool {
	flags := [4]bool{otherwise, otherwise, otherwise, otherwise}
	if text, present := s.take(key); present {
		for i, digit := range strings.SplitN(strings.Trim(text, "[]"), ",", len(flags)) {
			flags[i] = parseNumber(digit) != 0
		}
	}
	return flags
}

func (s statement) wantOperands(n int) {
	if len(s.operands) != n {
		failf("%d operands, where %d are expected", len(s.operands), n)
	}
}

func (s statement) wantModifiersUsed() {
	if len(s.modifiers) > 0 {
		failf("unknown modifiers %v", slices.Sorted(maps.Keys(s.modifiers)))
	}
}

func parseNumber(text string) int64 {
	if bits, err := strconv.ParseUint(text, 0, 64); err == nil {
		return int64(bits)
	}
	n, err := strconv.ParseInt(text, 0, 64)
	if err != nil {
		failf("%q is not a number", text)
	}
	return n
}

// A failure is an error in the code that is being decoded or run. It travels as a panic, as far as try.
type failure struct{ error }

func failf(format string, args ...any) { panic(failure{fmt.Errorf(format, args...)}) }

func try(do func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case failure:
			err = r.error
		default:
			panic(r)
		}
	}()
	do()
	return nil
}

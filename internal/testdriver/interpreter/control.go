package interpreter

import (
	"math/bits"
	"slices"
	"strings"
)

// ignoredPrefixes start the instructions that only wait, hint or manage caches.
var ignoredPrefixes = []string{
	"s_nop", "v_nop", "s_wait", "s_delay_alu", "s_clause", "s_sleep", "s_setprio", "s_inst_prefetch", "s_set_inst_prefetch_distance",
	"buffer_gl0_inv", "buffer_gl1_inv", "buffer_inv", "buffer_wb", "global_inv", "global_wb",
	"s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)",
	"s_barrier_signal -1",                                  // s_barrier_wait stands for both
	"s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1", // how gfx1250 repeats an access after a page fault
}

func ignored(text string) bool {
	return slices.ContainsFunc(ignoredPrefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

// specials are the instructions that steer a wave or cross its lanes.
var specials = map[string]func(*decoder, statement) step{
	"s_endpgm":       always(func(w *wave) { w.state = ended }),
	"s_barrier":      always(func(w *wave) { w.state = atBarrier }),
	"s_barrier_wait": always(func(w *wave) { w.state = atBarrier }),
	"s_code_end":     always(func(*wave) { failf("the wave ran past the end of its code") }),
	"s_trap":         always(func(*wave) { failf("the wave trapped") }),

	"s_branch":         branch(func(*wave) bool { return true }),
	"s_cbranch_scc0":   branch(func(w *wave) bool { return w.s[sccIndex] == 0 }),
	"s_cbranch_scc1":   branch(func(w *wave) bool { return w.s[sccIndex] != 0 }),
	"s_cbranch_vccz":   branch(func(w *wave) bool { return w.mask(vccIndex) == 0 }),
	"s_cbranch_vccnz":  branch(func(w *wave) bool { return w.mask(vccIndex) != 0 }),
	"s_cbranch_execz":  branch(func(w *wave) bool { return w.exec() == 0 }),
	"s_cbranch_execnz": branch(func(w *wave) bool { return w.exec() != 0 }),

	"s_getpc_b64":         (*decoder).getPC,
	"v_readfirstlane_b32": (*decoder).readFirstLane,
	"v_readlane_b32":      (*decoder).readLane,
	"v_writelane_b32":     (*decoder).writeLane,
	"v_swap_b32":          (*decoder).swap,
	"v_swap_b16":          (*decoder).swap,
	"v_mbcnt_lo_u32_b32":  countLanesBelow(0),
	"v_mbcnt_hi_u32_b32":  countLanesBelow(32),
	"ds_bpermute_b32":     (*decoder).permute,
}

var wordKind = kindOf[uint32]()

func always(run step) func(*decoder, statement) step {
	return func(*decoder, statement) step { return run }
}

func branch(taken func(*wave) bool) func(*decoder, statement) step {
	return func(d *decoder, s statement) step {
		s.wantOperands(1)
		place, ok := d.places[d.address+4+4*uint64(int16(parseNumber(s.operands[0])))]
		if !ok {
			failf("the branch leads to no instruction of this kernel")
		}
		return func(w *wave) {
			if taken(w) {
				w.next = place
			}
		}
	}
}

// saveExec decodes s_OP_saveexec: it keeps exec, and then sets it to OP of the operand and exec.
func (d *decoder) saveExec(s statement) step {
	s.wantOperands(2)
	size, exec := "b64", "exec"
	if strings.HasSuffix(s.name, "b32") {
		size, exec = "b32", "exec_lo"
	}
	return compute(slices.Concat(
		d.arithmetic(statement{name: "s_mov_" + size, operands: []string{s.operands[0], exec}}),
		d.arithmetic(statement{name: strings.Replace(s.name, "_saveexec", "", 1), operands: []string{exec, s.operands[1], exec}}),
	))
}

func (d *decoder) getPC(s statement) step {
	s.wantOperands(1)
	out, next := d.registers(s.operands[0], scalars, 2), imageAddress+d.address+4
	return func(w *wave) { out.setUniform(w, next) }
}

func (d *decoder) readFirstLane(s statement) step {
	s.wantOperands(2)
	out, in := d.registers(s.operands[0], scalars, 1), d.registers(s.operands[1], vectors, 1)
	return func(w *wave) { w.s[out.index] = w.v[in.index][bits.TrailingZeros64(w.exec())%mostLanes] }
}

func (d *decoder) readLane(s statement) step {
	s.wantOperands(3)
	out, in, lane := d.registers(s.operands[0], scalars, 1), d.registers(s.operands[1], vectors, 1), d.operand(s.operands[2], wordKind)
	return func(w *wave) { w.s[out.index] = w.v[in.index][lane.uniform(w)%uint64(w.lanes)] }
}

func (d *decoder) writeLane(s statement) step {
	s.wantOperands(3)
	out, in, lane := d.registers(s.operands[0], vectors, 1), d.operand(s.operands[1], wordKind), d.operand(s.operands[2], wordKind)
	return func(w *wave) { w.v[out.index][lane.uniform(w)%uint64(w.lanes)] = uint32(in.uniform(w)) }
}

func (d *decoder) swap(s statement) step {
	s.wantOperands(2)
	move := func(to, from int) []part {
		return d.arithmetic(statement{name: strings.Replace(s.name, "swap", "mov", 1), operands: []string{s.operands[to], s.operands[from]}})
	}
	return compute(slices.Concat(move(0, 1), move(1, 0)))
}

// countLanesBelow decodes v_mbcnt, which adds up a mask's bits for the lanes from first to this one.
func countLanesBelow(first int) func(*decoder, statement) step {
	op := operation{in: []kind{wordKind, wordKind}, out: []kind{wordKind}, apply: func(x *latch, active uint64) {
		for l := range eachLane(active) {
			below := get[uint32](&x.in[0], l) & uint32((uint64(1)<<l-1)>>first)
			put(&x.out[0], l, uint32(bits.OnesCount32(below))+get[uint32](&x.in[1], l))
		}
	}}
	return func(d *decoder, s statement) step { return compute([]part{d.bind(s, form{operation: op})}) }
}

// permute decodes ds_bpermute, in which each lane names another by a byte address. An inactive one gives 0.
func (d *decoder) permute(s statement) step {
	offset, lanes := uint32(s.takeNumber("offset")), uint32(d.lanes)
	op := operation{in: []kind{wordKind, wordKind}, out: []kind{wordKind}, apply: func(x *latch, active uint64) {
		for l := range eachLane(active) {
			from := (get[uint32](&x.in[0], l) + offset) / 4 % lanes
			x.out[0][l] = choose(0, x.in[1][from], active>>from&1 != 0)
		}
	}}
	return compute([]part{d.bind(s, form{operation: op})})
}

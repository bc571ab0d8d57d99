package interpreter

import (
	"slices"
	"strings"
)

// A step does what one instruction does.
type step func(*wave)

// A decoder turns one kernel's instructions into steps.
type decoder struct {
	generation, lanes int
	vectors           int // how many registers the instructions have named

	address uint64         // of the instruction at hand
	places  map[uint64]int // each instruction's place in the kernel, by address
}

// decode gives nil for an instruction that has no effect here.
func (d *decoder) decode(text string) step {
	if ignored(text) {
		return nil
	}
	// On gfx1250 this field is not 0 if blocks are launched in clusters, which ours never are.
	if register, ok := unwrap(text, "s_getreg_b32 ", ", hwreg(HW_REG_IB_STS2, 6, 4)"); ok {
		text = "s_mov_b32 " + register + ", 0"
	}
	if first, second, dual := strings.Cut(text, " :: "); dual {
		return compute(slices.Concat(d.arithmetic(parse(first)), d.arithmetic(parse(second))))
	}
	s := parse(text)
	var run step
	if special, ok := specials[s.name]; ok {
		run = special(d, s)
	} else if name := accessName.FindStringSubmatch(s.name); name != nil {
		run = d.access(s, name)
	} else if strings.Contains(s.name, "_saveexec_") {
		run = d.saveExec(s)
	} else {
		run = compute(d.arithmetic(s))
	}
	s.wantModifiersUsed()
	return run
}

// A part is an operation with its operands. Dual and packed instructions have two.
type part struct {
	apply   func(*latch, uint64)
	in, out []operand
	scalar  bool // it runs once, whichever lanes are active
}

// compute reads the inputs of all parts before it writes any result.
func compute(parts []part) step {
	if len(parts) > len(block{}.latches) {
		failf("too many operations at once")
	}
	return func(w *wave) {
		active := uint64(1)
		if !parts[0].scalar {
			active = w.exec()
		}
		for i := 0; active != 0 && i < len(parts); i++ {
			p, x := &parts[i], &w.latches[i]
			for j := range p.in {
				p.in[j].read(w, &x.in[j], active)
			}
			p.apply(x, active)
		}
		for i := range parts {
			for j := range parts[i].out {
				parts[i].out[j].write(w, &w.latches[i].out[j], active)
			}
		}
	}
}

// A form is an operation, and how an instruction's name says to use it.
type form struct {
	operation
	scalar bool
	halves [5]bool // which floats are halves in the registers: the inputs, and last the result
}

// lookUp finds a name without its prefix. An _f16 instruction is its _f32 twin, unless it has a line of its own.
func lookUp(s statement, name string, scalar bool) form {
	_, clamp := s.take("clamp")
	f := form{scalar: scalar}
	find := func(ops table, name string) (found bool) {
		f.operation, found = ops[name]
		return found
	}
	stem, isHalf := strings.CutSuffix(name, "_f16")
	switch {
	case clamp && find(vectorOps, name+"+clamp"):
		return f
	case scalar && find(scalarOps, name):
	case scalar && !strings.HasPrefix(name, "cmp_") && !strings.Contains(name, "_f"):
		failf("unknown instruction")
	case find(vectorOps, name):
	case isHalf && !strings.HasPrefix(name, "cvt_") && !strings.Contains(name, "class") && find(vectorOps, stem+"_f32"):
		f.halves = [5]bool{true, true, true, true, true}
	default:
		failf("unknown instruction")
	}
	if clamp {
		if !f.out[0].float || f.out[0] == halfKind {
			failf("unknown modifier clamp")
		}
		f.operation = clamped(f.operation)
	}
	return f
}

func (d *decoder) arithmetic(s statement) []part {
	var parts []part
	unit, name, _ := strings.Cut(s.name, "_")
	switch family, rest, _ := strings.Cut(name, "_"); {
	case unit == "s":
		parts = []part{d.bind(s, lookUp(s, name, true))}
	case unit != "v":
		failf("unknown instruction")
	case family == "s": // the vector unit's functions, for scalars
		parts = []part{d.bind(s, lookUp(s, rest, true))}
	case family == "pk":
		parts = d.packed(s, rest)
	case family == "cmpx":
		parts = d.compareToExec(s, rest)
	case strings.HasPrefix(name, "fma_mix"):
		parts = []part{d.mixed(s, rest)}
	default:
		parts = []part{d.bind(s, lookUp(s, name, false))}
		d.selectFields(s, &parts[0])
	}
	s.wantModifiersUsed()
	return parts
}

// bind gives an operation its operands, among them those that the text leaves out.
func (d *decoder) bind(s statement, f form) part {
	texts := slices.Clone(s.operands)
	if f.accumulates && len(texts) > 0 {
		texts = append(texts, texts[0])
	}
	if strings.Contains(s.name, "bitop") {
		table, present := s.take("bitop3")
		if !present {
			table = "0"
		}
		texts = append(texts, table)
	}
	lastIsMask := func(kinds []kind) bool { return kinds[len(kinds)-1] == maskKind }
	if f.scalar && lastIsMask(f.out) && len(texts) >= len(f.out) {
		texts = slices.Insert(texts, len(f.out)-1, "scc")
	}
	if f.scalar && lastIsMask(f.in) {
		texts = append(texts, "scc")
	} else if lastIsMask(f.in) && len(texts) < len(f.out)+len(f.in) {
		texts = append(texts, d.mask("vcc"))
	}
	statement{operands: texts}.wantOperands(len(f.out) + len(f.in))

	read := func(text string, k kind, isHalf bool) operand {
		if !isHalf || !k.float {
			return d.operand(text, k)
		}
		o := d.operand(text, halfKind)
		o.widened = true
		return o
	}
	p := part{apply: f.apply, scalar: f.scalar}
	for i, k := range f.out {
		o := read(texts[i], k, f.halves[4])
		if o.file == constant || (o.file != nowhere && (o.file == scalars) != (f.scalar || k == maskKind)) {
			failf("%s cannot take the result", texts[i])
		}
		p.out = append(p.out, o)
	}
	for i, k := range f.in {
		p.in = append(p.in, read(texts[len(f.out)+i], k, f.halves[i]))
	}
	return p
}

// mask names as much of vcc or exec as a wave uses.
func (d *decoder) mask(name string) string {
	if d.lanes == 32 {
		return name + "_lo"
	}
	return name
}

// selectFields applies the modifiers that pick parts of registers.
func (d *decoder) selectFields(s statement, p *part) {
	out := &p.out[0]
	named := slices.ContainsFunc(slices.Concat(p.in, p.out), func(o operand) bool { return o.size != 0 })
	_, selected := s.modifiers["op_sel"]
	if high := s.takeFlags("op_sel", false); !named { // as v1.h, which says the same
		for i := range p.in {
			if high[i] {
				p.in[i].selectHalf(true)
			}
		}
		// The oldest 16-bit instructions clear the other half of their result's register.
		if out.kind.bits == 16 && (d.generation > 9 || selected || (len(p.in) > 2 && !strings.Contains(s.name, "legacy"))) {
			out.selectHalf(high[min(len(p.in), 3)])
		}
	}
	for i, key := range []string{"src0_sel", "src1_sel"}[:min(len(p.in), 2)] {
		if field, present := s.take(key); present {
			p.in[i].selectField(field)
		}
	}
	if field, present := s.take("dst_sel"); present {
		out.selectField(field)
		unused, _ := s.take("dst_unused")
		if out.keepRest = unused == "UNUSED_PRESERVE"; !out.keepRest && unused != "UNUSED_PAD" {
			failf("unknown dst_unused:%s", unused)
		}
	}
}

// compareToExec decodes v_cmpx, which until gfx10 also wrote a mask of the caller's choice.
func (d *decoder) compareToExec(s statement, comparison string) []part {
	if d.generation > 9 {
		s.operands = slices.Insert(s.operands, 0, "null")
	}
	p := d.bind(s, lookUp(s, "cmp_"+comparison, false))
	d.selectFields(s, &p)
	toExec := p
	toExec.out = []operand{d.operand(d.mask("exec"), maskKind)}
	if p.out[0].file == nowhere {
		return []part{toExec}
	}
	return []part{p, toExec}
}

// mixed decodes v_fma_mix, where op_sel_hi says which inputs are halves and op_sel which half.
func (d *decoder) mixed(s statement, variant string) part {
	if !slices.Contains([]string{"mix_f32", "mixlo_f16", "mixhi_f16"}, variant) {
		failf("unknown instruction")
	}
	f, high, isHalf := lookUp(s, "fma_f32", false), s.takeFlags("op_sel", false), s.takeFlags("op_sel_hi", false)
	copy(f.halves[:], isHalf[:])
	f.halves[4] = variant != "mix_f32"
	p := d.bind(s, f)
	for i := range p.in {
		if isHalf[i] {
			p.in[i].selectHalf(high[i])
		}
	}
	if f.halves[4] {
		p.out[0].selectHalf(variant == "mixhi_f16")
	}
	return p
}

// packed decodes v_pk as two plain instructions, on the halves of registers or on pairs of them.
func (d *decoder) packed(s statement, name string) (parts []part) {
	f := lookUp(s, name, false)
	picks := [2][4]bool{s.takeFlags("op_sel", false), s.takeFlags("op_sel_hi", true)}
	negated := [2][4]bool{s.takeFlags("neg_lo", false), s.takeFlags("neg_hi", false)}
	for side, pick := range picks {
		one := statement{name: s.name, operands: slices.Clone(s.operands)}
		if name == "mov_b32" { // each side has an input of its own
			s.wantOperands(3)
			one.operands, pick[0] = []string{s.operands[0], s.operands[1+side]}, picks[0][side]
		}
		one.wantOperands(1 + len(f.in))
		high := append([]bool{side == 1}, pick[:]...)
		pairs := strings.HasSuffix(name, "32")
		for i, text := range one.operands {
			if pairs {
				one.operands[i] = oneOfPair(text, high[i])
			}
		}
		p := d.bind(one, f)
		if !pairs {
			p.out[0].selectHalf(high[0])
		}
		for i := range p.in {
			if !pairs {
				p.in[i].selectHalf(high[1+i])
			}
			p.in[i].flip ^= choose(0, p.in[i].signBit(), negated[side][i])
		}
		parts = append(parts, p)
	}
	return parts
}

func oneOfPair(text string, high bool) string {
	bank, numbers, isRange := strings.Cut(strings.TrimSuffix(text, "]"), "[")
	first, second, _ := strings.Cut(numbers, ":")
	switch {
	case isRange && high:
		return bank + second
	case isRange:
		return bank + first
	case (text == "vcc" || text == "exec") && high:
		return text + "_hi"
	case text == "vcc" || text == "exec":
		return text + "_lo"
	case high && text != "0":
		failf("the high half of %s is not known", text)
	}
	return text
}

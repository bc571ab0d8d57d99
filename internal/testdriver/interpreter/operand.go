package interpreter

import (
	"math"
	"math/bits"
	"strconv"
	"strings"

	"github.com/x448/float16"
)

type file uint8

const (
	constant file = iota
	scalars
	vectors
	nowhere // null, which reads as 0
)

// Places in the register files. SCC is kept as one more scalar register.
const (
	vccIndex, ttmpIndex, m0Index, execIndex, sccIndex = 106, 108, 124, 126, 128

	scalarCount = 129
	accIndex    = 256
	vectorCount = 512
)

// An operand is where an input comes from or a result goes, with what is done to it on the way.
type operand struct {
	kind         kind
	file         file
	index, count int // of registers
	value        uint64

	// A field of a register, if size is not 0. Writing it clears the rest, unless keepRest is set.
	shift, size          uint8
	signExtend, keepRest bool
	// The bits that abs clears and neg flips.
	clear, flip uint64
	// widened is set for a half that stands for an operation's float32.
	widened bool
}

var namedRegisters = map[string]operand{
	"vcc": {file: scalars, index: vccIndex, count: 2}, "vcc_lo": {file: scalars, index: vccIndex, count: 1}, "vcc_hi": {file: scalars, index: vccIndex + 1, count: 1},
	"exec": {file: scalars, index: execIndex, count: 2}, "exec_lo": {file: scalars, index: execIndex, count: 1}, "exec_hi": {file: scalars, index: execIndex + 1, count: 1},
	"m0": {file: scalars, index: m0Index, count: 1}, "scc": {file: scalars, index: sccIndex, count: 1}, "null": {file: nowhere},
}

var numberedRegisters = map[string]struct {
	file       file
	first, end int
}{"s": {scalars, 0, vccIndex}, "ttmp": {scalars, ttmpIndex, m0Index}, "v": {vectors, 0, accIndex}, "a": {vectors, accIndex, vectorCount}}

// register reads a name such as v3, s[4:7] or vcc.
func (d *decoder) register(text string) operand {
	if o, ok := namedRegisters[text]; ok {
		return o
	}
	numbers := strings.TrimLeft(text, "astmpv")
	bank, known := numberedRegisters[strings.TrimSuffix(text, numbers)]
	from, to, isRange := strings.Cut(strings.Trim(numbers, "[]"), ":")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(from, 10, 8)
	last, lastErr := strconv.ParseUint(to, 10, 8)
	if !known || firstErr != nil || lastErr != nil || first > last || bank.first+int(last) >= bank.end {
		failf("unknown operand %q", text)
	}
	o := operand{file: bank.file, index: bank.first + int(first), count: int(last-first) + 1}
	if o.file == vectors {
		d.vectors = max(d.vectors, o.index+o.count)
	}
	return o
}

// registers is register, for an operand that must be count registers of one file.
func (d *decoder) registers(text string, f file, count int) operand {
	o := d.register(text)
	if o.file != f || o.count != count {
		failf("%s is not the %d register(s) expected", text, count)
	}
	return o
}

func unwrap(text, before, after string) (string, bool) {
	inside, starts := strings.CutPrefix(text, before)
	if inside, ends := strings.CutSuffix(inside, after); starts && ends {
		return inside, true
	}
	return text, false
}

// operand reads a constant or a register that holds a value of kind k, as in -|v1.h|.
func (d *decoder) operand(text string, k kind) operand {
	isConstant := func() bool { return strings.IndexAny(strings.TrimPrefix(text, "-"), "0123456789") == 0 }
	var negated, absolute, extended bool
	if text, negated = unwrap(text, "neg(", ")"); !negated && !isConstant() {
		text, negated = unwrap(text, "-", "")
	}
	text, absolute = unwrap(text, "|", "|")
	text, extended = unwrap(text, "sext(", ")")

	var o operand
	if literal, ok := unwrap(text, "lit64(", ")"); ok { // 64 bits, of which the high half is 0
		o.value = uint64(parseNumber(literal))
	} else if isConstant() {
		o.value = constantOf(text, k)
	} else {
		name, part, isHalf := strings.Cut(text, ".")
		if o = d.register(name); isHalf {
			o.selectHalf(part == "h")
		}
		count := (k.bits + 31) / 32
		if k == maskKind && name != "scc" {
			count = d.lanes / 32
		}
		if o.file != nowhere && (o.count != count || (k == maskKind && o.file != scalars)) {
			failf("%s does not hold a value of %d bits", text, k.bits)
		}
	}
	o.kind, o.signExtend = k, extended
	o.clear, o.flip = choose(0, o.signBit(), absolute), choose(0, o.signBit(), negated)
	return o
}

// constantOf gives a constant's bits. Small numbers are inline, and hexadecimal ones are literals: of 32 bits if they fit,
// and else of 64, which only gfx1250 has.
func constantOf(text string, k kind) uint64 {
	if strings.Contains(text, ".") {
		x, err := strconv.ParseFloat(text, 64)
		switch {
		case err != nil:
			failf("%q is not a number", text)
		case k.bits == 64:
			return math.Float64bits(x)
		case k == halfKind:
			return uint64(float16.Fromfloat32(float32(x)))
		}
		return uint64(math.Float32bits(float32(x)))
	}
	n := parseNumber(text)
	if k.bits == 64 && strings.HasPrefix(text, "0x") && uint64(n) <= math.MaxUint32 {
		if k.float {
			n <<= 32
		} else if k.signed {
			n = int64(int32(n))
		}
	}
	return uint64(n)
}

func (o *operand) signBit() uint64 { return 1 << (o.kind.bits - 1) }

func (o *operand) selectHalf(high bool) {
	o.shift, o.size, o.keepRest = uint8(choose[uint32](0, 16, high)), 16, true
}

var fields = map[string][2]uint8{
	"DWORD": {0, 0}, "WORD_0": {0, 16}, "WORD_1": {16, 16}, "BYTE_0": {0, 8}, "BYTE_1": {8, 8}, "BYTE_2": {16, 8}, "BYTE_3": {24, 8},
}

// selectField applies a selector of the SDWA encoding.
func (o *operand) selectField(name string) {
	field, known := fields[name]
	if !known {
		failf("unknown field %q", name)
	}
	o.shift, o.size = field[0], field[1]
}

// uniform reads an operand that is the same in every lane.
func (o *operand) uniform(w *wave) uint64 {
	switch {
	case o.file != scalars:
		return o.value
	case o.count == 2:
		return uint64(w.s[o.index]) | uint64(w.s[o.index+1])<<32
	}
	return uint64(w.s[o.index])
}

func (o *operand) setUniform(w *wave, v uint64) {
	for i := range o.count {
		w.s[o.index+i] = uint32(v >> (32 * i))
	}
}

// read fills r from the first active lane to the last.
func (o *operand) read(w *wave, r *row, active uint64) {
	first, end := bits.TrailingZeros64(active), bits.Len64(active)
	values := r[first:end]
	switch {
	case o.file == vectors && o.count == 2:
		low, high := w.v[o.index][first:end], w.v[o.index+1][first:end]
		for i := range values {
			values[i] = uint64(low[i]) | uint64(high[i])<<32
		}
	case o.file == vectors:
		for i, v := range w.v[o.index][first:end] {
			values[i] = uint64(v)
		}
	case o.kind == maskKind:
		mask := o.uniform(w) >> first
		for i := range values {
			values[i], mask = mask&1, mask>>1
		}
	default:
		v := o.uniform(w)
		for i := range values {
			values[i] = v
		}
	}
	if o.size != 0 || o.clear|o.flip != 0 || o.widened {
		for i, v := range values {
			values[i] = o.adjust(v)
		}
	}
}

func (o *operand) adjust(v uint64) uint64 {
	if o.size != 0 && o.signExtend {
		v = uint64(bitField(int64(v), uint32(o.shift), uint32(o.size)))
	} else if o.size != 0 {
		v = bitField(v, uint32(o.shift), uint32(o.size))
	}
	if v = v&^o.clear ^ o.flip; o.widened {
		v = uint64(math.Float32bits(half(v).Float32()))
	}
	return v
}

// write stores the active lanes of r. In a mask, the others become 0.
func (o *operand) write(w *wave, r *row, active uint64) {
	if o.widened {
		for l := range eachLane(active) {
			put(r, l, float16.Fromfloat32(get[float32](r, l)))
		}
	}
	switch {
	case o.file == nowhere:
	case o.kind == maskKind:
		var mask uint64
		for l := range eachLane(active) {
			mask |= r[l] << l
		}
		o.setUniform(w, mask)
	case o.file == scalars:
		o.setUniform(w, r[0])
	case o.size != 0:
		v, field := &w.v[o.index], uint32(1<<o.size-1)<<o.shift
		kept := choose(0, ^field, o.keepRest)
		for l := range eachLane(active) {
			v[l] = v[l]&kept | uint32(r[l])<<o.shift&field
		}
	default:
		for i := range o.count {
			v, shift := &w.v[o.index+i], 32*uint(i)%64
			for l := range eachLane(active) {
				v[l%mostLanes] = uint32(r[l%mostLanes] >> shift)
			}
		}
	}
}

package interpreter

import (
	"encoding/binary"
	"regexp"
	"strings"
)

// accessName matches a load or store: its space, its direction, whether it has two addresses, and its format.
var accessName = regexp.MustCompile(`^(global|flat|ds|s)_(load|store)(2|2st64)?_(\w+)$`)

// A format is what a lane moves in one access.
type format struct {
	bytes  int
	signed bool
	// With d16, the value has half a register to itself.
	d16, high bool
}

var formats = map[string]format{
	"b8": {bytes: 1}, "u8": {bytes: 1}, "byte": {bytes: 1}, "ubyte": {bytes: 1}, "i8": {bytes: 1, signed: true}, "sbyte": {bytes: 1, signed: true},
	"b16": {bytes: 2}, "u16": {bytes: 2}, "short": {bytes: 2}, "ushort": {bytes: 2}, "i16": {bytes: 2, signed: true}, "sshort": {bytes: 2, signed: true},
	"b32": {bytes: 4}, "b64": {bytes: 8}, "b96": {bytes: 12}, "b128": {bytes: 16}, "b256": {bytes: 32}, "b512": {bytes: 64},
	"dword": {bytes: 4}, "dwordx2": {bytes: 8}, "dwordx3": {bytes: 12}, "dwordx4": {bytes: 16}, "dwordx8": {bytes: 32}, "dwordx16": {bytes: 64},
}

var withoutD16 = strings.NewReplacer("d16_hi_", "", "_d16_hi", "", "d16_", "", "_d16", "")

func (f format) registers() int { return (f.bytes + 3) / 4 }

// load gives register i's new value.
func (f format) load(data []byte, i int, old uint32) uint32 {
	if f.bytes >= 4 {
		return binary.LittleEndian.Uint32(data[4*i:])
	}
	v := uint32(data[0]) | uint32(data[f.bytes-1])<<(8*f.bytes-8)
	if f.signed {
		v = uint32(bitField(int32(v), 0, 8*uint32(f.bytes)))
	}
	switch {
	case f.high:
		return old&0xffff | v<<16
	case f.d16:
		return old&^0xffff | v&0xffff
	}
	return v
}

func (f format) store(data []byte, i int, v uint32) {
	if f.bytes >= 4 {
		binary.LittleEndian.PutUint32(data[4*i:], v)
		return
	}
	v = choose(v, v>>16, f.high)
	data[0], data[f.bytes-1] = byte(v), byte(v>>(8*f.bytes-8))
}

// move loads or stores a lane's registers, from first on.
func (f format) move(w *wave, data []byte, first, lane int, store bool) {
	for i := range f.registers() {
		if v := &w.v[first+i][lane]; store {
			f.store(data, i, *v)
		} else {
			*v = f.load(data, i, *v)
		}
	}
}

func (d *decoder) access(s statement, name []string) step {
	space, store, pair := name[1], name[2] == "store", name[3]
	f, known := formats[withoutD16.Replace(name[4])]
	f.d16, f.high = strings.Contains(name[4], "d16"), strings.Contains(name[4], "d16_hi")
	if !known || (space == "s" && store) || (space != "ds" && pair != "") {
		failf("unknown instruction")
	}
	for _, cachePolicy := range []string{"glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"} {
		s.take(cachePolicy)
	}
	switch space {
	case "s":
		return d.scalarLoad(s, f)
	case "ds":
		return d.sharedAccess(s, f, store, pair)
	case "flat":
		s.operands = append(s.operands, "off")
	}
	return d.globalAccess(s, f, store)
}

// takeScale gives the unit of an offset in a register, which on gfx1250 may count whole accesses.
func takeScale(s statement, f format) uint64 {
	_, scaled := s.take("scale_offset")
	return choose(1, uint64(f.bytes), scaled)
}

func (d *decoder) scalarLoad(s statement, f format) step {
	s.wantOperands(3)
	out, base := d.registers(s.operands[0], scalars, f.registers()), d.registers(s.operands[1], scalars, 2)
	index, offset, scale := d.operand(s.operands[2], wordKind), uint64(s.takeNumber("offset")), takeScale(s, f)
	return func(w *wave) {
		// A card drops the low bits of a misaligned address.
		data := w.memory.at((base.uniform(w)+scale*index.uniform(w)+offset)&^uint64(min(f.bytes, 4)-1), f.bytes, false)
		for i := range out.count {
			w.s[out.index+i] = f.load(data, i, 0)
		}
	}
}

// globalAccess has a 64-bit address in each lane, or a scalar one and a 32-bit offset in each lane, which gfx1250 takes as signed.
func (d *decoder) globalAccess(s statement, f format, store bool) step {
	s.wantOperands(3)
	dataText, addressText := s.operands[0], s.operands[1]
	if store {
		dataText, addressText = addressText, dataText
	}
	var base, address operand
	scale := uint64(1)
	if s.operands[2] == "off" {
		address = d.registers(addressText, vectors, 2)
	} else {
		base, address = d.registers(s.operands[2], scalars, 2), d.registers(addressText, vectors, 1)
		if scale = takeScale(s, f); d.generation == gfx125 {
			address.size, address.signExtend = 32, true
		}
	}
	data, offset := d.registers(dataText, vectors, f.registers()), uint64(s.takeNumber("offset"))
	return func(w *wave) {
		active, addresses := w.exec(), &w.latches[0].in[0]
		if active == 0 {
			return
		}
		address.read(w, addresses, active)
		start := base.uniform(w) + offset
		for l := range eachLane(active) {
			f.move(w, w.memory.at(start+scale*addresses[l], f.bytes, store), data.index, l, store)
		}
	}
}

func (d *decoder) sharedAccess(s statement, f format, store bool, pair string) step {
	var offsets []int64
	if unit := int64(f.bytes) * choose[int64](1, 64, pair == "2st64"); pair != "" {
		offsets = []int64{unit * s.takeNumber("offset0"), unit * s.takeNumber("offset1")}
	} else {
		offsets = []int64{s.takeNumber("offset")}
	}
	var address operand
	var firsts []int // the first register for each offset
	if store {
		s.wantOperands(1 + len(offsets))
		address = d.registers(s.operands[0], vectors, 1)
		for _, text := range s.operands[1:] {
			firsts = append(firsts, d.registers(text, vectors, f.registers()).index)
		}
	} else {
		s.wantOperands(2)
		address = d.registers(s.operands[1], vectors, 1)
		first := d.registers(s.operands[0], vectors, len(offsets)*f.registers()).index
		firsts = []int{first, first + f.registers()}
	}
	return func(w *wave) {
		for l := range eachLane(w.exec()) {
			start := w.v[address.index][l]
			for i, offset := range offsets {
				f.move(w, w.shared.at(start+uint32(offset), f.bytes, w.number, store), firsts[i], l, store)
			}
		}
	}
}

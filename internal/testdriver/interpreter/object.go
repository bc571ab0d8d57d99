package interpreter

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Disassembler is the program that decodes instructions.
const Disassembler = "llvm-objdump-22"

// A Descriptor is what a card reads to start a kernel.
type Descriptor struct {
	SharedBytes, ScratchBytes, ArgumentBytes uint32
	_                                        uint32
	EntryOffset                              int64
	_                                        [24]byte
	Resources1, Resources2                   uint32
	Properties, PreloadedArguments           uint16
	_                                        uint32
}

// Bits of a Descriptor's fields.
const (
	scratchEnabled = 1 << 0 // in Resources2
	wantsBlockID   = 1 << 7

	wantsScratchBuffer = 1 << 0 // in Properties
	wantsDispatch      = 1 << 1
	wantsQueue         = 1 << 2
	wantsArguments     = 1 << 3
	has32Lanes         = 1 << 10
	hasDynamicStack    = 1 << 11

	// ieeeModes is the float mode in Resources1 that rounds to nearest and keeps subnormals.
	floatModes, ieeeModes = 0xff << 12, 0xf0 << 12
)

// Lanes is the width of the kernel's waves.
func (d Descriptor) Lanes() int { return int(choose[int32](64, 32, d.Properties&has32Lanes != 0)) }

// UsesScratch reports whether the runtime must give the kernel's threads private memory.
func (d Descriptor) UsesScratch() bool {
	return d.ScratchBytes != 0 || d.Resources2&scratchEnabled != 0 || d.Properties&hasDynamicStack != 0
}

// Descriptors returns those of a code object's kernels, by name.
func Descriptors(object []byte) (map[string]Descriptor, error) {
	kernels, err := readKernels(object)
	descriptors := map[string]Descriptor{}
	for _, k := range kernels {
		descriptors[k.name] = k.descriptor
	}
	return descriptors, err
}

type kernel struct {
	name       string
	descriptor Descriptor
	entry, end uint64 // addresses in image
	image      []byte

	lanes, vectors, sharedBytes      int
	argumentsRegister, blockRegister int
	code                             []instruction
}

type instruction struct {
	address uint64
	text    string
	do      step
}

func readKernels(object []byte) (kernels []*kernel, err error) {
	file, err := elf.NewFile(bytes.NewReader(object))
	if err != nil {
		return nil, err
	}
	var image []byte
	for _, p := range file.Progs {
		if p.Type == elf.PT_LOAD {
			image = append(image, make([]byte, max(int(p.Vaddr+p.Memsz)-len(image), 0))...)
			copy(image[p.Vaddr:], object[p.Off:][:p.Filesz])
		}
	}
	symbols, err := file.DynamicSymbols()
	sizes := map[uint64]uint64{}
	for _, s := range symbols {
		sizes[s.Value] = s.Size
	}
	for _, s := range symbols {
		if name, ok := strings.CutSuffix(s.Name, ".kd"); ok {
			k := &kernel{name: name, image: image}
			if _, err := binary.Decode(image[s.Value:], binary.LittleEndian, &k.descriptor); err != nil {
				return nil, err
			}
			k.entry = s.Value + uint64(k.descriptor.EntryOffset)
			k.end = k.entry + sizes[k.entry]
			kernels = append(kernels, k)
		}
	}
	return kernels, err
}

// gfx125 stands for gfx1250's generation, 12.5. The others are whole numbers.
const gfx125 = 125

var targetName = regexp.MustCompile(`amdgcn-amd-amdhsa--gfx(9|1[0-2])[0-9a-f]{2}`)

// load decodes every instruction of a code object, whether or not it will run.
func load(object []byte) ([]*kernel, error) {
	kernels, err := readKernels(object)
	if err != nil {
		return nil, err
	}
	target := targetName.FindSubmatch(object)
	if target == nil {
		return nil, errors.New("the code object is not for gfx9 to gfx12")
	}
	generation, _ := strconv.Atoi(string(target[1])) // the pattern has only digits there
	if bytes.HasSuffix(target[0], []byte("gfx1250")) {
		generation = gfx125
	}
	listing, err := disassemble(object)
	if err != nil {
		return nil, err
	}
	problems := map[string]error{} // one for each mnemonic
	for _, k := range kernels {
		for _, in := range listing {
			if k.entry <= in.address && in.address < k.end {
				k.code = append(k.code, in)
			}
		}
		if err := k.prepare(generation); err != nil {
			return nil, fmt.Errorf("%s: %w", k.name, err)
		}
		k.decode(generation, problems)
	}
	for _, name := range slices.Sorted(maps.Keys(problems)) {
		err = errors.Join(err, problems[name])
	}
	return kernels, err
}

func disassemble(object []byte) (listing []instruction, err error) {
	var complaints strings.Builder
	cmd := exec.Command(Disassembler, "--disassemble", "--disassemble-zeroes", "-")
	cmd.Stdin, cmd.Stderr = bytes.NewReader(object), &complaints
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", Disassembler, err, &complaints)
	}
	for line := range strings.Lines(string(out)) {
		// A line is a tab, the instruction, and a comment that starts with its address.
		if text, comment, ok := strings.Cut(line, "// "); ok && line[0] == '\t' {
			digits, _, _ := strings.Cut(comment, ":")
			address, err := strconv.ParseUint(digits, 16, 64)
			if err != nil {
				return nil, fmt.Errorf("%s printed %q", Disassembler, line)
			}
			listing = append(listing, instruction{address: address, text: strings.TrimSpace(text)})
		}
	}
	return listing, nil
}

// prepare works out where a wave expects to find its arguments and its block's index.
func (k *kernel) prepare(generation int) error {
	d := k.descriptor
	switch {
	case len(k.code) == 0:
		return errors.New("it has no code")
	case d.Properties&(wantsDispatch|wantsQueue) != 0 || d.Properties&wantsArguments == 0 || d.PreloadedArguments != 0:
		return errors.New("it wants other initial registers than a pointer to its arguments and its block's index")
	case d.Resources1&floatModes != ieeeModes:
		return errors.New("it wants a rounding mode or flushing that the interpreter lacks")
	}
	k.lanes, k.sharedBytes, k.blockRegister = d.Lanes(), int(d.SharedBytes), -1
	if d.Properties&wantsScratchBuffer != 0 {
		k.argumentsRegister = 4
	}
	if generation >= 12 {
		k.blockRegister = ttmpIndex + 9
	} else if d.Resources2&wantsBlockID != 0 {
		k.blockRegister = int(d.Resources2 >> 1 & 31) // the first after the user's
	}
	return nil
}

func (k *kernel) decode(generation int, problems map[string]error) {
	d := &decoder{generation: generation, lanes: k.lanes, vectors: 1, places: make(map[uint64]int, len(k.code))}
	for place, in := range k.code {
		d.places[in.address] = place
	}
	for place := range k.code {
		in := &k.code[place]
		d.address = in.address
		if err := try(func() { in.do = d.decode(in.text) }); err != nil {
			mnemonic, _, _ := strings.Cut(in.text, " ")
			problems[mnemonic] = fmt.Errorf("%s, at %#x (%s): %w", k.name, in.address, in.text, err)
		}
	}
	k.vectors = d.vectors
}

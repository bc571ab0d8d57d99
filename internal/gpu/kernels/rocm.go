package kernels

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync"
)

// ROCmTargets are what the offload bundle has a code object for: those of PyTorch's ROCm builds. Each has its own,
// since a generic target needs code object version 6, which the earlier releases of ROCm 6 do not load.
var ROCmTargets = []string{
	"gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950",
	"gfx1030", "gfx1031", "gfx1032", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153",
	"gfx1200", "gfx1201", "gfx1250",
}

// ROCmLanes is the width of a wave in a target's code. The compiler fixes it, whatever the runtime reports of the card.
func ROCmLanes(target string) int {
	if strings.HasPrefix(target, "gfx9") {
		return 64
	}
	return 32
}

var rocmCopies sync.Map // target to []byte

// ROCm returns a target's code object, which must not be changed. It is aligned, as an embedded
// file is not, and is never freed, since the runtime keeps pointers into a module's image.
func ROCm(target string) ([]byte, error) {
	if object, ok := rocmCopies.Load(target); ok {
		return object.([]byte), nil
	}
	bundle, err := ROCmBundle()
	if err != nil {
		return nil, err
	}
	object, err := Unbundle(bundle, target)
	if err != nil {
		return nil, err
	}
	kept, _ := rocmCopies.LoadOrStore(target, bytes.Clone(object))
	return kept.([]byte), nil
}

// ROCmBundle unpacks the offload bundle.
func ROCmBundle() ([]byte, error) { return decompress(rocmImage) }

// Unbundle finds a target's code object in what clang's offload bundler wrote.
func Unbundle(bundle []byte, target string) ([]byte, error) {
	malformed := errors.New("the offload bundle is malformed")
	index, ok := bytes.CutPrefix(bundle, []byte("__CLANG_OFFLOAD_BUNDLE__"))
	var count uint64
	read, err := binary.Decode(index, binary.LittleEndian, &count)
	if !ok || err != nil {
		return nil, malformed
	}
	for index = index[read:]; count > 0; count-- {
		var entry struct{ Offset, Size, NameSize uint64 }
		read, err := binary.Decode(index, binary.LittleEndian, &entry)
		index = index[read:]
		if size := uint64(len(bundle)); err != nil || entry.NameSize > uint64(len(index)) || entry.Offset > size || entry.Size > size-entry.Offset {
			return nil, malformed
		}
		if entry.Size > 0 && bytes.HasSuffix(index[:entry.NameSize], []byte("-amdgcn-amd-amdhsa--"+target)) {
			return bundle[entry.Offset:][:entry.Size], nil
		}
		index = index[entry.NameSize:]
	}
	return nil, fmt.Errorf("the offload bundle has no code for %s", target)
}

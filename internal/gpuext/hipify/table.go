package hipify

import (
	_ "embed"
	"slices"
	"strings"
	"sync"
)

//go:embed table.txt
var tableText string

// none stands in the table for "HIP has no counterpart".
const none = "-"

// A dictionary maps names, qualified names and headers to their translations.
type dictionary struct {
	entries map[string]string
	filter  [4096]uint64 // a bit for the first part of each entry, which rules out most identifiers without a lookup
}

func newDictionary(size int) *dictionary {
	return &dictionary{entries: make(map[string]string, size)}
}

func (d *dictionary) add(from, to string) {
	d.entries[from] = to
	scope, _, _ := strings.Cut(from, "::")
	bit := filterBit(scope)
	d.filter[bit/64] |= 1 << (bit % 64)
}

// filterBit hashes a name's length and four of its bytes to 18 bits.
func filterBit(name string) uint32 {
	n := len(name)
	if n == 0 {
		return 0
	}
	return (uint32(name[0]) | uint32(name[n/2])<<7 | uint32(name[n*3/4])<<14 | uint32(name[n-1])<<21 + uint32(n)*0x10000081) * 2654435761 >> 14
}

// mayStart reports false if no entry is the name, or starts with it and "::".
func (d *dictionary) mayStart(name string) bool {
	bit := filterBit(name)
	return d.filter[bit/64]>>(bit%64)&1 != 0
}

func (d *dictionary) has(name string) bool { return d.mayStart(name) && d.entries[name] != "" }

type table struct {
	names, headers, torchV1 *dictionary
	sorted                  []string // the keys of names
}

var builtin = sync.OnceValue(func() *table {
	lines := strings.Count(tableText, "\n")
	t := &table{newDictionary(lines), newDictionary(0), newDictionary(0), make([]string, 0, lines)}
	sections := map[string]*dictionary{"[names]": t.names, "[headers]": t.headers, "[torch-v1]": t.torchV1}
	var current *dictionary
	for line := range strings.Lines(tableText) {
		from, to, pair := strings.Cut(strings.TrimRight(line, "\r\n"), " ")
		if !pair {
			current = sections[from]
		} else if current != nil {
			current.add(from, to)
			if current == t.names {
				t.sorted = append(t.sorted, from)
			}
		}
	}
	return t
})

// beginsName reports whether pasting something after text can make a CUDA name that needs translating.
func (t *table) beginsName(text string) bool {
	i, _ := slices.BinarySearch(t.sorted, text+"\x00")
	return strings.HasPrefix(text, "__shfl") ||
		hasAnyPrefix(text, "cu", "CU", "nv", "NVRTC", "__nv", "make_cu") && i < len(t.sorted) && strings.HasPrefix(t.sorted[i], text)
}

var hipSpelling = strings.NewReplacer("cuda", "hip", "CUDA", "HIP", "THC", "THH")

// torchGPUHeader reports whether PyTorch's ROCm build has this header under the name that hipSpelling gives.
// That build renames whole folders by this rule, so it holds for every release.
func torchGPUHeader(name string) bool {
	return strings.HasPrefix(name, "THC/") || hasAnyPrefix(name, "c10/", "ATen/") && strings.Contains(name, "/cuda/")
}

func torchHeader(name string) bool { return hasAnyPrefix(name, "torch/", "ATen/", "c10/", "THC/") }

func hasAnyPrefix(text string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

// Package hipify translates CUDA C++ to HIP.
//
// File translates one text. Tree translates files and folders in memory, and
// the Plan that it returns writes them to a folder.
//
// A translation is a list of edits to the original bytes, made in these passes:
//
//	source.go   decode and split into tokens
//	guards.go   follow #if and #include, to learn which vendor compiles each token (vendors.go, condition.go)
//	cards.go    choose the NVIDIA card whose arms each source takes; fallback.go finds the work that this leaves out
//	lanes.go    choose each function's width of warp, from what examine.go and signs.go find in it
//	rewrite.go  replace names and headers; hazards.go, arch.go and runtime.go report what is left
//	prelude.go  define the warp functions, and what else HIP lacks (supplied.go)
//	naming.go   rename files, and the includes that name them
//
// If that gives errors, the passes run again under assumptions that may remove them: see tree.go.
package hipify

import "fmt"

//go:generate go run ./gen table.txt

// Convention says how PyTorch's own names are spelt on ROCm.
type Convention int

const (
	// TorchV2, the default, is the convention after PyTorch 2.10: CUDA's names stay and headers move.
	TorchV2 Convention = iota
	// TorchV1 is the convention up to PyTorch 2.10: names and headers both change.
	TorchV1
)

// ConventionOf returns the convention of a PyTorch version such as "2.9.1+rocm6.4".
// A version that it cannot read gets TorchV2.
func ConventionOf(version string) Convention {
	var major, minor int
	if n, _ := fmt.Sscanf(version, "%d.%d", &major, &minor); n == 2 && (major < 2 || major == 2 && minor <= 10) {
		return TorchV1
	}
	return TorchV2
}

// Options steer a translation. The zero value is ready to use.
type Options struct {
	// Torch gives the convention, which is TorchV2 if it is nil. It is called at most once, and only for code that uses PyTorch.
	Torch func() Convention
	// UsesTorch says that the project is a PyTorch extension, even if no file shows it.
	UsesTorch bool
	// Map holds the user's own names and headers, which win over the table.
	Map map[string]string
	// IncludeDirs are searched for the project's own headers, as by a compiler's -I.
	// Those of PyTorch, Python and the toolkits are passed over.
	IncludeDirs []string
	// KeepROCmArms leaves CUDA names alone, and reports them, in code that only ROCm compiles.
	// Sources written for PyTorch's hipify have such names, and build only if they are translated.
	KeepROCmArms bool
	// NativeWarps says that code which names warpSize is ready for waves of any width. Otherwise it gets 32 lanes.
	NativeWarps bool
	// CUDAArch is the value of __CUDA_ARCH__ in device code, such as 750. By default one is chosen for each source.
	CUDAArch int
	// Defines are the macros that the compiler will be given, as NAME=VALUE. One may set the width of a warp.
	Defines []string
	// AllDefines says that it will be given no others. Otherwise a switch such as WITH_HIP is taken to be on.
	AllDefines bool
	// Allow lists the rules whose errors the user accepts, so that no assumption is made to remove them.
	Allow []string
	// Archs are the AMD architectures that findings are about. By default they are about all.
	Archs []string
	// ForBuild says that a compiler will read the output in place of the originals. Every .cu file then gets the
	// runtime's header, and the output also mirrors each include folder in which a header was found.
	ForBuild bool

	// Include and Exclude are globs that choose among the files of a folder. Exclude also drops named files.
	Include, Exclude []string
	// Follow adds the project's headers that the given files include, however deep.
	Follow bool
	// KeepNames gives each output the name of its source, so no include has to change.
	KeepNames bool
	// Root is the folder that the output mirrors. It must hold every file.
	// By default it is the deepest folder that does.
	Root string

	assumed    assumption
	allNotable bool // for tests: no name is passed over
}

// A Finding is something that translation cannot make right.
type Finding struct {
	File     string `json:"file"`
	Line     int    `json:"line"`
	Column   int    `json:"column"` // in characters, from 1
	Rule     string `json:"rule"`
	Message  string `json:"message"`
	Advice   string `json:"advice"`
	Severity string `json:"severity"`
}

// The severities of findings. An Error of the translator's means that the code may compile, and gives wrong results.
const (
	Warning = "warning"
	Error   = "error"
)

func severityOf(wrongResults bool) string {
	return map[bool]string{false: Warning, true: Error}[wrongResults]
}

// A NativeFunction is a function or class whose warp is the whole wave, and not 32 lanes.
type NativeFunction struct {
	File      string
	Line      int
	Name, Why string
}

func (f NativeFunction) String() string {
	return fmt.Sprintf("%s:%d: note: %s follows the wave's width, because of %s", f.File, f.Line, f.Name, f.Why)
}

// String gives the finding as compilers print theirs, on one line.
func (f Finding) String() string {
	return fmt.Sprintf("%s:%d:%d: %s [%s]", f.File, f.Line, f.Column, f.Text(), f.Rule)
}

// Text gives the message, and the advice if there is any.
func (f Finding) Text() string {
	if f.Advice == "" {
		return f.Message
	}
	return f.Message + "; " + f.Advice
}

// An Output is one translated file.
type Output struct {
	Source   string // the absolute path of the original
	Shown    string // its path in findings
	Included bool   // another file includes it
	CUDAArch int    // the value that a source has been given for __CUDA_ARCH__, or 0
	HasPTX   bool   // ROCm may compile inline PTX in it, whether or not the finding is silenced
	Name     string // the path of the translation, relative to the output folder
	Original []byte
	Text     []byte
	Findings []Finding
	Native   []NativeFunction

	source *source
}

// A Plan is a translated tree that has not been written yet.
type Plan struct {
	Root  string   // absolute; the output folder mirrors it
	Files []Output // sorted by Source

	Findings    []Finding        // of all files, in order
	Native      []NativeFunction // likewise
	Assumptions []string         // what was assumed to avoid errors, as sentences for the user
	UsesTorch   bool             // some file does
	GuessedDirs []string         // the folders that includes were found in, though Options.IncludeDirs lacks them
}

package hipify

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
	"unsafe"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"github.com/gornnt/rnnt/internal/gpuext/hipify/cpp"
)

// maxFileSize is the size of the largest source that is translated.
const maxFileSize = 256 << 20

// Read reads a source, and refuses one over maxFileSize.
func Read(r io.Reader) ([]byte, error) {
	var data bytes.Buffer
	if file, ok := r.(*os.File); ok {
		if info, err := file.Stat(); err == nil {
			data.Grow(int(min(info.Size(), maxFileSize)) + bytes.MinRead)
		}
	}
	n, err := data.ReadFrom(io.LimitReader(r, maxFileSize+1))
	if n > maxFileSize {
		return nil, fmt.Errorf("larger than the limit of %d MiB for a source file", maxFileSize>>20)
	}
	return data.Bytes(), err
}

// A source is one file and all that is learnt of it.
type source struct {
	project  *project
	path     string // absolute
	shown    string // as findings name it
	original []byte
	err      error             // why a header could not be read
	utf16    encoding.Encoding // nil unless the original is UTF-16
	text     string
	tokens   []cpp.Token
	comments []cpp.Token
	lines    []uint32 // the offset at which each starts, once line has been called

	visited  bool
	isOutput bool    // it starts with a prelude, so it has been translated before
	includer *source // the first file to include it
	included bool
	nested   bool        // it is included inside braces, where no prelude can stand
	arms     []arm       // for each token
	nextArm  map[int]int // from each conditional directive to the next #elif or #else of its chain
	includes []include
	symbols  symbols
	traits   traits

	cudaArch int64   // the value that __CUDA_ARCH__ has in it, or 0
	ownArch  int64   // the same, if it is a source whose prelude must give that value to its headers
	isWhole  bool    // it is part of a source that tests none of NVIDIA's macros
	compiled []bool  // otherwise, whether the card of some source takes each token
	outline  []*item // all its items, once a cardWalk has asked for them

	items  []*item   // those that bear on lanes, in order
	widths laneFlags // the widths that the file's code is written for
	roles  []role    // by token

	selected    bool // it has an output
	name        string
	edits       []edit
	needs       []string // the supplies that the prelude must hold, by name
	needsHeader bool     // the prelude must include the runtime's header
	notes       []note
}

// An edit replaces the bytes [pos, end) of the text.
type edit struct {
	pos, end uint32
	text     string
}

func (s *source) read() error {
	file, err := os.Open(s.path)
	if err != nil {
		return err
	}
	defer file.Close()
	return s.parse(file)
}

func (s *source) parse(r io.Reader) (err error) {
	if s.original, err = Read(r); err == nil {
		err = s.decode()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", s.shown, err)
	}
	s.tokens, s.comments = cpp.Lex(s.text)
	return nil
}

var byteOrders = map[string]unicode.Endianness{"\xff\xfe": unicode.LittleEndian, "\xfe\xff": unicode.BigEndian}

func (s *source) decode() error {
	s.text = unsafe.String(unsafe.SliceData(s.original), len(s.original)) // nothing writes to the original
	if order, marked := byteOrders[s.text[:min(2, len(s.text))]]; marked {
		s.utf16 = unicode.UTF16(order, unicode.IgnoreBOM)
		s.text, _ = s.utf16.NewDecoder().String(s.text) // it replaces what is not valid
		if !bytes.Equal(s.encode([]byte(s.text)), s.original) {
			return errors.New("starts as UTF-16 but is not valid UTF-16; save it as UTF-8")
		}
	}
	// Compilers pass over a stray NUL. Many mean that the names are not where the lexer looks for them.
	if nuls := strings.Count(s.text, "\x00"); nuls > 2 && nuls > len(s.text)/16 {
		return errors.New("is binary, UTF-32, or UTF-16 without a byte order mark; save it as UTF-8 or exclude it")
	}
	return nil
}

func (s *source) encode(text []byte) []byte {
	if s.utf16 != nil {
		text, _ = s.utf16.NewEncoder().Bytes(text) // UTF-16 has every character
	}
	return text
}

// at returns the text of token i, or "" if there is none.
func (s *source) at(i int) string {
	if uint(i) >= uint(len(s.tokens)) {
		return ""
	}
	if t := &s.tokens[i]; !t.Spliced {
		return s.text[t.Pos:t.End]
	}
	return s.tokens[i].Text(s.text)
}

// kind returns the kind of token i. Outside the file it is End.
func (s *source) kind(i int) cpp.Kind {
	if uint(i) >= uint(len(s.tokens)) {
		return cpp.End
	}
	return s.tokens[i].Kind
}

// What punct returns for "::", "->" and "##".
const (
	scopeOperator = ':' + 0x80
	arrow         = '-' + 0x80
	paste         = '#' + 0x80
)

// punct returns the character of token i if it is a punctuator, or else 0.
func (s *source) punct(i int) byte {
	if s.kind(i) != cpp.Punct {
		return 0
	}
	t := &s.tokens[i]
	if t.End-t.Pos > 1 {
		return s.text[t.Pos] + 0x80
	}
	return s.text[t.Pos]
}

// is reports whether token i is one of the texts.
func (s *source) is(i int, texts ...string) bool { return slices.Contains(texts, s.at(i)) }

// touches reports whether nothing lies between token i and the next.
func (s *source) touches(i int) bool {
	return i >= 0 && i+1 < len(s.tokens) && s.tokens[i].End == s.tokens[i+1].Pos
}

// directiveEnd returns the End of the directive that holds token i.
func (s *source) directiveEnd(i int) int {
	for s.kind(i) != cpp.End {
		i++
	}
	return i
}

// isMacroName reports whether token i is the name in a #define.
func (s *source) isMacroName(i int) bool {
	return s.kind(i-2) == cpp.Directive && s.at(i-1) == "define"
}

// hasParameters reports whether the macro whose name is token i is like a function.
func (s *source) hasParameters(i int) bool { return s.at(i+1) == "(" && s.touches(i) }

func (s *source) extension() string { return strings.ToLower(filepath.Ext(s.path)) }

// replace gives token i a new text. Line splices inside it move behind it, so no line changes its number.
func (s *source) replace(i int, text string) {
	t := s.tokens[i]
	if text == s.at(i) {
		return
	}
	if t.Spliced {
		text += strings.Join(cpp.Splice.FindAllString(s.text[t.Pos:t.End], -1), "")
	}
	s.edits = append(s.edits, edit{t.Pos, t.End, text})
}

// insert puts text before token i.
func (s *source) insert(i int, text string) {
	s.edits = append(s.edits, edit{s.tokens[i].Pos, s.tokens[i].Pos, text})
}

var lineBreak = regexp.MustCompile(`\r\n?|\n`)

// lineEnd returns the first line end of text, or "\n" if it has none.
func lineEnd(text string) string { return cmp.Or(lineBreak.FindString(text), "\n") }

func (s *source) changed() bool { return len(s.edits) > 0 || s.needsPrelude() }

// render applies the edits.
func (s *source) render() []byte {
	if !s.changed() {
		return s.original
	}
	mark := s.text[:len(s.text)-len(strings.TrimPrefix(s.text, cpp.BOM))]
	return s.encode(s.appendBody([]byte(mark + strings.ReplaceAll(s.prelude(), "\n", lineEnd(s.text)))))
}

// appendBody appends the edited text, without its byte order mark.
func (s *source) appendBody(out []byte) []byte {
	slices.SortStableFunc(s.edits, func(a, b edit) int { return cmp.Or(cmp.Compare(a.pos, b.pos), cmp.Compare(a.end, b.end)) })
	done := uint32(len(s.text) - len(strings.TrimPrefix(s.text, cpp.BOM)))
	out = slices.Grow(out, len(s.text)+8*len(s.edits))
	for _, e := range s.edits {
		out = append(append(out, s.text[done:e.pos]...), e.text...)
		done = e.end
	}
	return append(out, s.text[done:]...)
}

// ForCompiler returns the translation in UTF-8, marked so that messages, __FILE__ and debuggers give the lines of
// the original under the given name.
func (o Output) ForCompiler(name string) []byte {
	text := ""
	if prelude := o.source.prelude(); prelude != "" {
		text = "#line 1 \"<gpuext>\"\n" + prelude
	}
	quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(name)
	return o.source.appendBody([]byte(text + "#line 1 \"" + quoted + "\"\n"))
}

// OriginalColumn turns a column of the translation, in bytes, into that of the original, in characters. All count from 1.
func (o Output) OriginalColumn(line, column int) int {
	s := o.source
	lines := indexLines(s.text)
	if line < 1 || line > len(lines) {
		return column
	}
	start := int(lines[line-1])
	pos := start + column - 1
	for _, e := range s.edits {
		if int(e.pos) >= start && int(e.pos) <= pos {
			pos = max(int(e.pos), pos-len(e.text)+int(e.end-e.pos))
		}
	}
	return 1 + utf8.RuneCountInString(s.text[start:max(start, min(pos, len(s.text)))])
}

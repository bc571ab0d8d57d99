// Package cpp splits C++ source into tokens without changing or expanding it.
//
// It works on bytes, so any encoding that extends ASCII passes through, and it
// accepts any input: what a compiler would reject still becomes tokens.
package cpp

import (
	"regexp"
	"strings"
)

// Kind is the class of a token.
type Kind uint8

// The kinds of token.
const (
	Ident     Kind = iota + 1
	Number         // a preprocessing number
	Literal        // a string, raw string or character, with its prefix
	Header         // <name> or "name" after #include or __has_include(
	Punct          // one character, or one of :: -> ##
	Comment        // only in the second result of Lex
	Directive      // the # that starts a directive
	End            // the end of a directive; it has no text
)

// A Token is the bytes [Pos, End) of its source.
type Token struct {
	Pos, End uint32
	Kind     Kind
	Spliced  bool // a backslash and line end interrupt this name, number or punctuator
}

// Text returns the token as the compiler reads it, without line splices.
func (t Token) Text(src string) string {
	if t.Spliced {
		return Splice.ReplaceAllString(src[t.Pos:t.End], "")
	}
	return src[t.Pos:t.End]
}

// Splice matches a backslash that joins two lines.
var Splice = regexp.MustCompile(`\\[ \t]*(\r\n?|\n)`)

// BOM is the byte order mark in UTF-8.
const BOM = "\xef\xbb\xbf"

var word = func() (set [256]bool) {
	for c := range set {
		set[c] = c >= 0x80 || c == '_' || c == '$' || digit(byte(c)) || c|0x20 >= 'a' && c|0x20 <= 'z'
	}
	return set
}()

func digit(c byte) bool   { return '0' <= c && c <= '9' }
func newline(c byte) bool { return c == '\n' || c == '\r' }

type lexer struct {
	src    string
	tokens []Token
}

// Lex returns the tokens of src, which must be under 4 GiB, and apart from them its comments.
// Every Directive is followed by an End before the next Directive.
func Lex(src string) (tokens, comments []Token) {
	l := lexer{src: src, tokens: make([]Token, 0, len(src)/3+8)}
	i := len(src) - len(strings.TrimPrefix(src, BOM))
	lineStart, inDirective := true, false
	for i < len(src) {
		c := src[i]
		switch c {
		case ' ', '\t', '\f', '\v', 0:
			for i++; i < len(src) && src[i] == ' '; {
				i++
			}
			continue
		case '(', ')', ',', ';', '=', '*', '[', ']', '{', '}', '+': // the commonest tokens, and never more than a character
			i, lineStart = l.add(Punct, i, i+1, false), false
			continue
		case '\n', '\r':
			if inDirective {
				l.add(End, i, i, false)
			}
			lineStart, inDirective = true, false
			i++
			continue
		case '\\':
			if j := l.skip(i); j > i {
				i = j
				continue
			}
		case '/':
			if j := l.comment(i); j > i {
				comments = append(comments, Token{Pos: uint32(i), End: uint32(j), Kind: Comment})
				i = j
				continue
			}
		}
		switch {
		case digit(c) || c == '.' && digit(l.at(i+1)):
			i = l.number(i)
		case word[c]:
			i = l.name(i)
		case c == '#' && lineStart:
			inDirective = true
			i = l.add(Directive, i, i+1, false)
		case inDirective && (c == '<' || c == '"') && l.wantsHeader():
			i = l.header(i)
		case c == '"' || c == '\'':
			i = l.add(Literal, i, l.quoted(i), false)
		default:
			i = l.punct(i)
		}
		lineStart = false
	}
	if inDirective {
		l.add(End, i, i, false)
	}
	return l.tokens, comments
}

func (l *lexer) add(kind Kind, pos, end int, spliced bool) int {
	l.tokens = append(l.tokens, Token{uint32(pos), uint32(end), kind, spliced})
	return end
}

func (l *lexer) at(i int) byte {
	if i < len(l.src) {
		return l.src[i]
	}
	return 0
}

// skip steps over the line splices at i. Compilers allow blanks between the backslash and the line end.
func (l *lexer) skip(i int) int {
	for l.at(i) == '\\' {
		j := i + 1
		for l.at(j) == ' ' || l.at(j) == '\t' {
			j++
		}
		if !newline(l.at(j)) {
			break
		}
		if l.src[j] == '\r' && l.at(j+1) == '\n' {
			j++
		}
		i = j + 1
	}
	return i
}

// comment returns the end of the comment at i, or i if there is none.
func (l *lexer) comment(i int) int {
	j := l.skip(i + 1)
	switch l.at(j) {
	case '/':
		for j < len(l.src) && !newline(l.src[j]) {
			if j++; l.at(j) == '\\' {
				j = l.skip(j)
			}
		}
		return j
	case '*':
		for j++; ; {
			n := strings.IndexByte(l.src[j:], '*')
			if n < 0 {
				return len(l.src)
			}
			if j = l.skip(j + n + 1); l.at(j) == '/' {
				return j + 1
			}
		}
	}
	return i
}

func (l *lexer) name(pos int) int {
	src, i, spliced := l.src, pos, false
	for {
		for i < len(src) && word[src[i]] {
			i++
		}
		j := l.skip(i)
		if j == i || !word[l.at(j)] {
			break
		}
		i, spliced = j, true
	}
	if c := l.at(i); c == '"' || c == '\'' {
		switch l.src[pos:i] {
		case "L", "u", "U", "u8":
			return l.add(Literal, pos, l.quoted(i), false)
		case "R", "LR", "uR", "UR", "u8R":
			if end := l.raw(i); end > i {
				return l.add(Literal, pos, end, false)
			}
		}
	}
	return l.add(Ident, pos, i, spliced)
}

func (l *lexer) number(pos int) int {
	i, spliced := pos+1, false
	for {
		j := l.skip(i)
		c, last := l.at(j), l.src[i-1]|0x20
		sign := (c == '+' || c == '-') && (last == 'e' || last == 'p')
		separator := c == '\'' && word[l.at(j+1)]
		if !word[c] && c != '.' && !sign && !separator {
			return l.add(Number, pos, i, spliced)
		}
		i, spliced = j+1, spliced || j > i
	}
}

// quoted returns the end of the literal whose quote is at i. An unclosed one ends with its line.
func (l *lexer) quoted(i int) int {
	quote, escaped := l.src[i], false
	for i = l.skip(i + 1); i < len(l.src) && !newline(l.src[i]); i = l.skip(i + 1) {
		if l.src[i] == quote && !escaped {
			return i + 1
		}
		escaped = !escaped && l.src[i] == '\\'
	}
	return i
}

// raw returns the end of the raw string whose quote is at i, or i if it has no valid delimiter.
func (l *lexer) raw(i int) int {
	const maxDelimiter = 16
	head := l.src[i+1 : min(len(l.src), i+2+maxDelimiter)]
	n := strings.IndexAny(head, "() \\\t\r\n")
	if l.src[i] != '"' || n < 0 || head[n] != '(' {
		return i
	}
	closer, body := ")"+head[:n]+`"`, i+2+n
	if end := strings.Index(l.src[body:], closer); end >= 0 {
		return body + end + len(closer)
	}
	return len(l.src)
}

func (l *lexer) wantsHeader() bool {
	n := len(l.tokens)
	if n < 2 {
		return false
	}
	before := l.tokens[n-2]
	switch l.tokens[n-1].Text(l.src) {
	case "include", "include_next", "import":
		return before.Kind == Directive
	case "(":
		return strings.HasPrefix(before.Text(l.src), "__has_include")
	}
	return false
}

// header reads a header name, in which a backslash escapes nothing. An unclosed one is a Literal.
func (l *lexer) header(pos int) int {
	closer := l.src[pos]
	if closer == '<' {
		closer = '>'
	}
	i := l.skip(pos + 1)
	for ; i < len(l.src) && !newline(l.src[i]); i = l.skip(i + 1) {
		if l.src[i] == closer {
			return l.add(Header, pos, i+1, strings.ContainsAny(l.src[pos:i], "\r\n"))
		}
	}
	return l.add(Literal, pos, i, false)
}

func (l *lexer) punct(i int) int {
	if c := l.src[i]; c == ':' || c == '#' || c == '-' {
		j := l.skip(i + 1)
		if next := l.at(j); c == '-' && next == '>' || c != '-' && next == c {
			return l.add(Punct, i, j+1, j > i+1)
		}
	}
	return l.add(Punct, i, i+1, false)
}

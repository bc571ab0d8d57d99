package cpp

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// Each case lists its tokens, apart from comments, with "|" between them and "$" for the end of a directive.
var cases = map[string]string{
	"a+=b::c->d":                           "a|+|=|b|::|c|->|d",
	"k<<<1,2>>>()":                         "k|<|<|<|1|,|2|>|>|>|(|)",
	"1'000'000 1e+5f .5 0x1p-3 1.f+x":      "1'000'000|1e+5f|.5|0x1p-3|1.f|+|x",
	`"a\"b" 'c' '\'' '"' L"w" u8"x" "\\"y`: `"a\"b"|'c'|'\''|'"'|L"w"|u8"x"|"\\"|y`,
	`R"x(a)" b)x" c LR"(\)" FOOR"(d"`:      `R"x(a)" b)x"|c|LR"(\)"|FOOR|"(d"`,
	"R\"(a\n#if\n)\"b":                     "R\"(a\n#if\n)\"|b",
	"a/*b\n*/c//d\\\ne\nf":                 "a|c|f",
	"a/\\\n*b*\\\n/c/*/d*/e":               "a|c|e",
	"cuda\\\nMal\\ \r\nloc :\\\n: 1\\\n2":  "cudaMalloc|::|12",
	"#define A \\\n b#c##d\ne # f":         "#|define|A|b|#|c|##|d|$|e|#|f",
	" /**/ #  include <a//b.h> // c\nd<e>": "#|include|<a//b.h>|$|d|<|e|>",
	`#include "a\b\" x`:                    `#|include|"a\b\"|x|$`,
	"#if __has_include(<a.h>) < 1":         "#|if|__has_include|(|<a.h>|)|<|1|$",
	"#error don't\rx\r\n#\n":               "#|error|don|'t|$|x|#|$",
	"#if a /*\n*/ b\nc":                    "#|if|a|b|$|c",
	BOM + "#if caf\xe9 $x\x00y":            "#|if|caf\xe9|$x|y|$",
	"a \"b\nc /* d":                        "a|\"b|c",
}

func TestLex(t *testing.T) {
	for src, want := range cases {
		tokens, _ := Lex(src)
		var got []string
		for _, token := range tokens {
			if got = append(got, token.Text(src)); token.Kind == End {
				got[len(got)-1] = "$"
			}
		}
		if got := strings.Join(got, "|"); got != want {
			t.Errorf("%q:\n got %q\nwant %q", src, got, want)
		}
	}
}

// FuzzLex checks that tokens and comments cover all but the blanks, once each, and that directives end.
func FuzzLex(f *testing.F) {
	for src := range cases {
		f.Add(src)
	}
	f.Fuzz(func(t *testing.T, src string) {
		tokens, comments := Lex(src)
		byPosition := func(a, b Token) int { return int(a.Pos) - int(b.Pos) }
		if !slices.IsSortedFunc(tokens, byPosition) {
			t.Fatal("tokens are out of order")
		}
		all := slices.Concat(tokens, comments, []Token{{Pos: uint32(len(src)), End: uint32(len(src)), Kind: Comment}})
		slices.SortStableFunc(all, byPosition)
		done, inDirective := uint32(len(src)-len(strings.TrimPrefix(src, BOM))), false
		for i, token := range all {
			about := fmt.Sprintf("%+v", token)
			if token.Pos < done || token.End < token.Pos || int(token.End) > len(src) {
				t.Fatal("overlaps or overruns: ", about)
			}
			if gap := Splice.ReplaceAllString(src[done:token.Pos], ""); strings.Trim(gap, " \t\f\v\r\n\x00") != "" {
				t.Fatalf("%q is lost before %s", gap, about)
			}
			if i < len(all)-1 && (token.Text(src) == "") != (token.Kind == End) || token.Kind == Header && len(token.Text(src)) < 2 {
				t.Fatal("wrong length: ", about)
			}
			if token.Kind == Directive || token.Kind == End {
				if inDirective = !inDirective; inDirective != (token.Kind == Directive) {
					t.Fatal("directives do not pair: ", about)
				}
			}
			done = token.End
		}
		if inDirective {
			t.Fatal("the last directive does not end")
		}
	})
}

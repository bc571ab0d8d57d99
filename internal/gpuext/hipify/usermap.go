package hipify

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

var (
	qualifiedName = regexp.MustCompile(`^[A-Za-z_]\w*(::[A-Za-z_]\w*)*$`)
	headerPath    = regexp.MustCompile(`^[\w+./-]*[./][\w+./-]*\w$`)
	mapSeparator  = regexp.MustCompile(`\s*(->|=>|[=,;])\s*|:\s+|\s+`)
)

// ParseMap reads the user's own names and headers. The text has a pair on each line, "old new",
// and comments after "#"; or it is a JSON object, which may stand under the key "custom_map".
func ParseMap(data []byte) (map[string]string, error) {
	file := source{original: data}
	if err := file.decode(); err != nil {
		return nil, err
	}
	text := strings.TrimPrefix(file.text, "\ufeff")
	parse := parsePairs
	if strings.HasPrefix(strings.TrimSpace(text), "{") {
		parse = parseJSON
	}
	pairs, err := parse(text)
	return pairs, errors.Join(err, checkMap(pairs))
}

func parseJSON(text string) (map[string]string, error) {
	const want = `want a JSON object such as {"old": "new"}`
	var nested struct {
		Map json.RawMessage `json:"custom_map"`
	}
	if syntax := new(json.SyntaxError); errors.As(json.Unmarshal([]byte(text), &nested), &syntax) {
		return nil, fmt.Errorf("line %d: %s: %w", 1+strings.Count(text[:syntax.Offset], "\n"), want, syntax)
	}
	if bytes.HasPrefix(nested.Map, []byte("{")) {
		text = string(nested.Map)
	}
	// Token by token, since Unmarshal would let the last of two equal keys win.
	pairs, decoder := map[string]string{}, json.NewDecoder(strings.NewReader(text))
	if _, err := decoder.Token(); err != nil {
		return nil, err
	}
	for decoder.More() {
		key, keyErr := decoder.Token()
		value, valueErr := decoder.Token()
		from, _ := key.(string)
		to, isText := value.(string)
		if keyErr != nil || valueErr != nil || !isText {
			return nil, fmt.Errorf("%s, but the value of %.80q is not a string", want, from)
		}
		if err := addPair(pairs, from, to); err != nil {
			return nil, err
		}
	}
	return pairs, nil
}

func addPair(pairs map[string]string, from, to string) error {
	names := qualifiedName.MatchString(from) && qualifiedName.MatchString(to)
	if headers := headerPath.MatchString(from) && (headerPath.MatchString(to) || qualifiedName.MatchString(to)); !names && !headers {
		return fmt.Errorf("%.80q and %.80q are neither two C++ names nor two headers", from, to)
	}
	if earlier, ok := pairs[from]; ok && earlier != to {
		return fmt.Errorf("%s is already mapped to %s", from, earlier)
	}
	pairs[from] = to
	return nil
}

func parsePairs(text string) (map[string]string, error) {
	pairs := map[string]string{}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ").Replace(text)
	for n, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.Trim(line, " \t,;"); line == "" {
			continue
		}
		fields := mapSeparator.Split(line, -1)
		if len(fields) != 2 {
			return nil, fmt.Errorf(`line %d: want "old new", not %.80q`, n+1, line)
		}
		if err := addPair(pairs, strings.Trim(fields[0], `"<>`), strings.Trim(fields[1], `"<>`)); err != nil {
			return nil, fmt.Errorf("line %d: %w", n+1, err)
		}
	}
	return pairs, nil
}

// checkMap refuses a map under which a second translation would change the first.
func checkMap(pairs map[string]string) error {
	var errs []error
	for _, from := range slices.Sorted(maps.Keys(pairs)) {
		to := pairs[from]
		if again, ok := pairs[to]; ok && again != to {
			errs = append(errs, fmt.Errorf("%s is mapped to %s, which is itself mapped to %s", from, to, again))
		}
	}
	return errors.Join(errs...)
}

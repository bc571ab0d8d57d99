// Package shapes reads a CSV file of frames and labels.
package shapes

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gornnt/rnnt/internal/workload"
)

const (
	maxFileBytes = 16 << 20
	maxLength    = 1_000_000
	separators   = "\t;,| " // in order of preference: a file of semicolons may have decimal commas
)

var (
	frameName = regexp.MustCompile(`(?i)^\PL*(t|(n|num)\PL*frames|frames?|(logit|input)\PL*lengths?)\PL*(\(.*)?$`)
	labelName = regexp.MustCompile(`(?i)^\PL*(u|((n|num)\PL*)?(labels|tokens)|label|target\PL*lengths?)\PL*(\(.*)?$`)
	summary   = regexp.MustCompile(`(?i)^((grand |sub)?totals?|sum|mean|average):?$`)
	number    = regexp.MustCompile(`^[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?$`)
	grouped   = regexp.MustCompile(`^\+?\d{1,3}[.,]\d{3}$`)                      // a thousand in one country, and one in another
	comment   = regexp.MustCompile("^ *(#|```)")                                 // unless it is a badCell
	badCell   = regexp.MustCompile(`^ *#(N/A|[A-Z/0]+[!?]|#+[,;\t| ]+(\d|#+$))`) // a spreadsheet's error
)

// Read returns a row for each utterance, and a note on each line that it left out or that may be no utterance.
func Read(r io.Reader) (rows []workload.Lengths, notes []string, err error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileBytes+1))
	if err != nil {
		return nil, nil, err
	} else if len(data) > maxFileBytes {
		return nil, nil, fmt.Errorf("the file is over the limit of %d MiB", maxFileBytes>>20)
	}
	text, _, err := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(data))
	if err != nil || strings.ContainsRune(text, 0) {
		return nil, nil, errors.New("this is not a text file: save it as CSV, in UTF-8")
	}
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ", "\ufeff", "", "\x1a", "").Replace(text), "\n")
	for i, line := range lines {
		if comment.MatchString(line) && !badCell.MatchString(line) {
			// numpy.savetxt writes its header as a comment.
			if lines[i] = strings.TrimLeft(line, " #"); len(words(lines[i])) > 4 || !isHeader(words(lines[i])) {
				lines[i], notes = "", append(notes, leftOut(i+1, "a comment", line)...)
			}
		}
	}
	var best table
	for _, separator := range separators {
		if t := parse(strings.Join(lines, "\n"), separator); len(t.rows) > len(best.rows) || best.rows == nil && best.err == nil {
			best = t
		}
	}
	if best.rows == nil && best.err == nil {
		best.err = errors.New("there is no row of lengths, such as 433,101 for 433 frames and 101 labels")
	}
	return best.rows, append(notes, best.notes...), best.err
}

func leftOut(line int, kind, text string) []string {
	if !strings.ContainsAny(text, "0123456789") {
		return nil
	}
	return []string{fmt.Sprintf("line %d is left out as %s", line, kind)}
}

func words(line string) []string {
	return strings.FieldsFunc(line, func(r rune) bool { return strings.ContainsRune(separators, r) })
}

func isHeader(fields []string) bool {
	return slices.ContainsFunc(fields, frameName.MatchString) && slices.ContainsFunc(fields, labelName.MatchString)
}

// A table is the file as one separator splits it. The one with the most rows counts, and its first error.
type table struct {
	header []string
	rows   []workload.Lengths
	notes  []string
	err    error

	total, subtotal workload.Lengths // of all rows, and of those since the last summary
}

func parse(text string, separator rune) (t table) {
	if separator == ' ' {
		text = strings.ReplaceAll(text, "\t", " ")
	}
	if !strings.ContainsRune(text, separator) {
		return t
	}
	reader := csv.NewReader(strings.NewReader(text))
	reader.Comma, reader.FieldsPerRecord, reader.TrimLeadingSpace = separator, -1, separator != '\t'
	for {
		fields, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return t
		} else if err == nil {
			line, _ := reader.FieldPos(0)
			if err = t.add(line, fields); err != nil {
				err = fmt.Errorf("line %d: %w", line, err)
			}
		}
		t.err = cmp.Or(t.err, err)
	}
}

func (t *table) add(line int, fields []string) error {
	for i := range fields {
		fields[i] = strings.TrimSpace(fields[i])
	}
	filled := slices.DeleteFunc(slices.Clone(fields), func(field string) bool { return field == "" })
	row, err := t.lengths(fields, filled)
	switch isSummary := slices.ContainsFunc(filled, summary.MatchString); {
	case len(filled) == 0:
	case isSummary && (err != nil || t.summarizedBy(row)):
		t.notes, t.subtotal = append(t.notes, leftOut(line, "a summary", strings.Join(filled, ""))...), workload.Lengths{}
	case err == nil:
		for _, sum := range []*workload.Lengths{&t.total, &t.subtotal} {
			sum.Frames, sum.Labels = sum.Frames+row.Frames, sum.Labels+row.Labels
		}
		if t.rows = append(t.rows, row); isSummary {
			t.notes = append(t.notes, fmt.Sprintf("line %d is read as an utterance, since it is no sum or mean of the rows above", line))
		}
	case isHeader(fields): // perhaps again, in files that were joined
		t.header = fields
	case t.header != nil || t.rows != nil || slices.ContainsFunc(filled, number.MatchString):
		return err
	case len(filled) == 1 && len(words(filled[0])) == 2 && isHeader(words(filled[0])): // with another separator than the rows'
		t.header = words(filled[0])
	case len(filled) == 2 && (frameName.MatchString(filled[1]) || labelName.MatchString(filled[0])):
		t.header = []string{"labels", "frames"} // one known name shows the order
	default:
		t.notes = append(t.notes, leftOut(line, "a title", strings.Join(filled, ""))...)
	}
	return nil
}

func (t *table) lengths(fields, filled []string) (workload.Lengths, error) {
	f, l := slices.IndexFunc(t.header, frameName.MatchString), slices.IndexFunc(t.header, labelName.MatchString)
	switch {
	case t.header == nil && len(filled) == 2:
		fields, f, l = filled, 0, 1
	case t.header == nil:
		return workload.Lengths{}, fmt.Errorf(`the row has %d value(s), but must have frames and labels; in a wider table, head their columns "frames" and "labels"`, len(filled))
	case len(fields) <= max(f, l), slices.ContainsFunc(fields[min(len(t.header), len(fields)):], number.MatchString):
		return workload.Lengths{}, fmt.Errorf("the row has %d value(s), but the header has %d", len(fields), len(t.header))
	}
	frames, errFrames := parseLength("frames", fields[f], 1)
	labels, errLabels := parseLength("labels", fields[l], 0)
	return workload.Lengths{Frames: frames, Labels: labels}, cmp.Or(errFrames, errLabels)
}

// summarizedBy reports whether row is the total, a subtotal or the rounded mean of the rows above.
func (t *table) summarizedBy(row workload.Lengths) bool {
	n := len(t.rows)
	frames, labels := t.total.Frames-n*row.Frames, t.total.Labels-n*row.Labels
	return row == t.total || row == t.subtotal || max(frames, -frames, labels, -labels) < n
}

// parseLength takes a whole number, which may be written as 433.0, 433,00 or 4.33e+02.
func parseLength(name, field string, lowest int) (int, error) {
	if grouped.MatchString(field) {
		return 0, fmt.Errorf("%s is %q, which is ambiguous: write it without a decimal or thousands separator", name, field)
	}
	x, err := strconv.ParseFloat(strings.Replace(field, ",", ".", 1), 64)
	if err != nil || !number.MatchString(field) || x != math.Trunc(x) || x < float64(lowest) || x > maxLength {
		return 0, fmt.Errorf("%s is %.40q, but must be a whole number from %d to %d", name, field, lowest, maxLength)
	}
	return int(x), nil
}

package plot

import (
	"bytes"
	"encoding/xml"
	"image"
	"image/color"
	"image/png"
	"io"
	"math"
	"regexp"
	"slices"
	"testing"

	"gonum.org/v1/plot/plotter"
)

// small has 4 frames and 2 labels, emitted at frames 1 and 3.
func small() Lattice {
	occupancy := [3][4]float64{{1, 1, 0.25, 0}, {0, 0.75, 1, 1}, {0, 0, 0, 1}}
	return Lattice{Frames: 4, Labels: 2, Emissions: []int32{1, 3}, Occupancy: func(t, u int) float64 { return occupancy[u][t] }}
}

func TestPNGHasCellsAndPathInPlace(t *testing.T) {
	l := small()
	var file bytes.Buffer
	if err := (Figure{Lattices: []Lattice{l}}).WritePNG(&file); err != nil {
		t.Fatal(err)
	}
	picture, err := png.Decode(&file)
	if err != nil {
		t.Fatal(err)
	}
	// The lattice is as wide and as tall as its darkest cells reach, above the legend.
	var area image.Rectangle
	for y := range picture.Bounds().Dy() - legendHeight*pixelsPerPoint {
		for x := range picture.Bounds().Dx() {
			if alike(picture.At(x, y), shades[shadeOf(1)]) {
				area = area.Union(image.Rect(x, y, x+1, y+1))
			}
		}
	}
	check := func(frame, u float64, want color.Color) {
		t.Helper()
		x, y := float64(area.Min.X)+(frame+0.5)/4*float64(area.Dx()), float64(area.Max.Y)-(u+0.5)/3*float64(area.Dy())
		if got := picture.At(int(x), int(y)); !alike(got, want) {
			t.Errorf("(%v, %v) is %v, want %v", frame, u, got, want)
		}
	}
	for frame := range l.Frames {
		for u := range l.Labels + 1 {
			check(float64(frame)-0.3, float64(u)-0.3, shades[shadeOf(l.Occupancy(frame, u))])
		}
	}
	for _, onPath := range [][2]float64{{0.5, 0}, {1, 0.5}, {2, 1}, {3, 1.5}} {
		check(onPath[0], onPath[1], pathColor)
	}
	check(1, 0, color.White)
	check(2, 0, shades[len(shades)/2])
}

// alike allows for the rounding of a colour to 8 bits.
func alike(a, b color.Color) bool {
	p, q := color.RGBAModel.Convert(a).(color.RGBA), color.RGBAModel.Convert(b).(color.RGBA)
	near := func(x, y uint8) bool { return max(x, y)-min(x, y) <= 1 }
	return near(p.R, q.R) && near(p.G, q.G) && near(p.B, q.B)
}

// drawSVG returns the texts of the document, which must be well formed.
func drawSVG(t *testing.T, title string, l Lattice) (texts []string) {
	t.Helper()
	var file bytes.Buffer
	if err := (Figure{Title: title, Lattices: []Lattice{l}}).WriteSVG(&file); err != nil {
		t.Fatal(err)
	}
	if regexp.MustCompile(`[ ",]NaN`).Match(file.Bytes()) || file.Len() > 2<<20 {
		t.Fatalf("the document has NaN, or its %d bytes are too many", file.Len())
	}
	for decoder := xml.NewDecoder(&file); ; {
		token, err := decoder.Token()
		if err == io.EOF {
			return texts
		} else if err != nil {
			t.Fatal(err)
		}
		if text, ok := token.(xml.CharData); ok && len(bytes.TrimSpace(text)) > 0 {
			texts = append(texts, string(text))
		}
	}
}

func TestSVGKeepsTextAsText(t *testing.T) {
	const title = `</text><script>"a" & 'b'`
	texts := drawSVG(t, title+"\x00\xff", small())
	for _, want := range []string{title + "\ufffd\ufffd", "frame t", "labels emitted u", "occupancy", "best path"} {
		if !slices.Contains(texts, want) {
			t.Errorf("%q lacks %q", texts, want)
		}
	}
}

func TestLegendExplainsCirclesOnlyIfThereAreAny(t *testing.T) {
	tall := Lattice{Frames: 2, Labels: 100, Emissions: make([]int32, 100), Occupancy: func(int, int) float64 { return 0 }}
	for want, l := range map[bool]Lattice{true: small(), false: tall} {
		if got := slices.Contains(drawSVG(t, "", l), "a label is emitted"); got != want {
			t.Errorf("with %d labels, the legend has the circle: %t", l.Labels, got)
		}
	}
}

func TestMonotonicPathStaysInsideTheAxes(t *testing.T) {
	l := small()
	l.LabelAdvance = 1
	want := plotter.XYs{{X: 0, Y: 0}, {X: 1, Y: 0}, {X: 2, Y: 1}, {X: 3, Y: 1}, {X: 3.5, Y: 1.5}}
	if got, _ := l.path(); !slices.Equal(got, want) {
		t.Errorf("the path is %v, want %v", got, want)
	}
}

func TestHugeLatticeKeepsALoneCellInSight(t *testing.T) {
	for _, lone := range [][2]int{{4999, 1000}, {0, 0}, {1234, 567}} {
		l := Lattice{Frames: 5000, Labels: 1000, Emissions: make([]int32, 1000), Occupancy: func(t, u int) float64 {
			if [2]int{t, u} == lone {
				return 1
			}
			return 0.01
		}}
		if n := bytes.Count(l.cells().Pix, []byte{shadeOf(1)}); n != 1 {
			t.Errorf("cell %v darkens %d pixels", lone, n)
		}
		drawSVG(t, "", l)
	}
}

func TestOddLattices(t *testing.T) {
	for _, value := range []float64{math.NaN(), math.Inf(1), -1} {
		l := Lattice{Frames: 1, Occupancy: func(int, int) float64 { return value }}
		drawSVG(t, "", l)
		if err := (Figure{Lattices: []Lattice{l}}).WritePNG(new(bytes.Buffer)); err != nil {
			t.Error(err)
		}
	}
	if texts := drawSVG(t, "", Lattice{Frames: 3, Labels: 5, Notice: "no path"}); !slices.Contains(texts, "no path") {
		t.Errorf("%q lacks the notice", texts)
	}
}

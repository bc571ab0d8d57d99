// Package plot draws the occupancy of transducer lattices, with the best path over it, as PNG or SVG.
package plot

import (
	"image"
	"image/color"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
	"gonum.org/v1/plot/vg/vgsvg"
)

// A Figure is lattices one above the other, between a title and a legend.
type Figure struct {
	Title    string
	Lattices []Lattice
	// Jumps is set if arcs may skip cells, which the line of a path does not show.
	Jumps bool
}

// The layout, in points.
const (
	width        = 660
	margin       = 14
	titleHeight  = 32
	axesHeight   = 62 // of a lattice's caption, its frame axis and the gap below
	legendHeight = 56
	// pixelsPerPoint is the resolution of a PNG, and of the cells in an SVG.
	pixelsPerPoint = 2.5
)

var pathColor = color.RGBA{0xf2, 0x5c, 0x05, 0xff}

// WritePNG draws the figure as a PNG image.
func (f Figure) WritePNG(w io.Writer) error {
	c := vgimg.NewWith(vgimg.UseWH(width, f.height()), vgimg.UseDPI(72*pixelsPerPoint))
	return f.write(vgimg.PngCanvas{Canvas: c}, w)
}

// WriteSVG draws the figure as an SVG document.
func (f Figure) WriteSVG(w io.Writer) error { return f.write(vgsvg.New(width, f.height()), w) }

func (f Figure) height() vg.Length {
	total := vg.Length(titleHeight + legendHeight)
	for _, l := range f.Lattices {
		total += l.height() + axesHeight
	}
	return total
}

func (f Figure) write(canvas vg.CanvasWriterTo, w io.Writer) error {
	page := draw.New(canvas)
	// nextRow takes a strip from the top of what is left of the page.
	nextRow := func(height vg.Length) draw.Canvas {
		row := draw.Crop(page, margin, -margin, page.Size().Y-height, 0)
		page.Max.Y -= height
		return row
	}
	heading := newPlot()
	heading.Title.Text, heading.Title.TextStyle.Font.Size = printable(f.Title), 13
	heading.HideAxes()
	page.SetColor(color.White)
	page.Fill(page.Path())
	heading.Draw(draw.Crop(nextRow(titleHeight), 0, 0, 0, -8))
	for _, l := range f.Lattices {
		l.plot().Draw(draw.Crop(nextRow(l.height()+axesHeight), 0, 0, 10, 0))
	}
	f.drawLegend(nextRow(legendHeight))
	_, err := canvas.WriteTo(w)
	return err
}

// printable shortens a title to the page's width, and replaces the characters that XML does not allow.
func printable(title string) string {
	const most = 80
	if runes := []rune(title); len(runes) > most {
		title = string(runes[:most-1]) + "…"
	}
	return strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) {
			return unicode.ReplacementChar
		}
		return r
	}, title)
}

func newPlot() *plot.Plot {
	p := plot.New()
	sans := func(size vg.Length) font.Font { return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size} }
	p.Title.TextStyle.Font, p.Title.Padding = sans(10), 5
	p.Legend.TextStyle.Font = sans(9)
	for _, axis := range []*plot.Axis{&p.X, &p.Y} {
		axis.Label.TextStyle.Font, axis.Tick.Label.Font = sans(9), sans(8)
		axis.Padding, axis.Tick.Length = 0, 3
	}
	return p
}

func (f Figure) drawLegend(c draw.Canvas) {
	scale := image.NewPaletted(image.Rect(0, 0, len(shades), 1), shades)
	for i := range scale.Pix {
		scale.Pix[i] = uint8(i)
	}
	var ticks plot.ConstantTicks
	for _, probability := range []float64{0, 0.01, 0.1, 0.25, 0.5, 0.75, 1} {
		ticks = append(ticks, plot.Tick{Value: math.Sqrt(probability), Label: strconv.FormatFloat(probability, 'g', -1, 64)})
	}
	bar := newPlot()
	bar.Add(plotter.NewImage(scale, 0, 0, 1, 1))
	bar.HideY()
	bar.X.Label.Text, bar.X.Tick.Marker = "occupancy", ticks
	bar.Draw(draw.Crop(c, 28, -width/2, 14, -8))

	legend := bar.Legend
	legend.Top, legend.Left, legend.Padding = true, true, 2
	line, circles := pathStyle(1.6)
	legend.Add("best path", line)
	if slices.ContainsFunc(f.Lattices, Lattice.marked) {
		legend.Add("a label is emitted", circles[0], circles[1])
	}
	if f.Jumps {
		legend.Add("Between labels, the path may jump over cells.")
	}
	legend.Draw(draw.Crop(c, width/2+20, 0, 0, -4))
}

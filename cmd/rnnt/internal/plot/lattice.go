package plot

import (
	"image"
	"image/color"
	"math"
	"slices"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/palette/moreland"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// A Lattice is one utterance, with cells (t, u) for t < Frames and u <= Labels.
type Lattice struct {
	Caption        string
	Frames, Labels int
	// Occupancy is the probability that a path visits a cell.
	Occupancy func(t, u int) float64
	// Emissions is the frame of each label on the best path.
	Emissions []int32
	// LabelAdvance is the frames by which a label is drawn to advance.
	LabelAdvance int
	// Notice, if set, says why there is no path, and is written in place of one.
	Notice string
}

// latticeWidth is what the margins and the axis of labels leave for the cells, at the least.
const latticeWidth = width - 2*margin - 50

// height gives a lattice square cells, within limits.
func (l Lattice) height() vg.Length {
	const least, most = 80, 270
	if l.Notice != "" {
		return least
	}
	cell := min(max(latticeWidth/vg.Length(l.Frames), 3), 24)
	return min(max(cell*vg.Length(l.Labels+1), least), most)
}

func (l Lattice) rowHeight() vg.Length { return l.height() / vg.Length(l.Labels+1) }

// marked reports whether the path has labels, and its rows have room for a circle on each.
func (l Lattice) marked() bool { return len(l.Emissions) > 0 && l.rowHeight() >= 4.5 }

// plot puts the centre of cell (t, u) at the point (t, u).
func (l Lattice) plot() *plot.Plot {
	p := newPlot()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = l.Caption, "frame t", "labels emitted u"
	p.X.Tick.Marker, p.Y.Tick.Marker = wholeTicks(l.Frames, latticeWidth/42), wholeTicks(l.Labels+1, l.height()/18)
	p.Add(plotter.NewImage(l.cells(), -0.5, -0.5, float64(l.Frames)-0.5, float64(l.Labels)+0.5))
	if l.Notice != "" {
		style := p.Title.TextStyle
		style.YAlign = draw.YCenter
		centre := plotter.XYs{{X: float64(l.Frames-1) / 2, Y: float64(l.Labels) / 2}}
		p.Add(&plotter.Labels{XYs: centre, Labels: []string{l.Notice}, TextStyle: []draw.TextStyle{style}})
		return p
	}
	// The strokes shrink with the rows, so that they do not hide the ridge beneath them.
	line, circles := pathStyle(min(max(l.rowHeight()/8, 0.75), 1.6))
	corners, emissions := l.path()
	line.XYs, circles[0].XYs, circles[1].XYs = corners, emissions, emissions
	p.Add(line)
	if l.marked() {
		p.Add(circles[0], circles[1])
	}
	return p
}

// wholeTicks marks n cells at every 1, 2, 5, 10, 20..., with no more ticks than there is room for.
// The library's own ticks would fall between the cells of a small lattice.
func wholeTicks(n int, room vg.Length) (ticks plot.ConstantTicks) {
	step := 1
	for i := 0; vg.Length(n) > room*vg.Length(step); i++ {
		step = step * [...]int{4, 5, 4}[i%3] / 2
	}
	for i := 0; i < n; i += step {
		ticks = append(ticks, plot.Tick{Value: float64(i), Label: strconv.Itoa(i)})
	}
	return ticks
}

// path returns the corners of the best path, and the cells in which it emits a label.
func (l Lattice) path() (corners, emissions plotter.XYs) {
	corners = plotter.XYs{{}}
	last := plotter.XY{X: float64(l.Frames - 1), Y: float64(l.Labels)}
	for u, frame := range l.Emissions {
		from := plotter.XY{X: float64(frame), Y: float64(u)}
		to := plotter.XY{X: from.X + float64(l.LabelAdvance), Y: from.Y + 1}
		if to.X > last.X { // a monotonic path may leave the last frame by a label
			to = plotter.XY{X: last.X + 0.5, Y: from.Y + 0.5}
		}
		corners, emissions = append(corners, from, to), append(emissions, from)
	}
	if last.X >= corners[len(corners)-1].X {
		corners = append(corners, last)
	}
	return corners, emissions
}

// pathStyle returns a path's line, and the outer and the inner disc of its circles.
func pathStyle(weight vg.Length) (*plotter.Line, [2]*plotter.Scatter) {
	disc := func(c color.Color, radius vg.Length) *plotter.Scatter {
		return &plotter.Scatter{GlyphStyle: draw.GlyphStyle{Color: c, Radius: radius, Shape: draw.CircleGlyph{}}}
	}
	line := &plotter.Line{LineStyle: draw.LineStyle{Color: pathColor, Width: weight}}
	return line, [2]*plotter.Scatter{disc(pathColor, 1.9*weight), disc(color.White, 1.1*weight)}
}

// cells paints the occupancy at the picture's resolution, so that large cells keep sharp edges.
// Cells smaller than a pixel are merged by their maximum, which keeps a narrow ridge in sight.
func (l Lattice) cells() *image.Paletted {
	columns, rows := int(latticeWidth*pixelsPerPoint), int(l.height()*pixelsPerPoint)
	picture := image.NewPaletted(image.Rect(0, 0, columns, rows), shades)
	if l.Notice != "" {
		return picture
	}
	covered := func(pixel, pixels, cells int) (first, end int) {
		first = pixel * cells / pixels
		return first, max((pixel+1)*cells/pixels, first+1)
	}
	for x := range columns {
		firstFrame, endFrame := covered(x, columns, l.Frames)
		for y := range rows {
			firstRow, endRow := covered(y, rows, l.Labels+1)
			picture.SetColorIndex(x, rows-1-y, shadeOf(l.highest(firstFrame, endFrame, firstRow, endRow)))
		}
	}
	return picture
}

// highest is the greatest occupancy in a block of cells. It ignores NaN.
func (l Lattice) highest(firstFrame, endFrame, firstRow, endRow int) (highest float64) {
	for t := firstFrame; t < endFrame; t++ {
		for u := firstRow; u < endRow; u++ {
			if x := l.Occupancy(t, u); x > highest {
				highest = x
			}
		}
	}
	return highest
}

// shadeOf takes a square root, so that the paths that lose narrowly can be seen.
func shadeOf(probability float64) uint8 {
	return uint8(math.Round(float64(len(shades)-1) * math.Sqrt(min(probability, 1))))
}

// shades darken steadily, so that they read in grey and to the colour-blind.
var shades = func() (palette color.Palette) {
	ramp, err := moreland.NewLuminance([]color.Color{
		color.RGBA{0x10, 0x28, 0x5c, 0xff}, color.RGBA{0x2b, 0x66, 0xac, 0xff}, color.RGBA{0x6b, 0xa8, 0xd6, 0xff}, color.RGBA{0xf8, 0xfa, 0xfc, 0xff},
	})
	if err != nil {
		panic(err) // the colours above do not grow lighter
	}
	palette = ramp.Palette(129).Colors()
	slices.Reverse(palette)
	return palette
}()

package workload

import (
	"math"
	"slices"
	"testing"
)

func TestDrawnLengthsAreLikeLibriSpeech(t *testing.T) {
	const n = 20000
	var frames, labels []float64
	for _, l := range Standard[0].Draw(n) {
		frames, labels = append(frames, float64(l.Frames)), append(labels, float64(l.Labels))
	}
	if r := correlation(frames, labels); !(math.Abs(r-0.82) <= 0.04) {
		t.Errorf("the correlation is %.3f, want about 0.82", r)
	}
	slices.Sort(frames)
	slices.Sort(labels)
	for _, want := range []struct{ percentile, frames, labels float64 }{{5, 105, 22}, {50, 343, 71}, {95, 432, 98}} {
		i := int(n * want.percentile / 100)
		if !(math.Abs(frames[i]-want.frames) <= 4 && math.Abs(labels[i]-want.labels) <= 1) {
			t.Errorf("got %v frames and %v labels, want %+v", frames[i], labels[i], want)
		}
	}
	if frames[0] < 1 || frames[n-1] > 437 || labels[0] < 0 || labels[n-1] > 101 {
		t.Errorf("frames run from %v to %v, and labels from %v to %v", frames[0], frames[n-1], labels[0], labels[n-1])
	}
}

func correlation(xs, ys []float64) float64 {
	var sx, sy, sxx, syy, sxy float64
	for i, x := range xs {
		y := ys[i]
		sx, sy, sxx, syy, sxy = sx+x, sy+y, sxx+x*x, syy+y*y, sxy+x*y
	}
	n := float64(len(xs))
	return (n*sxy - sx*sy) / math.Sqrt((n*sxx-sx*sx)*(n*syy-sy*sy))
}

func TestCPUBatchesAreSmallStartsOfTheStandardOnes(t *testing.T) {
	for _, w := range Standard {
		small := w.Draw(w.CPUBatch)
		if !slices.Equal(small, w.Draw(w.Batch)[:w.CPUBatch]) {
			t.Errorf("%s: the batches differ", w.Name)
		}
		most := Longest(small)
		if bytes := 4 * int64(w.CPUBatch*most.Frames*(most.Labels+1)) * int64(w.Vocab); bytes >= 2e9 {
			t.Errorf("%s: the logits take %d bytes", w.Name, bytes)
		}
	}
}

package main

import (
	"runtime"
	"strings"
	"testing"
)

func TestBenchFiguresAgree(t *testing.T) {
	shapes := save(t, "shapes.csv", "\ufeffframes;labels\r\n10;1\r\n\r\n5;3\r\n")
	r := decode[benchReport](t, succeed(t, "bench", "--json", "--shapes", shapes, "--workloads", "libri,chars",
		"--batch", "2", "--vocab", "9", "--dtype", "bfloat16", "--threads", "2", "--durations", "0,1,2", "--hidden", "6"))
	if r.Device != "cpu" || r.Threads != 2 || r.DType != "bfloat16" || len(r.Workloads) != 2 {
		t.Fatalf("got %+v", r)
	}
	w := r.Workloads[0]
	if w.Name != "libri" || w.Batch != 2 || w.Frames != 10 || w.Labels != 3 || w.Vocab != 9 || w.Valid != 0.5 || r.Workloads[1].Frames != 150 {
		t.Fatalf("got %+v", r.Workloads)
	}
	const bytes = (2*40 + 80) * (9 + 3) * 2
	near(t, "identities", []float64{w.GBps * w.Ms * 1e6, r.CopyGBps * w.FloorMs * 1e6, w.Ratio * w.FloorMs / w.Ms}, []float64{bytes, bytes, 1}, 1e-9)
	if j := r.Joiner; j == nil || j.Workload != "libri" || j.GEMM.Name == "" || j.GEMM.Slow {
		t.Fatalf("got %+v", j)
	}
	near(t, "the joiner's work", []float64{r.Joiner.TFLOPs * r.Joiner.Ms * 1e9}, []float64{3 * 2 * 40 * 6 * (9 + 3)}, 1e-9)
	if heading, row := strings.Split(r.heading(), "\n")[2], strings.TrimSuffix(w.row(), "\n"); len(heading) != len(row) {
		t.Errorf("the columns are ragged:\n%s\n%s", heading, row)
	}
}

func TestBenchRefusesABatchThatDoesNotFit(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("free memory is known on Linux only")
	}
	o := execute(t.Context(), "bench", "--workloads", "vocab", "--batch", "500000")
	if o.status != exitUnavailable || !strings.Contains(o.stderr, "try a smaller --batch") {
		t.Errorf("got %+v", o)
	}
}

func TestBenchSaysWhichRowItLeftOut(t *testing.T) {
	shapes := save(t, "shapes.csv", "id,frames,labels\na,10,1\nb,5,3\nTotal,15,4\n")
	o := execute(t.Context(), "bench", "--shapes", shapes, "--workloads", "libri", "--batch", "3")
	if !strings.Contains(o.stderr, "line 4 is left out as a summary") || !strings.Contains(o.stderr, "the file has 2 rows") {
		t.Errorf("got %+v", o)
	}
}

func TestBenchPrintsLengths(t *testing.T) {
	shapes := save(t, "shapes.csv", "10,1\n5,3\n7,7\n")
	if got := succeed(t, "bench", "--lengths", "--shapes", shapes, "--workloads", "libri,chars", "--batch", "2"); got != `{"chars":[[150,40],[150,40]],"libri":[[10,1],[5,3]]}`+"\n" {
		t.Errorf("got %s", got)
	}
}

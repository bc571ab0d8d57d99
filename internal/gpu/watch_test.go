package gpu

import (
	"cmp"
	"strings"
	"unsafe"
)

// A Scoring is what a joiner's forward pass has scored so far.
type Scoring struct {
	Times    map[int32]int // for each cell
	LateRows int           // those scored after the first round of refinement
	rounds   int
}

// WatchScoring wraps a driver, and calls finished at the end of each forward pass.
func WatchScoring(d Driver, finished func(Scoring)) Driver {
	return watchedDriver{Driver: d, finished: finished}
}

type watchedDriver struct {
	Driver
	finished func(Scoring)
	raise    float32
}

// RaisePlanes wraps a driver, and adds nats to every tangent plane of a joiner that computes in float32.
func RaisePlanes(d Driver, nats float32) Driver {
	return watchedDriver{Driver: d, finished: func(Scoring) {}, raise: nats}
}

func (w watchedDriver) Device(index int) (Device, Info, error) {
	d, info, err := w.Driver.Device(index)
	return &watchedDevice{Device: d, finished: w.finished, raise: w.raise, names: map[uintptr]string{}}, info, err
}

type watchedDevice struct {
	Device
	Scoring
	finished func(Scoring)
	raise    float32
	names    map[uintptr]string // of the kernels
}

func (w *watchedDevice) For(uintptr) (Device, error) { return w, nil }

func (w *watchedDevice) Load(names []string) ([]uintptr, error) {
	kernels, err := w.Device.Load(names)
	for i, k := range kernels {
		w.names[k] = strings.TrimPrefix(names[i], "rnnt_")
	}
	return kernels, err
}

func (w *watchedDevice) Launch(l *Launch) (err error) {
	switch name, args := w.names[l.Kernel], l.Parameters[1]; {
	case name == checkKernel.name:
		w.Scoring = Scoring{Times: map[int32]int{}}
	case name == applyActionsKernel.name:
		w.rounds++
	case strings.HasPrefix(name, anchorSoftmaxKernel.name) && w.raise != 0:
		return cmp.Or(w.Device.Launch(l), w.raisePlanes((*anchorSoftmaxArgs)(args), l.Blocks))
	case name == finishKernel.name:
		w.finished(w.Scoring)
	case name == scoreFusedKernel.name:
		a := *(*fusedArgs)(args)
		if a.listEnd.end != 0 {
			err = w.read(unsafe.Slice(&a.rows, 1), a.listEnd.end)
		}
		err = cmp.Or(err, w.count(a.cells, a.rows))
	case strings.HasPrefix(name, scoreKernel.name+"_") && !strings.HasPrefix(name, scoreGradsKernel.name):
		if r := (*scoreArgs)(args).rows; r.cells != 0 {
			err = w.count(r.cells, r.count)
		}
	}
	return cmp.Or(err, w.Device.Launch(l))
}

func (w *watchedDevice) raisePlanes(a *anchorSoftmaxArgs, anchors int) error {
	terms, at := make([]struct{ scale, offset float32 }, anchors), a.planes.terms+8*uintptr(a.first)
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&terms[0])), 8*anchors)
	err := cmp.Or(w.Synchronize(), w.Download(bytes, at))
	for i := range terms {
		terms[i].offset += w.raise
	}
	return cmp.Or(err, w.Upload(at, bytes))
}

func (w *watchedDevice) count(list uintptr, rows int32) error {
	if rows == 0 {
		return nil
	}
	cells := make([]int32, rows)
	err := w.read(cells, list)
	for _, cell := range cells {
		w.Times[cell]++
	}
	if w.rounds > 1 {
		w.LateRows += len(cells)
	}
	return err
}

func (w *watchedDevice) read(to []int32, from uintptr) error {
	return cmp.Or(w.Synchronize(), w.Download(unsafe.Slice((*byte)(unsafe.Pointer(&to[0])), 4*len(to)), from))
}

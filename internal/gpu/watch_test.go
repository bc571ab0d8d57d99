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
func WatchScoring(d Driver, finished func(Scoring)) Driver { return watchedDriver{d, finished} }

type watchedDriver struct {
	Driver
	finished func(Scoring)
}

func (w watchedDriver) Device(index int) (Device, Info, error) {
	d, info, err := w.Driver.Device(index)
	return &watchedDevice{Device: d, finished: w.finished, names: map[uintptr]string{}}, info, err
}

type watchedDevice struct {
	Device
	Scoring
	finished func(Scoring)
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
	case name == chooseForwardKernel.name:
		w.rounds++
	case name == finishKernel.name:
		w.finished(w.Scoring)
	case name == scoreFusedKernel.name:
		a := *(*fusedArgs)(args)
		if a.listEnd != 0 {
			err = w.read(unsafe.Slice(&a.rows, 1), a.listEnd)
		}
		err = cmp.Or(err, w.count(a.cells, a.rows))
	case strings.HasPrefix(name, scoreKernel.name+"_") && !strings.HasPrefix(name, scoreGradsKernel.name):
		if r := (*scoreArgs)(args).rows; r.cells != 0 {
			err = w.count(r.cells, r.count)
		}
	}
	return cmp.Or(err, w.Device.Launch(l))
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

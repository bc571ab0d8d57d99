package main

// #include "shim.h"
import "C"

import (
	"context"
	"time"
)

const (
	// checkEvery is how often a long call runs the check of rnnt_set_interrupt.
	checkEvery = 100 * time.Millisecond
	// longWork is the work, in logits, from which a call is long. Less takes under
	// a second on one core, and would notice being handed to another thread.
	longWork = 1 << 25
)

// isInterruptible reports whether the caller has a check, and the call is worth checking.
func isInterruptible(call *C.shim_call) bool {
	p := &call.problem
	onlySizes := call.function == C.SHIM_SIZE || call.function == C.SHIM_DIVERGENCE_SIZE
	if p.device_type != C.RNNT_CPU || onlySizes || call.interrupt == nil || call.interrupt.check == nil {
		return false
	}
	// Shapes have not been checked yet. Bad ones are refused either way.
	const cellWork, productsPerLogit = 64, 8
	size := func(t *C.rnnt_tensor, axis int) float64 { return float64(t.shape[axis]) }
	hidden := size(&p.weight, 1) + size(&call.teacher.weight, 1)
	rowWork := size(&p.weight, 0)*(1+hidden/productsPerLogit) + hidden + cellWork
	work := size(&p.encoder_out, 0) * size(&p.encoder_out, 1) * size(&p.predictor_out, 1) * rowWork
	if last := int(p.logits.rank) - 1; last >= 0 && last < len(p.logits.shape) {
		work = size(&p.logits, last) + cellWork
		for axis := range last {
			work *= size(&p.logits, axis)
		}
	}
	// With ranges or scores, the lattice has more cells than there are rows of logits.
	work += size(&p.ranges, 0) * size(&p.ranges, 1) * (size(&p.targets, 1) + 1) * cellWork
	work += size(&p.blank_scores, 0) * size(&p.blank_scores, 1) * size(&p.blank_scores, 2) * cellWork
	return work >= longWork
}

// runInterruptibly leaves the work to Go's threads, so that the caller's is free to run its
// check: Python handles signals on no other. It returns only when the work has stopped.
func runInterruptibly(call *C.shim_call) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	done := make(chan error)
	go func() { done <- dispatch(ctx, call) }()
	ticker := time.NewTicker(checkEvery)
	defer ticker.Stop()
	for C.shim_interrupted(call) == 0 {
		select {
		case err := <-done:
			return err
		case <-ticker.C:
		}
	}
	cancel()
	<-done
	return errInterrupted
}

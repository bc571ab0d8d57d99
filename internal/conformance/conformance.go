// Package conformance is the one suite that every device must pass. It goes
// through the public API, surrounds what a call writes with guard bytes, and
// compares each number with package reference.
package conformance

import (
	"fmt"
	"slices"

	"github.com/gornnt/rnnt"
)

// A Case is one check.
type Case struct {
	Name string
	// Quick cases are tiny, and together they run every kernel for every element type.
	Quick bool
	// BLAS cases show whether a GPU's BLAS gives right and repeatable results.
	BLAS bool
	// Heavy cases take seconds, or gigabytes.
	Heavy bool
	Run   func(*rnnt.Device) error
}

// Cases lists the suite.
func Cases() []Case {
	return slices.Concat(vectorCases(), shapeCases(), valueCases(), precisionCases(), variantCases(), joinerCases(), gemmCases(), narrowCases(), boundCases(), tangentCases(),
		sectionCases(), smallBatchCases(), refusalCases(), layoutCases(), layoutRefusalCases(), pruningCases(), divergenceCases(), heavyCases())
}

var floatTypes = []rnnt.DType{rnnt.F32, rnnt.F16, rnnt.BF16, rnnt.F64}

// agree is a Case that checks the loss of each problem that build returns.
func agree(name string, build func() []*problem) Case {
	return Case{Name: name, Run: func(d *rnnt.Device) error { return forEach(d, build(), (*problem).checkLoss) }}
}

// agreeInEachType is agree, once for each element type.
func agreeInEachType(name string, build func(rnnt.DType) []*problem) (cases []Case) {
	for _, dtype := range floatTypes {
		cases = append(cases, agree(name+"/"+dtype.String(), func() []*problem { return build(dtype) }))
	}
	return cases
}

func quick(cases ...Case) []Case {
	for i := range cases {
		cases[i].Quick = true
	}
	return cases
}

func forEach(d *rnnt.Device, problems []*problem, checks ...func(*problem, *rnnt.Device) error) error {
	for i, p := range problems {
		for _, check := range checks {
			if err := check(p, d); err != nil {
				return fmt.Errorf("problem %d, %s of shape (%d, %d, %d, %d): %w", i, p.dtype, p.batch(), p.maxFrames, p.columns, p.vocab, err)
			}
		}
	}
	return nil
}

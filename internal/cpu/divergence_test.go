package cpu_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/gornnt/rnnt"
)

func (s *step) model() rnnt.Model {
	return rnnt.Model{Batch: s.batch, Options: s.options, Gradients: s.grads}
}

// newPair makes two joiners of different sizes and types for one batch.
func newPair(t *testing.T) (student, teacher *step) {
	student, teacher = newStep(t, rnnt.BF16, ragged, 100, 40), newStep(t, rnnt.F32, ragged, 100, 70)
	teacher.batch.Targets = student.batch.Targets
	return student, teacher
}

func TestThreadsChangeNoBitOfADivergence(t *testing.T) {
	withProcessors(t, 16)
	student, teacher := newPair(t)
	student.batch.Joiner.Dropout, student.batch.Joiner.MemoryBudget = 0.1, 1<<20
	var want []byte
	for _, student.options.Threads = range []int{1, 2, 16} {
		must(t, rnnt.Divergence(t.Context(), &student.workspace, student.model(), teacher.model(), rnnt.DivergenceOptions{Symmetric: true}, student.costs, rnnt.Tensor{}))
		if got := slices.Concat(slices.Concat(student.outputs, teacher.outputs)...); want == nil {
			want = got
		} else if !bytes.Equal(got, want) {
			t.Errorf("%d threads differ from one", student.options.Threads)
		}
	}
}

func TestBackwardMayFollowADivergence(t *testing.T) {
	student, teacher := newPair(t)
	want := student.rerun(t)
	must(t, student.forward(t.Context()))
	teacher.grads = rnnt.Gradients{}
	must(t, rnnt.Divergence(t.Context(), &student.workspace, student.model(), teacher.model(), rnnt.DivergenceOptions{}, teacher.costs, rnnt.Tensor{}))
	must(t, student.backward(t.Context()))
	if !bytes.Equal(bytes.Join(student.outputs, nil), want) {
		t.Error("the loss's gradients differ after a divergence in its workspace")
	}
}

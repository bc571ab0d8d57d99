package backend

import "context"

// Testing makes a joiner treat the conformance suite's tiny batches as it treats large ones.
type Testing struct {
	// ForceBounds uses bounds, and tangent planes where paths escape, although computing every row would be quicker.
	ForceBounds bool
	// ForcePlanes gives every utterance tangent planes before its first rows, even under an untrained model.
	ForcePlanes bool
	// ForceExactSweeps treats lattices in sections as if their bounds had stayed too loose.
	ForceExactSweeps bool
	// ShowBounds sets [Joiner.CountsBounds] for posteriors, which then show the bounds themselves.
	ShowBounds bool
}

type testingKey struct{}

// WithTesting returns a context that carries t.
func WithTesting(ctx context.Context, t Testing) context.Context {
	return context.WithValue(ctx, testingKey{}, t)
}

// TestingOf returns what WithTesting put in ctx, or else the zero Testing.
func TestingOf(ctx context.Context) Testing {
	t, _ := ctx.Value(testingKey{}).(Testing)
	return t
}

package backend

import "context"

type forcedBounds struct{}

// ForceBounds returns a context under which a joiner uses bounds even for a batch so small that computing
// every row would be quicker. The conformance suite's batches are all that small for a real GPU.
func ForceBounds(ctx context.Context) context.Context {
	return context.WithValue(ctx, forcedBounds{}, true)
}

// BoundsForced reports whether ctx comes from ForceBounds.
func BoundsForced(ctx context.Context) bool { return ctx.Value(forcedBounds{}) != nil }

type shownBounds struct{}

// ShowBounds returns a context under which a joiner's posteriors count the paths through
// cells that have only bounds. That is how the conformance suite sees the bounds themselves.
func ShowBounds(ctx context.Context) context.Context {
	return context.WithValue(ctx, shownBounds{}, true)
}

// BoundsShown reports whether ctx comes from ShowBounds.
func BoundsShown(ctx context.Context) bool { return ctx.Value(shownBounds{}) != nil }

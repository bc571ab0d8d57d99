package cpu

// A span is the columns [from, to) of a frame.
type span struct{ from, to int32 }

func (s span) len() int { return int(s.to - s.from) }

func (s span) has(i int) bool { return int(s.from) <= i && i < int(s.to) }

// hull returns the smallest span that holds both.
func (s span) hull(other span) span {
	switch {
	case other.len() == 0:
		return s
	case s.len() == 0:
		return other
	}
	return span{min(s.from, other.from), max(s.to, other.to)}
}

// without returns the parts of s on either side of a span that it holds.
func (s span) without(inner span) [2]span {
	if inner.len() == 0 {
		return [2]span{s}
	}
	return [2]span{{s.from, inner.from}, {inner.to, s.to}}
}

func (l *lattice) allColumns() span { return span{0, int32(l.width)} }

// within returns the part of s that lies in another span.
func (s span) within(other span) span {
	if s = (span{max(s.from, other.from), min(s.to, other.to)}); s.len() > 0 {
		return s
	}
	return span{}
}

func (s span) shifted(by int) span { return span{s.from + int32(by), s.to + int32(by)} }

// computedIn returns the cells of frame t whose rows have been computed, and bounded the others.
func (l *lattice) computedIn(t int) span {
	return l.computed[t].shifted(-l.firstU).within(l.allColumns())
}
func (l *lattice) bounded(t int) [2]span { return l.allColumns().without(l.computedIn(t)) }

// likely returns the hull of l's own cells of frame t whose weight is at least exp(minWeight).
func (l *lattice) likely(t int, minWeight float64) span {
	own := run{t, int(l.own[1].from), l.own[1].len()}
	from := l.skip(own, minWeight, 0, forwards)
	if from == own.n {
		return span{}
	}
	return span{int32(from), int32(l.skip(own, minWeight, own.n-1, backwards) + 1)}.shifted(own.u)
}

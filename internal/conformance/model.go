package conformance

import (
	"slices"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/reference"
)

// A model is a joiner whose weights are set so that it behaves as a trained one does. Each frame has a
// clock, and each label is due at some time. The blank leads while the clock is before that time, and
// the label afterwards. Sharpness is roughly the lead in nats, and 0 leaves only noise.
type model struct {
	*problem
	sharpness float64
}

// The hidden units of a model, by the first of each kind.
const (
	copies  = 2 // of the late and early units, so that dropout seldom takes all
	classes = 3 // tokens that labels are drawn from

	lateUnit     = 0                   // the clock less the due time
	earlyUnit    = lateUnit + copies   // its negative
	classUnit    = earlyUnit + copies  // which token the column's label is
	intruderUnit = classUnit + classes // whether the intruder dominates the frame
	noiseUnit    = intruderUnit + 1
	modelHidden  = noiseUnit + 3
)

// The tokens of a model, which avoid every variant's blanks.
const (
	firstClass  = 10
	intruder    = 20 // neither a blank nor a label
	unusedToken = 21
	modelVocab  = 64 // enough that every backend uses bounds
)

// speech is a batch of two utterances, with a label every three frames.
var speech = shape{frames: []int{26, 14}, labels: []int{8, 4}, vocab: modelVocab}

func newModel(seed uint64, dtype rnnt.DType, s shape, o rnnt.Options, options rnnt.Joiner, sharpness float64) model {
	o.Seed = seed
	m := model{generate(seed, dtype, s, o).withJoiner(modelHidden, options), sharpness}
	if dtype == rnnt.F64 && options.SkipThreshold == nil {
		m.joiner.SkipThreshold = new(1e-18) // keeps the gradient at float64's accuracy
	}
	m.reports, m.logitScale = true, max(1, sharpness/4)
	m.setWeights()
	for b := range m.batch() {
		for t := range m.frames[b] {
			clear(m.encoder(b, t)[:noiseUnit])
			m.setClock(b, t, float64(t))
			m.encoder(b, t)[intruderUnit] = -1
		}
		for u := range m.labels[b] + 1 {
			clear(m.predictor(b, u)[:noiseUnit])
			copy(m.predictor(b, u)[classUnit:], slices.Repeat([]float64{-1}, classes))
			if u == m.labels[b] {
				m.setDue(b, u, float64(m.frames[b]))
				continue
			}
			// Every other label is due exactly at a frame, where it ties with the blank.
			m.setDue(b, u, float64((u+1)*m.frames[b]/(m.labels[b]+1))-0.5*float64(u%2))
			class := m.rng.IntN(classes)
			m.targets[b*m.width+u], m.predictor(b, u)[classUnit+class] = firstClass+class, 1
			if u == 1 { // a tie between two tokens keeps the cost and the gradient away from 0
				m.predictor(b, u)[classUnit+(class+1)%classes] = 1
			}
		}
	}
	return m
}

func (m model) setWeights() {
	activate := reference.Activations[backend.ActivationNames[m.joiner.Activation]]
	on, _ := activate(1, m.joiner.negativeSlope())
	off, _ := activate(-1, m.joiner.negativeSlope())
	step := m.sharpness / (on - off) // the weight at which a unit's change from -1 to 1 is worth the sharpness
	for v := range m.vocab {
		weights, bias := m.weights(v), &m.joiner.bias[v]
		clear(weights[:noiseUnit])
		timing := 0.0
		switch {
		case v >= m.tokens(): // durations above 1 are unlikely
			*bias -= m.sharpness / 2 * float64(max(m.options.Durations[v-m.tokens()]-1, 0))
		case v <= m.blank() && v >= m.blank()-len(m.options.BigBlankDurations):
			timing, *bias = -1, *bias-m.sharpness/2*float64(m.blank()-v)
		case v >= firstClass && v < firstClass+classes:
			timing, weights[classUnit+v-firstClass], *bias = 1, step, *bias-step*on
		case v == intruder:
			weights[intruderUnit], *bias = 3*step, *bias-3*step*off-m.sharpness
		default:
			*bias -= m.sharpness
		}
		for i := range copies {
			weights[lateUnit+i], weights[earlyUnit+i] = timing*step/(2*copies), -timing*step/(2*copies)
		}
	}
}

func (m model) weights(v int) []float64 { return m.joiner.weight[v*modelHidden:][:modelHidden] }

func (m model) encoder(b, t int) []float64 {
	return m.joiner.encoder[(b*m.maxFrames+t)*modelHidden:][:modelHidden]
}

func (m model) predictor(b, u int) []float64 {
	return m.joiner.predictor[(b*m.columns+u)*modelHidden:][:modelHidden]
}

func (m model) setClock(b, t int, time float64) { setTime(m.encoder(b, t), time) }
func (m model) setDue(b, u int, time float64)   { setTime(m.predictor(b, u), -time) }

func setTime(units []float64, time float64) {
	for i := range copies {
		units[lateUnit+i], units[earlyUnit+i] = 2*time, -2*time
	}
}

// withWrongLabels replaces every nth label by a token that the model does not expect.
func (m model) withWrongLabels(n int) model {
	for i, y := range m.targets {
		if y >= 0 && i%n == 0 {
			m.targets[i] = firstClass + (y-firstClass+2)%classes
		}
	}
	return m
}

// withIntruder lets a third token take nearly all the probability of some frames, which no bound sees.
func (m model) withIntruder(frames ...int) model {
	for _, t := range frames {
		m.encoder(0, t)[intruderUnit] = 1
	}
	return m
}

// withTwoAlignments has the first utterance's labels all come at frame 3, or all at frame 21, with about equal probability.
func (m model) withTwoAlignments() model {
	for t := range m.frames[0] {
		m.setClock(0, t, map[int]float64{3: 4, 21: 6}[t])
	}
	for u := range m.labels[0] {
		m.setDue(0, u, 2)
	}
	m.setDue(0, 0, 4)
	return m
}

// withBurst has all of the first utterance's labels come at one frame.
func (m model) withBurst(frame int) model {
	for u := range m.labels[0] {
		m.setDue(0, u, float64(frame)-0.5)
	}
	for t := frame + 1; t < m.frames[0]; t++ { // after which the blank leads again
		m.setClock(0, t, 0)
	}
	return m
}

// spreadOver moves the hidden units evenly apart among that many, of which the rest count for nothing. It is the last edit.
func (m model) spreadOver(hidden int) model {
	j := m.joiner
	for _, matrix := range []*[]float64{&j.encoder, &j.predictor, &j.weight} {
		wide := make([]float64, len(*matrix)/modelHidden*hidden)
		for i, x := range *matrix {
			wide[i/modelHidden*hidden+i%modelHidden*(hidden-1)/(modelHidden-1)] = x
		}
		*matrix = wide
	}
	j.hidden = hidden
	return m
}

// offBand sets a unit's inputs so that only the first utterance's cell (1, U-1), which no likely
// path visits, has the sum of encoder and predictor. In the cell's frame and column, the others are rest.
func (m model) offBand(encoder, predictor, rest float64) model {
	for t := range m.frames[0] {
		m.encoder(0, t)[noiseUnit] = rest
	}
	for u := range m.labels[0] + 1 {
		m.predictor(0, u)[noiseUnit] = rest
	}
	m.encoder(0, 1)[noiseUnit], m.predictor(0, m.labels[0]-1)[noiseUnit] = encoder, predictor
	return m
}

// Command gensample writes testdata/sample.safetensors. From the root of the repository:
//
//	go run ./testdata/gensample > testdata/sample.safetensors
//	go run ./cmd/rnnt align testdata/sample.safetensors --plot docs/reference/alignment.png
//
// The logits imitate a half-trained model of letters, which is sure of when some are
// spoken and vague about others. Entries 0 to 25 are a to z, 26 is a space and 27 the blank.
package main

import (
	"log"
	"math"
	"math/rand/v2"
	"os"
	"strings"

	"github.com/x448/float16"

	"github.com/gornnt/rnnt/internal/tensorfile"
)

const (
	letters = "abcdefghijklmnopqrstuvwxyz "
	blank   = len(letters)
	vocab   = blank + 1
	frames  = 50
	labels  = 11
)

var utterances = []struct {
	text   string
	frames int
	// A letter grows likelier than the blank around its time, over about its vagueness in frames.
	times, vagueness []float64
}{
	{"hello world", 50, []float64{4, 7, 10, 12, 16, 25, 34, 37, 40, 42, 45}, []float64{0.2, 0.4, 0.9, 1, 0.6, 2.2, 0.3, 0.6, 0.4, 0.8, 0.2}},
	{"good day", 36, []float64{3, 7, 10, 14, 19, 25, 28, 31}, []float64{0.3, 1, 1.2, 0.3, 1.4, 0.2, 0.6, 0.9}},
}

func main() {
	n := len(utterances)
	logits := tensorfile.New("logits", tensorfile.Float16, n, frames, labels+1, vocab)
	targets := tensorfile.New("targets", tensorfile.Int32, n, labels)
	logitLengths := tensorfile.New("logit_lengths", tensorfile.Int32, n)
	targetLengths := tensorfile.New("target_lengths", tensorfile.Int32, n)

	random := rand.New(rand.NewPCG(1, 2))
	for b, utterance := range utterances {
		tensorfile.Elements[int32](logitLengths)[b] = int32(utterance.frames)
		tensorfile.Elements[int32](targetLengths)[b] = int32(len(utterance.text))
		ids := tensorfile.Elements[int32](targets)[b*labels:]
		for u, letter := range utterance.text {
			ids[u] = int32(strings.IndexRune(letters, letter))
		}
		for t := range utterance.frames {
			for u := range len(utterance.text) + 1 {
				var row [vocab]float64
				for v := range row {
					row[v] = random.Float64() - 0.5
				}
				row[blank] += 7
				if u < len(utterance.text) {
					row[ids[u]] += 7 + min(max((float64(t)-utterance.times[u])/utterance.vagueness[u], -9), 4)
				}
				for v, x := range row {
					// Rounded coarsely, the file is the same on processors that round differently.
					half := float16.Fromfloat32(float32(math.Round(32*x) / 32))
					tensorfile.Elements[uint16](logits)[((b*frames+t)*(labels+1)+u)*vocab+v] = half.Bits()
				}
			}
		}
	}
	about := map[string]string{"about": "Synthetic logits for 'hello world' and 'good day'. Entries 0 to 25 are a to z, 26 is a space and 27 the blank."}
	if err := tensorfile.WriteSafetensors(os.Stdout, about, logits, targets, logitLengths, targetLengths); err != nil {
		log.Fatal(err)
	}
}

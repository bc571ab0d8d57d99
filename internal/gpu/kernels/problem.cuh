// The problem block: the first parameter of every kernel, the same for all the launches of a call.
// ../problem.go mirrors it field for field, and package backend explains what comes from its Problem.
#pragma once
#include "portable.cuh"

namespace rnnt {

constexpr int kThreads = 256;              // in a block, unless a kernel says otherwise
constexpr double kMaxCost = 4294967296.0;  // above it, an utterance counts as having no path
constexpr double kMaxTotal = 0x1p40;       // above it, rounding has ruined an utterance's posteriors

enum DType { kF32 = 1, kF16, kBF16, kF64 };
enum Layout { kPadded, kPacked, kRanged, kScores };
enum Reduction { kNone, kSum, kMean, kMeanVolume };
enum Activation { kTanh, kRelu, kSigmoid, kGelu, kGeluTanh, kSilu, kLeakyRelu, kIdentity };

struct Header {
  u64 fingerprint;  // of the forward call that left this state, or 0
  double divisor;   // of the reduction
};

struct Utterance {
  int frames, labels;  // both 0 if it has a fault
  int first;           // where its part of each plane starts
  int pending;         // with a joiner, the cells whose whole row is not computed
  u8 bad_row;          // some row holds NaN or +inf
  u8 confident;        // the joiner favours the blank or the label somewhere, as an untrained one does not
  u8 unbounded;        // an input of the joiner is not finite, and bounds could hide what that does to a row
  u8 settled;          // a round of refinement has added no cell, so alpha and beta are final
  double total;        // the paths' log-probability: -inf if there is none, NaN after a fault or a bad row

  DEVICE bool has_bounds() const { return confident && !unbounded; }
};

// Consecutive columns of a frame, or consecutive frames of a column.
struct Interval {
  int first, count;
  DEVICE bool has(int i) const { return u32(i - first) < u32(count); }
};

// An array of 32-bit or 64-bit integers.
struct Ints {
  const void *data;
  i64 wide;
  DEVICE i64 operator[](i64 i) const {
    return wide ? static_cast<const i64 *>(data)[i] : static_cast<const int *>(data)[i];
  }
};

struct Arc {
  int frames, labels, token, duration, closes;
};

// A hidden activation is dropped if its 16 random bits are below `below`, and is otherwise multiplied by `scale`.
struct Mask {
  double scale;
  int below, unused;
};

struct Joiner {
  // Rows of hidden_pitch entries, which are whole, aligned vectors: the caller's own, or else padded copies.
  // The weight and the bias are always copies, with zero weights and a bias of -inf up to vocab_pitch.
  const void *encoder, *predictor, *weight, *bias;
  u64 dropout_key;
  Mask dropout, adapter_dropout;
  double negative_slope;
  int has_dropout;
  int adapter_from;  // the first hidden unit of the adapter, or hidden_pitch if there is none
  int hidden, hidden_pitch, vocab_pitch;
  Activation activation;
  int rounds_logits;  // they go through a tile of 16 bits
  int unused;
};

struct Problem {
  // The state. The planes of scores, alpha and beta are indexed by Cell::slot.
  Header *header;
  Utterance *utterances;
  int *labels;  // (batch, columns): checked, and the blank where no label is left
  double *scores, *alpha, *beta;
  void *normalizers;   // by Cell::row
  Interval *computed;  // (batch, frames): the columns in range, or those whose whole rows a joiner computed
  // Where the second arc's own scores go. It is that arc's plane, unless constrain may run more than once.
  double *label_scores;

  Ints targets, logit_lengths, target_lengths, windows, ranges;

  u64 fingerprint;
  double sigma, delay_penalty, fast_emit, clamp;
  int batch, frames, columns, cells, vocab, target_width;
  int tokens, durations, blank, big_blanks, arc_count;
  int log_probs, hat, constrained, zero_infinity, normalized;
  int range_width;
  int viterbi;  // paths combine by a maximum, and the place of a row's normalizer holds its label's log-probability
  int unused;
  Layout layout;
  Reduction reduction;
  DType dtype;

  Joiner joiner;
  Arc arcs[32];

  DEVICE bool has_joiner() const { return joiner.hidden > 0; }
};

// A cell of the batch, or of its padding, with its utterance's lengths.
struct Cell {
  int index;  // in the padded batch; for packed logits, its row
  int b, t, u, frames, labels;
  // An utterance's part of a plane is stored by anti-diagonal, so that the lattice pass reads
  // it in whole lines. Wrapping the diagonal at the utterance's T leaves no unused corners.
  int diagonal, slot;
  int unused;  // an odd number of words avoids bank conflicts in shared memory

  Cell() = default;
  DEVICE Cell(const Problem &p, int b, int t, int u, int index) : index(index), b(b), t(t), u(u) {
    const Utterance &x = p.utterances[b];
    frames = x.frames;
    labels = x.labels;
    diagonal = u32(t + u) % (frames > 0 ? frames : 1);
    slot = x.first + u32(diagonal) * (labels + 1) + u;
  }
  DEVICE Cell(const Problem &p, int index) : Cell(p, u32(index) / p.columns, index) {}

  DEVICE bool valid() const { return t < frames && u <= labels; }
  DEVICE int label(const Problem &p) const { return p.labels[b * p.columns + u]; }

  // Its place among all rows, which is -1 if it lies outside its frame's range.
  DEVICE int row(const Problem &p) const {
    if (p.layout != kRanged) return index;
    const int frame = b * p.frames + t;
    return p.computed[frame].has(u) ? frame * p.range_width + u - p.computed[frame].first : -1;
  }

  // The slot of (t + dt, u + du), which is a cell, with |dt + du| <= T.
  DEVICE int neighbour(int dt, int du) const {
    int step = dt + du;
    step += step >= frames - diagonal ? -frames : step < -diagonal ? frames : 0;
    return slot + step * (labels + 1) + du;
  }

 private:
  DEVICE Cell(const Problem &p, u32 frame, int index)
      : Cell(p, frame / p.frames, frame % p.frames, index - frame * p.columns, index) {}
};

DEVICE double *score_plane(const Problem &p, int arc) { return p.scores + i64(arc) * p.cells; }
// Whether an utterance's posteriors must be NaN.
DEVICE bool is_poisoned(double total) { return !(total <= kMaxTotal); }
DEVICE bool is_stale(const Problem &p) { return p.header->fingerprint != p.fingerprint; }

// Costs, and arrays like them, are double for double input and float otherwise.
DEVICE void store_cost(const Problem &p, void *out, i64 i, double value) {
  if (p.dtype == kF64) static_cast<double *>(out)[i] = value;
  else static_cast<float *>(out)[i] = float(value);
}

// The upstream gradient of utterance b. A null array stands for ones.
DEVICE double upstream_of(const Problem &p, const void *upstream, int b) {
  if (!upstream) return 1;
  if (p.reduction != kNone) b = 0;
  return p.dtype == kF64 ? static_cast<const double *>(upstream)[b] : static_cast<const float *>(upstream)[b];
}

}  // namespace rnnt

// Upper bounds on the scores of every valid cell of a joiner, from a few of its logits.
//
// A token scores z - logsumexp(all logits), and a sum over fewer logits is smaller. So a softmax over the tokens
// that the cell's arcs use (the blank, the label and any big blanks) scores each arc too high, never too low.
// TDT's durations are a softmax of their own, and HAT's blank a sigmoid: those come out exact.
#pragma once
#include "block.cuh"
#include "score.cuh"
#include "units.cuh"

namespace rnnt {

constexpr int kProbes = 8;

// Finds out whether bounds can help, with a block for each of kProbes cells along an utterance's diagonal. It sets
// the blank and the label against a sample of the other tokens. Under an untrained model they are two among many,
// the bounds are far too high everywhere, and every row would be computed in the end.
template <class E>
DEVICE void probe(const Problem &p) {
  using W = typename E::Wide;
  constexpr int kTokens = kThreads / kRowLanes;
  SHARED W logits[kTokens];
  const Joiner &j = p.joiner;
  const int b = block_index() / kProbes, place = block_index() % kProbes, k = thread_index() / kRowLanes;
  const int frames = p.utterances[b].frames, labels = p.utterances[b].labels;
  if (frames == 0) return;
  const int frame = b * p.frames + int(i64(frames - 1) * place / (kProbes - 1));
  const int column = b * p.columns + int(i64(labels) * place / (kProbes - 1));
  const int label = p.labels[column], sample = mix32(place * kTokens + k) % u32(p.tokens);
  const int v = k == 0 ? p.blank : k == 1 ? label : sample;

  W logit = 0;
  for (int h = thread_index() % kRowLanes * E::N; h < j.hidden_pitch; h += kRowLanes * E::N) {
    const Vec encoder = load_row<E>(j, j.encoder, frame, h), predictor = load_row<E>(j, j.predictor, column, h);
    const Vec weights = load_row<E>(j, j.weight, v, h);
    W y[E::N];
#pragma unroll
    for (int e = 0; e < E::N; e++) y[e] = E::get(encoder, e) + E::get(predictor, e);
    activate<kValue>(j, y);
#pragma unroll
    for (int e = 0; e < E::N; e++) logit += y[e] * E::get(weights, e);
  }
  for (int mask = 1; mask < kRowLanes; mask *= 2) logit += shuffle_xor(logit, mask);
  logit += E::widen(static_cast<const typename E::Bits *>(j.bias)[v]);
  const bool repeated = k >= 2 && (v == p.blank || v == label);
  if (thread_index() % kRowLanes == 0) logits[k] = repeated ? W(-infinity()) : logit;
  barrier_shared();
  if (thread_index() > 0) return;
  const W top = p.hat ? logits[1] : max(logits[0], logits[1]);
  W others = 0;
#pragma unroll 1
  for (int i = 2; i < kTokens; i++) others += exponential(logits[i] - top);
  // HAT's blank is exact, so where it is likely the label's bound hardly counts.
  if (others * p.tokens < kTokens || (p.hat && logits[0] > 0)) p.utterances[b].confident = 1;
}

// A block takes a patch of one lattice: kPatchColumns columns, and kPatchGroups groups of a few frames.
constexpr int kPatchColumns = 16, kPatchGroups = 8, kBoundsThreads = kPatchColumns * kPatchGroups;

struct BoundsArgs {
  int frame_patches, column_patches;  // in an utterance
};

// The entries of a row that its arcs use, besides the blank and the label: the big blanks, or the durations.
struct Extras {
  int first, count;
  DEVICE explicit Extras(const Problem &p)
      : first(p.durations ? p.tokens : p.blank - p.big_blanks), count(p.durations + p.big_blanks) {}
};

// A slice of the hidden dimension, for all the rows that a patch needs. The pitch
// keeps the 16-byte reads of neighbouring rows in different banks.
template <class W, int Frames, int MaxExtras>
struct PatchInputs {
  static constexpr int kDepth = 256 / sizeof(W), kPitch = kDepth + sizeof(Vec) / sizeof(W);
  static constexpr int kPredictor = Frames, kLabel = kPredictor + kPatchColumns, kBlank = kLabel + kPatchColumns;
  static constexpr int kRows = kBlank + 1 + MaxExtras;
  alignas(16) W rows[kRows][kPitch];  // the encoder's, the predictor's, and the weights of labels, blank and extras
};

// Widens entries h to h + kDepth of each source row into shared memory. All loads are issued before any is used.
template <class E, class Inputs>
DEVICE void stage_inputs(const Joiner &j, const int *sources, int h, Inputs &inputs) {
  constexpr int kVectors = Inputs::kDepth / E::N, kRowsAtOnce = kBoundsThreads / kVectors;
  constexpr int kLoads = (Inputs::kRows + kRowsAtOnce - 1) / kRowsAtOnce;
  const int first_row = thread_index() / kVectors, offset = thread_index() % kVectors * E::N;
  Vec loaded[kLoads] = {};
#pragma unroll
  for (int k = 0; k < kLoads; k++) {
    const int r = first_row + k * kRowsAtOnce;
    const void *matrix = r < Inputs::kPredictor ? j.encoder : r < Inputs::kLabel ? j.predictor : j.weight;
    if (r < Inputs::kRows && h + offset < j.hidden_pitch) loaded[k] = load_row<E>(j, matrix, sources[r], h + offset);
  }
#pragma unroll
  for (int k = 0; k < kLoads; k++) {
    const int r = first_row + k * kRowsAtOnce;
    if (r >= Inputs::kRows) continue;
#pragma unroll
    for (int e = 0; e < E::N; e++) inputs.rows[r][offset + e] = E::get(loaded[k], e);
  }
}

// Scores a cell from `logits`: its label's, its blank's and its extras'.
template <class W>
DEVICE void bound_arcs(const Problem &p, const Cell &c, const W *logits) {
  const Extras extras(p);
  Row<W> row = {Normalizer<W>::empty(), logits[1], logits[0]};
  if (const int r = c.row(p); r >= 0) static_cast<ArcLogits<W> *>(p.normalizers)[r] = {row.blank, row.label};
  if (!p.utterances[c.b].confident) return;
  W zero = row.blank * 0 * row.label;
#pragma unroll 1
  for (int x = 0; x < extras.count; x++) zero *= logits[2 + x];
  if (zero != 0) {  // something is not finite, and may be so in the rest of the row
    p.utterances[c.b].unbounded = 1;
    return;
  }
  const W tokens[2] = {p.hat ? W(-infinity()) : row.blank, c.u < c.labels ? row.label : W(-infinity())};
  row.tokens.add(tokens);
#pragma unroll 1
  for (int x = 0; x < p.big_blanks; x++) row.tokens.add_one(logits[2 + x]);
  score_arcs(p, c, row, [&](int v) { return logits[2 + v - extras.first]; });
}

// A thread takes one column of Depth frames, and keeps their 2 + MaxExtras sums in registers. The work is a GEMM
// with one factor made on the way, so matrix instructions would not help: the activation costs as much as the sums.
template <class W, int Depth, int MaxExtras>
DEVICE void bounds(const Problem &p, const BoundsArgs &a) {
  constexpr int kFrames = kPatchGroups * Depth, kLogits = 2 + MaxExtras, kStep = sizeof(Vec) / sizeof(W);
  using Inputs = PatchInputs<W, kFrames, MaxExtras>;
  struct alignas(16) Step {
    W of[kStep];
  };
  SHARED int sources[Inputs::kRows];  // each row's index in its matrix
  SHARED W biases[Inputs::kRows];
  SHARED union {
    Inputs inputs;
    W logits[kFrames][kPatchColumns][kLogits];
  } patch;

  const Joiner &j = p.joiner;
  const Extras extras(p);
  const u32 patches = a.frame_patches * a.column_patches;
  const int i = thread_index(), b = block_index() / patches, place = block_index() % patches;
  const int first_t = u32(place) / a.column_patches * kFrames, first_u = u32(place) % a.column_patches * kPatchColumns;
  const int frames = p.utterances[b].frames, labels = p.utterances[b].labels;
  if (first_t >= frames || first_u > labels) return;
  // Without bounds, all that is wanted are the unrounded logits for a 16-bit tile.
  if (!p.utterances[b].confident && !j.rounds_logits) return;

  if (p.layout == kRanged) {
    Interval range = {0, 0};
    if (i < kFrames && first_t + i < frames) range = p.computed[b * p.frames + first_t + i];
    const int meets = range.count > 0 && range.first < first_u + kPatchColumns && first_u < range.first + range.count;
    if (!block_reduce<kBoundsThreads>(meets, [](int x, int y) { return x | y; })) return;
  }

  // Rows beyond the lattice repeat its last, and their results are dropped.
  static_assert(Inputs::kRows <= kBoundsThreads, "a thread finds each row");
  if (i < Inputs::kRows) {
    const int column = b * p.columns + min(first_u + (i - Inputs::kPredictor) % kPatchColumns, labels);
    const int extra = i - Inputs::kBlank - 1;
    if (i < Inputs::kPredictor) sources[i] = b * p.frames + min(first_t + i, frames - 1);
    else if (i < Inputs::kLabel) sources[i] = column;
    else if (i < Inputs::kBlank) sources[i] = p.labels[column];
    else sources[i] = extra >= 0 && extra < extras.count ? extras.first + extra : p.blank;
    if (i >= Inputs::kLabel)
      with_element<W>(
          p, [&](auto e) { biases[i] = e.widen(static_cast<const typename decltype(e)::Bits *>(j.bias)[sources[i]]); });
  }

  const int column = i % kPatchColumns, own_t = i / kPatchColumns * Depth;
  W sums[Depth][kLogits] = {};
  u32 dropout_rows[Depth];
#pragma unroll
  for (int d = 0; d < Depth; d++)
    dropout_rows[d] = dropout_row(j, (b * p.frames + first_t + own_t + d) * u32(p.columns) + first_u + column);

  for (int first_h = 0; first_h < j.hidden_pitch; first_h += Inputs::kDepth) {
    barrier_shared();
    with_element<W>(p, [&](auto e) { stage_inputs<decltype(e)>(j, sources, first_h, patch.inputs); });
    barrier_shared();
    const int depth = first_t + own_t < frames ? min(j.hidden_pitch - first_h, +Inputs::kDepth) : 0;
#pragma unroll 1
    for (int h = 0; h < depth; h += kStep) {
      const auto read = [&](int r) { return *reinterpret_cast<const Step *>(&patch.inputs.rows[r][h]); };
      const Step predictor = read(Inputs::kPredictor + column);
      W y[Depth * kStep];
#pragma unroll
      for (int d = 0; d < Depth; d++) {
        const Step encoder = read(own_t + d);
#pragma unroll
        for (int e = 0; e < kStep; e++) y[d * kStep + e] = encoder.of[e] + predictor.of[e];
      }
      activate<kValue>(j, y);
      drop<Depth, kStep>(j, dropout_rows, first_h + h, y);
#pragma unroll
      for (int k = 0; k < kLogits; k++) {
        if (MaxExtras > 8 && k >= 2 + extras.count) continue;
        const Step weights = read(k == 0 ? Inputs::kLabel + column : Inputs::kBlank + k - 1);
#pragma unroll
        for (int n = 0; n < Depth * kStep; n++)
          sums[n % Depth][k] += y[n % Depth * kStep + n / Depth] * weights.of[n / Depth];
      }
    }
  }

  barrier_shared();
#pragma unroll
  for (int k = 0; k < kLogits; k++) {
    const W bias = biases[k == 0 ? Inputs::kLabel + column : Inputs::kBlank + k - 1];
#pragma unroll
    for (int d = 0; d < Depth; d++) patch.logits[own_t + d][column][k] = sums[d][k] + bias;
  }
  barrier_shared();
  // Neighbouring threads now take an anti-diagonal, along which the scores are stored.
#pragma unroll 1
  for (int d = 0; d < Depth; d++) {
    const int t = u32(own_t + d - column) % kFrames;
    if (first_t + t >= frames || first_u + column > labels) continue;
    bound_arcs(p, Cell(p, (b * p.frames + first_t + t) * p.columns + first_u + column), patch.logits[t][column]);
  }
}

}  // namespace rnnt

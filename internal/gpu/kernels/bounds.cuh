// Upper bounds on the scores of every valid cell of a joiner, from a few of its logits.
//
// A token scores z - logsumexp(all logits), and a sum over fewer logits is smaller. So a softmax over the tokens
// that the cell's arcs use (the blank, the label and any big blanks) scores each arc too high, never too low.
// TDT's durations are a softmax of their own, and HAT's blank a sigmoid: those come out exact.
// With the planes of tangents.cuh, the sum also has a lower bound on all the other tokens.
#pragma once
#include "block.cuh"
#include "hidden.cuh"
#include "tangents.cuh"

namespace rnnt {

// A block takes a patch of one lattice: kPatchColumns columns, and kPatchGroups groups of a few frames.
constexpr int kPatchColumns = 16, kPatchGroups = 8, kBoundsThreads = kPatchColumns * kPatchGroups;

struct BoundsArgs {
  Planes planes;  // for the kernels that have them
  // Sections take a launch for each set of planes. All but the last only pass on, in `others`,
  // each cell's best bound on the logsumexp of its other tokens.
  void *others;
  int set, passes_on;
  int frame_patches, column_patches;  // in an utterance, or in a loaded section
  int only_computed, unused;          // in sections, the cells that have no rows get no arcs
};

// The entries of a row that its arcs use, besides the blank and the label: the big blanks, or the durations.
struct Extras {
  int first, count;
  DEVICE explicit Extras(const Problem &p)
      : first(p.durations ? p.tokens : p.blank - p.big_blanks), count(p.durations + p.big_blanks) {}
};

// A K-block, which is a stretch of Depth hidden units, of some rows in shared memory.
// The pitch keeps the 16-byte reads of neighbouring rows in different banks.
template <class W, int Rows, int Depth>
struct StagedRows {
  static constexpr int kRows = Rows, kDepth = Depth;
  alignas(16) W rows[Rows][Depth + sizeof(Vec) / sizeof(W)];
};

// Widens the K-block that starts at h into shared memory. load(r, h) reads a vector of row r.
// All loads are issued before any is used.
template <class E, class Staged, class Load>
DEVICE void stage_rows(const Joiner &j, int h, Staged &staged, Load load) {
  constexpr int kVectors = Staged::kDepth / E::N, kRowsAtOnce = kBoundsThreads / kVectors;
  constexpr int kLoads = (Staged::kRows + kRowsAtOnce - 1) / kRowsAtOnce;
  const int first_row = thread_index() / kVectors, offset = thread_index() % kVectors * E::N;
  Vec loaded[kLoads] = {};
#pragma unroll
  for (int k = 0; k < kLoads; k++) {
    const int r = first_row + k * kRowsAtOnce;
    if (r < Staged::kRows && h + offset < j.hidden_pitch) loaded[k] = load(r, h + offset);
  }
#pragma unroll
  for (int k = 0; k < kLoads; k++) {
    const int r = first_row + k * kRowsAtOnce;
    if (r >= Staged::kRows) continue;
#pragma unroll
    for (int e = 0; e < E::N; e++) staged.rows[r][offset + e] = E::get(loaded[k], e);
  }
}

// Scores a cell from `logits`: its label's, its blank's and its extras'. `others` is at most the logsumexp of its
// other tokens. If a section has a summary of the cell's row, `summary` is its place, and the scores are exact.
template <class W>
DEVICE void bound_arcs(const Problem &p, const Cell &c, const W *logits, W others, int summary, bool keeps_lower) {
  const Extras extras(p);
  Row<W> row = {Normalizer<W>::empty(), logits[1], logits[0]};
  if (const int r = p.in_sections() ? -1 : c.row(p); r >= 0)
    static_cast<ArcLogits<W> *>(p.normalizers)[r] = {row.blank, row.label};
  if (p.utterances[c.b].untrained) return;
  W zero = row.blank * 0 * row.label;
#pragma unroll 1
  for (int x = 0; x < extras.count; x++) zero *= logits[2 + x];
  if (zero != 0 && summary < 0) {  // something is not finite, and may be so in the rest of the row
    p.utterances[c.b].not_finite = 1;
    return;
  }
  const W tokens[3] = {p.hat ? W(-infinity()) : row.blank, c.u < c.labels ? row.label : W(-infinity()), others};
  row.tokens.add(tokens);
#pragma unroll 1
  for (int x = 0; x < p.big_blanks; x++) row.tokens.add_one(logits[2 + x]);
  if (summary >= 0) {
    row = row_summary<W>(p, summary);
    if constexpr (sizeof(W) == 4)
      if (p.joiner.rounds_logits) unround(p, row, c.u < c.labels, {logits[1], logits[0]});
  }
  score_arcs(p, c, row, [&](int v) { return logits[2 + v - extras.first]; }, keeps_lower);
}

// A thread takes one column of Depth frames, and keeps their accumulators in registers: for 2 + MaxExtras logits, and
// with planes for the frame's and the column's. The work is a GEMM with one factor made on the way, so matrix
// instructions would not help: the activation costs as much as the products.
template <class W, int Depth, int MaxExtras, bool WithPlanes>
DEVICE void bounds(const Problem &p, const BoundsArgs &a) {
  constexpr int kFrames = kPatchGroups * Depth, kLogits = 2 + MaxExtras, kStep = sizeof(Vec) / sizeof(W);
  constexpr int kAccumulators = kLogits + 2 * WithPlanes, kBlockDepth = (WithPlanes ? 128 : 256) / sizeof(W);
  // The inputs' rows are the encoder's, the predictor's, and the weights of the labels, the blank and the extras.
  constexpr int kPredictor = kFrames, kLabel = kPredictor + kPatchColumns, kBlank = kLabel + kPatchColumns;
  constexpr int kInputs = kBlank + 1 + MaxExtras;
  struct alignas(16) Step {
    W of[kStep];
  };
  SHARED int sources[kInputs];  // each row's index in its matrix
  SHARED W biases[kInputs];
  SHARED union {
    struct {
      StagedRows<W, kInputs, kBlockDepth> inputs;
      StagedRows<W, WithPlanes ? kFrames + kPatchColumns : 1, kBlockDepth> normals;  // the frames', then the columns'
    } staged;
    W results[kFrames][kPatchColumns][kAccumulators];
  } patch;

  const Joiner &j = p.joiner;
  const Extras extras(p);
  const u32 patches = a.frame_patches * a.column_patches;
  const int i = thread_index(), lattice = block_index() / patches, place = block_index() % patches;
  const int b = p.in_sections() ? p.sectioning.loaded[lattice].utterance : lattice;
  const Window window = p.in_sections() ? Window(p, p.utterances[b], lattice) : Window(p.utterances[b]);
  const int first_t = window.frames.first + u32(place) / a.column_patches * kFrames;
  const int first_u = window.columns.first + u32(place) % a.column_patches * kPatchColumns;
  const int frames = p.utterances[b].frames, labels = p.utterances[b].labels;
  const int end_t = window.frames.first + window.frames.count, end_u = window.columns.first + window.columns.count;
  if (first_t >= end_t || first_u >= end_u || (WithPlanes && !p.in_sections() && !p.utterances[b].tightens)) return;
  // Without bounds, all that is wanted are the unrounded logits for a 16-bit tile.
  if (p.utterances[b].untrained && !j.rounds_logits) return;

  int hidden = j.hidden_pitch;  // 0 if no cell of the patch needs its logits
  if (p.layout == kRanged || a.only_computed) {
    Interval range = {0, 0};
    if (i < kFrames && first_t + i < frames) range = p.computed[b * p.frames + first_t + i];
    const int meets = range.count > 0 && range.first < first_u + kPatchColumns && first_u < range.first + range.count;
    if (!block_reduce<kBoundsThreads>(meets, [](int x, int y) { return x | y; })) hidden = 0;
    if (hidden == 0 && !p.in_sections()) return;
  }

  // Rows beyond the lattice repeat its last, and their results are dropped.
  static_assert(kInputs <= kBoundsThreads, "a thread finds each row");
  if (i < kInputs) {
    const int column = b * p.columns + min(first_u + (i - kPredictor) % kPatchColumns, labels), extra = i - kBlank - 1;
    if (i < kPredictor) sources[i] = b * p.frames + min(first_t + i, frames - 1);
    else if (i < kLabel) sources[i] = column;
    else if (i < kBlank) sources[i] = p.labels[column];
    else sources[i] = extra >= 0 && extra < extras.count ? extras.first + extra : p.blank;
    if (i >= kLabel)
      with_element<W>(
          p, [&](auto e) { biases[i] = e.widen(static_cast<const typename decltype(e)::Bits *>(j.bias)[sources[i]]); });
  }
  const bool has_planes = WithPlanes && a.set < p.utterances[b].plane_sets;
  const int first_plane = has_planes ? a.planes.starts[b] : 0;
  const auto plane_of = [&](int r) {  // a row of the staged normals
    return first_plane + (r < kFrames ? min(first_t + r, frames - 1) : frames + min(first_u + r - kFrames, labels));
  };

  const int column = i % kPatchColumns, own_t = i / kPatchColumns * Depth;
  W accumulators[Depth][kAccumulators] = {};
  u32 dropout_rows[Depth];
#pragma unroll
  for (int d = 0; d < Depth; d++)
    dropout_rows[d] = DropoutRows(p)((b * p.frames + first_t + own_t + d) * u32(p.columns) + first_u + column);

  for (int first_h = 0; first_h < hidden; first_h += kBlockDepth) {
    barrier_shared();
    with_element<W>(p, [&](auto e) {
      using E = decltype(e);
      stage_rows<E>(j, first_h, patch.staged.inputs, [&](int r, int h) {
        return load_row<E>(j, r < kPredictor ? j.encoder : r < kLabel ? j.predictor : j.weight, sources[r], h);
      });
    });
    if constexpr (WithPlanes) {
      using E = typename ElementOf<W>::Type;
      stage_rows<E>(j, first_h, patch.staged.normals,
                    [&](int r, int h) { return load_row<E>(j, a.planes.normals, plane_of(r), h); });
    }
    barrier_shared();
    const int depth = first_t + own_t < end_t ? min(hidden - first_h, +kBlockDepth) : 0;
#pragma unroll 1
    for (int h = 0; h < depth; h += kStep) {
      const auto read = [&](const auto &staged, int r) { return *reinterpret_cast<const Step *>(&staged.rows[r][h]); };
      const Step predictor = read(patch.staged.inputs, kPredictor + column);
      W y[Depth * kStep];
#pragma unroll
      for (int d = 0; d < Depth; d++) {
        const Step encoder = read(patch.staged.inputs, own_t + d);
#pragma unroll
        for (int e = 0; e < kStep; e++) y[d * kStep + e] = encoder.of[e] + predictor.of[e];
      }
      activate<kValue>(j, y);
      drop<Depth, kStep>(j, dropout_rows, first_h + h, y);
      const auto accumulate = [&](int k, const Step &weights) {
#pragma unroll
        for (int n = 0; n < Depth * kStep; n++)
          accumulators[n % Depth][k] += y[n % Depth * kStep + n / Depth] * weights.of[n / Depth];
      };
#pragma unroll
      for (int k = 0; k < kLogits; k++)
        if (MaxExtras <= 8 || k < 2 + extras.count)
          accumulate(k, read(patch.staged.inputs, k == 0 ? kLabel + column : kBlank + k - 1));
      if constexpr (WithPlanes) {
        accumulate(kLogits + 1, read(patch.staged.normals, kFrames + column));
#pragma unroll
        for (int d = 0; d < Depth; d++) {
          const Step normal = read(patch.staged.normals, own_t + d);
#pragma unroll
          for (int e = 0; e < kStep; e++) accumulators[d][kLogits] += y[d * kStep + e] * normal.of[e];
        }
      }
    }
  }

  barrier_shared();
#pragma unroll
  for (int k = 0; k < kAccumulators; k++) {
    const W bias = k < kLogits ? biases[k == 0 ? kLabel + column : kBlank + k - 1] : 0;
#pragma unroll
    for (int d = 0; d < Depth; d++) patch.results[own_t + d][column][k] = accumulators[d][k] + bias;
  }
  barrier_shared();
  // Neighbouring threads now take an anti-diagonal, along which the scores are stored.
#pragma unroll 1
  for (int d = 0; d < Depth; d++) {
    const int t = u32(own_t + d - column) % kFrames, frame = b * p.frames + first_t + t, u = first_u + column;
    if (first_t + t >= end_t || u >= end_u) continue;
    const Cell c = p.in_sections() ? Cell::in_section(p, lattice, b, first_t + t, u)
                                   : Cell(p, b, first_t + t, u, frame * p.columns + u);
    if (a.only_computed && !p.computed[frame].has(u)) {
      remove_arcs(p, c.slot);
      continue;
    }
    const W *results = patch.results[t][column];
    W others = -W(infinity());
    if (has_planes) {
      if (!p.in_sections() && p.computed[frame].has(u)) continue;
      const auto value = [&](int r, W product) {
        const PlaneTerms<W> terms = static_cast<const PlaneTerms<W> *>(a.planes.terms)[plane_of(r)];
        return product * terms.scale + terms.offset;
      };
      others = bound_others(value(t, results[kLogits]), value(kFrames + column, results[kLogits + 1]),
                            u < labels ? results[0] : others);
    }
    if constexpr (WithPlanes) {
      if (a.set > 0) others = max(others, static_cast<const W *>(a.others)[c.slot]);
      if (a.passes_on) {
        static_cast<W *>(a.others)[c.slot] = others;
        continue;
      }
    }
    int summary = p.in_sections() && p.computed[frame].has(u) ? c.row(p) : -1;
    if (const int size = p.sectioning.size; p.sectioning.has_every_row)
      summary = (lattice * size + c.t - window.frames.first) * size + u - window.columns.first;
    // A stored lattice has room for one set of planes, and its scores stand for the earlier sets.
    bound_arcs(p, c, results, others, summary, WithPlanes && !p.in_sections() && p.utterances[b].tightens > 1);
  }
}

}  // namespace rnnt

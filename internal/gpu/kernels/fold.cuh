// The end of a joiner's backward step: from the gradient of a tile's hidden activations to those of its inputs.
#pragma once
#include "cell_list.cuh"
#include "hidden.cuh"

namespace rnnt {

// A column group is kRowLanes vectors of a tile's rows. This is how its blocks share an utterance's frames, or its
// columns.
struct FoldLines {
  int blocks;      // 0 if their gradient is not wanted
  int log2_parts;  // a long line is shared among threads
};

struct FoldArgs {
  const void *activation_grads;
  void *encoder_accumulators, *predictor_accumulators;
  const Span *spans;
  const int *starts;
  const Interval *column_frames;
  int first_row, rows;  // the tile's place in the list
  int first_utterance;
  int column_groups;  // in a row
  FoldLines columns, frames;
};

// Takes the gradient back through the activation function, and sums it along each line of the lattice: a frame for
// the encoder, a column for the predictor. A block owns one column group of a few lines, so no atomics are needed.
// Blocks go by utterance, so that the second read finds the cache warm. The lattice's columns come first, as the
// longer.
// An adapter's masks would cost every joiner registers, so they have a kernel of their own.
template <class E, bool HasAdapter>
DEVICE void fold(const Problem &p, const FoldArgs &a) {
  using W = typename E::Wide;
  constexpr int kBatch = 4, kGroups = kThreads / kRowLanes;
  SHARED W partial[kGroups][kRowLanes][E::N + 1];
  const Joiner &j = p.joiner;
  const u32 blocks = a.columns.blocks + a.frames.blocks, place = u32(block_index()) / a.column_groups;
  const int b = a.first_utterance + place / blocks, block = place % blocks, vectors = j.hidden_pitch / E::N;
  const bool is_column = block < a.columns.blocks;
  const int log2_parts = is_column ? a.columns.log2_parts : a.frames.log2_parts, parts = 1 << log2_parts;
  const int lane = thread_index() % kRowLanes, group = thread_index() / kRowLanes, part = group & (parts - 1);
  const int line = ((is_column ? block : block - a.columns.blocks) * kGroups + group) >> log2_parts;
  const int vector = u32(block_index()) % a.column_groups * kRowLanes + lane, h = vector * E::N;
  const int own_row = b * (is_column ? p.columns : p.frames) + line,
            other_rows = b * (is_column ? p.frames : p.columns);
  if (a.starts[b] == a.starts[b + 1]) return;  // it has no rows, and if the state is stale no spans or lengths
  const DropoutRows dropout_rows(p);
  const Span *spans = a.spans + b * p.frames;
  const int offset = a.starts[b] - a.first_row;

  Interval along = {0, 0};
  if (vector < vectors && line < (is_column ? p.utterances[b].labels + 1 : p.utterances[b].frames))
    along = is_column ? a.column_frames[own_row] : spans[line].columns;
  const int last = along.first + along.count - 1;
  if (along.count > 0) {
    const Span &from = spans[is_column ? along.first : line], &to = spans[is_column ? last : line];
    if (offset + from.start >= a.rows || offset + to.start + to.columns.count <= 0)
      along.count = 0;  // not in this tile
  }

  W sums[E::N] = {};
  if (along.count > 0) {
    // The row of the tile that has step i along the line, or -1.
    const auto find = [&](int i) {
      const Span &span = spans[is_column ? min(i, last) : line];
      const int u = is_column ? line : i, r = offset + span.start + u - span.columns.first;
      return ((i <= last) & span.columns.has(u) & (u32(r) < u32(a.rows))) ? r : -1;
    };
    const Vec own = load_row<E>(j, is_column ? j.predictor : j.encoder, own_row, h);
#pragma unroll 1
    for (int i = along.first + part; i <= last; i += kBatch * parts) {
      Vec grads[kBatch] = {}, others[kBatch] = {};
      int rows[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; k++) rows[k] = find(i + k * parts);
#pragma unroll
      for (int k = 0; k < kBatch; k++) {
        if (rows[k] < 0) continue;
        grads[k] = load_once(static_cast<const Vec *>(a.activation_grads) + i64(rows[k]) * vectors + vector);
        others[k] = load_row<E>(j, is_column ? j.encoder : j.predictor, other_rows + i + k * parts, h);
      }
#pragma unroll
      for (int k = 0; k < kBatch; k++) {
        if (rows[k] < 0) continue;
        const int t = is_column ? i + k * parts : line, u = is_column ? line : i + k * parts;
        W slopes[E::N];
        activate_cell<E, kSlope>(j, own, others[k], slopes);
        if (j.has_dropout) {
          const u32 row = dropout_rows(u32(b * p.frames + t) * p.columns + u);
          if constexpr (HasAdapter) drop<1, E::N>(j, &row, h, slopes);
          else apply_mask<1, E::N>(j.dropout, &row, h, slopes);
        }
#pragma unroll
        for (int e = 0; e < E::N; e++) sums[e] += E::get(grads[k], e) * slopes[e];
      }
    }
  }

  if (parts > 1) {
#pragma unroll
    for (int e = 0; e < E::N; e++) partial[group][lane][e] = sums[e];
    barrier_shared();
  }
  if (along.count == 0 || part > 0) return;
  struct alignas(16) Sums {
    W of[E::N];
  };
  Sums &kept = static_cast<Sums *>(is_column ? a.predictor_accumulators
                                             : a.encoder_accumulators)[i64(own_row) * vectors + vector];
  Sums total = kept;
#pragma unroll 1
  for (int other = 1; other < parts; other++) {
#pragma unroll
    for (int e = 0; e < E::N; e++) sums[e] += partial[group + other][lane][e];
  }
#pragma unroll
  for (int e = 0; e < E::N; e++) total.of[e] += sums[e];
  kept = total;
}

// Accumulators, to be summed over `parts` rows, cut to `columns`, and rounded to a gradient.
struct Accumulators {
  const void *sums;
  void *out;
  int rows, columns, pitch, parts;
  int blocks, unused;  // 0 for a gradient that is not wanted
};

constexpr int kRoundColumns = 128, kRoundRows = 16;

struct RoundGradientsArgs {
  const double *grad_scale;
  Accumulators of[4];
};

// Rounds all the gradients, and takes grad_scale out of them. A block takes kRoundRows rows of kRoundColumns.
template <class E>
DEVICE void round_gradients(const RoundGradientsArgs &a) {
  using W = typename E::Wide;
  constexpr int kGroups = kThreads / kRoundColumns, kBatch = kRoundRows / kGroups;
  int block = block_index(), which = 0;
#pragma unroll 1
  while (block >= a.of[which].blocks) block -= a.of[which++].blocks;
  const Accumulators s = a.of[which];
  const u32 across = (s.columns + kRoundColumns - 1) / kRoundColumns;
  const int column = block % across * kRoundColumns + thread_index() % kRoundColumns;
  const int first = block / across * kRoundRows + thread_index() / kRoundColumns * kBatch;
  if (column >= s.columns || first >= s.rows) return;

  const W *sums = static_cast<const W *>(s.sums) + i64(first) * s.pitch + column;
  W x[kBatch] = {};
  if (s.parts == 1) {
#pragma unroll
    for (int k = 0; k < kBatch; k++) x[k] = sums[i64(min(k, s.rows - 1 - first)) * s.pitch];
  } else {
#pragma unroll 16
    for (int part = 0; part < s.parts; part++) x[0] += sums[i64(part) * s.pitch];
  }
  const W unscale = W(1 / *a.grad_scale);
#pragma unroll
  for (int k = 0; k < kBatch; k++)
    if (first + k < s.rows)
      static_cast<typename E::Bits *>(s.out)[i64(first + k) * s.columns + column] = E::narrow(x[k] * unscale);
}

}  // namespace rnnt

// Pass 3 for a joiner's tile, which turns its logits into their gradient in place. One kernel does what is
// particular to each row. A second streams through the tile by columns, and so sums the bias's gradient in registers.
// With fused.cuh the first runs before and after the fused kernel, and the second only sums.
#pragma once
#include "block.cuh"
#include "gradient.cuh"

namespace rnnt {

// What the first kernel tells the second of a row.
template <class W>
struct alignas(16) TileRow {
  W max, scale, upstream;
  int label;  // -1 if the row's arcs have no gradient, and so none of its entries is written yet
};

struct ArcGradientsArgs {
  Rows rows;
  const void *upstream;
  const double *grad_scale;
  void *tile_rows;
  void *blank_errors;  // the rounding error of each row's gradient of the blank
  float *kept_logits;  // if the tile has none
  int only_scales;     // there are no logits yet, so write just the tile_rows
  int rows_per_block;
};

// A block for each rows_per_block rows, with their arcs' posteriors in its dynamic shared memory.
// It overwrites the entries that are more than a multiple of the softmax.
template <class E, class W = typename E::Wide>
DEVICE void arc_gradients(const Problem &p, const ArcGradientsArgs &a) {
  SHARED RowState<W> states[kThreads];
  auto *arcs = static_cast<ArcPosterior<W> *>(dynamic_shared());
  const int i = thread_index(), first = block_index() * a.rows_per_block;
  const int count = max(min(a.rows_per_block, a.rows.list_end.limit(a.rows.count) - first), 0);
  const KeptLogits kept(p, a.kept_logits);
  const auto logit = [&](int r, int v) -> W {
    return a.only_scales ? 0 : E::kIsNarrow && a.kept_logits ? kept.logit<E>(p, r, v) : E::widen(a.rows.start<E>(r)[v]);
  };
  const RowScale<W> s = weigh_rows<E>(p, a.rows, first, count, a.upstream, *a.grad_scale, states, arcs, logit);
  if (i >= a.rows_per_block) return;
  const RowState<W> &state = states[i];
  W blank = 0;
  if (state.label >= 0 && !a.only_scales) {
    auto *entries = static_cast<typename E::Bits *>(const_cast<void *>(a.rows.logits)) + i64(first + i) * a.rows.pitch;
    const Row<W> row = {state.tokens, logit(first + i, p.blank), logit(first + i, state.label)};
    blank = write_arc_gradients<E>(p, row, arcs + i * p.arc_count, state.borrowed, state.label, s.upstream, entries);
    if (p.durations) write_duration_gradients<E>(p, arcs + i * p.arc_count, s.upstream, entries);
  }
  static_cast<TileRow<W> *>(a.tile_rows)[first + i] = {s.max, s.scale, s.upstream, state.label};
  static_cast<W *>(a.blank_errors)[first + i] = blank - E::widen(E::narrow(blank));
}

// A block takes a column group of kGroupVectors vectors of each of its rows, kGroupRows rows at a time.
constexpr int kGroupVectors = 32, kGroupRows = kThreads / kGroupVectors;

struct TileGradientArgs {
  void *tile;
  const void *tile_rows, *blank_errors;
  void *bias_accumulators;   // a row for each block of a column group, so that the order of the sum is fixed; or null
  int rows, rows_per_block;  // multiples of kGroupRows * kLoadsInFlight
  int column_groups, parts;
  int only_sums, unused;  // the tile already holds the gradient
};

// Blocks go from the last row to the first, since the GEMM left the tile's end in the cache.
template <class E, class W = typename E::Wide>
DEVICE void tile_gradient(const Problem &p, const TileGradientArgs &a) {
  SHARED W partial[kGroupRows][kGroupVectors * E::N + 1];
  SHARED TileRow<W> rows[kThreads];
  const int i = thread_index(), pitch = p.joiner.vocab_pitch, vectors = pitch / E::N;
  const int column_group = u32(block_index()) % a.column_groups,
            part = a.parts - 1 - u32(block_index()) / a.column_groups;
  const int group = i / kGroupVectors, vector = column_group * kGroupVectors + i % kGroupVectors,
            first_v = vector * E::N;
  const int first = part * a.rows_per_block, end = min(first + a.rows_per_block, a.rows);
  const W clamp = W(p.clamp);
  const bool has_blank = E::kIsNarrow && p.blank / (kGroupVectors * E::N) == column_group;

  u32 written = 0;  // a bit for each entry of the vector that arc_gradients writes in every row
#pragma unroll
  for (int e = 0; e < E::N; e++)
    written |=
        u32(u32(p.blank - first_v - e) <= u32(p.big_blanks) || u32(first_v + e - p.tokens) < u32(p.vocab - p.tokens))
        << e;

  W sums[E::N] = {}, blank_error = 0;
  for (int last = end - 1; last >= first; last -= kThreads) {
    barrier_shared();
    if (last - i >= first) {
      rows[i] = static_cast<const TileRow<W> *>(a.tile_rows)[last - i];
      if (has_blank) blank_error += static_cast<const W *>(a.blank_errors)[last - i];
    }
    barrier_shared();
    const int count = vector < vectors ? min(last - first + 1, +kThreads) : 0;
#pragma unroll 1
    for (int back = group; back < count; back += kLoadsInFlight * kGroupRows) {
      Vec *at = static_cast<Vec *>(a.tile) + i64(last - back) * vectors + vector;
      Vec loaded[kLoadsInFlight];
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; k++) loaded[k] = at[-k * kGroupRows * vectors];
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; k++) {
        W x[E::N];
        unpack<E>(loaded[k], x);
        if (a.only_sums) {
#pragma unroll
          for (int e = 0; e < E::N; e++) sums[e] += x[e];
          continue;
        }
        const TileRow<W> row = rows[back + k * kGroupRows];
        const RowScale<W> s = {row.max, row.scale, row.upstream};
        const u32 label = row.label - first_v, kept = row.label < 0 ? 0 : written | (label < E::N ? 1u << label : 0);
#pragma unroll
        for (int e = 0; e < E::N; e++) {
          x[e] = kept >> e & 1 ? x[e] : s.scale != 0 ? s(x[e], clamp) : 0 * s.upstream;
          sums[e] += x[e];
        }
        at[-k * kGroupRows * vectors] = pack<E>(x);
      }
    }
  }

  if (!a.bias_accumulators) return;
  // The blank's entries are large and alike, so their rounding would add up. It is taken back.
  if (has_blank) blank_error = block_reduce<kThreads>(blank_error, [](W x, W y) { return x + y; });
#pragma unroll
  for (int e = 0; e < E::N; e++) partial[group][i % kGroupVectors * E::N + e] = sums[e];
  barrier_shared();
  const int v = column_group * kGroupVectors * E::N + i;
  if (i >= kGroupVectors * E::N || v >= pitch) return;
  W sum = v == p.blank ? blank_error : 0;
#pragma unroll
  for (int g = 0; g < kGroupRows; g++) sum += partial[g][i];
  static_cast<W *>(a.bias_accumulators)[i64(part) * pitch + v] += sum;
}

}  // namespace rnnt

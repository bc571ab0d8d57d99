// The factors of a joiner's GEMMs: padded copies of its inputs, and a tile's hidden activations.
#pragma once
#include "activations.cuh"
#include "elements.cuh"
#include "hopper.cuh"
#include "rows.cuh"

namespace rnnt {

// Entries h to h + N of a row of one of the joiner's inputs.
template <class E>
DEVICE Vec load_row(const Joiner &j, const void *matrix, int row, int h) {
  return load_once(
      reinterpret_cast<const Vec *>(static_cast<const typename E::Bits *>(matrix) + i64(row) * j.hidden_pitch + h));
}

constexpr int kRowLanes = 16;  // neighbouring threads that share a row of hidden activations

// For fused.cuh the weight is cut into wide panels of tokens, and what is left into narrow ones.
// A panel is its K-blocks, one after the other, as shared memory is to hold them.
constexpr int kWidePanel = 256, kNarrowPanel = 64;

// The byte at which entry h of token v lies there. Each 32 tokens are shuffled, so
// that a product gives a thread 8 consecutive ones in place of four pairs.
DEVICE i64 place_in_panels(const Joiner &j, int v, int h) {
  const int width = v < j.vocab_pitch / kWidePanel * kWidePanel ? kWidePanel : kNarrowPanel, first = v & -width;
  const int row = ((v - first) & ~30) | (v & 6) << 2 | (v & 24) >> 2;
  return 2 * (i64(first) * j.hidden_pitch + h / kKBlockDepth * kKBlockDepth * width) +
         place_in_k_block(row, h % kKBlockDepth / 8);
}

struct PadRowsArgs {
  const void *source, *source_bias;
  void *out;
  void *out_bias, *out_panels;  // only for the weight, and the second may be null
  int rows, padded_rows;
  // Whether an entry that is not finite rules out bounds for every utterance. In the
  // weight it can put NaN in the rows of some cells only, which bounds would hide.
  int check;
  int unused;
};

// Makes the padded copy of one of the joiner's inputs, with kRowLanes threads for each row.
template <class E>
DEVICE void pad_rows(const Problem &p, const PadRowsArgs &a) {
  using W = typename E::Wide;
  using Bits = typename E::Bits;
  const Joiner &j = p.joiner;
  const int r = block_index() * (kThreads / kRowLanes) + thread_index() / kRowLanes, lane = thread_index() % kRowLanes;
  if (r >= a.padded_rows) return;
  const Bits *source = static_cast<const Bits *>(a.source) + i64(r) * j.hidden;
  Bits *out = static_cast<Bits *>(a.out) + i64(r) * j.hidden_pitch;
  const int entries = r < a.rows ? j.hidden : 0;
  const bool aligned = entries == j.hidden_pitch && u64(source) % sizeof(Vec) == 0;
  W zero = 0;  // or NaN, once it has met an entry that is not finite
#pragma unroll 1
  for (int h = lane * E::N; h < j.hidden_pitch; h += kRowLanes * E::N) {
    W x[E::N];
    if (aligned) {
      unpack<E>(load_once(reinterpret_cast<const Vec *>(source + h)), x);
    } else {
#pragma unroll
      for (int e = 0; e < E::N; e++) x[e] = h + e < entries ? E::widen(source[h + e]) : 0;
    }
    *reinterpret_cast<Vec *>(out + h) = pack<E>(x);
#ifdef RNNT_HOPPER
    if (E::kIsNarrow && a.out_panels)
      *reinterpret_cast<Vec *>(static_cast<char *>(a.out_panels) + place_in_panels(j, r, h)) = pack<E>(x);
#endif
#pragma unroll
    for (int e = 0; e < E::N; e++) zero *= x[e];
  }
  if (!a.out_bias) return;
  const W bias = r >= a.rows     ? W(-infinity())
                 : a.source_bias ? E::widen(static_cast<const Bits *>(a.source_bias)[r])
                                 : 0;
  if (lane == 0) static_cast<Bits *>(a.out_bias)[r] = E::narrow(bias);
  if (!a.check || (zero == 0 && bias < W(infinity()))) return;
#pragma unroll 1
  for (int b = 0; b < p.batch; b++) p.utterances[b].not_finite = 1;
}

// A vector of a cell's hidden activations, or their derivative, from those of the encoder and the predictor.
template <class E, Output Wanted, class W = typename E::Wide>
DEVICE void activate_cell(const Joiner &j, const Vec &one_input, const Vec &other_input, W (&y)[E::N]) {
#pragma unroll
  for (int e = 0; e < E::N; e++) y[e] = E::get(one_input, e) + E::get(other_input, e);
  activate<Wanted>(j, y);
}

struct HiddenActivationsArgs {
  const int *cells;
  void *activations;
  ListEnd list_end;
  int rows, padded_rows;  // those in between get zeros
};

// kRowLanes threads for each row of a tile. Blocks go from the last row
// to the first, so that the GEMM starts on rows that are still in the cache.
template <class E>
DEVICE void hidden_activations(const Problem &p, const HiddenActivationsArgs &a) {
  using W = typename E::Wide;
  constexpr int kStep = kRowLanes * E::N, kBatch = 5;
  const Joiner &j = p.joiner;
  const int r = a.padded_rows - (block_index() + 1) * (kThreads / kRowLanes) + thread_index() / kRowLanes;
  const int start = thread_index() % kRowLanes * E::N;
  const int rows = a.list_end.limit(a.rows);
  const ListedCell cell = ListedCell::read(p, a.cells, min(r, rows - 1));
  const u32 frame = cell.frame, column = cell.column(p), dropout_row = DropoutRows(p)(cell.index(p));
  auto *out = static_cast<typename E::Bits *>(a.activations) + i64(r) * j.hidden_pitch;

#pragma unroll 1
  for (int first = start; first < j.hidden_pitch; first += kBatch * kStep) {
    Vec encoder[kBatch] = {}, predictor[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; k++) {
      if (first + k * kStep >= j.hidden_pitch) continue;
      encoder[k] = load_row<E>(j, j.encoder, frame, first + k * kStep);
      predictor[k] = load_row<E>(j, j.predictor, column, first + k * kStep);
    }
#pragma unroll
    for (int k = 0; k < kBatch; k++) {
      const int h = first + k * kStep;
      if (h >= j.hidden_pitch) continue;
      W y[E::N];
      activate_cell<E, E::N == F32::N ? kPreciseValue : kValue>(j, encoder[k], predictor[k], y);
      drop<1, E::N>(j, &dropout_row, h, y);
      *reinterpret_cast<Vec *>(out + h) = r < rows ? pack<E>(y) : Vec{};
    }
  }
}

}  // namespace rnnt

// The factors of a joiner's GEMMs: padded copies of its inputs, and a tile's hidden units.
#pragma once
#include "activations.cuh"
#include "elements.cuh"
#include "hopper.cuh"

namespace rnnt {

// Entries h to h + N of a row of one of the joiner's inputs.
template <class E>
DEVICE Vec load_row(const Joiner &j, const void *matrix, int row, int h) {
  return load_once(
      reinterpret_cast<const Vec *>(static_cast<const typename E::Bits *>(matrix) + i64(row) * j.hidden_pitch + h));
}

constexpr int kRowLanes = 16;  // neighbouring threads that share a row of hidden units

// For fused.cuh the weight is cut into wide panels of tokens, and what is left into narrow ones.
// A panel is its slices, one after the other, as shared memory is to hold them.
constexpr int kWidePanel = 256, kNarrowPanel = 64;

// The byte at which entry h of token v lies there. Each 32 tokens are shuffled, so
// that a product gives a thread 8 consecutive ones in place of four pairs.
DEVICE i64 place_in_panels(const Joiner &j, int v, int h) {
  const int width = v < j.vocab_pitch / kWidePanel * kWidePanel ? kWidePanel : kNarrowPanel, first = v & -width;
  const int row = ((v - first) & ~30) | (v & 6) << 2 | (v & 24) >> 2;
  return 2 * (i64(first) * j.hidden_pitch + h / kSlice * kSlice * width) + place_in_slice(row, h % kSlice / 8);
}

struct PadRowsArgs {
  const void *source, *source_bias;
  void *out;
  void *out_bias, *out_panels;  // only for the weight, and the second may be null
  int rows, padded_rows;
  // Whether an entry that is not finite makes every utterance unbounded. In the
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
  for (int b = 0; b < p.batch; b++) p.utterances[b].unbounded = 1;
}

// The hidden units h to h + N of a cell, or their derivative, from its rows of the encoder and the predictor.
template <class E, Output Wanted, class W = typename E::Wide>
DEVICE void cell_units(const Joiner &j, int cell, int h, const Vec &one_input, const Vec &other_input, W (&y)[E::N]) {
#pragma unroll
  for (int e = 0; e < E::N; e++) y[e] = E::get(one_input, e) + E::get(other_input, e);
  activate<Wanted>(j, y);
  if (!j.has_dropout) return;
  const u32 row = dropout_row(j, cell);
  drop<1, E::N>(j, &row, h, y);
}

struct HiddenUnitsArgs {
  const int *cells;
  void *units;
  int rows, padded_rows;  // those in between get zeros
};

// kRowLanes threads for each row of a tile. Blocks go from the last row
// to the first, so that the GEMM starts on rows that are still in the cache.
template <class E>
DEVICE void hidden_units(const Problem &p, const HiddenUnitsArgs &a) {
  using W = typename E::Wide;
  constexpr int kStep = kRowLanes * E::N, kBatch = 5;
  const Joiner &j = p.joiner;
  const int r = a.padded_rows - (block_index() + 1) * (kThreads / kRowLanes) + thread_index() / kRowLanes;
  const int start = thread_index() % kRowLanes * E::N;
  const u32 cell = a.cells[min(r, a.rows - 1)], frame = cell / p.columns;
  const u32 column = frame / p.frames * p.columns + cell % p.columns;
  auto *out = static_cast<typename E::Bits *>(a.units) + i64(r) * j.hidden_pitch;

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
      cell_units<E, E::N == F32::N ? kPreciseValue : kValue>(j, cell, h, encoder[k], predictor[k], y);
      *reinterpret_cast<Vec *>(out + h) = r < a.rows ? pack<E>(y) : Vec{};
    }
  }
}

}  // namespace rnnt

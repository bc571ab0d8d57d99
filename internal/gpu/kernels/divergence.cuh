// The rows of a divergence: from two tiles of wide logits to each row's cost, and to the tiles of their gradients.
#pragma once
#include "divergence_cells.cuh"

namespace rnnt {

// A row has a power of two of threads, from kCompareLanes up. Each takes quads of entries, and between its two
// passes keeps up to kKeptQuads of each side in registers. Five leave room for three blocks on an SM, and for a
// blank after 2^k tokens. The rest of a longer row is read again, from the cache.
constexpr int kCompareLanes = 32, kKeptQuads = 5;

// The entries outside the tokens' softmax go to a row's first threads, one each: first the durations, then
// HAT's sigmoid, as a softmax over the blank's logit and 0.
constexpr int kExtraLanes = 16;

struct ComparedTile {
  const void *logits;  // without the bias; float, or double if dtype is
  void *gradient;      // or null
  Reals bias;          // its dtype is the gradient's too
};

struct CompareRowsArgs {
  ComparedTile tiles[2];
  Weighing weighings[2];
  RowConstants constants;
  const int *cells;
  void *row_costs;
  ListEnd list_end;
  double inverse_temperature;
  int rows, log2_lanes;
};

// Entries i to i + 4 of an array of float, or of double.
template <class W>
DEVICE void load_quad(const void *array, i64 i, bool is_double, W *x) {
  if (sizeof(W) == 8 && is_double) {
    const Vec *at = reinterpret_cast<const Vec *>(static_cast<const double *>(array) + i);
    const Vec halves[2] = {load_once(at), load_once(at + 1)};
#pragma unroll
    for (int e = 0; e < 4; e++) x[e] = W(F64::get(halves[e / 2], e % 2));
  } else {
    const Vec quad = load_once(reinterpret_cast<const Vec *>(static_cast<const float *>(array) + i));
#pragma unroll
    for (int e = 0; e < 4; e++) x[e] = F32::get(quad, e);
  }
}

template <class W>
DEVICE void store_quad(void *array, i64 i, DType dtype, const W (&x)[4]) {
  const float y[4] = {float(x[0]), float(x[1]), float(x[2]), float(x[3])};
  if (sizeof(W) == 8 && dtype == kF64) {
#pragma unroll
    for (int e = 0; e < 4; e++) static_cast<double *>(array)[i + e] = x[e];
  } else if (dtype == kF32) {
    *reinterpret_cast<Vec *>(static_cast<float *>(array) + i) = pack<F32>(y);
  } else {
    const u64 low = dtype == kF16 ? F16::word(y, 0) : BF16::word(y, 0);
    const u64 high = dtype == kF16 ? F16::word(y, 1) : BF16::word(y, 1);
    *reinterpret_cast<u64 *>(static_cast<u16 *>(array) + i) = low | high << 32;
  }
}

template <class W>
DEVICE void store_entry(void *array, i64 i, DType dtype, W x) {
  if (sizeof(W) == 8 && dtype == kF64) static_cast<double *>(array)[i] = x;
  else if (dtype == kF32) static_cast<float *>(array)[i] = float(x);
  else static_cast<u16 *>(array)[i] = dtype == kF16 ? F16::narrow(float(x)) : BF16::narrow(float(x));
}

// (e^r - 1 - r) / r^2 for |r| below 1/2, by its series.
template <class W>
DEVICE W exp_remainder(W r) {
  constexpr int kLast = sizeof(W) == 4 ? 7 : 14;
  double factorial = 1;
#pragma unroll
  for (int n = 2; n <= kLast; n++) factorial *= n;
  W series = W(1 / factorial);
#pragma unroll
  for (int n = kLast; n > 2; n--) series = series * r + W(1 / (factorial /= n));
  return series;
}

// One softmax of both sides, and a thread's part of their divergence in each direction.
template <class W>
struct SoftmaxPair {
  W peaks[2], log_sums[2];
  W weights[2], sums[2] = {0, 0};  // of the direction in which that side is the reference

  DEVICE SoftmaxPair(const Normalizer<W> (&normalizers)[2], const W (&cell_weights)[2]) {
    const bool is_bad = normalizers[0].has_nan_or_infinity() || normalizers[1].has_nan_or_infinity();
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const bool has_entries = normalizers[side].rest > -1;  // a side that masks them all has nothing to teach
      peaks[side] = normalizers[side].max;
      log_sums[side] = has_entries ? W(log1p(normalizers[side].rest)) : 0;
      weights[side] = is_bad ? W(not_a_number()) : has_entries ? cell_weights[side] : 0;
    }
  }

  // Takes in an entry, and returns q - p, the student's probability less the teacher's. With r = log(q / p), its
  // term of KL(p || q) is p (e^r - 1 - r). Unlike -p r, which has the same sum, that is never negative, so no
  // digits cancel between entries. Where r is small the series keeps them from cancelling within it.
  DEVICE W add(W student_logit, W teacher_logit) {
    const W log_q = student_logit - peaks[kStudent] - log_sums[kStudent], q = exponential(log_q);
    const W log_p = teacher_logit - peaks[kTeacher] - log_sums[kTeacher], p = exponential(log_p);
    const W r = log_q - log_p, near_term = p * r * r * exp_remainder(r);
    const bool is_near = abs(r) < W(0.5);
    const W difference = is_near ? near_term + p * r : q - p;
    sums[kTeacher] += is_near ? near_term : p > 0 ? difference - p * r : difference;
    sums[kStudent] += is_near ? difference * r - near_term : q > 0 ? q * r - difference : -difference;
    return difference;
  }

  // What multiplies q - p in a side's gradient.
  DEVICE W slope(int side) const { return side == kStudent ? weights[kTeacher] : -weights[kStudent]; }

  DEVICE W cost() const {
    W total = 0;
#pragma unroll
    for (int side = 0; side < 2; side++) total += weights[side] == 0 ? 0 : weights[side] * sums[side];
    return total;
  }
};

// A thread's entry outside the tokens' softmax, or -1 if it has none.
DEVICE int extra_entry(const Problem &p, int lane) {
  return lane < p.durations ? p.tokens + lane : p.hat && lane == kExtraLanes ? p.blank : -1;
}

template <class W>
DEVICE W load_entry(const ComparedTile &tile, i64 i) {
  return sizeof(W) == 8 && tile.bias.dtype == kF64 ? W(static_cast<const double *>(tile.logits)[i])
                                                   : static_cast<const float *>(tile.logits)[i];
}

// The tile's padding rows, and any beyond the list's end, get zero gradients.
template <class W, int Kept>
DEVICE void compare_rows(const Problem &p, const CompareRowsArgs &a) {
  constexpr int kGroups = kThreads / kCompareLanes;
  SHARED Normalizer<W> group_normalizers[2][kGroups];
  SHARED W group_costs[kGroups];
  const int i = thread_index(), lanes = 1 << a.log2_lanes, lane = i & (lanes - 1), group = i / kCompareLanes;
  const int groups = lanes / kCompareLanes, first_group = group & -groups;
  const int row = (block_index() * (kThreads >> a.log2_lanes)) + (i >> a.log2_lanes), pitch = p.joiner.vocab_pitch;
  const bool is_listed = row < a.list_end.limit(a.rows);
  const int cell = is_listed ? a.cells[row] : 0, step = 4 * lanes, extra = extra_entry(p, lane);
  const i64 row_start = i64(row) * pitch;

  // The logits over the temperature, of the thread's quads from entry `first` on.
  W logits[2][Kept][4];
  const auto load = [&](int first) {
#pragma unroll
    for (int k = 0; k < 2 * Kept; k++) {
      const ComparedTile &tile = a.tiles[k % 2];
      load_quad(tile.logits, row_start + min(first + k / 2 * step, pitch - 4), tile.bias.dtype == kF64,
                logits[k % 2][k / 2]);
    }
#pragma unroll
    for (int k = 0; k < 2 * Kept; k++) {
      W bias[4], *x = logits[k % 2][k / 2];
      load_quad(a.constants.biases[k % 2], min(first + k / 2 * step, pitch - 4), true, bias);
#pragma unroll
      for (int e = 0; e < 4; e++) x[e] = x[e] * W(a.inverse_temperature) + bias[e];
    }
  };

  const auto scaled = [&](int side, W product, int v) {
    return (product + W(a.tiles[side].bias[v])) * W(a.inverse_temperature);
  };

  W extra_logits[2];  // they are asked for now and used last, so that nothing waits for them
  Normalizer<W> tokens[2], extras[2];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    extra_logits[side] = load_entry<W>(a.tiles[side], row_start + max(extra, 0));
    tokens[side] = extras[side] = Normalizer<W>::empty();
  }
  int first = 4 * lane;
#pragma unroll 1
  for (;; first += Kept * step) {
    load(first);
#pragma unroll
    for (int k = 0; k < Kept; k++) {
      if (first + k * step >= pitch) continue;
      tokens[kStudent].add(logits[kStudent][k]);
      tokens[kTeacher].add(logits[kTeacher][k]);
    }
    if (first + Kept * step >= pitch) break;
  }

  W weights[2], token_weights[2];
  const W grad_factor = static_cast<const W *>(a.constants.grad_factors)[u32(cell) / p.columns / p.frames];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    token_weights[side] = weights[side] = W(a.weighings[side].share) * a.weighings[side].template weight<W>(cell);
    // With HAT, the labels count by the probability that the reference's blank leaves them.
    if (p.hat)
      token_weights[side] /= 1 + exponential(scaled(side, load_entry<W>(a.tiles[side], row_start + p.blank), p.blank));
    tokens[side].join(kCompareLanes);
    if (i % kCompareLanes == 0) group_normalizers[side][group] = tokens[side];
  }
  barrier_shared();
#pragma unroll
  for (int side = 0; side < 2; side++) {
    tokens[side] = group_normalizers[side][first_group + (i & (groups - 1))];
    tokens[side].join(groups);
  }

  SoftmaxPair<W> pair(tokens, token_weights);
  const W slopes[2] = {pair.slope(kStudent) * grad_factor, pair.slope(kTeacher) * grad_factor};
#pragma unroll 1
  for (;;) {  // backwards, from the quads that are still in registers
#pragma unroll
    for (int k = 0; k < Kept; k++) {
      if (first + k * step >= pitch) continue;
      W differences[4];
#pragma unroll
      for (int e = 0; e < 4; e++) differences[e] = pair.add(logits[kStudent][k][e], logits[kTeacher][k][e]);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        if (!a.tiles[side].gradient) continue;
        W gradient[4];
#pragma unroll
        for (int e = 0; e < 4; e++) gradient[e] = is_listed ? differences[e] * slopes[side] : 0;
        store_quad(a.tiles[side].gradient, row_start + first + k * step, a.tiles[side].bias.dtype, gradient);
      }
    }
    if ((first -= Kept * step) < 0) break;
    load(first);
  }

  W cost = pair.cost(), extra_gradients[2] = {0, 0};
  if ((p.durations || p.hat) && lane < 64) {  // whole waves, for the shuffles
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const W other = p.hat && lane == kExtraLanes + 1 ? 0 : W(-infinity());
      extra_logits[side] = extra >= 0 ? scaled(side, extra_logits[side], extra) : other;
      extras[side].add_one(extra_logits[side]);
      extras[side].join(kExtraLanes);
    }
    SoftmaxPair<W> extra_pair(extras, weights);
    const W difference = extra_pair.add(extra_logits[kStudent], extra_logits[kTeacher]);
    cost += extra_pair.cost();
#pragma unroll
    for (int side = 0; side < 2; side++)  // NaN in the tokens' gradient spreads to these too
      extra_gradients[side] = difference * extra_pair.slope(side) * grad_factor + 0 * slopes[side];
  }
  for (int mask = 1; mask < kCompareLanes; mask *= 2) cost += shuffle_xor(cost, mask);
  if (i % kCompareLanes == 0) group_costs[group] = cost;
  barrier();  // the extra entries are written over the quads
  if (!is_listed) return;
#pragma unroll
  for (int side = 0; side < 2; side++)
    if (extra >= 0 && a.tiles[side].gradient)
      store_entry(a.tiles[side].gradient, row_start + extra, a.tiles[side].bias.dtype, extra_gradients[side]);
  if (lane > 0) return;
#pragma unroll 1
  for (int g = 1; g < groups; g++) cost += group_costs[group + g];
  static_cast<W *>(a.row_costs)[row] = cost;
}

}  // namespace rnnt

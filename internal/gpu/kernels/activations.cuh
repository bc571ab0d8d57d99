// A joiner's activations, as PyTorch defines them, and its dropout. NaN gets through all of them.
#pragma once
#include "math.cuh"
#include "problem.cuh"

namespace rnnt {

template <class W>
DEVICE W sigmoid(W x) {
  return fast_reciprocal(1 + exponential(-x));
}

// The standard normal distribution function. Its tail is exp(-x^2 / 2) t P(1 - 2 c t) with t = 1 / (|x| + c),
// where P is a Chebyshev fit that is as good as the type.
template <class W>
DEVICE W normal_cdf(W x) {
  const W c = sizeof(W) == 4 ? 3 : 5, t = fast_reciprocal(abs(x) + c), s = 1 - 2 * c * t;
  W series = 0;
  if constexpr (sizeof(W) == 4) {
    constexpr float terms[] = {-0.000293699355f, -0.000936934286f, 0.00109366593f, 0.00695129793f, -0.0104833721f,
                               -0.047262585f,    0.230019617f,     -0.5093319f,    0.729083663f};
#pragma unroll
    for (int i = 0; i < 9; i++) series = series * s + terms[i];
  } else {
    constexpr double terms[] = {
        2.2249387677164433e-9,  7.6304104178731823e-9,   -1.0618274174239376e-8, -6.6675293392275716e-8,
        4.3758415982855749e-8,  4.3443907263764585e-7,   -3.3749652035246319e-7, -2.7703209441469523e-6,
        3.9811827415325775e-6,  1.6681703609772679e-5,   -4.9762853165030136e-5, -5.9375866167360709e-5,
        0.00054489906269585206, -0.00079786937489119333, -0.0029933767690944728, 0.020795066797569856,
        -0.069118638706479819,  0.16502036617050069,     -0.31353315667129711,   0.49530561596997414,
        -0.66538250289005679,   0.76919304975006297};
#pragma unroll
    for (int i = 0; i < 22; i++) series = series * s + W(terms[i]);
  }
  const W tail = exponential(W(-0.5) * x * x) * t * series;
  return x < 0 ? tail : 1 - tail;
}

template <class W, int N, class F>
DEVICE void each(W (&y)[N], F f) {
#pragma unroll
  for (int e = 0; e < N; e++) y[e] = f(y[e]);
}

// What an activation gives: its value, or its derivative. Near 0, kValue of tanh has only absolute
// accuracy, which is enough for 16-bit activations and for bounds.
enum Output { kValue, kPreciseValue, kSlope };

// Replaces pre-activations with the output. The switch is outside the loop, so that it is paid once for all N.
template <Output Wanted, class W, int N>
DEVICE void activate(const Joiner &j, W (&y)[N]) {
  constexpr bool slope = Wanted == kSlope;
  switch (j.activation) {
    case kRelu: return each(y, [](W x) { return slope ? W(x > 0) : max_or_nan(x, W(0)); });
    case kTanh:
      return each(y, [](W x) {
        const W s = sigmoid(2 * x);
        if (Wanted == kPreciseValue && abs(x) < W(0.03)) return x - x * x * x / 3;
        return slope ? 4 * (s - s * s) : 2 * s - 1;
      });
    case kSigmoid:
      return each(y, [](W x) {
        const W s = sigmoid(x);
        return slope ? s - s * s : s;
      });
    case kGelu:
      return each(y, [](W x) {
        return slope ? normal_cdf(x) + x * W(0.3989422804014327) * exponential(W(-0.5) * x * x) : x * normal_cdf(x);
      });
    case kGeluTanh:
      return each(y, [](W x) {
        const W linear = W(1.5957691216057308), cubic = linear * W(0.044715);  // 2 sqrt(2 / pi)
        const W s = sigmoid(x * (linear + cubic * x * x));
        return slope ? s + x * (s - s * s) * (linear + 3 * cubic * x * x) : x * s;
      });
    case kSilu:
      return each(y, [](W x) {
        const W s = sigmoid(x);
        return slope ? s + x * (s - s * s) : x * s;
      });
    case kLeakyRelu: return each(y, [&](W x) { return (slope ? 1 : x) * (x > 0 ? 1 : W(j.negative_slope)); });
    case kIdentity: return each(y, [](W x) { return slope ? 1 : x; });
  }
}

// The twin of backend.Dropout.
DEVICE u32 mix32(u32 x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// Gives the key of each cell's row of random bits, from its index in the padded batch.
struct DropoutRows {
  u64 key;
  DEVICE explicit DropoutRows(const Problem &p)
      : key(p.joiner.has_dropout ? p.joiner.dropout_key + p.header->replay_key : 0) {}
  DEVICE u32 operator()(u32 cell) const { return mix32(mix32(cell + u32(key)) ^ u32(key >> 32)); }
};

// The 16 random bits of hidden unit 2 * pair + odd of a row.
DEVICE int random_bits(u32 row, u32 pair, int odd) { return mix32(row + pair * 0x9e3779b9) >> 16 * odd & 0xffff; }

// Multiplies N hidden activations of each row by a mask, from that of unit h, which is even.
// A dropped activation is multiplied by 0, so that NaN stays NaN.
template <int Rows, int N, class W>
DEVICE void apply_mask(const Mask &mask, const u32 *rows, u32 h, W *y) {
#pragma unroll
  for (int i = 0; i < Rows * N; i++)
    y[i] *= random_bits(rows[i / N], h / 2 + i % N / 2, i % 2) >= mask.below ? W(mask.scale) : 0;
}

// The same for a joiner whose adapter starts in the middle of a vector. That is rare, so the code is kept short.
template <int Rows, int N, class W>
DEVICE void drop_unaligned(const Joiner &j, const u32 *rows, u32 h, W *y) {
  u64 kept = 0;
#pragma unroll 1
  for (u32 e = 0; e < N; e++) {
    const u32 unit = h + e, original = unit >= u32(j.adapter_from) ? unit - j.adapter_from : unit;
#pragma unroll
    for (int r = 0; r < Rows; r++) {
      const bool keeps = random_bits(rows[r], original / 2, original % 2) >= j.dropout.below &&
                         (unit == original || random_bits(rows[r], unit / 2, unit % 2) >= j.adapter_dropout.below);
      kept |= u64(keeps) << (r * N + e);
    }
  }
  const W scale = W(j.dropout.scale), adapter_scale = scale * W(j.adapter_dropout.scale);
#pragma unroll
  for (int i = 0; i < Rows * N; i++)
    y[i] *= kept >> i & 1 ? (h + i % N < u32(j.adapter_from) ? scale : adapter_scale) : 0;
}

// Applies dropout to hidden units h to h + N of each row. h is a multiple of N.
template <int Rows, int N, class W>
DEVICE void drop(const Joiner &j, const u32 *rows, int h, W *y) {
  if (!j.has_dropout) return;
  if (j.adapter_from % N != 0) return drop_unaligned<Rows, N>(j, rows, h, y);
  const bool in_adapter = h >= j.adapter_from;
  if (j.dropout.below) apply_mask<Rows, N>(j.dropout, rows, in_adapter ? h - j.adapter_from : h, y);
  if (in_adapter) apply_mask<Rows, N>(j.adapter_dropout, rows, h, y);
}

}  // namespace rnnt

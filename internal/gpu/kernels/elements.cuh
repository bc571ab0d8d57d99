// The element types. Each names its storage (Bits), the type of its arithmetic
// (Wide), and how N elements lie in a Vec. A row's gradient is written as zeros, without reading the row, if it
// is at most kRoundsToZero or the cell's occupancy is at most kNegligibleOccupancy. The second is for bfloat16,
// which has the range for such rows, but keeps 8 bits of the sums that they go into.
#pragma once
#include "math.cuh"
#include "problem.cuh"

namespace rnnt {

struct F32 {
  using Bits = float;
  using Wide = float;
  static constexpr int N = 4;
  static constexpr bool kIsNarrow = false;
  static constexpr float kRoundsToZero = 0, kNegligibleOccupancy = 0;
  DEVICE static Wide widen(Bits x) { return x; }
  DEVICE static Bits narrow(Wide x) { return x; }
  DEVICE static Wide get(const Vec &v, int i) { return bits_as<float>(v.word[i]); }
  DEVICE static u32 word(const Wide *x, int i) { return bits_as<u32>(x[i]); }
};

struct F16 {
  using Bits = u16;
  using Wide = float;
  static constexpr int N = 8;
  static constexpr bool kIsNarrow = true, kIsBF16 = false;
  static constexpr float kRoundsToZero = 0x1p-25f, kNegligibleOccupancy = 0;
  DEVICE static Wide widen(Bits x) { return half_to_float(x); }
  DEVICE static Bits narrow(Wide x) { return Bits(pack_halves(x, 0)); }
  DEVICE static Wide get(const Vec &v, int i) { return widen(Bits(v.word[i / 2] >> 16 * (i % 2))); }
  DEVICE static u32 word(const Wide *x, int i) { return pack_halves(x[2 * i], x[2 * i + 1]); }
};

struct BF16 {
  using Bits = u16;
  using Wide = float;
  static constexpr int N = 8;
  static constexpr bool kIsNarrow = true, kIsBF16 = true;
  static constexpr float kRoundsToZero = 0, kNegligibleOccupancy = 0x1p-32f;
  DEVICE static Wide widen(Bits x) { return bits_as<float>(u32(x) << 16); }
  DEVICE static Bits narrow(Wide x) { return Bits(pack_bfloats(x, 0)); }
  DEVICE static Wide get(const Vec &v, int i) {
    return bits_as<float>(i % 2 ? v.word[i / 2] & 0xffff0000 : v.word[i / 2] << 16);
  }
  DEVICE static u32 word(const Wide *x, int i) { return pack_bfloats(x[2 * i], x[2 * i + 1]); }
};

struct F64 {
  using Bits = double;
  using Wide = double;
  static constexpr int N = 2;
  static constexpr bool kIsNarrow = false;
  static constexpr float kRoundsToZero = 0, kNegligibleOccupancy = 0;
  DEVICE static Wide widen(Bits x) { return x; }
  DEVICE static Bits narrow(Wide x) { return x; }
  DEVICE static Wide get(const Vec &v, int i) { return bits_as<double>(v.word[2 * i] | u64(v.word[2 * i + 1]) << 32); }
  DEVICE static u32 word(const Wide *x, int i) { return u32(bits_as<u64>(x[i / 2]) >> 32 * (i % 2)); }
};

// The element type that stores a W as it is.
template <class W>
struct ElementOf {
  using Type = F32;
};
template <>
struct ElementOf<double> {
  using Type = F64;
};

// Calls f with the element type, of those whose arithmetic is in W, so that one kernel can serve them all.
template <class W, class F>
DEVICE void with_element(const Problem &p, F f) {
  if constexpr (sizeof(W) == 8) f(F64());
  else if (p.dtype == kF32) f(F32());
  else if (p.dtype == kF16) f(F16());
  else f(BF16());
}

template <class E>
DEVICE void unpack(const Vec &v, typename E::Wide (&x)[E::N]) {
#pragma unroll
  for (int i = 0; i < E::N; i++) x[i] = E::get(v, i);
}

template <class E>
DEVICE Vec pack(const typename E::Wide (&x)[E::N]) {
  return {{E::word(x, 0), E::word(x, 1), E::word(x, 2), E::word(x, 3)}};
}

template <class E>
DEVICE Vec splat(typename E::Wide value) {
  typename E::Wide x[E::N];
#pragma unroll
  for (int i = 0; i < E::N; i++) x[i] = value;
  return pack<E>(x);
}

// Splits a run of elements into aligned vectors, and the fewer than 2N edges before and after them.
template <class E>
struct Run {
  int head, vectors, edges;

  DEVICE Run(const typename E::Bits *start, int count) {
    head = min(count, int(-u32(u64(start)) % sizeof(Vec) / sizeof(*start)));
    vectors = u32(count - head) / E::N;
    edges = count - vectors * E::N;
  }

  DEVICE int edge(int e) const { return e < head ? e : e + vectors * E::N; }
};

}  // namespace rnnt

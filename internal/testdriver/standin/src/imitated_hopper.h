// The host's version of kernels/hopper.cuh, which explains these. A copy is made at once, and a
// product as late as it may be: so freeing a product's factors too early gives a wrong result.
#pragma once
#include <cstring>
#include <deque>

struct AsyncBarrier {
  short arrivals, left, parity;
};

inline int warp_index() { return thread_index() / 32; }
inline void prepare(AsyncBarrier &b, int arrivals) { b = {short(arrivals), short(arrivals), 0}; }

inline void arrive(AsyncBarrier &b) {
  note_progress();
  if (--b.left == 0) b = {b.arrivals, b.arrivals, short(!b.parity)};
}

inline void wait(AsyncBarrier &b, int parity) {
  while (b.parity == parity) let_others_run();
}

inline void copy_async(void *to, const void *from, int bytes, AsyncBarrier &b) {
  memcpy(to, from, bytes);
  arrive(b);
}

inline void publish_shared() {}
template <int Registers>
void set_registers() {}

inline Vec load_ahead(const Vec *p) { return *p; }
inline void store_streaming(void *p, const Vec &v) { *static_cast<Vec *>(p) = v; }

inline float widen_bits(bool brain, u16 x) { return brain ? bits_as<float>(u32(x) << 16) : x ? half_to_float(x) : 0; }

template <bool IsBF16>
u32 add_relu(u32 x, u32 y) {
  const auto half = [&](int shift) { return max_or_nan(widen_bits(IsBF16, x >> shift) + widen_bits(IsBF16, y >> shift), 0); };
  return (IsBF16 ? pack_bfloats : pack_halves)(half(0), half(16));
}

struct Product {
  const char *a, *b;
  bool brain;

  void read(const char *k_block, int row, float *x) const {
    for (int vector = 0; vector < kKBlockDepth / 8; vector++) {
      const u16 *bits = reinterpret_cast<const u16 *>(k_block + place_in_k_block(row, vector));
      for (int e = 0; e < 8; e++) *x++ = widen_bits(brain, bits[e]);
    }
  }

  void run(float *d, int accumulators) const {
    const int i = thread_index() % 128;
    float rows[2][kKBlockDepth], column[kKBlockDepth];
    for (int r = 0; r < 2; r++) read(a, i / 32 * 16 + i % 32 / 4 + 8 * r, rows[r]);
    for (int n = 0; n < accumulators / 2; n++) {
      read(b, n / 2 * 8 + i % 4 * 2 + n % 2, column);
      for (int r = 0; r < 2; r++) {
        float &sum = d[n / 2 * 4 + 2 * r + n % 2];
        for (int k = 0; k < kKBlockDepth; k++) sum += rows[r][k] * column[k];
      }
    }
  }
};

inline std::deque<Product> &started_products() {
  static std::deque<Product> of_thread[1024];
  return of_thread[thread_index()];
}

template <bool IsBF16, int Count>
void multiply(float (&)[Count], const char *a, const char *b) {
  started_products().push_back({a, b, IsBF16});
}

template <int Running, int Count>
void await_products(float (&d)[Count]) {
  for (auto &started = started_products(); started.size() > Running; started.pop_front()) started.front().run(d, Count);
  shuffle_xor(0u, 0);  // a warp waits as one
}

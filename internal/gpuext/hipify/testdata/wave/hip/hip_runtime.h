// Runs one block of a kernel on the host, on waves of WAVE lanes.
//
// Each thread is a fiber. It runs until it ends or reaches a cross-lane operation; when all have,
// the operation completes for the lanes that reached it. The functions are those that HIP 5 has, with its
// meanings: the width defaults to the wave, a source lane is not wrapped, and a ballot has 64 bits.
#pragma once
#include <ucontext.h>

#include <cmath>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier() __ballot(1)

constexpr int warpSize = WAVE;
inline struct { unsigned x; } threadIdx, blockDim;

namespace wave {
struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  bool done = false;
  int offered = 0, held = 0;
  bool active = false;
};
inline std::vector<Thread> threads;
inline ucontext_t scheduler;
inline std::function<void()> kernel;

// Offers a value, waits for the other lanes, and returns the first lane of the caller's wave.
inline const Thread *exchange(int value) {
  Thread &self = threads[threadIdx.x];
  self.offered = value;
  swapcontext(&self.context, &scheduler);
  return &threads[threadIdx.x / WAVE * WAVE];
}

inline void launch(unsigned count, std::function<void()> body) {
  kernel = body, blockDim.x = count;
  threads = std::vector<Thread>((count + WAVE - 1) / WAVE * WAVE);
  for (unsigned i = 0; i < threads.size(); i++) {
    Thread &t = threads[i];
    t.done = i >= count;
    getcontext(&t.context);
    t.context.uc_stack = {t.stack.data(), 0, t.stack.size()};
    t.context.uc_link = &scheduler;
    makecontext(&t.context, [] { kernel(), threads[threadIdx.x].done = true; }, 0);
  }
  for (bool running = true; running;) {
    running = false;
    for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++)
      if (!threads[threadIdx.x].done) swapcontext(&scheduler, &threads[threadIdx.x].context);
    for (Thread &t : threads) running |= t.active = !t.done, t.held = t.active ? t.offered : 0;
  }
}

template <class T> T read(T v, int lane) {
  static_assert(sizeof(T) == sizeof(int));
  int bits;
  __builtin_memcpy(&bits, &v, sizeof v);
  bits = exchange(bits)[lane & (WAVE - 1)].held;
  __builtin_memcpy(&v, &bits, sizeof v);
  return v;
}
}  // namespace wave

inline int atomicAdd(int *sum, int v) { return (*sum += v) - v; }
inline float atomicAdd(float *sum, float v) { return (*sum += v) - v; }
inline unsigned atomicCAS(unsigned *word, unsigned expected, unsigned v) { return *word == expected ? (*word = v, expected) : *word; }
template <class T> T __ldg(const T *p) { return *p; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline unsigned __lane_id() { return threadIdx.x % WAVE; }
inline unsigned __builtin_amdgcn_mbcnt_lo(unsigned mask, unsigned n) { return n + __popc(mask & ((1ull << __lane_id()) - 1)); }
inline unsigned __builtin_amdgcn_mbcnt_hi(unsigned mask, unsigned n) { return n + __popc(mask & ((1ull << __lane_id()) - 1) >> 32); }

inline unsigned long long __ballot(int predicate) {
  const wave::Thread *lanes = wave::exchange(predicate);
  unsigned long long bits = 0;
  for (int i = 0; i < WAVE; i++) bits |= (unsigned long long)(lanes[i].held != 0) << i;
  return bits;
}

template <class T> T __shfl(T v, int lane, int width = warpSize) { return wave::read(v, lane + (__lane_id() & ~(width - 1))); }

template <class T> T __shfl_up(T v, unsigned delta, int width = warpSize) {
  int self = __lane_id(), from = self - delta;
  return wave::read(v, from < (self & ~(width - 1)) ? self : from);
}

template <class T> T __shfl_down(T v, unsigned delta, int width = warpSize) {
  int self = __lane_id();
  return wave::read(v, (int)((self & (width - 1)) + delta) >= width ? self : self + delta);
}

template <class T> T __shfl_xor(T v, int bits, int width = warpSize) {
  int self = __lane_id(), from = self ^ bits;
  return wave::read(v, from >= ((self + width) & ~(width - 1)) ? self : from);
}

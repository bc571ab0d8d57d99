// Reductions and scans over a block's threads, each in a fixed order.
#pragma once
#include "portable.cuh"

namespace rnnt {

// Combines a value from each thread, and gives all the result.
template <int Threads, class T, class Combine>
DEVICE T block_reduce(T value, Combine combine) {
  SHARED T values[Threads];
  const int i = thread_index();
  barrier_shared();  // an earlier use may still be reading its result
  values[i] = value;
  for (int half = Threads / 2; half > 0; half /= 2) {
    barrier_shared();
    if (i < half) values[i] = combine(values[i], values[i + half]);
  }
  barrier_shared();
  return values[0];
}

// Returns `running` plus the values of the earlier threads, and adds those of all threads to `running`.
template <int Threads>
DEVICE int block_scan(int value, int &running) {
  constexpr int kGroup = 16;
  SHARED int values[Threads], groups[Threads / kGroup];
  const int i = thread_index(), group = i / kGroup;
  barrier_shared();
  values[i] = value;
  barrier_shared();
  int before = 0;
#pragma unroll 4  // more masks at once would spill AMD's scalar registers
  for (int k = 0; k < kGroup; k++) before += k < i % kGroup ? values[group * kGroup + k] : 0;
  if (i % kGroup == kGroup - 1) groups[group] = before + value;
  barrier_shared();
  before += running;
#pragma unroll 4
  for (int g = 0; g < Threads / kGroup; g++) {
    before += g < group ? groups[g] : 0;
    running += groups[g];
  }
  return before;
}

}  // namespace rnnt

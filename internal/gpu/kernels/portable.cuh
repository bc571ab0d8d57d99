// Every difference between NVIDIA, AMD and the stand-in driver's host build.
// Grids and blocks have one dimension. A kernel that needs their sizes has them in its arguments.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The unit of wide loads and stores.
struct alignas(16) Vec {
  u32 word[4];
};

// Each platform defines:
//   KERNEL(name, Args, threads, blocks)
//                          an entry point that takes `Problem p` and `Args a`, for blocks of at most that many
//                          threads. `blocks` of them should fit an SM: left to itself, ptxas saves registers by
//                          issuing a thread's loads one at a time.
//   dynamic_shared()       the shared memory that the launch asked for, aligned to 16 bytes
//   barrier()              orders shared and global memory within the block
//   barrier_shared()       orders shared memory alone, so that prefetches stay in flight
//   shuffle_xor(v, mask)   v of lane (this ^ mask); the whole wave takes part
//   load_once(p)           a read of memory that no thread of the launch writes, issued where it stands
//   keep_in_registers(p, n)
//                          for an address in global memory and a number, which nvcc would compute again at each use
//   keep_in_one_register(n)
//                          for a loop's counter, of which nvcc would keep a copy for each offset that is added to it
//   min_number, max_number the other argument if one is NaN
//   min_or_nan, max_or_nan NaN if the first argument is NaN
//   fast_*                 the hardware's approximations, good to about 2^-22

#if defined(__HIP__)

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define KERNEL(name, Args, threads, blocks) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void name(const Problem p, const Args a)

extern SHARED Vec launch_shared[];
DEVICE void *dynamic_shared() { return launch_shared; }
DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE void barrier_shared() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}
// The instruction takes a byte address, and wraps it at the wave's width.
DEVICE u32 shuffle_xor(u32 v, int mask) { return __builtin_amdgcn_ds_bpermute((thread_index() ^ mask) * 4, v); }
DEVICE Vec load_once(const Vec *p) { return *p; }
DEVICE void keep_in_registers(const double *&, u32 &) {}
DEVICE void keep_in_one_register(u32 &) {}
DEVICE float min_number(float x, float y) { return __builtin_fminf(x, y); }
DEVICE float max_number(float x, float y) { return __builtin_fmaxf(x, y); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

#elif defined(__CUDACC__)

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__
#define SHARED __shared__
// An SM of sm_75 holds only 1024 threads.
constexpr int blocks_that_fit(int threads, int blocks) {
  return __CUDA_ARCH__ == 750 && threads * blocks > 1024 ? 1024 / threads : blocks;
}
#define KERNEL(name, Args, threads, blocks)                                               \
  extern "C" __global__ void __launch_bounds__(threads, blocks_that_fit(threads, blocks)) \
      name(const __grid_constant__ Problem p, const __grid_constant__ Args a)
#define PORTABLE_HAS_CONVERSIONS

extern SHARED Vec launch_shared[];
DEVICE void *dynamic_shared() { return launch_shared; }
DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void barrier_shared() { __syncthreads(); }
DEVICE u32 shuffle_xor(u32 v, int mask) { return __shfl_xor_sync(0xffffffff, v, mask); }
DEVICE Vec load_once(const Vec *p) {
  Vec v;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(p));
  return v;
}
DEVICE void keep_in_registers(const double *&p, u32 &n) {
  asm("" : "+l"(p), "+r"(n));
  __builtin_assume(__isGlobal(p));
}
DEVICE void keep_in_one_register(u32 &n) { asm("" : "+r"(n)); }
DEVICE float min_number(float x, float y) { return fminf(x, y); }
DEVICE float max_number(float x, float y) { return fmaxf(x, y); }
#if __CUDA_ARCH__ >= 800
#define PORTABLE_HAS_MIN_OR_NAN
DEVICE float min_or_nan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float half_to_float(u16 bits) { return __half2float(__ushort_as_half(bits)); }
DEVICE u32 pack_halves(float low, float high) {
  __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<u32 &>(pair);
}
DEVICE u32 pack_bfloats(float low, float high) {
  __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<u32 &>(pair);
}

#else  // The stand-in driver defines KERNEL, the indices, dynamic_shared(), barrier() and shuffle_xor().

#define DEVICE inline
#define SHARED static

DEVICE void barrier_shared() { barrier(); }
DEVICE Vec load_once(const Vec *p) { return *p; }
DEVICE void keep_in_registers(const double *&, u32 &) {}
DEVICE void keep_in_one_register(u32 &) {}
DEVICE float min_number(float x, float y) { return x < y || y != y ? x : y; }
DEVICE float max_number(float x, float y) { return x > y || y != y ? x : y; }
DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return 1 / x; }

#endif

template <class To, class From>
DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From), "a cast keeps the size");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

#ifndef PORTABLE_HAS_MIN_OR_NAN
DEVICE float min_or_nan(float x, float y) { return x > y ? y : x; }
DEVICE float max_or_nan(float x, float y) { return x < y ? y : x; }
#endif

#ifndef PORTABLE_HAS_CONVERSIONS
DEVICE float half_to_float(u16 bits) { return bits_as<_Float16>(bits); }
DEVICE u32 pack_halves(float low, float high) {
  return bits_as<u16>(_Float16(low)) | u32(bits_as<u16>(_Float16(high))) << 16;
}
DEVICE u32 round_to_bfloat(float x) {
  u32 bits = bits_as<u32>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE u32 pack_bfloats(float low, float high) { return round_to_bfloat(low) | round_to_bfloat(high) << 16; }
#endif

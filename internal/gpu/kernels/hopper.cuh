// The instructions that only sm_90a has: warpgroup products, bulk copies, and the barriers that go with them.
// The stand-in driver imitates them. RNNT_HOPPER says that they are there.
//
//   warp_index()             in a form that the compiler knows to be the same for the whole warp
//   prepare(b, n)            sets up a barrier whose phases each take n arrivals
//   arrive(b)
//   wait(b, parity)          until the phase of that parity is over. At first, parity 1 passes.
//   copy_async(to, from, bytes, b)
//                            from global to shared memory; it counts as an arrival once it is done
//   publish_shared()         lets copies and products see what this thread has written to shared memory
//   multiply<IsBF16>(d, a, b) starts d += A B' for a K-block of 64 rows and one of N rows, in bfloat16 or
//                            float16. A warpgroup of 128 threads calls it together. Of each 8 columns, thread i gets
//                            2 (i % 4) and the next, first in row 16 (i / 32) + i % 32 / 4 and then 8 rows further.
//   await_products<n>(d)     until at most the latest n calls are still running
//   set_registers<n>()       gives each thread of a warpgroup n registers, in place of the 168 that it starts with
//   store_streaming(p, v)    a store that is first to leave the cache. With plain ones, half lines take twice as long.
//   load_ahead(p)            load_once, which also brings the 256 bytes around p into the L2 cache
//   add_relu<IsBF16>(x, y)    max(x + y, 0) for pairs of 16-bit numbers, rounded once. NaN gets through.
#pragma once
#include "portable.cuh"

// A K-block is kKBlockDepth 16-bit entries of some rows. This is the byte at which a row's vector lies in it:
// each row's four are shuffled, so that the same vector of 8 rows fills the banks of shared memory.
constexpr int kKBlockDepth = 32, kKBlockRowBytes = 2 * kKBlockDepth;
DEVICE int place_in_k_block(u32 row, u32 vector) {
  return row * kKBlockRowBytes + (vector ^ row / 2 % 4) * sizeof(Vec);
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define RNNT_HOPPER

struct AsyncBarrier {
  u64 state;
};

DEVICE u32 shared_address(const void *p) { return u32(__cvta_generic_to_shared(p)); }
DEVICE int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }
DEVICE void prepare(AsyncBarrier &b, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&b)), "r"(arrivals) : "memory");
}
DEVICE void arrive(AsyncBarrier &b) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&b)) : "memory");
}
DEVICE void wait(AsyncBarrier &b, int parity) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again; }" ::"r"(shared_address(&b)),
      "r"(parity)
      : "memory");
}
DEVICE void copy_async(void *to, const void *from, int bytes, AsyncBarrier &b) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&b))
      : "memory");
}
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_streaming(void *p, const Vec &v) {
  __stcs(static_cast<uint4 *>(p), make_uint4(v.word[0], v.word[1], v.word[2], v.word[3]));
}

DEVICE Vec load_ahead(const Vec *p) {
  Vec v;
  asm volatile("ld.global.nc.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(p));
  return v;
}

template <bool IsBF16>
DEVICE u32 add_relu(u32 x, u32 y) {
  if constexpr (IsBF16) asm("fma.rn.relu.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(0x3f803f80), "r"(y));
  else asm("fma.rn.relu.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(0x3c003c00), "r"(y));
  return x;
}

template <int Registers>
DEVICE void set_registers() {
  if constexpr (Registers > 168) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Describes 16 entries of a K-block's rows: the "64-byte swizzle", the stride of 8 rows, and the address.
// The shuffle goes by the address, so a K-block must start at a multiple of 512 bytes.
DEVICE u64 describe(const void *k_block, int vector) {
  return u64(2) << 62 | u64(8 * kKBlockRowBytes / sizeof(Vec)) << 32 |
         (1 << 16 | (shared_address(k_block) / 16 + vector));
}

// clang-format off
#define SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_96 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA(shape, type, names, factors, ...) \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" names "}, " factors ", 1, 1, 1, 0, 0;" \
               : __VA_ARGS__ : "l"(describe(a, vector)), "l"(describe(b, vector)))
#define WGMMA_64(type) WGMMA("m64n64k16", type, FIRST_32, "%32, %33", SUMS_32(0))
#define WGMMA_256(type) WGMMA("m64n256k16", type, FIRST_32 ", " NEXT_96, "%128, %129", \
                              SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96))
// clang-format on

template <bool IsBF16, int Count>
DEVICE void multiply(float (&d)[Count], const void *a, const void *b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int vector = 0; vector < kKBlockDepth / 8; vector += 2) {
    if constexpr (Count == 32 && IsBF16) WGMMA_64("bf16");
    else if constexpr (Count == 32) WGMMA_64("f16");
    else if constexpr (IsBF16) WGMMA_256("bf16");
    else WGMMA_256("f16");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Running, int Count>
DEVICE void await_products(float (&d)[Count]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  if constexpr (Running == 0) {  // keeps the compiler from reading the accumulators earlier
#pragma unroll
    for (int i = 0; i < Count; i++) asm volatile("" : "+f"(d[i])::"memory");
  }
}

#elif !defined(__HIP__) && !defined(__CUDACC__)
#define RNNT_HOPPER
#include "imitated_hopper.h"
#endif

// What the warps of fused.cuh share: the arguments, the order of their work, and the rings in shared memory.
#pragma once
#include "hidden.cuh"
#include "hopper.cuh"
#include "tile_gradient.cuh"

#ifdef RNNT_HOPPER
namespace rnnt {

constexpr int kFusedThreads = 384, kFusedRows = 128, kMultiplyingWarps = 8, kActivationWarps = 3;
constexpr int kStageBytes = kWidePanel * kKBlockRowBytes, kActivationBlockBytes = kFusedRows * kKBlockRowBytes;
constexpr int kMaxStages = 8, kMaxKBlocks = 24;

struct FusedArgs {
  const int *cells;
  const void *panels;  // the weight
  float *kept_logits;
  // Forward writes (rows, parts) normalizers.
  Normalizer<float> *normalizers;
  // Backward reads the rows' scales, and writes the tile: its activations, and the multiples of the softmax.
  const TileRow<float> *tile_rows;
  void *activations, *gradient;
  ListEnd list_end;
  int rows;
  int parts;  // few rows cannot fill the GPU, so their panels are shared out; 0 leaves that to the kernel
  int blocks, stages;
};

struct alignas(512) FusedBarriers {
  AsyncBarrier stage_full[kMaxStages], stage_free[kMaxStages], block_full[kMaxKBlocks], block_free[kMaxKBlocks];
};

// A place in the ring of stages.
struct WeightStage {
  int index = 0, parity = 0;
  DEVICE void advance(int stages) {
    index = index + 1 == stages ? 0 : index + 1;
    parity ^= index == 0;
  }
};

// The size of a launch's work.
struct FusedSize {
  int rows, row_blocks, parts, wide, all_panels;

  DEVICE FusedSize(const Problem &p, const FusedArgs &a) : rows(a.list_end.limit(a.rows)), parts(a.parts) {
    // Backward fills the whole tile, since the GEMMs that follow read it all.
    row_blocks = u32((a.gradient ? a.rows : max(rows, 0)) + kFusedRows - 1) / kFusedRows;
    wide = u32(p.joiner.vocab_pitch) / kWidePanel;
    all_panels = wide + u32(p.joiner.vocab_pitch) % kWidePanel / kNarrowPanel;
    if (parts == 0) parts = min(max(a.blocks / max(row_blocks, 1), 1), all_panels);
  }
};

// What a block does at a time: kFusedRows rows, and one part of the panels.
struct FusedJob : FusedSize {
  int first_row, part, first_panel, panels;

  DEVICE FusedJob(const FusedSize &size, u32 job)
      : FusedSize(size), first_row(job / parts * kFusedRows), part(job % parts) {
    first_panel = u32(part * all_panels) / parts;
    panels = u32((part + 1) * all_panels) / parts - first_panel;
  }

  // The first token of the i-th panel to do. Narrow ones come in between, since
  // the next activations are made during a job's last panel and the next job's first.
  DEVICE int first_token(int i) const {
    i += max(min(wide - first_panel, panels) - 1, 0);
    const int panel = first_panel + (i < panels ? i : i - panels);
    return panel < wide ? panel * kWidePanel : wide * kWidePanel + (panel - wide) * kNarrowPanel;
  }
  DEVICE bool is_wide(int token) const { return token < wide * kWidePanel; }
};

// Calls f(job, parity) for each of this block's.
template <class F>
DEVICE void each_job(const Problem &p, const FusedArgs &a, F f) {
  const FusedSize size(p, a);
  const int jobs = size.row_blocks * size.parts;
#pragma unroll 1
  for (int job = block_index(), parity = 0; job < jobs; job += a.blocks, parity ^= 1) f(FusedJob(size, job), parity);
}

DEVICE char *activation_block(int k_block) {
  return static_cast<char *>(dynamic_shared()) + k_block * kActivationBlockBytes;
}
DEVICE char *stage_start(const Problem &p, WeightStage s) {
  return activation_block(u32(p.joiner.hidden_pitch) / kKBlockDepth) + s.index * kStageBytes;
}

}  // namespace rnnt
#endif

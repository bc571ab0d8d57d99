// The warps of fused.cuh that fill shared memory: with the weight, and with the hidden activations.
#pragma once
#include "fused_jobs.cuh"

#ifdef RNNT_HOPPER
namespace rnnt {

DEVICE void copy_panels(const Problem &p, const FusedArgs &a, FusedBarriers &barriers) {
  WeightStage stage;
  each_job(p, a, [&](const FusedJob &job, int) {
#pragma unroll 1
    for (int i = 0; i < job.panels; i++) {
      const int token = job.first_token(i), row_bytes = 2 * p.joiner.hidden_pitch;
      const char *from = static_cast<const char *>(a.panels) + i64(token) * row_bytes;
#pragma unroll 1
      for (int left = (job.is_wide(token) ? kWidePanel : kNarrowPanel) * row_bytes; left > 0; left -= kStageBytes) {
        wait(barriers.stage_free[stage.index], stage.parity ^ 1);
        copy_async(stage_start(p, stage), from, min(left, +kStageBytes), barriers.stage_full[stage.index]);
        from += kStageBytes;
        stage.advance(a.stages);
      }
    }
  });
}

// A thread makes one vector of up to six rows of each K-block, while the next K-block's inputs are on their way. With
// one warp to a scheduler, nothing hides a branch or a slow instruction: so plain ReLU has a loop of its own.
template <class E, bool Backward, bool PlainRelu>
DEVICE void make_activations(const Problem &p, const FusedArgs &a, FusedBarriers &barriers) {
  constexpr int kStep = 8 * kActivationWarps, kRows = (kFusedRows + kStep - 1) / kStep, kVectors = kKBlockDepth / E::N;
  const Joiner &j = p.joiner;
  const u32 i = thread_index(), vector = i % kVectors, own_row = i / kVectors - kMultiplyingWarps * 8;
  const u32 pitch = u32(j.hidden_pitch) / E::N, k_blocks = pitch / kVectors;
  const DropoutRows dropout_row(p);
  each_job(p, a, [&](const FusedJob &job, int parity) {
    const int first = job.first_row + own_row;
    u32 frames[kRows] = {}, columns[kRows] = {}, dropout_rows[kRows];  // the first two as places in the inputs
#pragma unroll
    for (int k = 0; k < kRows; k++) {
      const ListedCell cell = ListedCell::read(p, a.cells, min(first + kStep * k, job.rows - 1));
      frames[k] = cell.frame * pitch + vector;
      columns[k] = cell.column(p) * pitch + vector;
      dropout_rows[k] = dropout_row(cell.index(p));
    }
    Vec encoder[kRows], predictor[kRows];
    const auto fetch = [&](u32 k_block) {
#pragma unroll
      for (int k = 0; k < kRows; k++) {
        encoder[k] = load_ahead(static_cast<const Vec *>(j.encoder) + (frames[k] + k_block * kVectors));
        predictor[k] = load_ahead(static_cast<const Vec *>(j.predictor) + (columns[k] + k_block * kVectors));
      }
    };
    fetch(0);
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; k_block++) {
      Vec activations[kRows];
      float y[kRows * E::N];
#pragma unroll
      for (int n = 0; n < kRows * E::N; n++) {
        const int k = n / E::N, e = n % E::N;
        if (PlainRelu)
          activations[k].word[e / 2] = add_relu<E::kIsBF16>(encoder[k].word[e / 2], predictor[k].word[e / 2]);
        else y[n] = E::get(encoder[k], e) + E::get(predictor[k], e);
      }
      fetch(min(k_block + 1, k_blocks - 1));
      if constexpr (!PlainRelu) {
        activate<kValue>(j, y);
        drop<kRows, E::N>(j, dropout_rows, k_block * kKBlockDepth + vector * E::N, y);
#pragma unroll
        for (int n = 0; n < kRows * 4; n++) activations[n / 4].word[n % 4] = E::word(y, n);
      }

      wait(barriers.block_free[k_block], parity ^ 1);
      char *out = activation_block(k_block) + place_in_k_block(own_row, vector);
#pragma unroll
      for (int k = 0; k < kRows; k++)
        if (k < kRows - 1 || own_row + kStep * k < kFusedRows)
          *reinterpret_cast<Vec *>(out + place_in_k_block(kStep * k, 0)) = activations[k];
      publish_shared();
      arrive(barriers.block_full[k_block]);
      if (!Backward || job.part > 0) continue;
      Vec *in_tile = static_cast<Vec *>(a.activations) + (i64(first) * pitch + k_block * kVectors + vector);
#pragma unroll
      for (int k = 0; k < kRows; k++)
        if (k < kRows - 1 || own_row + kStep * k < kFusedRows)
          store_streaming(in_tile + kStep * k * pitch, first + kStep * k < job.rows ? activations[k] : Vec{});
    }
  });
}

}  // namespace rnnt
#endif

// The warps of fused.cuh that fill shared memory: with the weight, and with the hidden units.
#pragma once
#include "fused_jobs.cuh"

#ifdef RNNT_HOPPER
namespace rnnt {

DEVICE void copy_panels(const Problem &p, const FusedArgs &a, FusedBarriers &barriers) {
  Stage stage;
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

// A thread makes one vector of up to six rows of each slice, while the next slice's inputs are on their way. With one
// warp to a scheduler, nothing hides a branch or a slow instruction: so plain ReLU has a loop of its own.
template <class E, bool Backward, bool PlainRelu>
DEVICE void make_units(const Problem &p, const FusedArgs &a, FusedBarriers &barriers) {
  constexpr int kStep = 8 * kUnitWarps, kRows = (kFusedRows + kStep - 1) / kStep, kVectors = kSlice / E::N;
  const Joiner &j = p.joiner;
  const u32 i = thread_index(), vector = i % kVectors, own_row = i / kVectors - kMultiplyingWarps * 8;
  const u32 pitch = u32(j.hidden_pitch) / E::N, slices = pitch / kVectors;
  each_job(p, a, [&](const FusedJob &job, int parity) {
    const int first = job.first_row + own_row;
    u32 frames[kRows] = {}, columns[kRows] = {}, dropout_rows[kRows];  // the first two as places in the inputs
#pragma unroll
    for (int k = 0; k < kRows; k++) {
      const u32 cell = a.cells[min(first + kStep * k, job.rows - 1)], frame = cell / p.columns;
      frames[k] = frame * pitch + vector;
      columns[k] = (frame / p.frames * p.columns + cell - frame * p.columns) * pitch + vector;
      dropout_rows[k] = dropout_row(j, cell);
    }
    Vec encoder[kRows], predictor[kRows];
    const auto fetch = [&](u32 slice) {
#pragma unroll
      for (int k = 0; k < kRows; k++) {
        encoder[k] = load_ahead(static_cast<const Vec *>(j.encoder) + (frames[k] + slice * kVectors));
        predictor[k] = load_ahead(static_cast<const Vec *>(j.predictor) + (columns[k] + slice * kVectors));
      }
    };
    fetch(0);
#pragma unroll 1
    for (u32 slice = 0; slice < slices; slice++) {
      Vec units[kRows];
      float y[kRows * E::N];
#pragma unroll
      for (int n = 0; n < kRows * E::N; n++) {
        const int k = n / E::N, e = n % E::N;
        if (PlainRelu) units[k].word[e / 2] = add_relu<E::kIsBrain>(encoder[k].word[e / 2], predictor[k].word[e / 2]);
        else y[n] = E::get(encoder[k], e) + E::get(predictor[k], e);
      }
      fetch(min(slice + 1, slices - 1));
      if constexpr (!PlainRelu) {
        activate<kValue>(j, y);
        drop<kRows, E::N>(j, dropout_rows, slice * kSlice + vector * E::N, y);
#pragma unroll
        for (int n = 0; n < kRows * 4; n++) units[n / 4].word[n % 4] = E::word(y, n);
      }

      wait(barriers.slice_free[slice], parity ^ 1);
      char *out = unit_slice(slice) + place_in_slice(own_row, vector);
#pragma unroll
      for (int k = 0; k < kRows; k++)
        if (k < kRows - 1 || own_row + kStep * k < kFusedRows)
          *reinterpret_cast<Vec *>(out + place_in_slice(kStep * k, 0)) = units[k];
      publish_shared();
      arrive(barriers.slice_full[slice]);
      if (!Backward || job.part > 0) continue;
      Vec *in_tile = static_cast<Vec *>(a.units) + (i64(first) * pitch + slice * kVectors + vector);
#pragma unroll
      for (int k = 0; k < kRows; k++)
        if (k < kRows - 1 || own_row + kStep * k < kFusedRows)
          store_streaming(in_tile + kStep * k * pitch, first + kStep * k < job.rows ? units[k] : Vec{});
    }
  });
}

}  // namespace rnnt
#endif

// A 16-bit joiner in one kernel, on sm_90. A block makes the hidden activations of 128 cells in shared memory,
// multiplies them by the weight a panel of tokens at a time, and takes each panel's logits straight from its registers:
// in forward to the rows' normalizers, and in backward to their gradient. So logits are never stored, nor rounded.
//
// A block's warps run apart, joined by barriers on two rings in shared memory:
//
//   one thread copies the weight ------> stages ----+
//                                                    +--> two warpgroups multiply, 64 rows each
//   three warps make the activations --> K-blocks --+
//
// A K-block is a stretch of hidden units, the dimension that the product sums over. The activations stay for all
// panels. The last panel frees their K-blocks one by one, so that the next rows' are made meanwhile.
#pragma once
#include "fused_factors.cuh"

#ifdef RNNT_HOPPER
namespace rnnt {

// What sets a run of 8 tokens apart: a bit for each that is not in the softmax, and above those its place if it is
// kept.
DEVICE u32 run_marks(const Problem &p, int token) {
  const u32 beyond = 0xff << min(max(p.tokens - token, 0), 8) & 0xff, blank = p.blank - token;
  return beyond | (p.hat && blank < 8 ? 1 << blank : 0) | KeptLogits(p, nullptr).place(u32(token) / 8) << 8;
}

// One of the two rows that a thread shares with three others. Of each 32 tokens it takes a run of 8.
// Rows beyond the list repeat its last, in buffers that have room for them.
template <class E, bool Backward>
struct FusedRow {
  int label;  // less this thread's place in a group of 32
  Normalizer<float> normalizer;
  RowScale<float> scale;
  float *kept;
  u16 *gradient;

  DEVICE FusedRow(const Problem &p, const FusedArgs &a, int rows, int row) {
    if constexpr (Backward) {
      const TileRow<float> own = a.tile_rows[row];
      scale = {own.scale != 0 ? own.max : float(infinity()), own.scale, own.upstream};
      label = own.label;
    } else {
      label = p.labels[ListedCell::read(p, a.cells, min(row, rows - 1)).column(p)];
      normalizer = Normalizer<float>::empty();
    }
    const int own_tokens = u32(thread_index()) % 4 * E::N;
    label = (label & -E::N) - own_tokens;
    kept = KeptLogits(p, a.kept_logits).row(row);
    if constexpr (Backward) gradient = static_cast<u16 *>(a.gradient) + i64(row) * p.joiner.vocab_pitch + own_tokens;
  }

  DEVICE void take(int group, float (&x)[E::N], float clamp) {
    if constexpr (Backward) {
      each(x, [&](float logit) { return scale(logit, clamp); });
      store_streaming(gradient + group, pack<E>(x));
    } else {
      normalizer.add(x);
    }
  }
};

// Hands a panel's products to a thread's two rows. Each lane has fetched the biases of one run, and passes them on.
template <class E, class Row, int Count>
DEVICE void take_panel(const Problem &p, int token, float (&accumulators)[Count], const Vec &biases, Row (&rows)[2],
                       float clamp) {
  constexpr int kGroups = Count / (2 * E::N);
  const int lane = u32(thread_index()) % 32, end = token + 32 * kGroups;
  const auto at = [&](int g, int r, int e) -> float & {
    return accumulators[2 * E::N * g + e / 2 * 4 + 2 * r + e % 2];
  };
  const auto from_owner = [&](u32 value, int g) { return shuffle_xor(value, (lane & ~3) ^ 4 * g); };
  const auto keep = [&](int g, int r, int place) {
    struct alignas(8) Pair {
      float of[2];
    };
#pragma unroll
    for (int e = 0; e < E::N; e += 2)
      *reinterpret_cast<Pair *>(rows[r].kept + place + e) = {{at(g, r, e), at(g, r, e + 1)}};
  };

#pragma unroll
  for (int i = 0; i < 2 * kGroups; i++)
    if (rows[i % 2].label - token == 32 * (i / 2)) keep(i / 2, i % 2, 0);
  if (end > p.tokens || (token <= p.blank && end > p.blank - p.big_blanks)) {
    const u32 own_marks = run_marks(p, token + lane * E::N);
#pragma unroll
    for (int g = 0; g < kGroups; g++) {
      const u32 marks = from_owner(own_marks, g);
      if (!marks) continue;
#pragma unroll
      for (int r = 0; r < 2; r++) {
        if (marks >> 8) keep(g, r, marks >> 8);
#pragma unroll
        for (int e = 0; e < E::N; e++) at(g, r, e) = marks >> e & 1 ? -float(infinity()) : at(g, r, e);
      }
    }
  }

#pragma unroll
  for (int g = 0; g < kGroups; g++) {
    Vec bias;
#pragma unroll
    for (int i = 0; i < 4; i++) bias.word[i] = from_owner(biases.word[i], g);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float x[E::N];
#pragma unroll
      for (int e = 0; e < E::N; e++) x[e] = at(g, r, e) + E::get(bias, e);
      rows[r].take(token + 32 * g, x, clamp);
    }
  }
}

// Where a job's panel stands, for the ring of activations.
struct PanelTurn {
  int token, parity, warpgroup;
  bool is_first, is_last;
};

// Computes a panel's products, and calls take(accumulators, biases). One product runs while the next is started.
template <int Width, class E, class Take>
DEVICE void multiply_panel(const Problem &p, const FusedArgs &a, FusedBarriers &barriers, WeightStage &stage,
                           PanelTurn turn, Take take) {
  constexpr int kKBlocksInStage = kWidePanel / Width;
  const int k_blocks = u32(p.joiner.hidden_pitch) / kKBlockDepth, own_rows = place_in_k_block(turn.warpgroup * 64, 0);
  const int lane = u32(thread_index()) % 32, own_token = turn.token + lane * E::N % Width;
  const Vec biases = load_once(reinterpret_cast<const Vec *>(static_cast<const u16 *>(p.joiner.bias) + own_token));

  int finished_stage = -1;  // by the latest product
  const auto release = [&](int k_block) {
    if (lane > 0) return;
    if (finished_stage >= 0) arrive(barriers.stage_free[finished_stage]);
    if (turn.is_last && k_block >= 0) arrive(barriers.block_free[k_block]);
  };
  float accumulators[Width / 2] = {};
  await_products<0>(accumulators);  // for the compiler, which must have zeroed them before the first product
  int k_block = 0;
#pragma unroll 1
  do {
    const int in_stage = u32(k_block) % kKBlocksInStage;
    if (in_stage == 0) wait(barriers.stage_full[stage.index], stage.parity);
    if (turn.is_first) wait(barriers.block_full[k_block], turn.parity);
    multiply<E::kIsBF16>(accumulators, activation_block(k_block) + own_rows,
                         stage_start(p, stage) + in_stage * Width * kKBlockRowBytes);
    await_products<1>(accumulators);
    release(k_block - 1);
    finished_stage = in_stage == kKBlocksInStage - 1 || k_block == k_blocks - 1 ? stage.index : -1;
    if (finished_stage >= 0) stage.advance(a.stages);
  } while (++k_block < k_blocks);
  await_products<0>(accumulators);
  release(k_blocks - 1);
  take(accumulators, biases);
}

template <class E, bool Backward>
DEVICE void multiply_panels(const Problem &p, const FusedArgs &a, FusedBarriers &barriers, int warp) {
  const u32 lane = u32(thread_index()) % 32;
  // A finite limit turns NaN into a number, so that a padding row's gradient is 0 whatever its logits are.
  const float clamp = float(min(p.clamp, kFloatMax));
  WeightStage stage;
  each_job(p, a, [&](const FusedJob &job, int parity) {
    const int first = job.first_row + warp * 16 + lane / 4;
    FusedRow<E, Backward> rows[2] = {{p, a, job.rows, first}, {p, a, job.rows, first + 8}};
#pragma unroll 1
    for (int k = 0; k < job.panels; k++) {
      const PanelTurn turn = {job.first_token(k), parity, warp / 4, k == 0, k == job.panels - 1};
      const auto take = [&](auto &accumulators, const Vec &biases) {
        take_panel<E>(p, turn.token, accumulators, biases, rows, clamp);
      };
      if (job.is_wide(turn.token)) multiply_panel<kWidePanel, E>(p, a, barriers, stage, turn, take);
      else multiply_panel<kNarrowPanel, E>(p, a, barriers, stage, turn, take);
    }
    if constexpr (!Backward) {
#pragma unroll
      for (int r = 0; r < 2; r++) {
        rows[r].normalizer.join(4);
        if (lane % 4 == 0) a.normalizers[i64(first + 8 * r) * job.parts + job.part] = rows[r].normalizer;
      }
    }
  });
}

// Each block stays on its SM for all its jobs.
template <class E, bool Backward>
DEVICE void fused(const Problem &p, const FusedArgs &a) {
  SHARED FusedBarriers barriers;
  const int i = thread_index(), warp = warp_index();
  if (i < kMaxStages) {
    prepare(barriers.stage_full[i], 1);
    prepare(barriers.stage_free[i], kMultiplyingWarps);
  }
  if (i < kMaxKBlocks) {
    prepare(barriers.block_full[i], 32 * kActivationWarps);
    prepare(barriers.block_free[i], kMultiplyingWarps);
  }
  publish_shared();
  barrier_shared();

  if (warp < kMultiplyingWarps) {
    set_registers<176>();
    multiply_panels<E, Backward>(p, a, barriers, warp);
  } else {
    set_registers<152>();
    if (warp == kMultiplyingWarps + kActivationWarps) {
      if (i % 32 == 0) copy_panels(p, a, barriers);
    } else if (p.joiner.activation == kRelu && !p.joiner.has_dropout) {
      make_activations<E, Backward, true>(p, a, barriers);
    } else {
      make_activations<E, Backward, false>(p, a, barriers);
    }
  }
}

// The rest of pass 1, with a thread for each row. If the kernel chose the parts, a.blocks blocks take the rows in
// turns.
DEVICE void score_fused(const Problem &p, const FusedArgs &a) {
  const FusedSize size(p, a);
  const KeptLogits kept(p, a.kept_logits);
#pragma unroll 1
  for (i64 r = block_index() * kThreads + thread_index(); r < size.rows;
       r += a.parts ? size.rows : a.blocks * kThreads) {
    const Cell c = ListedCell::read(p, a.cells, r).cell(p);
    const auto logit = [&](int v) { return p.dtype == kF16 ? kept.logit<F16>(p, r, v) : kept.logit<BF16>(p, r, v); };
    Row<float> row = {a.normalizers[r * size.parts], logit(p.blank), logit(c.label(p))};
#pragma unroll 4
    for (int part = 1; part < size.parts; part++) row.tokens.join(a.normalizers[r * size.parts + part]);
    if (p.in_sections()) keep_row_summary(p, c, a.list_end.first + r, row);
    else keep_row(p, c, row.tokens, score_arcs(p, c, row, logit));
  }
}

}  // namespace rnnt
#endif

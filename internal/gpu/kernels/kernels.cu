// The entry points, for NVIDIA, AMD and the stand-in driver alike. ../kernels.go describes their launches.
#include "bounds.cuh"
#include "decode.cuh"
#include "divergence.cuh"
#include "fold.cuh"
#include "fused.cuh"
#include "gemm.cuh"
#include "given.cuh"
#include "lattice.cuh"
#include "probe.cuh"
#include "prune.cuh"
#include "refine.cuh"
#include "sections.cuh"
#include "tile_gradient.cuh"

namespace rnnt {

struct NoArgs {
  int unused;
};

// clang-format off
KERNEL(rnnt_check,             CheckArgs,          kCheckThreads,     1) { check(p, a); }
KERNEL(rnnt_finish,            FinishArgs,         kUtteranceThreads, 1) { finish(p, a); }
KERNEL(rnnt_constrain,         NoArgs,             kThreads,          1) { constrain(p); }
KERNEL(rnnt_clear_scores,      NoArgs,             kThreads,          1) { clear_scores(p); }
KERNEL(rnnt_lattice_2,         LatticeArgs,        1024,              1) { lattice_in_ring<2, 4>(p, a); }
KERNEL(rnnt_lattice_5,         LatticeArgs,        512,               1) { lattice_in_ring<5, 2>(p, a); }
KERNEL(rnnt_lattice_9,         LatticeArgs,        384,               1) { lattice_in_ring<9, 2>(p, a); }
KERNEL(rnnt_lattice_float,     LatticeArgs,        1024,              1) { lattice<AllPaths<float>>(p, a); }
KERNEL(rnnt_lattice_double,    LatticeArgs,        1024,              1) { lattice<AllPaths<double>>(p, a); }
KERNEL(rnnt_viterbi,           LatticeArgs,        1024,              1) { lattice<Viterbi>(p, a); }
KERNEL(rnnt_trace,             TraceArgs,          kUtteranceThreads, 1) { trace(p, a); }
KERNEL(rnnt_remove_bounds,     RemoveBoundsArgs,   kThreads,          1) { remove_bounds(p, a); }
KERNEL(rnnt_posteriors_float,  PosteriorsArgs,     kThreads,          1) { posteriors<float>(p, a); }
KERNEL(rnnt_posteriors_double, PosteriorsArgs,     kThreads,          1) { posteriors<double>(p, a); }
KERNEL(rnnt_starts_float,      PruneArgs,          kThreads,          1) { best_starts<float>(p, a); }
KERNEL(rnnt_starts_double,     PruneArgs,          kThreads,          1) { best_starts<double>(p, a); }
KERNEL(rnnt_connect_ranges,    PruneArgs,          kThreads,          1) { connect_ranges(p, a); }
KERNEL(rnnt_bounds_0,          BoundsArgs,         kBoundsThreads,    4) { bounds<float, 8, 0, false>(p, a); }
KERNEL(rnnt_bounds_5,          BoundsArgs,         kBoundsThreads,    4) { bounds<float, 8, 5, false>(p, a); }
KERNEL(rnnt_bounds_16,         BoundsArgs,         kBoundsThreads,    4) { bounds<float, 2, 16, false>(p, a); }
KERNEL(rnnt_bounds_double,     BoundsArgs,         kBoundsThreads,    2) { bounds<double, 1, 16, false>(p, a); }
KERNEL(rnnt_tangents_0,        BoundsArgs,         kBoundsThreads,    4) { bounds<float, 8, 0, true>(p, a); }
KERNEL(rnnt_tangents_5,        BoundsArgs,         kBoundsThreads,    3) { bounds<float, 8, 5, true>(p, a); }
KERNEL(rnnt_tangents_16,       BoundsArgs,         kBoundsThreads,    4) { bounds<float, 2, 16, true>(p, a); }
KERNEL(rnnt_tangents_double,   BoundsArgs,         kBoundsThreads,    2) { bounds<double, 1, 16, true>(p, a); }
KERNEL(rnnt_choose_anchors,    ChooseAnchorsArgs,  kThreads,          1) { choose_anchors(p, a); }
KERNEL(rnnt_survey_frames,     SurveyArgs,         kSurveyFrames,     1) { survey_frames(p, a); }
KERNEL(rnnt_sum_surveys,       SurveyArgs,         kThreads,          1) { sum_surveys(p, a); }
KERNEL(rnnt_apply_actions,     ApplyActionsArgs,   kChooseThreads,    1) { apply_actions(p, a); }
KERNEL(rnnt_choose_backward,   ChooseBackwardArgs, kChooseThreads,    1) { choose_backward(p, a); }
KERNEL(rnnt_list_cells,        ListCellsArgs,      kThreads,          1) { list_cells(p, a); }
KERNEL(rnnt_load_sections,     LoadSectionsArgs,   kLoadedSections,   1) { load_sections(p, a); }
KERNEL(rnnt_list_loaded,       ListLoadedArgs,     kThreads,          1) { list_loaded(p, a); }
KERNEL(rnnt_clear_cuts,        ClearCutsArgs,      kThreads,          1) { clear_cuts(p, a); }
KERNEL(rnnt_weigh_sections,    WeighSectionsArgs,  kSectionSize,      1) { weigh_sections(p, a); }
KERNEL(rnnt_section_2,         SectionLatticeArgs, kSectionSize,      1) { section_lattice<AllPaths<float>, 2, 4>(p, a); }
KERNEL(rnnt_section_9,         SectionLatticeArgs, kSectionSize,      1) { section_lattice<AllPaths<float>, 9, 2>(p, a); }
KERNEL(rnnt_section_double,    SectionLatticeArgs, kSectionSize,      1) { section_lattice<AllPaths<double>, 2, 1>(p, a); }
KERNEL(rnnt_section_viterbi_2, SectionLatticeArgs, kSectionSize,      1) { section_lattice<Viterbi, 2, 4>(p, a); }
KERNEL(rnnt_section_viterbi_9, SectionLatticeArgs, kSectionSize,      1) { section_lattice<Viterbi, 9, 2>(p, a); }

KERNEL(rnnt_weigh_frames,      WeighFramesArgs,    kThreads,          1) { weigh_frames(p, a); }
KERNEL(rnnt_choose_compared,   ChooseComparedArgs, kChooseThreads,    1) { choose_compared(p, a); }
KERNEL(rnnt_compare_float,     CompareRowsArgs,    kThreads,          3) { compare_rows<float, kKeptQuads>(p, a); }
KERNEL(rnnt_compare_double,    CompareRowsArgs,    kThreads,          1) { compare_rows<double, 1>(p, a); }
KERNEL(rnnt_sum_divergence,    SumDivergenceArgs,  kThreads,          1) { sum_divergence(p, a); }
KERNEL(rnnt_finish_divergence, SumDivergenceArgs,  kUtteranceThreads, 1) { finish_divergence(p, a); }

#ifdef RNNT_HOPPER
KERNEL(rnnt_fused_forward_f16,   FusedArgs, kFusedThreads, 1) { fused<F16, false>(p, a); }
KERNEL(rnnt_fused_forward_bf16,  FusedArgs, kFusedThreads, 1) { fused<BF16, false>(p, a); }
KERNEL(rnnt_fused_backward_f16,  FusedArgs, kFusedThreads, 1) { fused<F16, true>(p, a); }
KERNEL(rnnt_fused_backward_bf16, FusedArgs, kFusedThreads, 1) { fused<BF16, true>(p, a); }
KERNEL(rnnt_score_fused,         FusedArgs, kThreads,      1) { score_fused(p, a); }
#endif

// The gradient needs fewer registers than the rest, and one more block keeps its stores flowing.
#define TYPED_KERNELS(E, suffix, blocks) \
  KERNEL(rnnt_score_##suffix,              ScoreArgs,             kThreads, blocks)         { score<E>(p, a); } \
  KERNEL(rnnt_gradient_##suffix,           GradientArgs,          kThreads, blocks * 5 / 4) { gradient<E>(p, a); } \
  KERNEL(rnnt_load_scores_##suffix,        GivenScoresArgs,       kThreads, blocks)         { load_scores<E>(p, a); } \
  KERNEL(rnnt_score_grads_##suffix,        GivenScoresArgs,       kThreads, blocks)         { score_gradients<E>(p, a); } \
  KERNEL(rnnt_probe_##suffix,              NoArgs,                kThreads, blocks)         { probe<E>(p); } \
  KERNEL(rnnt_anchor_softmax_##suffix,     AnchorSoftmaxArgs,     kThreads, blocks)         { anchor_softmax<E>(p, a); } \
  KERNEL(rnnt_pad_rows_##suffix,           PadRowsArgs,           kThreads, blocks)         { pad_rows<E>(p, a); } \
  KERNEL(rnnt_hidden_activations_##suffix, HiddenActivationsArgs, kThreads, blocks)         { hidden_activations<E>(p, a); } \
  KERNEL(rnnt_gemm_##suffix,               GemmArgs,              kThreads, blocks / 2)     { gemm<E>(a); } \
  KERNEL(rnnt_join_parts_##suffix,         JoinPartsArgs,         kThreads, blocks)         { join_parts<E>(a); } \
  KERNEL(rnnt_arc_gradients_##suffix,      ArcGradientsArgs,      kThreads, blocks)         { arc_gradients<E>(p, a); } \
  KERNEL(rnnt_tile_gradient_##suffix,      TileGradientArgs,      kThreads, blocks)         { tile_gradient<E>(p, a); } \
  KERNEL(rnnt_fold_##suffix,               FoldArgs,              kThreads, blocks * 3 / 4) { fold<E, false>(p, a); } \
  KERNEL(rnnt_fold_adapter_##suffix,       FoldArgs,              kThreads, blocks / 2)     { fold<E, true>(p, a); } \
  KERNEL(rnnt_round_gradients_##suffix,    RoundGradientsArgs,    kThreads, blocks)         { round_gradients<E>(a); }
// clang-format on

TYPED_KERNELS(F32, f32, 4)
TYPED_KERNELS(F16, f16, 4)
TYPED_KERNELS(BF16, bf16, 4)
TYPED_KERNELS(F64, f64, 2)

}  // namespace rnnt

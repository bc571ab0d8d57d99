/* The RNN-Transducer loss, on the CPU and on NVIDIA and AMD GPUs. Link with -lrnnt.
 *
 * The caller owns all memory, the workspace too. Any thread may call any function.
 * On a GPU, a function returns when its work is queued on the stream; it uses the
 * context of its stream, and leaves the thread's current device as it was.
 *
 * Zero a struct, set its size, then set the fields that you need: 0 is every field's
 * default. Later releases only append fields, and only to the structs that have a size,
 * so a compiled program keeps working.
 */
#ifndef RNNT_H
#define RNNT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises when functions or fields are added. A library serves every version up to its own. */
#define RNNT_ABI_VERSION 3

typedef enum rnnt_status {
  RNNT_OK = 0,
  RNNT_INVALID = 1,       /* a bad tensor or option */
  RNNT_UNAVAILABLE = 2,   /* a missing or old driver, or a missing or unsupported GPU */
  RNNT_OUT_OF_MEMORY = 3,
  RNNT_FORKED = 4,        /* a forked child cannot do this, such as use the GPU after its parent has */
  RNNT_FAILED = 5,        /* any other error, such as a driver's */
  RNNT_INTERRUPTED = 6    /* by the check of rnnt_set_interrupt */
} rnnt_status;

enum { RNNT_CPU = 0, RNNT_CUDA = 1, RNNT_ROCM = 2 };
enum { RNNT_F32 = 1, RNNT_F16 = 2, RNNT_BF16 = 3, RNNT_F64 = 4, RNNT_I32 = 5, RNNT_I64 = 6 };
/* RNNT_MEAN divides the sum by B, and RNNT_MEAN_VOLUME by the summed label counts (at least 1). RNNT_MEAN_CELL, since version 3,
 * takes the place of RNNT_MEAN_VOLUME in rnnt_divergence. It divides by the cells' summed weights, and gives 0 if those are 0. */
enum { RNNT_NONE = 0, RNNT_SUM = 1, RNNT_MEAN = 2, RNNT_MEAN_VOLUME = 3, RNNT_MEAN_CELL = 4 };
enum { RNNT_REGULAR = 0, RNNT_MODIFIED = 1, RNNT_CONSTRAINED = 2 };
/* A joiner's activations, as PyTorch defines them. Those from RNNT_GELU on came with version 2. */
enum { RNNT_TANH = 0, RNNT_RELU = 1, RNNT_SIGMOID = 2, RNNT_GELU = 3, RNNT_GELU_TANH = 4, RNNT_SILU = 5, RNNT_LEAKY_RELU = 6, RNNT_IDENTITY = 7 };

/* A contiguous, row-major array on the problem's device. One that is zeroed is left out. */
typedef struct rnnt_tensor {
  void *data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[4];
} rnnt_tensor;

/* B utterances, padded to T frames and U labels, and the loss to compute. What padding holds never matters. */
typedef struct rnnt_problem {
  size_t size;         /* sizeof(rnnt_problem) */
  int32_t device_type; /* RNNT_CPU, RNNT_CUDA or RNNT_ROCM */
  int32_t device_index;
  void *stream;        /* a CUstream or a hipStream_t */
  int64_t threads;     /* on the CPU; 0 for all */
  uint64_t seed;       /* for omega and dropout: new each step, the same in forward and backward */

  /* Either logits, or a joiner that stands for weight . dropout(activation(encoder_out[b, t] +
   * predictor_out[b, u])) + bias. They have one floating-point type, and only a gradient in place modifies them. */
  rnnt_tensor logits;        /* (B, T, U+1, V) */
  rnnt_tensor encoder_out;   /* (B, T, H) */
  rnnt_tensor predictor_out; /* (B, U+1, H) */
  rnnt_tensor weight;        /* (V, H) */
  rnnt_tensor bias;          /* (V), optional */

  /* RNNT_I32 or RNNT_I64. */
  rnnt_tensor targets;        /* (B, U), or any width that holds the labels */
  rnnt_tensor logit_lengths;  /* (B) */
  rnnt_tensor target_lengths; /* (B) */
  rnnt_tensor windows;        /* (B, U, 2), optional: each label's first and last frame */

  const int64_t *durations;   /* in host memory. TDT: the last entries of a row score these frame counts */
  size_t duration_count;
  const int64_t *big_blank_durations; /* in host memory. Entry blank-1-i is a blank of this many frames */
  size_t big_blank_count;

  int64_t blank;           /* negative counts from the end of the tokens */
  double clamp;            /* if positive, limits the tokens' gradient before the upstream gradient is applied */
  double fastemit_lambda;  /* scales the label's term of the gradient by 1 + lambda */
  double delay_penalty;    /* a label at frame t of T gains this times ((T-1)/2 - t) */
  double sigma;            /* subtracted from each arc of a TDT or multi-blank lattice */
  double omega;            /* the probability that a TDT call computes the tokens' regular loss instead */
  int32_t reduction;       /* RNNT_NONE, RNNT_SUM, RNNT_MEAN or RNNT_MEAN_VOLUME */
  int32_t rnnt_type;       /* RNNT_REGULAR, RNNT_MODIFIED or RNNT_CONSTRAINED */
  int32_t log_probs;       /* the input is log-probabilities: apply no softmax */
  int32_t hat;             /* score the blank with a sigmoid, and the labels with a softmax without it */
  int32_t zero_infinity;   /* an utterance with no path costs 0, not +inf */
  int32_t skip_validation; /* a bad length, label, window or range gives a NaN cost and zero gradient, and no wait for the check */

  /* For a joiner. */
  double dropout;
  double skip_threshold;      /* cells that are less probable may be left out; 0 computes every cell */
  int64_t memory_budget;      /* bytes for the pieces of logits; 0 chooses by the batch's size */
  int32_t has_skip_threshold; /* if 0, the threshold is 2^-24 / (U+1) */
  int32_t activation;         /* RNNT_TANH or another of the activations */
  int64_t tf32;               /* let an NVIDIA GPU round float32 factors to TF32 */

  /* For a joiner, since version 2. The report's tensors are optional outputs, which rnnt_backward ignores. */
  double negative_slope;          /* of RNNT_LEAKY_RELU; 0 stands for 0.01, so use RNNT_RELU for a slope of 0 */
  rnnt_tensor report_cells;       /* (B), RNNT_I64: the valid cells */
  rnnt_tensor report_computed;    /* (B), RNNT_I64: those whose whole row of logits was computed */
  rnnt_tensor report_error_bound; /* (B), typed as costs are: how far leaving out the others can have lowered the cost */

  /* Other layouts, since version 2. logits may also be packed as (N, V): each utterance's T (U+1) cells, frame by frame. */
  int64_t logit_strides[4]; /* in elements, for each dimension of logits: at least 0, and 1 for the last. All 0 if contiguous */
  rnnt_tensor ranges;       /* (B, T, S), optional: each frame's consecutive columns. logits is then (B, T, S, V) */
  rnnt_tensor blank_scores; /* (B, T, U+1). With label_scores, in place of logits and targets: each arc's score, or -inf */
  rnnt_tensor label_scores; /* (B, T, U), of the same floating-point type */

  /* Since version 3. If adapter_dropout is above 0, a joiner's H must be even, and the second half of its hidden units is
   * a LoRA adapter's copy of the first: unit H/2 + h has the dropout mask of unit h, and is also dropped, independently,
   * with this probability. The two tensors are optional outputs of rnnt_align, shaped as targets. Other functions ignore them. */
  double adapter_dropout;
  rnnt_tensor label_durations; /* RNNT_I32: the frames that each label's arc advances; -1 in padding or with no path */
  rnnt_tensor label_log_probs; /* typed as costs are: each label's token log-probability where the path emits it, with no
                                * penalty, sigma or duration; 0 in padding, -inf with no path, and NaN with a bad row */
} rnnt_problem;

/* Memory on the problem's device, aligned to 8 bytes. Only state must be kept from forward to backward. */
typedef struct rnnt_workspace {
  void *state;
  size_t state_bytes;
  void *scratch;
  size_t scratch_bytes;
} rnnt_workspace;

/* Each is shaped and typed as its input: logits, or whichever of a joiner's or of the scores' are wanted.
 * If logits has the data of the problem's logits, it has their strides too, and the gradient replaces them. */
typedef struct rnnt_gradients {
  size_t size; /* sizeof(rnnt_gradients) */
  rnnt_tensor logits, encoder_out, predictor_out, weight, bias;
  rnnt_tensor blank_scores; /* since version 2 */
  rnnt_tensor label_scores;
} rnnt_gradients;

/* Since version 3. A cell's weight in rnnt_divergence: the probability that the teacher's paths visit it, or 1. */
enum { RNNT_OCCUPANCY = 0, RNNT_UNIFORM = 1 };

typedef struct rnnt_divergence_options {
  size_t size;        /* sizeof(rnnt_divergence_options) */
  double temperature; /* divides both joiners' logits, but not those behind the occupancy; 0 stands for 1 */
  int32_t weights;    /* RNNT_OCCUPANCY or RNNT_UNIFORM */
  int32_t symmetric;  /* take the mean of both directions, in each of which the teacher's side is a constant */
} rnnt_divergence_options;

/* The library's RNNT_ABI_VERSION. */
int32_t rnnt_abi_version(void);

/* Why this thread's last call that returns a status failed, or "". The text is valid until its next such call. */
const char *rnnt_last_error(void);

/* Since version 2. While this thread is in a long call on the CPU, it runs check(data) ten times a second. If that
 * returns other than 0, the call stops with RNNT_INTERRUPTED. The check must return. NULL removes it. */
rnnt_status rnnt_set_interrupt(int (*check)(void *data), void *data);

/* Sets the two sizes of a workspace, and leaves its pointers. scratch_bytes may be 0. Tensors' data may be NULL. */
rnnt_status rnnt_workspace_size(const rnnt_problem *problem, rnnt_workspace *workspace);

/* Writes the costs: (B), or one element if they are reduced; RNNT_F32, or RNNT_F64 for such input.
 * An utterance with no path, or a cost above 2^32, costs +inf, and one with NaN or +inf in a row costs NaN. */
rnnt_status rnnt_forward(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *costs);

/* Writes the gradients of the problem that the workspace last saw in rnnt_forward. upstream is shaped and
 * typed as the costs are, or NULL for ones. After no rnnt_forward, a gradient in place, other shapes, or other options that change the
 * lattice, its scores or the reduction, the result is an error, or on a GPU it may be NaN. clamp, fastemit_lambda and
 * skip_threshold may differ, but a cell that rnnt_forward left out stays out. Other values in the tensors cannot be noticed. */
rnnt_status rnnt_backward(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *upstream,
                          const rnnt_gradients *gradients);

/* Finds each best (Viterbi) path. frames, RNNT_I32 and shaped as targets, receives each label's frame, and -1 in
 * padding or with no path. scores, (B) and typed as costs are, receives the path's log-probability.
 * It also fills the problem's label_durations, label_log_probs and report, where those are given. */
rnnt_status rnnt_align(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *frames,
                       const rnnt_tensor *scores);

/* Writes the probability that a path leaves each cell by a blank, and by a label: (B, T, U+1), or (N) for packed logits,
 * typed as costs are. With a joiner, they count the paths through computed cells, so a cell that was left out gets 0. */
rnnt_status rnnt_posteriors(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *blank,
                            const rnnt_tensor *label);

/* Since version 2. Returns RNNT_UNAVAILABLE, with the reason, if a joiner on the problem's device has so far multiplied
 * without a BLAS, which is several times slower, or has passed over one that computes wrongly. Its results are right in both cases.
 * Of the problem, only the device is read. */
rnnt_status rnnt_check_gemm(const rnnt_problem *problem);

/* Since version 2. Chooses ranges, RNNT_I64 and (B, T, S) with S from 1 to U+1, as k2's get_rnnt_prune_ranges does. The problem has
 * lengths, rnnt_type, and in blank_scores and label_scores each arc's occupancy, as RNNT_F32 or RNNT_F64. Bad lengths are clamped. */
rnnt_status rnnt_prune_ranges(const rnnt_problem *problem, const rnnt_tensor *ranges);

/* Since version 3. As rnnt_workspace_size, for rnnt_divergence. state_bytes is 0, since nothing is kept between calls. */
rnnt_status rnnt_divergence_workspace_size(const rnnt_problem *student, const rnnt_problem *teacher, const rnnt_divergence_options *options,
                                           rnnt_workspace *workspace);

/* Since version 3. An utterance costs the sum over its cells of weight x KL(teacher's softmax || student's softmax).
 *
 * Both problems have a joiner, and no ranges. They agree in device, B, T, U+1, V, blank, durations, big blanks, hat, lengths and labels.
 * Each has its own H, type, activation, dropout and seed, and its own lattice and skip_threshold for its occupancy. The stream, threads,
 * reduction, skip_validation and report are the student's. The report's error bound limits the weight of the cells that were left out.
 *
 * One pass over the logits writes the costs and any gradients, so there is no backward function. costs is (B), or one element if they
 * are reduced; RNNT_F64 if either joiner is, and otherwise RNNT_F32. upstream is like costs, or NULL for ones. Either set of gradients
 * may be NULL, and the teacher's must be unless the options are symmetric. A 16-bit joiner's gradients may all be RNNT_F32 instead. */
rnnt_status rnnt_divergence(const rnnt_problem *student, const rnnt_problem *teacher, const rnnt_divergence_options *options,
                            const rnnt_workspace *workspace, const rnnt_tensor *costs, const rnnt_tensor *upstream,
                            const rnnt_gradients *student_gradients, const rnnt_gradients *teacher_gradients);

#ifdef __cplusplus
}
#endif

#endif

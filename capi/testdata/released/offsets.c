/* What a program compiled against a released header depends on. Lines may be added here, and none changed. */
#include <assert.h>

#include "rnnt.h"

#define AT(type, field, offset) static_assert(offsetof(type, field) == offset, #field)
#define IS(name, value) static_assert((int)(name) == value, #name)

/* Version 1, of release 0.1.0. */
IS(sizeof(rnnt_status), 4); IS(sizeof(rnnt_tensor), 48); IS(sizeof(rnnt_workspace), 32);
AT(rnnt_tensor, data, 0); AT(rnnt_tensor, dtype, 8); AT(rnnt_tensor, rank, 12); AT(rnnt_tensor, shape, 16);
AT(rnnt_workspace, state, 0); AT(rnnt_workspace, state_bytes, 8); AT(rnnt_workspace, scratch, 16); AT(rnnt_workspace, scratch_bytes, 24);

#define G(field, offset) AT(rnnt_gradients, field, offset)
G(size, 0); G(logits, 8); G(encoder_out, 56); G(predictor_out, 104); G(weight, 152); G(bias, 200);

#define P(field, offset) AT(rnnt_problem, field, offset)
P(size, 0); P(device_type, 8); P(device_index, 12); P(stream, 16); P(threads, 24); P(seed, 32);
P(logits, 40); P(encoder_out, 88); P(predictor_out, 136); P(weight, 184); P(bias, 232);
P(targets, 280); P(logit_lengths, 328); P(target_lengths, 376); P(windows, 424);
P(durations, 472); P(duration_count, 480); P(big_blank_durations, 488); P(big_blank_count, 496);
P(blank, 504); P(clamp, 512); P(fastemit_lambda, 520); P(delay_penalty, 528); P(sigma, 536); P(omega, 544);
P(reduction, 552); P(rnnt_type, 556); P(log_probs, 560); P(hat, 564); P(zero_infinity, 568); P(skip_validation, 572);
P(dropout, 576); P(skip_threshold, 584); P(memory_budget, 592); P(has_skip_threshold, 600); P(activation, 604); P(tf32, 608);

IS(RNNT_OK, 0); IS(RNNT_INVALID, 1); IS(RNNT_UNAVAILABLE, 2); IS(RNNT_OUT_OF_MEMORY, 3); IS(RNNT_FORKED, 4); IS(RNNT_FAILED, 5);
IS(RNNT_CPU, 0); IS(RNNT_CUDA, 1); IS(RNNT_ROCM, 2);
IS(RNNT_F32, 1); IS(RNNT_F16, 2); IS(RNNT_BF16, 3); IS(RNNT_F64, 4); IS(RNNT_I32, 5); IS(RNNT_I64, 6);
IS(RNNT_NONE, 0); IS(RNNT_SUM, 1); IS(RNNT_MEAN, 2); IS(RNNT_MEAN_VOLUME, 3);
IS(RNNT_REGULAR, 0); IS(RNNT_MODIFIED, 1); IS(RNNT_CONSTRAINED, 2);
IS(RNNT_TANH, 0); IS(RNNT_RELU, 1); IS(RNNT_SIGMOID, 2);

/* Version 2, of release 0.2.0. */
G(blank_scores, 248); G(label_scores, 296);
P(negative_slope, 616); P(report_cells, 624); P(report_computed, 672); P(report_error_bound, 720);
P(logit_strides, 768); P(ranges, 800); P(blank_scores, 848); P(label_scores, 896);
IS(RNNT_INTERRUPTED, 6);
IS(RNNT_GELU, 3); IS(RNNT_GELU_TANH, 4); IS(RNNT_SILU, 5); IS(RNNT_LEAKY_RELU, 6); IS(RNNT_IDENTITY, 7);

int main(void) { return rnnt_abi_version() < 2; }

/* A program of release 0.2.0, compiled against that release's header, which lies beside it. Change neither. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rnnt.h"

enum { T = 5, U = 3, V = 7, H = 2, CELLS = T * (U + 1) };

#define CHECK(condition) \
  if (!(condition)) { printf("line %d: %s: %s\n", __LINE__, #condition, rnnt_last_error()); exit(1); }
#define NEAR(x, want) CHECK(fabs((x) - (want)) < 1e-4)
#define F32(data, rank, ...) (rnnt_tensor){data, RNNT_F32, rank, {__VA_ARGS__}}
#define I32(data, rank, ...) (rnnt_tensor){data, RNNT_I32, rank, {__VA_ARGS__}}
#define I64(data, rank, ...) (rnnt_tensor){data, RNNT_I64, rank, {__VA_ARGS__}}

static int32_t targets[U] = {1, 2, 3}, frame_count = T, label_count = U;

/* A struct that rubbish follows, where a later release has its new fields. */
static void *allocate(size_t size) {
  size_t *s = memset(memset(malloc(size + 1024), 0xa5, size + 1024), 0, size);
  *s = size;
  return s;
}

static rnnt_problem *problem(int has_targets) {
  rnnt_problem *p = allocate(sizeof *p);
  if (has_targets) p->targets = I32(targets, 2, 1, U);
  p->logit_lengths = I32(&frame_count, 1, 1);
  p->target_lengths = I32(&label_count, 1, 1);
  return p;
}

/* Returns the cost, and writes the gradients if there are any. */
static float step(const rnnt_problem *p, const rnnt_gradients *g) {
  rnnt_workspace w = {0};
  float cost = 0;
  CHECK(rnnt_workspace_size(p, &w) == RNNT_OK);
  w.state = malloc(w.state_bytes);
  w.scratch = malloc(w.scratch_bytes);
  CHECK(rnnt_forward(p, &w, &F32(&cost, 1, 1)) == RNNT_OK);
  CHECK(!g || rnnt_backward(p, &w, NULL, g) == RNNT_OK);
  free(w.state);
  free(w.scratch);
  return cost;
}

static double sum(const float *x, int count, int stride) {
  double total = 0;
  for (int i = 0; i < count; i++) total += x[i * stride];
  return total;
}

static int never(void *data) { return data != NULL; }

/* With equal logits, each of the C(T - 1 + U, U) = 35 paths takes T blanks and U labels of probability 1 / V. */
static void packed_and_strided(void) {
  static float packed[CELLS * V], wide[CELLS * (V + 1)];
  const double want = (T + U) * log(V) - log(35);
  rnnt_problem *p = problem(1);
  rnnt_gradients *g = allocate(sizeof *g);
  p->logits = F32(packed, 2, CELLS, V);
  NEAR(step(p, NULL), want);

  for (int cell = 0; cell < CELLS; cell++) wide[cell * (V + 1) + V] = 9;
  p->logits = g->logits = F32(wide, 4, 1, T, U + 1, V); /* the gradient replaces them */
  memcpy(p->logit_strides, (int64_t[]){CELLS * (V + 1), (U + 1) * (V + 1), V + 1, 1}, sizeof p->logit_strides);
  NEAR(step(p, g), want);
  NEAR(sum(wide, CELLS, V + 1), (double)(T + U) / V - T);
  NEAR(sum(wide + V, CELLS, V + 1), 9 * CELLS);
}

/* The scores leave one path, which emits label u at frame u + 1. So do the ranges that its occupancies choose. */
static void scores_and_ranges(void) {
  static float blank[CELLS], label[T * U], blank_grads[CELLS], label_grads[T * U], logits[T * 2 * V];
  int64_t ranges[T][2];
  rnnt_problem *p = problem(0);
  rnnt_gradients *g = allocate(sizeof *g);
  for (int i = 0; i < T * U; i++) label[i] = i / U == i % U + 1 ? -0.5f : -INFINITY;
  p->blank_scores = F32(blank, 3, 1, T, U + 1);
  p->label_scores = F32(label, 3, 1, T, U);
  g->blank_scores = F32(blank_grads, 3, 1, T, U + 1);
  g->label_scores = F32(label_grads, 3, 1, T, U);
  NEAR(step(p, g), 0.5 * U);
  NEAR(sum(blank_grads, CELLS, 1), -T);
  NEAR(sum(label_grads, T * U, 1), -U);

  for (int i = 0; i < CELLS; i++) blank[i] = -blank_grads[i];
  for (int i = 0; i < T * U; i++) label[i] = -label_grads[i];
  CHECK(rnnt_prune_ranges(p, &I64(ranges, 3, 1, T, 2)) == RNNT_OK);
  for (int u = 0; u < U; u++) CHECK(ranges[u + 1][0] == u && ranges[u + 1][1] == u + 1);

  /* Within them the first label may also come a frame earlier, and the last a frame later. */
  p = problem(1);
  p->logits = F32(logits, 4, 1, T, 2, V);
  p->ranges = I64(ranges, 3, 1, T, 2);
  NEAR(step(p, NULL), (T + U) * log(V) - log(4));
}

/* Each cell's blank has the logit -1 * 0.25, and each label 0. */
static void joiner(void) {
  static float encoder[T * H], predictor[(U + 1) * H], weight[V * H] = {1};
  int64_t cells = 0, computed = 0;
  float bound = -1;
  rnnt_problem *p = problem(1);
  for (int i = 0; i < T * H; i++) encoder[i] = -1;
  p->encoder_out = F32(encoder, 3, 1, T, H);
  p->predictor_out = F32(predictor, 3, 1, U + 1, H);
  p->weight = F32(weight, 2, V, H);
  p->activation = RNNT_LEAKY_RELU;
  p->negative_slope = 0.25;
  p->has_skip_threshold = 1;
  p->report_cells = I64(&cells, 1, 1);
  p->report_computed = I64(&computed, 1, 1);
  p->report_error_bound = F32(&bound, 1, 1);
  NEAR(step(p, NULL), (T + U) * log(V - 1 + exp(-0.25)) + 0.25 * T - log(35));
  CHECK(cells == CELLS && computed == CELLS && bound == 0);
  CHECK(rnnt_check_gemm(p) == RNNT_OK);
}

int main(void) {
  CHECK(rnnt_abi_version() >= RNNT_ABI_VERSION);
  CHECK(rnnt_set_interrupt(never, NULL) == RNNT_OK);
  packed_and_strided();
  scores_and_ranges();
  joiner();
  return 0;
}

/* A program of release 0.1.0, compiled against that release's header, which lies beside it. Change neither. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rnnt.h"

enum { T = 5, U = 3, V = 7, H = 2 };

#define CHECK(condition) \
  if (!(condition)) { printf("line %d: %s: %s\n", __LINE__, #condition, rnnt_last_error()); exit(1); }
#define NEAR(x, want) CHECK(fabs((x) - (want)) < 1e-4)
#define F32(data, rank, ...) (rnnt_tensor){data, RNNT_F32, rank, {__VA_ARGS__}}
#define I32(data, rank, ...) (rnnt_tensor){data, RNNT_I32, rank, {__VA_ARGS__}}

/* A struct that rubbish follows, where a later release has its new fields. */
static void *allocate(size_t size) {
  size_t *s = memset(memset(malloc(size + 1024), 0xa5, size + 1024), 0, size);
  *s = size;
  return s;
}

static rnnt_workspace workspace_for(const rnnt_problem *p) {
  rnnt_workspace w = {0};
  CHECK(rnnt_workspace_size(p, &w) == RNNT_OK);
  w.state = malloc(w.state_bytes);
  w.scratch = malloc(w.scratch_bytes);
  return w;
}

int main(void) {
  /* With equal logits, each of the C(T - 1 + U, U) = 35 paths takes T blanks and U labels of probability 1 / V. */
  const double path = -(T + U) * log(V), want_cost = -path - log(35), want_blank_gradient = (double)(T + U) / V - T;
  static float logits[T * (U + 1)][V], grads[T * (U + 1)][V], blank[T * (U + 1)], label[T * (U + 1)];
  static float encoder[T * H], predictor[(U + 1) * H], weight[V * H], bias[V], bias_grads[V];
  int32_t targets[U] = {1, 2, 3}, t = T, u = U, frames[U];
  float cost, score;
  double blank_gradient = 0, blanks = 0;

  CHECK(rnnt_abi_version() >= RNNT_ABI_VERSION);
  rnnt_problem *p = allocate(sizeof *p);
  rnnt_gradients *g = allocate(sizeof *g);
  p->logits = F32(logits, 4, 1, T, U + 1, V);
  p->targets = I32(targets, 2, 1, U);
  p->logit_lengths = I32(&t, 1, 1);
  p->target_lengths = I32(&u, 1, 1);
  g->logits = F32(grads, 4, 1, T, U + 1, V);

  rnnt_workspace w = workspace_for(p);
  CHECK(rnnt_forward(p, &w, &F32(&cost, 1, 1)) == RNNT_OK);
  CHECK(rnnt_backward(p, &w, NULL, g) == RNNT_OK);
  CHECK(rnnt_align(p, &w, &I32(frames, 2, 1, U), &F32(&score, 1, 1)) == RNNT_OK);
  CHECK(rnnt_posteriors(p, &w, &F32(blank, 3, 1, T, U + 1), &F32(label, 3, 1, T, U + 1)) == RNNT_OK);
  for (int cell = 0; cell < T * (U + 1); cell++) {
    blank_gradient += grads[cell][0];
    blanks += blank[cell];
  }
  NEAR(cost, want_cost);
  NEAR(blank_gradient, want_blank_gradient);
  NEAR(score, path);
  NEAR(blanks, T);

  p->logits = g->logits = (rnnt_tensor){0};
  p->encoder_out = F32(encoder, 3, 1, T, H);
  p->predictor_out = F32(predictor, 3, 1, U + 1, H);
  p->weight = F32(weight, 2, V, H);
  p->bias = F32(bias, 1, V);
  p->activation = RNNT_SIGMOID;
  g->bias = F32(bias_grads, 1, V);
  cost = 0;
  w = workspace_for(p);
  CHECK(rnnt_forward(p, &w, &F32(&cost, 1, 1)) == RNNT_OK);
  CHECK(rnnt_backward(p, &w, NULL, g) == RNNT_OK);
  NEAR(cost, want_cost);
  NEAR(bias_grads[0], want_blank_gradient);

  targets[1] = V;
  CHECK(rnnt_forward(p, &w, &F32(&cost, 1, 1)) == RNNT_INVALID && strstr(rnnt_last_error(), "targets"));
  return 0;
}

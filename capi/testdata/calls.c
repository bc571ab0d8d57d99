/* Runs the test that its first argument names, on the device type of its second. The
 * stand-in driver's kernels can reach host memory, so the same arrays serve every device. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rnnt.h"

#define CHECK(condition)                                                                              \
  do {                                                                                                \
    if (!(condition)) {                                                                               \
      printf("line %d: not %s; the last error is \"%s\"\n", __LINE__, #condition, rnnt_last_error()); \
      exit(1);                                                                                        \
    }                                                                                                 \
  } while (0)
#define OK(call) CHECK((call) == RNNT_OK && !*rnnt_last_error())
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(rnnt_last_error(), text))
#define REFUSED(call, text) FAILS(call, RNNT_INVALID, text)
#define NEAR(x, y) CHECK(fabs((double)(x) - (double)(y)) <= 1e-5)

enum { B = 2, T = 2, U = 1, V = 4, H = 3, CELLS = B * T * (U + 1) };

static int32_t device_type;

/* With equal logits every arc has probability 1/V. Utterance 0 has two paths of three arcs, and utterance 1 is one blank. */
typedef struct batch {
  float logits[CELLS * V], grad[CELLS * V], costs[B];
  int32_t targets[B * U];
  int64_t logit_lengths[B], target_lengths[B];
  rnnt_problem p;
  rnnt_workspace w;
  rnnt_tensor out;
  rnnt_gradients grads;
} batch;

static rnnt_tensor tensor(void *data, int32_t dtype, int64_t a, int64_t b, int64_t c, int64_t d) {
  const rnnt_tensor t = {data, dtype, !!a + !!b + !!c + !!d, {a, b, c, d}};
  return t;
}

static rnnt_tensor floats(float *data, int64_t a, int64_t b, int64_t c, int64_t d) { return tensor(data, RNNT_F32, a, b, c, d); }

static void describe(batch *b) {
  memset(b, 0, sizeof *b);
  b->targets[0] = 1, b->targets[1] = -100;
  b->logit_lengths[0] = 2, b->logit_lengths[1] = 1, b->target_lengths[0] = 1;
  b->p.size = sizeof b->p, b->p.device_type = device_type, b->p.device_index = device_type != RNNT_CPU;
  b->p.logits = floats(b->logits, B, T, U + 1, V);
  b->p.targets = tensor(b->targets, RNNT_I32, B, U, 0, 0);
  b->p.logit_lengths = tensor(b->logit_lengths, RNNT_I64, B, 0, 0, 0);
  b->p.target_lengths = tensor(b->target_lengths, RNNT_I64, B, 0, 0, 0);
  b->out = floats(b->costs, B, 0, 0, 0);
  b->grads.size = sizeof b->grads, b->grads.logits = floats(b->grad, B, T, U + 1, V);
}

static void reserve(batch *b) {
  OK(rnnt_workspace_size(&b->p, &b->w));
  b->w.state = realloc(b->w.state, b->w.state_bytes);
  if (b->w.scratch_bytes) b->w.scratch = realloc(b->w.scratch, b->w.scratch_bytes);
  memset(b->w.state, 0xff, b->w.state_bytes);
}

static rnnt_status forward(batch *b) { return rnnt_forward(&b->p, &b->w, &b->out); }
static rnnt_status backward(batch *b) { return rnnt_backward(&b->p, &b->w, NULL, &b->grads); }

static void step(batch *b) {
  reserve(b);
  OK(forward(b));
  OK(backward(b));
}

static void test_functions(void) {
  batch b;
  float weights[B] = {2, -1}, blank[CELLS], label[CELLS];
  int32_t frames[B * U];
  const rnnt_tensor upstream = floats(weights, B, 0, 0, 0), where = tensor(frames, RNNT_I32, B, U, 0, 0);
  const rnnt_tensor blanks = floats(blank, B, T, U + 1, 0), labels = floats(label, B, T, U + 1, 0);
  CHECK(rnnt_abi_version() == RNNT_ABI_VERSION && !*rnnt_last_error());

  describe(&b);
  step(&b);
  NEAR(b.costs[0], log(32));
  NEAR(b.costs[1], log(4));
  NEAR(b.grad[1], 0.25 - 0.5);
  OK(rnnt_backward(&b.p, &b.w, &upstream, &b.grads));
  NEAR(b.grad[1], 2 * (0.25 - 0.5));
  NEAR(b.grad[CELLS * V / 2], -(0.25 - 1));

  OK(rnnt_posteriors(&b.p, &b.w, &blanks, &labels));
  NEAR(blank[3], 1);
  NEAR(label[2], 0.5);
  NEAR(label[3], 0);

  b.logits[2 * V + 1] = logf(3); /* the label has probability 1/2 at frame 1 */
  OK(rnnt_align(&b.p, &b.w, &where, &b.out));
  CHECK(frames[0] == 1 && frames[1] == -1);
  NEAR(b.costs[0], -log(32));

  /* Version 3: each label's duration and log-probability. */
  int32_t durations[B * U];
  float log_probs[B * U];
  b.p.label_durations = b.p.label_log_probs = where;
  b.p.label_durations.data = durations, b.p.label_log_probs.data = log_probs, b.p.label_log_probs.dtype = RNNT_F32;
  OK(rnnt_align(&b.p, &b.w, &where, &b.out));
  CHECK(durations[0] == 0 && durations[1] == -1 && log_probs[1] == 0);
  NEAR(log_probs[0], log(0.5));
}

/* With zero weights, a joiner's logits are its bias in every cell. */
static void describe_constant_joiner(batch *b, float *bias, int64_t hidden) {
  static float zeros[B * T * H];
  describe(b);
  memset(&b->p.logits, 0, sizeof b->p.logits);
  b->p.encoder_out = floats(zeros, B, T, hidden, 0), b->p.predictor_out = floats(zeros, B, U + 1, hidden, 0);
  b->p.weight = floats(zeros, V, hidden, 0, 0), b->p.bias = floats(bias, V, 0, 0, 0);
  b->grads.bias = floats(b->grad, V, 0, 0, 0);
  memset(&b->grads.logits, 0, sizeof b->grads.logits);
}

/* The student's tokens each have 1/4, and the teacher's 1/2, 1/6, 1/6 and 1/6. Utterance 0 has four cells, of which a path visits three. */
static void test_divergence(void) {
  batch s, t;
  float even[V] = {0}, uneven[V] = {0}, weights[B] = {2, -1};
  int64_t compared[B];
  const double forwards = log(2) / 2 + log(4. / 6) / 2, backwards = log(0.5) / 4 + log(6. / 4) * 3 / 4;
  const rnnt_tensor upstream = floats(weights, B, 0, 0, 0), one = floats(s.costs, 1, 0, 0, 0);
  rnnt_divergence_options options = {.size = sizeof options};
  uneven[0] = logf(3);
  describe_constant_joiner(&s, even, 1);
  describe_constant_joiner(&t, uneven, H);
  s.p.report_computed = tensor(compared, RNNT_I64, B, 0, 0, 0);

  options.symmetric = 1; /* which needs the most */
  OK(rnnt_divergence_workspace_size(&s.p, &t.p, &options, &s.w));
  CHECK(s.w.state_bytes == 0);
  s.w.scratch = malloc(s.w.scratch_bytes);
  options.symmetric = 0;
  OK(rnnt_divergence(&s.p, &t.p, &options, &s.w, &s.out, &upstream, &s.grads, NULL));
  NEAR(s.costs[0], 3 * forwards);
  NEAR(s.costs[1], forwards);
  NEAR(s.grad[0], (2 * 3 - 1) * (0.25 - 0.5));
  CHECK(compared[0] == 4 && compared[1] == 1);
  REFUSED(rnnt_divergence(&s.p, &t.p, &options, &s.w, &s.out, NULL, NULL, &t.grads), "only if the divergence is symmetric");

  options.weights = RNNT_UNIFORM, options.symmetric = 1, options.temperature = 2, uneven[0] *= 2;
  s.p.reduction = RNNT_MEAN_CELL;
  OK(rnnt_divergence(&s.p, &t.p, &options, &s.w, &one, NULL, NULL, &t.grads));
  NEAR(s.costs[0], (forwards + backwards) / 2);
  NEAR(t.grad[0], (0.5 - 0.25) / 2 / 2);

  t.targets[0] = 2;
  REFUSED(rnnt_divergence(&s.p, &t.p, &options, &s.w, &one, NULL, NULL, NULL), "differ in targets[0, 0]: 1 and 2");
  REFUSED(rnnt_divergence(&s.p, NULL, &options, &s.w, &one, NULL, NULL, NULL), "teacher is NULL");
  REFUSED(rnnt_divergence_workspace_size(&s.p, &t.p, NULL, &s.w), "options is NULL");
  t.p.weight.rank = 9;
  REFUSED(rnnt_divergence_workspace_size(&s.p, &t.p, &options, &s.w), "in the teacher: weight has rank 9");
  t.p.device_index = 7;
  REFUSED(rnnt_divergence_workspace_size(&s.p, &t.p, &options, &s.w), "differ in their device");
}

/* Each layout holds the batch of describe, or a part of its lattice. */
static void test_layouts(void) {
  enum { ROWS = T * (U + 1) + 1, PITCH = V + 3 };
  batch b;
  float wide[CELLS * PITCH], blank[ROWS], label[ROWS];
  const rnnt_tensor blanks = floats(blank, ROWS, 0, 0, 0), labels = floats(label, ROWS, 0, 0, 0);
  int64_t ranges[B * T * 2] = {0, 1, 1, 2, 0, 1, -100, -100};

  describe(&b);
  b.p.logits = floats(b.logits, ROWS, V, 0, 0), b.grads.logits = floats(b.grad, ROWS, V, 0, 0);
  step(&b);
  NEAR(b.costs[0], log(32));
  NEAR(b.grad[(ROWS - 1) * V], 0.25 - 1);
  OK(rnnt_posteriors(&b.p, &b.w, &blanks, &labels));
  NEAR(blank[ROWS - 1], 1);
  b.logit_lengths[1] = 2;
  REFUSED(forward(&b), "logits has 5 rows, but packed logits must have 6");

  /* Frame 1 lacks column 0, so the label must come at frame 0. */
  describe(&b);
  b.p.ranges = tensor(ranges, RNNT_I64, B, T, 2, 0);
  step(&b);
  NEAR(b.costs[0], log(64));
  NEAR(b.grad[1], 0.25 - 1);
  NEAR(b.grad[2 * V], 0.25 - 1);
  ranges[3] = 0;
  REFUSED(forward(&b), "ranges[0, 1, 1] is 0");

  describe(&b);
  for (int i = 0; i < CELLS * PITCH; i++) wide[i] = i % PITCH < V ? 0 : 99;
  b.p.logits.data = wide;
  memcpy(b.p.logit_strides, (int64_t[]){T * (U + 1) * PITCH, (U + 1) * PITCH, PITCH, 1}, sizeof b.p.logit_strides);
  step(&b);
  NEAR(b.costs[0], log(32));
  NEAR(b.grad[3 * V], 0.25 - 1);
  b.grads.logits = b.p.logits;
  OK(backward(&b));
  for (int i = 0; i < CELLS * PITCH; i++) NEAR(wide[i], i % PITCH < V ? b.grad[i / PITCH * V + i % PITCH] : 99);
  b.p.logit_strides[2] = V - 1;
  REFUSED(backward(&b), "its rows may overlap");
  b.p.logit_strides[2] = -PITCH;
  REFUSED(forward(&b), "negative");
  b.p.logit_strides[2] = INT64_MAX;
  REFUSED(forward(&b), "overflow the limit");
  b.p.logit_strides[2] = PITCH, b.p.logit_strides[3] = 2;
  REFUSED(forward(&b), "the last must be 1");
}

/* With scores of 0 the cost is minus the log of the number of paths. */
static void test_scores(void) {
  batch b;
  float label[B * T * U] = {0}, label_grad[B * T * U], minus[B] = {-1, -1};
  int64_t ranges[B * T];
  const rnnt_tensor none = {0}, upstream = floats(minus, B, 0, 0, 0), chosen = tensor(ranges, RNNT_I64, B, T, 1, 0);

  describe(&b);
  b.p.logits = b.p.targets = b.grads.logits = none;
  b.p.blank_scores = floats(b.logits, B, T, U + 1, 0), b.p.label_scores = floats(label, B, T, U, 0);
  b.grads.blank_scores = floats(b.grad, B, T, U + 1, 0), b.grads.label_scores = floats(label_grad, B, T, U, 0);
  step(&b);
  NEAR(b.costs[0], -log(2));
  NEAR(b.grad[3], -1);
  NEAR(label_grad[1], -0.5);

  OK(rnnt_backward(&b.p, &b.w, &upstream, &b.grads));
  b.p.blank_scores = b.grads.blank_scores, b.p.label_scores = b.grads.label_scores, b.p.rnnt_type = RNNT_MODIFIED;
  OK(rnnt_prune_ranges(&b.p, &chosen));
  CHECK(ranges[0] == 0 && ranges[1] == 1 && ranges[2] == 0 && ranges[3] == 0);
  REFUSED(rnnt_prune_ranges(&b.p, NULL), "ranges is missing");
}

/* Each field changes a result in a way of its own. */
static void test_options(void) {
  batch b;
  int32_t window[B * U * 2] = {1, 1};
  const int64_t durations[] = {1, 2};
  double wide[CELLS * V] = {0}, wide_costs[B];
  uint16_t narrow[CELLS * V] = {0};
#define WITH(change, result, want) describe(&b), change, step(&b); NEAR(result, want)
#define REDUCED(how) (b.p.reduction = how, b.out.rank = 0)
  WITH(REDUCED(RNNT_SUM), b.costs[0], log(128));
  WITH(REDUCED(RNNT_MEAN), b.costs[0], log(128) / 2);
  WITH((REDUCED(RNNT_MEAN_VOLUME), b.logit_lengths[1] = 2), b.costs[0], log(32 * 16));
  WITH(b.p.blank = -1, b.grad[V - 1], 0.25 - 0.5);
  WITH(b.p.clamp = 0.125, b.grad[1], -0.125);
  WITH(b.p.fastemit_lambda = 1, b.grad[1], 0.25 * 1.5 - 1);
  WITH(b.p.delay_penalty = 2, b.costs[0], -log((exp(1) + exp(-1)) / 64));
  WITH(b.p.log_probs = 1, b.costs[0], -log(2));
  WITH(b.p.hat = 1, b.costs[0], log(12));
  WITH(b.p.rnnt_type = RNNT_MODIFIED, b.costs[0], log(8));
  WITH(b.p.rnnt_type = RNNT_CONSTRAINED, b.costs[0], log(32));
  WITH(b.p.windows = tensor(window, RNNT_I32, B, U, 2, 0), b.costs[0], log(64));
  WITH((b.logits[0] = b.logits[1] = -INFINITY, b.p.zero_infinity = 1), b.costs[0], 0);
  WITH((b.targets[0] = 99, b.p.skip_validation = 1), !!isnan(b.costs[0]), 1);
#define TDT (b.p.durations = durations, b.p.duration_count = 2)
  WITH(TDT, b.costs[0], log(16));
  WITH((TDT, b.p.sigma = 0.5), b.costs[0], log(16) + 1);
  WITH((TDT, b.p.omega = 1), b.costs[0], log(4));
  WITH((b.p.big_blank_durations = durations + 1, b.p.big_blank_count = 1, b.p.blank = -1), b.costs[0], -log(1. / 32 + 1. / 16));

#define TYPED(array, type) describe(&b), b.p.logits.data = array, b.p.logits.dtype = type, reserve(&b)
  TYPED(wide, RNNT_F64), b.out = tensor(wide_costs, RNNT_F64, B, 0, 0, 0);
  OK(forward(&b));
  CHECK(fabs(wide_costs[1] - log(4)) < 1e-14);
  narrow[CELLS * V / 2] = 0x3f80;
  TYPED(narrow, RNNT_BF16);
  OK(forward(&b));
  NEAR(b.costs[1], log(1 + 3 * exp(-1)));
  TYPED(narrow, RNNT_F16);
  OK(forward(&b));
  NEAR(b.costs[1], log(1 + 3 * exp(-1.875)));
}

typedef struct joiner {
  float encoder[B * T * H], predictor[B * (U + 1) * H], weight[V * H], bias[V];
} joiner;

static void join(batch *b, joiner *j, joiner *grads) {
  describe(b);
  memset(&b->p.logits, 0, sizeof b->p.logits);
  b->grads.logits = b->p.logits;
  b->grads.encoder_out = b->p.encoder_out = floats(j->encoder, B, T, H, 0);
  b->grads.predictor_out = b->p.predictor_out = floats(j->predictor, B, U + 1, H, 0);
  b->grads.weight = b->p.weight = floats(j->weight, V, H, 0, 0);
  b->grads.bias = b->p.bias = floats(j->bias, V, 0, 0, 0);
  b->grads.encoder_out.data = grads->encoder, b->grads.predictor_out.data = grads->predictor;
  b->grads.weight.data = grads->weight, b->grads.bias.data = grads->bias;
}

/* A joiner gives what its logits give, and the chain rule. */
static void test_joiner(void) {
  batch plain, fused;
  joiner j, got, want;
  float first;
  for (size_t i = 0; i < sizeof j / sizeof(float); i++) ((float *)&j)[i] = sinf(i * i);
  for (int32_t activation = RNNT_TANH; activation <= RNNT_SIGMOID; activation++) {
    describe(&plain);
    memset(&want, 0, sizeof want);
    for (int pass = 0; pass < 2; pass++) {
      for (int i = 0; i < CELLS * V * H; i++) {
        const int h = i % H, v = i / H % V, cell = i / H / V;
        const int e = cell / (U + 1) * H + h, p = (cell / (T * (U + 1)) * (U + 1) + cell % (U + 1)) * H + h;
        const double x = j.encoder[e] + j.predictor[p], g = plain.grad[cell * V + v];
        const double y = activation == RNNT_TANH ? tanh(x) : activation == RNNT_RELU ? fmax(x, 0) : 1 / (1 + exp(-x));
        const double slope = activation == RNNT_TANH ? 1 - y * y : activation == RNNT_RELU ? x > 0 : y * (1 - y);
        if (pass == 0) plain.logits[cell * V + v] += y * j.weight[v * H + h] + j.bias[v] / H;
        want.weight[v * H + h] += g * y, want.bias[v] += g / H;
        want.encoder[e] += g * j.weight[v * H + h] * slope, want.predictor[p] += g * j.weight[v * H + h] * slope;
      }
      step(&plain);
    }
    join(&fused, &j, &got);
    fused.p.activation = activation;
    step(&fused);
    NEAR(fused.costs[0], plain.costs[0]);
    NEAR(fused.costs[1], plain.costs[1]);
    for (size_t i = 0; i < sizeof j / sizeof(float); i++) NEAR(((float *)&got)[i], ((float *)&want)[i]);
  }

  /* The test installs a BLAS for NVIDIA, and none for AMD. */
  if (fused.p.device_type == RNNT_ROCM) FAILS(rnnt_check_gemm(&fused.p), RNNT_UNAVAILABLE, "hipBLASLt is neither");
  else OK(rnnt_check_gemm(&fused.p));
  REFUSED(rnnt_check_gemm(NULL), "problem is NULL");

  /* Version 2: a slope of 1 is the identity, and a threshold of 0 computes every cell. */
  int64_t cells[B], computed[B];
  float bounds[B] = {1, 1};
  fused.p.activation = RNNT_IDENTITY;
  step(&fused), first = fused.costs[0];
  fused.p.activation = RNNT_LEAKY_RELU, fused.p.negative_slope = 1, fused.p.has_skip_threshold = 1;
  fused.p.report_cells = (rnnt_tensor){cells, RNNT_I64, 1, {B}}, fused.p.report_computed = (rnnt_tensor){computed, RNNT_I64, 1, {B}};
  fused.p.report_error_bound = floats(bounds, B, 0, 0, 0);
  step(&fused);
  NEAR(fused.costs[0], first);
  CHECK(cells[0] == T * (U + 1) && cells[1] == 1 && !memcmp(cells, computed, sizeof cells) && bounds[0] == 0 && bounds[1] == 0);
  int32_t frames[B * U];
  cells[0] = -1;
  OK(rnnt_align(&fused.p, &fused.w, &(rnnt_tensor){frames, RNNT_I32, 2, {B, U}}, &fused.out));
  CHECK(cells[0] == T * (U + 1));
  fused.p.adapter_dropout = 2;
  REFUSED(forward(&fused), "adapter_dropout is 2");
  fused.p.adapter_dropout = 0;
  plain.p.report_cells = fused.p.report_cells;
  REFUSED(forward(&plain), "a report needs a joiner");

  /* A caller of version 1 has none of those fields. */
  fused.p.size = offsetof(rnnt_problem, negative_slope), fused.p.has_skip_threshold = 0, cells[0] = -1;
  step(&fused);
  CHECK(cells[0] == -1 && fused.costs[0] != first);

  fused.p.activation = RNNT_SIGMOID, fused.p.dropout = 0.5, fused.p.seed = 1;
  step(&fused), first = fused.costs[0];
  step(&fused);
  CHECK(fused.costs[0] == first && first != plain.costs[0]);
  fused.p.seed = 2;
  step(&fused);
  CHECK(fused.costs[0] != first);

  fused.p.stream = (void *)0xca; /* to the stand-in, one that is being captured */
  if (device_type != RNNT_CPU) OK(forward(&fused)); /* a small batch needs no wait */
  fused.p.stream = NULL, fused.p.skip_threshold = 2;
  OK(forward(&fused));
  fused.p.has_skip_threshold = 1;
  REFUSED(forward(&fused), "skip_threshold is 2");
  fused.p.skip_threshold = 0, fused.p.memory_budget = -5;
  REFUSED(forward(&fused), "memory_budget is -5");
  fused.p.memory_budget = 0, fused.w.scratch = NULL;
  REFUSED(forward(&fused), "scratch has a null address");
}

static void test_refusals(void) {
  batch b;
  rnnt_workspace sized = {&b, 0, &b, 1};
  describe(&b);
  reserve(&b);
  REFUSED(rnnt_workspace_size(NULL, &b.w), "problem is NULL");
  REFUSED(rnnt_workspace_size(&b.p, NULL), "workspace is NULL");
  REFUSED(rnnt_forward(NULL, &b.w, &b.out), "problem is NULL");
  REFUSED(rnnt_forward(&b.p, NULL, &b.out), "workspace is NULL");
  REFUSED(rnnt_forward(&b.p, &b.w, NULL), "costs is missing");
  REFUSED(rnnt_backward(&b.p, &b.w, NULL, NULL), "gradients is NULL");
  REFUSED(rnnt_align(&b.p, &b.w, NULL, &b.out), "frames is missing");
  REFUSED(rnnt_posteriors(&b.p, &b.w, NULL, NULL), "blank is missing");
  if (device_type == RNNT_CPU) REFUSED(backward(&b), "does not hold the forward step");

  b.p.logits.data = b.p.targets.data = NULL;
  OK(rnnt_workspace_size(&b.p, &sized));
  CHECK(sized.state == &b && sized.scratch == &b && sized.state_bytes == b.w.state_bytes && sized.scratch_bytes == 0);
  b.p.blank = V;
  REFUSED(rnnt_workspace_size(&b.p, &sized), "blank is 4");
  CHECK(sized.state_bytes == b.w.state_bytes);

#define SPOILT(change, text) describe(&b), reserve(&b), change; REFUSED(forward(&b), text)
  SPOILT(b.p.device_type = 3, "device_type is 3");
  SPOILT(b.p.device_type = -1, "device_type is -1");
  SPOILT(b.p.device_index = -1, "device_index is -1");
  SPOILT((b.p.device_type = RNNT_CPU, b.p.device_index = 1), "device_index is 1");
  SPOILT(b.p.threads = -1, "threads is -1");
  SPOILT(b.p.logits.data = NULL, "logits has a null address");
  SPOILT(b.p.logits.data = (char *)b.logits + 1, "not aligned");
  SPOILT(b.p.logits.dtype = 99, "logits has unknown type 99");
  SPOILT(b.p.logits.shape[1] = INT64_MAX, "overflows");
  SPOILT(b.p.logits.shape[1] = INT64_MIN, "negative size");
  SPOILT(b.p.targets.rank = 5, "targets has rank 5");
  SPOILT(b.out.rank = -1, "costs has rank -1");
  SPOILT(b.p.windows.data = b.targets, "windows has data but no dtype");
  SPOILT(b.p.bias.data = b.grad, "bias has data but no dtype");
  SPOILT(b.p.bias = floats(b.grad, V, 0, 0, 0), "both logits and a joiner");
  SPOILT(b.p.duration_count = 2, "durations is NULL");
  SPOILT(b.p.big_blank_count = SIZE_MAX, "the limit is 16");
  SPOILT(b.w.state = NULL, "state has a null address");
  SPOILT(b.w.state_bytes--, "but this batch needs");
  SPOILT(b.w.state_bytes = SIZE_MAX, "the workspace's state has shape");
  SPOILT(b.targets[0] = V, "targets[0, 0] is 4");
  b.targets[0] = 1;
  OK(forward(&b));
}

static void test_newer_caller(void) {
  batch b;
  struct { rnnt_problem known; int64_t added; } p;
  struct { rnnt_gradients known; rnnt_tensor added; } g;
  describe(&b);
  reserve(&b);
  memset(&p, 0, sizeof p), memset(&g, 0, sizeof g);
  p.known = b.p, p.known.size = sizeof p, g.known = b.grads, g.known.size = sizeof g;
  OK(rnnt_forward(&p.known, &b.w, &b.out));
  OK(rnnt_backward(&p.known, &b.w, NULL, &g.known));
  NEAR(b.grad[1], -0.25);

  g.added.shape[3] = INT64_MIN;
  REFUSED(rnnt_backward(&p.known, &b.w, NULL, &g.known), "gradients sets a field that this release");
  p.added = 1;
  REFUSED(rnnt_forward(&p.known, &b.w, &b.out), "problem sets a field that this release");
  b.grads.size = 0;
  REFUSED(backward(&b), "gradients has a bad size field");
  SPOILT(b.p.size = 0, "problem has a bad size field");
  SPOILT(b.p.size = 615, "problem has a bad size field");
  SPOILT(b.p.size = SIZE_MAX, "problem has a bad size field");
}

/* Each thread's message is its own, whatever the others do between its call and its look. */
static pthread_barrier_t barrier;

static void *work(void *index) {
  batch b;
  char want[32];
  const int label = 100 + *(int *)index;
  snprintf(want, sizeof want, "is %d:", label);
  describe(&b);
  for (int i = 0; i < 10; i++) {
    b.targets[0] = label;
    reserve(&b);
    CHECK(forward(&b) == RNNT_INVALID);
    pthread_barrier_wait(&barrier);
    CHECK(strstr(rnnt_last_error(), want));
    b.targets[0] = 1, b.p.clamp = 1.0 / label;
    step(&b);
    NEAR(b.grad[1], -1.0 / label);
  }
  return NULL;
}

static void test_threads(void) {
  enum { THREADS = 8 };
  pthread_t threads[THREADS];
  int index[THREADS];
  CHECK(!pthread_barrier_init(&barrier, NULL, THREADS));
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, work, (index[i] = i, &index[i])));
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
  CHECK(!*rnnt_last_error());
}

static void in_child(void (*run)(void)) {
  int status;
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    run();
    _exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void on_the_cpu_alone(void) {
  static int generation;
  batch b;
  describe(&b);
  if (b.p.device_type != RNNT_CPU) {
    FAILS(rnnt_workspace_size(&b.p, &b.w), RNNT_FORKED, "only the CPU works here");
    FAILS(forward(&b), RNNT_FORKED, "spawn");
  }
  const int32_t of_the_parent = device_type;
  device_type = RNNT_CPU;
  describe(&b);
  step(&b);
  NEAR(b.costs[0], log(32));
  test_threads();
  device_type = of_the_parent;
  if (++generation < 3) in_child(on_the_cpu_alone);
}

/* Before the first call, a child has every device. */
static void test_fork(void) {
  in_child(test_functions);
  for (int i = 0; i < 2; i++) {
    test_functions();
    in_child(on_the_cpu_alone);
  }
}

/* Prints what becomes of the first call, for the test to compare. */
static void test_status(void) {
  batch b;
  rnnt_status status;
  describe(&b);
  b.w.state = malloc(b.w.state_bytes = 1 << 16);
  status = forward(&b);
  printf("%d %s\n", status, rnnt_last_error());
}

int main(int argc, char **argv) {
  const struct { const char *name; void (*run)(void); } tests[] = {
      {"functions", test_functions}, {"options", test_options}, {"joiner", test_joiner}, {"refusals", test_refusals},
      {"layouts", test_layouts}, {"scores", test_scores}, {"divergence", test_divergence},
      {"newer caller", test_newer_caller}, {"threads", test_threads}, {"fork", test_fork}, {"status", test_status}};
  CHECK(argc == 3);
  device_type = atoi(argv[2]);
  for (size_t i = 0; i < sizeof tests / sizeof *tests; i++)
    if (!strcmp(argv[1], tests[i].name)) return tests[i].run(), 0;
  return 2;
}

/* The entry points. They copy the caller's structs, and keep what belongs to each of its threads. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

/* The structs' sizes in the first ABI version that had them, which is the minimum that a caller can pass. */
enum { FIRST_PROBLEM_SIZE = 616, FIRST_GRADIENTS_SIZE = 248, FIRST_DIVERGENCE_SIZE = 24, LARGEST_SIZE = 1 << 16 };

/* cgo exports every C symbol, and takes no version script from a package. One hidden reference hides a symbol,
 * so these are the names that could displace another library's. Weak lets a later Go drop one. */
#define HIDDEN __attribute__((weak, visibility("hidden")))
HIDDEN void fatalf(void), crosscall1(void), crosscall2(void);
__attribute__((used)) static void (*const hidden[])(void) = {fatalf, crosscall1, crosscall2};

/* Each thread's message and interrupt are on the heap. A __thread variable would join Go's
 * thread-local storage in the loader's small static reserve, and dlopen fails when that runs out. */
static pthread_key_t message_key, interrupt_key;
static int has_keys;

__attribute__((constructor)) static void create_keys(void) {
  has_keys = has_keys || (!pthread_key_create(&message_key, free) && !pthread_key_create(&interrupt_key, free));
}

/* Keeps a copy of text, or with NULL no message, for rnnt_last_error. */
static rnnt_status report(rnnt_status status, const char *text) {
  if (!has_keys) return status;
  free(pthread_getspecific(message_key));
  char *copy = text ? strdup(text) : NULL;
  if (pthread_setspecific(message_key, copy)) free(copy);
  return status;
}

static rnnt_status refuse(rnnt_status status, const char *name, const char *why) {
  char text[256];
  snprintf(text, sizeof text, "%s %s", name, why);
  return report(status, text);
}

/* Copies a struct that starts with its size. A newer caller's extra fields must all have their default. */
static rnnt_status take(void *to, size_t known, size_t minimum, const void *from, const char *name) {
  if (!from) return refuse(RNNT_INVALID, name, "is NULL");
  const size_t size = *(const size_t *)from;
  if (size < minimum || size > LARGEST_SIZE) return refuse(RNNT_INVALID, name, "has a bad size field: set it to the struct's sizeof");
  for (size_t i = known; i < size; i++)
    if (((const char *)from)[i]) return refuse(RNNT_INVALID, name, "sets a field that this release of the library does not have");
  memcpy(to, from, size < known ? size : known);
  return RNNT_OK;
}

static rnnt_status run(shim_call *call, const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *first,
                       const rnnt_tensor *second) {
  if (take(&call->problem, sizeof call->problem, FIRST_PROBLEM_SIZE, problem, "problem")) return RNNT_INVALID;
  if (!workspace) return refuse(RNNT_INVALID, "workspace", "is NULL");
  if (call->function != SHIM_SIZE && call->function != SHIM_DIVERGENCE_SIZE) call->workspace = *workspace;
  if (first) call->first = *first;
  if (second) call->second = *second;
  char message[1024];
  call->message = message;
  call->message_size = sizeof message;
  call->interrupt = has_keys ? pthread_getspecific(interrupt_key) : NULL;
  const rnnt_status status = shim_enter(call);
  return report(status, status == RNNT_OK ? NULL : message);
}

int32_t rnnt_abi_version(void) { return RNNT_ABI_VERSION; }

const char *rnnt_last_error(void) {
  const char *text = has_keys ? pthread_getspecific(message_key) : NULL;
  return text ? text : "";
}

rnnt_status rnnt_set_interrupt(int (*check)(void *data), void *data) {
  shim_interrupt *interrupt = has_keys ? pthread_getspecific(interrupt_key) : NULL;
  if (!interrupt && (!has_keys || !(interrupt = malloc(sizeof *interrupt)) || pthread_setspecific(interrupt_key, interrupt))) {
    free(interrupt);
    return report(RNNT_OUT_OF_MEMORY, "there is no room for this thread's interrupt");
  }
  *interrupt = (shim_interrupt){check, data};
  return report(RNNT_OK, NULL);
}

static rnnt_status find_sizes(shim_call *call, const rnnt_problem *problem, rnnt_workspace *workspace) {
  const rnnt_status status = run(call, problem, workspace, NULL, NULL);
  if (status == RNNT_OK) {
    workspace->state_bytes = call->workspace.state_bytes;
    workspace->scratch_bytes = call->workspace.scratch_bytes;
  }
  return status;
}

rnnt_status rnnt_workspace_size(const rnnt_problem *problem, rnnt_workspace *workspace) {
  shim_call call = {.function = SHIM_SIZE};
  return find_sizes(&call, problem, workspace);
}

rnnt_status rnnt_forward(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *costs) {
  shim_call call = {.function = SHIM_FORWARD};
  return run(&call, problem, workspace, costs, NULL);
}

rnnt_status rnnt_backward(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *upstream,
                          const rnnt_gradients *gradients) {
  shim_call call = {.function = SHIM_BACKWARD};
  if (take(&call.gradients, sizeof call.gradients, FIRST_GRADIENTS_SIZE, gradients, "gradients")) return RNNT_INVALID;
  return run(&call, problem, workspace, upstream, NULL);
}

rnnt_status rnnt_align(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *frames,
                       const rnnt_tensor *scores) {
  shim_call call = {.function = SHIM_ALIGN};
  return run(&call, problem, workspace, frames, scores);
}

rnnt_status rnnt_posteriors(const rnnt_problem *problem, const rnnt_workspace *workspace, const rnnt_tensor *blank,
                            const rnnt_tensor *label) {
  shim_call call = {.function = SHIM_POSTERIORS};
  return run(&call, problem, workspace, blank, label);
}

rnnt_status rnnt_check_gemm(const rnnt_problem *problem) {
  shim_call call = {.function = SHIM_CHECK_GEMM};
  return run(&call, problem, &(rnnt_workspace){0}, NULL, NULL);
}

rnnt_status rnnt_prune_ranges(const rnnt_problem *problem, const rnnt_tensor *ranges) {
  shim_call call = {.function = SHIM_PRUNE_RANGES};
  return run(&call, problem, &(rnnt_workspace){0}, ranges, NULL);
}

static rnnt_status take_teacher(shim_call *call, const rnnt_problem *teacher, const rnnt_divergence_options *options) {
  if (take(&call->teacher, sizeof call->teacher, FIRST_PROBLEM_SIZE, teacher, "teacher")) return RNNT_INVALID;
  return take(&call->divergence, sizeof call->divergence, FIRST_DIVERGENCE_SIZE, options, "options");
}

rnnt_status rnnt_divergence_workspace_size(const rnnt_problem *student, const rnnt_problem *teacher, const rnnt_divergence_options *options,
                                           rnnt_workspace *workspace) {
  shim_call call = {.function = SHIM_DIVERGENCE_SIZE};
  if (take_teacher(&call, teacher, options)) return RNNT_INVALID;
  return find_sizes(&call, student, workspace);
}

rnnt_status rnnt_divergence(const rnnt_problem *student, const rnnt_problem *teacher, const rnnt_divergence_options *options,
                            const rnnt_workspace *workspace, const rnnt_tensor *costs, const rnnt_tensor *upstream,
                            const rnnt_gradients *student_gradients, const rnnt_gradients *teacher_gradients) {
  shim_call call = {.function = SHIM_DIVERGENCE};
  const size_t size = sizeof call.gradients;
  if (take_teacher(&call, teacher, options) ||
      (student_gradients && take(&call.gradients, size, FIRST_GRADIENTS_SIZE, student_gradients, "student_gradients")) ||
      (teacher_gradients && take(&call.teacher_gradients, size, FIRST_GRADIENTS_SIZE, teacher_gradients, "teacher_gradients")))
    return RNNT_INVALID;
  return run(&call, student, workspace, costs, upstream);
}

/* What the library's C files share, and hand to Go. */
#include "rnnt.h"

enum { SHIM_SIZE, SHIM_FORWARD, SHIM_BACKWARD, SHIM_ALIGN, SHIM_POSTERIORS, SHIM_PRUNE_RANGES, SHIM_CHECK_GEMM,
       SHIM_DIVERGENCE_SIZE, SHIM_DIVERGENCE };

/* What a thread gave to rnnt_set_interrupt. */
typedef struct shim_interrupt {
  int (*check)(void *data);
  void *data;
} shim_interrupt;

/* The caller's arguments, copied into structs of this release's size. */
typedef struct shim_call {
  int function;
  rnnt_problem problem;
  rnnt_workspace workspace;
  rnnt_tensor first, second;
  rnnt_gradients gradients;
  rnnt_problem teacher; /* in a divergence, of which problem is the student */
  rnnt_gradients teacher_gradients;
  rnnt_divergence_options divergence;
  shim_interrupt *interrupt; /* or NULL */
  uint64_t float_mode;       /* the caller's */
  char *message;
  size_t message_size;
} shim_call;

#pragma GCC visibility push(hidden)

/* fork.c: makes the call in a Go runtime that is alive in this process. */
rnnt_status shim_enter(shim_call *call);

/* runtime.c: makes the call in this library's own runtime, which the first call starts. */
rnnt_status shim_enter_runtime(shim_call *call);
int shim_runtime_started(void);
/* Runs call->interrupt. Only the caller's thread may. */
int shim_interrupted(shim_call *call);

/* address_space.c */
rnnt_status shim_reserve(shim_call *call, int starting, int cores);
rnnt_status shim_check_room_to_start(shim_call *call);
void shim_make_room_for_thread(void);

#pragma GCC visibility pop

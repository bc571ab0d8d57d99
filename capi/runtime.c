/* Starts the Go runtime at the first call, and keeps it and the host program out of each other's way.
 *
 * Left alone, the runtime starts when the library is loaded, where it can only fail by ending the process.
 * It takes SIGURG, and its threads inherit the cores and the floating-point mode of whichever thread
 * happens to create them. Go has no settings for these, so the linker (see main.go) sends the runtime's
 * calls of a function f to __wrap_f, and __real_f is the original. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "_cgo_export.h"

#define HIDDEN __attribute__((visibility("hidden")))

__asm__(".hidden shim_dispatch"); /* cgo would export it */

/* Go 1.27 would export this, and a host's function of the same name would then start the runtime's threads. One hidden
 * reference hides a symbol. It is weak since in earlier releases the function is static. */
HIDDEN __attribute__((weak)) void *threadentry(void *);
__attribute__((used)) static void *(*const hides_threadentry)(void *) = threadentry;

void __real_x_cgo_sys_thread_create(void *(*run)(void *), void *argument);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument);
int __real_sigaction(int number, const struct sigaction *action, struct sigaction *old);

static atomic_int started;
static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;

int shim_runtime_started(void) { return started; }

/* Cores. */

static cpu_set_t cores[8]; /* one set, for up to 8192 */
static int core_count;

/* OpenMP binds the main thread to one place. Only its list of places still tells what the process was given. */
static void add_openmp_places(void *library) {
  int (*const binding)(void) = dlsym(library, "omp_get_proc_bind");
  int (*const places)(void) = dlsym(library, "omp_get_num_places");
  int (*const place_size)(int) = dlsym(library, "omp_get_place_num_procs");
  void (*const place_cores)(int, int *) = dlsym(library, "omp_get_place_proc_ids");
  if (!binding || !places || !place_size || !place_cores || !binding()) return;
  for (int place = 0; place < places(); place++) {
    const int size = place_size(place);
    int ids[size + 1];
    place_cores(place, ids);
    for (int i = 0; i < size; i++) CPU_SET_S(ids[i], sizeof cores, cores);
  }
}

/* Finds the first OpenMP library that was loaded, whose symbols need not be global. Wheels add a hash to its name. */
static int find_openmp(struct dl_phdr_info *library, size_t size, void *path) {
  (void)size;
  if (fnmatch("*/lib@(gomp|iomp5|omp)?(-*).so*", library->dlpi_name, FNM_EXTMATCH)) return 0;
  *(const char **)path = library->dlpi_name;
  return 1;
}

/* Asking OpenMP starts it, which may bind this thread or clash with a second copy of it. So it is asked only if it may have taken cores. */
static int openmp_may_have_bound(void) {
  return CPU_COUNT_S(sizeof cores, cores) < sysconf(_SC_NPROCESSORS_ONLN) &&
         (getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY"));
}

static void choose_cores(void) {
  cpu_set_t of_main_thread[sizeof cores / sizeof *cores];
  sched_getaffinity(0, sizeof cores, cores);
  if (!sched_getaffinity(getpid(), sizeof cores, of_main_thread)) CPU_OR_S(sizeof cores, cores, cores, of_main_thread);
  if (openmp_may_have_bound()) {
    const char *path = NULL; /* the program's own symbols, if it links OpenMP statically */
    dl_iterate_phdr(find_openmp, &path);
    void *const openmp = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (openmp) {
      add_openmp_places(openmp);
      dlclose(openmp);
    }
  }
  core_count = CPU_COUNT_S(sizeof cores, cores);
}

typedef struct thread_start {
  void *(*run)(void *);
  void *argument;
} thread_start;

static void *run_on_all_cores(void *pointer) {
  const thread_start start = *(thread_start *)pointer;
  free(pointer);
  sched_setaffinity(0, sizeof cores, cores); /* if they have all been taken away since, the thread keeps its creator's */
  return start.run(start.argument);
}

HIDDEN int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  thread_start *start = malloc(sizeof *start);
  if (!start) return EAGAIN;
  *start = (thread_start){run, argument};
  shim_make_room_for_thread();
  const int error = __real_pthread_create(thread, attributes, run_on_all_cores, start);
  if (error) free(start);
  return error;
}

/* Signals. */

/* Go keeps its handlers for faults, which pass on those that are not its own. It has no use for SIGURG and SIGPIPE
 * here. Their handlers get what it gives all others, SA_ONSTACK, since a goroutine's stack is too small for them. */
HIDDEN int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
  struct sigaction hosts;
  if (!started) action = NULL;
  if (action && (number == SIGURG || number == SIGPIPE)) {
    __real_sigaction(number, NULL, &hosts);
    hosts.sa_flags |= SA_ONSTACK;
    action = hosts.sa_handler == SIG_DFL || hosts.sa_handler == SIG_IGN ? NULL : &hosts;
  }
  return __real_sigaction(number, action, old);
}

/* The start. */

/* Go's constructor ends by creating the runtime's first thread. The others take its signal mask, which leaves signals to the host's threads. */
HIDDEN void __wrap_x_cgo_sys_thread_create(void *(*run)(void *), void *argument) {
  if (!started) return;
  sigset_t all, hosts;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &hosts);
  __real_x_cgo_sys_thread_create(run, argument);
  pthread_sigmask(SIG_SETMASK, &hosts, NULL);
}

/* What Go reads at its start, laid out as on a new process's stack: one argument, the environment, and the auxiliary
 * vector. It is the only way to tell the runtime not to preempt goroutines by sending SIGURG. Go keeps the memory. */
static char **go_arguments(void) {
  static const unsigned long auxiliary[] = {AT_PAGESZ, AT_RANDOM, AT_SECURE, AT_SYSINFO_EHDR, AT_HWCAP, AT_HWCAP2};
  enum { AUXILIARIES = sizeof auxiliary / sizeof *auxiliary };
  size_t variables = 0;
  while (environ && environ[variables]) variables++;
  char **const words = calloc(4 + variables + 2 * (AUXILIARIES + 1), sizeof *words);
  const char *const settings = getenv("GODEBUG");
  if (!words || asprintf(&words[2], "GODEBUG=%s,asyncpreemptoff=1", settings ? settings : "") < 0) {
    free(words);
    return NULL;
  }
  words[0] = "librnnt";
  char **next = words + 3;
  for (size_t i = 0; i < variables; i++) *next++ = environ[i]; /* of two with one name, Go takes the first */
  next++;
  for (int i = 0; i < AUXILIARIES; i++) {
    const unsigned long value = getauxval(auxiliary[i]);
    if (!value) continue;
    *next++ = (char *)auxiliary[i];
    *next++ = (char *)value;
  }
  return words;
}

/* Go's constructor has no name that C can link to, so all of the library's run again. The others do nothing the second time. */
static void run_constructors(char **arguments) {
  typedef void (*constructor)(int, char **, char **);
  Dl_info library;
  dladdr(&started, &library);
  const constructor *list = NULL;
  size_t count = 0;
  for (const ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_INIT_ARRAY) list = (const constructor *)((char *)library.dli_fbase + entry->d_un.d_ptr);
    if (entry->d_tag == DT_INIT_ARRAYSZ) count = entry->d_un.d_val / sizeof *list;
  }
  for (size_t i = 0; i < count; i++) list[i](1, arguments, arguments + 2);
}

static void unlock_in_child(void) { pthread_mutex_init(&start_lock, NULL); }

__attribute__((constructor)) static void prepare_start(void) {
  if (!started) pthread_atfork(NULL, NULL, unlock_in_child);
}

/* After a failure, the next call tries again. */
static rnnt_status start(shim_call *call) {
  rnnt_status status = RNNT_OK;
  pthread_mutex_lock(&start_lock);
  if (!started) {
    choose_cores();
    status = shim_reserve(call, 1, core_count);
  }
  if (!started && status == RNNT_OK) {
    char **const arguments = go_arguments();
    if (arguments) {
      started = 1;
      run_constructors(arguments);
    } else {
      snprintf(call->message, call->message_size, "there is no memory left to start librnnt");
      status = RNNT_OUT_OF_MEMORY;
    }
  }
  pthread_mutex_unlock(&start_lock);
  return status;
}

/* The floating-point mode. A call runs on the caller's thread and on Go's, and would not repeat if only some flushed denormals. */

#if defined(__x86_64__)
enum { DEFAULT_FLOAT_MODE = 0x1f80 };
static uint64_t swap_float_mode(uint64_t mode) {
  uint32_t old, next = (uint32_t)mode;
  __asm__ volatile("stmxcsr %0; ldmxcsr %1" : "=m"(old) : "m"(next) : "memory");
  return old;
}
#elif defined(__aarch64__)
enum { DEFAULT_FLOAT_MODE = 0 };
static uint64_t swap_float_mode(uint64_t mode) {
  uint64_t old;
  __asm__ volatile("mrs %0, fpcr" : "=r"(old));
  if (old != mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  return old;
}
#else
#error "librnnt is for x86-64 and aarch64"
#endif

rnnt_status shim_enter_runtime(shim_call *call) {
  call->float_mode = swap_float_mode(DEFAULT_FLOAT_MODE); /* which the threads that it creates inherit */
  rnnt_status status = started ? shim_reserve(call, 0, core_count) : start(call);
  if (status == RNNT_OK) status = shim_dispatch(call);
  swap_float_mode(call->float_mode);
  return status;
}

int shim_interrupted(shim_call *call) {
  const shim_interrupt interrupt = *call->interrupt;
  call->interrupt->check = NULL; /* for any call that the check itself makes */
  swap_float_mode(call->float_mode);
  const int interrupted = interrupt.check(interrupt.data);
  call->float_mode = swap_float_mode(DEFAULT_FLOAT_MODE);
  *call->interrupt = interrupt;
  return interrupted;
}

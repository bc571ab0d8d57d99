/* Runs the test that its argument names, of what the library does to its host and the host to it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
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

enum { T = 5000, U = 100, V = 2000, H = 512 };
static float zeros[(T > V ? T : V) * H];
static int32_t targets[U];
static double memory[1 << 23];
static float last_cost;

/* A joiner of zeros, for which every arc has probability 1/V. With all T frames it takes many seconds. */
static rnnt_status loss(int32_t frames, int32_t labels, int64_t hidden) {
  float cost = 0;
  const rnnt_problem p = {.size = sizeof p,
                          .blank = 1,
                          .memory_budget = 1 << 23,
                          .encoder_out = {zeros, RNNT_F32, 3, {1, frames, hidden}},
                          .predictor_out = {zeros, RNNT_F32, 3, {1, labels + 1, hidden}},
                          .weight = {zeros, RNNT_F32, 2, {V, hidden}},
                          .targets = {targets, RNNT_I32, 2, {1, labels}},
                          .logit_lengths = {&frames, RNNT_I32, 1, {1}},
                          .target_lengths = {&labels, RNNT_I32, 1, {1}}};
  const rnnt_workspace w = {memory, sizeof memory / 2, (char *)memory + sizeof memory / 2, sizeof memory / 2};
  const rnnt_tensor out = {&cost, RNNT_F32, 1, {1}};
  const rnnt_status status = rnnt_forward(&p, &w, &out);
  last_cost = cost;
  const double paths = lgamma(frames + labels) - lgamma(frames) - lgamma(labels + 1);
  CHECK(status != RNNT_OK || fabs(cost / ((frames + labels) * log(V) - paths) - 1) < 1e-5);
  return status;
}

static rnnt_status short_loss(void) { return loss(20, 10, 4); }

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

static void ignore(int number) { (void)number; }

static void test_untouched(void) {
  struct sigaction action;
  int threads = 0;
  DIR *const tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) threads += task->d_name[0] != '.';
  CHECK(threads == (getenv("QEMU_PAGESIZE") ? 2 : 1)); /* the emulator has one of its own */
  for (int number = 1; number < 32; number++) CHECK(!sigaction(number, NULL, &action) && !(action.sa_flags & SA_SIGINFO));

  signal(SIGURG, ignore), signal(SIGPIPE, SIG_IGN);
  CHECK(short_loss() == RNNT_OK);
  CHECK(!sigaction(SIGURG, NULL, &action) && action.sa_handler == ignore && action.sa_flags & SA_ONSTACK);
  CHECK(!sigaction(SIGPIPE, NULL, &action) && action.sa_handler == SIG_IGN);

  /* If one of Go's threads took this signal, it would end the process. */
  sigset_t waited;
  int number;
  sigemptyset(&waited), sigaddset(&waited, SIGTERM), pthread_sigmask(SIG_BLOCK, &waited, NULL);
  kill(getpid(), SIGTERM);
  CHECK(!sigwait(&waited, &number));
}

static void test_rounding(void) {
  CHECK(!fesetround(FE_UPWARD) && short_loss() == RNNT_OK && fegetround() == FE_UPWARD);
  const float upward = last_cost;
  CHECK(!fesetround(FE_DOWNWARD) && short_loss() == RNNT_OK && fegetround() == FE_DOWNWARD);
  CHECK(last_cost == upward);
}

static int cores_of(pid_t thread) {
  cpu_set_t cores[8];
  CHECK(!sched_getaffinity(thread, sizeof cores, cores));
  return CPU_COUNT_S(sizeof cores, cores);
}

/* As when a plugin brings in OpenMP: its symbols are not global, and loading it binds this thread. */
static void test_openmp(void) {
  const int given = cores_of(0);
  int others = 0;
  setenv("OMP_PROC_BIND", "true", 1), setenv("OMP_PLACES", "threads", 1);
  CHECK(dlopen("libgomp.so.1", RTLD_NOW | RTLD_LOCAL) && cores_of(0) == 1);
  CHECK(short_loss() == RNNT_OK && cores_of(0) == 1);
  DIR *const tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) {
    const pid_t thread = atoi(task->d_name);
    if (!thread || thread == getpid()) continue;
    for (int waits = 0; cores_of(thread) != given; waits++) CHECK(waits < 3000 && !usleep(10000)); /* it may not have run yet */
    others++;
  }
  CHECK(others > 0);
}

static pthread_t caller;

static int stop_at_zero(void *left) {
  CHECK(pthread_equal(pthread_self(), caller));
  return --*(int *)left == 0;
}

static void interrupt(void) {
  int left = 2;
  caller = pthread_self();
  CHECK(rnnt_set_interrupt(stop_at_zero, &left) == RNNT_OK);
  CHECK(loss(T, U, H) == RNNT_INTERRUPTED && left == 0 && strstr(rnnt_last_error(), "interrupted"));
  CHECK(loss(200, U, 4) == RNNT_OK); /* long enough to be checked */
  CHECK(rnnt_set_interrupt(NULL, NULL) == RNNT_OK && loss(200, U, 4) == RNNT_OK);
}

/* Few logits or none, and a large lattice. */
static void interrupt_lattices(void) {
  int32_t frames = 1024, labels = 511;
  float cost;
  const rnnt_problem lengths = {
      .size = sizeof lengths, .blank = 1, .logit_lengths = {&frames, RNNT_I32, 1, {1}}, .target_lengths = {&labels, RNNT_I32, 1, {1}}};
  rnnt_problem problems[] = {lengths, lengths};
  problems[0].blank_scores = (rnnt_tensor){zeros, RNNT_F32, 3, {1, frames, labels + 1}};
  problems[0].label_scores = (rnnt_tensor){zeros, RNNT_F32, 3, {1, frames, labels}};
  problems[1].logits = (rnnt_tensor){zeros, RNNT_F32, 4, {1, frames, 1, 2}};
  problems[1].ranges = (rnnt_tensor){zeros, RNNT_I32, 3, {1, frames, 1}};
  problems[1].targets = (rnnt_tensor){zeros, RNNT_I32, 2, {1, labels}};
  const rnnt_workspace w = {memory, sizeof memory, NULL, 0};
  const rnnt_tensor out = {&cost, RNNT_F32, 1, {1}};
  for (int i = 0; i < 2; i++) {
    int left = 1;
    CHECK(rnnt_set_interrupt(stop_at_zero, &left) == RNNT_OK && rnnt_forward(&problems[i], &w, &out) == RNNT_INTERRUPTED);
  }
}

static void test_interrupt(void) {
  interrupt();
  in_child(interrupt);
  interrupt_lattices();
}

static void leave_spare(size_t mib) {
  size_t pages;
  struct rlimit limit;
  FILE *const file = fopen("/proc/self/statm", "r");
  CHECK(fscanf(file, "%zu", &pages) == 1 && !fclose(file) && !getrlimit(RLIMIT_AS, &limit));
  limit.rlim_cur = pages * sysconf(_SC_PAGESIZE) + (mib << 20);
  CHECK(!setrlimit(RLIMIT_AS, &limit));
}

/* The least room in which the library agrees to start is enough, even if the program then takes all that is left. */
static void find_least_room(void) {
  rnnt_status status;
  size_t mib = 2;
  for (leave_spare(mib); (status = short_loss()) != RNNT_OK; leave_spare(mib += 1))
    CHECK(status == RNNT_OUT_OF_MEMORY && strstr(rnnt_last_error(), "ulimit -v"));
  CHECK(mib > 600);
  for (int i = 0; i < 20; i++) {
    CHECK(short_loss() == RNNT_OK);
    while (mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) continue;
  }
}

static void test_address_space(void) {
  in_child(find_least_room);
  CHECK(short_loss() == RNNT_OK);
  in_child(find_least_room);
}

static void refused(void) { CHECK(short_loss() == RNNT_FORKED && strstr(rnnt_last_error(), "replaced") && strstr(rnnt_last_error(), "spawn")); }

/* As when the package is upgraded under a running program. */
static void test_replaced(void) {
  Dl_info library;
  CHECK(short_loss() == RNNT_OK);
  CHECK(dladdr(dlsym(RTLD_DEFAULT, "rnnt_forward"), &library) && !utimensat(AT_FDCWD, library.dli_fname, NULL, 0));
  in_child(refused);
  CHECK(short_loss() == RNNT_OK);
}

int main(int argc, char **argv) {
  const struct { const char *name; void (*run)(void); } tests[] = {
      {"untouched", test_untouched}, {"OpenMP", test_openmp}, {"rounding", test_rounding},
      {"interrupt", test_interrupt}, {"address space", test_address_space}, {"replaced", test_replaced}};
  CHECK(argc == 2);
  for (size_t i = 0; i < sizeof tests / sizeof *tests; i++)
    if (!strcmp(argv[1], tests[i].name)) return tests[i].run(), 0;
  return 2;
}

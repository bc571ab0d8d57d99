// A GPU made of fibers: it runs the kernels' own source on the host, and is strict
// about what a driver's caller may do. cuda.cpp and its siblings give it vendors' names.
#pragma once
#include <cstddef>
#include <cstdint>

namespace machine {

constexpr int kDevices = 2;
constexpr unsigned kDefaultShared = 48 << 10, kMaxShared = 227 << 10;

// The numbers that CUDA and HIP both use.
enum Status { kOk = 0, kInvalidValue = 1, kOutOfMemory = 2, kNoDevice = 100, kInvalidContext = 201, kBadHandle = 400, kNotFound = 500, kLaunchFailed = 719, kCaptureUnsupported = 900 };

// Tests set these through standin_set, or through the environment as STANDIN_LANES and so on.
int setting(const char *name, int otherwise);
int lanes();

// Every entry point starts with this. It counts the call, and returns the status that a test planted for it.
int enter(const char *function);
#define ENTER() \
  if (int planted = machine::enter(__func__)) return planted

// The kernels. `device` is the caller's current one, or -1.
struct Kernel {
  void (*run)(void *const *parameters);
  size_t parameter_bytes[2];
  unsigned max_threads;
};
struct Launch {
  unsigned blocks, threads, shared_bytes;
  void *const *parameters;
};
int find_kernel(int device, const char *name, void **function);
int allow_shared(void *function, unsigned bytes);
int launch(int device, void *function, const Launch &launch);
const Kernel *kernel_named(const char *name);
bool run_grid(const Kernel &kernel, const Launch &launch);

// Memory ends at a page that cannot be touched, and belongs to a device, or with -1 to the host.
int alloc(int device, size_t bytes, void **p);
int release(void *p);
// Memory that alloc did not make, such as a PyTorch tensor's, passes.
bool reachable(int device, const void *p);
bool state_reachable(int device, const void *problem);

// With the setting OTHER_CAPTURE, another thread is capturing a graph in the global mode. A wait or an
// allocation then breaks that capture, and fails, unless its own thread's capture mode is relaxed.
int exchange_capture_mode(int mode);
bool breaks_capture();

// A stream whose handle is this number is being captured.
constexpr uintptr_t kCapturingStream = 0xca;
// Whether NVIDIA's driver is told to ignore machine code.
bool forces_ptx();

// A handle that no test gives to a stream of its own.
uintptr_t new_stream();

}  // namespace machine

// Called by the kernels.
int thread_index();
int block_index();
void *dynamic_shared();
void barrier();
unsigned shuffle_xor(unsigned value, int mask);
// A thread that polls lets the others run. If none of them notes any progress, the launch fails.
void let_others_run();
void note_progress();

// The stand-in's memory, handles, settings and counters.
#include "machine.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace {

constexpr size_t kPage = 4096, kDeviceBytes = size_t(16) << 30;

struct Allocation {
  int device;
  size_t bytes, mapped;
};

struct Function {
  int device;
  const machine::Kernel *kernel;
  unsigned shared_limit = machine::kDefaultShared;
};

std::mutex mutex, grid_mutex;
std::map<std::string, int> settings;
std::map<const char *, Allocation> allocations;
std::map<std::pair<int, const machine::Kernel *>, Function> functions;

int count(const std::string &name, int by) {
  std::lock_guard lock(mutex);
  return settings[name] += by;
}

}  // namespace

// Settings: LANES, DEVICES, VERSION, ARCH, and FAIL_AT, which makes the call with that value of CALLS fail, with FAIL_WITH if that is set.
// Counters: CALLS, each function's name, LAUNCHES0 and LAUNCHES1, ALLOCATIONS, STREAM (that of the last work queued),
// and QUEUED7 for the work queued on stream 7.
extern "C" void standin_set(const char *name, int value) {
  std::lock_guard lock(mutex);
  settings[name] = value;
  if (!strcmp(name, "STREAM")) settings["QUEUED" + std::to_string(value)]++;
}

extern "C" int standin_get(const char *name) { return machine::setting(name, 0); }

int machine::setting(const char *name, int otherwise) {
  std::lock_guard lock(mutex);
  if (auto found = settings.find(name); found != settings.end()) return found->second;
  const char *text = getenv((std::string("STANDIN_") + name).c_str());
  return text ? atoi(text) : otherwise;
}

int machine::lanes() { return setting("LANES", STANDIN_LANES); }

int machine::enter(const char *function) {
  count(function, 1);
  return count("CALLS", 1) == setting("FAIL_AT", 0) ? setting("FAIL_WITH", kLaunchFailed) : kOk;
}

static thread_local int capture_mode;
int machine::exchange_capture_mode(int mode) { return std::exchange(capture_mode, mode); }
bool machine::breaks_capture() { return capture_mode != 2 && setting("OTHER_CAPTURE", 0); }

bool machine::forces_ptx() {
  const char *value = getenv("CUDA_FORCE_PTX_JIT") ? getenv("CUDA_FORCE_PTX_JIT") : getenv("CUDA_FORCE_JIT");
  return value && atoi(value);
}

uintptr_t machine::new_stream() { return 1000 + count("STREAMS", 1); }

int machine::find_kernel(int device, const char *name, void **function) {
  const Kernel *kernel = kernel_named(name);
  if (!kernel) return kNotFound;
  std::lock_guard lock(mutex);
  *function = &(functions[{device, kernel}] = {device, kernel});
  return kOk;
}

int machine::allow_shared(void *function, unsigned bytes) {
  if (bytes > kMaxShared) return kInvalidValue;
  static_cast<Function *>(function)->shared_limit = bytes;
  return kOk;
}

int machine::launch(int device, void *function, const Launch &l) {
  const Function &f = *static_cast<Function *>(function);
  if (f.device != device) return kBadHandle;
  if (l.blocks == 0 || l.threads == 0 || l.threads > f.kernel->max_threads || l.shared_bytes > f.shared_limit || !state_reachable(device, l.parameters[0])) return kInvalidValue;
  count("LAUNCHES" + std::to_string(device), 1);
  std::lock_guard lock(grid_mutex);
  return run_grid(*f.kernel, l) ? kOk : kLaunchFailed;
}

int machine::alloc(int device, size_t bytes, void **p) {
  if (breaks_capture()) return kCaptureUnsupported;
  if (bytes == 0) return kInvalidValue;
  if (bytes > kDeviceBytes) return kOutOfMemory;
  const size_t aligned = (bytes + 15) / 16 * 16, mapped = (aligned + kPage - 1) / kPage * kPage;
  char *base = static_cast<char *>(mmap(nullptr, mapped + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (base == MAP_FAILED || mprotect(base + mapped, kPage, PROT_NONE)) return kOutOfMemory;
  char *start = base + mapped - aligned;
  if (bytes < (1 << 20)) memset(start, 0xff, bytes);  // new memory holds anything
  count("ALLOCATIONS", 1);
  std::lock_guard lock(mutex);
  allocations[start] = {device, bytes, mapped};
  *p = start;
  return kOk;
}

int machine::release(void *p) {
  count("ALLOCATIONS", -1);
  std::lock_guard lock(mutex);
  auto found = allocations.find(static_cast<char *>(p));
  if (found == allocations.end()) return kInvalidValue;
  munmap(reinterpret_cast<void *>(uintptr_t(p) / kPage * kPage), found->second.mapped + kPage);
  allocations.erase(found);
  return kOk;
}

bool machine::reachable(int device, const void *p) {
  std::lock_guard lock(mutex);
  auto found = allocations.upper_bound(static_cast<const char *>(p));
  if (found == allocations.begin()) return true;
  const auto &[start, allocation] = *--found;
  return p >= start + allocation.bytes || allocation.device == device || allocation.device < 0;
}

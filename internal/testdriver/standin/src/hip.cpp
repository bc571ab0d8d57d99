// The part of AMD's HIP runtime that the loss uses. A test also compiles this file after AMD's
// own header, in place of the declarations below, so every signature here is the real one.
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "machine.h"

#ifndef HIP_INCLUDE_HIP_HIP_RUNTIME_API_H
enum hipError_t : int {};
enum hipMemcpyKind { hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice };
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone, hipStreamCaptureStatusActive };
enum hipStreamCaptureMode : int {};
enum { hipErrorInvalidDevice = 101, hipErrorInvalidImage = 200, hipErrorNoBinaryForGpu = 209 };
using hipModule_t = struct ihipModule_t *;
using hipFunction_t = struct ihipModuleSymbol_t *;
using hipStream_t = struct ihipStream_t *;
using hipEvent_t = struct ihipEvent_t *;
struct hipDeviceProp_tR0600 {
  char name[256], skipped[52];
  int warpSize, skipped_too[19], multiProcessorCount;
  char more[768], gcnArchName[256], rest[56];
};
#endif

using namespace machine;

namespace {

thread_local int device, last_error;

hipError_t status(int value) {
  if (value != kOk) last_error = value;
  return hipError_t(value);
}

#define ENTER_HIP() \
  if (int planted = enter(__func__)) return status(planted)

// With a hook, it runs the kernels in place of the fibers, and hears of all memory.
enum Event { kLoad, kLaunch, kAlloc, kFree };
int (*hook)(uintptr_t owner, Event, const void *p, uintptr_t a, uintptr_t b, const void *q);
uintptr_t hook_owner;

std::mutex mutex;
std::string chosen_targets;
std::map<void *, std::pair<int, std::string>> functions;  // the device and name of each

// What an event stands for: so much of a stream's work.
struct Mark {
  int device, queued;
  std::string stream;
};
std::deque<Mark> events;

// Targets come from standin_targets or STANDIN_TARGETS: one for all devices, or two with a comma between.
std::string target_of(int index) {
  const char *variable = getenv("STANDIN_TARGETS");
  const std::string all = !chosen_targets.empty() ? chosen_targets : variable ? variable : lanes() == 64 ? "gfx942:sramecc+:xnack-" : "gfx1100";
  const size_t comma = all.find(',');
  return index == 0 ? all.substr(0, comma) : all.substr(comma + 1);
}

int check_image(const char *image, size_t *size) {
  const auto *header = reinterpret_cast<const Elf64_Ehdr *>(image);
  if (uintptr_t(image) % 8 || memcmp(image, ELFMAG, SELFMAG) || header->e_machine != EM_AMDGPU) return hipErrorInvalidImage;
  *size = header->e_shoff + header->e_shnum * header->e_shentsize;
  const std::string target = target_of(device), triple = "amdgcn-amd-amdhsa--" + target.substr(0, target.find(':'));
  return memmem(image, *size, triple.data(), triple.size()) ? int(kOk) : int(hipErrorNoBinaryForGpu);
}

hipError_t allocate(int owner, size_t bytes, void **p) {
  const int result = alloc(owner, bytes, p);
  return status(result == kOk && hook ? hook(hook_owner, kAlloc, *p, bytes, 0, nullptr) : result);
}

hipError_t deallocate(void *p) {
  if (hook) hook(hook_owner, kFree, p, 0, 0, nullptr);
  return status(release(p));
}

hipError_t copy(void *dst, const void *src, size_t bytes, hipMemcpyKind kind) {
  // The host's side must be memory that no device owns.
  const int to = kind == hipMemcpyDeviceToHost ? -1 : device, from = kind == hipMemcpyHostToDevice ? -1 : device;
  if (kind < hipMemcpyHostToDevice || kind > hipMemcpyDeviceToDevice || !reachable(to, dst) || !reachable(from, src)) return status(kInvalidValue);
  return memmove(dst, src, bytes), status(kOk);
}

}  // namespace

extern "C" {

void standin_set(const char *name, int value);
int standin_device() { return device; }
int standin_failed(int value) { return status(value); }
bool standin_is(const char *target) { return target_of(device).rfind(target, 0) == 0; }
void standin_targets(const char *targets) { chosen_targets = targets; }
void standin_hook(decltype(hook) function, uintptr_t owner) { hook = function, hook_owner = owner; }

const char *hipGetErrorName(hipError_t) { return "hipErrorStandIn"; }
const char *hipGetErrorString(hipError_t) { return "the stand-in refused"; }

hipError_t hipGetLastError() {
  const int last = last_error;
  return last_error = kOk, hipError_t(last);
}

hipError_t hipRuntimeGetVersion(int *version) { ENTER_HIP(); return *version = setting("HIP_VERSION", 70125424), status(kOk); }
hipError_t hipInit(unsigned flags) { ENTER_HIP(); return status(flags ? kInvalidValue : setting("DEVICES", kDevices) ? kOk : kNoDevice); }
hipError_t hipGetDeviceCount(int *count) { ENTER_HIP(); return *count = setting("DEVICES", kDevices), status(kOk); }

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *p, int index) {
  ENTER_HIP();
  if (index < 0 || index >= setting("DEVICES", kDevices)) return status(hipErrorInvalidDevice);
  memset(p, 0x55, sizeof *p);
  snprintf(p->name, sizeof p->name, "stand-in of %d lanes", lanes());
  snprintf(p->gcnArchName, sizeof p->gcnArchName, "%s", target_of(index).c_str());
  p->warpSize = lanes(), p->multiProcessorCount = 2;
  return status(kOk);
}

hipError_t hipGetDevice(int *index) { ENTER_HIP(); return *index = device, status(kOk); }
hipError_t hipDeviceSynchronize() { ENTER_HIP(); return status(kOk); }

// No failure can be planted here, since a caller could do nothing about one on its way back.
hipError_t hipSetDevice(int index) {
  if (index < 0 || index >= setting("DEVICES", kDevices)) return status(hipErrorInvalidDevice);
  return device = index, status(kOk);
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  ENTER_HIP();
  size_t size;
  if (int refused = check_image(static_cast<const char *>(image), &size)) return status(refused);
  *module = hipModule_t(uintptr_t(device + 1));
  return status(hook ? hook(hook_owner, kLoad, image, size, 0, nullptr) : kOk);
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  ENTER_HIP();
  void *found;
  if (int(uintptr_t(module)) != device + 1) return status(kBadHandle);
  if (int missing = find_kernel(device, name, &found)) return status(missing);
  std::lock_guard lock(mutex);
  functions[found] = {device, name};
  return *function = hipFunction_t(found), status(kOk);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                                 unsigned block_z, unsigned shared, hipStream_t stream, void **parameters, void **extra) {
  ENTER_HIP();
  if (grid_y * grid_z * block_y * block_z != 1 || extra) return status(kInvalidValue);
  standin_set("STREAM", int(uintptr_t(stream)));
  if (!hook) return status(launch(device, function, {blocks, threads, shared, parameters}));
  const auto [owner, name] = (std::lock_guard(mutex), functions[function]);
  std::string packed;  // the problem block's size keeps what follows aligned
  for (int i = 0; i < 2; i++) packed.append(static_cast<char *>(parameters[i]), kernel_named(name.c_str())->parameter_bytes[i]);
  const uintptr_t grid[] = {blocks, threads, shared};
  return status(owner != device ? kBadHandle : hook(hook_owner, kLaunch, name.c_str(), uintptr_t(grid), packed.size(), packed.data()));
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *capture) {
  ENTER_HIP();
  *capture = uintptr_t(stream) == kCapturingStream ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return status(kOk);
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  ENTER_HIP();
  return *mode = hipStreamCaptureMode(exchange_capture_mode(*mode)), status(kOk);
}

hipError_t hipMalloc(void **p, size_t bytes) { ENTER_HIP(); return allocate(device, bytes, p); }
hipError_t hipHostMalloc(void **p, size_t bytes, unsigned) { ENTER_HIP(); return allocate(-1, bytes, p); }
hipError_t hipFree(void *p) { ENTER_HIP(); return deallocate(p); }

hipError_t hipMemcpy(void *dst, const void *src, size_t bytes, hipMemcpyKind kind) { ENTER_HIP(); return copy(dst, src, bytes, kind); }

hipError_t hipMemcpyAsync(void *dst, const void *src, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  ENTER_HIP();
  standin_set("STREAM", int(uintptr_t(stream)));
  return copy(dst, src, bytes, kind);
}

// Flag 1 keeps a stream from waiting for the default one, which would break a capture.
hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) { ENTER_HIP(); return *stream = hipStream_t(new_stream()), status(flags == 1 ? kOk : kInvalidValue); }
hipError_t hipStreamDestroy(hipStream_t) { ENTER_HIP(); return status(kOk); }
hipError_t hipStreamSynchronize(hipStream_t stream) { ENTER_HIP(); return status(breaks_capture() || uintptr_t(stream) == kCapturingStream ? kCaptureUnsupported : kOk); }

hipError_t hipMemsetAsync(void *p, int value, size_t bytes, hipStream_t) { ENTER_HIP(); return memset(p, value, bytes), status(kOk); }

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned) {
  ENTER_HIP();
  std::lock_guard lock(mutex);
  return *event = hipEvent_t(&events.emplace_back(Mark{device})), status(kOk);
}

// FINISHED7 counts the work on stream 7 that the host has waited for.
hipError_t hipEventSynchronize(hipEvent_t event) {
  ENTER_HIP();
  if (breaks_capture()) return status(kCaptureUnsupported);
  const Mark &mark = *reinterpret_cast<Mark *>(event);
  const std::string finished = "FINISHED" + mark.stream;
  std::lock_guard lock(mutex);
  if (mark.queued > setting(finished.c_str(), 0)) standin_set(finished.c_str(), mark.queued);
  return status(kOk);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  ENTER_HIP();
  Mark &mark = *reinterpret_cast<Mark *>(event);
  if (mark.device != device) return status(kBadHandle);
  if (uintptr_t(stream) == kCapturingStream) return status(kCaptureUnsupported);
  mark.stream = std::to_string(uintptr_t(stream));
  mark.queued = setting(("QUEUED" + mark.stream).c_str(), 0);
  return status(kOk);
}
}

// The part of NVIDIA's driver API that the loss uses. A primary context is its device's number plus 1,
// and any other that plus a multiple of 16. A stream belongs to the context that STREAM_CONTEXT gives, or to none.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "machine.h"

using namespace machine;

static thread_local std::vector<uintptr_t> contexts;
static int current() { return contexts.empty() ? -1 : int(contexts.back()) % 16 - 1; }

#define ENTER_CONTEXT() \
  ENTER();              \
  if (current() < 0) return kInvalidContext

static int copy(void *dst, const void *src, size_t bytes) {
  if (!reachable(current(), dst) || !reachable(current(), src)) return kInvalidValue;
  memmove(dst, src, bytes);
  return kOk;
}

extern "C" {

void standin_set(const char *name, int value);

int cuGetErrorName(int, const char **name) { return *name = "CUDA_ERROR_STAND_IN", kOk; }
int cuGetErrorString(int, const char **text) { return *text = "the stand-in refused", kOk; }
int cuDriverGetVersion(int *version) { ENTER(); return *version = setting("VERSION", 12090), kOk; }
int cuInit(unsigned) { ENTER(); return setting("DEVICES", kDevices) ? kOk : kNoDevice; }
int cuDeviceGetCount(int *count) { ENTER(); return *count = setting("DEVICES", kDevices), kOk; }
int cuDeviceGet(int *device, int index) { ENTER(); return *device = index, kOk; }
int cuDeviceGetName(char *name, int size, int) { ENTER(); return snprintf(name, size, "stand-in of %d lanes", lanes()), kOk; }

int cuDeviceGetAttribute(int *value, int attribute, int) {
  ENTER();
  switch (attribute) {
    case 10: return *value = lanes(), kOk;
    case 16: return *value = 2, kOk;
    case 75: return *value = setting("ARCH", 90) / 10, kOk;
    case 76: return *value = setting("ARCH", 90) % 10, kOk;
    case 133: return *value = setting("MPS", 0), setting("VERSION", 12090) < 12030 ? kInvalidValue : kOk;
  }
  return kInvalidValue;
}

int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) { ENTER(); return *context = device + 1, kOk; }
int cuCtxPushCurrent_v2(uintptr_t context) { ENTER(); return contexts.push_back(context), kOk; }
int cuCtxGetCurrent(uintptr_t *context) { ENTER(); return *context = contexts.empty() ? 0 : contexts.back(), kOk; }
int cuCtxGetDevice(int *device) { ENTER_CONTEXT(); return *device = current(), kOk; }
int cuCtxGetId(uintptr_t context, unsigned long long *id) { ENTER(); return *id = context + setting("CONTEXT_ID", 0), kOk; }
int cuStreamGetCtx(uintptr_t, uintptr_t *context) { ENTER(); return *context = setting("STREAM_CONTEXT", 0), kOk; }
int cuThreadExchangeStreamCaptureMode(int *mode) { ENTER(); return *mode = exchange_capture_mode(*mode), kOk; }
int standin_device() { return current(); }
int cuCtxSynchronize() { ENTER_CONTEXT(); return kOk; }

int cuCtxPopCurrent_v2(uintptr_t *context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  ENTER();
  return kOk;
}

int cuModuleLoadData(uintptr_t *module, const void *image) {
  ENTER_CONTEXT();
  const unsigned char fatbin[] = {0x50, 0xed, 0x55, 0xba};
  *module = contexts.back();
  return uintptr_t(image) % 8 || memcmp(image, fatbin, sizeof fatbin) ? kInvalidValue : kOk;
}

int cuModuleGetFunction(void **function, uintptr_t module, const char *name) {
  ENTER_CONTEXT();
  if (module != contexts.back()) return kBadHandle;
  // Hopper's own kernels are not in the PTX, if the driver must take that.
  return forces_ptx() && strstr(name, "fused") ? kNotFound : find_kernel(current(), name, function);
}

int cuFuncSetAttribute(void *function, int attribute, int value) { ENTER_CONTEXT(); return attribute == 8 ? allow_shared(function, value) : kInvalidValue; }

int cuLaunchKernel(void *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared, uintptr_t stream, void **parameters, void **extra) {
  ENTER_CONTEXT();
  if (grid_y * grid_z * block_y * block_z != 1 || extra) return kInvalidValue;
  standin_set("STREAM", int(stream));
  standin_set("CONTEXT", int(contexts.back()));
  return launch(current(), function, {blocks, threads, shared, parameters});
}

int cuStreamIsCapturing(uintptr_t stream, int *status) { ENTER_CONTEXT(); return *status = stream == kCapturingStream, kOk; }

int cuMemAlloc_v2(void **p, size_t bytes) { ENTER_CONTEXT(); return alloc(current(), bytes, p); }
int cuMemHostAlloc(void **p, size_t bytes, unsigned) { ENTER_CONTEXT(); return alloc(-1, bytes, p); }
int cuMemFree_v2(void *p) { ENTER_CONTEXT(); return release(p); }
int cuMemcpyHtoD_v2(void *dst, const void *src, size_t bytes) { ENTER_CONTEXT(); return copy(dst, src, bytes); }
int cuMemcpyDtoH_v2(void *dst, const void *src, size_t bytes) { ENTER_CONTEXT(); return copy(dst, src, bytes); }
int cuMemcpyDtoD_v2(void *dst, const void *src, size_t bytes) { ENTER_CONTEXT(); return copy(dst, src, bytes); }

int cuMemcpyHtoDAsync_v2(void *dst, const void *src, size_t bytes, uintptr_t stream) { ENTER_CONTEXT(); return standin_set("STREAM", int(stream)), copy(dst, src, bytes); }
int cuMemcpyDtoHAsync_v2(void *dst, const void *src, size_t bytes, uintptr_t stream) { ENTER_CONTEXT(); return standin_set("STREAM", int(stream)), copy(dst, src, bytes); }

// Flag 1 keeps a stream from waiting for the default one, which would break a capture.
int cuStreamCreate(uintptr_t *stream, unsigned flags) { ENTER_CONTEXT(); return *stream = new_stream(), flags == 1 ? kOk : kInvalidValue; }
int cuStreamDestroy_v2(uintptr_t) { ENTER_CONTEXT(); return kOk; }
int cuStreamSynchronize(uintptr_t stream) { ENTER_CONTEXT(); return breaks_capture() || stream == kCapturingStream ? kCaptureUnsupported : kOk; }

int cuMemsetD8Async(void *p, unsigned char value, size_t bytes, uintptr_t stream) {
  ENTER_CONTEXT();
  standin_set("STREAM", int(stream));
  return memset(p, value, bytes), kOk;
}

int cuEventCreate(uintptr_t *event, unsigned) { ENTER_CONTEXT(); return *event = contexts.back(), kOk; }
int cuEventSynchronize(uintptr_t) { ENTER_CONTEXT(); return breaks_capture() ? kCaptureUnsupported : kOk; }

int cuEventRecord(uintptr_t event, uintptr_t stream) {
  ENTER_CONTEXT();
  standin_set("STREAM", int(stream));
  return event != contexts.back() ? kBadHandle : stream == kCapturingStream ? kCaptureUnsupported : kOk;
}
}

// The parts of hipBLASLt and rocBLAS that the joiner uses. They refuse what the real ones refuse, and also
// what those would accept and then get wrong, or compute in an order that varies.
// They also have the real ones' reported faults at large sizes.
// Settings: LT_LACKS is a hipDataType plus 1, for whose GEMMs with a wider result hipBLASLt has no algorithm, as
// gfx90a's has none for bfloat16. LT_WANTS_WORKSPACE makes it offer an algorithm that needs more than it may have.
// With LT_NO_F64_BIAS it has no bias epilogue in float64, as in ROCm 6. DESTROYED is a stream that no longer exists.
#include <string>

#include "blas.h"

extern "C" int standin_device();
extern "C" int standin_failed(int status);
extern "C" bool standin_is(const char *target);

// A function that allocates or launches fails in the runtime, which keeps that status for the thread.
#define ENTER_RUNTIME() \
  if (int planted = machine::enter(__func__)) return standin_failed(planted)

namespace {

using blas::Layout;
using machine::setting;

enum { kOperationNone = 111, kOperationTranspose = 112 };

// A handle belongs to one device, and has flags in its memory that two streams must not use at once.
struct Handle {
  int device = standin_device();
  uintptr_t last_stream = 0;  // where creating it zeroes the flags
  int ticket = queue(0);
  // rocBLAS alone has these.
  uintptr_t stream = 0;
  bool atomics = true;
  size_t workspace_bytes = 32 << 20;

  static int queue(uintptr_t stream) {
    standin_set("STREAM", int(stream));
    return setting(("QUEUED" + std::to_string(stream)).c_str(), 0);
  }

  bool take_turn(uintptr_t on) {
    if (device != standin_device()) return false;
    if (on == machine::kCapturingStream) return queue(on), true;  // it does not run yet
    if (on != last_stream && setting(("FINISHED" + std::to_string(last_stream)).c_str(), 0) < ticket) return false;
    return last_stream = on, ticket = queue(on), true;
  }
};

bool is_operation(u64 value) { return value == kOperationNone || value == kOperationTranspose; }

// On gfx1201, both libraries launch too few blocks for more than 2^19 columns of float32 or float64.
void limit_columns(blas::Gemm &g) {
  if (standin_is("gfx1201") && g.la.type <= blas::kF64) g.most_columns = 1 << 19;
}

namespace lt {

enum { kInvalidValue = 3, kExecutionFailed = 5, kInternalError = 6 };
enum { kCompute32 = 2, kCompute64 = 7 };
enum { kTransA, kTransB, kEpilogue, kBias, kEpilogueNone = 1, kEpilogueBias = 4 };
enum { kBatchCount, kBatchStride, kMaxWorkspace = 1 };

struct Desc {
  int scale_type;
  u64 attributes[4] = {kOperationNone, kOperationNone, kEpilogueNone, 0};

  blas::Gemm gemm(const Layout *a, const Layout *b, const Layout *d) const {
    return {*a, *b, *d, attributes[kTransA] == kOperationTranspose, attributes[kTransB] == kOperationTranspose, scale_type};
  }
};

struct Algorithm {
  u64 index, unused, max_workspace_bytes;
};

struct Result {
  Algorithm algorithm;
  u64 workspace_bytes, rest[3];
};

struct Preference {
  u64 max_workspace_bytes = 0;
};

// An algorithm is for one shape, which its index stands for.
u64 index_of(const blas::Gemm &g) { return ((g.ld.rows * 31 + g.ld.columns) * 31 + g.depth()) * 31 + g.ld.batch + g.la.type; }

template <class T>
int set(u64 &attribute, const void *value, size_t bytes) {
  return bytes < sizeof(T) ? kInvalidValue : (attribute = *static_cast<const T *>(value), 0);
}

}  // namespace lt

namespace roc {

enum { kNotImplemented = 2, kInvalidPointer = 3, kInvalidSize = 4, kInternalError = 6, kInvalidValue = 11 };

int type_of(int type) { return type == 150 ? blas::kF16 : type == 151 ? blas::kF32 : type == 152 ? blas::kF64 : type == 168 ? blas::kBF16 : -1; }

}  // namespace roc

}  // namespace

extern "C" {

int hipblasLtCreate(Handle **handle) { ENTER_RUNTIME(); return *handle = new Handle, 0; }

int hipblasLtMatmulDescCreate(lt::Desc **desc, int compute_type, int scale_type) {
  ENTER();
  if (compute_type != (scale_type == blas::kF64 ? lt::kCompute64 : lt::kCompute32) || scale_type > blas::kF64) return lt::kInvalidValue;
  return *desc = new lt::Desc{scale_type}, 0;
}

int hipblasLtMatmulDescSetAttribute(lt::Desc *desc, int attribute, const void *value, size_t bytes) {
  ENTER();
  if (attribute < 0 || attribute > lt::kBias) return lt::kInvalidValue;
  return (attribute == lt::kBias ? lt::set<u64> : lt::set<u32>)(desc->attributes[attribute], value, bytes);
}

int hipblasLtMatrixLayoutCreate(Layout **layout, int type, u64 rows, u64 columns, i64 pitch) {
  ENTER();
  return *layout = new Layout{type, i64(rows), i64(columns), pitch}, 0;
}

int hipblasLtMatrixLayoutSetAttribute(Layout *layout, int attribute, const void *value, size_t bytes) {
  ENTER();
  if (attribute == lt::kBatchCount) return lt::set<u32>(reinterpret_cast<u64 &>(layout->batch), value, bytes);
  return attribute == lt::kBatchStride ? lt::set<u64>(reinterpret_cast<u64 &>(layout->batch_stride), value, bytes) : lt::kInvalidValue;
}

int hipblasLtMatmulPreferenceCreate(lt::Preference **p) { ENTER(); return *p = new lt::Preference, 0; }

int hipblasLtMatmulPreferenceSetAttribute(lt::Preference *p, int attribute, const void *value, size_t bytes) {
  ENTER();
  return attribute == lt::kMaxWorkspace ? lt::set<u64>(p->max_workspace_bytes, value, bytes) : lt::kInvalidValue;
}

int hipblasLtMatmulDescDestroy(lt::Desc *desc) { delete desc; ENTER(); return 0; }
int hipblasLtMatrixLayoutDestroy(Layout *layout) { delete layout; ENTER(); return 0; }
int hipblasLtMatmulPreferenceDestroy(lt::Preference *p) { delete p; ENTER(); return 0; }

int hipblasLtMatmulAlgoGetHeuristic(Handle *, lt::Desc *desc, Layout *a, Layout *b, Layout *c, Layout *d, lt::Preference *p, int wanted,
                                    lt::Result *results, int *found) {
  ENTER();
  if (wanted < 1) return lt::kInvalidValue;
  const blas::Gemm g = desc->gemm(a, b, d);
  const bool lacking = setting("LT_LACKS", 0) == a->type + 1 && d->type != a->type;
  const bool lacks_bias = setting("LT_NO_F64_BIAS", 0) && d->type == blas::kF64 && desc->attributes[lt::kEpilogue] == lt::kEpilogueBias;
  *found = g.types_agree() && c->type == d->type && !lacking && !lacks_bias;
  *results = {{lt::index_of(g), 0, p->max_workspace_bytes}, p->max_workspace_bytes + setting("LT_WANTS_WORKSPACE", 0)};
  return 0;
}

int hipblasLtMatmul(Handle *handle, lt::Desc *desc, const void *alpha, const void *a, Layout *la, const void *b, Layout *lb, const void *beta,
                    const void *c, Layout *lc, void *d, Layout *ld, const lt::Algorithm *algorithm, void *workspace, size_t workspace_bytes,
                    uintptr_t stream) {
  ENTER_RUNTIME();
  blas::Gemm g = desc->gemm(la, lb, ld);
  const u64 *attributes = desc->attributes;
  const void *bias = attributes[lt::kEpilogue] == lt::kEpilogueBias ? reinterpret_cast<const void *>(attributes[lt::kBias]) : nullptr;
  if (!alpha || !beta || !a || !b || !c || !d || (!workspace && workspace_bytes) || lc != ld || !g.shapes_agree() ||
      !is_operation(attributes[lt::kTransA]) || !is_operation(attributes[lt::kTransB]) || (!bias && attributes[lt::kEpilogue] != lt::kEpilogueNone))
    return lt::kInvalidValue;
  if (!algorithm || algorithm->index != lt::index_of(g) || setting("LT_WANTS_WORKSPACE", 0)) return lt::kInternalError;
  // An algorithm that may have a workspace may join a split sum in any order.
  if (algorithm->max_workspace_bytes || !handle->take_turn(stream)) return lt::kExecutionFailed;
  if (ld->batch > 1) standin_set("BATCH", int(ld->batch));
  if (standin_is("gfx950") && ld->type == blas::kBF16) g.most_bytes = i64(1) << 31;
  limit_columns(g), g.plant("LT_FAULT");
  return g.run(alpha, a, b, beta, c, bias, d, g.depth()), 0;
}

const char *rocblas_status_to_string(int) { return "rocblas_status_stand_in"; }
int rocblas_create_handle(Handle **handle) { ENTER_RUNTIME(); return *handle = new Handle, 0; }
int rocblas_destroy_handle(Handle *handle) { delete handle; ENTER(); return 0; }
int rocblas_set_atomics_mode(Handle *handle, int mode) { ENTER(); return handle->atomics = mode, 0; }

// The real one asks the runtime whether the old stream is being captured.
int rocblas_set_stream(Handle *handle, uintptr_t stream) {
  ENTER();
  if (stream != handle->stream && int(handle->stream) == setting("DESTROYED", -1)) return roc::kInternalError;
  return handle->stream = stream, 0;
}

int rocblas_set_workspace(Handle *handle, void *workspace, size_t bytes) {
  ENTER();
  if (workspace && bytes) handle->workspace_bytes = bytes;  // or else it keeps to memory of its own
  return 0;
}

int rocblas_gemm_strided_batched_ex(Handle *handle, int op_a, int op_b, int m, int n, int k, const void *alpha, const void *a, int a_type, int lda,
                                    i64 stride_a, const void *b, int b_type, int ldb, i64 stride_b, const void *beta, const void *c, int c_type,
                                    int ldc, i64 stride_c, void *d, int d_type, int ldd, i64 stride_d, int batch, int compute_type, int algorithm,
                                    int solution, unsigned flags) {
  ENTER_RUNTIME();
  if (!is_operation(op_a) || !is_operation(op_b) || c_type != d_type || algorithm || solution || flags) return roc::kInvalidValue;
  const bool ta = op_a == kOperationTranspose, tb = op_b == kOperationTranspose;
  blas::Gemm g = {{roc::type_of(a_type), ta ? k : m, ta ? m : k, lda, batch, stride_a},
                  {roc::type_of(b_type), tb ? n : k, tb ? k : n, ldb, batch, stride_b},
                  {roc::type_of(d_type), m, n, ldd, batch, stride_d},
                  ta, tb, roc::type_of(compute_type)};
  if (!g.shapes_agree() || ldc != ldd || stride_c != stride_d) return roc::kInvalidSize;
  if (!alpha || !beta || !a || !b || !c || !d) return roc::kInvalidPointer;
  if (!g.types_agree() || g.la.type < 0) return roc::kNotImplemented;
  // It may pass a GEMM on to hipBLASLt, with its workspace.
  if (handle->atomics || handle->workspace_bytes > 256 || !handle->take_turn(handle->stream)) return roc::kInternalError;
  if (batch > 1) standin_set("BATCH", batch);
  limit_columns(g), g.plant("ROC_FAULT");
  return g.run(alpha, a, b, beta, c, nullptr, d, k), 0;
}
}

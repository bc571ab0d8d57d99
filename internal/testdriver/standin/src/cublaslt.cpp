// The part of cuBLASLt that the joiner uses. With the setting MPS, the process has only a share of the card.
// With LT_SUGGESTIONS below 3, every algorithm that it suggests has large clusters.
// The counter CLUSTER has the shape of the last GEMM's clusters.
#include "blas.h"

using blas::Layout;

namespace {

enum { kNotInitialized = 1, kInvalidValue = 7, kInternalError = 14, kNotSupported = 15, kTransA = 3, kTransB = 4, kEpilogue = 7, kBias = 8 };

struct Desc {
  int scale_type;
  u64 attributes[16];
};

enum { kMaxWorkspace = 1, kReductions = 3, kInComputeType = 2 };

struct Preference {
  u64 attributes[16];
};

enum { kAlgorithmID = 0, kClusterShape = 8, kCluster2x1 = 3, kCluster4x1 = 4, kCluster1x2 = 5, kCluster2x2 = 6 };

struct Algorithm {
  u64 scratch_bytes, reductions, cluster, altered, unused[4];

  // Not every shape of cluster suits every algorithm.
  bool supported() const { return !altered || cluster == kCluster1x2; }
};

struct Result {
  Algorithm algorithm;
  u64 scratch_bytes, rest[3];
};

}  // namespace

extern "C" {

int cublasLtCreate(uintptr_t *handle) {
  ENTER();
  if (machine::forces_ptx()) return kInternalError;
  return *handle = 1, machine::setting("LT_DOES_NOT_START", 0) ? kNotInitialized : 0;
}

int cublasLtMatmulDescCreate(Desc **desc, int, int scale_type) { ENTER(); return *desc = new Desc{scale_type, {}}, 0; }
int cublasLtMatmulDescSetAttribute(Desc *desc, int attribute, const void *value, size_t bytes) { ENTER(); return memcpy(&desc->attributes[attribute], value, bytes), 0; }
int cublasLtMatmulDescDestroy(Desc *desc) { delete desc; ENTER(); return 0; }
int cublasLtMatrixLayoutCreate(Layout **layout, int type, i64 rows, i64 columns, i64 pitch) { ENTER(); return *layout = new Layout{type, rows, columns, pitch}, 0; }
int cublasLtMatrixLayoutSetAttribute(Layout *, int, const void *, size_t) { return kNotSupported; }  // it is given no batches
int cublasLtMatrixLayoutDestroy(Layout *layout) { delete layout; ENTER(); return 0; }
int cublasLtMatmulPreferenceCreate(Preference **p) { ENTER(); return *p = new Preference{{0, 0, 0, 7}}, 0; }
int cublasLtMatmulPreferenceSetAttribute(Preference *p, int attribute, const void *value, size_t bytes) { ENTER(); return memcpy(&p->attributes[attribute], value, bytes), 0; }
int cublasLtMatmulPreferenceDestroy(Preference *p) { delete p; ENTER(); return 0; }

int cublasLtMatmulAlgoGetHeuristic(uintptr_t, const Desc *, const Layout *a, const Layout *, const Layout *, const Layout *, const Preference *p,
                                   int wanted, Result *results, int *found) {
  ENTER();
  if (machine::setting("LT_LACKS", 0) == a->type + 1) return kNotSupported;  // a cudaDataType plus 1
  const u64 clusters[] = {kCluster4x1, kCluster2x2, kCluster2x1};
  *found = std::min(wanted, machine::setting("LT_SUGGESTIONS", 3));
  for (int i = 0; i < *found; i++) results[i] = {{p->attributes[kMaxWorkspace], p->attributes[kReductions], clusters[i]}, p->attributes[kMaxWorkspace]};
  return 0;
}

int cublasLtMatmulAlgoConfigGetAttribute(const Algorithm *algorithm, int attribute, void *value, size_t bytes, size_t *written) {
  if (bytes != (attribute == kAlgorithmID ? 4 : attribute == kClusterShape ? 2 : 0)) return kInvalidValue;
  const u64 answer = attribute == kAlgorithmID ? 66 : algorithm->cluster;
  return memcpy(value, &answer, *written = bytes), 0;
}

int cublasLtMatmulAlgoConfigSetAttribute(Algorithm *algorithm, int attribute, const void *value, size_t bytes) {
  if (attribute != kClusterShape || bytes != 2) return kInvalidValue;
  return algorithm->cluster = *static_cast<const uint16_t *>(value), algorithm->altered = true, 0;
}

int cublasLtMatmulAlgoCheck(uintptr_t, const Desc *, const Layout *, const Layout *, const Layout *, const Layout *, const Algorithm *algorithm,
                            Result *result) {
  ENTER();
  if (!algorithm->supported()) return kNotSupported;
  return result->scratch_bytes = algorithm->scratch_bytes, 0;
}

int cublasLtMatmul(uintptr_t, const Desc *desc, const void *alpha, const void *a, const Layout *la, const void *b, const Layout *lb,
                   const void *beta, const void *c, const Layout *lc, void *d, const Layout *ld, const Algorithm *algorithm, void *scratch,
                   size_t scratch_bytes, uintptr_t stream) {
  ENTER();
  standin_set("STREAM", int(stream));
  blas::Gemm g = {*la, *lb, *ld, desc->attributes[kTransA] != 0, desc->attributes[kTransB] != 0, desc->scale_type};
  if (!g.shapes_agree() || !g.types_agree() || lc != ld || uintptr_t(scratch) % 256) return kNotSupported;
  // The real one may join the parts of a split sum in 16 bits, unless its algorithm was chosen not to.
  if (!algorithm || !algorithm->supported() || algorithm->reductions & ~u64(kInComputeType) || algorithm->scratch_bytes > scratch_bytes) return kNotSupported;
  // Always do what the real one sometimes does: see wholeSteps in cuda/blas.go.
  const i64 terms = scratch_bytes && g.depth() > 64 ? g.depth() / 64 * 64 : g.depth();
  const void *bias = desc->attributes[kEpilogue] ? reinterpret_cast<const void *>(desc->attributes[kBias]) : nullptr;
  // Likewise: see cuda/mps.go.
  if (machine::setting("MPS", 0) && la->type > blas::kF64 && algorithm->cluster != kCluster2x1 && algorithm->cluster != kCluster1x2)
    g.most_columns = ld->columns / 2;
  standin_set("CLUSTER", int(algorithm->cluster));
  g.plant("LT_FAULT");
  return g.run(alpha, a, b, beta, c, bias, d, terms), 0;
}
}

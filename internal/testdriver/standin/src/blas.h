// The textbook's column-major GEMM, which every stand-in BLAS computes with.
#pragma once
#include <algorithm>
#include <cstring>
#include <vector>

#include "machine.h"

#include "elements.cuh"

extern "C" void standin_set(const char *name, int value);

namespace blas {

// The numbers of cudaDataType and hipDataType.
enum Type { kF32 = 0, kF64 = 1, kF16 = 2, kBF16 = 14 };

struct Layout {
  int type;
  i64 rows, columns, pitch;
  i64 batch = 1, batch_stride = 0;
};

inline double load(int type, const void *p, i64 i) {
  if (type == kF32) return static_cast<const float *>(p)[i];
  if (type == kF64) return static_cast<const double *>(p)[i];
  const u16 bits = static_cast<const u16 *>(p)[i];
  return type == kF16 ? rnnt::F16::widen(bits) : rnnt::BF16::widen(bits);
}

inline void store(int type, void *p, i64 i, double x) {
  if (type == kF32) static_cast<float *>(p)[i] = x;
  else if (type == kF64) static_cast<double *>(p)[i] = x;
  else static_cast<u16 *>(p)[i] = type == kF16 ? rnnt::F16::narrow(x) : rnnt::BF16::narrow(x);
}

// What a library gets wrong, with no error. A test plants one of these with the setting LT_FAULT or ROC_FAULT, and
// confines it to the factors' type with FAULT_TYPE, a Type plus 1.
enum Fault { kNoFault, kSkipsLastColumn, kIgnoresBias, kIgnoresOldC, kIgnoresBatchStride };

// d = alpha op(a) op(b) + beta c + bias, where c has the layout of d.
struct Gemm {
  Layout la, lb, ld;
  bool transpose_a, transpose_b;
  int scale_type;
  // Nothing is stored beyond these.
  i64 most_columns = INT64_MAX, most_bytes = INT64_MAX;
  Fault fault = kNoFault;

  void plant(const char *setting) {
    if (machine::setting("FAULT_TYPE", la.type + 1) == la.type + 1) fault = Fault(machine::setting(setting, fault));
  }

  i64 depth() const { return transpose_a ? la.rows : la.columns; }

  bool shapes_agree() const {
    return (transpose_a ? la.columns : la.rows) == ld.rows && (transpose_b ? lb.rows : lb.columns) == ld.columns &&
           (transpose_b ? lb.columns : lb.rows) == depth() && la.pitch >= la.rows && lb.pitch >= lb.rows &&
           ld.pitch >= ld.rows && la.batch == ld.batch && lb.batch == ld.batch && ld.batch >= 1;
  }

  // Sums are wide, and a result has the factors' type or the sums'.
  bool types_agree() const {
    return la.type == lb.type && scale_type == (la.type == kF64 ? kF64 : kF32) && (ld.type == la.type || ld.type == scale_type);
  }

  void run(const void *alpha, const void *a, const void *b, const void *beta, const void *c, const void *bias, void *d, i64 terms) const {
    // With the setting COLUMN_STEP only every so many columns are computed, so that a test can afford a huge GEMM.
    const i64 step = machine::setting("COLUMN_STEP", 1), entry_bytes = ld.type == kF64 ? 8 : ld.type == kF32 ? 4 : 2;
    const i64 end = std::min(ld.columns - (fault == kSkipsLastColumn), most_columns);
    for (i64 i = 0; i < ld.batch; i++) {
      const i64 part = fault == kIgnoresBatchStride ? 0 : i;
      const std::vector<double> rows = lines(la, a, part, transpose_a, ld.rows), columns = lines(lb, b, part, !transpose_b, ld.columns);
      for (i64 n = 0; n < end; n += step) {
        for (i64 m = 0; m < ld.rows; m++) {
          double sum = 0;
          for (i64 k = 0; k < terms; k++) sum += rows[m * depth() + k] * columns[n * depth() + k];
          const i64 at = i * ld.batch_stride + n * ld.pitch + m;
          sum *= load(scale_type, alpha, 0);
          if (const double scale = load(scale_type, beta, 0); scale && fault != kIgnoresOldC) sum += scale * load(ld.type, c, at);
          if (bias && fault != kIgnoresBias) sum += load(ld.type, bias, m);
          if (at * entry_bytes < most_bytes) store(ld.type, d, at, sum);
        }
      }
    }
  }

  // One factor of a batch, widened, with the terms of each sum side by side.
  std::vector<double> lines(const Layout &l, const void *p, i64 index, bool terms_adjoin, i64 count) const {
    // With the setting FLUSH_F16, subnormal factors count as zero, as in gfx90a's matrix instructions.
    const double smallest = l.type == kF16 && machine::setting("FLUSH_F16", 0) ? 0x1p-14 : 0;
    std::vector<double> all;
    for (i64 line = 0; line < count; line++)
      for (i64 k = 0; k < depth(); k++)
        all.push_back(load(l.type, p, index * l.batch_stride + (terms_adjoin ? line * l.pitch + k : k * l.pitch + line)));
    for (double &x : all)
      if (x > -smallest && x < smallest) x = 0;
    return all;
  }
};

}  // namespace blas

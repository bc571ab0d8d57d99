// Reads the occupancy of a lattice's cells, the probability that a path visits them, a frame at a time.
#pragma once
#include "math.cuh"
#include "problem.cuh"

namespace rnnt {

// The smallest interval that has all that was added.
struct Hull {
  int first = 0x7fffffff, last = -1;
  DEVICE void add(int i) {
    first = min(first, i);
    last = max(last, i);
  }
  // Joins each aligned group of lanes.
  DEVICE void join(int lanes) {
    for (int mask = 1; mask < lanes; mask *= 2) {
      first = min(first, int(shuffle_xor(u32(first), mask)));
      last = max(last, int(shuffle_xor(u32(last), mask)));
    }
  }
  DEVICE Interval interval() const { return last < first ? Interval{0, 0} : Interval{first, last - first + 1}; }
};

// The cells of an utterance that the planes hold: all of them, or those of a loaded section.
struct Window {
  int first_slot, height, pitch;  // of its anti-diagonals
  Interval frames, columns;
  Interval own_columns;  // those whose results are this section's, and no neighbour's

  DEVICE explicit Window(const Utterance &x)
      : first_slot(x.first),
        height(x.frames),
        pitch(x.labels + 1),
        frames{0, height},
        columns{0, pitch},
        own_columns(columns) {}

  // It is empty if i is -1.
  DEVICE Window(const Problem &p, const Utterance &x, int i)
      : first_slot(0), height(1), pitch(0), frames{}, columns{}, own_columns{} {
    if (i < 0) return;
    const Sectioning &s = p.sectioning;
    const int t = s.loaded[i].row * s.frame_step(), u = s.loaded[i].column * s.column_step();
    height = pitch = s.size;
    first_slot = i * s.size * s.size;
    frames = {t, min(s.size, x.frames - t)};
    columns = {u, min(s.size, x.labels + 1 - u)};
    const int shared_before = u > 0 ? s.overlap_columns - 1 : 0, shared_after = u + s.size <= x.labels;
    own_columns = {u + shared_before, columns.count - shared_before - shared_after};
  }

  DEVICE static Window of_frame(const Problem &p, int b, const Utterance &x, int t) {
    return p.in_sections() ? Window(p, x, p.sectioning.find(b, p.sectioning.row_of(t, x.frames), -1)) : Window(x);
  }
  DEVICE static Window of_column(const Problem &p, int b, const Utterance &x, int u) {
    return p.in_sections() ? Window(p, x, p.sectioning.find(b, -1, p.sectioning.column_of(u, x.labels))) : Window(x);
  }
};

// Calls visit(u, log occupancy) for those of frame t's `columns` that the planes hold. Consecutive threads,
// which take consecutive frames, are staggered by a column so that they read along an anti-diagonal.
// In a constrained lattice a label pays for the next column's blank, so a cell counts for that one too.
template <class Visit>
DEVICE void visit_frame(const Problem &p, int b, const Utterance &x, int t, Interval columns, double total,
                        Visit visit) {
  constexpr int kStagger = 16, kBatch = 8;
  const Window w = Window::of_frame(p, b, x, t);
  const int from = max(columns.first, w.own_columns.first);
  columns = {from, min(columns.first + columns.count, w.own_columns.first + w.own_columns.count) - from};
  if (columns.count <= 0) return;
  // These count from the window's corner.
  const int frame = t - w.frames.first, lag = frame % kStagger;
  const int start = max(from - w.columns.first - p.constrained, 0), last = from + columns.count - 1 - w.columns.first;
  int diagonal = u32(frame - lag + start) % w.height;
#pragma unroll 1
  for (int first = start - lag; first <= last; first += kBatch) {
    double alpha[kBatch], beta[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; k++) {
      const int slot = w.first_slot + diagonal * w.pitch + min(max(first + k, start), last);
      alpha[k] = p.alpha[slot];
      beta[k] = p.beta[slot];
      diagonal = diagonal + 1 == w.height ? 0 : diagonal + 1;
    }
#pragma unroll
    for (int k = 0; k < kBatch; k++) {
      const int u = w.columns.first + first + k;
      const float log_occupancy = float(alpha[k] + beta[k] - total);
      if (columns.has(u)) visit(u, log_occupancy);
      if (p.constrained && first + k >= start && columns.has(u + 1)) visit(u + 1, log_occupancy);
    }
  }
}

}  // namespace rnnt

// Lists the cells whose whole rows a joiner computes, frame by frame. A tile is a stretch of the list.
#pragma once
#include "block.cuh"
#include "gradient.cuh"
#include "occupancy.cuh"

namespace rnnt {

constexpr int kChooseThreads = 512;

// A frame's cells in the list. They are `columns` without those `done` before, and begin at the utterance's row
// `start`.
struct Span {
  int start;
  Interval columns, done;
  DEVICE int rows() const { return columns.count - done.count; }
};

// The buffers for the selected cells.
struct Choice {
  Span *spans;  // (batch, frames)
  int *rows;    // (batch): each utterance's count
};

// The columns of a frame that have rows.
DEVICE Interval all_columns(const Problem &p, int b, int t, const Utterance &x) {
  Interval columns = {0, x.labels + 1};
  if (p.layout == kRanged) columns = p.computed[b * p.frames + t];
  return columns;
}

// The columns of a frame that the lattice's diagonal crosses. Together they reach every frame and every column.
DEVICE Interval staircase(const Utterance &x, int t) {
  const double slope = double(x.labels + 1) / x.frames;
  const int first = min(int(t * slope), x.labels),
            last = t + 1 < x.frames ? min(int((t + 1) * slope), x.labels) : x.labels;
  return {first, last - first + 1};
}

// Lists span(t) for each frame of utterance b, and returns the rows that they take.
template <class MakeSpan>
DEVICE int place_spans(const Problem &p, const Choice &choice, int b, int frames, MakeSpan make_span) {
  int rows = 0;
  for (int first = 0; first < frames; first += kChooseThreads) {
    const int t = first + thread_index();
    Span span = t < frames ? make_span(t) : Span{};
    span.start = block_scan<kChooseThreads>(span.rows(), rows);
    if (t < frames) choice.spans[b * p.frames + t] = span;
  }
  if (thread_index() == 0) choice.rows[b] = rows;
  return rows;
}

// The power of two by which a tile's gradient is multiplied. The largest weight becomes 32 to 64: small gradients
// stay clear of float16's subnormals, and their products with the weights clear of its overflow.
DEVICE double choose_grad_scale(const Problem &p, const void *upstream, double divisor) {
  double top = 0;
  for (int b = thread_index(); b < p.batch; b += kChooseThreads)
    if (is_finite(upstream_of(p, upstream, b))) top = max(top, abs(upstream_of(p, upstream, b)));
  top = block_reduce<kChooseThreads>(top, [](double x, double y) { return max(x, y); });
  const double scale = 64 * divisor / (top * (1 + p.fast_emit));
  return scale > 0 && is_finite(scale) ? bits_as<double>(bits_as<u64>(scale) >> 52 << 52) : 1;
}

struct ChooseBackwardArgs {
  Choice choice;
  const void *upstream;
  double *grad_scale;
  int *host_rows;  // (batch), in host memory, or null: each utterance's count, or -1 if the state is stale
  float log_threshold;
  int unused;
};

// A block for each utterance, and one more for grad_scale. In each frame, backward visits the computed columns
// from the first to the last whose occupancy reaches the threshold. A gradient that must be NaN is not skipped.
DEVICE void choose_backward(const Problem &p, const ChooseBackwardArgs &a) {
  const int b = block_index();
  if (b == p.batch) {
    const double scale = choose_grad_scale(p, a.upstream, p.header->divisor);
    if (thread_index() == 0) *a.grad_scale = is_stale(p) ? not_a_number() : scale;
    return;
  }
  const bool stale = is_stale(p);
  const Utterance x = p.utterances[b];
  const bool poisoned = is_poisoned(x.total, upstream_of(p, a.upstream, b));
  const int rows = place_spans(p, a.choice, b, stale ? 0 : x.frames, [&](int t) {
    if (poisoned) return Span{0, p.in_sections() ? staircase(x, t) : all_columns(p, b, t, x), {0, 0}};
    Hull hull;
    visit_frame(p, b, x, t, p.computed[b * p.frames + t], x.total, [&](int u, float log_occupancy) {
      if (log_occupancy >= a.log_threshold) hull.add(u);
    });
    return Span{0, hull.interval(), {0, 0}};
  });
  if (thread_index() == 0 && a.host_rows) a.host_rows[b] = stale ? -1 : rows;
}

// Sums rows(utterance) over those before utterance b.
template <class Rows>
DEVICE int rows_before(int b, Rows rows) {
  int sum = 0;
  for (int earlier = thread_index(); earlier < b; earlier += kThreads) sum += rows(earlier);
  return block_reduce<kThreads>(sum, [](int x, int y) { return x + y; });
}

constexpr int kListLanes = 8, kListFrames = kThreads / kListLanes;

struct ListCellsArgs {
  const Span *spans;
  const int *rows;
  int *cells;               // with room for one more in front, which the padding rows of an empty list read
  int *starts;              // (batch + 1): each utterance's first row, and the end
  Interval *column_frames;  // (batch, columns), or null: the first to the last frame that has each column
  int groups, unused;       // of kListFrames frames, in an utterance
};

// A block for each group of frames.
DEVICE void list_cells(const Problem &p, const ListCellsArgs &a) {
  const int i = thread_index(), b = u32(block_index()) / a.groups, group = block_index() - b * a.groups;
  const int frames = a.rows[b] > 0 ? p.utterances[b].frames : 0;
  const Span *spans = a.spans + b * p.frames;
  const int start = rows_before(b, [&](int earlier) { return a.rows[earlier]; });
  if (group == 0 && i == 0) a.starts[b] = start;
  if (block_index() == 0 && i == 0) a.cells[-1] = 0;
  if (group == 0 && i == 0 && b == p.batch - 1) a.starts[p.batch] = start + a.rows[b];

  if (const int t = group * kListFrames + i / kListLanes; t < frames) {
    const Span span = spans[t];
#pragma unroll 1
    for (int r = i % kListLanes; r < span.rows(); r += kListLanes) {
      const int u = span.columns.first + r;
      const ListedCell cell = {u32(b * p.frames + t), u32(u + (u >= span.done.first ? span.done.count : 0))};
      cell.write(p, a.cells, start + span.start + r);
    }
  }

  if (!a.column_frames) return;
  for (int first = group * kListFrames; first < p.columns; first += a.groups * kListFrames) {
    const int u = first + i / kListLanes;
    Hull hull;
#pragma unroll 4
    for (int t = i % kListLanes; t < frames; t += kListLanes)
      if (spans[t].columns.has(u)) hull.add(t);
    hull.join(kListLanes);
    if (u < p.columns && i % kListLanes == 0) a.column_frames[b * p.columns + u] = hull.interval();
  }
}

}  // namespace rnnt

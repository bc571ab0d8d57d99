// Chooses the cells whose whole rows a joiner computes, and lists them frame by frame. A tile is a stretch of the list.
#pragma once
#include "block.cuh"
#include "gradient.cuh"

namespace rnnt {

constexpr int kChooseThreads = 512;

// The cells that the list has of a frame: `columns` but for those `done` before, from row `start` of the utterance.
struct Span {
  int start;
  Interval columns, done;
  DEVICE int rows() const { return columns.count - done.count; }
};

// An utterance's rows in the list, or -1 if the state is stale, and the cells that will then still have only bounds.
struct Tally {
  int rows, pending;
};

// Where a choice is written.
struct Choice {
  Span *spans;     // (batch, frames)
  int *rows;       // (batch), for list_cells
  Tally *tallies;  // (batch), in host memory; null if the host does not wait for them
};

// The smallest interval that has all that was added.
struct Hull {
  int first = 0x7fffffff, last = -1;
  DEVICE void add(int i) {
    first = min(first, i);
    last = max(last, i);
  }
  DEVICE Interval interval() const { return last < first ? Interval{0, 0} : Interval{first, last - first + 1}; }
};

// Calls visit(u, log occupancy) for each cell of frame t. Consecutive threads, which take
// consecutive frames, are staggered by a column so that they read along an anti-diagonal.
// In a constrained lattice a label pays for the next column's blank, so a cell counts for that one too.
template <class Visit>
DEVICE void visit_frame(const Problem &p, const Utterance &x, int t, double total, Visit visit) {
  constexpr int kStagger = 16, kBatch = 8;
  const int lag = t % kStagger, labels = x.labels;
  int diagonal = t - lag;
#pragma unroll 1
  for (int first = -lag; first <= labels; first += kBatch) {
    double alpha[kBatch], beta[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; k++) {
      const int slot = x.first + diagonal * (labels + 1) + min(max(first + k, 0), labels);
      alpha[k] = p.alpha[slot];
      beta[k] = p.beta[slot];
      diagonal = diagonal + 1 == x.frames ? 0 : diagonal + 1;
    }
#pragma unroll
    for (int k = 0; k < kBatch; k++) {
      const int u = first + k;
      const float log_occupancy = float(alpha[k] + beta[k] - total);
      if (u >= 0 && u <= labels) visit(u, log_occupancy);
      if (p.constrained && u >= 0 && u < labels) visit(u + 1, log_occupancy);
    }
  }
}

// The columns of a frame that have rows.
DEVICE Interval all_columns(const Problem &p, int b, int t, const Utterance &x) {
  Interval columns = {0, x.labels + 1};
  if (p.layout == kRanged) columns = p.computed[b * p.frames + t];
  return columns;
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

struct Report {
  i64 *cells, *computed;
  void *error_bound;
};

struct ChooseForwardArgs {
  Choice choice;
  Report report;
  // A cell must be computed if its log occupancy reaches the first. Those that reach the
  // second are computed along with it, since they are the likeliest to need another round.
  float log_required, log_wanted;
  int round;
  int last_round;  // if any cell is required, take all that are left
};

// One round of refinement, with a block for each utterance. It widens each frame's computed
// columns to take in those that paths visit, under the scores as they stand.
DEVICE void choose_forward(const Problem &p, const ChooseForwardArgs &a) {
  const int b = block_index();
  const Utterance x = p.utterances[b];
  if (x.settled) return;
  const int cells = p.layout == kRanged ? x.pending : x.frames * (x.labels + 1);
  Span *spans = a.choice.spans + b * p.frames;
  Interval *computed = p.computed + b * p.frames;
  const auto done_in = [&](int t) { return a.round > 0 ? computed[t] : Interval{0, 0}; };

  bool everything = !x.has_bounds() || x.pending == 0;
  const double total = everything ? 0 : p.beta[x.first];
  everything |= is_poisoned(total);  // its occupancies say nothing
  struct Found {
    int required, added;
    float left_out;  // the occupancy of the cells that have only bounds
  } found = {0, 0, 0};
  for (int t = thread_index(); !everything && total >= -kMaxCost && t < x.frames; t += kChooseThreads) {
    const Interval done = done_in(t);
    Hull hull;
    if (done.count) hull = {done.first, done.first + done.count - 1};
    visit_frame(p, x, t, total, [&](int u, float log_occupancy) {
      if (done.has(u)) return;
      found.left_out += exponential(log_occupancy);
      found.required |= log_occupancy >= a.log_required;
      if (log_occupancy >= a.log_wanted) hull.add(u);
    });
    spans[t].columns = hull.interval();
    found.added += hull.interval().count - done.count;
  }
  found = block_reduce<kChooseThreads>(found, [](Found f, Found g) {
    return Found{f.required | g.required, f.added + g.added, f.left_out + g.left_out};
  });

  // Bounds have stopped paying when most cells are chosen, or when paths keep escaping from the computed ones.
  const int before = cells - x.pending;
  if (found.required &&
      (a.last_round || before + found.added > cells - cells / 4 || (before > 0 && found.added > before)))
    everything = true;
  const int rows = place_spans(p, a.choice, b, x.frames, [&](int t) {
    const Interval done = done_in(t);
    Interval columns = done;
    if (found.required) columns = spans[t].columns;
    if (everything) columns = all_columns(p, b, t, x);
    computed[t] = columns;
    return Span{0, columns, done};
  });
  if (thread_index() > 0) return;

  p.utterances[b].pending = x.pending - rows;
  p.utterances[b].settled = a.round > 0 && rows == 0;
  if (a.choice.tallies) a.choice.tallies[b] = {rows, x.pending - rows};
  if (a.report.cells) a.report.cells[b] = cells;
  if (a.report.computed) a.report.computed[b] = before + rows;
  // d / (1 - d) is just above -log(1 - d). If rows were added and cells are left, a later round writes this again.
  const double d = rows > 0 || p.viterbi || x.bad_row ? 0 : found.left_out;
  if (a.report.error_bound) store_cost(p, a.report.error_bound, b, d < 1 ? d / (1 - d) : infinity());
}

// The power of two by which a tile's gradient is multiplied. The largest weight becomes 32 to 64: small gradients
// stay clear of float16's subnormals, and their products with the weights clear of its overflow.
DEVICE double choose_grad_scale(const Problem &p, const void *upstream) {
  double top = 0;
  for (int b = thread_index(); b < p.batch; b += kChooseThreads)
    if (is_finite(upstream_of(p, upstream, b))) top = max(top, abs(upstream_of(p, upstream, b)));
  top = block_reduce<kChooseThreads>(top, [](double x, double y) { return max(x, y); });
  const double scale = 64 * p.header->divisor / (top * (1 + p.fast_emit));
  return scale > 0 && is_finite(scale) ? bits_as<double>(bits_as<u64>(scale) >> 52 << 52) : 1;
}

struct ChooseBackwardArgs {
  Choice choice;
  const void *upstream;
  double *grad_scale;
  float log_threshold;
  int unused;
};

// A block for each utterance, and one more for grad_scale. In each frame, backward visits the computed columns
// from the first to the last whose occupancy reaches the threshold. A gradient that must be NaN is not skipped.
DEVICE void choose_backward(const Problem &p, const ChooseBackwardArgs &a) {
  const int b = block_index();
  if (b == p.batch) {
    const double scale = choose_grad_scale(p, a.upstream);
    if (thread_index() == 0) *a.grad_scale = scale;
    return;
  }
  const bool stale = is_stale(p);
  const Utterance x = p.utterances[b];
  const bool poisoned = is_poisoned(x.total, upstream_of(p, a.upstream, b));
  const int rows = place_spans(p, a.choice, b, stale ? 0 : x.frames, [&](int t) {
    if (poisoned) return Span{0, all_columns(p, b, t, x), {0, 0}};
    const Interval computed = p.computed[b * p.frames + t];
    Hull hull;
    visit_frame(p, x, t, x.total, [&](int u, float log_occupancy) {
      if (log_occupancy >= a.log_threshold && computed.has(u)) hull.add(u);
    });
    return Span{0, hull.interval(), {0, 0}};
  });
  if (thread_index() == 0) a.choice.tallies[b] = {stale ? -1 : rows, 0};
}

constexpr int kListLanes = 8, kListFrames = kThreads / kListLanes;

struct ListCellsArgs {
  const Span *spans;
  const int *rows;
  int *cells;
  int *starts;              // (batch + 1): each utterance's first row, and the end
  Interval *column_frames;  // (batch, columns), or null: the first to the last frame that has each column
  int groups, unused;       // of kListFrames frames, in an utterance
};

// A block for each group of frames.
DEVICE void list_cells(const Problem &p, const ListCellsArgs &a) {
  const int i = thread_index(), b = u32(block_index()) / a.groups, group = block_index() - b * a.groups;
  const int frames = a.rows[b] > 0 ? p.utterances[b].frames : 0;
  const Span *spans = a.spans + b * p.frames;
  int start = 0;
  for (int earlier = i; earlier < b; earlier += kThreads) start += a.rows[earlier];
  start = block_reduce<kThreads>(start, [](int x, int y) { return x + y; });
  if (group == 0 && i == 0) a.starts[b] = start;
  if (group == 0 && i == 0 && b == p.batch - 1) a.starts[p.batch] = start + a.rows[b];

  if (const int t = group * kListFrames + i / kListLanes; t < frames) {
    const Span span = spans[t];
#pragma unroll 1
    for (int r = i % kListLanes; r < span.rows(); r += kListLanes) {
      const int u = span.columns.first + r;
      a.cells[start + span.start + r] =
          (b * p.frames + t) * p.columns + u + (u >= span.done.first ? span.done.count : 0);
    }
  }

  if (!a.column_frames) return;
  for (int first = group * kListFrames; first < p.columns; first += a.groups * kListFrames) {
    const int u = first + i / kListLanes;
    Hull hull;
#pragma unroll 4
    for (int t = i % kListLanes; t < frames; t += kListLanes)
      if (spans[t].columns.has(u)) hull.add(t);
    for (int mask = 1; mask < kListLanes; mask *= 2)
      hull = {min(hull.first, int(shuffle_xor(u32(hull.first), mask))),
              max(hull.last, int(shuffle_xor(u32(hull.last), mask)))};
    if (u < p.columns && i % kListLanes == 0) a.column_frames[b * p.columns + u] = hull.interval();
  }
}

}  // namespace rnnt

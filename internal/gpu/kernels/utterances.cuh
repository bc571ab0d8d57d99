// What comes before and after the passes: checking each utterance, and reducing the costs.
#pragma once
#include "block.cuh"
#include "math.cuh"
#include "problem.cuh"

namespace rnnt {

constexpr int kUtteranceThreads = 64, kCheckThreads = 128;

enum FaultKind {
  kNoFault,
  kBadFrameCount,
  kBadLabelCount,
  kBadLabel,
  kBadWindow,
  kBadRowCount,
  kBadRange,
  kOtherFrameCount,
  kOtherLabelCount,
  kFewerTargets,
  kOtherLabel,
  kTeachersWindow
};

struct Fault {
  int kind, position;
  i64 value, last;
};

DEVICE Fault label_fault(const Problem &p, int b, int u) {
  const i64 i = i64(b) * p.target_width + u;
  if (p.layout != kScores) {
    const i64 y = p.targets[i];
    if (y < 0 || y >= p.tokens || (p.blank - p.big_blanks <= y && y <= p.blank)) return {kBadLabel, u, y, 0};
  }
  if (p.windows.data && p.windows[2 * i] > p.windows[2 * i + 1])
    return {kBadWindow, u, p.windows[2 * i], p.windows[2 * i + 1]};
  return {kNoFault, 0, 0, 0};
}

DEVICE Fault length_fault(const Problem &p, int b) {
  const i64 frames = p.logit_lengths[b], labels = p.target_lengths[b];
  if (frames < 1 || frames > p.frames) return {kBadFrameCount, 0, frames, 0};
  if (labels < 0 || labels > min(p.columns - 1, p.target_width)) return {kBadLabelCount, 0, labels, 0};
  return {kNoFault, 0, 0, 0};
}

DEVICE Fault range_fault(const Problem &p, int b, int t) {
  const i64 i = (i64(b) * p.frames + t) * p.range_width, first = p.ranges[i];
  if (first < 0 || first >= p.columns) return {kBadRange, t, first, 0};
#pragma unroll 1
  for (int s = 1; s < p.range_width; s++)
    if (p.ranges[i + s] != first + s) return {kBadRange, t, p.ranges[i + s], s};
  return {kNoFault, 0, 0, 0};
}

// The rows of packed logits that the lengths ask for: before utterance b, and in all.
struct RowCounts {
  i64 before, all;
  i64 bad_lengths;
};

DEVICE RowCounts count_rows(const Problem &p, int b) {
  RowCounts n = {0, 0, 0};
  for (int other = thread_index(); other < p.batch; other += kCheckThreads) {
    const bool bad = length_fault(p, other).kind;
    const i64 rows = bad ? 0 : p.logit_lengths[other] * (p.target_lengths[other] + 1);
    n = {n.before + (other < b ? rows : 0), n.all + rows, n.bad_lengths + bad};
  }
  return block_reduce<kCheckThreads>(n, [](RowCounts x, RowCounts y) {
    return RowCounts{x.before + y.before, x.all + y.all, x.bad_lengths + y.bad_lengths};
  });
}

struct CheckArgs {
  Fault *faults;          // in host memory, or null
  u64 *replays;           // in a graph with dropout, a counter of its replays in host memory; otherwise null
  int untrained, unused;  // what a joiner's utterances are taken to be, until a probe finds otherwise
};

// A block for each utterance. Later kernels take lengths, labels and ranges only from the copies made
// here, in which a faulty utterance has no frames: so none of them can go out of bounds.
DEVICE void check(const Problem &p, const CheckArgs &a) {
  const int b = block_index(), i = thread_index();
  const auto smaller = [](int x, int y) { return min(x, y); };
  Fault fault = length_fault(p, b);
  int first = p.layout == kPacked || p.in_sections() ? 0 : b * p.frames * p.columns;
  bool placed = true;
  if (p.layout == kPacked) {
    const RowCounts n = count_rows(p, b);
    placed = n.bad_lengths == 0 && n.all == p.cells;
    if (placed) first = int(n.before);
    else if (b == 0 && n.bad_lengths == 0) fault = {kBadRowCount, 0, n.all, 0};
  }
  const int frames = fault.kind ? 0 : int(p.logit_lengths[b]), labels = fault.kind ? 0 : int(p.target_lengths[b]);

  int bad_label = labels;
  for (int u = i; u < p.columns; u += kCheckThreads) {
    if (u < labels && label_fault(p, b, u).kind) bad_label = min(bad_label, u);
    p.labels[b * p.columns + u] =
        u < labels && p.layout != kScores ? int(p.targets[i64(b) * p.target_width + u]) : p.blank;
  }
  bad_label = block_reduce<kCheckThreads>(bad_label, smaller);
  if (bad_label < labels) fault = label_fault(p, b, bad_label);

  if (p.layout == kRanged) {
    int bad_frame = frames;
    for (int t = i; t < p.frames; t += kCheckThreads) {
      Interval columns = {0, 0};
      if (t < frames && range_fault(p, b, t).kind) {
        bad_frame = min(bad_frame, t);
      } else if (t < frames) {
        columns.first = int(p.ranges[(i64(b) * p.frames + t) * p.range_width]);
        columns.count = max(min(p.range_width, labels + 1 - columns.first), 0);
      }
      p.computed[b * p.frames + t] = columns;
    }
    bad_frame = block_reduce<kCheckThreads>(bad_frame, smaller);
    if (!fault.kind && bad_frame < frames) fault = range_fault(p, b, bad_frame);
  } else if (p.has_joiner()) {
    for (int t = i; t < frames; t += kCheckThreads) p.computed[b * p.frames + t] = {0, 0};
  }
  for (int t = i; p.in_sections() && t < frames; t += kCheckThreads) {
    const int room = p.frames * p.sectioning.band, share = u32(room) / frames;
    p.sectioning.places[b * p.frames + t] = {b * room + t * share, share};
  }

  if (i > 0) return;
  Utterance &x = p.utterances[b];  // a local copy would take scratch memory on AMD
  x = {0, 0, first};
  if (placed && !fault.kind) {
    x.frames = frames;
    x.labels = labels;
  }
  x.untrained = a.untrained;
  x.stage = p.has_joiner() ? kRefining : kComplete;
  if (b == 0) p.header->replay_key = a.replays ? ++*a.replays * 0x9e3779b97f4a7c15 : 0;
  if (a.faults) a.faults[b] = fault;
}

struct FinishArgs {
  void *costs;  // null in a call that leaves no state for backward
};

// One block. It settles each utterance's total, and writes the costs if they are wanted.
DEVICE void finish(const Problem &p, const FinishArgs &a) {
  double sum = 0, labels = 0;
  for (int b = thread_index(); b < p.batch; b += kUtteranceThreads) {
    Utterance &x = p.utterances[b];
    double total = x.frames == 0 || x.bad_row ? not_a_number() : lattice_total(p, x);
    if (total < -kMaxCost) total = -infinity();
    x.total = total;

    double cost = 0 - total;
    if ((p.normalized && cost < 0) || (p.zero_infinity && cost == infinity())) cost = 0;
    if (a.costs && p.reduction == kNone) store_cost(p, a.costs, b, cost);
    sum += cost;
    labels += x.labels;
  }
  double divisor = p.reduction == kMean ? p.batch : 1;
  const auto add = [](double x, double y) { return x + y; };
  if (p.reduction != kNone) sum = block_reduce<kUtteranceThreads>(sum, add);
  if (p.reduction == kMeanVolume) divisor = max(block_reduce<kUtteranceThreads>(labels, add), 1.0);
  if (thread_index() > 0) return;
  p.header->fingerprint = a.costs ? p.fingerprint : 0;
  p.header->divisor = divisor;
  if (a.costs && p.reduction != kNone) store_cost(p, a.costs, 0, sum / divisor);
}

}  // namespace rnnt

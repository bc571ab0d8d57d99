// What comes before and after the rows of a divergence: choosing the cells, and summing their costs.
// The problem block is the student's, with the type of the costs for its dtype.
#pragma once
#include "cell_list.cuh"
#include "refine.cuh"
#include "utterances.cuh"

namespace rnnt {

// Arrays of two have the student's entry, and then the teacher's.
constexpr int kStudent = 0, kTeacher = 1;

// An array of floating-point numbers, whose type is known only when the kernel runs.
struct Reals {
  const void *data;
  DType dtype;
  int unused;

  DEVICE double operator[](i64 i) const {
    if (dtype == kF64) return static_cast<const double *>(data)[i];
    if (dtype == kF32) return static_cast<const float *>(data)[i];
    const u16 bits = static_cast<const u16 *>(data)[i];
    return dtype == kF16 ? F16::widen(bits) : BF16::widen(bits);
  }
};

// How the direction in which one side is the reference weighs the cells.
struct Weighing {
  const void *blank, *label;  // that side's posteriors, or null if the weights are uniform
  const void *error_bounds;   // theirs
  double share;               // of the cost; 0 if there is no such direction
  double skip_below;
  int is_double, unused;  // of the three arrays

  template <class W>
  DEVICE W read(const void *array, int i) const {
    return is_double ? W(static_cast<const double *>(array)[i]) : W(static_cast<const float *>(array)[i]);
  }
  template <class W>
  DEVICE W weight(int cell) const {
    return blank ? read<W>(blank, cell) + read<W>(label, cell) : 1;
  }
};

// The sums over a frame or an utterance.
struct WeightSums {
  double all, left_out;
  DEVICE static WeightSums add(WeightSums x, WeightSums y) { return {x.all + y.all, x.left_out + y.left_out}; }
};

struct WeighFramesArgs {
  Weighing weighings[2];
  Span *spans;
  WeightSums *frame_sums;
};

// kListLanes threads for each frame find the columns from the first to the last that some direction needs.
DEVICE void weigh_frames(const Problem &p, const WeighFramesArgs &a) {
  const u32 frame = block_index() * kListFrames + thread_index() / kListLanes, b = frame / p.frames;
  const int lane = thread_index() % kListLanes;
  const bool valid = b < u32(p.batch) && int(frame - b * p.frames) < p.utterances[b].frames;
  const int columns = valid ? p.utterances[b].labels + 1 : 0;
  const auto weigh = [&](int u, bool &needed) {
    double sum = 0;
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const Weighing &w = a.weighings[side];
      const double weight = w.weight<double>(frame * p.columns + u);
      needed |= w.share > 0 && !(weight < w.skip_below);
      sum += w.share * weight;
    }
    return sum;
  };

  Hull hull;
  WeightSums sums = {0, 0};
  bool needed = false;
#pragma unroll 1
  for (int u = lane; u < columns; u += kListLanes) {
    sums.all += weigh(u, needed = false);
    if (needed) hull.add(u);
  }
  hull.join(kListLanes);
#pragma unroll 1
  for (int u = lane; u < columns; u += kListLanes)
    if (!hull.interval().has(u)) sums.left_out += weigh(u, needed);
  for (int mask = 1; mask < kListLanes; mask *= 2)
    sums = WeightSums::add(sums, {shuffle_xor(sums.all, mask), shuffle_xor(sums.left_out, mask)});
  if (!valid || lane > 0) return;
  a.spans[frame].columns = hull.interval();
  a.frame_sums[frame] = sums;
}

// What the teacher's batch says of the utterances. It has not been checked.
struct TeacherBatch {
  Ints targets, logit_lengths, target_lengths, windows;
  i64 target_width;

  // It is kNoFault where the lengths agree, even if they are out of range.
  DEVICE Fault length_mismatch(const Problem &p, int b) const {
    if (p.logit_lengths[b] != logit_lengths[b]) return {kOtherFrameCount, 0, p.logit_lengths[b], logit_lengths[b]};
    if (p.target_lengths[b] != target_lengths[b]) return {kOtherLabelCount, 0, p.target_lengths[b], target_lengths[b]};
    return {kNoFault, 0, 0, 0};
  }
  DEVICE Fault label_mismatch(const Problem &p, int b, int u) const {
    const i64 i = b * target_width + u, own = p.labels[b * p.columns + u];
    if (u >= target_width) return {kFewerTargets, 0, p.target_lengths[b], target_width};
    if (own != targets[i]) return {kOtherLabel, u, own, targets[i]};
    if (windows.data && windows[2 * i] > windows[2 * i + 1])
      return {kTeachersWindow, u, windows[2 * i], windows[2 * i + 1]};
    return {kNoFault, 0, 0, 0};
  }
};

// What the rows' kernel needs of the call, in the type of the costs.
struct RowConstants {
  void *biases[2];     // (vocab_pitch): over the temperature, and -inf outside the tokens' softmax
  void *grad_factors;  // (batch): what multiplies the gradient of a row's divergence
};

struct ChooseComparedArgs {
  Choice choice;
  TeacherBatch teacher;
  Reals biases[2];  // padded
  RowConstants constants;
  const void *upstream;
  double *grad_scale;
  Fault *faults;   // check's, in host memory, or null
  int *host_rows;  // (batch), in host memory, or null
  double temperature;
};

DEVICE void write_row_constants(const Problem &p, const ChooseComparedArgs &a) {
  const double scale = choose_grad_scale(p, a.upstream, a.temperature);
  if (thread_index() == 0) *a.grad_scale = scale;
  for (int b = thread_index(); b < p.batch; b += kChooseThreads) {
    const double upstream = upstream_of(p, a.upstream, b);
    store_cost(p, a.constants.grad_factors, b, is_finite(upstream) ? upstream * scale / a.temperature : not_a_number());
  }
#pragma unroll
  for (int side = 0; side < 2; side++) {
#pragma unroll 2
    for (int v = thread_index(); v < p.joiner.vocab_pitch; v += kChooseThreads) {
      // A bias of NaN or +inf outside the softmax becomes NaN, and so is noticed with the rest.
      const bool outside = v >= p.tokens || (p.hat && v == p.blank);
      store_cost(p, a.constants.biases[side], v, a.biases[side][v] / a.temperature - (outside ? infinity() : 0));
    }
  }
}

// A block for each utterance, and one more for the constants. An utterance that is not the teacher's becomes faulty.
DEVICE void choose_compared(const Problem &p, const ChooseComparedArgs &a) {
  const int b = block_index();
  if (b == p.batch) return write_row_constants(p, a);
  const int labels = p.utterances[b].labels, frames = p.utterances[b].frames;
  int first_bad = labels;
  for (int u = thread_index(); u < labels; u += kChooseThreads)
    if (a.teacher.label_mismatch(p, b, u).kind) first_bad = min(first_bad, u);
  first_bad = block_reduce<kChooseThreads>(first_bad, [](int x, int y) { return min(x, y); });
  Fault fault = a.teacher.length_mismatch(p, b);
  if (!fault.kind && first_bad < labels) fault = a.teacher.label_mismatch(p, b, first_bad);

  const int rows = place_spans(p, a.choice, b, fault.kind ? 0 : frames,
                               [&](int t) { return Span{0, a.choice.spans[b * p.frames + t].columns, {0, 0}}; });
  if (thread_index() > 0) return;
  if (a.host_rows) a.host_rows[b] = rows;
  if (fault.kind) p.utterances[b].frames = p.utterances[b].labels = 0;
  if (fault.kind && a.faults) a.faults[b] = fault;
}

struct UtteranceSums {
  double cost, weight;
};

struct SumDivergenceArgs {
  Weighing weighings[2];
  const WeightSums *frame_sums;
  const void *row_costs;  // in the order of the list
  const int *starts;
  UtteranceSums *sums;
  Report report;
  void *costs;
  double *grad_scale;
};

// A block for each utterance.
DEVICE void sum_divergence(const Problem &p, const SumDivergenceArgs &a) {
  const int b = block_index(), frames = p.utterances[b].frames, first = a.starts[b], end = a.starts[b + 1];
  double cost = 0;
#pragma unroll 4
  for (int r = first + thread_index(); r < end; r += kThreads)
    cost += p.dtype == kF64 ? static_cast<const double *>(a.row_costs)[r] : static_cast<const float *>(a.row_costs)[r];
  WeightSums weights = {0, 0};
  for (int t = thread_index(); t < frames; t += kThreads)
    weights = WeightSums::add(weights, a.frame_sums[b * p.frames + t]);
  cost = block_reduce<kThreads>(cost, [](double x, double y) { return x + y; });
  weights = block_reduce<kThreads>(weights, [](WeightSums x, WeightSums y) { return WeightSums::add(x, y); });
  if (thread_index() > 0) return;
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const Weighing &w = a.weighings[side];
    if (w.error_bounds && frames > 0) weights.left_out += w.share * w.read<double>(w.error_bounds, b);
  }
  // A term can be negative only where one of its two probabilities has underflowed.
  a.sums[b] = {frames > 0 ? max_or_nan(cost, 0.0) : not_a_number(), weights.all};
  if (a.report.cells) a.report.cells[b] = i64(frames) * (p.utterances[b].labels + 1);
  if (a.report.computed) a.report.computed[b] = end - first;
  if (a.report.error_bound) store_cost(p, a.report.error_bound, b, weights.left_out);
}

// One block. The reduction's divisor joins grad_scale, which round_gradients takes out of the gradients.
DEVICE void finish_divergence(const Problem &p, const SumDivergenceArgs &a) {
  UtteranceSums total = {0, 0};
  for (int b = thread_index(); b < p.batch; b += kUtteranceThreads) {
    if (p.reduction == kNone) store_cost(p, a.costs, b, a.sums[b].cost);
    total = {total.cost + a.sums[b].cost, total.weight + a.sums[b].weight};
  }
  total = block_reduce<kUtteranceThreads>(
      total, [](UtteranceSums x, UtteranceSums y) { return UtteranceSums{x.cost + y.cost, x.weight + y.weight}; });
  if (thread_index() > 0 || p.reduction == kNone) return;
  const double divisor = p.reduction == kMean                           ? p.batch
                         : p.reduction == kMeanCell && total.weight > 0 ? total.weight
                                                                        : 1;
  store_cost(p, a.costs, 0, total.cost / divisor);
  *a.grad_scale *= divisor;
}

}  // namespace rnnt

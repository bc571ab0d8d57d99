// Tangent planes, which tighten the bounds where a token other than the blank and the label has the probability.
//
// For any distribution q over a set of tokens, Gibbs' inequality bounds their logits z = W h + b:
//
//   logsumexp(z) >= sum of q (z - log q) = (W^T q) . h + q . (b - log q)
//
// This is the tangent plane of logsumexp at the row whose softmax is q, which is called the anchor. Each frame and each
// column has one. The kernels here choose the anchors and make each q, and a GEMM then makes W^T q.
#pragma once
#include "cell_list.cuh"

namespace rnnt {

// A plane's value is (its normal . h) * scale + offset. The normal is W^T q for a q that does not sum to 1.
template <class W>
struct PlaneTerms {
  W scale, offset;
};

// A set of planes, in the order of the anchors: by utterance, first its frames' and then its columns'.
struct Planes {
  void *normals;  // rows of hidden_pitch entries, in the wide type
  void *terms;
  int *starts;  // (batch): each utterance's first plane
};

struct ChooseAnchorsArgs {
  Planes planes;
  int *cells;
  float *best;                      // each anchor's log occupancy
  int frame_groups, column_groups;  // of kThreads lines, in an utterance
  int stride;     // if above 0, utterance b's anchors start at b times this, and not right after the others'
  int continues;  // `cells` and `best` hold the anchors of other sections, on which these may improve
};

// A thread for each frame and for each column lists its most occupied cell. If no path visits it, that is on the
// diagonal.
DEVICE void choose_anchors(const Problem &p, const ChooseAnchorsArgs &a) {
  const u32 groups = a.frame_groups + a.column_groups;
  const int b = block_index() / groups, group = block_index() % groups;
  const Utterance x = p.utterances[b];
  if (!x.tightens) return;
  const int start = a.stride ? b * a.stride : rows_before(b, [&](int earlier) {
    const Utterance &other = p.utterances[earlier];
    return other.tightens ? other.frames + other.labels + 1 : 0;
  });
  if (group == 0 && thread_index() == 0) a.planes.starts[b] = start;

  const bool of_frame = group < a.frame_groups;
  const int line = (of_frame ? group : group - a.frame_groups) * kThreads + thread_index();
  if (line >= (of_frame ? x.frames : x.labels + 1)) return;
  const int anchor = start + (of_frame ? 0 : x.frames) + line;
  const double total = max(lattice_total(p, x), -kMaxCost);
  const float before = a.continues ? a.best[anchor] : -float(infinity());
  float best = before;
  int t = line, u = line;
  if (of_frame) {
    u = staircase(x, t).first;
    visit_frame(p, b, x, t, {0, x.labels + 1}, total, [&](int column, float log_occupancy) {
      if (!(log_occupancy > best)) return;
      best = log_occupancy;
      u = column;
    });
  } else {
    t = min(int(double(u) * x.frames / (x.labels + 1)), x.frames - 1);
    const Window w = Window::of_column(p, b, x, u);
    const int own = u - w.columns.first;
    int frame = u32(w.height - u32(own) % w.height) % w.height;  // that of the column's cell on the first anti-diagonal
#pragma unroll 4
    for (int diagonal = 0; diagonal < w.height; diagonal++) {
      const int slot = w.first_slot + diagonal * w.pitch + (w.pitch ? own : 0);
      const float log_occupancy = float(p.alpha[slot] + p.beta[slot] - total);
      if (frame < w.frames.count && log_occupancy > best) {
        best = log_occupancy;
        t = w.frames.first + frame;
      }
      frame = frame + 1 == w.height ? 0 : frame + 1;
    }
  }
  if (a.continues && !(best > before)) return;
  a.best[anchor] = best;
  ListedCell{u32(b * p.frames + t), u32(u)}.write(p, a.cells, anchor);
}

// Lowers each plane by more than the rounding of its sums, in nats.
constexpr float kPlaneSlack = 0x1p-7f;

struct AnchorSoftmaxArgs {
  Planes planes;
  void *tile;
  const int *cells;  // the tile's
  int first;         // the tile's first anchor
  int set;           // which of the utterance's sets these planes are
};

// A block for each anchor replaces its logits by q, up to a factor, and writes the plane's terms. q leaves out the
// blanks, and a column's also its label. The inequality holds for any q, so the terms are those of q as it is after
// rounding. The plane is then a true bound in 16 bits too, however coarse the anchor's logits were.
template <class E, class W = typename E::Wide>
DEVICE void anchor_softmax(const Problem &p, const AnchorSoftmaxArgs &a) {
  const ListedCell cell = ListedCell::read(p, a.cells, block_index());
  const int b = cell.frame / p.frames;
  const int anchor = a.first + block_index(), vectors = p.joiner.vocab_pitch / E::N;
  const int label = anchor - a.planes.starts[b] >= p.utterances[b].frames ? p.labels[cell.column(p)] : p.blank;
  Vec *row = static_cast<Vec *>(a.tile) + i64(block_index()) * vectors;
  const auto read = [&](int vector, W(&z)[E::N]) {
    unpack<E>(Vec(row[vector]), z);
#pragma unroll
    for (int e = 0; e < E::N; e++) {
      const int v = vector * E::N + e;
      if (v >= p.tokens || v == label || u32(p.blank - v) <= u32(p.big_blanks)) z[e] = -W(infinity());
    }
  };

  W top = lowest<W>(), z[E::N];
  for (int i = thread_index(); i < vectors; i += kThreads) {
    read(i, z);
#pragma unroll
    for (int e = 0; e < E::N; e++) top = max_number(z[e], top);
  }
  top = block_reduce<kThreads>(top, [](W x, W y) { return max(x, y); });

  struct Sums {
    W mass, offset;
  } sums = {0, 0};
  for (int i = thread_index(); i < vectors; i += kThreads) {
    read(i, z);
    const Vec biases = load_once(static_cast<const Vec *>(p.joiner.bias) + i);
    W q[E::N];
#pragma unroll
    for (int e = 0; e < E::N; e++) {
      const W exact = exponential(z[e] - top);
      // A float32 GEMM may round its factors to TF32, which leaves a bfloat16 as it is.
      q[e] = E::kIsNarrow ? E::widen(E::narrow(exact)) : BF16::widen(BF16::narrow(float(exact)));
      if (!(exact > W(0x1p-40) && q[e] > 0)) {
        q[e] = 0;
        continue;
      }
      const W log_q_at_most = z[e] - top + (q[e] * fast_reciprocal(exact) - 1);  // since log(x) <= x - 1
      sums = {sums.mass + q[e], sums.offset + q[e] * (E::get(biases, e) - log_q_at_most)};
    }
    row[i] = pack<E>(q);
  }
  sums = block_reduce<kThreads>(sums, [](Sums x, Sums y) { return Sums{x.mass + y.mass, x.offset + y.offset}; });
  if (thread_index() > 0) return;
  PlaneTerms<W> terms = {0, -W(infinity())};
  if (sums.mass > 0) terms = {1 / sums.mass, sums.offset / sums.mass + W(log1p(sums.mass - 1)) - kPlaneSlack};
  static_cast<PlaneTerms<W> *>(a.planes.terms)[anchor] = terms;
  p.utterances[b].plane_sets = a.set + 1;
}

// A lower bound on the logsumexp of a cell's tokens but its blanks and label, from the values of its two planes.
template <class W>
DEVICE W bound_others(W of_frame, W of_column, W label_logit) {
  W others = is_finite(of_column) ? of_column : -W(infinity());
  const W label_share = exponential(label_logit - of_frame);  // a frame's plane counts the label too
  if (is_finite(of_frame) && label_share < 1) others = max(others, of_frame + W(log1p(-label_share)));
  return others;
}

}  // namespace rnnt

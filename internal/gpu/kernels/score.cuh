// Pass 1: read each valid row once, and keep its normalizer and its arcs' scores.
#pragma once
#include "arcs.cuh"

namespace rnnt {

constexpr int kLoadsInFlight = 4;

// Adds this lane's share of a run of logits. All loads are issued before any is used.
template <class E>
DEVICE void add_run(Normalizer<typename E::Wide> &n, const typename E::Bits *start, int count, int lane, int lanes) {
  using W = typename E::Wide;
  const Run<E> run(start, count);
  const Vec *body = reinterpret_cast<const Vec *>(start + run.head);
  const typename E::Bits first_edge = lane < run.edges ? start[run.edge(lane)] : E::narrow(W(-infinity()));

  for (int i = lane; i < run.vectors; i += kLoadsInFlight * lanes) {
    Vec loaded[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; k++) {
      loaded[k] = splat<E>(W(-infinity()));
      if (i + k * lanes < run.vectors) loaded[k] = load_once(body + i + k * lanes);
    }
    W x[kLoadsInFlight * E::N];
#pragma unroll
    for (int e = 0; e < kLoadsInFlight * E::N; e++) x[e] = E::get(loaded[e / E::N], e % E::N);
    n.add(x);
  }
  if (lane >= run.edges) return;
  n.add_one(E::widen(first_edge));
#pragma unroll 1
  for (int e = lane + lanes; e < run.edges; e += lanes) n.add_one(E::widen(start[run.edge(e)]));
}

// A joiner's tile holds logits rounded to 16 bits. Errors in the two that score the arcs would
// add up along every path, so those two are replaced by their unrounded values. The bounds kernel leaves those in
// the place of the cell's normalizer.
DEVICE void unround(const Problem &p, Row<float> &row, bool has_label, ArcLogits<float> exact) {
  if (!has_label) exact.label = row.label;
  if (!(row.tokens.rest > -1 && abs(exact.blank - row.blank) < 1 && abs(exact.label - row.label) < 1)) return;
  const float none = -float(infinity());
  const float rounded[2] = {p.hat ? none : row.blank, has_label ? row.label : none};
  const float unrounded[2] = {p.hat ? none : exact.blank, has_label ? exact.label : none};
  auto before = Normalizer<float>::empty(), after = before;
  before.add(rounded);
  after.add(unrounded);
  const Normalizer<float> all = row.tokens;
  if (before.max == all.max) {  // one of the two is the peak
    after.rest += max(all.rest - before.rest, 0.f) * exponential(all.max - after.max);
  } else {
    const float others = max(all.rest - before.sum() * exponential(before.max - all.max), 0.f);
    after = {all.max, others + after.sum() * exponential(after.max - all.max)};
  }
  row = {after, exact.blank, exact.label};
}

struct ScoreArgs {
  Rows rows;
  int blocks, rows_per_block, log2_lanes, unused;
};

// A block takes consecutive rows. A group of lanes reduces a row, but a single thread does
// the row's index arithmetic and its arcs, which would otherwise outweigh a short row.
// Blocks go from the last row to the first, since whatever wrote the logits left their end in the cache.
template <class E>
DEVICE void score(const Problem &p, const ScoreArgs &a) {
  using W = typename E::Wide;
  SHARED int labels[kThreads];  // -1 for padding
  SHARED i64 offsets[kThreads];
  SHARED Cell cells[kThreads];
  SHARED Row<W> rows[kThreads];
  const int i = thread_index(), first = (a.blocks - 1 - block_index()) * a.rows_per_block;
  const int count = min(a.rows_per_block, a.rows.list_end.limit(a.rows.count) - first);
  const auto *logits = static_cast<const typename E::Bits *>(a.rows.logits);

  if (i < count) {
    const Cell c = cells[i] = a.rows.cell(p, first + i);
    labels[i] = c.valid() ? c.label(p) : -1;
    offsets[i] = a.rows.offset(first + i);
  }
  barrier_shared();

  const int lanes = 1 << a.log2_lanes, lane = i & (lanes - 1);
  for (int base = 0; base < count; base += kThreads >> a.log2_lanes) {
    const int r = base + (i >> a.log2_lanes), label = r < count ? labels[r] : -1;
    auto n = Normalizer<W>::empty();
    typename E::Bits blank_logit = 0, label_logit = 0;
    if (label >= 0) {
      const auto *row = logits + offsets[r];
      blank_logit = row[p.blank];
      label_logit = row[label];
      // HAT's softmax takes the runs on either side of the blank.
#pragma unroll 1
      for (int side = 0; side <= p.hat; side++) {
        const int from = side ? p.blank + 1 : 0, to = side < p.hat ? p.blank : p.tokens;
        if (from < to) add_run<E>(n, row + from, to - from, lane, lanes);
      }
    }
    n.join(lanes);
    if (label >= 0 && lane == 0) rows[r] = {n, E::widen(blank_logit), E::widen(label_logit)};
  }
  barrier_shared();

  if (i >= count || labels[i] < 0) return;
  const Cell c = cells[i];
  Row<W> row = rows[i];
  if (p.in_sections()) return keep_row_summary(p, c, a.rows.list_end.first + first + i, row);
  if constexpr (E::kIsNarrow)
    if (p.has_joiner()) unround(p, row, c.u < c.labels, static_cast<const ArcLogits<float> *>(p.normalizers)[c.row(p)]);
  keep_row(p, c, rows[i].tokens, score_arcs(p, c, row, [&](int v) { return E::widen(logits[offsets[i] + v]); }));
}

}  // namespace rnnt

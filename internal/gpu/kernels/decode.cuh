// Other readings of the lattice: the Viterbi path, and the arcs' posteriors.
#pragma once
#include "arcs.cuh"
#include "utterances.cuh"

namespace rnnt {

struct TraceArgs {
  int *frames;
  void *scores;
  int *durations;            // may be null
  void *log_probs;           // may be null
  const void *given_labels;  // the caller's label scores, if the lattice has no rows
  // In sections, a path takes several launches. Between them, these are the frame and the column that each has reached.
  int *places;
  int continues, is_last;
};

template <class W>
DEVICE double emitted_log_prob(const Problem &p, const TraceArgs &a, const Cell &c) {
  if (p.in_sections()) {
    const Row<W> row = row_summary<W>(p, c.row(p));
    return label_log_prob(p, LogSoftmax<W>(p, row.tokens), row);
  }
  if (p.layout != kScores) return static_cast<const Normalizer<W> *>(p.normalizers)[c.row(p)].max;
  const i64 i = (i64(c.b) * p.frames + c.t) * p.target_width + c.u;
  W score;
  with_element<W>(p,
                  [&](auto e) { score = e.widen(static_cast<const typename decltype(e)::Bits *>(a.given_labels)[i]); });
  return score;
}

// A thread for each utterance follows the best arcs, given the beta of Viterbi.
DEVICE void trace(const Problem &p, const TraceArgs &a) {
  const int b = block_index() * kUtteranceThreads + thread_index();
  if (b >= p.batch) return;
  const double total = p.utterances[b].total;
  const int labels = p.utterances[b].labels;
  store_cost(p, a.scores, b, total);
  int t = a.continues ? a.places[2 * b] : 0, u = a.continues ? a.places[2 * b + 1] : 0;
  const auto emit = [&](int frame, int duration, double log_prob) {
    const i64 i = i64(b) * p.target_width + u++;
    a.frames[i] = frame;
    if (a.durations) a.durations[i] = duration;
    if (a.log_probs) store_cost(p, a.log_probs, i, log_prob);
  };
  const Sectioning &s = p.sectioning;
  const int frames = p.utterances[b].frames;
  int section = -1, row = -1, column = -1;  // a search of the loaded sections at every step would take most of the time
  while (is_finite(total) && u < labels && t < frames) {
    if (p.in_sections() && (s.row_of(t, frames) != row || s.column_of(u, labels) != column)) {
      row = s.row_of(t, frames);
      column = s.column_of(u, labels);
      section = s.find(b, row, column);
    }
    const Cell c = p.in_sections() ? Cell::in_section(p, section, b, t, u) : Cell::find(p, b, t, u);
    if (!c.is_loaded) break;
    int best = 0;
    double best_score = -infinity();
    for (int k = 0; k < p.arc_count; k++) {
      const double score = score_ahead(p, c, k);
      if (score > best_score) {
        best = k;
        best_score = score;
      }
    }
    if (p.arcs[best].labels)
      emit(t, p.arcs[best].frames,
           p.dtype == kF64 ? emitted_log_prob<double>(p, a, c) : emitted_log_prob<float>(p, a, c));
    t += p.arcs[best].frames;
  }
  if (a.places) {
    a.places[2 * b] = t;
    a.places[2 * b + 1] = u;
  }
  while (a.is_last && u < p.target_width) emit(-1, -1, u < labels ? total : 0);
}

struct PosteriorsArgs {
  void *blank, *label;
  int cells;
  int continues;  // other sections' posteriors have been written, and zeros for all the rest
};

// A thread for each cell.
template <class W>
DEVICE void posteriors(const Problem &p, const PosteriorsArgs &a) {
  const int index = block_index() * kThreads + thread_index();
  if (index >= a.cells) return;
  Cell c = cell_at(p, index);
  if (p.in_sections()) {
    c.is_loaded = c.valid() && p.computed[c.b * p.frames + c.t].has(c.u);
    if (c.is_loaded) c = Cell::find(p, c.b, c.t, c.u);
    if (a.continues && !c.is_loaded) return;
  }
  const double total = p.utterances[c.b].total;
  W blank = 0, label = 0;
  if (c.valid() && is_poisoned(total)) blank = label = W(not_a_number());
#pragma unroll 1
  for (int k = 0; c.valid() && c.is_loaded && total > -infinity() && k < p.arc_count; k++) {
    const W g = arc_posterior<W>(p, c, k, total);
    label += p.arcs[k].labels ? g : 0;
    blank += p.arcs[k].labels ? 0 : g;
  }
  static_cast<W *>(a.blank)[index] = blank;
  static_cast<W *>(a.label)[index] = label;
}

}  // namespace rnnt

// What one thread does for one cell: from a row to the scores of its arcs, and from their
// posteriors back to the row's gradient. Every variant of the loss is here, or in the list of arcs.
#pragma once
#include "elements.cuh"
#include "rows.cuh"

namespace rnnt {

// What the passes over a row tell a cell of it.
template <class W>
struct Row {
  Normalizer<W> tokens;  // with HAT, all but the blank
  W blank, label;        // two logits
};

// `logit(v)` is entry v of the row.
template <class W, class Logit>
DEVICE Normalizer<W> normalize_durations(const Problem &p, Logit logit) {
  auto n = Normalizer<W>::empty();
#pragma unroll 1
  for (int first = 0; first < p.durations; first += 8) {
    W x[8];
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = first + i < p.durations ? logit(p.tokens + first + i) : -W(infinity());
    n.add(x);
  }
  return n;
}

// Turns a logit into a log-probability.
template <class W>
struct LogSoftmax {
  double max, log_sum;
  DEVICE LogSoftmax(const Problem &p, Normalizer<W> n) : max(0), log_sum(0) {
    if (p.log_probs || !(n.rest > -1)) return;
    max = n.max;
    log_sum = log1p(n.rest);
  }
  DEVICE double operator()(W logit) const { return double(logit) - max - log_sum; }
};

DEVICE bool arc_lands(const Cell &c, const Arc &arc) {
  const int left = c.frames - c.t, u = c.u + arc.labels;
  return u <= c.labels && (arc.frames < left || (arc.frames == left && u == c.labels && arc.closes));
}

DEVICE bool in_window(const Problem &p, const Cell &c) {
  if (!p.windows.data || c.u == c.labels) return true;
  const i64 i = 2 * (i64(c.b) * p.target_width + c.u);
  return p.windows[i] <= c.t && c.t <= p.windows[i + 1];
}

template <class W>
DEVICE double label_log_prob(const Problem &p, LogSoftmax<W> token, Row<W> row) {
  return token(row.label) + (p.hat ? log_sigmoid(-row.blank) : 0);
}

// Stores a score for each arc, and -inf for one that does not exist: the lattice pass relies on it.
// `logit(v)` is entry v of the row, and is asked only for durations and big blanks. It returns the label's
// log-probability. With `keeps_lower`, the scores are upper bounds, and replace only higher ones.
template <class W, class Logit>
DEVICE double score_arcs(const Problem &p, const Cell &c, Row<W> row, Logit logit, bool keeps_lower = false) {
  const Normalizer<W> durations = normalize_durations<W>(p, logit);
  const bool bad = row.tokens.has_nan_or_infinity() || durations.has_nan_or_infinity() || !(row.blank < W(infinity()));
  if (bad) p.utterances[c.b].bad_row = 1;

  const LogSoftmax<W> token(p, row.tokens), duration(p, durations);
  const double blank = p.hat ? log_sigmoid(row.blank) : token(row.blank), log_prob = label_log_prob(p, token, row);
  double label = log_prob + p.delay_penalty * (0.5 * (c.frames - 1) - c.t);
  if (!in_window(p, c)) label = -infinity();

#pragma unroll 1
  for (int k = 0; k < p.arc_count; k++) {
    const Arc arc = p.arcs[k];
    double score = arc.labels ? label : arc.token == p.blank ? blank : token(logit(arc.token));
    if (arc.duration >= 0) score += duration(logit(arc.duration));
    double *plane = k == 1 ? p.label_scores : score_plane(p, k);
    score = !bad && arc_lands(c, arc) ? score - p.sigma : -infinity();
    if (!(keeps_lower && plane[c.slot] < score)) plane[c.slot] = score;
  }
  return log_prob;
}

DEVICE void remove_arcs(const Problem &p, int slot) {
#pragma unroll 1
  for (int k = 0; k < p.arc_count; k++) (k == 1 ? p.label_scores : score_plane(p, k))[slot] = -infinity();
}

// Keeps what later passes need of a row. An alignment has no gradient, so it needs no normalizer.
template <class W>
DEVICE void keep_row(const Problem &p, const Cell &c, Normalizer<W> tokens, double label_log_prob) {
  static_cast<Normalizer<W> *>(p.normalizers)[c.row(p)] = {p.viterbi ? W(label_log_prob) : tokens.max, tokens.rest};
}

// The two logits that score a cell's arcs.
template <class W>
struct ArcLogits {
  W blank, label;
};

// A lattice in sections keeps this much of a computed row, and scores its cell from it whenever it loads the section.
template <class W>
DEVICE void keep_row_summary(const Problem &p, const Cell &c, int place_in_list, Row<W> summary) {
  const int row = p.sectioning.has_every_row ? place_in_list : c.row(p);
  static_cast<Normalizer<W> *>(p.normalizers)[row] = summary.tokens;
  static_cast<ArcLogits<W> *>(p.sectioning.arc_logits)[row] = {summary.blank, summary.label};
}

template <class W>
DEVICE Row<W> row_summary(const Problem &p, int row) {
  const ArcLogits<W> logits = static_cast<const ArcLogits<W> *>(p.sectioning.arc_logits)[row];
  return {static_cast<const Normalizer<W> *>(p.normalizers)[row], logits.blank, logits.label};
}

// A thread for each cell: in a constrained lattice a label also pays for the blank of the next column.
DEVICE void constrain(const Problem &p) {
  const int index = block_index() * kThreads + thread_index();
  if (index >= (p.in_sections() ? p.sectioning.loaded_count * p.sectioning.size * p.sectioning.size : p.cells)) return;
  const Cell c = p.in_sections() ? loaded_cell(p, index) : cell_at(p, index);
  if (!c.valid()) return;
  // A section's last column has no next one, and no pass reads its labels.
  const bool has_next = c.u < c.labels && (!p.in_sections() || (index + 1) % p.sectioning.size != 0);
  const double next_blank = has_next ? score_plane(p, 0)[c.neighbour(p, 0, 1)] + p.sigma : 0;
  score_plane(p, 1)[c.slot] = p.label_scores[c.slot] + next_blank;
}

// The score of arc k, and of all that can follow it.
DEVICE double score_ahead(const Problem &p, const Cell &c, int k) {
  const int dt = p.arcs[k].frames, du = p.arcs[k].labels;
  // An arc that lands on no cell ends the path, or scores -inf.
  const bool inside = dt < c.frames - c.t && c.u + du <= c.labels;
  return score_plane(p, k)[c.slot] + (inside ? p.beta[c.neighbour(p, dt, du)] : 0);
}

// The cap at 1 matters only where scores are so large that rounding makes their sum wrong by more than 1.
template <class W>
DEVICE W posterior(double log_posterior) {
  return exponential(min_number(W(log_posterior), W(0)));
}

// An arc's posterior, and the logit of its duration or big blank if it has one.
template <class W>
struct ArcPosterior {
  W posterior, logit;
};

template <class W>
DEVICE W arc_posterior(const Problem &p, const Cell &c, int k, double total) {
  return posterior<W>(p.alpha[c.slot] - total + score_ahead(p, c, k));
}

template <class W, class Logit>
DEVICE ArcPosterior<W> read_arc(const Problem &p, const Cell &c, int k, double total, Logit logit) {
  const W own = p.durations || k >= 2 ? logit(p.durations ? p.arcs[k].duration : p.arcs[k].token) : 0;
  return {arc_posterior<W>(p, c, k, total), own};
}

// In a constrained lattice, the posterior of the label arc that pays for this cell's blank.
template <class W>
DEVICE W borrowed_blank(const Problem &p, const Cell &c, double total) {
  if (!p.constrained || c.u == 0) return 0;
  const int left = c.neighbour(p, 0, -1);
  const double after = c.t + 1 < c.frames ? p.beta[c.neighbour(p, 1, 0)] : 0;
  return posterior<W>(p.alpha[left] - total + score_plane(p, 1)[left] + after);
}

// How much each token's log-probability counts in a row's gradient.
template <class W>
struct TokenWeights {
  W blank, label, big_blanks;

  DEVICE TokenWeights(const Problem &p, const ArcPosterior<W> *arcs, W borrowed)
      : blank(borrowed), label(0), big_blanks(0) {
#pragma unroll 1
    for (int k = 0; k < p.arc_count; k++) {
      const bool is_label = p.arcs[k].labels, is_blank = !is_label && p.arcs[k].token == p.blank;
      const W g = arcs[k].posterior;
      label += is_label ? g : 0;
      blank += is_blank ? g : 0;
      big_blanks += is_label || is_blank ? 0 : g;
    }
    label *= W(1 + p.fast_emit);
  }

  DEVICE W all() const { return blank + label + big_blanks; }
  // What multiplies the softmax.
  DEVICE W softmax(const Problem &p) const { return p.log_probs ? 0 : p.hat ? label : all(); }
};

// Writes the tokens' entries of a row's gradient that are more than a multiple of the softmax.
// It returns the blank's entry as it was before rounding.
template <class E, class W = typename E::Wide>
DEVICE W write_arc_gradients(const Problem &p, Row<W> row, const ArcPosterior<W> *arcs, W borrowed, int label,
                             W upstream, typename E::Bits *out) {
  const TokenWeights<W> weights(p, arcs, borrowed);
  const W clamp = W(p.clamp);
  const auto write = [&](int v, W g) {
    const W entry = max(min(g, clamp), -clamp) * upstream;
    out[v] = E::narrow(entry);
    return entry;
  };
  const auto token = [&](W logit, W own, W others) {
    return p.log_probs ? -own : row.tokens.gradient(logit, own, others);
  };

  if (label != p.blank) write(label, token(row.label, weights.label, p.hat ? 0 : weights.blank + weights.big_blanks));
  W blank;
  if (p.hat) {
    const W yes = fast_reciprocal(1 + exponential(-row.blank)), no = fast_reciprocal(1 + exponential(row.blank));
    blank = write(p.blank, weights.label * yes - weights.blank * no);
  } else {
    blank = write(p.blank, token(row.blank, weights.blank, weights.label + weights.big_blanks));
  }
#pragma unroll 1
  for (int k = 2; k < 2 + p.big_blanks; k++) {
    W others = weights.blank + weights.label;
#pragma unroll 1
    for (int i = 2; i < 2 + p.big_blanks; i++) others += i == k ? 0 : arcs[i].posterior;
    write(p.arcs[k].token, token(arcs[k].logit, arcs[k].posterior, others));
  }
#pragma unroll 1
  for (int v = p.tokens + p.durations; v < p.vocab; v++) out[v] = E::narrow(0);
  return blank;
}

// The same for TDT's durations. Each has a label arc, after a blank arc unless it is 0.
template <class E, class W = typename E::Wide>
DEVICE void write_duration_gradients(const Problem &p, const ArcPosterior<W> *arcs, W upstream, typename E::Bits *out) {
  auto durations = Normalizer<W>::empty();
  W at_peak = 0, elsewhere = 0, own = 0;
#pragma unroll 1
  for (int k = 0; k < p.arc_count; k++) {
    own += arcs[k].posterior;
    if (!p.arcs[k].labels) continue;
    const bool is_peak = arcs[k].logit > durations.max;
    elsewhere += is_peak ? at_peak : own;
    at_peak = is_peak ? own : at_peak;
    durations.add_one(arcs[k].logit);
    own = 0;
  }
#pragma unroll 1
  for (int k = 0; k < p.arc_count; k++) {
    own += arcs[k].posterior;
    if (!p.arcs[k].labels) continue;
    const W others = (at_peak - own) + elsewhere;
    out[p.arcs[k].duration] =
        E::narrow((p.log_probs ? -own : durations.gradient(arcs[k].logit, own, others)) * upstream);
    own = 0;
  }
}

}  // namespace rnnt

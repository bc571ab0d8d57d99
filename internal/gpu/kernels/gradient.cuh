// Pass 3: read a row again and write its gradient, already multiplied by the upstream gradient.
#pragma once
#include "score.cuh"

namespace rnnt {

// Most entries of a row are min(exp(logit - max) * scale, clamp) * upstream.
// With a scale of 0 the row is not read, and is filled with 0 * upstream.
template <class W>
struct alignas(16) RowScale {
  W max, scale, upstream;
  DEVICE W operator()(W logit, W clamp) const { return min_number(exponential(logit - max) * scale, clamp) * upstream; }
};

DEVICE bool is_poisoned(double total, double upstream) { return is_poisoned(total) || !is_finite(upstream); }

struct GradientArgs {
  Rows rows;
  const void *upstream;
  void *out;
  int rows_per_block;
  u32 pitch_inverse;  // 2^31 / pitch rounded up, or 0 for one row a block
};

// The gradient is contiguous, unless it takes the logits' place.
template <class E>
DEVICE typename E::Bits *gradient_row(const GradientArgs &a, int row) {
  return static_cast<typename E::Bits *>(a.out) +
         (a.out == a.rows.logits ? a.rows.offset(row) : i64(row) * a.rows.pitch);
}

// Writes the multiples of the softmax for `count` rows that lie anywhere. A thread takes an
// aligned vector of a row's gradient, and then one of the entries at its edges.
template <class E, class W = typename E::Wide>
DEVICE void write_scattered_terms(const Problem &p, const GradientArgs &a, const RowScale<W> *scales, int first,
                                  int count) {
  const W clamp = W(p.clamp);
  const u32 items = a.rows.pitch / E::N;
#pragma unroll 1
  for (u32 item = thread_index(); item < count * items; item += kThreads) {
    const int r = item / items, v = item % items;
    const RowScale<W> s = scales[r];
    const auto *logits = a.rows.start<E>(first + r);
    auto *out = gradient_row<E>(a, first + r);
    const Run<E> run(out, a.rows.pitch);
    if (v < run.vectors) {
      const int start = run.head + v * E::N;
      W x[E::N] = {};
      if (s.scale != 0 && u64(logits + start) % sizeof(Vec) == 0) {
        unpack<E>(load_once(reinterpret_cast<const Vec *>(logits + start)), x);
      } else if (s.scale != 0) {
#pragma unroll
        for (int e = 0; e < E::N; e++) x[e] = E::widen(logits[start + e]);
      }
#pragma unroll
      for (int e = 0; e < E::N; e++) x[e] = s.scale != 0 ? s(x[e], clamp) : 0 * s.upstream;
      *reinterpret_cast<Vec *>(out + start) = pack<E>(x);
    }
  }
#pragma unroll 1
  for (u32 item = thread_index(); item < u32(count) * 2 * E::N; item += kThreads) {
    const int r = item / (2 * E::N), e = item % (2 * E::N);
    const RowScale<W> s = scales[r];
    auto *out = gradient_row<E>(a, first + r);
    const Run<E> run(out, a.rows.pitch);
    if (e >= run.edges) continue;
    out[run.edge(e)] =
        E::narrow(s.scale != 0 ? s(E::widen(a.rows.start<E>(first + r)[run.edge(e)]), clamp) : 0 * s.upstream);
  }
}

// The same for contiguous rows, aligned as their gradient is. They are taken as one
// run of aligned vectors, so that stores fill whole lines whatever the vocabulary's size.
template <class E, class W = typename E::Wide>
DEVICE void write_softmax_terms(const Problem &p, const GradientArgs &a, const typename E::Bits *logits,
                                const RowScale<W> *scales, int count, typename E::Bits *out) {
  const W clamp = W(p.clamp);
  const int pitch = a.rows.pitch;
  const auto row_of = [&](int x) { return int(u64(2u * x) * a.pitch_inverse >> 32); };
  const auto write_one = [&](int r, int x) {
    const RowScale<W> s = scales[r];
    out[x] = E::narrow(s.scale != 0 ? s(E::widen(logits[x]), clamp) : 0 * s.upstream);
  };

  const Run<E> run(out, count * pitch);
  const Vec *source = reinterpret_cast<const Vec *>(logits + run.head);
  Vec *target = reinterpret_cast<Vec *>(out + run.head);
  for (int i = thread_index(); i < run.vectors; i += kLoadsInFlight * kThreads) {
    Vec loaded[kLoadsInFlight];
    int rows[kLoadsInFlight];  // -1 for a vector that lies in no single row
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; k++) {
      const int v = i + k * kThreads, x = run.head + v * E::N, r = row_of(x);
      rows[k] = v < run.vectors && x + E::N <= (r + 1) * pitch ? r : -1;
      loaded[k] = {};
      if (rows[k] >= 0 && scales[r].scale != 0) loaded[k] = load_once(source + v);
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; k++) {
      if (rows[k] < 0) continue;
      const RowScale<W> s = scales[rows[k]];
      Vec result = splat<E>(0 * s.upstream);
      if (s.scale != 0) {
        W x[E::N];
        unpack<E>(loaded[k], x);
#pragma unroll
        for (int e = 0; e < E::N; e++) x[e] = s(x[e], clamp);
        result = pack<E>(x);
      }
      target[i + k * kThreads] = result;
    }
  }

  if (run.head == 0 && pitch % E::N == 0) return;
  for (u32 i = thread_index(); i < u32(count) * 2 * E::N; i += kThreads) {
    const int r = i / (2 * E::N), e = i % (2 * E::N);
    const Run<E> row(out + r * pitch, pitch);
    if (e < row.edges) write_one(r, r * pitch + row.edge(e));
  }
}

// What the gradient's first phase learns of a row.
template <class W>
struct RowState {
  Normalizer<W> tokens;
  W borrowed;
  int label;  // -1 if the row's arcs have no gradient
};

// Begins the gradient of a block's `count` rows from `first`. As in pass 1, thread i does the arcs of row i: it fills
// states[i] and the row's arc_count posteriors, and returns the row's scale. Threads that have no row fetch any
// arcs beyond the first two, so that all are fetched at once. `logit(r, v)` is entry v of row r.
template <class E, class Logit, class W = typename E::Wide>
DEVICE RowScale<W> weigh_rows(const Problem &p, const Rows &rows, int first, int count, const void *upstreams,
                              double grad_scale, RowState<W> *states, ArcPosterior<W> *arcs, Logit logit) {
  const int i = thread_index();
  const Header header = *p.header;
  const bool stale = header.fingerprint != p.fingerprint;

  RowScale<W> s = {0, 0, 0};
  int label = -1;
  if (i < count) {
    const Cell c = rows.cell(p, first + i);
    const double total = p.utterances[c.b].total, upstream = upstream_of(p, upstreams, c.b);
    if (stale || (c.valid() && is_poisoned(total, upstream))) {
      s.upstream = W(not_a_number());
    } else if (c.valid() && total > -infinity()) {
      label = c.label(p);
      const Normalizer<W> tokens = static_cast<const Normalizer<W> *>(p.normalizers)[c.row(p)];
      const auto row = [&](int v) { return logit(first + i, v); };
      const ArcPosterior<W> both[2] = {read_arc<W>(p, c, 0, total, row), read_arc<W>(p, c, 1, total, row)};
      arcs[i * p.arc_count] = both[0];
      arcs[i * p.arc_count + 1] = both[1];
      states[i].tokens = tokens;
      states[i].borrowed = borrowed_blank<W>(p, c, total);
      s.upstream = W(upstream * grad_scale / header.divisor);
    }
  }
  if (p.arc_count > 2) {
    for (u32 item = kThreads - 1 - i; item < u32(count * (p.arc_count - 2)); item += kThreads) {
      const int r = item % count, k = 2 + item / count;
      const Cell c = rows.cell(p, first + r);
      if (!stale && c.valid())
        arcs[r * p.arc_count + k] =
            read_arc<W>(p, c, k, p.utterances[c.b].total, [&](int v) { return logit(first + r, v); });
    }
    barrier_shared();
  }

  if (label >= 0) {
    const TokenWeights<W> weights(p, arcs + i * p.arc_count, states[i].borrowed);
    const Normalizer<W> tokens = states[i].tokens;
    // A joiner has a threshold of its own.
    const W negligible = p.has_joiner() ? 0 : E::kNegligibleOccupancy;
    if (weights.all() > negligible && weights.all() * abs(s.upstream) > E::kRoundsToZero) {
      s.max = tokens.max;
      s.scale = tokens.rest > -1 ? weights.softmax(p) / tokens.sum() : 0;
    } else {
      label = -1;
    }
  }
  states[i].label = label;
  return s;
}

// A block writes the gradient of rows_per_block rows. Its dynamic shared memory holds their arcs' posteriors.
template <class E, class W = typename E::Wide>
DEVICE void gradient(const Problem &p, const GradientArgs &a) {
  SHARED RowScale<W> scales[kThreads];
  SHARED RowState<W> states[kThreads];
  auto *arcs = static_cast<ArcPosterior<W> *>(dynamic_shared());
  const int i = thread_index(), first = block_index() * a.rows_per_block;
  const int count = min(a.rows_per_block, a.rows.count - first);

  scales[i] = weigh_rows<E>(p, a.rows, first, count, a.upstream, 1, states, arcs,
                            [&](int r, int v) { return E::widen(a.rows.start<E>(r)[v]); });
  typename E::Bits blank_logit = 0, label_logit = 0;
  if (const int label = states[i].label; label >= 0) {
    blank_logit = a.rows.start<E>(first + i)[p.blank];
    label_logit = a.rows.start<E>(first + i)[label];
  }
  if (a.out == a.rows.logits) barrier();  // what has been read is about to be overwritten
  else barrier_shared();
  if (a.rows.width == 0 && (u64(a.rows.logits) - u64(a.out)) % sizeof(Vec) == 0)
    write_softmax_terms<E>(p, a, a.rows.start<E>(first), scales, count, gradient_row<E>(a, first));
  else write_scattered_terms<E>(p, a, scales, first, count);
  barrier();  // the arcs' entries overwrite what other threads have just stored
  // Threads from the other end take the durations meanwhile, as they seldom have a row.
  if (const int r = kThreads - 1 - i; p.durations && states[r].label >= 0)
    write_duration_gradients<E>(p, arcs + r * p.arc_count, scales[r].upstream, gradient_row<E>(a, first + r));
  if (states[i].label < 0) return;
  const Row<W> row = {states[i].tokens, E::widen(blank_logit), E::widen(label_logit)};
  write_arc_gradients<E>(p, row, arcs + i * p.arc_count, states[i].borrowed, states[i].label, scales[i].upstream,
                         gradient_row<E>(a, first + i));
}

}  // namespace rnnt

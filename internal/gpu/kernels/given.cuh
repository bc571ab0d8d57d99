// Lattices whose scores do not all come from rows of logits: those that the caller computed, and those cut to ranges.
#pragma once
#include "gradient.cuh"

namespace rnnt {

// A thread for each slot of a plane. Cells outside the ranges have no row, and so no arcs.
DEVICE void clear_scores(const Problem &p) {
  const int slot = block_index() * kThreads + thread_index();
  if (slot < p.cells) remove_arcs(p, slot);
}

// A block takes a square patch of one utterance, and turns it in shared memory:
// the caller's arrays are contiguous along a frame, and the planes along an anti-diagonal.
constexpr int kSquare = 32, kSquareSteps = kSquare * kSquare / kThreads;

struct GivenScoresArgs {
  void *blank, *label;  // the scores, or their gradients, of which either may be null
  const void *upstream;
  int frame_patches, column_patches;  // in an utterance
};

struct Square {
  int b, first_t, u, column;

  DEVICE explicit Square(const GivenScoresArgs &a) : column(thread_index() % kSquare) {
    const u32 across = u32(block_index()) / a.column_patches;
    b = across / a.frame_patches;
    first_t = across % a.frame_patches * kSquare;
    u = (block_index() - across * a.column_patches) * kSquare + column;
  }

  // This thread's frame of the patch at a step, when neighbouring threads go along a frame, and along an anti-diagonal.
  DEVICE int along_frame(int step) const { return step * (kThreads / kSquare) + thread_index() / kSquare; }
  DEVICE int along_diagonal(int step) const { return u32(along_frame(step) - column) % kSquare; }
  DEVICE Cell cell(const Problem &p, int t) const { return Cell(p, b, first_t + t, u, 0); }
  DEVICE i64 place(const Problem &p, int t, int width) const { return (i64(b) * p.frames + first_t + t) * width + u; }
};

// Pass 1 for given scores.
template <class E>
DEVICE void load_scores(const Problem &p, const GivenScoresArgs &a) {
  using W = typename E::Wide;
  using Bits = typename E::Bits;
  SHARED W blanks[kSquare][kSquare], labels[kSquare][kSquare];
  const Square s(a);
  const int frames = p.utterances[s.b].frames, last = p.utterances[s.b].labels;
#pragma unroll
  for (int step = 0; step < kSquareSteps; step++) {
    const int t = s.along_frame(step);
    const bool in_frames = s.first_t + t < frames;
    blanks[t][s.column] =
        in_frames && s.u <= last ? E::widen(static_cast<Bits *>(a.blank)[s.place(p, t, p.columns)]) : 0;
    labels[t][s.column] =
        in_frames && s.u < last ? E::widen(static_cast<Bits *>(a.label)[s.place(p, t, p.columns - 1)]) : 0;
  }
  barrier_shared();
#pragma unroll 1
  for (int step = 0; step < kSquareSteps; step++) {
    const int t = s.along_diagonal(step);
    const Cell c = s.cell(p, t);
    // Nothing is normalized. The label stands in as the row's peak, so that it too is searched for NaN and +inf.
    const W label = labels[t][s.column];
    if (c.valid()) score_arcs(p, c, Row<W>{{label, 0}, blanks[t][s.column], label}, [](int) { return W(0); });
  }
}

// Pass 3 for given scores: minus the posterior of each arc.
template <class E>
DEVICE void score_gradients(const Problem &p, const GivenScoresArgs &a) {
  using W = typename E::Wide;
  using Bits = typename E::Bits;
  SHARED W blanks[kSquare][kSquare], labels[kSquare][kSquare];
  const Square s(a);
  const bool stale = is_stale(p);
  const double total = p.utterances[s.b].total, upstream = upstream_of(p, a.upstream, s.b);
  const W scale = W(-upstream / p.header->divisor);
#pragma unroll 2
  for (int step = 0; step < kSquareSteps; step++) {
    const int t = s.along_diagonal(step);
    const Cell c = s.cell(p, t);
    W blank = 0, label = 0;
    if (stale || (c.valid() && is_poisoned(total, upstream))) {
      blank = W(not_a_number());
      if (stale || c.u < c.labels) label = blank;
    } else if (c.valid() && total > -infinity()) {
      blank = 0 + (arc_posterior<W>(p, c, 0, total) + borrowed_blank<W>(p, c, total)) * scale;
      label = 0 + arc_posterior<W>(p, c, 1, total) * W(1 + p.fast_emit) * scale;
    }
    blanks[t][s.column] = blank;
    labels[t][s.column] = label;
  }
  barrier_shared();
#pragma unroll
  for (int step = 0; step < kSquareSteps; step++) {
    const int t = s.along_frame(step);
    if (s.first_t + t >= p.frames) continue;
    if (a.blank && s.u < p.columns)
      static_cast<Bits *>(a.blank)[s.place(p, t, p.columns)] = E::narrow(blanks[t][s.column]);
    if (a.label && s.u < p.columns - 1)
      static_cast<Bits *>(a.label)[s.place(p, t, p.columns - 1)] = E::narrow(labels[t][s.column]);
  }
}

}  // namespace rnnt

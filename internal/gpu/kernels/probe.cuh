// Finds out whether the bounds from two logits can help.
#pragma once
#include "hidden.cuh"

namespace rnnt {

constexpr int kProbes = 8;

// A block for each of kProbes cells along an utterance's diagonal sets
// the blank and the label against a sample of the other tokens. Under an untrained model they are two among many,
// the bounds are far too high everywhere, and every row would be computed in the end.
template <class E>
DEVICE void probe(const Problem &p) {
  using W = typename E::Wide;
  constexpr int kTokens = kThreads / kRowLanes;
  SHARED W logits[kTokens];
  const Joiner &j = p.joiner;
  const int b = block_index() / kProbes, place = block_index() % kProbes, k = thread_index() / kRowLanes;
  const int frames = p.utterances[b].frames, labels = p.utterances[b].labels;
  if (frames == 0) return;
  const int frame = b * p.frames + int(i64(frames - 1) * place / (kProbes - 1));
  const int column = b * p.columns + int(i64(labels) * place / (kProbes - 1));
  const int label = p.labels[column], sample = mix32(place * kTokens + k) % u32(p.tokens);
  const int v = k == 0 ? p.blank : k == 1 ? label : sample;

  W logit = 0;
  for (int h = thread_index() % kRowLanes * E::N; h < j.hidden_pitch; h += kRowLanes * E::N) {
    const Vec encoder = load_row<E>(j, j.encoder, frame, h), predictor = load_row<E>(j, j.predictor, column, h);
    const Vec weights = load_row<E>(j, j.weight, v, h);
    W y[E::N];
#pragma unroll
    for (int e = 0; e < E::N; e++) y[e] = E::get(encoder, e) + E::get(predictor, e);
    activate<kValue>(j, y);
#pragma unroll
    for (int e = 0; e < E::N; e++) logit += y[e] * E::get(weights, e);
  }
  for (int mask = 1; mask < kRowLanes; mask *= 2) logit += shuffle_xor(logit, mask);
  logit += E::widen(static_cast<const typename E::Bits *>(j.bias)[v]);
  const bool repeated = k >= 2 && (v == p.blank || v == label);
  if (thread_index() % kRowLanes == 0) logits[k] = repeated ? W(-infinity()) : logit;
  barrier_shared();
  if (thread_index() > 0) return;
  const W top = p.hat ? logits[1] : max(logits[0], logits[1]);
  W others = 0;
#pragma unroll 1
  for (int i = 2; i < kTokens; i++) others += exponential(logits[i] - top);
  // HAT's blank is exact, so where it is likely the label's bound hardly counts.
  if (others * p.tokens < kTokens || (p.hat && logits[0] > 0)) p.utterances[b].untrained = 0;
}

}  // namespace rnnt

// Pass 2: the forward-backward algorithm (Graves 2012, "Sequence Transduction with Recurrent Neural Networks").
// Arc k leads from cell (t, u) to (t + dt_k, u + du_k), and has the score s_k(t, u). In the log domain,
//
//   alpha(t, u) = logsumexp over k of  alpha(t - dt_k, u - du_k) + s_k(t - dt_k, u - du_k),  alpha(0, 0) = 0
//   beta(t, u)  = logsumexp over k of  s_k(t, u) + beta(t + dt_k, u + du_k),                 beta(T, U)  = 0
//
// and the cost is -beta(0, 0). The regular lattice has two arcs, the blank (1, 0) and the label (0, 1):
//
//   u = 2   2 --> 3 --> 4 --> 5 --> end
//           ^     ^     ^     ^
//   u = 1   1 --> 2 --> 3 --> 4
//           ^     ^     ^     ^
//   u = 0   0 --> 1 --> 2 --> 3
//          t=0   t=1   t=2   t=3
//
// Each cell shows its anti-diagonal t + u. Every arc leads to a later one, so a step computes a whole
// anti-diagonal, with a thread for each column and a block for each utterance and direction.
//
// Values are double, since they reach the thousands and their differences must be good to 1e-6.
// Only the correction log(sum of exp(x - max)), which is small, is computed in float.
#pragma once
#include "math.cuh"
#include "problem.cuh"

namespace rnnt {

struct LatticeArgs {
  int threads;
  int directions;  // 2, or 1 for beta alone
};

// Both directions as one sweep from (0, 0). Beta mirrors the lattice, so that the end of
// the paths is its origin; at step s, column j is then the cell (T - (s - j), U - j).
struct Sweep {
  int backward, frames, labels, base;
  double *values;

  DEVICE Sweep(const Problem &p, const LatticeArgs &a) {
    const int b = block_index() >> (a.directions - 1);
    const Utterance x = p.utterances[b];
    backward = a.directions == 1 || block_index() % 2;
    const bool lacks_scores = x.stage == kRefining && !x.has_bounds();
    frames = x.stage == kSettled || lacks_scores ? 0 : x.frames;
    labels = x.labels;
    base = x.first;
    values = (backward ? p.beta : p.alpha) + base;
  }

  DEVICE int last_step() const { return frames + labels - 1 + backward; }
  DEVICE int slot(int step, int j) const {
    return u32(backward ? frames + labels - step : step) % frames * (labels + 1) + (backward ? labels - j : j);
  }
};

template <int K>
DEVICE double log_sum(const double (&x)[K]) {
  if constexpr (K == 2) {
    // The gap between two -inf is NaN, which the minimum drops.
    const float gap = min_number(-abs(float(x[0] - x[1])), 0.f);
    return max(x[0], x[1]) + double(fast_log1p(exponential(gap)));
  } else {
    // A knockout finds the largest, so that the others keep their digits apart from it. Round by round,
    // entry k meets entry k + reach, and the loser stays there.
    double y[K];
#pragma unroll
    for (int k = 0; k < K; k++) y[k] = x[k];
#pragma unroll
    for (int reach = 1; reach < K; reach *= 2) {
#pragma unroll
      for (int k = 0; k + reach < K; k += 2 * reach) {
        const double first = y[k], second = y[k + reach];
        y[k] = first > second ? first : second;
        y[k + reach] = first > second ? second : first;
      }
    }
    float terms[K - 1];
#pragma unroll
    for (int k = 1; k < K; k++) terms[k - 1] = exponential(float(y[k] - y[0]));
#pragma unroll
    for (int k = 2; k < K - 1; k++) terms[k % 2] += terms[k];
    // A large sum's exponent is taken apart. If all are -inf it is NaN, whose bits still give a finite correction.
    const float rest = terms[0] + terms[1];
    const u32 bits = bits_as<u32>(1 + rest), one = 0x3f800000, mantissa = 0x7fffff;
    const float above_one = rest < 0.5f ? rest : bits_as<float>((bits & mantissa) | one) - 1;
    return y[0] + double(int((bits - one) >> 23) * float(kLn2) + fast_log1p(above_one));
  }
}

constexpr int kRing = 4096;

// The fast form, for at most K arcs: a thread a column, with the last few diagonals in shared
// memory, and the scores of the next Ahead steps on their way from global memory.
// The ring must be longer than (the longest arc's frames + labels + 1) * threads.
//
// Steps are serial and a scheduler has about one warp, so every instruction counts. Loads are
// therefore never conditional: where there is no arc they read some slot of the plane, and are masked.
template <int K, int Ahead>
DEVICE void lattice_in_ring(const Problem &p, const LatticeArgs &a) {
  SHARED double ring[kRing];
  const Sweep sweep(p, a);
  if (sweep.frames == 0) return;
  const int j = thread_index(), column = min(j, sweep.labels);
  for (int i = j; i < kRing; i += a.threads) ring[i] = i == 0 ? 0 : -infinity();
  if (j == 0 && !sweep.backward) sweep.values[0] = 0;
  // The ring is indexed in bytes, which saves a shift at each access.
  const auto in_ring = [&](u32 at) -> double & {
    return *reinterpret_cast<double *>(reinterpret_cast<char *>(ring) + at % sizeof ring);
  };

  const u32 width = sweep.labels + 1, plane = sweep.frames * width, stride = sweep.backward ? plane - width : width;
  const auto advance = [&](u32 &slot) { slot = min(slot + stride, slot + stride - plane); };

  // At each step this column's cell lies in `frame`, counted from the sweep's start, and exists if that is
  // below `frames`. Arc k can lead to it from first_frame[k] on.
  const u32 frames = j <= sweep.labels ? sweep.frames : 0;
  u32 frame = 1 - j - sweep.backward, slot = sweep.slot(1, column), first_frame[K], sources[K], ring_back[K];
  const double *planes[K];
#pragma unroll
  for (int k = 0; k < K; k++) {
    const bool used = k < p.arc_count;
    const int dt = p.arcs[k].frames, du = p.arcs[k].labels, source = 1 + sweep.frames - u32(dt + du) % sweep.frames;
    first_frame[k] = used && j >= du ? max(dt - sweep.backward, 0) : frames;
    ring_back[k] = 8 * (used ? (dt + du) * a.threads + du : a.threads);
    sources[k] =
        sweep.backward ? slot : sweep.slot(source, max(column - du, 0));  // a score is kept at the arc's source
    planes[k] = score_plane(p, used ? k : 0) + sweep.base;
    keep_in_registers(planes[k], ring_back[k]);
  }

  double next[Ahead][K];
  const auto fetch = [&] {
#pragma unroll
    for (int i = 0; i < Ahead * K; i++) {
      next[i / K][i % K] = planes[i % K][sources[i % K]];
      advance(sources[i % K]);
    }
  };
  fetch();
  u32 at = 8 * j;
  for (int left = sweep.last_step(); left > 0; left -= Ahead) {
    double x[Ahead][K];
#pragma unroll
    for (int i = 0; i < Ahead * K; i++)
      x[i / K][i % K] =
          frame + i / K < frames && frame + i / K >= first_frame[i % K] ? next[i / K][i % K] : -infinity();
    fetch();
    keep_in_one_register(at);  // or each of the ring's addresses below gets a counter, and on Blackwell those spill
#pragma unroll
    for (int d = 0; d < Ahead; d++) {
      at += 8 * a.threads;
      barrier_shared();  // one is enough, as a step writes where no neighbouring step reads
#pragma unroll
      for (int k = 0; k < K; k++) x[d][k] += in_ring(at - ring_back[k]);
      const double value = in_ring(at) = log_sum(x[d]);
      if (frame < frames) sweep.values[slot] = value;
      frame++;
      advance(slot);
    }
  }
}

// How paths combine: two at a time, or all that reach a cell.
template <class W>
struct AllPaths {
  DEVICE static double combine(double x, double y) {
    return max(x, y) + log1p(exponential(min_number(-abs(W(x - y)), W(0))));
  }
  template <int K>
  DEVICE static double combine(const double (&x)[K]) {
    static_assert(sizeof(W) == 4 || K == 2, "log_sum is good to float only");
    if constexpr (sizeof(W) == 4) return log_sum(x);
    else return combine(x[0], x[1]);
  }
};

struct Viterbi {
  DEVICE static double combine(double x, double y) { return max(x, y); }
  template <int K>
  DEVICE static double combine(const double (&x)[K]) {
    double best = x[0];
#pragma unroll
    for (int k = 1; k < K; k++) best = max(best, x[k]);
    return best;
  }
};

// The general form, for any arcs and any width: earlier diagonals are read back from global memory.
template <class Paths>
DEVICE void lattice(const Problem &p, const LatticeArgs &a) {
  const Sweep sweep(p, a);
  if (sweep.frames == 0) return;
  if (thread_index() == 0 && !sweep.backward) sweep.values[0] = 0;
  for (int step = 1; step <= sweep.last_step(); step++) {
    barrier();
    const int last = min(sweep.labels, step - sweep.backward);
    for (int j = max(0, step - sweep.backward - sweep.frames + 1) + thread_index(); j <= last; j += a.threads) {
      const int slot = sweep.slot(step, j);
      double value = -infinity();
      for (int k = 0; k < p.arc_count; k++) {
        const int dt = p.arcs[k].frames, du = p.arcs[k].labels;
        if (j < du || step - j < dt) continue;
        const int source = sweep.slot(step - dt - du, j - du);
        // Beta's frame 0 has no cells. An arc that lands there ends the path, or scores -inf.
        const double before = sweep.backward && step - j == dt ? 0 : sweep.values[source];
        value = Paths::combine(value, before + score_plane(p, k)[sweep.base + (sweep.backward ? slot : source)]);
      }
      sweep.values[slot] = value;
    }
  }
}

}  // namespace rnnt

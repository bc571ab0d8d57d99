// Pass 2 for lattices that are too long to be stored. backend.Sectioning explains how they are cut into sections,
// and refine.Sections in which order those are loaded.
#pragma once
#include "block.cuh"
#include "lattice.cuh"
#include "occupancy.cuh"
#include "rows.cuh"

namespace rnnt {

constexpr int kSectionSize = 256, kMaxReach = 16, kLoadedSections = 128;

struct LoadSectionsArgs {
  Section sections[kLoadedSections];
};

// One block copies the list from the arguments, where it needs no memory of the host that outlives the launch.
DEVICE void load_sections(const Problem &p, const LoadSectionsArgs &a) {
  const int i = thread_index();
  if (i < p.sectioning.loaded_count) const_cast<Section *>(p.sectioning.loaded)[i] = a.sections[i];
}

struct ListLoadedArgs {
  int *cells;
};

// A thread for each cell of the loaded sections lists it. Those beyond the lattice repeat its edge.
DEVICE void list_loaded(const Problem &p, const ListLoadedArgs &a) {
  const int index = block_index() * kThreads + thread_index();
  if (index >= p.sectioning.loaded_count * p.sectioning.size * p.sectioning.size) return;
  const Cell c = loaded_cell(p, index);
  ListedCell{u32(c.b * p.frames + min(c.t, c.frames - 1)), u32(min(c.u, c.labels))}.write(p, a.cells, index);
}

constexpr int kClearedCuts = 16 * kThreads;  // by a block

struct ClearCutsArgs {
  int blocks;  // for each utterance
  int even_settled;
};

DEVICE void clear_cuts(const Problem &p, const ClearCutsArgs &a) {
  const Sectioning &s = p.sectioning;
  const int b = u32(block_index()) / a.blocks;
  if (p.utterances[b].stage == kSettled && !a.even_settled) return;
  const i64 first = i64(block_index() - b * a.blocks) * kClearedCuts;
#pragma unroll 1
  for (i64 i = first + thread_index(); i < min(first + kClearedCuts, s.cut_cells); i += kThreads)
    s.alpha_cuts[b * s.cut_cells + i] = s.beta_cuts[b * s.cut_cells + i] = -infinity();
}

// The place in the cuts of cell (t, u), as line i of the cut before a row of sections, or before a column of them.
DEVICE i64 before_row(const Problem &p, int b, int row, int i, int u) {
  return b * p.sectioning.cut_cells + i64((row - 1) * p.sectioning.overlap_frames + i) * p.columns + u;
}
DEVICE i64 before_column(const Problem &p, int b, int column, int i, int t) {
  const Sectioning &s = p.sectioning;
  return b * s.cut_cells + s.cuts_between_rows + i64((column - 1) * s.overlap_columns + i) * p.frames + t;
}

struct SectionLatticeArgs {
  int writes_cuts;
};

// Two blocks for each loaded section, one for each direction, with a thread for each column. As in lattice_in_ring,
// beta mirrors the section, the last few anti-diagonals are in shared memory, and the scores are loaded Ahead steps
// before their use, unconditionally. That holds for the first K arcs. Any others are read when they are needed.
template <class Paths, int K, int Ahead>
DEVICE void section_lattice(const Problem &p, const SectionLatticeArgs &a) {
  constexpr int kRingSteps = kMaxReach + 2;
  SHARED double ring[kRingSteps][kSectionSize];
  const Sectioning &s = p.sectioning;
  const int backward = block_index() % 2, j = thread_index();
  const Section section = s.loaded[block_index() / 2];
  if (!(section.directions >> backward & 1)) return;
  const int b = section.utterance;
  const Window w(p, p.utterances[b], block_index() / 2);
  const int frames = w.frames.count, columns = w.columns.count;
  const int u = backward ? max(columns - 1 - j, 0) : min(j, columns - 1);
  // An arc of beta that lands before the mirrored frame 0 ends the path, or scores -inf. It finds these zeros.
#pragma unroll 1
  for (int step = 0; step < kRingSteps; step++) ring[step][j] = 0;

  // The section's lines in each cut. Those where the sweep starts are given, and those where it ends are written.
  const int above = section.row > 0 ? s.overlap_frames : 0, left = section.column > 0 ? s.overlap_columns : 0;
  const int below = w.frames.first + frames < p.utterances[b].frames ? s.overlap_frames : 0;
  const int right = w.columns.first + columns <= p.utterances[b].labels ? s.overlap_columns : 0;
  const int given_frames = backward ? below : above;
  const bool is_given = j < (backward ? right : left), is_written = j >= columns - (backward ? left : right);
  const int first_written = frames - (backward ? above : below);
  // This column's places in the cuts, for frame 0 of the section.
  double *const cuts = backward ? s.beta_cuts : s.alpha_cuts;
  const auto in_rows = [&](int after) {
    return cuts + before_row(p, b, section.row + after, -after * s.frame_step(), w.columns.first + u);
  };
  const auto in_columns = [&](int after) {
    return cuts + before_column(p, b, section.column + after, u - after * s.column_step(), w.frames.first);
  };
  const double *const given_rows = in_rows(backward), *const given_column = in_columns(backward);
  double *const written_rows = in_rows(!backward), *const written_column = in_columns(!backward);

  // At a step, this column's cell is in frame `step - j` of the sweep, and exists if that is below `own_frames`.
  const u32 own_frames = j < columns ? frames : 0;
  const auto section_frame = [&](int frame) { return backward ? frames - 1 - frame : frame; };
  const auto diagonal_at = [&](int step) {  // as the slot of its first cell
    return ((backward ? frames + columns - 2 - step : step) & (s.size - 1)) * s.size;
  };
  struct Source {
    const double *scores;  // of the column where the arc's score is kept
    int first_frame, steps_back, ring_column;
  };
  const auto source_of = [&](int k) {
    const bool used = k < p.arc_count;
    const int dt = used ? p.arcs[k].frames : 1, du = used ? p.arcs[k].labels : 0;
    return Source{score_plane(p, used ? k : 0) + w.first_slot + (backward ? u : max(u - du, 0)),
                  used && j >= du ? dt - backward : frames, dt + du, max(j - du, 0)};
  };
  const auto load_score = [&](const Source &x, int step) {
    return x.scores[diagonal_at(backward ? step : step - x.steps_back)];
  };
  int now = 0;  // this step's place in the ring
  const auto term = [&](const Source &x, int frame, double score) {
    const int then = now - x.steps_back;
    const double before = ring[then < 0 ? then + kRingSteps : then][x.ring_column];
    return frame >= x.first_frame ? score + before : -infinity();
  };

  Source sources[K];
#pragma unroll
  for (int k = 0; k < K; k++) sources[k] = source_of(k);
  double next[Ahead][K], next_given[Ahead];
  const auto fetch = [&](int first_step) {
#pragma unroll
    for (int d = 0; d < Ahead; d++) {
#pragma unroll
      for (int k = 0; k < K; k++) next[d][k] = load_score(sources[k], first_step + d);
      const int frame = first_step + d - j, t = section_frame(frame);
      next_given[d] = 0;  // alpha starts from this
      if (u32(frame) < own_frames && (frame < given_frames || is_given))
        next_given[d] = *(frame < given_frames ? given_rows + i64(t) * p.columns : given_column + t);
    }
  };
  fetch(0);
  double *const values = (backward ? p.beta : p.alpha) + w.first_slot + u;
#pragma unroll 1
  for (int first = 0; first < frames + columns - 1; first += Ahead) {
    double x[Ahead][K], given[Ahead];
#pragma unroll
    for (int d = 0; d < Ahead; d++) {
      given[d] = next_given[d];
#pragma unroll
      for (int k = 0; k < K; k++) x[d][k] = next[d][k];
    }
    fetch(first + Ahead);
#pragma unroll
    for (int d = 0; d < Ahead; d++) {
      const int step = first + d, frame = step - j, t = section_frame(frame);
      barrier_shared();  // one is enough, as a step writes where no neighbouring step reads
      if (u32(frame) < own_frames) {
#pragma unroll
        for (int k = 0; k < K; k++) x[d][k] = term(sources[k], frame, x[d][k]);
        double value = Paths::combine(x[d]);
#pragma unroll 1
        for (int k = K; k < p.arc_count; k++) {
          const Source source = source_of(k);
          value = Paths::combine(value, term(source, frame, load_score(source, step)));
        }
        const bool from_cuts = frame < given_frames || is_given;
        if (from_cuts || (step == 0 && !backward)) value = given[d];
        values[diagonal_at(step)] = ring[now][j] = value;
        if (a.writes_cuts && !from_cuts && frame >= first_written) written_rows[i64(t) * p.columns] = value;
        if (a.writes_cuts && !from_cuts && is_written) written_column[t] = value;
      }
      now = now + 1 == kRingSteps ? 0 : now + 1;
    }
  }
  if (a.writes_cuts && backward && section.row + section.column == 0 && j == columns - 1)
    p.utterances[b].total = values[0];
}

// The twin of refine.Weight.
struct Weight {
  Section section;
  double log;
  int frames, columns, has_computed, unused;
};

struct WeighSectionsArgs {
  Weight *weights;   // in host memory, with their sections filled in
  int trusts_state;  // it is this call's own
  int unused;
};

// A block for each section, with a thread for each of its frames and columns.
DEVICE void weigh_sections(const Problem &p, const WeighSectionsArgs &a) {
  const Sectioning &s = p.sectioning;
  const Section section = a.weights[block_index()].section;
  const int b = section.utterance, i = thread_index();
  const Utterance &x = p.utterances[b];
  const int frames = a.trusts_state || !is_stale(p) ? x.frames : 0, labels = x.labels;
  const int first_t = section.row * s.frame_step(), first_u = section.column * s.column_step();
  // Paths enter by the cuts before the section's own row and column, and leave by those before the next.
  const int leaves = section.directions == 2, row = section.row + leaves, column = section.column + leaves;
  const bool has_row_cut = leaves ? first_t + s.size < frames : row > 0;
  const bool has_column_cut = leaves ? first_u + s.size <= labels : column > 0;
  struct Found {
    double log;
    i64 has_computed;
  } found = {-infinity(), 0};
  const auto meet = [&](i64 at) { found.log = max(s.alpha_cuts[at] + s.beta_cuts[at], found.log); };
  if (frames > 0 && i < s.size && first_u + i <= labels) {
#pragma unroll 1
    for (int k = 0; has_row_cut && k < s.overlap_frames; k++) meet(before_row(p, b, row, k, first_u + i));
  }
  if (i < s.size && first_t + i < frames) {
#pragma unroll 1
    for (int k = 0; has_column_cut && k < s.overlap_columns; k++) meet(before_column(p, b, column, k, first_t + i));
    const Interval computed = p.computed[b * p.frames + first_t + i];
    found.has_computed =
        computed.count > 0 && computed.first < first_u + s.size && first_u < computed.first + computed.count;
  }
  found = block_reduce<kSectionSize>(
      found, [](Found f, Found g) { return Found{max(f.log, g.log), f.has_computed | g.has_computed}; });
  if (section.row + section.column == 0) found.log = x.has_bounds() && !x.bad_row ? x.total : not_a_number();
  if (i == 0) a.weights[block_index()] = {section, found.log, frames, labels + 1, int(found.has_computed), 0};
}

}  // namespace rnnt

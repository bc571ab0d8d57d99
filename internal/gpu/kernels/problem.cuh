// The problem block: the first parameter of every kernel, the same for all the launches of a call.
// ../problem.go mirrors it field for field, and package backend explains what comes from its Problem.
#pragma once
#include "math.cuh"

namespace rnnt {

constexpr int kThreads = 256;              // in a block, unless a kernel says otherwise
constexpr double kMaxCost = 4294967296.0;  // above it, an utterance counts as having no path
constexpr double kMaxTotal = 0x1p40;       // above it, rounding has ruined an utterance's posteriors

enum DType { kF32 = 1, kF16, kBF16, kF64 };
enum Layout { kPadded, kPacked, kRanged, kScores };
enum Reduction { kNone, kSum, kMean, kMeanVolume, kMeanCell };
enum Activation { kTanh, kRelu, kSigmoid, kGelu, kGeluTanh, kSilu, kLeakyRelu, kIdentity };

struct Header {
  u64 fingerprint;  // of the forward call that left this state, or 0
  double divisor;   // of the reduction
  u64 replay_key;   // is added to dropout's key, so that each replay of a graph has a mask of its own
};

// What an utterance's scores are.
enum Stage : u8 {
  kComplete,  // every cell that has arcs has its exact scores, or is about to get them
  kRefining,  // a joiner's cells have upper bounds, if the utterance can have any
  kSettled,   // alpha and beta are final
};

struct Utterance {
  int frames, labels;  // both 0 if it has a fault
  int first;           // where its part of each plane starts
  int computed;        // with a joiner, the cells that have their whole rows
  u8 bad_row;          // some row holds NaN or +inf
  u8 untrained;        // the joiner favours the blank or the label nowhere, so bounds would not help
  u8 not_finite;       // an input of the joiner is not finite, and bounds could hide what that does to a row
  u8 tightens;         // this round gives it tangent planes: 1 if they are its first, and otherwise 2
  u8 plane_sets;       // how many sets of tangent planes its bounds use
  u8 outgrows_places;  // in sections, a frame wants more columns than it has room for
  Stage stage;
  double total;  // the paths' log-probability: -inf if there is none, NaN after a fault or a bad row

  DEVICE bool has_bounds() const { return !untrained && !not_finite; }
};

// Consecutive columns of a frame, or consecutive frames of a column.
struct Interval {
  int first, count;
  DEVICE bool has(int i) const { return u32(i - first) < u32(count); }
};

// An array of 32-bit or 64-bit integers.
struct Ints {
  const void *data;
  i64 wide;
  DEVICE i64 operator[](i64 i) const {
    return wide ? static_cast<const i64 *>(data)[i] : static_cast<const int *>(data)[i];
  }
};

struct Arc {
  int frames, labels, token, duration, closes;
};

// A hidden activation is dropped if its 16 random bits are below `below`, and is otherwise multiplied by `scale`.
struct Mask {
  double scale;
  int below, unused;
};

struct Joiner {
  // Rows of hidden_pitch entries, which are whole, aligned vectors: the caller's own, or else padded copies.
  // The weight and the bias are always copies, with zero weights and a bias of -inf up to vocab_pitch.
  const void *encoder, *predictor, *weight, *bias;
  u64 dropout_key;
  Mask dropout, adapter_dropout;
  double negative_slope;
  int has_dropout;
  int adapter_from;  // the first hidden unit of the adapter, or hidden_pitch if there is none
  int hidden, hidden_pitch, vocab_pitch;
  Activation activation;
  int rounds_logits;  // whether logits go through a tile of 16 bits
  int unused;
};

// One square of a lattice that is too long to be stored. backend.Sectioning explains how such lattices are cut.
struct Section {
  int utterance, row, column;
  int directions;  // 1 for alpha, plus 2 for beta
};

struct Sectioning {
  const Section *loaded;  // the sections that the planes hold, each as a square of `size` cells a side
  double *alpha_cuts, *beta_cuts;
  void *arc_logits;                  // by Cell::row, beside the normalizers
  Interval *places;                  // (batch, frames): each frame's run of rows
  i64 cuts_between_rows, cut_cells;  // in an utterance
  int loaded_count;
  int size;  // 0 if lattices are stored whole
  int band, overlap_frames, overlap_columns;
  // Every loaded cell has its row. The normalizers and arc_logits are then in scratch memory, in the order of
  // loaded_cell.
  int has_every_row;

  // How far apart the rows of sections start, and the columns.
  DEVICE int frame_step() const { return size - overlap_frames; }
  DEVICE int column_step() const { return size - overlap_columns; }

  // The row of sections whose results count for frame t, and the column of them for column u.
  DEVICE int row_of(int t, int frames) const { return u32(min(t, max(frames - overlap_frames - 1, 0))) / frame_step(); }
  DEVICE int column_of(int u, int labels) const {
    return u32(max(min(u - overlap_columns + 1, labels - overlap_columns), 0)) / column_step();
  }

  // The first loaded section of an utterance in that row and column, or -1. A row or a column of -1 stands for any.
  DEVICE int find(int b, int row, int column) const {
#pragma unroll 1
    for (int i = 0; i < loaded_count; i++) {
      const Section &s = loaded[i];
      if (s.utterance == b && (row < 0 || s.row == row) && (column < 0 || s.column == column)) return i;
    }
    return -1;
  }
};

struct Problem {
  // The state. The planes of scores, alpha and beta are indexed by Cell::slot.
  Header *header;
  Utterance *utterances;
  int *labels;  // (batch, columns): checked, and the blank where no label is left
  double *scores, *alpha, *beta;
  void *normalizers;   // by Cell::row
  Interval *computed;  // (batch, frames): the columns in range, or those whose whole rows a joiner computed
  // Where the second arc's own scores go. It is that arc's plane, unless constrain may run more than once.
  double *label_scores;

  Ints targets, logit_lengths, target_lengths, windows, ranges;

  u64 fingerprint;
  double sigma, delay_penalty, fast_emit, clamp;
  int batch, frames, columns, cells, vocab, target_width;
  int tokens, durations, blank, big_blanks, arc_count;
  int log_probs, hat, constrained, zero_infinity, normalized;
  int range_width;
  int viterbi;  // paths combine by a maximum, and the place of a row's normalizer holds its label's log-probability
  int unused;
  Layout layout;
  Reduction reduction;
  DType dtype;

  Joiner joiner;
  Sectioning sectioning;
  Arc arcs[32];

  DEVICE bool has_joiner() const { return joiner.hidden > 0; }
  DEVICE bool in_sections() const { return sectioning.size > 0; }
};

// A cell of the batch, or of its padding, with its utterance's lengths.
struct Cell {
  int index;  // in the padded batch; for packed logits, its row; unused in sections
  int b, t, u, frames, labels;
  // An utterance's part of a plane, or a section's, is stored by anti-diagonal, so that the lattice pass
  // reads it in whole lines. Wrapping the diagonal at the number of frames leaves no unused corners.
  int diagonal, slot;
  int is_loaded;  // whether the planes hold it. It also makes the size an odd number of words, for shared memory's
                  // banks

  Cell() = default;
  DEVICE Cell(const Problem &p, int b, int t, int u, int index) : index(index), b(b), t(t), u(u), is_loaded(1) {
    const Utterance &x = p.utterances[b];
    frames = x.frames;
    labels = x.labels;
    diagonal = u32(t + u) % (frames > 0 ? frames : 1);
    slot = x.first + u32(diagonal) * (labels + 1) + u;
  }
  DEVICE Cell(const Problem &p, int index) : Cell(p, u32(index) / p.columns, index) {}

  // The cell as the loaded section i holds it. If i is -1, its slot is some other cell's.
  DEVICE static Cell in_section(const Problem &p, int i, int b, int t, int u) {
    const Sectioning &s = p.sectioning;
    Cell c(p, b, t, u, 0);
    c.is_loaded = i >= 0;
    t = i < 0 ? 0 : t - s.loaded[i].row * s.frame_step();
    u = i < 0 ? 0 : u - s.loaded[i].column * s.column_step();
    c.diagonal = (t + u) & (s.size - 1);
    c.slot = (max(i, 0) * s.size + c.diagonal) * s.size + u;
    return c;
  }

  // A cell of a lattice that is stored whole, or else as the section that owns it holds it.
  DEVICE static Cell find(const Problem &p, int b, int t, int u) {
    const Utterance &x = p.utterances[b];
    const Sectioning &s = p.sectioning;
    if (p.in_sections()) return in_section(p, s.find(b, s.row_of(t, x.frames), s.column_of(u, x.labels)), b, t, u);
    return Cell(p, b, t, u, x.first + t * (p.layout == kPacked ? x.labels + 1 : p.columns) + u);
  }

  DEVICE bool valid() const { return t < frames && u <= labels; }
  DEVICE int label(const Problem &p) const { return p.labels[b * p.columns + u]; }

  // Its place among all rows, which is -1 if it lies outside its frame's range.
  DEVICE int row(const Problem &p) const {
    const int frame = b * p.frames + t;
    if (p.in_sections()) return p.sectioning.places[frame].first + u32(u) % max(p.sectioning.places[frame].count, 1);
    if (p.layout != kRanged) return index;
    return p.computed[frame].has(u) ? frame * p.range_width + u - p.computed[frame].first : -1;
  }

  // The slot of (t + dt, u + du), which is a cell, with |dt + du| <= T.
  DEVICE int neighbour(const Problem &p, int dt, int du) const {
    const int height = p.in_sections() ? p.sectioning.size : frames, width = p.in_sections() ? height : labels + 1;
    int step = dt + du;
    step += step >= height - diagonal ? -height : step < -diagonal ? height : 0;
    return slot + step * width + du;
  }

 private:
  DEVICE Cell(const Problem &p, u32 frame, int index)
      : Cell(p, frame / p.frames, frame % p.frames, index - frame * p.columns, index) {}
};

// An entry of a joiner's list of cells. It is stored as the cell's index in the padded
// batch, but in sections, where that can overflow, as its two numbers.
struct ListedCell {
  u32 frame, u;  // the frame counts through the padded batch

  // It has no branch, so that a thread's reads of several entries are in flight together.
  DEVICE static ListedCell read(const Problem &p, const int *list, int row) {
    const int is_pair = p.in_sections();
    const u32 first = list[i64(row) * (1 + is_pair)], last = list[i64(row) * (1 + is_pair) + is_pair];
    const u32 frame = first / (is_pair ? 1 : p.columns);
    return {frame, last - frame * (is_pair ? 0 : p.columns)};
  }
  DEVICE void write(const Problem &p, int *list, int row) const {
    if (p.in_sections()) {
      list[2 * i64(row)] = frame;
      list[2 * i64(row) + 1] = u;
    } else {
      list[row] = index(p);
    }
  }
  DEVICE u32 index(const Problem &p) const { return frame * p.columns + u; }              // modulo 2^32
  DEVICE u32 column(const Problem &p) const { return frame / p.frames * p.columns + u; }  // likewise through the batch
  DEVICE Cell cell(const Problem &p) const { return Cell::find(p, frame / p.frames, frame % p.frames, u); }
};

// The log-probability of all paths, after a lattice pass.
DEVICE double lattice_total(const Problem &p, const Utterance &x) {
  return p.in_sections() ? x.total : p.beta[x.first];
}

DEVICE double *score_plane(const Problem &p, int arc) { return p.scores + i64(arc) * p.cells; }
// Whether an utterance's posteriors must be NaN.
DEVICE bool is_poisoned(double total) { return !(total <= kMaxTotal); }
DEVICE bool is_stale(const Problem &p) { return p.header->fingerprint != p.fingerprint; }

// Costs, and arrays like them, are double for double input and float otherwise.
DEVICE void store_cost(const Problem &p, void *out, i64 i, double value) {
  if (p.dtype == kF64) static_cast<double *>(out)[i] = value;
  else static_cast<float *>(out)[i] = float(value);
}

// The upstream gradient of utterance b. A null array stands for ones.
DEVICE double upstream_of(const Problem &p, const void *upstream, int b) {
  if (!upstream) return 1;
  if (p.reduction != kNone) b = 0;
  return p.dtype == kF64 ? static_cast<const double *>(upstream)[b] : static_cast<const float *>(upstream)[b];
}

}  // namespace rnnt

// Where the rows of logits lie, and which cell each one is. Passes 1 and 3 know a layout through this alone.
#pragma once
#include "problem.cuh"

namespace rnnt {

// The cell that is row `row` of packed logits.
DEVICE Cell packed_cell(const Problem &p, int row) {
  int b = 0;
  for (int end = p.batch; end - b > 1;) {
    const int middle = u32(b + end) / 2;
    if (p.utterances[middle].first <= row) b = middle;
    else end = middle;
  }
  const u32 offset = row - p.utterances[b].first, width = p.utterances[b].labels > 0 ? p.utterances[b].labels + 1u : 1;
  return Cell(p, b, offset / width, offset % width, row);
}

DEVICE Cell cell_at(const Problem &p, int index) {
  return p.layout == kPacked ? packed_cell(p, index) : Cell(p, index);
}

// Cell `index` of the loaded sections, counted frame by frame.
DEVICE Cell loaded_cell(const Problem &p, u32 index) {
  const Sectioning &s = p.sectioning;
  const u32 frame = index / s.size, i = frame / s.size;
  return Cell::in_section(p, i, s.loaded[i].utterance, s.loaded[i].row * s.frame_step() + frame - i * s.size,
                          s.loaded[i].column * s.column_step() + index - frame * s.size);
}

// Where a joiner's list of cells ends, for a launch that the host has sized without waiting to learn that.
struct ListEnd {
  const int *end;     // null if the host knows it
  int first, unused;  // the launch's first row in the list

  // How many of the launch's rows are in the list. It is negative if the list ends before the launch begins.
  DEVICE int limit(int rows) const { return end ? min(rows, *end - first) : rows; }
};

// The caller's logits, or a joiner's tile.
struct Rows {
  const void *logits;
  const int *cells;  // a tile's: the cell of each row
  ListEnd list_end;
  int count, pitch;
  // If they are not contiguous: a frame's rows, an utterance's frames, and the entries between
  // utterances, frames and rows. Otherwise `width` is 0.
  int width, frames;
  i64 strides[3];

  DEVICE Cell cell(const Problem &p, int row) const {
    if (cells) return ListedCell::read(p, cells, row).cell(p);
    if (p.layout != kRanged) return cell_at(p, row);
    const u32 frame = u32(row) / p.range_width, b = frame / p.frames;
    const int u = p.computed[frame].first + row - frame * p.range_width;
    return Cell(p, b, frame - b * p.frames, u, frame * p.columns + u);
  }

  DEVICE i64 offset(int row) const {
    if (width == 0) return i64(row) * pitch;
    const u32 frame = u32(row) / width, b = frame / frames;
    return b * strides[0] + (frame - b * frames) * strides[1] + (row - frame * width) * strides[2];
  }

  template <class E>
  DEVICE const typename E::Bits *start(int row) const {
    return static_cast<const typename E::Bits *>(logits) + offset(row);
  }
};

// All that is kept of logits that are never stored: of each row, the runs of kRun entries that its arcs use,
// less their biases. The label's run comes first, then those of the blanks, then any others that have durations.
struct KeptLogits {
  static constexpr int kRun = 8;
  float *logits;
  Interval blanks, durations;  // of runs

  DEVICE KeptLogits(const Problem &p, float *logits) : logits(logits) {
    const int first = u32(p.blank - p.big_blanks) / kRun, end = u32(p.blank) / kRun + 1;
    const int later = max(int(u32(p.tokens) / kRun), end), last = u32(p.tokens + p.durations - 1) / kRun;
    blanks = {first, end - first};
    durations = {later, p.durations ? max(last + 1 - later, 0) : 0};
  }

  DEVICE int pitch() const { return kRun * (1 + blanks.count + durations.count); }
  DEVICE float *row(int r) const { return logits + i64(r) * pitch(); }
  // Where a run lies in a row. One that has no blank or duration is there only if it has the label.
  DEVICE int place(int run) const {
    return kRun * (blanks.has(run)      ? 1 + run - blanks.first
                   : durations.has(run) ? 1 + blanks.count + run - durations.first
                                        : 0);
  }
  template <class E>
  DEVICE typename E::Wide logit(const Problem &p, int r, int v) const {
    return row(r)[place(u32(v) / kRun) + u32(v) % kRun] +
           E::widen(static_cast<const typename E::Bits *>(p.joiner.bias)[v]);
  }
};

}  // namespace rnnt

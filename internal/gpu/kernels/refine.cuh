// The steps of a round of refinement. Package refine decides what each round does, and explains the names.
#pragma once
#include "cell_list.cuh"

namespace rnnt {

enum Need { kNothing, kSomeRows, kEveryRow, kMoreThanFits };
enum Action { kSettle, kWiden, kTighten, kComputeAll, kSweepExactly };

struct Survey {
  int frames, columns, computed, wanted;
  Need need;
};

struct FrameSurvey {
  Interval wanted;  // the computed columns, and those whose occupancy reaches the lower threshold
  float left_out;   // the summed occupancy of the cells that have only bounds
  int required;     // whether one of those reaches the higher threshold
};

struct Report {
  i64 *cells, *computed;
  void *error_bound;
};

// `left_out` is the summed occupancy of the cells that have only bounds. The formula is that of refine.ErrorBound.
DEVICE void write_report(const Problem &p, const Report &report, int b, i64 cells, int computed, float left_out) {
  if (report.cells) report.cells[b] = cells;
  if (report.computed) report.computed[b] = computed;
  if (report.error_bound) store_cost(p, report.error_bound, b, left_out < 1 ? 0 - log1p(-left_out) : infinity());
}

constexpr int kSurveyFrames = 64;

struct SurveyArgs {
  FrameSurvey *frames;    // (batch, frames)
  Survey *surveys;        // (batch), in host memory unless the round is unattended
  const float *left_out;  // (batch), in host memory, or null: the occupancy in sections that were not loaded
  Report report;
  float log_required, log_wanted;
  int groups;     // of kSurveyFrames frames, in an utterance
  int continues;  // `frames` holds the surveys of other sections, to which these are added
};

// Whether an utterance has bounds, and occupancies that say which of them matter.
DEVICE bool has_occupancies(const Problem &p, const Utterance &x) {
  return x.stage == kRefining && x.has_bounds() && lattice_total(p, x) >= -kMaxCost &&
         !is_poisoned(lattice_total(p, x));
}

// A thread for each frame finds the cells that paths visit, under the scores as they stand.
DEVICE void survey_frames(const Problem &p, const SurveyArgs &a) {
  const int b = u32(block_index()) / a.groups, t = (block_index() - b * a.groups) * kSurveyFrames + thread_index();
  const Utterance x = p.utterances[b];
  if (t >= x.frames || !has_occupancies(p, x)) return;
  const Interval done = p.computed[b * p.frames + t];
  FrameSurvey &survey = a.frames[b * p.frames + t];
  const int first = a.continues ? survey.wanted.first : done.first;
  const int count = a.continues ? survey.wanted.count : done.count;
  Hull hull;
  if (count) hull = {first, first + count - 1};
  float left_out = a.continues ? survey.left_out : 0;
  int required = a.continues && survey.required;
  visit_frame(p, b, x, t, {0, x.labels + 1}, lattice_total(p, x), [&](int u, float log_occupancy) {
    if (done.has(u)) return;
    left_out += exponential(log_occupancy);
    required |= log_occupancy >= a.log_required;
    if (log_occupancy >= a.log_wanted) hull.add(u);
  });
  survey = {hull.interval(), left_out, required};
}

// A block for each utterance sums its frames' surveys. It also writes the report, which stands unless another round
// follows.
DEVICE void sum_surveys(const Problem &p, const SurveyArgs &a) {
  const int b = block_index();
  const Utterance x = p.utterances[b];
  struct Totals {
    i64 wanted;
    float left_out;
    int flags;
  } totals = {0, 0, 0};
  constexpr int kRequired = 1, kOutgrowsPlaces = 2;
  const bool surveyed = x.frames > 0 && has_occupancies(p, x);
  for (int t = thread_index(); surveyed && t < x.frames; t += kThreads) {
    const FrameSurvey &f = a.frames[b * p.frames + t];
    const bool outgrows = p.in_sections() && f.wanted.count > p.sectioning.places[b * p.frames + t].count;
    totals = {totals.wanted + f.wanted.count, totals.left_out + f.left_out,
              totals.flags | (f.required ? kRequired : 0) | (outgrows ? kOutgrowsPlaces : 0)};
  }
  totals = block_reduce<kThreads>(totals, [](Totals f, Totals g) {
    return Totals{f.wanted + g.wanted, f.left_out + g.left_out, f.flags | g.flags};
  });
  if (thread_index() > 0) return;

  if (a.left_out) totals.left_out += a.left_out[b];
  const i64 room = i64(p.frames) * (p.in_sections() ? p.sectioning.band : p.columns);
  const bool outgrows = p.utterances[b].outgrows_places = (totals.flags & kOutgrowsPlaces) != 0;
  Need need = !(totals.flags & kRequired) ? kNothing : totals.wanted > room ? kMoreThanFits : kSomeRows;
  if (x.stage == kRefining && x.frames > 0) {
    if (!x.has_bounds() || is_poisoned(lattice_total(p, x))) need = kEveryRow;
  }
  a.surveys[b] = {x.frames, x.labels + 1, x.computed, int(min(totals.wanted, room)) - (outgrows ? 0 : x.computed),
                  need};
  if (x.stage == kRefining)
    write_report(p, a.report, b, i64(x.frames) * (x.labels + 1), x.computed,
                 p.viterbi || x.bad_row ? 0 : totals.left_out);
}

constexpr int kActionWords = 64, kActionBits = 4;

struct ApplyActionsArgs {
  Choice choice;
  Report report;
  const FrameSurvey *frames;
  const Survey *surveys;  // in an unattended round, where an utterance that needs nothing settles; otherwise null
  int *host_rows;         // (batch), in host memory, or null: each utterance's count
  int first_utterance, unused;
  u32 actions[kActionWords];  // kActionBits for each utterance from that one on
};

// Gives each frame of an utterance in sections room for the columns that it wants, and an equal share of what is left.
DEVICE void share_places(const Problem &p, int b, int frames, const FrameSurvey *surveys) {
  int needed = 0;
  for (int t = thread_index(); t < frames; t += kChooseThreads) needed += surveys[t].wanted.count;
  needed = block_reduce<kChooseThreads>(needed, [](int x, int y) { return x + y; });
  const int room = p.frames * p.sectioning.band, spare = u32(room - needed) / frames;
  for (int first = 0, next = b * room; first < frames; first += kChooseThreads) {
    const int t = first + thread_index(), count = t < frames ? surveys[t].wanted.count + spare : 0;
    const int start = block_scan<kChooseThreads>(count, next);
    if (t < frames) p.sectioning.places[b * p.frames + t] = {start, count};
  }
}

// A block for each utterance widens its frames' computed columns as its action says, and selects the new cells.
DEVICE void apply_actions(const Problem &p, const ApplyActionsArgs &a) {
  const int b = a.first_utterance + block_index();
  const u32 bit = kActionBits * block_index();
  u32 action = a.actions[bit / 32] >> bit % 32 & ((1 << kActionBits) - 1);
  if (a.surveys && a.surveys[b].need != kSomeRows) action = a.surveys[b].need == kNothing ? kSettle : kComputeAll;
  const Utterance x = p.utterances[b];
  const bool has_no_room = action == kComputeAll && p.in_sections() && p.layout != kRanged;  // see refine.SectionSteps
  const bool adds_rows = action == kWiden || (action == kComputeAll && !has_no_room);
  const bool starts_anew = action == kWiden && x.outgrows_places;
  if (starts_anew) share_places(p, b, x.frames, a.frames + b * p.frames);
  const bool forgets = action == kSweepExactly;
  for (int t = thread_index(); forgets && t < x.frames; t += kChooseThreads) p.computed[b * p.frames + t] = {0, 0};
  const int rows = place_spans(p, a.choice, b, adds_rows ? x.frames : 0, [&](int t) {
    Interval &computed = p.computed[b * p.frames + t];
    const Interval done = p.layout == kRanged || starts_anew ? Interval{0, 0} : computed;
    computed = action == kWiden ? a.frames[b * p.frames + t].wanted : all_columns(p, b, t, x);
    return Span{0, computed, done};
  });
  if (thread_index() > 0) return;
  p.utterances[b].computed = (starts_anew || forgets ? 0 : x.computed) + rows;
  p.utterances[b].stage = action == kSettle ? kSettled : action == kComputeAll ? kComplete : kRefining;
  p.utterances[b].tightens = action == kTighten ? 1 + (x.plane_sets > 0) : 0;
  if (has_no_room) p.utterances[b].bad_row = 1;
  if (a.host_rows) a.host_rows[b] = rows;
  const i64 cells = p.layout == kRanged ? rows : i64(x.frames) * (x.labels + 1);
  if (action == kComputeAll) write_report(p, a.report, b, cells, x.computed + rows, 0);
}

struct RemoveBoundsArgs {
  // If set, only in the utterances that are about to get their first planes and have computed cells. Otherwise in all,
  // even those that are settled.
  int for_anchors;
};

// A thread for each cell removes the arcs that have only upper bounds for scores.
DEVICE void remove_bounds(const Problem &p, const RemoveBoundsArgs &a) {
  const int index = block_index() * kThreads + thread_index();
  if (index >= p.cells) return;
  const Cell c(p, index);
  Utterance &x = p.utterances[c.b];
  if (a.for_anchors && !(x.tightens == 1 && x.computed > 0)) return;
  if (!a.for_anchors && c.t == 0 && c.u == 0) x.stage = kComplete;
  if (!c.valid()) return;
  // Neighbouring threads take an anti-diagonal, along which the scores are stored.
  const int t = u32(c.t + c.frames - u32(c.u) % c.frames) % c.frames;
  if (!p.computed[c.b * p.frames + t].has(c.u)) remove_arcs(p, Cell::find(p, c.b, t, c.u).slot);
}

}  // namespace rnnt

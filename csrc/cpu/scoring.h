// EqR's head on both readouts, and their scores, while the state is still in the cache.
#pragma once

#include "api.h"
#include "distances.h"
#include "swiglu.h"

namespace imr::cpu::IMR_ISA {

static_assert(kMostClasses <= kInnerChunk, "the logits use a swiglu's buffer");

struct Verdict {
  int32_t best;
  float loss;
  bool finite;
};

// Of one cell, whose logits are `scale` times these.
IMR_INLINE Verdict judge(const float* logits, int64_t classes, int64_t target, float scale) {
  int32_t best = 0;
  float top = logits[0], sum = logits[0];
  for (int32_t c = 1; c < classes; ++c) {
    best = logits[c] > top ? c : best;
    top = logits[c] > top ? logits[c] : top;
    sum += logits[c];
  }
  const bool finite = sum * 0 == 0;
  if (target < 0 || target >= classes) return {best, target < 0 ? 0 : __builtin_inff(), finite};
  const float behind = (top - logits[target]) * scale;
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  Vec others{};  // without the best class's 1, so that a small loss keeps its digits
  for (int32_t c = 0; c < classes; c += kLanes, lanes += kLanes) {
    const Vec odds = exp2((load(logits + c) - top) * (scale * kLog2E));
    others += (lanes < static_cast<int32_t>(classes)) & (lanes != best) ? odds : Vec{};
  }
  float odds = 0;
  for (int lane = 0; lane < kLanes; ++lane) odds += others[lane];
  return {best, behind + (odds < 1e-3f ? odds - 0.5f * odds * odds : log1pf(odds)), finite};
}

inline int64_t head_floats(const EqrRun& run) {
  return run.head_count ? run.shape.width * round_up(run.scorings->classes, kLanes) : 0;
}

// Adds some positions of one example to its scores at `step`. `logits` is scratch.
inline void score_rows(const EqrRun& run, const EqrScoring& out, const float* head, int64_t example,
                       int64_t step, Range mine, float* logits, Team team) {
  const int64_t width = run.shape.width, cells = run.shape.positions - out.prefix;
  const int64_t columns = round_up(out.classes, kLanes), at = step * run.examples + example;
  const float scales[2] = {1.0f / most(1, out.terms[example] + step + 1), 1.0f};
  const float* const states[2] = {run.total, run.high};
  int32_t flags = 0, wrong[2] = {};
  double loss[2] = {};
  for_blocks({most(mine.begin, out.prefix), mine.end}, kBlockRows, 2, [&](Range rows) {
    for (int last = 0; last < 2; ++last) {
      const float* first = states[last] + (example * run.shape.positions + rows.begin) * width;
      multiply_into({first, width, 1}, rows.size(), head, width, columns, logits, columns);
      for (int64_t row = 0; row < rows.size(); ++row) {
        const int64_t cell = example * cells + rows.begin + row - out.prefix;
        const int64_t target = out.target[cell];
        const Verdict now = judge(logits + row * columns, out.classes, target, scales[last]);
        int32_t& before = out.predictions[2 * cell + last];
        if (target >= 0) {
          wrong[last] += now.best != target;
          loss[last] += now.loss;
          if (before >= 0 && before != now.best) flags |= last ? kLastChanged : kMeanChanged;
        }
        if (!last && !now.finite) flags |= kNonFinite;
        before = now.best;
      }
    }
  });
  flags |= kMeanWrong * (wrong[0] > 0) | kLastWrong * (wrong[1] > 0);
  team.in_turn([&] {
    out.flags[at] |= flags;
    for (int i = 0; i < 2; ++i) out.wrong[2 * at + i] += wrong[i], out.loss[2 * at + i] += loss[i];
  });
}

// The same positions' part in the distances, which leave out the prefix, and in the window means.
inline void watch_rows(const EqrRun& run, int64_t example, int64_t step, Range mine, Team team) {
  const Look look{run.watch, step, example, run.examples, team};
  const int64_t width = run.shape.width, base = example * run.shape.positions;
  const int64_t prefix = run.scorings->prefix, first = most(mine.begin, prefix);
  look.distances(run.high + (base + first) * width, (base + first - (example + 1) * prefix) * width,
                 most(0, mine.end - first) * width);
  const int64_t at = (base + mine.begin) * width;
  look.add(run.watch.of_state, run.high + at, at, mine.size() * width);
  look.add(run.watch.of_other, run.low + at, at, mine.size() * width);
}

}  // namespace imr::cpu::IMR_ISA

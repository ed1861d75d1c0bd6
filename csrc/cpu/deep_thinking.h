// Many Deep Thinking iterations (eq. 20), each with the heads (eq. 21) and their sums.
#pragma once

#include "distances.h"
#include "winograd.h"

namespace imr::cpu::IMR_ISA {

inline void add_atomically(double* to, double value) {
  double seen = 0, sum = value;
  while (!__atomic_compare_exchange(to, &seen, &sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    sum = seen + value;
  }
}

// Adds the logits of one image at one step to its sum, and scores both readouts.
inline void record_logits(const DtReadout out, Images images, const float* logits, int64_t image,
                          int64_t step, Range mine) {
  const int64_t pixels = images.height * images.width;
  Tally tally{};
  double loss[2] = {};  // a large image has too many terms for a float
  for (int64_t p = mine.begin; p < mine.end; ++p) {
    const float* pair = logits + p * kChannelMultiple;
    const Tally one = record_pixel(out, {step, image, image, pixels, p}, pair[0], pair[1]);
    tally.add(one);
    for (int i = 0; i < 2; ++i) loss[i] += one.loss[i];
  }
  if (!out.target) return;
  const int64_t at = step * images.count + image;
  __atomic_fetch_or(out.flags + at, tally.flags, __ATOMIC_RELAXED);
  for (int i = 0; i < 2; ++i) {
    __atomic_fetch_add(out.wrong + 2 * at + i, tally.wrong[i], __ATOMIC_RELAXED);
    add_atomically(out.loss + 2 * at + i, loss[i]);
  }
}

inline void watch_image(const DtRun& run, const float* state, int64_t image, int64_t step,
                        Team team) {
  const Look look{run.watch, step, image, run.images.count, team};
  const int64_t pixels = run.images.height * run.images.width, width = run.filters[0].inputs;
  const Range mine = team.share(pixels);
  const int64_t at = (image * pixels + mine.begin) * width;
  look.distances(state + mine.begin * width, at, mine.size() * width);
  look.add(run.watch.of_state, state + mine.begin * width, at, mine.size() * width);
  for (int64_t plane = 2 * image; plane < 2 * image + 2; ++plane) {
    const int64_t first = plane * pixels + mine.begin;
    look.add(run.watch.of_other, run.heads[0].readout.last + first, first, mine.size());
  }
}

// The channels after one of the heads' convolutions.
inline int64_t head_channels(const DtRun& run, int conv) {
  return run.head_count ? run.heads[0].filters[conv].outputs : 0;
}

// Takes a few images through every step, so that their activations stay in cache.
inline void iterate_group(const DtRun& run, Range group, float* scratch, const Convolver& convolve,
                          Team team) {
  const Images images{group.size(), run.images.height, run.images.width};
  const Filter* filters = run.filters;
  const int64_t pixels = images.height * images.width, width = filters[0].inputs;
  const int64_t group_pixels = images.count * pixels;
  float* const home = run.state + group.begin * pixels * width;
  const float* recall = run.recall + group.begin * pixels * width;
  float *state = home, *next = scratch;
  float* wide = scratch + group_pixels * width;
  float* narrow = wide + group_pixels * head_channels(run, 0);

  for (int64_t step = 0; step < run.steps; ++step) {
    convolve({images, filters[0], state, next, recall}, team);
    for (int block = 0; block < 2; ++block) {
      convolve({images, filters[1 + 2 * block], next, state, nullptr, true}, team);
      convolve({images, filters[2 + 2 * block], state, next, next, true}, team);
    }
    float* const spent = state;
    state = next;
    next = spent;
    for (const auto* head = run.heads; head < run.heads + run.head_count; ++head) {
      if (head > run.heads) team.wait();  // for those who still read the logits
      convolve({images, head->filters[0], state, wide, nullptr, true}, team);
      convolve({images, head->filters[1], wide, narrow, nullptr, true}, team);
      convolve({images, head->filters[2], narrow, wide}, team);
      for (int64_t i = 0; i < images.count; ++i) {
        record_logits(head->readout, run.images, wide + i * pixels * kChannelMultiple,
                      group.begin + i, step, team.share(pixels));
      }
    }
    for (int64_t i = 0; run.watch.before && i < images.count; ++i) {
      watch_image(run, state + i * pixels * width, group.begin + i, step, team);
    }
  }
  const Range mine = team.share(group_pixels * width);
  if (state != home) {
    __builtin_memcpy(home + mine.begin, state + mine.begin, mine.size() * sizeof(float));
  }
  team.wait();
}

inline void run_dt(const DtRun& run, int threads) {
  const int64_t width = run.filters[0].inputs, channels = most(width, head_channels(run, 0));
  const int64_t image_floats = run.images.height * run.images.width *
                               (width + head_channels(run, 0) + head_channels(run, 1));
  const int64_t group = ceil_div(3 * kBlockTiles, tiles_per_image(run.images));
  // Threads take whole images where they can, and then never wait for each other. Large images
  // are shared instead: one per thread would push the weights out of the last-level cache.
  const bool large = image_floats > (1 << 19);
  const int64_t slot_floats = group * image_floats;
  const Scratch activations(1, slot_floats * (large ? 1 : threads));
  const Scratch blocks(threads, Convolver::scratch_floats(channels));

  parallel(threads, [&](Team team) {
    const Convolver convolve(blocks[team.rank], channels);
    const int64_t alone = large ? 0 : run.images.count / team.size * team.size;
    for_blocks(team.share(alone), group, 1, [&](Range images) {
      iterate_group(run, images, activations[0] + team.rank * slot_floats, convolve, Team{});
    });
    team.wait();
    for_blocks({alone, run.images.count}, large ? group : group * team.size, 1,
               [&](Range images) { iterate_group(run, images, activations[0], convolve, team); });
  });
}

}  // namespace imr::cpu::IMR_ISA

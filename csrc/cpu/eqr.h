// Many EqR updates (eqs. 16 and 17), with the noise, the high state's running sum and the scoring.
#pragma once

#include "api.h"
#include "attention.h"
#include "noise.h"
#include "scoring.h"
#include "swiglu.h"

namespace imr::cpu::IMR_ISA {

// Attention's packed matrices are key and value together, then query, then output.
inline int64_t mixing_floats(const EqrShape& shape) {
  if (!shape.heads) return swiglu_floats(shape.positions, shape.position_inner);
  return shape.width * (round_up(2 * shape.width, kLanes) + 2 * round_up(shape.width, kLanes));
}

inline int64_t layer_floats(const EqrShape& shape) {
  return mixing_floats(shape) + swiglu_floats(shape.width, shape.channel_inner);
}

inline int64_t eqr_floats(const EqrShape& shape) { return shape.layers * layer_floats(shape); }

inline void pack_eqr(const EqrShape& shape, const float* const* weights, float* packed,
                     int threads) {
  parallel(threads, [&](Team team) {
    const int64_t width = shape.width;
    float* to = packed;
    const auto linear = [&](const float* matrix, int64_t outputs) {
      to = pack_matrix(to, width, outputs, team,
                       [=](int64_t k, int64_t column) { return matrix[column * width + k]; });
    };
    for (const float* const* w = weights; w < weights + 4 * shape.layers; w += 4) {
      if (shape.heads) {
        linear(w[0] + width * width, 2 * width);
        linear(w[0], width);
        linear(w[1], width);
      } else {
        to = pack_swiglu(to, w[0], w[1], shape.positions, shape.position_inner, team);
      }
      to = pack_swiglu(to, w[2], w[3], width, shape.channel_inner, team);
    }
  });
}

// One thread's part in taking one example through its updates.
class EqrWorker {
 public:
  // What the team shares: the activation, and the keys and values.
  static int64_t shared_floats(const EqrShape& shape) {
    return shape.positions *
           (stride_for(shape.width) + (shape.heads ? stride_for(2 * shape.width) : 0));
  }

  static int64_t private_floats(const EqrShape& shape) {
    return 2 * block_floats(shape) + kBlockRows * stride_for(kInnerChunk) + shape.width * kPanel;
  }

  EqrWorker(const EqrRun& run, float* shared, float* own, Team team)
      : run_(run),
        shape_(run.shape),
        team_(team),
        rows_(team.share(shape_.positions, shape_.heads ? kLanes : 1)),
        stride_(stride_for(shape_.width)),
        x_(shared),
        keys_(shared + shape_.positions * stride_),
        sum_(own),
        turned_(sum_ + block_floats(shape_)),
        hidden_(turned_ + block_floats(shape_)),
        queries_(hidden_ + kBlockRows * stride_for(kInnerChunk)) {}

  // `heads` are packed, one after the other.
  void advance(int64_t example, const float* heads) const {
    const int64_t offset = example * shape_.positions * shape_.width;
    float *high = run_.high + offset, *low = run_.low + offset;
    int64_t stream = run_.first_stream;
    const Range of_low{0, shape_.layers - run_.high_layers};
    const Range of_high{run_.high_layers ? of_low.end : 0, shape_.layers};
    for (int64_t step = 0; step < run_.steps; ++step) {
      for (int64_t j = 0; j < run_.low_updates; ++j) {
        apply_network(of_low, low, high, run_.injected + offset);
        damp(low, nullptr, example, stream++);
      }
      apply_network(of_high, high, low, nullptr);
      const int64_t row = run_.head_count ? run_.scorings->first + step : 0;
      if (run_.head_count && run_.scorings->terms[example] + row <= 0) {  // the burn-in lasts
        for (int64_t i = rows_.begin * shape_.width; i < rows_.end * shape_.width; ++i) {
          run_.total[offset + i] = 0;
        }
      }
      damp(high, run_.total ? run_.total + offset : nullptr, example, stream++);
      for (int64_t head = 0; head < run_.head_count; ++head) {
        score_rows(run_, run_.scorings[head], heads + head * head_floats(run_), example, row, rows_,
                   hidden_, team_);
      }
      if (run_.watch.before) watch_rows(run_, example, step, rows_, team_);
    }
  }

 private:
  static int64_t block_floats(const EqrShape& shape) {
    const int64_t size = shape.heads ? shape.width : most(shape.width, shape.positions);
    return stride_for(kBlockRows) * stride_for(size);
  }

  // x = B(h + other + injected)
  void apply_network(Range layers, const float* h, const float* other,
                     const float* injected) const {
    const int64_t width = shape_.width;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      float* x = x_ + row * stride_;
      const int64_t at = row * width;
      store(x + (width - 1) / kLanes * kLanes, Vec{});  // the padding
      for (int64_t i = 0; i < width; ++i) {
        x[i] = h[at + i] + (injected ? other[at + i] + injected[at + i] : other[at + i]);
      }
    }
    for (int64_t layer = layers.begin; layer < layers.end; ++layer) {
      const float* weights = run_.packed + layer * layer_floats(shape_);
      shape_.heads ? project_keys(weights) : mix_positions(weights);
      const float* channel_weights = weights + mixing_floats(shape_);
      for_blocks(rows_, kBlockRows, shape_.heads ? kPanel : 2, [&](Range rows) {
        if (shape_.heads) attend_rows(rows, weights);
        swiglu_block(x_ + rows.begin * stride_, rows.size(), width, shape_.channel_inner,
                     channel_weights, run_.eps, sum_, hidden_);
      });
    }
  }

  // The same swiglu as for the channels, on a few channels turned into rows.
  void mix_positions(const float* weights) const {
    const int64_t positions = shape_.positions, stride = stride_for(positions);
    team_.wait();
    for_blocks(team_.share(shape_.width, kCacheLine), 96, 48, [&](Range channels) {
      for (int64_t c = 0; c < channels.size(); ++c) {
        store(turned_ + c * stride + (positions - 1) / kLanes * kLanes, Vec{});
      }
      transpose(x_ + channels.begin, stride_, turned_, stride, positions, channels.size());
      swiglu_block(turned_, channels.size(), positions, shape_.position_inner, weights, run_.eps,
                   sum_, hidden_);
      transpose(turned_, stride, x_ + channels.begin, stride_, channels.size(), positions);
    });
    team_.wait();
  }

  static void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                        int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        to[column * to_stride + row] = from[row * from_stride + column];
      }
    }
  }

  void project(Range rows, const float* weights, int64_t outputs, float* out) const {
    const int64_t stride = stride_for(outputs), half = shape_.width / shape_.heads / 2;
    multiply_into({x_ + rows.begin * stride_, stride_, 1}, rows.size(), weights, shape_.width,
                  round_up(outputs, kLanes), out, stride);
    for (int64_t row = rows.begin; run_.rotation && row < rows.end; ++row, out += stride) {
      const float* cosines = run_.rotation + row * half;
      rotate(out, shape_.heads, half, cosines, cosines + shape_.positions * half);
    }
  }

  void project_keys(const float* weights) const {
    team_.wait();
    for_blocks(rows_, 96, kTileRows, [&](Range rows) {
      project(rows, weights, 2 * shape_.width, keys_ + rows.begin * stride_for(2 * shape_.width));
    });
    team_.wait();
  }

  // x = norm(x + attention(x)) on some rows.
  void attend_rows(Range rows, const float* weights) const {
    const int64_t width = shape_.width, size = width / shape_.heads;
    const int64_t turned_stride = stride_for(kBlockRows);
    const float scale = kLog2E / __builtin_sqrtf(size);
    weights += width * round_up(2 * width, kLanes);
    project(rows, weights, width, sum_);
    for (int64_t channel = 0; channel < width; channel += size) {
      const Head head{keys_ + channel, keys_ + width + channel, shape_.positions, size,
                      stride_for(2 * width)};
      for (int64_t first = 0; first < rows.size(); first += kPanel) {
        const int64_t count = least(kPanel, rows.size() - first), lanes = round_up(count, kLanes);
        for (int64_t query = 0; query < lanes; ++query) {
          const float* from = sum_ + (first + least(query, count - 1)) * stride_ + channel;
          for (int64_t i = 0; i < size; ++i) queries_[i * lanes + query] = scale * from[i];
        }
        attend(head, lanes / kLanes, queries_, turned_ + channel * turned_stride + first,
               turned_stride, hidden_);
      }
    }
    float* x = x_ + rows.begin * stride_;
    multiply_onto({turned_, 1, turned_stride}, rows.size(),
                  weights + width * round_up(width, kLanes), width, width, x, x, stride_);
    normalise(x, x, rows.size(), width, run_.eps);
  }

  // h = (1 - damping) h + damping x + noise
  void damp(float* state, float* total, int64_t example, int64_t stream) const {
    const int64_t width = shape_.width;
    const float damping = run_.damping, noise = run_.noise;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      float* h = state + row * width;
      const float* x = x_ + row * stride_;
      for (int64_t i = 0; i < width; ++i) h[i] = (1 - damping) * h[i] + damping * x[i];
      if (noise) {
        draw_row(run_.seeds[example], stream, row, width,
                 [=](int64_t i, float z) IMR_LAMBDA { h[i] += noise * z; });
      }
      for (int64_t i = 0; total && i < width; ++i) total[row * width + i] += h[i];
    }
  }

  const EqrRun& run_;
  const EqrShape shape_;
  const Team team_;
  const Range rows_;
  const int64_t stride_;
  float *const x_, *const keys_, *const sum_, *const turned_, *const hidden_, *const queries_;
};

inline void run_eqr(const EqrRun& run, int threads) {
  const Scratch shared(least(threads, run.examples), EqrWorker::shared_floats(run.shape));
  const Scratch own(threads, EqrWorker::private_floats(run.shape));
  const Scratch packed(1, run.head_count * head_floats(run));
  float* const heads = packed[0];
  for (int64_t head = 0; head < run.head_count; ++head) {
    const int64_t width = run.shape.width;
    const float* weight = run.scorings[head].head;
    pack_matrix(heads + head * head_floats(run), width, run.scorings->classes, Team{},
                [&](int64_t k, int64_t column) { return weight[column * width + k]; });
  }
  parallel(threads, [&](Team team) {
    // Threads take whole examples, and share only those that are left over.
    const int64_t alone = run.examples / team.size * team.size;
    const Range mine = team.share(alone);
    for (int64_t example = mine.begin; example < mine.end; ++example) {
      EqrWorker(run, shared[team.rank], own[team.rank], Team{}).advance(example, heads);
    }
    team.wait();
    for (int64_t example = alone; example < run.examples; ++example) {
      EqrWorker(run, shared[0], own[team.rank], team).advance(example, heads);
    }
  });
}

}  // namespace imr::cpu::IMR_ISA

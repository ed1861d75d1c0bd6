// Many Deep Thinking iterations for one call, all queued on the caller's stream.
#ifdef __CUDACC__
#include "device.cuh"
#endif

#include <algorithm>
#include <stdexcept>

#include "conv.cuh"
#include "score.cuh"

namespace imr::cuda::hopper {
namespace {

class Queue {
 public:
  Queue(const Layout& layout, Place place) : layout_(layout), place_(place) {
    use_device(place.device);
    blocks_ = multiprocessors(place.device);
  }

  void conv(const Conv& conv) const {
    if (layout_.tile == 128) return conv_by_tile<128>(conv);
    if (layout_.tile == 256) return conv_by_tile<256>(conv);
    throw std::runtime_error("no Hopper kernel has a tile of this size");
  }

  void score(const uint16_t* in, const Scoring& scoring, int64_t step) const {
    const Images images = layout_.images;
    const int each = (images.height * images.width + kScoreThreads - 1) / kScoreThreads;
    launch_early(place_.bfloat16 ? score_kernel<true> : score_kernel<false>,
                 scoring.heads * images.count * each, kScoreThreads, 0, place_.stream,
                 ScoreJob{layout_, in, scoring, step, each});
  }

 private:
  template <int Tile>
  void conv_by_tile(const Conv& conv) const {
    const int columns = conv.filter.columns;
    if (columns == 8) return conv_by_shape<Tile, 8>(conv);
    if (columns == 32) return conv_by_shape<Tile, 32>(conv);
    if (columns == 64) return conv_by_shape<Tile, 64>(conv);
    if (columns == 96) return conv_by_shape<Tile, 96>(conv);
    if (columns == 128) return conv_by_shape<Tile, 128>(conv);
    if (columns == 160) return conv_by_shape<Tile, 160>(conv);
    throw std::runtime_error("no Hopper kernel has this many columns");
  }

  template <int Tile, int Columns>
  void conv_by_shape(const Conv& conv) const {
    place_.bfloat16 ? launch_conv<true, Tile, Columns>(conv)
                    : launch_conv<false, Tile, Columns>(conv);
  }

  template <bool Bf16, int Tile, int Columns>
  void launch_conv(const Conv& conv) const {
    using Worker = ConvBlock<Bf16, Tile, Columns>;
    const auto kernel = conv_kernel<Bf16, Tile, Columns>;
    static const bool has_registers = starts_with_registers(kernel, kStartRegisters);
    if (!has_registers)
      throw std::runtime_error("a Hopper kernel was built with too few registers");
    if (!Worker::kAdds && (conv.add || conv.gate)) {
      throw std::runtime_error("no Hopper kernel with this many columns adds or gates");
    }
    const Images images = layout_.images;
    const int64_t pixels = images.count * (images.height + 1) * (images.width + 1);
    const int pieces = (pixels + Tile - 1) / Tile * (conv.filter.outputs / Columns);
    launch_early(kernel, std::min(pieces, blocks_), kConvThreads, sizeof(typename Worker::Shared),
                 place_.stream, ConvJob{layout_, conv, pieces});
  }

  const Layout layout_;
  const Place place_;
  int blocks_;
};

}  // namespace

void check_device(int device) {
  use_device(device);
  check_loadable(conv_kernel<true, 256, 128>);
}

void conv(const Layout& layout, const Conv& conv, Place place) { Queue(layout, place).conv(conv); }

// A step ends with the next one's recall convolution, which reads the same state as the heads.
void run_dt(const Layout& layout, const DtRun& run, Place place) {
  const Queue queue(layout, place);
  const int width = run.recall.inputs;
  uint16_t *const a = run.recalled, *const b = run.scratch;
  const auto from_channel = [&](uint16_t* planes, int channel) {
    return planes + channel * layout.plane;
  };

  for (int64_t step = 0; step < run.steps; ++step) {
    queue.conv({run.residual[0], a, b, 0});
    queue.conv({run.residual[1], b, a, 0, nullptr, a});
    queue.conv({run.residual[2], a, b, 0});
    queue.conv({run.residual[3], b, run.state, 0, nullptr, a});
    queue.conv({run.recall, run.state, a, width, run.patches});
    if (!run.scoring.readout.total) continue;
    if (run.firsts.outputs) {
      queue.conv({run.firsts, run.state, from_channel(a, run.recall.outputs), 0});
    }
    for (int head = 0; head < run.scoring.heads; ++head) {
      const Filter second{run.seconds + head * 9 * kHeadChannels * 8, kHeadChannels, 8, 8};
      queue.conv(
          {second, from_channel(a, width + head * kHeadChannels), from_channel(b, 8 * head), 0});
    }
    queue.score(b, run.scoring, step);
  }
}

}  // namespace imr::cuda::hopper

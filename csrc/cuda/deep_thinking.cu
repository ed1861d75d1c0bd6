// Many Deep Thinking iterations for one call, all queued on the caller's stream.
#ifdef __CUDACC__
#include "device.cuh"
#endif

#include "readout.cuh"

namespace imr::cuda {
namespace {

int64_t pixel_blocks(Images images, int size) {
  return (images.count * images.height * images.width + size - 1) / size;
}

template <int Columns>
void launch_conv(const Conv& conv, Place place) {
  launch(place.bfloat16 ? conv_kernel<true, Columns> : conv_kernel<false, Columns>,
         pixel_blocks(conv.images, kTilePixels) * (conv.filter.outputs / Columns), kThreads,
         place.stream, conv);
}

void queue_conv(const Conv& conv, Place place) {
  if (conv.filter.outputs % 128 == 0) return launch_conv<128>(conv, place);
  if (conv.filter.outputs % 64 == 0) return launch_conv<64>(conv, place);
  launch_conv<32>(conv, place);
}

}  // namespace

void check_device(int device) {
  use_device(device);
  check_loadable(conv_kernel<true, 128>);
}

void conv(const Conv& conv, Place place) {
  use_device(place.device);
  queue_conv(conv, place);
}

void run_dt(const DtRun& run, Place place) {
  use_device(place.device);
  const Images images = run.images;
  const Filter* filters = run.filters;
  uint16_t* const a = run.scratch;
  uint16_t* const b = a + images.count * images.height * images.width * filters[0].inputs;
  const int blocks_each = pixel_blocks({1, images.height, images.width}, kThreads);

  for (int64_t step = 0; step < run.steps; ++step) {
    queue_conv({images, filters[0], run.state, a, run.recall, false}, place);
    queue_conv({images, filters[1], a, b, nullptr, true}, place);
    queue_conv({images, filters[2], b, a, a, true}, place);
    queue_conv({images, filters[3], a, b, nullptr, true}, place);
    queue_conv({images, filters[4], b, run.state, a, true}, place);
    for (const auto* head = run.heads; head < run.heads + run.head_count; ++head) {
      queue_conv({images, head->filters[0], run.state, a, nullptr, true}, place);
      queue_conv({images, head->filters[1], a, b, nullptr, true}, place);
      launch(place.bfloat16 ? readout_kernel<true> : readout_kernel<false>,
             images.count * blocks_each, kThreads, place.stream,
             Readout{images, head->filters[2].packed, b, head->readout, step, blocks_each});
    }
  }
}

}  // namespace imr::cuda

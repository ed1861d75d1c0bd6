// The extension module, imr_fast._native. Shapes are checked by its callers in imr_fast/kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cpu/api.h"
#include "cuda/api.h"
#include "cuda/hopper/api.h"
#include "pointer.h"

namespace py = pybind11;

namespace imr {
namespace {

using In = Pointer<const float>;
using Out = Pointer<float>;
using Bytes = Pointer<const uint8_t>;
using Shape = std::array<int64_t, 3>;
using Readout = std::tuple<Out, Out, Bytes, Bytes, Pointer<const int64_t>, Pointer<int32_t>,
                           Pointer<int32_t>, Pointer<double>>;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

Images to_images(const Shape& shape) { return {shape[0], shape[1], shape[2]}; }

template <class Struct, class Tuple>
Struct to_struct(const Tuple& fields) {
  return std::apply([](const auto&... field) { return Struct{field...}; }, fields);
}

template <class Filter>
using Heads = std::vector<std::tuple<std::array<Filter, kHeadConvs>, Readout>>;

template <class Struct, class Filter>
std::vector<DtHead<Struct>> to_heads(const Heads<Filter>& given) {
  std::vector<DtHead<Struct>> heads;
  for (const auto& [filters, readout] : given) {
    heads.push_back({{}, to_struct<DtReadout>(readout)});
    for (int i = 0; i < kHeadConvs; ++i) heads.back().filters[i] = to_struct<Struct>(filters[i]);
  }
  return heads;
}

// The builds that this processor can run, fastest first.
std::vector<std::pair<std::string, cpu::Kernels>> cpu_builds() {
  std::vector<std::pair<std::string, cpu::Kernels>> builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
    builds.emplace_back("avx512", cpu::avx512::kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    builds.emplace_back("avx2", cpu::avx2::kernels);
  }
#endif
  builds.emplace_back("portable", cpu::portable::kernels);
  return builds;
}

void bind_cpu(py::module_& module) {
  using cpu::Kernels;
  using Filter = std::tuple<In, int64_t, int64_t>;
  static constexpr auto to_filter = [](const Filter& filter) {
    return cpu::Filter{std::get<0>(filter), std::get<1>(filter), std::get<2>(filter)};
  };

  using Sizes = std::array<int64_t, 6>;
  static constexpr auto to_shape = [](const Sizes& s) {
    return cpu::EqrShape{s[0], s[1], s[2], s[3], s[4], s[5]};
  };

  using Longs = Pointer<const int64_t>;
  using Ints = Pointer<int32_t>;
  using Scoring =
      std::tuple<In, Longs, Ints, Longs, Ints, Ints, Pointer<double>, int64_t, int64_t, int64_t>;
  using Watch = std::tuple<Out, In, Out, Longs, In, Out, Out, int64_t>;

  py::class_<Kernels>(module, "CpuKernels")
      .def(
          "pack_filter",
          [](const Kernels& kernels, In weight, int64_t inputs, int64_t outputs, Out packed,
             int threads) { kernels.pack_filter(weight, inputs, outputs, packed, threads); },
          ReleaseGil())
      .def(
          "conv",
          [](const Kernels& kernels, Shape shape, Filter filter, In in, Out out, In add, bool relu,
             int threads) {
            kernels.conv({to_images(shape), to_filter(filter), in, out, add, relu}, threads);
          },
          ReleaseGil())
      .def(
          "weight_gradient",
          [](const Kernels& kernels, Shape shape, In in, In grad, int64_t inputs, int64_t outputs,
             Out out, int threads) {
            kernels.weight_gradient({to_images(shape), in, grad, inputs, outputs, out}, threads);
          },
          ReleaseGil())
      .def(
          "run_dt",
          [](const Kernels& kernels, Shape shape, std::array<Filter, kBlockConvs> filters,
             Out state, In recall, int64_t steps, const Heads<Filter>& given, Watch watch,
             int threads) {
            const auto heads = to_heads<cpu::Filter>(given);
            cpu::DtRun run{to_images(shape),
                           {},
                           state,
                           recall,
                           heads.data(),
                           static_cast<int64_t>(heads.size()),
                           steps,
                           to_struct<cpu::Watch>(watch)};
            for (int i = 0; i < kBlockConvs; ++i) run.filters[i] = to_filter(filters[i]);
            kernels.run_dt(run, threads);
          },
          ReleaseGil())
      .def("eqr_floats",
           [](const Kernels& kernels, Sizes sizes) { return kernels.eqr_floats(to_shape(sizes)); })
      .def(
          "pack_eqr",
          [](const Kernels& kernels, Sizes sizes, const std::vector<In>& weights, Out packed,
             int threads) {
            const std::vector<const float*> matrices(weights.begin(), weights.end());
            kernels.pack_eqr(to_shape(sizes), matrices.data(), packed, threads);
          },
          ReleaseGil())
      .def(
          "run_eqr",
          [](const Kernels& kernels, Sizes sizes, In packed, In rotation, In injected, Out high,
             Out low, Out total, Pointer<const int64_t> seeds, int64_t examples,
             int64_t low_updates, int64_t steps, int64_t first_stream, int64_t high_layers,
             float damping, float eps, float noise, const std::vector<Scoring>& given, Watch watch,
             int threads) {
            std::vector<cpu::EqrScoring> scorings;
            for (const Scoring& each : given) scorings.push_back(to_struct<cpu::EqrScoring>(each));
            kernels.run_eqr({to_shape(sizes), packed, rotation, injected, high, low, total, seeds,
                             examples, low_updates, steps, first_stream, high_layers, damping, eps,
                             noise, scorings.data(), static_cast<int64_t>(scorings.size()),
                             to_struct<cpu::Watch>(watch)},
                            threads);
          },
          ReleaseGil())
      .def(
          "fill_normal",
          [](const Kernels& kernels, Out out, Pointer<const int64_t> seeds, Shape shape,
             int64_t stream, int threads) {
            kernels.fill_normal({out, seeds, shape[0], shape[1], shape[2], stream}, threads);
          },
          ReleaseGil())
      .def(
          "measure_distances",
          [](const Kernels& kernels, In now, Out before, In anchor, Out norms, Longs row,
             int64_t examples, int64_t size, int threads) {
            kernels.measure_distances({now, before, anchor, norms, row, examples, size}, threads);
          },
          ReleaseGil());
  module.def("cpu_builds", &cpu_builds);
}

#ifdef IMR_WITH_CUDA
using HalfIn = Pointer<const uint16_t>;
using HalfOut = Pointer<uint16_t>;
using Place = std::tuple<int, uintptr_t, bool>;

cuda::Place to_place(const Place& place) {
  const auto& [device, stream, bfloat16] = place;
  return {device, stream, bfloat16};
}

#ifdef IMR_WITH_HOPPER
void bind_hopper(py::module_ module) {
  namespace hopper = cuda::hopper;
  using Layout = std::tuple<Shape, int64_t, int64_t, Bytes, int>;
  using Filter = std::tuple<HalfIn, int, int, int>;
  using Scoring = std::tuple<int, In, Readout>;
  static constexpr auto to_layout = [](const Layout& layout) {
    const auto& [shape, margin, plane, inside, tile] = layout;
    return hopper::Layout{to_images(shape), margin, plane, inside, tile};
  };
  static constexpr auto to_filter = [](const Filter& filter) {
    const auto& [packed, inputs, outputs, columns] = filter;
    return hopper::Filter{packed, inputs, outputs, columns};
  };
  static constexpr auto to_scoring = [](const Scoring& scoring) {
    const auto& [heads, filters, readout] = scoring;
    return hopper::Scoring{heads, filters, to_struct<DtReadout>(readout)};
  };

  module.def("check_device", &hopper::check_device);
  module.def(
      "conv",
      [](Layout layout, Filter filter, HalfIn in, HalfOut out, int relu_from, HalfIn patches,
         HalfIn add, HalfIn gate, Place place) {
        hopper::conv(to_layout(layout), {to_filter(filter), in, out, relu_from, patches, add, gate},
                     to_place(place));
      },
      ReleaseGil());
  module.def(
      "run_dt",
      [](Layout layout, std::array<Filter, 4> residual, Filter recall, Filter firsts,
         HalfIn seconds, HalfIn patches, HalfOut state, HalfOut recalled, HalfOut scratch,
         Scoring scoring, int64_t steps, Place place) {
        hopper::DtRun run{{},       to_filter(recall), to_filter(firsts),   seconds, patches, state,
                          recalled, scratch,           to_scoring(scoring), steps};
        for (int i = 0; i < 4; ++i) run.residual[i] = to_filter(residual[i]);
        hopper::run_dt(to_layout(layout), run, to_place(place));
      },
      ReleaseGil());
}
#endif

void bind_cuda(py::module_ module) {
  using Filter = std::tuple<HalfIn, int, int>;
  static constexpr auto to_filter = [](const Filter& filter) {
    return cuda::Filter{std::get<0>(filter), std::get<1>(filter), std::get<2>(filter)};
  };

  module.def("check_device", &cuda::check_device);
  module.def(
      "conv",
      [](Shape shape, Filter filter, HalfIn in, HalfOut out, HalfIn add, bool relu, Place place) {
        cuda::conv({to_images(shape), to_filter(filter), in, out, add, relu}, to_place(place));
      },
      ReleaseGil());
  module.def(
      "run_dt",
      [](Shape shape, std::array<Filter, kBlockConvs> filters, HalfOut state, HalfIn recall,
         HalfOut scratch, int64_t steps, const Heads<Filter>& given, Place place) {
        const auto heads = to_heads<cuda::Filter>(given);
        cuda::DtRun run{to_images(shape),
                        {},
                        state,
                        recall,
                        scratch,
                        heads.data(),
                        static_cast<int64_t>(heads.size()),
                        steps};
        for (int i = 0; i < kBlockConvs; ++i) run.filters[i] = to_filter(filters[i]);
        cuda::run_dt(run, to_place(place));
      },
      ReleaseGil());
#ifdef IMR_WITH_HOPPER
  bind_hopper(module.def_submodule("hopper"));
#endif
}
#endif

}  // namespace
}  // namespace imr

PYBIND11_MODULE(_native, module) {
  imr::bind_cpu(module);
#ifdef IMR_WITH_CUDA
  imr::bind_cuda(module.def_submodule("cuda"));
#endif
}

// Tunings and plans, for tccl.tuning and the tools.
#include <algorithm>
#include <array>

#include "csrc/torch/python/bindings.h"

namespace tccl {
namespace {

#define TCCL_NAME_OF(NAME, name) std::string_view(#name),
constexpr std::array kRouteNames = {TCCL_ROUTES(TCCL_NAME_OF)};
#undef TCCL_NAME_OF

tccl_route route_named(std::string_view name) {
  return static_cast<tccl_route>(std::ranges::find(kRouteNames, name) - kRouteNames.begin());
}

using ConfigurationFields = std::tuple<std::string, int, int, int>;
using RowFields = std::tuple<std::string, int, uint64_t, ConfigurationFields, double>;

tccl_configuration configuration_of(const ConfigurationFields &fields) {
  const auto &[route, ctas, stages, chunk_bytes] = fields;
  return {.route = route_named(route), .ctas = ctas, .stages = stages, .chunk_bytes = chunk_bytes};
}

std::shared_ptr<Tuning> make_tuning(const std::string &source, const std::string &hardware,
                                    const std::vector<RowFields> &rows) {
  auto tuning = std::make_shared<Tuning>(Tuning{.source = source, .hardware = hardware});
  for (const auto &[collective, ranks, bytes, configuration, time_us] : rows) {
    tuning->rows.push_back({.collective = collective_named(collective),
                            .ranks = ranks,
                            .bytes = bytes,
                            .configuration = configuration_of(configuration),
                            .time_us = time_us});
  }
  const tccl_tuning view = tuning->view();
  check(tccl_tuning_check(&view));
  return tuning;
}

py::dict tuning_of(const Backend &backend) {
  const Group::Core core = backend.core();
  py::dict engines;
  for (const int device : {TCCL_HOST, 0}) {
    tccl_tuning_state state = {};
    if (!tccl_group_tuning(core.get(), device, &state)) continue;
    engines[device == TCCL_HOST ? "cpu" : "cuda"] =
        py::dict(py::arg("hardware") = state.hardware, py::arg("file") = state.source,
                 py::arg("refusal") = state.refusal);
  }
  return engines;
}

void pin(const Backend &backend, const std::optional<ConfigurationFields> &fields) {
  const tccl_configuration pinned = fields ? configuration_of(*fields) : tccl_configuration{};
  check(tccl_group_pin(backend.core().get(), fields ? &pinned : nullptr));
}

py::list fields_of(std::span<const tccl_plan_region> regions) {
  py::list all;
  for (const tccl_plan_region &region : regions) {
    all.append(py::make_tuple(region.rank, region.buffer, region.offset));
  }
  return all;
}

py::tuple plan(const std::string &collective, int ranks, int rank, int root, uint64_t bytes,
               bool in_place, const std::string &route, int ctas) {
  const tccl_plan_query query = {.collective = collective_named(collective),
                                 .ranks = ranks,
                                 .rank = rank,
                                 .root = root,
                                 .bytes = bytes,
                                 .in_place = in_place,
                                 .route = route_named(route),
                                 .ctas = ctas};
  tccl_configuration chosen = {};
  std::vector<tccl_plan_step> steps;
  check(tccl_plan_visit(&query, &chosen, &steps, [](void *context, const tccl_plan_step *step) {
    static_cast<decltype(steps) *>(context)->push_back(*step);
  }));
  py::list all;
  for (const tccl_plan_step &step : steps) {
    all.append(py::make_tuple(
        step.cta, step.phase, step.operation, step.bytes, step.first, step.piece_bytes, step.stride,
        fields_of(std::span(step.sources).first(step.source_count)),
        fields_of(std::span(step.destinations).first(step.destination_count))));
  }
  return py::make_tuple(
      py::make_tuple(kRouteNames.at(chosen.route), chosen.ctas, chosen.stages, chosen.chunk_bytes),
      all);
}

}  // namespace

void bind_tuning(py::module_ &module, BackendClass &backend) {
  py::class_<Tuning, std::shared_ptr<Tuning>>(module, "Tuning").def(py::init(&make_tuning));
  backend.def("tuning", tuning_of).def("pin", pin);
  module.def("plan", plan);
  module.attr("LOGICAL_TASK") = TCCL_LOGICAL_TASK;
}

}  // namespace tccl

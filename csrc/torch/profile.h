#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "csrc/torch/work.h"

namespace tccl {

// An operation as torch.profiler shows it.
struct Profile {
  const char *name;
  Tensors inputs;
  Tensors outputs;
  std::vector<int64_t> input_split_sizes;
  std::vector<int64_t> output_split_sizes;
  bool is_message = false;
};

// Runs `operation`. While a profiler is on, that is inside records of what `describe` returns.
WorkPtr profiled(c10d::Backend &backend, c10::function_ref<Profile()> describe,
                 c10::function_ref<WorkPtr()> operation);

}  // namespace tccl

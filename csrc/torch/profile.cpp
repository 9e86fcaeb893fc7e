#include "csrc/torch/profile.h"

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "csrc/torch/buffer.h"

namespace tccl {
namespace {

// The distance between neighbouring ranks in the job, or -1 if it varies.
int rank_stride(const std::vector<uint64_t> &ranks) {
  if (ranks.size() < 2) return 0;
  const uint64_t stride = ranks[1] - ranks[0];
  for (size_t index = 2; index < ranks.size(); ++index) {
    if (ranks[index] - ranks[index - 1] != stride) return -1;
  }
  return static_cast<int>(stride);
}

}  // namespace

WorkPtr profiled(c10d::Backend &backend, c10::function_ref<Profile()> describe,
                 c10::function_ref<WorkPtr()> operation) {
  if (!at::hasCallbacks()) return operation();
  const Profile profile = describe();
  const Tensors &shown = profile.inputs.empty() ? profile.outputs : profile.inputs;
  const std::vector<uint64_t> ranks = backend.getBackendOptions()->global_ranks_in_group;
  const int first_rank = ranks.empty() ? 0 : static_cast<int>(ranks.front());
  const auto sequence = static_cast<int64_t>(backend.getSequenceNumberForGroup());
  RECORD_PARAM_COMMS_DATA(std::make_tuple(sequence, profile.is_message),
                          std::make_tuple(backend.getGroupUid(), backend.getGroupDesc()),
                          profile.inputs, profile.outputs, backend.getRank(), profile.name,
                          total_elements(profile.inputs), total_elements(profile.outputs),
                          shown.empty() ? at::kByte : shown.front().scalar_type(),
                          profile.input_split_sizes, profile.output_split_sizes, first_rank,
                          rank_stride(ranks), backend.getSize());
  const std::vector<c10::IValue> arguments(shown.begin(), shown.end());
  at::RecordFunction record(at::RecordScope::USER_SCOPE);
  if (record.isActive()) record.before(c10::str("tccl:", profile.name), &arguments);
  return operation();
}

}  // namespace tccl

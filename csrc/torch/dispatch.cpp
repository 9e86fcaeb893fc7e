// Takes requests to the core or to the delegate, on the right thread and stream.
#include <c10/core/DeviceGuard.h>

#include "csrc/torch/backend.h"
#include "csrc/torch/call.h"
#include "csrc/torch/gpu.h"
#include "csrc/torch/host_work.h"
#include "csrc/torch/profile.h"

namespace tccl {
namespace {

Tensors tensors_of(std::span<const Request> requests, Operand Request::*operand) {
  Tensors all;
  for (const Request &request : requests) {
    all.insert(all.end(), (request.*operand).tensors.begin(), (request.*operand).tensors.end());
  }
  return all;
}

Profile profile_of(std::span<const Request> requests) {
  const Request &first = requests.front();
  return {.name = first.name(),
          .inputs = tensors_of(requests, &Request::input),
          .outputs = tensors_of(requests, &Request::output),
          .input_split_sizes = first.input.split_sizes.vec(),
          .output_split_sizes = first.output.split_sizes.vec()};
}

c10::Device common_device(std::span<const Request> requests) {
  const c10::Device device = requests.front().sample().device();
  for (const Request &request : requests) {
    TORCH_CHECK_VALUE(request.sample().device() == device, "tccl ", request.name(),
                      ": a coalesced tensor is on device ", request.sample().device(),
                      ", expected ", device, " like the first");
  }
  return device;
}

const at::Tensor *find_sparse(std::span<const Request> requests) {
  for (const Request &request : requests) {
    for (const at::Tensor &tensor : request.input.tensors) {
      if (tensor.defined() && tensor.layout() != at::kStrided) return &tensor;
    }
  }
  return nullptr;
}

// Any of the requests' tensors, before they have been validated. Null if there is none.
const at::Tensor *find_tensor(std::span<const Request> requests) {
  for (const Operand *operand : {&requests.front().output, &requests.front().input}) {
    for (const at::Tensor &tensor : operand->tensors) {
      if (tensor.defined()) return &tensor;
    }
  }
  return nullptr;
}

bool reduces_float8(const Request &request) {
  return request.op != nullptr && c10::isFloat8Type(request.sample().scalar_type());
}

// The memory that an asynchronous call may use until it ends.
Storages memory_of(std::span<const Request> requests) {
  Storages held;
  hold(factor_tensor(requests.front()), held);
  for (const Request &request : requests) {
    hold(request.input.tensors, held);
    hold(request.output.tensors, held);
  }
  return held;
}

// NCCL's result of an all_gather into a list is one tensor, which DDP's quantising hooks index.
bool stacks_result(const Request &request) {
  const at::TensorList outputs = request.output.tensors;
  return request.collective == TCCL_ALL_GATHER && request.output.is_list &&
         outputs.front().numel() > 0 && std::ranges::all_of(outputs, [&](const at::Tensor &output) {
           return output.is_same_size(outputs.front());
         });
}

Calls calls_of(const tccl_group *core, std::span<const Request> requests) {
  Calls calls;
  calls.reserve(requests.size());
  for (const Request &request : requests) calls.emplace_back(core, request, requests.size() > 1);
  return calls;
}

// Temporaries belong to the current stream, so they can be freed as soon as this returns. Their
// copies keep the calls' place in the group's order.
void enqueue(tccl_group *core, const Calls &calls, c10::Device device) {
  void *stream = gpu::handle(current_stream(device));
  if (std::ranges::any_of(calls, &Call::has_temporary)) check(tccl_cuda_order(core, stream));
  std::ranges::for_each(calls, &Call::copy_in);
  check(tccl_cuda_calls(core, views_of(calls).data(), calls.size(), stream));
  std::ranges::for_each(calls, &Call::copy_back);
  const auto copies_back = [](const Call &call) { return call.output().is_temporary(); };
  if (std::ranges::any_of(calls, copies_back)) check(tccl_cuda_order(core, stream));
}

}  // namespace

WorkPtr Backend::submit(std::span<Request> requests, bool async, Forward forward) {
  if (requests.empty()) return c10::make_intrusive<HostWork>(group_, Tensors());
  Batch *batch = own_batch();
  if (batch == nullptr) return route(requests, async, forward);
  try {
    batch->works.push_back(route(requests, async, forward));
    batch->device = requests.front().sample().device();
    return batch->works.back();
  } catch (const std::exception &) {
    take_own_batch();  // torch will not end it, and later messages must not wait in it
    throw;
  }
}

WorkPtr Backend::route(std::span<Request> requests, bool async, Forward forward) {
  const Group::Core core = group_->core();
  const auto hand_on = [&](c10::Device device) {
    WorkPtr work = delegate_.collective(device, requests, async, forward);
    ++sequence_;
    return work;
  };
  const bool stands_in = role_ != Role::kTccl;
  const at::Tensor *any = stands_in ? find_tensor(requests) : nullptr;
  if (any != nullptr && (bypasses_core_ || (any->is_cuda() && bypasses_gpu()))) {
    return hand_on(any->device());  // the real backend judges the arguments
  }
  if (const at::Tensor *sparse = find_sparse(requests)) {  // which only the delegate may take
    const c10::DeviceGuard on_device(sparse->device());
    if (stands_in || !serves(core.get(), sparse->device())) return hand_on(sparse->device());
  }
  for (Request &request : requests) request.validate(rank_, size_);
  const c10::Device device = common_device(requests);
  const c10::DeviceGuard on_device(device);
  if (!serves(core.get(), device)) return hand_on(device);
  if (stands_in && std::ranges::any_of(requests, reduces_float8)) {
    return device.is_cuda() ? run_on_nccl(core.get(), requests, async, forward) : hand_on(device);
  }
  for (const Request &request : requests) validate_reduction(request);
  ++sequence_;
  const auto run = [&] {
    return device.is_cuda() ? run_on_gpu(core.get(), requests, async)
                            : run_on_host(core.get(), requests, async);
  };
  return profiled(
      *this, [&] { return profile_of(requests); },
      [&] { return recorder_.collective(core.get(), requests, run); });
}

WorkPtr Backend::run_on_host(tccl_group *core, std::span<const Request> requests, bool async) {
  auto work = c10::make_intrusive<HostWork>(group_, tensors_of(requests, &Request::output));
  const Calls calls = calls_of(core, requests);
  std::ranges::for_each(calls, &Call::copy_in);
  const auto post = [&](const tccl_completion *completion) {
    return tccl_host_calls(core, views_of(calls).data(), calls.size(), completion);
  };
  if (async) {
    work->start(post, [calls] { std::ranges::for_each(calls, &Call::copy_back); });
  } else {
    check(post(nullptr));
    std::ranges::for_each(calls, &Call::copy_back);
  }
  return work;
}

WorkPtr Backend::run_on_gpu(tccl_group *core, std::span<const Request> requests, bool async) {
  release_dropped_tensors();
  const c10::Device device = requests.front().sample().device();
  if (!async) {
    enqueue(core, calls_of(core, requests), device);
    return {};  // as from NCCL: there is nothing to wait for
  }
  auto side = side_streams_.get(device, SideStreams::kCollectives);
  const bool stacks = requests.size() == 1 && stacks_result(requests.front());
  const bool stacks_now = stacks && gpu::is_capturing(current_stream(device));
  auto work = c10::make_intrusive<StreamWork>(group_, std::move(side), memory_of(requests), [&] {
    enqueue(core, calls_of(core, requests), device);
    const Tensors outputs = tensors_of(requests, &Request::output);
    return stacks_now ? stacked(outputs) : outputs;
  });
  if (stacks && !stacks_now) work->stack_result();
  return work;
}

// One call of a group that tccl otherwise serves. It keeps its place in the group's order.
WorkPtr Backend::run_on_nccl(tccl_group *core, std::span<const Request> requests, bool async,
                             Forward forward) {
  const c10::Device device = requests.front().sample().device();
  const auto enqueue_on_nccl = [&] {
    void *stream = gpu::handle(current_stream(device));
    check(tccl_cuda_order(core, stream));
    if (const WorkPtr work = delegate_.collective(device, requests, async, forward)) work->wait();
    check(tccl_cuda_order(core, stream));
    return tensors_of(requests, &Request::output);
  };
  ++sequence_;
  if (!async) {
    enqueue_on_nccl();
    return {};
  }
  auto side = side_streams_.get(device, SideStreams::kCollectives);
  return c10::make_intrusive<StreamWork>(group_, std::move(side), memory_of(requests),
                                         enqueue_on_nccl);
}

}  // namespace tccl

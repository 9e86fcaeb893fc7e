// Takes requests to the core or to a delegate, on the right thread and stream.
#include <c10/core/DeviceGuard.h>

#include "backend.h"
#include "call.h"
#include "gpu.h"
#include "host_work.h"
#include "profile.h"

namespace tccl {
namespace {

Tensors tensors_of(std::span<const Request> requests, Operand Request::*side) {
  Tensors all;
  for (const Request &request : requests) {
    all.insert(all.end(), (request.*side).tensors.begin(), (request.*side).tensors.end());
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

// NCCL's result of an all_gather into a list is one tensor, which DDP's quantising hooks index.
Tensors result_on_gpu(const Request &request, const Call &call) {
  const at::TensorList outputs = request.output.tensors;
  const bool stacks =
      request.collective == TCCL_ALL_GATHER && request.output.is_list &&
      outputs.front().numel() > 0 &&
      std::ranges::all_of(outputs, [&](const auto &t) { return t.is_same_size(outputs.front()); });
  if (!stacks) return outputs.vec();
  std::vector<int64_t> sizes = outputs.front().sizes().vec();
  sizes.insert(sizes.begin(), std::ssize(outputs));
  return {call.output().flat().view(sizes)};
}

}  // namespace

WorkPtr Backend::submit(Request request, bool async, Forward forward) {
  return submit(std::span(&request, 1), async, forward);
}

WorkPtr Backend::submit(std::span<Request> requests, bool async, Forward forward) {
  if (requests.empty()) return c10::make_intrusive<HostWork>(group_, 0, Tensors());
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
    for (const Request &request : requests) validate_for_delegate(request.name(), request.output);
    ++sequence_;
    WorkPtr work = forward(*delegate(device));
    if (device.is_cuda()) nccl_ran_collective_ = true;
    if (device.is_cpu() && async) note_gloo_work(work);
    return work;
  };
  if (const at::Tensor *sparse = find_sparse(requests)) {  // which only a delegate may take
    const c10::DeviceGuard on_device(sparse->device());
    if (!serves(core.get(), sparse->device())) return hand_on(sparse->device());
  }
  for (Request &request : requests) request.validate(rank_, size_);
  const c10::Device device = common_device(requests);
  const c10::DeviceGuard on_device(device);
  if (!serves(core.get(), device)) return hand_on(device);
  for (const Request &request : requests) validate_reduction(request);
  ++sequence_;
  return profiled(
      *this, [&] { return profile_of(requests); },
      [&] {
        return device.is_cuda() ? run_on_gpu(core.get(), requests, async)
                                : run_on_host(core.get(), requests, async);
      });
}

WorkPtr Backend::run_on_host(tccl_group *core, std::span<const Request> requests, bool async) {
  auto work = c10::make_intrusive<HostWork>(group_, async ? requests.size() : 0,
                                            tensors_of(requests, &Request::output));
  for (const Request &request : requests) {
    const Call call(core, request);
    call.copy_in();
    const auto post = [&](const tccl_completion *completion) {
      return tccl_host_call(core, call.get(), completion);
    };
    if (async) {
      work->start({.read = {call.input()}, .written = {call.output()}}, post);
    } else {
      check(post(nullptr));
      call.output().copy_back();
    }
  }
  return work;
}

// Temporaries belong to the stream that uses them, so they can be freed as soon as it is enqueued.
WorkPtr Backend::run_on_gpu(tccl_group *core, std::span<const Request> requests, bool async) {
  release_dropped_tensors();
  const c10::Device device = requests.front().sample().device();
  const auto enqueue = [&] {
    void *stream = gpu::handle(current_stream(device));
    Tensors result;
    for (const Request &request : requests) {
      const Call call(core, request);
      if (call.has_temporary()) check(tccl_cuda_order(core, stream));
      call.copy_in();
      check(tccl_cuda_call(core, call.get(), stream));
      call.output().copy_back();
      if (call.output().is_temporary()) check(tccl_cuda_order(core, stream));
      if (async && requests.size() == 1) result = result_on_gpu(request, call);
    }
    return async && requests.size() > 1 ? tensors_of(requests, &Request::output) : result;
  };
  if (!async) {
    enqueue();
    return {};  // as from NCCL: there is nothing to wait for
  }
  Tensors used = tensors_of(requests, &Request::input);
  for (const Request &request : requests) {
    const at::TensorList outputs = request.output.tensors;
    if (!request.is_in_place()) used.insert(used.end(), outputs.begin(), outputs.end());
  }
  used.push_back(factor_tensor(requests.front()));
  return c10::make_intrusive<StreamWork>(group_, side_stream(device), used, enqueue);
}

}  // namespace tccl

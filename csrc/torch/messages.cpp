// Sends and receives, alone and in batches.
#include <c10/core/DeviceGuard.h>

#include "backend.h"
#include "buffer.h"
#include "gpu.h"
#include "host_work.h"
#include "profile.h"

namespace tccl {
namespace {

using Message = Backend::Message;

const char *operation_of(const Message &message) { return message.send ? "send" : "recv"; }

// Returns the device that all the messages are on.
c10::Device validate_messages(const std::vector<Message> &messages, int size) {
  for (const Message &message : messages) {
    const char *operation = operation_of(message);
    validate_operand(operation, {.name = "tensor", .tensors = message.tensors}, !message.send,
                     size);
    const c10::Device device = message.tensors.front().device();
    const c10::Device first = messages.front().tensors.front().device();
    TORCH_CHECK_VALUE(device == first, "tccl ", operation, ": tensor is on device ", device,
                      ", expected ", first, " like the first of its batch");
    TORCH_CHECK_VALUE(message.peer || device.is_cpu(),
                      "tccl recv: src is missing, expected a rank for a CUDA tensor");
    if (message.peer) validate_rank(operation, message.send ? "dst" : "src", *message.peer, size);
  }
  return messages.front().tensors.front().device();
}

Tensors tensors_of(const std::vector<Message> &messages, bool sent) {
  Tensors all;
  for (const Message &message : messages) {
    if (message.send == sent) all.push_back(message.tensors.front());
  }
  return all;
}

// Messages in the core's terms, with their temporaries filled on the current stream.
struct Exchange {
  Exchange(const std::vector<Message> &messages, int *sender, const uint64_t *awaited) {
    for (const Message &message : messages) {
      const Buffer &buffer = (message.send ? sent : received).emplace_back(message.tensors);
      // A failed receive then copies back no stray bytes. On CUDA this also loads the kernel that
      // copies back: a lazy load behind the receive would block the host until the peer sends.
      buffer.copy_in();
      list.push_back({.send = message.send,
                      .peer = message.peer.value_or(TCCL_ANY_PEER),
                      .tag = message.tag,
                      .buffer = buffer.data(),
                      .bytes = message.tensors.front().nbytes(),
                      .sender = message.send ? nullptr : sender,
                      .awaited = awaited});
    }
  }

  std::vector<Buffer> sent;
  std::vector<Buffer> received;
  std::vector<tccl_message> list;
};

void forward_messages(c10d::Backend &other, std::vector<Message> &messages, bool batched,
                      std::vector<WorkPtr> &works) {
  const bool coalesce = batched && other.supportsCoalescing();
  if (coalesce) other.startCoalescing();
  for (auto &[tensors, send, peer, tag] : messages) {
    WorkPtr work;
    if (peer) {
      work = send ? other.send(tensors, *peer, tag) : other.recv(tensors, *peer, tag);
    } else {
      work = other.recvAnysource(tensors, tag);
    }
    if (!coalesce) works.push_back(std::move(work));
  }
  if (coalesce) works.push_back(other.endCoalescing());
}

}  // namespace

WorkPtr Backend::send(Tensors &tensors, int peer, int tag) {
  return post({.tensors = tensors, .send = true, .peer = peer, .tag = tag});
}

WorkPtr Backend::recv(Tensors &tensors, int peer, int tag) {
  return post({.tensors = tensors, .peer = peer, .tag = tag});
}

WorkPtr Backend::recvAnysource(Tensors &tensors, int tag) {
  return post({.tensors = tensors, .tag = tag});
}

// Only its own thread follows the pointer, or removes the batch.
Backend::Batch *Backend::own_batch() {
  if (!any_batch_.load(std::memory_order_relaxed)) return nullptr;
  group_->require_own();
  const std::scoped_lock lock(mutex_);
  const auto found = batches_.find(process::thread_number());
  return found == batches_.end() ? nullptr : &found->second;
}

Backend::Batch Backend::take_own_batch() {
  group_->require_own();
  const std::scoped_lock lock(mutex_);
  auto taken = batches_.extract(process::thread_number());
  any_batch_ = !batches_.empty();
  return taken ? std::move(taken.mapped()) : Batch();
}

// A batch's messages are checked at its end. An exception before that would leave torch in its
// coalescing state, where it silently skips later collectives.
WorkPtr Backend::post(Message message) {
  Batch *batch = own_batch();
  if (batch == nullptr) return exchange({std::move(message)}, /*batched=*/false);
  for (at::Tensor &tensor : message.tensors) {
    if (tensor.defined()) tensor = tensor.tensor_data();  // the caller may give it other data
  }
  batch->messages.push_back(std::move(message));
  return {};
}

void Backend::startCoalescing() {
  take_own_batch();  // one that an exception has left open
  const std::scoped_lock lock(mutex_);
  batches_.emplace(process::thread_number(), Batch());
  any_batch_ = true;
}

WorkPtr Backend::endCoalescing() {
  Batch batch = take_own_batch();
  if (!batch.messages.empty()) {
    batch.works.push_back(exchange(batch.messages, /*batched=*/true));
    batch.device = batch.messages.front().tensors.front().device();
  }
  return join(std::move(batch.works), batch.device);
}

WorkPtr Backend::exchange(std::vector<Message> messages, bool batched) {
  const c10::Device device = validate_messages(messages, size_);
  const c10::DeviceGuard on_device(device);
  const Group::Core core = group_->core();
  std::vector<Message> own;
  std::vector<Message> handed_on;
  for (Message &message : messages) {
    const bool served = serves(core.get(), device, message.peer);
    if (!served)
      validate_for_delegate(operation_of(message), {.name = "tensor", .tensors = message.tensors});
    (served ? own : handed_on).push_back(std::move(message));
  }
  const auto describe = [&] {
    return Profile{.name = batched ? "batch_isend_irecv" : operation_of(own.front()),
                   .inputs = tensors_of(own, /*sent=*/true),
                   .outputs = tensors_of(own, /*sent=*/false),
                   .is_message = true};
  };
  const auto run = [&] {
    return device.is_cuda() ? exchange_on_gpu(core.get(), own, batched)
                            : exchange_on_host(core.get(), own);
  };
  std::vector<WorkPtr> works;
  if (!own.empty()) works.push_back(profiled(*this, describe, run));
  if (!handed_on.empty()) {
    if (device.is_cuda()) any_nccl_message_ = true;
    forward_messages(*delegate(device), handed_on, batched, works);
  }
  return join(std::move(works), device);
}

WorkPtr Backend::exchange_on_host(tccl_group *core, const std::vector<Message> &messages) {
  auto work = c10::make_intrusive<HostWork>(group_, 1, tensors_of(messages, /*sent=*/false));
  Exchange all(messages, messages.size() == 1 ? work->sender() : nullptr, work->awaited());
  work->start({.read = std::move(all.sent), .written = std::move(all.received)},
              [&](const tccl_completion *completion) {
                return tccl_host_exchange(core, all.list.data(), all.list.size(), completion);
              });
  return work;
}

WorkPtr Backend::exchange_on_gpu(tccl_group *core, const std::vector<Message> &messages,
                                 bool batched) {
  release_dropped_tensors();
  const Message &first = messages.front();
  // As under NCCL, a batch keeps its place among the collectives.
  const int lane = batched ? SideStreams::kCollectives
                           : SideStreams::lane_of(first.peer.value_or(0), first.send);
  const c10::Stream side = side_streams_.get(first.tensors.front().device(), lane);
  Tensors used;
  for (const Message &message : messages) {
    used.push_back(message.tensors.front());
    // Pipelines release a sent tensor's storage at once, which holding it cannot prevent.
    gpu::record_stream(used.back().storage(), side);
  }
  const auto enqueue = [&] {
    if (batched) check(tccl_cuda_order(core, gpu::handle(side)));
    const Exchange all(messages, nullptr, nullptr);
    check(tccl_cuda_exchange(core, all.list.data(), all.list.size(), gpu::handle(side)));
    for (const Buffer &buffer : all.received) buffer.copy_back();
    if (batched) check(tccl_cuda_order(core, gpu::handle(side)));
    return batched ? tensors_of(messages, /*sent=*/false) : used;
  };
  return c10::make_intrusive<StreamWork>(group_, side, used, enqueue);
}

}  // namespace tccl

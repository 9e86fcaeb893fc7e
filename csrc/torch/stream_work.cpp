#include "csrc/torch/stream_work.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/stack.h>
#include <c10/core/StreamGuard.h>

#include <list>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "csrc/torch/interpreter.h"

namespace tccl {
namespace {

struct DroppedWork {
  StreamWork::EndEvent end;
  Storages held;
};

struct DroppedWorks {
  std::atomic<bool> any = false;
  std::mutex mutex;
  std::map<c10::StreamId, std::list<DroppedWork>> by_stream;
};

DroppedWorks &dropped_works() {
  static auto *const dropped = new DroppedWorks;  // CUDA is gone when static destructors run
  return *dropped;
}

void keep_until(StreamWork::EndEvent end, Storages held) {
  DroppedWorks &dropped = dropped_works();
  const std::scoped_lock lock(dropped.mutex);
  auto &works = dropped.by_stream[end.stream.id()];
  works.push_back({.end = std::move(end), .held = std::move(held)});
  dropped.any = true;
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

void hold(at::TensorList tensors, Storages &held) {
  for (const at::Tensor &tensor : tensors) {
    if (!tensor.defined() || !tensor.is_cuda()) continue;
    const c10::StorageImpl *last = held.empty() ? nullptr : held.back().unsafeGetStorageImpl();
    if (tensor.storage().unsafeGetStorageImpl() != last) held.push_back(tensor.storage());
  }
}

Tensors stacked(const Tensors &tensors) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return {at::stack(tensors)};
}

void release_dropped_tensors() {
  DroppedWorks &dropped = dropped_works();
  if (!dropped.any.load(std::memory_order_relaxed)) return;
  std::list<DroppedWork> ended;  // freed after the lock, since that may take the GIL
  const std::scoped_lock lock(dropped.mutex);
  bool any_left = false;
  for (auto &[stream, works] : dropped.by_stream) {
    while (!works.empty() && works.front().end.has_happened()) {
      ended.splice(ended.end(), works, works.begin());
    }
    any_left = any_left || !works.empty();
  }
  dropped.any = any_left;
}

SideStreams::SideStreams(const Group &group)
    : high_priority_(tccl_group_option(group.core().get(), "high_priority") == 1),
      timed_(c10d::getCvarBool({"TORCH_NCCL_ENABLE_TIMING"}, false)) {}

std::shared_ptr<SideStream> SideStreams::get(c10::Device device, int key) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<SideStream> &side = by_key_[key];
  if (!side) side = std::make_shared<SideStream>(device, high_priority_);
  lock.unlock();
  if (timed_) side->timed = true;
  const std::scoped_lock side_lock(side->mutex);
  if (side->last != nullptr) side->last->ensure_future();
  return side;
}

bool StreamWork::EndEvent::has_happened() const {
  return captured ? !gpu::is_capturing(stream) : gpu::has_happened(event);
}

StreamWork::StreamWork(std::shared_ptr<Group> group, std::shared_ptr<SideStream> side,
                       Storages held, c10::function_ref<Tensors()> enqueue)
    : group_(std::move(group)),
      side_(std::move(side)),
      end_{.stream = side_->stream},
      caller_(current_stream(side_->stream.device())),
      held_(std::move(held)) {
  end_.captured = gpu::is_capturing(caller_);
  if (end_.captured) forked_from_ = gpu::capture_frontier(caller_);
  if (side_->timed && !end_.captured) {
    start_.emplace(c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
    end_.event = c10::Event(c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
  }
  end_.event.record(caller_);
  end_.event.block(side_->stream);
  if (start_) start_->record(side_->stream);
  const c10::StreamGuard on_side(side_->stream);
  try {
    outputs_ = enqueue();
  } catch (const std::exception &) {
    // Nobody will wait for what was enqueued, and a capture needs its side streams rejoined.
    end_.event.record(side_->stream);
    end_.event.block(caller_);
    throw;
  }
  end_.event.record(side_->stream);
  if (outputs_.size() == 1) hold(outputs_, held_);  // which may be new
  const std::scoped_lock lock(side_->mutex);
  if (end_.captured) ensure_future();  // its event must be in the same capture
  if (side_->last != nullptr) side_->last->ensure_future();  // another thread's may be new
  side_->last = this;
}

StreamWork::~StreamWork() {
  if (group_->is_inherited()) return;
  std::unique_lock lock(side_->mutex);
  if (side_->last == this) side_->last = nullptr;
  lock.unlock();
  if (!held_.empty()) keep_until(std::move(end_), std::move(held_));
}

// A future records an event of its own, and few callers want one. So it is made when asked for, or
// before anything else follows this work on its stream. The caller holds that stream's mutex.
void StreamWork::ensure_future() {
  if (future_) return;
  const c10::StreamGuard on_side(side_->stream);
  FuturePtr future = make_future(side_->stream.device());
  future->markCompleted(outputs_);
  future_ = std::move(future);
}

FuturePtr StreamWork::getFuture() {
  group_->require_own();
  const std::scoped_lock lock(side_->mutex);
  ensure_future();
  if (!std::exchange(stacks_, false)) return future_;
  const auto stack = [](c10::ivalue::Future &gathered) -> c10::IValue {
    return stacked(gathered.value().toTensorVector());
  };
  future_ = future_->then(stack, future_->elementType());
  outputs_ = future_->value().toTensorVector();
  stacked_ = true;
  return future_;
}

Tensors StreamWork::result() {
  if (stacks_ || stacked_) getFuture()->wait();
  return outputs_;
}

FuturePtr StreamWork::getFutureResult() {
  group_->require_own();
  return future_result(*this, [this] { return exception(); });
}

float StreamWork::getDuration() const {
  group_->require_own();
  TORCH_CHECK(start_.has_value(), "tccl: only an operation outside of graphs, and after ",
              "TORCH_NCCL_ENABLE_TIMING=1 or _enable_collectives_timing(), has a duration");
  TORCH_CHECK(end_.has_happened(), "tccl: only an operation that has ended has a duration");
  return static_cast<float>(start_->elapsedTime(end_.event));
}

bool StreamWork::isCompleted() {
  group_->require_own();
  return end_.has_happened();
}

// The work already follows the nodes that it forked from. Were they kept, each of a run of calls
// would get an edge from all before it, and the graph would replay at half the speed.
void StreamWork::rejoin(c10::Stream caller) {
  if (!forked_from_.empty() && gpu::is_capturing(caller) &&
      forked_from_ == gpu::capture_frontier(caller)) {
    gpu::clear_capture_frontier(caller);
  }
  end_.event.block(caller);
}

void StreamWork::synchronize() {
  group_->require_own();
  // An event cannot be waited for across the start or the end of a capture.
  const c10::Stream caller = current_stream(end_.stream.device());
  const bool near_capture = end_.captured || gpu::is_capturing(caller);
  if (!near_capture || !end_.has_happened()) rejoin(caller);
  if (stacked_ && !near_capture) future_->wait();
  forget(*this);
  std::unique_lock lock(mutex_);
  Storages held = std::exchange(held_, {});
  lock.unlock();
  // Only this stream has waited. Memory of its own can be reused at once, which keeps peak memory
  // independent of timing; any other must wait for the stream.
  const auto recorded = [&](const auto &memory) { return gpu::try_record_stream(memory, caller); };
  held.erase(std::ranges::remove_if(held, recorded).begin(), held.end());
  if (held.empty() || caller == caller_) return;
  EndEvent waited = {.stream = caller, .captured = gpu::is_capturing(caller)};
  waited.event.record(caller);
  keep_until(std::move(waited), std::move(held));
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  if (timeout != kNoTimeout && !end_.captured) {
    const bool ended = interpreter::wait_until([&] { return isCompleted(); }, timeout);
    group_->throw_if_failed();
    if (!ended) throw_wait_timeout(timeout);
  }
  synchronize();
  return true;
}

}  // namespace tccl

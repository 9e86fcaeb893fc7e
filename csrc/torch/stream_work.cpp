#include "stream_work.h"

#include <c10/core/StreamGuard.h>

#include <list>
#include <thread>

#include "gpu.h"
#include "interpreter.h"

namespace tccl {
namespace {

constexpr std::chrono::microseconds kPollInterval{20};

struct DroppedWork {
  StreamWork::Ending ending;
  std::vector<c10::Storage> held;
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

void keep_until(StreamWork::Ending ending, std::vector<c10::Storage> held) {
  DroppedWorks &dropped = dropped_works();
  const std::scoped_lock lock(dropped.mutex);
  auto &works = dropped.by_stream[ending.stream.id()];
  works.push_back({.ending = std::move(ending), .held = std::move(held)});
  dropped.any = true;
}

void hold(const Tensors &tensors, std::vector<c10::Storage> &held) {
  for (const at::Tensor &tensor : tensors) {
    if (tensor.defined() && tensor.is_cuda()) held.push_back(tensor.storage());
  }
}

bool true_or_sleep(bool condition) {
  if (!condition) std::this_thread::sleep_for(kPollInterval);
  return condition;
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

void release_dropped_tensors() {
  DroppedWorks &dropped = dropped_works();
  if (!dropped.any.load(std::memory_order_relaxed)) return;
  std::list<DroppedWork> ended;  // freed after the lock, since that may take the GIL
  const std::scoped_lock lock(dropped.mutex);
  bool any_left = false;
  for (auto &[stream, works] : dropped.by_stream) {
    while (!works.empty() && works.front().ending.has_come()) {
      ended.splice(ended.end(), works, works.begin());
    }
    any_left = any_left || !works.empty();
  }
  dropped.any = any_left;
}

SideStreams::~SideStreams() {
  for (const auto &[lane, stream] : by_lane_) gpu::give_back(stream, high_priority_);
}

c10::Stream SideStreams::get(c10::Device device, int lane) {
  const std::scoped_lock lock(mutex_);
  if (!by_lane_.contains(lane)) by_lane_.emplace(lane, gpu::borrow_stream(device, high_priority_));
  return by_lane_.at(lane);
}

bool StreamWork::Ending::has_come() const {
  return captured ? !gpu::is_capturing(stream) : gpu::has_happened(event);
}

StreamWork::StreamWork(std::shared_ptr<Group> group, c10::Stream side, const Tensors &used,
                       c10::function_ref<Tensors()> enqueue)
    : group_(std::move(group)),
      ending_{.stream = side},
      caller_(current_stream(side.device())),
      future_(make_future(side.device())) {
  const c10::Stream caller = caller_;
  held_.reserve(used.size() + 1);
  hold(used, held_);
  ending_.captured = gpu::is_capturing(caller);
  if (ending_.captured) forked_from_ = gpu::capture_frontier(caller);
  ending_.event.record(caller);
  ending_.event.block(side);
  const c10::StreamGuard on_side(side);
  try {
    outputs_ = enqueue();
  } catch (const std::exception &) {
    // Nobody will wait for what was enqueued, and a capture needs its side streams rejoined.
    ending_.event.record(side);
    ending_.event.block(caller);
    throw;
  }
  ending_.event.record(side);
  if (outputs_.size() == 1) hold(outputs_, held_);  // which may be a temporary
  future_->markCompleted(outputs_);
}

StreamWork::~StreamWork() {
  if (held_.empty() || group_->is_inherited()) return;
  keep_until(std::move(ending_), std::move(held_));
}

bool StreamWork::isCompleted() {
  group_->require_own();
  return ending_.has_come();
}

// The work already follows the nodes that it forked from. Were they kept, each of a run of calls
// would get an edge from all before it, and the graph would replay at half the speed.
void StreamWork::rejoin(c10::Stream caller) {
  if (!forked_from_.empty() && gpu::is_capturing(caller) &&
      forked_from_ == gpu::capture_frontier(caller)) {
    gpu::clear_capture_frontier(caller);
  }
  ending_.event.block(caller);
}

void StreamWork::synchronize() {
  group_->require_own();
  // An event cannot be waited for across the start or the end of a capture.
  const c10::Stream caller = current_stream(ending_.stream.device());
  const bool near_capture = ending_.captured || gpu::is_capturing(caller);
  if (!near_capture || !ending_.has_come()) rejoin(caller);
  forget(*this);
  std::unique_lock lock(mutex_);
  std::vector<c10::Storage> held = std::exchange(held_, {});
  lock.unlock();
  // Only this stream has waited. Memory of its own can be reused at once, which keeps peak memory
  // independent of timing; any other must wait for the stream.
  std::erase_if(held, [&](const auto &storage) { return gpu::try_record_stream(storage, caller); });
  if (held.empty() || caller == caller_) return;
  Ending waited = {.stream = caller, .captured = gpu::is_capturing(caller)};
  waited.event.record(caller);
  keep_until(std::move(waited), std::move(held));
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  if (timeout != kNoTimeout && !ending_.captured) {
    const bool ended =
        interpreter::wait_until([&] { return true_or_sleep(isCompleted()); }, timeout);
    group_->throw_if_failed();
    if (!ended) throw_wait_timeout(timeout);
  }
  synchronize();
  return true;
}

}  // namespace tccl

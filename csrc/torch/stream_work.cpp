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
  Tensors inputs;
  Tensors outputs;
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

bool true_or_sleep(bool condition) {
  if (!condition) std::this_thread::sleep_for(kPollInterval);
  return condition;
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

void wait_for_current_stream(const Group &group, c10::Device device) {
  c10::Event event(device.type());
  event.record(current_stream(device));
  const auto ended = [&] {
    group.throw_if_failed();
    return true_or_sleep(gpu::has_happened(event));
  };
  interpreter::wait_until(ended, kNoTimeout);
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

StreamWork::StreamWork(std::shared_ptr<Group> group, c10::Stream side, Tensors inputs,
                       Tensors outputs, c10::function_ref<void()> enqueue)
    : group_(std::move(group)),
      ending_{.stream = side},
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      future_(make_future(side.device())) {
  const c10::Stream caller = current_stream(side.device());
  ending_.captured = gpu::is_capturing(caller);
  if (ending_.captured) forked_from_ = gpu::capture_frontier(caller);
  ending_.event.record(caller);
  ending_.event.block(side);
  const c10::StreamGuard on_side(side);
  try {
    enqueue();
  } catch (const std::exception &) {
    // Nobody will wait for what was enqueued, and a capture needs its side streams rejoined.
    ending_.event.record(side);
    ending_.event.block(caller);
    throw;
  }
  ending_.event.record(side);
  future_->markCompleted(outputs_);
}

StreamWork::~StreamWork() {
  if (waited_) return;
  DroppedWorks &dropped = dropped_works();
  const std::scoped_lock lock(dropped.mutex);
  auto &works = dropped.by_stream[ending_.stream.id()];
  works.push_back(
      {.ending = std::move(ending_), .inputs = std::move(inputs_), .outputs = std::move(outputs_)});
  dropped.any = true;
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
  // An event cannot be waited for across the start or the end of a capture.
  const c10::Stream caller = current_stream(ending_.stream.device());
  const bool near_capture = ending_.captured || gpu::is_capturing(caller);
  if (!near_capture || !ending_.has_come()) rejoin(caller);
  forget(*this);
  Tensors released;
  const std::scoped_lock lock(mutex_);
  released.swap(inputs_);
  waited_ = true;
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  if (timeout != kNoTimeout && !ending_.captured) {
    const bool ended =
        interpreter::wait_until([&] { return true_or_sleep(ending_.has_come()); }, timeout);
    group_->throw_if_failed();
    if (!ended) throw_wait_timeout(timeout);
  }
  synchronize();
  return true;
}

}  // namespace tccl

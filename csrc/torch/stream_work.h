#pragma once

#include <c10/core/Event.h>

#include <map>

#include "csrc/torch/gpu.h"
#include "csrc/torch/group.h"
#include "csrc/torch/work.h"

namespace tccl {

c10::Stream current_stream(c10::Device device);

// Lets go of the memory of dropped Works whose kernels have ended since. Cheap if there are none.
void release_dropped_tensors();

using Storages = c10::SmallVector<c10::Storage, 2>;
// Adds the memory of those tensors that are on a GPU.
void hold(at::TensorList tensors, Storages &held);

// As a list of one.
Tensors stacked(const Tensors &tensors);

class StreamWork;

// A borrowed stream, which its group shares with the Works on it.
struct SideStream {
  SideStream(c10::Device device, bool high_priority)
      : stream(gpu::borrow_stream(device, high_priority)), high_priority(high_priority) {}
  ~SideStream() { gpu::give_back(stream, high_priority); }

  c10::Stream stream;
  bool high_priority;
  std::atomic<bool> timed = false;  // whether new Works can tell their duration
  std::mutex mutex;                 // for `last`, and the futures of all its Works
  StreamWork *last = nullptr;       // the only one that may have no future yet
};

// A group's side streams, by key. What waits for a peer on one holds up no other.
class SideStreams {
 public:
  static constexpr int kCollectives = -1;
  static int key_of(int peer, bool send) { return (2 * peer) + (send ? 1 : 0); }

  explicit SideStreams(const Group &group);

  void enable_timing() { timed_ = true; }

  // Call it anew before enqueueing anything on the stream.
  std::shared_ptr<SideStream> get(c10::Device device, int key);

 private:
  bool high_priority_;
  std::atomic<bool> timed_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<SideStream>> by_key_;
};

// The Work of operations on a side stream.
class StreamWork final : public c10d::Work {
 public:
  // Runs `enqueue` with `side` as the current stream, after the work so far on the caller's. It
  // returns the result. The memory of that and `held` is not reused before the kernels end.
  StreamWork(std::shared_ptr<Group> group, std::shared_ptr<SideStream> side, Storages held,
             c10::function_ref<Tensors()> enqueue);
  ~StreamWork() override;

  // Makes the result one tensor, which is copied from the outputs only if somebody asks for it.
  // Not for captured work, whose replays would not make that copy.
  void stack_result() { stacks_ = true; }

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return group_->failure(); }
  Tensors result() override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override { group_->abort(); }
  FuturePtr getFuture() override;
  FuturePtr getFutureResult() override;
  float getDuration() const override;

  struct EndEvent {
    c10::Stream stream;
    c10::Event event{c10::kCUDA};
    bool captured = false;

    // Captured operations count as ended with their capture; their event cannot be queried.
    bool has_happened() const;
  };

 private:
  friend SideStreams;

  void rejoin(c10::Stream caller);
  void ensure_future();

  std::shared_ptr<Group> group_;
  std::shared_ptr<SideStream> side_;
  std::optional<c10::Event> start_;  // if it is timed
  EndEvent end_;
  gpu::Nodes forked_from_;  // in a capture
  c10::Stream caller_;
  Storages held_;  // until the first wait
  Tensors outputs_;
  bool stacks_ = false;
  std::atomic<bool> stacked_ = false;  // on a stream that only the future knows
  FuturePtr future_;
};

}  // namespace tccl

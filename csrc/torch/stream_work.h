#pragma once

#include <c10/core/Event.h>

#include <map>

#include "gpu.h"
#include "group.h"
#include "work.h"

namespace tccl {

c10::Stream current_stream(c10::Device device);

// Lets go of the memory of dropped Works whose kernels have ended since. Cheap if there are none.
void release_dropped_tensors();

// A group's side streams, by lane. What waits for a peer in one lane holds up no other.
class SideStreams {
 public:
  static constexpr int kCollectives = -1;
  static int lane_of(int peer, bool send) { return (2 * peer) + (send ? 1 : 0); }

  explicit SideStreams(bool high_priority) : high_priority_(high_priority) {}
  SideStreams(const SideStreams &) = delete;
  SideStreams &operator=(const SideStreams &) = delete;
  ~SideStreams();

  c10::Stream get(c10::Device device, int lane);

 private:
  bool high_priority_;
  std::mutex mutex_;
  std::map<int, c10::Stream> by_lane_;
};

// The Work of operations on a side stream.
class StreamWork final : public c10d::Work {
 public:
  // Runs `enqueue` with `side` as the current stream, after the work so far on the caller's. It
  // returns the result. The memory of that and of `used` is not reused before the kernels end.
  StreamWork(std::shared_ptr<Group> group, c10::Stream side, const Tensors &used,
             c10::function_ref<Tensors()> enqueue);
  StreamWork(const StreamWork &) = delete;
  StreamWork &operator=(const StreamWork &) = delete;
  ~StreamWork() override;

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return group_->failure(); }
  Tensors result() override { return outputs_; }
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override { group_->abort(); }
  FuturePtr getFuture() override { return future_; }

  struct Ending {
    c10::Stream stream;
    c10::Event event{c10::kCUDA};
    bool captured = false;

    // Captured operations count as ended with their capture; their event cannot be queried.
    bool has_come() const;
  };

 private:
  void rejoin(c10::Stream caller);

  std::shared_ptr<Group> group_;
  Ending ending_;
  gpu::Nodes forked_from_;  // in a capture
  c10::Stream caller_;
  std::vector<c10::Storage> held_;  // until the first wait
  Tensors outputs_;
  FuturePtr future_;
};

}  // namespace tccl

#pragma once

#include "buffer.h"
#include "group.h"
#include "work.h"

namespace tccl {

// The Work of operations on host memory. It ends when `operations` of them have.
class HostWork final : public c10d::Work {
 public:
  using Post = c10::function_ref<tccl_status(const tccl_completion *)>;

  HostWork(std::shared_ptr<Group> group, size_t operations, Tensors outputs);

  // What lives until an operation ends. The `written` buffers are then copied back.
  struct Held {
    std::vector<Buffer> read;
    std::vector<Buffer> written;
    std::shared_ptr<void> other;
  };

  void start(Held held, Post post);
  // Where a receive notes its sender.
  int *sender() { return &sender_; }
  // Nonzero once somebody waits for this work or its future.
  const uint64_t *awaited() const { return &awaited_; }

  bool isCompleted() override;
  int sourceRank() const override;
  Tensors result() override { return outputs_; }
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override { group_->abort(); }
  FuturePtr getFuture() override;

 private:
  struct Operation;

  static void on_done(void *context, const char *error) noexcept;
  // Returns the future that is now due, if any.
  FuturePtr end_one(std::exception_ptr error);
  void start_timeout();
  void complete(c10::ivalue::Future &future);
  std::exception_ptr collect_error();

  std::shared_ptr<Group> group_;
  size_t unfinished_;
  Tensors outputs_;
  FuturePtr future_;
  int sender_ = TCCL_ANY_PEER;
  uint64_t awaited_ = 0;
  bool error_known_ = false;
};

}  // namespace tccl

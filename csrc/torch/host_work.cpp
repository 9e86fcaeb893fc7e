#include "host_work.h"

#include "callbacks.h"
#include "interpreter.h"

namespace tccl {
namespace {

constexpr std::chrono::milliseconds kWaitSlice{5};

}  // namespace

struct HostWork::Operation {
  c10::intrusive_ptr<HostWork> work;
  Held held;
  FuturePtr due;
};

HostWork::HostWork(std::shared_ptr<Group> group, size_t operations, Tensors outputs)
    : group_(std::move(group)), unfinished_(operations), outputs_(std::move(outputs)) {
  completed_ = operations == 0;
}

void HostWork::start(Held held, Post post) {
  callbacks::start();
  auto *operation = new Operation{.work = c10::intrusive_ptr<HostWork>::reclaim_copy(this),
                                  .held = std::move(held)};
  const tccl_completion completion = {.context = operation, .done = on_done};
  const tccl_status status = post(&completion);
  if (status != TCCL_OK) delete operation;
  check(status);
}

void HostWork::on_done(void *context, const char *error) noexcept {
  auto *operation = static_cast<Operation *>(context);
  std::exception_ptr failure;
  try {
    for (const Buffer &buffer : operation->held.written)
      buffer.copy_back();  // a failure's NaNs too
    if (error != nullptr) std::rethrow_exception(backend_error(error));
  } catch (const std::exception &) {
    failure = std::current_exception();
  }
  operation->due = operation->work->end_one(failure);
  callbacks::run([operation](const std::exception_ptr &stuck) {
    const std::unique_ptr<Operation> ended(operation);
    if (ended->due) stuck ? ended->due->setError(stuck) : ended->work->complete(*ended->due);
  });
}

void HostWork::start_timeout() {
  group_->require_own();
  std::atomic_ref(awaited_).store(1, std::memory_order_relaxed);
}

FuturePtr HostWork::end_one(std::exception_ptr error) {
  const std::scoped_lock lock(mutex_);
  if (!exception_) exception_ = std::move(error);
  if (--unfinished_ > 0) return {};
  completed_ = true;
  cv_.notify_all();
  return future_;
}

std::exception_ptr HostWork::collect_error() {
  std::unique_lock lock(mutex_);
  std::exception_ptr error = exception_;
  error_known_ = true;
  lock.unlock();
  if (error) std::ignore = group_->failure();
  return error;
}

void HostWork::complete(c10::ivalue::Future &future) {
  if (const std::exception_ptr error = collect_error()) {
    future.setError(error);
  } else {
    future.markCompleted(outputs_);
  }
}

bool HostWork::isCompleted() {
  group_->require_own();
  const std::scoped_lock lock(mutex_);
  if (completed_ && exception_ && !std::exchange(error_known_, true)) group_->expect_collection();
  return completed_ && (!future_ || future_->completed());
}

int HostWork::sourceRank() const {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(completed_ && sender_ != TCCL_ANY_PEER,
              "tccl: only a receive that has ended has a source rank");
  return sender_;
}

bool HostWork::wait(std::chrono::milliseconds timeout) {
  start_timeout();
  FuturePtr future;
  const auto ended = [&] {
    std::unique_lock lock(mutex_);
    const bool completed = cv_.wait_for(lock, kWaitSlice, [&] { return completed_; });
    future = future_;
    return completed;
  };
  if (!interpreter::wait_until(ended, timeout)) throw_wait_timeout(timeout);
  if (future) future->wait();
  forget(*this);
  if (const std::exception_ptr error = collect_error()) std::rethrow_exception(error);
  return true;
}

FuturePtr HostWork::getFuture() {
  start_timeout();
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  future_ = make_future(c10::kCPU);
  if (completed_) {
    lock.unlock();
    complete(*future_);
  }
  return future_;
}

}  // namespace tccl

// A backend's life: creation, opening its engines, splitting and its end.
#include "csrc/torch/backend.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "csrc/torch/gpu.h"
#include "csrc/torch/interpreter.h"

namespace tccl {

Backend::Backend(const StorePtr &store, int rank, int size, const tccl::Options &options)
    : c10d::Backend(rank, size),
      given_store_(store.get()),
      group_(Group::create(prefixed(c10::str("tccl/", size), store), rank, size, options)),
      delegate_(*this, prefixed(c10::str("tccl/", size, "/", tccl_group_id(core().get())), store)),
      side_streams_(*group_),
      options_(options.copy()) {
  init();
  // Making gloo takes all ranks, and its first use may be a message between two of them.
  if (!serves(core().get(), c10::kCPU)) delegate_.connect_gloo();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if pybind11 itself is broken
Backend::~Backend() { close(); }

void Backend::close() {
  if (group_->is_inherited()) {
    delegate_.leak();
    return;
  }
  interpreter::without_gil([&] {
    group_->close();
    delegate_.close();
  });
  interpreter::take_interrupt();  // it has ended the wait, and there is no caller to raise it in
}

void Backend::shutdown() {
  group_->require_own();
  group_->close();
  delegate_.shutdown();
  release_dropped_tensors();
  group_->throw_if_uncollected();
}

void Backend::abort() {
  group_->abort();
  delegate_.abort();
}

c10d::ErrorType Backend::getError() {
  return group_->failure() ? c10d::ErrorType::COMM_ERROR : delegate_.error();
}

bool Backend::serves(tccl_group *core, c10::Device device, std::optional<int> peer) {
  const int index = device.is_cuda() ? device.index() : TCCL_HOST;
  void *stream = nullptr;
  if (device.is_cuda()) {
    gpu::watch_allocator();
    stream = gpu::handle(current_stream(device));
  }
  const bool handed_on = delegate_.takes(peer ? tccl_group_connect(core, *peer, index, stream)
                                              : tccl_group_open(core, index, stream));
  if (device.is_cuda()) gpu_in_use_.store(device.index(), std::memory_order_relaxed);
  return !handed_on;
}

c10::Stream Backend::side_stream(c10::Device device) {
  group_->require_own();
  return side_streams_.get(device, SideStreams::kCollectives)->stream;
}

// A handed-on group leaves NCCL to connect at its first use: many are only ever split.
void Backend::eagerConnectSingleDevice(at::Device device) {
  if (!device.is_cuda()) return;
  const c10::DeviceGuard on_device(device);
  serves(core().get(), on_device.current_device());
  const std::scoped_lock lock(mutex_);
  eager_device_ = on_device.current_device();
}

BackendPtr Backend::split(const StorePtr &store, const std::vector<int> &ranks,
                          const c10::intrusive_ptr<c10d::Backend::Options> &opts) {
  group_->require_own();
  for (const int rank : ranks) validate_rank("split_group", "one of split_ranks", rank, size_);
  const auto member = std::ranges::find(ranks, rank_);
  if (member == ranks.end()) return {};

  std::unique_lock lock(mutex_);
  BackendPtr child = last_child_.lock();
  const std::optional<c10::Device> device = eager_device_;
  const OptionsPtr parent = options_->copy();
  lock.unlock();
  // Before 2.14, torch asks for the same child once for each kind of device.
  if (child && static_cast<Backend &>(*child).given_store_ == store.get()) return child;

  const auto child_options = interpreter::translate(opts);
  child_options->timeout = opts->timeout;
  child_options->group_name = opts->group_name;
  child_options->job = parent->job;
  std::vector<uint64_t> &job_ranks = child_options->global_ranks_in_group;
  job_ranks.clear();
  for (const int rank : ranks) job_ranks.push_back(parent->global_ranks_in_group.at(rank));
  child = c10::make_intrusive<Backend>(store, static_cast<int>(member - ranks.begin()),
                                       static_cast<int>(ranks.size()), *child_options);
  if (device) child->eagerConnectSingleDevice(*device);
  lock.lock();
  last_child_ = child;
  return child;
}

// A copy, because torch writes a child's name and timeout into what it gets.
OptionsPtr Backend::options() const {
  const std::scoped_lock lock(mutex_);
  return options_->copy();
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  check(tccl_group_set_timeout(core().get(), timeout.count()));
  delegate_.set_timeout(timeout);
  const std::scoped_lock lock(mutex_);
  options_->timeout = timeout;
}

void Backend::set_suspended(bool suspended) {
  const Group::Core core = group_->core();
  delegate_.takes((suspended ? tccl_group_suspend : tccl_group_resume)(core.get()));
  delegate_.set_suspended(suspended);
}

#if TCCL_TORCH_SINCE(2, 12)
std::unordered_map<std::string, uint64_t> Backend::getMemoryStats() {
  if (const BackendPtr nccl = delegate_.connected_nccl()) return nccl->getMemoryStats();
  const std::string prefix = "memory.";
  std::unordered_map<std::string, uint64_t> stats;
  for (const auto &[name, value] : counters_of(core().get())) {
    if (name.starts_with(prefix)) stats.emplace(name.substr(prefix.size()), value);
  }
  return stats;
}
#endif

}  // namespace tccl

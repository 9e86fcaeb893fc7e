// A backend's life: creation, delegates, splitting, statistics and its end.
#include "backend.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "gpu.h"
#include "interpreter.h"

namespace tccl {

Backend::Backend(const StorePtr &store, int rank, int size, const tccl::Options &options)
    : c10d::Backend(rank, size),
      store_(prefixed(c10::str("tccl/", size), store)),
      given_store_(store.get()),
      group_(Group::create(store_, rank, size, options)),
      side_streams_(tccl_group_option(group_->core().get(), "high_priority") == 1),
      options_(options.copy()) {
  init();
  // Making gloo takes all ranks, and its first use may be a message between two of them.
  if (!serves(group_->core().get(), c10::kCPU)) delegate(c10::kCPU);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if pybind11 itself is broken
Backend::~Backend() { close(); }

// Stands in for the destructor while the parent's weak reference lives.
void Backend::release_resources() { close(); }

void Backend::close() {
  if (group_->is_inherited()) {  // their destructors would stop what the parent still uses
    for (auto &[use, backend] : delegates_) std::ignore = backend.release();
    std::ignore = store_.release();
    return;
  }
  interpreter::without_gil([&] {
    group_->close();
    delegates_.clear();
    store_.reset();
  });
  interpreter::take_interrupt();  // it has ended the wait, and there is no caller to raise it in
}

void Backend::shutdown() {
  group_->require_own();
  group_->close();
  for (const BackendPtr &backend : delegates()) backend->shutdown();
  release_dropped_tensors();
  group_->throw_if_uncollected();
}

void Backend::abort() {
  group_->abort();
  for (const BackendPtr &backend : delegates()) backend->abort();
}

c10d::ErrorType Backend::getError() {
  if (group_->failure()) return c10d::ErrorType::COMM_ERROR;
  for (const BackendPtr &backend : delegates()) {
    if (backend->getBackendName() == "nccl") return backend->getError();
  }
  return c10d::ErrorType::SUCCESS;
}

bool Backend::serves(tccl_group *core, c10::Device device, std::optional<int> peer) {
  const int index = device.is_cuda() ? device.index() : TCCL_HOST;
  void *stream = nullptr;
  if (device.is_cuda()) {
    gpu::watch_allocator();
    stream = gpu::handle(current_stream(device));
  }
  const tccl_status status =
      peer ? tccl_group_connect(core, *peer, index, stream) : tccl_group_open(core, index, stream);
  if (status == TCCL_HANDED_ON) {
    const std::scoped_lock lock(mutex_);
    if (!handed_on_because_) handed_on_because_ = tccl_last_error();
  } else {
    check(status);
  }
  if (device.is_cuda()) gpu_in_use_.store(device.index(), std::memory_order_relaxed);
  return status == TCCL_OK;
}

BackendPtr Backend::delegate(const std::string &name) {
  const auto find = [&]() -> BackendPtr {
    const std::scoped_lock lock(mutex_);
    return delegates_.contains(name) ? delegates_.at(name) : BackendPtr();
  };
  if (BackendPtr found = find()) return found;
  const std::scoped_lock one_maker(making_delegate_);
  if (BackendPtr found = find()) return found;
  const StorePtr store = prefixed(c10::str(tccl_group_id(group_->core().get()), "/", name), store_);
  BackendPtr made = interpreter::make_delegate(name, store, rank_, size_, options());
  made->setGroupUid(options()->group_name);
  made->setGroupDesc(getGroupDesc());
  const std::scoped_lock lock(mutex_);
  delegates_.emplace(name, made);
  return made;
}

std::vector<BackendPtr> Backend::delegates() const {
  const std::scoped_lock lock(mutex_);
  std::vector<BackendPtr> all;
  all.reserve(delegates_.size());
  for (const auto &[use, backend] : delegates_) all.push_back(backend);
  return all;
}

// A handed-on group leaves NCCL to connect at its first use: many are only ever split.
void Backend::eagerConnectSingleDevice(at::Device device) {
  if (!device.is_cuda()) return;
  const c10::DeviceGuard on_device(device);
  serves(group_->core().get(), on_device.current_device());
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
  const std::vector<uint64_t> job_ranks = options_->global_ranks_in_group;
  const uint64_t job = options_->job;
  lock.unlock();
  // Before 2.14, torch asks for the same child once for each kind of device.
  if (child && static_cast<Backend &>(*child).given_store_ == store.get()) return child;

  const auto child_options = interpreter::translate(opts);
  child_options->timeout = opts->timeout;
  child_options->group_name = opts->group_name;
  child_options->job = job;
  child_options->global_ranks_in_group.clear();
  for (const int rank : ranks) child_options->global_ranks_in_group.push_back(job_ranks.at(rank));
  child = c10::make_intrusive<Backend>(store, static_cast<int>(member - ranks.begin()),
                                       static_cast<int>(ranks.size()), *child_options);
  if (device) child->eagerConnectSingleDevice(*device);
  lock.lock();
  last_child_ = child;
  return child;
}

// A copy, because torch writes a child's name and timeout into what it gets.
c10::intrusive_ptr<tccl::Options> Backend::options() const {
  const std::scoped_lock lock(mutex_);
  return options_->copy();
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() { return options(); }

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  check(tccl_group_set_timeout(group_->core().get(), timeout.count()));
  for (const BackendPtr &backend : delegates()) backend->setTimeout(timeout);
  const std::scoped_lock lock(mutex_);
  options_->timeout = timeout;
}

void Backend::set_suspended(bool suspended) {
  const Group::Core core = group_->core();
  const tccl_status status = (suspended ? tccl_group_suspend : tccl_group_resume)(core.get());
  if (status != TCCL_HANDED_ON) check(status);
#if TCCL_TORCH_SINCE(2, 12)
  if (!nccl_ran_collective_) return;
  const BackendPtr nccl = delegate(c10::kCUDA);
  suspended ? nccl->suspend() : nccl->resume();
  nccl_suspended_ = suspended;
#endif
}

#if TCCL_TORCH_SINCE(2, 12)
std::unordered_map<std::string, uint64_t> Backend::getMemoryStats() {
  if (nccl_ran_collective_) return delegate(c10::kCUDA)->getMemoryStats();
  const std::string prefix = "memory.";
  std::unordered_map<std::string, uint64_t> stats;
  for (const auto &[name, value] : counters()) {
    if (name.starts_with(prefix)) stats.emplace(name.substr(prefix.size()), value);
  }
  return stats;
}
#endif

std::map<std::string, uint64_t> Backend::counters() const {
  return counters_of(group_->core().get());
}

std::vector<std::string> Backend::history() const {
  std::vector<std::string> all;
  tccl_group_history(group_->core().get(), &all, [](void *context, const char *description) {
    static_cast<decltype(all) *>(context)->emplace_back(description);
  });
  return all;
}

std::optional<std::string> Backend::handed_on_because() const {
  const std::scoped_lock lock(mutex_);
  return handed_on_because_;
}

}  // namespace tccl

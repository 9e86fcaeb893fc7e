// A barrier waits for this rank's work on the GPU, as NCCL's does, and then for the other ranks.
#include <c10/core/DeviceGuard.h>

#include <deque>
#include <thread>

#include "backend.h"
#include "gpu.h"
#include "host_work.h"
#include "interpreter.h"
#include "profile.h"

namespace tccl {

struct Backend::GpuWork {
  c10::Device device;
  std::deque<c10::Event> events;

  void add(c10::Stream stream) { events.emplace_back(c10::kCUDA).record(stream); }

  // A broken context has ended its work too, and the next CUDA call says so.
  static bool has_ended(void *self) noexcept {
    try {
      return std::ranges::all_of(static_cast<GpuWork *>(self)->events, gpu::has_happened);
    } catch (const std::exception &) {
      return true;
    }
  }
};

std::shared_ptr<Backend::GpuWork> Backend::gpu_work_so_far(tccl_group *core,
                                                           const c10d::BarrierOptions &opts) {
  std::optional<c10::DeviceIndex> index;
  if (!opts.device_ids.empty()) index = static_cast<c10::DeviceIndex>(opts.device_ids.front());
  if (gpu_in_use_ != TCCL_HOST) index = gpu_in_use_;
  const std::optional<c10::Device> device = gpu::device_in_use(index);
  if (!device) return nullptr;
  const c10::DeviceGuard on_device(*device);
  TORCH_CHECK_VALUE(!gpu::is_capturing(),
                    "tccl barrier: it blocks the host, so a CUDA graph cannot capture it");
  auto work = std::make_shared<GpuWork>(GpuWork{.device = *device});
  work->add(current_stream(*device));
  if (tccl_group_device(core) != TCCL_HOST) {
    check(tccl_cuda_order(core, gpu::handle(side_stream(*device))));
    work->add(side_stream(*device));
  }
  return work;
}

WorkPtr Backend::own_barrier(tccl_group *core, const std::shared_ptr<GpuWork> &first,
                             const c10d::BarrierOptions &opts) {
  const tccl_condition condition = {.context = first.get(), .holds = GpuWork::has_ended};
  const auto post = [&](const tccl_completion *completion) {
    return tccl_host_barrier(core, first ? &condition : nullptr, completion);
  };
  const bool posted = opts.asyncOp || opts.timeout != c10d::kUnsetTimeout;
  auto work = c10::make_intrusive<HostWork>(group_, posted ? 1 : 0, Tensors());
  posted ? work->start({.other = first}, post) : check(post(nullptr));
  if (opts.asyncOp) return work;
  if (posted) work->wait(opts.timeout);
  release_dropped_tensors();
  if (!gpu::is_capturing() && !any_nccl_message_) tccl_memory_trim_if_idle();
  return work;
}

// Those that have ended are freed after the lock, since that may take the GIL.
void Backend::note_gloo_work(const WorkPtr &work) {
  decltype(gloo_works_) ended;
  const std::scoped_lock lock(mutex_);
  while (!gloo_works_.empty() && gloo_works_.front().second->isCompleted()) {
    ended.splice(ended.end(), gloo_works_, gloo_works_.begin());
  }
  if (work) gloo_works_.emplace_back(process::thread_number(), work);
}

std::vector<WorkPtr> Backend::own_gloo_works() {
  std::vector<WorkPtr> works;
  const std::scoped_lock lock(mutex_);
  std::erase_if(gloo_works_, [&](const auto &entry) {
    if (entry.first == process::thread_number()) works.push_back(entry.second);
    return entry.first == process::thread_number();
  });
  return works;
}

WorkPtr Backend::barrier(const c10d::BarrierOptions &opts) {
  const Group::Core core = group_->core();
  const std::shared_ptr<GpuWork> first = gpu_work_so_far(core.get(), opts);
  ++sequence_;
  std::vector<WorkPtr> works;
  const bool by_nccl = first && nccl_ran_collective_ && !nccl_suspended_;
  if (by_nccl) {
    c10d::BarrierOptions on_gpu = opts;
    on_gpu.device_ids = {first->device.index()};
    works.push_back(delegate(first->device)->barrier(on_gpu));
  }
  if (serves(core.get(), c10::kCPU)) {
    works.push_back(profiled(
        *this, [] { return Profile{.name = "barrier"}; },
        [&] { return own_barrier(core.get(), first, opts); }));
    return join(std::move(works), c10::kCPU);
  }
  if (!by_nccl) {
    const auto ended = [&] {
      std::this_thread::yield();
      return !first || GpuWork::has_ended(first.get());
    };
    interpreter::wait_until(ended, kNoTimeout);
    works.push_back(delegate(std::string("barrier_gloo"))->barrier(opts));
  }
  // gloo's barrier would have waited for these, had it been in their order.
  for (WorkPtr &earlier : own_gloo_works()) works.push_back(std::move(earlier));
  return join(std::move(works), c10::kCPU);
}

}  // namespace tccl

#pragma once

#include <list>
#include <optional>
#include <span>
#include <unordered_map>

#include "group.h"
#include "options.h"
#include "request.h"
#include "stream_work.h"
#include "work.h"

namespace tccl {

using TensorLists = std::vector<Tensors>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// One object serves both the CPU and the CUDA tensors of a process group.
class Backend final : public c10d::Backend {
 public:
  Backend(const StorePtr &store, int rank, int size, const tccl::Options &options);
  Backend(const Backend &) = delete;
  Backend &operator=(const Backend &) = delete;
  ~Backend() override;

  // collectives.cpp
  WorkPtr allreduce(Tensors &tensors, const c10d::AllreduceOptions &opts) override;
  WorkPtr allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &opts) override;
  WorkPtr allreduce_coalesced(Tensors &tensors,
                              const c10d::AllreduceCoalescedOptions &opts) override;
  WorkPtr reduce(Tensors &tensors, const c10d::ReduceOptions &opts) override;
  WorkPtr broadcast(Tensors &tensors, const c10d::BroadcastOptions &opts) override;
  WorkPtr allgather(TensorLists &outputs, Tensors &inputs,
                    const c10d::AllgatherOptions &opts) override;
  WorkPtr _allgather_base(at::Tensor &output, at::Tensor &input,
                          const c10d::AllgatherOptions &opts) override;
  WorkPtr allgather_coalesced(TensorLists &outputs, Tensors &inputs,
                              const c10d::AllgatherOptions &opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                          const c10d::AllgatherOptions &opts) override;
  WorkPtr reduce_scatter(Tensors &outputs, TensorLists &inputs,
                         const c10d::ReduceScatterOptions &opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                               const c10d::ReduceScatterOptions &opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                          const c10d::ReduceScatterOptions &opts) override;
  WorkPtr gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &opts) override;
#if TCCL_TORCH_SINCE(2, 14)
  WorkPtr gather_single(at::Tensor &output, at::Tensor &input,
                        const c10d::GatherOptions &opts) override;
#endif
  WorkPtr scatter(Tensors &outputs, TensorLists &inputs, const c10d::ScatterOptions &opts) override;
  WorkPtr alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &opts) override;
  WorkPtr alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits,
                        std::vector<int64_t> &input_splits,
                        const c10d::AllToAllOptions &opts) override;

  // barrier.cpp
  WorkPtr barrier(const c10d::BarrierOptions &opts) override;

  // dispatch.cpp
  using Forward = c10::function_ref<WorkPtr(c10d::Backend &)>;  // to a delegate
  WorkPtr submit(Request request, bool async, Forward forward);

  // messages.cpp
  WorkPtr send(Tensors &tensors, int peer, int tag) override;
  WorkPtr recv(Tensors &tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors &tensors, int tag) override;
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // backend.cpp
  // NOLINTNEXTLINE(readability-const-return-type): the base class's signature
  const std::string getBackendName() const override { return "tccl"; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}  // all ranks count from 0
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void eagerConnectSingleDevice(at::Device device) override;
  bool supportsSplitting() const override { return true; }
  BackendPtr split(const StorePtr &store, const std::vector<int> &ranks,
                   const c10::intrusive_ptr<c10d::Backend::Options> &opts) override;
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;
  // NOLINTNEXTLINE(misc-override-with-different-visibility): intrusive_ptr calls it on this type
  void release_resources() override;
#if TCCL_TORCH_SINCE(2, 12)
  void suspend() override { set_suspended(true); }
  void resume() override { set_suspended(false); }
  std::unordered_map<std::string, uint64_t> getMemoryStats() override;
#endif

  c10::intrusive_ptr<tccl::Options> options() const;
  Group::Core core() const { return group_->core(); }
  // Readies the device's side, or its channel to `peer`. False if tccl hands it on.
  bool serves(tccl_group *core, c10::Device device, std::optional<int> peer = std::nullopt);
  c10::Stream side_stream(c10::Device device) {
    return side_streams_.get(device, SideStreams::kCollectives);
  }
  void set_suspended(bool suspended);
  std::map<std::string, uint64_t> counters() const;
  std::vector<std::string> history() const;
  std::optional<std::string> handed_on_because() const;

  struct Message {
    Tensors tensors;
    bool send = false;
    std::optional<int> peer;  // a receive may be from any
    int tag = 0;
  };

 private:
  // What a thread has made since its startCoalescing: messages wait for the end, and collectives
  // have started.
  struct Batch {
    std::vector<Message> messages;
    std::vector<WorkPtr> works;
    c10::Device device = c10::kCPU;
  };

  // dispatch.cpp
  WorkPtr submit(std::span<Request> requests, bool async, Forward forward);
  WorkPtr route(std::span<Request> requests, bool async, Forward forward);
  WorkPtr run_on_host(tccl_group *core, std::span<const Request> requests, bool async);
  WorkPtr run_on_gpu(tccl_group *core, std::span<const Request> requests, bool async);

  // barrier.cpp
  struct GpuWork;
  std::shared_ptr<GpuWork> gpu_work_so_far(tccl_group *core, const c10d::BarrierOptions &opts);
  WorkPtr own_barrier(tccl_group *core, const std::shared_ptr<GpuWork> &first,
                      const c10d::BarrierOptions &opts);
  void note_gloo_work(const WorkPtr &work);
  std::vector<WorkPtr> own_gloo_works();

  // messages.cpp
  Batch *own_batch();  // or null
  Batch take_own_batch();
  WorkPtr post(Message message);
  WorkPtr exchange(std::vector<Message> messages, bool batched);
  WorkPtr exchange_on_host(tccl_group *core, const std::vector<Message> &messages);
  WorkPtr exchange_on_gpu(tccl_group *core, const std::vector<Message> &messages, bool batched);

  // backend.cpp
  void close();
  BackendPtr delegate(const std::string &name);
  BackendPtr delegate(c10::Device device) { return delegate(device.is_cuda() ? "nccl" : "gloo"); }
  std::vector<BackendPtr> delegates() const;

  // tccl cannot see NCCL's messages end, so a barrier never again takes the GPU for idle.
  static inline std::atomic<bool> any_nccl_message_ = false;

  StorePtr store_;
  const c10d::Store *given_store_;  // kept alive by store_
  std::shared_ptr<Group> group_;
  SideStreams side_streams_;
  std::atomic<uint64_t> sequence_ = 0;
  std::atomic<c10::DeviceIndex> gpu_in_use_ = TCCL_HOST;
  std::atomic<bool> nccl_ran_collective_ = false;  // then it did on all ranks
  std::atomic<bool> nccl_suspended_ = false;
  std::atomic<bool> any_batch_ = false;

  std::mutex making_delegate_;
  mutable std::mutex mutex_;  // for the members below; never held while waiting
  c10::intrusive_ptr<tccl::Options> options_;
  std::map<uint64_t, Batch> batches_;  // by thread
  std::map<std::string, BackendPtr> delegates_;
  std::list<std::pair<uint64_t, WorkPtr>> gloo_works_;  // by thread
  std::optional<std::string> handed_on_because_;
  std::optional<c10::Device> eager_device_;
  c10::weak_intrusive_ptr<c10d::Backend> last_child_{BackendPtr()};
};

}  // namespace tccl

// All ranks in one process, for tccl.LocalGroup.
#include "csrc/torch/call.h"
#include "csrc/torch/gpu.h"
#include "csrc/torch/python/bindings.h"

namespace tccl {
namespace {

void order(c10::Stream first, c10::Stream second) {
  if (first == second) return;
  c10::Event event(c10::kCUDA);
  event.record(first);
  event.block(second);
}

class LocalGroup {
 public:
  LocalGroup(std::vector<c10::Device> devices, const Options &options)
      : devices_(std::move(devices)),
        group_(Group::create(devices_, options)),
        side_streams_(*group_) {
    if (devices_.front().is_cuda()) gpu::open_to_each_other(devices_);
  }

  // Each list has a tensor for every rank. A collective that works in place has no `inputs`.
  void run(const std::string &collective, const Tensors &outputs, const Tensors &inputs,
           const std::optional<c10d::ReduceOp> &op, int64_t root) {
    const Group::Core core = group_->core();
    group_->throw_if_failed();
    Calls calls;
    for (int rank = 0; rank < size(); ++rank) {
      const bool in_place = inputs.empty();
      const Operand output = {.name = in_place ? "a tensor" : "an output",
                              .tensors = outputs.at(rank)};
      Request request = {
          .collective = collective_named(collective),
          .input = in_place ? output : Operand{.name = "an input", .tensors = inputs.at(rank)},
          .output = output,
          .op = op ? &*op : nullptr,
          .root = root};
      validate(request, rank, outputs.front());
      calls.emplace_back(tccl_local_rank(group_->local(), rank), request, /*in_batch=*/false)
          .copy_in();
    }
    const auto views = views_of(calls);
    check(devices_.front().is_cuda() ? launch(views.data())
                                     : tccl_local_call(group_->local(), views.data(), nullptr));
    std::ranges::for_each(calls, &Call::copy_back);
  }

  std::map<std::string, uint64_t> counters(int rank) const {
    validate_rank("stats", "rank", rank, size());
    const Group::Core core = group_->core();
    return counters_of(tccl_local_rank(group_->local(), rank));
  }

  void close() {
    group_->require_own();
    group_->close();
    group_->throw_if_uncollected();
  }

 private:
  int size() const { return static_cast<int>(devices_.size()); }

  // The core takes some dtypes for each other, such as a complex one for its real one.
  void validate(Request &request, int rank, const at::Tensor &first) const {
    request.validate(rank, size());
    TORCH_CHECK_TYPE(request.sample().dtype() == first.dtype(), "tccl ", request.name(), ": rank ",
                     rank, " has dtype ", dtype_name(request.sample()), ", expected ",
                     dtype_name(first));
    TORCH_CHECK_VALUE(request.sample().device() == devices_[rank], "tccl ", request.name(),
                      ": the tensor of rank ", rank, " is on device ", request.sample().device(),
                      ", expected ", devices_[rank]);
    validate_reduction(request);
  }

  // Ranks wait for each other, so those that share a GPU cannot share its current stream. No stream
  // is rejoined before all ranks have been launched.
  tccl_status launch(const tccl_call *calls) {
    std::vector<c10::Stream> streams;
    std::vector<void *> handles;
    for (int rank = 0; rank < size(); ++rank) {
      const c10::Device device = devices_[rank];
      const bool shares = std::ranges::count(devices_, device) > 1;
      streams.push_back(shares ? side_streams_.get(device, rank)->stream : current_stream(device));
      handles.push_back(gpu::handle(streams.back()));
      order(current_stream(device), streams.back());
    }
    const tccl_status status = tccl_local_call(group_->local(), calls, handles.data());
    for (const c10::Stream stream : streams) order(stream, current_stream(stream.device()));
    return status;
  }

  std::vector<c10::Device> devices_;
  std::shared_ptr<Group> group_;
  SideStreams side_streams_;
};

}  // namespace

void bind_local_group(const py::module_ &module) {
  py::class_<LocalGroup>(module, "LocalGroup")
      .def(py::init([](std::vector<c10::Device> devices, const Options &options) {
        const py::gil_scoped_release release;
        return std::make_unique<LocalGroup>(std::move(devices), options);
      }))
      .def("run", &LocalGroup::run, WithoutGil())
      .def("counters", &LocalGroup::counters, WithoutGil())
      .def("close", &LocalGroup::close, WithoutGil());
}

}  // namespace tccl

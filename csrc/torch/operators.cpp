// The operators of tccl.ops. Their shapes for torch.compile are in tccl/ops.py.
#include <ATen/ops/empty.h>
#include <ATen/ops/rms_norm.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "csrc/torch/backend.h"
#include "csrc/torch/interpreter.h"

namespace tccl {
namespace {

c10::intrusive_ptr<Backend> backend_named(const std::string &group_name, c10::Device device) {
  const BackendPtr given = c10d::resolve_process_group(group_name)->getBackend(device.type());
  const auto backend = c10::dynamic_intrusive_pointer_cast<Backend>(given);
  // Python looks inside torch's debugging wrapper, or says that this is no tccl group.
  return backend
             ? backend
             : c10::static_intrusive_pointer_cast<Backend>(interpreter::backend_named(group_name));
}

at::Tensor new_like(const at::Tensor &x) { return at::empty(x.sizes(), x.options()); }

// Another backend cannot fuse the norm, so there `unfused_norm` follows the sum.
void sum_into(const at::Tensor &total, const at::Tensor &x, const std::string &group_name,
              const tccl_norm *norm = nullptr, c10::function_ref<void()> unfused_norm = nullptr) {
  static const c10d::ReduceOp kSum;
  const Request request = {.collective = TCCL_ALL_REDUCE,
                           .input = {.name = "x", .tensors = x},
                           .output = {.name = "the result", .tensors = total},
                           .op = &kSum,
                           .out_of_place = true,
                           .alone = true,
                           .norm = norm};
  backend_named(group_name, x.device())->submit(request, false, [&](c10d::Backend &other) {
    Tensors tensors = {total.copy_(x)};
    WorkPtr work = other.allreduce(tensors, {.asyncOp = false});
    if (work) work->wait();
    if (unfused_norm) unfused_norm();
    return work;
  });
}

at::Tensor all_reduce(const at::Tensor &x, const std::string &group_name) {
  at::Tensor total = new_like(x);
  sum_into(total, x, group_name);
  return total;
}

constexpr const char *kFused = "all_reduce_add_rms_norm";

at::Tensor checked_companion(const char *name, const at::Tensor &tensor, const at::Tensor &x,
                             at::IntArrayRef sizes) {
  const Operand operand = {.name = name, .tensors = tensor};
  validate_operand(kFused, operand, /*written=*/false, 1);
  validate_like(kFused, operand, x);
  TORCH_CHECK_VALUE(tensor.sizes() == sizes, "tccl ", kFused, ": ", name, " has shape ",
                    tensor.sizes(), ", expected ", sizes);
  return tensor.contiguous();
}

std::tuple<at::Tensor, at::Tensor> all_reduce_add_rms_norm(const at::Tensor &x,
                                                           const at::Tensor &residual,
                                                           const at::Tensor &weight, double eps,
                                                           const std::string &group_name) {
  const at::ScalarType type = x.scalar_type();
  TORCH_CHECK_TYPE(type == at::kBFloat16 || type == at::kHalf || type == at::kFloat, "tccl ",
                   kFused, ": x has dtype ", dtype_name(x),
                   ", expected bfloat16, float16 or float32");
  TORCH_CHECK_VALUE(x.dim() > 0, "tccl ", kFused, ": x is a scalar, expected rows");
  const at::Tensor residuals = checked_companion("residual", residual, x, x.sizes());
  const at::Tensor weights = checked_companion("weight", weight, x, x.size(-1));
  at::Tensor normed = new_like(x);
  const at::Tensor total = new_like(x);
  const tccl_norm norm = {.residual = residuals.const_data_ptr(),
                          .weight = weights.const_data_ptr(),
                          .normed = normed.data_ptr(),
                          .width = std::max<uint64_t>(weights.numel(), 1),
                          .epsilon = static_cast<float>(eps)};
  sum_into(total, x, group_name, &norm, [&] {
    normed = at::rms_norm(total.add_(residuals), weights.sizes(), {}, eps).mul_(weights);
  });
  return {normed, total};
}

void implement(torch::Library &library) {
  library.impl("all_reduce", all_reduce).impl(kFused, all_reduce_add_rms_norm);
}

// NOLINTBEGIN: the macros' own code
TORCH_LIBRARY_FRAGMENT(tccl, library) {
  library.set_python_module("tccl.ops");
  library.def("all_reduce(Tensor x, str group_name) -> Tensor", {at::Tag::pt2_compliant_tag});
  library.def(
      "all_reduce_add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps, "
      "str group_name) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}
TORCH_LIBRARY_IMPL(tccl, CPU, library) { implement(library); }
TORCH_LIBRARY_IMPL(tccl, CUDA, library) { implement(library); }
TORCH_LIBRARY_IMPL(tccl, Autograd, library) {
  library.impl("all_reduce", torch::autograd::autogradNotImplementedFallback());
  library.impl(kFused, torch::autograd::autogradNotImplementedFallback());
}
// NOLINTEND

}  // namespace
}  // namespace tccl

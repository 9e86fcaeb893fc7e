#include "csrc/torch/buffer.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

namespace tccl {

Buffer::Buffer(at::TensorList tensors, bool may_list) : tensors_(tensors.begin(), tensors.end()) {
  const at::Tensor *previous = nullptr;
  for (const at::Tensor &tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const bool plain = tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
    const bool follows = previous != nullptr && tensor.storage().is_alias_of(previous->storage()) &&
                         tensor.storage_offset() == previous->storage_offset() + previous->numel();
    if (!plain || (previous != nullptr && !follows && !may_list)) {
      use_temporary();
      return;
    }
    if (previous == nullptr) data_ = tensor.data_ptr();
    if (!follows) storages_.push_back(tensor.storage());
    previous = &tensor;
  }
  if (storages_.size() <= 1) return;
  for (const at::Tensor &tensor : tensors) blocks_.push_back(tensor.data_ptr());
}

void Buffer::use_temporary() {
  for (at::Tensor &tensor : tensors_) tensor = tensor.tensor_data();
  temporary_ = at::empty({total_elements(tensors_)}, tensors_.front().options());
  data_ = temporary_.data_ptr();
  blocks_.clear();
}

void Buffer::copy(bool back) const {
  if (!temporary_.defined()) return;
  // A collective is invisible to autograd, and may write to parameters and inference tensors.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  int64_t offset = 0;
  for (const at::Tensor &tensor : tensors_) {
    const at::Tensor part = temporary_.narrow(0, offset, tensor.numel()).view(tensor.sizes());
    offset += tensor.numel();
    if (back) {
      tensor.copy_(part);
    } else {
      part.copy_(tensor);
    }
  }
}

int64_t total_elements(at::TensorList tensors) {
  int64_t total = 0;
  for (const at::Tensor &tensor : tensors) total += tensor.numel();
  return total;
}

}  // namespace tccl

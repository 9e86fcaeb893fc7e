#pragma once

#include <ATen/core/Tensor.h>

namespace tccl {

// Tensors as the core wants them: one run of memory with their elements in order, or one for each.
// Where they are not that already, it is a temporary, which is allocated and copied on the current
// stream. It keeps its memory, whatever `.data =` or `set_` does to the tensors afterwards.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(at::TensorList tensors, bool may_list = false);

  void *data() const { return data_; }
  // In place of data(), unless it is null.
  void *const *blocks() const { return blocks_.empty() ? nullptr : blocks_.data(); }
  bool is_temporary() const { return temporary_.defined(); }
  void use_temporary();
  void copy_in() const { copy(/*back=*/false); }
  void copy_back() const { copy(/*back=*/true); }

 private:
  void copy(bool back) const;

  c10::SmallVector<at::Tensor, 1> tensors_;
  c10::SmallVector<c10::Storage, 1> storages_;
  std::vector<void *> blocks_;
  at::Tensor temporary_;
  void *data_ = nullptr;
};

int64_t total_elements(at::TensorList tensors);

}  // namespace tccl

// A valid request in the core's terms.
#pragma once

#include "csrc/torch/buffer.h"
#include "csrc/torch/request.h"

namespace tccl {

// The core's type for the elements, or for their parts, and its bytes.
std::pair<tccl_dtype, size_t> core_type(at::ScalarType type);

// Throws unless the core can apply the request's operator to its dtype, as torch names that.
void validate_reduction(const Request &request);

// PREMUL_SUM's factor if it is a tensor, which a call may read when it runs.
at::Tensor factor_tensor(const Request &request);

class Call {
 public:
  // Makes the temporaries that it needs, on the current stream. In a batch, lists need them too.
  Call(const tccl_group *group, const Request &request, bool in_batch);

  tccl_call view() const;  // points into this object
  bool has_temporary() const { return input_.is_temporary() || output_.is_temporary(); }
  void copy_in() const { (in_place_ ? output_ : input_).copy_in(); }
  void copy_back() const { output_.copy_back(); }
  const Buffer &output() const { return output_; }

 private:
  void set_operator(const Request &request);

  tccl_call call_{};
  mutable tccl_lists lists_{};  // for the view
  Counts counts_;
  Counts send_counts_;
  Buffer output_;
  Buffer input_;
  at::Tensor factor_;
  bool in_place_;
};

// A batch of one allocates nothing.
using Calls = c10::SmallVector<Call, 1>;
c10::SmallVector<tccl_call, 1> views_of(const Calls &calls);

}  // namespace tccl

// A valid request in the core's terms.
#pragma once

#include "buffer.h"
#include "request.h"

namespace tccl {

// Throws unless the core can apply the request's operator to its dtype. The core would refuse too,
// but only after the earlier calls of a coalesced form had run.
void validate_reduction(const Request &request);

// PREMUL_SUM's factor if it is a tensor, which a call may read when it runs.
at::Tensor factor_tensor(const Request &request);

class Call {
 public:
  // Makes the temporaries that it needs, on the current stream.
  Call(const tccl_group *group, const Request &request);
  Call(const Call &) = delete;
  Call &operator=(const Call &) = delete;

  const tccl_call *get() const { return &call_; }
  bool has_temporary() const { return input_.is_temporary() || output_.is_temporary(); }
  void copy_in() const { (in_place_ ? output_ : input_).copy_in(); }
  const Buffer &input() const { return input_; }
  const Buffer &output() const { return output_; }

 private:
  void set_operator(const Request &request);

  tccl_call call_{};  // points into the members below
  Counts counts_;
  Counts send_counts_;
  Buffer output_;
  Buffer input_;
  at::Tensor factor_;
  bool in_place_;
};

}  // namespace tccl

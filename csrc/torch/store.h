#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "csrc/include/tccl.h"

namespace tccl {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

StorePtr prefixed(const std::string &prefix, StorePtr store);

// The core's view of `store`, which must outlive it.
tccl_store adapt(c10d::Store &store);

}  // namespace tccl

#include "csrc/torch/store.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace tccl {
namespace {

bool store_set(void *context, const char *key, const void *value, size_t bytes) noexcept {
  try {
    const auto *first = static_cast<const uint8_t *>(value);
    static_cast<c10d::Store *>(context)->set(key, std::vector<uint8_t>(first, first + bytes));
    return true;
  } catch (const std::exception &) {
    return false;
  }
}

bool store_get(void *context, const char *key, void *value, size_t capacity,
               size_t *bytes) noexcept {
  try {
    auto *store = static_cast<c10d::Store *>(context);
    const auto found = store->check({key}) ? store->get(key) : std::vector<uint8_t>();
    std::copy_n(found.begin(), std::min(capacity, found.size()), static_cast<uint8_t *>(value));
    *bytes = found.size();
    return true;
  } catch (const std::exception &) {
    return false;
  }
}

}  // namespace

StorePtr prefixed(const std::string &prefix, StorePtr store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, std::move(store));
}

tccl_store adapt(c10d::Store &store) {
  return {.context = &store, .set = store_set, .get = store_get};
}

}  // namespace tccl

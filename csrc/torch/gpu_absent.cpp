// For a build without CUDA. The core serves no CUDA call there, so no stream is ever needed.
#include "csrc/torch/gpu.h"

namespace tccl::gpu {

void *handle(c10::Stream /*stream*/) { return nullptr; }
bool is_capturing(c10::Stream /*stream*/) { return false; }
bool is_capturing() { return false; }
Nodes capture_frontier(c10::Stream /*stream*/) { return {}; }
void clear_capture_frontier(c10::Stream /*stream*/) {}
bool has_happened(const c10::Event &event) { return event.query(); }
std::optional<c10::Device> device_in_use(std::optional<c10::DeviceIndex> /*index*/) { return {}; }
void record_stream(const c10::Storage & /*storage*/, c10::Stream /*stream*/) {}
bool try_record_stream(const c10::Storage & /*storage*/, c10::Stream /*stream*/) { return false; }
void give_back(c10::Stream /*stream*/, bool /*high_priority*/) {}
void open_to_each_other(c10::ArrayRef<c10::Device> /*devices*/) {}
void watch_allocator() {}

c10::Stream borrow_stream(c10::Device /*device*/, bool /*high_priority*/) {
  C10_THROW_ERROR(DistBackendError, "tccl was built without CUDA");
}

}  // namespace tccl::gpu

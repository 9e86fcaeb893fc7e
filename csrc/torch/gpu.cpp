#include "csrc/torch/gpu.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <map>
#include <mutex>

namespace tccl::gpu {
namespace {

// Streams are never destroyed, because the allocator's blocks go on naming theirs.
struct SpareStreams {
  std::mutex mutex;
  std::multimap<std::pair<c10::DeviceIndex, bool>, c10::Stream> by_device_and_priority;
};

SpareStreams &spare_streams() {
  static auto *const spare = new SpareStreams;  // backends can outlive static destructors
  return *spare;
}

c10::Stream create_stream(c10::Device device, bool high_priority) {
  const c10::cuda::CUDAGuard on_device(device);
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  int lowest = 0;
  int highest = 0;
  C10_CUDA_CHECK(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                              high_priority ? highest : lowest));
  return c10::cuda::getStreamFromExternal(stream, device.index());
}

bool is_from_allocator(const c10::Storage &storage) {
  return storage.data_ptr().get_deleter() == c10::cuda::CUDACachingAllocator::get()->raw_deleter();
}

}  // namespace

void *handle(c10::Stream stream) { return c10::cuda::CUDAStream(stream).stream(); }

bool is_capturing(c10::Stream stream) {
  cudaStream_t raw = c10::cuda::CUDAStream(stream).stream();
  if (raw == nullptr) return false;  // the default stream cannot be, and asking makes a context
  const c10::cuda::CUDAGuard on_device(stream.device());
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  C10_CUDA_CHECK(cudaStreamIsCapturing(raw, &status));
  return status != cudaStreamCaptureStatusNone;
}

bool is_capturing() {
  return c10::cuda::CUDACachingAllocator::get()->initialized() &&
         is_capturing(c10::cuda::getCurrentCUDAStream());
}

Nodes capture_frontier(c10::Stream stream) {
  cudaStream_t raw = c10::cuda::CUDAStream(stream).stream();
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t *nodes = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const auto error =
      cudaStreamGetCaptureInfo(raw, &status, nullptr, nullptr, &nodes, nullptr, &count);
#else
  const auto error = cudaStreamGetCaptureInfo(raw, &status, nullptr, nullptr, &nodes, &count);
#endif
  if (error != cudaSuccess) (void)cudaGetLastError();  // as for edges that carry data
  if (error != cudaSuccess || status != cudaStreamCaptureStatusActive) return {};
  return {nodes, nodes + count};
}

void clear_capture_frontier(c10::Stream stream) {
  cudaStream_t raw = c10::cuda::CUDAStream(stream).stream();
  const unsigned replace = cudaStreamSetCaptureDependencies;
#if CUDART_VERSION >= 13000
  C10_CUDA_CHECK(cudaStreamUpdateCaptureDependencies(raw, nullptr, nullptr, 0, replace));
#else
  C10_CUDA_CHECK(cudaStreamUpdateCaptureDependencies(raw, nullptr, 0, replace));
#endif
}

bool has_happened(const c10::Event &event) {
  const c10::cuda::CUDAGuard on_device(event.device_index());
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  return event.query();
}

std::optional<c10::Device> device_in_use(std::optional<c10::DeviceIndex> index) {
  if (!c10::cuda::CUDACachingAllocator::get()->initialized()) return std::nullopt;
  const c10::DeviceIndex device = index ? *index : c10::cuda::current_device();
  if (!c10::cuda::hasPrimaryContext(device)) return std::nullopt;
  return c10::Device(c10::kCUDA, device);
}

void record_stream(const c10::Storage &storage, c10::Stream stream) {
  if (!is_from_allocator(storage)) return;
  c10::cuda::CUDACachingAllocator::recordStream(storage.data_ptr(), c10::cuda::CUDAStream(stream));
}

bool try_record_stream(const c10::Storage &storage, c10::Stream stream) {
  static const bool native = c10::cuda::CUDACachingAllocator::name() == "native";
  if (native) record_stream(storage, stream);
  return native && is_from_allocator(storage);
}

c10::Stream borrow_stream(c10::Device device, bool high_priority) {
  SpareStreams &spare = spare_streams();
  const std::scoped_lock lock(spare.mutex);
  const auto found = spare.by_device_and_priority.extract({device.index(), high_priority});
  return found ? found.mapped() : create_stream(device, high_priority);
}

void give_back(c10::Stream stream, bool high_priority) {
  SpareStreams &spare = spare_streams();
  const std::scoped_lock lock(spare.mutex);
  spare.by_device_and_priority.emplace(std::pair(stream.device_index(), high_priority), stream);
}

void open_to_each_other(c10::ArrayRef<c10::Device> devices) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  for (const c10::Device device : devices) {
    for (const c10::Device peer : devices) {
      if (peer == device) continue;
      c10::cuda::CUDACachingAllocator::enablePeerAccess(device.index(), peer.index());
    }
  }
}

}  // namespace tccl::gpu

// All that needs CUDA's headers. The rest of the shim uses c10's device-neutral streams and events.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <optional>
#include <vector>

namespace tccl::gpu {

// The cudaStream_t.
void *handle(c10::Stream stream);

bool is_capturing(c10::Stream stream);
// The same for this thread's current stream, without initialising CUDA.
bool is_capturing();

// The nodes that the next one captured on `stream` will follow. Empty if that is not known.
using Nodes = std::vector<void *>;
Nodes capture_frontier(c10::Stream stream);
void clear_capture_frontier(c10::Stream stream);

// Queries an event from outside any capture, without disturbing a capture that is under way.
bool has_happened(const c10::Event &event);

// That device, or else the current one, if the process has used it. Makes no context.
std::optional<c10::Device> device_in_use(std::optional<c10::DeviceIndex> index);

// Tells the allocator not to reuse the memory, once freed, before the stream has caught up. Memory
// from anywhere else is left alone.
void record_stream(const c10::Storage &storage, c10::Stream stream);

// The same, if the allocator is known to honour that, and to ignore the memory's own stream.
bool try_record_stream(const c10::Storage &storage, c10::Stream stream);

// A stream that nobody else uses until it is given back. PyTorch's pool hands each of its streams
// to many, and two waiting kernels that share one can deadlock.
c10::Stream borrow_stream(c10::Device device, bool high_priority);
void give_back(c10::Stream stream, bool high_priority);

// Lets each device reach what the allocator holds on the others, now and later.
void open_to_each_other(c10::ArrayRef<c10::Device> devices);

// From the first call on, tells the core of all memory that the caching allocator gets and frees.
void watch_allocator();

}  // namespace tccl::gpu

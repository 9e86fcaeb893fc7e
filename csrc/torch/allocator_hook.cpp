#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <bit>
#include <mutex>

#include "csrc/include/tccl.h"
#include "csrc/torch/gpu.h"

namespace tccl::gpu {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

std::mutex segment_mutex;
std::atomic<uint64_t> segment_events = 0;  // counted under the mutex

void register_segment(int device, size_t address, size_t bytes, bool expandable) {
  tccl_memory_register(device, std::bit_cast<const void *>(address), bytes,
                       expandable ? TCCL_MEMORY_MAPPING : TCCL_MEMORY_ALLOCATION);
}

// Runs under the allocator's lock, for every block too.
void on_allocator_event(const allocator::TraceEntry &event) {
  using Entry = allocator::TraceEntry;
  const bool gained = event.action_ == Entry::SEGMENT_ALLOC || event.action_ == Entry::SEGMENT_MAP;
  const bool lost = event.action_ == Entry::SEGMENT_FREE || event.action_ == Entry::SEGMENT_UNMAP;
  if (!gained && !lost) return;
  {
    const std::scoped_lock lock(segment_mutex);
    ++segment_events;
  }
  if (gained) {
    register_segment(event.device_, event.addr_, event.size_, event.action_ == Entry::SEGMENT_MAP);
  } else {
    tccl_memory_release(event.device_, std::bit_cast<const void *>(event.addr_), event.size_);
  }
}

// Fails if a segment came or went meanwhile: one that was registered after its release would stay.
bool register_existing_segments() {
  const uint64_t events_before = segment_events;
  const allocator::SnapshotInfo snapshot = allocator::snapshot();
  const std::scoped_lock lock(segment_mutex);
  if (segment_events != events_before) return false;
  for (const auto &segment : snapshot.segments) {
    register_segment(segment.device, segment.address, segment.total_size, segment.is_expandable);
  }
  return true;
}

}  // namespace

void watch_allocator() {
  static c10::once_flag once;
  c10::call_once(once, [] {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    if (allocator::name() != "native") return;  // the others report nothing
    allocator::attachAllocatorTraceTracker(on_allocator_event);
    while (!register_existing_segments()) {
    }
  });
}

}  // namespace tccl::gpu

/* A transfer with its addresses resolved, and the roles of the warps that carry it out. */
#pragma once

#include "kernels/primitives.cuh"

#include "device/launch.h"

constexpr unsigned LOADING_WARP = 0;
constexpr unsigned STORING_WARP = 1;
constexpr unsigned FIRST_REDUCING_WARP = 2;
constexpr unsigned REDUCING_WARPS = 16;
constexpr unsigned REDUCING_THREADS = REDUCING_WARPS * TCCL_WARP;
constexpr unsigned PIPELINE_THREADS = (FIRST_REDUCING_WARP + REDUCING_WARPS) * TCCL_WARP;

static_assert(2 * TCCL_MAX_RANKS <= TCCL_WARP, "a warp has a lane for each address");

TCCL_INLINE unsigned warp_index() { return threadIdx.x / TCCL_WARP; }
TCCL_INLINE unsigned lane_index() { return threadIdx.x % TCCL_WARP; }
TCCL_INLINE unsigned reducing_thread() { return threadIdx.x - FIRST_REDUCING_WARP * TCCL_WARP; }

TCCL_INLINE void sync_reducing_warps() { ptx::sync_threads<1, REDUCING_THREADS>(); }

/* Every warp holds a whole span: lane i has address i, sources first. */
struct Span {
  char *address;
  uint64_t bytes;
  unsigned sources, destinations;
  tccl_operation operation;
  unsigned first_source; /* to be loaded, up to `sources`; the order of the reduce does not depend
                            on it */
  tccl_arithmetic arithmetic;
  const double *factors;
};

/* For a whole warp. */
TCCL_INLINE char *address_of(const Span &span, unsigned index) {
  return (char *)__shfl_sync(TCCL_ALL_LANES, (uintptr_t)span.address, (int)index);
}

TCCL_INLINE Span part_of(Span span, uint64_t offset, uint64_t bytes) {
  span.address += offset;
  span.bytes = bytes;
  return span;
}

/* An LL call on a CTA: warp 0 makes the handshake while the rest carry the data. */
#pragma once

#include "kernels/entries.cuh"
#include "kernels/reduce.cuh"
#include "kernels/warp.cuh"
#include "kernels/words.cuh"
#include "plan/schedule.h"

#include "device/cta.h"

constexpr unsigned TCCL_WARP_THREADS = TCCL_WARP;
static_assert(TCCL_WARP_THREADS * sizeof(uint64_t) == TCCL_WARP_BYTES, "the plans count on it");

/* In the largest CTA, warp 0 carries data too, but comes last. */
TCCL_INLINE unsigned tccl_data_thread() { return (threadIdx.x - TCCL_WARP) % TCCL_LL_MAX_THREADS; }
TCCL_INLINE unsigned tccl_data_threads() { return blockDim.x & ~(TCCL_LL_MIN_THREADS - 1U); }

/* In place of the type whose common sum a kernel is made for. */
constexpr tccl_dtype ANY_REDUCTION = TCCL_DTYPE_COUNT;

/* Adding them changes no bit of a sum. */
template <tccl_dtype dtype>
constexpr uint64_t NEGATIVE_ZEROS = dtype == TCCL_FLOAT32 ? 0x8000000080000000 : 0x8000800080008000;

template <tccl_dtype dtype, unsigned most_ranks>
TCCL_INLINE uint64_t sum_word(unsigned ranks, const uint64_t *terms, float scale) {
  return common_sum<dtype, most_ranks>(
      scale, [&](unsigned rank) { return rank < ranks ? terms[rank] : NEGATIVE_ZEROS<dtype>; });
}

/* Indexed at run time, and so in memory. A bare array would take the protocol's with it. */
struct Words {
  uint64_t terms[TCCL_MAX_RANKS];
};

TCCL_INLINE uint64_t reduce_any_word(const tccl_launch *launch, const uint64_t *terms,
                                     unsigned most_ranks, const double *factors) {
  Words words;
  TCCL_FOR_FIRST_RANKS(rank, most_ranks) words.terms[rank] = terms[rank];
  reduce_terms(launch->arithmetic,
               Terms<uint64_t>{words.terms, launch->comm.ranks, 1, 0, 1, 1, factors});
  return words.terms[0];
}

template <tccl_dtype dtype, unsigned most_ranks>
TCCL_INLINE uint64_t reduce_word(const tccl_launch *launch, const uint64_t *terms,
                                 const double *factors) {
  if constexpr (dtype == ANY_REDUCTION) {
    return reduce_any_word(launch, terms, most_ranks, factors);
  } else {
    unsigned ranks = launch->comm.ranks;
    return sum_word<dtype, most_ranks>(ranks, terms, common_sum_scale(launch->arithmetic, ranks));
  }
}

TCCL_INLINE void tccl_prefetch_in_grid(const char *buffer, uint32_t bytes) {
  constexpr unsigned sector_bytes = 32;
  unsigned stride = gridDim.x * blockDim.x * sector_bytes;
#pragma unroll 1
  for (unsigned offset = (blockIdx.x * blockDim.x + threadIdx.x) * sector_bytes; offset < bytes;
       offset += stride) {
    ptx::prefetch(buffer + offset);
  }
}

#include "device/ll_call.h"

/* Shards gain nothing between two ranks, so there is no kernel for that. */
#define TCCL_FEWEST_RANKS(sharded) ((sharded) ? 4 : 2)

/* Registers for the terms of more than four ranks leave room for half the threads. */
constexpr unsigned most_threads(unsigned most_ranks) {
  return most_ranks <= 4 ? TCCL_LL_MAX_THREADS : TCCL_LL_MAX_THREADS / 2 + TCCL_WARP;
}

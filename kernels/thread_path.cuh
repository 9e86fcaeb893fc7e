/* What TMA's 16-byte rule excludes: the reducing warps move it through their registers. */
#pragma once

#include "kernels/reduce.cuh"
#include "kernels/span.cuh"
#include "kernels/words.cuh"

constexpr unsigned VECTORS_IN_FLIGHT = 2; /* for each thread */
constexpr unsigned THREAD_BYTES = VECTORS_IN_FLIGHT * sizeof(uint4);
constexpr unsigned SWEEP_BYTES = THREAD_BYTES * REDUCING_THREADS;

/* Calls access(part's number, its address) for this thread's parts of a sweep of `bytes`.
 * Neighbouring threads take neighbouring parts, so that a warp writes whole sectors however narrow
 * they are. */
template <typename Part, typename Access>
TCCL_INLINE void for_parts(char *address, unsigned bytes, Access access) {
  Part *first = (Part *)address + reducing_thread();
  int left = (int)(bytes / sizeof(Part)) - (int)reducing_thread();
  TCCL_UNROLL
  for (unsigned p = 0; p < THREAD_BYTES / sizeof(Part); p++) {
    if ((int)(p * REDUCING_THREADS) < left) access(p, first + (size_t)p * REDUCING_THREADS);
  }
}

/* A part is never narrower than an element, so any parts side by side make a vector to reduce. */
TCCL_COLD void move_by_threads(Span span) {
  bool used = lane_index() < span.sources + span.destinations;
  unsigned alignment =
      __reduce_or_sync(TCCL_ALL_LANES, used ? (unsigned)((uintptr_t)span.address | span.bytes) : 0);
  for (uint64_t offset = 0; offset < span.bytes; offset += SWEEP_BYTES) {
    auto bytes = (unsigned)tccl_min(SWEEP_BYTES, span.bytes - offset);
    uint4 table[TCCL_MAX_RANKS][VECTORS_IN_FLIGHT];
    with_widest_part(alignment, [&](auto part) {
      using Part = decltype(part);
      for (unsigned s = 0; s < span.sources; s++) {
        Part parts[THREAD_BYTES / sizeof part] = {};
        for_parts<Part>(address_of(span, s) + offset, bytes,
                        [&](unsigned p, const Part *at) { parts[p] = *at; });
        memcpy(table[s], parts, sizeof parts);
      }
    });
    if (span.operation == TCCL_REDUCE_IN_ORDER) {
      reduce_terms(span.arithmetic, Terms<uint4>{table[0], span.sources, VECTORS_IN_FLIGHT, 0, 1,
                                                 VECTORS_IN_FLIGHT, span.factors});
    }
    with_widest_part(alignment, [&](auto part) {
      using Part = decltype(part);
      Part parts[THREAD_BYTES / sizeof part];
      memcpy(parts, table[0], sizeof parts);
      for (unsigned d = 0; d < span.destinations; d++) {
        for_parts<Part>(address_of(span, span.sources + d) + offset, bytes,
                        [&](unsigned p, Part *at) { *at = parts[p]; });
      }
    });
  }
}

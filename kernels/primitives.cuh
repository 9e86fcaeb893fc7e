/* What the protocol asks of an engine (see device/cta.h), for a Hopper CTA. */
#pragma once

#include "device/layout.h"
#include "kernels/ptx.cuh"

#define TCCL_COLD [[maybe_unused]] static __device__ __noinline__
#define TCCL_UNROLL _Pragma("unroll")
#define TCCL_ROLLED _Pragma("unroll 1")
#define TCCL_ZEROS \
  {                \
  }

constexpr unsigned TCCL_WARP = 32;
constexpr unsigned TCCL_ALL_LANES = 0xffffffff;

TCCL_INLINE unsigned tccl_thread() { return threadIdx.x; }
TCCL_INLINE unsigned tccl_threads() { return blockDim.x; }
TCCL_INLINE void tccl_sync() { __syncthreads(); }
TCCL_INLINE bool tccl_sync_any(bool mine) { return __syncthreads_or(mine) != 0; }

TCCL_INLINE uint32_t tccl_first_warp_ranks(unsigned ranks) {
  return threadIdx.x < ranks ? tccl_rank_bit(threadIdx.x) : 0;
}

TCCL_INLINE uint32_t tccl_last_warp_ranks(unsigned ranks) {
  unsigned rank = threadIdx.x - (blockDim.x - TCCL_WARP);
  return rank < ranks ? tccl_rank_bit(rank) : 0;
}

/* A thread has one at most. NOLINTBEGIN(bugprone-macro-parentheses): `rank` is declared. */
#define TCCL_FOR_OWN_RANKS(rank, set) \
  for (unsigned rank = threadIdx.x % TCCL_WARP, rank##_left = (set); rank##_left; rank##_left = 0)
/* NOLINTEND(bugprone-macro-parentheses) */

/* A kernel may start before the one ahead of it has ended. It touches no memory until this. */
TCCL_INLINE void tccl_dependent_launch_wait() { ptx::grid_dependency_wait(); }
TCCL_INLINE void tccl_dependent_launch_trigger() { ptx::launch_dependents(); }

/* For all threads; it waits only for those that serve ranks. */
TCCL_INLINE void tccl_dependent_launch_trigger_once_served() {
  if (threadIdx.x >= TCCL_WARP) return;
  __syncwarp();
  tccl_dependent_launch_trigger();
}

TCCL_INLINE uint64_t tccl_load_relaxed(const uint64_t *word) { return ptx::load_relaxed(word); }
TCCL_INLINE uint64_t tccl_load_guarded(const uint64_t *word) { return *word; }
TCCL_INLINE void tccl_store_relaxed(uint64_t *word, uint64_t value) {
  ptx::store_relaxed(word, value);
}

TCCL_INLINE void tccl_load_pair_if(bool wanted, const uint64_t *words, uint64_t *first,
                                   uint64_t *second) {
  ptx::load_relaxed_pair(wanted, words, first, second);
}

TCCL_INLINE void tccl_store_pair_if(bool wanted, uint64_t *words, uint64_t first, uint64_t second) {
  ptx::store_relaxed_pair(wanted, words, first, second);
}

/* Orders before the flag all that the CTA did up to its last barrier, for every GPU. TMA's writes
 * count only if tccl_drain came before that barrier. */
TCCL_INLINE void tccl_publish(uint64_t *flag, uint64_t value) { ptx::store_release(flag, value); }

/* A release in two steps, by one thread. The fence orders all that earlier launches did before the
 * flag, for every GPU, and can run before the flag's value is known. */
TCCL_INLINE void tccl_fence_earlier() { ptx::fence_release(); }
TCCL_INLINE void tccl_publish_earlier(uint64_t *flag, uint64_t value) {
  ptx::store_relaxed(flag, value);
}

/* Orders before the flag the loads whose values the CTA used before its last barrier. Those have
 * returned, so it takes no fence. */
TCCL_INLINE void tccl_publish_reads(uint64_t *flag, uint64_t value) {
  ptx::store_relaxed(flag, value);
}

/* The loads that the words were worked out from have returned likewise. */
TCCL_INLINE void tccl_store_result_if(bool wanted, uint64_t *words, uint64_t first,
                                      uint64_t second) {
  tccl_store_pair_if(wanted, words, first, second);
}
TCCL_INLINE void tccl_load_result_if(bool wanted, const uint64_t *words, uint64_t *first,
                                     uint64_t *second) {
  tccl_load_pair_if(wanted, words, first, second);
}

/* Orders after the flag all that the CTA does from its next barrier, TMA's accesses included. */
TCCL_INLINE uint64_t tccl_consume(const uint64_t *flag) {
  uint64_t value = ptx::load_acquire(flag);
  ptx::fence_proxy_global();
  return value;
}

TCCL_INLINE void tccl_fence() { ptx::fence_sequential(); }

/* Returns what the word held. */
TCCL_INLINE uint64_t tccl_swap_if(uint64_t *word, uint64_t expected, uint64_t value) {
  return atomicCAS((unsigned long long *)word, expected, value);
}

/* Writes it only if it is zero. */
TCCL_INLINE void tccl_claim_low_half(uint64_t *word, uint32_t value) {
  ptx::swap_if((uint32_t *)word, 0, value);
}

TCCL_INLINE void tccl_set_bits(uint64_t *word, uint64_t bits) {
  atomicOr((unsigned long long *)word, bits);
}

TCCL_INLINE void tccl_add(uint64_t *word, uint64_t amount) {
  atomicAdd((unsigned long long *)word, amount);
}

TCCL_INLINE void tccl_or(uint32_t *word, uint32_t bits) { atomicOr(word, bits); }

/* Returns the count before this step. */
TCCL_INLINE uint32_t tccl_count(uint32_t *counter, uint32_t step) {
  return atomicAdd(counter, step);
}

/* A count that publishes to the CTAs that count later, and consumes from those before. */
TCCL_INLINE uint32_t tccl_count_published(uint32_t *counter, uint32_t step) {
  uint32_t before = ptx::add_acquire_release(counter, step);
  ptx::fence_proxy_global();
  return before;
}

TCCL_INLINE uint64_t tccl_now_ns() { return ptx::global_time_ns(); }

struct tccl_backoff {
  uint32_t polls;
};

/* True now and then. A wait that has lasted about a millisecond eases off the memory system. */
TCCL_INLINE bool tccl_pause(tccl_backoff *backoff, tccl_signal_pad * /*own*/) {
  constexpr uint32_t polls_per_look = 64;
  constexpr uint32_t eager_polls = 4096;
  if (++backoff->polls > eager_polls) __nanosleep(500);
  return backoff->polls % polls_per_look == 0;
}

TCCL_INLINE void tccl_wake(tccl_signal_pad * /*control*/) {}

/* What the protocol asks of an engine (see device/cta.h), for one CPU thread. */
#pragma once

#include <stdatomic.h>

#include "base/clock.h"
#include "device/layout.h"

#define TCCL_INLINE static inline __attribute__((always_inline))
#define TCCL_COLD static __attribute__((cold, unused))
#define TCCL_UNROLL
#define TCCL_ROLLED
#define TCCL_ZEROS {0}

/* The stress test delays and breaks ranks here, between any two steps of the protocol. */
#ifdef TCCL_STEP_HOOK
void TCCL_STEP_HOOK(void);
#define TCCL_STEP() TCCL_STEP_HOOK()
#else
#define TCCL_STEP() ((void)0)
#endif

/* The layout is shared with CUDA, which has no _Atomic. */
#define TCCL_ATOMIC(type, pointer) ((_Atomic type *)(pointer))

TCCL_INLINE unsigned tccl_thread(void) { return 0; }
TCCL_INLINE unsigned tccl_threads(void) { return 1; }
TCCL_INLINE void tccl_sync(void) {}
TCCL_INLINE bool tccl_sync_any(bool mine) { return mine; }

TCCL_INLINE uint32_t tccl_first_warp_ranks(unsigned ranks) { return tccl_all_ranks(ranks); }
TCCL_INLINE uint32_t tccl_last_warp_ranks(unsigned ranks) { return tccl_all_ranks(ranks); }
#define TCCL_FOR_OWN_RANKS TCCL_FOR_RANKS

/* Orders the last call's relaxed accesses before this one's, as the end of a kernel does. */
TCCL_INLINE void tccl_dependent_launch_wait(void) { atomic_thread_fence(memory_order_acq_rel); }
TCCL_INLINE void tccl_dependent_launch_trigger(void) {}
TCCL_INLINE void tccl_dependent_launch_trigger_once_served(void) {}

TCCL_INLINE uint64_t tccl_load_relaxed(const uint64_t *word) {
  return atomic_load_explicit(TCCL_ATOMIC(uint64_t, word), memory_order_relaxed);
}

TCCL_INLINE uint64_t tccl_load_guarded(const uint64_t *word) { return tccl_load_relaxed(word); }

TCCL_INLINE void tccl_store_relaxed(uint64_t *word, uint64_t value) {
  TCCL_STEP();
  atomic_store_explicit(TCCL_ATOMIC(uint64_t, word), value, memory_order_relaxed);
}

TCCL_INLINE void tccl_load_pair_if(bool wanted, const uint64_t *words, uint64_t *first,
                                   uint64_t *second) {
  if (!wanted) return;
  TCCL_STEP();
  *first = tccl_load_relaxed(&words[0]);
  *second = tccl_load_relaxed(&words[1]);
}

TCCL_INLINE void tccl_store_pair_if(bool wanted, uint64_t *words, uint64_t first, uint64_t second) {
  if (!wanted) return;
  tccl_store_relaxed(&words[0], first);
  tccl_store_relaxed(&words[1], second);
}

/* Orders all earlier accesses before the flag. */
TCCL_INLINE void tccl_publish(uint64_t *flag, uint64_t value) {
  TCCL_STEP();
  atomic_store_explicit(TCCL_ATOMIC(uint64_t, flag), value, memory_order_release);
}

/* ThreadSanitizer ignores fences, so the second step does it all. */
TCCL_INLINE void tccl_fence_earlier(void) {}
TCCL_INLINE void tccl_publish_earlier(uint64_t *flag, uint64_t value) { tccl_publish(flag, value); }

/* Orders the flag before all later accesses. */
TCCL_INLINE uint64_t tccl_consume(const uint64_t *flag) {
  TCCL_STEP();
  return atomic_load_explicit(TCCL_ATOMIC(uint64_t, flag), memory_order_acquire);
}

TCCL_INLINE void tccl_publish_reads(uint64_t *flag, uint64_t value) { tccl_publish(flag, value); }

TCCL_INLINE void tccl_store_result_if(bool wanted, uint64_t *words, uint64_t first,
                                      uint64_t second) {
  if (!wanted) return;
  tccl_publish(&words[0], first);
  tccl_publish(&words[1], second);
}

TCCL_INLINE void tccl_load_result_if(bool wanted, const uint64_t *words, uint64_t *first,
                                     uint64_t *second) {
  if (!wanted) return;
  *first = tccl_consume(&words[0]);
  *second = tccl_consume(&words[1]);
}

TCCL_INLINE void tccl_fence(void) {
  atomic_thread_fence(memory_order_seq_cst);
  TCCL_STEP();
}

/* Returns what the word held. */
TCCL_INLINE uint64_t tccl_swap_if(uint64_t *word, uint64_t expected, uint64_t value) {
  atomic_compare_exchange_strong(TCCL_ATOMIC(uint64_t, word), &expected, value);
  return expected;
}

/* Writes it only if it is zero. */
TCCL_INLINE void tccl_claim_low_half(uint64_t *word, uint32_t value) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the low half comes first");
  uint32_t expected = 0;
  atomic_compare_exchange_strong(TCCL_ATOMIC(uint32_t, word), &expected, value);
}

TCCL_INLINE void tccl_set_bits(uint64_t *word, uint64_t bits) {
  atomic_fetch_or_explicit(TCCL_ATOMIC(uint64_t, word), bits, memory_order_relaxed);
}

TCCL_INLINE void tccl_add(uint64_t *word, uint64_t amount) {
  atomic_fetch_add_explicit(TCCL_ATOMIC(uint64_t, word), amount, memory_order_relaxed);
}

/* These words are one thread's alone: CTAs take turns on the CPU. */
TCCL_INLINE void tccl_or(uint32_t *word, uint32_t bits) { *word |= bits; }

TCCL_INLINE uint32_t tccl_count(uint32_t *counter, uint32_t step) {
  *counter += step;
  return *counter - step;
}

TCCL_INLINE uint32_t tccl_count_published(uint32_t *counter, uint32_t step) {
  return tccl_count(counter, step);
}

typedef struct tccl_backoff {
  uint32_t polls;
  uint32_t doorbell; /* as it stood before the last poll, or 0 if that was not noted */
} tccl_backoff;

/* Spins at first, and then sleeps until the doorbell rings. True after a sleep. */
bool tccl_pause(tccl_backoff *backoff, tccl_signal_pad *own);

/* Rings the doorbell, after a write that its owner may be waiting for. */
void tccl_wake(tccl_signal_pad *pad);

/* The protocol is written once, in the headers of this folder, for a CTA: a block of threads on the
 * GPU, one thread on the CPU. An engine includes its own primitives first:
 *
 *   TCCL_INLINE, TCCL_COLD, TCCL_UNROLL     how to compile
 *   tccl_thread(s), tccl_sync(_any)         the CTA's threads
 *   tccl_{first,last}_warp_ranks            the ranks that this thread talks to, in the first warp
 *                                           and in the last, which works beside it
 *   TCCL_FOR_OWN_RANKS                      loops over some of those
 *   tccl_{load,store}_{relaxed,pair_if}     unordered, but visible to every rank
 *   tccl_publish, tccl_consume              the only way to write and read a flag that guards data
 *   tccl_load_guarded                       of a word behind a consumed flag, which may be cached
 *   tccl_{fence,publish}_earlier            publish in two steps, for what earlier launches wrote
 *   tccl_publish_reads                      publish, where the flag guards only against overwriting
 *   tccl_{store,load}_result_if             a pair that tells its reader what was read to make it
 *   tccl_fence                              orders earlier stores before later loads
 *   tccl_swap_if, tccl_claim_low_half, tccl_add, tccl_set_bits, tccl_or, tccl_count(_published)
 *                                           on this rank's own memory
 *   tccl_now_ns, tccl_pause, tccl_wake      waiting
 *   tccl_dependent_launch_wait              waits for the launch before, which may still be ending
 *   tccl_dependent_launch_trigger           lets the next launch start, up to that wait
 */
#pragma once

#include "device/launch.h"

/* It unrolls before `count` is known to be a constant, in time to keep arrays in registers. */
#define TCCL_FOR_FIRST_RANKS(rank, count) \
  TCCL_UNROLL for (unsigned rank = 0; rank < TCCL_MAX_RANKS; rank++) if (rank < (count))

/* What a CTA's threads share. A field written by one is read by another only after tccl_sync. */
typedef struct tccl_cta {
  uint64_t epoch;
  uint64_t error;   /* the first reason to stop that any thread has found */
  uint32_t awaited; /* the ranks that were still being waited for then */
  uint32_t index;
  uint32_t ticket;         /* one thread's answer to a question for all */
  uint32_t unshared;       /* the ranks whose buffers no peer can reach */
  uint32_t copying;        /* in a pull, those and the others whose input goes through staging */
  uint32_t absent;         /* the ranks with a CTA that may not have started */
  uint64_t own_buffers[2]; /* as announced */
  uint64_t rounds_before;
  char *workspaces[TCCL_MAX_RANKS];
  char *buffers[TCCL_MAX_RANKS][2];
  uint32_t rounds[TCCL_MAX_RANKS];
  double factors[TCCL_MAX_RANKS];
} tccl_cta;

TCCL_INLINE tccl_signal_pad *tccl_pad_of(const tccl_cta *cta, unsigned rank) {
  return (tccl_signal_pad *)cta->workspaces[rank];
}

TCCL_INLINE uint64_t tccl_grant_of(const tccl_dev_comm *comm, tccl_location location) {
  return tccl_load_relaxed(&comm->segments->granted[location.slot % TCCL_MAX_SEGMENTS]);
}

/* A thread for odd loads, in neither of the warps that talk to ranks. */
TCCL_INLINE bool tccl_is_helper_thread(void) { return tccl_thread() == tccl_threads() / 2; }

TCCL_INLINE uint32_t tccl_first_warp_peers(const tccl_dev_comm *comm) {
  return tccl_first_warp_ranks(comm->ranks) & ~tccl_rank_bit(comm->rank);
}

/* For all threads; no field may be read before it. False if any of them is `refused`. */
TCCL_INLINE bool tccl_begin_cta(const tccl_dev_comm *comm, tccl_cta *cta, unsigned index,
                                bool refused) {
  if (tccl_thread() == 0) {
    cta->index = index;
    cta->error = 0;
    cta->awaited = cta->unshared = cta->copying = cta->absent = 0;
  }
  TCCL_FOR_OWN_RANKS(rank, tccl_last_warp_ranks(comm->ranks)) {
    cta->workspaces[rank] = comm->state->workspaces[rank];
  }
  return !tccl_sync_any(refused);
}

TCCL_INLINE void tccl_tally_call(tccl_tally *tally, uint64_t bytes) {
  tccl_add(&tally->calls, 1);
  tccl_add(&tally->bytes, bytes);
}

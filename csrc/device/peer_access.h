/* How the CTAs of a call that reaches into its peers' memory enter it, keep in step and leave. */
#pragma once

#include "device/handshake.h"

/* What a body has run. */
typedef struct tccl_outcome {
  tccl_path path;
  uint32_t rounds; /* that it has counted in the ranks' `progress`, or 0 */
} tccl_outcome;

/* See tccl_await_stopped_peers for the other half of this. It runs while the ranks agree.
 *
 * A call that only reads saves the fence. Instead a peer that fails gives the entry time to arrive,
 * and tccl_fail_finish tells any reader that it has missed. Ranks of one process keep the fence,
 * since no mapping stands between their free and this read. */
TCCL_INLINE void tccl_declare_entry(const tccl_launch *launch, tccl_algorithm algorithm,
                                    tccl_cta *cta) {
  const tccl_dev_comm *comm = &launch->comm;
  bool fenced = tccl_writes_peers_tensors(launch, algorithm) || comm->one_process;
  uint32_t ranks = tccl_last_warp_ranks(comm->ranks);
  if (!ranks) return;
  TCCL_FOR_OWN_RANKS(rank, ranks) {
    tccl_store_relaxed(&tccl_pad_of(cta, rank)->entered[cta->index][comm->rank], cta->epoch);
  }
  if (fenced) tccl_fence(); /* the stores of `entered` before the load of the error */
  tccl_check_error(comm, cta);
}

/* For all threads: waits for the CTAs of the same index on the other ranks, and orders all that
 * they have done before what follows. False if the CTA must stop. */
TCCL_INLINE bool tccl_sync_ranks(const tccl_dev_comm *comm, tccl_cta *cta, uint64_t rounds) {
  uint32_t peers = tccl_first_warp_peers(comm);
  tccl_sync();
  TCCL_FOR_OWN_RANKS(rank, peers) {
    tccl_publish(&tccl_pad_of(cta, rank)->progress[cta->index][comm->rank], rounds);
    tccl_wake(tccl_pad_of(cta, rank));
  }
  tccl_await_flags(comm, cta, tccl_pad_of(cta, comm->rank)->progress[cta->index], peers, rounds);
  return !tccl_sync_stopped(cta);
}

/* Any CTA may be the last, which waits for all of the peers'. The last threads have time for it. */
TCCL_INLINE void tccl_note_absent(const tccl_launch *launch, tccl_cta *cta) {
  const tccl_signal_pad *own = tccl_pad_of(cta, launch->comm.rank);
  unsigned flags = launch->signature.ctas * (unsigned)TCCL_MAX_RANKS;
  for (unsigned flag = tccl_threads() - 1 - tccl_thread(); flag < flags; flag += tccl_threads()) {
    unsigned rank = flag % TCCL_MAX_RANKS;
    if (rank >= launch->comm.ranks) continue;
    uint64_t entered = tccl_load_relaxed(&own->entered[flag / TCCL_MAX_RANKS][rank]);
    if (entered < cta->epoch) tccl_or(&cta->absent, tccl_rank_bit(rank));
  }
}

/* A peer that is still reading this rank's input must not take what follows there for the call's.
 * It looks at these flags after its last read. */
TCCL_COLD void tccl_fail_finish(const tccl_dev_comm *comm, tccl_cta *cta) {
  tccl_spread_error(comm, cta, tccl_cta_error(comm, cta));
  tccl_sync();
  tccl_say_done(comm, cta, true, true);
}

/* No rank's call ends until every CTA of every peer has done with its buffers and its staging. */
TCCL_INLINE bool tccl_finish(const tccl_launch *launch, tccl_algorithm algorithm, tccl_cta *cta) {
  const tccl_dev_comm *comm = &launch->comm;
  tccl_signal_pad *own = tccl_pad_of(cta, comm->rank);
  const unsigned pitch =
      algorithm == TCCL_ALGORITHM_PULL ? (unsigned)TCCL_PULL_RANKS : TCCL_MAX_RANKS;
  TCCL_ROLLED
  for (unsigned flag = tccl_thread(); flag < launch->signature.ctas * pitch;
       flag += tccl_threads()) {
    unsigned rank = flag % pitch;
    if (rank >= comm->ranks || rank == comm->rank) continue;
    bool failed =
        tccl_await_flag(comm, cta, &own->done[flag / pitch][rank], rank, 2 * cta->epoch) % 2;
    /* A failed peer has spread its error before it said so. */
    if (failed) tccl_stop(cta, tccl_load_relaxed(&own->error));
  }
  if (!tccl_sync_stopped(cta)) return true;
  tccl_fail_finish(comm, cta);
  return false;
}

/* For one thread, once the call has succeeded. */
TCCL_INLINE void tccl_count_outcome(const tccl_launch *launch, tccl_algorithm algorithm,
                                    const tccl_cta *cta, tccl_outcome outcome) {
  tccl_state *state = launch->comm.state;
  if (algorithm == TCCL_ALGORITHM_PULL) tccl_add(&state->counters.pulled_calls, 1);
  if (outcome.rounds) tccl_store_relaxed(&state->rounds, cta->rounds_before + outcome.rounds);
  if (outcome.path != TCCL_PATH_STAGED) return;
  bool own = cta->unshared & tccl_rank_bit(launch->comm.rank);
  unsigned reason = own ? launch->staging_reason : (unsigned)TCCL_BECAUSE_PEER;
  tccl_tally_call(&state->counters.staged_because[reason], launch->counted_bytes);
}

/* For all threads. */
TCCL_INLINE tccl_departure tccl_leave_together(const tccl_launch *launch, tccl_algorithm algorithm,
                                               tccl_cta *cta, tccl_outcome outcome) {
  tccl_departure departure = tccl_depart(launch, algorithm, cta);
  if (departure == TCCL_EARLY) return departure;
  bool failed = departure == TCCL_LAST_OF_FAILED || !tccl_finish(launch, algorithm, cta);
  if (!failed && tccl_thread() == 0) tccl_count_outcome(launch, algorithm, cta, outcome);
  tccl_end_call(launch, cta, failed, outcome.path);
  return failed ? TCCL_LAST_OF_FAILED : TCCL_LAST;
}

/* A bulk call: the ranks agree, run an algorithm's body, and finish together. A body is
 * tccl_NAME_body, for all threads. */
#pragma once

#include "device/algorithms/direct.h"
#include "device/algorithms/paced.h"
#include "device/algorithms/tma_reduce.h"
#include "device/handshake.h"

/* See tccl_await_stopped_peers for the other half of this. Its fence runs while the ranks agree. */
TCCL_INLINE void tccl_declare_entry(const tccl_dev_comm *comm, tccl_cta *cta) {
  uint32_t ranks = tccl_last_warp_ranks(comm->ranks);
  if (!ranks) return;
  TCCL_FOR_RANKS(rank, ranks) {
    tccl_store_relaxed(&tccl_pad_of(cta, rank)->entered[cta->index][comm->rank], cta->epoch);
  }
  tccl_fence(); /* the stores of `entered` before the load of the error */
  tccl_check_error(comm, cta);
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

/* No rank's call ends until every CTA of every peer has done with its buffers and its staging. */
TCCL_INLINE bool tccl_finish(const tccl_launch *launch, tccl_cta *cta) {
  const tccl_dev_comm *comm = &launch->comm;
  tccl_signal_pad *own = tccl_pad_of(cta, comm->rank);
  uint32_t peers = tccl_all_ranks(comm->ranks) & ~tccl_rank_bit(comm->rank);
  unsigned flags = launch->signature.ctas * (unsigned)TCCL_MAX_RANKS;
  for (unsigned flag = tccl_thread(); flag < flags; flag += tccl_threads()) {
    uint32_t peer = peers & tccl_rank_bit(flag % TCCL_MAX_RANKS);
    uint32_t failed =
        tccl_await_flags(comm, cta, own->done[flag / TCCL_MAX_RANKS], peer, 2 * cta->epoch);
    /* A failed peer has spread its error before it said so. */
    if (failed) tccl_stop(cta, tccl_load_relaxed(&own->error));
  }
  if (!tccl_sync_stopped(cta)) return true;
  tccl_spread_error(comm, cta, tccl_cta_error(comm, cta));
  return false;
}

#define TCCL_RETURN_BULK_BODY(NAME, name, ...) \
  if (call->algorithm == TCCL_ALGORITHM_##NAME) return tccl_##name##_body(call);

TCCL_INLINE tccl_outcome tccl_bulk_body(const tccl_bulk_call *call) {
  TCCL_ALGORITHMS(TCCL_SKIP_ROW, TCCL_RETURN_BULK_BODY, TCCL_SKIP_ROW)
  tccl_outcome none = TCCL_ZEROS;
  return none;
}

/* For all threads. */
TCCL_INLINE void tccl_leave_bulk(const tccl_bulk_call *call, tccl_outcome outcome) {
  const tccl_launch *launch = call->launch;
  tccl_cta *cta = call->cta;
  tccl_note_absent(launch, cta);
  tccl_departure departure = tccl_depart(launch, cta, true);
  if (departure == TCCL_EARLY) return;
  bool failed = departure == TCCL_LAST_OF_FAILED || !tccl_finish(launch, cta);
  if (!failed && outcome.rounds && tccl_thread() == 0) {
    if (outcome.path == TCCL_PATH_STAGED) tccl_count_staging_reason(call);
    tccl_store_relaxed(&launch->comm.state->rounds, cta->rounds_before + outcome.rounds);
  }
  tccl_end_call(launch, cta, failed, outcome.path);
  if (failed) tccl_release_consumer(call->pace);
}

/* For all threads of CTA `index`. */
TCCL_INLINE void tccl_run_bulk(const tccl_bulk_call *call, unsigned index) {
  const tccl_launch *launch = call->launch;
  tccl_dependent_launch_wait();
  if (!tccl_enter(launch, call->blocks, call->cta, index, !launch->gated)) {
    if (index == 0) tccl_release_consumer(call->pace);
    return;
  }
  tccl_declare_entry(&launch->comm, call->cta);
  tccl_agree(launch, call->blocks, call->cta);

  tccl_outcome outcome = {TCCL_PATH_DIRECT, 0};
  if (!tccl_sync_stopped(call->cta)) {
    outcome = tccl_bulk_body(call);
    tccl_drain(call->pipeline);
  }

  tccl_leave_bulk(call, outcome);
}

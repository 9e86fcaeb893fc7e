/* A bulk call: the ranks agree on a program, run it, and finish together. */
#ifndef TCCL_ENGINE_PROTOCOL_BULK_H
#define TCCL_ENGINE_PROTOCOL_BULK_H

#include "engine/protocol/accumulation.h"
#include "engine/protocol/meeting.h"
#include "engine/protocol/paced.h"

/* See tccl_await_stopped_peers for the other half of this. Its fence runs while the ranks agree. */
TCCL_INLINE void tccl_declare_entry(const tccl_site *site, tccl_cta *cta) {
  uint32_t aided = tccl_aided_ranks(site->ranks);
  if (!aided) return;
  TCCL_FOR_RANKS(rank, aided) {
    tccl_store_relaxed(&tccl_control_of(cta, rank)->entered[cta->index][site->rank], cta->epoch);
  }
  tccl_fence(); /* the stores of `entered` before the load of the verdict */
  tccl_heed_verdict(site, cta);
}

/* Any CTA may be the last, which waits for all of the peers'. The last threads have time for it. */
TCCL_INLINE void tccl_note_absent(const tccl_launch *launch, tccl_cta *cta) {
  const tccl_control *own = tccl_control_of(cta, launch->site.rank);
  unsigned flags = launch->signature.ctas * (unsigned)TCCL_MAX_RANKS;
  for (unsigned flag = tccl_threads() - 1 - tccl_thread(); flag < flags; flag += tccl_threads()) {
    unsigned rank = flag % TCCL_MAX_RANKS;
    if (rank >= launch->site.ranks) continue;
    uint64_t entered = tccl_load_relaxed(&own->entered[flag / TCCL_MAX_RANKS][rank]);
    if (entered < cta->epoch) tccl_or(&cta->absent, tccl_rank_bit(rank));
  }
}

typedef struct tccl_choice {
  tccl_path path;
  uint32_t rounds;
} tccl_choice;

/* Every rank has read the same announcements, so all choose direct or staged alike. How a rank
 * computes its own shard of a direct plan concerns no other. */
TCCL_INLINE tccl_choice tccl_choose(const tccl_site *site, const tccl_cta *cta, bool accumulates) {
  tccl_choice choice = {TCCL_PATH_DIRECT, 1};
  if (cta->unshared) {
    choice.path = TCCL_PATH_STAGED;
    for (unsigned rank = 0; rank < site->ranks; rank++) {
      choice.rounds = (uint32_t)tccl_max(choice.rounds, cta->rounds[rank]);
    }
  } else if (accumulates) {
    uintptr_t addresses = 0;
    for (unsigned rank = 0; rank < site->ranks; rank++) {
      addresses |= (uintptr_t)cta->buffers[rank][TCCL_INPUT];
      addresses |= (uintptr_t)cta->buffers[rank][TCCL_OUTPUT];
    }
    if (addresses % TCCL_BULK_ALIGNMENT == 0) choice.path = TCCL_PATH_TMA_REDUCE;
  }
  return choice;
}

/* No rank's call ends until every CTA of every peer has done with its buffers and its staging. */
TCCL_INLINE bool tccl_finish(const tccl_launch *launch, tccl_cta *cta) {
  const tccl_site *site = &launch->site;
  tccl_control *own = tccl_control_of(cta, site->rank);
  uint32_t peers = tccl_all_ranks(site->ranks) & ~tccl_rank_bit(site->rank);
  unsigned flags = launch->signature.ctas * (unsigned)TCCL_MAX_RANKS;
  for (unsigned flag = tccl_thread(); flag < flags; flag += tccl_threads()) {
    uint32_t peer = peers & tccl_rank_bit(flag % TCCL_MAX_RANKS);
    uint32_t failed =
        tccl_await_flags(site, cta, own->done[flag / TCCL_MAX_RANKS], peer, 2 * cta->epoch);
    /* A failed peer has spread its verdict before it said so. */
    if (failed) tccl_stop(cta, tccl_load_relaxed(&own->verdict));
  }
  if (!tccl_sync_stopped(cta)) return true;
  tccl_spread_verdict(site, cta, tccl_cta_verdict(site, cta));
  return false;
}

/* For one thread of the last CTA, once the call has succeeded. */
TCCL_INLINE void tccl_record_rounds(const tccl_launch *launch, const tccl_cta *cta,
                                    tccl_choice choice, bool paced) {
  const tccl_site *site = &launch->site;
  if (choice.path == TCCL_PATH_STAGED) {
    unsigned reason = cta->unshared & tccl_rank_bit(site->rank) ? launch->staging_reason
                                                                : (unsigned)TCCL_BECAUSE_PEER;
    tccl_tally_call(&site->state->counters.staged_because[reason], launch->counted_bytes);
  }
  if (choice.path == TCCL_PATH_STAGED || paced) {
    tccl_store_relaxed(&site->state->rounds, cta->rounds_before + choice.rounds);
  }
}

/* For all threads of CTA `index`. `accumulating` is NULL unless TMA's reduction may run, and `pace`
 * unless the call is paced. */
TCCL_INLINE void tccl_run_bulk(const tccl_launch *launch, const tccl_blocks *blocks,
                               const tccl_program *direct, const tccl_program *staged,
                               const tccl_program *accumulating, const tccl_pace *pace,
                               tccl_cta *cta, tccl_mover *mover, unsigned index) {
  const tccl_site *site = &launch->site;
  tccl_follow_earlier();
  if (!tccl_enter(launch, blocks, cta, index, !launch->gated)) {
    if (pace && index == 0) tccl_release_consumer(pace);
    return;
  }
  tccl_declare_entry(site, cta);
  tccl_agree(launch, blocks, cta);

  tccl_choice choice = {TCCL_PATH_DIRECT, 0};
  if (!tccl_sync_stopped(cta)) {
    choice = tccl_choose(site, cta, accumulating != NULL);
    if (pace) {
      bool is_staged = choice.path == TCCL_PATH_STAGED;
      if (!is_staged) choice.rounds = direct->rounds;
      tccl_run_paced(launch, pace, cta, mover, is_staged ? staged : direct, choice.rounds,
                     is_staged);
    } else if (accumulating && choice.path == TCCL_PATH_TMA_REDUCE) {
      tccl_run_accumulating(launch, cta, mover, accumulating);
    } else {
      tccl_run_rounds(launch, cta, mover, choice.path == TCCL_PATH_STAGED ? staged : direct,
                      choice.rounds);
    }
    tccl_drain(mover);
  }
  tccl_note_absent(launch, cta);
  tccl_departure departure = tccl_depart(launch, cta, true);
  if (departure == TCCL_EARLY) return;
  bool failed = departure == TCCL_LAST_OF_FAILED || !tccl_finish(launch, cta);
  if (!failed && tccl_thread() == 0) tccl_record_rounds(launch, cta, choice, pace != NULL);
  tccl_end_call(launch, cta, failed, choice.path);
  if (pace && failed) tccl_release_consumer(pace);
}

#endif

/* A CTA's way through a program for TMA's own reduction. Each CTA has a share of the shard to
 * itself, so none waits for another. */
#ifndef TCCL_ENGINE_PROTOCOL_ACCUMULATION_H
#define TCCL_ENGINE_PROTOCOL_ACCUMULATION_H

#include "engine/protocol/rounds.h"

/* A window gets all its terms while it is in the cache; a pass over the share for each term would
 * read and write it in memory each time. CTAs start at different peers, to keep all links busy. */
TCCL_INLINE void tccl_accumulate_terms(const tccl_launch *launch, const tccl_cta *cta,
                                       tccl_mover *mover, tccl_transfer share) {
  unsigned terms = launch->site.ranks - 1U;
  tccl_transfer window = share;
  for (uint64_t done = 0; done < share.bytes; done += window.bytes) {
    window.position = share.position + done;
    window.bytes = tccl_min(share.program->window, share.bytes - done);
    for (unsigned term = 0; term < terms; term++) {
      window.entry = share.entry + (cta->index + term) % terms;
      tccl_move(launch, cta, mover, &window, TCCL_ACCUMULATE);
    }
  }
}

TCCL_INLINE void tccl_run_accumulating(const tccl_launch *launch, const tccl_cta *cta,
                                       tccl_mover *mover, const tccl_program *program) {
  const tccl_entry *last = &program->entries[program->entry_count - 1];
  tccl_transfer share = tccl_share_of(launch, cta, program, program->entries, 0);
  if (!share.bytes) return;
  if (share.entry->phase == TCCL_PREPARE) {
    tccl_move(launch, cta, mover, &share, TCCL_COPY);
    tccl_drain(mover);
    tccl_sync(); /* this rank's own term before the others are added to it */
    share.entry++;
  }
  tccl_accumulate_terms(launch, cta, mover, share);
  if (last->phase == TCCL_DELIVER) {
    tccl_drain(mover);
    tccl_sync(); /* the additions before the loads of their sum */
    share.entry = last;
    tccl_move(launch, cta, mover, &share, TCCL_COPY);
  }
}

#endif

/* TMA reduce: a direct call that adds its terms with TMA's own reduction. Each CTA has a share of
 * the shard to itself, so none waits for another. */
#pragma once

#include "device/algorithms/direct.h"

/* A window gets all its terms while it is in the cache; a pass over the share for each term would
 * read and write it in memory each time. CTAs start at different peers, to keep all links busy. */
TCCL_INLINE void tccl_accumulate_terms(const tccl_launch *launch, const tccl_cta *cta,
                                       tccl_pipeline *pipeline, tccl_transfer share) {
  unsigned terms = launch->comm.ranks - 1U;
  tccl_transfer window = share;
  for (uint64_t done = 0; done < share.bytes; done += window.bytes) {
    window.position = share.position + done;
    window.bytes = tccl_min(share.program->window, share.bytes - done);
    for (unsigned term = 0; term < terms; term++) {
      window.entry = share.entry + (cta->index + term) % terms;
      tccl_move(launch, cta, pipeline, &window, TCCL_ACCUMULATE);
    }
  }
}

TCCL_INLINE void tccl_run_accumulating(const tccl_launch *launch, const tccl_cta *cta,
                                       tccl_pipeline *pipeline, const tccl_program *program) {
  const tccl_entry *last = &program->entries[program->entry_count - 1];
  tccl_transfer share = tccl_share_of(launch, cta, program, program->entries, 0);
  if (!share.bytes) return;
  if (share.entry->phase == TCCL_PREPARE) {
    tccl_move(launch, cta, pipeline, &share, TCCL_COPY);
    tccl_drain(pipeline);
    tccl_sync(); /* this rank's own term before the others are added to it */
    share.entry++;
  }
  tccl_accumulate_terms(launch, cta, pipeline, share);
  if (last->phase == TCCL_DELIVER) {
    tccl_drain(pipeline);
    tccl_sync(); /* the additions before the loads of their sum */
    share.entry = last;
    tccl_move(launch, cta, pipeline, &share, TCCL_COPY);
  }
}

/* How a rank computes its own shard of a direct plan concerns no other. */
TCCL_INLINE tccl_outcome tccl_tma_reduce_body(const tccl_bulk_call *call) {
  uintptr_t addresses = call->launch->own_shift;
  for (unsigned rank = 0; rank < call->launch->comm.ranks; rank++) {
    addresses |= (uintptr_t)call->cta->buffers[rank][TCCL_INPUT];
    addresses |= (uintptr_t)call->cta->buffers[rank][TCCL_OUTPUT];
  }
  if (tccl_is_staged(call) || addresses % TCCL_BULK_ALIGNMENT) {
    return tccl_run_direct(call, TCCL_DIRECT_PROGRAM, TCCL_PATH_DIRECT);
  }
  tccl_run_accumulating(call->launch, call->cta, call->pipeline, &call->programs[TCCL_OWN_PROGRAM]);
  tccl_outcome outcome = {TCCL_PATH_TMA_REDUCE, 0};
  return outcome;
}

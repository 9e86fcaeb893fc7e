/* An LL call: the data goes out with the announcement, and no rank waits for the others to end. */
#pragma once

#include "device/handshake.h"
#include "device/norm_epilogue.h"

/* The epilogue of a call, in place of its plain output. With none, it is all zeros. */
typedef struct tccl_epilogue {
  const tccl_norm_job *norm;
  tccl_dtype dtype;
} tccl_epilogue;

/* `word` is the thread's first, and `data` what that holds. The data threads do not wait for the
 * ranks to agree: if the ranks differ, the call fails when it ends, and its output is poisoned.
 * False if the body must not run. */
TCCL_INLINE bool tccl_send_and_agree(const tccl_ll_call *call, tccl_word word, uint64_t data) {
  const tccl_launch *launch = call->launch;
  while (word.bytes) {
    tccl_send_word(call, &word, data);
    tccl_next_word(launch, &call->program->sent, tccl_is_sharded(call->algorithm), &word);
    if (word.bytes) data = tccl_read_input(launch, &word);
  }
  tccl_wake_receivers(call);
  if (tccl_first_warp_ranks(launch->comm.ranks))
    tccl_agree(launch, call->algorithm, NULL, call->cta);
  /* Where only one CTA announces and carries, every rank's has started by now. */
  if (launch->signature.ctas == 1 && !launch->gated) tccl_dependent_launch_trigger_once_served();
  /* The factors come with the announcements. A CTA of one thread has read those by now anyway. */
  bool agrees_first = launch->arithmetic.op == TCCL_PREMUL_SUM || TCCL_WARP_THREADS == 1;
  return !agrees_first || !tccl_sync_stopped(call->cta);
}

/* For all threads of a CTA. */
TCCL_INLINE void tccl_run_ll(tccl_ll_call call, tccl_epilogue epilogue) {
  const tccl_launch *launch = call.launch;
  bool sharded = tccl_is_sharded(call.algorithm);
  tccl_word sent = tccl_first_word(launch, &call.program->sent, call.index, sharded);
  call.received = tccl_first_word(launch, &call.program->received, call.index, sharded);
  tccl_dependent_launch_wait();
  uint64_t data = sent.bytes ? tccl_read_input(launch, &sent) : 0; /* while the epoch is claimed */
  /* A thread's later words come from HBM while it deals with its first. */
  tccl_prefetch_in_grid(launch->buffers[TCCL_INPUT], (uint32_t)launch->input_bytes);
  if (epilogue.norm) tccl_prefetch_operands(launch, epilogue.norm);
  if (!tccl_enter(launch, call.algorithm, NULL, call.cta, call.index, !launch->gated)) {
    if (call.index == 0 && epilogue.norm) tccl_poison_normed(launch, epilogue.norm);
    return;
  }
  char *workspaces[TCCL_MAX_RANKS];
  call.epoch = call.cta->epoch;
  call.workspaces = workspaces;
  TCCL_FOR_FIRST_RANKS(rank, call.most_ranks) workspaces[rank] = call.cta->workspaces[rank];
  if (epilogue.norm) tccl_prefetch_group_sums(&call, epilogue.norm);

  if (tccl_send_and_agree(&call, sent, data)) {
    tccl_ll_body(&call);
    if (epilogue.norm) tccl_norm_epilogue(&call, epilogue.norm, epilogue.dtype);
  }

  tccl_departure departure = tccl_depart(launch, call.algorithm, call.cta);
  if (departure == TCCL_EARLY) return;
  tccl_end_call(launch, call.cta, departure == TCCL_LAST_OF_FAILED,
                sharded ? TCCL_PATH_TWO_SHOT : TCCL_PATH_ONE_SHOT);
  if (departure == TCCL_LAST_OF_FAILED && epilogue.norm) tccl_poison_normed(launch, epilogue.norm);
}

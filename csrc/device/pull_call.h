/* A pull: the ranks agree, read each other's inputs, and finish together. Before this header an
 * engine defines tccl_pull_epilogue, for all threads, which takes the CTA's results through
 * tccl_pull_results. */
#pragma once

#include "device/algorithms/pull.h"
#include "device/norm_word.h"

TCCL_INLINE void tccl_prepare_pull(tccl_pull_call *call, unsigned index) {
  call->begin = index * call->program->share;
  call->end = call->begin + call->program->share;
  if (call->end > call->program->bytes) call->end = call->program->bytes;
  /* An average has a power of two of terms, so this is exact. */
  unsigned terms = call->launch->arithmetic.op == TCCL_AVG ? call->launch->comm.ranks : 1;
  call->scale = tccl_float_from_bits((127 - tccl_lowest_rank(terms)) << 23);
}

/* For all threads of CTA `index`, after tccl_prepare_pull and tccl_dependent_launch_wait. */
TCCL_INLINE void tccl_run_pull(const tccl_pull_call *call, unsigned index,
                               const tccl_norm_job *norm) {
  const tccl_launch *launch = call->launch;
  tccl_cta *cta = call->cta;
  if (!tccl_enter(launch, TCCL_ALGORITHM_PULL, NULL, cta, index, !launch->gated)) {
    if (index == 0 && call->has_epilogue) tccl_poison_normed(launch, norm);
    return;
  }
  tccl_declare_entry(launch, TCCL_ALGORITHM_PULL, cta);
  tccl_agree(launch, TCCL_ALGORITHM_PULL, NULL, cta);

  bool ready = !tccl_sync_stopped(cta) && tccl_pull_body(call);
  if (ready && call->has_epilogue) tccl_pull_epilogue(call, norm);

  tccl_outcome outcome = {cta->unshared ? TCCL_PATH_STAGED : TCCL_PATH_DIRECT,
                          tccl_pull_rounds(call)};
  tccl_departure departure = tccl_leave_together(launch, TCCL_ALGORITHM_PULL, cta, outcome);
  if (departure == TCCL_LAST_OF_FAILED && call->has_epilogue) tccl_poison_normed(launch, norm);
}

/* A bulk call: the ranks agree, run an algorithm's body, and finish together. A body is
 * tccl_NAME_body, for all threads. */
#pragma once

#include "device/algorithms/coalesced.h"
#include "device/algorithms/direct.h"
#include "device/algorithms/paced.h"
#include "device/algorithms/tma_reduce.h"
#include "device/algorithms/widening.h"

#define TCCL_RETURN_BULK_BODY(NAME, name, ...) \
  if (call->algorithm == TCCL_ALGORITHM_##NAME) return tccl_##name##_body(call);

TCCL_INLINE tccl_outcome tccl_bulk_body(const tccl_bulk_call *call) {
  TCCL_ALGORITHMS(TCCL_SKIP_ROW, TCCL_RETURN_BULK_BODY, TCCL_SKIP_ROW)
  tccl_outcome none = TCCL_ZEROS;
  return none;
}

/* For all threads of one CTA: what a failure leaves beyond the launch's own output. */
TCCL_INLINE void tccl_fail_extras(const tccl_bulk_call *call) {
  if (call->parts) tccl_poison_parts(call->launch, call->parts);
  if (call->algorithm == TCCL_ALGORITHM_PACED) tccl_release_consumer(call->pace);
}

/* For all threads of CTA `index`. */
TCCL_INLINE void tccl_run_bulk(const tccl_bulk_call *call, unsigned index) {
  const tccl_launch *launch = call->launch;
  tccl_dependent_launch_wait();
  if (!tccl_enter(launch, call->algorithm, call->blocks, call->cta, index, !launch->gated)) {
    if (index == 0) tccl_fail_extras(call);
    return;
  }
  tccl_declare_entry(launch, call->algorithm, call->cta);
  tccl_agree(launch, call->algorithm, call->blocks, call->cta);

  tccl_outcome outcome = {TCCL_PATH_DIRECT, 0};
  if (!tccl_sync_stopped(call->cta)) {
    outcome = tccl_bulk_body(call);
    tccl_drain(call->pipeline);
  }

  tccl_note_absent(launch, call->cta);
  if (tccl_leave_together(launch, call->algorithm, call->cta, outcome) == TCCL_LAST_OF_FAILED) {
    tccl_fail_extras(call);
  }
}

/* A call of a mixture of experts. It announces as a direct call whose blocks are empty. Like a
 * pull, it only reads its peers' tensors. */
#pragma once

#include "device/algorithms/combine.h"
#include "device/algorithms/dispatch.h"
#include "device/moe_route.h"

/* For all threads of CTA `index`. */
TCCL_INLINE void tccl_run_moe(tccl_moe_view *view, const tccl_blocks *blocks, unsigned index) {
  const tccl_algorithm algorithm = TCCL_ALGORITHM_DIRECT;
  const tccl_launch *launch = view->launch;
  tccl_cta *cta = view->cta;
  tccl_dependent_launch_wait();
  if (!tccl_enter(launch, algorithm, blocks, cta, index, !launch->gated)) {
    if (index == 0) tccl_clear_counts(view->job);
    return;
  }
  tccl_declare_entry(launch, algorithm, cta);
  tccl_agree(launch, algorithm, blocks, cta);

  bool ready = !tccl_sync_stopped(cta);
  if (ready && view->combines) {
    tccl_combine_body(view);
  } else if (ready) {
    tccl_moe_step step = tccl_moe_step_of(&launch->signature);
    if (tccl_moe_routes(step)) ready = tccl_route_tokens(view);
    if (ready && step != TCCL_MOE_ROUTE) tccl_dispatch_body(view);
  }
  tccl_drain(view->pipeline);

  tccl_note_absent(launch, cta);
  tccl_outcome outcome = {cta->unshared ? TCCL_PATH_STAGED : TCCL_PATH_DIRECT, view->rounds};
  if (tccl_leave_together(launch, algorithm, cta, outcome) == TCCL_LAST_OF_FAILED) {
    tccl_clear_counts(view->job);
  }
}

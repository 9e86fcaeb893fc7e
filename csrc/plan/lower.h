/* Lowering: one rank's tasks of a plan, merged, cut up and spread over CTAs. */
#ifndef TCCL_PLAN_LOWER_H
#define TCCL_PLAN_LOWER_H

#include "plan/plan.h"

/* These two serve a two-shot plan too. */
void tccl_lower_one_shot(const tccl_shape *shape, const tccl_plan *plan, tccl_program *program);

void tccl_pack_one_shot(const tccl_program *program, tccl_waybill *waybill);

void tccl_lower_direct(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                       tccl_program *program);

/* A direct program with a round for each of the shape's windows, or about that. */
void tccl_lower_paced(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                      tccl_program *program);

/* Each CTA gets one share of every entry; with several peers, in windows of `cached_bytes`. */
void tccl_lower_accumulating(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                             uint64_t cached_bytes, tccl_program *program);

/* Each CTA gets two sets of `ranks` slots out of `staging_bytes`, none above `window_limit`. */
void tccl_lower_staged(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                       uint64_t staging_bytes, uint64_t window_limit, tccl_program *program);

#endif

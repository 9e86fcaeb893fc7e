/* The choice of a call's route, CTAs and ring: from measured rows, or else built-in defaults. */
#ifndef TCCL_PLAN_TUNING_H
#define TCCL_PLAN_TUNING_H

#include "plan/schedule.h"

static inline bool tccl_uses_inboxes(tccl_route route) {
  return route == TCCL_ROUTE_ONE_SHOT || route == TCCL_ROUTE_TWO_SHOT;
}

typedef struct tccl_defaults {
  uint64_t one_shot_bytes[4];      /* from one rank to another, with up to 2, 4, 8 and 16 ranks */
  uint64_t one_shot_call_bytes[4]; /* in all blocks, since threads take them word by word */
  uint64_t two_shot_above[4], two_shot_bytes[4]; /* the all_reduces that go two-shot */
  uint64_t single_cta_bytes;                     /* a bulk call up to this size takes one CTA */
  uint64_t cta_bytes;                            /* a larger one takes a CTA for each of these */
  unsigned most_ctas;                            /* more gain nothing, so only min_ctas gets them */
} tccl_defaults;

extern const tccl_defaults tccl_nvlink_defaults, tccl_shared_gpu_defaults, tccl_host_defaults;

/* All that the choice depends on, beside the call's shape. */
typedef struct tccl_policy {
  const tccl_defaults *defaults;
  const tccl_tuning_row *rows; /* for this number of ranks */
  size_t row_count;
  bool prefers_one_shot, prefers_two_shot; /* wherever the call fits the inboxes */
  bool keeps_ring;                         /* whatever the rows say */
  unsigned stages, chunk_bytes;
} tccl_policy;

typedef struct tccl_tuned {
  tccl_shape shape; /* with its accumulation settled */
  tccl_budget budget;
  unsigned stages, chunk_bytes;
} tccl_tuned;

/* Narrows what the options allow to one configuration. Ranks with the same policy and call get
 * the same route and grid. */
tccl_tuned tccl_tune(const tccl_shape *shape, const tccl_budget *allowed,
                     const tccl_policy *policy);

#endif

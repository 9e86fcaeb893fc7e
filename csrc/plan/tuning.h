/* The choice of a call's algorithm, CTAs and pipeline: from measured rows, or else built-in
 * defaults. */
#pragma once

#include "plan/schedule.h"

/* All that the choice depends on, beside the call's shape. */
typedef struct tccl_policy {
  const tccl_defaults *defaults;
  const tccl_tuning_row *rows; /* for this number of ranks */
  size_t row_count;
  tccl_route path;     /* the option; its route is taken wherever it serves */
  bool keeps_pipeline; /* whatever the rows say */
  unsigned stages, chunk_bytes;
} tccl_policy;

typedef struct tccl_tuned {
  tccl_budget budget;
  unsigned stages, chunk_bytes;
} tccl_tuned;

/* A configuration in one word, which is never 0. */
uint64_t tccl_pack_configuration(const tccl_configuration *configuration);

/* Narrows what the options allow to one configuration. Ranks with the same policy and call get
 * the same algorithm and grid. `pinned` is a packed one that stands for all rows, or 0. */
tccl_tuned tccl_tune(const tccl_shape *shape, const tccl_budget *allowed, const tccl_policy *policy,
                     uint64_t pinned);

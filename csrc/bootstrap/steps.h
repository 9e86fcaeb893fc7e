/* Steps of set-up through the store: each rank posts a record, or the error that it met instead. */
#pragma once

#include "bootstrap/bootstrap.h"

enum { TCCL_MAX_RECORD_BYTES = 512 };

typedef struct tccl_step {
  tccl_bootstrap *bootstrap;
  const char *name;
  size_t record_bytes;
  void *records; /* by rank */
  /* If set, called when a rank's record has come, and then with NULL `arrived` after every poll. */
  void (*watch)(struct tccl_step *step, const unsigned *arrived);
  void *context; /* for `watch` */
} tccl_step;

/* Posts this rank's record, or the last error if `own` is not TCCL_OK. */
tccl_status tccl_post(const tccl_step *step, tccl_status own);

/* The same for the first step. The store may hold what earlier ranks have left, so all
 * records go under a new, random key. Each rank asks rank 0 for it with a nonce, which no old
 * answer fits. Rank 0 returns once all have posted. */
tccl_status tccl_post_first(tccl_step *step, tccl_status own);

/* Waits for the records of `ranks`. An error among them comes back alike on every rank. */
tccl_status tccl_collect(tccl_step *step, uint32_t ranks);

/* Both, with all ranks. */
tccl_status tccl_exchange_records(tccl_step *step, tccl_status own);

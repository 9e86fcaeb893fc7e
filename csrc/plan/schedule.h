/* A schedule: the route, the grid and the programs for one shape. */
#ifndef TCCL_PLAN_SCHEDULE_H
#define TCCL_PLAN_SCHEDULE_H

#include "plan/plan.h"

/* What the engine, the options and the tuning allow a call. The same on every rank. */
typedef struct tccl_budget {
  unsigned min_ctas, max_ctas; /* of a bulk call */
  uint64_t ring_bytes;         /* a transfer up to this size fits in one CTA's shared memory */
  uint64_t cta_bytes;          /* a larger one gets a CTA for each of these */
  bool one_shot;
  unsigned one_shot_ctas;  /* two-shot calls have as many */
  uint64_t one_shot_bytes; /* from one rank to another */
  uint64_t staging_bytes, window_limit;
  bool two_shot;         /* where it fits, it comes before one-shot */
  uint64_t cached_bytes; /* that a CTA may write and expect to find in the cache; whole lines */
} tccl_budget;

enum {
  TCCL_ONE_SHOT_MIN_THREADS = 256,
  TCCL_ONE_SHOT_MAX_THREADS = 1024,
  TCCL_CREW_BYTES = 256, /* the most that a CTA takes of a two-shot call at one turn */
};

typedef struct tccl_schedule {
  unsigned shots; /* 1 or 2 through the inboxes, and 0 for a bulk call */
  bool accumulates;
  unsigned ctas;
  unsigned threads; /* that carry the shots' data, in each CTA */
  /* Shots run `inboxed`. For a bulk call, the ranks choose among the rest when they meet. */
  tccl_program inboxed, direct, accumulating, staged;
  tccl_waybill waybill; /* `inboxed`, packed */
} tccl_schedule;

/* Room for the plans on the way, which are too large for a thread's stack. */
typedef struct tccl_scratch {
  tccl_plan first, second;
} tccl_scratch;

bool tccl_fits_two_shots(const tccl_shape *shape);

void tccl_schedule_shape(const tccl_shape *shape, const tccl_budget *budget, tccl_scratch *scratch,
                         tccl_schedule *schedule);

#endif

/* One collective call on seeded data, checked against the oracle. */
#pragma once

#include "tests/core/support/pattern.h"
#include "tests/core/support/team.h"

/* The same on all ranks. */
typedef struct trial {
  pattern what;
  tccl_dtype dtype;
  tccl_op op;
  uint64_t seed;
  bool any_order;     /* floats are small whole numbers, whose sum is exact in any order */
  bool misaligned;    /* each rank's buffers start at another offset */
  bool queued;        /* with a completion, on the library's thread */
  uint32_t listed;    /* the ranks whose blocks lie apart, unless it is paced */
  bool alone;         /* see TCCL_CALL_ALONE */
  tccl_pacing pacing; /* without its counters; all zeros unless the call is paced */
  bool peeks; /* at a paced output's windows as they come, which a failure would race with */
} trial;

/* Of any type and operator that the collective takes. Counts are below 2^bits. */
trial random_trial(dice *state, tccl_collective collective, unsigned ranks, unsigned bits);

/* One that a pull serves, with up to 2^bits vectors in a block. */
trial random_pull(dice *state, unsigned ranks, unsigned bits);

/* Paces the trial if its collective can be, in windows below 2^bits. */
void pace_randomly(dice *state, trial *test, unsigned bits);

size_t trial_bytes(const trial *test, unsigned rank);

/* Makes the call within `memory`, and checks that nothing but the output has changed. Unless the
 * call failed, it checks the output too. Then it overwrites all, as the next owner would. */
tccl_status run_trial_in(const member *self, const trial *test, char *memory);

/* The same in memory that is freed at once. */
tccl_status run_trial(const member *self, const trial *test);

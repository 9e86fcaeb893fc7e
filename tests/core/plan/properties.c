/* Seeded properties of the planner and of lowering, for every collective and number of ranks. */
#include <stdlib.h>

#include "tests/core/plan/trace.h"
#include "tests/core/support/harness.h"

static void check_limits(const planned_call *call, route taken, unsigned rank) {
  const tccl_schedule *schedule = &call->schedules[rank];
  CHECK_EQUAL(schedule->algorithm == TCCL_ALGORITHM_ONE_SHOT, taken == ONE_SHOT);
  CHECK_EQUAL(schedule->algorithm == TCCL_ALGORITHM_TWO_SHOT, taken == TWO_SHOT);
  CHECK_EQUAL(schedule->ctas, call->schedules[0].ctas);
  CHECK(schedule->ctas >= 1 && schedule->ctas <= call->budget.max_ctas);
  const tccl_program *program = program_of(schedule, taken);
  CHECK(program->entry_count <= TCCL_MAX_ENTRIES);
  CHECK_EQUAL((program->share | program->window) % TCCL_CUT_BYTES, 0);
  for (unsigned e = 0; e < program->entry_count; e++) {
    const tccl_entry *entry = &program->entries[e];
    CHECK(entry->sources >= 1 && entry->sources <= call->what.ranks);
    CHECK(entry->destinations >= 1 && entry->destinations <= call->what.ranks);
    CHECK(entry->first_region + entry->sources + entry->destinations <= TCCL_MAX_REGIONS);
    CHECK(!e || entry[-1].phase <= entry->phase);
  }
}

/* Few CTAs where there are many ranks, mostly, or the trace would be long. */
static tccl_budget random_budget(dice *state, unsigned ranks) {
  unsigned most = one_in(state, 2 * ranks) ? TCCL_MAX_CTAS : 8;
  tccl_budget budget = {.max_ctas = 1 + roll_below(state, most)};
  budget.min_ctas = 1 + roll_below(state, 2ULL * budget.max_ctas);
  budget.ll_ctas = budget.max_ctas;
  budget.pipeline_bytes = roll_size(state, 18);
  budget.cta_bytes = 1 + roll_size(state, 16);
  return budget;
}

/* Room for windows of 2^bits bytes or a little more, with the counts to take a few rounds. */
static unsigned choose_staging(dice *state, unsigned ranks, tccl_budget *budget) {
  unsigned bits = one_in(state, 2) ? 7 : 7 + roll_below(state, 14);
  uint64_t window = (1ULL << bits) + roll_size(state, bits);
  budget->staging_bytes = 2 * window * ranks * budget->max_ctas + roll_size(state, 12);
  budget->window_limit = one_in(state, 2) ? UINT64_MAX : 1ULL << bits;
  return bits + (ranks > 4 ? 5 : 7);
}

/* False if the call cannot take that route. */
static bool check_random_call(dice *state, tccl_collective collective, unsigned ranks,
                              route taken) {
  uint64_t seed = *state;
  tccl_budget budget = random_budget(state, ranks);
  unsigned bits = choose_staging(state, ranks, &budget);
  if (shots_of(taken)) bits = 17;
  if (taken == DIRECT || taken == ACCUMULATING) bits = one_in(state, 2) ? 14 : 34;
  budget.cached_bytes = (uint64_t)TCCL_CUT_BYTES << (bits - 12 + roll_below(state, 6));
  if (taken == ONE_SHOT) budget.algorithms = TCCL_ALGORITHM_BIT(ONE_SHOT);
  if (taken == TWO_SHOT) budget.algorithms = TCCL_ALGORITHM_BIT(TWO_SHOT);
  pattern what = random_pattern(state, collective, ranks, bits);
  doing("dice %" PRIu64 ": %s", seed, describe_pattern(&what).chars);
  if (taken == ONE_SHOT ? what.uneven && collective == TCCL_ALL_TO_ALL
                        : collective == TCCL_BARRIER) {
    return false;
  }
  if (taken == TWO_SHOT && (ranks == 1 || !what.counts[0][0])) return false;
  const planned_call *call = plan_call(&what, budget, taken == ACCUMULATING);
  for (unsigned rank = 0; rank < ranks; rank++) check_limits(call, taken, rank);
  trace run = trace_call(call, taken);
  check_trace(call, taken, &run);
  free(run.transfers);
  return taken != ACCUMULATING || accumulates(&call->schedules[0]);
}

static void check_route(route taken) {
  dice state = taken;
  unsigned checked = 0;
  for (unsigned ranks = 1; ranks <= TCCL_MAX_RANKS; ranks++) {
    unsigned turns = (2 + 48 / ranks) * TCCL_COLLECTIVE_COUNT;
    for (unsigned turn = 0; turn < turns; turn++) {
      tccl_collective collective = turn % TCCL_COLLECTIVE_COUNT;
      if (taken == ACCUMULATING) collective = turn % 2 ? TCCL_ALL_REDUCE : TCCL_REDUCE_SCATTER;
      if (taken == TWO_SHOT) collective = TCCL_ALL_REDUCE;
      checked += check_random_call(&state, collective, ranks, taken);
    }
  }
  CHECK(checked > 400);
}

TEST(one_shot_programs_compute_their_collective) { check_route(ONE_SHOT); }
TEST(two_shot_programs_compute_their_collective) { check_route(TWO_SHOT); }
TEST(direct_programs_compute_their_collective) { check_route(DIRECT); }
TEST(accumulating_programs_compute_their_collective) { check_route(ACCUMULATING); }
TEST(staged_programs_compute_their_collective) { check_route(STAGED); }

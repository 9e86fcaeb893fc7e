/* The barrier that has an order of its own. */
#include <stdatomic.h>

#include "base/clock.h"
#include "tests/core/support/dice.h"
#include "tests/core/support/team.h"

enum { RANKS = 3, ROUNDS = 200 };

/* Plain memory, so that ThreadSanitizer sees whether the barrier orders it. */
static unsigned rounds_seen[2][RANKS];

static void mix_barriers_and_calls(member *self) {
  dice own = self->rank;
  for (unsigned round = 1; round <= ROUNDS; round++) {
    int64_t word = round;
    tccl_call sum = {TCCL_ALL_REDUCE, TCCL_INT64, .input = &word, .output = &word, .count = 1};
    receipt call;
    receipt barrier;
    tccl_completion summed = expect_completion(&call);
    tccl_completion met = expect_completion(&barrier);
    bool in_common = round % 2;
    bool call_first = in_common || one_in(&own, 2);
    bool blocks = one_in(&own, 2);
    rounds_seen[round % 2][self->rank] = round;
    if (call_first) CHECK_OK(tccl_host_call(self->group, &sum, &summed));
    CHECK_OK(tccl_host_barrier(self->group, NULL, blocks ? NULL : &met));
    if (!blocks) CHECK_OK(await_completion(&barrier));
    if (in_common) CHECK_EQUAL(word, RANKS * round);
    for (unsigned rank = 0; rank < RANKS; rank++) CHECK_EQUAL(rounds_seen[round % 2][rank], round);
    if (!call_first) CHECK_OK(tccl_host_call(self->group, &sum, &summed));
    CHECK_OK(await_completion(&call));
    CHECK_EQUAL(word, RANKS * round);
  }
}

TEST(barriers_follow_only_the_calls_that_all_ranks_have_made) {
  run_team((team){RANKS, .body = mix_barriers_and_calls});
}

static bool is_tenth_poll(void *polls) { return ++*(_Atomic unsigned *)polls == 10; }

static void enter_late(member *self) {
  static _Atomic unsigned polls;
  const tccl_condition first = {(void *)&polls, is_tenth_poll};
  CHECK_OK(tccl_host_barrier(self->group, self->rank == 1 ? &first : NULL, NULL));
  CHECK_EQUAL(polls, 10);
}

TEST(no_rank_leaves_a_barrier_before_every_condition_holds) {
  run_team((team){RANKS, .body = enter_late});
}

/* The queue looks idle between the two calls. */
static void call_twice_more(void *context, const char *error) {
  tccl_group *group = context;
  CHECK(!error);
  for (unsigned call = 0; call < 2; call++) {
    CHECK_OK(tccl_host_call(group, &(tccl_call){TCCL_BARRIER}, NULL));
    tccl_sleep_ns(100 * TCCL_MS_NS);
  }
}

static void leave_calls_to_a_completion(member *self) {
  tccl_completion completion = {self->group, call_twice_more};
  CHECK_OK(tccl_host_call(self->group, &(tccl_call){TCCL_BARRIER}, &completion));
}

TEST(destroy_waits_for_the_calls_that_a_completion_makes) {
  run_team((team){2, .body = leave_calls_to_a_completion});
}

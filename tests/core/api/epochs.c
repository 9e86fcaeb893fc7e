/* The tags on the wire come round every 2^31 calls. */
#include <stdlib.h>

#include "base/clock.h"
#include "tests/core/support/faults.h"
#include "tests/core/support/trial.h"

/* As if the calls before `epoch` had all been barriers. */
static void skip_to(const member *self, uint64_t epoch) {
  tccl_state *state = engine_of(self)->comm.state;
  meet(self);
  state->epoch = epoch - 1;
  state->busy = tccl_idle_after(epoch - 1);
}

static void dawdle(void) { tccl_sleep_ns(TCCL_MS_NS / 10); }

static void gather_twice(const member *self, uint64_t epoch) {
  skip_to(self, epoch);
  for (unsigned parity = 0; parity < 2; parity++) {
    trial test = {even_pattern(TCCL_ALL_GATHER, 2, 64), TCCL_INT64, .seed = scramble(epoch++)};
    CHECK_OK(run_trial(self, &test));
  }
}

static void meet_old_words(member *self) {
  const uint64_t start = 100;
  gather_twice(self, start);
  for (uint64_t epoch = TCCL_CLEAR_PERIOD; epoch <= TCCL_TAG_PERIOD; epoch += TCCL_CLEAR_PERIOD) {
    skip_to(self, epoch - 4);
    for (unsigned call = 0; call < 8; call++) {
      CHECK_OK(tccl_host_call(self->group, &(tccl_call){TCCL_BARRIER}, NULL));
    }
  }
  /* Rank 0 looks into its LL buffer long before the new words are all there. */
  if (self->rank == 1) at_own_step = dawdle;
  gather_twice(self, start + TCCL_TAG_PERIOD);
}

TEST(a_stale_ll_buffer_word_is_not_taken) {
  run_team((team){2, "path=one_shot", .body = meet_old_words});
}

static void cross_the_wrap(member *self) {
  dice state = 0;
  CHECK(engine_of(self)->comm.state->epoch > TCCL_TAG_PERIOD - 4);
  for (unsigned call = 0; call < 12; call++) {
    trial test = random_trial(&state, call % TCCL_COLLECTIVE_COUNT, self->team->ranks, 9);
    CHECK_OK(run_trial(self, &test));
  }
}

static void run_from(const char *first_epoch, unsigned ranks, const char *options) {
  CHECK(!setenv("TCCL_TEST_FIRST_EPOCH", first_epoch, true));
  run_team((team){ranks, options, .body = cross_the_wrap});
  CHECK(!unsetenv("TCCL_TEST_FIRST_EPOCH"));
}

TEST(calls_stay_right_across_a_wrap) {
  run_from("2147483645", 3, "path=one_shot");
  run_from("4294967293", 2, "path=staged min_ctas=2");
}

/* Calls that run beside the producer of their input or the consumer of their output. */
#include <math.h>
#include <stdlib.h>

#include "engine/cpu/primitives.h"
#include "tests/core/support/trial.h"

static const tccl_collective paceable[] = {TCCL_ALL_REDUCE, TCCL_REDUCE_SCATTER, TCCL_ALL_GATHER};

static void on_both_paths(unsigned ranks, void (*body)(member *)) {
  run_team((team){ranks, "path=direct", .body = body});
  run_team((team){ranks, "path=staged", .body = body});
}

static bool is_staged(const member *self) { return strstr(self->options, "staged"); }

static void random_paced_calls(member *self) {
  const unsigned calls = 8 * COUNT_OF(paceable);
  dice state = self->team->ranks;
  /* No option lets staged calls this small take many rounds. */
  engine_of(self)->config.budget.window_limit = TCCL_CUT_BYTES;
  for (unsigned c = 0; c < calls; c++) {
    trial test = random_trial(&state, paceable[c % COUNT_OF(paceable)], self->team->ranks, 12);
    CHECK_OK(run_trial(self, &test)); /* so that rounds are counted on from either kind of call */
    pace_randomly(&state, &test, 9);
    test.peeks = true;
    CHECK_OK(run_trial(self, &test));
  }
  CHECK_EQUAL(counter(self, is_staged(self) ? "paths.staged.calls" : "paths.direct.calls"),
              2 * calls);
}

TEST(paced_calls_are_exact_and_keep_to_their_windows) {
  for (unsigned ranks = 1; ranks <= 4; ranks++) on_both_paths(ranks, random_paced_calls);
}

enum { WINDOW = 256, WINDOWS = 6, BLOCK = WINDOW * WINDOWS, WHOLE = 2 * BLOCK };

typedef struct paced_call {
  float input[WHOLE], output[WHOLE];
  uint64_t counters[WINDOWS];
  receipt pending;
} paced_call;

static void start(const member *self, paced_call *own, tccl_collective collective,
                  uint64_t window_count) {
  *own = (paced_call){0};
  for (size_t i = 0; i < WHOLE; i++) own->input[i] = 1;
  tccl_pacing pacing = {own->counters, 1, window_count, 1};
  tccl_call call = {collective, TCCL_FLOAT32,     .input = own->input, .output = own->output,
                    BLOCK,      .pacing = &pacing};
  tccl_completion completion = expect_completion(&own->pending);
  CHECK_OK(tccl_host_call(self->group, &call, &completion));
}

/* The last window comes only once the first has been reduced, so a call that waits for all hangs.
 */
static void withhold_the_last_window(member *self) {
  paced_call own;
  engine_of(self)->config.budget.window_limit = WINDOW * sizeof(float);
  start(self, &own, TCCL_REDUCE_SCATTER, WINDOW);
  for (unsigned w = 0; w + 1 < WINDOWS; w++) tccl_publish(&own.counters[w], 1);
  /* A handshake's flag orders the rounds before it. */
  const tccl_engine *engine = engine_of(self);
  const tccl_signal_pad *peers = (const tccl_signal_pad *)engine->workspaces[1 - self->rank];
  uint64_t before = tccl_load_relaxed(&engine->comm.state->rounds);
  while (tccl_consume(&peers->progress[0][self->rank]) < before + 2) tccl_sleep_ns(TCCL_MS_NS);
  CHECK(own.output[WINDOW - 1] == 2 && own.output[BLOCK - 1] == 0);
  tccl_publish(&own.counters[WINDOWS - 1], 1);
  CHECK_OK(await_completion(&own.pending));
  CHECK(own.output[BLOCK - 1] == 2);
}

TEST(a_paced_reduction_does_not_wait_for_later_windows) {
  on_both_paths(2, withhold_the_last_window);
}

static void starve_rank_one(member *self) {
  paced_call own;
  meet(self);
  if (self->rank == 1) CHECK_OK(tccl_group_set_timeout(self->group, 100));
  start(self, &own, TCCL_REDUCE_SCATTER, WINDOW);
  for (unsigned w = 0; w < (self->rank ? 2 : WINDOWS); w++) tccl_publish(&own.counters[w], 1);
  CHECK_ERROR(await_completion(&own.pending), TCCL_FAILED, "waiting for rank 1");
  CHECK(isnan(own.output[0]) && isnan(own.output[BLOCK - 1]));
  meet(self);
}

TEST(a_producer_that_stops_is_named_at_the_timeout) { on_both_paths(2, starve_rank_one); }

static void check_released(paced_call *own, unsigned windows, const char *words) {
  CHECK_ERROR(await_completion(&own->pending), TCCL_FAILED, words);
  for (unsigned w = 0; w < windows; w++) CHECK_EQUAL(own->counters[w], 1);
  CHECK(isnan(own->output[0]) && isnan(own->output[WHOLE - 1]));
}

static void cut_differently(member *self) {
  paced_call own;
  meet(self);
  start(self, &own, TCCL_ALL_GATHER, self->rank ? WINDOW : BLOCK);
  check_released(&own, self->rank ? WINDOWS : 1, "all_gather of 1536 float32 in paced windows");
  meet(self);
}

static void abort_two_gathers(member *self) {
  paced_call running;
  paced_call queued;
  meet(self);
  if (self->rank == 0) {
    start(self, &running, TCCL_ALL_GATHER, WINDOW);
    start(self, &queued, TCCL_ALL_GATHER, WINDOW);
    tccl_group_abort(self->group);
    check_released(&running, WINDOWS, "rank 0 aborted");
    check_released(&queued, WINDOWS, "rank 0 aborted");
  }
  meet(self);
}

/* The busy word is set as a graph's replay would have left it. */
static void gather_beside_another_call(member *self) {
  paced_call own;
  if (self->rank == 0) {
    engine_of(self)->comm.state->busy |= tccl_holder(UINT32_MAX);
  }
  meet(self);
  if (self->rank == 0) {
    start(self, &own, TCCL_ALL_GATHER, WINDOW);
    check_released(&own, WINDOWS, "two calls of the group at once");
  }
  meet(self);
}

TEST(a_failed_gather_releases_its_consumer_onto_nans) {
  on_both_paths(2, cut_differently);
  on_both_paths(2, abort_two_gathers);
  on_both_paths(2, gather_beside_another_call);
}

static void refuse_pacings(member *self) {
  uint64_t counters[1] = {0};
  char data[TCCL_MAX_WINDOWS + 1];
  const struct {
    tccl_collective collective;
    tccl_pacing pacing;
    const char *words;
  } cases[] = {
      {TCCL_BROADCAST, {counters, 1, 1, 1}, "pacing serves only"},
      {TCCL_ALL_REDUCE, {NULL, 1, 1, 1}, "not NULL"},
      {TCCL_ALL_REDUCE, {counters, 0, 1, 1}, "above 0"},
      {TCCL_ALL_REDUCE, {counters, 1, 0, 1}, "above 0"},
      {TCCL_ALL_GATHER, {counters, 1, 1, 0}, "ctas is 0"},
      {TCCL_ALL_GATHER, {counters, 1, 1, 17}, "max_ctas, which is 16"},
      {TCCL_ALL_GATHER, {counters, 1, 1, 1}, "513 windows"},
  };
  for (size_t c = 0; c < COUNT_OF(cases); c++) {
    tccl_call call = {cases[c].collective, TCCL_INT8,   .input = data,
                      .output = data,      sizeof data, .pacing = &cases[c].pacing};
    CHECK_ERROR(tccl_host_call(self->group, &call, NULL), TCCL_BAD_ARGUMENT, cases[c].words);
  }
  CHECK_OK(tccl_group_check(self->group));
}

TEST(a_bad_pacing_is_refused) { run_team((team){1, .body = refuse_pacings}); }

/* Failures that the stress test does not bring about. */
#include <sys/wait.h>
#include <unistd.h>

#include "tests/core/support/trial.h"

static const char *const bulk_paths[] = {"path=direct", "path=staged min_ctas=2",
                                         "path=direct gate=always"};

static void on_bulk_paths(void (*body)(member *)) {
  for (size_t p = 0; p < COUNT_OF(bulk_paths); p++)
    run_team((team){3, bulk_paths[p], .body = body});
}

static void expect_another_block(member *self) {
  trial test = {even_pattern(TCCL_ALL_TO_ALL, 3, 10), TCCL_INT32};
  test.what.uneven = true;
  if (self->rank == 2) test.what.counts[2][0] = 9;
  meet(self);
  tccl_status status = run_trial(self, &test);
  CHECK_ERROR(status, TCCL_FAILED, "rank 0 sends 40 bytes to rank 2, which expects 36");
}

TEST(a_block_that_its_receiver_does_not_expect_fails_all_ranks) {
  on_bulk_paths(expect_another_block);
}

/* Only graphs can overlap, so the busy word is set as a replay would have left it. */
static void overlap_a_call(member *self) {
  tccl_state *state = engine_of(self)->comm.state;
  if (self->rank == 1) state->busy |= tccl_holder(UINT32_MAX);
  meet(self);
  CHECK_ERROR(run_trial(self, &(trial){even_pattern(TCCL_ALL_REDUCE, 3, 100)}), TCCL_FAILED,
              "rank 1 ran two calls of the group at once");
}

TEST(a_call_beside_another_fails_by_name) {
  on_bulk_paths(overlap_a_call);
  run_team((team){3, "path=one_shot", .body = overlap_a_call});
}

/* The other launch is just ending: its busy word has arrived, and its epoch has not. */
static void overlap_the_end_of_a_call(member *self) {
  tccl_state *state = engine_of(self)->comm.state;
  if (self->rank == 1) state->epoch--;
  meet(self);
  CHECK_ERROR(run_trial(self, &(trial){even_pattern(TCCL_ALL_REDUCE, 3, 100)}), TCCL_FAILED,
              "rank 1 ran two calls of the group at once");
  CHECK_EQUAL(state->busy, tccl_idle_after(state->epoch) | TCCL_BARRED);
}

TEST(a_launch_that_holds_the_busy_word_ends_its_call) { on_bulk_paths(overlap_the_end_of_a_call); }

static void wait_for_a_truant(member *self) {
  tccl_call barrier = {TCCL_BARRIER};
  CHECK_OK(tccl_host_call(self->group, &barrier, NULL));
  if (self->rank == 0) {
    CHECK_OK(tccl_group_set_timeout(self->group, 50));
    CHECK_ERROR(
        tccl_host_call(self->group, &barrier, NULL), TCCL_FAILED,
        "call 2: timed out after 0.05 s waiting for rank 1 (its last call: call 1, barrier)");
    CHECK_ERROR(tccl_check(), TCCL_FAILED, "waiting for rank 1");
  }
  meet(self);
}

TEST(a_rank_that_never_calls_is_named_and_a_new_group_goes_on) {
  for (unsigned life = 0; life < 2; life++) {
    run_team((team){2, .body = wait_for_a_truant});
    CHECK_OK(tccl_check());
  }
}

static void abort_what_is_pending(member *self) {
  enum { CALLS = 3 };
  receipt pending[CALLS + 1];
  int64_t word = 0;
  meet(self);
  for (unsigned c = 0; self->rank == 0 && c < CALLS; c++) {
    tccl_completion completion = expect_completion(&pending[c]);
    CHECK_OK(tccl_host_call(self->group, &(tccl_call){TCCL_BARRIER}, &completion));
  }
  if (self->rank == 0) {
    tccl_completion completion = expect_completion(&pending[CALLS]);
    tccl_message receive = {false, TCCL_ANY_PEER, 0, &word, sizeof word};
    CHECK_OK(tccl_host_exchange(self->group, &receive, 1, &completion));
    tccl_group_abort(self->group);
    CHECK_ERROR(tccl_group_synchronize(self->group), TCCL_FAILED, "rank 0 aborted the group");
    for (unsigned c = 0; c <= CALLS; c++) {
      CHECK_ERROR(await_completion(&pending[c]), TCCL_FAILED, "rank 0 aborted the group");
    }
  }
  meet(self);
}

TEST(an_abort_ends_every_queued_call_and_receive) {
  run_team((team){2, .body = abort_what_is_pending});
}

/* A kernel's report lies unread for a moment, in which its caller may see the NaNs and give up. */
static void abort_after_a_kernel_has_failed(member *self) {
  uint64_t *report = &engine_of(self)->mailbox->error;
  meet(self);
  if (self->rank == 0) {
    *(_Atomic uint64_t *)report = tccl_error_code(TCCL_GONE, 0, tccl_rank_bit(2));
    tccl_group_abort(self->group);
  }
  meet(self);
  CHECK_ERROR(tccl_host_call(self->group, &(tccl_call){TCCL_BARRIER}, NULL), TCCL_FAILED,
              "rank 2 is gone");
}

TEST(an_abort_does_not_hide_an_earlier_failure) {
  run_team((team){3, .body = abort_after_a_kernel_has_failed});
}

static bool set_if_told(void *context, const char *key, const void *value, size_t bytes) {
  (void)key, (void)value, (void)bytes;
  return *(bool *)context;
}

static bool refuse_to_get(void *context, const char *key, void *value, size_t room, size_t *bytes) {
  (void)context, (void)key, (void)value, (void)room, (void)bytes;
  return false;
}

TEST(a_broken_store_fails_the_set_up) {
  bool takes_values[] = {false, true};
  for (size_t t = 0; t < COUNT_OF(takes_values); t++) {
    tccl_group *group = NULL;
    tccl_group_config config = {sizeof config, .ranks = 2, .timeout_ms = 10000,
                                .store = {&takes_values[t], set_if_told, refuse_to_get}};
    CHECK_ERROR(tccl_group_create(&config, &group), TCCL_FAILED, "the store cannot be reached");
    CHECK(!group);
  }
}

static void sum_without_rank_2(member *self) {
  float words[1000];
  for (size_t w = 0; w < COUNT_OF(words); w++) words[w] = 1;
  tccl_call sum = {TCCL_ALL_REDUCE, TCCL_FLOAT32, .input = words, .output = words,
                   .count = COUNT_OF(words)};
  meet(self);
  CHECK_OK(tccl_group_set_timeout(self->group, 50));
  if (self->rank < 2) CHECK_ERROR(tccl_host_call(self->group, &sum, NULL), TCCL_FAILED, "rank 2");
  for (size_t w = 0; w < COUNT_OF(words); w++) CHECK(words[w] == 1);
  meet(self);
}

TEST(a_blocking_call_that_fails_before_any_data_has_come_changes_nothing) {
  on_bulk_paths(sum_without_rank_2);
  run_team((team){3, "path=one_shot", .body = sum_without_rank_2});
  run_team((team){3, "path=two_shot", .body = sum_without_rank_2});
}

static void fork_and_use(member *self) {
  pid_t child = self->rank ? 1 : fork();
  if (!child) {
    CHECK_ERROR(tccl_host_call(self->group, &(tccl_call){TCCL_BARRIER}, NULL), TCCL_BAD_ARGUMENT,
                "forked");
    CHECK_ERROR(tccl_group_synchronize(self->group), TCCL_BAD_ARGUMENT, "forked");
    tccl_group_abort(self->group);
    tccl_group_destroy(self->group);
    _exit(0);
  }
  int ending = 0;
  CHECK(self->rank || (waitpid(child, &ending, 0) == child && !ending));
  CHECK_OK(run_trial(self, &(trial){even_pattern(TCCL_ALL_REDUCE, 2, 100)}));
}

TEST(a_forked_child_cannot_use_or_end_a_group) { run_team((team){2, .body = fork_and_use}); }

/* Buffers whose blocks lie apart. The seeded trials of other files have them too. */
#include <math.h>

#include "tests/core/support/trial.h"

enum { COUNT = 64 };

static void refuse_and_fail(member *self) {
  float input[COUNT] = {0};
  float blocks[2][COUNT + 1] = {{0}};
  void *outputs[] = {blocks[1], blocks[0]};
  const tccl_lists lists = {.outputs = outputs};
  tccl_call calls[2] = {
      {TCCL_ALL_REDUCE, TCCL_FLOAT32, .input = input, .count = COUNT, .lists = &lists}};
  CHECK_ERROR(tccl_host_call(self->group, calls, NULL), TCCL_BAD_ARGUMENT, "all ranks' blocks");
  calls[0].collective = TCCL_ALL_GATHER;
  calls[1] = calls[0];
  CHECK_ERROR(tccl_host_calls(self->group, calls, 2, NULL), TCCL_BAD_ARGUMENT, "in a batch");
  outputs[0] = &blocks[0][1];
  CHECK(tccl_call_overlaps(self->group, calls));
  CHECK_ERROR(tccl_host_call(self->group, calls, NULL), TCCL_BAD_ARGUMENT, "disjoint");
  outputs[0] = NULL;
  CHECK_ERROR(tccl_host_call(self->group, calls, NULL), TCCL_BAD_ARGUMENT, "output is NULL");

  outputs[0] = blocks[1];
  calls[0].input = outputs[self->rank];
  calls[0].count -= self->rank;
  meet(self);
  CHECK_ERROR(call_and_wait(self, calls), TCCL_FAILED, "has all_gather");
  const float *own = outputs[self->rank];
  const float *other = outputs[1 - self->rank];
  CHECK(own[0] == 0 && isnan(other[0]) && isnan(other[calls[0].count - 1]));
  CHECK(other[calls[0].count] == 0);
}

TEST(lists_are_checked_and_a_failure_spoils_only_their_blocks) {
  run_team((team){2, .body = refuse_and_fail});
}

static void with_lists(member *self) {
  dice state = self->team->ranks;
  for (unsigned turn = 0; turn < 24; turn++) {
    trial test =
        turn % 2 ? random_pull(&state, self->team->ranks, 8)
                 : random_trial(&state, turn / 2 % TCCL_COLLECTIVE_COUNT, self->team->ranks, 11);
    test.listed = turn % 3 ? UINT32_MAX : 1;
    CHECK_OK(run_trial(self, &test));
  }
}

TEST(every_route_takes_lists) {
#define FORCING(NAME, name) "path=" #name,
  static const char *const options[] = {TCCL_ROUTES(FORCING)};
  for (unsigned r = 0; r < COUNT_OF(options); r++) {
    run_team((team){2 + r % 3, options[r], .body = with_lists});
  }
}

TEST(a_local_group_compares_its_lists_block_by_block) {
  const int hosts[] = {TCCL_HOST, TCCL_HOST};
  const float inputs[] = {1, 2};
  float all[4] = {0};
  void *outputs[2][2] = {{&all[0], &all[2]}, {&all[1], &all[3]}};
  const tccl_lists lists[] = {{.outputs = outputs[0]}, {.outputs = outputs[1]}};
  const tccl_call calls[] = {
      {TCCL_ALL_GATHER, TCCL_FLOAT32, .input = &inputs[0], .count = 1, .lists = &lists[0]},
      {TCCL_ALL_GATHER, TCCL_FLOAT32, .input = &inputs[1], .count = 1, .lists = &lists[1]}};
  tccl_group_config config = {sizeof config, .ranks = 2, .timeout_ms = 10000};
  tccl_local_group *local = NULL;
  CHECK_OK(tccl_local_create(&config, hosts, &local));
  CHECK_OK(tccl_local_call(local, calls, NULL));
  CHECK(all[0] == 1 && all[1] == 1 && all[2] == 2 && all[3] == 2);
  outputs[0][1] = &all[3];
  CHECK_ERROR(tccl_local_call(local, calls, NULL), TCCL_BAD_ARGUMENT, "must not overlap");
  tccl_local_destroy(local);
}

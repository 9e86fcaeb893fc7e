/* Ranks that compare what they have posted, as they do before a suspension. */
#include "engine/op_counts.h"

#include "tests/core/support/team.h"

static tccl_status compare(const member *self, const char *step) {
  return tccl_require_balance((tccl_step){engine_of(self)->config.bootstrap, step},
                              tccl_posted_traffic(&engine_of(self)->counts));
}

static void leave_one_end_open(member *self) {
  int64_t word = self->rank;
  const tccl_message send = {true, 2, 0, &word, sizeof word};
  const tccl_message receive = {false, 1, 0, &word, sizeof word};
  if (self->rank == 1) CHECK_OK(exchange_and_wait(self, &send, 1));
  CHECK_ERROR(compare(self, "sent"), TCCL_BAD_ARGUMENT, "rank 1 to rank 2 has not been received");
  if (self->rank == 2) CHECK_OK(exchange_and_wait(self, &receive, 1));
  CHECK_OK(compare(self, "even"));

  receipt pending;
  tccl_completion completion = expect_completion(&pending);
  if (self->rank == 2) CHECK_OK(tccl_host_exchange(self->group, &receive, 1, &completion));
  CHECK_ERROR(compare(self, "awaited"), TCCL_BAD_ARGUMENT, "rank 1 to rank 2 has not been sent");
  if (self->rank == 1) CHECK_OK(exchange_and_wait(self, &send, 1));
  if (self->rank == 2) CHECK_OK(await_completion(&pending));
  CHECK_OK(compare(self, "even again"));
}

TEST(all_ranks_hear_of_a_message_that_lacks_an_end) {
  run_team((team){3, .body = leave_one_end_open});
}

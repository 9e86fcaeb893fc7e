/* Floating sums travel without tags, and one word means "not yet". */
#include <math.h>

#include "tests/core/support/team.h"

enum { WORDS = 3000 };

/* As float32: NaNs with every bit set, zeros, which the empty buffer holds, and whole numbers. */
static void sum_the_reserved_word(member *self) {
  static _Thread_local float input[2 * WORDS];
  static _Thread_local float output[2 * WORDS];
  unsigned ranks = self->team->ranks;
  for (unsigned call = 0; call < 6; call++) {
    for (size_t w = 0; w < WORDS; w++) {
      input[2 * w] = input[2 * w + 1] = (float)((w + call) % 3);
      if ((w + call) % 5 == self->rank) memset(&input[2 * w], 0xff, 2 * sizeof *input);
    }
    tccl_call sum = {TCCL_ALL_REDUCE, TCCL_FLOAT32,     TCCL_SUM,
                     .input = input,  .output = output, .count = COUNT_OF(input)};
    CHECK_OK(tccl_host_call(self->group, &sum, NULL));
    for (size_t i = 0; i < COUNT_OF(output); i++) {
      size_t place = i / 2 + call;
      CHECK(place % 5 < ranks ? isnan(output[i]) : output[i] == (float)(place % 3 * ranks));
    }
  }
  meet(self);
  const char *buffers = engine_of(self)->workspaces[self->rank] + tccl_lamport_offset(ranks, 0);
  for (size_t at = 0; at < 2ULL * TCCL_LAMPORT_BYTES; at++) CHECK_EQUAL(buffers[at], 0);
}

TEST(a_lamport_sum_takes_any_word_and_leaves_its_buffers_clear) {
  for (unsigned ranks = 2; ranks <= 3; ranks++) {
    run_team((team){ranks, "path=one_shot", .body = sum_the_reserved_word});
    run_team((team){ranks, "path=two_shot", .body = sum_the_reserved_word});
  }
}

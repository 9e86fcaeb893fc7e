/* Messages between two ranks, in host memory. */
#include <stdlib.h>

#include "base/clock.h"
#include "tests/core/support/dice.h"
#include "tests/core/support/faults.h"
#include "tests/core/support/team.h"

static tccl_message word_message(bool send, int peer, int tag, int64_t *word) {
  return (tccl_message){send, peer, tag, word, sizeof *word};
}

static void pass(const member *self, tccl_message message) {
  CHECK_OK(exchange_and_wait(self, &message, 1));
}

static void receive_backwards(member *self) {
  enum { TAGS = 5 };
  int64_t words[2 * TAGS];
  tccl_message sends[2 * TAGS];
  for (int m = 0; m < 2 * TAGS; m++) {
    words[m] = m;
    sends[m] = word_message(true, 1, m % TAGS - 1, &words[m]);
  }
  if (self->rank == 0) CHECK_OK(exchange_and_wait(self, sends, COUNT_OF(sends)));
  for (int m = 0; self->rank == 1 && m < 2 * TAGS; m++) {
    int first_with_tag = TAGS - 1 - m / 2;
    pass(self, word_message(false, 0, first_with_tag - 1, words));
    CHECK_EQUAL(words[0], first_with_tag + m % 2 * TAGS);
  }
}

TEST(a_receive_takes_the_first_message_with_its_tag) {
  run_team((team){2, .body = receive_backwards});
}

static void dawdle(void) { tccl_sleep_ns(TCCL_MS_NS / 2); }

/* While rank 1 waits for the last word, it sets the others aside. It asks for the long one when
 * none, some or all of that has arrived, and for the second never. */
static void receive_midway(member *self) {
  enum { WORDS = 1 << 17 };
  uint64_t *words = calloc(WORDS, sizeof *words);
  CHECK(words);
  int64_t word = self->rank;
  bool send = self->rank == 0;
  const tccl_message messages[] = {{send, send, 0, words, WORDS * sizeof *words},
                                   word_message(send, send, 1, &word),
                                   word_message(send, send, 2, &word)};
  for (uint64_t w = 0; send && w < WORDS; w++) words[w] = scramble(w);
  meet(self);
  if (send) at_every_step = dawdle;
  meet(self);
  if (send) {
    CHECK_OK(exchange_and_wait(self, messages, COUNT_OF(messages)));
  } else {
    receipt last;
    tccl_completion completion = expect_completion(&last);
    CHECK_OK(tccl_host_exchange(self->group, &messages[2], 1, &completion));
    tccl_sleep_ns(*(uint64_t *)self->team->context * TCCL_MS_NS);
    pass(self, messages[0]);
    CHECK_OK(await_completion(&last));
  }
  CHECK_EQUAL(word, 0);
  for (uint64_t w = 0; w < WORDS; w++) CHECK_EQUAL(words[w], scramble(w));
  free(words);
}

TEST(a_receive_takes_over_a_message_that_has_begun_to_arrive) {
  for (uint64_t late_ms = 0; late_ms < 100; late_ms = 2 * late_ms + 1) {
    at_every_step = NULL;
    run_team((team){2, .context = &late_ms, .body = receive_midway});
  }
}

static void receive_from_anyone(member *self) {
  int64_t word = 100 + self->rank;
  if (self->rank) {
    pass(self, word_message(true, 0, 7, &word));
    return;
  }
  unsigned heard = 0;
  for (unsigned m = 1; m < self->team->ranks; m++) {
    int sender = 0;
    pass(self, (tccl_message){false, TCCL_ANY_PEER, 7, &word, sizeof word, &sender});
    CHECK_EQUAL(word, 100 + sender);
    heard |= 1U << sender;
  }
  CHECK_EQUAL(heard, 0xe);
}

TEST(a_receive_from_any_rank_names_its_sender) { run_team((team){4, .body = receive_from_anyone}); }

/* Receives come first, and the longest message takes more pieces than a channel holds. */
static void everyone_to_everyone(member *self) {
  const uint64_t lengths[] = {0, 1, 1 << 15, 70001};
  size_t ranks = self->team->ranks;
  for (size_t l = 0; l < COUNT_OF(lengths); l++) {
    uint64_t length = lengths[l];
    uint64_t *words = calloc((ranks + 1) * length + 1, sizeof *words);
    CHECK(words);
    uint64_t *own = words + ranks * length;
    for (uint64_t w = 0; w < length; w++) own[w] = scramble(w) + self->rank;
    tccl_message messages[2 * TCCL_MAX_RANKS];
    for (size_t m = 0; m < 2 * ranks; m++) {
      uint64_t *buffer = m < ranks ? words + m * length : own;
      messages[m] =
          (tccl_message){m >= ranks, (int)(m % ranks), 0, length ? buffer : NULL, length * 8};
    }
    CHECK_OK(exchange_and_wait(self, messages, 2 * ranks));
    for (uint64_t w = 0; w < ranks * length; w++) {
      CHECK_EQUAL(words[w], scramble(w % length) + w / length);
    }
    free(words);
  }
  CHECK_OK(exchange_and_wait(self, NULL, 0));
  CHECK_EQUAL(counter(self, "paths.channel.calls"), 2 * ranks * COUNT_OF(lengths));
}

TEST(a_batch_with_own_empty_and_long_messages) {
  run_team((team){2, .forked = true, .body = everyone_to_everyone});
  run_team((team){1, .body = everyone_to_everyone});
  run_team((team){3, .body = everyone_to_everyone});
}

static void send_too_much(member *self) {
  int64_t words[2] = {self->rank, self->rank};
  tccl_message message = {self->rank == 0, self->rank == 0, 0, words, self->rank ? 8 : 16};
  meet(self);
  tccl_status status = exchange_and_wait(self, &message, 1);
  if (self->rank == 0) status = tccl_host_call(self->group, &(tccl_call){TCCL_BARRIER}, NULL);
  CHECK_ERROR(status, TCCL_FAILED, "rank 0 sends 16 bytes to rank 1, which expects 8");
  CHECK_EQUAL(words[1], self->rank);
}

TEST(a_message_of_another_size_fails_both_ranks) { run_team((team){2, .body = send_too_much}); }

static void await_a_leaver(member *self) {
  int64_t word = 0;
  tccl_message message = word_message(false, 1, 0, &word);
  if (self->rank == 1) return;
  CHECK_ERROR(exchange_and_wait(self, &message, 1), TCCL_FAILED, "rank 1 is gone");
}

TEST(a_receive_from_a_rank_that_left_names_it) { run_team((team){2, .body = await_a_leaver}); }

static void ignore(void *context, const char *error) { (void)context, (void)error; }

/* Some sends pass the check, and are posted only after the earlier ones have been given up. */
static void send_into_a_failure(member *self) {
  static int64_t word;
  tccl_message message = word_message(true, 1, 0, &word);
  meet(self);
  if (self->rank == 1) return;
  while (!tccl_host_exchange(self->group, &message, 1, &(tccl_completion){NULL, ignore})) {
  }
  CHECK_CONTAINS(tccl_last_error(), "rank 1 is gone");
}

TEST(sends_may_go_on_while_their_group_fails) {
  for (unsigned life = 0; life < 20; life++) run_team((team){2, .body = send_into_a_failure});
}

#include "tests/core/support/trial.h"

#include <math.h>
#include <stdlib.h>

#include "plan/traits.h"
#include "tests/core/support/oracle.h"
#include "tests/core/support/pacer.h"

enum { GUARD_ELEMENTS = 16, GUARD = 0x5a, SCRIBBLE = 0xc3 };

trial random_trial(dice *state, tccl_collective collective, unsigned ranks, unsigned bits) {
  trial test = {.what = random_pattern(state, collective, ranks, bits)};
  test.seed = roll(state);
  test.misaligned = one_in(state, 3);
  test.queued = one_in(state, 4);
  test.listed = test.seed % 3 ? 0 : (uint32_t)(test.seed >> 32);
  do {
    test.dtype = (tccl_dtype)roll_below(state, TCCL_DTYPE_COUNT);
    test.op = (tccl_op)roll_below(state, TCCL_OP_COUNT);
  } while (reduces(collective) && !tccl_can_reduce(test.dtype, test.op));
  return test;
}

trial random_pull(dice *state, unsigned ranks, unsigned bits) {
  static const tccl_collective served[] = {TCCL_ALL_REDUCE, TCCL_ALL_REDUCE, TCCL_REDUCE_SCATTER,
                                           TCCL_ALL_GATHER, TCCL_ALL_TO_ALL};
  tccl_collective collective = served[roll_below(state, COUNT_OF(served))];
  trial test = random_trial(state, collective, ranks, bits);
  if (reduces(collective)) test.dtype = (tccl_dtype)roll_below(state, TCCL_FLOAT32 + 1);
  test.op = !(ranks & (ranks - 1)) && one_in(state, 3) ? TCCL_AVG : TCCL_SUM;
  test.alone = one_in(state, 2);
  uint32_t in_place = test.what.in_place;
  uint64_t vectors = 1 + roll_size(state, bits);
  test.what = even_pattern(collective, ranks, vectors * 16 / tccl_dtype_of(test.dtype)->bytes);
  test.what.in_place = in_place;
  return test;
}

void pace_randomly(dice *state, trial *test, unsigned bits) {
  tccl_collective collective = test->what.collective;
  if (collective != TCCL_ALL_REDUCE && collective != TCCL_REDUCE_SCATTER &&
      collective != TCCL_ALL_GATHER)
    return;
  test->pacing = (tccl_pacing){NULL, 1 + roll_below(state, 3), 8 + roll_size(state, bits),
                               1 + (int)roll_below(state, 5)};
}

static size_t element_bytes(const trial *test) { return tccl_dtype_of(test->dtype)->bytes; }

static bool is_float(const trial *test) {
  return tccl_dtype_of(test->dtype)->kind == TCCL_KIND_FLOAT;
}

static placement place_trial(const trial *test, unsigned rank) {
  return place(&test->what, rank, GUARD_ELEMENTS + (test->misaligned ? rank + 1 : 0));
}

size_t trial_bytes(const trial *test, unsigned rank) {
  return place_trial(test, rank).total * element_bytes(test);
}

/* Mostly of like magnitude, so that the order and the precision of a sum show in its bits. */
static double random_float(uint64_t bits) {
  static const double special[] = {0.0, -0.0, 0.0, -0.0, NAN, INFINITY, -INFINITY, 0x1p-24};
  if (bits % 16 == 0) return special[bits / 16 % COUNT_OF(special)];
  return ldexp((double)(int64_t)bits, (int)(bits / 16 % 8) - 66);
}

static uint64_t input_of(const trial *test, unsigned rank, uint64_t index) {
  uint64_t bits = scramble(test->seed + index * TCCL_MAX_RANKS + rank);
  if (test->dtype == TCCL_BOOL) return bits & 1;
  if (!is_float(test) || !reduces(test->what.collective)) {
    return bits >> (64 - 8 * element_bytes(test));
  }
  return encode_float(test->dtype, test->any_order ? (double)(bits % 15) - 7 : random_float(bits));
}

static double factor_of(const trial *test, unsigned rank) {
  double whole = (double)(scramble(test->seed - 1 - rank) % 2001) - 1000;
  return is_float(test) ? whole / 333 : whole;
}

static void check_output(const trial *test, unsigned rank, const char *output, uint64_t count) {
  size_t bytes = element_bytes(test);
  bool reduced = reduces(test->what.collective);
  double factors[TCCL_MAX_RANKS];
  for (unsigned r = 0; r < TCCL_MAX_RANKS; r++) factors[r] = factor_of(test, r);
  for (uint64_t i = 0; i < count; i++) {
    origin from = origin_of(&test->what, rank, i);
    uint64_t terms[TCCL_MAX_RANKS];
    terms[0] = input_of(test, from.first, from.index);
    for (unsigned t = 1; t < from.ranks; t++) terms[t] = input_of(test, t, from.index);
    uint64_t expected =
        reduced ? reduce_terms(test->dtype, test->op, terms, factors, from.ranks) : terms[0];
    uint64_t actual = 0;
    memcpy(&actual, output + i * bytes, bytes);
    CHECK_THAT(reduced ? same_element(test->dtype, actual, expected) : actual == expected,
               "wrong result: element %" PRIu64 " is %#" PRIx64 ", not %#" PRIx64, i, actual,
               expected);
  }
}

/* Moves each block of that buffer into an allocation of its own, or back. This rank's stays, since
 * it may be in place. */
static void move_blocks(const member *self, const tccl_call *call, tccl_buffer buffer, bool back,
                        void **blocks) {
  bool input = buffer == TCCL_INPUT;
  const uint64_t *counts = input && call->send_counts ? call->send_counts : call->counts;
  size_t element = tccl_dtype_of(call->dtype)->bytes;
  char *whole = input ? (char *)call->input : call->output;
  for (unsigned r = 0; r < self->team->ranks; r++) {
    size_t bytes = (counts ? counts[r] : call->count) * element;
    size_t skew = (uintptr_t)whole % TCCL_BULK_ALIGNMENT;
    if (r == self->rank) {
      blocks[r] = whole;
    } else if (back) {
      memcpy(whole, blocks[r], bytes);
      free((char *)blocks[r] - skew);
    } else {
      char *apart = malloc(skew + bytes + !bytes);
      CHECK(apart);
      blocks[r] = memcpy(apart + skew, whole, bytes);
      memset(whole, SCRIBBLE, bytes);
    }
    whole += bytes;
  }
}

static tccl_status call_with_lists(const member *self, const trial *test, tccl_call call) {
  const tccl_collective_traits *traits = tccl_collective_of(call.collective);
  bool has_all = !tccl_has_root(call.collective) || call.root == (int)self->rank;
  const bool listed[] = {has_all && traits->input == TCCL_ALL_BLOCKS,
                         has_all && traits->output == TCCL_ALL_BLOCKS};
  void *blocks[2][TCCL_MAX_RANKS];
  const tccl_lists lists = {listed[TCCL_INPUT] ? (const void *const *)blocks[TCCL_INPUT] : NULL,
                            listed[TCCL_OUTPUT] ? blocks[TCCL_OUTPUT] : NULL};
  call.lists = &lists;
  for (unsigned b = TCCL_INPUT; b <= TCCL_OUTPUT; b++) {
    if (listed[b]) move_blocks(self, &call, b, false, blocks[b]);
  }
  tccl_status status =
      test->queued ? call_and_wait(self, &call) : tccl_host_call(self->group, &call, NULL);
  for (unsigned b = TCCL_INPUT; b <= TCCL_OUTPUT; b++) {
    if (listed[b]) move_blocks(self, &call, b, true, blocks[b]);
  }
  return status;
}

static tccl_status make_call(const member *self, const trial *test, const char *input,
                             char *output) {
  uint64_t send_counts[TCCL_MAX_RANKS];
  tccl_call call = call_of(&test->what, self->rank, send_counts);
  call.dtype = test->dtype;
  call.op = test->op;
  call.flags = test->alone ? TCCL_CALL_ALONE : 0;
  call.input = input;
  call.output = output;
  double factor = factor_of(test, self->rank);
  call.factor = self->rank % 2 ? 0 : factor;
  call.factor_at = self->rank % 2 ? &factor : NULL;
  if (test->pacing.ctas) return run_paced(self, call, test->pacing, test->peeks);
  if (test->listed & tccl_rank_bit(self->rank)) return call_with_lists(self, test, call);
  return test->queued ? call_and_wait(self, &call) : tccl_host_call(self->group, &call, NULL);
}

tccl_status run_trial_in(const member *self, const trial *test, char *memory) {
  doing("rank %u: %s, %s, %s, seed %" PRIu64 ", options \"%s\"", self->rank,
        describe_pattern(&test->what).chars, tccl_dtype_of(test->dtype)->name,
        tccl_op_name(test->op), test->seed, self->options ? self->options : "");
  size_t bytes = element_bytes(test);
  placement at = place_trial(test, self->rank);
  size_t total = at.total * bytes;
  memset(memory, GUARD, total);
  for (uint64_t i = 0; i < at.inputs; i++) {
    uint64_t element = input_of(test, self->rank, i);
    memcpy(memory + (at.input_at + i) * bytes, &element, bytes);
  }
  char *before = malloc(total);
  CHECK(before);
  memcpy(before, memory, total);

  char *output = memory + at.output_at * bytes;
  tccl_status status = make_call(self, test, memory + at.input_at * bytes, output);
  if (!status) check_output(test, self->rank, output, at.outputs);
  memcpy(before + at.output_at * bytes, output, at.outputs * bytes);
  CHECK_THAT(!memcmp(before, memory, total), "bytes outside the output have changed");
  free(before);
  memset(memory, SCRIBBLE, total);
  return status;
}

tccl_status run_trial(const member *self, const trial *test) {
  char *memory = malloc(trial_bytes(test, self->rank));
  CHECK(memory);
  tccl_status status = run_trial_in(self, test, memory);
  free(memory);
  return status;
}

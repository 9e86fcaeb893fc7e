/* Every collective, path, type and operator against the oracle. */
#include <math.h>

#include "device/layout.h"
#include "plan/traits.h"
#include "tests/core/support/oracle.h"
#include "tests/core/support/trial.h"

typedef struct route {
  const char *options, *counter;
} route;

static const route routes[] = {
    {"path=one_shot", "paths.one_shot.calls"},
    {"path=direct", "paths.direct.calls"},
    {"path=staged", "paths.staged.calls"},
    {"path=one_shot gate=always", "paths.one_shot.calls"},
    {"path=direct gate=always min_ctas=5", "paths.direct.calls"},
    {"path=staged gate=always min_ctas=3 staging_bytes=1048576", "paths.staged.calls"},
};
enum { PLAIN_ROUTES = 3, REDUCTIONS = (unsigned)TCCL_DTYPE_COUNT * TCCL_OP_COUNT };

static void on_routes(size_t count, unsigned ranks, void (*body)(member *)) {
  for (size_t r = 0; r < count; r++) {
    run_team((team){ranks, routes[r].options, .context = (void *)&routes[r], .body = body});
  }
}

static void run_on_route(const member *self, const trial *test) {
  const route *forced = self->team->context;
  const char *path = forced->counter;
  bool private_counts = test->what.collective == TCCL_ALL_TO_ALL && test->what.uneven;
  if (private_counts && strstr(path, "one_shot")) path = "paths.direct.calls";
  if (test->what.collective == TCCL_BARRIER) path = "paths.one_shot.calls";
  uint64_t calls = counter(self, path);
  uint64_t gated = counter(self, "gated_calls");
  CHECK_OK(run_trial(self, test));
  CHECK_EQUAL(counter(self, path), calls + 1);
  CHECK_EQUAL(counter(self, "gated_calls"), gated + (strstr(forced->options, "gate") != NULL));
}

static void every_collective(member *self) {
  unsigned ranks = self->team->ranks;
  dice state = ranks + strlen(self->options) * TCCL_MAX_RANKS;
  for (unsigned turn = 0; turn < (ranks > 4 ? 1U : 4U) * TCCL_COLLECTIVE_COUNT; turn++) {
    trial test = random_trial(&state, turn % TCCL_COLLECTIVE_COUNT, ranks, ranks > 4 ? 8 : 11);
    run_on_route(self, &test);
  }
}

TEST(every_collective_on_every_path) {
  for (unsigned ranks = 1; ranks <= 4; ranks++) {
    on_routes(COUNT_OF(routes), ranks, every_collective);
  }
  on_routes(PLAIN_ROUTES, 7, every_collective);
  on_routes(PLAIN_ROUTES, TCCL_MAX_RANKS, every_collective);
}

static void every_collective_anyhow(member *self) {
  dice state = self->team->ranks;
  for (unsigned turn = 0; turn < 6 * TCCL_COLLECTIVE_COUNT; turn++) {
    trial test = random_trial(&state, turn % TCCL_COLLECTIVE_COUNT, self->team->ranks, 14);
    CHECK_OK(run_trial(self, &test));
  }
}

/* From the table, so that a new route is tried wherever it serves. */
TEST(every_route_computes_every_collective) {
#define FORCING(NAME, name) "path=" #name,
  static const char *const options[] = {TCCL_ROUTES(FORCING)};
  for (unsigned r = 0; r < COUNT_OF(options); r++) {
    run_team((team){2, options[r], .body = every_collective_anyhow});
    run_team((team){3, options[r], .body = every_collective_anyhow});
  }
}

TEST(every_collective_between_processes) {
  for (size_t r = 0; r < COUNT_OF(routes); r++) {
    if (!strstr(routes[r].options, "staged")) continue;
    run_team((team){3, routes[r].options, .forked = true, .context = (void *)&routes[r],
                    .body = every_collective});
  }
}

static void every_reduction(member *self) {
  for (unsigned pair = 0; pair < REDUCTIONS; pair++) {
    trial test = {even_pattern(TCCL_ALL_REDUCE, self->team->ranks, 301), pair / TCCL_OP_COUNT,
                  pair % TCCL_OP_COUNT, .seed = scramble(pair)};
    if (tccl_can_reduce(test.dtype, test.op)) run_on_route(self, &test);
  }
}

TEST(every_type_and_operator_on_every_path) {
  on_routes(PLAIN_ROUTES, 1, every_reduction);
  on_routes(PLAIN_ROUTES, 3, every_reduction);
}

static void in_two_shots(member *self) {
  dice state = self->team->ranks;
  for (unsigned turn = 0; turn < 16; turn++) {
    trial test = random_trial(&state, TCCL_ALL_REDUCE, self->team->ranks, 12);
    if (test.what.counts[0][0]) run_on_route(self, &test);
  }
  if (self->team->ranks == 3) every_reduction(self);
}

TEST(an_all_reduce_in_two_shots) {
  static const route forced[] = {{"path=two_shot", "paths.two_shot.calls"},
                                 {"path=two_shot gate=always", "paths.two_shot.calls"}};
  const unsigned sizes[] = {2, 3, 7, TCCL_MAX_RANKS};
  for (size_t s = 0; s < COUNT_OF(sizes); s++) {
    const route *taken = &forced[s % 2];
    run_team((team){sizes[s], taken->options, .context = (void *)taken, .body = in_two_shots});
  }
}

/* The CPU runs its CTAs one after another, as a GPU with room for only one would. */
static void in_turns(member *self) {
  engine_of(self)->config.budget.ll_ctas = 5;
  const uint64_t counts[] = {1501, 4096, 20011};
  for (size_t c = 0; c < COUNT_OF(counts); c++) {
    trial test = {even_pattern(TCCL_ALL_REDUCE, self->team->ranks, counts[c]), TCCL_FLOAT32,
                  .seed = c};
    CHECK_OK(run_trial(self, &test));
  }
  CHECK_EQUAL(counter(self, "paths.two_shot.calls"), COUNT_OF(counts));
}

TEST(two_shots_need_no_two_ctas_of_a_rank_at_once) {
  run_team((team){3, "path=two_shot", .body = in_turns});
}

static bool tma_computes(tccl_dtype dtype, tccl_op op) {
  const tccl_dtype_traits *traits = tccl_dtype_of(dtype);
  if (traits->kind == TCCL_KIND_FLOAT) return op == TCCL_SUM;
  return traits->bytes >= 4 && op != TCCL_AVG && op != TCCL_PREMUL_SUM && op != TCCL_PRODUCT;
}

static void reductions_by_tma(member *self) {
  dice state = 1;
  for (unsigned pair = 0; pair < REDUCTIONS; pair++) {
    tccl_collective collective = one_in(&state, 2) ? TCCL_ALL_REDUCE : TCCL_REDUCE_SCATTER;
    trial test = {even_pattern(collective, self->team->ranks, 64ULL * self->team->ranks),
                  pair / TCCL_OP_COUNT, pair % TCCL_OP_COUNT, .any_order = true};
    test.seed = roll(&state);
    test.what.in_place = (uint32_t)roll(&state);
    test.misaligned = one_in(&state, 8);
    if (!tccl_can_reduce(test.dtype, test.op)) continue;
    uint64_t calls = counter(self, "paths.tma_reduce.calls");
    CHECK_OK(run_trial(self, &test));
    bool by_tma = tma_computes(test.dtype, test.op) && !test.misaligned;
    CHECK_EQUAL(counter(self, "paths.tma_reduce.calls"), calls + by_tma);
  }
}

TEST(tma_reduces_what_it_can_and_nothing_else) {
  run_team((team){2, "path=direct reduction=tma", .body = reductions_by_tma});
  run_team((team){3, "path=direct reduction=tma min_ctas=4", .body = reductions_by_tma});
}

static void many_windows(member *self) {
  const tccl_collective collectives[] = {TCCL_ALL_REDUCE, TCCL_ALL_GATHER};
  const uint64_t counts[] = {200003, 70001};
  for (size_t c = 0; c < COUNT_OF(collectives); c++) {
    trial test = {even_pattern(collectives[c], 2, counts[c]), TCCL_INT64, TCCL_SUM};
    test.what.in_place = 1;
    run_on_route(self, &test);
  }
}

TEST(a_call_larger_than_the_staging) {
  const route *small = &routes[COUNT_OF(routes) - 1];
  run_team((team){2, small->options, .context = (void *)small, .body = many_windows});
}

static void one_large_term(member *self) {
  uint16_t value = (uint16_t)encode_float(TCCL_BFLOAT16, self->rank ? 1 : 256);
  tccl_call call = {TCCL_ALL_REDUCE, TCCL_BFLOAT16, .input = &value, .output = &value, .count = 1};
  CHECK_OK(tccl_host_call(self->group, &call, NULL));
  CHECK(decode_float(TCCL_BFLOAT16, value) == 264);
}

TEST(bfloat16_is_summed_in_float32) { on_routes(PLAIN_ROUTES, 8, one_large_term); }

static void queue_many(member *self) {
  enum { CALLS = 20 };
  receipt pending[CALLS];
  int64_t value = 1;
  tccl_call call = {TCCL_ALL_REDUCE, TCCL_INT64, .input = &value, .output = &value, .count = 1};
  for (unsigned c = 0; c < CALLS; c++) {
    tccl_completion completion = expect_completion(&pending[c]);
    CHECK_OK(tccl_host_call(self->group, &call, &completion));
  }
  CHECK_OK(tccl_host_call(self->group, &call, NULL));
  CHECK_EQUAL(value, 2 << CALLS);
  for (unsigned c = 0; c < CALLS; c++) CHECK_OK(await_completion(&pending[c]));
}

TEST(a_blocking_call_follows_the_queued_ones) { run_team((team){2, .body = queue_many}); }

static void differ_in_count(member *self) {
  float values[8] = {0};
  tccl_call call = {TCCL_ALL_REDUCE, TCCL_FLOAT32, .input = values, .output = values + 4,
                    .count = self->rank == 1 ? 3 : 4};
  meet(self);
  CHECK_ERROR(call_and_wait(self, &call), TCCL_FAILED, "call 1: ");
  CHECK_CONTAINS(tccl_last_error(), "rank 1 has all_reduce of 3 float32 (SUM)");
  CHECK_CONTAINS(tccl_last_error(), "all_reduce of 4 float32 (SUM)");
  for (unsigned v = 0; v < 8; v++) CHECK(!isnan(values[v]) == (v < 4 || v >= 4 + call.count));
  CHECK_ERROR(tccl_host_call(self->group, &call, NULL), TCCL_FAILED, "call 1: ");
}

TEST(a_mismatch_is_named_and_poisons_the_output) {
  on_routes(COUNT_OF(routes), 3, differ_in_count);
}

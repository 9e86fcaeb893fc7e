/* All ranks in one process, driven by one thread. */
#include <pthread.h>
#include <stdlib.h>

#include "tests/core/support/pattern.h"
#include "tests/core/support/team.h"

enum { RANKS = 3 };
static const int hosts[] = {TCCL_HOST, TCCL_HOST, TCCL_HOST};

static tccl_group_config config_of(int ranks) {
  return (tccl_group_config){sizeof(tccl_group_config), .ranks = ranks, .timeout_ms = 15000};
}

static tccl_local_group *make_group(int ranks) {
  tccl_local_group *local = NULL;
  tccl_group_config config = config_of(ranks);
  CHECK_OK(tccl_local_create(&config, hosts, &local));
  return local;
}

static uint32_t term(unsigned rank, uint64_t index) {
  return (uint32_t)((index + 1) * 2654435761U) >> rank;
}

static void check_outputs(const pattern *what, unsigned rank, const uint32_t *outputs) {
  for (uint64_t at = 0; at < place(what, rank, 0).outputs; at++) {
    origin from = origin_of(what, rank, at);
    uint32_t expected = 0;
    for (unsigned r = 0; r < from.ranks; r++) expected += term(from.first + r, from.index);
    CHECK_EQUAL(outputs[at], expected);
  }
}

static void run_pattern(tccl_local_group *local, const pattern *what) {
  tccl_call calls[RANKS] = {0};
  uint32_t *memory[RANKS] = {0};
  uint64_t send_counts[RANKS][TCCL_MAX_RANKS];
  doing("%s", describe_pattern(what).chars);
  for (unsigned rank = 0; rank < what->ranks; rank++) {
    placement at = place(what, rank, 1);
    memory[rank] = calloc(at.total + 1, sizeof(uint32_t));
    CHECK(memory[rank]);
    for (uint64_t i = 0; i < at.inputs; i++) memory[rank][at.input_at + i] = term(rank, i);
    calls[rank] = call_of(what, rank, send_counts[rank]);
    calls[rank].dtype = TCCL_UINT32;
    calls[rank].input = memory[rank] + at.input_at;
    calls[rank].output = memory[rank] + at.output_at;
  }
  CHECK_OK(tccl_local_call(local, calls, NULL));
  for (unsigned rank = 0; rank < what->ranks; rank++) {
    check_outputs(what, rank, calls[rank].output);
    free(memory[rank]);
  }
}

TEST(a_local_group_runs_every_collective) {
  dice state = {1};
  for (unsigned ranks = 1; ranks <= RANKS; ranks++) {
    tccl_local_group *local = make_group((int)ranks);
    for (unsigned round = 0; round < 4 * TCCL_COLLECTIVE_COUNT; round++) {
      pattern what = random_pattern(&state, round % TCCL_COLLECTIVE_COUNT, ranks, 16);
      run_pattern(local, &what);
    }
    tccl_local_destroy(local);
  }
}

static void *reduce_often(void *local) {
  static _Atomic unsigned callers;
  pattern what = even_pattern(TCCL_ALL_REDUCE, RANKS, 5 + callers++);
  for (unsigned round = 0; round < 50; round++) run_pattern(local, &what);
  return NULL;
}

TEST(two_threads_may_call_one_local_group) {
  tccl_local_group *local = make_group(RANKS);
  pthread_t other = 0;
  CHECK(!pthread_create(&other, NULL, reduce_often, local));
  reduce_often(local);
  pthread_join(other, NULL);
  tccl_local_destroy(local);
}

TEST(local_calls_that_do_not_fit_are_refused_and_the_group_goes_on) {
  int32_t a[4] = {0};
  int32_t b[4] = {0};
  const uint64_t even[] = {1, 1};
  const uint64_t uneven[] = {0, 1};
  const tccl_call sum = {TCCL_ALL_REDUCE, TCCL_INT32, .input = a, .output = a, .count = 2};
  const struct {
    tccl_call calls[2];
    const char *words;
  } cases[] = {
      {{sum, {TCCL_ALL_REDUCE, TCCL_INT32, .input = b, .output = b, .count = 3}},
       "rank 1 has all_reduce of 3 int32 (SUM), but rank 0 has all_reduce of 2 int32 (SUM)"},
      {{sum, {TCCL_ALL_REDUCE, TCCL_INT32, .input = b, .count = 2}}, "rank 1: output is NULL"},
      {{sum, {TCCL_ALL_REDUCE, TCCL_INT32, .input = a + 1, .output = b, .count = 2}},
       "the output of rank 0 must not overlap a buffer of rank 1"},
      {{{TCCL_ALL_TO_ALL, .input = a, .output = a + 2, .counts = even, .send_counts = even},
        {TCCL_ALL_TO_ALL, .input = b, .output = b + 2, .counts = uneven, .send_counts = even}},
       "rank 0 sends 2 bytes to rank 1, which expects 0"},
  };
  tccl_local_group *local = make_group(2);
  for (size_t c = 0; c < COUNT_OF(cases); c++) {
    CHECK_ERROR(tccl_local_call(local, cases[c].calls, NULL), TCCL_BAD_ARGUMENT, cases[c].words);
  }
  pattern what = even_pattern(TCCL_ALL_REDUCE, 2, 5);
  run_pattern(local, &what);

  CHECK(!tccl_local_rank(local, 2));
  tccl_group_abort(tccl_local_rank(local, 1));
  const tccl_call barriers[2] = {{TCCL_BARRIER}, {TCCL_BARRIER}};
  CHECK_ERROR(tccl_local_call(local, barriers, NULL), TCCL_FAILED, "rank 1 aborted");
  tccl_local_destroy(local);
}

TEST(a_bad_local_config_is_refused) {
  tccl_local_group *local = NULL;
  tccl_group_config config = config_of(TCCL_MAX_RANKS + 1);
  CHECK_ERROR(tccl_local_create(&config, hosts, &local), TCCL_BAD_ARGUMENT, "has 17 devices");
  config.ranks = 2;
  CHECK_ERROR(tccl_local_create(&config, (int[]){TCCL_HOST, 0}, &local), TCCL_BAD_ARGUMENT,
              "all GPUs, or all the host");
  config.settings = &(tccl_setting){"max_ctas", "0"};
  config.setting_count = 1;
  CHECK_ERROR(tccl_local_create(&config, hosts, &local), TCCL_BAD_ARGUMENT, "max_ctas");
  CHECK(!local);
}

TEST(structs_of_other_versions_work_or_are_refused) {
  struct {
    tccl_group_config config;
    uint64_t later;
  } newer = {config_of(1)};
  tccl_local_group *local = NULL;
  newer.config.struct_bytes = sizeof newer;
  CHECK_OK(tccl_local_create(&newer.config, hosts, &local));
  CHECK_ERROR(tccl_local_call(local, &(tccl_call){.reserved[0] = 1}, NULL), TCCL_BAD_ARGUMENT,
              "the call has fields that tccl " TCCL_VERSION " does not know");
  tccl_local_destroy(local);
  newer.later = 1;
  CHECK_ERROR(tccl_local_create(&newer.config, hosts, &local), TCCL_BAD_ARGUMENT,
              "the config has fields");

  tccl_group_config older = config_of(1);
  older.struct_bytes = offsetof(tccl_group_config, tunings);
  older.tuning_count = 1; /* not part of the struct, so never read */
  CHECK_OK(tccl_local_create(&older, hosts, &local));
  tccl_local_destroy(local);
}

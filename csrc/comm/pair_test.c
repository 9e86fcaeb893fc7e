#include "comm/pair_test.h"

#include <stdlib.h>

#include "comm/request.h"
#include "memory/segments.h"

enum { BLOCK_WORDS = 512, WINDOW_BYTES = 1024, STAGING_BYTES = 64 << 10 };

static const tccl_path paths[] = {TCCL_PATH_ONE_SHOT, TCCL_PATH_STAGED, TCCL_PATH_DIRECT,
                                  TCCL_PATH_ONE_SHOT, TCCL_PATH_STAGED, TCCL_PATH_DIRECT};

static_assert(sizeof paths / sizeof *paths + 1 == TCCL_PAIR_TEST_CALLS, "a barrier ends the test");
static_assert(2 * TCCL_MAX_RANKS * WINDOW_BYTES <= STAGING_BYTES, "the buffers lie past the slots");

typedef struct trial {
  tccl_engine *engine;
  const tccl_member *member;
  uint64_t words[TCCL_MAX_RANKS * BLOCK_WORDS];
  tccl_plans plans;
  tccl_schedule schedule;
} trial;

static uint64_t word_from(unsigned rank, unsigned round, unsigned index) {
  return tccl_hash((uint64_t[]){rank, round, index}, 3);
}

/* The buffers are in the workspace, which every peer has mapped. */
static tccl_status run_on_path(trial *test, const tccl_call *call, tccl_path path) {
  tccl_engine *engine = test->engine;
  tccl_request request;
  TCCL_TRY(tccl_make_request(test->member, call, &request));
  tccl_budget budget = {
      path == TCCL_PATH_ONE_SHOT ? TCCL_ALGORITHM_BIT(ONE_SHOT) : TCCL_ALGORITHM_BIT(DIRECT),
      .min_ctas = 1,
      .max_ctas = 1,
      .cta_bytes = 1,
      .ll_ctas = 1,
      .staging_bytes = STAGING_BYTES,
      .window_limit = WINDOW_BYTES};
  tccl_schedule_shape(&request.shape, &budget, &test->plans, &test->schedule);
  tccl_engine_complete(engine, &test->schedule, &request.launch);
  for (unsigned b = TCCL_INPUT; b <= TCCL_OUTPUT; b++) {
    uintptr_t workspace = (uintptr_t)engine->workspaces[engine->comm.rank];
    request.launch.locations[b] =
        (tccl_location){path == TCCL_PATH_DIRECT ? TCCL_WORKSPACE_SLOT : TCCL_UNSHARED_SLOT, 1,
                        (uintptr_t)request.launch.buffers[b] - workspace};
  }
  return engine->ops->run_now(engine, &request, &test->schedule);
}

static tccl_status gather_and_compare(trial *test, unsigned round) {
  const tccl_engine *engine = test->engine;
  const tccl_memory *memory = &engine->memory;
  const size_t block_bytes = BLOCK_WORDS * sizeof(uint64_t);
  char *input =
      engine->workspaces[engine->comm.rank] + engine->comm.layout.staging_offset + STAGING_BYTES;
  char *output = input + block_bytes;
  for (unsigned w = 0; w < BLOCK_WORDS; w++)
    test->words[w] = word_from(engine->comm.rank, round, w);
  TCCL_TRY(memory->driver->write(memory->device, input, test->words, block_bytes));

  tccl_call call = {TCCL_ALL_GATHER, TCCL_UINT64, .input = input, .output = output,
                    .count = BLOCK_WORDS};
  TCCL_TRY(run_on_path(test, &call, paths[round]));

  TCCL_TRY(
      memory->driver->read(memory->device, test->words, output, engine->comm.ranks * block_bytes));
  for (unsigned w = 0; w < engine->comm.ranks * BLOCK_WORDS; w++) {
    if (test->words[w] == word_from(w / BLOCK_WORDS, round, w % BLOCK_WORDS)) continue;
    return tccl_error(TCCL_FAILED, "in the pair test at set-up, data from rank %u arrived wrong",
                      w / BLOCK_WORDS);
  }
  return TCCL_OK;
}

/* Messages may be under way already, and keep their counts. */
static tccl_status forget_counts(const tccl_engine *engine) {
  static_assert(TCCL_PATH_CHANNEL + 1 == TCCL_PATH_COUNT, "the collectives' paths come first");
  const tccl_memory *memory = &engine->memory;
  const tccl_counters zeros = {0};
  tccl_counters *counters = &engine->comm.state->counters;
  TCCL_TRY(memory->driver->write(memory->device, counters->paths, &zeros,
                                 TCCL_PATH_CHANNEL * sizeof(tccl_tally)));
  return memory->driver->write(memory->device, counters->staged_because, &zeros,
                               sizeof zeros.staged_because);
}

static tccl_status run_trial(trial *test) {
  for (unsigned round = 0; round < sizeof paths / sizeof *paths; round++) {
    TCCL_TRY(gather_and_compare(test, round));
  }
  /* No rank passes until all have compared. */
  TCCL_TRY(run_on_path(test, &(tccl_call){.collective = TCCL_BARRIER}, TCCL_PATH_ONE_SHOT));
  return forget_counts(test->engine);
}

tccl_status tccl_test_pairs(tccl_engine *engine, const tccl_member *member) {
  trial *test = calloc(1, sizeof *test);
  if (!test) return tccl_system_error("allocating the pair test");
  test->engine = engine;
  test->member = member;
  tccl_status status = run_trial(test);
  free(test);
  return status;
}

/* What lowering does for speed. */
#include <stdlib.h>

#include "tests/core/plan/trace.h"
#include "tests/core/support/harness.h"

enum { LARGE = 1 << 22, PIPELINE_BYTES = 6 << 15, CACHED_BYTES = 1 << 16 };

static const planned_call *plan_even(tccl_collective collective, unsigned ranks, uint64_t count,
                                     unsigned ctas, bool accumulating) {
  pattern what = even_pattern(collective, ranks, count);
  doing("%s", describe_pattern(&what).chars);
  tccl_budget budget = {.min_ctas = 1,
                        .max_ctas = ctas,
                        .pipeline_bytes = PIPELINE_BYTES,
                        .cta_bytes = 1 << 15,
                        .staging_bytes = 24 << 20,
                        .window_limit = UINT64_MAX,
                        .cached_bytes = CACHED_BYTES};
  return plan_call(&what, budget, accumulating);
}

static void check_one_entry(tccl_collective collective, unsigned ranks, unsigned sources) {
  const planned_call *call = plan_even(collective, ranks, LARGE, 16, false);
  for (unsigned rank = 0; rank < ranks; rank++) {
    const tccl_program *program = &call->schedules[rank].programs[TCCL_OWN_PROGRAM];
    CHECK_EQUAL(program->entry_count, 1);
    CHECK_EQUAL(program->entries[0].sources, sources);
    CHECK_EQUAL(program->entries[0].destinations, ranks);
  }
}

TEST(one_load_fans_out_to_every_rank) {
  for (unsigned ranks = 2; ranks <= TCCL_MAX_RANKS; ranks++) {
    check_one_entry(TCCL_ALL_GATHER, ranks, 1);
    check_one_entry(TCCL_ALL_REDUCE, ranks, ranks);
  }
}

static void check_one_peer_per_cta(const planned_call *call) {
  uint32_t peers[TCCL_MAX_RANKS][TCCL_MAX_CTAS] = {{0}};
  trace run = trace_call(call, DIRECT);
  for (size_t t = 0; t < run.count; t++) {
    const movement *one = &run.transfers[t];
    peers[one->rank][one->cta] |= tccl_rank_bit(owner_of(one->addresses[0]));
  }
  free(run.transfers);
  for (unsigned rank = 0; rank < call->what.ranks; rank++) {
    for (unsigned cta = 0; cta < call->budget.max_ctas; cta++) {
      CHECK_EQUAL(__builtin_popcount(peers[rank][cta]), 1);
    }
  }
}

TEST(peers_land_on_separate_ctas) {
  for (unsigned ranks = 2; ranks <= TCCL_MAX_RANKS; ranks++) {
    check_one_peer_per_cta(plan_even(TCCL_ALL_TO_ALL, ranks, LARGE, 2 * ranks, false));
  }
}

/* With a CTA for each peer. */
static void check_accumulations(unsigned ranks) {
  unsigned terms = ranks - 1;
  uint64_t count = (uint64_t)terms * CACHED_BYTES;
  trace run = trace_call(plan_even(TCCL_REDUCE_SCATTER, ranks, count, terms, true), ACCUMULATING);
  uint32_t first_peers[TCCL_MAX_RANKS] = {0};
  unsigned counts[TCCL_MAX_RANKS][TCCL_MAX_RANKS] = {{0}};
  for (const movement *one = run.transfers; one != run.transfers + run.count; one++) {
    if (one->operation != TCCL_ACCUMULATE) continue;
    unsigned earlier = counts[one->rank][one->cta]++;
    CHECK_EQUAL(one->bytes, terms == 1 ? count * sizeof(int32_t) : CACHED_BYTES);
    if (!earlier) first_peers[one->rank] |= tccl_rank_bit(owner_of(one->addresses[0]));
    if (earlier % terms) CHECK_EQUAL(one->addresses[1], one[-1].addresses[1]);
  }
  free(run.transfers);
  for (unsigned rank = 0; rank < ranks; rank++) {
    CHECK_EQUAL(first_peers[rank], tccl_all_ranks(ranks) & ~tccl_rank_bit(rank));
  }
}

TEST(a_window_gets_all_its_terms_at_once_and_ctas_start_at_different_peers) {
  for (unsigned ranks = 2; ranks <= TCCL_MAX_RANKS; ranks++) check_accumulations(ranks);
}

TEST(what_fits_in_shared_memory_gets_one_cta) {
  CHECK_EQUAL(plan_even(TCCL_ALL_REDUCE, 4, PIPELINE_BYTES, 16, false)->schedules[0].ctas, 1);
  CHECK_EQUAL(plan_even(TCCL_ALL_GATHER, 4, PIPELINE_BYTES / 4, 16, false)->schedules[0].ctas, 1);
  CHECK(plan_even(TCCL_ALL_REDUCE, 4, PIPELINE_BYTES + 1, 16, false)->schedules[0].ctas > 1);
  CHECK_EQUAL(plan_even(TCCL_ALL_REDUCE, 4, LARGE, 16, false)->schedules[0].ctas, 16);
}

static unsigned peer_in(const tccl_program *program, unsigned entry, unsigned region) {
  return program->regions[program->entries[entry].first_region + region].rank;
}

TEST(each_rank_starts_at_the_next_one) {
  for (unsigned ranks = 2; ranks <= TCCL_MAX_RANKS; ranks++) {
    for (unsigned rank = 0; rank < ranks; rank++) {
      const tccl_program *pulls = &plan_even(TCCL_ALL_TO_ALL, ranks, LARGE, 16, false)
                                       ->schedules[rank]
                                       .programs[TCCL_OWN_PROGRAM];
      for (unsigned e = 0; e < ranks; e++)
        CHECK_EQUAL(peer_in(pulls, e, 0), (rank + 1 + e) % ranks);
      const tccl_program *pushes = &plan_even(TCCL_ALL_GATHER, ranks, LARGE, 16, false)
                                        ->schedules[rank]
                                        .programs[TCCL_OWN_PROGRAM];
      CHECK_EQUAL(peer_in(pushes, 0, 1), (rank + 1) % ranks);
    }
  }
}

TEST(a_root_of_many_ranks_leaves_the_reduction_to_the_others) {
  const planned_call *call = plan_even(TCCL_REDUCE, 5, LARGE, 16, false);
  CHECK_EQUAL(call->schedules[0].programs[TCCL_OWN_PROGRAM].entry_count, 0);
  for (unsigned r = 1; r < 5; r++)
    CHECK_EQUAL(call->schedules[r].programs[TCCL_OWN_PROGRAM].entries[0].bytes, LARGE / 4);
}

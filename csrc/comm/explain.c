/* Shows what the planner makes of a call, without a group. */
#include <inttypes.h>
#include <stdlib.h>

#include "comm/request.h"

static const char *const buffer_names[] = {[TCCL_INPUT] = "input",
                                           [TCCL_OUTPUT] = "output",
                                           [TCCL_STAGING] = "staging",
                                           [TCCL_LL_BUFFER] = "inbox",
                                           [TCCL_RELAY] = "relay"};
static const char *const phase_names[] = {
    [TCCL_PREPARE] = "prepare", [TCCL_COMBINE] = "combine", [TCCL_DELIVER] = "deliver"};
static const char *const operation_names[] = {
    [TCCL_COPY] = "copy", [TCCL_REDUCE_IN_ORDER] = "fold", [TCCL_ACCUMULATE] = "accumulate"};

typedef struct explanation {
  void *context;
  void (*visit)(void *context, const tccl_plan_step *step);
  tccl_member member;
  tccl_shape shape;
  tccl_tuned tuned;
  tccl_plans plans;
  tccl_schedule schedule;
} explanation;

static tccl_status check_query(const tccl_plan_query *query) {
  TCCL_TRY(tccl_require_unused("query", query->reserved, sizeof query->reserved));
  TCCL_REQUIRE(query->ranks >= 1 && query->ranks <= TCCL_MAX_RANKS,
               "ranks is %d, but must be from 1 to %d", query->ranks, TCCL_MAX_RANKS);
  TCCL_REQUIRE(query->rank >= 0 && query->rank < query->ranks,
               "rank is %d, but must be from 0 to %d", query->rank, query->ranks - 1);
  TCCL_REQUIRE(query->ctas >= 0 && query->ctas <= TCCL_MAX_CTAS,
               "ctas is %d, but must be from 0 to %d", query->ctas, TCCL_MAX_CTAS);
  TCCL_REQUIRE((unsigned)query->route < TCCL_ROUTE_COUNT, "route is %d, which is no tccl_route",
               (int)query->route);
  TCCL_REQUIRE(!query->in_place || query->collective != TCCL_ALL_TO_ALL,
               "all_to_all has no in-place form");
  return TCCL_OK;
}

static tccl_status make_schedule(const tccl_plan_query *query, explanation *shown) {
  tccl_member *member = &shown->member;
  bool tma = query->route == TCCL_ROUTE_TMA;
  member->rank = (unsigned)query->rank;
  member->ranks = (unsigned)query->ranks;
  member->options = tccl_options_preset();
  member->options.path = tma ? TCCL_ROUTE_DIRECT : query->route;
  if (query->ctas) member->options.min_ctas = member->options.max_ctas = query->ctas;

  /* No plan depends on the buffers' addresses, so any that are far apart will do. */
  tccl_call call = {query->collective,
                    TCCL_UINT8,
                    TCCL_SUM,
                    query->root,
                    .input = (void *)(uintptr_t)TCCL_CUT_BYTES,
                    .output = (void *)(uintptr_t)(1ULL << TCCL_OFFSET_BITS),
                    .count = query->bytes};
  tccl_request request;
  TCCL_TRY(tccl_make_request(member, &call, &request));
  request.shape.in_place = query->in_place;
  if (tma) {
    TCCL_REQUIRE(tccl_collective_of(call.collective)->reduces && !tccl_has_root(call.collective),
                 "TMA's reduction serves only all_reduce and reduce_scatter");
    request.shape.accumulation = TCCL_DO_ACCUMULATE;
  }
  tccl_budget allowed = tccl_budget_of(&member->options);
  tccl_policy policy = tccl_policy_of(&member->options);
  shown->shape = request.shape;
  shown->tuned = tccl_tune(&shown->shape, &allowed, &policy, 0);
  tccl_schedule_shape(&shown->shape, &shown->tuned.budget, &shown->plans, &shown->schedule);
  tccl_route taken = tccl_row_of(shown->schedule.algorithm)->route;
  TCCL_REQUIRE(query->route != TCCL_ROUTE_ONE_SHOT || taken == query->route,
               "an inbox holds %d bytes from each rank, and this call has %" PRIu64, TCCL_LL_BYTES,
               query->bytes);
  TCCL_REQUIRE(query->route != TCCL_ROUTE_TWO_SHOT || taken == query->route,
               "it serves only an all_reduce of up to %d bytes a rank", TCCL_RELAY_BYTES);
  /* A barrier is always one-shot, and a rank may have no plan for TMA's reduction. */
  TCCL_REQUIRE(taken == query->route || !query->route || query->route == TCCL_ROUTE_STAGED || tma ||
                   call.collective == TCCL_BARRIER,
               "that route does not serve this call");
  return TCCL_OK;
}

static void name_regions(const tccl_region *regions, size_t count, tccl_plan_region *named) {
  for (size_t r = 0; r < count; r++) {
    named[r] =
        (tccl_plan_region){regions[r].rank, buffer_names[regions[r].buffer], regions[r].offset};
  }
}

static tccl_plan_step whole_step(int cta, unsigned phase, unsigned operation, uint64_t bytes) {
  return (tccl_plan_step){cta,  phase_names[phase], operation_names[operation], bytes, 0, bytes,
                          bytes};
}

static void visit_tasks(const explanation *shown, const tccl_plan *plan) {
  for (unsigned phase = TCCL_PREPARE; phase <= TCCL_DELIVER; phase++) {
    for (const tccl_task *task = plan->tasks; task < plan->tasks + plan->count; task++) {
      if (task->rank != shown->member.rank || task->phase != phase || !task->bytes) continue;
      tccl_plan_step step = whole_step(TCCL_LOGICAL_TASK, phase, task->operation, task->bytes);
      name_regions(task->sources, step.source_count = task->source_count, step.sources);
      name_regions(&task->destination, step.destination_count = 1, step.destinations);
      shown->visit(shown->context, &step);
    }
  }
}

/* How much of the line before `end` falls to the CTA whose first share starts at `from`. */
static uint64_t share_before(uint64_t end, uint64_t from, uint64_t share, uint64_t stride) {
  return end / stride * share + tccl_min(tccl_max(end % stride, from) - from, share);
}

static void visit_entry(const explanation *shown, const tccl_program *program,
                        const tccl_entry *entry, int cta) {
  tccl_plan_step step = whole_step(cta, entry->phase, entry->operation, entry->bytes);
  const tccl_region *regions = &program->regions[entry->first_region];
  name_regions(regions, step.source_count = entry->sources, step.sources);
  name_regions(regions + entry->sources, step.destination_count = entry->destinations,
               step.destinations);
  if (cta != TCCL_ANY_CTA) {
    uint64_t share = program->share;
    uint64_t from = (uint64_t)cta * share;
    step.piece_bytes = share;
    step.stride = shown->schedule.ctas * share;
    step.first = tccl_max(from, entry->start) - entry->start;
    step.bytes = share_before(entry->start + entry->bytes, from, share, step.stride) -
                 share_before(entry->start, from, share, step.stride);
  }
  if (step.bytes) shown->visit(shown->context, &step);
}

static void visit_program(const explanation *shown, const tccl_program *program) {
  const tccl_schedule *schedule = &shown->schedule;
  bool by_any = tccl_is_ll(schedule->algorithm);
  for (unsigned cta = 0; cta < (by_any ? 1 : schedule->ctas); cta++) {
    for (unsigned e = 0; e < program->entry_count; e++) {
      const tccl_entry *entry = &program->entries[e];
      visit_entry(shown, program, entry, by_any ? TCCL_ANY_CTA : (int)cta);
    }
  }
}

tccl_status tccl_plan_visit(const tccl_plan_query *query, tccl_configuration *chosen, void *context,
                            void (*visit)(void *context, const tccl_plan_step *step)) {
  TCCL_TRY(check_query(query));
  explanation *shown = calloc(1, sizeof *shown);
  if (!shown) return tccl_system_error("allocating the plans");
  shown->context = context;
  shown->visit = visit;
  tccl_status status = make_schedule(query, shown);
  if (!status) {
    const tccl_schedule *schedule = &shown->schedule;
    bool staged = query->route == TCCL_ROUTE_STAGED && !tccl_is_ll(schedule->algorithm);
    const tccl_algorithm_row *row =
        tccl_row_of(staged ? TCCL_ALGORITHM_STAGED : schedule->algorithm);
    *chosen = (tccl_configuration){row->route, (int)schedule->ctas, (int)shown->tuned.stages,
                                   (int)shown->tuned.chunk_bytes};
    visit_tasks(shown, row->plan(&shown->shape, &shown->plans));
    visit_program(shown, &schedule->programs[staged ? TCCL_STAGED_PROGRAM : TCCL_OWN_PROGRAM]);
  }
  free(shown);
  return status;
}

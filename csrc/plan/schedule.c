#include "plan/schedule.h"

#include "base/numbers.h"
#include "plan/lower.h"

bool tccl_fits_two_shots(const tccl_shape *shape) {
  return shape->collective == TCCL_ALL_REDUCE && shape->ranks > 1 && !shape->window_bytes &&
         shape->bytes && tccl_shard_bytes(shape->bytes, shape->ranks) <= TCCL_RELAY_BYTES;
}

static unsigned choose_shots(const tccl_shape *shape, const tccl_budget *budget) {
  if (shape->collective == TCCL_BARRIER) return 1;
  if (budget->two_shot && tccl_fits_two_shots(shape)) return 2;
  return budget->one_shot && !shape->private_counts && !shape->window_bytes &&
         tccl_longest_block(shape) <= budget->one_shot_bytes;
}

static uint64_t bytes_of(const tccl_bundles *bundles) {
  uint64_t bytes = 0;
  for (unsigned b = 0; b < bundles->count; b++) bytes += bundles->bundles[b].bytes;
  return bytes;
}

/* The CTAs are the same on every rank. The threads follow this rank's own load. */
static void choose_one_shot_grid(const tccl_shape *shape, const tccl_budget *budget,
                                 tccl_schedule *schedule) {
  const uint64_t team_bytes = TCCL_ONE_SHOT_MIN_THREADS * sizeof(uint64_t);
  uint64_t teams = tccl_max(1, tccl_divide_up(tccl_shape_bytes(shape), team_bytes));
  /* A second CTA costs more than a second team of threads in the first. */
  schedule->ctas = (unsigned)tccl_max(1, tccl_min(teams > 2 ? teams : 0, budget->one_shot_ctas));
  schedule->threads = TCCL_ONE_SHOT_MIN_THREADS * (teams > schedule->ctas ? 2 : 1);
  /* The largest CTA has no warp to spare for the meeting, so it pays from two words a thread. */
  uint64_t load =
      tccl_max(bytes_of(&schedule->waybill.sent), bytes_of(&schedule->waybill.received));
  if (load >= 2 * sizeof(uint64_t) * TCCL_ONE_SHOT_MAX_THREADS * schedule->ctas) {
    schedule->threads = TCCL_ONE_SHOT_MAX_THREADS;
  }
}

static unsigned choose_bulk_ctas(const tccl_shape *shape, const tccl_budget *budget) {
  if (shape->paced_ctas) return (unsigned)shape->paced_ctas;
  if (shape->private_counts) return budget->max_ctas;
  uint64_t bytes = tccl_shape_bytes(shape);
  uint64_t wanted = bytes <= budget->ring_bytes ? 1 : tccl_divide_up(bytes, budget->cta_bytes);
  return (unsigned)tccl_min(tccl_max(wanted, budget->min_ctas), budget->max_ctas);
}

/* The scratch's first plan is the definition. */
static void schedule_shots(const tccl_shape *shape, const tccl_budget *budget,
                           tccl_executor executor, tccl_scratch *scratch, tccl_schedule *schedule) {
  tccl_plan *plan = &scratch->second;
  if (schedule->shots == 1) {
    tccl_plan_one_shot(&scratch->first, plan);
  } else {
    tccl_plan_direct(shape, &scratch->first, executor, &scratch->second);
    plan = &scratch->first;
    tccl_plan_two_shot(&scratch->second, plan);
  }
  tccl_lower_one_shot(shape, plan, &schedule->inboxed);
  tccl_pack_one_shot(&schedule->inboxed, &schedule->waybill);
  choose_one_shot_grid(shape, budget, schedule);
  if (schedule->shots == 1) return;
  /* A word of a shard falls to the same CTA on every rank, so no CTA waits for a later one. */
  tccl_waybill *waybill = &schedule->waybill;
  uint64_t turn_bytes = (uint64_t)schedule->ctas * TCCL_CREW_BYTES;
  waybill->shard_bytes = (uint32_t)tccl_shard_bytes(shape->bytes, shape->ranks);
  waybill->sent.pitch = (uint32_t)tccl_round_up(waybill->shard_bytes, turn_bytes);
}

void tccl_schedule_shape(const tccl_shape *shape, const tccl_budget *budget, tccl_scratch *scratch,
                         tccl_schedule *schedule) {
  tccl_executor executor = tccl_plan_definition(shape, &scratch->first);
  schedule->shots = choose_shots(shape, budget);
  schedule->accumulates = false;
  if (schedule->shots) {
    schedule_shots(shape, budget, executor, scratch, schedule);
    return;
  }

  unsigned ctas = schedule->ctas = choose_bulk_ctas(shape, budget);
  tccl_plan *direct = &scratch->second;
  tccl_plan_direct(shape, &scratch->first, executor, direct);
  (shape->window_bytes ? tccl_lower_paced : tccl_lower_direct)(shape, direct, ctas,
                                                               &schedule->direct);

  tccl_plan *derived = &scratch->first;
  tccl_plan_staged(direct, derived);
  tccl_lower_staged(shape, derived, ctas, budget->staging_bytes, budget->window_limit,
                    &schedule->staged);
  if (shape->accumulation == TCCL_DO_ACCUMULATE && tccl_plan_accumulating(shape, direct, derived)) {
    schedule->accumulates = true;
    tccl_lower_accumulating(shape, derived, ctas, budget->cached_bytes, &schedule->accumulating);
  }
}

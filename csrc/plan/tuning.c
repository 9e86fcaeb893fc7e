#include "plan/tuning.h"

#include <math.h>

#include "base/numbers.h"

#define KIB 1024ULL

/* Derived from published figures, not measured. H100's NVLink carries about 370 GB/s each way.
 *
 * One-shot saves a call the closing trip and the start of a pipeline, about 4 us. But with its
 * flags it sends each byte 2 x (ranks - 1) times, in small stores. At two thirds of the links' rate
 * 4 us carry 1 MB, so it pays up to 1 MB / (2 x (ranks - 1)), as far as an inbox holds that.
 * Two-shot sends each byte fewer than 4 times, and so pays from there up to 1 MB / 4.
 *
 * TMA fills 18 links from 15 SMs (ParallelKittens) and 12 links from 8 (T-CCL), so a CTA moves at
 * least 23 GB/s. Its 64 KiB then take under 3 us, which is less than the call's meetings. */
const tccl_defaults tccl_nvlink_defaults = {
    .one_shot_bytes = {256 * KIB, 128 * KIB, 64 * KIB, 32 * KIB},
    .one_shot_call_bytes = {512 * KIB, 256 * KIB, 256 * KIB, 256 * KIB},
    .two_shot_above = {0, 128 * KIB, 64 * KIB, 32 * KIB},
    .two_shot_bytes = {0, 256 * KIB, 256 * KIB, 256 * KIB},
    .single_cta_bytes = 64 * KIB,
    .cta_bytes = 64 * KIB,
    .most_ctas = 16,
};

/* With no link in the way, every further SM helps. */
const tccl_defaults tccl_shared_gpu_defaults = {
    .one_shot_bytes = {256 * KIB, 256 * KIB, 128 * KIB, 128 * KIB},
    .one_shot_call_bytes = {512 * KIB, 512 * KIB, 256 * KIB, 256 * KIB},
    .two_shot_above = {0, 128 * KIB, 64 * KIB, 32 * KIB},
    .two_shot_bytes = {0, 512 * KIB, 256 * KIB, 256 * KIB},
    .single_cta_bytes = 32 * KIB,
    .cta_bytes = 32 * KIB,
    .most_ctas = TCCL_MAX_CTAS,
};

/* The CPU's one-shot path takes a word at a time, and soon loses to memcpy. */
const tccl_defaults tccl_host_defaults = {
    .one_shot_bytes = {2 * KIB, 2 * KIB, 2 * KIB, 2 * KIB},
    .one_shot_call_bytes = {UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX},
    .single_cta_bytes = UINT64_MAX,
    .cta_bytes = 1,
    .most_ctas = 1,
};

/* A measurement speaks for sizes within this factor of its own, and from STEADY_BYTES on, where
 * only bandwidth counts, for all larger ones. */
#define REACH 4.0
#define STEADY_BYTES (64ULL << 20)
/* Times this close to the best are as good, so the fewest CTAs win. */
#define AS_GOOD 1.025

typedef struct question {
  const tccl_shape *shape;
  const tccl_budget *allowed;
  const tccl_policy *policy;
  bool can_one_shot, can_two_shot;
  uint64_t measured_bytes;
} question;

/* 0 if no size is in reach. Halfway between two, the smaller wins. */
static uint64_t nearest_size(const tccl_shape *shape, const tccl_policy *policy) {
  uint64_t bytes = tccl_shape_bytes(shape);
  uint64_t below = 0;
  uint64_t above = UINT64_MAX;
  for (size_t r = 0; r < policy->row_count; r++) {
    const tccl_tuning_row *row = &policy->rows[r];
    if (row->collective != shape->collective) continue;
    if (row->bytes <= bytes) below = tccl_max(below, row->bytes);
    if (row->bytes >= bytes) above = tccl_min(above, row->bytes);
  }
  double down = below ? (double)bytes / (double)below : HUGE_VAL;
  double up = (double)above / (double)bytes;
  if (up < down && up <= REACH) return above;
  return down <= REACH || below >= STEADY_BYTES ? below : 0;
}

static bool is_eligible(const question *asked, const tccl_tuning_row *row) {
  if (row->collective != asked->shape->collective || row->bytes != asked->measured_bytes) {
    return false;
  }
  tccl_route route = row->configuration.route;
  unsigned most_ctas =
      tccl_uses_inboxes(route) ? asked->allowed->one_shot_ctas : asked->allowed->max_ctas;
  if ((unsigned)row->configuration.ctas > most_ctas) return false;
  if (route == TCCL_ROUTE_TWO_SHOT) return asked->can_two_shot;
  if (asked->can_two_shot && asked->policy->prefers_two_shot) return false;
  if (route == TCCL_ROUTE_ONE_SHOT) return asked->can_one_shot;
  if (asked->can_one_shot && asked->policy->prefers_one_shot) return false;
  bool tma = route == TCCL_ROUTE_TMA;
  return asked->shape->accumulation != (tma ? TCCL_NEVER_ACCUMULATE : TCCL_DO_ACCUMULATE);
}

static bool is_leaner(const tccl_tuning_row *row, const tccl_tuning_row *other) {
  int more_ctas = row->configuration.ctas - other->configuration.ctas;
  return more_ctas ? more_ctas < 0 : row->time_us < other->time_us;
}

static const tccl_tuning_row *pick_row(const question *asked) {
  const tccl_tuning_row *rows = asked->policy->rows;
  double best_us = HUGE_VAL;
  for (size_t r = 0; r < asked->policy->row_count; r++) {
    if (is_eligible(asked, &rows[r])) best_us = fmin(best_us, rows[r].time_us);
  }
  const tccl_tuning_row *picked = NULL;
  for (size_t r = 0; r < asked->policy->row_count; r++) {
    if (rows[r].time_us > best_us * AS_GOOD || !is_eligible(asked, &rows[r])) continue;
    if (!picked || is_leaner(&rows[r], picked)) picked = &rows[r];
  }
  return picked;
}

static void limit_ctas(tccl_budget *budget, unsigned ctas) {
  budget->max_ctas = (unsigned)tccl_min(tccl_max(ctas, budget->min_ctas), budget->max_ctas);
}

static void follow_defaults(const tccl_policy *policy, tccl_tuned *tuned) {
  const tccl_defaults *defaults = policy->defaults;
  tccl_budget *budget = &tuned->budget;
  unsigned column = 0;
  while (2U << column < tuned->shape.ranks) column++;
  if (!policy->prefers_one_shot) {
    budget->one_shot_bytes = tccl_min(budget->one_shot_bytes, defaults->one_shot_bytes[column]);
    if (tccl_shape_bytes(&tuned->shape) > defaults->one_shot_call_bytes[column])
      budget->one_shot_bytes = 0;
  }
  if (!policy->prefers_two_shot) {
    budget->two_shot &= tuned->shape.bytes > defaults->two_shot_above[column] &&
                        tuned->shape.bytes <= defaults->two_shot_bytes[column];
  }
  budget->ring_bytes = defaults->single_cta_bytes;
  budget->cta_bytes = defaults->cta_bytes;
  if (!tuned->shape.private_counts) limit_ctas(budget, defaults->most_ctas);
}

static void follow_row(const tccl_policy *policy, tccl_configuration row, tccl_tuned *tuned) {
  tccl_budget *budget = &tuned->budget;
  budget->one_shot = row.route == TCCL_ROUTE_ONE_SHOT;
  budget->two_shot = row.route == TCCL_ROUTE_TWO_SHOT;
  if (tccl_uses_inboxes(row.route)) {
    budget->one_shot_ctas = (unsigned)row.ctas;
    return;
  }
  limit_ctas(budget, (unsigned)row.ctas);
  budget->min_ctas = budget->max_ctas;
  budget->ring_bytes = UINT64_MAX;
  if (row.route == TCCL_ROUTE_TMA) tuned->shape.accumulation = TCCL_DO_ACCUMULATE;
  if (policy->keeps_ring) return;
  tuned->stages = (unsigned)row.stages;
  tuned->chunk_bytes = (unsigned)row.chunk_bytes;
}

tccl_tuned tccl_tune(const tccl_shape *shape, const tccl_budget *allowed,
                     const tccl_policy *policy) {
  /* A rank that knows only its own counts would pick a row of its own. No row is for a paced call.
   */
  bool sized = !shape->private_counts && !shape->window_bytes && tccl_shape_bytes(shape);
  question asked = {shape,
                    allowed,
                    policy,
                    allowed->one_shot && tccl_longest_block(shape) <= allowed->one_shot_bytes,
                    allowed->two_shot && tccl_fits_two_shots(shape),
                    sized ? nearest_size(shape, policy) : 0};
  const tccl_tuning_row *row = asked.measured_bytes ? pick_row(&asked) : NULL;
  tccl_tuned tuned = {*shape, *allowed, policy->stages, policy->chunk_bytes};
  if (row) {
    follow_row(policy, row->configuration, &tuned);
  } else {
    follow_defaults(policy, &tuned);
  }
  return tuned;
}

/* The norm as an LL call's epilogue. The groups of all rows are shared out over
 * the warps of all CTAs, so that one row keeps many SMs busy. The warps tell each other their
 * groups' sums as LL packets, in the part of the LL buffer where a rank would send to itself. */
#pragma once

#include "device/ll_algorithms.h"
#include "device/norm.h"

/* One thread's part in it. Once `stopped`, it waits no more and works on NaNs, since its warp and
 * the other warps of its rows still count on it. */
typedef struct tccl_norm_task {
  uint64_t *group_sums;
  uint64_t epoch;
  uint32_t row_groups;
  bool stopped;
} tccl_norm_task;

typedef struct tccl_norm_place {
  uint32_t number; /* among the groups of all rows */
  uint32_t start;  /* of its row, in bytes */
  uint32_t group;  /* in that row */
} tccl_norm_place;

TCCL_INLINE char *tccl_own_slot(const tccl_ll_call *call) {
  const tccl_dev_comm *comm = &call->launch->comm;
  return call->cta->workspaces[comm->rank] +
         tccl_ll_offset(comm->ranks, tccl_parity(call->epoch), comm->rank);
}

/* For all threads. A model's weights have pushed these out of L2 since the last call. */
TCCL_INLINE void tccl_prefetch_operands(const tccl_launch *launch, const tccl_norm_job *norm) {
  tccl_prefetch_in_grid(norm->residual, (uint32_t)launch->input_bytes);
  tccl_prefetch_in_grid(norm->weight, (uint32_t)norm->row_bytes);
}

TCCL_INLINE void tccl_prefetch_group_sums(const tccl_ll_call *call, const tccl_norm_job *norm) {
  uint32_t groups = (uint32_t)norm->rows * (uint32_t)tccl_row_groups(norm);
  tccl_prefetch_in_grid(tccl_own_slot(call), groups * (uint32_t)sizeof(uint64_t));
}

TCCL_INLINE void tccl_next_group(const tccl_norm_job *norm, const tccl_norm_task *task,
                                 tccl_norm_place *place) {
  place->number++;
  if (++place->group < task->row_groups) return;
  place->group = 0;
  place->start += (uint32_t)norm->row_bytes;
}

/* For a warp. */
TCCL_INLINE void tccl_receive_group(const tccl_ll_call *call, const tccl_norm_job *norm,
                                    tccl_dtype dtype, tccl_norm_task *task, tccl_norm_place place) {
  float squares[TCCL_OWN_LANES] = TCCL_ZEROS;
  TCCL_FOR_OWN_LANES(own) {
    uint32_t column = (uint32_t)tccl_column(place.group, own);
    if (column >= (uint32_t)norm->row_bytes) continue;
    uint32_t offset = place.start + column;
    uint64_t residuals = tccl_read_aligned(norm->residual + offset);
    uint64_t sums = UINT64_MAX;
    task->stopped = task->stopped || !tccl_ll_result(call, offset, &sums);
    tccl_write_aligned(norm->totals + offset,
                       tccl_add_residual(dtype, sums, residuals, &squares[own]));
  }
  uint32_t sum = tccl_bits_of_float(tccl_sum_by_halves(squares));
  if (tccl_lane(0) == 0) {
    tccl_store_relaxed(&task->group_sums[place.number], tccl_ll_packet(sum, tccl_tag(task->epoch)));
  }
}

/* Adds up one lane's groups of a row. It asks for two at once, which is all that most rows have. */
TCCL_INLINE float tccl_await_lane(const tccl_dev_comm *comm, tccl_cta *cta, tccl_norm_task *task,
                                  const uint64_t *row_sums, unsigned lane) {
  uint32_t tag = tccl_tag(task->epoch);
  float sum = 0;
  TCCL_ROLLED
  for (uint32_t group = lane; group < task->row_groups; group += 2 * TCCL_NORM_GROUP) {
    bool has_next = group + TCCL_NORM_GROUP < task->row_groups;
    for (tccl_wait wait = tccl_indirect_wait(); !task->stopped;) {
      uint64_t first = tccl_load_relaxed(&row_sums[group]);
      uint64_t next = tccl_load_relaxed(&row_sums[has_next ? group + TCCL_NORM_GROUP : group]);
      if (tccl_tag_of(first) == tag && tccl_tag_of(next) == tag) {
        sum += tccl_float_from_bits((uint32_t)first);
        if (has_next) sum += tccl_float_from_bits((uint32_t)next);
        break;
      }
      task->stopped = !tccl_keep_waiting(comm, cta, &wait, tccl_rank_bit(comm->rank));
    }
  }
  return task->stopped ? NAN : sum;
}

/* For the warp that received the group. Its words are read back while it waits for the row's
 * `scale`, unless that is `known`. */
TCCL_INLINE void tccl_scale_group(const tccl_dev_comm *comm, const tccl_norm_job *norm,
                                  tccl_dtype dtype, tccl_cta *cta, tccl_norm_task *task,
                                  tccl_norm_place place, bool known, float *scale) {
  uint64_t totals[TCCL_OWN_LANES] = TCCL_ZEROS;
  uint64_t weights[TCCL_OWN_LANES] = TCCL_ZEROS;
  TCCL_FOR_OWN_LANES(own) {
    uint32_t column = (uint32_t)tccl_column(place.group, own);
    if (column >= (uint32_t)norm->row_bytes) continue;
    totals[own] = tccl_read_aligned(norm->totals + (place.start + column));
    weights[own] = tccl_read_aligned(norm->weight + column);
  }
  if (!known) {
    const uint64_t *row_sums = &task->group_sums[place.number - place.group];
    float lanes[TCCL_OWN_LANES];
    TCCL_FOR_OWN_LANES(own) lanes[own] = tccl_await_lane(comm, cta, task, row_sums, tccl_lane(own));
    *scale = tccl_inverse_rms(norm, tccl_sum_by_halves(lanes));
  }
  TCCL_FOR_OWN_LANES(own) {
    uint32_t column = (uint32_t)tccl_column(place.group, own);
    if (column >= (uint32_t)norm->row_bytes) continue;
    tccl_write_aligned(norm->normed + (place.start + column),
                       tccl_normed_word(dtype, totals[own], *scale, weights[own]));
  }
}

/* For all threads. A warp takes neighbouring groups, which mostly share a scale. It waits for other
 * warps only once it has told them all its own sums. */
TCCL_INLINE void tccl_norm_epilogue(const tccl_ll_call *call, const tccl_norm_job *norm,
                                    tccl_dtype dtype) {
  if (tccl_data_warp() >= tccl_data_warps()) return;
  const tccl_launch *launch = call->launch;
  tccl_norm_task task = {(uint64_t *)tccl_own_slot(call), call->epoch,
                         (uint32_t)tccl_row_groups(norm), false};
  uint32_t groups = (uint32_t)norm->rows * task.row_groups;
  uint32_t span = 1;
  while (span * launch->signature.ctas * tccl_data_warps() < groups) span++;
  uint32_t number =
      tccl_data_warp_in_grid(launch, call->index, tccl_is_sharded(call->algorithm)) * span;
  uint32_t end = number + span < groups ? number + span : groups;
  if (number >= end) return;
  tccl_norm_place first = {number, number / task.row_groups * (uint32_t)norm->row_bytes,
                           number % task.row_groups};
  TCCL_ROLLED
  for (tccl_norm_place at = first; at.number < end; tccl_next_group(norm, &task, &at)) {
    tccl_receive_group(call, norm, dtype, &task, at);
  }
  float scale = 0;
  TCCL_ROLLED
  for (tccl_norm_place at = first; at.number < end; tccl_next_group(norm, &task, &at)) {
    tccl_scale_group(&launch->comm, norm, dtype, call->cta, &task, at,
                     at.group && at.number != number, &scale);
  }
}

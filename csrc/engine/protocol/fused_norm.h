/* The end of a one-shot or two-shot call with a norm. The groups of all rows are shared out over
 * the crews of all CTAs, so that one row keeps many SMs busy. The crews tell each other their
 * groups' sums as tagged words, in the part of the inbox where a rank would send to itself. */
#ifndef TCCL_ENGINE_PROTOCOL_FUSED_NORM_H
#define TCCL_ENGINE_PROTOCOL_FUSED_NORM_H

#include "engine/norm.h"
#include "engine/protocol/relay.h"

/* One thread's part in it. Once `stopped`, it waits no more and works on NaNs, since its crew and
 * the other crews of its rows still count on it. */
typedef struct tccl_norm_duty {
  uint64_t *group_sums;
  uint64_t epoch;
  uint32_t row_groups;
  unsigned shots;
  bool stopped;
} tccl_norm_duty;

typedef struct tccl_norm_place {
  uint32_t number; /* among the groups of all rows */
  uint32_t start;  /* of its row, in bytes */
  uint32_t group;  /* in that row */
} tccl_norm_place;

/* It is as long as the output, and fares alike. */
TCCL_COLD void tccl_poison_normed(const tccl_launch *launch, const tccl_norm_job *norm) {
  if (norm->width) tccl_poison(norm->normed, launch->poisoned[0]);
}

TCCL_INLINE void tccl_next_group(const tccl_norm_job *norm, const tccl_norm_duty *duty,
                                 tccl_norm_place *place) {
  place->number++;
  if (++place->group < duty->row_groups) return;
  place->group = 0;
  place->start += (uint32_t)norm->row_bytes;
}

/* Waits for the ranks' sum at `offset` in the buffer. */
TCCL_INLINE bool tccl_receive_sum(const tccl_launch *launch, const tccl_waybill *waybill,
                                  tccl_cta *cta, const tccl_norm_duty *duty, uint32_t offset,
                                  unsigned most_ranks, tccl_word_folder *fold, uint64_t *sum) {
  if (duty->shots == 2) {
    return tccl_receive_relayed(&launch->site, cta, duty->epoch, offset / waybill->shard_bytes,
                                offset % waybill->shard_bytes, sum);
  }
  tccl_word word = {waybill->received.bundles[0], 0, offset, TCCL_WORD_BYTES};
  return tccl_receive_word(launch, cta, duty->epoch, &word, true, most_ranks, fold, sum);
}

/* For a crew. */
TCCL_INLINE void tccl_receive_group(const tccl_launch *launch, const tccl_waybill *waybill,
                                    const tccl_norm_job *norm, tccl_dtype dtype, tccl_cta *cta,
                                    tccl_norm_duty *duty, tccl_norm_place place,
                                    unsigned most_ranks, tccl_word_folder *fold) {
  float squares[TCCL_OWN_LANES] = TCCL_ZEROS;
  TCCL_FOR_OWN_LANES(own) {
    uint32_t column = (uint32_t)tccl_column(place.group, own);
    if (column >= (uint32_t)norm->row_bytes) continue;
    uint32_t offset = place.start + column;
    tccl_prefetch(norm->weight + column);
    uint64_t residuals = tccl_read_aligned(norm->residual + offset);
    uint64_t sums = UINT64_MAX;
    duty->stopped = duty->stopped ||
                    !tccl_receive_sum(launch, waybill, cta, duty, offset, most_ranks, fold, &sums);
    tccl_write_aligned(norm->totals + offset,
                       tccl_add_residual(dtype, sums, residuals, &squares[own]));
  }
  uint32_t sum = tccl_bits_of_float(tccl_sum_by_halves(squares));
  if (tccl_lane(0) == 0) {
    tccl_store_relaxed(&duty->group_sums[place.number], tccl_tagged(sum, tccl_tag(duty->epoch)));
  }
}

/* Adds up one lane's groups of a row. It asks for two at once, which is all that most rows have. */
TCCL_INLINE float tccl_await_lane(const tccl_site *site, tccl_cta *cta, tccl_norm_duty *duty,
                                  const uint64_t *row_sums, unsigned lane) {
  uint32_t tag = tccl_tag(duty->epoch);
  float sum = 0;
  TCCL_ROLLED
  for (uint32_t group = lane; group < duty->row_groups; group += 2 * TCCL_NORM_GROUP) {
    bool has_next = group + TCCL_NORM_GROUP < duty->row_groups;
    for (tccl_wait wait = tccl_secondhand_wait(); !duty->stopped;) {
      uint64_t first = tccl_load_relaxed(&row_sums[group]);
      uint64_t next = tccl_load_relaxed(&row_sums[has_next ? group + TCCL_NORM_GROUP : group]);
      if (tccl_tag_of(first) == tag && tccl_tag_of(next) == tag) {
        sum += tccl_float_from_bits((uint32_t)first);
        if (has_next) sum += tccl_float_from_bits((uint32_t)next);
        break;
      }
      duty->stopped = !tccl_keep_waiting(site, cta, &wait, tccl_rank_bit(site->rank));
    }
  }
  return duty->stopped ? NAN : sum;
}

/* For the crew that received the group. Its words are read back while it waits for the row's
 * `scale`, unless that is `known`. */
TCCL_INLINE void tccl_scale_group(const tccl_site *site, const tccl_norm_job *norm,
                                  tccl_dtype dtype, tccl_cta *cta, tccl_norm_duty *duty,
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
    const uint64_t *row_sums = &duty->group_sums[place.number - place.group];
    float lanes[TCCL_OWN_LANES];
    TCCL_FOR_OWN_LANES(own) lanes[own] = tccl_await_lane(site, cta, duty, row_sums, tccl_lane(own));
    *scale = tccl_inverse_rms(norm, lanes);
  }
  TCCL_FOR_OWN_LANES(own) {
    uint32_t column = (uint32_t)tccl_column(place.group, own);
    if (column >= (uint32_t)norm->row_bytes) continue;
    tccl_write_aligned(norm->normed + (place.start + column),
                       tccl_normed_word(dtype, totals[own], *scale, weights[own]));
  }
}

/* For all threads of CTA `index`. A crew takes neighbouring groups, which mostly share a scale. It
 * waits for other crews only once it has told them all its own sums. */
TCCL_INLINE void tccl_receive_rows(const tccl_launch *launch, const tccl_waybill *waybill,
                                   const tccl_norm_job *norm, tccl_dtype dtype, tccl_cta *cta,
                                   unsigned index, unsigned shots, unsigned most_ranks,
                                   tccl_word_folder *fold) {
  if (tccl_crew() >= tccl_crews()) return;
  const tccl_site *site = &launch->site;
  char *own_slot =
      cta->workspaces[site->rank] + tccl_packet_offset(site, cta->epoch, site->rank, 0);
  tccl_norm_duty duty = {(uint64_t *)own_slot, cta->epoch, (uint32_t)tccl_row_groups(norm), shots,
                         false};
  uint32_t groups = (uint32_t)norm->rows * duty.row_groups;
  uint32_t span = 1;
  while (span * launch->signature.ctas * tccl_crews() < groups) span++;
  uint32_t number = tccl_crew_in_grid(launch, index, shots) * span;
  uint32_t end = number + span < groups ? number + span : groups;
  if (number >= end) return;
  tccl_norm_place first = {number, number / duty.row_groups * (uint32_t)norm->row_bytes,
                           number % duty.row_groups};
  TCCL_ROLLED
  for (tccl_norm_place at = first; at.number < end; tccl_next_group(norm, &duty, &at)) {
    tccl_receive_group(launch, waybill, norm, dtype, cta, &duty, at, most_ranks, fold);
  }
  float scale = 0;
  TCCL_ROLLED
  for (tccl_norm_place at = first; at.number < end; tccl_next_group(norm, &duty, &at)) {
    tccl_scale_group(site, norm, dtype, cta, &duty, at, at.group && at.number != number, &scale);
  }
}

#endif

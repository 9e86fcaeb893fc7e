/* What the host hands an engine for a call of a mixture of experts; see tccl_moe_call. */
#pragma once

#include "device/layout.h"

/* The most that a pipeline of rows takes of shared memory. The tables of moe_rows.h take the rest.
 */
enum { TCCL_MOE_PIPELINE_BYTES = 192 << 10 };

/* A CTA has a part of its rank's staging: its count for each expert, and then one or two windows.
 * A window holds its tokens' places, then their scales, and then any rows that are staged. */
typedef struct tccl_moe_window {
  uint32_t tokens, scales_offset, rows_offset;
} tccl_moe_window;

/* The launch has the rest. It announces the rank's tokens as its staged rounds, and its rows as its
 * factor. */
typedef struct tccl_moe_job {
  const char *expert_ids;
  int32_t *places, *counts;
  const float *weights;
  const char *scales;
  char *row_scales;
  uint32_t tokens, top_k, experts, local_experts, row_bytes, scale_bytes;
  bool wide_ids;
  uint32_t part_bytes, counts_bytes, window_bytes;
  tccl_moe_window direct, staged;
} tccl_moe_job;

/* In a signature the steps follow the collectives. `root` is top_k, `count` is the width, and
 * `blocks_hash` has the experts below the bytes of a row's scales. */
enum { TCCL_MOE_EXPERT_BITS = 12 };
static_assert(TCCL_MOE_MAX_EXPERTS < 1 << TCCL_MOE_EXPERT_BITS, "a signature holds the experts");

TCCL_PURE bool tccl_is_moe(const tccl_signature *signature) {
  return signature->collective >= TCCL_COLLECTIVE_COUNT;
}

TCCL_PURE tccl_moe_step tccl_moe_step_of(const tccl_signature *signature) {
  /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): only a mixture's calls ask. */
  return (tccl_moe_step)(signature->collective - TCCL_COLLECTIVE_COUNT);
}

TCCL_PURE bool tccl_moe_routes(tccl_moe_step step) {
  return step == TCCL_MOE_DISPATCH || step == TCCL_MOE_ROUTE;
}

/* A place is a row of a rank. Any negative one is none. */
enum { TCCL_NO_PLACE = -1 };
static_assert((uint64_t)TCCL_MOE_MAX_ROWS * TCCL_MAX_RANKS <= 1U << 31, "a place has 31 bits");

TCCL_PURE int32_t tccl_place(unsigned rank, uint32_t row) {
  return (int32_t)(row * TCCL_MAX_RANKS + rank);
}
TCCL_PURE unsigned tccl_rank_of_place(int32_t place) { return (uint32_t)place % TCCL_MAX_RANKS; }
TCCL_PURE uint32_t tccl_row_of_place(int32_t place) { return (uint32_t)place / TCCL_MAX_RANKS; }

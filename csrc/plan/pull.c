#include "plan/pull.h"

#include <assert.h>

enum {
  CTA_BYTES = 8 << 10,     /* a vector for each thread */
  RELAYED_BYTES = 4 << 20, /* on all ranks; from here their stores cost more than a fence */
};

static_assert(RELAYED_BYTES / 2 <= TCCL_LAMPORT_BYTES, "the relayed sums lie as in the output");

bool tccl_can_pull(const tccl_shape *shape) {
  bool sums = shape->collective == TCCL_ALL_REDUCE || shape->collective == TCCL_REDUCE_SCATTER;
  bool copies = shape->collective == TCCL_ALL_GATHER || shape->collective == TCCL_ALL_TO_ALL;
  uint64_t block_bytes = tccl_longest_block(shape);
  bool even = shape->bytes || block_bytes * shape->ranks == tccl_shape_bytes(shape);
  return (sums ? shape->common_sum : copies) && shape->ranks >= 2 &&
         shape->ranks <= TCCL_PULL_RANKS && !shape->private_counts && !shape->window_bytes &&
         even && block_bytes && block_bytes % TCCL_VECTOR_BYTES == 0;
}

/* Between two ranks, shards save no bytes. But without them a call in place must first copy its
 * input, and only of the operators do all ranks know that none is. */
tccl_pull_form tccl_pull_form_of(const tccl_shape *shape) {
  if (!shape->reduces) return TCCL_PULL_GATHER;
  if (shape->collective != TCCL_ALL_REDUCE || (shape->ranks == 2 && shape->alone)) {
    return TCCL_PULL_SUM;
  }
  /* A norm's own stores leave less room for those. */
  uint64_t relayed = shape->bytes * shape->ranks * (shape->row_bytes ? 2 : 1);
  return relayed <= RELAYED_BYTES ? TCCL_PULL_RELAYED : TCCL_PULL_TWICE;
}

unsigned tccl_lower_pull(const tccl_shape *shape, const tccl_budget *budget,
                         tccl_pull_program *program) {
  uint64_t bytes = tccl_longest_block(shape);
  uint64_t ctas = tccl_min(tccl_divide_up(tccl_shape_bytes(shape), CTA_BYTES), budget->ll_ctas);
  ctas = tccl_max(ctas, tccl_min(budget->min_ctas, budget->max_ctas));
  uint64_t unit = shape->row_bytes ? shape->row_bytes : TCCL_CUT_BYTES;
  uint64_t share = tccl_round_up(tccl_divide_up(bytes, ctas), unit);
  bool scatters = shape->collective == TCCL_REDUCE_SCATTER || shape->collective == TCCL_ALL_TO_ALL;
  *program = (tccl_pull_program){.bytes = (uint32_t)bytes,
                                 .share = (uint32_t)share,
                                 .shard_bytes = (uint32_t)tccl_shard_bytes(share, shape->ranks),
                                 .input_offset = scatters ? (uint32_t)bytes * shape->rank : 0,
                                 .input_blocks = scatters ? shape->ranks : 1,
                                 .form = tccl_pull_form_of(shape),
                                 .in_place = shape->in_place};
  for (unsigned block = 0; block < shape->ranks; block++) {
    program->offsets[TCCL_INPUT][block] = program->offsets[TCCL_OUTPUT][block] = block * bytes;
  }
  return (unsigned)tccl_divide_up(bytes, share);
}

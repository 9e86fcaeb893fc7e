/* The program of a pull. It moves whole vectors, and a CTA has the same range on every rank. */
#pragma once

#include "plan/lower.h"

enum {
  TCCL_VECTOR_BYTES = 16,
  TCCL_PULL_RANKS = 8,              /* a thread holds a vector from each in its registers */
  TCCL_VECTOR_ROW_BYTES = 32 << 10, /* a CTA holds a row of a norm in its registers */
};

TCCL_PURE bool tccl_is_vector_row(uint64_t row_bytes) {
  return row_bytes % TCCL_VECTOR_BYTES == 0 && row_bytes <= TCCL_VECTOR_ROW_BYTES;
}

typedef enum tccl_pull_form {
  TCCL_PULL_SUM,    /* each rank sums its whole output */
  TCCL_PULL_GATHER, /* each rank copies a block from every rank */
  /* Each rank sums one shard of a CTA's range, and then */
  TCCL_PULL_RELAYED, /* pushes it into the ranks' Lamport buffers, which takes no fence */
  TCCL_PULL_TWICE,   /* leaves it in its staging for them to pull, which takes fewer stores */
} tccl_pull_form;

typedef struct tccl_pull_program {
  uint32_t bytes;        /* that the CTAs share out: one block, or an all_reduce's buffer */
  uint32_t share;        /* of each CTA; whole rows of a norm */
  uint32_t shard_bytes;  /* of a share, in the sharded forms */
  uint32_t input_offset; /* of this rank's block in every input */
  uint32_t input_blocks;
  tccl_pull_form form;
  bool in_place;
  /* By tccl_buffer: where each of this rank's blocks is, and those offsets' low bits together. */
  uint8_t skews[2];
  uint64_t offsets[2][TCCL_PULL_RANKS];
} tccl_pull_program;

TCCL_PURE bool tccl_pulls_shards(tccl_pull_form form) { return form >= TCCL_PULL_RELAYED; }

bool tccl_can_pull(const tccl_shape *shape);
tccl_pull_form tccl_pull_form_of(const tccl_shape *shape);

/* Returns the CTAs. */
unsigned tccl_lower_pull(const tccl_shape *shape, const tccl_budget *budget,
                         tccl_pull_program *program);

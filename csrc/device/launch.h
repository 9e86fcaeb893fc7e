/* What the host hands an engine for one call, beside the programs. */
#pragma once

#include "device/layout.h"
#include "device/moe.h"
#include "plan/traits.h"

/* The pipeline leaves room for the rest in a CTA's 227 KiB of shared memory. */
enum { TCCL_MAX_STAGES = 16, TCCL_MAX_PIPELINE_BYTES = 220 << 10 };

/* One rank's place in a group, on one engine. */
typedef struct tccl_dev_comm {
  tccl_state *state;
  tccl_mailbox *mailbox;
  tccl_segment_table *segments;
  uint64_t timeout_ns;
  uint32_t rank, ranks; /* An instruction can take a word from the parameters, but not a byte. */
  uint8_t stages;
  bool one_process; /* so that ranks may announce plain addresses */
  uint32_t chunk_bytes;
  tccl_layout layout;
} tccl_dev_comm;

typedef struct tccl_location {
  uint32_t slot, generation;
  uint64_t offset;
} tccl_location;

/* A location as peers are told it. */
TCCL_PURE uint64_t tccl_place_of(tccl_location location) {
  return (uint64_t)location.slot << TCCL_OFFSET_BITS | location.offset;
}

#define TCCL_UNSHARED_PLACE ((uint64_t)TCCL_UNSHARED_SLOT << TCCL_OFFSET_BITS)

/* Whether peers may use it, under its slot's grant. One that is unshared stays so either way. */
TCCL_PURE bool tccl_stands(tccl_location location, uint64_t granted) {
  return location.slot == TCCL_PLAIN_SLOT || granted == location.generation;
}

typedef struct tccl_range {
  uint64_t begin, end;
} tccl_range;

typedef struct tccl_launch {
  tccl_dev_comm comm;
  tccl_signature signature;
  char *buffers[2]; /* by tccl_buffer */
  uint32_t id;      /* tells this launch from any other that might run beside it */
  tccl_arithmetic arithmetic;
  bool gated;             /* a gate has announced this call */
  uint8_t staging_reason; /* if this rank's buffers turn out not to be shared */
  double factor;
  const double *factor_at;
  uint64_t input_bytes, counted_bytes;
  uint32_t staged_rounds;
  bool poisons_parts; /* of a coalesced call, in place of `poisoned` */
  tccl_location locations[2];
  /* A buffer whose blocks lie apart begins at the lowest. Peers reach at most one such, and each
   * only its own block. */
  uint32_t listed;       /* that buffer's bit, or 0 */
  uint64_t block_offset; /* of this rank's block, as its plan has it in a peer's buffer */
  uint64_t own_shift;    /* from there to where it lies in its own input */
  tccl_location block_locations[TCCL_MAX_RANKS];
  tccl_range poisoned[TCCL_MAX_RANKS]; /* the parts of the output that become NaN on a failure */
} tccl_launch;

/* Whether peers cannot pull from this rank's input, even if it is shared. It then copies that to
 * its staging, and announces one round. */
TCCL_PURE bool tccl_pull_copies(const tccl_launch *launch, const tccl_pull_program *program) {
  bool overwrites = program->in_place && program->form == TCCL_PULL_SUM &&
                    launch->signature.collective == TCCL_ALL_REDUCE;
  return overwrites ||
         ((uintptr_t)launch->buffers[TCCL_INPUT] | program->skews[TCCL_INPUT]) % TCCL_VECTOR_BYTES;
}

/* Private counts, by peer. All zero for any other call. */
typedef struct tccl_blocks {
  uint64_t send_offsets[TCCL_MAX_RANKS], send_bytes[TCCL_MAX_RANKS], receive_bytes[TCCL_MAX_RANKS];
} tccl_blocks;

/* See tccl_pacing. */
typedef struct tccl_pace {
  uint64_t *counters;
  uint64_t full, window_bytes;
  uint32_t windows;
  bool signals; /* its output, instead of waiting for its input */
} tccl_pace;

/* See tccl_norm and tccl_quantization. */
typedef struct tccl_norm_job {
  const char *residual, *weight;
  char *totals, *normed;
  uint64_t rows, width, row_bytes;
  float epsilon;
  const float *scale;
  float *row_scales;
} tccl_norm_job;

TCCL_PURE bool tccl_quantizes(const tccl_norm_job *norm) { return norm->scale || norm->row_scales; }

/* A power of two that divides all of these, if it divides this. */
TCCL_PURE uint64_t tccl_norm_alignment(const tccl_norm_job *norm) {
  return norm->row_bytes | (uintptr_t)norm->residual | (uintptr_t)norm->weight |
         (uintptr_t)norm->totals | (uintptr_t)norm->normed;
}

/* The calls that a coalesced one is made of. It is planned as one call, each of whose blocks has
 * that block of every part in turn, from one cut to the next. */
typedef struct tccl_parts {
  uint64_t ends[TCCL_MAX_COALESCED]; /* within such a block */
  char *buffers[TCCL_MAX_COALESCED][2];
  tccl_location locations[TCCL_MAX_COALESCED][2];
  uint64_t block_bytes;
  uint32_t count;
} tccl_parts;

TCCL_PURE uint64_t tccl_part_start(const uint64_t *ends, unsigned part) {
  return part ? tccl_round_up(ends[part - 1], TCCL_CUT_BYTES) : 0;
}

/* Of a part's input or output. */
TCCL_PURE uint64_t tccl_part_bytes(const tccl_launch *launch, const tccl_parts *parts,
                                   unsigned part, tccl_buffer buffer) {
  uint64_t bytes = parts->ends[part] - tccl_part_start(parts->ends, part);
  unsigned spread = buffer == TCCL_INPUT ? TCCL_REDUCE_SCATTER : TCCL_ALL_GATHER;
  if (launch->signature.collective == spread) return bytes * launch->comm.ranks;
  return buffer == TCCL_OUTPUT && launch->signature.form & TCCL_WIDENING ? 2 * bytes : bytes;
}

/* What few calls have, and only their kernels are given. One that is absent is all zeros. */
typedef struct tccl_extras {
  tccl_pace pace;
  tccl_norm_job norm;
  tccl_parts *parts;
  tccl_moe_job moe;
} tccl_extras;

enum {
  TCCL_WORD_BYTES = 8,
  TCCL_NORM_GROUP = 32,
  TCCL_GROUP_BYTES = TCCL_NORM_GROUP * TCCL_WORD_BYTES
};

TCCL_PURE uint64_t tccl_row_groups(const tccl_norm_job *norm) {
  return tccl_divide_up(norm->row_bytes, TCCL_GROUP_BYTES);
}

/* Whether the norm runs inside an LL call, which needs rows of whole, aligned words, and room for a
 * word from each group in half a slot of the LL buffer. Ranks may differ in this, as they send
 * alike. */
TCCL_PURE bool tccl_is_ll_epilogue(const tccl_launch *launch, const tccl_norm_job *norm) {
  return norm->width && tccl_is_ll(launch->signature.algorithm) && !tccl_quantizes(norm) &&
         tccl_norm_alignment(norm) % TCCL_WORD_BYTES == 0 &&
         norm->rows * tccl_row_groups(norm) * TCCL_WORD_BYTES <= TCCL_LL_SLOT_BYTES / 2;
}

enum { TCCL_MAX_BATCH = 64 };

typedef struct tccl_batch_message {
  char *buffer;
  uint64_t bytes;
  uint8_t send, peer;
  int16_t after; /* the message before it on its channel, or -1 */
  uint8_t channel_lanes;
} tccl_batch_message;

typedef struct tccl_batch {
  uint32_t count;
  tccl_batch_message messages[TCCL_MAX_BATCH];
} tccl_batch;

TCCL_PURE bool tccl_is_ll_message(uint64_t bytes) { return bytes <= TCCL_LL_MESSAGE_BYTES; }

/* Sender and receiver split a message over lanes by its size alone, whatever their batches hold.
 * An LL message takes the first lane. */
TCCL_PURE unsigned tccl_message_lanes(const tccl_batch_message *message) {
  const uint64_t least_lane_bytes = 32 << 10;
  if (tccl_is_ll_message(message->bytes)) return 1;
  return (unsigned)tccl_min(message->bytes / least_lane_bytes, message->channel_lanes);
}

/* A program: what lowering gives an engine. It holds no pointer, and its size is fixed, so it is
 * cached as it is and travels as a kernel's parameter. */
#pragma once

#include "base/numbers.h"
#include "include/tccl.h"

enum {
  TCCL_MAX_CTAS = 128,
  TCCL_MAX_ENTRIES = 2 * TCCL_MAX_RANKS,
  TCCL_MAX_REGIONS = 6 * TCCL_MAX_RANKS,
  TCCL_BULK_ALIGNMENT = 16,             /* of TMA's addresses and sizes */
  TCCL_CUT_BYTES = 128,                 /* work is cut at cache lines */
  TCCL_LL_BYTES = 256 << 10,            /* the most that one rank can put in another's LL buffer */
  TCCL_RELAY_BYTES = TCCL_LL_BYTES / 2, /* a two-shot call has half of that for each trip */
  TCCL_LAMPORT_BYTES = 4 << 20,         /* a Lamport buffer, for all senders */
};

/* A sender's slot in it, with at most that many ranks. Two shots have half of it for each trip. */
TCCL_PURE uint32_t tccl_lamport_slot_bytes(unsigned ranks) {
  if (ranks <= 2) return TCCL_LAMPORT_BYTES / 2;
  return ranks <= 4 ? TCCL_LAMPORT_BYTES / 4 : TCCL_LAMPORT_BYTES / 8;
}

typedef enum tccl_buffer {
  TCCL_INPUT,
  TCCL_OUTPUT,
  TCCL_STAGING,
  TCCL_LL_BUFFER,
  TCCL_RELAY
} tccl_buffer;

#define TCCL_OFFSET_BITS 48
#define TCCL_OFFSET_MASK ((1ULL << TCCL_OFFSET_BITS) - 1)

/* In staging, LL buffers and relays the offset is a slot's index. */
typedef struct tccl_region {
  uint64_t offset : TCCL_OFFSET_BITS;
  uint64_t rank : 8;
  uint64_t buffer : 8;
} tccl_region;

typedef enum tccl_operation {
  TCCL_COPY,
  TCCL_REDUCE_IN_ORDER, /* the sources, in their order */
  TCCL_ACCUMULATE,      /* one source into what the destination holds, in no fixed order */
  TCCL_REDUCE_WIDENING, /* in order, from halves to float32; the destination is this rank's own */
} tccl_operation;

/* A task waits for the earlier phases of the same window, on every rank. */
typedef enum tccl_phase { TCCL_PREPARE, TCCL_COMBINE, TCCL_DELIVER } tccl_phase;

/* Combines sources into destinations. Its regions are consecutive, sources first. */
typedef struct tccl_entry {
  uint64_t start; /* on the line that the CTAs share out */
  uint64_t bytes;
  uint8_t first_region, sources, destinations;
  uint8_t operation, phase;
} tccl_entry;

/* Entries lie on a line, and in round r CTA c takes the bytes of the line from
 * (r * ctas + c) * share. A direct program lays its entries end to end and has one round, so peers
 * land on separate CTAs. The others lay them side by side: an accumulating one in one round, and a
 * staged or paced one with each phase a round behind the last. */
typedef struct tccl_program {
  uint64_t share;
  uint64_t window; /* a slot of staging, or what gets all its terms before the next does */
  uint32_t rounds;
  uint8_t first_phase; /* among all ranks */
  uint8_t entry_count;
  bool staggered;                       /* CTAs begin a round at different entries */
  tccl_entry entries[TCCL_MAX_ENTRIES]; /* by phase */
  tccl_region regions[TCCL_MAX_REGIONS];
} tccl_program;

/* An entry of an LL program, in a form that a thread need not decode. */
typedef struct tccl_ll_entry {
  uint32_t bytes;
  uint32_t ranks;         /* that it goes to, or comes from */
  uint64_t input_offset;  /* of what is sent, or of this rank's own term */
  uint64_t output_offset; /* of what is received, or of what a two-shot call gets back */
} tccl_ll_entry;

/* Entries to send or to receive. Their words lie end to end, and threads take them in turn. */
typedef struct tccl_ll_entries {
  uint32_t count;
  uint32_t pitch; /* in a sharded call, entries start this far apart instead */
  tccl_ll_entry entries[TCCL_MAX_RANKS];
} tccl_ll_entries;

typedef struct tccl_ll_program {
  bool reduces;         /* what is received */
  uint32_t shard_bytes; /* of a sharded call */
  tccl_ll_entries sent, received;
} tccl_ll_program;

/* What each collective means, in elements, stated apart from the planner. */
#pragma once

#include "base/text.h"
#include "tests/core/support/dice.h"

typedef struct pattern {
  tccl_collective collective;
  unsigned ranks, root;
  bool uneven;
  uint32_t in_place; /* on these ranks */
  /* By receiver, then sender. All but all_to_all use row 0 alone. */
  uint64_t counts[TCCL_MAX_RANKS][TCCL_MAX_RANKS];
} pattern;

/* One rank's buffers within a single stretch of memory. */
typedef struct placement {
  uint64_t input_at, inputs, output_at, outputs, total;
} placement;

/* `length` outputs in a row combine the inputs from `index` on, of `ranks` ranks from `first`. */
typedef struct origin {
  unsigned first, ranks;
  uint64_t index, length;
} origin;

pattern even_pattern(tccl_collective collective, unsigned ranks, uint64_t count);

/* Counts are below 2^bits. */
pattern random_pattern(dice *state, tccl_collective collective, unsigned ranks, unsigned bits);

bool reduces(tccl_collective collective);

/* With `gap` elements around each buffer. */
placement place(const pattern *what, unsigned rank, uint64_t gap);

origin origin_of(const pattern *what, unsigned rank, uint64_t output_index);

/* The call but for its type, operator and buffers. It points into `what` and `send_counts`. */
tccl_call call_of(const pattern *what, unsigned rank, uint64_t send_counts[TCCL_MAX_RANKS]);

tccl_text describe_pattern(const pattern *what);

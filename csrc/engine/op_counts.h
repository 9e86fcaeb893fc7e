/* How much a rank has posted on one engine. Replays are not counted: the host does not see them. */
#pragma once

#include "bootstrap/steps.h"

typedef struct tccl_op_counts {
  _Atomic uint64_t collectives, barriers, from_anyone;
  _Atomic uint64_t messages[2][TCCL_MAX_RANKS]; /* by direction (1 to send) and peer */
  _Atomic bool captured_messages;               /* ever */
} tccl_op_counts;

/* A channel's messages are counted in one word, so that it is read whole: their number, under a
 * checksum of their tags that ignores their order. */
void tccl_count_message(tccl_op_counts *counts, const tccl_message *message, bool with_tag);
uint64_t tccl_number_of(uint64_t messages);

/* A rank's traffic by direction (1 to send) and peer, in any unit that all ranks share. */
typedef struct tccl_traffic {
  uint64_t amounts[2][TCCL_MAX_RANKS];
  bool unknown;
} tccl_traffic;

tccl_traffic tccl_posted_traffic(const tccl_op_counts *counts);

/* A step of all ranks. TCCL_BAD_ARGUMENT on all of them if one has sent more or less than its peer
 * has received. */
tccl_status tccl_require_balance(tccl_step step, tccl_traffic own);

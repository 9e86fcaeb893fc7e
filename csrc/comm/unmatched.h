/* A rank that destroys its group sends its final counts of operations. Set against a peer's own,
 * they show which calls and messages can never be matched. */
#pragma once

#include "engine/engine.h"

typedef struct tccl_final_counts {
  uint32_t ranks; /* that have sent theirs */
  tccl_peer_counts of[TCCL_MAX_RANKS][TCCL_ENGINE_COUNT];
} tccl_final_counts;

/* Sends each peer a message of that kind, with this rank's counts. It must post nothing more. */
void tccl_send_counts(tccl_engine *const *engines, tccl_control_kind kind);

void tccl_take_counts(tccl_final_counts *finals, const tccl_control_message *message);

/* Whether this rank has posted what a peer that is destroying the group will never match. */
bool tccl_find_unmatched(const tccl_final_counts *finals, tccl_engine *const *engines,
                         tccl_text *cause);

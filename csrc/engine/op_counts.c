#include "engine/op_counts.h"

#include <assert.h>

enum { NUMBER_BITS = 44 };

static_assert(sizeof(tccl_traffic) <= TCCL_MAX_RECORD_BYTES, "traffic can be posted");

uint64_t tccl_number_of(uint64_t messages) { return messages & ((1ULL << NUMBER_BITS) - 1); }

void tccl_count_message(tccl_op_counts *counts, const tccl_message *message, bool with_tag) {
  if (message->peer == TCCL_ANY_PEER) {
    counts->from_anyone++;
    return;
  }
  uint64_t tag = with_tag ? (uint64_t)message->tag : 0;
  counts->messages[message->send][message->peer] += tccl_hash(&tag, 1) << NUMBER_BITS | 1;
}

tccl_traffic tccl_posted_traffic(const tccl_op_counts *counts) {
  tccl_traffic traffic = {.unknown = counts->captured_messages};
  for (unsigned c = 0; c < 2 * TCCL_MAX_RANKS; c++) {
    traffic.amounts[c % 2][c / 2] = tccl_number_of(counts->messages[c % 2][c / 2]);
  }
  return traffic;
}

tccl_status tccl_require_balance(tccl_step step, tccl_traffic own) {
  tccl_bootstrap *bootstrap = step.bootstrap;
  tccl_traffic all[TCCL_MAX_RANKS];
  all[bootstrap->rank] = own;
  TCCL_TRY(tccl_exchange_records(&(tccl_step){bootstrap, step.name, sizeof own, all}, TCCL_OK));
  for (unsigned pair = 0; pair < bootstrap->ranks * bootstrap->ranks; pair++) {
    unsigned from = pair / bootstrap->ranks;
    unsigned to = pair % bootstrap->ranks;
    uint64_t sent = all[from].amounts[true][to];
    uint64_t received = all[to].amounts[false][from];
    if (sent == received || all[from].unknown || all[to].unknown) continue;
    return tccl_error(TCCL_BAD_ARGUMENT,
                      "%s cannot be suspended: a message from rank %u to rank %u has not been %s",
                      bootstrap->name, from, to, sent > received ? "received" : "sent");
  }
  return TCCL_OK;
}

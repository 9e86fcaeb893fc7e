/* Two-shot all_reduce: each rank has pushed every shard to its owner. The owner reduces it, and
 * relays the result into the upper half of its slot in each LL buffer. */
#pragma once

#include "device/ll_buffer.h"

/* For an epilogue, the result goes to this rank as to its peers. */
TCCL_INLINE void tccl_relay_shard(const tccl_ll_call *call) {
  const tccl_launch *launch = call->launch;
  uint64_t result = 0;
  for (tccl_word word = call->received; word.bytes && tccl_receive_word(call, &word, true, &result);
       tccl_next_word(launch, &call->program->received, true, &word)) {
    tccl_word relayed = word;
    relayed.offset += tccl_relay_offset(call);
    if (!call->has_epilogue) relayed.entry.ranks &= ~tccl_rank_bit(launch->comm.rank);
    tccl_send_word(call, &relayed, result);
    if (!call->has_epilogue) tccl_write_output(launch, &word, tccl_as_sent(call, result));
  }
  tccl_wake_receivers(call);
}

/* Waits for the result at `offset` in the shard of `owner`. */
TCCL_INLINE bool tccl_receive_relayed(const tccl_ll_call *call, unsigned owner, uint32_t offset,
                                      uint64_t *result) {
  char *word = tccl_own_arrival(call, owner, tccl_relay_offset(call) + offset);
  uint64_t terms[TCCL_MAX_RANKS];
  for (tccl_wait wait = tccl_indirect_wait(); tccl_poll_terms(call, word, 1, terms, 1);) {
    if (!tccl_keep_waiting(&call->launch->comm, call->cta, &wait, tccl_rank_bit(owner)))
      return false;
  }
  *result = terms[0];
  return true;
}

/* A thread takes the results of the words that it sent, so in place it overwrites only what it has
 * read. */
TCCL_INLINE void tccl_two_shot_body(const tccl_ll_call *call) {
  const tccl_launch *launch = call->launch;
  tccl_relay_shard(call);
  if (call->has_epilogue) return;
  for (tccl_word word = tccl_first_word(launch, &call->program->sent, call->index, true);
       word.bytes; tccl_next_word(launch, &call->program->sent, true, &word)) {
    uint64_t result = 0;
    if (!tccl_receive_relayed(call, tccl_lowest_rank(word.entry.ranks), word.offset, &result))
      return;
    tccl_write_output(launch, &word, result);
  }
}

TCCL_INLINE bool tccl_two_shot_result(const tccl_ll_call *call, uint32_t offset, uint64_t *result) {
  uint32_t shard_bytes = call->program->shard_bytes;
  return tccl_receive_relayed(call, offset / shard_bytes, offset % shard_bytes, result);
}

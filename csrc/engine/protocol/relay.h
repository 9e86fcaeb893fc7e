/* The second trip of a two-shot all_reduce. In the first, each rank has sent every shard to its
 * owner. The owner now folds it, and pushes the result into the upper half of its slot in each
 * inbox. */
#ifndef TCCL_ENGINE_PROTOCOL_RELAY_H
#define TCCL_ENGINE_PROTOCOL_RELAY_H

#include "engine/protocol/inbox.h"

/* For all threads. `word` is the thread's first of this rank's shard. If `to_self`, the result goes
 * to this rank as to its peers, and not to the output. */
TCCL_INLINE void tccl_relay_shard(const tccl_launch *launch, const tccl_waybill *waybill,
                                  tccl_cta *cta, char *const *workspaces, tccl_word word,
                                  bool to_self, unsigned most_ranks, tccl_word_folder *fold) {
  const tccl_site *site = &launch->site;
  uint64_t epoch = cta->epoch;
  for (uint64_t result = 0;
       word.bytes && tccl_receive_word(launch, cta, epoch, &word, true, most_ranks, fold, &result);
       tccl_next_word(launch, &waybill->received, 2, &word)) {
    tccl_word relayed = word;
    relayed.offset += TCCL_RELAY_BYTES;
    if (!to_self) relayed.bundle.ranks &= ~tccl_rank_bit(site->rank);
    tccl_send_word(site, workspaces, epoch, &relayed, result, most_ranks);
    if (!to_self) tccl_write_output(launch, &word, result);
  }
  TCCL_FOR_RANKS(rank, tccl_served_ranks(site->ranks)) tccl_wake(tccl_control_of(cta, rank));
}

/* Waits for the result at `offset` in the shard of `owner`. */
TCCL_INLINE bool tccl_receive_relayed(const tccl_site *site, tccl_cta *cta, uint64_t epoch,
                                      unsigned owner, uint32_t offset, uint64_t *result) {
  const char *packet = cta->workspaces[site->rank] +
                       tccl_packet_offset(site, epoch, owner, TCCL_RELAY_BYTES + offset);
  uint64_t terms[TCCL_MAX_RANKS];
  for (tccl_wait wait = tccl_secondhand_wait();
       tccl_poll_terms(packet, 1, tccl_tag(epoch), terms, 1);) {
    if (!tccl_keep_waiting(site, cta, &wait, tccl_rank_bit(owner))) return false;
  }
  *result = terms[0];
  return true;
}

/* For all threads of CTA `index`. Each takes the results of the words that it sent, so in place it
 * overwrites only what it has read. */
TCCL_INLINE void tccl_collect_shards(const tccl_launch *launch, const tccl_waybill *waybill,
                                     tccl_cta *cta, unsigned index) {
  uint64_t epoch = cta->epoch;
  for (tccl_word word = tccl_first_word(launch, &waybill->sent, index, 2); word.bytes;
       tccl_next_word(launch, &waybill->sent, 2, &word)) {
    unsigned owner = tccl_lowest_rank(word.bundle.ranks);
    uint64_t result = 0;
    if (!tccl_receive_relayed(&launch->site, cta, epoch, owner, word.offset, &result)) return;
    tccl_write_output(launch, &word, result);
  }
}

#endif

/* Tagged words on their way through the inboxes.
 *
 * `most_ranks` is a bound on the ranks. Where it is a constant, the terms stay in registers.
 */
#ifndef TCCL_ENGINE_PROTOCOL_INBOX_H
#define TCCL_ENGINE_PROTOCOL_INBOX_H

#include "engine/protocol/meeting.h"
#include "engine/protocol/words.h"

/* Reduces one word of every rank. */
typedef uint64_t tccl_word_folder(const tccl_launch *launch, const uint64_t *terms,
                                  const double *factors);

/* A word of data travels as two tagged halves. */
TCCL_INLINE uint32_t tccl_packet_offset(const tccl_site *site, uint64_t epoch, unsigned sender,
                                        uint32_t offset) {
  return tccl_inbox_offset(site->ranks, tccl_parity(epoch), sender) + 2 * offset;
}

TCCL_INLINE void tccl_send_word(const tccl_site *site, char *const *workspaces, uint64_t epoch,
                                const tccl_word *word, uint64_t data, unsigned most_ranks) {
  uint32_t tag = tccl_tag(epoch);
  uint32_t offset = tccl_packet_offset(site, epoch, site->rank, word->offset);
  TCCL_FOR_FIRST_RANKS(rank, most_ranks) {
    tccl_store_pair_if(word->bundle.ranks & tccl_rank_bit(rank),
                       (uint64_t *)(workspaces[rank] + offset), tccl_tagged((uint32_t)data, tag),
                       tccl_tagged((uint32_t)(data >> 32), tag));
  }
}

/* Fills the terms of `senders`, and zeroes the rest. All loads are issued before any is looked at.
 * Returns the ranks whose word has not arrived. */
TCCL_INLINE uint32_t tccl_poll_terms(const char *first_packet, uint32_t senders, uint32_t tag,
                                     uint64_t *terms, unsigned most_ranks) {
  uint64_t low[TCCL_MAX_RANKS];
  uint64_t high[TCCL_MAX_RANKS];
  TCCL_FOR_FIRST_RANKS(rank, most_ranks) {
    low[rank] = high[rank] = tccl_tagged(0, tag);
    tccl_load_pair_if(senders & tccl_rank_bit(rank),
                      (const uint64_t *)(first_packet + (size_t)rank * TCCL_INBOX_SLOT_BYTES),
                      &low[rank], &high[rank]);
  }
  uint32_t awaited = 0;
  TCCL_FOR_FIRST_RANKS(rank, most_ranks) {
    terms[rank] = high[rank] << 32 | (uint32_t)low[rank];
    uint32_t stale = (tccl_tag_of(low[rank]) ^ tag) | (tccl_tag_of(high[rank]) ^ tag);
    awaited |= stale ? tccl_rank_bit(rank) : 0;
  }
  return awaited;
}

/* The result goes to the output, or to `*kept` if that is set. */
TCCL_INLINE bool tccl_receive_word(const tccl_launch *launch, tccl_cta *cta, uint64_t epoch,
                                   const tccl_word *word, bool folds, unsigned most_ranks,
                                   tccl_word_folder *fold, uint64_t *kept) {
  const tccl_site *site = &launch->site;
  uint32_t senders = word->bundle.ranks & ~tccl_rank_bit(site->rank);
  uint64_t own = senders != word->bundle.ranks ? tccl_read_input(launch, word) : 0;
  const char *packet =
      cta->workspaces[site->rank] + tccl_packet_offset(site, epoch, 0, word->offset);
  uint64_t terms[TCCL_MAX_RANKS];
  tccl_wait wait = TCCL_ZEROS;
  for (uint32_t awaited = 0;
       (awaited = tccl_poll_terms(packet, senders, tccl_tag(epoch), terms, most_ranks));) {
    if (!tccl_keep_waiting(site, cta, &wait, awaited)) return false;
  }
  uint64_t result = 0; /* a copy has one term, and the rest are zero or the same */
  TCCL_FOR_FIRST_RANKS(rank, most_ranks) {
    terms[rank] = senders & tccl_rank_bit(rank) ? terms[rank] : own;
    result |= terms[rank];
  }
  if (folds) result = fold(launch, terms, cta->factors);
  if (kept) {
    *kept = result;
  } else {
    tccl_write_output(launch, word, result);
  }
  return true;
}

#endif

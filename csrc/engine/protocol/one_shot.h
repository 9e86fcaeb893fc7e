/* A one-shot call: each rank pushes tagged words into its peers' inboxes and combines its own.
 * A two-shot call does that for its shards, and then relays their results. */
#ifndef TCCL_ENGINE_PROTOCOL_ONE_SHOT_H
#define TCCL_ENGINE_PROTOCOL_ONE_SHOT_H

#include "engine/protocol/fused_norm.h"

/* For all threads. `word` is the thread's first. */
TCCL_INLINE void tccl_receive_words(const tccl_launch *launch, const tccl_waybill *waybill,
                                    tccl_cta *cta, uint64_t epoch, tccl_word word,
                                    unsigned most_ranks, tccl_word_folder *fold) {
  while (word.bytes &&
         tccl_receive_word(launch, cta, epoch, &word, waybill->folds, most_ranks, fold, NULL)) {
    tccl_next_word(launch, &waybill->received, 1, &word);
  }
}

/* For all threads of CTA `index`. `norm` is NULL unless one is fused, and then `dtype`
 * serves it. The carriers do not wait for the ranks to agree: tags keep other calls' data
 * out, and if the ranks differ the call fails when it ends. */
TCCL_INLINE void tccl_run_one_shot(const tccl_launch *launch, const tccl_waybill *waybill,
                                   const tccl_norm_job *norm, tccl_dtype dtype, tccl_cta *cta,
                                   unsigned index, unsigned shots, unsigned most_ranks,
                                   tccl_word_folder *fold) {
  const tccl_site *site = &launch->site;
  tccl_word sent = tccl_first_word(launch, &waybill->sent, index, shots);
  tccl_word received = tccl_first_word(launch, &waybill->received, index, shots);
  tccl_follow_earlier();
  uint64_t data = sent.bytes ? tccl_read_input(launch, &sent) : 0; /* while the epoch is claimed */
  tccl_prefetch_input(launch);
  if (!tccl_enter(launch, NULL, cta, index, !launch->gated)) {
    if (norm && index == 0) tccl_poison_normed(launch, norm);
    return;
  }
  uint64_t epoch = cta->epoch;
  char *workspaces[TCCL_MAX_RANKS];
  TCCL_FOR_FIRST_RANKS(rank, most_ranks) workspaces[rank] = cta->workspaces[rank];
  while (sent.bytes) {
    tccl_send_word(site, workspaces, epoch, &sent, data, most_ranks);
    tccl_next_word(launch, &waybill->sent, shots, &sent);
    if (sent.bytes) data = tccl_read_input(launch, &sent);
  }
  TCCL_FOR_RANKS(rank, tccl_served_ranks(site->ranks)) tccl_wake(tccl_control_of(cta, rank));
  if (tccl_served_ranks(site->ranks)) tccl_agree(launch, NULL, cta);
  /* Where only one CTA announces and carries, every rank's has started by now. */
  if (launch->signature.ctas == 1 && !launch->gated) tccl_admit_next_once_served();

  bool two_shot = shots == 2;
  /* The factors come with the announcements. A CTA of one thread has read those by now anyway. */
  bool agrees_first = launch->arithmetic.op == TCCL_PREMUL_SUM || TCCL_CREW_THREADS == 1;
  bool going = !agrees_first || !tccl_sync_stopped(cta);
  if (going && two_shot) {
    tccl_relay_shard(launch, waybill, cta, workspaces, received, norm != NULL, most_ranks, fold);
  }
  if (going && norm) {
    tccl_receive_rows(launch, waybill, norm, dtype, cta, index, shots, most_ranks, fold);
  } else if (going && two_shot) {
    tccl_collect_shards(launch, waybill, cta, index);
  } else if (going) {
    tccl_receive_words(launch, waybill, cta, epoch, received, most_ranks, fold);
  }

  tccl_departure departure = tccl_depart(launch, cta, false);
  if (departure == TCCL_EARLY) return;
  tccl_end_call(launch, cta, departure == TCCL_LAST_OF_FAILED,
                two_shot ? TCCL_PATH_TWO_SHOT : TCCL_PATH_ONE_SHOT);
  if (norm && departure == TCCL_LAST_OF_FAILED) tccl_poison_normed(launch, norm);
}

#endif

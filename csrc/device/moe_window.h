/* A round of a mixture of experts takes a window of each CTA's tokens. The tokens' rank lists their
 * places in its staging, where the experts' ranks read them, batch by batch. */
#pragma once

#include "device/moe_cta.h"

typedef struct tccl_moe_round {
  tccl_moe_window window;
  uint32_t skipped; /* of each share, by the rounds before */
  uint32_t offset;  /* of the window in a CTA's part of the staging */
} tccl_moe_round;

TCCL_INLINE char *tccl_window_of(const tccl_moe_view *view, const tccl_moe_round *round,
                                 unsigned rank) {
  return tccl_moe_part(view, rank) + round->offset;
}

TCCL_INLINE tccl_tokens tccl_window_tokens(const tccl_moe_view *view, const tccl_moe_round *round,
                                           unsigned rank) {
  return tccl_tokens_of(view, rank, round->skipped, round->window.tokens);
}

/* The same on all CTAs of all ranks, so they run as many rounds. */
TCCL_INLINE uint32_t tccl_longest_share(const tccl_moe_view *view) {
  unsigned fullest = 0;
  for (unsigned rank = 1; rank < view->launch->comm.ranks; rank++) {
    if (view->cta->rounds[rank] > view->cta->rounds[fullest]) fullest = rank;
  }
  return tccl_share_tokens(view, fullest);
}

/* The only way to read the caller's places. One that its rank lacks is none, and stops the CTA. */
TCCL_INLINE int32_t tccl_checked_place(const tccl_moe_view *view, uint32_t choice) {
  int32_t place = view->job->places[choice];
  bool exists = place >= 0 &&
                tccl_require_rows(view, tccl_rank_of_place(place), tccl_row_of_place(place) + 1);
  return exists ? place : TCCL_NO_PLACE;
}

/* For all threads. */
TCCL_INLINE void tccl_list_places(const tccl_moe_view *view, const tccl_moe_round *round) {
  const tccl_dev_comm *comm = &view->launch->comm;
  tccl_tokens own = tccl_window_tokens(view, round, comm->rank);
  int32_t *list = (int32_t *)tccl_window_of(view, round, comm->rank);
  uint32_t top_k = view->job->top_k;
  TCCL_ROLLED
  for (uint32_t at = tccl_thread(); at < own.count * top_k; at += tccl_threads()) {
    list[at] = tccl_checked_place(view, own.first * top_k + at);
  }
  TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_ranks(comm->ranks)) {
    view->shared->window_tokens[rank] = tccl_window_tokens(view, round, rank).count;
  }
}

/* The tokens of every rank's window that the batch after `before` takes; none after the last. */
TCCL_INLINE tccl_tokens tccl_next_batch(const tccl_moe_view *view, tccl_tokens before) {
  unsigned ranks = view->launch->comm.ranks;
  uint32_t most = 0;
  for (unsigned rank = 0; rank < ranks; rank++) {
    if (view->shared->window_tokens[rank] > most) most = view->shared->window_tokens[rank];
  }
  uint32_t first = before.first + before.count;
  /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a group has a rank. */
  uint32_t room = TCCL_BATCH_PLACES / (ranks * view->job->top_k);
  tccl_tokens next = {first, tccl_fewer(most - first, room)};
  return next;
}

/* A batch holds the ranks' places in turns from its own rank on, so ranks start on different links.
 */
TCCL_INLINE unsigned tccl_rank_in_turn(const tccl_dev_comm *comm, unsigned turn) {
  unsigned rank = comm->rank + turn;
  return rank < comm->ranks ? rank : rank - comm->ranks;
}

/* For all threads: starts a batch with the listed places that are this rank's, and none for the
 * others. */
TCCL_INLINE void tccl_read_lists(const tccl_moe_view *view, const tccl_moe_round *round,
                                 tccl_tokens tokens) {
  const tccl_dev_comm *comm = &view->launch->comm;
  tccl_row_batch *batch = &view->shared->batch;
  uint32_t top_k = view->job->top_k;
  uint32_t pitch = tokens.count * top_k;
  uint32_t end = comm->ranks * pitch;
  if (tccl_thread() == 0) batch->count = 0;
  TCCL_ROLLED
  for (uint32_t first = tccl_thread(); first < end; first += TCCL_MOE_LOADS * tccl_threads()) {
    int32_t places[TCCL_MOE_LOADS];
    TCCL_FOR_LOADS(load) {
      uint32_t index = first + load * tccl_threads();
      places[load] = TCCL_NO_PLACE;
      if (index >= end) continue;
      unsigned rank = tccl_rank_in_turn(comm, index / pitch);
      uint32_t at = tokens.first * top_k + index % pitch;
      if (at >= view->shared->window_tokens[rank] * top_k) continue;
      places[load] = ((const int32_t *)tccl_window_of(view, round, rank))[at];
    }
    TCCL_FOR_LOADS(load) {
      uint32_t index = first + load * tccl_threads();
      bool own = tccl_rank_of_place(places[load]) == comm->rank;
      if (index < end) batch->places[index] = own ? places[load] : TCCL_NO_PLACE;
    }
  }
  tccl_sync();
}

/* Closes the gaps in one token's places, and in their weights if asked. */
TCCL_INLINE tccl_row_transfer tccl_transfer_of(const tccl_moe_view *view, int32_t single,
                                               uint32_t first, bool weighted) {
  tccl_row_batch *batch = &view->shared->batch;
  tccl_row_transfer transfer = {single, (uint16_t)first, 0};
  TCCL_ROLLED
  for (uint32_t at = first; at < first + view->job->top_k; at++) {
    if (batch->places[at] < 0) continue;
    batch->places[first + transfer.count] = batch->places[at];
    if (weighted) batch->weights[first + transfer.count] = batch->weights[at];
    transfer.count++;
  }
  return transfer;
}

/* For all threads, between two barriers: starts the batch's transfers, which may outlast the call.
 */
TCCL_INLINE void tccl_move_rows(const tccl_moe_view *view, uint32_t row_bytes, bool sums) {
  tccl_row_move move = {&view->shared->batch,
                        &view->shared->rows,
                        row_bytes,
                        sums,
                        (tccl_dtype)view->launch->signature.dtype,
                        view->job->top_k};
  if (tccl_suits_tma(&move, view->launch->comm.ranks)) {
    tccl_move_aligned_rows(view->pipeline, &move);
  } else {
    tccl_move_rows_by_threads(&move);
  }
}

/* Combine: a token's rank loads its rows from the experts' ranks, and sums them in the order of its
 * choices. While any rank's rows are not shared, the experts' ranks first copy them into the
 * staging of the token's rank. No rank writes another's tensors. */
#pragma once

#include "device/moe_window.h"

/* For all threads: copies each row that a peer has listed to the same index of that peer's window.
 */
TCCL_INLINE void tccl_return_rows(const tccl_moe_view *view, const tccl_moe_round *round,
                                  tccl_tokens tokens) {
  const tccl_dev_comm *comm = &view->launch->comm;
  tccl_row_batch *batch = &view->shared->batch;
  uint32_t pitch = tokens.count * view->job->top_k;
  tccl_read_lists(view, round, tokens);
  TCCL_ROLLED
  for (uint32_t index = pitch + tccl_thread(); index < comm->ranks * pitch;
       index += tccl_threads()) {
    tccl_row_transfer transfer = {batch->places[index], (uint16_t)index, 1};
    if (transfer.single < 0) continue;
    batch->places[index] = tccl_place(tccl_rank_in_turn(comm, index / pitch),
                                      tokens.first * view->job->top_k + index % pitch);
    batch->transfers[tccl_count(&batch->count, 1)] = transfer;
  }
  tccl_sync();
  tccl_move_rows(view, view->job->row_bytes, false);
  tccl_sync();
}

/* For all threads. One window is enough: peers have read its list by the second
 * tccl_moe_sync_ranks, and write its rows only after the next round's first. False if the CTA must
 * stop. */
TCCL_INLINE bool tccl_stage_rows(tccl_moe_view *view, const tccl_moe_round *round) {
  tccl_list_places(view, round);
  TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_ranks(view->launch->comm.ranks)) {
    view->shared->rows.single[rank] = view->launch->buffers[TCCL_INPUT];
    view->shared->rows.several[rank] =
        tccl_window_of(view, round, rank) + round->window.rows_offset;
  }
  if (!tccl_moe_sync_ranks(view)) return false;
  tccl_tokens tokens = TCCL_ZEROS;
  while ((tokens = tccl_next_batch(view, tokens)).count) tccl_return_rows(view, round, tokens);
  return tccl_moe_sync_ranks(view); /* the only release of those rows */
}

/* For all threads: one batch of the rank's own `tokens`, in a window that begins at `begin`. */
TCCL_INLINE void tccl_sum_tokens(const tccl_moe_view *view, tccl_tokens tokens, uint32_t begin) {
  const tccl_moe_job *job = view->job;
  unsigned own = view->launch->comm.rank;
  tccl_row_batch *batch = &view->shared->batch;
  TCCL_ROLLED
  for (uint32_t at = tccl_thread(); at < tokens.count * job->top_k; at += tccl_threads()) {
    uint32_t choice = tokens.first * job->top_k + at;
    float weight = job->weights ? job->weights[choice] : 1;
    int32_t place = tccl_checked_place(view, choice);
    unsigned rank = tccl_rank_of_place(place);
    bool staged = view->cta->unshared && place >= 0 && rank != own;
    batch->places[at] = staged ? tccl_place(rank, choice - begin * job->top_k) : place;
    batch->weights[at] = weight;
  }
  if (tccl_thread() == 0) batch->count = tokens.count;
  tccl_sync();
  TCCL_ROLLED
  for (uint32_t token = tccl_thread(); token < tokens.count; token += tccl_threads()) {
    batch->transfers[token] =
        tccl_transfer_of(view, tccl_place(own, tokens.first + token), token * job->top_k, true);
  }
  tccl_sync();
  tccl_move_rows(view, job->row_bytes, true);
  tccl_sync();
}

/* For all threads. */
TCCL_INLINE void tccl_sum_window(const tccl_moe_view *view, const tccl_moe_round *round) {
  const tccl_dev_comm *comm = &view->launch->comm;
  char *staged_rows = tccl_window_of(view, round, comm->rank) + round->window.rows_offset;
  TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_ranks(comm->ranks)) {
    bool staged = view->cta->unshared && rank != comm->rank;
    view->shared->rows.single[rank] = view->launch->buffers[TCCL_OUTPUT];
    view->shared->rows.several[rank] = staged ? staged_rows : view->cta->buffers[rank][TCCL_INPUT];
  }
  tccl_tokens own = tccl_window_tokens(view, round, comm->rank);
  uint32_t most = TCCL_BATCH_PLACES / view->job->top_k;
  TCCL_ROLLED
  for (uint32_t done = 0; done < own.count; done += most) {
    tccl_tokens tokens = {own.first + done, tccl_fewer(own.count - done, most)};
    tccl_sum_tokens(view, tokens, own.first);
  }
}

/* For all threads. A direct call has one round, and uses no staging. */
TCCL_INLINE void tccl_combine_body(tccl_moe_view *view) {
  uint32_t longest = tccl_longest_share(view);
  tccl_moe_round round = {view->job->staged, 0, 0};
  if (!view->cta->unshared) round.window.tokens = longest;
  TCCL_ROLLED
  for (; round.skipped < longest; round.skipped += round.window.tokens) {
    if (view->cta->unshared && !tccl_stage_rows(view, &round)) return;
    tccl_sum_window(view, &round);
  }
}

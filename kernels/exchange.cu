/* The kernels of a batch of messages. A CTA works one lane of some channels, and moves a piece of
 * whichever messages can go on, so no order of messages can deadlock it. Thread m handles message
 * m.
 *
 * In tccl_exchange, each CTA is one lane of every channel. tccl_exchange_ll_messages is for a few
 * LL messages on different channels: each has a CTA, which needs no pipeline. */
#include "kernels/entries.cuh"
#include "kernels/ll_message.cuh"
#include "kernels/move.cuh"

#include "device/channel.h"
#include "device/error.h"

static_assert(TCCL_MAX_BATCH <= PIPELINE_THREADS, "each message has a thread");

/* A CTA's lane of the messages from `first` to below `end`. */
struct Assignment {
  unsigned first, end, lane;
  bool only_ll_messages;
};

/* This lane's part of one message. */
struct Progress {
  tccl_channel_end end;
  uint64_t position, limit; /* in the message */
  bool pending;
};

struct Piece {
  char *own, *slot;
  uint64_t bytes; /* 0 if the message has none in this round */
  uint32_t tag;   /* of an LL message */
  char *stale;    /* an LL message's slot to clear afterwards */
};

TCCL_INLINE bool handles_message(Assignment assigned) {
  return threadIdx.x >= assigned.first && threadIdx.x < assigned.end;
}

TCCL_INLINE const tccl_batch_message *own_message(const tccl_batch *batch, Assignment assigned) {
  return &batch->messages[!assigned.only_ll_messages && handles_message(assigned) ? threadIdx.x
                                                                                  : assigned.first];
}

TCCL_INLINE Progress start_progress(const tccl_dev_comm *comm, const tccl_batch_message *message,
                                    Assignment assigned) {
  tccl_channel_end end = {message->send, message->peer, assigned.lane};
  if (assigned.only_ll_messages) return {end, 0, message->bytes, true};
  end.piece_bytes = tccl_piece_bytes(&comm->layout, message->channel_lanes);
  unsigned lanes = tccl_message_lanes(message);
  uint64_t share = tccl_round_up(tccl_divide_up(message->bytes, lanes), TCCL_CUT_BYTES);
  uint64_t position = tccl_min(assigned.lane * share, message->bytes);
  return {end, position, tccl_min(position + share, message->bytes), assigned.lane < lanes};
}

TCCL_INLINE bool sends_ll_message(const tccl_batch_message *message) {
  return message->send && tccl_is_ll_message(message->bytes);
}

TCCL_INLINE uint64_t *busy_word(const tccl_dev_comm *comm, tccl_channel_end end) {
  return &comm->state->cursors.busy[end.send][end.peer][end.lane];
}

/* Whether every message before this one on its channel has passed through this lane. */
TCCL_INLINE bool has_turn(const tccl_batch *batch, const tccl_batch_message *message,
                          const bool *pending) {
  for (int m = message->after; m >= 0; m = batch->messages[m].after) {
    if (pending[m]) return false;
  }
  return true;
}

/* A CTA with one message has nothing else to turn to, so it polls on. */
TCCL_INLINE bool is_ready(const tccl_dev_comm *comm, tccl_cta *cta, Assignment assigned,
                          tccl_channel_end *end, tccl_wait *wait) {
  do {
    if (tccl_channel_ready(comm, cta, end)) return true;
  } while (tccl_keep_waiting(comm, cta, wait, tccl_awaited_by_message(end->send, end->peer)) &&
           assigned.only_ll_messages);
  return false;
}

/* For a message whose slot is ready. False, with an error, if the sender's size is another. */
TCCL_INLINE bool take_piece(const tccl_dev_comm *comm, tccl_cta *cta,
                            const tccl_batch_message *message, const Progress &progress,
                            Piece *piece) {
  if (!message->send && progress.end.sent_bytes != message->bytes) {
    tccl_stop_on_size(comm, cta, message->peer, progress.end.sent_bytes, message->bytes);
    return false;
  }
  tccl_slot slot = tccl_next_slot(comm, cta, progress.end);
  if (tccl_is_ll_message(message->bytes)) {
    *piece = {message->buffer, slot.ll_message, message->bytes,
              ll_message_tag(progress.end.pieces)};
  } else {
    if (!message->send) tccl_consume(slot.seal);
    *piece = {message->buffer + progress.position, slot.data,
              tccl_min(progress.end.piece_bytes, progress.limit - progress.position)};
  }
  if (!message->send && progress.end.lane == 0 && is_last_in_slot(progress.end.pieces)) {
    piece->stale = slot.ll_message;
  }
  return true;
}

TCCL_INLINE void copy_pieces(const tccl_dev_comm *comm, const tccl_batch *batch,
                             Assignment assigned, tccl_cta *cta, Pipeline &pipeline,
                             const Piece *pieces) {
  for (unsigned m = assigned.first; m < assigned.end; m++) {
    const tccl_batch_message *message = &batch->messages[m];
    const Piece &piece = pieces[m];
    if (!piece.bytes) continue;
    if (!assigned.only_ll_messages && !tccl_is_ll_message(message->bytes)) {
      char *address = (lane_index() == 0) == (message->send != 0) ? piece.own : piece.slot;
      move_span(comm, pipeline, {address, piece.bytes, 1, 1, TCCL_COPY, 0, {}, nullptr});
    } else if (message->send) {
      write_ll_message(piece.slot, piece.tag, piece.own, piece.bytes);
    } else {
      read_ll_message(comm, cta, message->peer, piece.slot, piece.tag, piece.own, piece.bytes);
    }
  }
  if (!assigned.only_ll_messages) drain_pipeline(pipeline);
}

/* For all threads, after a barrier that follows the round's reads. */
TCCL_COLD void clear_stale_ll_messages(const Piece *first, const Piece *end) {
  for (const Piece *piece = first; piece < end; piece++) {
    if (piece->stale) tccl_ll_clear(piece->stale, tccl_ll_pair_offset(TCCL_LL_MESSAGE_BYTES));
  }
}

/* For all threads. One that `moves` has put its message's piece among the `pieces`. */
TCCL_INLINE void run_round(const tccl_dev_comm *comm, const tccl_batch *batch, Assignment assigned,
                           tccl_cta *cta, Pipeline &pipeline, const Piece *pieces, bool moves,
                           Progress &progress) {
  const tccl_batch_message *message = own_message(batch, assigned);
  /* An LL message is sealed ahead of its words, so that both ends copy at once. This round reads
   * only LL messages of rounds that began before it, so no two can wait for each other. */
  bool passed = moves && sends_ll_message(message);
  if (passed) tccl_pass_slot(comm, cta, progress.end, message->bytes, false);
  copy_pieces(comm, batch, assigned, cta, pipeline, pieces);
  bool clears = moves && pieces[threadIdx.x].stale;
  if (tccl_sync_any(clears))
    clear_stale_ll_messages(pieces + assigned.first, pieces + assigned.end);
  if (moves) {
    progress.position += pieces[threadIdx.x].bytes;
    progress.pending = progress.position < progress.limit;
  }
  /* Past this round the CTA waits for nobody, so the next launch may fill the GPU. */
  if (!tccl_sync_any(progress.pending)) tccl_dependent_launch_trigger();
  bool guards = clears || !tccl_is_ll_message(message->bytes);
  if (moves && !passed) tccl_pass_slot(comm, cta, progress.end, message->bytes, guards);
}

TCCL_INLINE void run_messages(const tccl_dev_comm *comm, const tccl_batch *batch,
                              Assignment assigned, tccl_cta *cta, Pipeline &pipeline,
                              Progress &progress) {
  __shared__ bool pending[TCCL_MAX_BATCH];
  __shared__ Piece pieces[TCCL_MAX_BATCH];
  bool handles = handles_message(assigned);
  const tccl_batch_message *message = own_message(batch, assigned);
  tccl_wait wait = {};
  for (;;) {
    if (handles) pending[threadIdx.x] = progress.pending;
    if (!tccl_sync_any(progress.pending)) return;

    if (tccl_is_helper_thread()) tccl_check_error(comm, cta);
    Piece piece = {};
    bool waits = progress.pending && has_turn(batch, message, pending);
    bool moves = waits && is_ready(comm, cta, assigned, &progress.end, &wait) &&
                 take_piece(comm, cta, message, progress, &piece);
    if (handles) pieces[threadIdx.x] = piece;
    if (moves) wait = {};
    if (tccl_sync_stopped(cta)) return;
    if (tccl_sync_any(moves))
      run_round(comm, batch, assigned, cta, pipeline, pieces, moves, progress);
  }
}

TCCL_COLD void fail_batch(const tccl_dev_comm *comm, const tccl_batch *batch, Assignment assigned,
                          const tccl_cta *cta) {
  for (unsigned m = assigned.first; m < assigned.end; m++) {
    const tccl_batch_message *message = &batch->messages[m];
    Progress part = start_progress(comm, message, assigned);
    if (!message->send) tccl_poison(message->buffer, {part.position, part.limit});
  }
  if (threadIdx.x == 0) tccl_report(comm, tccl_cta_error(comm, cta));
}

/* The channels have lost their place, so later batches and the other CTAs must stop too. */
TCCL_INLINE void stop_batches(const tccl_dev_comm *comm, const tccl_cta *cta) {
  if (threadIdx.x == 0) {
    tccl_store_relaxed(&tccl_pad_of(cta, comm->rank)->error, tccl_cta_error(comm, cta));
  }
}

TCCL_INLINE void run_batch(const tccl_dev_comm *comm, const tccl_batch *batch, Assignment assigned,
                           Pipeline pipeline) {
  __shared__ tccl_cta cta;
  bool handles = handles_message(assigned);
  const tccl_batch_message *message = own_message(batch, assigned);
  Progress progress = handles ? start_progress(comm, message, assigned) : Progress{};
  tccl_dependent_launch_wait();
  if (assigned.only_ll_messages && message->send)
    prefetch_ll_message(message->buffer, message->bytes);
  /* A stopped group may have no workspace any more. */
  uint64_t stopped = tccl_is_helper_thread() ? tccl_load_relaxed(&comm->state->stopped) : 0;
  bool claims = handles && message->after < 0;
  bool overlaps = claims && tccl_swap_if(busy_word(comm, progress.end), 0, 1);
  if (!tccl_begin_cta(comm, &cta, blockIdx.x, stopped != 0)) {
    if (stopped) cta.error = stopped;
    tccl_sync();
    fail_batch(comm, batch, assigned, &cta);
    return;
  }

  if (overlaps) tccl_stop(&cta, tccl_error_code(TCCL_OVERLAP, comm->rank, 0));
  run_messages(comm, batch, assigned, &cta, pipeline, progress);

  if (cta.error) {
    stop_batches(comm, &cta);
    fail_batch(comm, batch, assigned, &cta);
    return;
  }
  if (claims) tccl_store_relaxed(busy_word(comm, progress.end), 0);
  if (handles && assigned.lane == 0) {
    tccl_tally_call(&comm->state->counters.paths[TCCL_PATH_CHANNEL], message->bytes);
  }
}

__global__ void __launch_bounds__(PIPELINE_THREADS, 1)
    tccl_exchange(TCCL_PARAMETER(tccl_dev_comm) comm, TCCL_PARAMETER(tccl_batch) batch) {
  run_batch(&comm, &batch, {0, batch.count, blockIdx.x, false}, open_pipeline(&comm));
}

__global__ void __launch_bounds__(PIPELINE_THREADS, 1)
    tccl_exchange_ll_messages(TCCL_PARAMETER(tccl_dev_comm) comm,
                              TCCL_PARAMETER(tccl_batch) batch) {
  run_batch(&comm, &batch, {blockIdx.x, blockIdx.x + 1, 0, true}, {});
}

/* Waits ahead of a batch of receives, which would hold an SM for each lane meanwhile, until one of
 * them has its first piece. An error is left for that batch to find and act on. */
__global__ void __launch_bounds__(TCCL_MAX_BATCH)
    tccl_receive_gate(TCCL_PARAMETER(tccl_dev_comm) comm, TCCL_PARAMETER(tccl_batch) batch) {
  __shared__ tccl_cta cta;
  tccl_dependent_launch_wait();
  /* A stopped group may have no workspace any more. */
  if (!tccl_begin_cta(&comm, &cta, 0, tccl_load_relaxed(&comm.state->stopped) != 0)) return;
  bool waits = threadIdx.x < batch.count && batch.messages[threadIdx.x].after < 0;
  tccl_channel_end end = {false, waits ? batch.messages[threadIdx.x].peer : 0U};
  tccl_wait wait = {};
  bool ends = false;
  while (!tccl_sync_any(ends)) {
    ends =
        waits && (tccl_channel_ready(&comm, &cta, &end) ||
                  !tccl_keep_waiting(&comm, &cta, &wait, tccl_awaited_by_message(false, end.peer)));
  }
  if (cta.error) stop_batches(&comm, &cta);
}

/* The kernels of a batch of messages. A CTA works one lane of some channels, and moves a piece of
 * whichever messages can go on, so no order of messages can deadlock it. Thread m tends message m.
 *
 * In tccl_exchange, each CTA is one lane of every channel. tccl_exchange_letters is for a few
 * letters on different channels: each has a CTA, which needs no ring. */
#include "kernels/entries.cuh"
#include "kernels/letters.cuh"
#include "kernels/mover.cuh"

#include "engine/protocol/channel.h"
#include "engine/protocol/failure.h"

static_assert(TCCL_MAX_BATCH <= MOVER_THREADS, "each message has a thread");

/* A CTA's lane of the messages from `first` to below `end`. */
struct Duty {
  unsigned first, end, lane;
  bool only_letters;
};

/* This lane's part of one message. */
struct Errand {
  tccl_channel_end end;
  uint64_t position, limit; /* in the message */
  bool pending;
};

struct Piece {
  char *own, *slot;
  uint64_t bytes; /* 0 if the message has none in this round */
  uint32_t tag;   /* of a letter */
  char *stale;    /* a letter's slot to blank afterwards */
};

TCCL_INLINE bool tends_message(Duty duty) {
  return threadIdx.x >= duty.first && threadIdx.x < duty.end;
}

TCCL_INLINE const tccl_batch_message *tended_message(const tccl_batch *batch, Duty duty) {
  return &batch->messages[!duty.only_letters && tends_message(duty) ? threadIdx.x : duty.first];
}

TCCL_INLINE Errand plan_errand(const tccl_site *site, const tccl_batch_message *message,
                               Duty duty) {
  tccl_channel_end end = {message->send, message->peer, duty.lane};
  if (duty.only_letters) return {end, 0, message->bytes, true};
  unsigned lanes = tccl_message_lanes(&site->layout, message->bytes);
  uint64_t share = tccl_round_up(tccl_divide_up(message->bytes, lanes), TCCL_CUT_BYTES);
  uint64_t position = tccl_min(duty.lane * share, message->bytes);
  return {end, position, tccl_min(position + share, message->bytes), duty.lane < lanes};
}

TCCL_INLINE bool sends_letter(const tccl_batch_message *message) {
  return message->send && tccl_is_letter(message->bytes);
}

TCCL_INLINE uint64_t *busy_word(const tccl_site *site, tccl_channel_end end) {
  return &site->state->cursors.busy[end.send][end.peer][end.lane];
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
TCCL_INLINE bool is_ready(const tccl_site *site, tccl_cta *cta, Duty duty, tccl_channel_end *end,
                          tccl_wait *wait) {
  do {
    if (tccl_channel_ready(site, cta, end)) return true;
  } while (tccl_keep_waiting(site, cta, wait, tccl_rank_bit(end->peer)) && duty.only_letters);
  return false;
}

/* For a message whose slot is ready. False, with a verdict, if the sender's size is another. */
TCCL_INLINE bool take_piece(const tccl_site *site, tccl_cta *cta, const tccl_batch_message *message,
                            const Errand &errand, Piece *piece) {
  if (!message->send && errand.end.sent_bytes != message->bytes) {
    tccl_stop_on_size(site, cta, message->peer, errand.end.sent_bytes, message->bytes);
    return false;
  }
  tccl_slot slot = tccl_next_slot(site, cta, errand.end);
  if (tccl_is_letter(message->bytes)) {
    *piece = {message->buffer, slot.letter, message->bytes, letter_tag(errand.end.pieces)};
  } else {
    if (!message->send) tccl_consume(slot.seal);
    *piece = {message->buffer + errand.position, slot.data,
              tccl_min(site->layout.piece_bytes, errand.limit - errand.position)};
  }
  if (!message->send && errand.end.lane == 0 && is_last_in_slot(errand.end.pieces)) {
    piece->stale = slot.letter;
  }
  return true;
}

TCCL_INLINE void copy_pieces(const tccl_site *site, const tccl_batch *batch, Duty duty,
                             tccl_cta *cta, Ring &ring, const Piece *pieces) {
  for (unsigned m = duty.first; m < duty.end; m++) {
    const tccl_batch_message *message = &batch->messages[m];
    const Piece &piece = pieces[m];
    if (!piece.bytes) continue;
    if (!duty.only_letters && !tccl_is_letter(message->bytes)) {
      char *address = (lane_index() == 0) == (message->send != 0) ? piece.own : piece.slot;
      move_span(site, ring, {address, piece.bytes, 1, 1, TCCL_COPY, 0, {}, nullptr});
    } else if (message->send) {
      write_letter(piece.slot, piece.tag, piece.own, piece.bytes);
    } else {
      read_letter(site, cta, message->peer, piece.slot, piece.tag, piece.own, piece.bytes);
    }
  }
  if (!duty.only_letters) drain_ring(ring);
}

/* For all threads, after a barrier that follows the round's reads. */
TCCL_COLD void blank_stale_letters(const Piece *first, const Piece *end) {
  for (const Piece *piece = first; piece < end; piece++) {
    if (piece->stale) blank_letter(piece->stale);
  }
}

/* For all threads. One that `moves` has put its message's piece among the `pieces`. */
TCCL_INLINE void run_round(const tccl_site *site, const tccl_batch *batch, Duty duty, tccl_cta *cta,
                           Ring &ring, const Piece *pieces, bool moves, Errand &errand) {
  const tccl_batch_message *message = tended_message(batch, duty);
  /* A letter is sealed ahead of its words, so that both ends copy at once. This round reads only
   * letters of rounds that began before it, so no two can wait for each other. */
  bool passed = moves && sends_letter(message);
  if (passed) tccl_pass_slot(site, cta, errand.end, message->bytes, false);
  copy_pieces(site, batch, duty, cta, ring, pieces);
  bool blanks = moves && pieces[threadIdx.x].stale;
  if (tccl_sync_any(blanks)) blank_stale_letters(pieces + duty.first, pieces + duty.end);
  if (moves) {
    errand.position += pieces[threadIdx.x].bytes;
    errand.pending = errand.position < errand.limit;
  }
  /* Past this round the CTA waits for nobody, so the next launch may fill the GPU. */
  if (!tccl_sync_any(errand.pending)) tccl_admit_next();
  bool guards = blanks || !tccl_is_letter(message->bytes);
  if (moves && !passed) tccl_pass_slot(site, cta, errand.end, message->bytes, guards);
}

TCCL_INLINE void run_errands(const tccl_site *site, const tccl_batch *batch, Duty duty,
                             tccl_cta *cta, Ring &ring, Errand &errand) {
  __shared__ bool pending[TCCL_MAX_BATCH];
  __shared__ Piece pieces[TCCL_MAX_BATCH];
  bool tends = tends_message(duty);
  const tccl_batch_message *message = tended_message(batch, duty);
  tccl_wait wait = {};
  for (;;) {
    if (tends) pending[threadIdx.x] = errand.pending;
    if (!tccl_sync_any(errand.pending)) return;

    if (tccl_is_clerk()) tccl_heed_verdict(site, cta);
    Piece piece = {};
    bool waits = errand.pending && has_turn(batch, message, pending);
    bool moves = waits && is_ready(site, cta, duty, &errand.end, &wait) &&
                 take_piece(site, cta, message, errand, &piece);
    if (tends) pieces[threadIdx.x] = piece;
    if (moves) wait = {};
    if (tccl_sync_stopped(cta)) return;
    if (tccl_sync_any(moves)) run_round(site, batch, duty, cta, ring, pieces, moves, errand);
  }
}

TCCL_COLD void fail_batch(const tccl_site *site, const tccl_batch *batch, Duty duty,
                          const tccl_cta *cta) {
  for (unsigned m = duty.first; m < duty.end; m++) {
    const tccl_batch_message *message = &batch->messages[m];
    Errand part = plan_errand(site, message, duty);
    if (!message->send) tccl_poison(message->buffer, {part.position, part.limit});
  }
  if (threadIdx.x == 0) tccl_report(site, tccl_cta_verdict(site, cta));
}

TCCL_INLINE void run_batch(const tccl_site *site, const tccl_batch *batch, Duty duty, Ring ring) {
  __shared__ tccl_cta cta;
  bool tends = tends_message(duty);
  const tccl_batch_message *message = tended_message(batch, duty);
  Errand errand = tends ? plan_errand(site, message, duty) : Errand{};
  tccl_follow_earlier();
  if (duty.only_letters && message->send) prefetch_letter(message->buffer, message->bytes);
  /* A stopped group may have no workspace any more. */
  uint64_t stopped = tccl_is_clerk() ? tccl_load_relaxed(&site->state->stopped) : 0;
  bool claims = tends && message->after < 0;
  bool overlaps = claims && tccl_swap_if(busy_word(site, errand.end), 0, 1);
  if (!tccl_begin_cta(site, &cta, blockIdx.x, stopped != 0)) {
    if (stopped) cta.verdict = stopped;
    tccl_sync();
    fail_batch(site, batch, duty, &cta);
    return;
  }

  if (overlaps) tccl_stop(&cta, tccl_verdict(TCCL_OVERLAP, site->rank, 0));
  run_errands(site, batch, duty, &cta, ring, errand);

  if (cta.verdict) {
    /* The channels have lost their place, so later batches and the other CTAs must stop too. */
    if (threadIdx.x == 0) {
      tccl_store_relaxed(&tccl_control_of(&cta, site->rank)->verdict, tccl_cta_verdict(site, &cta));
    }
    fail_batch(site, batch, duty, &cta);
    return;
  }
  if (claims) tccl_store_relaxed(busy_word(site, errand.end), 0);
  if (tends && duty.lane == 0) {
    tccl_tally_call(&site->state->counters.paths[TCCL_PATH_CHANNEL], message->bytes);
  }
}

__global__ void __launch_bounds__(MOVER_THREADS, 1)
    tccl_exchange(TCCL_PARAMETER(tccl_site) site, TCCL_PARAMETER(tccl_batch) batch) {
  run_batch(&site, &batch, {0, batch.count, blockIdx.x, false}, open_ring(&site));
}

__global__ void __launch_bounds__(MOVER_THREADS, 1)
    tccl_exchange_letters(TCCL_PARAMETER(tccl_site) site, TCCL_PARAMETER(tccl_batch) batch) {
  run_batch(&site, &batch, {blockIdx.x, blockIdx.x + 1, 0, true}, {});
}

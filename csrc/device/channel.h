/* Channels: messages between two ranks, piece by piece through slots in the receiver's workspace.
 * Each lane is a queue of its own. One thread works one end of one lane at a time. */
#pragma once

#include "device/cta.h"

typedef struct tccl_channel_end {
  unsigned send, peer, lane;
  uint32_t piece_bytes;
  /* As tccl_channel_ready found them: */
  uint64_t pieces;     /* its cursor */
  uint64_t sent_bytes; /* for a receiver, the size of the message that the next piece is from */
} tccl_channel_end;

/* A slot's seal holds the size of its message, above the low bits of its piece's number. */
enum { TCCL_SEAL_NUMBER_BITS = 16 };

TCCL_INLINE uint64_t tccl_seal(tccl_channel_end end, uint64_t message_bytes) {
  return message_bytes << TCCL_SEAL_NUMBER_BITS | (uint16_t)(end.pieces + 1);
}

TCCL_INLINE uint64_t *tccl_cursor(const tccl_dev_comm *comm, tccl_channel_end end) {
  return &comm->state->cursors.pieces[end.send][end.peer][end.lane];
}

/* Whether the next slot is free to fill, or sealed. A receiver consumes the seal before the data.
 * Both seals are loaded, so that they travel with the cursor. */
TCCL_INLINE bool tccl_channel_ready(const tccl_dev_comm *comm, const tccl_cta *cta,
                                    tccl_channel_end *end) {
  static_assert(TCCL_CHANNEL_SLOTS == 2, "a lane's seals are a pair");
  const tccl_signal_pad *own = tccl_pad_of(cta, comm->rank);
  uint64_t even = 0;
  uint64_t odd = 0;
  end->pieces = *tccl_cursor(comm, *end);
  tccl_load_pair_if(!end->send, own->seals[end->peer][end->lane], &even, &odd);
  if (end->send) {
    /* Each slot has its own answer, or a later one that guards nothing could hide a release. */
    const uint64_t *answer = &own->drained[end->peer][end->lane][end->pieces % TCCL_CHANNEL_SLOTS];
    return tccl_consume(answer) + TCCL_CHANNEL_SLOTS > end->pieces;
  }
  uint64_t seal = end->pieces % 2 ? odd : even;
  end->sent_bytes = seal >> TCCL_SEAL_NUMBER_BITS;
  return seal == tccl_seal(*end, end->sent_bytes);
}

typedef struct tccl_slot {
  uint64_t *seal, *tag;
  char *data;
  char *ll_message; /* in place of `data` for a short message on the GPU */
} tccl_slot;

TCCL_INLINE tccl_slot tccl_next_slot(const tccl_dev_comm *comm, const tccl_cta *cta,
                                     tccl_channel_end end) {
  unsigned sender = end.send ? comm->rank : end.peer;
  unsigned receiver = end.send ? end.peer : comm->rank;
  unsigned turn = (unsigned)(end.pieces % TCCL_CHANNEL_SLOTS);
  uint32_t offset = sender * comm->layout.channel_bytes +
                    (end.lane * TCCL_CHANNEL_SLOTS + turn) * end.piece_bytes;
  tccl_signal_pad *pad = tccl_pad_of(cta, receiver);
  tccl_slot slot = {&pad->seals[sender][end.lane][turn], &pad->message_tags[sender][turn],
                    /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): no group is empty. */
                    cta->workspaces[receiver] + comm->layout.channels_offset + offset,
                    cta->workspaces[receiver] + tccl_ll_message_offset(comm->ranks, sender, turn)};
  return slot;
}

/* Hands the slot to the peer. A flag that `guards` a copy into it or out of it follows that copy.
 * One for LL packets guards nothing: the receiver polls them, and has their values when it
 * answers. */
TCCL_INLINE void tccl_pass_slot(const tccl_dev_comm *comm, const tccl_cta *cta,
                                tccl_channel_end end, uint64_t message_bytes, bool guards) {
  tccl_signal_pad *peer = tccl_pad_of(cta, end.peer);
  uint64_t *flag = end.send ? tccl_next_slot(comm, cta, end).seal
                            : &peer->drained[comm->rank][end.lane][end.pieces % TCCL_CHANNEL_SLOTS];
  uint64_t value = end.send ? tccl_seal(end, message_bytes) : end.pieces + 1;
  if (guards) {
    tccl_publish(flag, value);
  } else {
    tccl_store_relaxed(flag, value);
  }
  *tccl_cursor(comm, end) = end.pieces + 1;
  tccl_wake(peer);
}

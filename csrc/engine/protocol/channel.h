/* Channels: messages between two ranks, piece by piece through slots in the receiver's workspace.
 * Each lane is a queue of its own. One thread works one end of one lane at a time. */
#ifndef TCCL_ENGINE_PROTOCOL_CHANNEL_H
#define TCCL_ENGINE_PROTOCOL_CHANNEL_H

#include "engine/protocol/cta.h"

typedef struct tccl_channel_end {
  unsigned send, peer, lane;
  /* As tccl_channel_ready found them: */
  uint64_t pieces;     /* its cursor */
  uint64_t sent_bytes; /* for a receiver, the size of the message that the next piece is from */
} tccl_channel_end;

/* A slot's seal holds the size of its message, above the low bits of its piece's number. */
enum { TCCL_SEAL_NUMBER_BITS = 16 };

TCCL_INLINE uint64_t tccl_seal(tccl_channel_end end, uint64_t message_bytes) {
  return message_bytes << TCCL_SEAL_NUMBER_BITS | (uint16_t)(end.pieces + 1);
}

TCCL_INLINE uint64_t *tccl_cursor(const tccl_site *site, tccl_channel_end end) {
  return &site->state->cursors.pieces[end.send][end.peer][end.lane];
}

/* Whether the next slot is free to fill, or sealed. A receiver consumes the seal before the data.
 * Both seals are loaded, so that they travel with the cursor. */
TCCL_INLINE bool tccl_channel_ready(const tccl_site *site, const tccl_cta *cta,
                                    tccl_channel_end *end) {
  static_assert(TCCL_CHANNEL_SLOTS == 2, "a lane's seals are a pair");
  const tccl_control *own = tccl_control_of(cta, site->rank);
  uint64_t even = 0;
  uint64_t odd = 0;
  end->pieces = *tccl_cursor(site, *end);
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
  char *letter; /* in place of `data` for a short message on the GPU */
} tccl_slot;

TCCL_INLINE tccl_slot tccl_next_slot(const tccl_site *site, const tccl_cta *cta,
                                     tccl_channel_end end) {
  unsigned sender = end.send ? site->rank : end.peer;
  unsigned receiver = end.send ? end.peer : site->rank;
  unsigned turn = (unsigned)(end.pieces % TCCL_CHANNEL_SLOTS);
  uint64_t lane = (uint64_t)sender * site->layout.channel_lanes + end.lane;
  tccl_control *control = tccl_control_of(cta, receiver);
  tccl_slot slot = {&control->seals[sender][end.lane][turn], &control->message_tags[sender][turn],
                    /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): no group is empty. */
                    cta->workspaces[receiver] + site->layout.channels_offset +
                        (lane * TCCL_CHANNEL_SLOTS + turn) * site->layout.piece_bytes,
                    cta->workspaces[receiver] + tccl_letter_offset(site->ranks, sender, turn)};
  return slot;
}

/* Hands the slot to the peer. A flag that `guards` a copy into it or out of it follows that copy.
 * One for tagged words guards nothing: the receiver polls them, and has their values when it
 * answers. */
TCCL_INLINE void tccl_pass_slot(const tccl_site *site, const tccl_cta *cta, tccl_channel_end end,
                                uint64_t message_bytes, bool guards) {
  tccl_control *peer = tccl_control_of(cta, end.peer);
  uint64_t *flag = end.send ? tccl_next_slot(site, cta, end).seal
                            : &peer->drained[site->rank][end.lane][end.pieces % TCCL_CHANNEL_SLOTS];
  uint64_t value = end.send ? tccl_seal(end, message_bytes) : end.pieces + 1;
  if (guards) {
    tccl_publish(flag, value);
  } else {
    tccl_store_relaxed(flag, value);
  }
  *tccl_cursor(site, end) = end.pieces + 1;
  tccl_wake(peer);
}

#endif

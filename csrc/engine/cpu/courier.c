#include "engine/cpu/courier.h"

#include <stdlib.h>
#include <string.h>

#include "engine/cpu/primitives.h"

#include "engine/protocol/channel.h"
#include "engine/protocol/failure.h"

typedef struct shift {
  tccl_courier *courier;
  const tccl_site *site;
  tccl_cta cta;
} shift;

void tccl_courier_init(tccl_courier *courier) {
  *courier = (tccl_courier){0};
  TAILQ_INIT(&courier->sends);
  TAILQ_INIT(&courier->receives);
  TAILQ_INIT(&courier->early);
  TAILQ_INIT(&courier->delivered);
}

void tccl_courier_post(tccl_courier *courier, tccl_parcel *parcel) {
  struct tccl_parcels *queue = parcel->message.send ? &courier->sends : &courier->receives;
  TAILQ_INSERT_TAIL(queue, parcel, link);
}

bool tccl_courier_idle(const tccl_courier *courier) {
  return TAILQ_EMPTY(&courier->sends) && TAILQ_EMPTY(&courier->receives);
}

void tccl_courier_give_up(tccl_courier *courier) {
  TAILQ_CONCAT(&courier->delivered, &courier->sends, link);
  TAILQ_CONCAT(&courier->delivered, &courier->receives, link);
  for (tccl_parcel *early = TAILQ_FIRST(&courier->early), *next = NULL; early; early = next) {
    next = TAILQ_NEXT(early, link);
    free(early);
  }
  TAILQ_INIT(&courier->early);
  memset((void *)courier->arriving, 0, sizeof courier->arriving);
}

static void deliver(shift *work, struct tccl_parcels *queue, tccl_parcel *parcel) {
  tccl_tally_call(&work->site->state->counters.paths[TCCL_PATH_CHANNEL], parcel->message.bytes);
  if (!parcel->message.send && parcel->message.sender) {
    *parcel->message.sender = parcel->message.peer;
  }
  TAILQ_REMOVE(queue, parcel, link);
  TAILQ_INSERT_TAIL(&work->courier->delivered, parcel, link);
}

/* True if that was the parcel's last piece. */
static bool move_piece(shift *work, tccl_parcel *parcel, tccl_channel_end end) {
  const tccl_message *message = &parcel->message;
  tccl_slot slot = tccl_next_slot(work->site, &work->cta, end);
  uint64_t bytes = tccl_min(work->site->layout.piece_bytes, message->bytes - parcel->moved_bytes);
  if (end.send) *slot.tag = (uint64_t)message->tag;
  if (bytes) {
    char *piece = (char *)message->buffer + parcel->moved_bytes;
    memcpy(end.send ? slot.data : piece, end.send ? piece : slot.data, bytes);
  }
  tccl_pass_slot(work->site, &work->cta, end, message->bytes, true);
  parcel->moved_bytes += bytes;
  return parcel->moved_bytes == message->bytes;
}

static bool send_piece(shift *work, unsigned peer) {
  tccl_channel_end end = {true, peer, 0};
  tccl_parcel *parcel = NULL;
  TAILQ_FOREACH(parcel, &work->courier->sends, link) {
    if (parcel->message.peer == (int)peer) break;
  }
  if (!parcel || !tccl_channel_ready(work->site, &work->cta, &end)) return false;
  if (move_piece(work, parcel, end)) deliver(work, &work->courier->sends, parcel);
  return true;
}

static bool listens_to(const tccl_parcel *receive, unsigned peer) {
  return receive->message.peer == (int)peer || receive->message.peer == TCCL_ANY_PEER;
}

/* Binds the first receive that fits to the message. NULL if there is none, or on a wrong size. */
static tccl_parcel *match(shift *work, unsigned peer, int tag, uint64_t bytes) {
  tccl_parcel *receive = NULL;
  TAILQ_FOREACH(receive, &work->courier->receives, link) {
    if (!listens_to(receive, peer) || receive->message.tag != tag) continue;
    if (receive->message.bytes != bytes) {
      tccl_stop_on_size(work->site, &work->cta, peer, bytes, receive->message.bytes);
      return NULL;
    }
    receive->message.peer = (int)peer;
    break;
  }
  return receive;
}

/* A message that began to arrive before its receive was posted goes on into that receive. */
static bool claim_early(shift *work) {
  tccl_parcel *early = NULL;
  TAILQ_FOREACH(early, &work->courier->early, link) {
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it misses that TAILQ_REMOVE unlinks the head. */
    unsigned peer = (unsigned)early->message.peer;
    tccl_parcel *receive = match(work, peer, early->message.tag, early->message.bytes);
    if (!receive) continue;
    receive->moved_bytes = early->moved_bytes;
    if (early->moved_bytes)
      memcpy(receive->message.buffer, early->message.buffer, early->moved_bytes);
    if (work->courier->arriving[peer] == early) {
      work->courier->arriving[peer] = receive;
    } else {
      deliver(work, &work->courier->receives, receive);
    }
    TAILQ_REMOVE(&work->courier->early, early, link);
    free(early);
    return true;
  }
  return false;
}

/* Without the memory for it, the message stays in its channel until its receive is posted. */
static tccl_parcel *set_aside(shift *work, unsigned peer, int tag, uint64_t bytes) {
  tccl_parcel *early = malloc(sizeof *early + bytes);
  if (!early) return NULL;
  *early = (tccl_parcel){.message = {false, (int)peer, tag, early + 1, bytes, NULL}};
  TAILQ_INSERT_TAIL(&work->courier->early, early, link);
  return early;
}

static bool is_expected(const tccl_courier *courier, unsigned peer) {
  const tccl_parcel *receive = NULL;
  TAILQ_FOREACH(receive, &courier->receives, link) {
    if (listens_to(receive, peer)) return true;
  }
  return false;
}

static bool receive_piece(shift *work, unsigned peer) {
  tccl_channel_end end = {false, peer, 0};
  tccl_parcel **arriving = &work->courier->arriving[peer];
  if (!is_expected(work->courier, peer) || !tccl_channel_ready(work->site, &work->cta, &end)) {
    return false;
  }
  tccl_slot slot = tccl_next_slot(work->site, &work->cta, end);
  tccl_consume(slot.seal);
  if (!*arriving) {
    int tag = (int)*slot.tag;
    *arriving = match(work, peer, tag, end.sent_bytes);
    if (!*arriving && !work->cta.verdict) *arriving = set_aside(work, peer, tag, end.sent_bytes);
    if (!*arriving) return false;
  }
  if (move_piece(work, *arriving, end)) {
    if ((*arriving)->owner) deliver(work, &work->courier->receives, *arriving);
    *arriving = NULL;
  }
  return true;
}

/* A receive from any peer awaits those that are left, and all of them once none is. */
static uint32_t awaited_ranks(const shift *work, uint32_t gone) {
  uint32_t peers = tccl_all_ranks(work->site->ranks) & ~tccl_rank_bit(work->site->rank);
  uint32_t anyone = peers & ~gone ? peers & ~gone : peers;
  uint32_t awaited = 0;
  const tccl_parcel *parcel = NULL;
  TAILQ_FOREACH(parcel, &work->courier->sends, link) {
    awaited |= tccl_rank_bit((unsigned)parcel->message.peer);
  }
  TAILQ_FOREACH(parcel, &work->courier->receives, link) {
    int peer = parcel->message.peer;
    awaited |= peer == TCCL_ANY_PEER ? anyone : tccl_rank_bit((unsigned)peer);
  }
  return awaited;
}

bool tccl_courier_work(tccl_courier *courier, const tccl_site *site, const uint64_t *mail) {
  shift work = {.courier = courier, .site = site};
  tccl_begin_cta(site, &work.cta, 0, false);
  while (claim_early(&work)) {
  }
  tccl_wait wait = {0};
  while (!work.cta.verdict && TAILQ_EMPTY(&courier->delivered) && !tccl_load_relaxed(mail)) {
    bool moved = false;
    for (unsigned peer = 0; peer < site->ranks; peer++) {
      moved |= send_piece(&work, peer);
      moved |= receive_piece(&work, peer);
    }
    if (moved) {
      wait = (tccl_wait){0};
    } else {
      tccl_keep_waiting(site, &work.cta, &wait, awaited_ranks(&work, wait.gone));
    }
  }
  if (work.cta.verdict) tccl_report(site, work.cta.verdict);
  return !work.cta.verdict;
}

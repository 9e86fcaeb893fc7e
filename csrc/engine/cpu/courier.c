#include "engine/cpu/courier.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cpu/primitives.h"

#include "engine/protocol/channel.h"
#include "engine/protocol/failure.h"

/* Looking for timeouts visits every pending message. */
#define LOOK_PERIOD_NS (50 * TCCL_MS_NS)

typedef struct shift {
  tccl_courier *courier;
  const tccl_site *site;
  tccl_cta cta;
} shift;

/* The receives that wait for a message, or else the messages that wait for a receive. Never empty.
 */
typedef struct tag_queue {
  int peer, tag;
  struct tccl_parcels parcels;
} tag_queue;

static int compare_tags(const void *first, const void *second) {
  const tag_queue *a = first;
  const tag_queue *b = second;
  if (a->peer != b->peer) return a->peer < b->peer ? -1 : 1;
  return (a->tag > b->tag) - (a->tag < b->tag);
}

static tag_queue *find_queue(const tccl_courier *courier, int peer, int tag) {
  tag_queue **node = (tag_queue **)tfind(&(tag_queue){peer, tag}, &courier->by_tag, compare_tags);
  return node ? *node : NULL;
}

static bool enqueue(tccl_courier *courier, tccl_parcel *parcel) {
  tag_queue *queue = find_queue(courier, parcel->message.peer, parcel->message.tag);
  if (!queue) {
    queue = malloc(sizeof *queue);
    if (!queue) return false;
    *queue = (tag_queue){parcel->message.peer, parcel->message.tag};
    TAILQ_INIT(&queue->parcels);
    if (!tsearch(queue, &courier->by_tag, compare_tags)) {
      free(queue);
      return false;
    }
  }
  parcel->number = courier->numbered++;
  TAILQ_INSERT_TAIL(&queue->parcels, parcel, link);
  return true;
}

/* The older of `oldest`, which may be NULL, and the queue for `peer` if that holds such parcels. */
static tag_queue *older(const tccl_courier *courier, tag_queue *oldest, int peer, int tag,
                        bool of_receives) {
  tag_queue *queue = find_queue(courier, peer, tag);
  const tccl_parcel *first = queue ? TAILQ_FIRST(&queue->parcels) : NULL;
  if (!first || (first->owner != NULL) != of_receives) return oldest;
  return oldest && TAILQ_FIRST(&oldest->parcels)->number < first->number ? oldest : queue;
}

static tccl_parcel *dequeue(tccl_courier *courier, tag_queue *queue) {
  tccl_parcel *first = TAILQ_FIRST(&queue->parcels);
  TAILQ_REMOVE(&queue->parcels, first, link);
  if (TAILQ_EMPTY(&queue->parcels)) {
    tdelete(queue, &courier->by_tag, compare_tags);
    free(queue);
  }
  return first;
}

static size_t *receives_from(tccl_courier *courier, int peer) {
  return peer == TCCL_ANY_PEER ? &courier->receives_from_anyone : &courier->receives[peer];
}

void tccl_courier_init(tccl_courier *courier) {
  *courier = (tccl_courier){0};
  TAILQ_INIT(&courier->pending);
  TAILQ_INIT(&courier->unsorted);
  TAILQ_INIT(&courier->delivered);
  for (unsigned peer = 0; peer < TCCL_MAX_RANKS; peer++) TAILQ_INIT(&courier->sends[peer]);
}

void tccl_courier_post(tccl_courier *courier, tccl_parcel *parcel) {
  const tccl_message *message = &parcel->message;
  struct tccl_parcels *queue = message->send ? &courier->sends[message->peer] : &courier->unsorted;
  TAILQ_INSERT_TAIL(queue, parcel, link);
  TAILQ_INSERT_TAIL(&courier->pending, parcel, pending);
  if (!message->send) ++*receives_from(courier, message->peer);
}

bool tccl_courier_idle(const tccl_courier *courier) { return TAILQ_EMPTY(&courier->pending); }

bool tccl_is_awaited(const tccl_message *message) {
  return !message->awaited || tccl_load_relaxed(message->awaited);
}

static void free_queue(void *node) {
  tag_queue *queue = node;
  for (tccl_parcel *parcel = TAILQ_FIRST(&queue->parcels), *next = NULL; parcel; parcel = next) {
    next = TAILQ_NEXT(parcel, link);
    if (!parcel->owner) free(parcel);
  }
  free(queue);
}

void tccl_courier_give_up(tccl_courier *courier) {
  tdestroy(courier->by_tag, free_queue);
  courier->by_tag = NULL;
  tccl_parcel *parcel = NULL;
  TAILQ_FOREACH(parcel, &courier->pending, pending) {
    TAILQ_INSERT_TAIL(&courier->delivered, parcel, link);
  }
  TAILQ_INIT(&courier->pending);
  TAILQ_INIT(&courier->unsorted);
  for (unsigned peer = 0; peer < TCCL_MAX_RANKS; peer++) TAILQ_INIT(&courier->sends[peer]);
}

static void deliver(shift *work, tccl_parcel *parcel) {
  const tccl_message *message = &parcel->message;
  tccl_tally_call(&work->site->state->counters.paths[TCCL_PATH_CHANNEL], message->bytes);
  if (!message->send) work->courier->receives[message->peer]--;
  if (!message->send && message->sender) *message->sender = message->peer;
  TAILQ_REMOVE(&work->courier->pending, parcel, pending);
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
  work->courier->moved[end.send] |= tccl_rank_bit(end.peer);
  parcel->moved_bytes += bytes;
  return parcel->moved_bytes == message->bytes;
}

static bool send_piece(shift *work, unsigned peer) {
  tccl_channel_end end = {true, peer, 0};
  struct tccl_parcels *queue = &work->courier->sends[peer];
  tccl_parcel *parcel = TAILQ_FIRST(queue);
  if (!parcel || !tccl_channel_ready(work->site, &work->cta, &end)) return false;
  if (move_piece(work, parcel, end)) {
    TAILQ_REMOVE(queue, parcel, link);
    deliver(work, parcel);
  }
  return true;
}

/* False, with a verdict, if the message has another size. */
static bool bind(shift *work, tccl_parcel *receive, int peer, uint64_t bytes) {
  if (receive->message.bytes != bytes) {
    tccl_stop_on_size(work->site, &work->cta, (unsigned)peer, bytes, receive->message.bytes);
    return false;
  }
  --*receives_from(work->courier, receive->message.peer);
  work->courier->receives[peer]++;
  receive->message.peer = peer;
  return true;
}

/* A message that began to arrive before its receive was posted goes on into that receive. */
static void take_over(shift *work, tccl_parcel *receive, const tccl_parcel *early) {
  int peer = early->message.peer;
  if (!bind(work, receive, peer, early->message.bytes)) return;
  receive->moved_bytes = early->moved_bytes;
  if (early->moved_bytes)
    memcpy(receive->message.buffer, early->message.buffer, early->moved_bytes);
  if (work->courier->arriving[peer] == early) {
    work->courier->arriving[peer] = receive;
  } else {
    deliver(work, receive);
  }
}

/* Each new receive takes an early message or joins its queue. False while that lacks the memory. */
static bool sort_receives(shift *work) {
  tccl_courier *courier = work->courier;
  for (tccl_parcel *receive = NULL;
       !work->cta.verdict && (receive = TAILQ_FIRST(&courier->unsorted));) {
    const tccl_message *message = &receive->message;
    tag_queue *early = NULL;
    for (int peer = 0; peer < work->site->ranks; peer++) {
      if (message->peer != peer && message->peer != TCCL_ANY_PEER) continue;
      early = older(courier, early, peer, message->tag, false);
    }
    TAILQ_REMOVE(&courier->unsorted, receive, link);
    if (early) {
      tccl_parcel *arrived = dequeue(courier, early);
      take_over(work, receive, arrived);
      free(arrived);
    } else if (!enqueue(courier, receive)) {
      TAILQ_INSERT_HEAD(&courier->unsorted, receive, link);
      return false;
    }
  }
  return !work->cta.verdict;
}

/* The first receive that fits, or else a place aside. Without the memory for that, the message
 * stays in its channel until its receive is posted. */
static tccl_parcel *match(shift *work, int peer, int tag, uint64_t bytes) {
  tccl_courier *courier = work->courier;
  tag_queue *receives = older(courier, NULL, peer, tag, true);
  receives = older(courier, receives, TCCL_ANY_PEER, tag, true);
  if (receives) {
    tccl_parcel *receive = dequeue(courier, receives);
    return bind(work, receive, peer, bytes) ? receive : NULL;
  }
  tccl_parcel *early = malloc(sizeof *early + bytes);
  if (!early) return NULL;
  *early = (tccl_parcel){.message = {false, peer, tag, early + 1, bytes}};
  if (enqueue(courier, early)) return early;
  free(early);
  return NULL;
}

static bool receive_piece(shift *work, unsigned peer) {
  tccl_channel_end end = {false, peer, 0};
  tccl_parcel **arriving = &work->courier->arriving[peer];
  bool expected = work->courier->receives[peer] || work->courier->receives_from_anyone;
  if (!expected || !tccl_channel_ready(work->site, &work->cta, &end)) return false;
  tccl_slot slot = tccl_next_slot(work->site, &work->cta, end);
  tccl_consume(slot.seal);
  if (!*arriving) *arriving = match(work, (int)peer, (int)*slot.tag, end.sent_bytes);
  if (!*arriving) return false;
  if (move_piece(work, *arriving, end)) {
    if ((*arriving)->owner) deliver(work, *arriving);
    *arriving = NULL;
  }
  return true;
}

/* A receive from any peer awaits those that are left, and all of them once none is. */
static uint32_t anyone(const tccl_site *site, uint32_t gone) {
  uint32_t peers = tccl_served_peers(site);
  return peers & ~gone ? peers & ~gone : peers;
}

static uint32_t awaited_ranks(const shift *work, uint32_t gone) {
  const tccl_courier *courier = work->courier;
  uint32_t awaited = courier->receives_from_anyone ? anyone(work->site, gone) : 0;
  for (unsigned peer = 0; peer < work->site->ranks; peer++) {
    if (courier->receives[peer] || !TAILQ_EMPTY(&courier->sends[peer])) {
      awaited |= tccl_rank_bit(peer);
    }
  }
  return awaited;
}

/* A message times out once it has been waited for that long, with nothing moving on its channel. */
static void look_for_timeouts(shift *work, uint32_t gone) {
  tccl_courier *courier = work->courier;
  uint64_t now_ns = tccl_now_ns();
  if (now_ns - courier->looked_ns < LOOK_PERIOD_NS) return;
  courier->looked_ns = now_ns;
  for (unsigned send = 0; send < 2; send++) {
    TCCL_FOR_RANKS(peer, courier->moved[send]) courier->moved_ns[send][peer] = now_ns;
    courier->moved[send] = 0;
  }
  uint32_t late = 0;
  tccl_parcel *parcel = NULL;
  TAILQ_FOREACH(parcel, &courier->pending, pending) {
    const tccl_message *message = &parcel->message;
    if (!courier->all_awaited && !tccl_is_awaited(message)) continue;
    if (!parcel->awaited_ns) parcel->awaited_ns = now_ns;
    uint32_t peers = message->peer == TCCL_ANY_PEER ? anyone(work->site, gone)
                                                    : tccl_rank_bit((unsigned)message->peer);
    if (!peers) peers = tccl_rank_bit(work->site->rank);
    uint64_t since_ns = parcel->awaited_ns;
    TCCL_FOR_RANKS(peer, peers)
    since_ns = tccl_max(since_ns, courier->moved_ns[message->send][peer]);
    if (now_ns - since_ns > work->site->timeout_ns) late |= peers;
  }
  if (late) tccl_stop(&work->cta, tccl_verdict(TCCL_TIMEOUT, work->site->rank, late));
}

bool tccl_courier_work(tccl_courier *courier, const tccl_site *site, const uint64_t *mail) {
  shift work = {.courier = courier, .site = site};
  tccl_site untimed = *site;
  untimed.timeout_ns = UINT64_MAX;
  tccl_begin_cta(site, &work.cta, 0, false);
  tccl_wait wait = {0};
  do {
    bool sorted = sort_receives(&work);
    bool moved = !TAILQ_EMPTY(&courier->delivered);
    for (unsigned peer = 0; peer < site->ranks; peer++) {
      moved |= send_piece(&work, peer);
      moved |= sorted && receive_piece(&work, peer);
    }
    if (moved) {
      wait = (tccl_wait){0};
    } else {
      tccl_keep_waiting(&untimed, &work.cta, &wait, awaited_ranks(&work, wait.gone));
    }
    look_for_timeouts(&work, wait.gone);
  } while (!work.cta.verdict && TAILQ_EMPTY(&courier->delivered) && !tccl_load_relaxed(mail));
  if (work.cta.verdict) tccl_report(site, work.cta.verdict);
  return !work.cta.verdict;
}

#include "engine/cpu/progress.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cpu/primitives.h"

#include "device/channel.h"
#include "device/error.h"

/* Looking for timeouts visits every pending message. */
#define LOOK_PERIOD_NS (50 * TCCL_MS_NS)

typedef struct pass {
  tccl_progress *progress;
  const tccl_dev_comm *comm;
  tccl_cta cta;
} pass;

/* The receives that wait for a message, or the messages that wait for a receive. Never empty. */
typedef struct tag_queue {
  int peer, tag;
  struct tccl_p2p_requests requests;
} tag_queue;

static int compare_tags(const void *first, const void *second) {
  const tag_queue *a = first;
  const tag_queue *b = second;
  if (a->peer != b->peer) return a->peer < b->peer ? -1 : 1;
  return (a->tag > b->tag) - (a->tag < b->tag);
}

static tag_queue *find_queue(const tccl_progress *progress, int peer, int tag) {
  tag_queue **node = (tag_queue **)tfind(&(tag_queue){peer, tag}, &progress->by_tag, compare_tags);
  return node ? *node : NULL;
}

static bool enqueue(tccl_progress *progress, tccl_p2p_request *request) {
  tag_queue *queue = find_queue(progress, request->message.peer, request->message.tag);
  if (!queue) {
    queue = malloc(sizeof *queue);
    if (!queue) return false;
    *queue = (tag_queue){request->message.peer, request->message.tag};
    TAILQ_INIT(&queue->requests);
    if (!tsearch(queue, &progress->by_tag, compare_tags)) {
      free(queue);
      return false;
    }
  }
  request->number = progress->numbered++;
  TAILQ_INSERT_TAIL(&queue->requests, request, link);
  return true;
}

/* The older of `oldest`, which may be NULL, and `peer`'s queue if that holds such requests. */
static tag_queue *older(const tccl_progress *progress, tag_queue *oldest, int peer, int tag,
                        bool of_receives) {
  tag_queue *queue = find_queue(progress, peer, tag);
  const tccl_p2p_request *first = queue ? TAILQ_FIRST(&queue->requests) : NULL;
  if (!first || (first->owner != NULL) != of_receives) return oldest;
  return oldest && TAILQ_FIRST(&oldest->requests)->number < first->number ? oldest : queue;
}

static tccl_p2p_request *dequeue(tccl_progress *progress, tag_queue *queue) {
  tccl_p2p_request *first = TAILQ_FIRST(&queue->requests);
  TAILQ_REMOVE(&queue->requests, first, link);
  if (TAILQ_EMPTY(&queue->requests)) {
    tdelete(queue, &progress->by_tag, compare_tags);
    free(queue);
  }
  return first;
}

static size_t *receives_from(tccl_progress *progress, int peer) {
  return peer == TCCL_ANY_PEER ? &progress->receives_from_anyone : &progress->receives[peer];
}

void tccl_progress_init(tccl_progress *progress, const _Atomic bool *all_awaited) {
  *progress = (tccl_progress){.all_awaited = all_awaited};
  TAILQ_INIT(&progress->pending);
  TAILQ_INIT(&progress->unsorted);
  TAILQ_INIT(&progress->delivered);
  for (unsigned peer = 0; peer < TCCL_MAX_RANKS; peer++) TAILQ_INIT(&progress->sends[peer]);
}

void tccl_progress_post(tccl_progress *progress, tccl_p2p_request *request) {
  const tccl_message *message = &request->message;
  struct tccl_p2p_requests *queue =
      message->send ? &progress->sends[message->peer] : &progress->unsorted;
  TAILQ_INSERT_TAIL(queue, request, link);
  TAILQ_INSERT_TAIL(&progress->pending, request, pending);
  if (!message->send) ++*receives_from(progress, message->peer);
}

bool tccl_progress_idle(const tccl_progress *progress) { return TAILQ_EMPTY(&progress->pending); }

bool tccl_is_awaited(const tccl_message *message) {
  return !message->awaited || tccl_load_relaxed(message->awaited);
}

static void free_queue(void *node) {
  tag_queue *queue = node;
  for (tccl_p2p_request *request = TAILQ_FIRST(&queue->requests), *next = NULL; request;
       request = next) {
    next = TAILQ_NEXT(request, link);
    if (!request->owner) free(request);
  }
  free(queue);
}

void tccl_progress_give_up(tccl_progress *progress) {
  tdestroy(progress->by_tag, free_queue);
  progress->by_tag = NULL;
  tccl_p2p_request *request = NULL;
  TAILQ_FOREACH(request, &progress->pending, pending) {
    TAILQ_INSERT_TAIL(&progress->delivered, request, link);
  }
  TAILQ_INIT(&progress->pending);
  TAILQ_INIT(&progress->unsorted);
  for (unsigned peer = 0; peer < TCCL_MAX_RANKS; peer++) TAILQ_INIT(&progress->sends[peer]);
}

static void deliver(pass *work, tccl_p2p_request *request) {
  const tccl_message *message = &request->message;
  tccl_tally_call(&work->comm->state->counters.paths[TCCL_PATH_CHANNEL], message->bytes);
  if (!message->send) work->progress->receives[message->peer]--;
  if (!message->send && message->sender) *message->sender = message->peer;
  TAILQ_REMOVE(&work->progress->pending, request, pending);
  TAILQ_INSERT_TAIL(&work->progress->delivered, request, link);
}

/* True if that was the request's last piece. */
static bool move_piece(pass *work, tccl_p2p_request *request, tccl_channel_end end) {
  const tccl_message *message = &request->message;
  tccl_slot slot = tccl_next_slot(work->comm, &work->cta, end);
  uint64_t bytes = tccl_min(end.piece_bytes, message->bytes - request->moved_bytes);
  if (end.send) *slot.tag = (uint64_t)message->tag;
  if (bytes) {
    char *piece = (char *)message->buffer + request->moved_bytes;
    memcpy(end.send ? slot.data : piece, end.send ? piece : slot.data, bytes);
  }
  tccl_pass_slot(work->comm, &work->cta, end, message->bytes, true);
  work->progress->moved[end.send] |= tccl_rank_bit(end.peer);
  request->moved_bytes += bytes;
  return request->moved_bytes == message->bytes;
}

static bool send_piece(pass *work, unsigned peer) {
  tccl_channel_end end = {true, peer, 0, tccl_piece_bytes(&work->comm->layout, 1)};
  struct tccl_p2p_requests *queue = &work->progress->sends[peer];
  tccl_p2p_request *request = TAILQ_FIRST(queue);
  if (!request || !tccl_channel_ready(work->comm, &work->cta, &end)) return false;
  if (move_piece(work, request, end)) {
    TAILQ_REMOVE(queue, request, link);
    deliver(work, request);
  }
  return true;
}

/* False, with an error, if the message has another size. */
static bool bind(pass *work, tccl_p2p_request *receive, int peer, uint64_t bytes) {
  if (receive->message.bytes != bytes) {
    tccl_stop_on_size(work->comm, &work->cta, (unsigned)peer, bytes, receive->message.bytes);
    return false;
  }
  --*receives_from(work->progress, receive->message.peer);
  work->progress->receives[peer]++;
  receive->message.peer = peer;
  return true;
}

/* A message that began to arrive before its receive was posted goes on into that receive. */
static void take_over(pass *work, tccl_p2p_request *receive, const tccl_p2p_request *early) {
  int peer = early->message.peer;
  if (!bind(work, receive, peer, early->message.bytes)) return;
  receive->moved_bytes = early->moved_bytes;
  if (early->moved_bytes)
    memcpy(receive->message.buffer, early->message.buffer, early->moved_bytes);
  if (work->progress->arriving[peer] == early) {
    work->progress->arriving[peer] = receive;
  } else {
    deliver(work, receive);
  }
}

/* Each new receive takes an early message or joins its queue. False while that lacks the memory. */
static bool sort_receives(pass *work) {
  tccl_progress *progress = work->progress;
  while (!work->cta.error && !TAILQ_EMPTY(&progress->unsorted)) {
    tccl_p2p_request *receive = TAILQ_FIRST(&progress->unsorted);
    const tccl_message *message = &receive->message;
    tag_queue *early = NULL;
    for (int peer = 0; peer < (int)work->comm->ranks; peer++) {
      if (message->peer != peer && message->peer != TCCL_ANY_PEER) continue;
      early = older(progress, early, peer, message->tag, false);
    }
    TAILQ_REMOVE(&progress->unsorted, receive, link);
    if (early) {
      tccl_p2p_request *arrived = dequeue(progress, early);
      take_over(work, receive, arrived);
      free(arrived);
    } else if (!enqueue(progress, receive)) {
      TAILQ_INSERT_HEAD(&progress->unsorted, receive, link);
      return false;
    }
  }
  return !work->cta.error;
}

/* The first receive that fits, or else a place aside. Without the memory for that, the message
 * stays in its channel until its receive is posted. */
static tccl_p2p_request *match(pass *work, int peer, int tag, uint64_t bytes) {
  tccl_progress *progress = work->progress;
  tag_queue *receives = older(progress, NULL, peer, tag, true);
  receives = older(progress, receives, TCCL_ANY_PEER, tag, true);
  if (receives) {
    tccl_p2p_request *receive = dequeue(progress, receives);
    return bind(work, receive, peer, bytes) ? receive : NULL;
  }
  tccl_p2p_request *early = malloc(sizeof *early + bytes);
  if (!early) return NULL;
  *early = (tccl_p2p_request){.message = {false, peer, tag, early + 1, bytes}};
  if (enqueue(progress, early)) return early;
  free(early);
  return NULL;
}

static bool receive_piece(pass *work, unsigned peer) {
  tccl_channel_end end = {false, peer, 0, tccl_piece_bytes(&work->comm->layout, 1)};
  tccl_p2p_request **arriving = &work->progress->arriving[peer];
  bool expected = work->progress->receives[peer] || work->progress->receives_from_anyone;
  if (!expected || !tccl_channel_ready(work->comm, &work->cta, &end)) return false;
  tccl_slot slot = tccl_next_slot(work->comm, &work->cta, end);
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
static uint32_t anyone(const tccl_dev_comm *comm, uint32_t gone) {
  uint32_t peers = tccl_first_warp_peers(comm);
  return peers & ~gone ? peers & ~gone : peers;
}

static uint32_t awaited_ranks(const pass *work, bool with_anyone, uint32_t gone) {
  const tccl_progress *progress = work->progress;
  uint32_t awaited = with_anyone && progress->receives_from_anyone ? anyone(work->comm, gone) : 0;
  for (unsigned peer = 0; peer < work->comm->ranks; peer++) {
    if (progress->receives[peer] || !TAILQ_EMPTY(&progress->sends[peer])) {
      awaited |= tccl_rank_bit(peer);
    }
  }
  return awaited;
}

/* Steady posts, or traffic with other peers, keep the loop from ever waiting. */
static void look_for_failure(pass *work) {
  tccl_progress *progress = work->progress;
  const tccl_dev_comm *comm = work->comm;
  uint32_t moved = progress->moved[false] | progress->moved[true];
  /* `gone` is as of before the polls since the last look, which saw all that those ranks sent. */
  uint32_t lost = progress->gone & ~moved & awaited_ranks(work, !moved, progress->gone);
  progress->gone = (uint32_t)tccl_consume(&comm->mailbox->gone);
  uint64_t error = tccl_load_relaxed(&comm->mailbox->stop);
  if (lost && !error) error = tccl_error_code(TCCL_GONE, comm->rank, lost);
  if (error) tccl_stop(&work->cta, error);
}

/* A message times out once it has been waited for that long, with nothing moving on its channel. */
static void look_for_timeouts(pass *work, uint64_t now_ns) {
  tccl_progress *progress = work->progress;
  uint32_t gone = progress->gone;
  uint64_t before_ns = progress->looked_ns;
  progress->looked_ns = now_ns;
  for (unsigned send = 0; send < 2; send++) {
    TCCL_FOR_RANKS(peer, progress->moved[send]) progress->moved_ns[send][peer] = now_ns;
    progress->moved[send] = 0;
  }
  uint32_t late = 0;
  tccl_p2p_request *request = NULL;
  TAILQ_FOREACH(request, &progress->pending, pending) {
    const tccl_message *message = &request->message;
    if (!*progress->all_awaited && !tccl_is_awaited(message)) continue;
    if (!request->awaited_ns) request->awaited_ns = now_ns;
    uint32_t peers = message->peer == TCCL_ANY_PEER ? anyone(work->comm, gone)
                                                    : tccl_rank_bit((unsigned)message->peer);
    if (!peers) peers = tccl_rank_bit(work->comm->rank);
    uint64_t since_ns = request->awaited_ns;
    TCCL_FOR_RANKS(peer, peers) {
      since_ns = tccl_max(since_ns, progress->moved_ns[message->send][peer]);
    }
    if (now_ns - since_ns > work->comm->timeout_ns) late |= peers;
    tccl_note_long_wait(work->comm, &work->cta,
                        tccl_awaited_in(message->send ? TCCL_IN_SEND : TCCL_IN_RECV, peers),
                        tccl_max(before_ns, since_ns) - since_ns, now_ns - since_ns);
  }
  if (late) tccl_stop(&work->cta, tccl_error_code(TCCL_TIMEOUT, work->comm->rank, late));
}

bool tccl_progress_work(tccl_progress *progress, const tccl_dev_comm *comm,
                        const uint64_t *has_posted) {
  pass work = {.progress = progress, .comm = comm};
  tccl_dev_comm untimed = *comm;
  untimed.timeout_ns = TCCL_UNTIMED;
  tccl_begin_cta(comm, &work.cta, 0, false);
  tccl_wait wait = {0};
  do {
    bool sorted = sort_receives(&work);
    bool moved = !TAILQ_EMPTY(&progress->delivered);
    for (unsigned peer = 0; peer < comm->ranks; peer++) {
      moved |= send_piece(&work, peer);
      moved |= sorted && receive_piece(&work, peer);
    }
    if (moved) {
      wait = (tccl_wait){0};
    } else {
      tccl_keep_waiting(&untimed, &work.cta, &wait, awaited_ranks(&work, true, wait.gone));
    }
    uint64_t now_ns = tccl_now_ns();
    if (now_ns - progress->looked_ns < LOOK_PERIOD_NS) continue;
    look_for_failure(&work);
    look_for_timeouts(&work, now_ns);
  } while (!work.cta.error && TAILQ_EMPTY(&progress->delivered) && !tccl_load_relaxed(has_posted));
  if (work.cta.error) tccl_report(comm, work.cta.error);
  return !work.cta.error;
}

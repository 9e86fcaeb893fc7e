/* Point-to-point progress: moves messages over the CPU engine's channels, and matches them with
 * receives. It is one thread's. No step costs more than the logarithm of their number. */
#pragma once

#include <sys/queue.h>

#include "device/launch.h"

typedef struct tccl_p2p_request {
  tccl_message message;
  void *owner; /* NULL for a message that is held until its receive is posted */
  uint64_t moved_bytes;
  uint64_t number;                       /* in the order of posting, or of arriving */
  uint64_t awaited_ns;                   /* since when somebody has waited for it, or 0 */
  TAILQ_ENTRY(tccl_p2p_request) link;    /* in the queue where it waits its turn */
  TAILQ_ENTRY(tccl_p2p_request) pending; /* from its posting to its delivery */
} tccl_p2p_request;

TAILQ_HEAD(tccl_p2p_requests, tccl_p2p_request);

typedef struct tccl_progress {
  struct tccl_p2p_requests pending, unsorted;
  struct tccl_p2p_requests sends[TCCL_MAX_RANKS];
  void *by_tag;                       /* a tree of queues, one for each peer and tag */
  struct tccl_p2p_requests delivered; /* for the owner to take */
  tccl_p2p_request *arriving[TCCL_MAX_RANKS];
  size_t receives[TCCL_MAX_RANKS], receives_from_anyone;
  uint64_t numbered;
  uint32_t moved[2]; /* the peers that a piece has come from and gone to, since the last look */
  uint32_t gone;     /* as of that look */
  uint64_t moved_ns[2][TCCL_MAX_RANKS], looked_ns;
  const _Atomic bool *all_awaited;
} tccl_progress;

void tccl_progress_init(tccl_progress *progress, const _Atomic bool *all_awaited);
void tccl_progress_post(tccl_progress *progress, tccl_p2p_request *request);
bool tccl_progress_idle(const tccl_progress *progress);

/* Whether the caller waits for the message; see tccl_message. */
bool tccl_is_awaited(const tccl_message *message);

/* Works until a request is delivered or `*has_posted` is set; whoever sets it then rings the
 * doorbell. False on a failure, which is in the mailbox. */
bool tccl_progress_work(tccl_progress *progress, const tccl_dev_comm *comm,
                        const uint64_t *has_posted);

/* Moves all posted requests to `delivered`, unfinished, and frees what it holds itself. */
void tccl_progress_give_up(tccl_progress *progress);

/* Carries messages over the CPU engine's channels, and matches them with receives. One thread
 * owns a courier. No step's cost grows faster than the logarithm of the messages outstanding. */
#ifndef TCCL_ENGINE_CPU_COURIER_H
#define TCCL_ENGINE_CPU_COURIER_H

#include <sys/queue.h>

#include "engine/launch.h"

typedef struct tccl_parcel {
  tccl_message message;
  void *owner; /* NULL for a message that the courier holds until its receive is posted */
  uint64_t moved_bytes;
  uint64_t number;                  /* in the order of posting, or of arriving */
  uint64_t awaited_ns;              /* since when somebody has waited for it, or 0 */
  TAILQ_ENTRY(tccl_parcel) link;    /* in the queue where it waits its turn */
  TAILQ_ENTRY(tccl_parcel) pending; /* from its posting to its delivery */
} tccl_parcel;

TAILQ_HEAD(tccl_parcels, tccl_parcel);

typedef struct tccl_courier {
  struct tccl_parcels pending, unsorted;
  struct tccl_parcels sends[TCCL_MAX_RANKS];
  void *by_tag;                  /* a tree of queues, one for each peer and tag */
  struct tccl_parcels delivered; /* for the owner to take */
  tccl_parcel *arriving[TCCL_MAX_RANKS];
  size_t receives[TCCL_MAX_RANKS], receives_from_anyone;
  uint64_t numbered;
  uint32_t moved[2]; /* the peers that a piece has come from and gone to, since the last look */
  uint64_t moved_ns[2][TCCL_MAX_RANKS], looked_ns;
  _Atomic bool all_awaited; /* any thread may set it */
} tccl_courier;

void tccl_courier_init(tccl_courier *courier);
void tccl_courier_post(tccl_courier *courier, tccl_parcel *parcel);
bool tccl_courier_idle(const tccl_courier *courier);

/* Whether the caller waits for the message; see tccl_message. */
bool tccl_is_awaited(const tccl_message *message);

/* Works until a parcel is delivered or `*mail` is set; whoever sets it then rings the doorbell.
 * False on a failure, which is in the mailbox. */
bool tccl_courier_work(tccl_courier *courier, const tccl_site *site, const uint64_t *mail);

/* Moves all posted parcels to `delivered`, unfinished, and frees what the courier holds. */
void tccl_courier_give_up(tccl_courier *courier);

#endif

/* What is left of a destroyed group that a graph has captured: the mailbox, where a later replay
 * reports that it found the group gone. */
#pragma once

#include "engine/engine.h"

typedef struct tccl_tombstone {
  tccl_mailbox *mailbox; /* which is never freed */
  char message[256];
  uint64_t patience_ns;
  void (*uncollected)(const char *message);
  uint64_t seen_ns; /* of a replay that has not been collected, or 0 */
  bool told;        /* `uncollected`, of that replay */
  SLIST_ENTRY(tccl_tombstone) link;
} tccl_tombstone;

void tccl_tombstone_init(tccl_tombstone *tombstone, const tccl_engine *engine);

/* Once the kernels from before the destroy have ended. `tombstone` lasts as long as the process. */
void tccl_tombstone_arm(tccl_tombstone *tombstone);

/* For the watchdog: logs replays, and reports those that nothing has collected in time. */
void tccl_tombstones_watch(void);

/* Collects one replay, if there has been any. */
tccl_status tccl_tombstones_check(void);

/* In a forked child. */
void tccl_tombstones_disown(void);

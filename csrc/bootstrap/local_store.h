/* A store in memory, for ranks that share a process. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "include/tccl.h"

typedef struct tccl_local_store {
  pthread_mutex_t lock;
  SLIST_HEAD(, tccl_stored) newest_first;
  _Atomic bool broken; /* which ends every wait for a key */
} tccl_local_store;

/* `store` is all zeros. */
tccl_store tccl_local_store_open(tccl_local_store *store);

void tccl_local_store_close(tccl_local_store *store);

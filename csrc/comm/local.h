/* A group whose ranks are all in this process. */
#pragma once

#include "bootstrap/local_store.h"
#include "comm/group.h"

struct tccl_local_group {
  unsigned count;
  int devices[TCCL_MAX_RANKS];
  tccl_group *ranks[TCCL_MAX_RANKS];
  tccl_local_store store;
  pthread_mutex_t call_lock; /* so that all ranks get two threads' calls in one order */
};

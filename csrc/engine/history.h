/* A rank's last calls, for the message of a failure. */
#pragma once

#include <pthread.h>

#include "device/layout.h"

typedef struct tccl_record {
  int device;
  bool is_message;
  union {
    tccl_signature signature;
    tccl_message message;
  };
} tccl_record;

enum { TCCL_HISTORY_LENGTH = 8 };

typedef struct tccl_history {
  pthread_mutex_t lock;
  uint64_t count;
  tccl_record records[TCCL_HISTORY_LENGTH];
} tccl_history;

static inline void tccl_remember(tccl_history *history, tccl_record record) {
  pthread_mutex_lock(&history->lock);
  history->records[history->count++ % TCCL_HISTORY_LENGTH] = record;
  pthread_mutex_unlock(&history->lock);
}

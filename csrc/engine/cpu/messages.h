/* Host messages. A thread that starts with the first of them makes their progress. */
#pragma once

#include "base/thread.h"
#include "engine/cpu/progress.h"
#include "engine/engine.h"

typedef struct tccl_message_queue {
  tccl_engine *engine;
  tccl_worker worker;
  tccl_progress progress; /* the worker's */
  struct tccl_p2p_requests posted;
  uint64_t has_posted; /* whether `posted` has any; the worker polls it without the lock */
  _Atomic size_t open_batches;
} tccl_message_queue;

void tccl_messages_init(tccl_message_queue *queue, tccl_engine *engine);

tccl_status tccl_messages_post(tccl_message_queue *queue, const tccl_message *messages,
                               size_t count, tccl_completion completion);

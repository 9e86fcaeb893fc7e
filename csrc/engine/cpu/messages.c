#include "engine/cpu/messages.h"

#include <stdlib.h>

#include "engine/cpu/primitives.h"

typedef struct batch {
  tccl_completion completion;
  size_t undelivered;
  tccl_p2p_request requests[];
} batch;

void tccl_messages_init(tccl_message_queue *queue, tccl_engine *engine) {
  *queue = (tccl_message_queue){engine, TCCL_IDLE_WORKER};
  TAILQ_INIT(&queue->posted);
  tccl_progress_init(&queue->progress, &engine->messages_needed);
}

static void complete(tccl_message_queue *queue, tccl_progress *progress, const char *error) {
  tccl_p2p_request *request = TAILQ_FIRST(&progress->delivered);
  TAILQ_INIT(&progress->delivered);
  for (tccl_p2p_request *next = NULL; request; request = next) {
    next = TAILQ_NEXT(request, link);
    batch *owner = request->owner;
    /* A receive that merely stands, in case a message should come, has lost nothing. */
    if (error &&
        (request->message.send || tccl_is_awaited(&request->message) ||
         tccl_cause_of(tccl_load_relaxed(&queue->engine->mailbox->error)) == TCCL_WRONG_SIZE)) {
      queue->engine->lost_work = true;
    }
    if (--owner->undelivered) continue;
    owner->completion.done(owner->completion.context, error);
    free(owner);
    queue->open_batches--;
  }
}

/* False once the worker is closing. */
static bool take_posted(tccl_message_queue *queue, tccl_progress *progress) {
  pthread_mutex_lock(&queue->worker.lock);
  while (tccl_progress_idle(progress) && TAILQ_EMPTY(&queue->posted) && !queue->worker.closing) {
    pthread_cond_wait(&queue->worker.changed, &queue->worker.lock);
  }
  for (tccl_p2p_request *request = NULL; (request = TAILQ_FIRST(&queue->posted));) {
    TAILQ_REMOVE(&queue->posted, request, link);
    tccl_progress_post(progress, request);
  }
  tccl_store_relaxed(&queue->has_posted, 0);
  pthread_mutex_unlock(&queue->worker.lock);
  return !tccl_progress_idle(progress);
}

static void *work(void *argument) {
  tccl_message_queue *queue = argument;
  tccl_progress *progress = &queue->progress;
  bool working = true;
  while (take_posted(queue, progress)) {
    tccl_dev_comm comm = tccl_engine_comm(queue->engine);
    working = working && tccl_progress_work(progress, &comm, &queue->has_posted);
    complete(queue, progress, NULL);
    if (working) continue;
    tccl_progress_give_up(progress);
    complete(queue, progress, tccl_owners_failure(queue->engine->config.bootstrap));
  }
  tccl_progress_give_up(progress);
  return NULL;
}

tccl_status tccl_messages_post(tccl_message_queue *queue, const tccl_message *messages,
                               size_t count, tccl_completion completion) {
  tccl_engine *engine = queue->engine;
  batch *posted = malloc(sizeof *posted + count * sizeof *posted->requests);
  if (!posted) return tccl_system_error("posting messages");
  *posted = (batch){completion, count};
  pthread_mutex_lock(&queue->worker.lock);
  tccl_status status = tccl_worker_wake(&queue->worker, "tccl-messages", work, queue);
  for (size_t m = 0; !status && m < count; m++) {
    posted->requests[m] = (tccl_p2p_request){.message = messages[m], .owner = posted};
    TAILQ_INSERT_TAIL(&queue->posted, &posted->requests[m], link);
    tccl_count_message(&engine->counts, &messages[m], true);
  }
  queue->open_batches += !status;
  tccl_store_relaxed(&queue->has_posted, !status);
  tccl_wake((tccl_signal_pad *)engine->workspaces[engine->comm.rank]);
  pthread_mutex_unlock(&queue->worker.lock);
  if (status) free(posted);
  return status; /* NOLINT(clang-analyzer-unix.Malloc): there is a request, so the queue holds it */
}

#include "engine/cpu/queue.h"

#include <stdlib.h>

void tccl_queue_init(tccl_queue *queue, tccl_engine *engine, const char *thread_name) {
  *queue = (tccl_queue){engine, thread_name, TCCL_IDLE_WORKER};
  STAILQ_INIT(&queue->jobs);
}

static void pop_locked(tccl_queue *queue) {
  STAILQ_REMOVE_HEAD(&queue->jobs, link);
  queue->ended++;
  queue->completing = false;
  pthread_cond_broadcast(&queue->worker.changed);
}

/* For the worker, with the lock held. False if the first job is not the worker's. The next job
 * waits for `done`, which may still be copying this one's result. */
static bool run_first(tccl_queue *queue) {
  tccl_job *first = STAILQ_FIRST(&queue->jobs);
  if (!first || first->blocking) return false;
  tccl_engine *engine = queue->engine;
  queue->completing = true;
  pthread_mutex_unlock(&queue->worker.lock);
  bool succeeded = first->run(engine, first, NULL);
  const char *error = succeeded ? NULL : tccl_owners_failure(engine->config.bootstrap);
  if (!succeeded) engine->lost_work = true;
  if (first->completion.done) first->completion.done(first->completion.context, error);
  pthread_mutex_lock(&queue->worker.lock);
  if (queue->completing) pop_locked(queue);
  free(first);
  return true;
}

static void *work(void *argument) {
  tccl_queue *queue = argument;
  pthread_mutex_lock(&queue->worker.lock);
  while (!queue->worker.closing || !STAILQ_EMPTY(&queue->jobs)) {
    if (!run_first(queue)) pthread_cond_wait(&queue->worker.changed, &queue->worker.lock);
  }
  pthread_mutex_unlock(&queue->worker.lock);
  return NULL;
}

/* A completion may make a call and wait for it. Then its own job, and those up to that call, cannot
 * wait until it returns. */
static void work_inside_completion(tccl_queue *queue) {
  if (!queue->worker.started || !pthread_equal(queue->worker.thread, pthread_self())) return;
  if (queue->completing) pop_locked(queue);
  while (run_first(queue)) {
  }
}

tccl_status tccl_queue_run(tccl_queue *queue, tccl_job *job) {
  tccl_host_wait wait = {.bootstrap = queue->engine->config.bootstrap};
  job->blocking = true;
  pthread_mutex_lock(&queue->worker.lock);
  STAILQ_INSERT_TAIL(&queue->jobs, job, link);
  for (;;) {
    work_inside_completion(queue);
    if (STAILQ_FIRST(&queue->jobs) == job) break;
    pthread_mutex_unlock(&queue->worker.lock);
    tccl_wait_a_little(&wait);
    pthread_mutex_lock(&queue->worker.lock);
  }
  pthread_mutex_unlock(&queue->worker.lock);
  bool succeeded = job->run(queue->engine, job, &wait) && !wait.interrupted;
  pthread_mutex_lock(&queue->worker.lock);
  pop_locked(queue);
  pthread_mutex_unlock(&queue->worker.lock);
  return succeeded ? TCCL_OK : tccl_wait_status(&wait);
}

tccl_status tccl_queue_add(tccl_queue *queue, struct tccl_jobs *jobs, tccl_completion completion) {
  tccl_job *job = NULL;
  STAILQ_FOREACH(job, jobs, link) {
    job->blocking = false;
    job->completion = STAILQ_NEXT(job, link) ? (tccl_completion){NULL, NULL} : completion;
  }
  pthread_mutex_lock(&queue->worker.lock);
  tccl_status status = tccl_worker_wake(&queue->worker, queue->thread_name, work, queue);
  if (!status) STAILQ_CONCAT(&queue->jobs, jobs);
  work_inside_completion(queue);
  pthread_mutex_unlock(&queue->worker.lock);
  return status;
}

bool tccl_queue_idle(tccl_queue *queue) {
  pthread_mutex_lock(&queue->worker.lock);
  work_inside_completion(queue);
  bool idle = STAILQ_EMPTY(&queue->jobs);
  pthread_mutex_unlock(&queue->worker.lock);
  return idle;
}

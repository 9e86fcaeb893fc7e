#include "group/host/queue.h"

#include <stdlib.h>

#include "base/clock.h"
#include "engine/cpu/engine.h"
#include "group/describe.h"
#include "group/failure.h"
#include "group/host/side.h"
#include "group/service.h"
#include "group/side.h"

typedef struct job {
  /* `wait` is NULL on the worker. False if the group has failed. */
  bool (*run)(tccl_side *side, struct job *self, tccl_host_wait *wait);
  tccl_condition first;
  union {
    tccl_request request;
    uint64_t calls_before; /* of a barrier: the collectives that this rank had made */
  };
  tccl_completion completion; /* without `done` for a blocking call */
  STAILQ_ENTRY(job) link;
} job;

/* The first job is running, or about to. */
typedef struct tccl_host_queue {
  tccl_side *side;
  const char *thread_name;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  STAILQ_HEAD(, job) jobs;
  _Atomic uint64_t ended;
  pthread_t worker;
  bool has_worker, closing;
  bool completing; /* the worker is in the first job's `done` */
} tccl_host_queue;

static tccl_status create(tccl_group *group, const char *thread_name, tccl_host_queue **created) {
  tccl_host_queue *queue = *created = calloc(1, sizeof *queue);
  if (!queue) return tccl_system_error("allocating the queue");
  queue->side = &group->sides[TCCL_HOST_SIDE];
  queue->thread_name = thread_name;
  pthread_mutex_init(&queue->lock, NULL);
  pthread_cond_init(&queue->changed, NULL);
  STAILQ_INIT(&queue->jobs);
  return TCCL_OK;
}

tccl_status tccl_queue_create(tccl_group *group) {
  TCCL_TRY(create(group, "tccl-calls", &group->queue));
  return create(group, "tccl-barriers", &group->barriers);
}

static void pop_locked(tccl_host_queue *queue) {
  STAILQ_REMOVE_HEAD(&queue->jobs, link);
  queue->ended++;
  queue->completing = false;
  pthread_cond_broadcast(&queue->changed);
}

/* For the worker, with the lock held. False if the first job is not the worker's. The next job
 * waits for `done`, which may still be copying this one's result. */
static bool run_first(tccl_host_queue *queue) {
  job *first = STAILQ_FIRST(&queue->jobs);
  if (!first || !first->completion.done) return false;
  tccl_group *group = queue->side->group;
  queue->completing = true;
  pthread_mutex_unlock(&queue->lock);
  bool succeeded = first->run(queue->side, first, NULL);
  if (!succeeded) group->failure.ended_host_call = true;
  first->completion.done(first->completion.context, succeeded ? NULL : tccl_group_failure(group));
  pthread_mutex_lock(&queue->lock);
  if (queue->completing) pop_locked(queue);
  free(first);
  return true;
}

static void *work(void *argument) {
  tccl_host_queue *queue = argument;
  pthread_mutex_lock(&queue->lock);
  while (!queue->closing || !STAILQ_EMPTY(&queue->jobs)) {
    if (!run_first(queue)) pthread_cond_wait(&queue->changed, &queue->lock);
  }
  pthread_mutex_unlock(&queue->lock);
  return NULL;
}

static bool on_worker(const tccl_host_queue *queue) {
  return queue->has_worker && pthread_equal(queue->worker, pthread_self());
}

/* A completion may make a call and wait for it. Then its own job, and those up to that call, cannot
 * wait until it returns. */
static void work_inside_completion(tccl_host_queue *queue) {
  if (!on_worker(queue)) return;
  if (queue->completing) pop_locked(queue);
  while (run_first(queue)) {
  }
}

static tccl_status run_blocking(tccl_host_queue *queue, job *own) {
  tccl_host_wait wait = {.group = queue->side->group};
  pthread_mutex_lock(&queue->lock);
  STAILQ_INSERT_TAIL(&queue->jobs, own, link);
  for (;;) {
    work_inside_completion(queue);
    if (STAILQ_FIRST(&queue->jobs) == own) break;
    pthread_mutex_unlock(&queue->lock);
    tccl_doze(&wait);
    pthread_mutex_lock(&queue->lock);
  }
  pthread_mutex_unlock(&queue->lock);
  bool succeeded = own->run(queue->side, own, &wait) && !wait.interrupted;
  pthread_mutex_lock(&queue->lock);
  pop_locked(queue);
  pthread_mutex_unlock(&queue->lock);
  return succeeded ? TCCL_OK : tccl_wait_status(&wait);
}

static tccl_status add_copy(tccl_host_queue *queue, const job *request) {
  job *queued = malloc(sizeof *queued);
  if (!queued) return tccl_system_error("queueing a call");
  *queued = *request;
  pthread_mutex_lock(&queue->lock);
  tccl_status status = queue->has_worker
                           ? TCCL_OK
                           : tccl_start_thread(&queue->worker, queue->thread_name, work, queue);
  if (status) {
    free(queued);
  } else {
    queue->has_worker = true;
    STAILQ_INSERT_TAIL(&queue->jobs, queued, link);
    pthread_cond_broadcast(&queue->changed);
  }
  work_inside_completion(queue);
  pthread_mutex_unlock(&queue->lock);
  return status;
}

static tccl_status submit(tccl_host_queue *queue, job *own, const tccl_completion *completion) {
  own->completion = completion ? *completion : (tccl_completion){NULL, NULL};
  if (!own->completion.done) return run_blocking(queue, own);
  return tccl_spread_failure(queue->side->group, add_copy(queue, own));
}

/* False if the group has failed. */
static bool rest(tccl_group *group, tccl_host_wait *wait) {
  wait ? tccl_doze(wait) : tccl_sleep_ns(TCCL_MS_NS / 10);
  return !tccl_group_failure(group);
}

/* Likewise. */
static bool await_condition(tccl_group *group, tccl_condition condition, tccl_host_wait *wait) {
  while (condition.holds && !condition.holds(condition.context) && rest(group, wait)) {
  }
  return !tccl_group_failure(group);
}

static bool run_call(tccl_side *side, job *self, tccl_host_wait *wait) {
  tccl_request *request = &self->request;
  if (!await_condition(side->group, self->first, wait)) {
    if (!wait || request->extras.pace.window_bytes) {
      tccl_cpu_poison(&request->launch, &request->extras);
    }
    return false;
  }
  request->launch.gated = side->group->options.gate == TCCL_GATE_ALWAYS;
  const tccl_schedule *schedule =
      tccl_side_prepare(side, request, tccl_side_next_eager_place(side));
  tccl_poll_after_sleep(wait);
  bool succeeded = (wait ? tccl_cpu_try : tccl_cpu_run)(&request->launch, &request->blocks,
                                                        &request->extras, schedule);
  tccl_poll_after_sleep(NULL);
  return succeeded;
}

static tccl_status submit_call(tccl_group *group, const tccl_call *call, tccl_condition first,
                               const tccl_completion *completion) {
  job own;
  own.run = run_call;
  own.first = first;
  TCCL_TRY(tccl_side_ready(&group->sides[TCCL_HOST_SIDE]));
  TCCL_TRY(tccl_make_request(group, call, &own.request));
  group->sides[TCCL_HOST_SIDE].ledger.collectives++;
  return submit(group->queue, &own, completion);
}

tccl_status tccl_host_call(tccl_group *group, const tccl_call *call,
                           const tccl_completion *completion) {
  return submit_call(group, call, (tccl_condition){NULL, NULL}, completion);
}

/* The calls that all ranks have made will end by themselves, so waiting for them is safe. */
static bool run_barrier(tccl_side *side, job *self, tccl_host_wait *wait) {
  tccl_group *group = side->group;
  if (!await_condition(group, self->first, wait)) return false;
  tccl_remember(group, (tccl_record){TCCL_HOST, .signature = {.collective = TCCL_BARRIER}});
  tccl_site site = tccl_side_site(side);
  tccl_poll_after_sleep(wait);
  bool met = tccl_cpu_barrier(&site, group->barriers->ended + 1, &self->calls_before);
  tccl_poll_after_sleep(NULL);
  while (met && group->queue->ended < self->calls_before) met = rest(group, wait);
  return met;
}

tccl_status tccl_host_barrier(tccl_group *group, const tccl_condition *first,
                              const tccl_completion *completion) {
  tccl_side *side = &group->sides[TCCL_HOST_SIDE];
  job own;
  own.first = first ? *first : (tccl_condition){NULL, NULL};
  if (group->host_only)
    return submit_call(group, &(tccl_call){TCCL_BARRIER}, own.first, completion);
  TCCL_TRY(tccl_side_ready(side));
  own.run = run_barrier;
  own.calls_before = side->ledger.collectives;
  side->ledger.barriers++;
  pthread_mutex_lock(&group->queue->lock);
  work_inside_completion(group->queue);
  pthread_mutex_unlock(&group->queue->lock);
  return submit(group->barriers, &own, completion);
}

static bool is_idle(tccl_host_queue *queue) {
  pthread_mutex_lock(&queue->lock);
  work_inside_completion(queue);
  bool idle = STAILQ_EMPTY(&queue->jobs);
  pthread_mutex_unlock(&queue->lock);
  return idle;
}

bool tccl_queue_idle(tccl_group *group) {
  return is_idle(group->queue) && is_idle(group->barriers);
}

static void destroy(tccl_host_queue *queue) {
  if (!queue) return;
  pthread_mutex_lock(&queue->lock);
  queue->closing = true;
  pthread_cond_broadcast(&queue->changed);
  pthread_mutex_unlock(&queue->lock);
  if (queue->has_worker) pthread_join(queue->worker, NULL);
  free(queue);
}

void tccl_queue_destroy(tccl_group *group) {
  destroy(group->barriers);
  destroy(group->queue);
}

/* Host calls in order. A blocking one runs on its caller's thread when its turn has come, and the
 * others on a thread that starts with the first of them. */
#pragma once

#include "base/thread.h"
#include "engine/engine.h"

typedef struct tccl_job {
  /* `wait` is NULL on the worker. False if the group has failed. */
  bool (*run)(tccl_engine *engine, struct tccl_job *self, tccl_host_wait *wait);
  tccl_condition first;
  union {
    tccl_request request;
    uint64_t calls_before; /* of a barrier: the collectives that this rank had made */
  };
  /* The queue's. */
  bool blocking;
  tccl_completion completion;
  STAILQ_ENTRY(tccl_job) link;
} tccl_job;

/* The first job is running, or about to. */
typedef struct tccl_queue {
  tccl_engine *engine;
  const char *thread_name;
  tccl_worker worker;
  STAILQ_HEAD(tccl_jobs, tccl_job) jobs;
  _Atomic uint64_t ended;
  bool completing; /* the worker is at the first job, and may be in its `done` */
} tccl_queue;

void tccl_queue_init(tccl_queue *queue, tccl_engine *engine, const char *thread_name);

/* Runs the job on this thread. */
tccl_status tccl_queue_run(tccl_queue *queue, tccl_job *job);

/* Takes jobs from malloc, all or none. `completion` follows the last. */
tccl_status tccl_queue_add(tccl_queue *queue, struct tccl_jobs *jobs, tccl_completion completion);

/* Whether every job so far has ended. From a completion, it first runs those that are due. */
bool tccl_queue_idle(tccl_queue *queue);

/* The library's threads. */
#pragma once

#include <pthread.h>

#include "base/text.h"

/* A thread that takes no signals but its own faults, so that they reach the application's. */
tccl_status tccl_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument);

/* A thread that starts with its first job, and the lock on its jobs. */
typedef struct tccl_worker {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  pthread_t thread;
  bool started, closing;
} tccl_worker;

#define TCCL_IDLE_WORKER {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

/* With the lock held. */
tccl_status tccl_worker_wake(tccl_worker *worker, const char *name, void *(*run)(void *),
                             void *argument);

/* Tells the thread that it is `closing`, and waits for its end. */
void tccl_worker_join(tccl_worker *worker);

#include "memory/mapper.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "base/thread.h"
#include "bootstrap/sockets.h"

typedef struct job {
  tccl_peer_process from;
  tccl_control_message message;
  int descriptor;
  STAILQ_ENTRY(job) link;
} job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
/* NOLINTNEXTLINE(misc-static-initialization-cycle): it takes only its own address. */
static STAILQ_HEAD(, job) jobs = STAILQ_HEAD_INITIALIZER(jobs);
static uint64_t jobs_posted, jobs_done;
static tccl_mapper_handler *handle; /* set while the thread runs */

void tccl_mapper_post(tccl_peer_process from, const tccl_control_message *message, int descriptor) {
  /* A lost message leaves memory staged or held, and never wrong. */
  job *posted = malloc(sizeof *posted);
  if (!posted) {
    tccl_close(&descriptor);
    return;
  }
  *posted = (job){.from = from, .message = *message, .descriptor = descriptor};
  pthread_mutex_lock(&lock);
  STAILQ_INSERT_TAIL(&jobs, posted, link);
  jobs_posted++;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

static void *work(void *unused) {
  pthread_mutex_lock(&lock);
  for (;;) {
    while (STAILQ_EMPTY(&jobs)) pthread_cond_wait(&changed, &lock);
    job *next = STAILQ_FIRST(&jobs);
    STAILQ_REMOVE_HEAD(&jobs, link);
    pthread_mutex_unlock(&lock);
    handle(next->from, &next->message, next->descriptor);
    tccl_close(&next->descriptor);
    free(next);
    pthread_mutex_lock(&lock);
    jobs_done++;
    pthread_cond_broadcast(&changed);
  }
  return unused;
}

tccl_status tccl_mapper_start(tccl_mapper_handler *handler) {
  pthread_t thread = 0;
  if (handle) return TCCL_OK;
  handle = handler;
  tccl_status status = tccl_start_thread(&thread, "tccl-mapper", work, NULL);
  if (status) handle = NULL;
  if (!status) pthread_detach(thread);
  return status;
}

void tccl_mapper_settle(void) {
  pthread_mutex_lock(&lock);
  for (uint64_t posted = jobs_posted; jobs_done < posted;) pthread_cond_wait(&changed, &lock);
  pthread_mutex_unlock(&lock);
}

void tccl_mapper_disown(void) {
  pthread_mutex_init(&lock, NULL);
  pthread_cond_init(&changed, NULL);
  STAILQ_INIT(&jobs);
  jobs_posted = jobs_done = 0;
  handle = NULL;
}

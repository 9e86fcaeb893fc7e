#include "base/thread.h"

#include <errno.h>
#include <signal.h>

tccl_status tccl_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  /* A fault that is blocked kills the process without running its crash reporter. */
  const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  for (size_t f = 0; f < sizeof faults / sizeof *faults; f++) sigdelset(&blocked, faults[f]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  int error = pthread_create(thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!error) pthread_setname_np(*thread, name);
  tccl_text action = {""};
  tccl_append(&action, "starting the thread %s", name);
  errno = error;
  return error ? tccl_system_error(action.chars) : TCCL_OK;
}

tccl_status tccl_worker_wake(tccl_worker *worker, const char *name, void *(*run)(void *),
                             void *argument) {
  if (!worker->started) TCCL_TRY(tccl_start_thread(&worker->thread, name, run, argument));
  worker->started = true;
  pthread_cond_broadcast(&worker->changed);
  return TCCL_OK;
}

void tccl_worker_join(tccl_worker *worker) {
  pthread_mutex_lock(&worker->lock);
  worker->closing = true;
  pthread_cond_broadcast(&worker->changed);
  pthread_mutex_unlock(&worker->lock);
  if (worker->started) pthread_join(worker->thread, NULL);
  worker->started = false;
}

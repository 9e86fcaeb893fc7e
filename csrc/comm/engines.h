/* A group's two engines: opening and suspending them, and the one place that decides to hand work
 * on. The functions are those of tccl.h with like names. */
#pragma once

#include "comm/arguments.h"
#include "comm/failure.h"
#include "comm/tunings.h"

typedef enum tccl_engine_state {
  TCCL_ENGINE_CLOSED,
  TCCL_ENGINE_OPEN,
  TCCL_ENGINE_SUSPENDED,
  TCCL_ENGINE_HANDED_ON,
} tccl_engine_state;

typedef struct tccl_engines {
  const tccl_member *member;
  tccl_failure *failure;
  tccl_tunings tunings;
  uint32_t without_cuda; /* the ranks whose build has no CUDA engine */

  tccl_engine *of[TCCL_ENGINE_COUNT];
  pthread_mutex_t set_up_lock;
  _Atomic int states[TCCL_ENGINE_COUNT];
  tccl_text handed_on[TCCL_ENGINE_COUNT]; /* why; written before the state says so */
} tccl_engines;

static inline tccl_engine_kind tccl_engine_for(int device) {
  return device == TCCL_HOST ? TCCL_CPU_ENGINE : TCCL_CUDA_ENGINE;
}

/* With `member` and `failure` set. */
tccl_status tccl_engines_create(tccl_engines *engines);

/* After the rendezvous, with its status: opens the CPU engine, or hands both on. */
tccl_status tccl_engines_start(tccl_engines *engines, tccl_status rendezvous);

/* TCCL_OK if that engine takes collectives now. */
tccl_status tccl_engines_ready(tccl_engines *engines, tccl_engine_kind kind);

tccl_status tccl_engines_open(tccl_engines *engines, int device, void *stream);
tccl_status tccl_engines_connect(tccl_engines *engines, int peer, int device, void *stream);
tccl_status tccl_engines_synchronize(tccl_engines *engines);
tccl_status tccl_engines_suspend(tccl_engines *engines, bool resumes);

/* Whether their work so far has ended. A GPU's counts as ended once `wait`, which may be NULL, has
 * outlasted a failure. */
bool tccl_engines_idle(tccl_engines *engines, bool with_messages, tccl_host_wait *wait);

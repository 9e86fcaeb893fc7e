/* Runs the Hopper engine's programs and protocol, on host memory. */
#pragma once

#include "device/launch.h"
#include "plan/schedule.h"

/* Runs one collective on this thread, CTA after CTA. False if it failed; the mailbox says why. */
bool tccl_cpu_run(const tccl_launch *launch, const tccl_blocks *blocks, const tccl_extras *extras,
                  const tccl_schedule *schedule);

/* The same, but a call that fails before its output has been written leaves that as it was. */
bool tccl_cpu_try(const tccl_launch *launch, const tccl_blocks *blocks, const tccl_extras *extras,
                  const tccl_schedule *schedule);

/* This rank's barrier `number`, from 1 on. `*calls` becomes the least that any rank gave. */
bool tccl_cpu_barrier(const tccl_dev_comm *comm, uint64_t number, uint64_t *calls);

/* For a call whose turn comes after the group has failed: leaves what a failed run would. */
void tccl_cpu_poison(const tccl_launch *launch, const tccl_extras *extras);

/* If set, this thread's waits call it after each sleep, at least every few dozen milliseconds. */
typedef struct tccl_sleep_hook {
  void (*run)(void *context);
  void *context;
} tccl_sleep_hook;

extern _Thread_local tccl_sleep_hook tccl_after_sleep;

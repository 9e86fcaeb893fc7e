/* A group's one failure: recording it, telling the peers, and handing it to the caller. */
#pragma once

#include "engine/engine.h"

typedef struct tccl_failure {
  tccl_bootstrap *bootstrap;
  tccl_engine *const *engines;
  const tccl_group_config *callbacks;
  uint64_t patience_ns; /* the option exit_after_s */
  tccl_history history;

  pthread_mutex_t lock;
  _Atomic bool failed, collected;
  _Atomic uint64_t absence_caught_ns; /* by the process, as of the group's last call */
  tccl_text message;                  /* written before `failed` says so */
  uint64_t error, failed_ns;          /* likewise */
  uint64_t first_seen_ns;             /* of an engine's report that is not yet in words */
} tccl_failure;

/* For a failure with its first four fields set. From here on, it ends the bootstrap's waits. */
void tccl_failure_init(tccl_failure *failure);

/* Fails the group here, unless it has failed already, and ends its engines' waits. */
void tccl_fail_here(tccl_failure *failure, uint64_t error, const char *cause);

/* Fails the group on every rank, for a cause that is not this rank's own. */
void tccl_fail_everywhere(tccl_failure *failure, const char *cause);

/* The same for what this rank's caller did, which so needs no telling. */
void tccl_give_up(tccl_failure *failure, const char *deed);

/* Every status from below passes through this on its way to the caller. If it is TCCL_FAILED, this
 * thread's last error fails the group on every rank, and the caller collects that. */
tccl_status tccl_spread_failure(tccl_failure *failure, tccl_status status);

/* Turns an engine's report into the group's failure. False if there is a report still to turn. */
bool tccl_adopt_reports(tccl_failure *failure);

/* As tccl_group_failure and tccl_group_check. */
const char *tccl_failure_message(tccl_failure *failure);
tccl_status tccl_collect_failure(tccl_failure *failure);

/* At the start of each call. A peer's absence that was caught before it does not excuse it. */
void tccl_note_call(tccl_failure *failure);

/* Calls `uncollected`, once, if the failure has ended a call of this rank and is that old. */
void tccl_report_uncollected(tccl_failure *failure, uint64_t age_ns);

/* Those ranks will never answer. */
void tccl_mark_gone(tccl_failure *failure, uint32_t ranks);

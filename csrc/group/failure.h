/* A group's one failure: recording it, telling the peers, and handing it to the caller. */
#ifndef TCCL_GROUP_FAILURE_H
#define TCCL_GROUP_FAILURE_H

#include "group/group.h"

/* Fails the group here, unless it has failed already, and ends its engines' waits. */
void tccl_fail_here(tccl_group *group, uint64_t verdict, const char *cause);

/* Returns `status`. If that is TCCL_FAILED, this thread's last error fails the group on every rank.
 */
tccl_status tccl_spread_failure(tccl_group *group, tccl_status status);

/* Fails the group on every rank, for a cause that is not this rank's own. */
void tccl_fail_everywhere(tccl_group *group, const char *cause);

/* The same for a caller's thread, which collects the failure. Returns TCCL_FAILED. */
tccl_status tccl_fail_alike(tccl_group *group, const char *cause);

/* Turns an engine's report into the group's failure. False if there is a report still to turn. */
bool tccl_adopt_reports(tccl_group *group);

/* At the start of each call. A peer's absence that was caught before it does not excuse it. */
void tccl_note_call(tccl_group *group);

/* True once, if the failure has ended a call of this rank and the caller must be told of it. */
bool tccl_take_uncollected(tccl_group *group);

/* Those ranks will never answer. */
void tccl_mark_gone(tccl_group *group, uint32_t ranks);

/* For a caller's thread that waits on the host. Start it with only its group set. */
typedef struct tccl_host_wait {
  tccl_group *group;
  uint64_t began_ns, polled_ns, saw_failure_ns;
  uint32_t gone;
  bool interrupted;
} tccl_host_wait;

/* Asks the caller now and then whether to stop. An interrupt fails the group. */
void tccl_poll_interrupt(tccl_host_wait *wait);

/* Sleeps a little, longer as the wait goes on, and polls for an interrupt. */
void tccl_doze(tccl_host_wait *wait);

/* Whether the wait has gone on for a while since the group failed. The group's own kernels have
 * ended by then, unless they are queued behind other work, which may never end. */
bool tccl_outlasts_failure(tccl_host_wait *wait);

bool tccl_timed_out(const tccl_host_wait *wait);

/* Dozes after a poll that found `awaited` ranks missing during set-up, or ends the wait. */
tccl_status tccl_await_set_up(tccl_host_wait *wait, uint32_t awaited);

/* What a wait that has ended returns to its caller. */
tccl_status tccl_wait_status(const tccl_host_wait *wait);

#endif

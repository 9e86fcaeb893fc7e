#include "group/failure.h"

#include <stdio.h>

#include "base/clock.h"
#include "group/cuda/side.h"
#include "group/describe.h"

/* How long a peer's verdict waits for that peer's own words, which all ranks then share. */
#define WORDS_GRACE_NS (400 * TCCL_MS_NS)
#define INTERRUPT_PERIOD_NS (50 * TCCL_MS_NS)
#define KERNELS_GRACE_NS (500 * TCCL_MS_NS)

static _Atomic uint64_t absence_caught_ns; /* the last time, in any group */

static _Atomic uint64_t *atomic_word(uint64_t *word) { return (_Atomic uint64_t *)word; }

static void append_call(void *list, const char *description) {
  tccl_text *text = list;
  tccl_append(text, "%s%s", *text->chars ? "; " : "", description);
}

void tccl_fail_here(tccl_group *group, uint64_t verdict, const char *cause) {
  tccl_failure *failure = &group->failure;
  pthread_mutex_lock(&failure->lock);
  if (!failure->failed) {
    tccl_text calls = {""};
    tccl_group_history(group, &calls, append_call);
    tccl_append(&failure->message, "%s: %s", group->name, cause);
    if (*calls.chars) {
      tccl_append(&failure->message, "\nThe last calls of this rank (%u): %s", group->rank,
                  calls.chars);
    }
    failure->verdict = verdict;
    failure->failed_ns = tccl_now_ns();
    failure->failed = true;
    for (unsigned s = 0; s < TCCL_SIDE_COUNT; s++) {
      *atomic_word(&group->sides[s].mailbox->stop) = verdict;
    }
    tccl_log("%s", failure->message.chars);
  }
  pthread_mutex_unlock(&failure->lock);
}

/* The peers hear first, or this rank's caller could leave the group before they know why. */
static void spread(tccl_group *group, uint64_t verdict, const char *cause) {
  if (group->served && !group->failure.failed) {
    tccl_note note = {.kind = TCCL_NOTE_FAILED, .verdict = verdict};
    (void)snprintf(note.text, sizeof note.text, "%.1000s", cause);
    tccl_tell(group, tccl_peers_of(group), &note, -1);
  }
  tccl_fail_here(group, verdict, cause);
}

static void fail_as_rank(tccl_group *group, const char *deed, const char *detail) {
  tccl_text cause = {""};
  tccl_append(&cause, "rank %u %s%s", group->rank, deed, detail);
  /* An engine's unread report came first, and may be why this rank gives up. */
  (void)tccl_group_failure(group);
  spread(group, tccl_verdict(TCCL_HOST_FAILURE, group->rank, 0), cause.chars);
}

void tccl_group_abort(tccl_group *group) {
  if (tccl_is_inherited(group)) return;
  fail_as_rank(group, "aborted the group", "");
  group->failure.collected = true;
}

tccl_status tccl_spread_failure(tccl_group *group, tccl_status status) {
  if (status != TCCL_FAILED) return status;
  fail_as_rank(group, "failed: ", tccl_last_error());
  return tccl_group_check(group);
}

void tccl_fail_everywhere(tccl_group *group, const char *cause) {
  spread(group, tccl_verdict(TCCL_HOST_FAILURE, group->rank, 0), cause);
}

tccl_status tccl_fail_alike(tccl_group *group, const char *cause) {
  tccl_fail_everywhere(group, cause);
  return tccl_group_check(group);
}

static bool grace_is_over(tccl_failure *failure) {
  pthread_mutex_lock(&failure->lock);
  if (!failure->first_seen_ns) failure->first_seen_ns = tccl_now_ns();
  bool over = tccl_now_ns() - failure->first_seen_ns > WORDS_GRACE_NS;
  pthread_mutex_unlock(&failure->lock);
  return over;
}

bool tccl_adopt_reports(tccl_group *group) {
  for (unsigned s = 0; s < TCCL_SIDE_COUNT; s++) {
    const tccl_side *side = &group->sides[s];
    uint64_t verdict = *atomic_word(&side->mailbox->verdict);
    if (!verdict || group->failure.failed) continue;
    if (tccl_origin_of(verdict) != group->rank && !grace_is_over(&group->failure)) return false;
    tccl_text cause = {""};
    tccl_describe_verdict(side, verdict, &cause);
    spread(group, verdict, cause.chars);
  }
  return true;
}

const char *tccl_group_failure(tccl_group *group) {
  if (tccl_is_inherited(group)) return NULL;
  while (!tccl_adopt_reports(group)) tccl_sleep_ns(TCCL_MS_NS);
  return group->failure.failed ? group->failure.message.chars : NULL;
}

/* Whether a rank has died, stalled or given up. That fails every group that it is in. */
static bool is_absence(uint64_t verdict) {
  tccl_cause cause = tccl_cause_of(verdict);
  return cause == TCCL_GONE || cause == TCCL_TIMEOUT || cause == TCCL_HOST_FAILURE;
}

/* True the first time. */
static bool collect(tccl_group *group) {
  uint64_t verdict = group->failure.verdict;
  bool own_doing = verdict == tccl_verdict(TCCL_HOST_FAILURE, group->rank, 0) && !group->gone;
  if (atomic_exchange(&group->failure.collected, true)) return false;
  if (is_absence(verdict) && !own_doing) absence_caught_ns = tccl_now_ns();
  return true;
}

tccl_status tccl_group_check(tccl_group *group) {
  TCCL_TRY(tccl_require_own(group));
  const char *message = tccl_group_failure(group);
  if (!message) return TCCL_OK;
  collect(group);
  return tccl_error(TCCL_FAILED, "%s", message);
}

void tccl_note_call(tccl_group *group) {
  atomic_store_explicit(&group->failure.absence_caught_ns, absence_caught_ns, memory_order_relaxed);
}

bool tccl_take_uncollected(tccl_group *group) {
  tccl_failure *failure = &group->failure;
  uint64_t patience_ns = (uint64_t)group->options.exit_after_s * TCCL_SECOND_NS;
  if (!failure->failed || !patience_ns || !group->config.uncollected) return false;
  bool ended_call =
      failure->ended_host_call || *atomic_word(&group->sides[TCCL_CUDA_SIDE].mailbox->verdict);
  /* Replays pass no host code, so only the time can tell that one came after the catch. */
  uint64_t caught_ns = absence_caught_ns;
  bool called_since = failure->absence_caught_ns == caught_ns ||
                      (tccl_cuda_captured(group) && failure->failed_ns > caught_ns + patience_ns);
  return ended_call && (called_since || !is_absence(failure->verdict)) && collect(group);
}

void tccl_mark_gone(tccl_group *group, uint32_t ranks) {
  group->gone |= ranks;
  for (unsigned s = 0; s < TCCL_SIDE_COUNT; s++) {
    *atomic_word(&group->sides[s].mailbox->gone) |= ranks;
  }
}

void tccl_poll_interrupt(tccl_host_wait *wait) {
  const tccl_group_config *config = &wait->group->config;
  uint64_t now_ns = tccl_now_ns();
  if (!wait->began_ns) wait->began_ns = wait->polled_ns = now_ns;
  if (now_ns - wait->polled_ns < INTERRUPT_PERIOD_NS || wait->interrupted) return;
  wait->polled_ns = now_ns;
  wait->interrupted = config->interrupted && config->interrupted(config->context);
  if (!wait->interrupted) return;
  fail_as_rank(wait->group, "was interrupted", "");
  wait->group->failure.collected = true;
}

void tccl_doze(tccl_host_wait *wait) {
  tccl_poll_interrupt(wait);
  tccl_sleep_ns(tccl_min((tccl_now_ns() - wait->began_ns) / 8, 5 * TCCL_MS_NS));
}

bool tccl_outlasts_failure(tccl_host_wait *wait) {
  if (!wait->group->failure.failed) return false;
  if (!wait->saw_failure_ns) wait->saw_failure_ns = tccl_now_ns();
  return tccl_now_ns() - wait->saw_failure_ns > KERNELS_GRACE_NS;
}

bool tccl_timed_out(const tccl_host_wait *wait) {
  return wait->began_ns && tccl_now_ns() - wait->began_ns > wait->group->timeout_ns;
}

tccl_status tccl_await_set_up(tccl_host_wait *wait, uint32_t awaited) {
  tccl_group *group = wait->group;
  uint32_t gone = wait->gone & awaited; /* as of before the poll, which saw all that they sent */
  wait->gone = group->gone;
  if (gone || tccl_timed_out(wait)) {
    tccl_text cause = {"set-up: "};
    if (gone) {
      tccl_describe_gone(gone, &cause);
    } else {
      tccl_describe_timeout(group->timeout_ns, &cause);
      tccl_append_ranks(&cause, awaited);
    }
    return tccl_fail_alike(group, cause.chars);
  }
  tccl_doze(wait);
  return tccl_wait_status(wait);
}

tccl_status tccl_wait_status(const tccl_host_wait *wait) {
  tccl_status status = tccl_group_check(wait->group);
  return wait->interrupted ? TCCL_INTERRUPTED : status;
}

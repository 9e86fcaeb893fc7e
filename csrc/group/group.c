/* A group's life. */
#include "group/group.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "group/cuda/side.h"
#include "group/failure.h"
#include "group/host/post.h"
#include "group/host/queue.h"
#include "group/host/side.h"
#include "group/ledger.h"
#include "group/rendezvous.h"
#include "group/service.h"
#include "group/side.h"
#include "group/tunings.h"

#define MAX_TIMEOUT_MS (1LL << 42) /* over a century, and its nanoseconds fit */
#define MESSAGES_GRACE_NS (500 * TCCL_MS_NS)
#define SLOW_DESTROY_NS (5 * TCCL_SECOND_NS)

tccl_status tccl_group_set_timeout(tccl_group *group, int64_t timeout_ms) {
  if (timeout_ms <= 0) return tccl_error(TCCL_BAD_ARGUMENT, "timeout must be at least 1 ms");
  group->timeout_ns = tccl_min((uint64_t)timeout_ms, MAX_TIMEOUT_MS) * TCCL_MS_NS;
  return TCCL_OK;
}

static tccl_status check_config(const tccl_group_config *config) {
  if (config->ranks < 1 || config->rank < 0 || config->rank >= config->ranks) {
    return tccl_error(TCCL_BAD_ARGUMENT,
                      "rank is %d, but must be from 0 to below ranks, which is %d", config->rank,
                      config->ranks);
  }
  if (config->store.set && config->store.get) return TCCL_OK;
  return tccl_error(TCCL_BAD_ARGUMENT, "store must have both set and get");
}

/* Whole pages, since CUDA pins one. */
static tccl_mailbox *allocate_mailbox(void) {
  size_t page_bytes = (size_t)getpagesize();
  size_t bytes = tccl_round_up(sizeof(tccl_mailbox), page_bytes);
  void *mailbox = aligned_alloc(page_bytes, bytes);
  return mailbox ? memset(mailbox, 0, bytes) : NULL;
}

static tccl_status initialize(tccl_group *group, const tccl_group_config *config) {
  group->config = *config;
  (void)snprintf(group->name, sizeof group->name, "tccl group%s%s", config->name ? " " : "",
                 config->name ? config->name : "");
  group->rank = (unsigned)config->rank;
  group->ranks = (unsigned)config->ranks;
  tccl_prepare_for_forks();
  group->forks = tccl_forks;
  tccl_note_call(group);
  group->cuda_device = TCCL_HOST;
  pthread_mutex_init(&group->set_up_lock, NULL);
  pthread_mutex_init(&group->failure.lock, NULL);
  pthread_mutex_init(&group->history.lock, NULL);
  for (unsigned rank = 0; rank < TCCL_MAX_RANKS; rank++) {
    group->job_ranks[rank] =
        config->job_ranks && rank < group->ranks ? config->job_ranks[rank] : -1;
    group->workspace_descriptors[rank] = -1;
  }
  for (unsigned s = 0; s < TCCL_SIDE_COUNT; s++) {
    group->sides[s].group = group;
    group->sides[s].mailbox = allocate_mailbox();
    if (!group->sides[s].mailbox) return tccl_system_error("allocating a mailbox");
  }
  TCCL_TRY(tccl_queue_create(group));
  TCCL_TRY(tccl_post_office_create(group));
  return tccl_group_set_timeout(group, config->timeout_ms);
}

static void release(tccl_group *group, bool was_made, bool quiet) {
  tccl_queue_destroy(group);
  tccl_post_office_destroy(group);
  if (group->served) {
    (void)tccl_group_failure(group); /* which puts the last kernel's report into words */
    tccl_send_accounts(group, TCCL_NOTE_LEAVING);
    tccl_service_remove(group);
  }
  if (was_made && tccl_take_uncollected(group)) {
    group->config.uncollected(group->config.context, group->failure.message.chars);
  }
  tccl_cuda_close(group, quiet);
  tccl_host_close(group);
  tccl_tunings_free(group);
  free(group->sides[TCCL_HOST_SIDE].mailbox);
  free(group);
}

static tccl_status set_up(tccl_group *group, const tccl_group_config *config) {
  /* The peers hear of a bad option too, rather than wait for a rank that will not come. */
  tccl_status options = tccl_options_read(config->settings, config->setting_count, &group->options);
  tccl_text complaint = {""};
  tccl_append(&complaint, "%s", tccl_last_error());
  tccl_status status = tccl_rendezvous(group, options);
  if (options) return tccl_error(options, "%s", complaint.chars);
  return status || !group->served ? status : tccl_host_open(group);
}

tccl_status tccl_read_config(const tccl_group_config *config, tccl_group_config *known) {
  *known = (tccl_group_config){0};
  TCCL_REQUIRE(config->struct_bytes, "the config's struct_bytes is 0, but must be its sizeof");
  size_t bytes = tccl_min(config->struct_bytes, sizeof *known);
  memcpy(known, config, bytes);
  known->struct_bytes = sizeof *known;
  return tccl_require_unused("config", (const char *)config + bytes, config->struct_bytes - bytes);
}

tccl_status tccl_group_create(const tccl_group_config *config, tccl_group **group) {
  tccl_group_config known;
  *group = NULL;
  TCCL_TRY(tccl_read_config(config, &known));
  TCCL_TRY(check_config(&known));
  tccl_group *created = calloc(1, sizeof *created);
  if (!created) return tccl_system_error("allocating a group");
  tccl_status status = initialize(created, &known);
  if (!status) status = set_up(created, &known);
  if (status) {
    release(created, false, false);
  } else {
    *group = created;
  }
  return status;
}

/* A peer that has yet to map this rank's workspace could not receive what was sent to it. */
static uint32_t peers_still_connecting(const tccl_group *group) {
  return group->sent_to & tccl_peers_of(group) & ~group->connected & ~group->gone;
}

static bool collectives_idle(tccl_group *group) {
  return tccl_queue_idle(group) && tccl_cuda_idle(group, false);
}

bool tccl_group_busy(tccl_group *group) {
  if (tccl_is_inherited(group)) return false;
  return !tccl_queue_idle(group) || !tccl_post_office_idle(group) || !tccl_cuda_idle(group, true) ||
         tccl_cuda_captured(group);
}

typedef struct ending {
  tccl_host_wait wait;
  bool told_peers, told_user;
} ending;

/* A peer may be waiting for this rank in turn, and fails the group once it knows that it waits in
 * vain. So it is told only when the calls that can end have had their time. */
static void explain_delay(ending *end) {
  tccl_group *group = end->wait.group;
  uint64_t waited_ns = tccl_now_ns() - end->wait.began_ns;
  bool slow = waited_ns > SLOW_DESTROY_NS;
  if (!end->told_peers && (slow || (waited_ns > MESSAGES_GRACE_NS && collectives_idle(group)))) {
    tccl_send_accounts(group, TCCL_NOTE_CLOSING);
    end->told_peers = true;
  }
  if (!slow || end->told_user) return;
  tccl_log("%s: rank %u destroys it once its calls in flight have ended; abort ends them now",
           group->name, group->rank);
  end->told_user = true;
}

/* Returns whether the group's GPU memory can be freed without a wait. */
static bool await_calls(tccl_group *group) {
  ending end = {.wait = {.group = group}};
  tccl_post_office_await_all(group);
  while (!tccl_queue_idle(group) || !tccl_post_office_idle(group) ||
         !(tccl_cuda_idle(group, true) || tccl_outlasts_failure(&end.wait))) {
    tccl_doze(&end.wait);
    explain_delay(&end);
  }
  while (peers_still_connecting(group) &&
         !tccl_await_set_up(&end.wait, peers_still_connecting(group))) {
    explain_delay(&end);
  }
  end.wait.saw_failure_ns = 0;
  return tccl_cuda_settle(&end.wait);
}

void tccl_group_destroy(tccl_group *group) {
  if (!group || tccl_is_inherited(group)) return;
  bool quiet = await_calls(group);
  bool mapped_memory = group->cuda_device != TCCL_HOST || group->one_process;
  release(group, true, quiet);
  if (mapped_memory && quiet) tccl_memory_trim_if_idle();
}

tccl_status tccl_group_synchronize(tccl_group *group) {
  TCCL_TRY(tccl_require_own(group));
  tccl_host_wait wait = {.group = group};
  while (!tccl_queue_idle(group) ||
         !(tccl_cuda_idle(group, false) || tccl_outlasts_failure(&wait))) {
    tccl_doze(&wait);
  }
  return tccl_wait_status(&wait);
}

/* Settles, without asking any peer, what the rendezvous already showed. */
static tccl_status check_cuda_side(tccl_group *group) {
  tccl_side *side = &group->sides[TCCL_CUDA_SIDE];
  TCCL_TRY(tccl_require_own(group));
  if (!group->without_cuda && group->served) return tccl_group_check(group);
  pthread_mutex_lock(&group->set_up_lock);
  if (side->state == TCCL_SIDE_CLOSED) {
    tccl_text reason = {""};
    tccl_append(&reason, "rank %u has a tccl that was built without a CUDA toolkit",
                tccl_lowest_rank(group->without_cuda));
    tccl_side_hand_on(side, reason.chars);
  }
  pthread_mutex_unlock(&group->set_up_lock);
  return tccl_side_ready(side);
}

tccl_status tccl_group_open(tccl_group *group, int device, void *stream) {
  if (device == TCCL_HOST) return tccl_side_ready(&group->sides[TCCL_HOST_SIDE]);
  TCCL_TRY(check_cuda_side(group));
  return tccl_cuda_open(group, device, stream);
}

tccl_status tccl_group_connect(tccl_group *group, int peer, int device, void *stream) {
  if (device == TCCL_HOST) return tccl_side_ready(&group->sides[TCCL_HOST_SIDE]);
  TCCL_TRY(check_cuda_side(group));
  TCCL_TRY(tccl_check_peer(group, peer));
  return tccl_cuda_connect(group, (unsigned)peer, device, stream);
}

uint64_t tccl_group_id(const tccl_group *group) { return group->key; }

int tccl_group_device(const tccl_group *group) { return group->cuda_device; }

int64_t tccl_group_option(const tccl_group *group, const char *name) {
  int index = tccl_option_index(name);
  return index < 0 ? -1 : group->options.values[index];
}

static void ignore(void *context, const char *error) { (void)context, (void)error; }

tccl_status tccl_cuda_calls(tccl_group *group, const tccl_call *calls, size_t count, void *stream) {
  tccl_request request;
  for (size_t c = 0; count > 1 && c < count; c++)
    TCCL_TRY(tccl_make_request(group, &calls[c], &request));
  for (size_t c = 0; c < count; c++) TCCL_TRY(tccl_cuda_call(group, &calls[c], stream));
  return TCCL_OK;
}

tccl_status tccl_host_calls(tccl_group *group, const tccl_call *calls, size_t count,
                            const tccl_completion *completion) {
  tccl_request request;
  for (size_t c = 0; count > 1 && c < count; c++)
    TCCL_TRY(tccl_make_request(group, &calls[c], &request));
  if (!count && completion) completion->done(completion->context, NULL);
  for (size_t c = 0; c < count; c++) {
    TCCL_TRY(tccl_host_call(
        group, &calls[c],
        !completion || c + 1 == count ? completion : &(tccl_completion){NULL, ignore}));
  }
  return TCCL_OK;
}

#include "group/rendezvous.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "group/bulletin.h"
#include "group/failure.h"
#include "group/service.h"
#include "group/side.h"
#include "group/tunings.h"

/* Ranks can link only under one kernel, in one network namespace, and as one user. */
typedef struct host {
  char boot_id[40];
  uint64_t network, user;
  int64_t id;
} host;

typedef struct card {
  host host;
  tccl_endpoint endpoint;
  uint64_t has_cuda, host_only;
  uint64_t tunings_hash;
  tccl_options options;
} card;

static_assert(sizeof(card) <= TCCL_MAX_RECORD_BYTES, "a card can be posted");

static tccl_status identify_host(host *own) {
  int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
  if (file < 0) return tccl_system_error("opening the kernel's boot id");
  ssize_t bytes = read(file, own->boot_id, sizeof own->boot_id);
  close(file);
  struct stat network;
  if (bytes <= 0 || stat("/proc/self/ns/net", &network)) {
    return tccl_system_error("identifying the host");
  }
  own->network = network.st_ino;
  own->user = geteuid();
  return TCCL_OK;
}

static tccl_status fill_card(tccl_group *group, card *own) {
  own->host.id = group->options.host_id;
  own->has_cuda = tccl_has_cuda();
  own->options = group->options;
  own->host_only = group->config.host_only;
  TCCL_TRY(tccl_tunings_keep(group, &own->tunings_hash));
  TCCL_TRY(identify_host(&own->host));
  return tccl_service_start(&own->endpoint);
}

static bool same_host(const card *a, const card *b) {
  return !memcmp(&a->host, &b->host, sizeof a->host);
}

static void notice_deaths(tccl_group *group) {
  for (unsigned rank = 0; rank < group->ranks; rank++) {
    uint64_t process = group->links[rank].process;
    if (process ? !tccl_link_alive(process) : tccl_service_saw_die(group->job_ranks[rank])) {
      tccl_mark_gone(group, tccl_rank_bit(rank));
    }
  }
}

/* Linking as the cards come lets a death be seen while other ranks are still awaited. If that
 * fails, link_all meets the same error, and reports it. */
static void link_early(tccl_step *step, const unsigned *arrived) {
  const card *cards = step->records;
  tccl_group *group = step->group;
  if (!arrived) {
    notice_deaths(group);
  } else if (same_host(&cards[*arrived], &cards[group->rank])) {
    (void)tccl_link_connect(&cards[*arrived].endpoint, &group->links[*arrived]);
  }
}

static tccl_status link_all(tccl_group *group, const card *cards) {
  group->one_process = group->host_only = true;
  for (unsigned rank = 0; rank < group->ranks; rank++) {
    TCCL_TRY(tccl_link_connect(&cards[rank].endpoint, &group->links[rank]));
    group->host_only &= cards[rank].host_only != 0;
    group->one_process &= cards[rank].endpoint.process == cards[0].endpoint.process;
  }
  tccl_service_add(group);
  notice_deaths(group);
  return TCCL_OK;
}

static tccl_status hear_all(tccl_group *group) {
  tccl_host_wait wait = {.group = group};
  for (uint32_t silent = tccl_all_ranks(group->ranks);;) {
    TCCL_FOR_RANKS(rank, silent) {
      bool heard = false;
      TCCL_TRY(tccl_link_heard(group->links[rank].process, &heard));
      if (heard) silent &= ~tccl_rank_bit(rank);
    }
    if (!silent) return TCCL_OK;
    TCCL_TRY(tccl_await_set_up(&wait, silent));
  }
}

static tccl_status hand_on_all(tccl_group *group, const char *reason) {
  TCCL_TRY(tccl_side_hand_on(&group->sides[TCCL_HOST_SIDE], reason));
  return tccl_side_hand_on(&group->sides[TCCL_CUDA_SIDE], reason);
}

static tccl_status compare_options(tccl_group *group, const card *cards) {
  for (unsigned rank = 1; rank < group->ranks; rank++) {
    if (tccl_options_compare(&cards[0].options, &cards[rank].options, rank)) {
      return tccl_fail_alike(group, tccl_last_error());
    }
  }
  return TCCL_OK;
}

static void compare_tunings(tccl_group *group, const card *cards) {
  uint32_t apart = 0;
  for (unsigned rank = 1; rank < group->ranks; rank++) {
    if (cards[rank].tunings_hash != cards[0].tunings_hash) apart |= tccl_rank_bit(rank);
  }
  if (apart) tccl_tunings_disagree(group, apart);
}

tccl_status tccl_rendezvous(tccl_group *group, tccl_status own) {
  tccl_text reason = {""};
  if (group->ranks > TCCL_MAX_RANKS) {
    tccl_append(&reason, "it has %u ranks, and tccl serves at most %d", group->ranks,
                TCCL_MAX_RANKS);
    TCCL_TRY(tccl_post_first(&(tccl_step){.group = group, .name = "card"}, own));
    return own ? own : hand_on_all(group, reason.chars);
  }
  card cards[TCCL_MAX_RANKS] = {0};
  if (!own) own = fill_card(group, &cards[group->rank]);
  tccl_step step = {group, "card", sizeof *cards, cards, link_early};
  TCCL_TRY(tccl_post_first(&step, own));
  TCCL_TRY(tccl_collect(&step, tccl_all_ranks(group->ranks)));
  TCCL_TRY(compare_options(group, cards));
  for (unsigned rank = 0; rank < group->ranks; rank++) {
    if (!cards[rank].has_cuda) group->without_cuda |= tccl_rank_bit(rank);
    if (same_host(&cards[rank], &cards[0])) continue;
    tccl_append(&reason, "it spans hosts (ranks 0 and %u are on different ones)", rank);
    return hand_on_all(group, reason.chars);
  }
  compare_tunings(group, cards);

  /* After this step every rank is served, so notes reach it, and they carry any further error. */
  own = link_all(group, cards);
  TCCL_TRY(tccl_exchange_records(&(tccl_step){.group = group, .name = "linked"}, own));
  return tccl_spread_failure(group, hear_all(group));
}

#include "comm/rendezvous.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bootstrap/steps.h"

/* The same in every release, so that ranks of two can name each other's versions. */
#define FIRST_STEP "card"

/* Ranks can connect only under one kernel, in one network namespace, and as one user. */
typedef struct host {
  char boot_id[40];
  uint64_t network, user;
  int64_t id;
} host;

typedef struct info {
  host host;
  tccl_endpoint endpoint;
  uint64_t has_cuda;
  tccl_introduction introduction;
} info;

static_assert(sizeof(info) <= TCCL_MAX_RECORD_BYTES, "an info can be posted");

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

static tccl_status fill_info(const tccl_introduction *introduction, info *own) {
  own->host.id = introduction->options.host_id;
  own->has_cuda = tccl_has_cuda();
  own->introduction = *introduction;
  TCCL_TRY(identify_host(&own->host));
  return tccl_watchdog_start(&own->endpoint);
}

static bool same_host(const info *a, const info *b) {
  return !memcmp(&a->host, &b->host, sizeof a->host);
}

/* Connecting as the infos come lets a death be seen while other ranks are still awaited. If that
 * fails, connect_all meets the same error, and reports it. */
static void connect_early(tccl_step *step, const unsigned *arrived) {
  const info *infos = step->records;
  if (!arrived) {
    tccl_notice_deaths(step->context);
  } else if (same_host(&infos[*arrived], &infos[step->bootstrap->rank])) {
    (void)tccl_control_connect(&infos[*arrived].endpoint, &step->bootstrap->processes[*arrived]);
  }
}

static tccl_status connect_all(tccl_watched *group, const info *infos) {
  tccl_bootstrap *bootstrap = group->failure->bootstrap;
  bootstrap->one_process = true;
  for (unsigned rank = 0; rank < bootstrap->ranks; rank++) {
    TCCL_TRY(tccl_control_connect(&infos[rank].endpoint, &bootstrap->processes[rank]));
    bootstrap->one_process &= infos[rank].endpoint.process == infos[0].endpoint.process;
  }
  tccl_watchdog_add(group);
  tccl_notice_deaths(group);
  return TCCL_OK;
}

static tccl_status hear_all(const tccl_bootstrap *bootstrap) {
  tccl_host_wait wait = {.bootstrap = bootstrap};
  for (uint32_t silent = tccl_all_ranks(bootstrap->ranks);;) {
    TCCL_FOR_RANKS(rank, silent) {
      bool heard = false;
      TCCL_TRY(tccl_control_heard(bootstrap->processes[rank].id, &heard));
      if (heard) silent &= ~tccl_rank_bit(rank);
    }
    if (!silent) return TCCL_OK;
    TCCL_TRY(tccl_await_set_up(&wait, silent, 0));
  }
}

static tccl_status compare(const info *infos, unsigned ranks, tccl_comparison *comparison) {
  const tccl_introduction *first = &infos[0].introduction;
  comparison->host_only = true;
  comparison->operator_ctas = TCCL_MAX_CTAS;
  for (unsigned rank = 0; rank < ranks; rank++) {
    const tccl_introduction *other = &infos[rank].introduction;
    TCCL_TRY(tccl_options_compare(&first->options, &other->options, rank));
    if (other->tunings_hash != first->tunings_hash) comparison->tuned_apart |= tccl_rank_bit(rank);
    if (!infos[rank].has_cuda) comparison->without_cuda |= tccl_rank_bit(rank);
    comparison->operator_ctas =
        (unsigned)tccl_min(comparison->operator_ctas, (uint64_t)other->options.operator_ctas);
    comparison->host_only &= other->host_only != 0;
  }
  for (unsigned rank = 1; rank < ranks; rank++) {
    if (same_host(&infos[rank], &infos[0])) continue;
    return tccl_error(TCCL_HANDED_ON, "it spans hosts (ranks 0 and %u are on different ones)",
                      rank);
  }
  return TCCL_OK;
}

tccl_status tccl_rendezvous(tccl_watched *group, const tccl_introduction *introduction,
                            tccl_status own, tccl_comparison *comparison) {
  tccl_bootstrap *bootstrap = group->failure->bootstrap;
  if (bootstrap->ranks > TCCL_MAX_RANKS) {
    TCCL_TRY(tccl_post_first(&(tccl_step){bootstrap, FIRST_STEP}, own));
    TCCL_TRY(own);
    return tccl_error(TCCL_HANDED_ON, "it has %u ranks, and tccl serves at most %d",
                      bootstrap->ranks, TCCL_MAX_RANKS);
  }
  info infos[TCCL_MAX_RANKS] = {0};
  if (!own) own = fill_info(introduction, &infos[bootstrap->rank]);
  tccl_step step = {bootstrap, FIRST_STEP, sizeof *infos, infos, connect_early, group};
  TCCL_TRY(tccl_post_first(&step, own));
  TCCL_TRY(tccl_collect(&step, tccl_all_ranks(bootstrap->ranks)));
  TCCL_TRY(compare(infos, bootstrap->ranks, comparison));

  /* After this step every rank is watched, so control messages carry any further error. */
  TCCL_TRY(tccl_exchange_records(&(tccl_step){bootstrap, "connected"}, connect_all(group, infos)));
  return hear_all(bootstrap);
}

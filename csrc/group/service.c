#include "group/service.h"

#include <errno.h>
#include <signal.h>

#include "base/clock.h"
#include "group/failure.h"
#include "group/ledger.h"
#include "group/mapper.h"
#include "group/sockets.h"
#include "group/tombstones.h"

enum { WATCH_PERIOD_MS = 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, tccl_group) groups;
static bool watching;
unsigned tccl_forks;

#define FOR_GROUPS(name) \
  for (tccl_group * (name) = LIST_FIRST(&groups); (name); (name) = LIST_NEXT(name, link))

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

static tccl_group *find_locked(const tccl_note *note) {
  FOR_GROUPS(group) {
    if (group->key == note->group && group->rank == note->to_rank) return group;
  }
  return NULL;
}

tccl_group *tccl_service_find(const tccl_note *note) {
  pthread_mutex_lock(&lock);
  tccl_group *group = find_locked(note);
  pthread_mutex_unlock(&lock);
  return group;
}

static void take_note(tccl_group *group, const tccl_note *note, int *descriptor) {
  uint32_t sender = tccl_rank_bit(note->from_rank);
  if (note->kind == TCCL_NOTE_WORKSPACE) {
    *descriptor = atomic_exchange(&group->workspace_descriptors[note->from_rank], *descriptor);
    group->workspaces_sent |= sender;
  } else if (note->kind == TCCL_NOTE_CONNECTED) {
    group->connected |= sender;
  } else if (note->kind == TCCL_NOTE_FAILED) {
    tccl_fail_here(group, note->verdict, note->text);
  } else if (note->kind == TCCL_NOTE_CLOSING) {
    tccl_take_accounts(group, note);
  } else if (note->kind == TCCL_NOTE_LEAVING) {
    tccl_take_accounts(group, note);
    tccl_mark_gone(group, sender);
  }
}

static void on_note(tccl_link from, const tccl_note *note, int descriptor) {
  if (note->kind >= TCCL_NOTE_SHARE) {
    tccl_mapper_post(from, note, descriptor);
    return;
  }
  pthread_mutex_lock(&lock);
  tccl_group *group = find_locked(note);
  if (group) take_note(group, note, &descriptor);
  pthread_mutex_unlock(&lock);
  tccl_close(&descriptor);
}

static uint32_t ranks_in(const tccl_group *group, uint64_t process) {
  uint32_t ranks = 0;
  for (unsigned rank = 0; rank < group->ranks; rank++) {
    if (group->links[rank].process == process) ranks |= tccl_rank_bit(rank);
  }
  return ranks;
}

static void on_death(tccl_link link) {
  pthread_mutex_lock(&lock);
  FOR_GROUPS(group) tccl_mark_gone(group, ranks_in(group, link.process));
  pthread_mutex_unlock(&lock);
  tccl_mapper_bury(link);
}

static void watch(tccl_group *group) {
  tccl_failure *failure = &group->failure;
  uint64_t patience_ns = (uint64_t)group->options.exit_after_s * TCCL_SECOND_NS;
  if (tccl_adopt_reports(group)) tccl_fail_if_unmet(group);
  if (!failure->failed || tccl_now_ns() - failure->failed_ns < patience_ns) return;
  if (!tccl_take_uncollected(group)) return;
  group->config.uncollected(group->config.context, failure->message.chars);
}

static void *serve(void *unused) {
  const tccl_link_handlers handlers = {on_note, on_death};
  for (;;) {
    tccl_links_serve(&handlers, WATCH_PERIOD_MS);
    pthread_mutex_lock(&lock);
    FOR_GROUPS(group) watch(group);
    pthread_mutex_unlock(&lock);
    tccl_tombstones_watch();
  }
  return unused;
}

/* A child has none of the threads, and must not speak for its parent. */
static void forget_in_child(void) {
  tccl_links_disown();
  tccl_mapper_disown();
  tccl_tombstones_disown();
  tccl_forks++;
  pthread_mutex_init(&lock, NULL);
  LIST_INIT(&groups);
  watching = false;
}

static void register_fork_handlers(void) {
  pthread_atfork(tccl_links_lock, tccl_links_unlock, forget_in_child);
}

void tccl_prepare_for_forks(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, register_fork_handlers);
}

static tccl_status start_locked(tccl_endpoint *own) {
  TCCL_TRY(tccl_links_listen(own));
  TCCL_TRY(tccl_mapper_start());
  if (watching) return TCCL_OK;
  pthread_t thread = 0;
  TCCL_TRY(tccl_start_thread(&thread, "tccl-watchdog", serve, NULL));
  pthread_detach(thread);
  watching = true;
  return TCCL_OK;
}

tccl_status tccl_service_start(tccl_endpoint *own) {
  pthread_mutex_lock(&lock);
  tccl_status status = start_locked(own);
  pthread_mutex_unlock(&lock);
  return status;
}

void tccl_service_add(tccl_group *group) {
  pthread_mutex_lock(&lock);
  group->served = true;
  LIST_INSERT_HEAD(&groups, group, link);
  pthread_mutex_unlock(&lock);
}

void tccl_service_remove(tccl_group *group) {
  pthread_mutex_lock(&lock);
  LIST_REMOVE(group, link);
  group->served = false;
  pthread_mutex_unlock(&lock);
  for (unsigned rank = 0; rank < group->ranks; rank++) {
    tccl_mapper_post(group->links[rank], &(tccl_note){.kind = TCCL_NOTE_PARTING}, -1);
  }
  tccl_mapper_settle();
}

bool tccl_service_knows(uint64_t process) {
  bool known = false;
  pthread_mutex_lock(&lock);
  FOR_GROUPS(group) known |= ranks_in(group, process) != 0;
  pthread_mutex_unlock(&lock);
  return known;
}

bool tccl_service_saw_die(int64_t job_rank) {
  bool dead = false;
  pthread_mutex_lock(&lock);
  FOR_GROUPS(group) {
    TCCL_FOR_RANKS(rank, group->gone) {
      dead |= job_rank >= 0 && group->job_ranks[rank] == job_rank &&
              !tccl_link_alive(group->links[rank].process);
    }
  }
  pthread_mutex_unlock(&lock);
  return dead;
}

tccl_status tccl_check(void) {
  for (;;) {
    bool settled = true;
    tccl_status status = TCCL_OK;
    pthread_mutex_lock(&lock);
    FOR_GROUPS(group) {
      settled &= tccl_adopt_reports(group);
      if (group->failure.failed) status = tccl_group_check(group);
    }
    pthread_mutex_unlock(&lock);
    if (status || settled) return status ? status : tccl_tombstones_check();
    tccl_sleep_ns(TCCL_MS_NS);
  }
}

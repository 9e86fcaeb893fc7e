/* A group, as the files of this folder share it. */
#ifndef TCCL_GROUP_GROUP_H
#define TCCL_GROUP_GROUP_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/text.h"
#include "group/links.h"
#include "group/options.h"
#include "memory/driver.h"
#include "plan/tuning.h"

enum { TCCL_HOST_SIDE, TCCL_CUDA_SIDE, TCCL_SIDE_COUNT };

typedef enum tccl_side_state {
  TCCL_SIDE_CLOSED,
  TCCL_SIDE_OPEN,
  TCCL_SIDE_SUSPENDED,
  TCCL_SIDE_HANDED_ON,
} tccl_side_state;

/* What a rank has posted on one side, outside graphs. See ledger.h. */
typedef struct tccl_ledger {
  _Atomic uint64_t collectives, barriers, from_anyone;
  _Atomic uint64_t messages[2][TCCL_MAX_RANKS]; /* by direction (1 to send) and peer */
  _Atomic bool captured_messages;               /* ever */
  tccl_account final[TCCL_MAX_RANKS];           /* of the closing ranks; the watchdog's */
} tccl_ledger;

/* What the host side and the CUDA side have in common. */
typedef struct tccl_side {
  tccl_group *group;
  _Atomic int state;
  tccl_text handed_on; /* why; written before the state says so */

  /* Set when the side gets its memory. */
  const tccl_driver *driver;
  int device;
  tccl_site site;
  tccl_budget budget;
  char *workspaces[TCCL_MAX_RANKS];
  tccl_mailbox *mailbox; /* the host's address of it; it exists as long as the group */
  struct tccl_sharer *sharer;
  tccl_ledger ledger;

  /* Set before the state says that it is open. */
  tccl_policy policy;
  char hardware[96];
  int fewest_sms;
  const char *tuning_source;
  tccl_text tuning_refusal;

  /* For one call at a time. */
  struct tccl_schedules *schedules;
  uint32_t eager_calls;
} tccl_side;

typedef struct tccl_failure {
  pthread_mutex_t lock;
  _Atomic bool failed, collected;
  _Atomic bool ended_host_call;       /* or a message that was awaited */
  _Atomic uint64_t absence_caught_ns; /* by the process, as of the group's last call */
  tccl_text message;                  /* written before `failed` says so */
  uint64_t verdict, failed_ns;        /* likewise */
  uint64_t first_seen_ns;             /* of an engine's report that is not yet in words */
} tccl_failure;

/* A call or a message, as far as it can be put into words. */
typedef struct tccl_record {
  int device;
  bool is_message;
  union {
    tccl_signature signature;
    tccl_message message;
  };
} tccl_record;

enum { TCCL_HISTORY_LENGTH = 8 };

typedef struct tccl_history {
  pthread_mutex_t lock;
  uint64_t count;
  tccl_record records[TCCL_HISTORY_LENGTH];
} tccl_history;

struct tccl_group {
  tccl_group_config config; /* its name, settings and job ranks are for set-up alone */
  char name[96];            /* "tccl group 3" */
  unsigned rank, ranks;
  bool local;     /* whether it is a rank of a tccl_local_group; set before the CUDA side opens */
  unsigned forks; /* as tccl_forks stood when it was made */
  tccl_options options;
  _Atomic uint64_t timeout_ns;
  _Atomic uint64_t pinned; /* a packed tccl_configuration, or 0 */

  /* Set by the rendezvous. */
  uint64_t key; /* the same on all ranks, and on no other group; 0 until rank 0 has told it */
  tccl_link links[TCCL_MAX_RANKS];
  int64_t job_ranks[TCCL_MAX_RANKS]; /* -1 if unknown */
  bool one_process, host_only;
  struct tccl_kept_tuning *tunings;
  uint32_t tuned_apart;  /* the ranks whose tunings are not rank 0's */
  uint32_t without_cuda; /* the ranks whose build has no Hopper engine */

  /* What notes have said, by rank. */
  _Atomic uint32_t gone, connected, workspaces_sent;
  _Atomic int workspace_descriptors[TCCL_MAX_RANKS];
  uint32_t closing; /* or gone after a destroy; the watchdog's */

  tccl_side sides[TCCL_SIDE_COUNT];
  struct tccl_host_queue *queue, *barriers;
  struct tccl_post_office *post;
  pthread_mutex_t set_up_lock; /* of the CUDA side */
  struct tccl_cuda *cuda;      /* these two are set once that side has its memory */
  _Atomic int cuda_device;
  _Atomic uint32_t sent_to; /* the ranks that were sent a message on that side */

  tccl_failure failure;
  tccl_history history;
  _Atomic bool served; /* whether the service threads know it */
  LIST_ENTRY(tccl_group) link;
};

/* How many forks lie between this process and the first that made a group. */
extern unsigned tccl_forks;

/* A forked child has none of the group's threads, and must not speak for its parent. */
static inline bool tccl_is_inherited(const tccl_group *group) { return group->forks != tccl_forks; }

static inline tccl_status tccl_require_own(const tccl_group *group) {
  TCCL_REQUIRE(!tccl_is_inherited(group), "%s belongs to the process that this one was forked from",
               group->name);
  return TCCL_OK;
}

/* A caller's config, which may be of another version, as this version has it. */
tccl_status tccl_read_config(const tccl_group_config *config, tccl_group_config *known);

/* None in a group that is too large to be served. */
static inline uint32_t tccl_peers_of(const tccl_group *group) {
  if (group->ranks > TCCL_MAX_RANKS) return 0;
  return tccl_all_ranks(group->ranks) & ~tccl_rank_bit(group->rank);
}

static inline unsigned tccl_side_index(const tccl_side *side) {
  return (unsigned)(side - side->group->sides);
}

/* Sends the note, as from this group and rank, to each of `ranks`. */
static inline void tccl_tell(const tccl_group *group, uint32_t ranks, tccl_note *note,
                             int descriptor) {
  note->group = group->key;
  note->from_rank = group->rank;
  TCCL_FOR_RANKS(rank, ranks) {
    note->to_rank = rank;
    tccl_link_send(group->links[rank].process, note, descriptor);
  }
}

#endif

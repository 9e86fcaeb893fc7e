/* An engine runs one rank's calls on one kind of memory. Those of cpu/ and cuda/ share the fields
 * and functions here, and differ in their operations. An engine fails nothing itself: it returns an
 * error, or its kernels leave one in the mailbox. */
#pragma once

#include <sys/queue.h>

#include "engine/history.h"
#include "engine/op_counts.h"
#include "memory/sharing.h"
#include "plan/lists.h"
#include "plan/tuning.h"

typedef enum tccl_engine_kind {
  TCCL_CPU_ENGINE,
  TCCL_CUDA_ENGINE,
  TCCL_ENGINE_COUNT
} tccl_engine_kind;
typedef enum tccl_gate { TCCL_GATE_AUTO, TCCL_GATE_ALWAYS, TCCL_GATE_NEVER } tccl_gate;

/* A caller's arguments, checked and copied. */
typedef struct tccl_request {
  tccl_shape shape;
  tccl_launch launch; /* as far as the call alone decides it */
  tccl_blocks blocks;
  tccl_extras extras;
  uint64_t buffer_bytes[2];
  tccl_list lists[2];
} tccl_request;

/* How work is ordered: on CUDA by the stream, and on the host by the rest, which may be NULL. */
typedef struct tccl_ordering {
  void *stream;
  const tccl_completion *completion;
  const tccl_condition *first;
} tccl_ordering;

typedef struct tccl_engine tccl_engine;

typedef struct tccl_engine_ops {
  /* With all ranks, or with one peer for messages. TCCL_HANDED_ON says why it cannot serve. */
  tccl_status (*open)(tccl_engine *engine, int device, void *stream);
  tccl_status (*connect)(tccl_engine *engine, unsigned peer, int device, void *stream);
  /* For set-up: runs a call that is complete, and waits for its end. */
  tccl_status (*run_now)(tccl_engine *engine, const tccl_request *request,
                         const tccl_schedule *schedule);

  tccl_status (*run)(tccl_engine *engine, tccl_request *requests, size_t count, tccl_ordering how);
  tccl_status (*exchange)(tccl_engine *engine, const tccl_message *messages, size_t count,
                          tccl_ordering how);
  /* The CPU engine's alone; see tccl_host_barrier. */
  tccl_status (*barrier)(tccl_engine *engine, tccl_ordering how);
  /* Whether the collectives so far have ended, and if asked, the messages too. */
  bool (*idle)(tccl_engine *engine, bool with_messages);

  /* CUDA's alone. The first waits for all work on the device, and is false if it gave up. */
  bool (*await_device)(tccl_engine *engine, tccl_host_wait *wait);
  tccl_status (*is_capturing)(tccl_engine *engine, void *stream, bool *capturing);
  tccl_status (*suspend)(tccl_engine *engine);
  tccl_status (*resume)(tccl_engine *engine);

  /* Stops an engine, and returns whether `free` must be left for a trim, since it would wait for
   * the device. `idle` says that its kernels have ended. */
  bool (*close)(tccl_engine *engine, bool idle);
  void (*free)(tccl_engine *engine);
} tccl_engine_ops;

typedef struct tccl_engine_config {
  tccl_bootstrap *bootstrap;
  tccl_history *history;
  tccl_budget budget;
  unsigned alone_ctas; /* for a TCCL_CALL_ALONE in place of the budget's, unless it is 0 */
  tccl_policy policy;
  tccl_gate gate;
  uint64_t share_limit_bytes;
  uint64_t start_epoch;
  uint64_t exit_after_ns; /* for the replay of a graph that outlives the engine */
  void (*uncollected_replay)(const char *message);
} tccl_engine_config;

struct tccl_engine {
  const tccl_engine_ops *ops;
  tccl_engine_config config;
  tccl_mailbox *mailbox; /* the host's address of it */
  _Atomic bool attached; /* to a device. Until then, only `open` and `connect` may be called */

  tccl_memory memory;
  tccl_dev_comm comm;
  char *workspaces[TCCL_MAX_RANKS];
  _Atomic uint32_t mapped; /* the ranks whose workspaces are */
  tccl_sharer *sharer;

  /* Set by `open`, the same on all ranks. */
  char hardware[96];
  int fewest_sms;
  tccl_gpu_rates rates;

  tccl_op_counts counts;
  _Atomic uint64_t pinned;      /* a packed tccl_configuration, or 0 */
  _Atomic bool captured;        /* by a graph, ever */
  _Atomic bool lost_work;       /* a call of the caller's, or a message that counts, has failed */
  _Atomic bool messages_needed; /* every message counts as waited for */
  _Atomic uint32_t sent_to;
  /* From the watchdog: the peers whose TCCL_CONTROL_WORKSPACE has come, and what that brought. */
  _Atomic uint32_t heard;
  _Atomic int descriptors[TCCL_MAX_RANKS];
  _Atomic uint32_t mapped_by; /* likewise, by TCCL_CONTROL_CONNECTED */

  /* For one call at a time. */
  struct tccl_schedules *schedules;
  uint32_t eager_calls;
  LIST_ENTRY(tccl_engine) link; /* for trim.c */
};

/* Neither touches a device, or waits. In a build without CUDA, the second's has no operations. */
tccl_status tccl_cpu_engine_create(const tccl_engine_config *config, tccl_engine **engine);
tccl_status tccl_cuda_engine_create(const tccl_engine_config *config, tccl_engine **engine);

static inline bool tccl_engine_idle(tccl_engine *engine, bool with_messages) {
  return !engine->attached || engine->ops->idle(engine, with_messages);
}

/* TCCL_HOST until it is attached to a GPU. */
static inline int tccl_engine_device(const tccl_engine *engine) {
  return engine->attached ? engine->memory.device : TCCL_HOST;
}

/* Of the calls that have ended; all zeros for an engine that has not started. */
tccl_status tccl_engine_counters(const tccl_engine *engine, tccl_counters *counters);

/* Completes the launch but for its place, gate and locations. */
void tccl_engine_complete(const tccl_engine *engine, const tccl_schedule *schedule,
                          tccl_launch *launch);

/* The rest is for the implementations. */

/* Allocates `bytes` of zeros, which begin with the engine. */
tccl_status tccl_engine_create(tccl_engine_kind kind, const tccl_engine_ops *ops, size_t bytes,
                               const tccl_engine_config *config, tccl_engine **engine);

/* Gives the engine its kind of memory and its layout, with channels of that size. */
tccl_status tccl_engine_configure(tccl_engine *engine, const tccl_driver *driver, int device,
                                  uint32_t channel_bytes);

/* For a state and a segment table that are all zeros. */
tccl_status tccl_engine_start(tccl_engine *engine);

/* Tells the device where the rank's workspace is. */
tccl_status tccl_engine_add_workspace(tccl_engine *engine, unsigned rank);

/* Completes all of a caller's launch but its gate, and records the call. `place` is 0 for the next
 * eager call. The schedule lasts until the next. */
const tccl_schedule *tccl_engine_prepare(tccl_engine *engine, tccl_request *request,
                                         uint32_t place);

/* With the timeout as it is now. */
tccl_dev_comm tccl_engine_comm(const tccl_engine *engine);

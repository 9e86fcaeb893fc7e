/* The CPU engine's operations. Its workspaces are memfd memory, passed by descriptor. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "bootstrap/sockets.h"
#include "engine/cpu/messages.h"
#include "engine/cpu/queue.h"
#include "engine/cpu/run.h"
#include "memory/host.h"

/* A shorter window or piece is still in the cache when the peer reads it. */
enum { WINDOW_BYTES = 256 << 10 };

typedef struct cpu_engine {
  tccl_engine base;
  tccl_queue calls, barriers;
  tccl_message_queue messages;
} cpu_engine;

static cpu_engine *cpu_of(tccl_engine *engine) { return (cpu_engine *)engine; }

static tccl_status map_workspace(tccl_engine *engine, unsigned rank, int descriptor) {
  TCCL_TRY(tccl_host_map(descriptor, &engine->workspaces[rank]));
  return tccl_engine_add_workspace(engine, rank);
}

static tccl_status share_workspaces(tccl_engine *engine) {
  const tccl_bootstrap *bootstrap = engine->config.bootstrap;
  uint32_t peers = tccl_peers_of(bootstrap);
  int descriptor = -1;
  tccl_status status = tccl_host_create(engine->comm.layout.bytes, &descriptor);
  if (!status) status = map_workspace(engine, bootstrap->rank, descriptor);
  tccl_control_message offer = {.kind = TCCL_CONTROL_WORKSPACE, .engine = TCCL_CPU_ENGINE};
  if (!status) tccl_tell(bootstrap, peers, &offer, descriptor);
  tccl_close(&descriptor);
  tccl_host_wait wait = {.bootstrap = bootstrap};
  for (uint32_t awaited = peers & ~engine->heard; !status && awaited; awaited &= ~engine->heard) {
    status = tccl_await_set_up(&wait, awaited, 0);
  }
  TCCL_FOR_RANKS(rank, peers) {
    TCCL_TRY(status);
    descriptor = atomic_exchange(&engine->descriptors[rank], -1);
    if (descriptor < 0) {
      return tccl_error(TCCL_FAILED, "receiving the workspace of rank %u: Too many open files",
                        rank);
    }
    status = map_workspace(engine, rank, descriptor);
    tccl_close(&descriptor);
  }
  return status;
}

static tccl_status open_engine(tccl_engine *engine, int device, void *stream) {
  (void)stream;
  tccl_dev_comm *comm = &engine->comm;
  TCCL_TRY(
      tccl_engine_configure(engine, &tccl_host_driver, device, TCCL_CHANNEL_SLOTS * WINDOW_BYTES));
  comm->mailbox = engine->mailbox;
  comm->segments = calloc(1, sizeof *comm->segments);
  comm->state = aligned_alloc(alignof(tccl_state), sizeof *comm->state);
  if (!comm->segments || !comm->state) return tccl_system_error("allocating the state");
  memset(comm->state, 0, sizeof *comm->state);
  TCCL_TRY(tccl_engine_start(engine));
  return share_workspaces(engine);
}

static void poll_interrupt(void *wait) { tccl_poll_interrupt(wait); }

/* Lets the protocol's waits on this thread be interrupted, until this is called with NULL. */
static void poll_after_sleep(tccl_host_wait *wait) {
  tccl_after_sleep = (tccl_sleep_hook){wait ? poll_interrupt : NULL, wait};
}

/* `wait` is NULL unless the call is blocking. */
static bool run_here(const tccl_request *request, const tccl_schedule *schedule,
                     tccl_host_wait *wait) {
  poll_after_sleep(wait);
  bool succeeded = (wait ? tccl_cpu_try : tccl_cpu_run)(&request->launch, &request->blocks,
                                                        &request->extras, schedule);
  poll_after_sleep(NULL);
  return succeeded;
}

static tccl_status run_now(tccl_engine *engine, const tccl_request *request,
                           const tccl_schedule *schedule) {
  tccl_host_wait wait = {.bootstrap = engine->config.bootstrap};
  return run_here(request, schedule, &wait) && !wait.interrupted ? TCCL_OK
                                                                 : tccl_wait_status(&wait);
}

/* False if the group has failed. */
static bool rest(const tccl_engine *engine, tccl_host_wait *wait) {
  wait ? tccl_wait_a_little(wait) : tccl_sleep_ns(TCCL_MS_NS / 10);
  return !tccl_owners_failure(engine->config.bootstrap);
}

/* Likewise. */
static bool await_condition(const tccl_engine *engine, tccl_condition first, tccl_host_wait *wait) {
  while (first.holds && !first.holds(first.context) && rest(engine, wait)) {
  }
  return !tccl_owners_failure(engine->config.bootstrap);
}

static bool run_call(tccl_engine *engine, tccl_job *job, tccl_host_wait *wait) {
  tccl_request *request = &job->request;
  if (!await_condition(engine, job->first, wait)) {
    if (!wait || request->extras.pace.window_bytes) {
      tccl_cpu_poison(&request->launch, &request->extras);
    }
    return false;
  }
  request->launch.gated = engine->config.gate == TCCL_GATE_ALWAYS;
  return run_here(request, tccl_engine_prepare(engine, request, 0), wait);
}

/* The calls that all ranks have made will end by themselves, so waiting for them is safe. */
static bool run_barrier(tccl_engine *engine, tccl_job *job, tccl_host_wait *wait) {
  const cpu_engine *cpu = cpu_of(engine);
  if (!await_condition(engine, job->first, wait)) return false;
  tccl_remember(engine->config.history, (tccl_record){TCCL_HOST, .signature = {TCCL_BARRIER}});
  tccl_dev_comm comm = tccl_engine_comm(engine);
  poll_after_sleep(wait);
  bool passed = tccl_cpu_barrier(&comm, cpu->barriers.ended + 1, &job->calls_before);
  poll_after_sleep(NULL);
  while (passed && cpu->calls.ended < job->calls_before) passed = rest(engine, wait);
  return passed;
}

/* One allocation, which holds the parts too, if there are any. */
static tccl_job *copy_job(const tccl_job *job, const tccl_parts *parts) {
  tccl_job *copy = malloc(sizeof *copy + (parts ? sizeof *parts : 0));
  if (copy) *copy = *job;
  if (copy && parts) copy->request.extras.parts = memcpy(copy + 1, parts, sizeof *parts);
  return copy;
}

/* Submits `job` once for each request, or as it is if `requests` is NULL. */
static tccl_status submit(tccl_queue *queue, tccl_job *job, const tccl_request *requests,
                          size_t count, tccl_ordering how) {
  struct tccl_jobs jobs = STAILQ_HEAD_INITIALIZER(jobs);
  bool blocking = !how.completion || !how.completion->done;
  tccl_status status = TCCL_OK;
  job->first = how.first ? *how.first : (tccl_condition){NULL, NULL};
  for (size_t r = 0; !status && r < count; r++) {
    if (requests) job->request = requests[r];
    tccl_job *copy = blocking ? NULL : copy_job(job, requests ? requests[r].extras.parts : NULL);
    if (copy) {
      STAILQ_INSERT_TAIL(&jobs, copy, link);
    } else {
      status = blocking ? tccl_queue_run(queue, job) : tccl_system_error("queueing a call");
    }
  }
  if (!blocking && !status) status = tccl_queue_add(queue, &jobs, *how.completion);
  for (tccl_job *left = NULL; (left = STAILQ_FIRST(&jobs)); free(left)) {
    STAILQ_REMOVE_HEAD(&jobs, link);
  }
  return status;
}

static tccl_status run(tccl_engine *engine, tccl_request *requests, size_t count,
                       tccl_ordering how) {
  engine->counts.collectives += count;
  return submit(&cpu_of(engine)->calls, &(tccl_job){run_call}, requests, count, how);
}

static tccl_status barrier(tccl_engine *engine, tccl_ordering how) {
  tccl_job job = {run_barrier, .calls_before = engine->counts.collectives};
  engine->counts.barriers++;
  (void)tccl_queue_idle(&cpu_of(engine)->calls); /* in case this is a call's completion */
  return submit(&cpu_of(engine)->barriers, &job, NULL, 1, how);
}

static tccl_status exchange(tccl_engine *engine, const tccl_message *messages, size_t count,
                            tccl_ordering how) {
  return tccl_messages_post(&cpu_of(engine)->messages, messages, count, *how.completion);
}

static bool idle(tccl_engine *engine, bool with_messages) {
  cpu_engine *cpu = cpu_of(engine);
  return tccl_queue_idle(&cpu->calls) && tccl_queue_idle(&cpu->barriers) &&
         !(with_messages && cpu->messages.open_batches);
}

static bool close_engine(tccl_engine *engine, bool is_idle) {
  (void)is_idle;
  tccl_worker_join(&cpu_of(engine)->barriers.worker);
  tccl_worker_join(&cpu_of(engine)->calls.worker);
  tccl_worker_join(&cpu_of(engine)->messages.worker);
  return false;
}

static void free_engine(tccl_engine *engine) {
  for (unsigned rank = 0; rank < TCCL_MAX_RANKS; rank++) {
    if (engine->workspaces[rank]) tccl_host_unmap(engine->workspaces[rank]);
  }
  free(engine->comm.state);
  free(engine->comm.segments);
  free(engine->mailbox);
  free(engine);
}

tccl_status tccl_cpu_engine_create(const tccl_engine_config *config, tccl_engine **engine) {
  static const tccl_engine_ops ops = {.open = open_engine,
                                      .run_now = run_now,
                                      .run = run,
                                      .exchange = exchange,
                                      .barrier = barrier,
                                      .idle = idle,
                                      .close = close_engine,
                                      .free = free_engine};
  TCCL_TRY(tccl_engine_create(TCCL_CPU_ENGINE, &ops, sizeof(cpu_engine), config, engine));
  cpu_engine *cpu = cpu_of(*engine);
  tccl_budget *budget = &cpu->base.config.budget;
  /* One thread runs all CTAs, so more than asked for gain nothing. */
  budget->max_ctas = (unsigned)tccl_min(budget->min_ctas, budget->max_ctas);
  budget->ll_ctas = 1;
  budget->window_limit = budget->cached_bytes = WINDOW_BYTES;
  cpu->base.config.policy.defaults = &tccl_host_defaults;
  (void)snprintf(cpu->base.hardware, sizeof cpu->base.hardware, "CPU");
  tccl_queue_init(&cpu->calls, *engine, "tccl-calls");
  tccl_queue_init(&cpu->barriers, *engine, "tccl-barriers");
  tccl_messages_init(&cpu->messages, *engine);
  cpu->base.attached = true;
  return TCCL_OK;
}

#include "engine/engine.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "memory/segments.h"

enum { CACHED_SCHEDULES = 128 };

/* An entry of all zeros matches no shape, since a shape has ranks. */
typedef struct cached_schedule {
  tccl_shape shape;
  uint64_t pinned;
  unsigned stages, chunk_bytes;
  tccl_schedule schedule;
} cached_schedule;

typedef struct tccl_schedules {
  tccl_plans plans;
  cached_schedule entries[CACHED_SCHEDULES], moe;
  tccl_schedule listed;
} tccl_schedules;

tccl_status tccl_engine_create(tccl_engine_kind kind, const tccl_engine_ops *ops, size_t bytes,
                               const tccl_engine_config *config, tccl_engine **engine) {
  size_t page_bytes = (size_t)getpagesize(); /* the mailbox has whole pages, since CUDA pins it */
  size_t mailbox_bytes = tccl_round_up(sizeof(tccl_mailbox), page_bytes);
  tccl_mailbox *mailbox = aligned_alloc(page_bytes, mailbox_bytes);
  tccl_engine *made = *engine = mailbox ? calloc(1, bytes) : NULL;
  if (!made) {
    free(mailbox);
    return tccl_system_error("allocating an engine");
  }
  for (unsigned rank = 0; rank < TCCL_MAX_RANKS; rank++) made->descriptors[rank] = -1;
  made->ops = ops;
  made->config = *config;
  made->mailbox = memset(mailbox, 0, mailbox_bytes);
  mailbox->warning_ns = config->bootstrap->warning_ns;
  made->memory = (tccl_memory){config->bootstrap, kind, .device = TCCL_HOST,
                               .shares = config->policy.path != TCCL_ROUTE_STAGED,
                               .share_limit_bytes = config->share_limit_bytes};
  return TCCL_OK;
}

tccl_status tccl_engine_configure(tccl_engine *engine, const tccl_driver *driver, int device,
                                  uint32_t channel_bytes) {
  const tccl_engine_config *config = &engine->config;
  unsigned ranks = config->bootstrap->ranks;
  engine->memory.driver = driver;
  engine->memory.device = device;
  engine->comm =
      (tccl_dev_comm){.rank = config->bootstrap->rank,
                      .ranks = ranks,
                      .stages = (uint8_t)config->policy.stages,
                      .chunk_bytes = config->policy.chunk_bytes,
                      .layout = tccl_lay_out(ranks, config->budget.staging_bytes, channel_bytes)};
  engine->schedules = calloc(1, sizeof *engine->schedules);
  return engine->schedules ? TCCL_OK : tccl_system_error("allocating the cache of plans");
}

static tccl_status write_word(const tccl_engine *engine, void *to, uint64_t word) {
  return engine->memory.driver->write(engine->memory.device, to, &word, sizeof word);
}

tccl_status tccl_engine_start(tccl_engine *engine) {
  uint64_t epoch = engine->config.start_epoch;
  TCCL_TRY(write_word(engine, &engine->comm.state->epoch, epoch));
  TCCL_TRY(write_word(engine, &engine->comm.state->busy, tccl_idle_after(epoch)));
  TCCL_TRY(write_word(engine, &engine->comm.segments->granted[TCCL_WORKSPACE_SLOT], 1));
  return tccl_sharing_start(&engine->memory, engine->comm.segments, &engine->sharer);
}

tccl_status tccl_engine_add_workspace(tccl_engine *engine, unsigned rank) {
  uint64_t base = (uintptr_t)engine->workspaces[rank];
  TCCL_TRY(write_word(engine, (void *)&engine->comm.state->workspaces[rank], base));
  TCCL_TRY(write_word(engine, &engine->comm.segments->bases[rank][TCCL_WORKSPACE_SLOT], base));
  engine->mapped |= tccl_rank_bit(rank);
  return TCCL_OK;
}

tccl_status tccl_engine_counters(const tccl_engine *engine, tccl_counters *counters) {
  *counters = (tccl_counters){0};
  if (!engine->attached || !engine->comm.state) return TCCL_OK;
  return engine->memory.driver->read(engine->memory.device, counters, &engine->comm.state->counters,
                                     sizeof *counters);
}

tccl_dev_comm tccl_engine_comm(const tccl_engine *engine) {
  tccl_dev_comm comm = engine->comm;
  comm.one_process = engine->config.bootstrap->one_process;
  comm.timeout_ns = engine->config.bootstrap->timeout_ns;
  return comm;
}

static const cached_schedule *schedule_of(tccl_engine *engine, const tccl_shape *shape) {
  uint64_t digest[] = {0, 0, shape->bytes, shape->window_bytes,
                       tccl_hash(shape->blocks, shape->ranks)};
  static_assert(offsetof(tccl_shape, bytes) == 2 * sizeof(uint64_t), "the short fields fill two");
  memcpy(digest, shape, offsetof(tccl_shape, bytes));
  size_t index = tccl_hash(digest, sizeof digest / sizeof *digest) % CACHED_SCHEDULES;
  cached_schedule *cached = &engine->schedules->entries[index];
  uint64_t pinned = engine->pinned;
  if (cached->pinned != pinned || memcmp(&cached->shape, shape, sizeof *shape) != 0) {
    tccl_budget allowed = engine->config.budget;
    if (shape->alone && engine->config.alone_ctas) {
      allowed.ll_ctas = engine->config.alone_ctas;
      allowed.max_ctas = (unsigned)tccl_min(allowed.max_ctas, allowed.ll_ctas);
    }
    tccl_tuned tuned = tccl_tune(shape, &allowed, &engine->config.policy, pinned);
    cached->shape = *shape;
    cached->pinned = pinned;
    cached->stages = tuned.stages;
    cached->chunk_bytes = tuned.chunk_bytes;
    tccl_schedule_shape(shape, &tuned.budget, &engine->schedules->plans, &cached->schedule);
  }
  return cached;
}

/* A mixture of experts has no programs, and comes with its grid. */
static const cached_schedule *moe_schedule_of(tccl_engine *engine, const tccl_request *request) {
  cached_schedule *made = &engine->schedules->moe;
  made->stages = request->launch.comm.stages;
  made->chunk_bytes = request->launch.comm.chunk_bytes;
  made->schedule.agreed = made->schedule.algorithm = TCCL_ALGORITHM_DIRECT;
  made->schedule.ctas = request->launch.signature.ctas;
  made->schedule.programs[TCCL_STAGED_PROGRAM].rounds = request->extras.moe.tokens;
  return made;
}

void tccl_engine_complete(const tccl_engine *engine, const tccl_schedule *schedule,
                          tccl_launch *launch) {
  static _Atomic uint32_t launches;
  launch->comm = tccl_engine_comm(engine);
  launch->id = launches++;
  launch->signature.ctas = (uint16_t)schedule->ctas;
  launch->signature.algorithm = (uint16_t)schedule->agreed;
  launch->staged_rounds = schedule->algorithm == TCCL_ALGORITHM_PULL
                              ? tccl_pull_copies(launch, &schedule->pull)
                              : schedule->programs[TCCL_STAGED_PROGRAM].rounds;
}

static const tccl_schedule *with_lists(tccl_engine *engine, tccl_request *request,
                                       const tccl_schedule *schedule) {
  const tccl_list *input = &request->lists[TCCL_INPUT];
  if (!input->used && !request->lists[TCCL_OUTPUT].used) return schedule;
  engine->schedules->listed = *schedule;
  tccl_schedule_lists(&request->shape, request->lists, &engine->schedules->listed);
  tccl_launch *launch = &request->launch;
  if (input->used) launch->own_shift = input->offsets[request->shape.rank] - launch->block_offset;
  /* It would prefetch what lies between the blocks. */
  if (input->used && tccl_is_ll(schedule->algorithm)) launch->input_bytes = 0;
  return &engine->schedules->listed;
}

/* No peer touches the output of a pull, or of an all_to_all. */
static void locate(tccl_sharer *sharer, tccl_request *request, bool bulk) {
  const tccl_shape *shape = &request->shape;
  bool pushes = bulk && shape->collective != TCCL_ALL_TO_ALL;
  uint64_t reached[] = {request->buffer_bytes[TCCL_INPUT],
                        pushes ? request->buffer_bytes[TCCL_OUTPUT] : 0};
  tccl_buffer listed = request->lists[TCCL_INPUT].used ? TCCL_INPUT : TCCL_OUTPUT;
  bool by_blocks = request->lists[listed].used && reached[listed];
  if (by_blocks) reached[listed] = 0;
  tccl_locate(sharer, reached, &request->launch);
  if (!by_blocks) return;
  tccl_locate_blocks(sharer, listed, request->lists[listed].offsets, tccl_blocks_of(shape, listed),
                     &request->launch);
}

const tccl_schedule *tccl_engine_prepare(tccl_engine *engine, tccl_request *request,
                                         uint32_t place) {
  const cached_schedule *cached = tccl_is_moe(&request->launch.signature)
                                      ? moe_schedule_of(engine, request)
                                      : schedule_of(engine, &request->shape);
  const tccl_schedule *schedule = with_lists(engine, request, &cached->schedule);
  tccl_launch *launch = &request->launch;
  tccl_engine_complete(engine, schedule, launch);
  launch->comm.stages = (uint8_t)cached->stages;
  launch->comm.chunk_bytes = cached->chunk_bytes;
  launch->signature.place = place ? place : ++engine->eager_calls & ~TCCL_CAPTURED;
  if (schedule->algorithm == TCCL_ALGORITHM_PULL && request->shape.collective == TCCL_ALL_REDUCE) {
    launch->signature.blocks_hash = (uint32_t)request->extras.norm.width |
                                    (tccl_pulls_shards(schedule->pull.form) ? 0 : TCCL_UNSHARDED);
  }
  if (request->extras.parts) {
    tccl_locate_parts(engine->sharer, request->extras.parts, launch);
  } else if (!tccl_is_ll(schedule->algorithm)) {
    locate(engine->sharer, request, tccl_is_bulk(schedule->algorithm));
  }
  tccl_remember(engine->config.history,
                (tccl_record){engine->memory.device, .signature = launch->signature});
  return schedule;
}

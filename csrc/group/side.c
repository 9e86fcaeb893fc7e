#include "group/side.h"

#include <stdlib.h>
#include <string.h>

#include "group/describe.h"
#include "group/failure.h"
#include "group/pair_test.h"
#include "group/sharing.h"
#include "group/tunings.h"
#include "memory/segments.h"

enum {
  CACHED_SCHEDULES = 128,
  /* A shorter window or piece is still in the cache when the peer reads it. */
  HOST_WINDOW_BYTES = 256 << 10,
  /* Less costs a CTA more steps. With twice as much, 64 CTAs overflow an H100's L2. */
  CUDA_CACHED_BYTES = 128 << 10,
  CUDA_CHANNELS_BYTES = 24 << 20,
  CUDA_PIECE_BYTES = 512 << 10,
};

/* An entry of all zeros matches no shape, since a shape has ranks. */
typedef struct cached_schedule {
  tccl_shape shape;
  uint64_t pinned;
  unsigned stages, chunk_bytes;
  tccl_schedule schedule;
} cached_schedule;

typedef struct tccl_schedules {
  tccl_scratch scratch;
  cached_schedule entries[CACHED_SCHEDULES];
} tccl_schedules;

tccl_budget tccl_budget_of(const tccl_options *options, bool host) {
  /* One thread runs all of the CPU engine's CTAs, so more than asked for gain nothing. */
  unsigned ctas = (unsigned)(host && options->min_ctas < options->max_ctas ? options->min_ctas
                                                                           : options->max_ctas);
  return (tccl_budget){
      .min_ctas = (unsigned)options->min_ctas,
      .max_ctas = ctas,
      .one_shot = options->path == TCCL_ROUTE_AUTO || tccl_uses_inboxes((tccl_route)options->path),
      .two_shot = options->path == TCCL_ROUTE_AUTO || options->path == TCCL_ROUTE_TWO_SHOT,
      .one_shot_ctas = host ? 1 : ctas,
      .one_shot_bytes = TCCL_ONE_SHOT_BYTES,
      .staging_bytes = (uint64_t)options->staging_bytes,
      .window_limit = host ? HOST_WINDOW_BYTES : UINT64_MAX,
      .cached_bytes = host ? HOST_WINDOW_BYTES : CUDA_CACHED_BYTES};
}

tccl_policy tccl_policy_of(const tccl_options *options) {
  return (tccl_policy){.defaults = &tccl_nvlink_defaults,
                       .prefers_one_shot = options->path == TCCL_ROUTE_ONE_SHOT,
                       .prefers_two_shot = options->path == TCCL_ROUTE_TWO_SHOT,
                       .keeps_ring = options->ring_given,
                       .stages = (unsigned)options->stages,
                       .chunk_bytes = (unsigned)options->chunk_bytes};
}

static tccl_layout layout_of(const tccl_group *group, bool host) {
  uint64_t staging_bytes = (uint64_t)group->options.staging_bytes;
  if (host) return tccl_lay_out(group->ranks, staging_bytes, 1, HOST_WINDOW_BYTES);
  unsigned lanes = (unsigned)tccl_min((uint64_t)group->options.max_ctas, TCCL_CHANNEL_LANES);
  uint64_t piece_bytes = CUDA_CHANNELS_BYTES / (group->ranks * lanes * TCCL_CHANNEL_SLOTS);
  piece_bytes = tccl_round_down(tccl_min(piece_bytes, CUDA_PIECE_BYTES), TCCL_CUT_BYTES);
  return tccl_lay_out(group->ranks, staging_bytes, lanes, (uint32_t)piece_bytes);
}

tccl_status tccl_side_configure(tccl_side *side, const tccl_driver *driver, int device) {
  const tccl_group *group = side->group;
  side->driver = driver;
  side->device = device;
  side->budget = tccl_budget_of(&group->options, device == TCCL_HOST);
  side->policy = tccl_policy_of(&group->options);
  if (device == TCCL_HOST) tccl_tune_host_side(side);
  side->site = (tccl_site){.rank = (uint8_t)group->rank,
                           .ranks = (uint8_t)group->ranks,
                           .stages = (uint8_t)group->options.stages,
                           .chunk_bytes = (uint32_t)group->options.chunk_bytes,
                           .layout = layout_of(group, device == TCCL_HOST)};
  side->schedules = calloc(1, sizeof *side->schedules);
  return side->schedules ? TCCL_OK : tccl_system_error("allocating the cache of plans");
}

static tccl_status write_word(const tccl_side *side, void *to, uint64_t word) {
  return side->driver->write(side->device, to, &word, sizeof word);
}

tccl_status tccl_side_start_epochs(const tccl_side *side) {
  uint64_t epoch = tccl_first_epoch(side->group) - TCCL_PAIR_TEST_CALLS;
  TCCL_TRY(write_word(side, &side->site.state->epoch, epoch));
  TCCL_TRY(write_word(side, &side->site.state->busy, tccl_idle_after(epoch)));
  return write_word(side, &side->site.segments->granted[TCCL_WORKSPACE_SLOT], 1);
}

tccl_status tccl_side_note_workspaces(const tccl_side *side, uint32_t ranks) {
  TCCL_FOR_RANKS(rank, ranks) {
    uint64_t base = (uintptr_t)side->workspaces[rank];
    TCCL_TRY(write_word(side, (void *)&side->site.state->workspaces[rank], base));
    TCCL_TRY(write_word(side, &side->site.segments->bases[rank][TCCL_WORKSPACE_SLOT], base));
  }
  return TCCL_OK;
}

tccl_site tccl_side_site(const tccl_side *side) {
  tccl_site site = side->site;
  site.timeout_ns = side->group->timeout_ns;
  return site;
}

static const cached_schedule *schedule_of(tccl_side *side, const tccl_shape *shape) {
  uint64_t digest[] = {shape->collective,
                       shape->root,
                       shape->in_place,
                       shape->accumulation,
                       shape->bytes,
                       shape->window_bytes,
                       tccl_hash(shape->blocks, shape->ranks)};
  size_t index = tccl_hash(digest, sizeof digest / sizeof *digest) % CACHED_SCHEDULES;
  cached_schedule *cached = &side->schedules->entries[index];
  uint64_t pinned = side->group->pinned;
  if (cached->pinned != pinned || memcmp(&cached->shape, shape, sizeof *shape) != 0) {
    tccl_tuned tuned = tccl_tune_call(side, shape, pinned);
    cached->shape = *shape;
    cached->pinned = pinned;
    cached->stages = tuned.stages;
    cached->chunk_bytes = tuned.chunk_bytes;
    tccl_schedule_shape(&tuned.shape, &tuned.budget, &side->schedules->scratch, &cached->schedule);
  }
  return cached;
}

void tccl_side_complete(const tccl_side *side, const tccl_schedule *schedule, tccl_launch *launch) {
  static _Atomic uint32_t launches;
  launch->site = tccl_side_site(side);
  launch->id = launches++;
  launch->signature.ctas = (uint16_t)schedule->ctas;
  launch->signature.shots = (uint16_t)schedule->shots;
  launch->staged_rounds = schedule->staged.rounds;
}

const tccl_schedule *tccl_side_prepare(tccl_side *side, tccl_request *request, uint32_t place) {
  const cached_schedule *cached = schedule_of(side, &request->shape);
  const tccl_schedule *schedule = &cached->schedule;
  tccl_launch *launch = &request->launch;
  tccl_side_complete(side, schedule, launch);
  launch->site.stages = (uint8_t)cached->stages;
  launch->site.chunk_bytes = cached->chunk_bytes;
  launch->signature.place = place;
  if (!schedule->shots) tccl_locate(side, request->buffer_bytes, launch);
  tccl_remember(side->group, (tccl_record){.device = side->device, .signature = launch->signature});
  return schedule;
}

uint32_t tccl_side_next_eager_place(tccl_side *side) {
  return ++side->eager_calls & ~TCCL_CAPTURED;
}

tccl_status tccl_side_ready(tccl_side *side) {
  TCCL_TRY(tccl_group_check(side->group));
  tccl_note_call(side->group);
  switch (side->state) {
    case TCCL_SIDE_OPEN:
      return TCCL_OK;
    case TCCL_SIDE_HANDED_ON:
      return tccl_error(TCCL_HANDED_ON, "%s", side->handed_on.chars);
    case TCCL_SIDE_SUSPENDED:
      return tccl_error(TCCL_BAD_ARGUMENT, "%s is suspended; resume it first", side->group->name);
    default:
      return tccl_error(TCCL_BAD_ARGUMENT, "%s has not been opened for a CUDA device",
                        side->group->name);
  }
}

tccl_status tccl_side_hand_on(tccl_side *side, const char *reason) {
  tccl_group *group = side->group;
  if (group->local) return tccl_fail_alike(group, reason);
  if (group->options.fallback == TCCL_FALLBACK_ERROR) {
    tccl_text cause = {""};
    tccl_append(&cause, "%s, and fallback=error (TCCL_FALLBACK) forbids handing it on", reason);
    return tccl_fail_alike(group, cause.chars);
  }
  bool host = tccl_side_index(side) == TCCL_HOST_SIDE;
  if (group->rank == 0 && group->sides[TCCL_HOST_SIDE].state != TCCL_SIDE_HANDED_ON) {
    tccl_log("%s: handed on to NCCL%s: %s", group->name, host ? " (gloo for CPU tensors)" : "",
             reason);
  }
  tccl_append(&side->handed_on, "%s", reason);
  side->state = TCCL_SIDE_HANDED_ON;
  return TCCL_OK;
}

void tccl_side_free(tccl_side *side) {
  tccl_sharing_stop(side);
  free(side->schedules);
  side->schedules = NULL;
}

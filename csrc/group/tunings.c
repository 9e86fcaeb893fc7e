#include "group/tunings.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct tccl_kept_tuning {
  struct tccl_kept_tuning *next;
  tccl_text source, hardware;
  size_t row_count;
  tccl_tuning_row rows[];
} kept_tuning;

static tccl_status check_configuration(const tccl_configuration *given) {
  TCCL_REQUIRE(given->ctas >= 1 && given->ctas <= TCCL_MAX_CTAS,
               "ctas is %d, but must be from 1 to %d", given->ctas, TCCL_MAX_CTAS);
  if (tccl_uses_inboxes(given->route)) return TCCL_OK;
  TCCL_REQUIRE(given->route == TCCL_ROUTE_DIRECT || given->route == TCCL_ROUTE_TMA,
               "route must be one_shot, two_shot, direct or tma");
  return tccl_check_ring(given->stages, given->chunk_bytes);
}

static tccl_status check_row(const tccl_tuning_row *row) {
  TCCL_REQUIRE((unsigned)row->collective < TCCL_COLLECTIVE_COUNT && row->collective != TCCL_BARRIER,
               "collective must be one that moves data");
  TCCL_REQUIRE(row->ranks >= 1 && row->ranks <= TCCL_MAX_RANKS,
               "ranks is %d, but must be from 1 to %d", row->ranks, TCCL_MAX_RANKS);
  TCCL_REQUIRE(row->bytes && row->bytes <= TCCL_OFFSET_MASK,
               "bytes must be from 1 to below 256 TiB");
  TCCL_REQUIRE(row->time_us > 0 && isfinite(row->time_us),
               "time_us is %g, but must be a time above 0", row->time_us);
  return check_configuration(&row->configuration);
}

tccl_status tccl_tuning_check(const tccl_tuning *tuning) {
  TCCL_REQUIRE(tuning->source && tuning->hardware && (tuning->rows || !tuning->row_count),
               "a tuning must have its source, hardware and rows");
  for (size_t r = 0; r < tuning->row_count; r++) {
    TCCL_REQUIRE(!check_row(&tuning->rows[r]), "%s, row %zu: %s", tuning->source, r + 1,
                 tccl_last_error());
  }
  return TCCL_OK;
}

enum { FIELD_BITS = 8, FIELD_MASK = (1 << FIELD_BITS) - 1 };

/* Never 0, since a configuration has CTAs. */
static uint64_t pack(const tccl_configuration *given) {
  uint64_t ring = (uint64_t)given->chunk_bytes << FIELD_BITS | (uint64_t)given->stages;
  if (tccl_uses_inboxes(given->route)) ring = 0;
  return (ring << FIELD_BITS | (uint64_t)given->ctas) << FIELD_BITS | given->route;
}

static tccl_configuration unpack(uint64_t word) {
  return (tccl_configuration){.route = (tccl_route)(word & FIELD_MASK),
                              .ctas = (int)(word >> FIELD_BITS & FIELD_MASK),
                              .stages = (int)(word >> 2 * FIELD_BITS & FIELD_MASK),
                              .chunk_bytes = (int)(word >> 3 * FIELD_BITS)};
}

static uint64_t hash_of(const kept_tuning *tuning, uint64_t hash) {
  for (const char *letter = tuning->hardware.chars; *letter; letter++) {
    hash = tccl_hash((uint64_t[]){hash, (uint8_t)*letter}, 2);
  }
  for (size_t r = 0; r < tuning->row_count; r++) {
    const tccl_tuning_row *row = &tuning->rows[r];
    uint64_t words[] = {0, hash, row->collective, row->bytes, pack(&row->configuration)};
    memcpy(&words[0], &row->time_us, sizeof row->time_us);
    hash = tccl_hash(words, sizeof words / sizeof *words);
  }
  return hash;
}

tccl_status tccl_tunings_keep(tccl_group *group, uint64_t *hash) {
  kept_tuning **last = &group->tunings;
  *hash = 0;
  for (size_t t = 0; t < group->config.tuning_count; t++) {
    const tccl_tuning *given = &group->config.tunings[t];
    TCCL_TRY(tccl_tuning_check(given));
    size_t count = 0;
    for (size_t r = 0; r < given->row_count; r++)
      count += given->rows[r].ranks == (int)group->ranks;
    kept_tuning *kept = *last = calloc(1, sizeof *kept + count * sizeof *kept->rows);
    if (!kept) return tccl_system_error("copying a tuning");
    last = &kept->next;
    tccl_append(&kept->source, "%s", given->source);
    tccl_append(&kept->hardware, "%s", given->hardware);
    for (size_t r = 0; r < given->row_count; r++) {
      if (given->rows[r].ranks == (int)group->ranks) kept->rows[kept->row_count++] = given->rows[r];
    }
    if (count) *hash = hash_of(kept, *hash);
  }
  return TCCL_OK;
}

void tccl_tunings_free(tccl_group *group) {
  while (group->tunings) {
    kept_tuning *next = group->tunings->next;
    free(group->tunings);
    group->tunings = next;
  }
}

static void describe_disagreement(const tccl_group *group, tccl_text *text) {
  tccl_append(text, "the tuning of ");
  tccl_append_ranks(text, group->tuned_apart);
  tccl_append(text, " is not that of rank 0");
}

/* A job makes many groups, and would hear the same of each. */
static void say_once(const tccl_group *group, atomic_flag *said, const char *refusal) {
  if (group->rank != 0 || atomic_flag_test_and_set(said)) return;
  tccl_log("%s: using the built-in defaults, since %s", group->name, refusal);
}

void tccl_tunings_disagree(tccl_group *group, uint32_t apart) {
  static atomic_flag said = ATOMIC_FLAG_INIT;
  tccl_text refusal = {""};
  tccl_tunings_free(group);
  group->tuned_apart = apart;
  describe_disagreement(group, &refusal);
  say_once(group, &said, refusal.chars);
}

/* False if there are tunings, and all are for other hardware. */
static bool adopt_tuning(tccl_side *side) {
  const tccl_group *group = side->group;
  tccl_text *refusal = &side->tuning_refusal;
  if (group->tuned_apart) describe_disagreement(group, refusal);
  for (const kept_tuning *kept = group->tunings; kept; kept = kept->next) {
    if (strcmp(kept->hardware.chars, side->hardware) != 0) continue;
    *refusal = (tccl_text){""};
    if (!kept->row_count) {
      tccl_append(refusal, "%s has nothing for %u ranks", kept->source.chars, group->ranks);
      continue;
    }
    side->policy.rows = kept->rows;
    side->policy.row_count = kept->row_count;
    side->tuning_source = kept->source.chars;
    return true;
  }
  if (*refusal->chars || !group->tunings) return true;
  for (const kept_tuning *kept = group->tunings; kept; kept = kept->next) {
    tccl_append(refusal, "%s is for \"%s\", ", kept->source.chars, kept->hardware.chars);
  }
  tccl_append(refusal, "and this is \"%s\"", side->hardware);
  return false;
}

/* Every group opens this side, so a tuning for GPUs is no news here. */
void tccl_tune_host_side(tccl_side *side) {
  side->policy.defaults = &tccl_host_defaults;
  (void)snprintf(side->hardware, sizeof side->hardware, "CPU");
  adopt_tuning(side);
}

void tccl_tune_cuda_side(tccl_side *side, const char *model, bool shared) {
  static atomic_flag said = ATOMIC_FLAG_INIT;
  side->policy.defaults = shared ? &tccl_shared_gpu_defaults : &tccl_nvlink_defaults;
  (void)snprintf(side->hardware, sizeof side->hardware, "%s%s", model ? model : "mixed GPUs",
                 shared ? ", ranks share a GPU" : "");
  /* One rank alone shares no GPU, whatever the job's other groups do. */
  if (adopt_tuning(side) || side->group->ranks == 1) return;
  say_once(side->group, &said, side->tuning_refusal.chars);
}

bool tccl_group_tuning(const tccl_group *group, int device, tccl_tuning_state *state) {
  const tccl_side *side = &group->sides[device == TCCL_HOST ? TCCL_HOST_SIDE : TCCL_CUDA_SIDE];
  int now = side->state;
  if (now != TCCL_SIDE_OPEN && now != TCCL_SIDE_SUSPENDED) return false;
  const char *refusal = side->tuning_refusal.chars;
  *state = (tccl_tuning_state){side->hardware,
                               side->tuning_source,
                               *refusal ? refusal : NULL,
                               side->policy.rows,
                               side->policy.row_count,
                               side->fewest_sms,
                               side->policy.defaults == &tccl_shared_gpu_defaults};
  return true;
}

tccl_status tccl_group_pin(tccl_group *group, const tccl_configuration *configuration) {
  if (configuration) TCCL_TRY(check_configuration(configuration));
  group->pinned = configuration ? pack(configuration) : 0;
  return TCCL_OK;
}

tccl_tuned tccl_tune_call(const tccl_side *side, const tccl_shape *shape, uint64_t pinned) {
  tccl_policy policy = side->policy;
  tccl_tuning_row only = {shape->collective, shape->ranks, tccl_shape_bytes(shape), unpack(pinned),
                          1};
  if (pinned) {
    policy.rows = &only;
    policy.row_count = 1;
  }
  return tccl_tune(shape, &side->budget, &policy);
}

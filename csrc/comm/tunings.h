/* A group's tunings: checking them, agreeing on them, and giving each engine its. */
#pragma once

#include "engine/engine.h"

/* Start it as all zeros. */
typedef struct tccl_tunings {
  struct tccl_kept_tuning *kept;
  tccl_text disagreement;
  const char *sources[TCCL_ENGINE_COUNT];
  tccl_text refusals[TCCL_ENGINE_COUNT];
} tccl_tunings;

/* Copies the config's rows for its number of ranks. `hash` is 0 if there are none. */
tccl_status tccl_tunings_keep(tccl_tunings *tunings, const tccl_group_config *config,
                              uint64_t *hash);

/* The ranks of `apart` have other rows than rank 0, so no rank may use its own. */
void tccl_tunings_disagree(tccl_tunings *tunings, const tccl_bootstrap *bootstrap, uint32_t apart);

/* Gives an engine that has just opened the rows for its hardware. */
void tccl_tunings_apply(tccl_tunings *tunings, tccl_engine *engine);

tccl_tuning_state tccl_tuning_of(const tccl_tunings *tunings, const tccl_engine *engine);

tccl_status tccl_check_configuration(const tccl_configuration *given);

void tccl_tunings_free(tccl_tunings *tunings);

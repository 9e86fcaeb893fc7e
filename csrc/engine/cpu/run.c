#include "engine/cpu/run.h"

#include <fenv.h>
#include <string.h>

#include "engine/cpu/primitives.h"
#include "engine/cpu/reduce.h"

#include "device/transfer.h"
#include "device/vector.h"

/* A transfer is complete when tccl_move returns, so there is nothing to keep or to drain. */
typedef void tccl_pipeline;

static _Thread_local bool wrote_output;

static void tccl_drain(tccl_pipeline *pipeline) { (void)pipeline; }

static void tccl_move(const tccl_launch *launch, const tccl_cta *cta, tccl_pipeline *pipeline,
                      const tccl_transfer *transfer, tccl_operation operation) {
  (void)pipeline;
  TCCL_STEP();
  const tccl_entry *entry = transfer->entry;
  char *addresses[2 * TCCL_MAX_RANKS] = {NULL};
  for (unsigned i = 0; i < entry->sources + entry->destinations; i++) {
    addresses[i] = tccl_address(cta, transfer, i);
    wrote_output |= i >= entry->sources &&
                    transfer->program->regions[entry->first_region + i].buffer == TCCL_OUTPUT;
  }
  if (operation == TCCL_COPY) {
    for (unsigned d = 1; d <= entry->destinations; d++) {
      memcpy(tccl_address(cta, transfer, d), tccl_address(cta, transfer, 0), transfer->bytes);
    }
    return;
  }
  tccl_reduce_job job = {launch->arithmetic, cta->factors,        addresses,
                         entry->sources,     entry->destinations, transfer->bytes};
  if (operation == TCCL_REDUCE_WIDENING) {
    tccl_cpu_reduce_widening(&job);
    return;
  }
  if (operation == TCCL_ACCUMULATE) {
    addresses[2] = addresses[1];
    job.sources = 2;
  }
  tccl_cpu_reduce(&job);
}

TCCL_INLINE void tccl_prefetch_in_grid(const char *buffer, uint32_t bytes) {
  (void)buffer;
  (void)bytes;
}

enum { TCCL_WARP_THREADS = 1, TCCL_VECTOR_THREADS = 1 };

TCCL_INLINE unsigned tccl_data_thread(void) { return 0; }
TCCL_INLINE unsigned tccl_data_threads(void) { return 1; }

/* A copy of constant size is one instruction. */
TCCL_INLINE void copy_word(void *to, const void *from, unsigned bytes) {
  if (bytes == sizeof(uint64_t)) {
    memcpy(to, from, sizeof(uint64_t));
  } else {
    memcpy(to, from, bytes);
  }
}

TCCL_INLINE uint64_t tccl_read_word(const char *address, unsigned bytes) {
  uint64_t word = 0;
  copy_word(&word, address, bytes);
  return word;
}

TCCL_INLINE void tccl_write_word(char *address, unsigned bytes, uint64_t word) {
  wrote_output = true;
  copy_word(address, &word, bytes);
}

TCCL_INLINE tccl_vector tccl_read_any_vector(const char *address) {
  tccl_vector vector;
  TCCL_STEP();
  memcpy(&vector, address, sizeof vector);
  return vector;
}

TCCL_INLINE tccl_vector tccl_read_vector(const char *address) {
  return tccl_read_any_vector(address);
}

TCCL_INLINE void tccl_write_vector(char *address, tccl_vector vector) {
  wrote_output = true; /* or the staging, but only once the ranks have agreed */
  memcpy(address, &vector, sizeof vector);
}

static uint64_t reduce_word(const tccl_launch *launch, const uint64_t *terms,
                            const double *factors) {
  unsigned count = launch->comm.ranks;
  uint64_t result = 0;
  char *addresses[TCCL_MAX_RANKS + 1];
  for (unsigned s = 0; s < count; s++) addresses[s] = (char *)&terms[s];
  addresses[count] = (char *)&result;
  tccl_cpu_reduce(
      &(tccl_reduce_job){launch->arithmetic, factors, addresses, count, 1, sizeof result});
  return result;
}

static float tccl_sum_by_halves(const float *own_lanes) {
  float sums[TCCL_NORM_GROUP];
  memcpy(sums, own_lanes, sizeof sums);
  for (unsigned half = TCCL_NORM_GROUP / 2; half; half /= 2) {
    for (unsigned i = 0; i < half; i++) sums[i] += sums[i + half];
  }
  return sums[0];
}

TCCL_INLINE uint32_t tccl_largest_in_warp(uint32_t own) { return own; }

#include "device/algorithms/pull.h"

/* A thread gains nothing from a norm inside the call. */
TCCL_INLINE void tccl_pull_epilogue(const tccl_pull_call *call, const tccl_norm_job *norm) {
  (void)call, (void)norm;
}

#include "engine/cpu/rows.h"

#include "device/bulk_call.h"
#include "device/ll_call.h"
#include "device/moe_call.h"
#include "device/pull_call.h"

/* A constant type in each case lets the compiler specialise the loops. */
static void norm_rows(const tccl_norm_job *norm, tccl_dtype dtype) {
  tccl_norm_team team;
  if (dtype == TCCL_BFLOAT16) {
    tccl_norm_rows(norm, TCCL_BFLOAT16, &team, 0, 1);
  } else if (dtype == TCCL_FLOAT16) {
    tccl_norm_rows(norm, TCCL_FLOAT16, &team, 0, 1);
  } else {
    tccl_norm_rows(norm, TCCL_FLOAT32, &team, 0, 1);
  }
}

static void run_moe(const tccl_launch *launch, const tccl_blocks *blocks, const tccl_moe_job *job,
                    tccl_cta *cta, unsigned index) {
  tccl_moe_shared shared;
  tccl_moe_view view = {tccl_moe_step_of(&launch->signature) == TCCL_MOE_COMBINE, launch, job, cta,
                        &shared};
  tccl_run_moe(&view, blocks, index);
  wrote_output |= view.rounds != 0;
}

bool tccl_cpu_run(const tccl_launch *launch, const tccl_blocks *blocks, const tccl_extras *extras,
                  const tccl_schedule *schedule) {
  /* The caller's thread may flush subnormals, or round another way. */
  fenv_t callers;
  (void)fegetenv(&callers);
  (void)fesetenv(FE_DFL_ENV);
  tccl_cta cta = {0};
  tccl_dtype dtype = launch->arithmetic.dtype;
  bool fused = tccl_is_ll_epilogue(launch, &extras->norm);
  if (launch->gated) tccl_run_gate(launch, blocks, &cta);
  for (unsigned index = 0; index < schedule->ctas; index++) {
    if (tccl_is_moe(&launch->signature)) {
      run_moe(launch, blocks, &extras->moe, &cta, index);
    } else if (tccl_is_ll(schedule->algorithm)) {
      tccl_run_ll((tccl_ll_call){schedule->algorithm, launch->comm.ranks, reduce_word, fused,
                                 launch, &schedule->ll, &cta, index},
                  (tccl_epilogue){fused ? &extras->norm : NULL, dtype});
    } else if (schedule->algorithm == TCCL_ALGORITHM_PULL) {
      tccl_pull_call call = {
          schedule->pull.form, launch->comm.ranks, dtype, false, launch, &schedule->pull, &cta};
      tccl_prepare_pull(&call, index);
      tccl_dependent_launch_wait();
      tccl_run_pull(&call, index, NULL);
    } else {
      tccl_run_bulk(
          &(tccl_bulk_call){schedule->algorithm, launch, blocks, &extras->pace, schedule->programs,
                            &cta, NULL, extras->parts, extras->parts ? extras->parts->ends : NULL},
          index);
    }
  }
  bool succeeded = !tccl_load_relaxed(&launch->comm.state->stopped);
  if (extras->norm.width && !fused && succeeded) norm_rows(&extras->norm, dtype);
  if (!succeeded) tccl_poison_normed(launch, &extras->norm);
  (void)fesetenv(&callers);
  return succeeded;
}

/* In one process, peers write a rank's output themselves, once they hold every announcement. */
static bool peers_may_have_written(const tccl_launch *launch) {
  const tccl_state *state = launch->comm.state;
  uint64_t epoch = tccl_load_relaxed(&state->epoch);
  if (!tccl_is_bulk(launch->signature.algorithm) ||
      launch->locations[TCCL_OUTPUT].slot == TCCL_UNSHARED_SLOT ||
      tccl_cause_of(tccl_load_relaxed(&state->stopped)) == TCCL_MISMATCH) {
    return false;
  }
  TCCL_FOR_RANKS(peer, tccl_first_warp_peers(&launch->comm)) {
    const tccl_signal_pad *pad = (const tccl_signal_pad *)state->workspaces[peer];
    bool holds_all = true;
    for (unsigned rank = 0; rank < launch->comm.ranks; rank++) {
      uint64_t word = tccl_load_relaxed(pad->announcements[tccl_parity(epoch)][rank]);
      holds_all &= tccl_tag_of(word) == tccl_tag(epoch);
    }
    if (holds_all) return true;
  }
  return false;
}

bool tccl_cpu_try(const tccl_launch *launch, const tccl_blocks *blocks, const tccl_extras *extras,
                  const tccl_schedule *schedule) {
  /* A paced call's consumer is released either way, and must find NaNs. */
  if (extras->pace.window_bytes) return tccl_cpu_run(launch, blocks, extras, schedule);
  tccl_launch sparing = *launch;
  memset(sparing.poisoned, 0, sizeof sparing.poisoned);
  sparing.poisons_parts = false;
  wrote_output = false;
  if (tccl_cpu_run(&sparing, blocks, extras, schedule)) return true;
  if (wrote_output || peers_may_have_written(launch)) tccl_cpu_poison(launch, extras);
  return false;
}

void tccl_cpu_poison(const tccl_launch *launch, const tccl_extras *extras) {
  tccl_poison_output(launch);
  if (extras->parts) tccl_poison_parts(launch, extras->parts);
  tccl_poison_normed(launch, &extras->norm);
  tccl_release_consumer(&extras->pace);
  tccl_clear_counts(&extras->moe);
}

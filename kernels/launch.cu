/* Loading and launching the kernels. */
#include <cuda_runtime.h>

#include <initializer_list>

#include "base/text.h"
#include "kernels/entries.cuh"
#include "kernels/kernels.h"
#include "kernels/span.cuh"

static tccl_status checked(cudaError_t error, const char *action) {
  if (error == cudaSuccess) return TCCL_OK;
  (void)cudaGetLastError();
  return tccl_error(TCCL_FAILED, "%s: %s", action, cudaGetErrorString(error));
}

/* Setting an attribute loads the kernel. */
static tccl_status load(const void *kernel, int pipeline_bytes) {
  return checked(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, pipeline_bytes),
      "loading a kernel");
}

static tccl_status load_ll(tccl_algorithm algorithm, unsigned ranks) {
  for (uint8_t dtype = 0; dtype < TCCL_DTYPE_COUNT; dtype++) {
    TCCL_TRY(load(ll_kernel(algorithm, {dtype, TCCL_SUM}, ranks).entry, 0));
    if (dtype > TCCL_FLOAT32) continue;
    TCCL_TRY(load(ll_norm_kernel(algorithm, dtype, ranks).entry, 0));
  }
  return TCCL_OK;
}

static tccl_status load_pulls_and_norms(unsigned ranks) {
  for (unsigned dtype = 0; dtype <= TCCL_FLOAT32; dtype++) {
    for (bool variant : {false, true}) {
      for (int form = 0; form <= TCCL_PULL_TWICE; form++) {
        TCCL_TRY(load(pull_kernel((tccl_pull_form)form, dtype, ranks, variant), 0));
      }
      TCCL_TRY(load(norm_kernel(dtype, variant), 0));
    }
  }
  return TCCL_OK;
}

tccl_status tccl_hopper_load(unsigned ranks) {
#define LOAD_LL(NAME, ...) TCCL_TRY(load_ll(TCCL_ALGORITHM_##NAME, ranks));
#define LOAD_BULK(NAME, ...) \
  TCCL_TRY(load(bulk_kernel(TCCL_ALGORITHM_##NAME), TCCL_MAX_PIPELINE_BYTES));
  TCCL_ALGORITHMS(LOAD_LL, LOAD_BULK, TCCL_SKIP_ROW)
  TCCL_TRY(load_pulls_and_norms(ranks));
  for (bool combines : {false, true}) TCCL_TRY(load(moe_kernel(combines), TCCL_MOE_PIPELINE_BYTES));
  TCCL_TRY(load((const void *)tccl_gate, 0));
  TCCL_TRY(load((const void *)tccl_receive_gate, 0));
  TCCL_TRY(load((const void *)tccl_exchange_ll_messages, 0));
  return load((const void *)tccl_exchange, TCCL_MAX_PIPELINE_BYTES);
}

struct Grid {
  unsigned ctas, threads;
  size_t shared_bytes;
};

static Grid pipeline_grid(const tccl_dev_comm *comm, unsigned ctas) {
  return {ctas, PIPELINE_THREADS, (size_t)comm->stages * comm->chunk_bytes};
}

/* The data threads, and a warp for the handshake if there is room. */
static Grid ll_grid(const tccl_schedule *schedule, unsigned most_threads) {
  return {schedule->ctas, (unsigned)tccl_min(TCCL_WARP + schedule->threads, most_threads), 0};
}

/* A warp for each lane, or half as many where a row fills no more. */
static unsigned norm_threads(const tccl_norm_job *norm) {
  static_assert(TCCL_NORM_GROUP * TCCL_WARP == TCCL_LL_MAX_THREADS, "every thread can carry data");
  bool narrow = tccl_row_groups(norm) <= TCCL_NORM_GROUP / 2;
  return narrow ? TCCL_LL_MAX_THREADS / 2 + TCCL_WARP : TCCL_LL_MAX_THREADS;
}

/* The smallest teams that hold a row, or larger ones where the CTA has too few rows for them. */
static VectorNorm in_teams(const tccl_norm_job &norm, uint64_t cta_rows) {
  uint64_t vectors = norm.row_bytes / TCCL_VECTOR_BYTES;
  unsigned threads = TCCL_WARP;
  while ((uint64_t)threads * TCCL_VECTOR_ROW_BYTES < norm.row_bytes * TCCL_VECTOR_THREADS ||
         (threads < vectors && 2 * cta_rows * threads <= TCCL_VECTOR_THREADS)) {
    threads *= 2;
  }
  return {norm, (unsigned)__builtin_ctz(threads), (unsigned)cta_rows};
}

template <typename... Parameters>
static tccl_status start(const void *kernel, Grid grid, void *stream,
                         const Parameters *...parameters) {
  void *arguments[] = {(void *)parameters...};
  /* The launch overlaps the end of the kernel before it: see tccl_dependent_launch_wait. */
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeMemSyncDomain}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  /* The fences of a kernel beside it then do not wait for its writes to peers. */
  attributes[1].val.memSyncDomain = cudaLaunchMemSyncDomainRemote;
  cudaLaunchConfig_t config = {
      grid.ctas, grid.threads, grid.shared_bytes, (cudaStream_t)stream, attributes, 2};
  return checked(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

/* `norm` is all zeros unless it runs inside the call. */
static tccl_status start_collective(const tccl_launch *launch, const tccl_blocks *blocks,
                                    const tccl_extras *extras, const tccl_norm_job *norm,
                                    const tccl_schedule *schedule, void *stream) {
  unsigned ranks = launch->comm.ranks;
  if (tccl_is_bulk(schedule->algorithm)) {
    const void *extra = extras->parts ? (const void *)extras->parts : &extras->pace;
    return start(bulk_kernel(schedule->algorithm), pipeline_grid(&launch->comm, schedule->ctas),
                 stream, launch, blocks, &schedule->programs[0], extra);
  }
  if (schedule->algorithm == TCCL_ALGORITHM_PULL) {
    VectorNorm teams = in_teams(*norm, norm->rows ? schedule->pull.share / norm->row_bytes : 0);
    return start(pull_kernel(schedule->pull.form, launch->arithmetic.dtype, ranks, norm->rows),
                 {schedule->ctas, TCCL_VECTOR_THREADS, 0}, stream, launch, &schedule->pull, &teams);
  }
  tccl_arithmetic arithmetic = {TCCL_BFLOAT16, TCCL_SUM};
  if (schedule->ll.reduces) arithmetic = launch->arithmetic;
  Kernel kernel = norm->rows ? ll_norm_kernel(schedule->algorithm, launch->arithmetic.dtype, ranks)
                             : ll_kernel(schedule->algorithm, arithmetic, ranks);
  return start(kernel.entry, ll_grid(schedule, kernel.most_threads), stream, launch, &schedule->ll,
               norm);
}

static tccl_status start_norm(const tccl_norm_job *norm, unsigned dtype, void *stream) {
  if (!norms_by_vectors(*norm)) {
    auto ctas = (unsigned)tccl_min(norm->rows, INT32_MAX);
    return start(norm_kernel(dtype, false), {ctas, norm_threads(norm), 0}, stream, norm);
  }
  VectorNorm teams = in_teams(*norm, TCCL_VECTOR_THREADS);
  teams.cta_rows = TCCL_VECTOR_THREADS >> teams.team_shift;
  auto ctas = (unsigned)tccl_divide_up(norm->rows, teams.cta_rows);
  return start(norm_kernel(dtype, true), {ctas, TCCL_VECTOR_THREADS, 0}, stream, &teams);
}

tccl_status tccl_hopper_run(const tccl_launch *launch, const tccl_blocks *blocks,
                            const tccl_extras *extras, const tccl_schedule *schedule,
                            void *stream) {
  static const tccl_norm_job none = {};
  const tccl_norm_job *norm = &extras->norm;
  if (launch->gated)
    TCCL_TRY(start((const void *)tccl_gate, {1, TCCL_WARP, 0}, stream, launch, blocks));
  if (tccl_is_moe(&launch->signature)) {
    return start(moe_kernel(tccl_moe_step_of(&launch->signature) == TCCL_MOE_COMBINE),
                 pipeline_grid(&launch->comm, schedule->ctas), stream, launch, blocks,
                 &extras->moe);
  }
  /* The few CTAs of a bulk call would take longer over its rows than a launch on every SM. */
  bool inside = schedule->algorithm == TCCL_ALGORITHM_PULL ? norms_by_vectors(*norm)
                                                           : tccl_is_ll_epilogue(launch, norm);
  TCCL_TRY(start_collective(launch, blocks, extras, inside ? norm : &none, schedule, stream));
  return norm->rows && !inside ? start_norm(norm, launch->arithmetic.dtype, stream) : TCCL_OK;
}

/* CTAs start in order. On a GPU with room for only one, a receive must not keep a send out. */
static tccl_batch sends_first(const tccl_batch *batch) {
  tccl_batch ordered = {batch->count};
  unsigned front = 0;
  unsigned back = batch->count;
  for (unsigned m = 0; m < batch->count; m++) {
    ordered.messages[batch->messages[m].send ? front++ : --back] = batch->messages[m];
  }
  return ordered;
}

tccl_status tccl_hopper_exchange(const tccl_dev_comm *comm, const tccl_batch *batch, void *stream) {
  uint64_t longest = 0;
  unsigned lanes = 1;
  bool queues = false;
  bool sends = false;
  for (unsigned m = 0; m < batch->count; m++) {
    longest = tccl_max(longest, batch->messages[m].bytes);
    lanes = (unsigned)tccl_max(lanes, tccl_message_lanes(&batch->messages[m]));
    queues |= batch->messages[m].after >= 0;
    sends |= batch->messages[m].send != 0;
  }
  if (tccl_is_ll_message(longest) && !queues && batch->count <= batch->messages->channel_lanes) {
    tccl_batch ordered = sends_first(batch);
    return start((const void *)tccl_exchange_ll_messages, {batch->count, PIPELINE_THREADS, 0},
                 stream, comm, &ordered);
  }
  /* Behind it only a dependent launch will do. A plain one would hold up every stream of its
   * hardware queue, and with them a send that the peer needs first. */
  if (!sends && lanes > 1) {
    TCCL_TRY(start((const void *)tccl_receive_gate, {1, TCCL_MAX_BATCH, 0}, stream, comm, batch));
  }
  return start((const void *)tccl_exchange, pipeline_grid(comm, lanes), stream, comm, batch);
}

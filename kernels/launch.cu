/* Loading and launching the kernels. */
#include <cuda_runtime.h>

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
    TCCL_TRY(load(norm_kernel(dtype), 0));
  }
  return TCCL_OK;
}

tccl_status tccl_hopper_load(unsigned ranks) {
#define LOAD_LL(NAME, ...) TCCL_TRY(load_ll(TCCL_ALGORITHM_##NAME, ranks));
#define LOAD_BULK(NAME, ...) \
  TCCL_TRY(load(bulk_kernel(TCCL_ALGORITHM_##NAME), TCCL_MAX_PIPELINE_BYTES));
  TCCL_ALGORITHMS(LOAD_LL, LOAD_BULK, TCCL_SKIP_ROW)
  TCCL_TRY(load((const void *)tccl_gate, 0));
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

/* A warp for each lane. Where a row fills only half of them, an SM holds three rows instead. */
static unsigned norm_threads(const tccl_norm_job *norm) {
  static_assert(TCCL_NORM_GROUP * TCCL_WARP == TCCL_LL_MAX_THREADS, "every thread can carry data");
  bool narrow = tccl_row_groups(norm) <= TCCL_NORM_GROUP / 2;
  return narrow ? TCCL_LL_MAX_THREADS / 2 + TCCL_WARP : TCCL_LL_MAX_THREADS;
}

template <typename... Parameters>
static tccl_status start(const void *kernel, Grid grid, void *stream,
                         const Parameters *...parameters) {
  void *arguments[] = {(void *)parameters...};
  /* The launch overlaps the end of the kernel before it: see tccl_dependent_launch_wait. */
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {
      grid.ctas, grid.threads, grid.shared_bytes, (cudaStream_t)stream, &early, 1};
  return checked(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

static tccl_status start_collective(const tccl_launch *launch, const tccl_blocks *blocks,
                                    const tccl_pace *pace, const tccl_schedule *schedule,
                                    void *stream) {
  if (!tccl_is_ll(schedule->algorithm)) {
    return start(bulk_kernel(schedule->algorithm), pipeline_grid(&launch->comm, schedule->ctas),
                 stream, launch, blocks, &schedule->programs[0], pace);
  }
  tccl_arithmetic plain = {TCCL_BFLOAT16, TCCL_SUM};
  Kernel kernel = ll_kernel(schedule->algorithm, schedule->ll.reduces ? launch->arithmetic : plain,
                            launch->comm.ranks);
  return start(kernel.entry, ll_grid(schedule, kernel.most_threads), stream, launch, &schedule->ll);
}

tccl_status tccl_hopper_run(const tccl_launch *launch, const tccl_blocks *blocks,
                            const tccl_extras *extras, const tccl_schedule *schedule,
                            void *stream) {
  const tccl_norm_job *norm = &extras->norm;
  if (launch->gated)
    TCCL_TRY(start((const void *)tccl_gate, {1, TCCL_WARP, 0}, stream, launch, blocks));
  if (!norm->rows) return start_collective(launch, blocks, &extras->pace, schedule, stream);

  if (tccl_fuses_norm(launch, norm)) {
    Kernel kernel =
        ll_norm_kernel(schedule->algorithm, launch->arithmetic.dtype, launch->comm.ranks);
    return start(kernel.entry, ll_grid(schedule, kernel.most_threads), stream, launch,
                 &schedule->ll, norm);
  }
  /* The few CTAs of a large call would take longer over its rows than a launch on every SM. */
  TCCL_TRY(start_collective(launch, blocks, &extras->pace, schedule, stream));
  auto ctas = (unsigned)tccl_min(norm->rows, INT32_MAX);
  return start(norm_kernel(launch->arithmetic.dtype), {ctas, norm_threads(norm), 0}, stream, norm);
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
  bool queues = false;
  for (unsigned m = 0; m < batch->count; m++) {
    longest = tccl_max(longest, batch->messages[m].bytes);
    queues |= batch->messages[m].after >= 0;
  }
  if (tccl_is_ll_message(longest) && !queues && batch->count <= comm->layout.channel_lanes) {
    tccl_batch ordered = sends_first(batch);
    return start((const void *)tccl_exchange_ll_messages, {batch->count, PIPELINE_THREADS, 0},
                 stream, comm, &ordered);
  }
  return start((const void *)tccl_exchange,
               pipeline_grid(comm, tccl_message_lanes(&comm->layout, longest)), stream, comm,
               batch);
}

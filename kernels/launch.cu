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
template <typename Kernel>
static tccl_status load(Kernel kernel, int ring_bytes) {
  return checked(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, ring_bytes),
      "loading a kernel");
}

static tccl_status load_shots(unsigned shots, unsigned ranks) {
  for (uint8_t dtype = 0; dtype < TCCL_DTYPE_COUNT; dtype++) {
    TCCL_TRY(load(one_shot_kernel({dtype, TCCL_SUM}, shots, ranks).entry, 0));
  }
  for (unsigned dtype = TCCL_BFLOAT16; dtype <= TCCL_FLOAT32; dtype++) {
    TCCL_TRY(load(norm_kernels(dtype, shots, ranks).fused, 0));
    TCCL_TRY(load(norm_kernels(dtype, shots, ranks).alone, 0));
  }
  return TCCL_OK;
}

tccl_status tccl_hopper_load(unsigned ranks) {
  TCCL_TRY(load(tccl_gate, 0));
  TCCL_TRY(load_shots(1, ranks));
  TCCL_TRY(load_shots(2, ranks));
  TCCL_TRY(load(tccl_bulk_paced, TCCL_MAX_RING_BYTES));
  TCCL_TRY(load(tccl_bulk, TCCL_MAX_RING_BYTES));
  TCCL_TRY(load(tccl_bulk_accumulating, TCCL_MAX_RING_BYTES));
  TCCL_TRY(load(tccl_exchange_letters, 0));
  return load(tccl_exchange, TCCL_MAX_RING_BYTES);
}

struct Grid {
  unsigned ctas, threads;
  size_t shared_bytes;
};

static Grid mover_grid(const tccl_site *site, unsigned ctas) {
  return {ctas, MOVER_THREADS, (size_t)site->stages * site->chunk_bytes};
}

/* The carriers, and a warp for the meeting if there is room. */
static Grid one_shot_grid(const tccl_schedule *schedule, unsigned most_threads) {
  return {schedule->ctas, (unsigned)tccl_min(TCCL_WARP + schedule->threads, most_threads), 0};
}

/* A crew for each lane. Where a row fills only half of them, an SM holds three rows instead. */
static unsigned norm_threads(const tccl_norm_job *norm) {
  static_assert(TCCL_NORM_GROUP * TCCL_WARP == TCCL_ONE_SHOT_MAX_THREADS, "all can be carriers");
  bool narrow = tccl_row_groups(norm) <= TCCL_NORM_GROUP / 2;
  return narrow ? TCCL_ONE_SHOT_MAX_THREADS / 2 + TCCL_WARP : TCCL_ONE_SHOT_MAX_THREADS;
}

template <typename... Parameters>
static tccl_status start(void (*kernel)(Parameters...), Grid grid, void *stream,
                         const Parameters *...parameters) {
  void *arguments[] = {(void *)parameters...};
  /* The launch overlaps the end of the kernel before it: see tccl_follow_earlier. */
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {
      grid.ctas, grid.threads, grid.shared_bytes, (cudaStream_t)stream, &early, 1};
  return checked(cudaLaunchKernelExC(&config, (const void *)kernel, arguments),
                 "launching a kernel");
}

static tccl_status start_collective(const tccl_launch *launch, const tccl_blocks *blocks,
                                    const tccl_pace *pace, const tccl_schedule *schedule,
                                    void *stream) {
  if (schedule->shots) {
    tccl_arithmetic plain = {TCCL_BFLOAT16, TCCL_SUM};
    OneShotKernel kernel = one_shot_kernel(schedule->waybill.folds ? launch->arithmetic : plain,
                                           schedule->shots, launch->site.ranks);
    return start(kernel.entry, one_shot_grid(schedule, kernel.most_threads), stream, launch,
                 &schedule->waybill);
  }
  Grid grid = mover_grid(&launch->site, schedule->ctas);
  if (pace->window_bytes) {
    return start(tccl_bulk_paced, grid, stream, launch, blocks, &schedule->direct,
                 &schedule->staged, pace);
  }
  if (schedule->accumulates) {
    return start(tccl_bulk_accumulating, grid, stream, launch, blocks, &schedule->direct,
                 &schedule->staged, &schedule->accumulating);
  }
  return start(tccl_bulk, grid, stream, launch, blocks, &schedule->direct, &schedule->staged);
}

tccl_status tccl_hopper_run(const tccl_launch *launch, const tccl_blocks *blocks,
                            const tccl_extras *extras, const tccl_schedule *schedule,
                            void *stream) {
  const tccl_norm_job *norm = &extras->norm;
  if (launch->gated) TCCL_TRY(start(tccl_gate, {1, TCCL_WARP, 0}, stream, launch, blocks));
  if (!norm->rows) return start_collective(launch, blocks, &extras->pace, schedule, stream);

  NormKernels kernels = norm_kernels(launch->arithmetic.dtype, schedule->shots, launch->site.ranks);
  if (tccl_fuses_norm(launch, norm)) {
    return start(kernels.fused, one_shot_grid(schedule, kernels.most_fused_threads), stream, launch,
                 &schedule->waybill, norm);
  }
  /* The few CTAs of a large call would take longer over its rows than a launch on every SM. */
  TCCL_TRY(start_collective(launch, blocks, &extras->pace, schedule, stream));
  auto ctas = (unsigned)tccl_min(norm->rows, INT32_MAX);
  return start(kernels.alone, {ctas, norm_threads(norm), 0}, stream, norm);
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

tccl_status tccl_hopper_exchange(const tccl_site *site, const tccl_batch *batch, void *stream) {
  uint64_t longest = 0;
  bool queues = false;
  for (unsigned m = 0; m < batch->count; m++) {
    longest = tccl_max(longest, batch->messages[m].bytes);
    queues |= batch->messages[m].after >= 0;
  }
  if (tccl_is_letter(longest) && !queues && batch->count <= site->layout.channel_lanes) {
    tccl_batch ordered = sends_first(batch);
    return start(tccl_exchange_letters, {batch->count, MOVER_THREADS, 0}, stream, site, &ordered);
  }
  return start(tccl_exchange, mover_grid(site, tccl_message_lanes(&site->layout, longest)), stream,
               site, batch);
}

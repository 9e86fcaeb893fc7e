/* The kernels' entry points, for launch.cu. Each is compiled in a file of its own. */
#ifndef TCCL_KERNELS_ENTRIES_CUH
#define TCCL_KERNELS_ENTRIES_CUH

#include "engine/launch.h"

/* Read in place from constant memory, even through a pointer. */
#define TCCL_PARAMETER(type) const __grid_constant__ type

struct OneShotKernel {
  void (*entry)(tccl_launch, tccl_waybill);
  unsigned most_threads;
};

/* The one that is unrolled for this reduction. Any of them can copy. */
OneShotKernel one_shot_kernel(tccl_arithmetic arithmetic, unsigned shots, unsigned ranks);

struct NormKernels {
  void (*fused)(tccl_launch, tccl_waybill, tccl_norm_job);
  void (*alone)(tccl_norm_job);
  unsigned most_fused_threads;
};

/* For bfloat16, float16 or float32. */
NormKernels norm_kernels(unsigned dtype, unsigned shots, unsigned ranks);

extern "C" {

__global__ void tccl_gate(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks);

__global__ void tccl_bulk(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks,
                          TCCL_PARAMETER(tccl_program) direct, TCCL_PARAMETER(tccl_program) staged);

__global__ void tccl_bulk_accumulating(TCCL_PARAMETER(tccl_launch) launch,
                                       TCCL_PARAMETER(tccl_blocks) blocks,
                                       TCCL_PARAMETER(tccl_program) direct,
                                       TCCL_PARAMETER(tccl_program) staged,
                                       TCCL_PARAMETER(tccl_program) accumulating);

__global__ void tccl_bulk_paced(TCCL_PARAMETER(tccl_launch) launch,
                                TCCL_PARAMETER(tccl_blocks) blocks,
                                TCCL_PARAMETER(tccl_program) direct,
                                TCCL_PARAMETER(tccl_program) staged,
                                TCCL_PARAMETER(tccl_pace) pace);

__global__ void tccl_exchange(TCCL_PARAMETER(tccl_site) site, TCCL_PARAMETER(tccl_batch) batch);

__global__ void tccl_exchange_letters(TCCL_PARAMETER(tccl_site) site,
                                      TCCL_PARAMETER(tccl_batch) batch);
}

#endif

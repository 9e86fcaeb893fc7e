/* The kernels' entry points, for launch.cu. Each kind is compiled in a file of its own. */
#pragma once

#include "device/launch.h"

/* Read in place from constant memory, even through a pointer. */
#define TCCL_PARAMETER(type) const __grid_constant__ type

struct Kernel {
  const void *entry;
  unsigned most_threads;
};

/* Takes a launch and an LL program. It is unrolled for this reduction, and any of them can copy. */
Kernel ll_kernel(tccl_algorithm algorithm, tccl_arithmetic arithmetic, unsigned ranks);

/* For bfloat16, float16 or float32. The first takes those and a norm, the second only that. */
Kernel ll_norm_kernel(tccl_algorithm algorithm, unsigned dtype, unsigned ranks);
const void *norm_kernel(unsigned dtype);

/* Takes a launch, blocks, the algorithm's programs and a pace. */
const void *bulk_kernel(tccl_algorithm algorithm);

extern "C" {

__global__ void tccl_gate(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks);

__global__ void tccl_exchange(TCCL_PARAMETER(tccl_dev_comm) comm, TCCL_PARAMETER(tccl_batch) batch);

__global__ void tccl_exchange_ll_messages(TCCL_PARAMETER(tccl_dev_comm) comm,
                                          TCCL_PARAMETER(tccl_batch) batch);
}

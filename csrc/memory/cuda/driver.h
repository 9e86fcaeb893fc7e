#pragma once

#include "memory/driver.h"

extern const tccl_driver tccl_cuda_driver;

/* The first `zeroed_bytes` are zeros when it returns. */
tccl_status tccl_cuda_allocate(int device, uint64_t bytes, uint64_t zeroed_bytes, void **base);

/* Waits for the device. */
void tccl_cuda_free(int device, void *base);

/* Lets kernels reach host memory, at `*device_address`. The memory stays the caller's, so that it
 * can still be read while the process exits and CUDA is gone. */
tccl_status tccl_cuda_pin(int device, void *base, uint64_t bytes, void **device_address);
void tccl_cuda_unpin(int device, void *base);

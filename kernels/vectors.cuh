/* The accesses of device/vector.h. */
#pragma once

#include "kernels/words.cuh"

#include "device/vector.h"

/* An address that came through shared memory would be taken as generic. */
TCCL_INLINE tccl_vector tccl_read_vector(const char *address) {
  __builtin_assume(__isGlobal(address));
  ulonglong2 words = *(const ulonglong2 *)address;
  return {words.x, words.y};
}

TCCL_INLINE void tccl_write_vector(char *address, tccl_vector vector) {
  __builtin_assume(__isGlobal(address));
  *(ulonglong2 *)address = {vector.low, vector.high};
}

/* Through the aligned vectors that hold its bytes. With no branch, a thread's loads overlap. */
TCCL_INLINE tccl_vector tccl_read_any_vector(const char *address) {
  __builtin_assume(__isGlobal(address));
  auto skew = (unsigned)((uintptr_t)address % TCCL_VECTOR_BYTES);
  const auto *aligned = (const uint4 *)(address - skew);
  uint4 words = shifted(aligned[0], aligned[skew ? 1 : 0], skew);
  return {(uint64_t)words.y << 32 | words.x, (uint64_t)words.w << 32 | words.z};
}

/* Zeros for those that the thread does not have. */
TCCL_INLINE void read_few_vectors(const char *buffer, tccl_vectors own, tccl_vector *read) {
  TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
    read[v] = {};
    if (tccl_has_vector(own, v)) read[v] = tccl_read_vector(buffer + (own.offset + v * own.stride));
  }
}

TCCL_INLINE void write_few_vectors(char *buffer, tccl_vectors own, const tccl_vector *written) {
  TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
    if (tccl_has_vector(own, v))
      tccl_write_vector(buffer + (own.offset + v * own.stride), written[v]);
  }
}

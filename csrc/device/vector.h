/* What a thread of a pull moves at once. After this header an engine defines:
 *
 *   TCCL_VECTOR_THREADS            of a CTA
 *   tccl_{read,write}_vector       at an aligned address
 *   tccl_read_any_vector           at any address
 */
#pragma once

#include "device/cta.h"

typedef struct tccl_vector {
  uint64_t low, high;
} tccl_vector;

static_assert(sizeof(tccl_vector) == TCCL_VECTOR_BYTES, "the plans count on it");

/* A thread has this many loads in flight, or half as many where it has other work too. */
enum { TCCL_VECTORS = TCCL_PULL_RANKS, TCCL_FEW_VECTORS = TCCL_VECTORS / 2 };

/* As TCCL_FOR_FIRST_RANKS. */
#define TCCL_FOR_VECTORS(vector, count) \
  TCCL_UNROLL for (unsigned vector = 0; vector < TCCL_VECTORS; vector++) if (vector < (count))

/* A thread's vectors: from `offset` on, `stride` apart, as long as they begin within `bytes`. */
typedef struct tccl_vectors {
  uint32_t offset, stride;
  int32_t bytes;
} tccl_vectors;

TCCL_INLINE bool tccl_has_vector(tccl_vectors own, unsigned vector) {
  return (int32_t)(vector * own.stride) < own.bytes;
}

TCCL_INLINE void tccl_skip_vectors(tccl_vectors *own, unsigned count) {
  own->offset += count * own->stride;
  own->bytes -= (int32_t)(count * own->stride);
}

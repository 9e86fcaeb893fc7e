/* The TMA pipelines: chunks pass through a ring of stages in shared memory.
 *
 *   copy         load ------------------> store to each destination
 *   accumulate   load ------------------> cp.reduce.async.bulk into the destination
 *   fold         load from each source -> fold in rank order -> store to each destination
 *
 * Each role walks the same chunks at its own pace, so the ring stays full from one span to the
 * next. Spans here keep TMA's 16-byte rule. */
#ifndef TCCL_KERNELS_RING_CUH
#define TCCL_KERNELS_RING_CUH

#include "kernels/fold.cuh"
#include "kernels/span.cuh"

struct StageBarriers {
  uint64_t loaded;   /* for the folding warps; used only by chunks that they fold */
  uint64_t storable; /* for the storing warp */
  uint64_t vacated;  /* for the loading warp */
};

/* NOLINTBEGIN(bugprone-dynamic-static-initializers): shared memory has no initialiser. */
static __shared__ StageBarriers ring_barriers[TCCL_MAX_STAGES];
extern __shared__ __align__(128) char ring_stages[];
/* NOLINTEND(bugprone-dynamic-static-initializers) */

/* One thread's place in the ring. */
struct Ring {
  unsigned stages, stage_bytes;
  unsigned stage;
  uint32_t parities; /* by stage, of the next phase of the barrier that this role waits on */
  int storing;       /* the stage that the last store may still be reading, or -1 */
};

/* For all threads, before a barrier. */
TCCL_INLINE Ring open_ring(const tccl_site *site) {
  if (warp_index() == STORING_WARP && lane_index() < site->stages) {
    StageBarriers *barriers = &ring_barriers[lane_index()];
    ptx::barrier_init(&barriers->loaded, 1);
    ptx::barrier_init(&barriers->storable, FOLDING_WARPS);
    ptx::barrier_init(&barriers->vacated, 1);
    ptx::fence_proxy_shared(); /* the barriers' first values before TMA counts on them */
  }
  /* The phase before a barrier's first counts as complete, so every stage starts vacant. */
  return {site->stages, site->chunk_bytes, 0, warp_index() == LOADING_WARP ? ~0U : 0U, -1};
}

TCCL_INLINE void await_stage(Ring &ring, uint64_t *barrier) {
  ptx::barrier_wait(barrier, ring.parities >> ring.stage & 1);
  ring.parities ^= 1U << ring.stage;
}

/* A stage holds a slice from each source. */
TCCL_INLINE uint32_t slice_bytes(const Ring &ring, const Span &span) {
  uint32_t most = span.sources == 1 ? ring.stage_bytes : ring.stage_bytes / span.sources;
  return most & ~(most < TCCL_CUT_BYTES ? TCCL_BULK_ALIGNMENT - 1U : TCCL_CUT_BYTES - 1U);
}

/* Calls step(stage's memory, its barriers, offset in the span, bytes) for each chunk. */
template <typename Step>
TCCL_INLINE void for_chunks(Ring &ring, const Span &span, Step step) {
  uint32_t slice = slice_bytes(ring, span);
  for (uint64_t offset = 0; offset < span.bytes; offset += slice) {
    step(ring_stages + (size_t)(ring.stage * ring.stage_bytes), &ring_barriers[ring.stage], offset,
         (uint32_t)tccl_min(slice, span.bytes - offset));
    if (++ring.stage == ring.stages) ring.stage = 0;
  }
}

TCCL_INLINE void load_chunks(Ring &ring, const Span &span) {
  bool folds = span.operation == TCCL_FOLD;
  unsigned source = folds ? (lane_index() + span.first_source) % span.sources : 0;
  const char *address = address_of(span, source);
  uint32_t slice_offset = source * slice_bytes(ring, span);
  for_chunks(ring, span,
             [&](char *stage, StageBarriers *barriers, uint64_t offset, uint32_t bytes) {
               await_stage(ring, &barriers->vacated);
               uint64_t *arrival = folds ? &barriers->loaded : &barriers->storable;
               if (lane_index() == 0) {
                 ptx::barrier_expect_bytes(arrival, bytes * span.sources);
                 ptx::barrier_arrive(arrival, folds ? 1 : FOLDING_WARPS);
               }
               __syncwarp();
               if (lane_index() < span.sources) {
                 ptx::bulk_load(stage + slice_offset, address + offset, bytes, arrival);
               }
             });
}

/* Calls fold(stage's vectors, the vectors between its rows, its columns) for each chunk. */
template <typename Fold>
TCCL_INLINE void fold_chunks_with(Ring &ring, const Span &span, Fold fold) {
  unsigned row_stride = slice_bytes(ring, span) / sizeof(uint4);
  for_chunks(ring, span, [&](char *stage, StageBarriers *barriers, uint64_t, uint32_t bytes) {
    await_stage(ring, &barriers->loaded);
    fold((uint4 *)stage, row_stride, bytes / (unsigned)sizeof(uint4));
    ptx::fence_proxy_shared(); /* this thread's reads and writes of the stage before TMA's */
    __syncwarp();
    if (lane_index() == 0) ptx::barrier_arrive(&barriers->storable, 1);
  });
}

template <tccl_dtype dtype, unsigned rows>
TCCL_INLINE void sum_chunks(Ring &ring, const Span &span) {
  float scale = common_sum_scale(span.arithmetic, rows);
  fold_chunks_with(ring, span, [&](uint4 *table, unsigned row_stride, unsigned columns) {
#pragma unroll 1
    for (unsigned column = folding_thread(); column < columns; column += FOLDING_THREADS) {
      table[column] = common_sum<dtype, rows>(
          scale, [&](unsigned row) { return table[row * row_stride + column]; });
    }
  });
}

/* False unless the span is a common sum of `rows` ranks. */
template <unsigned rows>
TCCL_INLINE bool sum_common_chunks(Ring &ring, const Span &span) {
  if (span.sources != rows || !is_common_sum(span.arithmetic, rows)) return false;
  if (span.arithmetic.dtype == TCCL_BFLOAT16) {
    sum_chunks<TCCL_BFLOAT16, rows>(ring, span);
  } else if (span.arithmetic.dtype == TCCL_FLOAT16) {
    sum_chunks<TCCL_FLOAT16, rows>(ring, span);
  } else {
    sum_chunks<TCCL_FLOAT32, rows>(ring, span);
  }
  return true;
}

/* Out of line, so that its many loops do not lie between the steps of every call. */
TCCL_COLD Ring fold_any_chunks(Ring ring, Span span) {
  fold_chunks_with(ring, span, [&](uint4 *table, unsigned row_stride, unsigned columns) {
    fold_terms(span.arithmetic, Terms<uint4>{table, span.sources, row_stride, folding_thread(),
                                             FOLDING_THREADS, columns, span.factors});
  });
  return ring;
}

TCCL_INLINE void fold_chunks(Ring &ring, const Span &span) {
  bool common = sum_common_chunks<2>(ring, span) || sum_common_chunks<4>(ring, span) ||
                sum_common_chunks<8>(ring, span);
  if (!common) ring = fold_any_chunks(ring, span);
}

TCCL_INLINE void skip_chunks(Ring &ring, const Span &span) {
  if (span.bytes <= ring.stage_bytes) { /* short spans come in numbers, and dividing is slow */
    if (++ring.stage == ring.stages) ring.stage = 0;
  } else {
    ring.stage = (ring.stage + tccl_divide_up(span.bytes, ring.stage_bytes)) % ring.stages;
  }
}

/* For the storing warp, once every lane's stores from that stage have read it. */
TCCL_INLINE void vacate_stored_stage(Ring &ring) {
  __syncwarp();
  if (lane_index() == 0 && ring.storing >= 0) {
    ptx::barrier_arrive(&ring_barriers[ring.storing].vacated, 1);
  }
  ring.storing = -1;
}

TCCL_INLINE void store_chunks(Ring &ring, const Span &span) {
  bool stores = lane_index() - span.sources < span.destinations;
  for_chunks(ring, span,
             [&](char *stage, StageBarriers *barriers, uint64_t offset, uint32_t bytes) {
               await_stage(ring, &barriers->storable);
               if (stores && span.operation == TCCL_ACCUMULATE) {
                 ptx::bulk_reduce(span.arithmetic, span.address + offset, stage, bytes);
               } else if (stores) {
                 ptx::bulk_store(span.address + offset, stage, bytes);
               }
               __syncwarp();
               ptx::bulk_commit();
               ptx::bulk_wait_earlier_read();
               vacate_stored_stage(ring);
               ring.storing = (int)ring.stage;
             });
}

/* For all threads. */
TCCL_INLINE void pass_through_ring(Ring &ring, const Span &span) {
  if (warp_index() == LOADING_WARP) {
    load_chunks(ring, span);
  } else if (warp_index() == STORING_WARP) {
    store_chunks(ring, span);
  } else if (span.operation == TCCL_FOLD) {
    fold_chunks(ring, span);
  } else {
    skip_chunks(ring, span);
  }
}

/* Comes before a publish, or before this CTA's own use of what it stored. Every load has ended
 * before the store that it feeds. */
TCCL_INLINE void drain_ring(Ring &ring) {
  if (warp_index() != STORING_WARP) return;
  ptx::bulk_wait_written();
  ptx::fence_proxy_global(); /* TMA's writes before a flag, and before later loads and sums */
  vacate_stored_stage(ring);
}

#endif

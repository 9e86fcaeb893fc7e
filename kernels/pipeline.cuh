/* The TMA pipelines: chunks pass through a pipeline in shared memory.
 *
 *   copy         load ------------------> store to each destination
 *   accumulate   load ------------------> cp.reduce.async.bulk into the destination
 *   reduce         load from each source -> reduce in rank order -> store to each destination
 *
 * Each role walks the same chunks at its own pace, so the pipeline stays full from one span to the
 * next. Spans here keep TMA's 16-byte rule. */
#pragma once

#include "kernels/reduce.cuh"
#include "kernels/span.cuh"

constexpr unsigned VECTOR = sizeof(uint4);

struct StageBarriers {
  uint64_t loaded;   /* for the reducing warps; used only by chunks that they work on */
  uint64_t storable; /* for the storing warp */
  uint64_t vacated;  /* for the loading warp */
};

/* NOLINTBEGIN(bugprone-dynamic-static-initializers): shared memory has no initialiser. */
static __shared__ StageBarriers pipeline_barriers[TCCL_MAX_STAGES];
extern __shared__ __align__(128) char pipeline_stages[];
/* NOLINTEND(bugprone-dynamic-static-initializers) */

/* One thread's place in the pipeline. */
struct Pipeline {
  unsigned stages, stage_bytes;
  unsigned stage;
  uint32_t parities; /* by stage, of the next phase of the barrier that this role waits on */
  int storing;       /* the stage that the last store may still be reading, or -1 */
};

/* For all threads, before a barrier. */
TCCL_INLINE Pipeline open_pipeline(const tccl_dev_comm *comm) {
  if (warp_index() == STORING_WARP && lane_index() < comm->stages) {
    StageBarriers *barriers = &pipeline_barriers[lane_index()];
    ptx::barrier_init(&barriers->loaded, 1);
    ptx::barrier_init(&barriers->storable, REDUCING_WARPS);
    ptx::barrier_init(&barriers->vacated, 1);
    ptx::fence_proxy_shared(); /* the barriers' first values before TMA counts on them */
  }
  /* The phase before a barrier's first counts as complete, so every stage starts vacant. */
  return {comm->stages, comm->chunk_bytes, 0, warp_index() == LOADING_WARP ? ~0U : 0U, -1};
}

TCCL_INLINE void await_stage(Pipeline &pipeline, uint64_t *barrier) {
  ptx::barrier_wait(barrier, pipeline.parities >> pipeline.stage & 1);
  pipeline.parities ^= 1U << pipeline.stage;
}

/* A stage holds a slice from each source. */
TCCL_INLINE uint32_t slice_bytes(const Pipeline &pipeline, const Span &span) {
  uint32_t most = span.sources == 1 ? pipeline.stage_bytes : pipeline.stage_bytes / span.sources;
  return most & ~(most < TCCL_CUT_BYTES ? TCCL_BULK_ALIGNMENT - 1U : TCCL_CUT_BYTES - 1U);
}

/* Calls step(stage's memory, its barriers, offset in the span, bytes) for each chunk. */
template <typename Step>
TCCL_INLINE void for_chunks(Pipeline &pipeline, const Span &span, uint32_t slice, Step step) {
  for (uint64_t offset = 0; offset < span.bytes; offset += slice) {
    step(pipeline_stages + (size_t)(pipeline.stage * pipeline.stage_bytes),
         &pipeline_barriers[pipeline.stage], offset,
         (uint32_t)tccl_min(slice, span.bytes - offset));
    if (++pipeline.stage == pipeline.stages) pipeline.stage = 0;
  }
}

/* For the loading warp, before its lanes load that many bytes in all. */
TCCL_INLINE void expect_load(uint64_t *arrival, uint32_t bytes, uint32_t arrivals) {
  if (lane_index() == 0) {
    ptx::barrier_expect_bytes(arrival, bytes);
    ptx::barrier_arrive(arrival, arrivals);
  }
  __syncwarp();
}

TCCL_INLINE void load_chunks(Pipeline &pipeline, const Span &span, uint32_t slice) {
  bool reduces = span.operation == TCCL_REDUCE_IN_ORDER;
  unsigned source = reduces ? lane_index() + span.first_source : 0;
  if (source >= span.sources) source -= span.sources;
  const char *address = address_of(span, source);
  uint32_t slice_offset = source * slice;
  for_chunks(pipeline, span, slice,
             [&](char *stage, StageBarriers *barriers, uint64_t offset, uint32_t bytes) {
               await_stage(pipeline, &barriers->vacated);
               uint64_t *arrival = reduces ? &barriers->loaded : &barriers->storable;
               expect_load(arrival, bytes * span.sources, reduces ? 1 : REDUCING_WARPS);
               if (lane_index() < span.sources) {
                 ptx::bulk_load(stage + slice_offset, address + offset, bytes, arrival);
               }
             });
}

/* For a reducing warp. */
TCCL_INLINE void hand_to_storing_warp(StageBarriers *barriers) {
  ptx::fence_proxy_shared(); /* this thread's reads and writes of the stage before TMA's */
  __syncwarp();
  if (lane_index() == 0) ptx::barrier_arrive(&barriers->storable, 1);
}

/* A stage's rows, one from each source. */
struct Rows {
  uint4 *table;
  unsigned stride; /* in vectors */
  uint32_t bytes;  /* of each */
  uint64_t offset; /* in the span */
};

/* Calls reduce(rows) for each chunk. */
template <typename Reduce>
TCCL_INLINE void reduce_chunks_with(Pipeline &pipeline, const Span &span, Reduce reduce) {
  uint32_t slice = slice_bytes(pipeline, span);
  for_chunks(pipeline, span, slice,
             [&](char *stage, StageBarriers *barriers, uint64_t offset, uint32_t bytes) {
               await_stage(pipeline, &barriers->loaded);
               reduce(Rows{(uint4 *)stage, slice / VECTOR, bytes, offset});
               hand_to_storing_warp(barriers);
             });
}

/* Into the first row, for any element type and operator. */
TCCL_INLINE void reduce_rows(const Span &span, const Rows &rows) {
  reduce_terms(span.arithmetic,
               Terms<uint4>{rows.table, span.sources, rows.stride, reducing_thread(),
                            REDUCING_THREADS, (rows.bytes + VECTOR - 1) / VECTOR, span.factors});
}

template <tccl_dtype dtype, unsigned count>
TCCL_INLINE void sum_chunks(Pipeline &pipeline, const Span &span) {
  float scale = common_sum_scale(span.arithmetic, count);
  reduce_chunks_with(pipeline, span, [&](const Rows &rows) {
#pragma unroll 1
    for (unsigned column = reducing_thread(); column < rows.bytes / VECTOR;
         column += REDUCING_THREADS) {
      rows.table[column] = common_sum<dtype, count>(
          scale, [&](unsigned row) { return rows.table[row * rows.stride + column]; });
    }
  });
}

/* False unless the span is a common sum of `rows` ranks. */
template <unsigned rows>
TCCL_INLINE bool sum_common_chunks(Pipeline &pipeline, const Span &span) {
  if (span.sources != rows || !tccl_is_common_sum(span.arithmetic, rows)) return false;
  if (span.arithmetic.dtype == TCCL_BFLOAT16) {
    sum_chunks<TCCL_BFLOAT16, rows>(pipeline, span);
  } else if (span.arithmetic.dtype == TCCL_FLOAT16) {
    sum_chunks<TCCL_FLOAT16, rows>(pipeline, span);
  } else {
    sum_chunks<TCCL_FLOAT32, rows>(pipeline, span);
  }
  return true;
}

/* Out of line, so that its many loops do not lie between the steps of every call. */
TCCL_COLD Pipeline reduce_any_chunks(Pipeline pipeline, Span span) {
  reduce_chunks_with(pipeline, span, [&](const Rows &rows) { reduce_rows(span, rows); });
  return pipeline;
}

TCCL_INLINE void reduce_chunks(Pipeline &pipeline, const Span &span) {
  bool common = sum_common_chunks<2>(pipeline, span) || sum_common_chunks<4>(pipeline, span) ||
                sum_common_chunks<8>(pipeline, span);
  if (!common) pipeline = reduce_any_chunks(pipeline, span);
}

TCCL_INLINE void skip_chunks(Pipeline &pipeline, const Span &span) {
  if (span.bytes <= pipeline.stage_bytes) { /* short spans come in numbers, and dividing is slow */
    if (++pipeline.stage == pipeline.stages) pipeline.stage = 0;
  } else {
    pipeline.stage =
        (pipeline.stage + tccl_divide_up(span.bytes, pipeline.stage_bytes)) % pipeline.stages;
  }
}

/* For the storing warp, once every lane's stores from that stage have read it. */
TCCL_INLINE void vacate_stored_stage(Pipeline &pipeline) {
  __syncwarp();
  if (lane_index() == 0 && pipeline.storing >= 0) {
    ptx::barrier_arrive(&pipeline_barriers[pipeline.storing].vacated, 1);
  }
  pipeline.storing = -1;
}

TCCL_INLINE void store_chunks(Pipeline &pipeline, const Span &span, uint32_t slice) {
  bool stores = lane_index() - span.sources < span.destinations;
  for_chunks(pipeline, span, slice,
             [&](char *stage, StageBarriers *barriers, uint64_t offset, uint32_t bytes) {
               await_stage(pipeline, &barriers->storable);
               /* NOLINTBEGIN(clang-analyzer-core.NullPointerArithm): it has a destination. */
               if (stores && span.operation == TCCL_ACCUMULATE) {
                 ptx::bulk_reduce(span.arithmetic, span.address + offset, stage, bytes);
               } else if (stores) {
                 ptx::bulk_store(span.address + offset, stage, bytes);
               }
               /* NOLINTEND(clang-analyzer-core.NullPointerArithm) */
               __syncwarp();
               ptx::bulk_commit();
               ptx::bulk_wait_earlier_read();
               vacate_stored_stage(pipeline);
               pipeline.storing = (int)pipeline.stage;
               if (!span.destinations) vacate_stored_stage(pipeline);
             });
}

/* For all threads. */
TCCL_INLINE void pass_through_pipeline(Pipeline &pipeline, const Span &span) {
  if (warp_index() == LOADING_WARP) {
    load_chunks(pipeline, span, slice_bytes(pipeline, span));
  } else if (warp_index() == STORING_WARP) {
    store_chunks(pipeline, span, slice_bytes(pipeline, span));
  } else if (span.operation == TCCL_REDUCE_IN_ORDER) {
    reduce_chunks(pipeline, span);
  } else {
    skip_chunks(pipeline, span);
  }
}

/* Comes before a publish, or before this CTA's own use of what it stored. Every load has ended
 * before the store that it feeds. */
TCCL_INLINE void drain_pipeline(Pipeline &pipeline) {
  if (warp_index() != STORING_WARP) return;
  ptx::bulk_wait_written();
  ptx::fence_proxy_global(); /* TMA's writes before a flag, and before later loads and sums */
  vacate_stored_stage(pipeline);
}

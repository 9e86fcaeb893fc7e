/* What TMA's 16-byte rule excludes. TMA loads the aligned vectors that hold the bytes, so they pass
 * through the pipeline like any others; the reducing warps shift them into line and store them. */
#pragma once

#include "kernels/pipeline.cuh"
#include "kernels/words.cuh"

constexpr unsigned VECTORS_HELD = 4; /* by each thread, while it shifts a stage */

/* The 16 bytes from `at` on. It reads the whole of the next vector too. */
TCCL_INLINE uint4 read_shifted(const uint4 *vectors, unsigned at) {
  return shifted(vectors[at / VECTOR], vectors[at / VECTOR + 1], at);
}

/* For a whole warp. */
TCCL_INLINE unsigned skew_of(const Span &span, unsigned index) {
  return __shfl_sync(TCCL_ALL_LANES, (unsigned)((uintptr_t)span.address % VECTOR), (int)index);
}

/* For the reducing warps: moves each row's first byte to the row's start. */
TCCL_INLINE void align_rows(const Span &span, const Rows &rows) {
  uint4 held[VECTORS_HELD] = {};
  bool holds[VECTORS_HELD];
  TCCL_UNROLL
  for (unsigned v = 0; v < VECTORS_HELD; v++) {
    unsigned index = v * REDUCING_THREADS + reducing_thread();
    unsigned row = index / rows.stride;
    unsigned skew = skew_of(span, row % TCCL_WARP);
    holds[v] = skew && row < span.sources && (index - row * rows.stride) * VECTOR < rows.bytes;
    if (holds[v]) held[v] = read_shifted(rows.table, index * VECTOR + skew);
  }
  sync_reducing_warps(); /* the neighbours' reads before a vector is overwritten */
  TCCL_UNROLL
  for (unsigned v = 0; v < VECTORS_HELD; v++) {
    if (holds[v]) rows.table[v * REDUCING_THREADS + reducing_thread()] = held[v];
  }
  sync_reducing_warps();
}

/* For the reducing warps: stores the first row, which starts at byte `first`, in whole vectors of
 * the destination and single bytes around them. */
TCCL_INLINE void store_shifted(const Rows &rows, unsigned first, char *destination) {
  unsigned head = min((0 - (unsigned)(uintptr_t)destination) % VECTOR, rows.bytes);
  unsigned vectors = (rows.bytes - head) / VECTOR;
#pragma unroll 1
  for (unsigned v = reducing_thread(); v < vectors; v += REDUCING_THREADS) {
    ((uint4 *)(destination + head))[v] = read_shifted(rows.table, first + head + v * VECTOR);
  }
  unsigned at = reducing_thread() + (reducing_thread() < head ? 0 : vectors * VECTOR);
  if (at < rows.bytes) destination[at] = ((const char *)rows.table)[first + at];
}

/* For all threads. The reducing warps call store(rows) for each chunk, as TMA has loaded it. */
template <typename Store>
TCCL_INLINE void pass_skewed(Pipeline &pipeline, Span span, Store store) {
  unsigned stage_bytes = min(pipeline.stage_bytes, VECTORS_HELD * REDUCING_THREADS * VECTOR);
  unsigned stride = stage_bytes / span.sources / VECTOR;
  uint32_t chunk_bytes = (stride - 1) * VECTOR; /* which leaves room for the skew */
  if (warp_index() == STORING_WARP) {
    span.destinations = 0; /* It only hands the stages back. */
    store_chunks(pipeline, span, chunk_bytes);
    return;
  }
  auto skew = (unsigned)((uintptr_t)span.address % VECTOR);
  for_chunks(pipeline, span, chunk_bytes,
             [&](char *stage, StageBarriers *barriers, uint64_t offset, uint32_t bytes) {
               if (warp_index() != LOADING_WARP) {
                 await_stage(pipeline, &barriers->loaded);
                 store(Rows{(uint4 *)stage, stride, bytes, offset});
                 hand_to_storing_warp(barriers);
                 return;
               }
               uint32_t own =
                   lane_index() < span.sources ? (skew + bytes + VECTOR - 1) & ~(VECTOR - 1) : 0;
               uint32_t all = __reduce_add_sync(TCCL_ALL_LANES, own);
               await_stage(pipeline, &barriers->vacated);
               expect_load(&barriers->loaded, all, 1);
               if (!own) return;
               /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): its lane has a source. */
               const char *from = span.address - skew + offset;
               ptx::bulk_load(stage + (size_t)(lane_index() * stride * VECTOR), from, own,
                              &barriers->loaded);
             });
}

/* For all threads. */
TCCL_COLD Pipeline move_skewed(Pipeline pipeline, Span span) {
  pass_skewed(pipeline, span, [&](const Rows &rows) {
    unsigned first = skew_of(span, 0);
    if (span.operation == TCCL_REDUCE_IN_ORDER) {
      align_rows(span, rows);
      reduce_rows(span, rows);
      sync_reducing_warps(); /* the sums before the neighbours' reads */
      first = 0;
    }
    for (unsigned d = 0; d < span.destinations; d++) {
      store_shifted(rows, first, address_of(span, span.sources + d) + rows.offset);
    }
  });
  return pipeline;
}

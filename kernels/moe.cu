/* The kernels of a mixture of experts. Each row is a span of the TMA pipeline. */
#include "kernels/entries.cuh"
#include "kernels/pipeline.cuh"
#include "kernels/words.cuh"

using tccl_pipeline = Pipeline;

TCCL_INLINE void tccl_drain(Pipeline *pipeline) { drain_pipeline(*pipeline); }

constexpr unsigned TCCL_WARP_THREADS = TCCL_WARP;
TCCL_INLINE unsigned tccl_data_thread() { return reducing_thread(); }
TCCL_INLINE unsigned tccl_data_threads() { return REDUCING_THREADS; }

TCCL_INLINE uint32_t tccl_count_in_order(uint32_t *counters, int32_t index) {
  uint32_t alike = __match_any_sync(TCCL_ALL_LANES, index);
  uint32_t earlier = __popc(alike & ((1U << lane_index()) - 1));
  uint32_t before = index < 0 ? 0 : counters[index];
  __syncwarp();
  if (index >= 0 && !earlier) counters[index] = before + __popc(alike);
  __syncwarp();
  return before + earlier;
}

#include "device/moe_rows.h"

static_assert(TCCL_MOE_MAX_TOP_K + 1 <= TCCL_WARP, "a warp has a lane for each address");

/* For a whole warp. The reducing warps store a sum themselves, which frees its stage sooner. */
TCCL_INLINE Span span_of(const tccl_row_move *move, tccl_row_transfer transfer, bool addressed) {
  Span span = {};
  span.bytes = move->row_bytes;
  span.sources = move->sums ? transfer.count : 1;
  span.destinations = move->sums ? 0 : transfer.count;
  span.operation = move->sums ? TCCL_REDUCE_IN_ORDER : TCCL_COPY;
  if (!addressed) return span;
  unsigned other = move->sums ? lane_index() : lane_index() - 1;
  span.address = other < transfer.count ? tccl_other_row(move, transfer, other)
                                        : tccl_single_row(move, transfer);
  return span;
}

/* A sum's chunks are of equal size, and the same for every token. */
TCCL_INLINE uint32_t slice_of(const Pipeline &pipeline, const tccl_row_move *move) {
  if (!move->sums) return pipeline.stage_bytes;
  uint32_t most = pipeline.stage_bytes / move->most_terms & ~(TCCL_CUT_BYTES - 1U);
  uint32_t chunks = (move->row_bytes + most - 1) / most;
  return ((move->row_bytes + chunks - 1) / chunks + TCCL_CUT_BYTES - 1) & ~(TCCL_CUT_BYTES - 1U);
}

/* Of a column of a stage's rows, which are `slice` apart. */
template <tccl_dtype dtype>
TCCL_INLINE ulonglong2 weighted_sum(const char *column, uint32_t slice, const float *weights,
                                    unsigned count) {
  constexpr unsigned unrolled = 8;
  tccl_word_sums low = {};
  tccl_word_sums high = {};
  auto add = [&] {
    ulonglong2 words = *(const ulonglong2 *)column;
    tccl_add_weighted(dtype, &low, words.x, *weights);
    tccl_add_weighted(dtype, &high, words.y, *weights++);
    column += slice;
  };
  if (count == unrolled) {
    TCCL_UNROLL
    for (unsigned row = 0; row < unrolled; row++) add();
  } else {
#pragma unroll 2
    for (unsigned row = 0; row < count; row++) add();
  }
  return {tccl_round_sums(dtype, &low), tccl_round_sums(dtype, &high)};
}

/* For the reducing warps. A token without experts has nothing to load. */
template <tccl_dtype dtype>
TCCL_INLINE void sum_rows(Pipeline &pipeline, const tccl_row_move *move, uint32_t slice) {
  constexpr uint32_t stride = REDUCING_THREADS * VECTOR;
  const uint32_t first = reducing_thread() * VECTOR;
  const tccl_row_batch *batch = move->batch;
  for (uint32_t t = 0, count = batch->count; t < count; t++) {
    tccl_row_transfer transfer = batch->transfers[t];
    char *row = tccl_single_row(move, transfer);
    if (!transfer.count) {
      TCCL_ROLLED
      for (uint32_t at = first; at < move->row_bytes; at += stride) *(uint4 *)(row + at) = {};
      continue;
    }
    const float *weights = &batch->weights[transfer.first];
    for_chunks(pipeline, span_of(move, transfer, false), slice,
               [&](char *stage, StageBarriers *barriers, uint64_t offset, uint32_t bytes) {
                 await_stage(pipeline, &barriers->loaded);
                 /* The last store follows the fence of the hand-over, which would wait for it. */
                 ulonglong2 sum = {};
                 uint32_t at = first;
                 TCCL_ROLLED
                 for (; at < bytes; at += stride) {
                   sum = weighted_sum<dtype>(stage + at, slice, weights, transfer.count);
                   if (at + stride >= bytes) break;
                   *(ulonglong2 *)(row + offset + at) = sum;
                 }
                 hand_to_storing_warp(barriers);
                 if (at < bytes) *(ulonglong2 *)(row + offset + at) = sum;
               });
  }
}

TCCL_INLINE void tccl_move_aligned_rows(Pipeline *pipeline, const tccl_row_move *move) {
  const tccl_row_transfer *transfer = move->batch->transfers;
  const tccl_row_transfer *end = transfer + move->batch->count;
  uint32_t slice = slice_of(*pipeline, move);
  if (warp_index() == LOADING_WARP) {
    for (; transfer < end; transfer++) {
      if (transfer->count) load_chunks(*pipeline, span_of(move, *transfer, true), slice);
    }
  } else if (warp_index() == STORING_WARP) {
    for (; transfer < end; transfer++) {
      if (transfer->count) store_chunks(*pipeline, span_of(move, *transfer, true), slice);
    }
  } else if (!move->sums) {
    for (; transfer < end; transfer++) skip_chunks(*pipeline, span_of(move, *transfer, false));
  } else if (move->dtype == TCCL_BFLOAT16) {
    sum_rows<TCCL_BFLOAT16>(*pipeline, move, slice);
  } else if (move->dtype == TCCL_FLOAT16) {
    sum_rows<TCCL_FLOAT16>(*pipeline, move, slice);
  } else {
    sum_rows<TCCL_FLOAT32>(*pipeline, move, slice);
  }
}

#include "device/moe_call.h"

template <bool combines>
__global__ void __launch_bounds__(PIPELINE_THREADS, 1)
    tccl_moe(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks,
             TCCL_PARAMETER(tccl_moe_job) job) {
  __shared__ tccl_cta cta;
  __shared__ tccl_moe_shared shared;
  static_assert(sizeof cta + sizeof shared + sizeof pipeline_barriers + TCCL_MOE_PIPELINE_BYTES +
                        TCCL_CUT_BYTES <=
                    227 << 10,
                "a CTA's shared memory holds them");
  Pipeline pipeline = open_pipeline(&launch.comm);
  tccl_moe_view view = {combines, &launch, &job, ptx::in_register(&cta), ptx::in_register(&shared),
                        &pipeline};
  tccl_run_moe(&view, &blocks, blockIdx.x);
}

const void *moe_kernel(bool combines) {
  return combines ? (const void *)tccl_moe<true> : (const void *)tccl_moe<false>;
}

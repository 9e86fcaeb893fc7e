/* The kernels of an all_reduce's norm: inside a one-shot or two-shot call, or after any other. */
#include "kernels/one_shot.cuh"

template <tccl_dtype dtype, unsigned most_ranks>
TCCL_INLINE uint64_t plain_sum(const tccl_launch *launch, const uint64_t *terms,
                               const double * /*factors*/) {
  return sum_word<dtype, most_ranks>(launch->site.ranks, terms, 1);
}

template <tccl_dtype dtype, unsigned shots, unsigned most_ranks>
__global__ void __launch_bounds__(most_threads(most_ranks), 1)
    tccl_one_shot_norm(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_waybill) waybill,
                       TCCL_PARAMETER(tccl_norm_job) norm) {
  __shared__ tccl_cta cta;
  tccl_run_one_shot(&launch, &waybill, &norm, dtype, ptx::in_register(&cta), blockIdx.x, shots,
                    most_ranks, plain_sum<dtype, most_ranks>);
}

template <tccl_dtype dtype>
__global__ void __launch_bounds__(TCCL_ONE_SHOT_MAX_THREADS, 2)
    tccl_norm_alone(TCCL_PARAMETER(tccl_norm_job) norm) {
  __shared__ float lanes[TCCL_NORM_GROUP];
  tccl_follow_earlier();
  tccl_norm_rows(&norm, dtype, lanes, blockIdx.x, gridDim.x);
}

template <tccl_dtype dtype, unsigned shots, unsigned most_ranks>
static NormKernels kernels_of() {
  return {tccl_one_shot_norm<dtype, shots, most_ranks>, tccl_norm_alone<dtype>,
          most_threads(most_ranks)};
}

template <tccl_dtype dtype, unsigned shots>
static NormKernels typed_kernels(unsigned ranks) {
  if (ranks <= 2) return kernels_of<dtype, shots, fewest_ranks(shots)>();
  if (ranks <= 4) return kernels_of<dtype, shots, 4>();
  return ranks <= 8 ? kernels_of<dtype, shots, 8>() : kernels_of<dtype, shots, TCCL_MAX_RANKS>();
}

template <unsigned shots>
static NormKernels kernels_for(unsigned dtype, unsigned ranks) {
  if (dtype == TCCL_BFLOAT16) return typed_kernels<TCCL_BFLOAT16, shots>(ranks);
  return dtype == TCCL_FLOAT16 ? typed_kernels<TCCL_FLOAT16, shots>(ranks)
                               : typed_kernels<TCCL_FLOAT32, shots>(ranks);
}

NormKernels norm_kernels(unsigned dtype, unsigned shots, unsigned ranks) {
  return shots == 2 ? kernels_for<2>(dtype, ranks) : kernels_for<1>(dtype, ranks);
}

/* The kernels of one-shot and two-shot calls. */
#include "kernels/one_shot.cuh"

template <tccl_dtype dtype, unsigned shots, unsigned most_ranks>
__global__ void __launch_bounds__(most_threads(most_ranks), 1)
    tccl_one_shot(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_waybill) waybill) {
  __shared__ tccl_cta cta;
  tccl_run_one_shot(&launch, &waybill, nullptr, dtype, ptx::in_register(&cta), blockIdx.x, shots,
                    most_ranks, fold_word<dtype, most_ranks>);
}

template <tccl_dtype dtype, unsigned shots, unsigned most_ranks>
static OneShotKernel kernel_of() {
  return {tccl_one_shot<dtype, shots, most_ranks>, most_threads(most_ranks)};
}

template <tccl_dtype dtype, unsigned shots>
static OneShotKernel common_kernel(unsigned ranks) {
  if (ranks <= 2) return kernel_of<dtype, shots, fewest_ranks(shots)>();
  return ranks <= 4 ? kernel_of<dtype, shots, 4>() : kernel_of<dtype, shots, 8>();
}

template <unsigned shots>
static OneShotKernel kernel_for(tccl_arithmetic arithmetic, unsigned ranks) {
  if (ranks > 8 || !is_common_sum(arithmetic, ranks)) {
    return ranks <= 4 ? kernel_of<ANY_REDUCTION, shots, 4>()
                      : kernel_of<ANY_REDUCTION, shots, TCCL_MAX_RANKS>();
  }
  if (arithmetic.dtype == TCCL_BFLOAT16) return common_kernel<TCCL_BFLOAT16, shots>(ranks);
  return arithmetic.dtype == TCCL_FLOAT16 ? common_kernel<TCCL_FLOAT16, shots>(ranks)
                                          : common_kernel<TCCL_FLOAT32, shots>(ranks);
}

OneShotKernel one_shot_kernel(tccl_arithmetic arithmetic, unsigned shots, unsigned ranks) {
  return shots == 2 ? kernel_for<2>(arithmetic, ranks) : kernel_for<1>(arithmetic, ranks);
}

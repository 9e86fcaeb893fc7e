/* The kernels of an all_reduce's norm: as an LL call's epilogue, or after any other. */
#include "kernels/ll.cuh"

template <tccl_dtype dtype, unsigned most_ranks>
TCCL_INLINE uint64_t plain_sum(const tccl_launch *launch, const uint64_t *terms,
                               const double * /*factors*/) {
  return sum_word<dtype, most_ranks>(launch->comm.ranks, terms, 1);
}

template <tccl_dtype dtype, tccl_algorithm algorithm, unsigned most_ranks>
__global__ void __launch_bounds__(most_threads(most_ranks), 1)
    tccl_ll_norm(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_ll_program) program,
                 TCCL_PARAMETER(tccl_norm_job) norm) {
  __shared__ tccl_cta cta;
  tccl_run_ll({algorithm, most_ranks, plain_sum<dtype, most_ranks>, true, &launch, &program,
               ptx::in_register(&cta), blockIdx.x},
              {&norm, dtype});
}

template <tccl_dtype dtype>
__global__ void __launch_bounds__(TCCL_LL_MAX_THREADS, 2)
    tccl_norm_alone(TCCL_PARAMETER(tccl_norm_job) norm) {
  __shared__ float lanes[TCCL_NORM_GROUP];
  tccl_dependent_launch_wait();
  tccl_norm_rows(&norm, dtype, lanes, blockIdx.x, gridDim.x);
}

const void *norm_kernel(unsigned dtype) {
  if (dtype == TCCL_BFLOAT16) return (const void *)tccl_norm_alone<TCCL_BFLOAT16>;
  return dtype == TCCL_FLOAT16 ? (const void *)tccl_norm_alone<TCCL_FLOAT16>
                               : (const void *)tccl_norm_alone<TCCL_FLOAT32>;
}

template <tccl_dtype dtype, tccl_algorithm algorithm, unsigned most_ranks>
static Kernel kernel_of() {
  return {(const void *)tccl_ll_norm<dtype, algorithm, most_ranks>, most_threads(most_ranks)};
}

/* A norm's sum is a Lamport call up to 8 ranks. */
template <tccl_dtype dtype, tccl_algorithm algorithm, bool sharded, bool lamport>
static Kernel typed_kernel(unsigned ranks) {
  if constexpr (lamport) {
    if (ranks <= 2) return kernel_of<dtype, algorithm, TCCL_FEWEST_RANKS(sharded)>();
    return ranks <= 4 ? kernel_of<dtype, algorithm, 4>() : kernel_of<dtype, algorithm, 8>();
  } else {
    return kernel_of<dtype, algorithm, TCCL_MAX_RANKS>();
  }
}

template <tccl_algorithm algorithm, bool... kind>
static Kernel kernel_for(unsigned dtype, unsigned ranks) {
  if (dtype == TCCL_BFLOAT16) return typed_kernel<TCCL_BFLOAT16, algorithm, kind...>(ranks);
  return dtype == TCCL_FLOAT16 ? typed_kernel<TCCL_FLOAT16, algorithm, kind...>(ranks)
                               : typed_kernel<TCCL_FLOAT32, algorithm, kind...>(ranks);
}

Kernel ll_norm_kernel(tccl_algorithm algorithm, unsigned dtype, unsigned ranks) {
#define RETURN_KERNEL(NAME, name, sharded, lamport, ...) \
  if (algorithm == TCCL_ALGORITHM_##NAME)                \
    return kernel_for<TCCL_ALGORITHM_##NAME, sharded, lamport>(dtype, ranks);
  TCCL_ALGORITHMS(RETURN_KERNEL, TCCL_SKIP_ROW, TCCL_SKIP_ROW)
  return {};
}

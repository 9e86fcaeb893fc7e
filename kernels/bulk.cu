/* The kernels of direct and staged calls. */
#include "kernels/bulk.cuh"

__global__ void __launch_bounds__(MOVER_THREADS, 1)
    tccl_bulk(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks,
              TCCL_PARAMETER(tccl_program) direct, TCCL_PARAMETER(tccl_program) staged) {
  __shared__ tccl_cta cta;
  Ring ring = open_ring(&launch.site);
  const tccl_program *programs = share_programs({&direct, &staged});
  tccl_run_bulk(&launch, &blocks, &programs[0], &programs[1], nullptr, nullptr,
                ptx::in_register(&cta), &ring, blockIdx.x);
}

__global__ void __launch_bounds__(MOVER_THREADS, 1)
    tccl_bulk_accumulating(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks,
                           TCCL_PARAMETER(tccl_program) direct, TCCL_PARAMETER(tccl_program) staged,
                           TCCL_PARAMETER(tccl_program) accumulating) {
  __shared__ tccl_cta cta;
  Ring ring = open_ring(&launch.site);
  const tccl_program *programs = share_programs({&direct, &staged, &accumulating});
  tccl_run_bulk(&launch, &blocks, &programs[0], &programs[1], &programs[2], nullptr,
                ptx::in_register(&cta), &ring, blockIdx.x);
}

__global__ void __launch_bounds__(TCCL_WARP)
    tccl_gate(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks) {
  __shared__ tccl_cta cta;
  tccl_run_gate(&launch, launch.signature.shots ? nullptr : &blocks, &cta);
}

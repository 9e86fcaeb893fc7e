/* The kernels' entry points, for launch.cu. Each kind is compiled in a file of its own. */
#pragma once

#include <type_traits>

#include "device/launch.h"

/* Read in place from constant memory, even through a pointer. */
#define TCCL_PARAMETER(type) const __grid_constant__ type

struct Kernel {
  const void *entry;
  unsigned most_threads;
};

template <auto value>
using Constant = std::integral_constant<decltype(value), value>;

/* These pass `choose` a constant, with which it names a kernel. */
template <typename Choose>
auto for_float_type(unsigned dtype, Choose choose) {
  if (dtype == TCCL_BFLOAT16) return choose(Constant<TCCL_BFLOAT16>{});
  return dtype == TCCL_FLOAT16 ? choose(Constant<TCCL_FLOAT16>{})
                               : choose(Constant<TCCL_FLOAT32>{});
}

template <unsigned fewest, typename Choose>
auto for_most_ranks(unsigned ranks, Choose choose) {
  if (ranks <= 2) return choose(Constant<fewest>{});
  return ranks <= 4 ? choose(Constant<4U>{}) : choose(Constant<8U>{});
}

/* Takes a launch and an LL program. It is unrolled for this reduction, and any of them can copy. */
Kernel ll_kernel(tccl_algorithm algorithm, tccl_arithmetic arithmetic, unsigned ranks);

/* For bfloat16, float16 or float32. The first takes those and a norm, the second only that, or with
 * `vectors` a VectorNorm. */
Kernel ll_norm_kernel(tccl_algorithm algorithm, unsigned dtype, unsigned ranks);
const void *norm_kernel(unsigned dtype, bool vectors);

/* The CTA of a pull or of a norm by vectors takes half an SM. One that takes all of it waits for
 * every CTA of the kernel before it to leave. */
constexpr unsigned TCCL_VECTOR_THREADS = 512;

inline bool norms_by_vectors(const tccl_norm_job &norm) {
  return tccl_is_vector_row(norm.row_bytes) && tccl_norm_alignment(&norm) % TCCL_VECTOR_BYTES == 0;
}

/* A CTA's threads form teams of whole warps, and each team holds a row at a time. */
struct VectorNorm : tccl_norm_job {
  unsigned team_shift; /* a team has 2 to this power of threads */
  unsigned cta_rows;
};

/* For the same types, and any of them can gather. Takes a launch, a pull program and a VectorNorm.
 */
const void *pull_kernel(tccl_pull_form form, unsigned dtype, unsigned ranks, bool with_norm);

/* Takes a launch, blocks, the algorithm's programs, and its parts or else a pace. */
const void *bulk_kernel(tccl_algorithm algorithm);

/* Takes a launch, blocks and a tccl_moe_job. */
const void *moe_kernel(bool combines);

extern "C" {

__global__ void tccl_gate(TCCL_PARAMETER(tccl_launch) launch, TCCL_PARAMETER(tccl_blocks) blocks);

__global__ void tccl_receive_gate(TCCL_PARAMETER(tccl_dev_comm) comm,
                                  TCCL_PARAMETER(tccl_batch) batch);

__global__ void tccl_exchange(TCCL_PARAMETER(tccl_dev_comm) comm, TCCL_PARAMETER(tccl_batch) batch);

__global__ void tccl_exchange_ll_messages(TCCL_PARAMETER(tccl_dev_comm) comm,
                                          TCCL_PARAMETER(tccl_batch) batch);
}

/* The CUDA engine, as the files of this folder share it. */
#pragma once

#include <stdio.h>

#include "bootstrap/steps.h"
#include "engine/cuda/order.h"
#include "engine/cuda/topology.h"
#include "engine/tombstones.h"

/* A channel has room for whole pieces on that many lanes, and has them on any GPU. */
enum { TCCL_FEW_LANES = 8 };

typedef struct tccl_gpu_info {
  tccl_gpu gpu;
  uint64_t workspace_bytes;
  int device; /* for the ranks of a local group */
} tccl_gpu_info;

/* What an engine's collectives may take of the GPU, for gate.c. */
typedef struct tccl_occupancy {
  int sharers; /* 0 unless it is counted */
  int most_ctas;
  int eager_ctas;            /* of its largest call without a gate, since it was last seen idle */
  int captured_ctas;         /* the same in any graph, for good */
  unsigned long long stream; /* of its last eager call, which follows all the others */
  LIST_ENTRY(tccl_cuda) link;
} tccl_occupancy;

typedef struct tccl_cuda {
  tccl_engine base;
  bool local; /* as the bootstrap's */

  /* For one set-up at a time. */
  tccl_gpu_info infos[TCCL_MAX_RANKS];
  uint32_t infos_read;
  unsigned resumptions; /* each has keys of its own in the store */
  unsigned steps;       /* likewise */

  pthread_mutex_t launch_lock;
  tccl_occupancy occupancy;
  tccl_order collectives;
  tccl_order channels[2][TCCL_MAX_RANKS];
  tccl_tombstone tombstone; /* once a captured engine is closed */
  bool tombstone_armed;
} tccl_cuda;

static inline tccl_cuda *tccl_cuda_of(tccl_engine *engine) { return (tccl_cuda *)engine; }

/* Its name lasts until this thread's next step. */
static inline tccl_step tccl_cuda_step(tccl_cuda *cuda, const char *kind, unsigned number) {
  static _Thread_local char name[32];
  (void)snprintf(name, sizeof name, "%s/%u", kind, number);
  return (tccl_step){cuda->base.config.bootstrap, name, sizeof *cuda->infos, cuda->infos};
}

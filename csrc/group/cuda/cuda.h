/* A group's CUDA side, as the files of this folder share it. */
#ifndef TCCL_GROUP_CUDA_CUDA_H
#define TCCL_GROUP_CUDA_CUDA_H

#include "group/cuda/order.h"
#include "group/cuda/topology.h"
#include "group/request.h"
#include "group/tombstones.h"

typedef struct tccl_gpu_card {
  tccl_gpu gpu;
  tccl_handle workspace;
  /* For the ranks of a local group. */
  char *workspace_address;
  int device;
} tccl_gpu_card;

typedef struct tccl_cuda {
  tccl_side *side;
  tccl_side remains; /* what `side` points to once the group is destroyed */
  bool local;        /* as the group's */
  LIST_ENTRY(tccl_cuda) link;

  /* Under the group's set-up lock. */
  tccl_gpu_card cards[TCCL_MAX_RANKS];
  uint32_t cards_read;
  unsigned resumptions;    /* each has keys of its own in the store */
  unsigned meetings;       /* likewise */
  _Atomic uint32_t mapped; /* the ranks whose workspaces are */
  int demand;              /* the CTAs that the group's ranks on this GPU could have waiting */

  pthread_mutex_t launch_lock;
  tccl_order collectives;
  tccl_order channels[2][TCCL_MAX_RANKS];
  _Atomic bool captured;    /* ever */
  tccl_tombstone tombstone; /* if so, once the group is destroyed */
  bool tombstone_armed;
} tccl_cuda;

/* The sum of the open groups' demands. */
extern _Atomic int tccl_cuda_demand;

/* A tccl_blocking_run, on a stream of its own. */
tccl_status tccl_cuda_run_blocking(tccl_side *side, const tccl_request *request,
                                   const tccl_schedule *schedule);

#endif

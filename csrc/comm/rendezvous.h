/* How the ranks of a new group find each other. */
#pragma once

#include "comm/options.h"
#include "comm/watchdog.h"

/* What the ranks compare. */
typedef struct tccl_introduction {
  tccl_options options;
  uint64_t tunings_hash, host_only;
} tccl_introduction;

/* What came of that, alike on all ranks. */
typedef struct tccl_comparison {
  uint32_t tuned_apart;   /* the ranks whose tunings are not rank 0's */
  uint32_t without_cuda;  /* the ranks whose build has no CUDA engine */
  unsigned operator_ctas; /* the lowest */
  bool host_only;         /* all are */
} tccl_comparison;

/* Leaves the group connected and watched, or says with TCCL_HANDED_ON why it cannot be. `own` is
 * this rank's status so far, which all ranks then share. */
tccl_status tccl_rendezvous(tccl_watched *group, const tccl_introduction *introduction,
                            tccl_status own, tccl_comparison *comparison);

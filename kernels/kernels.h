/* The Hopper engine, as the C core sees it. */
#pragma once

#include "device/launch.h"
#include "plan/schedule.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loads on the current device every kernel that a group of this size may need. A lazy load could
 * wait for a kernel that is waiting. */
tccl_status tccl_hopper_load(unsigned ranks);

/* Launches one collective, behind its gate and before its norm if it has those. */
tccl_status tccl_hopper_run(const tccl_launch *launch, const tccl_blocks *blocks,
                            const tccl_extras *extras, const tccl_schedule *schedule, void *stream);

tccl_status tccl_hopper_exchange(const tccl_dev_comm *comm, const tccl_batch *batch, void *stream);

#ifdef __cplusplus
}
#endif

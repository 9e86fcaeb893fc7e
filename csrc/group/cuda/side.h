/* A group's CUDA side, as the rest of the group sees it. A build without CUDA has absent.c. */
#ifndef TCCL_GROUP_CUDA_SIDE_H
#define TCCL_GROUP_CUDA_SIDE_H

#include "group/failure.h"

/* These two are for a side that is not handed on as a whole, and whose ranks all have the engine.
 */
tccl_status tccl_cuda_open(tccl_group *group, int device, void *stream);
tccl_status tccl_cuda_connect(tccl_group *group, unsigned peer, int device, void *stream);

/* For local groups. The first gives the devices access to each other. The last takes checked calls,
 * one for each rank. */
tccl_status tccl_cuda_join(const int *devices, unsigned count);
tccl_status tccl_cuda_open_local(tccl_group *group, int device);
tccl_status tccl_cuda_call_local(tccl_group *const *ranks, const tccl_call *calls,
                                 void *const *streams);

/* Whether the eager collectives so far have ended, and if asked, the messages too. */
bool tccl_cuda_idle(tccl_group *group, bool with_messages);

bool tccl_cuda_captured(const tccl_group *group);

/* Whether no group has eager work in flight, or messages in a graph, on any other device. */
bool tccl_cuda_all_idle(int ignored_device);

/* For a group that is being destroyed. Waits for its replays, of which the host knows nothing, and
 * returns whether its device is idle. */
bool tccl_cuda_settle(tccl_host_wait *wait);

/* The memory that the side holds on its GPU. */
uint64_t tccl_cuda_bytes(const tccl_group *group);

/* Stops the side, without waiting for the device. Its memory and its mailbox remain. `quiet`
 * says that its kernels have ended. */
void tccl_cuda_close(tccl_group *group, bool quiet);

/* Frees the remains of all closed sides, which waits for their devices. False if there are none. */
bool tccl_cuda_free_remains(void);

#endif

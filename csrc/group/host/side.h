/* The memory of a group's host side. */
#ifndef TCCL_GROUP_HOST_SIDE_H
#define TCCL_GROUP_HOST_SIDE_H

#include "group/failure.h"

/* For a linked group: shares the workspaces and tests them. A failure is the group's. */
tccl_status tccl_host_open(tccl_group *group);

/* Also after an open that failed or never came. */
void tccl_host_close(tccl_group *group);

/* Lets the engine's waits on this thread be interrupted, until this is called with NULL. */
void tccl_poll_after_sleep(tccl_host_wait *wait);

#endif

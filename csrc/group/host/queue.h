/* A group's host collectives in one order, and its barriers in another. A blocking call runs on its
 * caller's thread when its turn has come, and the others on a thread that starts with the first. */
#ifndef TCCL_GROUP_HOST_QUEUE_H
#define TCCL_GROUP_HOST_QUEUE_H

#include "group/group.h"

tccl_status tccl_queue_create(tccl_group *group);

/* Whether every call so far has ended. */
bool tccl_queue_idle(tccl_group *group);

/* For idle queues, or none. */
void tccl_queue_destroy(tccl_group *group);

#endif

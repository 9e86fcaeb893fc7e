/* A group's host messages. A thread that starts with the first of them runs the courier. */
#ifndef TCCL_GROUP_HOST_POST_H
#define TCCL_GROUP_HOST_POST_H

#include "group/group.h"

tccl_status tccl_post_office_create(tccl_group *group);

/* Starts every message's timeout. */
void tccl_post_office_await_all(tccl_group *group);

/* Whether every message so far has ended. */
bool tccl_post_office_idle(tccl_group *group);

/* For an idle one, or none. */
void tccl_post_office_destroy(tccl_group *group);

#endif

/* Where a call's buffers are, and whether they may be there. */
#pragma once

#include "comm/arguments.h"

/* As tccl_call_overlaps. */
bool tccl_buffers_collide(const tccl_shape *shape, const tccl_call *call);

/* For a request that has its shape and a launch without buffers. */
tccl_status tccl_add_buffers(const tccl_call *call, tccl_request *request);

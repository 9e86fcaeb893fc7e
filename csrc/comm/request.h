/* A caller's tccl_call, checked and turned into what an engine runs. */
#pragma once

#include "comm/arguments.h"

tccl_status tccl_make_request(const tccl_member *member, const tccl_call *call,
                              tccl_request *request);

/* As tccl_call_overlaps. */
bool tccl_buffers_overlap(const tccl_member *member, const tccl_call *call);

/* A call's norm or pacing, checked and copied. */
#pragma once

#include "comm/arguments.h"

/* For a request that has its shape and launch. Pacing becomes part of both. */
tccl_status tccl_add_extras(const tccl_member *member, const tccl_call *call,
                            tccl_request *request);

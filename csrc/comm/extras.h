/* A call's norm or pacing, checked and copied. */
#ifndef TCCL_COMM_EXTRAS_H
#define TCCL_COMM_EXTRAS_H

#include "comm/arguments.h"

/* For a request that has its shape and launch. Pacing becomes part of both. */
tccl_status tccl_add_extras(const tccl_member *member, const tccl_call *call,
                            tccl_request *request);

#endif

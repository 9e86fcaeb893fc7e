/* Host memory that processes share by descriptor. It has no name, so nothing is left behind. */
#pragma once

#include "include/tccl.h"

/* All zeros. Pages take memory only once they are touched. */
tccl_status tccl_host_create(uint64_t bytes, int *descriptor);

/* The threads of one process get one address for it, as ThreadSanitizer needs. */
tccl_status tccl_host_map(int descriptor, char **base);
void tccl_host_unmap(const char *base);

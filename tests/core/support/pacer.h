/* The other end of a paced call: a producer of its input, or a consumer of its output. */
#pragma once

#include "tests/core/support/team.h"

/* Queues the call and plays that part. A reduction's input is garbage until its window's turn. A
 * consumer that `peeks` checks that a window never changes once its counter is full. */
tccl_status run_paced(const member *self, tccl_call call, tccl_pacing pacing, bool peeks);

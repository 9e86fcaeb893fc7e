/* The last step of an engine's set-up: changing data between every pair of ranks, on every path.
 * One GPU hides a missing fence or a broken link; here it shows before a model runs. */
#pragma once

#include "comm/arguments.h"

enum { TCCL_PAIR_TEST_CALLS = 7 };

/* The epoch before the caller's first call. */
static inline uint64_t tccl_first_epoch(const tccl_engine *engine) {
  return engine->config.start_epoch + TCCL_PAIR_TEST_CALLS;
}

tccl_status tccl_test_pairs(tccl_engine *engine, const tccl_member *member);

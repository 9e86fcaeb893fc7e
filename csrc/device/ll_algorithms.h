/* The LL algorithms, by their rows. When the words of its program have been sent, each has:
 *
 *   tccl_NAME_body     for all threads: the rest of the call, up to its output
 *   tccl_NAME_result   for an epilogue: takes an all_reduce's result at an offset, once for each
 * word
 */
#pragma once

#include "device/algorithms/one_shot.h"
#include "device/algorithms/two_shot.h"

#define TCCL_RUN_LL_BODY(NAME, name, ...) \
  if (call->algorithm == TCCL_ALGORITHM_##NAME) tccl_##name##_body(call);
#define TCCL_RETURN_RESULT(NAME, name, ...) \
  if (call->algorithm == TCCL_ALGORITHM_##NAME) return tccl_##name##_result(call, offset, result);

TCCL_INLINE bool tccl_ll_result(const tccl_ll_call *call, uint32_t offset, uint64_t *result) {
  TCCL_ALGORITHMS(TCCL_RETURN_RESULT, TCCL_SKIP_ROW, TCCL_SKIP_ROW)
  return false;
}

TCCL_INLINE void tccl_ll_body(const tccl_ll_call *call) {
  TCCL_ALGORITHMS(TCCL_RUN_LL_BODY, TCCL_SKIP_ROW, TCCL_SKIP_ROW)
}

/* One-shot: each rank has pushed its words to all that need them, and combines those it gets. */
#pragma once

#include "device/ll_buffer.h"

TCCL_INLINE void tccl_one_shot_body(const tccl_ll_call *call) {
  if (call->has_epilogue) return;
  uint64_t result = 0;
  for (tccl_word word = call->received;
       word.bytes && tccl_receive_word(call, &word, call->program->reduces, &result);
       tccl_next_word(call->launch, &call->program->received, false, &word)) {
    tccl_write_output(call->launch, &word, result);
  }
}

TCCL_INLINE bool tccl_one_shot_result(const tccl_ll_call *call, uint32_t offset, uint64_t *result) {
  tccl_word word = {call->program->received.entries[0], 0, offset, TCCL_WORD_BYTES};
  return tccl_receive_word(call, &word, true, result);
}

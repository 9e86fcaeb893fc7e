#include "comm/arguments.h"

#include <inttypes.h>

tccl_status tccl_check_buffer(const tccl_call *call, const char *name, tccl_range range) {
  size_t element_bytes = tccl_dtype_of(call->dtype)->bytes;
  if (range.begin == range.end) return TCCL_OK;
  TCCL_REQUIRE(range.begin, "%s is NULL, but must hold %" PRIu64 " bytes", name, range.end);
  TCCL_REQUIRE(range.begin % element_bytes == 0, "%s must be aligned to its elements' %zu bytes",
               name, element_bytes);
  return TCCL_OK;
}

tccl_status tccl_check_peer(const tccl_member *member, int peer) {
  TCCL_REQUIRE((unsigned)peer < member->ranks, "peer is %d, but must be a rank from 0 to %u", peer,
               member->ranks - 1);
  return TCCL_OK;
}

tccl_status tccl_check_messages(const tccl_member *member, int device, const tccl_message *messages,
                                size_t count) {
  for (size_t m = 0; m < count; m++) {
    const tccl_message *message = &messages[m];
    TCCL_TRY(tccl_require_unused("message", message->reserved, sizeof message->reserved));
    bool from_anyone = device == TCCL_HOST && !message->send && message->peer == TCCL_ANY_PEER;
    if (!from_anyone) TCCL_TRY(tccl_check_peer(member, message->peer));
    TCCL_REQUIRE(message->buffer || !message->bytes,
                 "buffer is NULL, but must hold %" PRIu64 " bytes", message->bytes);
  }
  return TCCL_OK;
}

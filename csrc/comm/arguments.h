/* Checks of a caller's arguments. TCCL_BAD_ARGUMENT names the argument and what was expected. */
#pragma once

#include "comm/options.h"

/* All of a group that decides whether an argument is good. */
typedef struct tccl_member {
  unsigned rank, ranks;
  tccl_options options;
} tccl_member;

tccl_status tccl_check_buffer(const tccl_call *call, const char *name, tccl_range range);
tccl_status tccl_check_peer(const tccl_member *member, int peer);
tccl_status tccl_check_messages(const tccl_member *member, int device, const tccl_message *messages,
                                size_t count);

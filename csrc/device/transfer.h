/* The one data operation: combine sources into destinations. After this header, and before
 * bulk_call.h, an engine defines:
 *
 *   tccl_pipeline   one thread's state between transfers
 *   tccl_move    starts a transfer; all threads call it, and it may outlast the call. The entry's
 *                operation is passed apart, so that each call compiles only those that it can meet
 *   tccl_drain   completes this thread's part of all transfers; a barrier then completes them all
 */
#pragma once

#include "device/cta.h"

typedef struct tccl_transfer {
  const tccl_program *program;
  const tccl_entry *entry;
  uint64_t position, bytes; /* within the entry */
  uint64_t slots_offset;    /* of this window's slots in a workspace */
} tccl_transfer;

/* The address in the entry's region number `index`: sources first, then destinations. */
TCCL_INLINE char *tccl_address(const tccl_cta *cta, const tccl_transfer *transfer, unsigned index) {
  tccl_region region = transfer->program->regions[transfer->entry->first_region + index];
  if (region.buffer == TCCL_STAGING) {
    return cta->workspaces[region.rank] + transfer->slots_offset +
           (uint64_t)region.offset * transfer->program->window;
  }
  return cta->buffers[region.rank][region.buffer] + region.offset + transfer->position;
}

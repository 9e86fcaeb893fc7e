/* How a rank's buffers become reachable for its peers, behind the calls that use them.
 *
 * The owner offers a segment part by part, and each peer answers once the part is mapped and its
 * device's table is written. Then the owner grants the segment in its own device's table. Kernels
 * read that grant, so a captured call turns direct without a new capture. */
#pragma once

#include "bootstrap/bootstrap.h"
#include "memory/driver.h"

/* One rank's memory of one kind. */
typedef struct tccl_memory {
  const tccl_bootstrap *bootstrap;
  unsigned engine; /* tells the kinds apart in messages */
  const tccl_driver *driver;
  int device;
  bool shares;
  uint64_t share_limit_bytes; /* or 0 for the default */
} tccl_memory;

typedef struct tccl_sharer tccl_sharer;

/* `memory` must outlive the sharer. `table` is in it. */
tccl_status tccl_sharing_start(const tccl_memory *memory, tccl_segment_table *table,
                               tccl_sharer **sharer);

/* No library thread touches the table after this. Mappings that only it needed await a trim. */
void tccl_sharing_stop(tccl_sharer *sharer);

/* Fills in where the launch's buffers are, and why it would be staged. Starts sharing them. */
void tccl_locate(tccl_sharer *sharer, const uint64_t bytes[2], tccl_launch *launch);

/* After that, for a buffer whose blocks lie at those offsets. Its own location then says only
 * whether all might be shared. */
void tccl_locate_blocks(tccl_sharer *sharer, tccl_buffer buffer, const uint64_t *offsets,
                        const uint64_t *bytes, tccl_launch *launch);

/* The same for each part. The launch's own locations say only whether all might be shared. */
void tccl_locate_parts(tccl_sharer *sharer, tccl_parts *parts, tccl_launch *launch);

/* For the mapping thread: an offer, an answer to one, or a prompt to make one. */
void tccl_handle_offer_message(const tccl_control_message *message, int descriptor);

/* Whether any sharer has a rank in that process. */
bool tccl_shares_with(uint64_t process);

/* For the mapping thread. CUDA may refuse to map new memory while older memory from the same
 * address of its owner is still open, so after a trim the owners are asked to offer again. */
void tccl_invite_retries(void);

/* In a forked child. */
void tccl_sharers_disown(void);

/* Takes back the grants that a graph could still read, and if asked, those for eager calls too. */
tccl_status tccl_void_grants(uint32_t slot, uint32_t generation, bool eager);

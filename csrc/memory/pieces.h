/* The pieces under a buffer, retained while a call keeps them mapped.
 *
 * An allocator may unmap pieces first and report it afterwards. No other thread may therefore ask
 * the driver about their addresses: that races with the unmapping. */
#pragma once

#include "memory/driver.h"

/* In the order of their addresses. */
typedef struct tccl_pieces {
  tccl_piece *items;
  size_t count;
} tccl_pieces;

/* On a failure it retains nothing. */
tccl_status tccl_pieces_retain(const tccl_driver *driver, int device, tccl_range buffer,
                               tccl_pieces *pieces);

void tccl_pieces_release(const tccl_driver *driver, int device, tccl_pieces *pieces);

/* The one that holds `address`, which one of them must. */
const tccl_piece *tccl_piece_at(const tccl_pieces *pieces, uint64_t address);

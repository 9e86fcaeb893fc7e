/* Words of a floating sum travel bare, with no tag to double their bytes. A Lamport buffer is all
 * zeros between calls, a word is sent inverted, and the receiver polls it until it is not zero.
 * That spares the word of all ones, which holds only NaNs.
 *
 * The receiver clears each word that it has taken. The sender writes there two calls later at the
 * earliest: after it has read the receiver's next announcement, which follows this launch's end.
 * No fence orders the two: that end has put the zeros in the L2, where peers' writes land too. */
#pragma once

#include "device/cta.h"

/* The same values, as far as NaNs are alike, in a word that can be sent. */
TCCL_INLINE uint64_t tccl_lamport_sendable(uint64_t data) {
  return data == UINT64_MAX ? data - 1 : data;
}

TCCL_INLINE void tccl_lamport_store(bool wanted, char *word, uint64_t data) {
  if (wanted) tccl_store_relaxed((uint64_t *)word, ~tccl_lamport_sendable(data));
}

/* All ones until it has arrived, and zeros unless it is `wanted`. */
TCCL_INLINE uint64_t tccl_lamport_load(bool wanted, const char *word) {
  uint64_t inverted = UINT64_MAX;
  if (wanted) inverted = tccl_load_relaxed((const uint64_t *)word);
  return ~inverted;
}

TCCL_INLINE void tccl_lamport_clear(bool wanted, char *word) {
  if (wanted) tccl_store_relaxed((uint64_t *)word, 0);
}

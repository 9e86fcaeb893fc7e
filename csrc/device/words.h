/* How the threads of a call share out its 8-byte words. Before this header an engine defines:
 *
 *   tccl_data_thread(s)               this thread's number among those that carry data
 *   TCCL_WARP_THREADS                 the data threads that work in step, on neighbouring words
 *   tccl_read_word, tccl_write_word   up to 8 bytes at any address
 *   tccl_prefetch_in_grid             a hint, for all threads of all CTAs
 *
 * `sharded` is the algorithm's. Where it is a constant, a call pays nothing for the other kind.
 */
#pragma once

#include "device/cta.h"

TCCL_INLINE unsigned tccl_data_warps(void) { return tccl_data_threads() / TCCL_WARP_THREADS; }
TCCL_INLINE unsigned tccl_data_warp(void) { return tccl_data_thread() / TCCL_WARP_THREADS; }

/* A thread's place among the words of some entries. */
typedef struct tccl_word {
  tccl_ll_entry entry;
  unsigned index;
  uint32_t offset;
  uint32_t bytes; /* 0 past the last word */
} tccl_word;

/* In a sharded call the CTAs take turns, so that all of them reduce a part of the one shard. */
TCCL_INLINE unsigned tccl_data_warp_in_grid(const tccl_launch *launch, unsigned cta_index,
                                            bool sharded) {
  return sharded ? tccl_data_warp() * launch->signature.ctas + cta_index
                 : cta_index * tccl_data_warps() + tccl_data_warp();
}

TCCL_INLINE uint32_t tccl_word_stride(const tccl_launch *launch) {
  return launch->signature.ctas * tccl_data_threads() * TCCL_WORD_BYTES;
}

/* Carries an offset past its entry's end on into the next ones. */
TCCL_INLINE void tccl_settle(const tccl_launch *launch, const tccl_ll_entries *entries,
                             bool sharded, tccl_word *word) {
  for (word->bytes = 0; word->index < entries->count; word->index++) {
    word->entry = entries->entries[word->index];
    if (word->offset < word->entry.bytes) {
      uint32_t left = word->entry.bytes - word->offset;
      word->bytes = left < TCCL_WORD_BYTES ? left : (uint32_t)TCCL_WORD_BYTES;
      return;
    }
    if (sharded) {
      while (word->offset < entries->pitch) word->offset += tccl_word_stride(launch);
      word->offset -= entries->pitch;
    } else {
      word->offset -= (word->entry.bytes + TCCL_WORD_BYTES - 1) / TCCL_WORD_BYTES * TCCL_WORD_BYTES;
    }
  }
}

/* A one-shot all_reduce has one entry each way, so the thread that overwrites a word sent it. */
TCCL_INLINE tccl_word tccl_first_word(const tccl_launch *launch, const tccl_ll_entries *entries,
                                      unsigned cta_index, bool sharded) {
  tccl_word word = TCCL_ZEROS;
  unsigned warp = tccl_data_warp_in_grid(launch, cta_index, sharded);
  word.offset =
      (warp * TCCL_WARP_THREADS + tccl_data_thread() % TCCL_WARP_THREADS) * TCCL_WORD_BYTES;
  if (tccl_data_thread() < tccl_data_threads()) tccl_settle(launch, entries, sharded, &word);
  return word;
}

TCCL_INLINE void tccl_next_word(const tccl_launch *launch, const tccl_ll_entries *entries,
                                bool sharded, tccl_word *word) {
  word->offset += tccl_word_stride(launch);
  tccl_settle(launch, entries, sharded, word);
}

TCCL_INLINE uint64_t tccl_read_input(const tccl_launch *launch, const tccl_word *word) {
  return tccl_read_word(launch->buffers[TCCL_INPUT] + (word->entry.input_offset + word->offset),
                        word->bytes);
}

TCCL_INLINE void tccl_write_output(const tccl_launch *launch, const tccl_word *word,
                                   uint64_t data) {
  tccl_write_word(launch->buffers[TCCL_OUTPUT] + (word->entry.output_offset + word->offset),
                  word->bytes, data);
}

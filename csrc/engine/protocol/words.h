/* How the threads of a call share out its 8-byte words. Before this header an engine defines:
 *
 *   tccl_carrier, tccl_carriers       this thread's number among those that carry data
 *   TCCL_CREW_THREADS                 the carriers that work in step, on neighbouring words
 *   tccl_read_word, tccl_write_word   up to 8 bytes at any address
 *   tccl_prefetch(_input)             hints
 *
 * `shots` is the signature's. Where it is a constant, a call pays nothing for the other kind.
 */
#ifndef TCCL_ENGINE_PROTOCOL_WORDS_H
#define TCCL_ENGINE_PROTOCOL_WORDS_H

#include "engine/protocol/cta.h"

TCCL_INLINE unsigned tccl_crews(void) { return tccl_carriers() / TCCL_CREW_THREADS; }
TCCL_INLINE unsigned tccl_crew(void) { return tccl_carrier() / TCCL_CREW_THREADS; }

/* A thread's place among the words of some bundles. */
typedef struct tccl_word {
  tccl_bundle bundle;
  unsigned index;
  uint32_t offset;
  uint32_t bytes; /* 0 past the last word */
} tccl_word;

/* In two shots the CTAs take turns, so that all of them fold a part of the one shard. */
TCCL_INLINE unsigned tccl_crew_in_grid(const tccl_launch *launch, unsigned cta_index,
                                       unsigned shots) {
  return shots == 2 ? tccl_crew() * launch->signature.ctas + cta_index
                    : cta_index * tccl_crews() + tccl_crew();
}

TCCL_INLINE uint32_t tccl_word_stride(const tccl_launch *launch) {
  return launch->signature.ctas * tccl_carriers() * TCCL_WORD_BYTES;
}

/* Carries an offset past its bundle's end on into the next ones. */
TCCL_INLINE void tccl_settle(const tccl_launch *launch, const tccl_bundles *bundles, unsigned shots,
                             tccl_word *word) {
  for (word->bytes = 0; word->index < bundles->count; word->index++) {
    word->bundle = bundles->bundles[word->index];
    if (word->offset < word->bundle.bytes) {
      uint32_t left = word->bundle.bytes - word->offset;
      word->bytes = left < TCCL_WORD_BYTES ? left : (uint32_t)TCCL_WORD_BYTES;
      return;
    }
    if (shots == 2) {
      while (word->offset < bundles->pitch) word->offset += tccl_word_stride(launch);
      word->offset -= bundles->pitch;
    } else {
      word->offset -=
          (word->bundle.bytes + TCCL_WORD_BYTES - 1) / TCCL_WORD_BYTES * TCCL_WORD_BYTES;
    }
  }
}

/* A one-shot all_reduce has one bundle each way, so the thread that overwrites a word sent it. */
TCCL_INLINE tccl_word tccl_first_word(const tccl_launch *launch, const tccl_bundles *bundles,
                                      unsigned cta_index, unsigned shots) {
  tccl_word word = TCCL_ZEROS;
  unsigned crew = tccl_crew_in_grid(launch, cta_index, shots);
  word.offset = (crew * TCCL_CREW_THREADS + tccl_carrier() % TCCL_CREW_THREADS) * TCCL_WORD_BYTES;
  if (tccl_carrier() < tccl_carriers()) tccl_settle(launch, bundles, shots, &word);
  return word;
}

TCCL_INLINE void tccl_next_word(const tccl_launch *launch, const tccl_bundles *bundles,
                                unsigned shots, tccl_word *word) {
  word->offset += tccl_word_stride(launch);
  tccl_settle(launch, bundles, shots, word);
}

TCCL_INLINE uint64_t tccl_read_input(const tccl_launch *launch, const tccl_word *word) {
  return tccl_read_word(launch->buffers[TCCL_INPUT] + (word->bundle.input_offset + word->offset),
                        word->bytes);
}

TCCL_INLINE void tccl_write_output(const tccl_launch *launch, const tccl_word *word,
                                   uint64_t data) {
  tccl_write_word(launch->buffers[TCCL_OUTPUT] + (word->bundle.output_offset + word->offset),
                  word->bytes, data);
}

#endif

/* A short message travels as a letter: threads push it as tagged words, which spares both ends a
 * fence and a pipeline. */
#ifndef TCCL_KERNELS_LETTERS_CUH
#define TCCL_KERNELS_LETTERS_CUH

#include "kernels/span.cuh"
#include "kernels/words.cuh"

#include "engine/protocol/wait.h"

constexpr unsigned WORDS_IN_FLIGHT = 4; /* for each thread */
constexpr unsigned WORD_STRIDE = MOVER_THREADS * sizeof(uint64_t);

/* A letter's tag follows its number among the pieces of its lane. Before the tags come round, the
 * receiver blanks each slot, or a long letter could find the tail of an old one. */
constexpr uint32_t LETTER_TAGS = 1024;

TCCL_INLINE uint32_t letter_tag(uint64_t piece) { return piece % LETTER_TAGS + 1; }

TCCL_INLINE bool is_last_in_slot(uint64_t piece) {
  return letter_tag(piece) > LETTER_TAGS - TCCL_CHANNEL_SLOTS;
}

/* Calls visit(word's number, its offset, its bytes) for this thread's words from `first` on. */
template <typename Visit>
TCCL_INLINE void for_words(unsigned first, unsigned bytes, Visit visit) {
  TCCL_UNROLL
  for (unsigned w = 0; w < WORDS_IN_FLIGHT; w++) {
    unsigned offset = first + w * WORD_STRIDE;
    if (offset < bytes) visit(w, offset, min(bytes - offset, (unsigned)sizeof(uint64_t)));
  }
}

TCCL_INLINE uint64_t *packet_at(char *letter, unsigned offset) {
  return (uint64_t *)(letter + (size_t)(2 * offset));
}

/* For all threads. */
TCCL_INLINE void prefetch_letter(const char *message, unsigned bytes) {
  constexpr unsigned line_bytes = 64;
  TCCL_ROLLED
  for (unsigned offset = threadIdx.x * line_bytes; offset < bytes;
       offset += MOVER_THREADS * line_bytes) {
    ptx::prefetch(message + offset);
  }
}

/* For all threads. */
TCCL_INLINE void write_letter(char *letter, uint32_t tag, const char *message, unsigned bytes) {
  for (unsigned first = threadIdx.x * sizeof(uint64_t); first < bytes;
       first += WORDS_IN_FLIGHT * WORD_STRIDE) {
    uint64_t words[WORDS_IN_FLIGHT] = {};
    if (is_whole_word(message, bytes)) { /* with no call between them, the loads overlap */
      for_words(first, bytes, [&](unsigned w, unsigned offset, unsigned) {
        words[w] = *(const uint64_t *)(message + offset);
      });
    } else {
      for_words(first, bytes, [&](unsigned w, unsigned offset, unsigned word_bytes) {
        words[w] = read_odd_word(message + offset, word_bytes);
      });
    }
    for_words(first, bytes, [&](unsigned w, unsigned offset, unsigned) {
      tccl_store_pair_if(true, packet_at(letter, offset), tccl_tagged((uint32_t)words[w], tag),
                         tccl_tagged((uint32_t)(words[w] >> 32), tag));
    });
  }
}

/* For all threads, once the letter is sealed: its words are then on their way. */
TCCL_INLINE void read_letter(const tccl_site *site, tccl_cta *cta, unsigned sender, char *letter,
                             uint32_t tag, char *message, unsigned bytes) {
  for (unsigned first = threadIdx.x * sizeof(uint64_t); first < bytes;
       first += WORDS_IN_FLIGHT * WORD_STRIDE) {
    uint64_t low[WORDS_IN_FLIGHT] = {};
    uint64_t high[WORDS_IN_FLIGHT] = {};
    for (tccl_wait wait = {};;) {
      for_words(first, bytes, [&](unsigned w, unsigned offset, unsigned) {
        tccl_load_pair_if(true, packet_at(letter, offset), &low[w], &high[w]);
      });
      uint32_t stale = 0;
      for_words(first, bytes, [&](unsigned w, unsigned, unsigned) {
        stale |= (tccl_tag_of(low[w]) ^ tag) | (tccl_tag_of(high[w]) ^ tag);
      });
      if (!stale) break;
      if (!tccl_keep_waiting(site, cta, &wait, tccl_rank_bit(sender))) return;
    }
    for_words(first, bytes, [&](unsigned w, unsigned offset, unsigned word_bytes) {
      tccl_write_word(message + offset, word_bytes, high[w] << 32 | (uint32_t)low[w]);
    });
  }
}

/* For all threads. */
TCCL_INLINE void blank_letter(char *letter) {
  for (unsigned offset = threadIdx.x * sizeof(uint64_t); offset < TCCL_LETTER_BYTES;
       offset += WORD_STRIDE) {
    tccl_store_pair_if(true, packet_at(letter, offset), 0, 0);
  }
}

#endif

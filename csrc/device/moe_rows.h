/* The data operations of a mixture of experts, on a batch of rows that a CTA holds in its shared
 * memory. Before this header an engine defines what words.h asks for, and tccl_pipeline and
 * tccl_drain as in transfer.h. After it, and before moe_call.h, it defines:
 *
 *   tccl_move_aligned_rows   as tccl_move_rows, for rows that keep TMA's 16-byte rule
 */
#pragma once

#include "device/cells.h"
#include "device/cta.h"

enum {
  TCCL_BATCH_PLACES = 2048,
  /* TMA takes as long over a shorter row, and threads then do better. */
  TCCL_LEAST_BULK_ROW_BYTES = 512,
};

static_assert(TCCL_MOE_MAX_TOP_K * TCCL_MAX_RANKS <= TCCL_BATCH_PLACES,
              "a batch holds a token of each rank");

/* Copies the `single` row to several others, or makes it their weighted sum. */
typedef struct tccl_row_transfer {
  int32_t single;
  uint16_t first, count; /* of the others, among the batch's places */
} tccl_row_transfer;

typedef struct tccl_row_batch {
  uint32_t count;
  tccl_row_transfer transfers[TCCL_BATCH_PLACES];
  int32_t places[TCCL_BATCH_PLACES];
  float weights[TCCL_BATCH_PLACES];
} tccl_row_batch;

/* Where row 0 is, by the rank of a place. */
typedef struct tccl_row_bases {
  char *single[TCCL_MAX_RANKS], *several[TCCL_MAX_RANKS];
} tccl_row_bases;

typedef struct tccl_row_move {
  const tccl_row_batch *batch;
  const tccl_row_bases *bases;
  uint32_t row_bytes;
  bool sums;
  tccl_dtype dtype;    /* of a sum */
  unsigned most_terms; /* likewise */
} tccl_row_move;

TCCL_INLINE char *tccl_row_at(const tccl_row_move *move, char *const *bases, int32_t place) {
  return bases[tccl_rank_of_place(place)] + (uint64_t)tccl_row_of_place(place) * move->row_bytes;
}

TCCL_INLINE char *tccl_single_row(const tccl_row_move *move, tccl_row_transfer transfer) {
  return tccl_row_at(move, move->bases->single, transfer.single);
}

TCCL_INLINE char *tccl_other_row(const tccl_row_move *move, tccl_row_transfer transfer,
                                 unsigned index) {
  return tccl_row_at(move, move->bases->several, move->batch->places[transfer.first + index]);
}

/* The weighted sums of a word's elements, by cell. Start it as all zeros. */
typedef struct tccl_word_sums {
  float low[2], high[2];
} tccl_word_sums;

TCCL_INLINE void tccl_add_weighted(tccl_dtype dtype, tccl_word_sums *sums, uint64_t word,
                                   float weight) {
  TCCL_FOR_CELLS(shift) {
    sums->low[shift / 32] += weight * tccl_low_of(dtype, (uint32_t)(word >> shift));
    sums->high[shift / 32] += weight * tccl_high_of(dtype, (uint32_t)(word >> shift));
  }
}

TCCL_INLINE uint64_t tccl_round_sums(tccl_dtype dtype, const tccl_word_sums *sums) {
  uint64_t word = 0;
  TCCL_FOR_CELLS(shift) {
    word |= (uint64_t)tccl_cell_of(dtype, sums->low[shift / 32], sums->high[shift / 32]) << shift;
  }
  return word;
}

TCCL_INLINE void tccl_move_row_word(const tccl_row_move *move, tccl_row_transfer transfer,
                                    uint32_t offset) {
  unsigned bytes = (unsigned)tccl_min(move->row_bytes - offset, TCCL_WORD_BYTES);
  char *single = tccl_single_row(move, transfer) + offset;
  uint64_t copied = move->sums ? 0 : tccl_read_word(single, bytes);
  tccl_word_sums sums = TCCL_ZEROS;
  TCCL_ROLLED
  for (unsigned index = 0; index < transfer.count; index++) {
    char *other = tccl_other_row(move, transfer, index) + offset;
    if (move->sums) {
      tccl_add_weighted(move->dtype, &sums, tccl_read_word(other, bytes),
                        move->batch->weights[transfer.first + index]);
    } else {
      tccl_write_word(other, bytes, copied);
    }
  }
  if (move->sums) tccl_write_word(single, bytes, tccl_round_sums(move->dtype, &sums));
}

/* For all threads. The data threads take the words of all rows in turn. */
TCCL_INLINE void tccl_move_rows_by_threads(const tccl_row_move *move) {
  uint32_t words = (move->row_bytes + TCCL_WORD_BYTES - 1) / TCCL_WORD_BYTES;
  if (tccl_data_thread() >= tccl_data_threads()) return;
  TCCL_ROLLED
  for (uint32_t word = tccl_data_thread(); word < move->batch->count * words;
       word += tccl_data_threads()) {
    tccl_move_row_word(move, move->batch->transfers[word / words], word % words * TCCL_WORD_BYTES);
  }
}

TCCL_INLINE bool tccl_suits_tma(const tccl_row_move *move, unsigned ranks) {
  uintptr_t alignment = move->row_bytes;
  for (unsigned rank = 0; rank < ranks; rank++) {
    alignment |= (uintptr_t)move->bases->single[rank] | (uintptr_t)move->bases->several[rank];
  }
  return move->row_bytes >= TCCL_LEAST_BULK_ROW_BYTES && alignment % TCCL_BULK_ALIGNMENT == 0;
}

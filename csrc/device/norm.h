/* Residual add and RMSNorm, with the same bits on both engines and for any team of threads.
 *
 * A row is cut into groups of TCCL_NORM_GROUP words. A word adds its squares in order, and a group
 * its words by halves. Group g goes to lane g % TCCL_NORM_GROUP, in rising order, and the lanes add
 * up by halves. All that is in float32.
 *
 * An engine first defines what words.h asks for, with a number of warps that divides the
 * lanes, and tccl_sum_by_halves, with which a warp adds the upper half of its lanes to the lower
 * until one is left. */
#pragma once

#include "device/cells.h"
#include "device/words.h"

enum { TCCL_OWN_LANES = TCCL_NORM_GROUP / TCCL_WARP_THREADS /* of each thread in a warp */ };

/* NOLINTBEGIN(bugprone-macro-parentheses): `shift` and `own` are names that these declare. */
#define TCCL_FOR_CELLS(shift) TCCL_UNROLL for (unsigned shift = 0; shift < 64; shift += 32)
#define TCCL_FOR_OWN_LANES(own) TCCL_UNROLL for (unsigned own = 0; own < TCCL_OWN_LANES; own++)
/* NOLINTEND(bugprone-macro-parentheses) */

TCCL_INLINE unsigned tccl_lane(unsigned own) {
  return own * TCCL_WARP_THREADS + tccl_data_thread() % TCCL_WARP_THREADS;
}

/* The offset in a row of one of this thread's words of a group. It may lie past the row. */
TCCL_INLINE uint64_t tccl_column(uint64_t group, unsigned own) {
  return group * TCCL_GROUP_BYTES + (uint64_t)tccl_lane(own) * TCCL_WORD_BYTES;
}

TCCL_INLINE uint64_t tccl_read_aligned(const char *address) {
  return tccl_read_word((const char *)__builtin_assume_aligned(address, TCCL_WORD_BYTES),
                        TCCL_WORD_BYTES);
}

TCCL_INLINE void tccl_write_aligned(char *address, uint64_t word) {
  tccl_write_word((char *)__builtin_assume_aligned(address, TCCL_WORD_BYTES), TCCL_WORD_BYTES,
                  word);
}

/* What lies past the row reads as zeros. */
TCCL_INLINE uint64_t tccl_read_column(const tccl_norm_job *norm, const char *row, uint64_t column) {
  if (column >= norm->row_bytes) return 0;
  return tccl_read_word(row + column,
                        (unsigned)tccl_min(norm->row_bytes - column, TCCL_WORD_BYTES));
}

/* What lies past the row is dropped. */
TCCL_INLINE void tccl_write_column(const tccl_norm_job *norm, char *row, uint64_t column,
                                   uint64_t word) {
  if (column >= norm->row_bytes) return;
  tccl_write_word(row + column, (unsigned)tccl_min(norm->row_bytes - column, TCCL_WORD_BYTES),
                  word);
}

/* Returns the word of totals, and gives the sum of their squares. */
TCCL_INLINE uint64_t tccl_add_residual(tccl_dtype dtype, uint64_t sums, uint64_t residuals,
                                       float *squares) {
  uint64_t totals = 0;
  *squares = 0;
  TCCL_FOR_CELLS(shift) {
    uint32_t cell =
        tccl_add_cells(dtype, (uint32_t)(sums >> shift), (uint32_t)(residuals >> shift));
    *squares += tccl_low_of(dtype, cell) * tccl_low_of(dtype, cell);
    if (dtype != TCCL_FLOAT32) *squares += tccl_high_of(dtype, cell) * tccl_high_of(dtype, cell);
    totals |= (uint64_t)cell << shift;
  }
  return totals;
}

/* For a warp, from the sums of each thread's own lanes. */
TCCL_INLINE float tccl_inverse_rms(const tccl_norm_job *norm, const float *lanes) {
  return 1 / sqrtf(tccl_sum_by_halves(lanes) / (float)norm->width + norm->epsilon);
}

TCCL_INLINE uint64_t tccl_normed_word(tccl_dtype dtype, uint64_t totals, float scale,
                                      uint64_t weights) {
  uint64_t normed = 0;
  TCCL_FOR_CELLS(shift) {
    uint32_t cell = (uint32_t)(totals >> shift);
    cell = tccl_cell_of(dtype, tccl_low_of(dtype, cell) * scale, tccl_high_of(dtype, cell) * scale);
    normed |= (uint64_t)tccl_multiply_cells(dtype, cell, (uint32_t)(weights >> shift)) << shift;
  }
  return normed;
}

/* For the data threads of a team. Adds the residual to the row that begins at `start`, and fills
 * the team's `lanes`. */
TCCL_INLINE void tccl_total_row(const tccl_norm_job *norm, tccl_dtype dtype, uint64_t start,
                                float *lanes) {
  char *totals = norm->totals + start;
  float own_lanes[TCCL_OWN_LANES];
  TCCL_ROLLED
  for (unsigned lane = tccl_data_warp(); lane < TCCL_NORM_GROUP; lane += tccl_data_warps()) {
    float sum = 0;
    TCCL_ROLLED
    for (uint64_t group = lane; group < tccl_row_groups(norm); group += TCCL_NORM_GROUP) {
      TCCL_FOR_OWN_LANES(own) {
        uint64_t column = tccl_column(group, own);
        uint64_t sums = tccl_read_column(norm, totals, column);
        uint64_t residuals = tccl_read_column(norm, norm->residual + start, column);
        tccl_write_column(norm, totals, column,
                          tccl_add_residual(dtype, sums, residuals, &own_lanes[own]));
      }
      sum += tccl_sum_by_halves(own_lanes);
    }
    if (tccl_lane(0) == 0) lanes[lane] = sum;
  }
}

/* For the same data threads, after a barrier. Each reads back only its own totals. */
TCCL_INLINE void tccl_scale_row(const tccl_norm_job *norm, tccl_dtype dtype, uint64_t start,
                                const float *lanes) {
  const char *totals = norm->totals + start;
  float own_lanes[TCCL_OWN_LANES];
  TCCL_FOR_OWN_LANES(own) own_lanes[own] = lanes[tccl_lane(own)];
  float scale = tccl_inverse_rms(norm, own_lanes);
  TCCL_ROLLED
  for (uint64_t group = tccl_data_warp(); group < tccl_row_groups(norm);
       group += tccl_data_warps()) {
    TCCL_FOR_OWN_LANES(own) {
      uint64_t column = tccl_column(group, own);
      uint64_t normed = tccl_normed_word(dtype, tccl_read_column(norm, totals, column), scale,
                                         tccl_read_column(norm, norm->weight, column));
      tccl_write_column(norm, norm->normed + start, column, normed);
    }
  }
}

/* For all threads of team `index`, when the totals' buffer holds the sums. */
TCCL_INLINE void tccl_norm_rows(const tccl_norm_job *norm, tccl_dtype dtype, float *lanes,
                                unsigned index, unsigned teams) {
  bool carries = tccl_data_warp() < tccl_data_warps();
  for (uint64_t row = index; row < norm->rows; row += teams) {
    if (row != index) tccl_sync(); /* the last row's lanes have been read */
    if (carries) tccl_total_row(norm, dtype, row * norm->row_bytes, lanes);
    tccl_sync();
    if (carries) tccl_scale_row(norm, dtype, row * norm->row_bytes, lanes);
  }
}

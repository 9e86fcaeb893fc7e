/* What a norm makes of one word, whichever threads share its rows. */
#pragma once

#include "device/cells.h"
#include "device/error.h"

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

TCCL_INLINE float tccl_inverse_rms(const tccl_norm_job *norm, float squares) {
  return 1 / sqrtf(squares / (float)norm->width + norm->epsilon);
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

TCCL_INLINE unsigned tccl_element_bytes(tccl_dtype dtype) { return dtype == TCCL_FLOAT32 ? 4 : 2; }

/* Magnitudes are the bits of a float32, which order as it does, with the NaNs on top. */
TCCL_INLINE uint32_t tccl_larger_magnitude(uint32_t magnitude, float value) {
  uint32_t other = tccl_bits_of_float(value) & INT32_MAX;
  return other > magnitude ? other : magnitude;
}

TCCL_INLINE uint32_t tccl_largest_magnitude(tccl_dtype dtype, uint32_t magnitude, uint64_t word) {
  TCCL_FOR_CELLS(shift) {
    magnitude = tccl_larger_magnitude(magnitude, tccl_low_of(dtype, (uint32_t)(word >> shift)));
    magnitude = tccl_larger_magnitude(magnitude, tccl_high_of(dtype, (uint32_t)(word >> shift)));
  }
  return magnitude;
}

/* The floor keeps a row of zeros from dividing by zero. */
TCCL_INLINE float tccl_row_scale(uint32_t largest_magnitude) {
  const float largest_float8 = 448;
  return tccl_float_from_bits(tccl_larger_magnitude(largest_magnitude, 0x1p-9F)) / largest_float8;
}

/* A float8 for each element, from the lowest byte up. */
TCCL_INLINE uint32_t tccl_quantized_word(tccl_dtype dtype, uint64_t word, float inverse_scale) {
  uint32_t low = (uint32_t)word;
  uint32_t high = (uint32_t)(word >> 32);
  if (dtype == TCCL_FLOAT32) {
    return tccl_narrow_float8_pair(tccl_low_of(dtype, low) * inverse_scale,
                                   tccl_low_of(dtype, high) * inverse_scale);
  }
  return tccl_narrow_float8_pair(tccl_low_of(dtype, low) * inverse_scale,
                                 tccl_high_of(dtype, low) * inverse_scale) |
         tccl_narrow_float8_pair(tccl_low_of(dtype, high) * inverse_scale,
                                 tccl_high_of(dtype, high) * inverse_scale)
             << 16;
}

/* It fares as the output does. */
TCCL_COLD void tccl_poison_normed(const tccl_launch *launch, const tccl_norm_job *norm) {
  if (!norm->width || !launch->poisoned[0].end) return;
  tccl_range normed = {0, norm->rows * (tccl_quantizes(norm) ? norm->width : norm->row_bytes)};
  tccl_range scales = {0, norm->rows * sizeof(float)};
  tccl_poison(norm->normed, normed);
  if (norm->row_scales) tccl_poison((char *)norm->row_scales, scales);
}
